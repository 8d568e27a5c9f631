"""How a kernel reads the work list. An item is one row tile of one head, and lists the column tiles to visit.

Rows are queries in the forward and for dq, and keys for dk and dv. A packed batch is one batch entry of all its tokens.

A slab is a tensor's first coordinate: the batch entry, or in a packed batch the sequence's first row.

An entry is twice a column tile's number, plus one if `mask_mod` applies there. Entries that need a mask or bounds
come first, so that the others run in a loop that has neither.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import KEY_COUNTS, KeyCounts, has_short_blocks, has_states
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.scores import Site
from flexattn.templates.common.sequences import (
    FIRST_PADDED,
    FIRST_STATE,
    HEAD,
    ITEM_FIELDS,
    KV_LEN,
    KV_START,
    Q_LEN,
    Q_START,
    ROW_PADDING,
    ROW_TILE,
    SEQUENCE,
    SHIFT,
    VISITS,
    PackedWorkList,
    field_pointer,
)
from flexattn.templates.common.windows import Window, tiles_in_window


@record
class Sizes(NamedTuple):
    batch: Any
    heads: Any
    q_len: Any
    kv_len: Any
    kv_batch: Any
    group: Any  # the query heads of each kv head
    shift: Any  # what the alignment adds to q
    readers: Any  # how many (batch entry, query head) pairs read each slice of K and V


@record
class Walk(NamedTuple):
    """The order of a dense batch's items. A packed batch has only `row_tiles` and `slices`."""

    row_tiles: Any
    column_tiles: Any
    slices: Any  # batch * `heads`
    heads: Any = None  # on the rows' side
    together: Any = None  # how many slices share the L2 cache
    overhanging_columns: Any = None  # 1 if the last column tile overhangs
    first_bounded_row: Any = None  # the first row tile whose every visit needs bounds
    last_group: Any = None  # its first slice
    adjacent_batch: Any = None  # the batch size, if a head's batch entries should run side by side


@record
class DenseWorkList(NamedTuple):
    """See `scheduling.WorkList`. Absent without a mask, and under a window."""

    counts: Any
    entries: Any = None
    order: Any = None
    batch_stride: Any = None  # in `order`
    head_stride: Any = None


@record
class Items(NamedTuple):
    """As `sequences.list_items` writes them. Absent in a dense batch, whose items are arithmetic."""

    records: Any
    last: Any = None  # its number


@record
class Schedule(NamedTuple):
    walk: Any
    work_list: Any  # the fields of a `DenseWorkList` or of a `sequences.PackedWorkList`
    items: Any
    window: Any  # the fields of a `Window`


@record
class Item(NamedTuple):
    b: Any
    h: Any  # on the rows' side
    row_tile: Any
    record: Any = 0  # given in a packed batch


@record
class Visits(NamedTuple):
    """An item's entries: a list, or else the column tiles from the last one down.

    Under a window that goes only for the masked tiles at its right. The others follow from the first one up.
    """

    entries: Any
    last_tile: Any
    rising: Any = 0  # under a window: the position at which they turn, and their number


@record
class Rows(NamedTuple):
    """Those of one head of one sequence, in a tensor."""

    slab: Any
    head: Any
    length: Any = 0  # not needed to form an address


@triton.jit
def recorded(pointer, FIELD: tl.constexpr):
    return tl.load(pointer + FIELD).to(tl.int32)


@triton.jit
def item_count(schedule):
    return schedule.walk.row_tiles * schedule.walk.slices


@triton.jit
def has_rows(schedule, number, KEY_ROWS: tl.constexpr):
    """A packed batch has room for more items than it needs. The spare ones come last, and there is always one."""
    pointer = schedule.items.records + tl.minimum(number, schedule.items.last).to(tl.int64) * ITEM_FIELDS
    return recorded(pointer, KV_LEN if KEY_ROWS else Q_LEN) > 0


