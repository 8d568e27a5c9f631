"""The operators' rules for forward mode and for second derivatives.

At inputs x, the backward B(x, g) is linear in the results' gradients g, and the tangent T(x, t) in the inputs' tangents
t. Each is the other's backward for that argument. For x both need H(x, g, t), the product of a Hessian with t. So four
operators hold all first and second derivatives but one, the tangent of a tangent.

Each rule is an operator's autograd kernel. `torch.func` runs that once for each of its levels.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.runtime import autograd, tangents
from flexattn.runtime.execution import Given
from flexattn.runtime.options import INVARIANT, SHARDED
from flexattn.runtime.spec import Operands, Spec, flat_call, nested_call, put_together
from flexattn.runtime.tangents import Direction, ForInputs, direction_of, for_inputs

Tensor = torch.Tensor
_ops: Any = torch.ops.flexattn

#: The gradients of the output and of lse
Grads = tuple[Tensor, Tensor | None]


def dual_attention(spec: Spec, duals: Operands, primals: ForInputs, of_inputs: ForInputs) -> Sequence[Tensor]:
    """The attention operator's results, of which the first two have tangents."""
    operands = duals.with_differentiable(primals)
    *results, out_tangent, lse_tangent = _tangent(spec, operands, direction_of(operands, of_inputs))
    if INVARIANT in spec.options:  # the fused kernel rounds otherwise
        results = _ops.attention.default(*flat_call(spec, operands))
    # A backward in forward mode has to find the inputs' tangents.
    out, lse, *others = autograd.recorded(results, spec, duals, primals)
    return tangents.dual(out, out_tangent), tangents.dual(lse, lse_tangent), *others


def differentiate_tangent(below: Callable[[], Sequence[Tensor]], *flat: Any) -> Sequence[Tensor]:
    direction, (spec, operands) = Direction(*flat[:2]), nested_call(flat[2:])
    inputs = operands.differentiable()
    tangents.refuse(tangents.TANGENT_OF_TANGENT, *inputs, *direction.tensors)
    results = below()
    ordinary = autograd.recorded(results[:4], spec, operands, inputs)
    call = (results[4:], spec, operands, direction, ordinary)
    return *ordinary, *_record(_Tangent, call, *inputs, *direction.tensors)


def differentiate_backward(below: Callable[[], Sequence[Tensor]], *flat: Any) -> list[Tensor]:
    given, learnable, (spec, operands) = Given(*flat[:5]), flat[5], nested_call(flat[6:])
    # Any later, a DTensor may have cut the graph without a word.
    if SHARDED in spec.options and torch.is_grad_enabled():
        raise NotImplementedError(
            tangents.unsupported("second derivative, and so no create_graph,", tangents.SHARDED_CALL)
        )
    inputs: ForInputs = (given.grad_out, given.grad_lse, *operands.differentiable())
    primals, of_inputs = tangents.unpacked(inputs) or (inputs, None)
    results = _record(_Backward, (below(), spec, operands, learnable, inputs[:2]), *primals)
    if of_inputs is None:
        return list(results)
    operands, parts = operands.with_differentiable(primals[2:]), []
    if _any(of_inputs[:2]):
        parts.append(_backward(spec, operands, given[:3], _filled(given.out, *of_inputs[:2]), learnable))
    if _any(of_inputs[2:]):
        direction = direction_of(operands, of_inputs[2:])
        found = _tangent(spec, operands, direction)
        parts.append(_hessian(spec, operands, found, _filled(given.out, *primals[:2]), learnable, direction))
    return [tangents.dual(result, sum(own[1:], own[0])) for result, *own in zip(results, *parts, strict=True)]


def differentiate_hessian(below: Callable[[], Sequence[Tensor]], *flat: Any) -> list[Tensor]:
    """Only its tangents have a gradient, which `torch.autograd.functional.hvp` asks for."""
    grads, learnable, direction, (spec, operands) = flat[3:5], flat[5], Direction(*flat[8:10]), nested_call(flat[10:])
    tangents.refuse(tangents.THIRD_DERIVATIVE, *grads, *operands.differentiable(), *direction.tensors)
    (barrier,) = _record(_Barrier, ([torch.empty(0)],), *grads, *operands.differentiable())
    return list(
        _record(_Hessian, (below(), spec, operands, learnable, direction.dual, grads), barrier, *direction.tensors)
    )


def _tangent(spec: Spec, operands: Operands, direction: Direction) -> Sequence[Tensor]:
    return _ops.attention_tangent.default(*direction, *flat_call(spec, operands))


