"""Launches the decoding kernel, and what merges its parts."""

from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Template
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import read_checks, row_passes, scheduling, tabulation
from flexattn.templates.caches import cache_arguments, has_float8, page_checks
from flexattn.templates.common.invariance import most_chunks
from flexattn.templates.decoding import stages
from flexattn.templates.decoding.attend import attention_decode
from flexattn.templates.decoding.dues import Rule
from flexattn.templates.decoding.groups import LAUNCH_REGISTERS
from flexattn.templates.decoding.layouts import TALL, WARPS
from flexattn.templates.decoding.merging import merge_parts
from flexattn.templates.decoding.sharing import RESIDENT, QueryCounts, Sharing, has_first_key, rule_for, share
from flexattn.templates.decoding.splits import FIRST_PART, FIRST_PROGRAM
from flexattn.templates.decoding.step import attention_step
from flexattn.templates.decoding.tiles import PRODUCT_ROWS
from flexattn.templates.packing import Placement
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.triton import tiles
from flexattn.templates.triton.backend import demand_of, precision_of

_DECODE = Template(attention_decode, aligned=("query", "key", "value", "out", "parts"), asserts=True)
_STEP = Template(attention_step, aligned=_DECODE.aligned, gluon=True, asserts=True)
_MERGE = Template(merge_parts, aligned=("out", "parts"))

_IN_GROUPS = {"num_warps": WARPS, "maxnreg": LAUNCH_REGISTERS}

_ROLE = codegen.Kernel(key_rows=False)

#: The most rows of a tile of `step` that is not `TALL`
_TALLEST_SHORT = 32

#: Key tiles. Two programs of one group share a processor, and with more each, two stages take longer than one.
_MOST_SCORED_IN_ONE_GROUP = 4

#: Of programs, where one would leave some far longer than the rest.
_WAVES = 3

#: The merge's programs for each processor, at most
_MERGING = 16

#: How many of a row's parts the merge takes at once. It pays for those that are not there too.
_FEW_PARTS, _MANY_PARTS = 16, 64

#: The elements of those that each of its warps holds
_MERGED_BY_A_WARP = 2048


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results, decodes=True)
    placement = attend(problem, mods, results, cache_arguments(problem))
    row_passes.clear_padding_of_results(problem, placement, results)


def tiling_for(problem: Problem, mods: CallMods, rows: int) -> tiles.Tiling:
    """For sequences that have so many for each key head."""
    demand, is_float8 = demand_of(problem, mods, _ROLE), problem.key.element_size() == 1
    if problem.invariant:
        if problem.backend == "HOPPER":
            heights = (PRODUCT_ROWS.value, _TALLEST_SHORT) if is_float8 else (_TALLEST_SHORT,)
            rows = next((height for height in heights if _has_few_chunks(problem, rows, height)), rows)
        is_alone = is_float8 or _has_few_tiles(problem, rows)
        return tiles.choose_for_invariance(rows, is_alone, problem.query.element_size(), problem.target, demand)
    return tiles.choose_for_decoding(rows, problem.is_paged, is_float8, problem.target, demand, problem.tuning)


def _has_few_chunks(problem: Problem, rows: int, height: int) -> bool:
    """So few that shorter tiles of that height, each of which reads the cache again, are about one wave."""
    chunks = _count_tiles(problem, rows, height) * most_chunks(problem.extent.kv_len)
    return rows > height and chunks <= problem.target.processors


def _count_tiles(problem: Problem, rows: int, height: int) -> int:
    """Of rows, over all key heads."""
    return problem.extent.batch * problem.key.shape[1] * count_blocks(rows, height)


def _has_few_tiles(problem: Problem, rows: int) -> bool:
    return bool(_count_tiles(problem, rows, tiles.ONE_TILE) <= problem.target.processors)


