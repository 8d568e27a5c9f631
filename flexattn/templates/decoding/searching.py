"""How `step` finds the visible tiles, under a mask that may hide some within the rows' range."""

import triton.language as tl

from flexattn.templates.common.context import has_states
from flexattn.templates.common.records import is_given
from flexattn.templates.common.scores import (
    PARTIAL,
    Positions,
    across,
    visible_pairs,
)
from flexattn.templates.decoding.copying import (
    turns_of,
)
from flexattn.templates.decoding.tiles import (
    ROUND,
    tile_at,
    visible_tiles,
)
from flexattn.templates.decoding.values import (
    IN_EACH_WARP,
    PRODUCT,
    running_counts,
)
from flexattn.triton_private import gl, gluon

SCORE_ROWS, SCORE_COLUMNS = (gl.constexpr(gl.SliceLayout(axis, PRODUCT.value)) for axis in (1, 0))


@gluon.jit
def visible_among(start, end, distance, saved, own, site, context, MODS, TILE: gl.constexpr):
    """A `ROUND` of tiles, as `copying` takes them."""
    if has_states(context):
        turns = gl.arange(0, ROUND, SCORE_COLUMNS)
        seen = visible_tiles(start, distance, end, own, site, context, MODS, TILE, turns)
        bits = tl.reduce_or(seen.to(gl.int64) << turns, 0)
    else:
        bits = gl.to_tensor(0).to(gl.int64)
        for first in tl.range(0, gl.minimum(gl.cdiv(end - start, distance), ROUND), 32, disable_licm=True):
            word = visible_bits(start + first * distance, end, distance, own, site, context, MODS, TILE)
            bits |= word.to(gl.uint32).to(gl.int64) << first
    if is_given(saved):
        turns = gl.arange(0, ROUND, IN_EACH_WARP)
        tiles = start + turns * distance
        gl.store(saved.seen + tiles, (bits >> turns & 1).to(gl.int32), mask=tiles < end)
    return start, gl.minimum(end, start + ROUND * distance), distance, running_counts(bits)


@gluon.jit
def estimate_visible(low, high, own, site, context, MODS, TILE: gl.constexpr):
    """From 16 tiles. If most are visible, so are most chunks, and all count."""
    distance = gl.cdiv(high - low, 16)
    count = turns_of(visible_among(low + distance // 2, high, distance, 0, own, site, context, MODS, TILE))
    return gl.where(count > 8, high - low, count * distance)


@gluon.jit
def visible_bits(start, end, distance, own, site, context, MODS, TILE: gl.constexpr):
    """For 32 tiles. Where there are many, it first tries each one's first key."""
    ROWS: gl.constexpr = own.q.whole.shape[0]
    count, known = gl.minimum(gl.cdiv(end - start, distance), 32), start * 0
    if count > 4:
        turns = gl.minimum(gl.arange(0, 32, SCORE_COLUMNS)[None, :], count - 1)
        firsts = (start + turns * distance) * TILE
        visible = is_visible(Positions(firsts, firsts, gl.zeros_like(firsts)), own, site, context, MODS)
        known = joined(gl.where(visible, 1 << turns, gl.zeros([ROWS, 32], gl.int32, PRODUCT)))
    bits = gl.zeros([ROWS, TILE], gl.int32, PRODUCT)
    for turn in range(count):
        if known >> turn & 1 == 0:
            kv = across((start + turn * distance) * TILE, gl.arange(0, TILE, SCORE_COLUMNS))
            bits = gl.where(is_visible(kv, own, site, context, MODS), bits | 1 << turn, bits)
    return known | joined(bits)


@gluon.jit
def is_visible(kv, own, site, context, MODS):
    return visible_pairs(tile_at(kv, own, site, context, MODS), site.q_len * 0 + PARTIAL, site, context, MODS, False)


@gluon.jit
def joined(bits):
    return tl.reduce_or(tl.reduce_or(bits, 1), 0)
