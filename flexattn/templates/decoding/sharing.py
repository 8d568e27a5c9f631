"""The host's side of `splits`. Every size here follows from shapes, so a CUDA graph replays as lengths grow."""

from typing import Any, NamedTuple

from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.options import MOST_SPLITS
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing
from flexattn.templates.caches import page_checks
from flexattn.templates.common.invariance import most_chunks
from flexattn.templates.decoding import stages
from flexattn.templates.decoding.dues import Rule
from flexattn.templates.decoding.saving import FEWEST_SCORED, fewest_scorers
from flexattn.templates.decoding.splits import FEW, PARTS_SHIFT, share_out
from flexattn.templates.packing import Placement
from flexattn.templates.problem import Problem
from flexattn.templates.triton import tiles

_SHARE_OUT = Template(share_out, aligned=(), asserts=True)

#: Programs that a processor runs at once
RESIDENT = 2

#: A split of fewer keys costs more to merge than it saves.
FEWEST_KEYS = 128

#: Likewise in a dense call that takes further waves
_FEWEST_KEYS_IN_WAVES = 2048

_WARPS = 4


class Sharing(NamedTuple):
    """The counts are for each key head. In a ragged batch they are bounds."""

    height: int  # the most rows that a tile really has
    row_tiles: int
    programs: int
    parts: int
    fewest_parts: int  # that a tile with parts has, or programs if it `merges_by_program`
    placement: Placement
    few: tuple[Any, ...] = ()  # as `splits` describes it
    saved: tuple[Any, ...] = ()  # as `saving` does
    dense_splits: int = 0  # as `SplitWalk` has them
    merges_by_program: bool = False  # which are then few, where the room for parts may be far more

    @property
    def lanes(self) -> int:
        return count_blocks(self.height, self.fewest_parts)


class QueryCounts(NamedTuple):
    """A launch takes the sequences of a packed batch that have from `fewest` to `most` queries."""

    fewest: int
    most: int


EVENLY = Rule()


def rule_for(problem: Problem, mods: CallMods, rows: int, taken: QueryCounts | None) -> Rule:
    """`rows` is how many a sequence has for each key head, on average."""
    if not problem.invariant:
        return EVENLY
    in_stages = stages.most_scored(problem, rows) if taken is None and stages.may_stage(problem, rows) else 0
    may_hide = may_hide_tiles(problem, mods)
    may_skip = may_hide or has_first_key(mods)  # so most chunks' programs might be idle
    return Rule(True, may_skip, in_stages, may_skip, may_hide=may_hide)


def has_first_key(mods: CallMods) -> bool:
    """As a window has. A sequence's length then says little of its work."""
    return mods.simplified.masks["kv"].first is not None


def may_hide_tiles(problem: Problem, mods: CallMods) -> bool:
    """Within the range of keys that the mask gives a row."""
    return problem.blocks is not None or mods.simplified.masks["kv"].rest is not None


