"""Hugging Face transformers: after `register()`, a model takes `attn_implementation="flexattn"`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from flexattn import masks, mods
from flexattn.adapters.combining import all_of, in_turn
from flexattn.adapters.sdpa import mods_of
from flexattn.api.attention import flex_attention
from flexattn.api.mask_building import create_mask
from flexattn.api.preparation import ScoreMod
from flexattn.api.weights import attention_weights
from flexattn.errors import require
from flexattn.integrations import indexers, packed_rows, paged_cache
from flexattn.integrations.packed_rows import ModelMask
from flexattn.runtime.options import FlexKernelOptions
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.block_mask import BlockMask, TorchBlockMask, adopt
from flexattn.sparsity.handed_out import cannot_look

__all__ = ["register"]

#: Models pass many keywords that attention has no use for. These would change its result.
_CANNOT_HONOUR = {
    "sinks": "a sink for each token",
    "head_mask": "weights scaled for each head",
}


#: These compute on their mask, so they get eager attention's.
_NEED_A_TENSOR = ("deepseek_v4", "t5gemma2")


def register() -> None:
    """Add "flexattn" to transformers' registries of attention functions and of masks, and let it into continuous
    batching. Calling it again is harmless."""
    AttentionInterface.register("flexattn", _attend)
    AttentionMaskInterface.register("flexattn", _build_mask)
    paged_cache.register()
    indexers.register()


def _build_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | Tensor = 0,
    mask_function: MaskMod = masks.causal,
    attention_mask: Tensor | BlockMask | None = None,
    allow_is_causal_skip: bool = False,
    allow_is_bidirectional_skip: bool = False,
    local_size: int | None = None,
    config: Any = None,
    device: torch.device | str = "cpu",
    dtype: torch.dtype = torch.float32,
    **_: Any,
) -> BlockMask | Tensor | None:
    """Runs once a step for each kind of layer. `attention_mask` is (B, tokens so far), and false at padding."""
    if isinstance(attention_mask, BlockMask):  # the user's own, or one that `generate` had built ahead
        return attention_mask
    needs_tensor = getattr(config, "model_type", "").startswith(_NEED_A_TENSOR)
    if allow_is_bidirectional_skip and attention_mask is None and local_size is None:
        return None
    if attention_mask is not None and _pads_no_key(attention_mask, kv_offset, kv_length):
        attention_mask = None
    is_one_token = q_length == 1 and isinstance(q_offset, int) and isinstance(kv_offset, int)
    if allow_is_causal_skip and attention_mask is None and local_size is None and is_one_token and not needs_tensor:
        if kv_offset + kv_length == q_offset + 1:  # it sees every key
            return None
    # A static cache counts its tokens in a tensor, which it advances before the first layer attends.
    first_q, first_kv = (first.clone() if isinstance(first, Tensor) else first for first in (q_offset, kv_offset))

    def in_model(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return mask_function(b, h, q_idx + first_q, kv_idx + first_kv)

    real = None if attention_mask is None else _real_keys(attention_mask, batch_size, first_kv, kv_length)
    chunk = local_size if local_size == getattr(config, "attention_chunk_size", None) else None
    model = ModelMask(in_model, real, chunk, allow_is_causal_skip)
    if needs_tensor:
        visible = create_mask(model.visible(in_model), batch_size, 1, q_length, kv_length, device)
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)
    mask: Any = model.build((batch_size, q_length, kv_length), device, in_model)
    mask._of_model = model
    return mask


def _pads_no_key(attention_mask: Tensor, first: int | Tensor, count: int) -> bool:
    """It waits for the device, as transformers does for SDPA. Without padding, most masks are windows or none."""
    if cannot_look() or not isinstance(first, int) or first + count > attention_mask.shape[1]:
        return False
    return not attention_mask.is_meta and bool(attention_mask.all())


def _real_keys(attention_mask: Tensor, batch: int, first: int | Tensor, count: int) -> Tensor:
    """A static cache's keys run on past the tokens so far."""
    tokens = attention_mask.shape[1]
    positions = torch.arange(count, device=attention_mask.device) + first
    return (attention_mask[:, positions.clamp(max=tokens - 1)].bool() & (positions < tokens)).expand(batch, -1)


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
    position_ids: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: indexers.Blocks | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes (B, heads, length, D). Returns (B, Lq, H, Dv), and the weights if they were asked for."""
    _refuse_what_would_be_lost(module, others)
    is_indexed = indices is not None or block_indices is not None
    cap = None if softcap is None else mods.soft_cap(softcap)
    running: Any = {"sink": s_aux, "kernel_options": kernel_options, "batch_invariant": batch_invariant}
    if "read_index" in others:  # continuous batching
        step = others.get(paged_cache.STEP)
        if step is None or attention_mask is not None or position_bias is not None or is_indexed:
            raise ValueError(
                f"{type(module).__name__} has a mask, a bias or an indexer of its own, or takes another layer's keys; "
                "for continuous batching, load this model with another attn_implementation"
            )
        both = (cu_seq_lens_q, cu_seq_lens_k)
        return paged_cache.attend(step, query, key, value, both, score_mod=cap, scale=scaling, **running), None
    if query.shape[0] == 1 and key.shape[0] != 1:  # learned queries
        query = query.expand(key.shape[0], -1, -1, -1)
    shape = (*query.shape[:3], key.shape[2])
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    add_mask, block_mask, mask_mod = _masking(attention_mask, causal and not is_indexed, shape)
    offsets = None if cu_seq_lens_q is None and cu_seq_lens_k is None else (cu_seq_lens_q, cu_seq_lens_k)
    chosen: Any = {}
    if is_indexed:
        chosen, of_indexer = _choice(module, query, key, attention_mask, indices, block_indices, offsets is not None)
        mask_mod = all_of([mask_mod, of_indexer])
    if block_mask is not None:
        block_mask = _within_sequences(adopt(block_mask), offsets, position_ids if causal else None, query, key)
    elif offsets is not None:
        mask_mod = all_of([mask_mod, packed_rows.same_sequence(_starts(offsets, query, key))])
    add_bias = None if position_bias is None else mods_of(position_bias, shape)[0]
    pairs = (in_turn([cap, add_bias, add_mask]), block_mask, scaling, True)
    running |= {"dropout_p": dropout, "deterministic": deterministic or None}
    out = flex_attention(query, key, value, *pairs, mask_mod=mask_mod, **running | chosen)
    weights = None
    if output_attentions:
        weights = attention_weights(query, key, *pairs, mask_mod=mask_mod, sink=s_aux, **chosen)
        weights = (indexers.over_all_keys(weights, shape[3], **chosen) if chosen else weights).to(out.dtype)
    return out.transpose(1, 2).contiguous(), weights


def _choice(
    module: torch.nn.Module, query: Tensor, key: Tensor, mask: Any, indices: Tensor | None, blocks: Any, is_packed: bool
) -> tuple[dict[str, Any], MaskMod | None]:
    """Of the model's indexer."""
    if isinstance(blocks, indexers.Blocks):
        if is_packed:
            raise ValueError(f"{type(module).__name__} chooses blocks across packed sequences; pad them instead")
        return indexers.for_blocks(blocks, query.shape[2], key.shape[2])
    if indices is None or blocks is not None or not isinstance(mask, Tensor):
        raise ValueError(
            f"{type(module).__name__} attends with `{'indices' if blocks is None else 'block_indices'}`, but without "
            "the mask that says what else is hidden; use transformers 5.27, or another attn_implementation"
        )
    return indexers.for_indices(indices, query, key)


