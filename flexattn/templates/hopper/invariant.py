"""The forward's consumer under `batch_invariant`, with the decoding kernel's bits: see `common.invariance`.

No registers are left for the result of a row's earlier chunks. It waits in `EARLIER`, a tile of float32 for each group
of each block, which stays in the L2 cache. A thread reads there only what it wrote itself. To begin a chunk's softmax
during the last product of the one before gains nothing.
"""

from flexattn.templates.common.invariance import chunk_of, first_tile_of, merge_factors, weighted_sum, whole_sums
from flexattn.templates.common.pages import head_scale
from flexattn.templates.common.schedule import (
    entry_at,
    first_statistic,
    item_count,
    locate,
    query_rows,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import GAIN, Positions, finish_rows, row_maximum, steady_terms
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.feeding import own_place, release_queries, send_result
from flexattn.templates.hopper.products import (
    accumulator_layout,
    await_sum,
    columns_of,
    start_adding,
    start_product,
    used_columns,
)
from flexattn.templates.hopper.ring import GROUP_ROWS, NARROW_VALUES, height_of, matrix, release, take
from flexattn.templates.hopper.runs import order_of, run_at
from flexattn.templates.hopper.softmax import for_rows, scale_result, unpacked
from flexattn.templates.hopper.visiting import (
    EARLIER,
    V_SCALES,
    OwnQueries,
    first_visit,
    hold,
    is_packed,
    of_cache,
    visit,
)
from flexattn.triton_private import gl, gluon


@gluon.jit
def attend_by_chunks(
    shared, out, stats, sizes, schedule, context, extras, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    GROUPS: gl.constexpr = shared.results.shape[0]
    HELD: gl.constexpr = shared.q.full.shape[0] == 1 and VALUE_DIM <= NARROW_VALUES
    ROWS: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TILE_KV))
    turn = 0
    step = 0
    number = announced(shared.q, shared.notices, turn)
    while number < item_count(schedule):
        queries = used_columns(matrix(shared.q.tiles, own_place(shared, turn, GROUP)), KEY_DIM)
        if HELD:
            queries = hold(queries, shared, turn)
        item = locate(schedule, sizes, number, False)
        b, h, first_row = item.b, item.h, (item.row_tile * GROUPS + GROUP) * GROUP_ROWS
        order = order_of(*visits_of(schedule, sizes, item, b, h, GROUPS * GROUP_ROWS, TILE_KV, False))
        site, rows = site_of(sizes, item, b, h), first_row + gl.arange(0, GROUP_ROWS, ROWS)
        q = Positions(rows[:, None], rows[:, None], gl.zeros_like(rows)[:, None])  # as the decoding kernel has them
        own = OwnQueries(q, steady_terms(q, site, context, MODS, False), q.whole, *of_cache(extras, site, sizes))
        maximum, row_sum = (
            gl.full([GROUP_ROWS], float("-inf"), gl.float32, ROWS),
            gl.zeros([GROUP_ROWS], gl.float32, ROWS),
        )
        position = 0
        while position < order.count:
            is_first = position == 0
            state, position = take_chunk(
                step, position, order, queries, shared, own, site, context, MODS, VALUE_DIM, GROUP
            )
            step, words, result, running, sums = state
            if not HELD:
                if position == order.count:
                    release_queries(shared, turn)
            weights = unpacked(words, out.dtype, result[0].shape[1])
            pending = start_adding(result, weights, take(shared.v, step))
            places = places_in(extras[EARLIER][0], result, GROUPS, GROUP)
            before = load_earlier(places, is_first)
            own_sum = gl.convert_layout(whole_sums(sums), ROWS, assert_trivial=True)
            own_maximum, factor = row_maximum(running, own_sum, own.terms[GAIN], MODS)
            maximum, first, second = merge_factors(maximum, own_maximum)
            row_sum = weighted_sum(row_sum, first, own_sum * factor, second)
            factor = (factor + gl.zeros_like(row_sum)) * head_scale(extras[V_SCALES], h // sizes.group)
            result = await_sum(pending, weights, 0)
            release(shared.v, step)
            if is_first:  # the same bits in a third of the steps
                result = first_result(result, factor)
            else:
                result = merged_result(before, first, scale_result(result, factor), second)
            step += 1
            if position < order.count:
                for part in gl.static_range(len(result)):
                    gl.store(places[part], result[part])
            else:
                q_rows = query_rows(sizes, item, b, h)
                share = finish_rows(stats, first_statistic(sizes, q_rows, is_packed(out)), rows, maximum, row_sum, site)
                send_result(shared, out, scale_result(result, share), q_rows, first_row, turn, GROUP)
        turn += 1
        number = announced(shared.q, shared.notices, turn)


@gluon.jit
def take_chunk(
    step, position, order, queries, shared, own, site, context, MODS, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr
):
    """From its first visible tile. Returns the `Pipeline`, and the next chunk's position."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    product, visits = start_product(queries, take(shared.k, step)), order.visits
    entry = entry_at(visits, position)
    end_tile = first_tile_of(chunk_of(entry >> 1, TILE_KV) + 1, TILE_KV)
    start = position + 1
    middle, end = run_at(order, start, end_tile, site, context, TILE_KV)
    state = first_visit(product, step, entry, shared, own, site, context, MODS, VALUE_DIM, True)
    while start < end:
        state = visit(state, start, middle, visits, queries, shared, own, site, context, MODS, GROUP, True, True)
        state = visit(state, middle, end, visits, queries, shared, own, site, context, MODS, GROUP, False, True)
        start = end
        middle, end = run_at(order, start, end_tile, site, context, TILE_KV)
    return state, start


@gluon.jit
def places_in(earlier, result, GROUPS: gl.constexpr, GROUP: gl.constexpr):
    """For each slice of a result. A warp's pairs of elements are adjacent."""
    places, start = (), earlier + (gl.program_id(0) * GROUPS + GROUP) * (GROUP_ROWS * columns_of(result))
    for part in gl.static_range(len(result)):
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, result[part].type.layout))[:, None]
        columns = gl.arange(0, result[part].shape[1], gl.SliceLayout(0, result[part].type.layout))[None, :]
        places += (start + rows * 8 + (columns // 8 * (8 * GROUP_ROWS) + columns % 8),)
        start += GROUP_ROWS * result[part].shape[1]
    return places


@gluon.jit
def load_earlier(places, is_first):
    slices = ()
    for part in gl.static_range(len(places)):
        slices += (gl.load(places[part], mask=not is_first, other=0.0),)
    return slices


@gluon.jit
def merged_result(earlier, first, later, second):
    slices = ()
    for part in gl.static_range(len(later)):
        slices += (
            weighted_sum(earlier[part], for_rows(first, later[part]), later[part], for_rows(second, later[part])),
        )
    return slices


@gluon.jit
def first_result(result, factor):
    slices = ()
    for part in gl.static_range(len(result)):
        slices += (gl.fma(result[part], for_rows(factor, result[part]), 0.0),)
    return slices
