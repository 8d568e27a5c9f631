"""What the kernels for chosen keys share: a program's place, and the way from a list's slots to keys and scores.

Each query has keys of its own, so a tile's rows are the heads of one query that share a key head, and its columns are
slots of that query's list. `pages` is as `common.pages` describes it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE
from flexattn.templates.common.pages import (
    PAGE_SIZE,
    is_cached,
    pages_of,
)
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_DIM,
    HEAD_STRIDE,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
    whole_rows,
)
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    MASK_FAULT,
    PARTIAL,
    READS_OUTSIDE,
    Positions,
    Site,
    Tile,
    place_of,
    steady_terms,
    tile_scores,
)
from flexattn.templates.common.sequences import KV_START, Q_START, field, lengths_of, sequence_at
from flexattn.templates.decoding.splits import HeadRows, column_pointers, head_pointers

# `lists` starts as a tensor of `common.rows` does, and ends with this.
BLOCK_SIZE = tl.constexpr(5)

#: The slots that a pass over a list alone takes at once
SCANNED = tl.constexpr(512)


@record
class ListWalk(NamedTuple):
    """The `walk` of these kernels."""

    kv_heads: Any
    bottom_right: Any  # 1 if that is the alignment
    slots: Any  # of each list
    splits: Any  # the programs that share a tile of heads, and take its tiles of slots in turn


@record
class Query(NamedTuple):
    """One query and one key head. The padding of a packed batch has no slots."""

    site: Any  # in which `h` is the key head
    q: Any
    q_slab: Any
    kv_slab: Any
    slots: Any


@record
class Heads(NamedTuple):
    """What a program keeps for a tile of heads."""

    rows: Any  # `HeadRows`
    site: Any  # with a head for each row
    q: Any  # `Positions`
    terms: Any


@record
class Keys(NamedTuple):
    """For each slot of a tile."""

    kv: Any  # some position in the sequence, even if it has no key
    listed: Any
    slab: Any  # these two place it in the keys and the values
    row: Any
    wrong: Any  # its entry is out of range


@triton.jit
def locate_query(entry, row, kv_h, sizes, walk, sequences, PACKED: tl.constexpr):
    """Of a row of a batch entry. A packed batch is one entry."""
    if is_given(sequences.fields):
        b = sequence_at(sequences, Q_START, row) if PACKED else entry
        q_len, kv_len = lengths_of(sequences, b)
        q_slab, kv_slab = field(sequences, Q_START, b), field(sequences, KV_START, b)
        q = row - q_slab.to(tl.int32) if PACKED else row
        site, real = Site(b, kv_h, q_len, kv_len, walk.bottom_right * (kv_len - q_len)), (q >= 0) & (q < q_len)
        return Query(site, tl.where(real, q, 0), q_slab, kv_slab, tl.where(real, walk.slots, 0))
    else:
        site = Site(entry, kv_h, sizes.q_len, sizes.kv_len, sizes.shift)
        return Query(site, row, entry, tl.minimum(entry, sizes.kv_batch - 1), walk.slots)


@triton.jit
def locate_heads(number, sizes, walk, sequences, ROWS: tl.constexpr, PACKED: tl.constexpr):
    """The query of a tile of heads, and its first head within the group. Adjacent queries tend to share keys, so
    they run side by side."""
    tiles = tl.cdiv(sizes.group, ROWS)
    return locate_list(number // tiles, sizes, walk, sequences, PACKED), number % tiles * ROWS


@triton.jit
def locate_list(number, sizes, walk, sequences, PACKED: tl.constexpr):
    """They are numbered by batch entry, key head and query."""
    row, whose = number % sizes.q_len, number // sizes.q_len
    return locate_query(whose // walk.kv_heads, row, whose % walk.kv_heads, sizes, walk, sequences, PACKED)


@triton.jit
def head_rows(at, places, sizes):
    """`places` count within the group."""
    h = at.site.h * sizes.group + tl.minimum(places, sizes.group - 1)
    return HeadRows(tl.zeros_like(h) + at.q, h, places < sizes.group)


@triton.jit
def heads_of(at, first, sizes, context, MODS, ROWS: tl.constexpr):
    return heads_in(head_rows(at, first + tl.arange(0, ROWS), sizes), at, context, MODS)


@triton.jit
def heads_in(rows, at, context, MODS):
    site = Site(at.site.b, rows.h[:, None], at.site.q_len, at.site.kv_len, at.site.shift)
    q = Positions(rows.q[:, None], rows.q[:, None], tl.zeros([rows.q.shape[0], 1], tl.int32))
    return Heads(rows, site, q, steady_terms(q, site, context, MODS, False))


@triton.jit
def load_heads(tensor, at, rows, wanted):
    return tl.load(head_pointers(tensor, at.q_slab, rows.q, rows.h), mask=whole_rows(tensor, wanted), other=0.0)


@triton.jit
def slice_of(tensor, slab, row, h, wanted, column, COLUMNS: tl.constexpr):
    """Some columns of some rows: their pointers, and which of them to use."""
    columns, wanted = column + tl.arange(0, COLUMNS), wanted[:, None] & (column < tensor[HEAD_DIM])
    if tl.constexpr(tensor[HEAD_DIM]) % COLUMNS:
        wanted = wanted & (columns < tensor[HEAD_DIM])[None, :]
    return column_pointers(tensor, slab, row, h, columns), wanted


@triton.jit
def load_slice(tensor, slab, row, h, wanted, column, COLUMNS: tl.constexpr):
    pointers, wanted = slice_of(tensor, slab, row, h, wanted, column, COLUMNS)
    return tl.load(pointers, mask=wanted, other=0.0)


@triton.jit
def load_head_slice(tensor, at, rows, wanted, column, COLUMNS: tl.constexpr):
    return load_slice(tensor, at.q_slab, rows.q, rows.h, wanted, column, COLUMNS)


@triton.jit
def entries_at(first, lists, at, TILE: tl.constexpr):
    """For each slot of the tile that starts at this one."""
    slots = first + tl.arange(0, TILE)
    start = at.q_slab.to(tl.int64) * lists[SLAB_STRIDE] + at.site.h.to(tl.int64) * lists[HEAD_STRIDE]
    start += at.q.to(tl.int64) * lists[ROW_STRIDE]
    places = lists[POINTER] + start + (slots // lists[BLOCK_SIZE]).to(tl.int64) * lists[COLUMN_STRIDE]
    return tl.load(places, mask=slots < at.slots, other=-1)


@triton.jit
def with_slots(at, slots):
    return Query(at.site, at.q, at.q_slab, at.kv_slab, slots)


@triton.jit
def up_to_last_entry(lists, at):
    """Without the -1 that pads the list of an early query."""
    ends = tl.zeros([SCANNED], tl.int32)
    for first in range(0, at.slots, SCANNED):
        ends = tl.where(entries_at(first, lists, at, SCANNED) != -1, first + tl.arange(1, SCANNED + 1), ends)
    return with_slots(at, tl.max(ends, 0))


@triton.jit
def keys_of(entries, first, lists, at):
    """Where they lie unless the cache is paged. A wrong entry lists nothing."""
    SIZE: tl.constexpr = lists[BLOCK_SIZE]
    blocks, kv_len = tl.cdiv(at.site.kv_len, SIZE), at.site.kv_len
    named = (entries >= 0) & (entries < blocks)
    # Clamped, since Triton 3.6 fails to give a selection here the layouts of both the pages and the keys.
    kv = (
        tl.minimum(tl.maximum(entries, 0), blocks).to(tl.int32) * SIZE + (first + tl.arange(0, entries.shape[0])) % SIZE
    )
    listed = named & (kv < kv_len)
    kv = tl.maximum(tl.minimum(kv, kv_len - 1), 0)
    return Keys(kv, listed, at.kv_slab, kv, (entries != -1) & ~named)


@triton.jit
def slot_pages(entries, first, lists, pages, at):
    """Each slot's entry in the page table."""
    if is_given(pages):
        keys = keys_of(entries, first, lists, at)
        return pages_of(pages, at.site.b, keys.kv, keys.listed)[0]
    else:
        return first