def attend(
    problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any], taken: QueryCounts | None = None
) -> Placement:
    """The first of several launches checks the pages. A packed batch's padding is left as it is."""
    kv_heads, packed, queries = problem.key.shape[1], problem.is_packed, problem.query.shape[2]
    group, sequences = problem.query.shape[1] // kv_heads, larger(1, problem.extent.batch) if packed else 1
    rows = group * (queries if taken is None else smaller(queries, taken.most * sequences))
    own_rows = count_blocks(rows, sequences) if taken is None else group * taken.most
    tiling = tiling_for(problem, mods, own_rows)
    pairs = _in_pairs(problem, tiling)
    rule = rule_for(problem, mods, own_rows, taken)
    template, rule = _choose(problem, own_rows, tiling, bool(pairs), rule)
    if _may_take_waves(problem, mods, own_rows, tiling, rule):
        rule = rule._replace(waves=_WAVES)
    pages = cache["pages"] if taken is None or taken.fewest == 0 else ()
    sharing = share(problem, rows, tiling, pages, taken, _resident(problem, template, rule), rule)
    bound = mods.for_kernel(_ROLE._replace(gluon=template.gluon))
    programs = shares = sharing.programs * kv_heads
    if rule.in_chunks and not rule.capped:  # whole waves, with a program for each tile of rows
        wave = problem.target.processors * (1 if tiling.stages > 2 and problem.key.element_size() > 1 else RESIDENT)
        programs = smaller(shares, count_blocks(sharing.row_tiles * kv_heads, wave) * wave)
    pins, divides = problem.invariant and problem.target.nvidia, mods.faults is not None and mods.faults.divides
    shared = merge_arguments(problem, results, sharing, tiling)
    given = shared | cache | pairs | {"saved": sharing.saved}
    given["HOW"] = (tiling.columns, precision_of(problem), problem.invariant, pins, divides, rule.alone)
    template.launch(
        problem.steps,
        programs + (page_checks(problem) if sharing.few else 0),
        bound.source,
        _IN_GROUPS if rule.alone else {"num_warps": tiling.warps, "num_stages": tiling.stages},
        query=strided(problem.query, packed),
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        walk=walk_of(problem, sharing, shares, programs),
        **given,
    )
    if sharing.saved and sharing.parts:
        stages.finish(problem, bound.source, given)
    else:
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
    }


def walk_of(problem: Problem, sharing: Sharing, shares: int, programs: int) -> tuple[int, ...]:
    return problem.key.shape[1], int(problem.bottom_right), sharing.dense_splits, sharing.lanes, shares, programs


def merge(problem: Problem, sharing: Sharing, arguments: dict[str, Any]) -> None:
    if sharing.parts:
        first, count = (FIRST_PROGRAM, sharing.programs) if sharing.merges_by_program else (FIRST_PART, sharing.parts)
        shares = count * problem.key.shape[1] * sharing.lanes
        programs = smaller(shares, _MERGING * problem.target.processors)
        walk = walk_of(problem, sharing, shares, programs)
        are_many = not problem.invariant and sharing.parts > _FEW_PARTS * sharing.row_tiles
        at_once = _MANY_PARTS if are_many else _FEW_PARTS
        given = arguments | {"walk": walk, "INVARIANT": problem.invariant, "AT_ONCE": at_once, "FIRST": first.value}
        warps = min(4, count_blocks(at_once * padded_width(problem.value), _MERGED_BY_A_WARP))
        _MERGE.launch(problem.steps, programs, None, {"num_warps": warps}, **given)


def _choose(problem: Problem, rows: int, tiling: tiles.Tiling, in_pairs: bool, rule: Rule) -> tuple[Template, Rule]:
    """The kernel, and how it shares the work. A program that is alone runs in groups of warps."""
    if not _takes_gluon(problem, rows, tiling, in_pairs):
        # Among many tiles, a program that took a whole sequence would go on to take others' chunks.
        return _DECODE, rule._replace(capped=rule.capped or (rule.in_chunks and not _has_few_tiles(problem, rows)))
    if tiling.rows == TALL.value:
        return _STEP, rule._replace(capped=True, in_stages=0, checks_apart=True)
    if _suits_groups(problem, rows, tiling):
        return _STEP, rule._replace(capped=True, alone=True)
    return _STEP, rule._replace(capped=True, in_stages=min(rule.in_stages, _MOST_SCORED_IN_ONE_GROUP))


