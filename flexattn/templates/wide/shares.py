"""Writes down each program's share of the work, so that the Gluon kernel need know nothing of how it is dealt out.

A share is a tile of rows, each a query with one head of its group, and some tiles of keys: each `DISTANCE`th from
`FIRST_TILE`, one at each turn. With chosen keys they are tiles of a list's slots. `shares` is (the records,
`visible`, its words for each share, the `COUNT` of shares, a list's slots). Where a mask is no range, `visible` has a
bit for each turn.
"""

import triton
import triton.language as tl

from flexattn.templates.chosen.lists import SCANNED, ListWalk, entries_at, keys_of, locate_heads, up_to_last_entry
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import check_pages
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import Sizes, with_first_state
from flexattn.templates.common.scores import MASK, Positions, steady_terms
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.splits import (
    FIRST_PROGRAM,
    KV_LENS,
    ROOM,
    SplitWalk,
    locate_share,
    part_rows,
    rows_at,
    with_heads,
)
from flexattn.templates.decoding.tiles import ROUND, OwnRows, counted, may_hide, visible_tiles

#: The keys of a tile
TILE = tl.constexpr(64)

COUNT = tl.constexpr(3)

# The fields of a record
SEQUENCE, KV_HEAD, Q_LEN, KV_LEN, SHIFT, Q_SLAB, KV_SLAB = (tl.constexpr(number) for number in range(7))
FIRST_QUERY, FIRST_HEAD = tl.constexpr(7), tl.constexpr(8)  # the head counts within the group
REAL_ROWS = tl.constexpr(9)  # a spare share has none
FIRST_TILE, DISTANCE = tl.constexpr(10), tl.constexpr(11)
VISITS = tl.constexpr(12)  # the turns that are not hidden
FIRST_PART_ROW = tl.constexpr(13)  # if the distance is over 1. Each further row lies that distance on.
FIRST_STATE = tl.constexpr(14)  # of a packed mask
FIELDS = tl.constexpr(15)


@triton.jit
def write_record(records, site, kv_h, slabs, rows, turns, part_row, first_state):
    """The tuples have the fields of those names."""
    fields = (site.b, kv_h, site.q_len, site.kv_len, site.shift) + slabs + rows + turns + (part_row, first_state)
    for number in tl.static_range(FIELDS):
        tl.store(records + tl.program_id(0).to(tl.int64) * FIELDS + number, tl.cast(fields[number], tl.int64))


@triton.jit
def describe_shares(shares, pages, sizes, walk, placement, few, context, ROWS: tl.constexpr, MODS):
    """As the decoding kernel's programs find them."""
    sizes, walk, sequences, number = Sizes(*sizes), SplitWalk(*walk), Sequences(*placement), tl.program_id(0)
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]))
            return
    records, visible, words, _, _ = shares
    share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS)
    if site.q_len == 0:
        tl.store(records + number.to(tl.int64) * FIELDS + REAL_ROWS, 0)
        return
    rows = rows_at(tl.arange(0, ROWS), share, site, sizes, ROWS)
    own_site = with_first_state(with_heads(site, rows.h[:, None]), sequences)
    q = Positions(rows.q[:, None], rows.q[:, None], tl.zeros([ROWS, 1], tl.int32))
    terms = steady_terms(q, own_site, context, MODS, False)
    low, high = tiles_in_range(terms, q, own_site, context, MODS, TILE)
    first = low + share.split
    turns = tl.cdiv(tl.maximum(high - first, 0), share.splits)
    visits = turns
    if may_hide(context, MODS[MASK]):
        visits = turns * 0
        for word in range(tl.cdiv(turns, ROUND)):
            start, own = first + word * ROUND * share.splits, OwnRows(terms, q, 0, 0)
            count, bits = counted(visible_tiles(start, share.splits, high, own, own_site, context, MODS, TILE))
            tl.store(visible + number.to(tl.int64) * words + word, bits)
            visits += count
    top = share.row_tile.to(tl.int64) * ROWS
    own_rows = (top // sizes.group, top % sizes.group, tl.sum(rows.real.to(tl.int32), 0))
    first_state = tl.load(own_site.first_state) if is_given(own_site.first_state) else 0
    part_row, slabs = part_rows(share, walk, 0, ROWS) + share.split, (share.q_slab, share.kv_slab)
    write_record(records, site, share.kv_h, slabs, own_rows, (first, share.splits, visits), part_row, first_state)


@triton.jit
def describe_lists(shares, lists, sizes, walk, placement, ROWS: tl.constexpr, PACKED: tl.constexpr):
    """As the programs for chosen keys find them. The first of a list's also checks it."""
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    number, split = tl.program_id(0) // walk.splits, tl.program_id(0) % walk.splits
    at, first_head = locate_heads(number, sizes, walk, Sequences(*placement), ROWS, PACKED)
    end = up_to_last_entry(lists, at).slots
    for first in range(0, tl.where(first_head + split == 0, end, 0), SCANNED):
        keys = keys_of(entries_at(first, lists, at, SCANNED), first, lists, at)
        tl.device_assert(
            ~keys.wrong, "flexattn: key_indices holds an entry outside its sequence, and only -1 means none"
        )
    rows = (at.q, first_head, tl.where(at.slots > 0, tl.minimum(sizes.group - first_head, ROWS), 0))
    turns = tl.cdiv(tl.maximum(tl.cdiv(end, TILE) - split, 0), walk.splits)
    part_row = number.to(tl.int64) * ROWS * walk.splits + split
    write_record(shares[0], at.site, at.site.h, (at.q_slab, at.kv_slab), rows, (split, walk.splits, turns), part_row, 0)
