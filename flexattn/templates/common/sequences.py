"""Kernels that turn a packed batch's offsets into a table of its sequences, and that table into work items.

A table is (pointer, the number of sequences). It is int64, with a row for each field below and a column for each
sequence. One more column holds an empty sequence, which starts where the others end.
"""

import triton
import triton.language as tl

#: The backward's per-row buffers are padded to a multiple of this.
ROW_PADDING = tl.constexpr(128)

Q_START, Q_LEN, KV_START, KV_LEN = (tl.constexpr(number) for number in range(4))
FIRST_STATE = tl.constexpr(4)  # in the mask's states; negative if those were built for other lengths
FIRST_PADDED = tl.constexpr(5)  # in the backward's per-row buffers
FIRST_TILE = tl.constexpr(6)  # among all row tiles
FIRST_ENTRY = tl.constexpr(7)  # in the work list
TABLE_FIELDS = 8

# An item's record starts with its sequence's first six fields, and goes on with these.
VISITS = tl.constexpr(6)  # two: its places in the counts and the entries, or with no mask the two counts themselves
SEQUENCE, HEAD, ROW_TILE, SHIFT = (tl.constexpr(number) for number in range(8, 12))
ITEM_FIELDS = tl.constexpr(12)


@triton.jit
def field(table, FIELD: tl.constexpr, b):
    return tl.load(table[0] + (FIELD * (table[1] + 1) + b))


@triton.jit
def lengths_of(table, b):
    return field(table, Q_LEN, b).to(tl.int32), field(table, KV_LEN, b).to(tl.int32)


@triton.jit
def sequence_at(table, FIELD: tl.constexpr, place):
    """The last sequence whose field is at most `place`, or else the first. Each round of loads tries 32 of them."""
    b = 0
    span = tl.cast(table[1] + 1, tl.int32)
    while span > 1:
        span = tl.cdiv(span, 32)
        tried = b + tl.arange(0, 32) * span
        reached = (field(table, FIELD, tl.minimum(tried, table[1])) <= place) & (tried <= table[1])
        b = tl.max(tl.where(reached, tried, b), 0)
    return b


@triton.jit
def larger(left, right):
    return tl.maximum(left, right)


@triton.jit
def offset_at(offsets, b, count):
    return tl.load(offsets + tl.minimum(b, count)).to(tl.int64)


@triton.jit
def stated_length(offsets, b, count):
    return tl.maximum(offset_at(offsets, b + 1, count) - offset_at(offsets, b, count), 0)


@triton.jit
def check_offsets(side, b, count):
    lengths, starts, total = side
    first, end = offset_at(lengths, b, count), offset_at(lengths, b + 1, count)
    start, limit = offset_at(starts, b, count), offset_at(starts, b + 1, count)
    tl.device_assert((first <= end) & (start <= limit), "flexattn: cu_seqlens falls, but offsets must never decrease")
    inside = (tl.minimum(first, start) >= 0) & (tl.maximum(end, limit) <= total)
    tl.device_assert(inside, "flexattn: cu_seqlens must lie within the tokens given")
    tl.device_assert(end - first <= limit - start, "flexattn: padded cu_seqlens leave a sequence too little room")


@triton.jit
def safe_span(side, b, count, floor):
    """Starts and lengths that stay inside the tensor and never overlap, even where assertions are compiled out."""
    check_offsets(side, b, count)
    lengths, starts, total = side
    start = tl.associative_scan(tl.minimum(tl.maximum(offset_at(starts, b, count), floor), total), 0, larger)
    end = tl.minimum(tl.maximum(offset_at(starts, b + 1, count), start), total)
    return start, tl.minimum(stated_length(lengths, b, count), end - start)


@triton.jit
def span_of(side, b, count, floor):
    if len(side) == 1:  # (the length of each): a dense batch, whose slabs are its entries
        return b.to(tl.int64), tl.where(b < count, side[0], 0).to(tl.int64)
    elif len(side) == 2:  # (lengths, the longest allowed): a paged cache
        lengths = tl.load(side[0] + b, mask=b < count, other=0).to(tl.int64)
        tl.device_assert((lengths >= 0) & (lengths <= side[1]), "flexattn: kv_lens is beyond the room in page_table")
        return b.to(tl.int64), tl.minimum(tl.maximum(lengths, 0), side[1])
    else:
        return safe_span(side, b, count, floor)


@triton.jit
def running_sum(amounts, carried):
    """What comes before each amount, and what to carry into the next chunk."""
    return carried + tl.cumsum(amounts, 0) - amounts, carried + tl.sum(amounts, 0)


