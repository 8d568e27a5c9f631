"""How `step` takes its chunks in three groups of warps, where a program has its processor to itself.

The third group finds the visible tiles and copies them into a ring, without a pause between chunks. The second turns a
tile's keys into weights, which it leaves in the keys' place. The first multiplies those by the values, and finishes
each chunk. A slot without a tile ends a chunk, and carries the rows' statistics. Steps count as in `hopper.ring`.
"""

from typing import Any, NamedTuple

import triton.language as tl

from flexattn.templates.common.invariance import chunk_count, chunk_of, partial_sums, tiles_of_chunk, whole_sums
from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.common.scores import GAIN, MASK, RunningMaximum, no_scores_yet
from flexattn.templates.decoding.copying import (
    KEYS,
    VALUES,
    copy_tile,
    keys_at,
    leave_places,
    new_stages,
    pages_at,
    tile_of,
    turns_of,
)
from flexattn.templates.decoding.layouts import (
    FLAT,
    GROUP_WARPS,
    LEFT,
    PRODUCT,
    RIGHT,
    SCORE_ROWS,
    swizzled,
    zeros_beside,
)
from flexattn.templates.decoding.queries import arranged, own_rows
from flexattn.templates.decoding.scoring import no_result, short_scores, weights_of, whole_result
from flexattn.templates.decoding.searching import visible_among
from flexattn.templates.decoding.tiles import PRODUCT_ROWS, ROUND, may_hide
from flexattn.templates.decoding.values import add_products
from flexattn.templates.hopper.ring import Ring, await_empty, await_full, new_barriers, phase_of, release, slot_of
from flexattn.triton_private import arrive_after_copies, gl, gluon, mbarrier, reinterpreted, thread_barrier

#: A thread's at the launch, and then in the second and the third group. The first has the rest.
LAUNCH_REGISTERS, WEIGHING_REGISTERS, COPYING_REGISTERS = 168, gl.constexpr(208), gl.constexpr(104)

#: The last one is left out where four tiles of keys and values would be over so many elements of 16 bits.
_SLOTS, _ELEMENTS = gl.constexpr(4), gl.constexpr(96 * 1024)

_NO_TILE = gl.constexpr(-1)
_PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Slots(NamedTuple):
    """What goes through the ring."""

    stages: Any  # as `copying` has them
    numbers: Any  # of the tiles
    rows: Any  # three numbers for each: what to rescale it by, or at a chunk's end its `running` and its sum
    weighed: Any  # the barriers between the second group and the first


@gluon.jit
def new_ring(source, ROWS: gl.constexpr):
    WIDTH: gl.constexpr = source.caches[KEYS][PADDED_DIM] + source.caches[VALUES][PADDED_DIM]
    COUNT: gl.constexpr = min(_SLOTS, _ELEMENTS // (source.TILE * WIDTH))
    slots = Slots(
        (new_stages(source, KEYS, COUNT), new_stages(source, VALUES, COUNT)),
        gl.allocate_shared_memory(gl.int32, [_SLOTS, 1], _PLAIN),
        gl.allocate_shared_memory(gl.float32, [3 * _SLOTS, max(ROWS, PRODUCT_ROWS)], _PLAIN),
        new_barriers(_SLOTS, 1),
    )
    return Ring(slots, new_barriers(_SLOTS, 32 * GROUP_WARPS + 1), new_barriers(_SLOTS, 1))


@gluon.jit
def next_step(ring, step):
    COUNT: gl.constexpr = ring.tiles.stages[KEYS].tiles.shape[0]
    return step + 1 + (slot_of(ring, step + 1) == COUNT).to(gl.int32)


@gluon.jit
def tile_in(ring, step):
    return gl.max(ring.tiles.numbers.index(slot_of(ring, step)).load(FLAT), 0)


@gluon.jit
def weights_in(ring, step, DTYPE: gl.constexpr):
    """The rows of padding may hold anything."""
    keys = ring.tiles.stages[KEYS].tiles
    HEIGHT: gl.constexpr = ring.tiles.rows.shape[1]
    EACH: gl.constexpr = keys.shape[2] // HEIGHT
    tiles = reinterpreted(keys, DTYPE, [keys.shape[0] * EACH, HEIGHT, keys.shape[1]], swizzled(keys.shape[1]))
    return tiles.index(slot_of(ring, step) * EACH)


@gluon.jit
def rows_in(ring, step, FIELD: gl.constexpr, ROWS: gl.constexpr):
    return ring.tiles.rows.index(3 * slot_of(ring, step) + FIELD).slice(0, ROWS)


@gluon.jit
def copy_chunks(ring, span, task, source, ROWS: gl.constexpr, MODS):
    """The third group. `span` has the range of key tiles."""
    own, _, site = own_rows(task, source.context, ROWS, PRODUCT, MODS)
    step, first, end = gl.to_tensor(0), chunk_of(span[0], source.TILE), chunk_count(span[1], source.TILE)
    for chunk in tl.range(first + task.share.split, end, task.share.splits, disable_licm=True):
        start, stop = tiles_of_chunk(chunk, *span, source.TILE)
        if may_hide(source.context, MODS[MASK]):
            for low in tl.range(start, stop, ROUND, disable_licm=True):
                visible = visible_among(low, stop, 1, 0, own, site, source.context, MODS, source.TILE)
                step = copy_tiles(ring, step, source, visible)
        else:
            step = copy_tiles(ring, step, source, (start, stop, 1))
        await_empty(ring, step)
        announce(ring, step, _NO_TILE)
        arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)
        step = next_step(ring, step)


