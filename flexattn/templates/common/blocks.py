"""Kernels over a mask's blocks: from `mask_mod` to block states, and from block states to a work list."""

import triton
import triton.language as tl

from flexattn.templates.common.scores import FULL, PARTIAL
from flexattn.templates.common.sequences import FIRST_ENTRY, FIRST_STATE, FIRST_TILE, field, lengths_of, sequence_at


@triton.jit
def classify_blocks(states, table, sizes, operands, BLOCKS, STEP: tl.constexpr, MODS):
    """`lanes` programs share a row of blocks. `states` is (pointer, the size of one head's)."""
    heads, q_len, kv_len, bottom_right, rows, lanes = sizes
    which, row = tl.program_id(0) // (rows * lanes), tl.program_id(0) // lanes % rows
    b, first_state = which // heads, 0
    if len(table) > 1:
        b = sequence_at(table, FIRST_TILE, row)
        row -= field(table, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        first_state = field(table, FIRST_STATE, b)
    site = (b, which % heads, q_len, kv_len, bottom_right * (kv_len - q_len))
    columns = tl.where(first_state < 0, 0, tl.cdiv(kv_len, BLOCKS[1]))
    row_states = states[0] + (which.to(tl.int64) * states[1] + first_state + row.to(tl.int64) * columns)
    for column in range(tl.program_id(0) % lanes, columns, lanes):
        tl.store(row_states + column, classify_block(row, column, site, operands, BLOCKS, STEP, MODS))


@triton.jit
def classify_block(row, column, site, operands, BLOCKS, STEP: tl.constexpr, MODS):
    """`STEP` by `STEP` pairs at a time. A block that overhangs a length is never full."""
    b, h, q_len, kv_len, shift = site
    q_first, kv_first = row * BLOCKS[0], column * BLOCKS[1]
    height, width = tl.minimum(q_len - q_first, BLOCKS[0]), tl.minimum(kv_len - kv_first, BLOCKS[1])
    outcomes = tl.zeros([STEP, STEP], tl.int32)  # bit 0: some pair is visible; bit 1: some pair is hidden
    for down in range(0, height, STEP):
        for across in range(0, width, STEP):
            q, kv = down + tl.arange(0, STEP)[:, None], across + tl.arange(0, STEP)[None, :]
            visible = MODS[1](b, h, q_first + q + shift, kv_first + kv, operands)
            outcomes |= tl.where((q < height) & (kv < width), tl.where(visible, 1, 2), 0)
    whole = (tl.max(outcomes) < 2) & (height == BLOCKS[0]) & (width == BLOCKS[1])
    return state_of(tl.max(outcomes & 1) != 0, whole)


@triton.jit
def classify_small_blocks(states, sizes, operands, BLOCKS, STEP: tl.constexpr, MODS):
    """`STEP` by `STEP` blocks a program, one pair of each at a time."""
    BLOCK_Q: tl.constexpr = BLOCKS[0]
    BLOCK_KV: tl.constexpr = BLOCKS[1]
    heads, q_len, kv_len, bottom_right = sizes
    shift = bottom_right * (kv_len - q_len)
    rows, columns = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_KV)
    row_steps, column_steps = tl.cdiv(rows, STEP), tl.cdiv(columns, STEP)
    which = tl.program_id(0) // (row_steps * column_steps)
    row = tl.program_id(0) // column_steps % row_steps * STEP + tl.arange(0, STEP)[:, None]
    column = tl.program_id(0) % column_steps * STEP + tl.arange(0, STEP)[None, :]
    seen = tl.zeros([STEP, STEP], tl.int32)
    for pair in range(BLOCK_Q * BLOCK_KV):
        q, kv = row * BLOCK_Q + pair // BLOCK_KV, column * BLOCK_KV + pair % BLOCK_KV
        visible = MODS[1](which // heads, which % heads, q + shift, kv, operands)
        seen += ((q < q_len) & (kv < kv_len) & visible).to(tl.int32)
    states += (which.to(tl.int64) * rows + row) * columns + column
    tl.store(states, state_of(seen > 0, seen == BLOCK_Q * BLOCK_KV), mask=(row < rows) & (column < columns))


@triton.jit
def state_of(some_visible, all_visible):
    return tl.where(some_visible, tl.where(all_visible, FULL, PARTIAL), 0).to(tl.uint8)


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
def row_of(item, table, sizes, strides, BLOCKS, TILES, KEY_ROWS: tl.constexpr):
    """A program's row tile, the lengths of rows and columns, where its head's states and its own entries start, and
    the states' strides. The states start at -1 if they were built for other lengths."""
    heads, row_length, column_length, rows = sizes
    row_tile, which = item % rows, (item // rows).to(tl.int64)
    first_state = which // heads * strides[0] + which % heads * strides[1]
    first_entry = which * strides[4]
    steps = strides[2:4]
    if len(table) > 1:
        b = sequence_at(table, FIRST_TILE, row_tile)
        row_tile -= field(table, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        row_length, column_length = (kv_len, q_len) if KEY_ROWS else (q_len, kv_len)
        steps = (1, tl.cdiv(kv_len, BLOCKS[0])) if KEY_ROWS else (tl.cdiv(kv_len, BLOCKS[1]), 1)
        first_state = tl.where(field(table, FIRST_STATE, b) < 0, -1, first_state + field(table, FIRST_STATE, b))
        first_entry += field(table, FIRST_ENTRY, b)
    first_entry += row_tile.to(tl.int64) * (tl.cdiv(column_length, TILES[1]) + 1)
    return row_tile, row_length, column_length, first_state, first_entry, steps


@triton.jit
def list_tiles(states, strides, key_counts, table, counts, entries, sizes, BLOCKS, TILES, KEY_ROWS: tl.constexpr):
    """One row tile a program: write its entries, masked ones first, as `schedule` describes them.

    `strides` are the states' four, rows before columns, and then that of a head's entries.
    """
    CHUNK: tl.constexpr = 256
    item = tl.program_id(0)
    row_tile, row_length, column_length, first_state, first_entry, steps = row_of(
        item, table, sizes, strides, BLOCKS, TILES, KEY_ROWS
    )
    columns = tl.cdiv(column_length, TILES[1])
    entries += first_entry
    top, height = blocks_touched(row_tile, row_length, TILES[0], BLOCKS[0])
    # A query past the end harms nothing, but a key past the end would reach dq.
    plain_width = tl.where((row_tile + 1) * TILES[0] <= row_length, column_length, 0) if KEY_ROWS else column_length
    count = 0
    for full_ones in tl.static_range(2):
        for first in range(0, columns, CHUNK):
            tiles = first + tl.arange(0, CHUNK)
            left, width = blocks_touched(tiles, column_length, TILES[1], BLOCKS[1])
            readable = tl.where(first_state < 0, 0, width) > 0
            # Not in a helper: if a call's result decides where a store goes, Inductor takes the call's pointers to be
            # written too, and CUDA graphs refuse a graph that writes to its mask.
            lowest, highest = tl.full([CHUNK], FULL, tl.int32), tl.zeros([CHUNK], tl.int32)
            plain = (tiles + 1) * TILES[1] <= plain_width
            for row in range(top, top + height):
                for step in range(tl.max(width)):
                    column = (left + tl.minimum(step, width - 1)).to(tl.int64)
                    pointers = states + (first_state + tl.cast(row, tl.int64) * steps[0]) + column * steps[1]
                    state = tl.where(width > 0, tl.load(pointers, mask=readable, other=PARTIAL).to(tl.int32), 0)
                    if len(key_counts) > 1:
                        AXIS: tl.constexpr = 0 if KEY_ROWS else 1
                        block = row + tl.zeros_like(column) if KEY_ROWS else column
                        real = tl.load(key_counts[0] + block, mask=readable, other=0)
                        some, whole = real_part(row_tile if KEY_ROWS else tiles, block, real, TILES[AXIS], BLOCKS[AXIS])
                        state, plain = tl.where(some, state, 0), plain & whole
                    lowest, highest = tl.minimum(lowest, state), tl.maximum(highest, state)
            plain &= lowest == FULL
            chosen = plain if full_ones else (highest > 0) & (plain == 0)
            places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
            tl.store(entries + places, (2 * tiles + (lowest != FULL)).to(entries.dtype.element_ty), mask=chosen)
            count += tl.sum(chosen.to(tl.int32), 0)
        tl.store(counts + 2 * item + full_ones, count)
    if not KEY_ROWS:
        # An empty row visits one tile past the end, all of it out of bounds, so the forward has no special case.
        if (count == 0) & (height > 0):
            tl.store(entries, (2 * columns).to(entries.dtype.element_ty))
            tl.store(counts + 2 * item, 1)
            tl.store(counts + 2 * item + 1, 1)
