"""Kernels that find each block's state, as `compiler.intervals` describes it.

A program is one warp, which needs no barrier. `lanes` programs share a row of blocks, and take its columns in turn.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.records import HEIGHT, WIDTH, is_given, record
from flexattn.templates.common.scores import FULL, PARTIAL, Site
from flexattn.templates.common.sequences import (
    FIRST_STATE,
    FIRST_TILE,
    KV_START,
    Q_START,
    Sequences,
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


@record
class Grid(NamedTuple):
    """The `sizes` of these kernels."""

    heads: Any
    q_len: Any
    kv_len: Any
    bottom_right: Any  # 1 if that is the alignment
    rows: Any  # of blocks
    lanes: Any


@record
class Summaries(NamedTuple):
    """Absent if the mask has none. In each head, those of the row blocks come before those of the column blocks."""

    pointer: Any
    per_block: Any = None
    row_room: Any = None  # in blocks
    head_room: Any = None


@record
class BlockRow(NamedTuple):
    """The row of blocks that a program works on."""

    which: Any  # its head, among those of all batch entries
    number: Any  # within its sequence
    site: Any
    first_state: Any  # these three are where its sequence starts
    first_q_summary: Any
    first_kv_summary: Any


@triton.jit
def locate_row(sequences, grid, BLOCKS):
    heads, q_len, kv_len, bottom_right, rows, lanes = grid
    which, row = tl.program_id(0) // lanes // rows, tl.program_id(0) // lanes % rows
    b, first_state, first_q_summary, first_kv_summary = which // heads, 0, 0, 0
    if is_given(sequences.fields):
        b = sequence_at(sequences, FIRST_TILE, row)
        row -= field(sequences, FIRST_TILE, b).to(tl.int32)
        q_len, kv_len = lengths_of(sequences, b)
        first_state = field(sequences, FIRST_STATE, b)
        first_q_summary = field(sequences, Q_START, b) // BLOCKS[HEIGHT] + b
        first_kv_summary = field(sequences, KV_START, b) // BLOCKS[WIDTH] + b
    site = Site(b, which % heads, q_len, kv_len, bottom_right * (kv_len - q_len))
    return BlockRow(which.to(tl.int64), row, site, first_state, first_q_summary, first_kv_summary)


@triton.jit
def query_summaries(summaries, own, row):
    return summaries.pointer + (own.which * summaries.head_room + own.first_q_summary + row) * summaries.per_block


@triton.jit
def key_summaries(summaries, own, column):
    block = own.which * summaries.head_room + summaries.row_room + own.first_kv_summary + column
    return summaries.pointer + block * summaries.per_block


@triton.jit
def block_ends(block, length, BLOCK: tl.constexpr):
    return block * BLOCK, block * BLOCK + tl.minimum(length - 1 - block * BLOCK, BLOCK - 1)


@triton.jit
def summarise_blocks(summaries, placement, sizes, operands, BLOCKS, SPANS, MODS):
    """A sequence's programs share its columns. `SPANS` are the sizes as powers of two."""
    summaries, grid = Summaries(*summaries), Grid(*sizes)
    own = locate_row(Sequences(*placement), grid, BLOCKS)
    b, h, q_len, kv_len, shift, _ = own.site
    row = own.number
    lane, rows = tl.program_id(0) % grid.lanes, tl.cdiv(q_len, BLOCKS[HEIGHT])
    if MODS[SUMMARISE_QUERIES] is not None:
        if (row < rows) & (lane == 0):
            low, high = block_ends(row, q_len, BLOCKS[HEIGHT])
            place = query_summaries(summaries, own, row)
            q = tl.minimum(low + tl.arange(0, SPANS[HEIGHT]), high)
            MODS[SUMMARISE_QUERIES](b, h, q + shift, place, operands)
    if MODS[SUMMARISE_KEYS] is not None:
        columns = tl.where(row < rows, tl.cdiv(kv_len, BLOCKS[WIDTH]), 0)
        for column in range(row * grid.lanes + lane, columns, tl.maximum(rows, 1) * grid.lanes):
            low, high = block_ends(column, kv_len, BLOCKS[WIDTH])
            place = key_summaries(summaries, own, column)
            MODS[SUMMARISE_KEYS](b, h, tl.minimum(low + tl.arange(0, SPANS[WIDTH]), high), place, operands)


