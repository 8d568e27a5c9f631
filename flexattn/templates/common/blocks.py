"""The kernels that turn a user's lists into block states, and block states into a work list."""

import triton
import triton.language as tl

from flexattn.templates.common.context import KeyCounts
from flexattn.templates.common.records import HEIGHT, WIDTH, is_given
from flexattn.templates.common.scores import FULL, PARTIAL
from flexattn.templates.common.sequences import (
    FIRST_ENTRY,
    FIRST_STATE,
    FIRST_TILE,
    Sequences,
    field,
    lengths_of,
    rank_by_weight,
    sequence_at,
)


@triton.jit
def read_lists(states, lists, sizes):
    """One row a program. `lists` are (counts, indices, their width), of the partial blocks and perhaps the full."""
    CHUNK: tl.constexpr = 256
    (columns,) = sizes
    row = tl.program_id(0).to(tl.int64)
    states += row * columns
    for first in range(0, columns, CHUNK):
        tl.store(states + first + tl.arange(0, CHUNK), 0, mask=first + tl.arange(0, CHUNK) < columns)
    for number in tl.static_range(len(lists)):
        counts, indices, width = lists[number]
        count = tl.load(counts + row)
        tl.device_assert((count >= 0) & (count <= width), "flexattn: kv_num_blocks is beyond the width of kv_indices")
        tl.debug_barrier()  # the last word on a block is the later list's
        for first in range(0, tl.minimum(count, width).to(tl.int32), CHUNK):
            at = first + tl.arange(0, CHUNK)
            block = tl.load(indices + row * width + at, mask=at < tl.minimum(count, width), other=-1)
            tl.device_assert((block >= -1) & (block < columns), "flexattn: kv_indices lists a block beyond the keys")
            tl.store(states + block, PARTIAL + number, mask=(block >= 0) & (block < columns))


