"""The forward and its tangent in one kernel. See `common.tangents`, and `forward` for how a block works.

A group keeps two results, which leaves no registers to carry a tile's weights into the next turn. So its softmax runs
beside the products for the scores' tangent, and beside the other group's.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.dropout import drop_out
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_statistic,
    item_count,
    key_rows,
    locate,
    query_rows,
    real_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    GAIN,
    Statistics,
    down,
    no_scores_yet,
    raise_maximum,
    running_weights,
    steady_terms,
    tile_scores,
)
from flexattn.templates.common.tangents import add_to_mean, finish_dual_rows, score_tangents, with_term
from flexattn.templates.hopper.drawing import announce_end, announced, draw, stop_drawing, unless_spare
from flexattn.templates.hopper.feeding import STAGES, OwnInputs, fill_own, new_shared, send_result
from flexattn.templates.hopper.products import (
    accumulator_layout,
    as_left,
    columns_of,
    left_layout,
    new_result,
    start_adding,
    start_product,
    used_columns,
)
from flexattn.templates.hopper.ring import (
    CONSUMER_REGISTERS,
    GROUP_ROWS,
    HOISTS_DESCRIPTORS,
    PRODUCER_REGISTERS,
    await_empty,
    await_full,
    corner,
    fill,
    height_of,
    matrix,
    new_tiles,
    opaque,
    release,
    slot_of,
    take,
    unforeseen_zero,
)
from flexattn.templates.hopper.softmax import scale_result, scale_rows
from flexattn.templates.hopper.visiting import OwnQueries, open_tile
from flexattn.triton_private import gl, gluon, tma_load, tma_store_wait, warpgroup_mma, warpgroup_mma_wait


class TangentTiles(NamedTuple):
    """They come and go with their primals, at the same barriers. The queries' are in the place of `Shared.grads`."""

    k: Any
    v: Any


class Sums(NamedTuple):
    """What one key tile leaves for the next."""

    step: Any
    result: Any
    tangent: Any
    running: Any
    row_sum: Any
    mean: Any


