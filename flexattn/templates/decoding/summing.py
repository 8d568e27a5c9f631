"""The second group of `step`, which copies the values and adds their products while the first weighs the next tile."""

from typing import Any, NamedTuple

from flexattn.templates.decoding.copying import (
    VALUES,
    await_tile,
    look_ahead,
    refill,
    stage_of,
    start_copying,
    stop_copying,
    turns_of,
)
from flexattn.templates.decoding.layouts import LEFT, PRODUCT, RIGHT, SCORE_ROWS, swizzled
from flexattn.templates.decoding.values import add_products
from flexattn.templates.hopper.ring import Ring, await_empty, await_full, new_barriers, release, slot_of
from flexattn.triton_private import gl, gluon, mbarrier, reinterpreted, thread_barrier

_SLOTS = gl.constexpr(2)


class Weights(NamedTuple):
    """What goes through the ring. The rows of padding may hold anything."""

    tiles: Any
    rescales: Any


@gluon.jit
def new_weights(DTYPE: gl.constexpr, HEIGHT: gl.constexpr, TILE: gl.constexpr):
    tiles = gl.allocate_shared_memory(DTYPE, [_SLOTS, HEIGHT, TILE], swizzled(TILE))
    rescales = gl.allocate_shared_memory(gl.float32, [_SLOTS, HEIGHT], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Ring(Weights(tiles, rescales), new_barriers(_SLOTS, 1), new_barriers(_SLOTS, 1))


@gluon.jit
def invalidate_barriers(ring):
    """Before their memory is used for anything else."""
    for slot in gl.static_range(_SLOTS):
        mbarrier.invalidate(ring.full.index(slot))
        mbarrier.invalidate(ring.empty.index(slot))


@gluon.jit
def pass_weights(ring, turn, weights, rescale):
    ROWS: gl.constexpr = weights.shape[0]
    slot, tiles, rescales = slot_of(ring, turn), ring.tiles.tiles, ring.tiles.rescales
    await_empty(ring, turn)
    tiles.index(slot).slice(0, ROWS).store(weights.to(tiles.dtype))
    rescales.index(slot).slice(0, ROWS).store(rescale)
    thread_barrier()
    mbarrier.arrive(ring.full.index(slot))


@gluon.jit
def result_tile(stages, SIDE: gl.constexpr, HEIGHT: gl.constexpr):
    """Before and after its loop, the result passes between the groups in the values' stages."""
    COUNT: gl.constexpr = stages.tiles.shape[0] * stages.tiles.shape[1] // (2 * HEIGHT)
    LAYOUT: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 4, [1, 0])
    return reinterpreted(stages.tiles, gl.float32, [COUNT, HEIGHT, stages.tiles.shape[2]], LAYOUT).index(SIDE)


@gluon.jit
def leave_result(stages, result):
    for side in gl.static_range(len(result)):
        result_tile(stages, side, result[side].shape[0]).store(result[side])


@gluon.jit
def take_result(stages, HEIGHT: gl.constexpr):
    """As `add_products` has it."""
    result = ()
    for side in gl.static_range(2 if stages.tiles.dtype == gl.int16 else 1):
        result += (result_tile(stages, side, HEIGHT).load(PRODUCT),)
    return result


@gluon.jit
def add_values(ring, stages, source, tiles):
    weights, rescales = ring.tiles
    result = take_result(stages[VALUES], weights.shape[1])
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        await_tile()
        refill(stages, source, turn)
        values = stage_of(stages[VALUES].tiles, turn).load(RIGHT)
        await_full(ring, turn)
        slot = slot_of(ring, turn)
        result = add_products(result, rescales.index(slot).load(SCORE_ROWS), weights.index(slot).load(LEFT), values)
        pages = look_ahead(stages, source, tiles, turn, pages)
        thread_barrier()
        release(ring, turn)
    stop_copying()
    leave_result(stages[VALUES], result)
