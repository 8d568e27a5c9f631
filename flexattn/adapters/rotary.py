"""Rotary position embeddings, as `flash_attn_with_kvcache` applies them."""

import torch
from torch import Tensor

from flexattn.errors import can_read, require
from flexattn.runtime.execution import accumulation_dtype


def checked_tables(
    cos: Tensor | None, sin: Tensor | None, q: Tensor, starts: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """`count` positions will be read from each of `starts` on."""
    if not isinstance(cos, Tensor) or not isinstance(sin, Tensor):
        raise TypeError("rotary_cos and rotary_sin must both be tensors")
    if cos.ndim != 2 or sin.shape != cos.shape or 2 * cos.shape[1] > q.shape[3]:
        raise ValueError(
            f"rotary_cos and rotary_sin are {tuple(cos.shape)} and {tuple(sin.shape)}, "
            f"but must both be (positions, at most {q.shape[3] // 2})"
        )
    inside = (starts + count <= len(cos)).all()
    if can_read(inside) and not inside:
        raise ValueError(f"rotary_cos has {len(cos)} positions, but a sequence reaches {int(starts.max()) + count}")
    require(inside, "rotary_cos has fewer positions than a sequence reaches")
    return cos, sin


def rotate(tokens: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`tokens` is (B, L, H, D), and `positions` (B, L or 1). Dims beyond twice the tables' width stay as they are."""
    dtype, half = accumulation_dtype(tokens.dtype), cos.shape[1]
    cos, sin = cos[positions].unsqueeze(2).to(dtype), sin[positions].unsqueeze(2).to(dtype)
    pairs, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    first, second = tokens[..., : 2 * half].unflatten(-1, pairs).unbind(axis)
    turned = torch.stack([first * cos - second * sin, first * sin + second * cos], axis).flatten(-2)
    return torch.cat([turned.to(tokens.dtype), tokens[..., 2 * half :]], -1)
