"""Merges the parts that several programs have left for a row: see `splits`."""

import triton
import triton.language as tl

from flexattn.templates.common.invariance import Part, merged, no_part
from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import LOG2E, Statistics
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.splits import (
    Parts,
    SplitWalk,
    finish_heads,
    following,
    is_spare,
    locate_share,
    part_rows,
    rows_at,
)

#: The parts of a row whose loads are under way together
_IN_FLIGHT = tl.constexpr(16)


@triton.jit
def merged_in_order(
    part, parts, places, splits, real, columns, DIM: tl.constexpr, IN_FLIGHT: tl.constexpr,
    MAY_END: tl.constexpr = False,
):  # fmt: skip
    """Each row's parts lie from its place on. Another program of this launch may have left them.

    With `MAY_END` there is one row, whose parts end sooner if `end_parts` has marked one.
    """
    first = 0
    while first < splits:
        later = ()
        for step in tl.static_range(IN_FLIGHT):
            own, there = places + first + step, real & (first + step < splits)
            pointers = parts.results + own[:, None] * DIM + columns[None, :]
            result = tl.load(pointers, mask=there[:, None], other=0.0, cache_modifier=".cg")
            maximum = tl.load(parts.statistics + 2 * own, mask=there, other=float("-inf"), cache_modifier=".cg")
            row_sum = tl.load(parts.statistics + 2 * own + 1, mask=there, other=0.0, cache_modifier=".cg")
            later += ((result, maximum, row_sum),)
        for step in tl.static_range(IN_FLIGHT):
            result, maximum, row_sum = later[step]
            if MAY_END:
                real &= ~(row_sum < 0)
                result, row_sum = tl.where(real[:, None], result, 0.0), tl.where(real, row_sum, 0.0)
                maximum = tl.where(real, maximum, float("-inf"))
            part = merged(part, Part(result, maximum, row_sum))
        first += IN_FLIGHT
        if MAY_END:
            first = tl.where(tl.max(real.to(tl.int32), 0) > 0, first, splits)
    return part


@triton.jit
def merged_row(parts, place, splits, DIM: tl.constexpr):
    places, columns = place + tl.arange(0, 1), tl.arange(0, DIM)
    return merged_in_order(no_part(1, DIM), parts, places, splits, places >= 0, columns, DIM, _IN_FLIGHT, True)


@triton.jit
def merged_at_once(part, parts, share, walk, offset, ROWS: tl.constexpr, AT_ONCE: tl.constexpr):
    """Likewise, in whatever order is quickest."""
    maximum, row_sum, result = part.maximum, part.row_sum, part.result
    DIM: tl.constexpr = result.shape[1]
    CHUNK: tl.constexpr = min(AT_ONCE, 8192 // DIM)
    for first in range(0, share.splits, CHUNK):
        row, splits = part_rows(share, walk, offset, ROWS) + first, tl.arange(0, CHUNK)
        statistics, there = parts.statistics + 2 * row + 2 * splits, splits < share.splits - first
        maxima = tl.load(statistics, mask=there, other=float("-inf"))
        sums = tl.load(statistics + 1, mask=there, other=0.0)
        elements = splits[:, None] * DIM + tl.arange(0, DIM)
        results = tl.load(parts.results + row * DIM + elements, mask=there[:, None], other=0.0)
        new_maximum = tl.maximum(maximum, tl.max(maxima, 0))
        base = tl.where(new_maximum == float("-inf"), 0.0, new_maximum)
        rescale, weights = tl.exp2((maximum - base) * LOG2E), tl.exp2((maxima - base) * LOG2E)
        result = result * rescale[:, None] + tl.sum(results * weights[:, None], 0)[None, :]
        maximum, row_sum = new_maximum, row_sum * rescale + tl.sum(sums * weights, 0)
    return Part(result, maximum, row_sum)


@triton.jit
def merge_parts(
    out, stats, parts, sizes, walk, placement, few, ROWS: tl.constexpr, PACKED: tl.constexpr, INVARIANT: tl.constexpr,
    AT_ONCE: tl.constexpr, FIRST: tl.constexpr,
):  # fmt: skip
    """It has some `lanes` for each part, or with `FIRST_PROGRAM` for each program."""
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), tl.program_id(0)
    if is_spare(number // walk.lanes, walk, sequences, FIRST):
        return
    while number < walk.shares:
        share, site = locate_share(number // walk.lanes, sizes, walk, sequences, few, FIRST, ROWS)
        offset = share.split * walk.lanes + number % walk.lanes  # so adjacent programs have the real rows
        is_real = share.row_tile.to(tl.int64) * ROWS + offset < site.q_len.to(tl.int64) * sizes.group
        if (share.parts > 0) & (offset < ROWS) & is_real:
            if INVARIANT:
                part = merged_row(parts, part_rows(share, walk, offset, ROWS), share.parts, out[PADDED_DIM])
            else:
                part = merged_at_once(no_part(1, out[PADDED_DIM]), parts, share, walk, offset, ROWS, AT_ONCE)
            own = rows_at(offset + tl.arange(0, 1), share, site, sizes, ROWS)
            finish_heads(out, stats, *part, own, share.q_slab, site, sizes, PACKED)
        number = following(number, site, walk)
