"""Runs a checked call: allocates its results, picks the backend and hands over."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import options, selection
from flexattn.errors import debugging
from flexattn.inductor import lowering
from flexattn.inductor.target import on_device
from flexattn.sparsity import offsets, states
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates.problem import Blocks, Gradients, Problem, Results
from flexattn.templates.tiled import backend as tiled
from flexattn.tracing.program import Mods


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of the `flexattn::attention` operator."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    mask: Sequence[torch.Tensor]  # nothing, block states, a block map, two or four lists, or packed states and offsets
    mods: Mods
    scale: float | None
    block_size: Sequence[int]
    bottom_right: bool
    options: str
    key_counts: torch.Tensor | None = None
    offsets: Offsets | None = None
    plans: dict[Any, Any] | None = None

    def choose_backend(self, learnable: Sequence[bool] | None = None) -> selection.Choice:
        """For the forward, or with `learnable`, which marks the captures that need a gradient, for the backward."""
        backward = learnable is not None
        head_dims = (self.key.shape[3], self.value.shape[3])
        job = selection.Job(self.query.device, self.query.dtype, head_dims, backward, any(learnable or ()))
        return selection.choose(job, options.decode(self.options, backward))

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in (*self.query.shape, *self.key.shape))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_in_order_of(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Batch, heads and length lie in memory in `tensor`'s order, and the head dimension is innermost."""
    order = [0, 1, 2]
    if all(stride > 0 for stride in tensor.stride()[:3]):
        for left in (0, 1, 0):  # a stable sort that takes symbolic strides
            if tensor.stride(order[left]) < tensor.stride(order[left + 1]):
                order[left], order[left + 1] = order[left + 1], order[left]
    shape = (*tensor.shape[:3], width)
    return torch.empty_permuted(shape, (*order, 3), dtype=tensor.dtype, device=tensor.device)


def empty_results(call: Call) -> Results:
    rows, dtype = call.query.shape[:3], accumulation_dtype(call.query.dtype)
    out = empty_in_order_of(call.query, call.value.shape[3])
    return Results(out, out.new_empty(rows, dtype=dtype), out.new_empty(rows, dtype=dtype))


def empty_input_gradients(call: Call) -> list[torch.Tensor]:
    return [empty_in_order_of(tensor, tensor.shape[3]) for tensor in (call.query, call.key, call.value)]


def forward(call: Call) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    choice, results = call.choose_backend(), empty_results(call)
    if choice.name == "TORCH" or debugging():
        _check_values(call)
    if call.is_empty:
        return results.out.zero_(), results.lse.fill_(-torch.inf), results.max_scores.fill_(-torch.inf)
    with on_device(call.query.device):
        problem = problem_of(call, backward=False)
        if debugging() and choice.name != "TORCH":
            tiled.forward(problem, results)  # for its checks of the mods' indices
        choice.load().forward(problem, results)
    return results.out, results.lse, results.max_scores


def backward(
    call: Call,
    out: torch.Tensor,
    lse: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    learnable: Sequence[bool],
) -> list[torch.Tensor]:
    """The gradients of query, key, value and the learnable captures."""
    choice, (dq, dk, dv) = call.choose_backend(learnable), empty_input_gradients(call)
    captures = call.mods.captures
    sums = {slot: lse.new_zeros(captures[slot].shape) for slot, wanted in enumerate(learnable) if wanted}
    if call.is_empty:
        dq, dk, dv = dq.zero_(), dk.zero_(), dv.zero_()
    else:
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        gradients = Gradients(out, lse.contiguous(), grad_out, grad_lse, dq, dk, dv, sums)
        with on_device(call.query.device):
            choice.load().backward(problem_of(call, backward=True), gradients)
    return [dq, dk, dv, *(total.to(captures[slot].dtype) for slot, total in sums.items())]


def problem_of(call: Call, backward: bool) -> Problem:
    call.mods.check_operands()
    inputs, chosen = (call.query, call.key, call.value), options.decode(call.options, backward)
    return Problem(
        *inputs, call.mods, call.scale, _blocks(call), call.bottom_right, chosen.tuning, chosen.repeatable, call.offsets
    )


def _blocks(call: Call) -> Blocks | None:
    if not call.mask:
        return None
    blocks, size = states.stored(call.mask[0]), (call.block_size[0], call.block_size[1])
    if call.offsets is not None:
        return Blocks(blocks, size, built_for=call.mask[1:])
    if len(call.mask) > 1:
        listed = states.from_lists(call.mask, count_blocks(call.key.shape[2], size[1]))
        blocks = listed[(None,) * (4 - listed.ndim)]
    elif blocks.dtype == torch.bool:
        blocks = states.from_map(blocks, has_mod=lowering.outline(call.mods).mask is not None)
    return Blocks(blocks, size, call.plans, call.key_counts)


def _check_values(call: Call) -> None:
    """Of the offsets and the mask. This waits for the device."""
    if call.offsets is not None:
        spans = offsets.read_spans(call.offsets, call.query.shape[2], call.key.shape[2])
        if call.mask:
            offsets.check_built_for(call.mask[1:], spans)
    elif len(call.mask) > 1:
        states.check_values(call.mask, count_blocks(call.key.shape[2], call.block_size[1]))
    if call.key_counts is not None:
        states.check_key_counts(call.key_counts, call.block_size[1])