@triton.jit
def in_pages(keys, page, pages):
    """A page that is -1 or wrong holds no key."""
    if is_given(pages):
        return Keys(keys.kv, is_cached(pages, page), page, keys.kv % pages[PAGE_SIZE], keys.wrong)
    else:
        return keys


@triton.jit
def key_pointers(tensor, keys, at):
    return head_pointers(tensor, keys.slab, keys.row, at.site.h)


@triton.jit
def gather(tensor, keys, at):
    return tl.load(key_pointers(tensor, keys, at), mask=whole_rows(tensor, keys.listed), other=0.0)


@triton.jit
def tile_of(keys, heads):
    kv = keys.kv[None, :]
    return Tile(heads.terms, place_of(heads.q, Positions(kv, kv, tl.zeros_like(kv)), heads.site, False), heads.q.whole)


@triton.jit
def listed_scores(product, tile, keys, site, context, MODS):
    scores = tile_scores(product, tile, site.q_len * 0 + PARTIAL, site, context, MODS, True, False)
    if MODS[MASK_FAULT] is not None:
        fault = MODS[MASK_FAULT](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], False)
        scores = tl.where(fault, FAULTY_SCORE, scores)
    return tl.where(keys.listed[None, :], scores, float("-inf"))


@triton.jit
def assert_right(wrong, running, MODS):
    """After a pass over the slots, in which `wrong` has gathered the tiles' own."""
    tl.device_assert(~wrong, "flexattn: key_indices holds an entry outside its sequence, and only -1 means none")
    if MODS[MASK_FAULT] is not None or MODS[READS_OUTSIDE] is not None:
        tl.device_assert(
            running.maximum != FAULTY_SCORE,
            "flexattn: at a chosen key, score_mod or mask_mod reads a tensor out of range or divides an integer by 0",
        )
