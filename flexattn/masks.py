"""Ready-made mask mods. They are plain mods, so copy and change them, or join them with `and_masks` and `or_masks`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn.sparsity.base_mask import MaskMod

__all__ = ["causal", "chunked", "documents", "neighbourhood", "prefix_lm", "sliding_window", "tile_order"]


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


def neighbourhood(grid: Sequence[int], window: int | Sequence[int], tile: int | Sequence[int] | None = None) -> MaskMod:
    """Each token of an image or a video sees a window around itself.

    Args:
        grid: Such as (height, width) or (frames, height, width). The tokens are that grid, flattened.
        window: Its size along each dimension. At an edge it moves inwards, so every query sees as many keys. An even
            one has its extra position before the query.
        tile: The tokens are in the order of `tile_order(grid, tile)`. With tiles of a block's tokens, far fewer
            blocks are visible.
    """
    sizes = _for_each(grid, window)
    if len(sizes) != len(grid) or not all(1 <= size <= length for size, length in zip(sizes, grid, strict=True)):
        raise ValueError(f"window is {window}, but needs a size from 1 to the grid's for each dimension of {grid}")
    lengths, sides = list(grid), None if tile is None else _tile_sides(grid, tile)
    strides = [math.prod(grid[dimension + 1 :]) for dimension in range(len(grid))]

    # Its steps keep their order, since an exported program compares the text of a mask that it is given.
    def in_neighbourhood(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        visible = b.new_ones((), dtype=torch.bool)
        for length, size, stride in zip(lengths, sizes, strides, strict=True):
            first = (q_idx // stride % length - size // 2).clamp(0, length - size)
            place = kv_idx // stride % length
            visible = visible & (place >= first) & (place < first + size)
        return visible

    def in_tiled_neighbourhood(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        visible = b.new_ones((), dtype=torch.bool)
        centres, places = _point(q_idx, lengths, sides, strides), _point(kv_idx, lengths, sides, strides)
        for length, size, centre, place in zip(lengths, sizes, centres, places, strict=True):
            first = (centre - size // 2).clamp(0, length - size)
            visible = visible & (place >= first) & (place < first + size)
        return visible

    return in_neighbourhood if sides is None else in_tiled_neighbourhood


def tile_order(grid: Sequence[int], tile: int | Sequence[int], device: torch.device | str | None = None) -> Tensor:
    """The row-major positions of a grid's tokens, tile by tile: `tokens[order]` is in that order.

    Tiles, and the tokens within each, come in row-major order. Those at the far edges may be smaller.
    """
    sides, positions = _tile_sides(grid, tile), torch.arange(math.prod(grid), device=device)
    tiles = torch.zeros_like(positions)
    for dimension, (length, side) in enumerate(zip(grid, sides, strict=True)):
        tiles = tiles * length + positions // math.prod(grid[dimension + 1 :]) % length // side
    return tiles.argsort(stable=True)


def _for_each(grid: Sequence[int], sizes: int | Sequence[int]) -> list[int]:
    return [sizes] * len(grid) if isinstance(sizes, int) else list(sizes)


def _tile_sides(grid: Sequence[int], tile: int | Sequence[int]) -> list[int]:
    sides = _for_each(grid, tile)
    if len(sides) != len(grid) or min(sides) < 1:
        raise ValueError(f"tile is {tile}, but needs a positive size for each dimension of {grid}")
    return [min(side, length) for side, length in zip(sides, grid, strict=True)]


def _point(index: Tensor, lengths: Any, sides: Any, strides: Any) -> Any:
    """The coordinates of the token that stands at `index` in the tiles' order.

    The lower limit of an extent and the limits of a coordinate change nothing, but let the compiler prove their ranges.
    """
    rest = index % (lengths[0] * strides[0])
    corner: Any = ()
    extents: Any = ()
    volume: Any = 1  # of its tile, in the dimensions so far
    for length, side, stride in zip(lengths, sides, strides, strict=True):
        slab = volume * side * stride
        start, rest = rest // slab * side, rest % slab
        extent = (length - start).clamp(1, side) if length % side else side
        corner, extents, volume = (*corner, start), (*extents, extent), volume * extent
    volumes: Any = (1,)  # of a tile, in the dimensions after each
    for extent in extents[:0:-1]:
        volumes = (volumes[0] * extent, *volumes)
    point: Any = ()
    for start, volume, length in zip(corner, volumes, lengths, strict=True):
        place, rest = start + rest // volume, rest % volume
        point = (*point, place if isinstance(volumes[0], int) else place.clamp(0, length - 1))
    return point
