"""The kernel that asserts that the mods read inside their tensors and divide by no 0, as `compiler.bounds` has it.

It runs only where the host could not prove that. It goes through tiles as `classify` goes through blocks. Without
states in the `context`, the mask's mod alone says what is visible.
"""

import triton
import triton.language as tl

from flexattn.templates.common.classify import Grid, locate_row
from flexattn.templates.common.context import BLOCK_STATES, OPERANDS, BlockStates, has_states
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import with_first_state
from flexattn.templates.common.scores import FULL, PARTIAL, pair_states
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.common.windows import Window, is_outside

CHECKED_TILE = tl.constexpr(128)
TILES_AT_ONCE = tl.constexpr(8)
CHECKED_ROWS = tl.constexpr(16)

# What `MODS` holds. The first is None if a tile's first row and column do not speak for all of it.
ANY_OUTSIDE = tl.constexpr(0)
IS_VISIBLE = tl.constexpr(1)
MASK_FAULT = tl.constexpr(2)
SCORE_FAULT = tl.constexpr(3)
DIVIDES = tl.constexpr(4)  # whether a divisor is among what is checked


@triton.jit
def check_reads(result, placement, sizes, window, context, MODS):
    """It writes to `result` only on failing. That is what keeps Inductor from dropping the launch."""
    sequences, grid = Sequences(*placement), Grid(*sizes)
    own = locate_row(sequences, grid, (CHECKED_TILE, CHECKED_TILE))
    site, top, lanes = own.site, own.number * CHECKED_TILE, grid.lanes
    columns = tl.where(top < site.q_len, tl.cdiv(site.kv_len, CHECKED_TILE), 0)
    site = with_first_state(site, sequences)
    faults = tl.zeros([CHECKED_ROWS, CHECKED_TILE], tl.int32)
    for left in range(tl.program_id(0) % lanes, columns, lanes * TILES_AT_ONCE):
        column = left + tl.arange(0, TILES_AT_ONCE) * lanes
        pending = suspect_tiles(top, tl.minimum(column, columns - 1), site, context, MODS) & (column < columns)
        if is_given(window):
            q, kv = top + site.shift, column * CHECKED_TILE
            pending &= ~is_outside(Window(*window), q, q + CHECKED_TILE - 1, kv, kv + CHECKED_TILE - 1)
        chosen = tl.max(tl.where(pending, column, -1))
        while chosen >= 0:
            faults = faults_in_tile(faults, top, chosen * CHECKED_TILE, site, context, MODS)
            chosen = tl.max(tl.where(pending & (column < chosen), column, -1))
    found = tl.max(faults)
    tl.store(result, 0, mask=found > 0)
    if MODS[DIVIDES]:
        tl.device_assert(found < 2, "flexattn: mask_mod divides an integer by 0, or reads a tensor out of range")
        tl.device_assert(found < 1, "flexattn: score_mod divides an integer by 0, or reads a tensor out of range")
    else:
        tl.device_assert(found < 2, "flexattn: mask_mod reads a tensor out of range, at a pair that nothing else hides")
        tl.device_assert(found < 1, "flexattn: score_mod reads a tensor out of range at a visible pair")


@triton.jit
def suspect_tiles(top, column, site, context, MODS):
    """Those that are not all hidden, and may have an index out of range."""
    b, h, q_len, kv_len, shift, _ = site
    steps, first = tl.arange(0, CHECKED_TILE)[None, :], column[:, None] * CHECKED_TILE
    kv = tl.minimum(first + steps, kv_len - 1)
    suspect = tl.full([TILES_AT_ONCE], 1, tl.int32)
    if MODS[ANY_OUTSIDE] is not None:
        in_row = MODS[ANY_OUTSIDE](b, h, top + shift, kv, context[OPERANDS])
        in_column = MODS[ANY_OUTSIDE](b, h, tl.minimum(top + steps, q_len - 1) + shift, first, context[OPERANDS])
        suspect = tl.max(tl.broadcast(in_row.to(tl.int32) | in_column.to(tl.int32), kv)[0], 1)
    if has_states(context):
        height = BlockStates(*context[BLOCK_STATES]).height
        if tl.max(suspect) > 0:
            states = tl.zeros(kv.shape, tl.int32)
            for q in range(top // height * height, tl.minimum(top + CHECKED_TILE, q_len), height):
                states |= pair_states(top * 0 + q, kv, site, context).to(tl.int32)
            suspect = tl.minimum(suspect, tl.max(states, 1))
    return suspect > 0


@triton.jit
def faults_in_tile(faults, top, left, site, context, MODS):
    """Raises `faults` to 1 for the score's, and to 2 for the mask's. Positions past the end repeat the last one."""
    b, h, q_len, kv_len, shift, _ = site
    kv = tl.minimum(left + tl.arange(0, CHECKED_TILE), kv_len - 1)[None, :]
    for first in range(top, tl.minimum(top + CHECKED_TILE, q_len), CHECKED_ROWS):
        q = tl.minimum(first + tl.arange(0, CHECKED_ROWS), q_len - 1)[:, None]
        state = tl.full(faults.shape, PARTIAL, tl.int32)
        if has_states(context):
            state = pair_states(q, kv, site, context).to(tl.int32)
        if MODS[SCORE_FAULT] is not None:
            visible = state != 0
            if MODS[IS_VISIBLE] is not None:
                visible &= (state == FULL) | MODS[IS_VISIBLE](b, h, q + shift, kv, context[OPERANDS])
            faults |= (visible & MODS[SCORE_FAULT](b, h, q + shift, kv, context[OPERANDS])).to(tl.int32)
        if MODS[MASK_FAULT] is not None:
            faults |= 2 * ((state == PARTIAL) & MODS[MASK_FAULT](b, h, q + shift, kv, context[OPERANDS])).to(tl.int32)
    return faults
