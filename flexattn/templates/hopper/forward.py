"""The Hopper forward. Each block stays resident: its loader warp draws work items and feeds the compute groups."""

from typing import Any, NamedTuple

from flexattn.templates.common.schedule import (
    entry_at,
    first_statistic,
    has_rows,
    key_rows,
    locate,
    query_rows,
    real_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import finish_rows, softmax_step, tile_scores
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    Ring,
    accumulator_layout,
    await_filled,
    await_free,
    corner,
    fill,
    height_of,
    matrix,
    new_accumulator,
    new_barriers,
    new_ring,
    new_tiles,
    release,
    take,
    width_of,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

STAGES = gl.constexpr(2)


class Shared(NamedTuple):
    q: Any  # a ring of one stage, which holds a tile for each group
    item: Any  # the number of the work item that those queries belong to
    k: Any
    v: Any
    results: Any  # a tile for each group


@gluon.jit
def hopper_forward(query, key, value, out, stats, drawn, sizes, walk, plan, items, context, GROUPS: gl.constexpr, MODS):
    """`drawn` is a zeroed counter of the items taken, beyond each block's first."""
    shared = Shared(
        Ring(new_tiles(query, GROUPS), new_barriers(1, 1), new_barriers(1, GROUPS)),
        gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_ring(key, STAGES, GROUPS),
        new_ring(value, STAGES, GROUPS),
        new_tiles(out, GROUPS),
    )
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 0)),
                (load, (shared, query, key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 0)),
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, 1)),
                (load, (shared, query, key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [4, 1],
            [COMPUTE_REGISTERS, LOADER_REGISTERS],
        )


@gluon.jit
def announce(shared, turn, number):
    await_free(shared.q, turn)
    shared.item.store(gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))


@gluon.jit
def announced(shared, turn):
    await_filled(shared.q, turn)
    return gl.max(shared.item.load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def unless_spare(number, walk, items):
    """A packed batch's spare items count as past the end."""
    if len(items) > 1:
        number = gl.where(has_rows(number, items, False), number, walk[0] * walk[2])
    return number


@gluon.jit
def load(shared, query, key, value, drawn, sizes, walk, plan, items, context):
    TILE_KV: gl.constexpr = height_of(key.block_shape)
    GROUPS: gl.constexpr = shared.q.tiles.shape[0]
    queries_filled = shared.q.filled.index(0)
    number = unless_spare(gl.program_id(0), walk, items)
    turn = 0
    step = 0
    while number < walk[0] * walk[2]:
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, _, count = visits_of(plan, walk, item, b, h)
        q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes[5])
        first = (entry_at(visits, 0) >> 1) * TILE_KV
        rows = real_rows(kv_rows, first, context)
        fill(shared.k, step, key, rows, first)
        announce(shared, turn, number)
        mbarrier.expect(queries_filled, GROUPS * query.block_type.nbytes)
        for group in gl.static_range(GROUPS):
            row = (row_tile * GROUPS + group) * GROUP_ROWS
            tma_load(query, corner(query, q_rows, row), queries_filled, shared.q.tiles.index(group))
        # Keys run one tile ahead of values, as they are used.
        for position in range(1, count):
            following = (entry_at(visits, position) >> 1) * TILE_KV
            following_rows = real_rows(kv_rows, following, context)
            fill(shared.k, step + 1, key, following_rows, following)
            fill(shared.v, step, value, rows, first)
            first, rows = following, following_rows
            step += 1
        fill(shared.v, step, value, rows, first)
        number = unless_spare(gl.num_programs(0) + gl.atomic_add(drawn, 1, sem="relaxed"), walk, items)
        step += 1
        turn += 1
    announce(shared, turn, number)
    mbarrier.arrive(queries_filled)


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
    queries = matrix(shared.q.tiles, GROUP)
    turn = 0
    step = 0
    number = announced(shared, turn)
    while number < walk[0] * walk[2]:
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
        weights = gl.convert_layout(exact.to(out.dtype), gl.DotOperandLayout(0, accumulator_layout(VALUE_DIM), 2))
        state = (step, weights, new_accumulator(VALUE_DIM), peak, total)
        if len(plan) > 1:
            state = visit(state, 1, masked_count, visits, queries, shared, q, site, context, MODS, True)
        state = visit(state, gl.maximum(masked_count, 1), count, visits, queries, shared, q, site, context, MODS, False)
        step, weights, result, peak, total = state
        release(shared.q, turn)

        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        factor = finish_rows(stats, first_statistic(sizes, q_rows, len(items) > 1), q, peak, total, site, MODS)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        tma_store_wait(0)  # the last item's result has left its buffer
        matrix(shared.results, GROUP).store(scale_rows(result, factor).to(out.dtype))
        fence_async_shared()
        tma_store(out, corner(out, q_rows, first_row), shared.results.index(GROUP))
        step += 1
        turn += 1
        number = announced(shared, turn)
    tma_store_wait(0)
