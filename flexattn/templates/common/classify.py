"""Kernels that find each block's state, as `inductor.intervals` describes it. They take blocks in square groups.

sizes      (heads, q_len, kv_len, whether the alignment is bottom-right, rows of groups, ...)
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
LOADS_EACH_PAIR = tl.constexpr(4)


@triton.jit
def row_of_groups(number, table, sizes, BLOCKS):
    """Its head among all, its first row of blocks, its site, its sequence's first state, and first summaries."""
    heads, q_len, kv_len, bottom_right, row_groups = sizes[:5]
    which, top = number // row_groups, number % row_groups
    b, first_state, firsts = which // heads, 0, (0, 0)
    if len(table) > 1:
        b = sequence_at(table, FIRST_TILE, top)
        top -= field(table, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(table, b)
        first_state = field(table, FIRST_STATE, b)
        firsts = (field(table, Q_START, b) // BLOCKS[0] + b, field(table, KV_START, b) // BLOCKS[1] + b)
    site = (b, which % heads, q_len, kv_len, bottom_right * (kv_len - q_len))
    return which.to(tl.int64), top * GROUP, site, first_state, firsts


@triton.jit
def block_ends(block, length, BLOCK: tl.constexpr):
    return block * BLOCK, block * BLOCK + tl.minimum(length - 1 - block * BLOCK, BLOCK - 1)


@triton.jit
def summarise_blocks(summaries, table, sizes, operands, BLOCKS, SPANS, MODS):
    """A program for each row of blocks, and they share the columns. `SPANS` are the sizes as powers of two."""
    which, top, site, _, firsts = row_of_groups(tl.program_id(0) // GROUP, table, sizes, BLOCKS)
    b, h, q_len, kv_len, shift = site
    row, rows = top + tl.program_id(0) % GROUP, tl.cdiv(q_len, BLOCKS[0])
    if MODS[SUMMARISE_QUERIES] is not None:
        if row < rows:
            low, high = block_ends(row, q_len, BLOCKS[0])
            place = summaries[0] + (which * summaries[3] + firsts[0] + row) * summaries[1]
            MODS[SUMMARISE_QUERIES](b, h, tl.minimum(low + tl.arange(0, SPANS[0]), high) + shift, place, operands)
    if MODS[SUMMARISE_KEYS] is not None:
        columns = tl.where(rows > 0, tl.cdiv(kv_len, BLOCKS[1]), 0)
        for column in range(row, columns, tl.cdiv(tl.maximum(rows, 1), GROUP) * GROUP):
            low, high = block_ends(column, kv_len, BLOCKS[1])
            place = summaries[0] + (which * summaries[3] + summaries[2] + firsts[1] + column) * summaries[1]
            MODS[SUMMARISE_KEYS](b, h, tl.minimum(low + tl.arange(0, SPANS[1]), high), place, operands)


@triton.jit
def classify_blocks(states, summaries, table, sizes, operands, BLOCKS, STRIP, ANALYSE: tl.constexpr, MODS):
    """`states` is (pointer, the size of one head's).

    `runs` programs share a row of groups. Each has `lanes` copies, which share its blocks, since the undecided ones are
    slow. Those are evaluated in strips: `STRIP` is their height, their width, and how many may be unrolled.
    """
    runs, lanes = sizes[5:]
    lane, run = tl.program_id(0) % lanes, tl.program_id(0) // lanes % runs
    which, top, site, first_state, firsts = row_of_groups(tl.program_id(0) // (lanes * runs), table, sizes, BLOCKS)
    rows = tl.cdiv(site[2], BLOCKS[0])
    columns = tl.where((first_state < 0) | (rows == 0), 0, tl.cdiv(site[3], BLOCKS[1]))
    down, across = tl.arange(0, GROUP)[:, None], tl.arange(0, GROUP)[None, :]
    for left in range(run * GROUP, columns, runs * GROUP):
        row, column = tl.minimum(top + down, rows - 1), tl.minimum(left + across, columns - 1)
        own = (top + down < rows) & (left + across < columns) & ((2 * down + across) % lanes == lane)
        found, pending = tl.zeros([GROUP, GROUP], tl.uint8), tl.where(own, down * GROUP + across, -1)
        if ANALYSE:
            found, decided = judge_blocks(row, column, which, firsts, site, summaries, operands, BLOCKS, MODS)
            pending = tl.where(decided, -1, pending)
        chosen = tl.max(pending)
        while chosen >= 0:
            state = classify_block(top + chosen // GROUP, left + chosen % GROUP, site, operands, BLOCKS, STRIP, MODS)
            # Not stored here: Inductor would take the captures to be written, as they have a say in the address.
            found = tl.where(pending == chosen, state, found)
            chosen = tl.max(tl.where(pending < chosen, pending, -1))
        corner = states[0] + (which * states[1] + first_state + top.to(tl.int64) * columns + left)
        tl.store(corner + down.to(tl.int64) * columns + across, found, mask=own != 0)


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
    """Pair by pair. A partial block mostly shows itself in its first strip of rows, and then the rest is spared."""
    q_first, kv_first = row * BLOCKS[0], column * BLOCKS[1]
    height, width = tl.minimum(site[2] - q_first, BLOCKS[0]), tl.minimum(site[3] - kv_first, BLOCKS[1])
    middle, ends = q_first + tl.minimum(height, STRIP[0]), (kv_first, kv_first + width)
    some_visible, some_hidden = look_at((q_first, middle), ends, site, operands, BLOCKS, STRIP, 1, MODS)
    TOGETHER: tl.constexpr = STRIP[2] if MODS[LOADS_EACH_PAIR] else 1  # loads that are under way at once
    if (some_visible != some_hidden) & (height > STRIP[0]):
        rest = (middle, q_first + height)
        more_visible, more_hidden = look_at(rest, ends, site, operands, BLOCKS, STRIP, TOGETHER, MODS)
        some_visible, some_hidden = some_visible | more_visible, some_hidden | more_hidden
    return state_of(some_visible, (some_hidden == 0) & (height == BLOCKS[0]) & (width == BLOCKS[1]))


@triton.jit
def look_at(queries, keys, site, operands, BLOCKS, STRIP, TOGETHER: tl.constexpr, MODS):
    """Whether any of these pairs is visible, and whether any is hidden. Rows past the end repeat the last one."""
    strips = tl.cdiv(queries[1] - queries[0], STRIP[0] * TOGETHER) * TOGETHER
    COUNT: tl.constexpr = tl.int32 if BLOCKS[0] * BLOCKS[1] < 2**28 else tl.int64
    visible = tl.full([], 0, COUNT)
    for left in range(keys[0], keys[1], STRIP[1]):
        kv = (left + tl.arange(0, STRIP[1]))[None, :]
        seen = tl.zeros([STRIP[0], STRIP[1]], tl.int32)
        for first in range(0, strips, TOGETHER):
            for strip in tl.static_range(TOGETHER):
                q = tl.minimum(queries[0] + (first + strip) * STRIP[0] + tl.arange(0, STRIP[0]), queries[1] - 1)
                seen += MODS[MASK_MOD](site[0], site[1], q[:, None] + site[4], kv, operands).to(tl.int32)
        visible += tl.sum(tl.where(kv < keys[1], seen, 0).to(COUNT))
    return visible > 0, visible < (strips * STRIP[0]).to(COUNT) * (keys[1] - keys[0])


@triton.jit
def classify_small_blocks(states, sizes, operands, BLOCKS, MODS):
    """A group a program, one pair of each block at a time."""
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
