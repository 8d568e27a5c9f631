"""`scaled_dot_product_attention`."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flexattn import masks
from flexattn.adapters.combining import all_of, in_turn
from flexattn.api.attention import flex_attention
from flexattn.api.preparation import ScoreMod
from flexattn.sparsity.base_mask import MaskMod


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, with mods.

    Args:
        query: (..., H, Lq, D). The dimensions before the heads broadcast, and `b` counts through them all.
        key: (..., Hkv, Lk, D).
        value: (..., Hkv, Lk, Dv).
        attn_mask: Broadcasts to (..., H, Lq, Lk). Bools say which pairs are visible. Floats are added to the score
            after `score_mod`, and get a gradient.
        dropout_p: The chance that a weight is dropped.
        is_causal: Query `i` sees the keys up to `i`, whatever the lengths.
        scale: By default `1 / sqrt(D)`.
        enable_gqa: Allows H to be a multiple of Hkv.
        score_mod: Changes one score.
        mask_mod: Hides pairs. A pair is visible if this, `attn_mask` and `is_causal` all show it.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        if tensor.ndim < 2:
            raise ValueError(f"{name} must be (..., length, head dim), but its shape is {tuple(tensor.shape)}")
    if query.is_nested or key.is_nested or value.is_nested:
        if attn_mask is not None:
            raise ValueError("nested tensors take no attn_mask; pass a mask_mod or a score_mod")
        leading: tuple[int, ...] = (query.shape[0], query.shape[1])
    else:
        leading = _leading_shape(query, key, value, enable_gqa)
        query, key, value = _four_dimensional(query, key, value, leading)
    add_mask = read_mask = None
    if attn_mask is not None:
        add_mask, read_mask = mods_of(attn_mask, (*leading, query.shape[2], key.shape[2]))
    scoring, masking = (
        in_turn([score_mod, add_mask]),
        all_of([masks.causal if is_causal else None, read_mask, mask_mod]),
    )
    out = flex_attention(query, key, value, scoring, None, scale, True, mask_mod=masking, dropout_p=dropout_p)
    return out if len(leading) == 2 else out.reshape(*leading, *out.shape[2:])


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """The output's, without its last two dimensions."""
    grouped = enable_gqa and query.ndim > 2
    shapes = [query.shape[:-2], *((*t.shape[:-3], 1) if grouped else t.shape[:-2] for t in (key, value))]
    rank = max(len(shape) for shape in shapes)
    leading = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if size != 1 and leading[axis] != 1 and size != leading[axis]:
                raise ValueError(
                    f"query, key and value are {tuple(query.shape)}, {tuple(key.shape)} and {tuple(value.shape)}; "
                    "all but their last two dimensions must broadcast, and grouped queries need enable_gqa=True"
                )
            leading[axis] = leading[axis] if size == 1 else size
    return tuple(leading)


def _four_dimensional(query: Tensor, key: Tensor, value: Tensor, leading: Sequence[int]) -> list[Tensor]:
    """Keys and values that all batch entries or heads share stay shared, so their gradients are not formed for each."""
    *batch, heads = leading or (1,)
    key_heads, value_heads = (t.shape[-3] if t.ndim > 2 else 1 for t in (key, value))
    if key_heads != value_heads and key_heads != 1 and value_heads != 1:
        if not (key_heads and value_heads) or heads % key_heads or heads % value_heads:
            raise ValueError(f"key has {key_heads} heads and value has {value_heads}; each must divide query's {heads}")
        key_heads = value_heads = math.lcm(key_heads, value_heads)
        key, value = (t.repeat_interleave(key_heads // t.shape[-3], -3) for t in (key, value))
    shared = math.prod(key.shape[:-3]) == 1 and math.prod(value.shape[:-3]) == 1
    of_keys = ([1] * len(batch) if shared else batch, value_heads if key_heads == 1 else key_heads)
    return [_broadcast(query, batch, heads), _broadcast(key, *of_keys), _broadcast(value, *of_keys)]


def _broadcast(tensor: Tensor, batch: Sequence[int], heads: int) -> Tensor:
    shape = (math.prod(batch), heads, *tensor.shape[-2:])
    if len(batch) == 1 and tensor.shape == shape:
        return tensor
    return tensor.expand(*batch, *shape[1:]).reshape(shape)


def mods_of(attn_mask: Tensor, shape: Sequence[int]) -> tuple[ScoreMod | None, MaskMod | None]:
    """The `score_mod` or the `mask_mod` that applies `attn_mask` to scores of `shape`."""
    if not isinstance(attn_mask, Tensor):
        raise TypeError(f"attn_mask must be a tensor, not a {type(attn_mask).__name__}; a function goes in mask_mod")
    if attn_mask.dtype != torch.bool and not attn_mask.is_floating_point():
        raise ValueError(f"attn_mask is {attn_mask.dtype}, but must be bool or floating-point")
    if type(attn_mask).__module__ == "torch.nn.attention.bias":  # a tensor in name only: it holds no values
        raise TypeError("attn_mask cannot be a CausalBias; use is_causal, or flex_attention's align='bottom_right'")
    aligned = zip(attn_mask.shape[::-1], shape[::-1], strict=False)
    if attn_mask.ndim > len(shape) or any(given != 1 and given != needed for given, needed in aligned):
        raise ValueError(f"attn_mask is {tuple(attn_mask.shape)}, but must broadcast to {tuple(shape)}")
    read = _reader(attn_mask, shape)
    if attn_mask.dtype == torch.bool:
        return None, read
    return lambda score, b, h, q_idx, kv_idx: score + read(b, h, q_idx, kv_idx).to(score.dtype), None


def _reader(tensor: Tensor, shape: Sequence[int]) -> Callable[..., Tensor]:
    """It leaves an index unread where the tensor only repeats, so one block mask serves all those entries or heads."""
    batch = shape[:-3]
    varies = [
        size != 1 and (stride != 0 or tensor.requires_grad)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]

    def read(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        entry = [b] if len(batch) == 1 else [b // math.prod(batch[n + 1 :]) % size for n, size in enumerate(batch)]
        indices = [*entry, h, q_idx, kv_idx][len(entry) + 3 - tensor.ndim :]
        return tensor[tuple(index if used else 0 for index, used in zip(indices, varies, strict=True))]

    return read
