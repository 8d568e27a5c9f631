"""Launches the decoding kernel. Every size here follows from shapes, so a CUDA graph replays as lengths grow."""

from typing import Any, NamedTuple

import torch

from flexattn.compiler import codegen
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.options import MOST_SPLITS
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.decoding.attend import attention_decode
from flexattn.templates.decoding.splits import PAGES_AT_ONCE, RUN, SUBSETS, merge_parts, share_out
from flexattn.templates.packing import Placement
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.triton import tiles
from flexattn.templates.triton.backend import demand_of, precision_of

_SHARE_OUT = Template(share_out, aligned=(), asserts=True)
_DECODE = Template(attention_decode, aligned=("query", "key", "value", "out", "parts"), asserts=True)
_MERGE = Template(merge_parts, aligned=("out", "parts"))

_ROLE = codegen.Kernel(key_rows=False)

#: Programs that a processor runs at once. To start each kernel early, as a dependent launch, gains 1% at best.
RESIDENT = 2

#: A split of fewer keys costs more to merge than it saves.
FEWEST_KEYS = 128

_SHARING_WARPS = 4


class _Sharing(NamedTuple):
    """The counts are for each key head. In a ragged batch they are bounds."""

    programs: int
    parts: int
    splits: int  # of a dense batch; the fewest that a tile with parts has
    placement: Placement


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results, decodes=True)
    target, cache = problem.target, cache_arguments(problem)
    steps, kv_heads, packed = problem.steps, problem.key.shape[1], problem.is_packed
    rows = problem.query.shape[2] * (problem.query.shape[1] // kv_heads)
    mean_rows = count_blocks(rows, larger(1, problem.extent.batch) if packed else 1)
    demand = demand_of(problem, mods, _ROLE)
    is_float8 = problem.key.element_size() == 1
    if problem.invariant:
        tiling = tiles.choose_for_invariance(target, demand)
    else:
        tiling = tiles.choose_for_decoding(mean_rows, problem.is_paged, is_float8, target, demand, problem.tuning)
    sharing, bound = _share(problem, rows, tiling, cache["pages"]), mods.for_kernel(_ROLE)
    part_rows = larger(1, sharing.parts) * kv_heads * tiling.rows
    lanes = count_blocks(smaller(rows, tiling.rows), sharing.splits)
    widths = (padded_width(problem.value), 2)
    shared: dict[str, Any] = {
        "out": strided(results.out, packed),
        "stats": row_passes.stats_of(problem, results),
        "parts": tuple(steps.new((part_rows, width), torch.float32) for width in widths),
        "sizes": scheduling.sizes_of(problem),
        "walk": (kv_heads, int(problem.bottom_right), sharing.splits, lanes),
        "placement": sharing.placement,
        "ROWS": tiling.rows,
        "PACKED": packed,
        "INVARIANT": problem.invariant,
    }
    _DECODE.launch(
        steps,
        sharing.programs * kv_heads,
        bound.source,
        {"num_warps": tiling.warps, "num_stages": tiling.stages},
        query=strided(problem.query, packed),
        **cache,
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        TILE=tiling.columns,
        PRECISION=precision_of(problem),
        DIVIDES=mods.faults is not None and mods.faults.divides,
        **shared,
    )
    if sharing.parts:
        _MERGE.launch(steps, sharing.parts * kv_heads * lanes, None, {"num_warps": 4}, **shared)
    if packed:
        row_passes.clear_padding(steps, sharing.placement, [results.out], stats=shared["stats"])


def _share(problem: Problem, rows: int, tiling: tiles.Tiling, pages: tuple[Any, ...]) -> _Sharing:
    """One wave of programs, unless the tiles of rows are more than that."""
    (batch, heads, _, _), kv_heads, sequences = problem.query.shape, problem.key.shape[1], problem.extent.batch
    row_tiles = rows // tiling.rows + sequences if problem.is_packed else batch * count_blocks(rows, tiling.rows)
    budget, fewest = RESIDENT * problem.target.processors // kv_heads, count_blocks(FEWEST_KEYS, tiling.columns)
    if "SPLIT_KV" in problem.tuning:
        budget, fewest = problem.tuning["SPLIT_KV"] * row_tiles, 1
    room = problem.extras.key_room(problem.key)
    subsets = smaller(count_blocks(room, tiling.columns * RUN.value), SUBSETS.value)
    if not (problem.is_packed or problem.is_paged):
        most = smaller(count_blocks(room, tiling.columns) // fewest, MOST_SPLITS)
        splits = larger(1, smaller(budget // row_tiles, most))
        splits = subsets if problem.invariant and splits > 1 else splits
        return _Sharing(row_tiles * splits, row_tiles * splits * (splits > 1), splits, ())
    sides = packing.sides_of_problem(problem)
    given = packing.placement_arguments(problem.steps, sides, sequences, problem.blocks, _SHARING_WARPS)
    given |= {"pages": pages, "sizes": (heads // kv_heads, budget, fewest), "TILES": (tiling.rows, tiling.columns)}
    given["INVARIANT"] = problem.invariant
    _SHARE_OUT.launch(problem.steps, 1 + page_checks(problem), None, {"num_warps": _SHARING_WARPS}, **given)
    if problem.invariant:  # each tile of rows that is split has taken at least 2 of the budget
        budget = smaller(budget // 2, row_tiles) * subsets * (subsets > 1)
    return _Sharing(row_tiles + budget, budget * (budget > 1), 2, given["placement"])


def page_checks(problem: Problem) -> int:
    """The programs that `check_pages` takes."""
    table = problem.extras.page_table
    return 0 if table is None else table.shape[0] * count_blocks(table.shape[1], PAGES_AT_ONCE.value)


def cache_arguments(problem: Problem) -> dict[str, Any]:
    extras, target, (pages, _, page_size, _) = problem.extras, problem.target, problem.key.shape
    page_table = extras.page_table
    if page_table is not None and page_table.stride(1) != 1:
        page_table = page_table.contiguous()
    arguments = {
        "pages": () if page_table is None else (page_table, page_table.stride(0), pages, Literal(page_size)),
        "scales": tuple(() if x is None else (x, x.stride(0)) for x in (extras.k_scale, extras.v_scale)),
    }
    has_float8 = target.nvidia and target.capability >= (8, 9)
    for name, cache in (("key", problem.key), ("value", problem.value)):
        readable = cache.view(torch.uint8) if cache.element_size() == 1 and not has_float8 else cache
        arguments[name] = strided(readable, problem.is_packed and page_table is None)
    return arguments
