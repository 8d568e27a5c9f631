"""How `second_stage` sums a slice of the values for a `GROUP` of rows, from the scores that `saving` describes.

One group of warps loads a chunk's values while the other finds all its weights. Only the products are then left to be
summed in order. Values in float8 come in pairs.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.invariance import (
    CHUNK_KEYS,
    SUM_PARTS,
    Part,
    invariant_weights,
    partial_sums,
    whole_sums,
)
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import POINTER
from flexattn.templates.common.scores import no_scores_yet, raise_maximum
from flexattn.templates.decoding.copying import copy_rows
from flexattn.templates.decoding.float8 import one_of_each
from flexattn.templates.decoding.layouts import (
    FLAT,
    GROUP_WARPS,
    IN_FOURS,
    LEFT,
    PRODUCT,
    RIGHT,
    SCORE_ROWS,
    WARPS,
    swizzled,
)
from flexattn.templates.decoding.saving import (
    GROUP,
    score_pointers,
)
from flexattn.templates.decoding.tiles import without_padding
from flexattn.triton_private import async_copy, gl, gluon, mma_v2, reinterpreted

#: A thread's, in either group. With fewer, ptxas overlaps nothing.
REGISTERS = gl.constexpr(248)

#: (rows, columns), without the copies that `PRODUCT` has of so few rows
RESULT = gl.constexpr(gl.BlockedLayout([1, 1], [2, 16], [WARPS, 1], [1, 0]))
RESULT_ROWS, RESULT_COLUMNS = (gl.constexpr(gl.SliceLayout(axis, RESULT.value)) for axis in (1, 0))

#: (tiles times rows, keys), and the same with the tiles apart. A warp has whole tiles, and folds a row within threads.
SCORE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [WARPS, 1], [1, 0]))
BY_TILE = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0]))


class Shared(NamedTuple):
    """For each tile of a span, which is as long as the shortest chunk."""

    v: Any
    weights: Any
    sums: Any
    rescales: Any


class Source(NamedTuple):
    tiles: Any  # `SavedTiles`
    v: Any  # points to the program's columns of the cache's first row
    first_row: Any
    rows: Any  # that are real, from there on
    gain: Any


@gluon.jit
def new_shared(value, out, TILE: gl.constexpr, COLUMNS: gl.constexpr):
    TILES: gl.constexpr = CHUNK_KEYS // TILE
    VALUES: gl.constexpr = value.dtype.element_ty
    WEIGHTS: gl.constexpr = out[POINTER].dtype.element_ty
    return Shared(
        gl.allocate_shared_memory(VALUES, [TILES, TILE, COLUMNS], swizzled(COLUMNS)),
        gl.allocate_shared_memory(WEIGHTS, [TILES // 2, 2 * GROUP, TILE], swizzled(TILE)),
        gl.allocate_shared_memory(gl.float32, [TILES, GROUP, SUM_PARTS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [TILES // 2, 2 * GROUP], gl.SwizzledSharedLayout(1, 1, 1, [0])),
    )


@gluon.jit
def no_part(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    return Part(gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT), zeros - float("inf"), zeros)


@gluon.jit
def whole(tiles):
    """One above the other."""
    if len(tiles.shape) == 2:
        return reinterpreted(tiles, tiles.dtype, [tiles.shape[0] * tiles.shape[1]], tiles.layout)
    else:
        return reinterpreted(tiles, tiles.dtype, [tiles.shape[0] * tiles.shape[1], tiles.shape[2]], tiles.layout)


@gluon.jit
def take_chunk(shared, source, start, end, MODS):
    """Returns its result, the softmax's `running`, and the rows' sums."""
    COLUMNS: gl.constexpr = shared.v.shape[2]
    TILES: gl.constexpr = shared.v.shape[0]
    result, sums = (
        gl.zeros([2 * GROUP, COLUMNS], gl.float32, PRODUCT),
        gl.zeros([GROUP, SUM_PARTS], gl.float32, RESULT),
    )
    result = (result, result) if shared.v.dtype == gl.int16 else (result,)
    largest = gl.full([TILES * GROUP], float("-inf"), gl.float32, gl.SliceLayout(1, SCORE_LAYOUT))
    for first in range(start, end, TILES):
        seen = is_seen(source, first + gl.arange(0, 32, FLAT), end)  # a span has 32 tiles at most
        largest = gl.warp_specialize(
            [(find_weights, (shared, source, first, end, largest, MODS)), (copy_values, (shared, source, first, end))],
            [GROUP_WARPS],
            [REGISTERS],
        )[0]
        bits = gl.sum(seen.to(gl.int32) << gl.arange(0, 32, FLAT), 0)
        for pair in range(gl.cdiv(gl.minimum(end - first, TILES), 2)):  # a tile past the end changes nothing
            if not is_given(source.tiles.seen) or bits >> 2 * pair & 3 != 0:
                result, sums = add_two_tiles(result, sums, shared, pair)
    maxima = gl.convert_layout(gl.max(largest.reshape([TILES, GROUP]), 0), RESULT_ROWS)
    row_sums = gl.convert_layout(whole_sums(sums), RESULT_ROWS)
    result = gl.convert_layout(without_padding(in_one_tile(result), GROUP), RESULT)
    return result, running_at(maxima, source.gain, MODS), row_sums


@gluon.jit
def running_at(maxima, gain, MODS):
    return raise_maximum(maxima, no_scores_yet(gl.full_like(maxima, 0), gain, MODS), gain, MODS)[0]


@gluon.jit
def is_seen(source, tiles, end):
    """What is saved for a hidden tile may be anything. It is loaded all the same, which spares waiting for this."""
    if is_given(source.tiles.seen):
        return gl.load(source.tiles.seen + tiles, mask=tiles < end, other=0) != 0
    else:
        return gl.zeros_like(tiles) == 0


@gluon.jit
def copy_values(shared, source, first, end):
    """The second group's work."""
    TILE: gl.constexpr = shared.v.shape[1]
    COLUMNS: gl.constexpr = shared.v.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [GROUP_WARPS, 1], [1, 0])
    keys = gl.arange(0, CHUNK_KEYS, IN_FOURS)
    tiles, columns = first + keys // TILE, gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    places = gl.load(source.tiles.places + first.to(gl.int64) * TILE + keys, mask=tiles < end, other=-1)
    places = gl.convert_layout(gl.where(is_seen(source, tiles, end), places, -1), gl.SliceLayout(1, LAYOUT))
    copy_rows(whole(shared.v), source.v + columns[None, :], places[:, None], True)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def scores_of(source, tiles, rows, end, TILE: gl.constexpr):
    columns = gl.arange(0, TILE, gl.SliceLayout(0, SCORE_LAYOUT))[None, :]
    pointers = score_pointers(source.tiles, tiles * TILE, source.first_row + rows, columns)
    return gl.load(gl.multiple_of(pointers, [1, 16]), mask=(tiles < end) & (rows < source.rows), other=float("-inf"))


