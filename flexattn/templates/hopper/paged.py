"""Launches the Hopper forward on a paged cache."""

from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.templates.hopper import tiles as tiling
from flexattn.templates.hopper.backend import launch_forward
from flexattn.templates.hopper.descriptors import is_aligned
from flexattn.templates.packing import Placement
from flexattn.templates.paged import work as paged_work
from flexattn.templates.problem import Problem, Results


def obstacle(problem: Problem) -> str | None:
    caches, dtype = (problem.key, problem.value), problem.query.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return f"takes bfloat16 and float16, not {dtype}"
    if any(cache.dtype != dtype for cache in caches):
        return "takes only a cache of the query's dtype"
    if any(cache.shape[3] > 256 or cache.shape[3] % 8 for cache in caches):
        return "takes head dims that are multiples of 8 up to 256"
    return (
        None if all(map(is_aligned, caches)) else "takes only a cache whose rows are contiguous and aligned to 16 bytes"
    )


def forward(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any], fewest: int) -> Placement:
    """For the sequences that have at least the `fewest` queries."""
    tiles, pages = tiling.for_forward(problem, mods.simplified), cache["pages"]
    presence = paged_work.new_presence(problem, tiles.kv)
    work = paged_work.schedule(problem, mods, (tiles.q, tiles.kv), tiles.kernel, pages, fewest, presence)
    launch_forward(problem, mods, work, tiles, results, pages, (presence, *cache["scales"]))
    return work.placement