def _backward(
    spec: Spec, operands: Operands, saved: Sequence[Any], grads: Grads, learnable: Sequence[bool]
) -> list[Tensor]:
    return _ops.attention_backward.default(*saved, *grads, list(learnable), *flat_call(spec, operands))


def _hessian(
    spec: Spec, operands: Operands, found: Sequence[Any], grads: Grads, learnable: Sequence[bool], direction: Direction
) -> list[Tensor]:
    """`found` are the tangent operator's results."""
    given = (found[0], *found[2:4], *grads, list(learnable), *found[4:])
    return _ops.attention_hessian.default(*given, *direction, *flat_call(spec, operands))


def _any(tensors: Sequence[Tensor | None]) -> bool:
    return any(tensor is not None for tensor in tensors)


def _filled(out: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None) -> Grads:
    return torch.zeros_like(out) if grad_out is None else grad_out.to(out.dtype), grad_lse


def _record(function: Any, call: tuple[Any, ...], *inputs: Tensor | None) -> Sequence[Tensor]:
    """`call` starts with the results, for the reason that `autograd.recorded` gives."""
    if not (torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs)):
        return call[0]
    with torch_private.at_this_level():
        return function.apply(call, *inputs)


def _save(ctx: Any, spec: Spec, operands: Operands, *others: Tensor | None) -> None:
    tensors, ctx.rest = autograd.taken_apart(spec, operands)
    ctx.spec, ctx.count = spec, len(others)
    ctx.save_for_backward(*others, *tensors)
    ctx.set_materialize_grads(False)


def _saved(ctx: Any) -> tuple[Operands, Any]:
    tensors = ctx.saved_tensors
    return put_together(tensors[ctx.count :], ctx.rest), tensors[: ctx.count]


class _Tangent(torch_private.OneLevelFunction):
    """Of the differentiable operands, and then their tangents."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, ...]:
        results, spec, operands, direction, (out, _, max_scores, log_sums) = call
        _save(ctx, spec, operands, out, None, max_scores, log_sums, *results, *direction.tensors)
        ctx.dual = direction.dual
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[Any, ...]:
        (operands, saved), count = _saved(ctx), 4 + len(ctx.dual)
        found, direction, needs = saved[:6], Direction(list(saved[6:]), ctx.dual), ctx.needs_input_grad[1:]
        of_inputs: Sequence[Any] = [None] * count
        of_tangents: Sequence[Any] = [None] * len(direction.tensors)
        grads = _filled(found[0], grad_out, grad_lse)
        if any(needs[:count]):
            learnable = needs[4:count]
            of_inputs = for_inputs(_hessian(ctx.spec, operands, found, grads, learnable, direction), learnable)
        if any(needs[count:]):
            of_tangents = _backward(ctx.spec, operands, (found[0], *found[2:4]), grads, ctx.dual)
        return None, *of_inputs, *of_tangents


class _Backward(torch_private.OneLevelFunction):
    """Of the results' two gradients, and then the differentiable operands."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, ...]:
        results, spec, operands, ctx.learnable, grads = call
        _save(ctx, spec, operands, *grads)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Any, ...]:
        (operands, grads), needs = _saved(ctx), ctx.needs_input_grad[1:]
        direction = direction_of(operands, for_inputs(of_results, ctx.learnable))
        found = _tangent(ctx.spec, operands, direction)
        of_inputs: Sequence[Any] = [None] * len(needs[2:])
        if any(needs[2:]):
            of_inputs = for_inputs(_hessian(ctx.spec, operands, found, grads, needs[6:], direction), needs[6:])
        return None, found[4], None if grads[1] is None else found[5], *of_inputs


class _Hessian(torch_private.OneLevelFunction):
    """Of a `_Barrier`'s result, and then the tangents. A Hessian is its own transpose."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, ...]:
        results, spec, operands, ctx.learnable, ctx.dual, grads = call
        _save(ctx, spec, operands, *grads)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor | None) -> tuple[Any, ...]:
        operands, grads = _saved(ctx)
        direction = direction_of(operands, for_inputs(of_results, ctx.learnable))
        return (
            None,
            None,
            *_hessian(ctx.spec, operands, _tangent(ctx.spec, operands, direction), grads, ctx.dual, direction),
        )


class _Barrier(torch_private.OneLevelFunction):
    """Autograd runs its backward only if a gradient that was asked for passes through one of its inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(call[0])

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(tangents.THIRD_DERIVATIVE)
