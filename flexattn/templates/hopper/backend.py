"""Launches the Hopper kernels."""

import functools

import torch

from flexattn.inductor import binding
from flexattn.inductor.launcher import Template
from flexattn.inductor.target import target_of
from flexattn.templates import planning, row_passes
from flexattn.templates.hopper.backward import hopper_backward
from flexattn.templates.hopper.descriptors import describe, describe_row_terms, tile_width
from flexattn.templates.hopper.forward import hopper_forward
from flexattn.templates.hopper.ring import GROUP_ROWS, LAUNCH_REGISTERS
from flexattn.templates.problem import Gradients, Problem, Results

_FORWARD = Template(hopper_forward, aligned=("query", "key", "value", "out"), gluon=True)
_BACKWARD = Template(
    hopper_backward, aligned=("query", "key", "value", "grad_out", "row_terms", "dq_sum", "dk", "dv"), gluon=True
)
_NARROW: int = GROUP_ROWS.value
_WIDE = 2 * _NARROW


def forward(problem: Problem, results: Results) -> None:
    target = target_of(problem.query.device)
    mods = binding.bind(problem.mods, target, problem.query.dtype)
    tile = min(_widest_tiles(problem))
    groups = tile // _NARROW
    work = planning.schedule(problem, mods, tile, tile, key_rows=False)
    query_side = functools.partial(describe, height=_NARROW, packed=problem.is_packed)
    key_side = functools.partial(describe, height=tile, packed=problem.is_packed, bounded=problem.has_short_blocks)
    _FORWARD.launch(
        min(work.items, target.processors * _WIDE // tile),
        mods.source,
        {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS[groups]},
        query=query_side(problem.query),
        key=key_side(work.key),
        value=key_side(work.value),
        out=query_side(results.out),
        stats=(results.lse, results.max_scores),
        drawn=results.lse.new_zeros(1, dtype=torch.int32),
        **work.arguments,
        GROUPS=groups,
    )
    row_passes.clear_padding(work.table, [results.out], stats=(results.lse, results.max_scores))


def backward(problem: Problem, gradients: Gradients) -> None:
    mods = binding.bind(problem.mods, target_of(problem.query.device), problem.query.dtype, gradients.captures)
    widths, (tile_q, tile_kv) = (tile_width(problem.key), tile_width(problem.value)), _widest_tiles(problem)
    # Narrow heads leave registers for twice the queries, unless a score_mod needs them.
    if max(widths) > 64 or mods.lowered.score is not None or tile_kv == _NARROW:
        tile_q = _NARROW
    work = planning.schedule(problem, mods, tile_q, tile_kv, key_rows=True)
    dq_sum = gradients.lse.new_zeros(problem.query.shape)
    row_terms = row_passes.prepare(problem, gradients, mods, work.table)
    query_side = functools.partial(describe, height=tile_q, packed=problem.is_packed)
    key_side = functools.partial(describe, height=tile_kv, packed=problem.is_packed, bounded=problem.has_short_blocks)
    _BACKWARD.launch(
        work.items,
        mods.source,
        {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS[tile_kv // _NARROW]},
        query=query_side(problem.query),
        key=key_side(work.key),
        value=key_side(work.value),
        grad_out=query_side(gradients.grad_out),
        row_terms=tuple(describe_row_terms(terms, tile_q) for terms in row_terms),
        dq_sum=query_side(dq_sum, height=_NARROW, width=min(tile_q * widths[0] // tile_kv, _NARROW)),
        dk=key_side(gradients.dk),
        dv=key_side(gradients.dv),
        **work.arguments,
        # With a second stage, two blocks would not fit in one processor's shared memory.
        GRAD_STAGES=1 if tile_kv == _NARROW and min(widths) > 64 else 2,
    )
    row_passes.finish_dq(problem, dq_sum, gradients.dq)
    row_passes.clear_padding(work.table, [gradients.dk, gradients.dv], keys=True)


def _widest_tiles(problem: Problem) -> tuple[int, int]:
    """Of queries and of keys. A wide tile would compute the hidden neighbours of a smaller block."""
    size_q, size_kv = problem.blocks.size if problem.blocks else (_WIDE, _WIDE)
    return _NARROW if size_q % _WIDE else _WIDE, _NARROW if size_kv % _WIDE else _WIDE
