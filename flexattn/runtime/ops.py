"""The operators that a traced call becomes. They carry the mods as text, so a graph that holds them stands alone.

Exported programs name all but the backward: an argument may be added at the end, with a default, and so may a result.
None may change.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.target import interpreting
from flexattn.errors import debugging, warn_once
from flexattn.runtime import execution, rehearsal, selection, tangents
from flexattn.runtime.execution import Call
from flexattn.sparsity.classification import Grid, classify, classify_or_recall
from flexattn.sparsity.offsets import Offsets
from flexattn.templates.problem import Extras
from flexattn.tracing.closures import TENSOR_TYPES
from flexattn.tracing.program import Mods

Tensor = torch.Tensor

_MODS = "Tensor[] captures, SymInt[] ints, float[] floats, str program"
CU_SEQLENS = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None"
LAYOUT = (
    f"Tensor? kv_block_sizes=None, {CU_SEQLENS}, Tensor? cu_seqlens_q_padded=None, Tensor? cu_seqlens_k_padded=None, "
    "Tensor? sink=None, Tensor? seeds=None, Tensor? page_table=None, Tensor? kv_lens=None, "
    "Tensor? k_scale=None, Tensor? v_scale=None, float dropout_p=0."
)
_CALL = (
    f"Tensor query, Tensor key, Tensor value, Tensor[] mask, {_MODS}, "
    f"float? scale, int[] block_size, bool bottom_right, str options, {LAYOUT}"
)
_SINK = 17  # its place among those


def _pack(query: Tensor, key: Tensor, value: Tensor, mask: list[Tensor], *rest: Any) -> Call:
    return Call(query, key, value, mask, _pack_mods(*rest[:4]), *rest[4:8], *pack_layout(*rest[8:]))  # type: ignore[call-arg]


def _pack_mods(captures: list[Tensor], ints: list[int], floats: list[float], program: str) -> Mods:
    return Mods(program, captures, ints, floats)


def pack_layout(key_counts: Tensor | None = None, *rest: Any) -> tuple[Tensor | None, Offsets | None, Extras]:
    """The dispatcher leaves out the last arguments where they have their defaults."""
    return key_counts, Offsets(*rest[:4]) if rest and rest[0] is not None else None, Extras(*rest[4:])


def pack_grid(shape: Sequence[int], block_size: Sequence[int], bottom_right: bool, *offsets: Tensor | None) -> Grid:
    return Grid(shape, block_size, bottom_right, [tensor for tensor in offsets if tensor is not None])


def _unpack(call: Call) -> tuple[Any, ...]:
    settings = (call.scale, list(call.block_size), call.bottom_right, call.options)
    return call.query, call.key, call.value, list(call.mask), *_unpack_mods(call.mods), *settings, *_unpack_layout(call)


def _unpack_layout(call: Call) -> tuple[Any, ...]:
    return call.key_counts, *(call.offsets or [None] * 4), *call.extras


def _unpack_mods(mods: Mods) -> tuple[Any, ...]:
    return list(mods.captures), list(mods.ints), list(mods.floats), mods.program


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], inline: Callable[..., bool], **more: Any
) -> Any:
    """Where `inline` says so, `torch.compile` traces through `run`, which puts its kernels into the generated code."""
    op = torch.library.custom_op(f"flexattn::{name}", run, mutates_args=(), schema=schema, **more)
    op.register_fake(fake)
    if name != "classify_blocks":  # a mask has no derivative
        torch_private.check_before_autograd(op, tangents.refuse)

    def trace_through(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if torch_private.exporting_opaque_ops() or interpreting() or debugging() or not inline(*args):
            if torch_private.compiling_a_package():
                _report_operator_in_package(name, args)
            return mode.__torch_dispatch__(func, types, args, kwargs)
        with mode:
            return run(*args)

    op.register_torch_dispatch(torch_private.FunctionalTensorMode, trace_through)
    return op


def _report_operator_in_package(name: str, args: Sequence[Any]) -> None:
    rule = "a package holds only calls on a GPU that take the TRITON backend and no paged cache, without FLEXATTN_DEBUG"
    if any(isinstance(arg, (list, tuple)) and not arg for arg in args):  # its runtime would pass that list as None
        raise ValueError(f"AOTInductor cannot package flexattn::{name}: {rule}; save the exported program instead")
    warn_once(f"flexattn: this package will call flexattn::{name}, so import flexattn before loading it: {rule}")


def _fake_attention(*args: Any) -> tuple[Tensor, ...]:
    return execution.empty_results(_pack(*args)).tensors


def _fake_backward(*args: Any) -> Any:
    call, learnable = _pack(*args[6:]), args[5]
    captures = [capture for capture, wanted in zip(call.mods.captures, learnable, strict=True) if wanted]
    captures += [] if call.extras.sink is None else [call.extras.sink]
    return execution.empty_input_gradients(call) + [capture.new_empty(capture.shape) for capture in captures]


def _inlines_backward(call: Call, learnable: list[bool]) -> bool:
    # Where the score picks the place of a gradient, Inductor would take the query and key to be written as well.
    misread = any(learnable) and lowering.outline(call.mods).reads_by_score
    return call.runs_portable_templates(backward=True) and not misread


_attention = _define(
    "attention",
    f"({_CALL}) -> (Tensor, Tensor, Tensor, Tensor)",
    run=lambda *args: execution.forward(_pack(*args)),
    fake=_fake_attention,
    inline=lambda *args: _pack(*args).runs_portable_templates(backward=False),
)
_attention_backward = _define(
    "attention_backward",
    "(Tensor out, Tensor max_scores, Tensor log_sums, Tensor grad_out, Tensor? grad_lse, bool[] learnable, "
    f"{_CALL}) -> Tensor[]",
    run=lambda *args: execution.backward(_pack(*args[6:]), *args[:6]),
    fake=_fake_backward,
    inline=lambda *args: _inlines_backward(_pack(*args[6:]), args[5]),
)
_classify_blocks = _define(
    "classify_blocks",
    f"(Tensor anchor, {_MODS}, SymInt[] shape, int[] block_size, bool bottom_right, {CU_SEQLENS}) -> Tensor",
    run=lambda anchor, *args: classify(_pack_mods(*args[:4]), pack_grid(*args[4:]), anchor.device),
    fake=lambda anchor, *args: pack_grid(*args[4:]).empty_states(anchor.device),
    inline=lambda anchor, *args: selection.builds_masks_with_triton(anchor.device),
)
_attention_weights = _define(
    "attention_weights",
    f"(Tensor heads, Tensor rows, {_CALL}) -> Tensor",
    run=lambda heads, rows, *args: execution.weights(_pack(*args), heads, rows),
    fake=lambda heads, rows, query, key, *_: execution.empty_weights(query, key, heads, rows),
    inline=lambda *args: False,
    tags=(torch.Tag.cudagraph_unsafe,),  # it reads the indices on the host
)


def _save(ctx: Any, call: Call, outputs: Sequence[Tensor]) -> None:
    out, _, max_scores, log_sums = outputs
    ctx.mark_non_differentiable(max_scores, log_sums)
    ctx.set_materialize_grads(False)
    # A built mask never changes, and may have been made under `inference_mode`, where autograd cannot save it.
    unchanging = call.mask if call.plans is not None else ()
    *layout, ctx.dropout_p = _unpack_layout(call)
    inputs = (call.query, call.key, call.value, *layout, *call.mask[len(unchanging) :])
    ctx.layout_length = len(layout)
    ctx.save_for_backward(out, max_scores, log_sums, *inputs, *call.mods.captures)
    ctx.learnable = [capture.requires_grad for capture in call.mods.captures]
    ctx.unchanging, ctx.mods = unchanging, dataclasses.replace(call.mods, captures=(), origins=())
    ctx.settings, ctx.plans = (call.scale, call.block_size, call.bottom_right, call.options), call.plans


def _gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Call, list[Any], list[Any], Any]:
    """The call, the gradients of query, key and value, those of the captures, and the sink's."""
    out, max_scores, log_sums, query, key, value, *rest = ctx.saved_tensors
    layout, rest = pack_layout(*rest[: ctx.layout_length], ctx.dropout_p), rest[ctx.layout_length :]
    split = len(rest) - len(ctx.learnable)
    mods = dataclasses.replace(ctx.mods, captures=rest[split:])
    mask = [*ctx.unchanging, *rest[:split]]
    call = Call(query, key, value, mask, mods, *ctx.settings, *layout, ctx.plans)  # type: ignore[call-arg]
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    given = (out, max_scores, log_sums, grad_out, grad_lse, ctx.learnable)
    if _runs_directly(call) and not torch.is_grad_enabled():
        tangents.refuse(grad_out, grad_lse)
        gradients = execution.backward(call, *given)
    else:
        gradients = _attention_backward(*given, *_unpack(call))
    others = iter(gradients[3:])
    return call, gradients[:3], [next(others) if wanted else None for wanted in ctx.learnable], next(others, None)


