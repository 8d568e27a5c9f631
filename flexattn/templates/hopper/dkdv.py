"""The Hopper pass for dk and dv with heads wider than 128, either of which fills a compute group's registers.

A block has one narrow tile of keys, which both groups work on: one finds dk and the other dv. Each computes the scores
for itself, so they never wait for each other inside the loop. dq is left to `hopper_dq`.
"""

from flexattn.templates.common.dropout import kept_pairs, only_kept, with_gain
from flexattn.templates.common.schedule import (
    entry_at,
    has_rows,
    key_rows,
    locate,
    reader_of,
    real_site,
    site_of,
)
from flexattn.templates.common.scores import (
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
from flexattn.templates.hopper.backward import load, loop_ends, meet, new_shared, tile_spread, tile_weights
from flexattn.templates.hopper.diagonals import add_diagonals
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    accumulator_layout,
    corner,
    left_layout,
    matrix,
    new_accumulator,
    release,
    slot_of,
    start_product,
    take,
    unforeseen_zero,
    used_columns,
    width_of,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

TILE = GROUP_ROWS


@gluon.jit
def hopper_dkdv(
    query, key, value, grad_out, row_terms, extremes, dk, dv, sizes, walk, plan, items, context,
    DEPTH: gl.constexpr, MODS,
):  # fmt: skip
    if len(items) > 1:
        if not has_rows(gl.program_id(0), items, True):
            return
    shared = new_shared(query, key, value, grad_out, row_terms, 2)
    gl.warp_specialize(
        [
            (compute, (shared, dk, extremes, sizes, walk, plan, items, context, MODS, DEPTH, True)),
            (compute, (shared, dv, extremes, sizes, walk, plan, items, context, MODS, DEPTH, False)),
            (load, (shared, query, key, value, grad_out, row_terms, sizes, walk, plan, items, context)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def visit(
    state, begin, end, visits, shared, own, maxima, site, context, MODS,
    DEPTH: gl.constexpr, FINDS_DK: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE))
    kv, terms = own
    step, result, sums = state
    for position in range(begin, end):
        entry = entry_at(visits, position)
        slot = slot_of(shared.q, step)
        zero = unforeseen_zero(position)
        queries = take(shared.q, step)
        product = start_product(used_columns(matrix(shared.k, zero), DEPTH), queries)
        grads = take(shared.grads, step)
        if FINDS_DK and maxima is None:
            d_weights = start_product((matrix(shared.v, zero),), grads)
        q = across((entry >> 1) * TILE, gl.arange(0, TILE, COLUMN_LAYOUT))
        place = place_of(q, kv, site, True)
        tile = (tile_terms(terms, place, context, MODS, MASKED), place, q[0])
        kept = kept_pairs(place, site, context)
        product = warpgroup_mma_wait(1 if FINDS_DK and maxima is None else 0, deps=[product])

        scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, True)
        weights = tile_weights(scores, shared.lse.index(slot), maxima, entry, tile, MODS)
        if FINDS_DK:
            if maxima is not None:  # until now they had its registers
                d_weights = start_product((matrix(shared.v, zero),), grads)
            factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
            d_weights = warpgroup_mma_wait(0, deps=[d_weights])
            spread = tile_spread(d_weights, shared, slot, maxima, kept, context)
            release(shared.grads, step)
            sums = add_capture_gradients(sums, weights, spread, product, tile, context, MODS, MASKED, add_diagonals)
            result = add_product(
                result, product_gradient(factor, spread, product, tile, context, MODS, MASKED), queries
            )
            release(shared.q, step)
        else:
            release(shared.q, step)
            result = add_product(result, only_kept(weights, kept, context), grads)
            release(shared.grads, step)
        step += 1
    return step, result, sums


@gluon.jit
def add_product(result, left, right):
    rounded = gl.convert_layout(left.to(right.dtype), left_layout(result.shape[1]))
    pending = warpgroup_mma(rounded, right, result, is_async=True)
    return warpgroup_mma_wait(0, deps=[pending, rounded])[0]


@gluon.jit
def compute(
    shared, gradient, extremes, sizes, walk, plan, items, context, MODS, DEPTH: gl.constexpr, FINDS_DK: gl.constexpr
):
    item = locate(gl.program_id(0), sizes, walk, plan, items, True)
    first_key = item[2] * TILE
    kv = down(first_key, gl.arange(0, TILE, gl.SliceLayout(1, accumulator_layout(TILE))))
    step = 0
    result = new_accumulator(width_of(gradient.block_shape))
    for reader in range(sizes[7]):
        b, h = reader_of(sizes, item, reader)
        visits, maxima, ends = loop_ends(extremes, sizes, walk, plan, item, b, h)
        site = real_site(site_of(sizes, item, b, h), first_key, context)
        own, state = (kv, steady_terms(kv, site, context, MODS, True)), (step, result, new_sums(kv, MODS))
        mbarrier.wait(shared.loaded.index(0), 0)
        state = visit(state, 0, ends[0], visits, shared, own, None, site, context, MODS, DEPTH, FINDS_DK, True)
        state = visit(state, *ends[:2], visits, shared, own, maxima, site, context, MODS, DEPTH, FINDS_DK, True)
        state = visit(state, *ends[1:], visits, shared, own, None, site, context, MODS, DEPTH, FINDS_DK, False)
        step, result, sums = state
        if FINDS_DK:
            add_carried(sums, kv, site, context, MODS)

    meet(shared.finished, 0)  # the other group has no more use for the keys and values
    tiles = shared.k if FINDS_DK else shared.v
    matrix(tiles, 0).store((result * context[0] if FINDS_DK else with_gain(result, context)).to(gradient.dtype))
    fence_async_shared()
    place = corner(gradient, key_rows(sizes, item, item[1]), first_key)
    tma_store(gradient, place, tiles.index(0).reshape(gradient.block_shape))
    tma_store_wait(0)
