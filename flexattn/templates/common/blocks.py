"""Kernels over a mask's blocks: from `mask_mod` to block states, and from block states to a work list."""

import triton
import triton.language as tl

from flexattn.templates.common.scores import FULL, PARTIAL


@triton.jit
def classify_blocks(states, sizes, operands, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr, STEP: tl.constexpr, MODS):
    """One block a program, `STEP` by `STEP` pairs at a time. A block that overhangs a length is never full."""
    heads, q_len, kv_len, shift = sizes
    block = tl.program_id(0)
    rows, columns = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_KV)
    which = block // (rows * columns)
    q_first, kv_first = block // columns % rows * BLOCK_Q, block % columns * BLOCK_KV
    height, width = tl.minimum(q_len - q_first, BLOCK_Q), tl.minimum(kv_len - kv_first, BLOCK_KV)
    outcomes = tl.zeros([STEP, STEP], tl.int32)  # bit 0: some pair is visible; bit 1: some pair is hidden
    for down in range(0, height, STEP):
        for across in range(0, width, STEP):
            q, kv = down + tl.arange(0, STEP)[:, None], across + tl.arange(0, STEP)[None, :]
            visible = MODS[1](which // heads, which % heads, q_first + q + shift, kv_first + kv, operands)
            outcomes |= tl.where((q < height) & (kv < width), tl.where(visible, 1, 2), 0)
    whole = (tl.max(outcomes) < 2) & (height == BLOCK_Q) & (width == BLOCK_KV)
    tl.store(states + block, state_of(tl.max(outcomes & 1) != 0, whole))


@triton.jit
def classify_small_blocks(
    states, sizes, operands, BLOCK_Q: tl.constexpr, BLOCK_KV: tl.constexpr, STEP: tl.constexpr, MODS
):
    """`STEP` by `STEP` blocks a program, one pair of each at a time."""
    heads, q_len, kv_len, shift = sizes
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
def list_tiles(states, counts, entries, sizes, BLOCKS, TILES, KEY_ROWS: tl.constexpr):
    """One row tile a program: write its entries, masked ones first, as `schedule` describes them."""
    CHUNK: tl.constexpr = 256
    heads, row_length, column_length = sizes
    rows, columns = tl.cdiv(row_length, TILES[0]), tl.cdiv(column_length, TILES[1])
    item = tl.program_id(0)
    row_tile, which = item % rows, (item // rows).to(tl.int64)
    row_states = states[0] + which // heads * states[1] + which % heads * states[2]
    entries += item.to(tl.int64) * (columns + 1)
    top, height = blocks_touched(row_tile, row_length, TILES[0], BLOCKS[0])
    count = 0
    for full_ones in tl.static_range(2):
        for first in range(0, columns, CHUNK):
            tiles = first + tl.arange(0, CHUNK)
            left, width = blocks_touched(tiles, column_length, TILES[1], BLOCKS[1])
            # Not in a helper: if a call's result decides where a store goes, Inductor takes the call's pointers to be
            # written too, and CUDA graphs refuse a graph that writes to its mask.
            lowest, highest = tl.full([CHUNK], FULL, tl.int32), tl.zeros([CHUNK], tl.int32)
            for row in range(top, top + height):
                for step in range(tl.max(width)):
                    column = (left + tl.minimum(step, width - 1)).to(tl.int64)
                    pointers = row_states + tl.cast(row, tl.int64) * states[3] + column * states[4]
                    state = tl.load(pointers, mask=width > 0, other=0).to(tl.int32)
                    lowest, highest = tl.minimum(lowest, state), tl.maximum(highest, state)
            plain = (lowest == FULL) & ((tiles + 1) * TILES[1] <= column_length)
            if KEY_ROWS:  # a query past the end harms nothing, but a key past the end would reach dq
                plain = (plain & ((row_tile + 1) * TILES[0] <= row_length)) != 0  # the interpreter makes it an int
            chosen = plain if full_ones else (highest > 0) & (plain == 0)
            places = count + tl.cumsum(chosen.to(tl.int32), 0) - 1
            tl.store(entries + places, (2 * tiles + (lowest != FULL)).to(entries.dtype.element_ty), mask=chosen)
            count += tl.sum(chosen.to(tl.int32), 0)
        tl.store(counts + 2 * item + full_ones, count)
    if not KEY_ROWS:
        # An empty row visits one tile past the end, all of it out of bounds, so the forward has no special case.
        if count == 0:
            tl.store(entries, (2 * columns).to(entries.dtype.element_ty))
            tl.store(counts + 2 * item, 1)
            tl.store(counts + 2 * item + 1, 1)