@gluon.jit
def hopper_tangent(
    query, key, value, query_tangent, key_tangent, value_tangent, out, out_tangent, stats, stat_tangents, drawn,
    sizes, walk, work_list, items, window, context,
    GROUPS: gl.constexpr, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, MODS,
):  # fmt: skip
    own, keys, values = OwnInputs(query, query_tangent), (key, key_tangent), (value, value_tangent)
    sizes, schedule = Sizes(*sizes), Schedule(Walk(*walk), work_list, Items(*items), window)
    shared, duals = (
        new_shared(own, key, value, out, GROUPS),
        TangentTiles(new_tiles(key, STAGES), new_tiles(value, STAGES)),
    )
    results = (out, out_tangent, Statistics(*stats), stat_tangents)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consumer, (shared, duals, results, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, 0)),
                (producer, (shared, duals, own, keys, values, drawn, sizes, schedule, context)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, duals, results, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, 0)),
                (consumer, (shared, duals, results, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, 1)),
                (producer, (shared, duals, own, keys, values, drawn, sizes, schedule, context)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.jit
def fill_with_tangent(ring, tangent_tiles, step, descriptors, rows, first):
    primal, tangent = descriptors
    fill(ring, step, primal, rows, first, tangent.block_type.nbytes)
    slot = slot_of(ring, step)
    tma_load(tangent, corner(tangent, rows, first), ring.full.index(slot), tangent_tiles.index(slot))


@gluon.jit
def producer(shared, duals, own, keys, values, drawn, sizes, schedule, context):
    TILE_Q: gl.constexpr = shared.results.shape[0] * GROUP_ROWS
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    number, turn, step = unless_spare(schedule, gl.program_id(0), False), 0, 0
    while number < item_count(schedule):
        item = locate(schedule, sizes, number, False)
        visits, _, count = visits_of(schedule, sizes, item, item.b, item.h, TILE_Q, TILE_KV, False)
        q_rows, kv_rows = query_rows(sizes, item, item.b, item.h), key_rows(sizes, item, item.h // sizes.group)
        for position in range(count):
            first = (entry_at(visits, position) >> 1) * TILE_KV
            rows = real_rows(kv_rows, first, context)
            fill_with_tangent(shared.k, duals.k, step, keys, rows, first)
            if position == 0:  # the last item's queries are in use for a turn longer than those keys' place was
                fill_own(shared, own, q_rows, item.row_tile, turn, number)
            fill_with_tangent(shared.v, duals.v, step, values, rows, first)
            step += 1
        number = draw(drawn, schedule, False)
        turn += 1
    await_empty(shared.q, turn)
    announce_end(shared.q, shared.notices, turn, number)
    stop_drawing(drawn, schedule)


@gluon.jit
def start_tangent_of_product(queries, keys, query_tangents, key_tangents):
    product, right = start_product(query_tangents, keys), used_columns(key_tangents, columns_of(queries))
    for number in gl.static_range(len(queries)):
        product = warpgroup_mma(queries[number], right[number].permute((1, 0)), product, is_async=True)
    return product


@gluon.jit
def add_values(result, tangent, weights, moved, values, value_tangents):
    """`moved` are the weights' tangents."""
    pending = start_adding(result, weights, values)
    first, right = start_adding(tangent, weights, value_tangents), used_columns(values, columns_of(result))
    for number in gl.static_range(len(result)):
        own = gl.convert_layout(moved, left_layout(result[number].shape[1]), assert_trivial=True)
        pending += (warpgroup_mma(own, right[number], first[number], is_async=True),)
    done = warpgroup_mma_wait(0, deps=pending + (weights, moved))
    return done[: len(result)], done[len(result) : len(pending)]


@gluon.jit
def plus_multiple(tangent, result, factor):
    slices = ()
    for number in gl.static_range(len(result)):
        slices += (tangent[number] + scale_rows(result[number], factor),)
    return slices


@gluon.jit
def visit(
    sums, begin, end, visits, shared, duals, own, site, context, MODS,
    KEY_DIM: gl.constexpr, GROUP: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    step, result, tangent, running, row_sum, mean = sums
    for position in range(begin, end):
        entry, place, slot = entry_at(visits, position), GROUP + unforeseen_zero(position), slot_of(shared.k, step)
        queries, keys = used_columns(matrix(shared.q.tiles, place), KEY_DIM), take(shared.k, step)
        product = start_product(queries, keys)
        query_tangents = used_columns(matrix(shared.grads, place), KEY_DIM)
        product_tangent = start_tangent_of_product(queries, keys, query_tangents, matrix(duals.k, slot))
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        tile = open_tile(entry, own, site, context, MODS, TILE_KV, MASKED)
        product = warpgroup_mma_wait(2 * len(queries), deps=[product])

        scores = tile_scores(product, tile, entry, tile_site, context, MODS, MASKED, False)
        running, rescale = raise_maximum(gl.max(scores, 1), running, own.terms[GAIN], MODS)
        weights = running_weights(scores, running, own.terms[GAIN], MODS)
        result, tangent = scale_result(result, rescale), scale_result(tangent, rescale)
        dual = with_term(tile, warpgroup_mma_wait(0, deps=[product_tangent]))
        release(shared.k, step)

        tangents, earlier_mean = score_tangents(product, weights, dual, context, MODS, MASKED), mean
        row_sum, mean = add_to_mean(row_sum * rescale, mean, weights, tangents)
        tangent = plus_multiple(tangent, result, earlier_mean - mean)
        kept = drop_out(weights, tile.place, site, context, MODS)
        moved = as_left((kept * (tangents - mean[:, None])).to(keys.dtype), result)
        await_full(shared.v, step)
        if HOISTS_DESCRIPTORS and TILE_KV > GROUP_ROWS:  # wide tiles of scores leave them no registers
            slot = opaque(slot)
        values, value_tangents = matrix(shared.v.tiles, slot), matrix(duals.v, slot)
        rounded = as_left(kept.to(keys.dtype), result)
        result, tangent = add_values(result, tangent, rounded, moved, values, value_tangents)
        release(shared.v, step)
        step += 1
    return Sums(step, result, tangent, running, row_sum, mean)


@gluon.jit
def consumer(
    shared, duals, results, sizes, schedule, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    GROUPS: gl.constexpr = shared.results.shape[0]
    turn, step = 0, 0
    number = announced(shared.q, shared.notices, turn)
    while number < item_count(schedule):
        item = locate(schedule, sizes, number, False)
        b, h, first_row = item.b, item.h, (item.row_tile * GROUPS + GROUP) * GROUP_ROWS
        visits, masked, count = visits_of(schedule, sizes, item, b, h, GROUPS * GROUP_ROWS, TILE_KV, False)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, accumulator_layout(TILE_KV)))
        q, zeros = down(first_row, rows), gl.full_like(rows, 0, dtype=gl.float32)
        own = OwnQueries(q, steady_terms(q, site, context, MODS, False), q.whole)

        running = no_scores_yet(zeros, own.terms[GAIN], MODS)
        sums = Sums(step, new_result(VALUE_DIM), new_result(VALUE_DIM), running, zeros, zeros)
        sums = visit(sums, 0, masked, visits, shared, duals, own, site, context, MODS, KEY_DIM, GROUP, True)
        sums = visit(sums, masked, count, visits, shared, duals, own, site, context, MODS, KEY_DIM, GROUP, False)
        step, result, tangent, running, row_sum, mean = sums
        release(shared.q, turn)

        out, out_tangent, stats, stat_tangents = results
        first = first_statistic(sizes, q_rows, is_given(item.record))
        lse_tangent, factor = finish_dual_rows(
            stats, stat_tangents, first, first_row + rows, running, row_sum, mean, own.terms[GAIN], site, context, MODS
        )
        if is_given(stats.sinks):
            tangent = plus_multiple(tangent, result, mean - lse_tangent)
        send_result(shared, out, scale_result(result, factor), q_rows, first_row, turn, GROUP)
        send_result(shared, out_tangent, scale_result(tangent, factor), q_rows, first_row, turn, GROUP)
        turn += 1
        number = announced(shared.q, shared.notices, turn)
    tma_store_wait(0)