def _resident(problem: Problem, template: Template, rule: Rule) -> int:
    """The programs on a processor at once. Those that may score a few 16-bit heads load too far ahead for two."""
    loads_far = template is _DECODE and problem.key.element_size() > 1 and stages.has_few_heads(problem)
    return 1 if rule.alone or (rule.in_stages and loads_far) else RESIDENT


def _suits_groups(problem: Problem, rows: int, tiling: tiles.Tiling) -> bool:
    """The products must fit in the keys' place."""
    fits = 4 * tiling.rows <= padded_width(problem.key) * problem.key.element_size()
    return bool(fits and _count_tiles(problem, rows, tiling.rows) <= _most_in_groups(problem, tiling))


def _most_in_groups(problem: Problem, tiling: tiles.Tiling) -> int:
    """Tiles of rows. More would leave a long sequence no processors to share its keys, and short ones would take a
    second wave, which shows sooner in float8. A taller tile gains so much from the groups that this matters less."""
    percent = 150 if tiling.rows > PRODUCT_ROWS.value else 65 if problem.key.element_size() == 1 else 80
    return problem.target.processors * percent // 100


def _may_take_waves(problem: Problem, mods: CallMods, rows: int, tiling: tiles.Tiling, rule: Rule) -> bool:
    """Their spare programs cost every step a little. Few tiles have so many splits each that one wave is even."""
    if "SPLIT_KV" in problem.tuning or has_first_key(mods):
        return False
    if (rule.in_stages and stages.has_few_heads(problem)) or rule.checks_apart or (rule.in_chunks and not rule.capped):
        return False
    count, wave = _count_tiles(problem, rows, tiling.rows), RESIDENT * problem.target.processors
    return bool(rule.alone or wave < 4 * count <= 4 * _WAVES * wave)


def _takes_gluon(problem: Problem, rows: int, tiling: tiles.Tiling, in_pairs: bool) -> bool:
    """As `step` describes it."""
    caches = problem.key, problem.value
    if not problem.invariant or problem.backend != "HOPPER":
        return False
    in_16_bits = problem.query.element_size() == 2 and all(cache.dtype == problem.query.dtype for cache in caches)
    widest = 256 if tiling.rows <= PRODUCT_ROWS.value else 128  # for want of registers
    fits = all(32 < cache.shape[3] <= widest and cache.shape[3] % 16 == 0 for cache in caches)
    pays = in_pairs or (in_16_bits and (tiling.rows != _TALLEST_SHORT or _suits_groups(problem, rows, tiling)))
    return fits and pays and all(map(stages.has_places, caches))


def _in_pairs(problem: Problem, tiling: tiles.Tiling) -> dict[str, Any]:
    """As `float8` describes it. A taller tile's products read shared memory, and so gain nothing."""
    caches = {"key": problem.key, "value": problem.value} if problem.invariant else {"value": problem.value}
    suits = problem.key.element_size() == problem.value.element_size() == 1 and problem.query.element_size() == 2
    if suits and has_float8(problem.target) and tiling.rows < tiles.ONE_TILE and all(map(_has_pairs, caches.values())):
        return {name: strided(cache.view(torch.int16)) for name, cache in caches.items()}
    return {}


def _has_pairs(cache: Any) -> bool:
    """Of a `Buffer`."""
    is_aligned = cache.stride(3) == 1 and not cache.misalignment and not any(n % 2 for n in cache.stride()[:3])
    return bool(is_aligned and cache.shape[3] % 2 == 0 and cache.shape[3] > 16)
