"""The tangent of the portable backward, in the same two passes. See `common.tangents`.

`row_terms` are the backward's. `row_tangents` point to lse's tangent, and to each padded row's delta'.
"""

import triton
import triton.language as tl

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, only_kept, with_gain
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.reductions import add_columns, add_diagonals, add_few
from flexattn.templates.common.rows import PADDED_DIM, load_rows, store_rows
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    are_adjacent,
    entry_after,
    entry_at,
    first_row_term,
    first_statistic,
    has_extremes,
    key_rows,
    locate,
    query_rows,
    reader_of,
    real_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    Extremes,
    RowTerms,
    Tile,
    across,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    less_maximum,
    new_sums,
    place_of,
    steady_terms,
    tile_scores,
)
from flexattn.templates.common.tangents import (
    DualRowTerms,
    product_gradients,
    score_gradients,
    score_tangents,
    tangent_of_products,
    with_term,
)
from flexattn.templates.triton.backward import load_row_term, rounded_for, store_dq


@triton.jit
def load_dual_terms(row_terms, row_tangents, starts, first, q_len, ROWS: tl.constexpr, KEY_ROWS: tl.constexpr):
    """`starts` are the head's place among the padded rows, and among the statistics."""
    rows = tl.arange(0, ROWS)
    base = load_row_term(row_terms.bases + starts[0], first, q_len, ROWS)
    delta = load_row_term(row_terms.deltas + starts[0], first, q_len, ROWS)
    mean = tl.load(row_tangents[0] + starts[1] + first + rows, mask=rows < q_len - first, other=0.0)
    moved = load_row_term(row_tangents[1] + starts[0], first, q_len, ROWS)
    if KEY_ROWS:
        return DualRowTerms(base[None, :], delta[None, :], mean[None, :], moved[None, :])
    else:
        base = tl.where(rows < q_len - first, base, float("inf"))
        return DualRowTerms(base[:, None], delta[:, None], mean[:, None], moved[:, None])


@triton.jit
def attention_hessian_dq(
    query, key, value, query_tangent, key_tangent, value_tangent, grad_out, row_terms, row_tangents, extremes, dq,
    sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), False)
    b, h, top = item.b, item.h, item.row_tile * TILE_Q
    visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_Q, TILE_KV, False)
    extreme = has_extremes(extremes, sizes, item, b, h)
    masked_count = tl.where(extreme, count, masked_count)
    site = site_of(sizes, item, b, h)
    q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
    q = down(top, tl.arange(0, TILE_Q))
    terms = steady_terms(q, site, context, MODS, False)
    queries = parts_of(load_rows(query, q_rows, top, TILE_Q, True), PRECISION)
    query_tangents = parts_of(load_rows(query_tangent, q_rows, top, TILE_Q, True), PRECISION)
    grads = parts_of(load_rows(grad_out, q_rows, top, TILE_Q, True), PRECISION)
    starts = (first_row_term(sizes, item, b, h), first_statistic(sizes, q_rows, is_given(item.record)))
    of_rows = load_dual_terms(row_terms, row_tangents, starts, top, site.q_len, TILE_Q, False)

    result, sums = tl.zeros([TILE_Q, query[PADDED_DIM]], tl.float32), new_sums(q, MODS)
    entry = entry_at(visits, 0)
    adjacent = are_adjacent(visits, masked_count, count)
    for plain in tl.static_range(2):
        for position in range(masked_count if plain else 0, count if plain else masked_count):
            first = (entry >> 1) * TILE_KV
            tile = Tile(terms, place_of(q, across(first, tl.arange(0, TILE_KV)), site, False), q.whole)
            rows, tile_site = real_rows(kv_rows, first, context), real_site(site, first, context)
            keys = parts_of(load_rows(key, rows, first, TILE_KV, not plain), PRECISION)
            key_tangents = parts_of(load_rows(key_tangent, rows, first, TILE_KV, not plain), PRECISION)
            values = parts_of(load_rows(value, rows, first, TILE_KV, not plain), PRECISION)
            value_tangents = parts_of(load_rows(value_tangent, rows, first, TILE_KV, not plain), PRECISION)
            product = pair_products(queries, keys, PRECISION, False)
            scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, False)
            if not plain:
                if extreme:
                    maxima = load_row_term(extremes.maxima + starts[0], top, site.q_len, TILE_Q)
                    scores = less_maximum(scores, maxima[:, None], tile)
            weights = exponential(scores, of_rows.base, tile, MODS)
            dual = with_term(tile, tangent_of_products(queries, keys, query_tangents, key_tangents, PRECISION, False))
            first_order, second_order, _ = score_gradients(
                pair_products(grads, values, PRECISION, False), pair_products(grads, value_tangents, PRECISION, False),
                score_tangents(product, weights, dual, context, MODS, not plain), of_rows,
                kept_pairs(tile.place, site, context), context, not plain,
            )  # fmt: skip
            both = with_term(dual, weights * first_order)
            sums = add_capture_gradients(sums, weights, second_order, product, both, context, MODS, not plain, None)
            d_product, moved = product_gradients(
                weights * second_order, product, weights, both, context, MODS, not plain
            )
            result = add_product(result, rounded_for(key, moved, PRECISION), keys, PRECISION)
            result = add_product(result, rounded_for(key, d_product, PRECISION), key_tangents, PRECISION)
            entry = entry_after(visits, position, entry, adjacent, plain == 1)
    add_carried(sums, place_of(q, q, site, True), context, MODS, None)
    store_dq(dq, result, load_row_term(row_terms.bases + starts[0], top, site.q_len, TILE_Q), q_rows, top, context)


