"""The Hopper pass for dk and dv with heads wider than 128, where `hopper_backward` cannot take them.

An item is one narrow tile of keys, which both groups work on: one finds dk and the other dv. Each computes the scores
for itself, so they never wait for each other inside the loop. dq is left to `hopper_dq`.
"""

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, only_kept, with_gain
from flexattn.templates.common.reductions import add_few
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    item_count,
    reader_of,
    real_site,
    site_of,
)
from flexattn.templates.common.scores import (
    Extremes,
    RowTerms,
    Tile,
    across,
    add_capture_gradients,
    add_carried,
    down,
    gradient_factor,
    new_sums,
    place_of,
    product_gradient,
    steady_terms,
    tile_scores,
    tile_terms,
)
from flexattn.templates.hopper.backward import (
    OwnKeys,
    own_loops,
    tile_less_delta,
    tile_weights,
)
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.feeding_backward import Tensors, announced_item, new_shared, producer, taken_entry
from flexattn.templates.hopper.products import (
    accumulator_layout,
    as_left,
    await_sum,
    new_result,
    scaled,
    start_adding,
    start_product,
    store_result,
    used_columns,
)
from flexattn.templates.hopper.reductions import add_columns, add_diagonals
from flexattn.templates.hopper.ring import (
    CONSUMER_REGISTERS,
    GROUP_ROWS,
    PRODUCER_REGISTERS,
    matrix,
    release,
    slot_of,
    take,
    unforeseen_zero,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma_wait,
)

TILE = GROUP_ROWS


@gluon.jit
def hopper_dkdv(
    query, key, value, grad_out, row_terms, extremes, dk, dv, drawn, sizes, walk, work_list, items, window, context,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, KEY_STAGES: gl.constexpr, MODS,
):  # fmt: skip
    tensors, extremes = Tensors(query, key, value, grad_out, RowTerms(*row_terms), dk, dv), Extremes(*extremes)
    # `Sizes` is built where it is passed, as in `hopper_backward`.
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    shared = new_shared(tensors, 2, KEY_STAGES)
    gl.warp_specialize(
        [
            (consumer, (shared, extremes, Sizes(*sizes), schedule, context, MODS, KEY_DIM, VALUE_DIM, True)),
            (consumer, (shared, extremes, Sizes(*sizes), schedule, context, MODS, KEY_DIM, VALUE_DIM, False)),
            (producer, (shared, tensors, drawn, Sizes(*sizes), schedule, context)),
        ],
        [4, 1],
        [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
    )


@gluon.jit
def visit(
    state, begin, end, shared, own, maxima, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, FINDS_DK: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE))
    kv, terms, site, visits, stage = own
    step, result, sums = state
    for position in range(begin, end):
        slot = slot_of(shared.q, step)
        key_slot = stage + unforeseen_zero(position)
        queries = take(shared.q, step)
        entry = taken_entry(shared, step, visits, position)
        product = start_product(used_columns(matrix(shared.k.tiles, key_slot), KEY_DIM), queries)
        grads = take(shared.grads, step)
        values = used_columns(matrix(shared.v, key_slot), VALUE_DIM)
        if FINDS_DK and maxima is None:
            d_weights = start_product(values, grads)
        q = across((entry >> 1) * TILE, gl.arange(0, TILE, COLUMN_LAYOUT))
        place = place_of(q, kv, site, True)
        tile = Tile(tile_terms(terms, place, context, MODS, MASKED), place, q.whole)
        kept = kept_pairs(place, site, context)
        product = warpgroup_mma_wait(len(values) if FINDS_DK and maxima is None else 0, deps=[product])

        scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, True)
        weights = tile_weights(scores, shared.lse.index(slot), maxima, entry, tile, MODS)
        if FINDS_DK:
            if maxima is not None:  # until now they had its registers
                d_weights = start_product(values, grads)
            factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
            d_weights = warpgroup_mma_wait(0, deps=[d_weights])
            bases, deltas = shared.lse.index(slot), shared.delta.index(slot)
            dp_less_delta = tile_less_delta(d_weights, bases, deltas, maxima, kept, context)
            release(shared.grads, step)
            sums = add_capture_gradients(
                sums, weights, dp_less_delta, product, tile, context, MODS, MASKED,
                (add_few, add_diagonals, add_columns),
            )  # fmt: skip
            d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED)
            result = add_product(result, d_product, queries)
            release(shared.q, step)
        else:
            release(shared.q, step)
            result = add_product(result, only_kept(weights, kept, context), grads)
            release(shared.grads, step)
        step += 1
    return step, result, sums


@gluon.jit
def add_product(result, left, right):
    rounded = as_left(left.to(right.dtype), result)
    return await_sum(start_adding(result, rounded, right), rounded, 0)


@gluon.jit
def consumer(
    shared, extremes, sizes, schedule, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, FINDS_DK: gl.constexpr,
):  # fmt: skip
    turn = 0
    step = 0
    number = announced(shared.k, shared.notices, turn)
    while number < item_count(schedule):
        item, stage = announced_item(shared, turn, sizes, schedule), slot_of(shared.k, turn)
        first_key = item.row_tile * TILE
        kv = down(first_key, gl.arange(0, TILE, gl.SliceLayout(1, accumulator_layout(TILE))))
        result = new_result(KEY_DIM if FINDS_DK else VALUE_DIM)
        for reader in range(sizes.readers):
            b, h = reader_of(sizes, item, reader)
            visits, maxima, masked, plain, end = own_loops(shared, extremes, sizes, schedule, item, b, h)
            site = real_site(site_of(sizes, item, b, h), first_key, context)
            own = OwnKeys(kv, steady_terms(kv, site, context, MODS, True), site, visits, stage)
            state = (step, result, new_sums(kv, MODS))
            state = visit(state, 0, masked, shared, own, None, context, MODS, KEY_DIM, VALUE_DIM, FINDS_DK, True)
            state = visit(state, masked, plain, shared, own, maxima, context, MODS, KEY_DIM, VALUE_DIM, FINDS_DK, True)
            state = visit(state, plain, end, shared, own, None, context, MODS, KEY_DIM, VALUE_DIM, FINDS_DK, False)
            step, result, sums = state
            if FINDS_DK:
                add_carried(sums, place_of(kv, kv, site, True), context, MODS, None)

        mbarrier.arrive(shared.finished.index(0))
        mbarrier.wait(shared.finished.index(0), turn & 1)
        place = matrix(shared.k.tiles if FINDS_DK else shared.v, stage)
        store_result(place, scaled(result, context[SCALE] if FINDS_DK else with_gain(1.0, context)))
        fence_async_shared()
        release(shared.k, turn)
        turn += 1
        number = announced(shared.k, shared.notices, turn)
