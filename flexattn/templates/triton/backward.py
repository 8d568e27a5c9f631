"""The portable backward: one pass for dq and one for dk and dv. Neither shares a result, so both are repeatable."""

import triton
import triton.language as tl

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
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
    gradient_factor,
    less_maximum,
    new_sums,
    place_of,
    product_gradient,
    steady_terms,
    tile_scores,
    unless_saturated,
)
from flexattn.templates.common.sequences import ROW_PADDING


@triton.jit
def load_row_term(term, first, q_len, ROWS: tl.constexpr):
    """`first` is added as a scalar: a vector of pointers kept across the loop would spill."""
    rows = tl.arange(0, ROWS)
    if ROWS > ROW_PADDING:
        return tl.load(term + first + rows, mask=rows < q_len - first, other=0.0)
    else:
        return tl.load(term + first + rows)


@triton.jit
def add_diagonals(origin, values, place):
    """Each row is turned by its number, which makes a column of the diagonals that are a whole width apart."""
    ROWS: tl.constexpr = values.shape[0]
    COLUMNS: tl.constexpr = values.shape[1]
    columns = tl.arange(0, COLUMNS)
    sources = tl.arange(0, ROWS)[:, None] + columns[None, :]
    turned = tl.gather(values, sources % COLUMNS, 1)
    corner = origin + (tl.min(tl.min(place.q, 1), 0) - tl.min(tl.min(place.kv, 1), 0))
    for turns in tl.static_range((ROWS + COLUMNS - 2) // COLUMNS + 1):
        total = tl.sum(tl.where(sources // COLUMNS == turns, turned, 0.0), 0)
        total = total.to(origin.dtype.element_ty)
        tl.atomic_add(corner + (columns - turns * COLUMNS), total, mask=total != 0, sem="relaxed")


@triton.jit
def attention_backward_dq(
    query, key, value, grad_out, row_terms, extremes, dq, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), False)
    b, h, row_tile = item.b, item.h, item.row_tile
    visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_Q, TILE_KV, False)
    extreme = has_extremes(extremes, sizes, item, b, h)
    masked_count = tl.where(extreme, count, masked_count)
    site = site_of(sizes, item, b, h)
    q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
    q = down(row_tile * TILE_Q, tl.arange(0, TILE_Q))
    terms = steady_terms(q, site, context, MODS, False)
    queries = load_rows(query, q_rows, row_tile * TILE_Q, TILE_Q, True)
    grads = load_rows(grad_out, q_rows, row_tile * TILE_Q, TILE_Q, True)
    start = first_row_term(sizes, item, b, h)
    lse = load_row_term(row_terms.bases + start, row_tile * TILE_Q, site.q_len, TILE_Q)
    delta = load_row_term(row_terms.deltas + start, row_tile * TILE_Q, site.q_len, TILE_Q)
    if TILE_Q > ROW_PADDING:
        lse = tl.where(row_tile * TILE_Q + tl.arange(0, TILE_Q) < site.q_len, lse, float("inf"))

    result, sums = tl.zeros([TILE_Q, query[PADDED_DIM]], tl.float32), new_sums(q, MODS)
    entry = entry_at(visits, 0)
    adjacent = are_adjacent(visits, masked_count, count)
    for plain in tl.static_range(2):
        for position in range(masked_count if plain else 0, count if plain else masked_count):
            first = (entry >> 1) * TILE_KV
            tile = Tile(terms, place_of(q, across(first, tl.arange(0, TILE_KV)), site, False), q.whole)
            rows, tile_site = real_rows(kv_rows, first, context), real_site(site, first, context)
            keys = load_rows(key, rows, first, TILE_KV, not plain)
            values = load_rows(value, rows, first, TILE_KV, not plain)
            product = tl.dot(queries, tl.trans(keys), input_precision=PRECISION)
            scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, False)
            if not plain:
                if extreme:
                    maxima = load_row_term(extremes.maxima + start, row_tile * TILE_Q, site.q_len, TILE_Q)
                    scores = less_maximum(scores, maxima[:, None], tile)
            weights = exponential(scores, lse[:, None], tile, MODS)
            factor = gradient_factor(product, weights, tile, context, MODS, not plain)
            d_weights = tl.dot(grads, tl.trans(values), input_precision=PRECISION)
            if not plain:
                if extreme:
                    d_weights = unless_saturated(d_weights, lse[:, None])
            dp_less_delta = less_delta(d_weights, delta[:, None], kept_pairs(tile.place, site, context), context)
            sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, not plain, None)
            d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, not plain)
            result = tl.dot(d_product.to(keys.dtype), keys, result, input_precision=PRECISION)
            entry = entry_after(visits, position, entry, adjacent, plain == 1)
    add_carried(sums, q, site, context, MODS)
    empty = lse[:, None] == float("inf")  # such a row has visited a tile, and its output gradient may be NaN
    store_rows(dq, tl.where(empty, 0.0, result * context[SCALE]), q_rows, row_tile * TILE_Q)


