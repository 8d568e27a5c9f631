"""Hugging Face transformers: after `register()`, a model takes `attn_implementation="flexattn"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from flexattn import masks, mods
from flexattn.attention import flex_attention
from flexattn.familiar.combining import all_of, in_turn
from flexattn.familiar.sdpa import mods_of
from flexattn.mask_building import create_block_mask
from flexattn.options import FlexKernelOptions
from flexattn.preparation import ScoreMod
from flexattn.sparsity.block_mask import BlockMask, TorchBlockMask
from flexattn.sparsity.storage import MaskMod
from flexattn.weights import attention_weights

__all__ = ["register"]

#: Models pass many keywords that attention has no use for. These would change its result.
_CANNOT_HONOUR = {
    "indices": "keys chosen for each query",
    "block_indices": "key blocks chosen for each query",
    "sinks": "a sink for each token",
    "head_mask": "weights scaled for each head",
}


def register() -> None:
    """Add "flexattn" to transformers' registries of attention functions and of masks. Calling it again is harmless."""
    AttentionInterface.register("flexattn", _attend)
    AttentionMaskInterface.register("flexattn", _build_mask)


def _build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: MaskMod = masks.causal,
    attention_mask: Tensor | BlockMask | None = None,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    device: torch.device | str = "cpu",
    **_: Any,
) -> BlockMask | None:
    """Runs once a step for each kind of layer. `attention_mask` is (B, tokens so far), and false at padding."""
    if isinstance(attention_mask, BlockMask):  # the user's own, or one that `generate` had built ahead
        return attention_mask
    if allow_is_bidirectional_skip and attention_mask is None and local_size is None:
        return None
    # A static cache counts its tokens in a tensor, which it advances before the first layer attends.
    first_q, first_kv = (first.clone() if isinstance(first, Tensor) else first for first in (q_offset, kv_offset))

    def in_model(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return mask_function(b, h, q_idx + first_q, kv_idx + first_kv)

    is_real = None if attention_mask is None else _real_keys(attention_mask, batch_size, first_kv, kv_length)
    visible: Any = all_of([in_model, is_real])
    return create_block_mask(visible, batch_size, None, q_length, kv_length, device)


def _real_keys(attention_mask: Tensor, batch: int, first: int | Tensor, count: int) -> MaskMod:
    """A static cache's keys run on past the tokens so far."""
    tokens = attention_mask.shape[1]
    positions = torch.arange(count, device=attention_mask.device) + first
    real = (attention_mask[:, positions.clamp(max=tokens - 1)].bool() & (positions < tokens)).expand(batch, -1)
    return lambda b, h, q_idx, kv_idx: real[b, kv_idx]


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | BlockMask | TorchBlockMask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    kernel_options: FlexKernelOptions | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, heads, length, D). Returns (B, Lq, H, Dv), and the weights if they were asked for."""
    for name, meaning in _CANNOT_HONOUR.items():
        if others.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} attends with `{name}` ({meaning}), which flexattn's adapter does not take; "
                "load this model with another attn_implementation"
            )
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    shape = (*query.shape[:3], key.shape[2])
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    add_mask, block_mask, mask_mod = _masking(attention_mask, causal, shape)
    if cu_seq_lens_q is not None and cu_seq_lens_k is not None:
        whole = mask_mod if block_mask is None else block_mask.mask_mod
        block_mask, mask_mod = None, all_of([whole, _same_sequence(cu_seq_lens_q, cu_seq_lens_k, query, key)])
    cap = None if softcap is None else mods.soft_cap(softcap)
    add_bias = None if position_bias is None else mods_of(position_bias, shape)[0]
    pairs = (in_turn([cap, add_bias, add_mask]), block_mask, scaling, True)
    running: Any = {"dropout_p": dropout, "deterministic": deterministic or None, "kernel_options": kernel_options}
    out = flex_attention(query, key, value, *pairs, mask_mod=mask_mod, sink=s_aux, **running)
    weights = None
    if output_attentions:
        weights = attention_weights(query, key, *pairs, mask_mod=mask_mod, sink=s_aux).to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _masking(
    mask: Tensor | BlockMask | TorchBlockMask | None, causal: bool, shape: tuple[int, ...]
) -> tuple[ScoreMod | None, BlockMask | TorchBlockMask | None, MaskMod | None]:
    if isinstance(mask, Tensor):
        add_mask, read_mask = mods_of(mask[..., : shape[3]], shape)
        return add_mask, None, read_mask
    if mask is None and causal and shape[2] > 1:  # transformers' rule for a model that builds no mask
        return None, None, masks.causal
    return None, mask, None


def _same_sequence(cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor, query: Tensor, key: Tensor) -> MaskMod:
    """The offsets count through the whole batch."""
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise ValueError(
            f"cu_seq_lens_q came with {length} queries and {key.shape[2]} keys, but packed sequences take no cache"
        )
    tokens = torch.arange(batch * length, device=query.device).view(batch, length)
    of_q, of_kv = (torch.bucketize(tokens, ends.to(tokens), right=True) for ends in (cu_seq_lens_q, cu_seq_lens_k))
    return lambda b, h, q_idx, kv_idx: of_q[b, q_idx] == of_kv[b, kv_idx]
