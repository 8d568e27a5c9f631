"""Launches the decoding kernel. Every size here follows from shapes, so a CUDA graph replays as lengths grow."""

from typing import Any, NamedTuple

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.options import MOST_SPLITS
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.caches import cache_arguments, has_float8, page_checks
from flexattn.templates.common.invariance import most_chunks
from flexattn.templates.decoding.attend import attention_decode
from flexattn.templates.decoding.splits import FEW, merge_parts, share_out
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

#: The merge's programs for each processor, at most
_MERGING = 16


class Sharing(NamedTuple):
    """The counts are for each key head. In a ragged batch they are bounds."""

    height: int  # the most rows that a tile really has
    row_tiles: int
    programs: int
    parts: int
    splits: int  # of a dense batch; the fewest that a tile with parts has
    placement: Placement
    few: tuple[Any, ...] = ()  # as `splits` describes it

    @property
    def lanes(self) -> int:
        return count_blocks(self.height, self.splits)


class QueryCounts(NamedTuple):
    """A launch takes the sequences of a packed batch that have from `fewest` to `most` queries."""

    fewest: int
    most: int


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results, decodes=True)
    placement = attend(problem, mods, results, cache_arguments(problem))
    row_passes.clear_padding_of_results(problem, placement, results)


def tiling_for(problem: Problem, mods: CallMods, rows: int) -> tiles.Tiling:
    """For sequences that have so many for each key head."""
    demand, is_float8 = demand_of(problem, mods, _ROLE), problem.key.element_size() == 1
    if problem.invariant:
        is_alone = is_float8 or _has_few_tiles(problem, rows)
        return tiles.choose_for_invariance(rows, is_alone, problem.query.element_size(), problem.target, demand)
    return tiles.choose_for_decoding(rows, problem.is_paged, is_float8, problem.target, demand, problem.tuning)


def _has_few_tiles(problem: Problem, rows: int) -> bool:
    count = problem.extent.batch * problem.key.shape[1] * count_blocks(rows, tiles.ONE_TILE)
    return bool(count <= problem.target.processors)


def attend(
    problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any], taken: QueryCounts | None = None
) -> Placement:
    """The first of several launches checks the pages. A packed batch's padding is left as it is."""
    steps, kv_heads, packed = problem.steps, problem.key.shape[1], problem.is_packed
    group, sequences = problem.query.shape[1] // kv_heads, larger(1, problem.extent.batch) if packed else 1
    queries = problem.query.shape[2]
    rows = group * (queries if taken is None else smaller(queries, taken.most * sequences))
    tiling = tiling_for(problem, mods, count_blocks(rows, sequences) if taken is None else group * taken.most)
    pages = cache["pages"] if taken is None or taken.fewest == 0 else ()
    sharing, bound = share(problem, rows, tiling, pages, taken), mods.for_kernel(_ROLE)
    if _reads_pairs(problem, tiling):
        names = ("key", "value") if problem.invariant else ("value",)
        cache = cache | {name: strided(getattr(problem, name).view(torch.int16)) for name in names}
    shared, processors = merge_arguments(problem, results, sharing, tiling), problem.target.processors
    programs = shares = sharing.programs * kv_heads
    if problem.invariant:  # whole waves, with a program for each tile of rows
        wave = processors * (1 if tiling.stages > 2 and problem.key.element_size() > 1 else RESIDENT)
        programs = smaller(shares, count_blocks(sharing.row_tiles * kv_heads, wave) * wave)
    _DECODE.launch(
        steps,
        programs + (page_checks(problem) if sharing.few else 0),
        bound.source,
        {"num_warps": tiling.warps, "num_stages": tiling.stages},
        query=strided(problem.query, packed),
        **cache,
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        TILE=tiling.columns,
        PRECISION=precision_of(problem),
        PINS=problem.invariant and problem.target.nvidia,
        DIVIDES=mods.faults is not None and mods.faults.divides,
        walk=walk_of(problem, sharing, shares, programs),
        **shared,
    )
    merge(problem, sharing, shared)
    return sharing.placement


def merge_arguments(problem: Problem, results: Results, sharing: Sharing, tiling: tiles.Tiling) -> dict[str, Any]:
    """With new parts. The kernel that fills those takes these too."""
    part_rows, widths = larger(1, sharing.parts) * problem.key.shape[1] * tiling.rows, (padded_width(problem.value), 2)
    return {
        "out": strided(results.out, problem.is_packed),
        "stats": row_passes.stats_of(problem, results),
        "parts": tuple(problem.steps.new((part_rows, width), torch.float32) for width in widths),
        "sizes": scheduling.sizes_of(problem),
        "placement": sharing.placement,
        "few": sharing.few,
        "ROWS": tiling.rows,
        "PACKED": problem.is_packed,
        "INVARIANT": problem.invariant,
    }


