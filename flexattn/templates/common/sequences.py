"""Kernels that turn a packed batch's offsets into `Sequences`, and those into work items."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.records import HEIGHT, WIDTH, is_given, record

#: The backward's per-row buffers are padded to a multiple of this.
ROW_PADDING = tl.constexpr(128)

# The fields of a sequence
Q_START, Q_LEN, KV_START, KV_LEN = (tl.constexpr(number) for number in range(4))
FIRST_STATE = tl.constexpr(4)  # in the mask's states; negative if those were built for other lengths
FIRST_PADDED = tl.constexpr(5)  # in the backward's per-row buffers
FIRST_TILE = tl.constexpr(6)  # among all row tiles
FIRST_ENTRY = tl.constexpr(7)  # in the work list
PLACEMENT_FIELDS = 8

# An item's record starts with its sequence's first six fields, and goes on with these.
VISITS = tl.constexpr(6)  # two: its places in the counts and the entries, or with no mask the two counts themselves
SEQUENCE, HEAD, ROW_TILE, SHIFT = (tl.constexpr(number) for number in range(8, 12))
ITEM_FIELDS = tl.constexpr(12)


@record
class Sequences(NamedTuple):
    """An int64 matrix with a row for each field and a column for each sequence. A dense batch has none.

    One more column holds an empty sequence, which starts where the others end.
    """

    fields: Any = None
    batch: Any = None  # the number of sequences, and so also the empty one's column


@record
class BuiltFor(NamedTuple):
    """What a packed mask's states were built for. Absent without a mask."""

    q_offsets: Any
    kv_offsets: Any = None
    blocks: Any = None  # the states of one head
    block_height: Any = None
    block_width: Any = None


@record
class PackedWorkList(NamedTuple):
    """The work list of a packed batch, as `blocks.list_tiles` writes it. Absent without a mask."""

    counts: Any
    entries: Any = None
    counts_stride: Any = None  # of a head
    entries_stride: Any = None


@triton.jit
def field_pointer(sequences, FIELD: tl.constexpr, b):
    return sequences.fields + (FIELD * (sequences.batch + 1) + b)


@triton.jit
def field(sequences, FIELD: tl.constexpr, b):
    return tl.load(field_pointer(sequences, FIELD, b))


@triton.jit
def lengths_of(sequences, b):
    return field(sequences, Q_LEN, b).to(tl.int32), field(sequences, KV_LEN, b).to(tl.int32)


@triton.jit
def sequence_at(sequences, FIELD: tl.constexpr, place, each=None):
    """The last sequence whose field is at most `place`, or else the first. Each round of loads tries 32 of them."""
    b = 0
    span = tl.cast(sequences.batch + 1, tl.int32)
    while span > 1:
        span = tl.cdiv(span, 32)
        tried = b + (tl.arange(0, 32) if each is None else each) * span  # Gluon brings its own, which has a layout
        reached = (field(sequences, FIELD, tl.minimum(tried, sequences.batch)) <= place) & (tried <= sequences.batch)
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


@triton.constexpr_function
def is_packed_side(side):
    """Then it is (the offsets that give lengths, those that give starts, the tokens)."""
    return len(side) == 3


@triton.constexpr_function
def is_paged_side(side):
    """Then it is (the lengths, the longest allowed)."""
    return len(side) == 2


@triton.jit
def span_of(side, b, count, floor):
    if is_packed_side(side):
        return safe_span(side, b, count, floor)
    elif is_paged_side(side):
        kv_lens, room = side
        lengths = tl.load(kv_lens + b, mask=b < count, other=0).to(tl.int64)
        tl.device_assert((lengths >= 0) & (lengths <= room), "flexattn: kv_lens is beyond the room in page_table")
        return b.to(tl.int64), tl.minimum(tl.maximum(lengths, 0), room)
    else:
        (length,) = side  # of each entry of a dense batch, which is a slab of its own
        return b.to(tl.int64), tl.where(b < count, length, 0).to(tl.int64)


@triton.jit
def running_sum(amounts, carried):
    """What comes before each amount, and what to carry into the next chunk."""
    return carried + tl.cumsum(amounts, 0) - amounts, carried + tl.sum(amounts, 0)


@triton.jit
def is_taken(q_len, taken):
    """Where kernels divide a batch among them, each takes the sequences with queries from one number to another."""
    if is_given(taken):
        fewest, most = taken
        return (q_len >= fewest) & (q_len <= most)
    else:
        return q_len >= 0


