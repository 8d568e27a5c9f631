"""Ready-made mask mods. They are plain mods, so copy and change them, or join them with `and_masks` and `or_masks`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flexattn.sparsity.base_mask import MaskMod

__all__ = ["causal", "chunked", "documents", "neighbourhood", "prefix_lm", "sliding_window"]


def causal(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Each query sees the keys up to its own position."""
    return q_idx >= kv_idx


def sliding_window(before: int, after: int = 0) -> MaskMod:
    """Each query sees the key at its own position, `before` earlier keys and `after` later ones."""
    if before < 0 or after < 0:
        raise ValueError(f"before and after are {before} and {after}, but count keys, so neither may be negative")

    def in_window(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return (q_idx - kv_idx <= before) & (kv_idx - q_idx <= after)

    return in_window


def prefix_lm(prefix_length: int | Tensor) -> MaskMod:
    """Every query sees the prefix, and the rest is causal. The length is one number, or a tensor of shape (B,)."""
    if isinstance(prefix_length, Tensor) and prefix_length.ndim > 1:
        raise ValueError(f"prefix_length has shape {tuple(prefix_length.shape)}, but must be one number or (B,)")

    def in_prefix_or_past(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        length = prefix_length[b] if isinstance(prefix_length, Tensor) and prefix_length.ndim else prefix_length
        return (kv_idx < length) | (q_idx >= kv_idx)

    return in_prefix_or_past


def documents(document_ids: Tensor) -> MaskMod:
    """Each query sees the keys that have its id, in both directions. The ids are (L,) or (B, L), in any order."""
    if document_ids.ndim not in (1, 2):
        raise ValueError(f"document_ids has shape {tuple(document_ids.shape)}, but must be (L,) or (B, L)")

    def in_document(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        ids = document_ids[b] if document_ids.ndim == 2 else document_ids
        return ids[q_idx] == ids[kv_idx]

    return in_document


def chunked(size: int) -> MaskMod:
    """Each query sees its own chunk of `size` positions, in both directions."""
    if size < 1:
        raise ValueError(f"size is {size}, but a chunk has at least one position")

    def in_chunk(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return q_idx // size == kv_idx // size

    return in_chunk


def neighbourhood(grid: Sequence[int], window: int | Sequence[int]) -> MaskMod:
    """Each token of an image or a video sees a window around itself.

    Args:
        grid: Such as (height, width) or (frames, height, width). The tokens are that grid, flattened.
        window: Its size along each dimension. At an edge it moves inwards, so every query sees as many keys. An even
            one has its extra position before the query.
    """
    sizes = [window] * len(grid) if isinstance(window, int) else list(window)
    if len(sizes) != len(grid) or not all(1 <= size <= length for size, length in zip(sizes, grid, strict=True)):
        raise ValueError(f"window is {window}, but needs a size from 1 to the grid's for each dimension of {grid}")
    strides = [math.prod(grid[dimension + 1 :]) for dimension in range(len(grid))]

    def in_neighbourhood(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        visible = b.new_ones((), dtype=torch.bool)
        for length, size, stride in zip(grid, sizes, strides, strict=True):
            first = (q_idx // stride % length - size // 2).clamp(0, length - size)
            place = kv_idx // stride % length
            visible = visible & (place >= first) & (place < first + size)
        return visible

    return in_neighbourhood
