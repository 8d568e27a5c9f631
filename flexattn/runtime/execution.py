"""Runs a checked call: allocates its results, picks the backend and hands over."""

import dataclasses
import functools
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.target import interpreting, on_device
from flexattn.errors import debugging, require
from flexattn.runtime import options, selection, tapes
from flexattn.runtime.launcher import new_buffer
from flexattn.sparsity import offsets, pages, states
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates.problem import Blocks, Extras, Gradients, Problem, Results
from flexattn.templates.torch import backend as tiled
from flexattn.templates.torch.weights import fill_weights
from flexattn.tracing.program import Mods


@dataclasses.dataclass(slots=True)  # not frozen, which would be slower to make at each call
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
    extras: Extras = dataclasses.field(default_factory=Extras)
    plans: dict[Any, Any] | None = None
    likeness: Hashable = None  # forwards that share one differ only in their tensors' values
    rehearsed_for: torch.device | None = None  # the tensors are then meta tensors

    @property
    def device(self) -> torch.device:
        return self.rehearsed_for or self.query.device

    def choose_backend(self, backward: bool = False) -> selection.Choice:
        job = self._job()._replace(decodes=not backward and self._decodes())
        return selection.choose(job, options.decode(self.options, backward))

    def runs_portable_templates(self, backward: bool) -> bool:
        """The lengths are looked at last: under `torch.compile`, each comparison of them becomes a guard."""
        portable = selection.means_triton(self._job(), options.decode(self.options, backward))
        return portable and (backward or not self._decodes())

    def _job(self) -> selection.Job:
        head_dims = (self.key.shape[3], self.value.shape[3])
        return selection.Job(self.device, self.query.dtype, head_dims, packaged=self._is_packaged())

    def _is_packaged(self) -> bool:
        """Only the portable templates can become part of a package, which then runs without this library."""
        return torch_private.is_being_traced(self.query) and torch_private.compiling_a_package()

    def _decodes(self) -> bool:
        """The queries are too few to fill a tile, or to give every processor one. That kernel has no dropout."""
        if self.extras.page_table is not None:
            return True
        if self._is_packaged():
            return False
        (batch, heads, q_len, _), kv_len = self.query.shape, self.key.shape[2]
        packed = 1 if self.offsets is None else self.offsets.sequences
        if self.extras.seeds is not None or not options.decode(self.options, False).may_decode or kv_len < 8 * q_len:
            return False
        if q_len <= 16 * packed:
            return True
        return bool(q_len <= 128 * packed and batch * packed * heads <= 64 and kv_len >= 2048 * packed)

    @property
    def is_empty(self) -> bool:
        return any(size == 0 for size in (*self.query.shape, *self.key.shape, self.extras.key_room(self.key)))


def accumulation_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Of batch, heads and length, outermost first."""
    order = [0, 1, 2]
    if all(stride > 0 for stride in tensor.stride()[:3]):
        for left in (0, 1, 0):  # a stable sort that takes symbolic strides
            if tensor.stride(order[left]) < tensor.stride(order[left + 1]):
                order[left], order[left + 1] = order[left + 1], order[left]
    return order


def empty_in_order_of(tensor: torch.Tensor, width: int) -> torch.Tensor:
    """Batch, heads and length lie in memory in `tensor`'s order, and the head dimension is innermost."""
    shape = (*tensor.shape[:3], width)
    return new_buffer(shape, tensor.dtype, tensor.device, (*memory_order(tensor), 3))


def empty_results(call: Call) -> Results:
    rows, dtype = call.query.shape[:3], accumulation_dtype(call.query.dtype)
    out = empty_in_order_of(call.query, call.value.shape[3])
    return Results(out, *(new_buffer(rows, dtype, out.device) for _ in range(3)))


def empty_input_gradients(call: Call) -> list[torch.Tensor]:
    return [empty_in_order_of(tensor, tensor.shape[3]) for tensor in (call.query, call.key, call.value)]


def forward(call: Call) -> tuple[torch.Tensor, ...]:
    """As `Results` has them."""
    return tuple(_on_tape(functools.partial(run_forward, call), call))