@triton.jit
def attention_backward_dkdv(
    query, key, value, grad_out, row_terms, extremes, dk, dv, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    """Tiles are transposed here, keys down the rows, so that the weights are the left operand of each product."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), True)
    kv_rows, first_key = key_rows(sizes, item, item.h), item.row_tile * TILE_KV
    kv = down(first_key, tl.arange(0, TILE_KV))
    keys = load_rows(key, real_rows(kv_rows, first_key, context), first_key, TILE_KV, True)
    values = load_rows(value, real_rows(kv_rows, first_key, context), first_key, TILE_KV, True)

    d_keys = tl.zeros([TILE_KV, key[PADDED_DIM]], tl.float32)
    d_values = tl.zeros([TILE_KV, value[PADDED_DIM]], tl.float32)
    for reader in range(sizes.readers):
        b, h = reader_of(sizes, item, reader)
        visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_KV, TILE_Q, True)
        extreme = has_extremes(extremes, sizes, item, b, h)
        masked_count = tl.where(extreme, count, masked_count)
        site = site_of(sizes, item, b, h)
        # Kept apart: if it placed the captures' gradients, Inductor would take all of `context` to be written.
        tile_site = real_site(site, first_key, context)
        q_rows, start = query_rows(sizes, item, b, h), first_row_term(sizes, item, b, h)
        terms, sums = steady_terms(kv, site, context, MODS, True), new_sums(kv, MODS)
        entry = entry_at(visits, 0)
        adjacent = are_adjacent(visits, masked_count, count)
        for plain in tl.static_range(2):
            for position in range(masked_count if plain else 0, count if plain else masked_count):
                first = (entry >> 1) * TILE_Q
                q = across(first, tl.arange(0, TILE_Q))
                tile = Tile(terms, place_of(q, kv, site, True), q.whole)
                queries = load_rows(query, q_rows, first, TILE_Q, not plain)
                product = tl.dot(keys, tl.trans(queries), input_precision=PRECISION)
                scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, True)
                if not plain:
                    if extreme:
                        maxima = load_row_term(extremes.maxima + start, first, site.q_len, TILE_Q)
                        scores = less_maximum(scores, maxima[None, :], tile)
                lse = load_row_term(row_terms.bases + start, first, site.q_len, TILE_Q)
                weights = exponential(scores, lse[None, :], tile, MODS)
                factor = gradient_factor(product, weights, tile, context, MODS, not plain)
                grads = load_rows(grad_out, q_rows, first, TILE_Q, not plain)
                kept = kept_pairs(tile.place, site, context)
                rounded_weights = only_kept(weights, kept, context).to(grads.dtype)
                d_weights = tl.dot(values, tl.trans(grads), input_precision=PRECISION)
                if not plain:
                    if extreme:
                        d_weights = unless_saturated(d_weights, lse[None, :])
                delta = load_row_term(row_terms.deltas + start, first, site.q_len, TILE_Q)
                dp_less_delta = less_delta(d_weights, delta[None, :], kept, context)
                sums = add_capture_gradients(
                    sums, weights, dp_less_delta, product, tile, context, MODS, not plain, add_diagonals
                )
                d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, not plain)
                # Any earlier, this product would hold the weights' registers through the next one, and spill.
                d_values = tl.dot(rounded_weights, grads, d_values, input_precision=PRECISION)
                d_keys = tl.dot(d_product.to(queries.dtype), queries, d_keys, input_precision=PRECISION)
                entry = entry_after(visits, position, entry, adjacent, plain == 1)
        add_carried(sums, kv, site, context, MODS)
    store_rows(dk, d_keys * context[SCALE], kv_rows, first_key)
    store_rows(dv, with_gain(d_values, context), kv_rows, first_key)