@triton.jit
def classify_blocks(states, summaries, placement, sizes, operands, BLOCKS, STRIP, ANALYSE: tl.constexpr, MODS):
    """`states` is (pointer, the size of one head's). Undecided blocks are evaluated in strips of shape `STRIP`."""
    pointer, head_size = states
    summaries, grid = Summaries(*summaries), Grid(*sizes)
    own = locate_row(Sequences(*placement), grid, BLOCKS)
    row, site, lanes = own.number, own.site, grid.lanes
    is_idle = (own.first_state < 0) | (row * BLOCKS[HEIGHT] >= site.q_len)
    columns = tl.where(is_idle, 0, tl.cdiv(site.kv_len, BLOCKS[WIDTH]))
    for left in range(tl.program_id(0) % lanes, columns, lanes * GROUP):
        column = left + tl.arange(0, GROUP) * lanes
        found, pending = tl.zeros([GROUP], tl.uint8), tl.where(column < columns, column, -1)
        if ANALYSE:
            down, across = tl.full([GROUP], row, tl.int32), tl.minimum(column, columns - 1)
            found, decided = judge_blocks(down, across, own, summaries, operands, BLOCKS, MODS)
            pending = tl.where(decided, -1, pending)
        chosen = tl.max(pending)
        while chosen >= 0:
            state = classify_block(row, chosen, site, operands, BLOCKS, STRIP, MODS)
            # Not stored here: Inductor would take the captures to be written, as they have a say in the address.
            found = tl.where(pending == chosen, state, found)
            chosen = tl.max(tl.where(pending < chosen, pending, -1))
        first = pointer + (own.which * head_size + own.first_state + row.to(tl.int64) * columns)
        tl.store(first + column, found, mask=column < columns)


@triton.jit
def judge_blocks(row, column, own, summaries, operands, BLOCKS, MODS):
    """Their states, and where those are sure. A block that overhangs a length is never full."""
    b, h, q_len, kv_len, shift, _ = own.site
    q_low, q_high = block_ends(row, q_len, BLOCKS[HEIGHT])
    kv_low, kv_high = block_ends(column, kv_len, BLOCKS[WIDTH])
    whole = (q_high - q_low == BLOCKS[HEIGHT] - 1) & (kv_high - kv_low == BLOCKS[WIDTH] - 1)
    of_q, of_kv = row, column
    if is_given(summaries.pointer):
        of_q = query_summaries(summaries, own, row)
        of_kv = key_summaries(summaries, own, column)
    surely, possibly = MODS[OVER_BLOCKS](b, h, q_low + shift, q_high + shift, kv_low, kv_high, of_q, of_kv, operands)
    surely = tl.broadcast(surely, whole)[0]
    return state_of(surely, whole), surely | (possibly == 0)


@triton.jit
def classify_block(row, column, site, operands, BLOCKS, STRIP, MODS):
    """Pair by pair, until it has shown itself partial. Rows past the end repeat the last one."""
    top, kv_first = row * BLOCKS[HEIGHT], column * BLOCKS[WIDTH]
    height, width = tl.minimum(site.q_len - top, BLOCKS[HEIGHT]), tl.minimum(site.kv_len - kv_first, BLOCKS[WIDTH])
    q_end, kv_end = top + height, kv_first + width
    some_visible, some_hidden = top < 0, (height < BLOCKS[HEIGHT]) | (width < BLOCKS[WIDTH])
    while (top < q_end) & ((some_visible & some_hidden) == 0):
        q = tl.minimum(top + tl.arange(0, STRIP[HEIGHT]), q_end - 1)[:, None] + site.shift
        for step in range(0, BLOCKS[WIDTH], STRIP[WIDTH]):
            kv = (kv_first + step + tl.arange(0, STRIP[WIDTH]))[None, :]
            visible = tl.broadcast(MODS[MASK_MOD](site.b, site.h, q, kv, operands), q)[0]
            # Any positive worth would do. Given ones, LLVM packs the pairs into bits, at three instructions each.
            worth = tl.maximum(tl.minimum(kv_end - kv, STRIP[WIDTH]), 0)
            seen = tl.sum(tl.where(visible, worth, 0))
            some_visible |= seen > 0
            some_hidden |= seen < STRIP[HEIGHT] * tl.sum(worth)
        top += STRIP[HEIGHT]
    return state_of(some_visible, some_hidden == 0)


@triton.jit
def classify_small_blocks(states, sizes, operands, BLOCKS, MODS):
    """A square of blocks a program, one pair of each at a time. `sizes` has the first four fields of a `Grid`."""
    BLOCK_Q: tl.constexpr = BLOCKS[HEIGHT]
    BLOCK_KV: tl.constexpr = BLOCKS[WIDTH]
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
