"""From traced mods and checked arguments to a call's spec and operands."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from flexattn import torch_private
from flexattn.runtime import autograd, execution, ops
from flexattn.runtime.options import INVARIANT, LISTS_KEYS, PRESCALED
from flexattn.runtime.spec import PAGED, Extras, Operands, Spec, spec_of
from flexattn.sparsity import agreement
from flexattn.sparsity.agreement import Masking
from flexattn.sparsity.builds import Builds
from flexattn.sparsity.offsets import Offsets
from flexattn.tracing import term_values
from flexattn.tracing.program import Mods

Tensor = torch.Tensor


class Request(NamedTuple):
    """A call's checked arguments, other than its mods, its scale, and its query, key and value."""

    masking: Masking
    has_mask_mod: bool
    options: str
    offsets: Offsets | None
    extras: Extras


def make_call(
    request: Request,
    mods: Mods,
    scale: float | None,
    tensors: Sequence[Tensor],
    builds: Builds | None,
    needs_blocks: bool = True,
) -> tuple[Spec, Operands]:
    """The blocks are built here if there are none, or if they may not hold."""
    (masking, has_mask_mod, options, offsets, extras), (query, key, value) = request, tensors
    if mods.refusals is not None:
        reaches = term_values.reaches_of(query, key, offsets, extras, masking.bottom_right)
        mods = term_values.computed_ahead(mods, reaches, offsets is not None, query.device, INVARIANT in options)
    mask, scale = masking.blocks, None if PRESCALED in options else scale
    if has_mask_mod and extras.page_table is None and LISTS_KEYS not in options:
        if needs_blocks:
            mask, words = agreement.blocks_for_call(mods, masking, query, key, offsets, builds)
            options = f"{options} {words}" if options and words else options or words
        else:
            mask = agreement.users_blocks(mods, masking, query, offsets)
    of_mods = (mods.captures, mods.ints, mods.floats)
    operands = Operands(query, key, value, mask, *of_mods, scale, masking.key_counts, offsets, extras)
    return spec_of(operands, mods.program, masking.block_size, masking.bottom_right, options), operands


def attend(spec: Spec, operands: Operands) -> Sequence[Tensor]:
    """The output, lse and maximum scores."""
    if spec.layout == PAGED and torch.is_grad_enabled():
        _refuse_gradients(operands)
    return ops.attention(spec, operands)


def attend_directly(spec: Spec, operands: Operands, with_statistics: bool) -> Sequence[Tensor]:
    """Likewise, or perhaps the output alone. Query, key and value are plain, and nothing watches or transforms them."""
    inputs, extras = operands.differentiable(), operands.extras
    is_bare = not operands.captures and extras.sink is None and extras.k_scale is None and extras.v_scale is None
    if not is_bare and not autograd.are_plain((extras.sink, extras.k_scale, extras.v_scale, *operands.captures)):
        return attend(spec, operands)
    if torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs, extras.k_scale, extras.v_scale):
        if spec.layout == PAGED:
            _refuse_gradients(operands)
        return autograd.apply((execution.forward, spec, operands), *inputs)
    return execution.forward(spec, operands) if with_statistics else execution.output(spec, operands)


def attend_into(out: Tensor, spec: Spec, operands: Operands, with_statistics: bool) -> Sequence[Tensor]:
    """Likewise, for a paged call. The kernels write to `out` themselves, unless they may still read its memory."""
    if torch.is_grad_enabled():
        _refuse_gradients(operands)
    inputs = [x for x in (*operands[:3], *operands.mask, *operands.captures, *operands.extras[:-1]) if x is not None]
    if autograd.are_plain((out, *inputs)):
        memory = out.untyped_storage().data_ptr()
        if all(tensor.untyped_storage().data_ptr() != memory for tensor in inputs):
            torch.autograd.graph.increment_version(out)
            return execution.forward_into(out, spec, operands, with_statistics)
    results = attend(spec, operands)
    out.copy_(results[0])
    return results


def _refuse_gradients(operands: Operands) -> None:
    inputs = {"query": operands.query, "key_cache": operands.key, "value_cache": operands.value}
    named = [*inputs.items(), *operands.extras._asdict().items()]
    for name, tensor in named + [("a tensor that a mod reads", capture) for capture in operands.captures]:
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise ValueError(
                f"flex_attention_paged is for inference, but {name} requires a gradient; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )
