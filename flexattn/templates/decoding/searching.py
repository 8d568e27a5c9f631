"""How `step` finds the visible tiles, under a mask that may hide some within the rows' range."""

import triton.language as tl

from flexattn.templates.common.context import has_states
from flexattn.templates.common.records import is_given
from flexattn.templates.common.scores import Positions, across
from flexattn.templates.decoding.layouts import IN_EACH_WARP, columns_beside, ones_in, reduce_rows, zeros_beside
from flexattn.templates.decoding.tiles import ROUND, is_visible, visible_tiles
from flexattn.triton_private import gl, gluon

#: The tiles that have a bit each in one search, and those that an estimate rests on
WORD, SAMPLES = gl.constexpr(32), gl.constexpr(16)


@gluon.jit
def visible_among(start, end, distance, saved, own, site, context, MODS, TILE: gl.constexpr):
    """A `ROUND` of tiles, as `copying` takes them."""
    bits, count = gl.to_tensor(0).to(gl.int64), gl.minimum(gl.cdiv(end - start, distance), ROUND)
    for first in tl.range(0, count, WORD, disable_licm=True):
        tiles = start + first * distance, gl.minimum(count - first, WORD), distance
        bits |= visible_bits(tiles, own, site, context, MODS, TILE, WORD).to(gl.uint32).to(gl.int64) << first
    if is_given(saved):
        turns = gl.arange(0, ROUND, IN_EACH_WARP)
        gl.store(saved.seen + start + turns * distance, (bits >> turns & 1).to(gl.int32), mask=turns < count)
    return start, gl.minimum(end, start + ROUND * distance), distance, bits


@gluon.jit
def estimate_visible(low, high, own, site, context, MODS, TILE: gl.constexpr):
    """If most tiles are visible, so are most chunks, and all count."""
    distance = gl.cdiv(high - low, SAMPLES)
    samples = low + distance // 2, gl.cdiv(high - low - distance // 2, distance), distance
    count = ones_in(visible_bits(samples, own, site, context, MODS, TILE, SAMPLES // 2))
    return gl.where(count > SAMPLES // 2, high - low, count * distance)


@gluon.jit
def visible_bits(tiles, own, site, context, MODS, TILE: gl.constexpr, ENOUGH: gl.constexpr):
    """`tiles` are the first, how many up to a `WORD`, and their distance. It may stop at more than `ENOUGH`."""
    start, count, distance = tiles
    turns = columns_beside(own, WORD)
    if has_states(context):
        seen = visible_tiles(start, distance, start + count * distance, own, site, context, MODS, TILE, turns)
        return joined((seen << turns)[None, :] + zeros_beside(own, WORD, gl.int32))
    else:
        known = start * 0
        if count > 2:  # most visible tiles show it by their first key
            turns = gl.minimum(turns, count - 1)
            firsts = ((start + turns * distance) * TILE)[None, :]
            visible = is_visible(Positions(firsts, firsts, gl.zeros_like(firsts)), own, site, context, MODS)
            known = joined(gl.where(visible, 1 << turns[None, :], zeros_beside(own, WORD, gl.int32)))
        unknown = ~known & ((2 << (count - 1)) - 1)
        if (unknown != 0) & (ones_in(known) <= ENOUGH):
            bits = zeros_beside(own, TILE, gl.int32)
            while unknown != 0:
                bit = unknown & -unknown
                kv = across((start + ones_in(bit - 1) * distance) * TILE, columns_beside(own, TILE))
                bits = gl.where(is_visible(kv, own, site, context, MODS), bits | bit, bits)
                unknown ^= bit
            known |= joined(bits)
        return known


@gluon.jit
def joined(bits):
    return tl.reduce_or(reduce_rows(bits, tl.reduce_or), 0)