@gluon.jit
def find_weights(shared, source, first, end, earlier, MODS):
    """`earlier` is each row's largest score before the span. Returns that after it."""
    TILES: gl.constexpr = shared.v.shape[0]
    each, gain = gl.arange(0, TILES * GROUP, gl.SliceLayout(1, SCORE_LAYOUT)), source.gain
    seen = is_seen(source, first + each // GROUP, end)
    scores = scores_of(source, (first + each // GROUP)[:, None], (each % GROUP)[:, None], end, shared.v.shape[1])
    largest = gl.where(seen, gl.max(scores, 1), float("-inf"))
    turned = gl.permute(largest.reshape([TILES, GROUP]), (1, 0))
    others = gl.convert_layout(turned, gl.SliceLayout(0, BY_TILE))[None, :, :]
    own = gl.arange(0, TILES, gl.SliceLayout(1, gl.SliceLayout(2, BY_TILE)))[:, None][:, :, None]
    other = gl.arange(0, TILES, gl.SliceLayout(0, gl.SliceLayout(0, BY_TILE)))[None, :][None, :, :]
    before = gl.maximum(earlier, largest_of(gl.where(other < own, others, float("-inf"))))
    running, rescale = raise_maximum(largest, running_at(before, gain, MODS), gain, MODS)
    weights = gl.where(seen[:, None], invariant_weights(scores, running, gain, MODS), 0.0)
    whole(shared.rescales).store(rescale)
    whole(shared.weights).store(weights.to(shared.weights.dtype))
    whole(shared.sums).store(partial_sums(weights))
    return (gl.maximum(earlier, largest_of(gl.broadcast(others, own)[0])),)


@gluon.jit
def largest_of(maxima):
    """From (tiles, rows, tiles)."""
    return gl.convert_layout(gl.max(maxima, 2).reshape([maxima.shape[0] * GROUP]), gl.SliceLayout(1, SCORE_LAYOUT))


@gluon.jit
def add_two_tiles(result, sums, shared, pair):
    """A product has twice a `GROUP` of rows, so each tile's weights pad the other's. The result starts on top."""
    weights, rescales = shared.weights.index(pair).load(LEFT), shared.rescales.index(pair)
    for half in gl.static_range(2):
        values = shared.v.index(2 * pair + half).load(RIGHT)
        result = with_halves_swapped(add_products(result, rescales.load(SCORE_ROWS), weights, values))
        rescale = rescales.slice(half * GROUP, GROUP).load(RESULT_ROWS)
        sums = gl.fma(sums, rescale[:, None], shared.sums.index(2 * pair + half).load(RESULT))
    return result, sums


@gluon.jit
def with_halves_swapped(result):
    swapped = ()
    for side in gl.static_range(len(result)):
        top, bottom = gl.split(gl.permute(result[side].reshape([2, GROUP, result[side].shape[1]]), (1, 2, 0)))
        both = gl.permute(gl.join(bottom, top), (2, 0, 1)).reshape(result[side].shape)
        swapped += (gl.convert_layout(both, PRODUCT, assert_trivial=True),)
    return swapped


@gluon.jit
def add_products(result, rescale, weights, values):
    """`result` is one tile, or two if the values are in pairs: see `float8`."""
    added = ()
    for side in gl.static_range(len(result)):
        own = one_of_each(values, side, weights.dtype) if len(result) == 2 else values
        added += (mma_v2(weights, own, result[side] * rescale[:, None]),)
    return added


@gluon.jit
def in_one_tile(result):
    if len(result) == 2:
        return gl.join(*result).reshape([result[0].shape[0], 2 * result[0].shape[1]])
    else:
        return result[0]