@triton.jit
def blocks_touched(tile, length, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Along one axis: the first block, and how many. A tile past the end touches none."""
    first = tile * TILE // BLOCK
    last = (tl.minimum((tile + 1) * TILE, length) - 1) // BLOCK
    return first, tl.where(tile * TILE < length, last - first + 1, 0)


@triton.jit
def real_part(tile, block, count, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """Whether any, and whether all, of a tile's keys in a block are among that block's first `count`."""
    start = tile * TILE - block * BLOCK
    return tl.maximum(start, 0) < count, tl.minimum(start + TILE, BLOCK) <= count


@triton.jit
def row_of(item, sequences, sizes, strides, BLOCKS, TILES, KEY_ROWS: tl.constexpr):
    """A program's row tile, the lengths of rows and columns, where its head's states and its own entries start, and
    the states' two last strides. The states start at -1 if they were built for other lengths."""
    heads, row_length, column_length, rows = sizes
    batch_stride, head_stride, row_stride, column_stride, entries_stride = strides
    row_tile, which = item % rows, (item // rows).to(tl.int64)
    first_state = which // heads * batch_stride + which % heads * head_stride
    first_entry = which * entries_stride
    if is_given(sequences.fields):
        b = sequence_at(sequences, FIRST_TILE, row_tile)
        row_tile -= field(sequences, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(sequences, b)
        row_length, column_length = (kv_len, q_len) if KEY_ROWS else (q_len, kv_len)
        key_blocks = tl.cdiv(kv_len, BLOCKS[HEIGHT if KEY_ROWS else WIDTH])
        row_stride, column_stride = (1, key_blocks) if KEY_ROWS else (key_blocks, 1)
        stale = field(sequences, FIRST_STATE, b) < 0
        first_state = tl.where(stale, -1, first_state + field(sequences, FIRST_STATE, b))
        first_entry += field(sequences, FIRST_ENTRY, b)
    first_entry += row_tile.to(tl.int64) * (tl.cdiv(column_length, TILES[WIDTH]) + 1)
    return row_tile, row_length, column_length, first_state, first_entry, row_stride, column_stride


@triton.jit
def list_tiles(
    states, strides, key_counts, placement, counts, entries, sizes, BLOCKS, TILES,
    KEY_ROWS: tl.constexpr, RISING: tl.constexpr,
):  # fmt: skip
    """One row tile a program: write its entries as `schedule` describes them, or else all in `RISING` order.

    `strides` are the states' four, rows before columns, and then that of a head's entries.
    """
    CHUNK: tl.constexpr = 256
    item = tl.program_id(0)
    row_tile, row_length, column_length, first_state, first_entry, row_stride, column_stride = row_of(
        item, Sequences(*placement), sizes, strides, BLOCKS, TILES, KEY_ROWS
    )
    columns = tl.cdiv(column_length, TILES[WIDTH])
    entries += first_entry
    top, height = blocks_touched(row_tile, row_length, TILES[HEIGHT], BLOCKS[HEIGHT])
    # A query past the end harms nothing, but a key past the end would reach dq.
    plain_width = column_length
    if KEY_ROWS:
        plain_width = tl.where((row_tile + 1) * TILES[HEIGHT] <= row_length, column_length, 0)
    count = 0
    for full_ones in tl.static_range(RISING, 2):
        for first in range(0, columns, CHUNK):
            tiles = first + tl.arange(0, CHUNK)
            if not full_ones and not KEY_ROWS and BLOCKS[HEIGHT] % TILES[HEIGHT] != 0:
                # Under a causal mask the last tiles are hidden from the first rows, which can skip those that lead.
                tiles = tl.where(tiles < columns, columns - 1 - tiles, tiles)
            left, width = blocks_touched(tiles, column_length, TILES[WIDTH], BLOCKS[WIDTH])
            readable = tl.where(first_state < 0, 0, width) > 0
            # Not in a helper: if a call's result decides where a store goes, Inductor takes the call's pointers to be
            # written too, and CUDA graphs refuse a graph that writes to its mask.
            lowest, highest = tl.full([CHUNK], FULL, tl.int32), tl.zeros([CHUNK], tl.int32)
            plain = (tiles + 1) * TILES[WIDTH] <= plain_width
            for row in range(top, top + height):
                for step in range(tl.max(width)):
                    column = (left + tl.minimum(step, width - 1)).to(tl.int64)
                    pointers = states + (first_state + tl.cast(row, tl.int64) * row_stride) + column * column_stride
                    state = tl.where(width > 0, tl.load(pointers, mask=readable, other=PARTIAL).to(tl.int32), 0)
                    if is_given(key_counts):
                        AXIS: tl.constexpr = HEIGHT if KEY_ROWS else WIDTH
                        block = row + tl.zeros_like(column) if KEY_ROWS else column
                        real = tl.load(KeyCounts(*key_counts).pointer + block, mask=readable, other=0)
                        some, whole = real_part(row_tile if KEY_ROWS else tiles, block, real, TILES[AXIS], BLOCKS[AXIS])
                        state, plain = tl.where(some, state, 0), plain & whole
                    lowest, highest = tl.minimum(lowest, state), tl.maximum(highest, state)
            plain &= lowest == FULL
            chosen = highest > 0 if RISING else plain if full_ones else (highest > 0) & (plain == 0)
            places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
            tl.store(entries + places, (2 * tiles + (lowest != FULL)).to(entries.dtype.element_ty), mask=chosen)
            count += tl.sum(chosen.to(tl.int32), 0)
        tl.store(counts + 2 * item + full_ones, count)
    if RISING:
        tl.store(counts + 2 * item, count)
    if not KEY_ROWS:
        # An empty row visits one tile past the end, all of it out of bounds, so the forward has no special case.
        if (count == 0) & (height > 0):
            tl.store(entries, (2 * columns).to(entries.dtype.element_ty))
            tl.store(counts + 2 * item, 1)
            tl.store(counts + 2 * item + 1, 1)


@triton.jit
def order_tiles(counts, order, sizes):
    """One row tile a program: write its number at its rank among its head's."""
    (rows,) = sizes
    row_tile = tl.program_id(0) % rows
    first = (tl.program_id(0) - row_tile).to(tl.int64)
    tl.store(order + first + rank_by_weight(counts + 2 * first, row_tile, rows), row_tile)