def walk_of(problem: Problem, sharing: Sharing, shares: int, programs: int) -> tuple[int, ...]:
    return problem.key.shape[1], int(problem.bottom_right), sharing.splits, sharing.lanes, shares, programs


def merge(problem: Problem, sharing: Sharing, arguments: dict[str, Any]) -> None:
    if sharing.parts:
        shares = sharing.parts * problem.key.shape[1] * sharing.lanes
        programs = smaller(shares, _MERGING * problem.target.processors)
        walk = walk_of(problem, sharing, shares, programs)
        _MERGE.launch(problem.steps, programs, None, {"num_warps": 4}, walk=walk, **arguments)


def _reads_pairs(problem: Problem, tiling: tiles.Tiling) -> bool:
    """As `float8` describes it. A taller tile's products read shared memory, and so gain nothing."""
    suits = problem.key.element_size() == problem.value.element_size() == 1 and problem.query.element_size() == 2
    if not suits or not has_float8(problem.target) or tiling.rows >= tiles.ONE_TILE:
        return False
    return _has_pairs(problem.value) and (not problem.invariant or _has_pairs(problem.key))


def _has_pairs(cache: Any) -> bool:
    """Of a `Buffer`."""
    is_aligned = cache.stride(3) == 1 and not cache.misalignment and not any(n % 2 for n in cache.stride()[:3])
    return bool(is_aligned and cache.shape[3] % 2 == 0 and cache.shape[3] > 16)


def share(
    problem: Problem,
    rows: int,
    tiling: tiles.Tiling,
    pages: tuple[Any, ...],
    taken: QueryCounts | None,
    resident: int = RESIDENT,
) -> Sharing:
    """One wave of programs, unless the tiles of rows are more than that."""
    (batch, heads, _, _), kv_heads, sequences = problem.query.shape, problem.key.shape[1], problem.extent.batch
    row_tiles = rows // tiling.rows + sequences if problem.is_packed else batch * count_blocks(rows, tiling.rows)
    if taken is not None:
        most_sequences = smaller(sequences, problem.query.shape[2] // larger(1, taken.fewest))
        row_tiles = smaller(row_tiles, most_sequences * count_blocks(taken.most * heads // kv_heads, tiling.rows))
    budget, fewest = resident * problem.target.processors // kv_heads, count_blocks(FEWEST_KEYS, tiling.columns)
    if "SPLIT_KV" in problem.tuning:
        budget, fewest = problem.tuning["SPLIT_KV"] * row_tiles, 1
    room, height = problem.extras.key_room(problem.key), smaller(rows, tiling.rows)
    chunks = most_chunks(room) if problem.invariant else 1
    if not (problem.is_packed or problem.is_paged):
        most = smaller(count_blocks(room, tiling.columns) // fewest, MOST_SPLITS)
        splits = larger(1, smaller(budget // row_tiles, most))
        splits = chunks if problem.invariant and splits > 1 else splits
        return Sharing(height, row_tiles, row_tiles * splits, row_tiles * splits * (splits > 1), splits, ())
    # Under `batch_invariant` each tile of rows that is split has taken at least 2 of the budget.
    parts = smaller(budget // 2, row_tiles) * chunks * (chunks > 1) if problem.invariant else budget
    counts, sides = (height, row_tiles, row_tiles + parts, parts * (parts > 1), 2), packing.sides_of_problem(problem)
    if not problem.is_packed and sequences <= FEW.value:
        constants = map(Literal, (fewest, tiling.columns, problem.invariant))
        return Sharing(*counts, (), (*sides[1], budget, *constants))
    given = packing.placement_arguments(problem.steps, sides, sequences, problem.blocks, _SHARING_WARPS)
    given |= {"pages": pages, "sizes": (heads // kv_heads, budget, fewest), "TILES": (tiling.rows, tiling.columns)}
    given |= {"taken": tuple(taken or ()), "INVARIANT": problem.invariant}
    checks = page_checks(problem) if pages else 0
    _SHARE_OUT.launch(problem.steps, 1 + checks, None, {"num_warps": _SHARING_WARPS}, **given)
    return Sharing(*counts, given["placement"])
