"""Cuts a long sequence's keys into spans whose gradients fit in the L2 cache, where atomic sums are faster.

Each list is copied with its entries in the order of their spans. The backward then has programs for each span, which
take all the queries before the next span begins.
"""

import triton
import triton.language as tl

from flexattn.templates.chosen.lists import BLOCK_SIZE, SCANNED, ListWalk, entries_at, locate_list
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.sequences import Sequences

# The fields of `spans`
BOUNDS = tl.constexpr(0)  # for each list, where each span's entries end
COUNT = tl.constexpr(1)


@triton.jit
def order_lists(ordered, spans, lists, width, sizes, walk, placement, PACKED: tl.constexpr):
    """A program for each key head of each query. `lists` and `walk` count each entry as one slot, and a span is `width`
    entries wide, but for the last."""
    sizes, walk, number = Sizes(*sizes), ListWalk(*walk), tl.program_id(0)
    at = locate_list(number, sizes, walk, Sequences(*placement), PACKED)
    ordered, end = ordered + number.to(tl.int64) * walk.slots, 0
    for span in range(spans[COUNT]):
        for first in range(0, at.slots, SCANNED):
            entries = entries_at(first, lists, at, SCANNED)
            above = (entries >= span * width) & (entries < at.site.kv_len)
            own = (above & ((entries < (span + 1) * width) | (span == spans[COUNT] - 1))).to(tl.int32)
            tl.store(ordered + (end - 1 + tl.cumsum(own, 0)), entries.to(tl.int32), mask=own != 0)
            end += tl.sum(own, 0)
        tl.store(spans[BOUNDS] + number.to(tl.int64) * spans[COUNT] + span, end)


@triton.jit
def in_span(spans, sizes, lists, ROWS: tl.constexpr):
    """This program's tile of heads, and its span's first slot and their end. The tile is -1 if there is no work."""
    tiles = tl.cdiv(sizes.group, ROWS)
    each = tiles * sizes.q_len
    turn = tl.program_id(0) // each
    span, number = turn % spans[COUNT], turn // spans[COUNT] * each + tl.program_id(0) % each
    bound = spans[BOUNDS] + (number // tiles).to(tl.int64) * spans[COUNT] + span
    start, end = tl.load(bound - 1, mask=span > 0, other=0), tl.load(bound)
    return tl.where((start < end) | (span == 0), number, -1), start * lists[BLOCK_SIZE], end * lists[BLOCK_SIZE]
