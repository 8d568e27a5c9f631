"""How `second_stage` sums a slice of the values for a `GROUP` of rows, from the scores that `saving` describes.

Only the products must be summed in order, so one group of warps does nothing else. A second copies the values and a
third finds the weights, a `RUN` of keys at a time. Values in float8 come in pairs.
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
from flexattn.templates.common.scores import no_scores_yet, raise_maximum
from flexattn.templates.decoding.copying import copy_rows
from flexattn.templates.decoding.layouts import (
    FLAT,
    GROUP_WARPS,
    IN_FOURS,
    LEFT,
    PLAIN,
    PRODUCT,
    RIGHT,
    SCORE_ROWS,
    WARPS,
    swizzled,
)
from flexattn.templates.decoding.saving import GROUP, score_pointers
from flexattn.templates.decoding.scoring import add_products, in_one_tile
from flexattn.templates.decoding.tiles import without_padding
from flexattn.templates.hopper.ring import Ring, await_empty, await_full, new_barriers, release, slot_of
from flexattn.triton_private import arrive_after_copies, gl, gluon, mbarrier, reinterpreted, thread_barrier

#: A thread's registers. The group that sums has the rest.
LAUNCH_REGISTERS = 168
_WEIGHING_REGISTERS, _COPYING_REGISTERS = gl.constexpr(160), gl.constexpr(96)

#: The keys in each slot of the ring, and the values' elements of 16 bits in all of them, at most
RUN, _ELEMENTS = gl.constexpr(512), gl.constexpr(64 * 1024)

#: (rows, columns), without the copies that `PRODUCT` has of so few rows
RESULT = gl.constexpr(gl.BlockedLayout([1, 1], [2, 16], [WARPS, 1], [1, 0]))
RESULT_ROWS, RESULT_COLUMNS = (gl.constexpr(gl.SliceLayout(axis, RESULT.value)) for axis in (1, 0))

#: (tiles times rows, keys), and the same with the tiles apart. A warp has whole tiles, and folds a row within threads.
SCORE_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 4], [8, 4], [WARPS, 1], [1, 0]))
BY_TILE = gl.constexpr(gl.BlockedLayout([1, 1, 4], [1, 8, 4], [WARPS, 1, 1], [2, 1, 0]))


class Shared(NamedTuple):
    """For each tile in the ring."""

    v: Any
    weights: Any
    sums: Any
    rescales: Any


class Source(NamedTuple):
    tiles: Any  # `SavedTiles`
    v: Any  # points to the task's columns of the cache's first row
    first_row: Any
    rows: Any  # that are real, from there on
    gain: Any


@gluon.jit
def new_ring(source, TILE: gl.constexpr, COLUMNS: gl.constexpr, WEIGHTS: gl.constexpr):
    """A slot is full once each copying thread has arrived, and one for the weights."""
    SLOTS: gl.constexpr = min(CHUNK_KEYS, _ELEMENTS // COLUMNS) // RUN
    TILES: gl.constexpr = SLOTS * RUN // TILE
    shared = Shared(
        gl.allocate_shared_memory(source.v.dtype.element_ty, [TILES, TILE, COLUMNS], swizzled(COLUMNS)),
        gl.allocate_shared_memory(WEIGHTS, [TILES // 2, 2 * GROUP, TILE], swizzled(TILE)),
        gl.allocate_shared_memory(gl.float32, [TILES, GROUP, SUM_PARTS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
        gl.allocate_shared_memory(gl.float32, [TILES // 2, 2 * GROUP], PLAIN),
    )
    return Ring(shared, new_barriers(SLOTS, 1 + 32 * GROUP_WARPS), new_barriers(SLOTS, 1))


@gluon.jit
def no_part(ROWS: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr):
    zeros = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT))
    return Part(gl.zeros([ROWS, COLUMNS], gl.float32, LAYOUT), zeros - float("inf"), zeros)


@gluon.jit
def run_in(ring, tiles, step):
    """Those of its tiles, one above the other."""
    SLOTS: gl.constexpr = ring.full.shape[0]
    HEIGHT: gl.constexpr = tiles.shape[0] * tiles.shape[1] // SLOTS
    if len(tiles.shape) == 2:
        runs = reinterpreted(tiles, tiles.dtype, [SLOTS, HEIGHT], tiles.layout)
    else:
        runs = reinterpreted(tiles, tiles.dtype, [SLOTS, HEIGHT, tiles.shape[2]], tiles.layout)
    return runs.index(slot_of(ring, step))


@gluon.jit
def take_chunk(source, start, end, TILE: gl.constexpr, COLUMNS: gl.constexpr, WEIGHTS: gl.constexpr, MODS):
    """Returns its result, the softmax's `running`, and the rows' sums. `COLUMNS` counts pairs, if there are any."""
    ring, maxima = new_ring(source, TILE, COLUMNS, WEIGHTS), gl.allocate_shared_memory(gl.float32, [GROUP], PLAIN)
    result, row_sums = gl.warp_specialize(
        [
            (sum_runs, (ring, source, start, end)),
            (weigh_runs, (ring, source, start, end, maxima, MODS)),
            (copy_runs, (ring, source, start, end)),
        ],
        [GROUP_WARPS, GROUP_WARPS],
        [_WEIGHING_REGISTERS, _COPYING_REGISTERS],
    )
    SLOTS: gl.constexpr = ring.full.shape[0]
    for slot in gl.static_range(SLOTS):
        mbarrier.invalidate(ring.full.index(slot))
        mbarrier.invalidate(ring.empty.index(slot))
    return result, running_at(maxima.load(RESULT_ROWS), source.gain, MODS), row_sums


@gluon.jit
def sum_runs(ring, source, start, end):
    """Returns the result and the rows' sums."""
    TILES: gl.constexpr = ring.tiles.v.shape[0]
    PAIRS: gl.constexpr = TILES // ring.full.shape[0] // 2
    COLUMNS: gl.constexpr = ring.tiles.v.shape[2]
    result = gl.zeros([2 * GROUP, COLUMNS], gl.float32, PRODUCT)
    result = (result, result) if ring.tiles.v.dtype == gl.int16 else (result,)
    sums, step = gl.zeros([GROUP, SUM_PARTS], gl.float32, RESULT), gl.to_tensor(0)
    for first in range(start, end, TILES):
        each = gl.arange(0, 32, FLAT)  # the ring has so many tiles at most
        bits = gl.sum(is_seen(source, first + each, end).to(gl.int32) << each, 0)
        pairs = gl.cdiv(gl.minimum(end - first, TILES), 2)  # a tile past the end changes nothing
        for first_pair in range(0, pairs, PAIRS):
            await_full(ring, step)
            for pair in range(first_pair, gl.minimum(first_pair + PAIRS, pairs)):
                if not is_given(source.tiles.seen) or bits >> 2 * pair & 3 != 0:
                    result, sums = add_two_tiles(result, sums, ring.tiles, pair)
            thread_barrier()
            release(ring, step)
            step += 1
    row_sums = gl.convert_layout(whole_sums(sums), RESULT_ROWS)
    return gl.convert_layout(without_padding(in_one_tile(result), GROUP), RESULT), row_sums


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
def places_of(source, first, end, TILE: gl.constexpr):
    """A run's, and whether each is seen."""
    keys = gl.arange(0, RUN, IN_FOURS)
    tiles = first + keys // TILE
    places = gl.load(source.tiles.places + first.to(gl.int64) * TILE + keys, mask=tiles < end, other=-1)
    return places, is_seen(source, tiles, end)


