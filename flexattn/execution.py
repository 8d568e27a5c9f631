"""Runs a checked call: allocates its results, picks the backend and hands over."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flexattn import options, selection
from flexattn.errors import debugging
from flexattn.inductor import lowering
from flexattn.sparsity import states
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
    mask: Sequence[torch.Tensor]  # nothing, the block states, or two or four lists
    mods: Mods
    scale: float | None
    block_size: Sequence[int]
    bottom_right: bool
    options: str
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
    if call.is_empty:
        return results.out.zero_(), results.lse.fill_(-torch.inf), results.max_scores.fill_(-torch.inf)
    with _on_device(call.query.device):
        problem = _problem(call, check_lists=choice.name == "TORCH" or debugging(), backward=False)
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
        with _on_device(call.query.device):
            choice.load().backward(_problem(call, check_lists=False, backward=True), gradients)
    return [dq, dk, dv, *(total.to(captures[slot].dtype) for slot, total in sums.items())]


def empty_states(shape: Sequence[int], block_size: Sequence[int], device: torch.device) -> torch.Tensor:
    """`shape` is (B, H, q_len, kv_len)."""
    blocks = (count_blocks(shape[2], block_size[0]), count_blocks(shape[3], block_size[1]))
    return torch.empty((*shape[:2], *blocks), dtype=torch.uint8, device=device)


def classify(
    mods: Mods, shape: Sequence[int], block_size: Sequence[int], bottom_right: bool, device: torch.device
) -> torch.Tensor:
    """The state of each block under the program's mask."""
    mods.check_operands()
    result, (_, _, q_len, kv_len) = empty_states(shape, block_size, device), shape
    if not result.numel():
        return result
    if lowering.outline(mods).mask is None:  # nothing is hidden
        result.fill_(states.FULL)
        result[:, :, q_len // block_size[0] :] = result[..., kv_len // block_size[1] :] = states.PARTIAL
        return result
    builder = tiled.classify
    if selection.builds_masks_with_triton(device):
        from flexattn.templates.planning import classify as builder
    with _on_device(device):
        builder(result, mods, (q_len, kv_len), (block_size[0], block_size[1]), kv_len - q_len if bottom_right else 0)
    return result


@contextlib.contextmanager
def _on_device(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":  # Triton launches on the current device
            stack.enter_context(torch.cuda.device(device))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield


def _problem(call: Call, check_lists: bool, backward: bool) -> Problem:
    call.mods.check_operands()
    q_len, kv_len = call.query.shape[2], call.key.shape[2]
    blocks = None
    if call.mask:
        size = (call.block_size[0], call.block_size[1])
        if len(call.mask) == 1:
            blocks = Blocks(call.mask[0], size, call.plans)
        else:
            columns = count_blocks(kv_len, size[1])
            if check_lists:
                states.check_values(call.mask, columns)
            listed = states.from_lists(call.mask, columns)
            blocks = Blocks(listed[(None,) * (4 - listed.ndim)], size)
    shift = kv_len - q_len if call.bottom_right else 0
    tuning = options.decode(call.options, backward).tuning
    return Problem(call.query, call.key, call.value, call.mods, call.scale, blocks, shift, tuning)
