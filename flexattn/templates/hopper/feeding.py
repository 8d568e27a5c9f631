"""The producer warp of the forward and of dq's pass. It draws tiles of queries, and streams their keys and values."""

from typing import Any, NamedTuple

from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    entry_at,
    item_count,
    key_rows,
    locate,
    query_rows,
    real_rows,
    visits_of,
)
from flexattn.templates.hopper.drawing import announce, announce_end, draw, new_notices, stop_drawing, unless_spare
from flexattn.templates.hopper.gathering import fill_from_pages, new_paged_ring
from flexattn.templates.hopper.products import store_result
from flexattn.templates.hopper.ring import (
    GROUP_ROWS,
    NARROW_VALUES,
    Ring,
    await_empty,
    corner,
    fill,
    height_of,
    matrix,
    new_barriers,
    new_ring,
    new_tiles,
    release,
    slot_of,
    width_of,
)
from flexattn.templates.hopper.runs import in_rising_order
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    thread_barrier,
    tma_load,
    tma_store,
    tma_store_wait,
)

STAGES = gl.constexpr(2)


class OwnInputs(NamedTuple):
    """The descriptors of what an item loads once."""

    query: Any
    grad_out: Any = None  # in the pass for dq


class Shared(NamedTuple):
    q: Any  # a ring of one or two stages, each of which holds a tile for each group
    grads: Any  # in the pass for dq, the output's gradient, which comes and goes with the queries
    notices: Any
    k: Any
    v: Any
    results: Any  # a tile for each group


@gluon.constexpr_function
def is_crowded(key_shape, value_shape):
    """With the widest tiles no room is left for the results, which then take the queries' place."""
    return key_shape[-1] + value_shape[-1] == 512


@gluon.jit
def new_shared(own, key, value, result, GROUPS: gl.constexpr, OWN_STAGES: gl.constexpr = 1, PAGED=None):
    """`PAGED` is given for such a cache: the keys of a tile, and the two head dims."""
    TILES: gl.constexpr = OWN_STAGES * GROUPS
    queries = Ring(new_tiles(own.query, TILES), new_barriers(OWN_STAGES, 1), new_barriers(OWN_STAGES, GROUPS))
    grads = new_tiles(own.grad_out, TILES) if own.grad_out is not None else queries.tiles
    notices = new_notices(OWN_STAGES)
    if is_given(PAGED):
        k = new_paged_ring(key, result.dtype, PAGED[0], PAGED[1], STAGES, GROUPS)
        v = new_paged_ring(value, result.dtype, PAGED[0], PAGED[2], STAGES, GROUPS)
    else:
        k, v = new_ring(key, STAGES, GROUPS), new_ring(value, STAGES, GROUPS)
    results = queries.tiles if is_crowded(k.tiles.shape, v.tiles.shape) else new_tiles(result, GROUPS)
    return Shared(queries, grads, notices, k, v, results)


@gluon.jit
def own_place(shared, turn, GROUP: gl.constexpr):
    """Of a group's tile among the queries."""
    return slot_of(shared.q, turn) * shared.results.shape[0] + GROUP


@gluon.jit
def fill_own(shared, own, rows, row_tile, turn, number):
    GROUPS: gl.constexpr = shared.results.shape[0]
    await_empty(shared.q, turn)
    if gl.num_warps() > 1:  # or the queries could come and go before a late warp has seen their place empty
        thread_barrier()
    announce(shared.q, shared.notices, turn, number)
    full = shared.q.full.index(slot_of(shared.q, turn))
    GRAD_BYTES: gl.constexpr = 0 if own.grad_out is None else own.grad_out.block_type.nbytes
    mbarrier.expect(full, GROUPS * (own.query.block_type.nbytes + GRAD_BYTES))
    for group in gl.static_range(GROUPS):
        first, place = (row_tile * GROUPS + group) * GROUP_ROWS, own_place(shared, turn, group)
        tma_load(own.query, corner(own.query, rows, first), full, shared.q.tiles.index(place))
        if own.grad_out is not None:
            tma_load(own.grad_out, corner(own.grad_out, rows, first), full, shared.grads.index(place))


@gluon.jit
def load(ring, step, source, pages, rows, first):
    if is_given(pages):
        fill_from_pages(ring, step, source, pages, rows, first)
    else:
        fill(ring, step, source, rows, first)


@gluon.jit
def producer(shared, own, key, value, drawn, sizes, schedule, context, pages=None, RISING: gl.constexpr = False):
    TILE_Q: gl.constexpr = shared.results.shape[0] * GROUP_ROWS
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    KEYS_LEAD: gl.constexpr = own.grad_out is None  # the forward uses each tile of values one turn after its keys
    # The queries are the likeliest to miss the L2 cache, so they go first wherever their place is free by then.
    OWN_LEAD: gl.constexpr = KEYS_LEAD and width_of(shared.v.tiles.shape) <= NARROW_VALUES
    number = unless_spare(schedule, gl.program_id(0), False)
    turn = 0
    step = 0
    while number < item_count(schedule):
        item = locate(schedule, sizes, number, False)
        b, h, row_tile = item.b, item.h, item.row_tile
        visits, _, count = visits_of(schedule, sizes, item, b, h, TILE_Q, TILE_KV, False)
        if RISING:
            visits = in_rising_order(visits, count)
        q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
        if OWN_LEAD:
            fill_own(shared, own, q_rows, row_tile, turn, number)
        first = (entry_at(visits, 0) >> 1) * TILE_KV
        rows = real_rows(kv_rows, first, context)
        load(shared.k, step, key, pages, rows, first)
        if not OWN_LEAD:
            fill_own(shared, own, q_rows, row_tile, turn, number)
        for position in range(1, count):
            following = (entry_at(visits, position) >> 1) * TILE_KV
            following_rows = real_rows(kv_rows, following, context)
            if KEYS_LEAD:
                load(shared.k, step + 1, key, pages, following_rows, following)
            load(shared.v, step, value, pages, rows, first)
            if not KEYS_LEAD:
                load(shared.k, step + 1, key, pages, following_rows, following)
            first, rows = following, following_rows
            step += 1
        if KEYS_LEAD:  # the last values have time to spare, and the next item has none
            number = draw(drawn, schedule, False)
        load(shared.v, step, value, pages, rows, first)
        if not KEYS_LEAD:
            number = draw(drawn, schedule, False)
        step += 1
        turn += 1
    await_empty(shared.q, turn)
    announce_end(shared.q, shared.notices, turn, number)
    stop_drawing(drawn, schedule)


@gluon.jit
def release_queries(shared, turn):
    """After their last product. If the result needs their place, `send_result` releases it."""
    if not is_crowded(shared.k.tiles.shape, shared.v.tiles.shape):
        release(shared.q, turn)


@gluon.jit
def send_result(shared, descriptor, result, rows, first, turn, GROUP: gl.constexpr):
    tma_store_wait(0)  # the last item's result has left its buffer
    store_result(matrix(shared.results, GROUP), result)
    fence_async_shared()
    tma_store(descriptor, corner(descriptor, rows, first), shared.results.index(GROUP))
    if is_crowded(shared.k.tiles.shape, shared.v.tiles.shape):
        tma_store_wait(0)
        release(shared.q, turn)