@triton.jit
def lay_out(placement, queries, keys, built, TILES, KEY_ROWS: tl.constexpr, CHUNK: tl.constexpr, taken=None):
    """One program fills in the sequences. `queries` and `keys` are each a side, as `span_of` takes it.

    A sequence that is not `taken` has no tiles.
    """
    sequences, built = Sequences(*placement), BuiltFor(*built)
    count = sequences.batch
    zero = tl.full([], 0, tl.int64)
    q_floor, kv_floor, states, tiles, entries = zero, zero, zero, zero, zero
    for first in range(0, count + 1, CHUNK):
        b = first + tl.arange(0, CHUNK)
        q_start, q_len = span_of(queries, b, count, q_floor)
        kv_start, kv_len = span_of(keys, b, count, kv_floor)
        q_floor, kv_floor = tl.max(q_start, 0), tl.max(kv_start, 0)
        first_state = tl.zeros_like(q_start)
        if is_given(built.q_offsets):
            height, width = stated_length(built.q_offsets, b, count), stated_length(built.kv_offsets, b, count)
            blocks = tl.cdiv(height, built.block_height) * tl.cdiv(width, built.block_width)
            first_state, states = running_sum(blocks, states)
            fits = (height == q_len) & (width == kv_len) & (first_state <= built.blocks - blocks)
            tl.device_assert(fits, "flexattn: block_mask was built for other lengths; build a mask for these offsets")
            first_state = tl.where(fits, first_state, -1)
        rows = tl.where(is_taken(q_len, taken), tl.cdiv(kv_len if KEY_ROWS else q_len, TILES[HEIGHT]), 0)
        columns = tl.cdiv(q_len if KEY_ROWS else kv_len, TILES[WIDTH])
        first_tile, tiles = running_sum(rows, tiles)
        first_entry, entries = running_sum(rows * (columns + 1), entries)
        if is_paged_side(keys):  # its states are made for these very tiles
            first_state = first_entry
        first_padded = (q_start // ROW_PADDING + b) * ROW_PADDING
        fields = (q_start, q_len, kv_start, kv_len, first_state, first_padded, first_tile, first_entry)
        for number in tl.static_range(len(fields)):
            tl.store(field_pointer(sequences, number, b), fields[number], mask=b <= count)


@triton.jit
def rank_by_weight(counts, row_tile, rows):
    """Among one head's row tiles, from the heaviest down."""
    CHUNK: tl.constexpr = 256
    own = tl.load(counts + 2 * row_tile + 1)
    rank = 0
    for first in range(0, rows, CHUNK):
        others = first + tl.arange(0, CHUNK)
        weights = tl.load(counts + 2 * others + 1, mask=others < rows, other=-1)
        rank += tl.sum(((weights > own) | ((weights == own) & (others < row_tile))).to(tl.int32), 0)
    return rank


@triton.jit
def list_items(records, placement, work_list, sizes, TILES, KEY_ROWS: tl.constexpr):
    """One row tile a program: write its record for each head. The tiles left over belong to the empty sequence.

    Sequences keep their order, and each one's items are ordered as those of a dense batch entry.
    """
    CHUNK: tl.constexpr = 32
    sequences, work_list = Sequences(*placement), PackedWorkList(*work_list)
    heads, columns_in_cache, sharing, bottom_right, last_rows_first = sizes
    tile = tl.program_id(0)
    b = sequence_at(sequences, FIRST_TILE, tile)
    spare = b == sequences.batch
    first_tile = tl.where(spare, tile, field(sequences, FIRST_TILE, b).to(tl.int32))
    row_tile = tile - first_tile
    q_len, kv_len = lengths_of(sequences, b)
    row_length, column_length = (kv_len, q_len) if KEY_ROWS else (q_len, kv_len)
    rows, columns = tl.cdiv(row_length, TILES[HEIGHT]), tl.cdiv(column_length, TILES[WIDTH])
    if is_given(work_list.counts):
        rank = rank_by_weight(work_list.counts + 2 * first_tile, row_tile, rows)  # the mask's first head speaks for all
        visits = (tile, field(sequences, FIRST_ENTRY, b) + row_tile.to(tl.int64) * (columns + 1))
    else:
        rank = tl.where((last_rows_first != 0) & (rows > 0), rows - 1 - row_tile, row_tile)
        count = tl.where(spare, 0, tl.maximum(columns, 1))  # as in a list, an empty row visits one tile
        masked_count = (count * TILES[WIDTH] > column_length).to(tl.int32)
        if KEY_ROWS:
            masked_count = tl.where((row_tile + 1) * TILES[HEIGHT] > row_length, count, masked_count)
        visits = (masked_count, count)
    together = tl.minimum(tl.maximum(columns_in_cache // tl.maximum(column_length, 1) * sharing, 1), heads)
    for first in range(0, heads, CHUNK):
        h = first + tl.arange(0, CHUNK)
        leader = h // together * together
        place = first_tile * heads + leader * rows + rank * tl.minimum(together, heads - leader)
        item = records + (place + tl.where(spare, h, h - leader)).to(tl.int64) * ITEM_FIELDS
        for number in tl.static_range(VISITS):
            tl.store(item + number, field(sequences, number, b), mask=h < heads)
        own = visits + (b, h, row_tile, bottom_right * (kv_len - q_len))
        for number in tl.static_range(len(own)):
            tl.store(item + (VISITS + number), own[number].to(tl.int64), mask=h < heads)