def backward(
    call: Call,
    out: torch.Tensor,
    max_scores: torch.Tensor,
    log_sums: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    learnable: Sequence[bool],
) -> list[torch.Tensor]:
    """The gradients of query, key, value, the learnable captures, and the sink if there is one."""
    given = (out, max_scores, log_sums, grad_out.resolve_neg(), None if grad_lse is None else grad_lse.resolve_neg())
    return list(_on_tape(functools.partial(run_backward, call, *given, learnable), call, given, learnable))


def _on_tape(
    work: tapes.Work, call: Call, given: Sequence[torch.Tensor | None] = (), learnable: Sequence[bool] = ()
) -> Sequence[torch.Tensor]:
    """Everything that the launches depend on has to be listed here. A backward has `given` tensors."""
    query, stream = call.query, None
    if torch_private.dispatch_is_watched() or not (query.is_cuda or interpreting()):
        return work()
    if query.is_cuda:
        index = query.get_device()
        if index != torch.cuda.current_device() or torch.is_autocast_enabled("cuda"):
            with on_device(query.device):
                return _on_tape(work, call, given, learnable)
        if torch.cuda.is_current_stream_capturing():  # a CUDA graph must not read kept work lists
            return work()
        stream = torch_private.current_stream(index)
    tensors = [query, call.key, call.value, *call.mask, *call.mods.captures]
    if (likeness := call.likeness) is None:
        optional = (*given, call.key_counts, *(call.offsets or ()), *call.extras[:-1])
        tensors += [tensor for tensor in optional if tensor is not None]
        present = (len(given), len(call.mask), call.plans is None, *[tensor is None for tensor in optional])
        mods = (call.mods.program, repr(call.mods.floats), *call.mods.ints)  # as numbers, 0.0 and -0.0 would be equal
        settings = (call.scale, *call.block_size, call.bottom_right, call.options, call.extras.dropout_p, *learnable)
        likeness = (query.device, tapes.layouts(tensors), present, mods, settings)
    switches = (os.environ.get("FLEXATTN_BACKEND"), debugging(), torch.are_deterministic_algorithms_enabled())
    precision = query.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision
    reads_no_values = lambda: call.choose_backend(bool(given)).name != "TORCH" and not debugging()
    kept = {} if call.plans is None else call.plans
    return tapes.run(work, tensors, kept, (likeness, stream, switches, precision), reads_no_values)


def run_forward(call: Call) -> tuple[torch.Tensor, ...]:
    choice, results = call.choose_backend(), empty_results(call)
    if choice.name == "TORCH" or debugging():
        _check_values(call)
    else:
        _assert_values(call)
    if call.is_empty:
        results.clear(call.extras.sink, call.offsets)
    else:
        with on_device(call.device):
            problem = problem_of(call, backward=False, in_kernels=choice.name != "TORCH")
            if debugging() and choice.name != "TORCH":
                tiled.forward(problem, results)  # for its checks of the mods' indices
            choice.load().forward(problem, results)
    return results.tensors


def run_backward(
    call: Call,
    out: torch.Tensor,
    max_scores: torch.Tensor,
    log_sums: torch.Tensor,
    grad_out: torch.Tensor,
    grad_lse: torch.Tensor | None,
    learnable: Sequence[bool],
) -> list[torch.Tensor]:
    choice, (dq, dk, dv) = call.choose_backend(backward=True), empty_input_gradients(call)
    captures, sink = call.mods.captures, call.extras.sink
    if _changes_arithmetic(call) and not call.is_empty:  # an extreme maximum must be this backend's, to the last bit
        with on_device(call.device):
            choice.load().forward(problem_of(call, False, choice.name != "TORCH"), again := empty_results(call))
        max_scores, log_sums = again.max_scores, again.log_sums
    zeros = lambda like: new_buffer(like.shape, log_sums.dtype, log_sums.device).zero_()
    maxima, overlap = (max_scores, None) if sink is None else (max_scores.maximum(sink[:, None]), zeros(log_sums))
    sums = {slot: zeros(captures[slot]) for slot, wanted in enumerate(learnable) if wanted}
    if call.is_empty:
        dq, dk, dv = dq.zero_(), dk.zero_(), dv.zero_()
    else:
        grad_lse = None if grad_lse is None else grad_lse.contiguous()
        stats = (maxima.contiguous(), log_sums.contiguous())
        gradients = Gradients(out, *stats, grad_out, grad_lse, dq, dk, dv, sums, overlap)
        with on_device(call.device):
            choice.load().backward(problem_of(call, backward=True, in_kernels=choice.name != "TORCH"), gradients)
    results = [dq, dk, dv, *(total.to(captures[slot].dtype) for slot, total in sums.items())]
    if sink is not None and overlap is not None:
        # A sink is a key whose value is 0.
        by_row = (sink[:, None] - maxima - log_sums).exp() * (-overlap if grad_lse is None else grad_lse - overlap)
        results.append(by_row.where(log_sums != -torch.inf, 0).sum((0, 2)))
    return results


