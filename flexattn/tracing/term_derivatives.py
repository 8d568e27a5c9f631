"""The derivatives of a term that is computed ahead, which leave out the positions that no visible pair has."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn import torch_private

Tensor = torch.Tensor

#: Of the places, which are (axes, count), and the captures
Evaluate = Callable[[Tensor, Sequence[Tensor]], Tensor]


class TermFunction(torch.autograd.Function):
    """At a position that no visible pair has, a term may be NaN, and 0 times that would spoil the weights' gradients.
    So the backward computes the term again, with a harmless position in each such place."""

    generate_vmap_rule = True

    @staticmethod
    def forward(evaluate: Evaluate, places: Tensor, *captures: Tensor) -> Tensor:
        return evaluate(places, captures)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.evaluate = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def jvp(ctx: Any, *of_inputs: Tensor | None) -> Tensor:
        places, *captures = ctx.saved_tensors
        with torch.no_grad():
            plain = _tangent(ctx.evaluate, places, captures, of_inputs[2:])
        if not torch.is_grad_enabled():
            return plain
        is_finite = ~_in_any(~plain.isfinite())
        tangent = _tangent(ctx.evaluate, _only(is_finite, places), captures, of_inputs[2:])
        return torch.where(is_finite.view(-1, *[1] * (plain.ndim - 1)), tangent, plain)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (places, *captures), needs = ctx.saved_tensors, ctx.needs_input_grad[2:]
        is_transformed = torch_private.in_forward_mode() or not torch_private.have_memory(gradient, places, *captures)
        backward = _transformed_backward if torch.is_grad_enabled() or is_transformed else _plain_backward
        found = iter(backward(ctx.evaluate, places, captures, needs, gradient))
        return None, None, *(next(found) if need else None for need in needs)


def _plain_backward(
    evaluate: Evaluate, places: Tensor, captures: Sequence[Tensor], needs: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """Unlike `torch.func`, it runs under saved-tensor hooks."""
    is_used = _in_any(gradient != 0)
    captures = [tensor.detach().requires_grad_(need) for tensor, need in zip(captures, needs, strict=True)]
    with torch.enable_grad():
        values = evaluate(_only(is_used, places), captures)
    if not values.requires_grad:
        return [None] * sum(needs)
    found = torch.autograd.grad(values, [*itertools.compress(captures, needs)], gradient, allow_unused=True)
    return [None if x is None else torch.where(is_used.any(), x, 0) for x in found]


def _transformed_backward(
    evaluate: Evaluate, places: Tensor, captures: Sequence[Tensor], needs: Sequence[bool], gradient: Tensor
) -> list[Tensor | None]:
    """A gradient of 0 has a derivative too, so only the places whose own derivative is not finite give way. If one of
    those has a gradient, the result is NaN."""
    ones = [torch.ones_like(x) if need else None for x, need in zip(captures, needs, strict=True)]
    is_finite = ~_in_any(~_tangent(evaluate, places, [x.detach() for x in captures], ones).isfinite())
    lost = (_in_any(gradient != 0) & ~is_finite).sum()
    found = _vjp(evaluate, _only(is_finite, places), captures, needs)[1](gradient)
    return [x + torch.where(lost > 0, torch.nan, 0).to(x.dtype) for x in found]


def _only(is_kept: Tensor, places: Tensor) -> Tensor:
    """The first that is kept stands in for the others."""
    return torch.where(is_kept, places, places[:, is_kept.int().argmax(0, keepdim=True)])


def _in_any(holds: Tensor) -> Tensor:
    """For each place."""
    return holds.reshape(holds.shape[0], -1).any(1)


def _vjp(evaluate: Evaluate, places: Tensor, captures: Sequence[Tensor], marks: Sequence[bool]) -> Any:
    """The values, and the function from their gradient to those of the marked captures."""

    def of_marked(*marked: Tensor) -> Tensor:
        given = iter(marked)
        return evaluate(places, [next(given) if mark else x for x, mark in zip(captures, marks, strict=True)])

    return torch.func.vjp(of_marked, *itertools.compress(captures, marks))


def _tangent(
    evaluate: Evaluate, places: Tensor, captures: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> Tensor:
    """As the backward's backward, since levels of forward mode do not nest."""
    marks = [tangent is not None and x.is_floating_point() for x, tangent in zip(captures, tangents, strict=True)]
    values, backward = _vjp(evaluate, places, captures, marks)
    return torch.func.vjp(backward, torch.ones_like(values))[1](tuple(itertools.compress(tangents, marks)))[0]
