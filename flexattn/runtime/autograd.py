"""The one definition of attention's derivative, for direct calls and for the operator."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.runtime import execution, tangents
from flexattn.runtime.execution import Given
from flexattn.runtime.spec import STATES, Operands, Spec, flat_call, put_together
from flexattn.sparsity import work_lists
from flexattn.tracing.closures import TENSOR_TYPES

Tensor = torch.Tensor

#: Of a spec, its operands, and whether a backward is to follow
Forward = Callable[[Spec, Operands, bool], Sequence[Tensor]]

_backward = torch_private.outside_dynamo(execution.backward)  # after a graph break, Dynamo must not compile a plan


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    """Whether an operator on them may go round the dispatcher, whose handling of lists is slow."""
    for tensor in tensors:
        if tensor is not None and (type(tensor) not in TENSOR_TYPES or tensor.is_meta or tensor.is_neg()):
            return False
    return not torch_private.dispatch_is_watched() and not torch.compiler.is_compiling()


def differentiated(
    forward: Forward, spec: Spec, operands: Operands, inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """`inputs` are the operands' `differentiable` ones."""
    if torch_private.transforms_autograd():
        return _Attention.apply((forward, spec, operands), *inputs)
    if torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs):
        return apply((forward, spec, operands), *inputs)
    return forward(spec, operands, False)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Forward, Spec, Operands], *_: Tensor | None) -> tuple[Tensor, ...]:
        forward, spec, operands = call
        out, lse, max_scores, log_sums = forward(spec, operands, True)
        ctx.mark_non_differentiable(max_scores, log_sums)
        ctx.set_materialize_grads(False)
        # A built mask never changes, and may have been made under `inference_mode`, where autograd cannot save it.
        is_unchanging = spec.sparsity == STATES and work_lists.is_offered(operands.mask[0])
        tensors, ctx.rest = operands.take_apart(with_mask=not is_unchanging)
        ctx.save_for_backward(out, max_scores, log_sums, *tensors)
        ctx.spec = spec
        return out, lse, max_scores, log_sums

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        out, max_scores, log_sums, *tensors = ctx.saved_tensors
        operands, learnable = put_together(tensors, ctx.rest), ctx.needs_input_grad[5:]
        given = Given(out, max_scores, log_sums, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        if not torch.is_grad_enabled() and are_plain((grad_out, grad_lse, *operands.differentiable())):
            tangents.refuse(grad_out, grad_lse)
            gradients = _backward(ctx.spec, learnable, operands, given)
        else:
            flat = flat_call(ctx.spec, operands)
            gradients = torch.ops.flexattn.attention_backward.default(*given, list(learnable), *flat)
        others = iter(gradients[3:])
        of_captures = [next(others) if wanted else None for wanted in learnable]
        return None, next(others, None), *gradients[:3], *of_captures


apply = torch_private.direct_apply(_Attention)


class WithoutDerivative(torch.autograd.Function):
    """Runs a backward whose own gradient may be asked for."""

    @staticmethod
    def forward(ctx: Any, backward: Callable[[], Sequence[Tensor]], *_: Tensor | None) -> tuple[Tensor, ...]:
        return tuple(backward())

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise RuntimeError("flex_attention has no double backward; for second derivatives use flexattn.reference")
