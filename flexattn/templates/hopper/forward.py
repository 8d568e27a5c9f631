"""The Hopper forward. Each block stays resident: its loader warp draws work items and feeds the compute groups."""

from flexattn.templates.common.schedule import (
    entry_at,
    first_statistic,
    locate,
    query_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import finish_rows, softmax_step, tile_scores
from flexattn.templates.hopper.feeding import announced, load, new_shared, send_result
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    accumulator_layout,
    height_of,
    left_layout,
    matrix,
    new_accumulator,
    release,
    take,
    width_of,
)
from flexattn.triton_private import gl, gluon, tma_store_wait, warpgroup_mma, warpgroup_mma_wait


@gluon.jit
def hopper_forward(query, key, value, out, stats, drawn, sizes, walk, plan, items, context, GROUPS: gl.constexpr, MODS):
    shared = new_shared((query,), key, value, out, GROUPS)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 0)),
                (load, (shared, (query,), key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 0)),
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 1)),
                (load, (shared, (query,), key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [4, 1],
            [COMPUTE_REGISTERS, LOADER_REGISTERS],
        )


@gluon.jit
def start_product(queries, shared, step):
    keys = take(shared.k, step)
    return warpgroup_mma(queries, keys.permute((1, 0)), new_accumulator(keys.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def weigh(product, entry, peak, total, q, site, context, MODS, MASKED: gl.constexpr):
    TILE_KV: gl.constexpr = product.shape[1]
    kv = (entry >> 1) * TILE_KV + gl.arange(0, TILE_KV, gl.SliceLayout(0, product.type.layout))
    scores = tile_scores(product, q[:, None], kv[None, :], entry, site, context, MODS, MASKED, False)
    return softmax_step(scores, peak, total, context, MODS)


@gluon.jit
def scale_rows(result, factor):
    return result * gl.convert_layout(factor, gl.SliceLayout(1, result.type.layout))[:, None]


@gluon.jit
def visit(state, begin, end, visits, queries, shared, q, site, context, MODS, MASKED: gl.constexpr):
    """Each turn computes one tile's softmax while the tensor cores multiply the tile before by its values."""
    step, weights, result, peak, total = state
    for position in range(begin, end):
        entry = entry_at(visits, position)
        product = start_product(queries, shared, step + 1)
        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        tile_site = real_site(site, (entry >> 1) * height_of(shared.k.tiles.shape), context)
        product = warpgroup_mma_wait(1, deps=[product])
        release(shared.k, step + 1)
        exact, decay, peak, total = weigh(product, entry, peak, total, q, tile_site, context, MODS, MASKED)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        weights = gl.convert_layout(exact.to(weights.dtype), weights.type.layout)
        result = scale_rows(result, decay)
        step += 1
    return step, weights, result, peak, total


@gluon.jit
def compute(shared, out, stats, sizes, walk, plan, items, context, MODS, GROUP: gl.constexpr):
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TILE_KV))
    VALUE_DIM: gl.constexpr = width_of(out.block_shape)
    # Narrow tiles leave registers for the queries, and then the next item's can be loaded meanwhile.
    HELD: gl.constexpr = TILE_KV == GROUP_ROWS
    turn = 0
    step = 0
    number = announced(shared, turn)
    while number < walk[0] * walk[2]:
        queries = matrix(shared.q.tiles, GROUP)
        if HELD:
            queries = queries.load(left_layout(TILE_KV))
            release(shared.q, turn)
        product = start_product(queries, shared, step)
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, masked_count, count = visits_of(plan, walk, item, b, h)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        first_row = (row_tile * shared.q.tiles.shape[0] + GROUP) * GROUP_ROWS
        q = first_row + gl.arange(0, GROUP_ROWS, ROW_LAYOUT)
        entry = entry_at(visits, 0)
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        product = warpgroup_mma_wait(0, deps=[product])
        release(shared.k, step)

        peak = gl.full([GROUP_ROWS], float("-inf"), gl.float32, ROW_LAYOUT)
        exact, _, peak, total = weigh(product, entry, peak, gl.zeros_like(peak), q, tile_site, context, MODS, True)
        weights = gl.convert_layout(exact.to(out.dtype), left_layout(VALUE_DIM))
        state = (step, weights, new_accumulator(VALUE_DIM), peak, total)
        if len(plan) > 1:
            state = visit(state, 1, masked_count, visits, queries, shared, q, site, context, MODS, True)
        state = visit(state, gl.maximum(masked_count, 1), count, visits, queries, shared, q, site, context, MODS, False)
        step, weights, result, peak, total = state
        if not HELD:
            release(shared.q, turn)

        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        factor = finish_rows(stats, first_statistic(sizes, q_rows, len(items) > 1), q, peak, total, site, MODS)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        send_result(shared, out, scale_rows(result, factor), q_rows, first_row, GROUP)
        step += 1
        turn += 1
        number = announced(shared, turn)
    tma_store_wait(0)