def share(
    problem: Problem,
    rows: int,
    tiling: tiles.Tiling,
    pages: tuple[Any, ...],
    taken: QueryCounts | None,
    resident: int = RESIDENT,
    rule: Rule = EVENLY,
) -> Sharing:
    """One wave of programs, unless the tiles of rows are more than that, or the rule allows more."""
    (batch, heads, _, _), kv_heads, sequences = problem.query.shape, problem.key.shape[1], problem.extent.batch
    row_tiles = rows // tiling.rows + sequences if problem.is_packed else batch * count_blocks(rows, tiling.rows)
    if taken is not None:
        most_sequences = smaller(sequences, problem.query.shape[2] // larger(1, taken.fewest))
        row_tiles = smaller(row_tiles, most_sequences * count_blocks(taken.most * heads // kv_heads, tiling.rows))
    budget, fewest = resident * problem.target.processors // kv_heads, count_blocks(FEWEST_KEYS, tiling.columns)
    if "SPLIT_KV" in problem.tuning:
        budget, fewest = problem.tuning["SPLIT_KV"] * row_tiles, 1
    room, height = problem.extras.key_room(problem.key), smaller(rows, tiling.rows)
    if not (problem.is_packed or problem.is_paged):
        splits, parts = _dense_splits(room, tiling.columns, _dense_due(room, row_tiles, budget, rule), fewest, rule)
        counts = (height, row_tiles, row_tiles * splits, row_tiles * parts, larger(1, splits if rule.alone else parts))
        saved = stages.new_saved(problem, row_tiles, row_tiles * splits, height, tiling, rule)
        return Sharing(*counts, (), (), saved, parts * 2**PARTS_SHIFT.value + splits, rule.alone)
    budgets = rule.waves * budget
    parts, programs = budgets * (budgets > 1), most_programs(row_tiles, budget, rule)
    if rule.in_chunks:  # each tile of rows that is split has taken at least 2 of the budget
        chunks = most_chunks(room)
        parts = smaller(budgets // 2, row_tiles) * chunks * (bool(rule.in_stages) or chunks > 1)
        for_each_chunk = row_tiles + parts + (rule.in_stages and budget)
        programs = most_capped_programs(row_tiles, chunks, budget, rule) if rule.capped else for_each_chunk
    counts, sides = (height, row_tiles, programs, parts, 2), packing.sides_of_problem(problem)
    saved = stages.new_saved(problem, row_tiles, programs, height, tiling, rule)
    if not problem.is_packed and not rule.checks_apart and sequences <= FEW.value:
        constants = Literal(fewest), Literal(tiling.columns), Literal(rule[:6])
        return Sharing(*counts, (), (*sides[1], budget, *constants), saved, 0, rule.alone)
    given = packing.placement_arguments(problem.steps, sides, sequences, problem.blocks, _WARPS)
    given |= {"pages": pages, "sizes": (heads // kv_heads, budget, fewest), "TILES": (tiling.rows, tiling.columns)}
    given |= {"taken": tuple(taken or ()), "tasks": saved and stages.tasks_of(saved), "RULE": rule[:6]}
    checks = page_checks(problem) if pages else 0
    _SHARE_OUT.launch(problem.steps, 1 + checks, None, {"num_warps": _WARPS}, **given)
    return Sharing(*counts, given["placement"], (), saved, 0, rule.alone)


def most_programs(row_tiles: int, budget: int, rule: Rule) -> int:
    """That `dues` deals out, unless there is one for each chunk."""
    budgets = rule.waves * budget
    if not rule.alone:
        return row_tiles + budgets * (budgets > 1)
    return larger(budgets, row_tiles + budget if rule.in_stages and row_tiles > budget // 4 else row_tiles)


def most_capped_programs(row_tiles: int, chunks: int, budget: int, rule: Rule) -> int:
    """Further waves add at most a program for each chunk after a sequence's first, and a spare one takes time."""
    in_one_wave = most_programs(row_tiles, budget, rule._replace(waves=1))
    return smaller(most_programs(row_tiles, budget, rule), in_one_wave + row_tiles * larger(chunks - 1, 0))


def _dense_due(keys: int, row_tiles: int, budget: int, rule: Rule) -> int:
    """Much as in `dues`, but with no condition on the length, which would be one of the plan."""
    due = budget // row_tiles
    if rule.waves > 1 and (row_tiles > budget or 4 * budget > (6 if rule.alone else 5) * due * row_tiles):
        return larger(due, smaller(rule.waves * budget // row_tiles, keys // _FEWEST_KEYS_IN_WAVES))
    return due


def _dense_splits(keys: int, tile: int, due: int, fewest_tiles: int, rule: Rule) -> tuple[int, int]:
    """As `dues.splits_for`."""
    columns = count_blocks(keys, tile)
    most = smaller(columns // fewest_tiles, MOST_SPLITS)
    splits = parts = scorers = larger(1, smaller(due, most))
    if rule.in_chunks and splits > 1:
        parts = most_chunks(keys)
        splits = smaller(parts, splits) if rule.capped else parts
        gains = rule.in_stages and scorers >= fewest_scorers(rule.in_stages, tile) and columns >= FEWEST_SCORED.value
        if gains and (rule.may_skip or columns <= rule.in_stages * scorers):
            splits = scorers
    return splits, parts * (splits > 1)
