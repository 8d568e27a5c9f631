"""The loader warp of a block that stays resident. It draws tiles of queries, and streams their keys and values."""

from typing import Any, NamedTuple

from flexattn.templates.common.schedule import entry_at, has_rows, key_rows, locate, query_rows, real_rows, visits_of
from flexattn.templates.hopper.ring import (
    GROUP_ROWS,
    NARROW_VALUES,
    Ring,
    await_filled,
    await_free,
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
from flexattn.triton_private import fence_async_shared, gl, gluon, mbarrier, tma_load, tma_store, tma_store_wait

STAGES = gl.constexpr(2)


class Shared(NamedTuple):
    q: Any  # a ring of one or two stages, each of which holds a tile for each group
    grads: Any  # in the pass for dq, the output's gradient, which comes and goes with the queries
    item: Any  # for each stage, the number of the work item that its queries belong to
    k: Any
    v: Any
    results: Any  # a tile for each group


@gluon.constexpr_function
def is_crowded(key_shape, value_shape):
    """With the widest tiles no room is left for the results, which then take the queries' place."""
    return key_shape[-1] + value_shape[-1] == 512


@gluon.jit
def new_shared(own, key, value, result, GROUPS: gl.constexpr, OWN_STAGES: gl.constexpr = 1):
    """`own` is what an item loads once: the query, and perhaps the output's gradient."""
    TILES: gl.constexpr = OWN_STAGES * GROUPS
    queries = Ring(new_tiles(own[0], TILES), new_barriers(OWN_STAGES, 1), new_barriers(OWN_STAGES, GROUPS))
    return Shared(
        queries,
        new_tiles(own[1], TILES) if len(own) > 1 else queries.tiles,
        gl.allocate_shared_memory(gl.int32, [OWN_STAGES, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_ring(key, STAGES, GROUPS),
        new_ring(value, STAGES, GROUPS),
        queries.tiles if is_crowded(key.block_shape, value.block_shape) else new_tiles(result, GROUPS),
    )


@gluon.jit
def announce(shared, turn, number):
    await_free(shared.q, turn)
    notice = gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    shared.item.index(slot_of(shared.q, turn)).store(notice)


@gluon.jit
def announced(shared, turn):
    await_filled(shared.q, turn)
    return gl.max(shared.item.index(slot_of(shared.q, turn)).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def unless_spare(number, walk, items):
    """A packed batch's spare items count as past the end."""
    if len(items) > 1:
        number = gl.where(has_rows(number, items, False), number, walk[0] * walk[2])
    return number


@gluon.jit
def draw(drawn, walk):
    """`drawn` counts the items taken beyond each block's first. It starts at 0, or is not read if there are none."""
    number = gl.num_programs(0)
    if number < walk[0] * walk[2]:
        number += gl.atomic_add(drawn, 1, sem="relaxed")
    return number


@gluon.jit
def own_place(shared, turn, GROUP: gl.constexpr):
    """Of a group's tile among the queries."""
    return slot_of(shared.q, turn) * shared.results.shape[0] + GROUP


@gluon.jit
def fill_own(shared, own, rows, row_tile, turn, number):
    GROUPS: gl.constexpr = shared.results.shape[0]
    announce(shared, turn, number)
    filled = shared.q.filled.index(slot_of(shared.q, turn))
    mbarrier.expect(filled, GROUPS * (own[0].block_type.nbytes + (own[1].block_type.nbytes if len(own) > 1 else 0)))
    for group in gl.static_range(GROUPS):
        first, place = (row_tile * GROUPS + group) * GROUP_ROWS, own_place(shared, turn, group)
        tma_load(own[0], corner(own[0], rows, first), filled, shared.q.tiles.index(place))
        if len(own) > 1:
            tma_load(own[1], corner(own[1], rows, first), filled, shared.grads.index(place))


@gluon.jit
def load(shared, own, key, value, drawn, sizes, walk, plan, items, context):
    TILE_KV: gl.constexpr = height_of(key.block_shape)
    KEYS_LEAD: gl.constexpr = len(own) == 1  # the forward uses each tile of values one turn after its keys
    # The queries are the likeliest to miss the L2 cache, so they go first wherever their place is free by then.
    OWN_LEAD: gl.constexpr = KEYS_LEAD and width_of(value.block_shape) <= NARROW_VALUES
    number = unless_spare(gl.program_id(0), walk, items)
    turn = 0
    step = 0
    while number < walk[0] * walk[2]:
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, _, count = visits_of(plan, walk, item, b, h)
        q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes[5])
        if OWN_LEAD:
            fill_own(shared, own, q_rows, row_tile, turn, number)
        first = (entry_at(visits, 0) >> 1) * TILE_KV
        rows = real_rows(kv_rows, first, context)
        fill(shared.k, step, key, rows, first)
        if not OWN_LEAD:
            fill_own(shared, own, q_rows, row_tile, turn, number)
        for position in range(1, count):
            following = (entry_at(visits, position) >> 1) * TILE_KV
            following_rows = real_rows(kv_rows, following, context)
            if KEYS_LEAD:
                fill(shared.k, step + 1, key, following_rows, following)
            fill(shared.v, step, value, rows, first)
            if not KEYS_LEAD:
                fill(shared.k, step + 1, key, following_rows, following)
            first, rows = following, following_rows
            step += 1
        if KEYS_LEAD:  # the last values have time to spare, and the next item has none
            number = unless_spare(draw(drawn, walk), walk, items)
        fill(shared.v, step, value, rows, first)
        if not KEYS_LEAD:
            number = unless_spare(draw(drawn, walk), walk, items)
        step += 1
        turn += 1
    announce(shared, turn, number)
    mbarrier.arrive(shared.q.filled.index(slot_of(shared.q, turn)))


@gluon.jit
def release_queries(shared, turn):
    """After their last product. If the result needs their place, `send_result` releases it."""
    if not is_crowded(shared.k.tiles.shape, shared.v.tiles.shape):
        release(shared.q, turn)


@gluon.jit
def send_result(shared, descriptor, result, rows, first, turn, GROUP: gl.constexpr):
    tma_store_wait(0)  # the last item's result has left its buffer
    matrix(shared.results, GROUP).store(result.to(descriptor.dtype))
    fence_async_shared()
    tma_store(descriptor, corner(descriptor, rows, first), shared.results.index(GROUP))
    if is_crowded(shared.k.tiles.shape, shared.v.tiles.shape):
        tma_store_wait(0)
        release(shared.q, turn)
