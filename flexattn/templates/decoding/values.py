"""The second stage of a step under `batch_invariant`: see `saving`. It also merges the parts of the longer sequences.

A program takes a `GROUP` of rows and a few `COLUMNS`, through every so many chunks. One group of warps loads a chunk's
values while the other finds all its weights. Only the products are then left to be summed in order. Values in float8
come in pairs.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from flexattn.templates.common.invariance import (
    CHUNK_KEYS,
    SUM_PARTS,
    Part,
    chunk_count,
    chunk_of,
    invariant_weights,
    merged,
    partial_sums,
    tiles_of_chunk,
    whole_sums,
)
from flexattn.templates.common.pages import head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM, POINTER
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import Site, Statistics, no_scores_yet, raise_maximum
from flexattn.templates.decoding.copying import copy_rows
from flexattn.templates.decoding.float8 import one_of_each
from flexattn.templates.decoding.layouts import (
    FLAT,
    GROUP_WARPS,
    IN_EACH_WARP,
    IN_FOURS,
    LEFT,
    PRODUCT,
    RIGHT,
    SCORE_ROWS,
    WARPS,
    running_counts,
    swizzled,
)
from flexattn.templates.decoding.merging import merged_in_order
from flexattn.templates.decoding.saving import (
    ARRIVALS,
    FIRST_PART,
    GAIN_BITS,
    GROUP,
    HEIGHT,
    HIGH,
    KV_HEAD,
    LOW,
    MOST_CHUNKS,
    MOST_HELD,
    PARTS,
    Q_LEN,
    Q_SLAB,
    RECORD,
    RECORDS,
    ROW_TILE,
    SAVED_KEYS,
    STAGED,
    score_pointers,
    tiles_at,
)
from flexattn.templates.decoding.splits import (
    Parts,
    Share,
    SplitWalk,
    finish_columns,
    part_rows,
    rows_at,
    store_columns,
)
from flexattn.templates.decoding.tiles import part_of, without_padding
from flexattn.triton_private import async_copy, gl, gluon, mma_v2, reinterpreted, thread_barrier

#: A thread's, in either group. With fewer, ptxas overlaps nothing.
REGISTERS = gl.constexpr(248)

#: So many all run at once, so it does not pay to look for empty ones.
FEW_CHUNKS = gl.constexpr(4)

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
def attention_values(
    value, out, stats, parts, saved, scales, sizes, walk,
    ROWS: gl.constexpr, COLUMNS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    """`walk` has the number of records for its `shares`. Each has as many `lanes`, which take its chunks in turn."""
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    SLICES: gl.constexpr = out[HEAD_DIM] // COLUMNS
    PIECES: gl.constexpr = SLICES * saved[HEIGHT] // GROUP
    piece, place = gl.program_id(0) % PIECES, gl.program_id(0) // PIECES
    number, lane = place % walk.shares, place // walk.shares  # the later lanes, which may be idle, start last
    first_row, first_column = piece // SLICES * GROUP, piece % SLICES * COLUMNS
    gdc_wait()  # for the end of the first stage, during which this one is launched
    record, fields = saved[RECORDS] + number * RECORD, ()
    for field in gl.static_range(Q_LEN + 1):  # volatile, or half of them would wait for the test below
        fields += (gl.load(record + field, volatile=True).to(gl.int32),)
    share = Share(fields[KV_HEAD], fields[ROW_TILE], 0, 0, fields[PARTS], fields[FIRST_PART], fields[Q_SLAB], 0)
    site, low, high = Site(0, 0, fields[Q_LEN], 0, 0), fields[LOW], fields[HIGH]
    first, end = chunk_of(low, saved[SAVED_KEYS]), chunk_count(high, saved[SAVED_KEYS])
    tiles, count = tiles_at(saved, number.to(gl.int64), low), end - first
    if is_given(tiles.seen):
        counts = gl.arange(1, MOST_CHUNKS + 1, IN_EACH_WARP)
        if (share.parts > 0) & (fields[STAGED] != 0) & (count > FEW_CHUNKS):
            counts = count_filled_chunks(tiles.seen, low, high - low, saved[SAVED_KEYS])
            count = gl.max(counts, 0)
    lanes = gl.where(fields[STAGED] != 0, gl.maximum(gl.minimum(count, walk.lanes), 1), 1)
    real_rows = site.q_len * sizes.group - share.row_tile * ROWS - first_row
    if (share.parts == 0) | (lane >= lanes) | (real_rows <= 0):
        return

    offsets = first_row + gl.arange(0, GROUP, RESULT_ROWS)
    columns = first_column + gl.arange(0, COLUMNS, RESULT_COLUMNS)
    places, real = part_rows(share, walk, offsets, ROWS), offsets - first_row < real_rows
    part = no_part(GROUP, COLUMNS, RESULT)
    if fields[STAGED] != 0:
        gain = fields[GAIN_BITS].to(gl.float32, bitcast=True)
        WIDTH: gl.constexpr = COLUMNS // 2 if value.dtype.element_ty == gl.int16 else COLUMNS
        own_values = value + piece % SLICES * WIDTH
        source = Source(tiles, own_values, first_row, real_rows, gain)
        v_scale, shared = head_scale(scales[1], share.kv_h), new_shared(value, out, saved[SAVED_KEYS], WIDTH)
        for turn in range(lane, count, lanes):
            chunk = first + (gl.sum((counts <= turn).to(gl.int32), 0) if is_given(tiles.seen) else turn)
            start, stop = tiles_of_chunk(chunk, low, high, saved[SAVED_KEYS])
            part = merged(part, part_of(*take_chunk(shared, source, start, stop, MODS), gain, v_scale, HOW, MODS))
            if lanes > 1:
                store_columns(parts, part, places + turn, real, columns, out[PADDED_DIM])
                part = no_part(GROUP, COLUMNS, RESULT)
    if lanes > 1:  # the last to arrive merges
        thread_barrier()
        if gl.atomic_add(record + ARRIVALS + piece, 1, sem="acq_rel") < lanes - 1:
            return
    if (lanes > 1) | (fields[STAGED] == 0):
        part = merged_in_order(no_part(GROUP, COLUMNS, RESULT), parts, places, count, real, columns, out[PADDED_DIM])
    rows = rows_at(offsets, share, site, sizes, ROWS)
    finish_columns(out, stats, part, rows, columns, share.q_slab, site, sizes, PACKED)


@gluon.jit
def count_filled_chunks(seen, low, held, TILE: gl.constexpr):
    """For each of `MOST_CHUNKS` from the first, how many up to it have a visible tile."""
    each = gl.arange(0, MOST_HELD, FLAT)
    found = gl.load(seen + low + each, mask=each < held, other=0).to(gl.int64)
    bits = tl.reduce_or(found << gl.minimum(chunk_of(low + each, TILE) - chunk_of(low, TILE), MOST_CHUNKS - 1), 0)
    return running_counts(bits)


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
