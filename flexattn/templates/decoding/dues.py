"""How many of the decoding kernel's programs a tile of rows is due, and so how many `splits` and parts it has.

`columns` are a sequence's key tiles. `totals` are those of all tiles of rows, and the number of such tiles. The
`budget` is one wave of programs for each key head.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flexattn.runtime.options import MOST_SPLITS
from flexattn.templates.common.invariance import CHUNK_KEYS, chunk_count
from flexattn.templates.decoding.saving import gains_by_stages

MOST = tl.constexpr(MOST_SPLITS)


class Rule(NamedTuple):
    """A kernel's `RULE` is the first six."""

    in_chunks: bool = False  # a tile of rows that is due several programs has a part and a program for each chunk
    capped: bool = False  # but no more programs than it is due
    in_stages: int = 0  # unless 0, a short step has programs for two stages. This is their `MOST_SCORED`.
    may_skip: bool = False  # the mask may hide most tiles, so any step may be short
    alone: bool = False  # each program has a processor to itself
    waves: int = 1  # of programs, if in one wave some program `is_too_long`
    may_hide: bool = False  # tiles within the range of keys that the mask gives a row
    checks_apart: bool = False  # the pages, since an assertion anywhere in a kernel serialises its wgmma


IN_CHUNKS, CAPPED, IN_STAGES, MAY_SKIP, ALONE, WAVES = map(tl.constexpr, range(6))

#: Further waves make no program shorter than this, since each has to start and to be merged.
_FEWEST_KEYS = tl.constexpr(1024)

#: What they cost besides, as a program's keys
_SLACK_KEYS = tl.constexpr(1536)


@triton.jit
def due_of(columns, totals, budget, RULE):
    """In proportion to its work, and at least 1.

    Rounded down, a program may have twice the mean, which one that is `ALONE` cannot make up for. So there it is
    rounded up, from a budget that leaves room for that.
    """
    work = tl.maximum(totals[0], 1)
    if RULE[ALONE]:
        return tl.maximum(tl.cdiv(columns * tl.maximum(budget - totals[1] + 1, 1), work), 1)
    else:
        return tl.maximum(columns * budget // work, 1)


@triton.jit
def is_too_long(rows, columns, totals, budget, TILE: tl.constexpr, RULE):
    """Whether a program of one of these sequences is too long for one wave.

    Further waves take about a quarter more than the mean, or a half if no other program hides their start.
    """
    quarters = (6 if RULE[ALONE] else 5) * totals[0] + 4 * _SLACK_KEYS // TILE * budget
    due = due_of(columns, totals, budget, RULE)
    if RULE[ALONE]:  # its longest program takes whole chunks
        CHUNK: tl.constexpr = CHUNK_KEYS // TILE
        columns, due = tl.minimum(tl.cdiv(columns, due * CHUNK) * CHUNK, columns), 1
    exceeds = (4 * budget * columns > due * quarters) | (totals[1] > budget)
    return tl.max(((rows > 0) & exceeds).to(tl.int32), 0) > 0


@triton.jit
def is_short(totals, budget, RULE):
    """The step, for two stages. With up to a quarter of the budget in tiles of rows, its programs stay one wave."""
    scorers = budget - tl.minimum(totals[1], budget // 4) + 1 if RULE[ALONE] else budget
    return totals[0] <= RULE[IN_STAGES] * scorers


@triton.jit
def splits_for(columns, totals, budget, too_long, fewest_tiles, TILE: tl.constexpr, RULE):
    """The programs and the parts of a tile of rows."""
    most = tl.maximum(tl.minimum(columns // fewest_tiles, MOST), 1)
    in_one_wave = tl.minimum(due_of(columns, totals, budget, RULE), most)
    splits = in_one_wave
    if RULE[WAVES] > 1:
        if too_long:
            more = tl.minimum(due_of(columns, totals, RULE[WAVES] * budget, RULE), most)
            splits = tl.maximum(splits, tl.minimum(more, columns // (_FEWEST_KEYS // TILE)))
    parts = splits
    if RULE[IN_CHUNKS]:
        parts = chunk_count(columns, TILE).to(tl.int64)
        splits = tl.minimum(parts, splits) if RULE[CAPPED] else tl.where(splits > 1, parts, 1)
        splits = tl.maximum(splits, 1)
        if RULE[IN_STAGES]:
            short = is_short(totals, budget, RULE)
            scorers = tl.maximum(in_one_wave, tl.where(short, tl.minimum(tl.cdiv(columns, RULE[IN_STAGES]), MOST), 0))
            staged = (short | RULE[MAY_SKIP]) & gains_by_stages(scorers, columns, RULE[IN_STAGES], TILE)
            splits = tl.where(staged, tl.maximum(scorers, splits), splits)
    return splits, tl.where(splits > 1, parts, 0)