@triton.jit
def locate(schedule, sizes, number, KEY_ROWS: tl.constexpr):
    """Heads go in groups: those that fit in L2 together, and then a last group, in which heavy tiles go first.

    Before that, listed tiles go as they lie, since neighbours mostly read the same columns.
    """
    if is_given(schedule.items.records):
        pointer = schedule.items.records + number.to(tl.int64) * ITEM_FIELDS
        return Item(recorded(pointer, SEQUENCE), recorded(pointer, HEAD), recorded(pointer, ROW_TILE), pointer)
    else:
        walk, work_list = schedule.walk, DenseWorkList(*schedule.work_list)
        is_last = number >= walk.last_group * walk.row_tiles
        first = tl.where(is_last, walk.last_group, number // (walk.together * walk.row_tiles) * walk.together)
        rest = number - first * walk.row_tiles
        count = tl.where(is_last, walk.slices - first, tl.minimum(walk.together, walk.last_group - first))
        row_tile = rest // count
        which = first + rest - row_tile * count
        if walk.adjacent_batch is not None:
            h = which // walk.adjacent_batch
            b = which - h * walk.adjacent_batch
        else:
            b = which // walk.heads
            h = which - b * walk.heads
        if is_given(work_list.counts):
            mask_head = h * sizes.group if KEY_ROWS else h
            order = work_list.order + (b * work_list.batch_stride + mask_head * work_list.head_stride)
            row_tile = tl.load(order + row_tile, mask=is_last, other=row_tile)
        elif is_given(schedule.window):
            row_tile = tl.where(Window(*schedule.window).last_rows_first != 0, walk.row_tiles - 1 - row_tile, row_tile)
        return Item(b, h, row_tile)


@triton.jit
def visits_of(schedule, sizes, item, b, h, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, KEY_ROWS: tl.constexpr):
    """For tiles of that size: the `Visits`, the number of masked entries, and the number of all."""
    walk = schedule.walk
    if is_given(schedule.window):
        window, site = Window(*schedule.window), site_of(sizes, item, b, h)
        last_tile, count, masked_count, turn = tiles_in_window(window, item.row_tile, site, HEIGHT, WIDTH, KEY_ROWS)
        return Visits(0, last_tile, (turn, count)), masked_count, count
    elif is_given(item.record) and is_given(schedule.work_list):
        packed = PackedWorkList(*schedule.work_list)
        counts = packed.counts + (h * packed.counts_stride + 2 * recorded(item.record, VISITS))
        entries = packed.entries + (h.to(tl.int64) * packed.entries_stride + tl.load(item.record + VISITS + 1))
        return Visits(entries, 0), tl.load(counts), tl.load(counts + 1)
    elif is_given(item.record):
        count = recorded(item.record, VISITS + 1)
        return Visits(0, count - 1), recorded(item.record, VISITS), count
    elif is_given(schedule.work_list):
        work_list = DenseWorkList(*schedule.work_list)
        row = tl.cast(b * work_list.batch_stride + h * work_list.head_stride + item.row_tile, tl.int64)
        visits = Visits(work_list.entries + row * (walk.column_tiles + 1), 0)
        return visits, tl.load(work_list.counts + 2 * row), tl.load(work_list.counts + 2 * row + 1)
    else:
        visits = Visits(0, walk.column_tiles - 1)
        masked_count = tl.where(item.row_tile >= walk.first_bounded_row, walk.column_tiles, walk.overhanging_columns)
        return visits, masked_count, walk.column_tiles


@triton.jit
def entry_at(visits, position):
    """The position may be one past the last, and then the result means nothing."""
    if is_given(visits.entries):
        return tl.load(visits.entries + position).to(tl.int32)
    elif is_given(visits.rising):
        turn, count = visits.rising
        return 2 * (visits.last_tile - tl.where(position < turn, position, count - 1 - position + turn)) + 1
    else:
        return 2 * (visits.last_tile - position)


@triton.jit
def are_adjacent(visits, masked_count, count):
    """Whether the unmasked tiles follow one another, as under most masks they do."""
    last = tl.maximum(count - 1, masked_count)
    return entry_at(visits, last) - entry_at(visits, masked_count) == 2 * (last - masked_count)


@triton.jit
def entry_after(visits, position, entry, adjacent, PLAIN: tl.constexpr):
    """A pipelined loop waits for this before it can prefetch, so among adjacent tiles the read is left out."""
    if PLAIN and is_given(visits.entries):
        listed = tl.load(visits.entries + position + 1, mask=not adjacent).to(tl.int32)
        return tl.where(adjacent, entry + 2, listed)
    elif PLAIN and is_given(visits.rising):
        # Were it linear in the position, the compiler would keep a running pointer for each load, and spill them.
        return tl.minimum(entry + 2, 2 * visits.last_tile + 1)
    elif is_given(visits.entries) or is_given(visits.rising):
        return entry_at(visits, position + 1)
    else:
        return tl.maximum(entry - 2, 0)


@triton.jit
def site_of(sizes, item, b, h):
    if is_given(item.record):
        q_len, kv_len = recorded(item.record, Q_LEN), recorded(item.record, KV_LEN)
        return Site(b, h, q_len, kv_len, recorded(item.record, SHIFT), item.record + FIRST_STATE)
    else:
        return Site(b, h, sizes.q_len, sizes.kv_len, sizes.shift)


@triton.jit
def with_first_state(site, sequences):
    """For a kernel that has no items, and reads the `Sequences` themselves."""
    if is_given(sequences.fields):
        return Site(site.b, site.h, site.q_len, site.kv_len, site.shift, field_pointer(sequences, FIRST_STATE, site.b))
    else:
        return site


@triton.jit
def query_rows(sizes, item, b, h):
    """In Q and in the tensors of its shape."""
    if is_given(item.record):
        return Rows(recorded(item.record, Q_START), h, recorded(item.record, Q_LEN))
    else:
        return Rows(b, h, sizes.q_len)


@triton.jit
def key_rows(sizes, item, kv_h):
    """In K, V and their gradients."""
    if is_given(item.record):
        return Rows(recorded(item.record, KV_START), kv_h, recorded(item.record, KV_LEN))
    else:
        return Rows(tl.minimum(item.b, sizes.kv_batch - 1), kv_h, sizes.kv_len)


@triton.jit
def real_keys_end(kv_len, first, context):
    """Where the real keys end, for the tile at `first`. A tile that straddles blocks looks up each key instead."""
    if has_short_blocks(context) and not has_states(context):
        counts, width = KeyCounts(*context[KEY_COUNTS])
        count = tl.load(counts + first // width, mask=first < kv_len, other=0)
        kv_len = tl.minimum(kv_len, first // width * width + tl.minimum(tl.maximum(count, 0), width).to(tl.int32))
    return kv_len


@triton.jit
def real_rows(rows, first, context):
    return Rows(rows.slab, rows.head, real_keys_end(rows.length, first, context))


@triton.jit
def real_site(site, first, context):
    return Site(site.b, site.h, site.q_len, real_keys_end(site.kv_len, first, context), site.shift, site.first_state)


@triton.jit
def first_statistic(sizes, rows, PACKED: tl.constexpr):
    """Where `query_rows` start in lse and in the tensors of its shape."""
    if PACKED:
        return rows.head.to(tl.int64) * sizes.q_len + rows.slab
    else:
        return (rows.slab * sizes.heads + rows.head).to(tl.int64) * sizes.q_len


@triton.jit
def first_row_term(sizes, item, b, h):
    """Where a head's queries start in the backward's per-row buffers."""
    if is_given(item.record):
        return tl.load(item.record + FIRST_PADDED) * sizes.heads + h * padded_length(recorded(item.record, Q_LEN))
    else:
        return (b * sizes.heads + h) * padded_length(sizes.q_len)


@triton.jit
def has_extremes(extremes, sizes, item, b, h):
    if is_given(extremes.flags):
        return tl.load(extremes.flags + (h if is_given(item.record) else b * sizes.heads + h)) != 0
    else:
        return False


@triton.jit
def padded_length(q_len):
    return (tl.maximum(tl.cdiv(q_len, ROW_PADDING), 1) * ROW_PADDING).to(tl.int64)


@triton.jit
def reader_of(sizes, item, number):
    """The batch entry and query head of one of those that read an item's keys."""
    return item.b + number // sizes.group, item.h * sizes.group + number % sizes.group
