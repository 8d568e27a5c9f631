"""Launches the Hopper kernels."""

import functools
from typing import Any

import torch

from flexattn.inductor import binding
from flexattn.inductor.launcher import Template
from flexattn.inductor.target import target_of
from flexattn.templates import planning, row_passes
from flexattn.templates.hopper.backward import hopper_backward
from flexattn.templates.hopper.forward import hopper_forward
from flexattn.templates.hopper.ring import GROUP_ROWS, GROUPS, LAUNCH_REGISTERS
from flexattn.templates.problem import Gradients, Problem, Results
from flexattn.triton_private import TensorDescriptor, gl

_FORWARD = Template(hopper_forward, aligned=("query", "key", "value", "out"), gluon=True)
_BACKWARD = Template(
    hopper_backward, aligned=("query", "key", "value", "grad_out", "row_terms", "dq_sum", "dk", "dv"), gluon=True
)
_OPTIONS = {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS}
_GROUP_ROWS: int = GROUP_ROWS.value
_TILE: int = GROUPS.value * _GROUP_ROWS


def forward(problem: Problem, results: Results) -> None:
    target = target_of(problem.query.device)
    mods = binding.bind(problem.mods, target, problem.query.dtype)
    work = planning.schedule(problem, mods, _TILE, _TILE, key_rows=False)
    _FORWARD.launch(
        min(work.items, target.processors),
        mods.source,
        _OPTIONS,
        query=_describe(problem.query, _GROUP_ROWS),
        key=_describe(problem.key, _TILE),
        value=_describe(problem.value, _TILE),
        out=_describe(results.out, _GROUP_ROWS),
        stats=(results.lse, results.max_scores),
        drawn=results.lse.new_zeros(1, dtype=torch.int32),
        **work.arguments,
        STAGES=2,
    )


def backward(problem: Problem, gradients: Gradients) -> None:
    mods = binding.bind(problem.mods, target_of(problem.query.device), problem.query.dtype, gradients.captures)
    width = _tile_width(problem.query)
    # Narrow heads leave registers for twice the queries, unless a score_mod needs them.
    tile_q = _TILE if max(width, _tile_width(problem.value)) == 64 and mods.lowered.score is None else _GROUP_ROWS
    dq_sum = gradients.lse.new_empty((row_passes.padded_rows(problem), width))
    row_terms = row_passes.prepare(problem, gradients, mods, dq_sum)
    work = planning.schedule(problem, mods, tile_q, _TILE, key_rows=True)
    dq_part = [_GROUP_ROWS, tile_q * width // _TILE]
    _BACKWARD.launch(
        work.items,
        mods.source,
        _OPTIONS,
        query=_describe(problem.query, tile_q),
        key=_describe(problem.key, _TILE),
        value=_describe(problem.value, _TILE),
        grad_out=_describe(gradients.grad_out, tile_q),
        row_terms=tuple(TensorDescriptor.from_tensor(term, [tile_q], _layout(0, 32, 1)) for term in row_terms),
        dq_sum=TensorDescriptor.from_tensor(dq_sum, dq_part, _layout(128, 32, 2)),
        dk=_describe(gradients.dk, _TILE),
        dv=_describe(gradients.dv, _TILE),
        **work.arguments,
    )
    row_passes.finish_dq(problem, dq_sum, gradients.dq)


def _tile_width(tensor: torch.Tensor) -> int:
    """TMA fills the columns past the head dimension with zeros, and does not store them."""
    return 64 if tensor.shape[3] <= 64 else 128


@functools.cache
def _layout(swizzle_bytes: int, element_bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_bytes, element_bits, rank=rank)


def _describe(tensor: torch.Tensor, rows: int) -> Any:
    """A TMA descriptor for tiles of `rows` rows. An input whose rows are not 16-byte aligned is copied first."""
    strides = [stride if size > 1 else 8 for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)]
    if tensor.stride(3) != 1 or tensor.data_ptr() % 16 or any(stride % 8 for stride in strides):
        return _describe(tensor.clone(memory_format=torch.contiguous_format), rows)
    block = [1, 1, rows, _tile_width(tensor)]
    return TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], block, _layout(128, 16, 4))
