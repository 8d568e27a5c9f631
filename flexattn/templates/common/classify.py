"""Kernels that find each block's state, as `inductor.intervals` describes it.

A program is one warp, which needs no barrier. `lanes` programs share a row of blocks, and take its columns in turn.

sizes      (heads, q_len, kv_len, whether the alignment is bottom-right, rows of blocks, lanes)
summaries  (pointer, how many a block has, a head's room for row blocks, and for those and its column blocks);
           absent if the mask has none
"""

import triton
import triton.language as tl

from flexattn.templates.common.scores import FULL, PARTIAL
from flexattn.templates.common.sequences import (
    FIRST_STATE,
    FIRST_TILE,
    KV_START,
    Q_START,
    field,
    lengths_of,
    sequence_at,
)

GROUP = tl.constexpr(32)

# What `MODS` holds
MASK_MOD = tl.constexpr(0)
OVER_BLOCKS = tl.constexpr(1)
SUMMARISE_QUERIES = tl.constexpr(2)
SUMMARISE_KEYS = tl.constexpr(3)


@triton.jit
def locate_row(table, sizes, BLOCKS):
    """This program's head among all, its row of blocks, its site, its sequence's first state, and first summaries."""
    heads, q_len, kv_len, bottom_right, rows, lanes = sizes
    which, row = tl.program_id(0) // lanes // rows, tl.program_id(0) // lanes % rows
    b, first_state, firsts = which // heads, 0, (0, 0)
    if len(table) > 1:
        b = sequence_at(table, FIRST_TILE, row)
        row -= field(table, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        first_state = field(table, FIRST_STATE, b)
        firsts = (field(table, Q_START, b) // BLOCKS[0] + b, field(table, KV_START, b) // BLOCKS[1] + b)
    site = (b, which % heads, q_len, kv_len, bottom_right * (kv_len - q_len))
    return which.to(tl.int64), row, site, first_state, firsts


@triton.jit
def block_ends(block, length, BLOCK: tl.constexpr):
    return block * BLOCK, block * BLOCK + tl.minimum(length - 1 - block * BLOCK, BLOCK - 1)


@triton.jit
def summarise_blocks(summaries, table, sizes, operands, BLOCKS, SPANS, MODS):
    """A sequence's programs share its columns. `SPANS` are the sizes as powers of two."""
    which, row, site, _, firsts = locate_row(table, sizes, BLOCKS)
    b, h, q_len, kv_len, shift = site
    lane, rows = tl.program_id(0) % sizes[5], tl.cdiv(q_len, BLOCKS[0])
    if MODS[SUMMARISE_QUERIES] is not None:
        if (row < rows) & (lane == 0):
            low, high = block_ends(row, q_len, BLOCKS[0])
            place = summaries[0] + (which * summaries[3] + firsts[0] + row) * summaries[1]
            MODS[SUMMARISE_QUERIES](b, h, tl.minimum(low + tl.arange(0, SPANS[0]), high) + shift, place, operands)
    if MODS[SUMMARISE_KEYS] is not None:
        columns = tl.where(row < rows, tl.cdiv(kv_len, BLOCKS[1]), 0)
        for column in range(row * sizes[5] + lane, columns, tl.maximum(rows, 1) * sizes[5]):
            low, high = block_ends(column, kv_len, BLOCKS[1])
            place = summaries[0] + (which * summaries[3] + summaries[2] + firsts[1] + column) * summaries[1]
            MODS[SUMMARISE_KEYS](b, h, tl.minimum(low + tl.arange(0, SPANS[1]), high), place, operands)


@triton.jit
def classify_blocks(states, summaries, table, sizes, operands, BLOCKS, STRIP, ANALYSE: tl.constexpr, MODS):
    """`states` is (pointer, the size of one head's). Undecided blocks are evaluated in strips of shape `STRIP`."""
    which, row, site, first_state, firsts = locate_row(table, sizes, BLOCKS)
    lanes = sizes[5]
    columns = tl.where((first_state < 0) | (row * BLOCKS[0] >= site[2]), 0, tl.cdiv(site[3], BLOCKS[1]))
    for left in range(tl.program_id(0) % lanes, columns, lanes * GROUP):
        column = left + tl.arange(0, GROUP) * lanes
        found, pending = tl.zeros([GROUP], tl.uint8), tl.where(column < columns, column, -1)
        if ANALYSE:
            down, across = tl.full([GROUP], row, tl.int32), tl.minimum(column, columns - 1)
            found, decided = judge_blocks(down, across, which, firsts, site, summaries, operands, BLOCKS, MODS)
            pending = tl.where(decided, -1, pending)
        chosen = tl.max(pending)
        while chosen >= 0:
            state = classify_block(row, chosen, site, operands, BLOCKS, STRIP, MODS)
            # Not stored here: Inductor would take the captures to be written, as they have a say in the address.
            found = tl.where(pending == chosen, state, found)
            chosen = tl.max(tl.where(pending < chosen, pending, -1))
        first = states[0] + (which * states[1] + first_state + row.to(tl.int64) * columns)
        tl.store(first + column, found, mask=column < columns)


@triton.jit
def judge_blocks(row, column, which, firsts, site, summaries, operands, BLOCKS, MODS):
    """Their states, and where those are sure. A block that overhangs a length is never full."""
    b, h, q_len, kv_len, shift = site
    q_low, q_high = block_ends(row, q_len, BLOCKS[0])
    kv_low, kv_high = block_ends(column, kv_len, BLOCKS[1])
    whole = (q_high - q_low == BLOCKS[0] - 1) & (kv_high - kv_low == BLOCKS[1] - 1)
    of_q, of_kv = row, column
    if len(summaries) > 1:
        of_q = summaries[0] + (which * summaries[3] + firsts[0] + row) * summaries[1]
        of_kv = summaries[0] + (which * summaries[3] + summaries[2] + firsts[1] + column) * summaries[1]
    surely, possibly = MODS[OVER_BLOCKS](b, h, q_low + shift, q_high + shift, kv_low, kv_high, of_q, of_kv, operands)
    surely = tl.broadcast(surely, whole)[0]
    return state_of(surely, whole), surely | (possibly == 0)


@triton.jit
def classify_block(row, column, site, operands, BLOCKS, STRIP, MODS):
    """Pair by pair, until it has shown itself partial. Rows past the end repeat the last one."""
    top, kv_first = row * BLOCKS[0], column * BLOCKS[1]
    height, width = tl.minimum(site[2] - top, BLOCKS[0]), tl.minimum(site[3] - kv_first, BLOCKS[1])
    q_end, kv_end = top + height, kv_first + width
    some_visible, some_hidden = top < 0, (height < BLOCKS[0]) | (width < BLOCKS[1])
    while (top < q_end) & ((some_visible & some_hidden) == 0):
        q = tl.minimum(top + tl.arange(0, STRIP[0]), q_end - 1)[:, None] + site[4]
        for step in range(0, BLOCKS[1], STRIP[1]):
            kv = (kv_first + step + tl.arange(0, STRIP[1]))[None, :]
            visible = tl.broadcast(MODS[MASK_MOD](site[0], site[1], q, kv, operands), q)[0]
            # Any positive worth would do. Given ones, LLVM packs the pairs into bits, at three instructions each.
            worth = tl.maximum(tl.minimum(kv_end - kv, STRIP[1]), 0)
            seen = tl.sum(tl.where(visible, worth, 0))
            some_visible |= seen > 0
            some_hidden |= seen < STRIP[0] * tl.sum(worth)
        top += STRIP[0]
    return state_of(some_visible, some_hidden == 0)


@triton.jit
def classify_small_blocks(states, sizes, operands, BLOCKS, MODS):
    """A square of blocks a program, one pair of each at a time. `sizes` has its first four entries."""
    BLOCK_Q: tl.constexpr = BLOCKS[0]
    BLOCK_KV: tl.constexpr = BLOCKS[1]
    heads, q_len, kv_len, bottom_right = sizes
    shift = bottom_right * (kv_len - q_len)
    rows, columns = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_KV)
    row_steps, column_steps = tl.cdiv(rows, GROUP), tl.cdiv(columns, GROUP)
    which = tl.program_id(0) // (row_steps * column_steps)
    row = tl.program_id(0) // column_steps % row_steps * GROUP + tl.arange(0, GROUP)[:, None]
    column = tl.program_id(0) % column_steps * GROUP + tl.arange(0, GROUP)[None, :]
    seen = tl.zeros([GROUP, GROUP], tl.int32)
    for pair in range(BLOCK_Q * BLOCK_KV):
        q, kv = row * BLOCK_Q + pair // BLOCK_KV, column * BLOCK_KV + pair % BLOCK_KV
        visible = MODS[MASK_MOD](which // heads, which % heads, q + shift, kv, operands)
        seen += ((q < q_len) & (kv < kv_len) & visible).to(tl.int32)
    states += (which.to(tl.int64) * rows + row) * columns + column
    tl.store(states, state_of(seen > 0, seen == BLOCK_Q * BLOCK_KV), mask=(row < rows) & (column < columns))


@triton.jit
def state_of(some_visible, all_visible):
    return tl.where(some_visible, tl.where(all_visible, FULL, PARTIAL), 0).to(tl.uint8)
