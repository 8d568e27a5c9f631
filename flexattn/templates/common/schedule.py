"""How a kernel reads the work list. An item is one row tile of one head, and lists the column tiles to visit.

Rows are queries in the forward and for dq, and keys for dk and dv. A packed batch is one batch entry of all its tokens.

    sizes  (batch, heads, q_len, kv_len, kv batch, query heads for each kv head, what the alignment adds to q,
            how many (batch entry, query head) pairs read each slice of K and V)
    walk   (row tiles, column tiles, batch * heads on the rows' side, those heads, how many heads share the L2 cache,
            whether the last column tile overhangs, the first row tile whose every visit needs bounds,
            how many heads come before the last group),
           and then the batch size if a head's batch entries should run side by side
    plan   (counts, entries, order, batch stride, head stride): see `planning.Plan`; absent when there is no mask.
           In a packed batch: (counts, entries, the head stride of each)
    items  (records, the number of the last): see `sequences`; absent in a dense batch, whose items are arithmetic
    item   (b, h, row tile), and in a packed batch its record too

A slab is a tensor's first coordinate: the batch entry, or in a packed batch the sequence's first row.

An entry is twice a column tile's number, plus one if `mask_mod` applies there. Entries that need a mask or bounds
come first, so that the others run in a loop that has neither.
"""

import triton
import triton.language as tl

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
)


@triton.jit
def recorded(record, FIELD: tl.constexpr):
    return tl.load(record + FIELD).to(tl.int32)


@triton.jit
def has_rows(number, items, KEY_ROWS: tl.constexpr):
    """A packed batch has room for more items than it needs. The spare ones come last, and there is always one."""
    record = items[0] + tl.minimum(number, items[1]).to(tl.int64) * ITEM_FIELDS
    return recorded(record, KV_LEN if KEY_ROWS else Q_LEN) > 0