@triton.jit
def lay_out(table, queries, keys, built, TILES, KEY_ROWS: tl.constexpr, CHUNK: tl.constexpr):
    """One program fills the table. `queries` and `keys` are (offsets that give lengths, that give starts, tokens),
    or else as `span_of` says.

    `built` is the mask's (query offsets, key offsets, number of states, block height, block width).
    """
    count = table[1]
    zero = tl.full([], 0, tl.int64)
    q_floor, kv_floor, states, tiles, entries = zero, zero, zero, zero, zero
    for first in range(0, count + 1, CHUNK):
        b = first + tl.arange(0, CHUNK)
        q_start, q_len = span_of(queries, b, count, q_floor)
        kv_start, kv_len = span_of(keys, b, count, kv_floor)
        q_floor, kv_floor = tl.max(q_start, 0), tl.max(kv_start, 0)
        first_state = tl.zeros_like(q_start)
        if len(built) > 1:
            height, width = stated_length(built[0], b, count), stated_length(built[1], b, count)
            blocks = tl.cdiv(height, built[3]) * tl.cdiv(width, built[4])
            first_state, states = running_sum(blocks, states)
            fits = (height == q_len) & (width == kv_len) & (first_state <= built[2] - blocks)
            tl.device_assert(fits, "flexattn: block_mask was built for other lengths; build a mask for these offsets")
            first_state = tl.where(fits, first_state, -1)
        rows = tl.cdiv(kv_len if KEY_ROWS else q_len, TILES[0])
        columns = tl.cdiv(q_len if KEY_ROWS else kv_len, TILES[1])
        first_tile, tiles = running_sum(rows, tiles)
        first_entry, entries = running_sum(rows * (columns + 1), entries)
        first_padded = (q_start // ROW_PADDING + b) * ROW_PADDING
        fields = (q_start, q_len, kv_start, kv_len, first_state, first_padded, first_tile, first_entry)
        for number in tl.static_range(len(fields)):
            tl.store(table[0] + (number * (count + 1) + b), fields[number], mask=b <= count)


@triton.jit
def rank_by_weight(counts, row_tile, rows):
    """Among a sequence's row tiles, from the heaviest down. The first head of the mask speaks for all."""
    CHUNK: tl.constexpr = 256
    own = tl.load(counts + 2 * row_tile + 1)
    rank = 0
    for first in range(0, rows, CHUNK):
        others = first + tl.arange(0, CHUNK)
        weights = tl.load(counts + 2 * others + 1, mask=others < rows, other=-1)
        rank += tl.sum(((weights > own) | ((weights == own) & (others < row_tile))).to(tl.int32), 0)
    return rank


@triton.jit
def list_items(records, table, plan, sizes, TILES, KEY_ROWS: tl.constexpr):
    """One row tile a program: write its record for each head. The tiles left over belong to the empty sequence.

    Sequences keep their order, and each one's items are ordered as those of a dense batch entry.
    """
    CHUNK: tl.constexpr = 32
    heads, columns_in_cache, sharing, bottom_right = sizes
    tile = tl.program_id(0)
    b = sequence_at(table, FIRST_TILE, tile)
    spare = b == table[1]
    first_tile = tl.where(spare, tile, field(table, FIRST_TILE, b).to(tl.int32))
    row_tile = tile - first_tile
    q_len, kv_len = lengths_of(table, b)
    row_length, column_length = (kv_len, q_len) if KEY_ROWS else (q_len, kv_len)
    rows, columns = tl.cdiv(row_length, TILES[0]), tl.cdiv(column_length, TILES[1])
    if len(plan) > 1:
        rank = rank_by_weight(plan[0] + 2 * first_tile, row_tile, rows)
        visits = (tile, field(table, FIRST_ENTRY, b) + row_tile.to(tl.int64) * (columns + 1))
    else:
        rank = row_tile
        count = tl.where(spare, 0, tl.maximum(columns, 1))  # as in a list, an empty row visits one tile
        masked_count = (count * TILES[1] > column_length).to(tl.int32)
        if KEY_ROWS:
            masked_count = tl.where((row_tile + 1) * TILES[0] > row_length, count, masked_count)
        visits = (masked_count, count)
    together = tl.minimum(tl.maximum(columns_in_cache // tl.maximum(column_length, 1) * sharing, 1), heads)
    for first in range(0, heads, CHUNK):
        h = first + tl.arange(0, CHUNK)
        leader = h // together * together
        place = first_tile * heads + leader * rows + rank * tl.minimum(together, heads - leader)
        record = records + (place + tl.where(spare, h, h - leader)).to(tl.int64) * ITEM_FIELDS
        for number in tl.static_range(VISITS):
            tl.store(record + number, field(table, number, b), mask=h < heads)
        own = visits + (b, h, row_tile, bottom_right * (kv_len - q_len))
        for number in tl.static_range(len(own)):
            tl.store(record + (VISITS + number), own[number].to(tl.int64), mask=h < heads)