@gluon.jit
def copy_runs(ring, source, start, end):
    TILE: gl.constexpr = ring.tiles.v.shape[1]
    COLUMNS: gl.constexpr = ring.tiles.v.shape[2]
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // COLUMNS, COLUMNS // 8], [GROUP_WARPS, 1], [1, 0])
    places, seen = places_of(source, start, end, TILE)
    for step in range(gl.cdiv(end - start, RUN // TILE)):
        following = places_of(source, start + (step + 1) * (RUN // TILE), end, TILE)
        own = gl.convert_layout(gl.where(seen, places, -1), gl.SliceLayout(1, LAYOUT))
        first_row = source.v + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        await_empty(ring, step)
        copy_rows(run_in(ring, ring.tiles.v, step), first_row, own[:, None], True)
        arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)
        places, seen = following


@gluon.jit
def scores_of(source, first, end, TILE: gl.constexpr):
    """A run's, and whether each row of them is seen."""
    each = gl.arange(0, RUN // TILE * GROUP, gl.SliceLayout(1, SCORE_LAYOUT))
    tiles, rows = (first + each // GROUP)[:, None], (each % GROUP)[:, None]
    columns = gl.arange(0, TILE, gl.SliceLayout(0, SCORE_LAYOUT))[None, :]
    pointers = gl.multiple_of(score_pointers(source.tiles, tiles * TILE, source.first_row + rows, columns), [1, 16])
    scores = gl.load(pointers, mask=(tiles < end) & (rows < source.rows), other=float("-inf"))
    return scores, is_seen(source, first + each // GROUP, end)


@gluon.jit
def weigh_runs(ring, source, start, end, maxima, MODS):
    """It leaves each row's largest score in `maxima`."""
    TILE: gl.constexpr = ring.tiles.v.shape[1]
    scores, seen = scores_of(source, start, end, TILE)
    largest = gl.full([RUN // TILE * GROUP], float("-inf"), gl.float32, gl.SliceLayout(1, SCORE_LAYOUT))
    for step in range(gl.cdiv(end - start, RUN // TILE)):
        following = scores_of(source, start + (step + 1) * (RUN // TILE), end, TILE)
        weights, rescale, largest = find_weights(scores, seen, largest, source.gain, MODS)
        await_empty(ring, step)
        run_in(ring, ring.tiles.rescales, step).store(rescale)
        run_in(ring, ring.tiles.weights, step).store(weights.to(ring.tiles.weights.dtype))
        run_in(ring, ring.tiles.sums, step).store(partial_sums(weights))
        thread_barrier()
        mbarrier.arrive(ring.full.index(slot_of(ring, step)))
        scores, seen = following
    maxima.store(gl.max(largest.reshape([RUN // TILE, GROUP]), 0))


@gluon.jit
def find_weights(scores, seen, earlier, gain, MODS):
    """`earlier` is each row's largest score before the run. Also returns each tile's rescaling, and that after it."""
    TILES: gl.constexpr = scores.shape[0] // GROUP
    largest = gl.where(seen, gl.max(scores, 1), float("-inf"))
    turned = gl.permute(largest.reshape([TILES, GROUP]), (1, 0))
    others = gl.convert_layout(turned, gl.SliceLayout(0, BY_TILE))[None, :, :]
    own = gl.arange(0, TILES, gl.SliceLayout(1, gl.SliceLayout(2, BY_TILE)))[:, None][:, :, None]
    other = gl.arange(0, TILES, gl.SliceLayout(0, gl.SliceLayout(0, BY_TILE)))[None, :][None, :, :]
    before = gl.maximum(earlier, largest_of(gl.where(other < own, others, float("-inf"))))
    running, rescale = raise_maximum(largest, running_at(before, gain, MODS), gain, MODS)
    weights = gl.where(seen[:, None], invariant_weights(scores, running, gain, MODS), 0.0)
    return weights, rescale, gl.maximum(earlier, largest_of(gl.broadcast(others, own)[0]))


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