@triton.jit
def locate(number, sizes, walk, plan, items, KEY_ROWS: tl.constexpr):
    """Heavy tiles go first, within groups of heads: those that fit in L2 together, and then a last group."""
    if len(items) > 1:
        record = items[0] + number.to(tl.int64) * ITEM_FIELDS
        return recorded(record, SEQUENCE), recorded(record, HEAD), recorded(record, ROW_TILE), record
    else:
        row_tiles, _, slices, heads, together = walk[:5]
        is_last = number >= walk[7] * row_tiles
        first = tl.where(is_last, walk[7], number // (together * row_tiles) * together)
        rest = number - first * row_tiles
        count = tl.where(is_last, slices - first, tl.minimum(together, walk[7] - first))
        row_tile = rest // count
        which = first + rest - row_tile * count
        if len(walk) > 8:
            h = which // walk[8]
            b = which - h * walk[8]
        else:
            b = which // heads
            h = which - b * heads
        if len(plan) > 1:
            mask_head = h * sizes[5] if KEY_ROWS else h
            row_tile = tl.load(plan[2] + (b * plan[3] + mask_head * plan[4] + row_tile)).to(tl.int32)
        return b, h, row_tile


@triton.jit
def visits_of(plan, walk, item, b, h):
    """A handle for `entry_at`, the number of masked entries, and the number of all."""
    if len(item) > 3 and len(plan) > 1:
        counts = plan[0] + (h * plan[2] + 2 * recorded(item[3], VISITS))
        entries = plan[1] + (h.to(tl.int64) * plan[3] + tl.load(item[3] + VISITS + 1))
        return (entries,), tl.load(counts), tl.load(counts + 1)
    elif len(item) > 3:
        count = recorded(item[3], VISITS + 1)
        return (count - 1, 0), recorded(item[3], VISITS), count
    elif len(plan) > 1:
        row = tl.cast(b * plan[3] + h * plan[4] + item[2], tl.int64)
        return (plan[1] + row * (walk[1] + 1),), tl.load(plan[0] + 2 * row), tl.load(plan[0] + 2 * row + 1)
    else:
        return (walk[1] - 1, 0), tl.where(item[2] >= walk[6], walk[1], walk[5]), walk[1]


@triton.jit
def entry_at(visits, position):
    """The position may be one past the last, and then the result means nothing."""
    if len(visits) == 1:
        return tl.load(visits[0] + position).to(tl.int32)
    else:
        return 2 * (visits[0] - position)


@triton.jit
def are_adjacent(visits, masked_count, count):
    """Whether the unmasked tiles follow one another, as under most masks they do."""
    last = tl.maximum(count - 1, masked_count)
    return entry_at(visits, last) - entry_at(visits, masked_count) == 2 * (last - masked_count)


@triton.jit
def entry_after(visits, position, entry, adjacent, PLAIN: tl.constexpr):
    """A pipelined loop waits for this before it can prefetch, so among adjacent tiles the read is left out."""
    if PLAIN and len(visits) == 1:
        listed = tl.load(visits[0] + position + 1, mask=not adjacent).to(tl.int32)
        return tl.where(adjacent, entry + 2, listed)
    elif len(visits) == 1:
        return entry_at(visits, position + 1)
    else:
        # Were this linear in the position, the compiler would keep a running pointer for each load, and spill them.
        return tl.maximum(entry - 2, 0)


@triton.jit
def site_of(sizes, item, b, h):
    """As `scores` describes it."""
    if len(item) > 3:
        record = item[3]
        return b, h, recorded(record, Q_LEN), recorded(record, KV_LEN), recorded(record, SHIFT), record + FIRST_STATE
    else:
        return b, h, sizes[2], sizes[3], sizes[6]


@triton.jit
def query_rows(sizes, item, b, h):
    """(slab, head, length) in Q and in the tensors of its shape."""
    if len(item) > 3:
        return recorded(item[3], Q_START), h, recorded(item[3], Q_LEN)
    else:
        return b, h, sizes[2]


@triton.jit
def key_rows(sizes, item, kv_h):
    """(slab, head, length) in K, V and their gradients."""
    if len(item) > 3:
        return recorded(item[3], KV_START), kv_h, recorded(item[3], KV_LEN)
    else:
        return tl.minimum(item[0], sizes[4] - 1), kv_h, sizes[3]


@triton.jit
def real_keys_end(kv_len, first, context):
    """Where the real keys end, for the tile at `first`. A tile that straddles blocks looks up each key instead."""
    if len(context[3]) > 1 and len(context[2]) == 1:
        WIDTH: tl.constexpr = context[3][1]
        count = tl.load(context[3][0] + first // WIDTH, mask=first < kv_len, other=0)
        kv_len = tl.minimum(kv_len, first // WIDTH * WIDTH + tl.minimum(tl.maximum(count, 0), WIDTH).to(tl.int32))
    return kv_len


@triton.jit
def real_rows(rows, first, context):
    return rows[0], rows[1], real_keys_end(rows[2], first, context)


@triton.jit
def real_site(site, first, context):
    return site[:3] + (real_keys_end(site[3], first, context),) + site[4:]


@triton.jit
def first_statistic(sizes, rows, PACKED: tl.constexpr):
    """Where `query_rows` start in lse and in the tensors of its shape."""
    if PACKED:
        return rows[1].to(tl.int64) * sizes[2] + rows[0]
    else:
        return (rows[0] * sizes[1] + rows[1]).to(tl.int64) * sizes[2]


@triton.jit
def first_row_term(sizes, item, b, h):
    """Where a head's queries start in the backward's per-row buffers."""
    if len(item) > 3:
        return tl.load(item[3] + FIRST_PADDED) * sizes[1] + h * padded_length(recorded(item[3], Q_LEN))
    else:
        return (b * sizes[1] + h) * padded_length(sizes[2])


@triton.jit
def padded_length(q_len):
    return (tl.maximum(tl.cdiv(q_len, ROW_PADDING), 1) * ROW_PADDING).to(tl.int64)


@triton.jit
def reader_of(sizes, item, number):
    """The batch entry and query head of one of those that read an item's keys."""
    return item[0] + number // sizes[5], item[1] * sizes[5] + number % sizes[5]
