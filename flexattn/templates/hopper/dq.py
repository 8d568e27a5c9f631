"""The Hopper pass for dq alone, in narrow tiles. Each block stays resident, as in the forward, and has one group."""

from typing import Any, NamedTuple

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_row_term,
    has_extremes,
    item_count,
    locate,
    query_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    SCORE,
    Extremes,
    RowTerms,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    gradient_factor,
    less_maximum,
    new_sums,
    place_of,
    product_gradient,
    steady_terms,
    tile_scores,
    unless_saturated,
)
from flexattn.templates.hopper.backward import loop_ends
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.feeding import OwnInputs, new_shared, producer, release_queries, send_result
from flexattn.templates.hopper.products import (
    accumulator_layout,
    as_left,
    await_sum,
    columns_of,
    in_registers,
    new_result,
    scaled,
    start_adding,
    start_product,
    used_columns,
)
from flexattn.templates.hopper.ring import (
    GROUP_ROWS,
    PRODUCER_REGISTERS,
    matrix,
    release,
    take,
    unforeseen_zero,
)
from flexattn.templates.hopper.visiting import OwnQueries, open_tile
from flexattn.triton_private import gl, gluon, tma_store_wait, warpgroup_mma_wait

TILE = GROUP_ROWS


class HeldRows(NamedTuple):
    """What an item's queries keep in registers."""

    lse: Any
    delta: Any
    queries: Any = None  # these two may stay in shared memory instead
    grads: Any = None


@gluon.jit
def hopper_dq(
    query, key, value, grad_out, row_terms, extremes, dq, drawn, sizes, walk, work_list, items, window, context,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, MODS,
):  # fmt: skip
    own, row_terms, extremes = OwnInputs(query, grad_out), RowTerms(*row_terms), Extremes(*extremes)
    sizes, schedule = Sizes(*sizes), Schedule(Walk(*walk), work_list, Items(*items), window)
    shared = new_shared(own, key, value, dq, 1)
    gl.warp_specialize(
        [
            (consumer, (shared, row_terms, extremes, dq, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM)),
            (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
        ],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def tile_rows():
    return gl.arange(0, TILE, gl.SliceLayout(1, accumulator_layout(TILE)))


@gluon.jit
def own_tiles(shared, zero, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr):
    return used_columns(matrix(shared.q.tiles, zero), KEY_DIM), used_columns(matrix(shared.grads, zero), VALUE_DIM)


@gluon.jit
def visit(
    state, begin, end, visits, held, maxima, shared, own, site, context, MODS,
    VALUE_DIM: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    """`maxima` points to the first row's, in the loop for a head with `Extremes`."""
    step, result, sums = state
    lse, delta = held.lse, held.delta
    for position in range(begin, end):
        if held.queries is None:
            queries, grads = own_tiles(shared, unforeseen_zero(position), columns_of(result), VALUE_DIM)
        else:
            queries, grads = held.queries, held.grads
        entry = entry_at(visits, position)
        keys = take(shared.k, step)
        product = start_product(queries, keys)
        d_weights = start_product(grads, take(shared.v, step))
        tile_site = real_site(site, (entry >> 1) * TILE, context)
        tile = open_tile(entry, own, site, context, MODS, TILE, MASKED)
        kept = kept_pairs(tile.place, site, context)
        product = warpgroup_mma_wait(len(grads), deps=[product])

        scores = tile_scores(product, tile, entry, tile_site, context, MODS, MASKED, False)
        if maxima is not None:
            scores = less_maximum(scores, gl.load(maxima + tile_rows())[:, None], tile)
        weights = exponential(scores, lse[:, None], tile, MODS)
        factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
        if maxima is not None:
            d_weights = unless_saturated(d_weights, lse[:, None])
        dp_less_delta = less_delta(d_weights, delta[:, None], kept, context)
        release(shared.v, step)
        sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, MASKED, None)
        d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED).to(keys.dtype)
        d_product = as_left(d_product, result)
        result = await_sum(start_adding(result, d_product, keys), d_product, 0)
        release(shared.k, step)
        step += 1
    return step, result, sums


@gluon.jit
def without_empty_rows(result, lse):
    """Such a row has visited a tile too, and its output gradient may be NaN."""
    slices = ()
    for number in gl.static_range(len(result)):
        is_empty = gl.convert_layout(lse, gl.SliceLayout(1, result[number].type.layout))[:, None] == float("inf")
        slices += (gl.where(is_empty, 0.0, result[number]),)
    return slices


@gluon.jit
def consumer(
    shared, row_terms, extremes, dq, sizes, schedule, context, MODS, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr
):
    # In registers, these tiles save bandwidth and make room for the next item's. But a mod or a wide head needs those.
    HELD: gl.constexpr = MODS[SCORE] is None and KEY_DIM <= 128 and VALUE_DIM <= 128
    turn = 0
    step = 0
    number = announced(shared.q, shared.notices, turn)
    while number < item_count(schedule):
        item = locate(schedule, sizes, number, False)
        b, h, row_tile = item.b, item.h, item.row_tile
        visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE, TILE, False)
        site = site_of(sizes, item, b, h)
        rows = tile_rows()
        q = down(row_tile * TILE, rows)
        own = OwnQueries(q, steady_terms(q, site, context, MODS, False), q.whole)
        terms = first_row_term(sizes, item, b, h) + (row_tile * TILE + rows)
        lse, delta = gl.load(row_terms.bases + terms), gl.load(row_terms.deltas + terms)
        extreme = has_extremes(extremes, sizes, item, b, h)
        if HELD:
            queries, grads = own_tiles(shared, 0, KEY_DIM, VALUE_DIM)
            held = HeldRows(lse, delta, in_registers(queries, TILE), in_registers(grads, TILE))
            release(shared.q, turn)
        else:
            held = HeldRows(lse, delta)

        state = (step, new_result(KEY_DIM), new_sums(q, MODS))
        masked_end, extreme_end = loop_ends(extreme, masked_count, count)
        state = visit(state, 0, masked_end, visits, held, None, shared, own, site, context, MODS, VALUE_DIM, True)
        if is_given(extremes.flags):
            maxima = extremes.maxima + first_row_term(sizes, item, b, h) + row_tile * TILE
            state = visit(
                state, masked_end, extreme_end, visits, held, maxima, shared, own, site, context, MODS, VALUE_DIM, True
            )
        state = visit(state, extreme_end, count, visits, held, None, shared, own, site, context, MODS, VALUE_DIM, False)
        step, result, sums = state
        if not HELD:
            release_queries(shared, turn)
        add_carried(sums, place_of(q, q, site, True), context, MODS, None)
        result = without_empty_rows(scaled(result, context[SCALE]), lse)
        send_result(shared, dq, result, query_rows(sizes, item, b, h), row_tile * TILE, turn, 0)
        turn += 1
        number = announced(shared.q, shared.notices, turn)
    tma_store_wait(0)