def _refuse_what_would_be_lost(module: torch.nn.Module, keywords: dict[str, Any]) -> None:
    for name, meaning in _CANNOT_HONOUR.items():
        if keywords.get(name) is not None:
            raise ValueError(
                f"{type(module).__name__} attends with `{name}` ({meaning}), which flexattn's adapter does not take; "
                "load this model with another attn_implementation"
            )
    if type(module).__name__ == "DogeAttention":  # nothing that arrives here shows whether it has
        raise ValueError("Doge drops a BlockMask before it attends; load this model with another attn_implementation")


def _masking(
    mask: Tensor | BlockMask | TorchBlockMask | None, causal: bool, shape: tuple[int, ...]
) -> tuple[ScoreMod | None, BlockMask | TorchBlockMask | None, MaskMod | None]:
    if isinstance(mask, Tensor):
        add_mask, read_mask = mods_of(mask[..., : shape[3]], shape)
        return add_mask, None, read_mask
    if mask is None and causal and shape[2] > 1:  # transformers' rule for a model that builds no mask
        return None, None, masks.causal
    return None, mask, None


def _within_sequences(mask: BlockMask, offsets: Any, positions: Tensor | None, query: Tensor, key: Tensor) -> BlockMask:
    """The mask, cut into the sequences that are packed in its rows."""
    # Gemma 4's last layers keep only the last queries, but all marks of sequences.
    if mask._sliced_from is not None and mask._is_its_mod():
        whole, tokens = mask._sliced_from
        sides = [x[:, :, :1].expand(-1, -1, n, -1) for x, n in zip((query, key), whole.seq_lengths, strict=True)]
        packed = _within_sequences(whole, offsets, positions, *sides)
        return mask if packed is whole else packed[tokens]
    if (model := getattr(mask, "_of_model", None)) is not None:
        cut = _packed_models_mask(model, offsets, positions, query, key)
        return mask if cut is None else cut
    return mask if offsets is None else packed_rows.cut_users_mask(mask, _starts(offsets, query, key), query, key)


def _starts(offsets: tuple[Tensor | None, Tensor | None], query: Tensor, key: Tensor) -> Tensor:
    """Queries and keys are the same tokens, so either side's offsets serve."""
    first, second = (offsets[n] if offsets[n] is not None else offsets[1 - n] for n in (0, 1))
    assert first is not None and second is not None
    starts = packed_rows.starts_by_offsets(first, query, key)
    if second is not first:
        agree = (packed_rows.starts_by_offsets(second, query, key) == starts).all()
        require(agree, "cu_seq_lens_q and cu_seq_lens_k differ, but packed sequences take no cache")
    return starts


def _packed_models_mask(
    model: ModelMask, offsets: Any, positions: Tensor | None, query: Tensor, key: Tensor
) -> BlockMask | None:
    """None if no sequences are packed. transformers itself looks at the positions only without a cache or padding."""
    marks = list(offsets or [positions])
    if not cannot_look() and model.packed and [*map(id, model.packed[0])] == [*map(id, marks)]:
        return model.packed[1]
    starts, length = None, query.shape[2]
    if offsets is not None:
        starts = _starts(offsets, query, key)
    elif model.is_plain and positions is not None and positions.ndim == 2 and length > 1:
        if positions.shape[1] == length and key.shape[2] == length:
            starts = packed_rows.starts_by_positions(positions, model, query.shape[0])
    mask = None if starts is None else packed_rows.cut_models_mask(model, starts)
    if not cannot_look():
        model.packed = (marks, mask)
    return mask
