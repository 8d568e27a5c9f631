"""Kernels that find each block's state. `MODS` is `mask_mod`, and its verdict on whole blocks from `intervals`."""

import triton
import triton.language as tl

from flexattn.templates.common.scores import FULL, PARTIAL
from flexattn.templates.common.sequences import FIRST_STATE, FIRST_TILE, field, lengths_of, sequence_at


@triton.jit
def classify_blocks(states, table, sizes, operands, BLOCKS, GROUP: tl.constexpr, SPANS, STRIP, MODS):
    """`GROUP` by `GROUP` blocks at a time. `states` is (pointer, the size of one head's).

    `runs` programs share a row of groups. Each has `lanes` copies, which share the blocks that stay undecided.
    """
    heads, q_len, kv_len, bottom_right, row_groups, runs, lanes = sizes
    lane, run = tl.program_id(0) % lanes, tl.program_id(0) // lanes % runs
    which, top = tl.program_id(0) // (lanes * runs * row_groups), tl.program_id(0) // (lanes * runs) % row_groups
    b, first_state = which // heads, 0
    if len(table) > 1:
        b = sequence_at(table, FIRST_TILE, top)
        top -= field(table, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        first_state = field(table, FIRST_STATE, b)
    site = (b, which % heads, q_len, kv_len, bottom_right * (kv_len - q_len))
    columns = tl.where(first_state < 0, 0, tl.cdiv(kv_len, BLOCKS[1]))
    corner = states[0] + (which.to(tl.int64) * states[1] + first_state + top.to(tl.int64) * GROUP * columns)
    down, across = tl.arange(0, GROUP)[:, None], tl.arange(0, GROUP)[None, :]
    for left in range(run * GROUP, columns, runs * GROUP):
        surely, possibly, whole = judge_blocks(top * GROUP, left, site, operands, BLOCKS, GROUP, SPANS, MODS)
        there = (top * GROUP + down < tl.cdiv(q_len, BLOCKS[0])) & (left + across < columns)
        decided = surely | (possibly == 0)
        pointers = corner + (down.to(tl.int64) * columns + (left + across))
        tl.store(pointers, state_of(surely, whole), mask=(there & decided & (lane == 0)) != 0)
        own = there & (decided == 0) & ((2 * down + across) % lanes == lane)
        pending = tl.where(own, down * GROUP + across, -1)
        chosen = tl.max(pending)
        while chosen >= 0:
            row, column = chosen // GROUP, left + chosen % GROUP
            state = classify_block(top * GROUP + row, column, site, operands, BLOCKS, STRIP, MODS)
            tl.store(corner + (row.to(tl.int64) * columns + column), state)
            chosen = tl.max(tl.where(pending < chosen, pending, -1))


@triton.jit
def block_ends(first, length, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    """Each block's first and last position. A block that is not there stands for the last one."""
    low = tl.minimum(first + tl.arange(0, GROUP), tl.maximum(length - 1, 0) // BLOCK) * BLOCK
    return low, low + tl.minimum(length - 1 - low, BLOCK - 1)


@triton.jit
def judge_blocks(top, left, site, operands, BLOCKS, GROUP: tl.constexpr, SPANS, MODS):
    """Whether each is surely visible, possibly visible, and whole. `SPANS` are the sizes as powers of two."""
    b, h, q_len, kv_len, shift = site
    q_low, q_high = block_ends(top, q_len, GROUP, BLOCKS[0])
    kv_low, kv_high = block_ends(left, kv_len, GROUP, BLOCKS[1])
    whole = (q_high - q_low == BLOCKS[0] - 1)[:, None] & (kv_high - kv_low == BLOCKS[1] - 1)[None, :]
    if len(SPANS) == 1:
        return whole & False, whole | True, whole
    else:
        q = tl.minimum(q_low[:, None, None] + tl.arange(0, SPANS[0])[None, None, :], q_high[:, None, None]) + shift
        kv = tl.minimum(kv_low[None, :, None] + tl.arange(0, SPANS[1])[None, None, :], kv_high[None, :, None])
        q_low, q_high = q_low[:, None] + shift, q_high[:, None] + shift
        surely, possibly = MODS[1](b, h, q, q_low, q_high, kv, kv_low[None, :], kv_high[None, :], operands)
        return tl.broadcast(surely, whole)[0], tl.broadcast(possibly, whole)[0], whole


@triton.jit
def classify_block(row, column, site, operands, BLOCKS, STRIP, MODS):
    """Pair by pair. A partial block mostly shows itself in its first strip of rows, and then the rest is spared."""
    q_first, kv_first = row * BLOCKS[0], column * BLOCKS[1]
    height, width = tl.minimum(site[2] - q_first, BLOCKS[0]), tl.minimum(site[3] - kv_first, BLOCKS[1])
    middle, ends = q_first + tl.minimum(height, STRIP[0]), (kv_first, kv_first + width)
    some_visible, some_hidden = look_at((q_first, middle), ends, site, operands, STRIP, MODS)
    if (some_visible != some_hidden) & (height > STRIP[0]):
        more_visible, more_hidden = look_at((middle, q_first + height), ends, site, operands, STRIP, MODS)
        some_visible, some_hidden = some_visible | more_visible, some_hidden | more_hidden
    return state_of(some_visible, (some_hidden == 0) & (height == BLOCKS[0]) & (width == BLOCKS[1]))


@triton.jit
def look_at(queries, keys, site, operands, STRIP, MODS):
    """Whether any of these pairs is visible, and whether any is hidden."""
    outcomes = tl.zeros([STRIP[0], STRIP[1]], tl.int32)
    for left in range(keys[0], keys[1], STRIP[1]):
        kv = (left + tl.arange(0, STRIP[1]))[None, :]
        for top in range(queries[0], queries[1], STRIP[0]):
            q = tl.minimum(top + tl.arange(0, STRIP[0]), queries[1] - 1)[:, None]
            visible = MODS[0](site[0], site[1], q + site[4], kv, operands)
            outcomes |= tl.where(kv < keys[1], tl.where(visible, 1, 2), 0)
    return tl.max(outcomes & 1) != 0, tl.max(outcomes) > 1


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
        visible = MODS[0](which // heads, which % heads, q + shift, kv, operands)
        seen += ((q < q_len) & (kv < kv_len) & visible).to(tl.int32)
    states += (which.to(tl.int64) * rows + row) * columns + column
    tl.store(states, state_of(seen > 0, seen == BLOCK_Q * BLOCK_KV), mask=(row < rows) & (column < columns))


@triton.jit
def state_of(some_visible, all_visible):
    return tl.where(some_visible, tl.where(all_visible, FULL, PARTIAL), 0).to(tl.uint8)
