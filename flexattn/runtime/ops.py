"""The operators that a traced call becomes. They carry the mods as text, so a graph that holds them stands alone.

Exported programs may name any of them: an argument may be added at the end, with a default, and so may a result.
None may change. They are not `custom_op`s, which take three times as long to call.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.inductor import inlining
from flexattn.runtime import autograd, batching, execution, flops, higher_order, tangent_plans, tangents
from flexattn.runtime.execution import Given
from flexattn.runtime.spec import CALL_SCHEMA, MODS_SCHEMA, PAGED, Operands, Spec, flat_call, flat_operands, nested_call
from flexattn.runtime.steps import Immediate
from flexattn.runtime.tangents import Direction
from flexattn.sparsity import work_lists
from flexattn.sparsity.classification import Grid, classify, flat_mods, nested_grid, nested_mods, with_numeric_blocks
from flexattn.templates.problem import ResultTangents
from flexattn.tracing.program import Mods

Tensor = torch.Tensor

CU_SEQLENS_SCHEMA = "Tensor? cu_seqlens_q=None, Tensor? cu_seqlens_k=None"
_GIVEN_SCHEMA = "Tensor out, Tensor max_scores, Tensor log_sums, Tensor grad_out, Tensor? grad_lse, bool[] learnable"
_DIRECTION_SCHEMA = "Tensor[] tangents, bool[] dual"

_library = torch.library.Library("flexattn", "FRAGMENT")


def _define(
    name: str,
    schema: str,
    run: Callable[..., Any],
    fake: Callable[..., Any],
    differentiate: Callable[..., Any],
    batch: batching.Rule,
    inline: inlining.Inline = lambda *flat: None,
    tags: Sequence[torch.Tag] = (),
    in_inductor: inlining.Direct | None = None,
) -> Any:
    """`differentiate` takes the dispatch keys first."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(torch.ops.flexattn, name).default
    # After a graph break, Dynamo must not compile these frames.
    _library.impl(name, torch_private.outside_dynamo(run), "CompositeExplicitAutograd")
    _library.impl(name, torch_private.outside_dynamo(differentiate), "Autograd", with_keyset=True)
    torch.library.register_fake(op, fake, lib=_library)
    batching.register(op, batch, _library)
    inlining.register(op, inline, in_inductor, _library)
    return op


def _differentiate_attention(keys: Any, *flat: Any) -> Sequence[Tensor]:
    spec, operands = nested_call(flat)
    inputs = operands.differentiable()
    if spec.layout == PAGED:
        tangents.refuse(
            tangents.unsupported("forward mode", "a paged call, which is for inference"), *inputs, *operands.extras
        )
    if parts := tangents.unpacked(inputs):
        return higher_order.dual_attention(spec, operands, *parts)
    if torch_private.reaches_the_device_next(keys):
        return autograd.differentiated(execution.forward, *with_numeric_blocks(spec, operands), inputs)
    return autograd.recorded(torch_private.below_autograd(_attention, keys, flat), spec, operands, inputs)


def run_attention(*flat: Any) -> Sequence[Tensor]:
    """For Inductor's code, to which the dispatcher would add more than the plan takes."""
    if torch_private.dispatch_is_watched():
        return _attention(*flat)
    return execution.forward(*with_numeric_blocks(*nested_call(flat)))


def run_attention_for_output(*flat: Any) -> Sequence[Tensor]:
    if torch_private.dispatch_is_watched():
        return _attention(*flat)
    return execution.output(*with_numeric_blocks(*nested_call(flat)))


def run_classification(*flat: Any) -> Tensor:
    states = _classify_blocks(*flat) if torch_private.dispatch_is_watched() else _classify(*flat)
    work_lists.offer_within_graph(states)
    return states


def _classify(anchor: Tensor, *flat: Any) -> Tensor:
    return classify(nested_mods(*flat[:4]), nested_grid(*flat[4:]), anchor.device)


def run_attention_backward(*flat: Any) -> list[Tensor]:
    return _attention_backward(*flat) if torch_private.dispatch_is_watched() else _run_backward(*flat)


def _run_backward(*flat: Any) -> list[Tensor]:
    spec, operands = with_numeric_blocks(*nested_call(flat[6:]))
    return execution.backward(spec, flat[5], operands, Given(*flat[:5]))


def _differentiate_backward(keys: Any, *flat: Any) -> list[Tensor]:
    return higher_order.differentiate_backward(
        lambda: torch_private.below_autograd(_attention_backward, keys, flat), *flat
    )


def _run_tangent(*flat: Any) -> Sequence[Tensor]:
    return tangent_plans.tangent(*with_numeric_blocks(*nested_call(flat[2:])), Direction(*flat[:2]))


def _differentiate_tangent(keys: Any, *flat: Any) -> Sequence[Tensor]:
    return higher_order.differentiate_tangent(
        lambda: torch_private.below_autograd(_attention_tangent, keys, flat), *flat
    )


def _run_hessian(*flat: Any) -> list[Tensor]:
    spec, operands = with_numeric_blocks(*nested_call(flat[10:]))
    return tangent_plans.hessian(
        spec, flat[5], operands, Given(*flat[:5]), ResultTangents(*flat[6:8]), Direction(*flat[8:10])
    )


