"""The producer warp of a pass for dk and dv. It draws tiles of keys, and streams their queries.

The consumers leave an item's results in the place of its keys and values. The producer sends them off when it needs
that place again, and with two stages the consumers meanwhile work in the other.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    Item,
    entry_at,
    first_row_term,
    item_count,
    key_rows,
    locate,
    query_rows,
    reader_of,
    real_rows,
    visits_of,
)
from flexattn.templates.hopper.drawing import (
    announce,
    announce_end,
    draw,
    new_notices,
    notice_of,
    stop_drawing,
    unless_spare,
)
from flexattn.templates.hopper.ring import (
    await_empty,
    corner,
    fill,
    height_of,
    new_barriers,
    new_ring,
    new_tiles,
    slot_of,
)
from flexattn.triton_private import gl, gluon, mbarrier, tma_load, tma_store, tma_store_wait

STAGES = gl.constexpr(2)


class Tensors(NamedTuple):
    """Their descriptors."""

    query: Any
    key: Any
    value: Any
    grad_out: Any
    row_terms: Any
    dk: Any
    dv: Any


class Shared(NamedTuple):
    k: Any  # a ring with a stage for each item, which at its end holds dk
    v: Any  # the tiles that come and go with those; likewise, dv
    notices: Any
    located: Any  # more notices: of a dense item's batch entry, head and row tile, whose divisions take registers
    q: Any  # a ring; each stage comes with the rows' lse
    lse: Any
    entries: Any  # notices of the tiles in `q`, where they are listed
    grads: Any  # a ring of the output's gradient; each stage comes with the rows' delta
    delta: Any
    finished: Any  # a barrier: no group has any more use for the item's keys and values


@gluon.jit
def new_shared(tensors, GROUPS: gl.constexpr, KEY_STAGES: gl.constexpr):
    TILE_Q: gl.constexpr = height_of(tensors.query.block_shape)
    return Shared(
        new_ring(tensors.key, KEY_STAGES, GROUPS),
        new_tiles(tensors.value, KEY_STAGES),
        new_notices(KEY_STAGES),
        (new_notices(KEY_STAGES), new_notices(KEY_STAGES), new_notices(KEY_STAGES)),
        new_ring(tensors.query, STAGES, GROUPS),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE_Q], tensors.row_terms.bases.layout),
        new_notices(STAGES),
        new_ring(tensors.grad_out, STAGES, GROUPS),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE_Q], tensors.row_terms.deltas.layout),
        new_barriers(1, GROUPS),
    )


@gluon.jit
def announce_item(shared, turn, number, item):
    announce(shared.k, shared.notices, turn, number)
    if not is_given(item.record):
        for field in gl.static_range(3):
            announce(shared.k, shared.located[field], turn, item[field])


@gluon.jit
def announced_item(shared, turn, sizes, schedule):
    if is_given(schedule.items.records):
        return locate(schedule, sizes, notice_of(shared.k, shared.notices, turn), True)
    else:
        b, h, row_tile = shared.located
        return Item(notice_of(shared.k, b, turn), notice_of(shared.k, h, turn), notice_of(shared.k, row_tile, turn))


@gluon.jit
def own_visits(shared, sizes, schedule, item, b, h):
    return visits_of(schedule, sizes, item, b, h, height_of(shared.v.shape), height_of(shared.q.tiles.shape), True)


@gluon.jit
def taken_entry(shared, step, visits, position):
    """Once the step's queries are there. A consumer's own read of a list would queue behind its additions to dq."""
    if is_given(visits.entries):
        return notice_of(shared.q, shared.entries, step)
    else:
        return entry_at(visits, position)


@gluon.jit
def fill_with_terms(ring, step, descriptor, rows, first, terms, term_descriptor, start):
    slot = slot_of(ring, step)
    fill(ring, step, descriptor, rows, first, term_descriptor.block_type.nbytes)
    tma_load(term_descriptor, [start + first], ring.full.index(slot), terms.index(slot))


@gluon.jit
def send_results(shared, tensors, turn, sizes, schedule):
    """Those that an earlier item leaves in this turn's stage, which is then empty."""
    await_empty(shared.k, turn)
    if turn >= shared.v.shape[0]:
        item, slot = announced_item(shared, turn, sizes, schedule), slot_of(shared.k, turn)
        place = corner(tensors.dk, key_rows(sizes, item, item.h), item.row_tile * height_of(shared.v.shape))
        tma_store(tensors.dk, place, shared.k.tiles.index(slot).reshape(tensors.dk.block_shape))
        tma_store(tensors.dv, place, shared.v.index(slot).reshape(tensors.dv.block_shape))
        tma_store_wait(0)


@gluon.jit
def feed_item(shared, tensors, number, turn, step, sizes, schedule, context):
    query, key, value, grad_out, row_terms, _, _ = tensors
    item = locate(schedule, sizes, number, True)
    announce_item(shared, turn, number, item)
    first_key, slot = item.row_tile * height_of(key.block_shape), slot_of(shared.k, turn)
    place = corner(key, real_rows(key_rows(sizes, item, item.h), first_key, context), first_key)
    loaded = shared.k.full.index(slot)
    mbarrier.expect(loaded, key.block_type.nbytes + value.block_type.nbytes)
    tma_load(key, place, loaded, shared.k.tiles.index(slot))
    tma_load(value, place, loaded, shared.v.index(slot))
    for reader in range(sizes.readers):
        b, h = reader_of(sizes, item, reader)
        visits, _masked, count = own_visits(shared, sizes, schedule, item, b, h)
        q_rows, start = query_rows(sizes, item, b, h), first_row_term(sizes, item, b, h).to(gl.int32)
        for position in range(count):
            entry = entry_at(visits, position)
            first = (entry >> 1) * height_of(query.block_shape)
            if is_given(visits.entries):
                await_empty(shared.q, step)
                announce(shared.q, shared.entries, step, entry)
            fill_with_terms(shared.q, step, query, q_rows, first, shared.lse, row_terms.bases, start)
            fill_with_terms(shared.grads, step, grad_out, q_rows, first, shared.delta, row_terms.deltas, start)
            step += 1
    return step


@gluon.jit
def producer(shared, tensors, drawn, sizes, schedule, context):
    """After its last item it takes an idle turn for each stage, to send off what that still holds."""
    number = unless_spare(schedule, gl.program_id(0), True)
    turn = 0
    step = 0
    idle_turns = 0
    while idle_turns < shared.v.shape[0]:
        send_results(shared, tensors, turn, sizes, schedule)
        if number < item_count(schedule):
            step = feed_item(shared, tensors, number, turn, step, sizes, schedule, context)
            number = draw(drawn, schedule, True)
        else:
            announce_end(shared.k, shared.notices, turn, number)
            idle_turns += 1
        turn += 1
    stop_drawing(drawn, schedule)
