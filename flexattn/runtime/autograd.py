"""The one definition of attention's backward, for direct calls and for the operator. `higher_order` builds on it."""

from collections.abc import Callable, Sequence
from typing import Any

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
    return not (torch_private.is_watched_or_transformed() or torch.compiler.is_compiling())


def differentiated(
    forward: Forward, spec: Spec, operands: Operands, inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """`inputs` are the operands' `differentiable` ones."""
    if (torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs)) or torch.jit.is_tracing():
        return apply((forward, spec, operands), *inputs)
    return forward(spec, operands, False)


def recorded(
    results: Sequence[Tensor], spec: Spec, operands: Operands, inputs: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """For results that are there already. Made within `forward`, they would escape `torch.func`'s outer levels."""
    with torch_private.at_this_level():
        return differentiated(lambda *_: results, spec, operands, inputs)


def taken_apart(spec: Spec, operands: Operands) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...]]:
    """A built mask never changes, and may have been made under `inference_mode`, where autograd cannot save it."""
    return operands.take_apart(with_mask=not (spec.sparsity == STATES and work_lists.is_offered(operands.mask[0])))


class _Attention(torch_private.OneLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: tuple[Forward, Spec, Operands], *inputs: Tensor | None) -> tuple[Tensor, ...]:
        forward, spec, operands = call
        out, lse, max_scores, log_sums = forward(spec, operands, True)
        ctx.mark_non_differentiable(max_scores, log_sums)
        ctx.set_materialize_grads(False)
        tensors, ctx.rest = taken_apart(spec, operands)
        ctx.save_for_backward(out, max_scores, log_sums, *tensors)
        ctx.spec, ctx.value_is_key = spec, inputs[2] is inputs[3]
        return out, lse, max_scores, log_sums

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        out, max_scores, log_sums, *tensors = ctx.saved_tensors
        operands, learnable = put_together(tensors, ctx.rest), ctx.needs_input_grad[5:]
        given = Given(out, max_scores, log_sums, torch.zeros_like(out) if grad_out is None else grad_out, grad_lse)
        spec = ctx.spec.with_value_as_key() if ctx.value_is_key and not torch.is_grad_enabled() else ctx.spec
        is_direct = not torch.is_grad_enabled() and are_plain((grad_out, grad_lse, *operands.differentiable()))
        if is_direct and torch_private.have_memory(out, grad_out, grad_lse):
            gradients = _backward(spec, learnable, operands, given)
        else:
            flat = flat_call(spec, operands)
            gradients = torch.ops.flexattn.attention_backward.default(*given, list(learnable), *flat)
        return None, *tangents.for_inputs(gradients, learnable)


apply = _Attention.apply
