"""A mask's blocks as text."""

import itertools

import torch

from flexattn.sparsity.states import count_blocks


def draw(listed: torch.Tensor, grid_size: int | tuple[int, int], limit: int) -> str:
    """`listed` is (..., query blocks, key blocks). A cell is solid if all its blocks are listed, and light if some."""
    most = (grid_size, grid_size) if isinstance(grid_size, int) else grid_size
    steps = [1 if n == -1 else max(1, count_blocks(size, n)) for size, n in zip(listed.shape[-2:], most, strict=True)]
    places = list(itertools.product(*map(range, listed.shape[:-2])))
    pictures = []
    for place in places[: limit if limit >= 0 else None]:
        rows = (band.split(steps[1], dim=1) for band in listed[place].cpu().split(steps[0]))
        lines = ("".join("██" if cell.all() else "░░" if cell.any() else "  " for cell in row) for row in rows)
        pictures.append("\n".join([str(place), *lines, ""]))
    if len(pictures) < len(places):
        pictures.append(f"... and {len(places) - len(pictures)} more: raise `limit`, or index the mask")
    return "\n".join(pictures)