@gluon.jit
def copy_tiles(ring, step, source, tiles):
    stages, pages = ring.tiles.stages, pages_at(source, tiles, 0)
    for turn in range(turns_of(tiles)):
        later, kv = pages_at(source, tiles, turn + 1), keys_at(source, tiles, turn)
        await_empty(ring, step)
        leave_places(stages, source, slot_of(ring, step), kv, pages)
        announce(ring, step, tile_of(tiles, turn))
        copy_tile(stages, source, slot_of(ring, step))
        arrive_after_copies(ring.full.index(slot_of(ring, step)), increment_count=False)
        step, pages = next_step(ring, step), later
    return step


@gluon.jit
def announce(ring, step, tile):
    """This arrival is for what the threads have stored. Each then arrives for its copies."""
    ring.tiles.numbers.index(slot_of(ring, step)).store(gl.full([1], 0, gl.int32, FLAT) + tile)
    thread_barrier()
    mbarrier.arrive(ring.full.index(slot_of(ring, step)))


@gluon.jit
def weigh_chunks(ring, span, task, source, ROWS: gl.constexpr, MODS):
    """The second group."""
    own, _, site = own_rows(task, source.context, ROWS, PRODUCT, MODS)
    DTYPE: gl.constexpr = own.queries.dtype
    own = arranged(own, source.caches[KEYS])
    step, first, end = gl.to_tensor(0), chunk_of(span[0], source.TILE), chunk_count(span[1], source.TILE)
    for _chunk in tl.range(first + task.share.split, end, task.share.splits, disable_licm=True):
        running = no_scores_yet(gl.zeros([ROWS], gl.float32, SCORE_ROWS), own.terms[GAIN], MODS)
        sums = partial_sums(zeros_beside(own, source.TILE, gl.float32))
        tile = await_copies(ring, step)
        while tile != _NO_TILE:
            scores = short_scores(ring.tiles.stages[KEYS], slot_of(ring, step), tile, source, own, site, MODS)
            weights, rescale, running, sums = weights_of(scores, running, sums, own, MODS)
            weights_in(ring, step, DTYPE).slice(0, ROWS).store(weights.to(DTYPE))
            step = pass_on(ring, step, (rescale,))
            tile = await_copies(ring, step)
        step = pass_on(ring, step, (running.maximum, running.base, whole_sums(sums)))


@gluon.jit
def await_copies(ring, step):
    await_full(ring, step)
    return tile_in(ring, step)


@gluon.jit
def pass_on(ring, step, numbers):
    for field in gl.static_range(len(numbers)):
        rows_in(ring, step, field, numbers[field].shape[0]).store(numbers[field])
    thread_barrier()
    mbarrier.arrive(ring.tiles.weighed.index(slot_of(ring, step)))
    return next_step(ring, step)


@gluon.jit
def await_weights(ring, step):
    mbarrier.wait(ring.tiles.weighed.index(slot_of(ring, step)), phase_of(ring, step))
    return tile_in(ring, step)


@gluon.jit
def sum_chunk(ring, step, source, own):
    """The first group's work on one chunk. Returns what `scoring.take_chunk` does, and the next step."""
    ROWS: gl.constexpr = own.q.whole.shape[0]
    result, tile = no_result(source, own), await_weights(ring, step)
    while tile != _NO_TILE:
        values = ring.tiles.stages[VALUES].tiles.index(slot_of(ring, step)).load(RIGHT)
        weights = weights_in(ring, step, own.queries.dtype).load(LEFT)
        rescale = rows_in(ring, step, 0, weights.shape[0]).load(SCORE_ROWS)
        step = give_back(ring, step)
        result = add_products(result, rescale, weights, values)
        tile = await_weights(ring, step)
    running = RunningMaximum(
        rows_in(ring, step, 0, ROWS).load(SCORE_ROWS), rows_in(ring, step, 1, ROWS).load(SCORE_ROWS)
    )
    row_sums = rows_in(ring, step, 2, ROWS).load(SCORE_ROWS)
    step = give_back(ring, step)
    return (whole_result(result, own), running, row_sums), step


@gluon.jit
def give_back(ring, step):
    thread_barrier()
    release(ring, step)
    return next_step(ring, step)
