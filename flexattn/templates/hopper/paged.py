"""Launches the Hopper forward on a paged cache."""

from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal
from flexattn.templates.hopper import tiles as tiling
from flexattn.templates.hopper.backend import launch_forward
from flexattn.templates.hopper.descriptors import describe, is_aligned, outer_strides, tile_width
from flexattn.templates.packing import Placement
from flexattn.templates.paged import work as paged_work
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import strided

#: The fewest keys that are worth a copy by TMA
_LEAST_PIECE = 16


def obstacle(problem: Problem) -> str | None:
    caches, dtype = (problem.key, problem.value), problem.query.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 and float16, not {dtype}"
    if any(cache.shape[3] > 256 or cache.shape[3] % 8 for cache in caches):
        return "takes head dims that are multiples of 8 up to 256"
    return None


def forward(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any], fewest: int) -> Placement:
    """For the sequences that have at least the `fewest` queries."""
    tiles, pages = tiling.for_forward(problem, mods.simplified), cache["pages"]
    presence = paged_work.new_presence(problem, tiles.kv)
    work = paged_work.schedule(problem, mods, (tiles.q, tiles.kv), tiles.kernel, pages, fewest, presence)
    launch_forward(problem, mods, work, tiles, results, _described(problem, tiles), pages, (presence, *cache["scales"]))
    return work.placement


def _described(problem: Problem, tiles: tiling.Tiles) -> dict[str, Any]:
    """As `gathering` takes them."""
    caches, page_size = {"key": problem.key, "value": problem.value}, int(problem.key.shape[2])
    is_copied = {name: cache.dtype == problem.query.dtype and is_aligned(cache) for name, cache in caches.items()}
    piece = min(page_size & -page_size, tiles.kv)
    if piece >= _LEAST_PIECE and all(is_copied.values()) and _may_be_bounded(problem.value):
        key, value = (describe(cache, piece, packed=False, width=64) for cache in caches.values())
        return {"key": (key,), "value": (value, describe(problem.value, piece, packed=False, bounded=True, width=64))}
    return {name: (*strided(x, least_width=tile_width(x)), Literal(is_copied[name])) for name, x in caches.items()}


def _may_be_bounded(cache: torch.Tensor) -> bool:
    """Such a descriptor reaches each page in whole rows, which it counts in 32 bits."""
    page_stride, _, row_stride = outer_strides(cache)
    if row_stride == 0 or page_stride % row_stride:
        return False
    return bool(cache.shape[0] * (page_stride // row_stride) + cache.shape[2] < 2**30 - 1)