@triton.jit
def attention_hessian_dkdv(
    query, key, value, query_tangent, key_tangent, value_tangent, grad_out, row_terms, row_tangents, extremes, dk, dv,
    sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), True)
    kv_rows, first_key = key_rows(sizes, item, item.h), item.row_tile * TILE_KV
    kv, own = down(first_key, tl.arange(0, TILE_KV)), real_rows(kv_rows, first_key, context)
    keys = parts_of(load_rows(key, own, first_key, TILE_KV, True), PRECISION)
    key_tangents = parts_of(load_rows(key_tangent, own, first_key, TILE_KV, True), PRECISION)
    values = parts_of(load_rows(value, own, first_key, TILE_KV, True), PRECISION)
    value_tangents = parts_of(load_rows(value_tangent, own, first_key, TILE_KV, True), PRECISION)

    d_keys = tl.zeros([TILE_KV, key[PADDED_DIM]], tl.float32)
    d_values = tl.zeros([TILE_KV, value[PADDED_DIM]], tl.float32)
    for reader in range(sizes.readers):
        b, h = reader_of(sizes, item, reader)
        visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_KV, TILE_Q, True)
        extreme = has_extremes(extremes, sizes, item, b, h)
        masked_count = tl.where(extreme, count, masked_count)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        tile_site = real_site(site, first_key, context)
        starts = (first_row_term(sizes, item, b, h), first_statistic(sizes, q_rows, is_given(item.record)))
        terms, sums = steady_terms(kv, site, context, MODS, True), new_sums(kv, MODS)
        entry = entry_at(visits, 0)
        adjacent = are_adjacent(visits, masked_count, count)
        for plain in tl.static_range(2):
            for position in range(masked_count if plain else 0, count if plain else masked_count):
                first = (entry >> 1) * TILE_Q
                q = across(first, tl.arange(0, TILE_Q))
                tile = Tile(terms, place_of(q, kv, site, True), q.whole)
                queries = parts_of(load_rows(query, q_rows, first, TILE_Q, not plain), PRECISION)
                query_tangents = parts_of(load_rows(query_tangent, q_rows, first, TILE_Q, not plain), PRECISION)
                grads = parts_of(load_rows(grad_out, q_rows, first, TILE_Q, not plain), PRECISION)
                of_rows = load_dual_terms(row_terms, row_tangents, starts, first, site.q_len, TILE_Q, True)
                product = pair_products(keys, queries, PRECISION, True)
                scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, True)
                if not plain:
                    if extreme:
                        maxima = load_row_term(extremes.maxima + starts[0], first, site.q_len, TILE_Q)
                        scores = less_maximum(scores, maxima[None, :], tile)
                weights, kept = exponential(scores, of_rows.base, tile, MODS), kept_pairs(tile.place, site, context)
                dual = with_term(
                    tile, tangent_of_products(keys, queries, key_tangents, query_tangents, PRECISION, True)
                )
                first_order, second_order, centred = score_gradients(
                    pair_products(values, grads, PRECISION, True),
                    pair_products(value_tangents, grads, PRECISION, True),
                    score_tangents(product, weights, dual, context, MODS, not plain), of_rows, kept, context, not plain,
                )  # fmt: skip
                both = with_term(dual, weights * first_order)
                sums = add_capture_gradients(
                    sums, weights, second_order, product, both, context, MODS, not plain,
                    (add_few, add_diagonals, add_columns),
                )  # fmt: skip
                d_product, moved = product_gradients(
                    weights * second_order, product, weights, both, context, MODS, not plain
                )
                weight_tangents = rounded_for(grad_out, only_kept(weights * centred, kept, context), PRECISION)
                d_values = add_product(d_values, weight_tangents, grads, PRECISION)
                d_keys = add_product(d_keys, rounded_for(query, moved, PRECISION), queries, PRECISION)
                d_keys = add_product(d_keys, rounded_for(query, d_product, PRECISION), query_tangents, PRECISION)
                entry = entry_after(visits, position, entry, adjacent, plain == 1)
        add_carried(sums, place_of(kv, kv, site, True), context, MODS, None)
    store_rows(dk, d_keys * context[SCALE], kv_rows, first_key)
    store_rows(dv, with_gain(d_values, context), kv_rows, first_key)