def _changes_arithmetic(call: Call) -> bool:
    """Whether the user named TORCH for one direction alone."""
    forward, backward = (options.decode(call.options, is_backward).backend for is_backward in (False, True))
    return forward != backward and (call.choose_backend().name == "TORCH") != (
        call.choose_backend(True).name == "TORCH"
    )


def empty_weights(query: torch.Tensor, key: torch.Tensor, heads: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    shape = (query.shape[0], heads.shape[0], rows.shape[0], key.shape[2])
    return query.new_empty(shape, dtype=accumulation_dtype(query.dtype))


def weights(call: Call, heads: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    _check_values(call)
    result = empty_weights(call.query, call.key, heads, rows).zero_()
    if result.numel():
        with on_device(call.device):
            fill_weights(problem_of(call, backward=False), heads, rows, result)
    return result


def problem_of(call: Call, backward: bool, in_kernels: bool = False) -> Problem:
    call.mods.check_operands()
    chosen = options.decode(call.options, backward)
    inputs = (call.query, call.key, call.value, call.mods, call.scale, _blocks(call, in_kernels), call.bottom_right)
    return Problem(*inputs, chosen.tuning, chosen.repeatable, call.offsets, call.extras, call.rehearsed_for)


def _blocks(call: Call, in_kernels: bool) -> Blocks | None:
    if not call.mask:
        return None
    blocks, size = states.stored(call.mask[0]), (call.block_size[0], call.block_size[1])
    follows_mod = options.BUILT in call.options.split()
    if call.offsets is not None:
        return Blocks(blocks, size, built_for=call.mask[1:], follows_mod=follows_mod)
    is_built = len(call.mask) == 1 and blocks.dtype != torch.bool
    if len(call.mask) > 1:
        read_lists: Callable[..., torch.Tensor] = states.from_lists
        if in_kernels:
            from flexattn.templates.classifier import from_lists as read_lists
        listed = read_lists(call.mask, count_blocks(call.key.shape[2], size[1]))
        blocks = listed[(None,) * (4 - listed.ndim)]
    elif blocks.dtype == torch.bool:
        blocks = states.from_map(blocks, has_mod=lowering.outline(call.mods).mask is not None)
    return Blocks(blocks, size, call.plans, call.key_counts, is_built=is_built, follows_mod=follows_mod)


def _assert_values(call: Call) -> None:
    """What `_check_values` checks and no kernel does. An empty call launches none."""
    if (counts := call.key_counts) is not None:
        require((counts.clamp(0, call.block_size[1]) == counts).all(), "kv_block_sizes is beyond a block's size")
    if call.is_empty and call.extras.kv_lens is not None and call.query.numel():
        require((call.extras.kv_lens == 0).all(), "kv_lens counts keys, but the cache or page_table is empty")
    elif call.is_empty and call.offsets is not None and call.extras.kv_lens is None:
        for ends, tokens in ((call.offsets[0], call.query), (call.offsets[1], call.key)):
            require((ends.clamp(0, tokens.shape[2]) == ends).all(), "cu_seqlens must lie within the tokens given")


def _check_values(call: Call) -> None:
    """Of the offsets, the pages and the mask. This waits for the device."""
    if call.extras.page_table is not None and call.extras.kv_lens is not None:
        pages.check_values(call.extras.page_table, call.extras.kv_lens, len(call.key), call.key.shape[2])
        if call.offsets is not None:
            offsets.read_queries(call.offsets, call.query.shape[2])
    elif call.offsets is not None:
        spans = offsets.read_spans(call.offsets, call.query.shape[2], call.key.shape[2])
        if call.mask:
            offsets.check_built_for(call.mask[1:], spans)
    elif len(call.mask) > 1:
        states.check_values(call.mask, count_blocks(call.key.shape[2], call.block_size[1]))
    if call.key_counts is not None:
        states.check_key_counts(call.key_counts, call.block_size[1])
