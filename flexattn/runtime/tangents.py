"""Finds the tangents of forward mode, and refuses them where PyTorch would silently drop them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from flexattn import torch_private
from flexattn.runtime.spec import Operands

Tensor = torch.Tensor

#: One for each of `Operands.differentiable`, or None
ForInputs = Sequence[Tensor | None]

THIRD_DERIVATIVE = "flexattn has no third derivative; flexattn.reference has any"
OF_WEIGHTS = "flexattn has no forward mode for attention_weights, which has no gradient either"
SHARDED_CALL = "a sharded or context-parallel call"
TANGENT_OF_TANGENT = (
    "flexattn has no forward-mode derivative of a tangent, as in jacfwd(jacfwd(f)), or of a second derivative; "
    "take one of the two with a backward pass"
)


class Direction(NamedTuple):
    """Tangents as the operators take them, which is how the backward gives its gradients."""

    tensors: list[Tensor]  # of query, key, value, the `dual` captures, and the sink if there is one
    dual: list[bool]  # for each capture


def direction_of(operands: Operands, tangents: ForInputs) -> Direction:
    """A missing tangent becomes one row of zeros."""
    (sink, *primals), (of_sink, *others) = operands.differentiable(), tangents
    pairs = [pair for place, pair in enumerate(zip(primals, others, strict=True)) if place < 3 or pair[1] is not None]
    pairs += [] if sink is None else [(sink, of_sink)]
    tensors = [x.new_zeros(x.shape[-1]).expand(x.shape) if t is None else t.to(x.dtype) for x, t in pairs]  # type: ignore[union-attr]
    return Direction(tensors, [tangent is not None for tangent in others[3:]])


def for_inputs(tensors: Sequence[Any], marked: Sequence[bool]) -> tuple[Any, ...]:
    """From the order of a `Direction`."""
    others = iter(tensors[3:])
    of_captures = [next(others) if is_marked else None for is_marked in marked]
    return next(others, None), *tensors[:3], *of_captures


def unpacked(tensors: ForInputs) -> tuple[ForInputs, ForInputs] | None:
    """The primals and the tangents, if there are any of those.

    It asks each tensor, at the one level that PyTorch has. A graph enters that level without `in_forward_mode` knowing.
    """
    may_be_dual = lambda x: x is not None and x.is_floating_point() and not x.is_inference()
    pairs = [forward_ad.unpack_dual(x, level=0) if may_be_dual(x) else (x, None) for x in tensors]  # type: ignore[arg-type]
    if all(tangent is None for _, tangent in pairs):
        return None
    primals = [tensor if pair[1] is None else pair[0] for tensor, pair in zip(tensors, pairs, strict=True)]
    return primals, [tangent for _, tangent in pairs]


def dual(primal: Tensor, tangent: Tensor) -> Tensor:
    return forward_ad.make_dual(primal, tangent, level=0)


def refuse(message: str, *arguments: Any) -> None:
    """Raise if a tensor among them has a tangent."""
    if unpacked([argument for argument in arguments if isinstance(argument, Tensor)]):
        raise NotImplementedError(message)


def unsupported(what: str, combination: str) -> str:
    return f"flexattn has no {what} for {combination}"


def refuse_transforms(combination: str) -> None:
    if torch_private.in_forward_mode() or torch_private.under_torch_func():
        raise NotImplementedError(unsupported("forward mode, vmap or other transform of torch.func", combination))


def refuse_in_dynamo() -> None:
    """Of a dual level that was entered outside the compiled function, whose code would drop its inputs' tangents.

    Call it in the function that calls the higher-order op. On the error Dynamo runs that eagerly, and it raises again.
    """
    if torch_private.in_forward_mode():
        if _began_in_forward_mode() if torch.compiler.is_dynamo_compiling() else torch_private.may_drop_tangents():
            raise NotImplementedError(
                "flexattn has no forward_ad around a compiled function before torch 2.16, which may drop its "
                "tangents; use torch.func.jvp, or enter the dual level inside that function"
            )


_began_in_forward_mode = torch.compiler.assume_constant_result(torch_private.dynamo_began_in_forward_mode)