def _operator_gradients(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    call, of_inputs, of_captures, of_sink = _gradients(ctx, grad_out, grad_lse)
    # PyTorch takes any empty list for a list of tensors, whose gradient must be a list too.
    of_numbers: list[Any] = [None if numbers else [] for numbers in (call.mods.ints, call.mods.floats)]
    gradients = (*of_inputs, [None] * len(call.mask), of_captures, *of_numbers)
    others = range(len(gradients), len(ctx.needs_input_grad))
    return *gradients, *(of_sink if place == _SINK else None for place in others)


def _refuse_double_backward(ctx: Any, *_: Any) -> NoReturn:
    raise RuntimeError("flex_attention has no double backward; for second derivatives use flexattn.reference")


_attention.register_autograd(
    _operator_gradients, setup_context=lambda ctx, inputs, output: _save(ctx, _pack(*inputs), output)
)
_attention_backward.register_autograd(_refuse_double_backward)


class _DirectAttention(torch.autograd.Function):
    """The same as the operator, without the dispatcher's handling of lists, which takes a quarter of a millisecond."""

    @staticmethod
    def forward(ctx: Any, call: Call, *_: Tensor | None) -> tuple[Tensor, ...]:
        outputs = execution.forward(call)
        _save(ctx, call, outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        of_inputs, of_captures, of_sink = _gradients(ctx, grad_out, grad_lse)[1:]
        return None, of_sink, *of_inputs, *of_captures


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    for tensor in tensors:
        if type(tensor) not in TENSOR_TYPES or tensor.is_meta or tensor.is_neg():  # the dispatcher resolves that
            return False
    return not torch_private.dispatch_is_watched() and not torch.compiler.is_compiling()


def _runs_directly(call: Call) -> bool:
    optional = (call.extras.sink, call.extras.k_scale, call.extras.v_scale)
    is_negated = any([tensor is not None and tensor.is_neg() for tensor in optional])
    return not is_negated and _is_plain([call.query, call.key, call.value, *call.mods.captures])


def attention(call: Call) -> Sequence[Tensor]:
    """The output, lse and maximum scores."""
    return direct_attention(call) if _runs_directly(call) else _attention(*_unpack(call))[:3]


def direct_attention(call: Call) -> Sequence[Tensor]:
    """For plain tensors, where no mode has to see an operator."""
    inputs = (call.extras.sink, call.query, call.key, call.value, *call.mods.captures)
    learns = torch.is_grad_enabled() and any([tensor is not None and tensor.requires_grad for tensor in inputs])
    if learns and call.query.is_cuda:
        rehearsal.compile_ahead(call)
    if learns or torch_private.transforms_autograd():
        return _DirectAttention.apply(call, *inputs)[:3]
    return execution.forward(call)[:3]


def attention_weights(call: Call, heads: Tensor, rows: Tensor) -> Tensor:
    mods = dataclasses.replace(call.mods, captures=[capture.detach() for capture in call.mods.captures])
    return _attention_weights(heads, rows, *_unpack(dataclasses.replace(call, mods=mods)))


def classify_blocks(mods: Mods, grid: Grid, device: torch.device) -> Tensor:
    mods = dataclasses.replace(mods, captures=[capture.detach() for capture in mods.captures])
    anchor = torch.empty(0, device=device)  # the dispatcher finds the device from a tensor
    if _is_plain([anchor, *mods.captures, *grid.offsets]):
        return classify(mods, grid, device)
    settings = (list(grid.shape), list(grid.block_size), grid.bottom_right)
    return _classify_blocks(anchor, *_unpack_mods(mods), *settings, *grid.offsets)


def blocks_for_call(mods: Mods, grid: Grid, query: Tensor) -> tuple[list[Tensor], dict[Any, Any]]:
    """A mask that the user never holds, as `Call` takes it, and where its work lists are kept."""
    if _is_plain([query, *mods.captures, *grid.offsets]):
        states, plans = classify_or_recall(mods, grid, query.device)
    else:
        states, plans = classify_blocks(mods, grid, query.device), {}
    return [states, *grid.offsets], plans
