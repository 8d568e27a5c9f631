"""The forward and its tangent in one kernel: six products for each tile. See `common.tangents`."""

import triton
import triton.language as tl

from flexattn.templates.common.dropout import drop_out
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import PADDED_DIM, load_rows, store_rows
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    are_adjacent,
    entry_after,
    entry_at,
    first_statistic,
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
    Tile,
    across,
    down,
    no_scores_yet,
    place_of,
    raise_maximum,
    running_weights,
    steady_terms,
    tile_scores,
)
from flexattn.templates.common.tangents import (
    add_to_mean,
    finish_dual_rows,
    score_tangents,
    tangent_of_products,
    with_term,
)
from flexattn.templates.triton.backward import rounded_for


@triton.jit
def attention_tangent(
    query, key, value, query_tangent, key_tangent, value_tangent, out, out_tangent, stats, stat_tangents, sizes, walk,
    work_list, items, window, context, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    stats, sizes = Statistics(*stats), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), False)
    b, h, top = item.b, item.h, item.row_tile * TILE_Q
    visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_Q, TILE_KV, False)
    site = site_of(sizes, item, b, h)
    q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
    q = down(top, tl.arange(0, TILE_Q))
    terms = steady_terms(q, site, context, MODS, False)
    queries = parts_of(load_rows(query, q_rows, top, TILE_Q, True), PRECISION)
    query_tangents = parts_of(load_rows(query_tangent, q_rows, top, TILE_Q, True), PRECISION)

    row_sum, mean = tl.zeros([TILE_Q], tl.float32), tl.zeros([TILE_Q], tl.float32)
    running = no_scores_yet(tl.zeros([TILE_Q], tl.float32), terms[GAIN], MODS)
    result = tl.zeros([TILE_Q, value[PADDED_DIM]], tl.float32)
    tangent = tl.zeros([TILE_Q, value[PADDED_DIM]], tl.float32)
    entry = entry_at(visits, 0)
    adjacent = are_adjacent(visits, masked_count, count)
    for plain in tl.static_range(2):
        for position in range(masked_count if plain else 0, count if plain else masked_count):
            first = (entry >> 1) * TILE_KV
            rows, tile_site = real_rows(kv_rows, first, context), real_site(site, first, context)
            keys = parts_of(load_rows(key, rows, first, TILE_KV, not plain), PRECISION)
            key_tangents = parts_of(load_rows(key_tangent, rows, first, TILE_KV, not plain), PRECISION)
            values = parts_of(load_rows(value, rows, first, TILE_KV, not plain), PRECISION)
            value_tangents = parts_of(load_rows(value_tangent, rows, first, TILE_KV, not plain), PRECISION)
            product = pair_products(queries, keys, PRECISION, False)
            tile = Tile(terms, place_of(q, across(first, tl.arange(0, TILE_KV)), site, False), q.whole)
            scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, False)
            running, rescale = raise_maximum(tl.max(scores, 1), running, terms[GAIN], MODS)
            weights = running_weights(scores, running, terms[GAIN], MODS)
            dual = with_term(tile, tangent_of_products(queries, keys, query_tangents, key_tangents, PRECISION, False))
            tangents = score_tangents(product, weights, dual, context, MODS, not plain)

            earlier_mean = mean
            row_sum, mean = add_to_mean(row_sum * rescale, mean, weights, tangents)
            result *= rescale[:, None]
            tangent = tangent * rescale[:, None] + result * (earlier_mean - mean)[:, None]
            kept = drop_out(weights, tile.place, site, context, MODS)
            rounded = rounded_for(value, kept, PRECISION)
            moved = rounded_for(value, kept * (tangents - mean[:, None]), PRECISION)
            result = add_product(result, rounded, values, PRECISION)
            tangent = add_product(add_product(tangent, rounded, value_tangents, PRECISION), moved, values, PRECISION)
            entry = entry_after(visits, position, entry, adjacent, plain == 1)

    positions, start = top + tl.arange(0, TILE_Q), first_statistic(sizes, q_rows, is_given(item.record))
    lse_tangent, factor = finish_dual_rows(
        stats, stat_tangents, start, positions, running, row_sum, mean, terms[GAIN], site, context, MODS
    )
    if is_given(stats.sinks):
        tangent += result * (mean - lse_tangent)[:, None]
    store_rows(out, result * factor[:, None], q_rows, top)
    store_rows(out_tangent, tangent * factor[:, None], q_rows, top)
