"""The Hopper pass for dq alone, in narrow tiles. Each block stays resident, as in the forward, and has one group."""

from flexattn.templates.common.dropout import kept_pairs, spread_of
from flexattn.templates.common.schedule import (
    entry_at,
    first_row_term,
    locate,
    query_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    SCORE,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    gradient_factor,
    has_extremes,
    less_maximum,
    new_sums,
    product_gradient,
    steady_terms,
    tile_scores,
    unless_saturated,
)
from flexattn.templates.hopper.feeding import announced, load, new_shared, release_queries, send_result
from flexattn.templates.hopper.forward import open_tile
from flexattn.templates.hopper.ring import (
    GROUP_ROWS,
    LOADER_REGISTERS,
    accumulator_layout,
    in_registers,
    left_layout,
    matrix,
    new_accumulator,
    release,
    start_product,
    take,
    unforeseen_zero,
    used_columns,
    width_of,
)
from flexattn.triton_private import gl, gluon, tma_store_wait, warpgroup_mma, warpgroup_mma_wait

TILE = GROUP_ROWS


@gluon.jit
def hopper_dq(
    query, key, value, grad_out, row_terms, extremes, dq, drawn, sizes, walk, plan, items, context,
    DEPTH: gl.constexpr, MODS,
):  # fmt: skip
    shared = new_shared((query, grad_out), key, value, dq, 1)
    gl.warp_specialize(
        [
            (compute, (shared, row_terms, extremes, dq, sizes, walk, plan, items, context, MODS, DEPTH)),
            (load, (shared, (query, grad_out), key, value, drawn, sizes, walk, plan, items, context)),
        ],
        [1],
        [LOADER_REGISTERS],
    )


@gluon.jit
def own_tiles(shared, zero, DEPTH: gl.constexpr):
    return used_columns(matrix(shared.q.tiles, zero), DEPTH), (matrix(shared.grads, zero),)


@gluon.jit
def visit(state, begin, end, visits, held, shared, own, site, context, MODS, DEPTH: gl.constexpr, MASKED: gl.constexpr):
    """`held` is the rows' base, delta and extreme maximum, whether the head has any, and then the queries and the
    output's gradient if those are in registers."""
    step, result, sums = state
    lse, delta, maxima, extreme = held[:4]
    for position in range(begin, end):
        queries, grads = held[4:] if len(held) > 4 else own_tiles(shared, unforeseen_zero(position), DEPTH)
        entry = entry_at(visits, position)
        keys = take(shared.k, step)
        product = start_product(queries, keys)
        d_weights = start_product(grads, take(shared.v, step))
        tile_site = real_site(site, (entry >> 1) * TILE, context)
        tile = open_tile(entry, own, site, context, MODS, TILE, MASKED)
        kept = kept_pairs(tile[1], site, context)
        product = warpgroup_mma_wait(1, deps=[product])

        scores = tile_scores(product, tile, entry, tile_site, context, MODS, MASKED, False)
        if MASKED:
            if extreme:
                scores = less_maximum(scores, maxima[:, None], tile)
        weights = exponential(scores, lse[:, None], tile, MODS)
        factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
        if MASKED:
            if extreme:
                d_weights = unless_saturated(d_weights, lse[:, None])
        spread = spread_of(d_weights, delta[:, None], kept, context)
        release(shared.v, step)
        sums = add_capture_gradients(sums, weights, spread, product, tile, context, MODS, MASKED, None)
        d_product = product_gradient(factor, spread, product, tile, context, MODS, MASKED).to(keys.dtype)
        d_product = gl.convert_layout(d_product, left_layout(result.shape[1]))
        result = warpgroup_mma(d_product, keys, result, is_async=True)
        result, d_product = warpgroup_mma_wait(0, deps=[result, d_product])
        release(shared.k, step)
        step += 1
    return step, result, sums


@gluon.jit
def compute(shared, row_terms, extremes, dq, sizes, walk, plan, items, context, MODS, DEPTH: gl.constexpr):
    # In registers, these tiles save bandwidth and make room for the next item's. But a mod or a wide head needs those.
    HELD: gl.constexpr = MODS[SCORE] is None and DEPTH <= 128 and width_of(shared.grads.shape) <= 128
    turn = 0
    step = 0
    number = announced(shared, turn)
    while number < walk[0] * walk[2]:
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, masked_count, count = visits_of(plan, walk, item, b, h)
        site = site_of(sizes, item, b, h)
        rows = gl.arange(0, TILE, gl.SliceLayout(1, accumulator_layout(TILE)))
        q = down(row_tile * TILE, rows)
        own = (q, steady_terms(q, site, context, MODS, False), q[0])
        terms = first_row_term(sizes, item, b, h) + (row_tile * TILE + rows)
        lse, delta = gl.load(row_terms[0] + terms), gl.load(row_terms[1] + terms)
        held = (lse, delta, gl.load(extremes[0] + terms), has_extremes(extremes, sizes, item, b, h))
        masked_count = gl.where(held[3], count, masked_count)
        if HELD:
            queries, grads = own_tiles(shared, 0, DEPTH)
            held += (in_registers(queries, TILE), in_registers(grads, TILE))
            release(shared.q, turn)

        state = (step, new_accumulator(width_of(dq.block_shape)), new_sums(q, MODS))
        state = visit(state, 0, masked_count, visits, held, shared, own, site, context, MODS, DEPTH, True)
        state = visit(state, masked_count, count, visits, held, shared, own, site, context, MODS, DEPTH, False)
        step, result, sums = state
        if not HELD:
            release_queries(shared, turn)
        add_carried(sums, q, site, context, MODS)
        # An empty row has visited a tile too, and its output gradient may be NaN.
        empty = gl.convert_layout(lse, gl.SliceLayout(1, result.type.layout))[:, None] == float("inf")
        result = gl.where(empty, 0.0, result * context[0])
        send_result(shared, dq, result, query_rows(sizes, item, b, h), row_tile * TILE, turn, 0)
        turn += 1
        number = announced(shared, turn)
    tma_store_wait(0)
