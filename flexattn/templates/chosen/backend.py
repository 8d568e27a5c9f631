"""Launches the kernels for chosen keys. Every size here follows from shapes, so a CUDA graph replays on new lists."""

from typing import Any

import torch

from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.options import MOST_SPLITS
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import read_checks, row_passes, tabulation
from flexattn.templates.caches import cache_arguments
from flexattn.templates.chosen.differentiation import backward
from flexattn.templates.chosen.forward import attention_chosen, merge_chosen, weigh_chosen
from flexattn.templates.chosen.launching import (
    ROLE,
    TENSORS,
    count_head_tiles,
    launch,
    places_of,
    tile_arguments,
    tiling_for,
)
from flexattn.templates.decoding.sharing import FEWEST_KEYS, RESIDENT
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.triton import tiles

Tensor = torch.Tensor

_FORWARD = Template(attention_chosen, TENSORS, asserts=True)
_MERGE = Template(merge_chosen, TENSORS)
_WEIGH = Template(weigh_chosen, TENSORS, asserts=True)

__all__ = ["backward", "forward", "merge", "share", "weigh"]


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.for_chosen_keys(problem, tabulation.prepare(problem))
    cache, tiling = cache_arguments(problem), tiling_for(tiles.FORWARD, problem, mods)
    programs, shared = share(problem, results, tiling, cache["pages"])
    pins = problem.invariant and problem.target.nvidia
    given = cache | shared | tile_arguments(problem, tiling) | {"query": strided(problem.query, problem.is_packed)}
    launch(_FORWARD, programs, problem, mods, ROLE, tiling, **given, PINS=pins)
    merge(problem, tiling, shared)
    row_passes.clear_padding_of_results(problem, shared["placement"], results)


def share(
    problem: Problem, results: Results, tiling: tiles.Tiling, pages: tuple[Any, ...], resident: int = RESIDENT
) -> tuple[int, dict[str, Any]]:
    """A forward's programs, and the arguments that it has in common with the merge."""
    head_tiles = count_head_tiles(problem, tiling)
    splits = _splits(problem, head_tiles, tiling, resident)
    part_rows, widths = larger(1, head_tiles * tiling.rows * splits * (splits > 1)), (padded_width(problem.value), 2)
    return head_tiles * splits, places_of(problem, tiling, pages, splits) | {
        "out": strided(results.out, problem.is_packed),
        "stats": row_passes.stats_of(problem, results),
        "parts": tuple(problem.steps.new((part_rows, width), torch.float32) for width in widths),
    }


def merge(problem: Problem, tiling: tiles.Tiling, arguments: dict[str, Any]) -> None:
    *_, splits = arguments["walk"]
    if splits > 1:
        _MERGE.launch(
            problem.steps, count_head_tiles(problem, tiling) * tiling.rows, None, {"num_warps": 4}, **arguments
        )


def weigh(problem: Problem, rows: Tensor, result: Tensor, sums_heads: bool) -> None:
    """`result` is zeroed."""
    mods, sink = read_checks.for_chosen_keys(problem, tabulation.prepare(problem)), problem.extras.sink
    tiling = tiling_for(tiles.FORWARD, problem, mods)
    given = places_of(problem, tiling) | {
        "query": strided(problem.query, problem.is_packed),
        "key": strided(problem.key, problem.is_packed),
        "result": result,
        "rows": (rows.contiguous(), rows.shape[0]),
        "sinks": () if sink is None else (sink.contiguous(), Literal(True)),
        "SUMS": sums_heads,
    }
    programs = problem.query.shape[0] * problem.key.shape[1] * rows.shape[0]
    launch(_WEIGH, programs, problem, mods, ROLE, tiling, **given, **tile_arguments(problem, tiling))


def _splits(problem: Problem, head_tiles: int, tiling: tiles.Tiling, resident: int) -> int:
    """Enough for one wave of programs."""
    assert problem.chosen is not None
    if problem.invariant:
        return 1
    if "SPLIT_KV" in problem.tuning:
        return smaller(problem.tuning["SPLIT_KV"], count_blocks(problem.chosen.slots, tiling.columns))
    most = smaller(problem.chosen.slots // max(FEWEST_KEYS, tiling.columns), MOST_SPLITS)
    return larger(1, smaller(resident * problem.target.processors // head_tiles, most))