def _differentiate_hessian(keys: Any, *flat: Any) -> list[Tensor]:
    return higher_order.differentiate_hessian(
        lambda: torch_private.below_autograd(_attention_hessian, keys, flat), *flat
    )


def _differentiate_weights(keys: Any, *flat: Any) -> Tensor:
    tangents.refuse(tangents.OF_WEIGHTS, *flat_operands(flat[2:]).differentiable())
    return torch_private.below_autograd(_attention_weights, keys, flat)


def _fake_attention(*flat: Any) -> tuple[Tensor, ...]:
    return tuple(execution.empty_results(Immediate(flat[0].device), flat_operands(flat)))


def _fake_tangent(*flat: Any) -> tuple[Tensor, ...]:
    return *_fake_attention(*flat[2:]), *tangent_plans.empty_tangents(
        Immediate(flat[2].device), flat_operands(flat[2:])
    )


def _fake_backward(*flat: Any) -> list[Tensor]:
    operands, learnable = flat_operands(flat[6:]), flat[5]
    captures = [capture for capture, wanted in zip(operands.captures, learnable, strict=True) if wanted]
    captures += [] if operands.extras.sink is None else [operands.extras.sink]
    of_inputs = execution.empty_input_gradients(Immediate(operands.query.device), operands)
    return of_inputs + [capture.new_empty(capture.shape) for capture in captures]


_attention = _define(
    "attention",
    f"({CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor)",
    run=lambda *flat: execution.forward(*with_numeric_blocks(*nested_call(flat))),
    fake=_fake_attention,
    differentiate=_differentiate_attention,
    batch=batching.attention,
    inline=inlining.forward,
    in_inductor=inlining.Direct(run_attention, run_attention_for_output),
)
_attention_backward = _define(
    "attention_backward",
    f"({_GIVEN_SCHEMA}, {CALL_SCHEMA}) -> Tensor[]",
    run=_run_backward,
    fake=_fake_backward,
    differentiate=_differentiate_backward,
    batch=batching.backward,
    inline=inlining.backward,
    in_inductor=inlining.Direct(run_attention_backward),
)
_attention_tangent = _define(
    "attention_tangent",
    f"({_DIRECTION_SCHEMA}, {CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run_tangent,
    fake=_fake_tangent,
    differentiate=_differentiate_tangent,
    batch=batching.tangent,
)
_attention_hessian = _define(
    "attention_hessian",
    f"({_GIVEN_SCHEMA}, Tensor out_tangent, Tensor lse_tangent, {_DIRECTION_SCHEMA}, {CALL_SCHEMA}) -> Tensor[]",
    run=_run_hessian,
    fake=lambda *flat: _fake_backward(*flat[:6], *flat[10:]),
    differentiate=_differentiate_hessian,
    batch=batching.hessian,
)
_classify_blocks: Any = _define(
    "classify_blocks",
    f"(Tensor anchor, {MODS_SCHEMA}, SymInt[] shape, int[] block_size, bool bottom_right, "
    f"{CU_SEQLENS_SCHEMA}) -> Tensor",
    run=_classify,
    fake=lambda anchor, *flat: nested_grid(*flat[4:]).empty_states(Immediate(anchor.device)),
    differentiate=lambda keys, *flat: torch_private.below_autograd(_classify_blocks, keys, flat),
    batch=batching.classification,
    inline=inlining.classification,
    in_inductor=inlining.Direct(run_classification),
)
_attention_weights = _define(
    "attention_weights",
    f"(Tensor heads, Tensor rows, {CALL_SCHEMA}) -> Tensor",
    run=lambda heads, rows, *flat: execution.weights(*nested_call(flat), heads, rows),
    fake=lambda heads, rows, *flat: execution.empty_weights(heads, rows, flat[0], flat[1], flat[3], flat[9], flat[11]),
    differentiate=_differentiate_weights,
    batch=batching.weights,
    tags=(torch.Tag.cudagraph_unsafe,),  # it reads the indices on the host
)
flops.register()


def attention(spec: Spec, operands: Operands) -> Sequence[Tensor]:
    """The output, lse and maximum scores."""
    inputs, extras = operands.differentiable(), operands.extras
    if autograd.are_plain((*inputs, extras.k_scale, extras.v_scale)):
        return autograd.differentiated(execution.forward, spec, operands, inputs)[:3]
    return _attention(*flat_call(spec, operands))[:3]


def attention_weights(spec: Spec, operands: Operands, heads: Tensor, rows: Tensor) -> Tensor:
    if torch_private.in_forward_mode():
        tangents.refuse(tangents.OF_WEIGHTS, *operands.captures)
    operands = operands._replace(captures=[capture.detach() for capture in operands.captures])
    return _attention_weights(heads, rows, *flat_call(spec, operands))


def classify_blocks(mods: Mods, grid: Grid, device: torch.device) -> Tensor:
    if device.type != "meta" and autograd.are_plain((*mods.captures, *grid.offsets)):
        return classify(mods, grid, device)
    mods = dataclasses.replace(mods, captures=[capture.detach() for capture in mods.captures])
    anchor = torch.empty(0, device=device)  # the dispatcher finds the device from a tensor
    settings = (list(grid.shape), list(grid.block_size), grid.bottom_right)
    return _classify_blocks(anchor, *flat_mods(mods), *settings, *grid.offsets)
