"""The second stage of a step under `batch_invariant`: see `saving`. It also merges the parts of the longer sequences.

A program takes a `GROUP` of rows and a few `COLUMNS`, through every so many chunks. It loads a chunk's values and finds
its weights all at once. Only the products are then left to be summed in order. Values in float8 come in pairs.
"""

from typing import Any, NamedTuple

import triton.language as tl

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
from flexattn.templates.decoding.float8 import one_of_each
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
    PLACE_BYTES,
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
from flexattn.templates.decoding.tiles import part_of
from flexattn.triton_private import async_copy, copy_async, gl, gluon, mma_v2, reinterpreted, thread_barrier

WARPS = 4

#: So many all run at once, so it does not pay to look for empty ones.
FEW_CHUNKS = gl.constexpr(4)

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, WARPS], [16, 8]))

#: For 64 numbers, which a warp then sums by itself
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [WARPS], [0]))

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
    each = gl.arange(0, MOST_HELD, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    is_seen = gl.load(seen + low + each, mask=each < held, other=0).to(gl.int64)
    bits = tl.reduce_or(is_seen << gl.minimum(chunk_of(low + each, TILE) - chunk_of(low, TILE), MOST_CHUNKS - 1), 0)
    return running_counts(bits)


@gluon.jit
def running_counts(bits):
    """For each of 64, how many are set up to it. A scan's predicates would stay, and ptxas would overlap nothing."""
    lower = bits << (63 - gl.arange(0, 64, IN_EACH_WARP)).to(gl.int64)
    return gl.inline_asm_elementwise("popc.b64 $0, $1;", "=r,l", [lower], gl.int32, True, 1)


@gluon.constexpr_function
def swizzled(columns):
    """Of 16-bit elements, so that eight rows' pieces of 16 bytes lie in different banks."""
    pieces = min(8, columns // 8)
    return gl.SwizzledSharedLayout(8, 8 // pieces, pieces, [1, 0])


@gluon.jit
def new_shared(value, out, TILE: gl.constexpr, COLUMNS: gl.constexpr):
    TILES: gl.constexpr = CHUNK_KEYS // TILE
    VALUES: gl.constexpr = value.dtype.element_ty
    WEIGHTS: gl.constexpr = out[POINTER].dtype.element_ty
    return Shared(
        gl.allocate_shared_memory(VALUES, [TILES, TILE, COLUMNS], swizzled(COLUMNS)),
        gl.allocate_shared_memory(WEIGHTS, [TILES, GROUP, TILE], swizzled(TILE)),
        gl.allocate_shared_memory(gl.float32, [TILES, GROUP, SUM_PARTS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [TILES, GROUP], gl.SwizzledSharedLayout(1, 1, 1, [0])),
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
        gl.zeros([GROUP, COLUMNS], gl.float32, PRODUCT),
        gl.zeros([GROUP, SUM_PARTS], gl.float32, RESULT),
    )
    result = (result, result) if shared.v.dtype == gl.int16 else (result,)
    largest = gl.full([TILES * GROUP], float("-inf"), gl.float32, gl.SliceLayout(1, SCORE_LAYOUT))
    for first in range(start, end, TILES):
        places, scores = places_of(shared, source, first, end), scores_of(shared, source, first, end)
        thread_barrier()
        copy_values(shared, source, places)
        largest = find_weights(shared, scores, largest, source.gain, MODS)
        async_copy.wait_group(0)
        thread_barrier()
        # In twos, so that the second is read during the first's products. One past the end changes nothing.
        for tile in range(0, gl.minimum(end - first, TILES), 2):
            result, sums = add_tile(*add_tile(result, sums, shared, tile), shared, tile + 1)
    maxima = gl.convert_layout(gl.max(largest.reshape([TILES, GROUP]), 0), RESULT_ROWS)
    row_sums = gl.convert_layout(whole_sums(sums), RESULT_ROWS)
    return gl.convert_layout(in_one_tile(result), RESULT), running_at(maxima, source.gain, MODS), row_sums


@gluon.jit
def running_at(maxima, gain, MODS):
    return raise_maximum(maxima, no_scores_yet(gl.full_like(maxima, 0), gain, MODS), gain, MODS)[0]


@gluon.jit
def is_saved(source, tiles, end):
    if is_given(source.tiles.seen):
        return gl.load(source.tiles.seen + tiles, mask=tiles < end, other=0) != 0
    else:
        return tiles < end


@gluon.jit
def places_of(shared, source, first, end):
    TILE: gl.constexpr = shared.v.shape[1]
    COLUMNS: gl.constexpr = shared.v.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [gl.num_warps(), 1], [1, 0])
    keys = gl.arange(0, CHUNK_KEYS, gl.SliceLayout(1, LAYOUT))
    wanted = is_saved(source, first + keys // TILE, end)
    return gl.load(source.tiles.places + first.to(gl.int64) * TILE + keys, mask=wanted, other=-1)[:, None]


@gluon.jit
def copy_values(shared, source, places):
    columns = gl.arange(0, shared.v.shape[2], gl.SliceLayout(0, places.type.layout))[None, :]
    starts = source.v + places.to(gl.uint32).to(gl.int64) * (PLACE_BYTES // 2)
    copy_async(whole(shared.v), gl.multiple_of(starts + columns, [1, 16]), places != -1)
    async_copy.commit_group()


@gluon.jit
def scores_of(shared, source, first, end):
    TILE: gl.constexpr = shared.v.shape[1]
    each = gl.arange(0, shared.v.shape[0] * GROUP, gl.SliceLayout(1, SCORE_LAYOUT))[:, None]
    tiles, columns = first + each // GROUP, gl.arange(0, TILE, gl.SliceLayout(0, SCORE_LAYOUT))[None, :]
    pointers = score_pointers(source.tiles, tiles * TILE, source.first_row + each % GROUP, columns)
    wanted = is_saved(source, tiles, end) & (each % GROUP < source.rows)
    return gl.load(gl.multiple_of(pointers, [1, 16]), mask=wanted, other=float("-inf"))


@gluon.jit
def find_weights(shared, scores, earlier, gain, MODS):
    """`earlier` is each row's largest score before the span. Returns that after it."""
    TILES: gl.constexpr = shared.v.shape[0]
    largest = gl.max(scores, 1)
    turned = gl.permute(largest.reshape([TILES, GROUP]), (1, 0))
    others = gl.convert_layout(turned, gl.SliceLayout(0, BY_TILE))[None, :, :]
    own = gl.arange(0, TILES, gl.SliceLayout(1, gl.SliceLayout(2, BY_TILE)))[:, None][:, :, None]
    other = gl.arange(0, TILES, gl.SliceLayout(0, gl.SliceLayout(0, BY_TILE)))[None, :][None, :, :]
    before = gl.maximum(earlier, largest_of(gl.where(other < own, others, float("-inf"))))
    running, rescale = raise_maximum(largest, running_at(before, gain, MODS), gain, MODS)
    weights = invariant_weights(scores, running, gain, MODS)
    whole(shared.rescales).store(rescale)
    whole(shared.weights).store(weights.to(shared.weights.dtype))
    whole(shared.sums).store(partial_sums(weights))
    return gl.maximum(earlier, largest_of(gl.broadcast(others, own)[0]))


@gluon.jit
def largest_of(maxima):
    """From (tiles, rows, tiles)."""
    return gl.convert_layout(gl.max(maxima, 2).reshape([maxima.shape[0] * GROUP]), gl.SliceLayout(1, SCORE_LAYOUT))


@gluon.jit
def add_tile(result, sums, shared, tile):
    weights = shared.weights.index(tile).load(gl.DotOperandLayout(0, PRODUCT, 2))
    values, rescales = shared.v.index(tile).load(gl.DotOperandLayout(1, PRODUCT, 2)), shared.rescales.index(tile)
    result = add_products(result, rescales.load(gl.SliceLayout(1, PRODUCT)), weights, values)
    return result, gl.fma(sums, rescales.load(RESULT_ROWS)[:, None], shared.sums.index(tile).load(RESULT))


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
