"""The portable backward: one pass for dq and one for dk and dv. Neither shares a result, so both are repeatable."""

import triton
import triton.language as tl

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.reductions import add_columns, add_diagonals, add_few, sum_groups
from flexattn.templates.common.rows import PADDED_DIM, POINTER, load_rows, store_rows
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
    SCORE,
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
def rounded_for(tensor, tile, PRECISION: tl.constexpr):
    """As the operand of a product with that tensor's rows."""
    return parts_of(tile.to(tensor[POINTER].dtype.element_ty), PRECISION)


@triton.jit
def store_dq(dq, result, lse, rows, top, context):
    """An empty row has visited a tile too, and its output gradient may be NaN."""
    store_rows(dq, tl.where(lse[:, None] == float("inf"), 0.0, result * context[SCALE]), rows, top)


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
    if is_given(extremes.flags) and MODS[SCORE] is not None and query[PADDED_DIM] <= 64:
        extreme = True  # it changes no other row. The branches would take the registers of a processor's third program.
    site = site_of(sizes, item, b, h)
    q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
    q = down(row_tile * TILE_Q, tl.arange(0, TILE_Q))
    terms = steady_terms(q, site, context, MODS, False)
    queries = parts_of(load_rows(query, q_rows, row_tile * TILE_Q, TILE_Q, True), PRECISION)
    grads = parts_of(load_rows(grad_out, q_rows, row_tile * TILE_Q, TILE_Q, True), PRECISION)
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
            keys = parts_of(load_rows(key, rows, first, TILE_KV, not plain), PRECISION)
            values = parts_of(load_rows(value, rows, first, TILE_KV, not plain), PRECISION)
            product = pair_products(queries, keys, PRECISION, False)
            scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, False)
            if not plain:
                if extreme:
                    maxima = load_row_term(extremes.maxima + start, row_tile * TILE_Q, site.q_len, TILE_Q)
                    scores = less_maximum(scores, maxima[:, None], tile)
            weights = exponential(scores, lse[:, None], tile, MODS)
            factor = gradient_factor(product, weights, tile, context, MODS, not plain)
            d_weights = pair_products(grads, values, PRECISION, False)
            if not plain:
                if extreme:
                    d_weights = unless_saturated(d_weights, lse[:, None])
            dp_less_delta = less_delta(d_weights, delta[:, None], kept_pairs(tile.place, site, context), context)
            sums = add_capture_gradients(
                sums, weights, dp_less_delta, product, tile, context, MODS, not plain, (None, None, None, sum_groups)
            )
            d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, not plain)
            result = add_product(result, rounded_for(key, d_product, PRECISION), keys, PRECISION)
            entry = entry_after(visits, position, entry, adjacent, plain == 1)
    add_carried(sums, place_of(q, q, site, True), context, MODS, None)
    store_dq(dq, result, lse, q_rows, row_tile * TILE_Q, context)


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
    keys = parts_of(load_rows(key, real_rows(kv_rows, first_key, context), first_key, TILE_KV, True), PRECISION)
    values = parts_of(load_rows(value, real_rows(kv_rows, first_key, context), first_key, TILE_KV, True), PRECISION)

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
                queries = parts_of(load_rows(query, q_rows, first, TILE_Q, not plain), PRECISION)
                product = pair_products(keys, queries, PRECISION, True)
                scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, True)
                if not plain:
                    if extreme:
                        maxima = load_row_term(extremes.maxima + start, first, site.q_len, TILE_Q)
                        scores = less_maximum(scores, maxima[None, :], tile)
                lse = load_row_term(row_terms.bases + start, first, site.q_len, TILE_Q)
                weights = exponential(scores, lse[None, :], tile, MODS)
                factor = gradient_factor(product, weights, tile, context, MODS, not plain)
                grads = parts_of(load_rows(grad_out, q_rows, first, TILE_Q, not plain), PRECISION)
                kept = kept_pairs(tile.place, site, context)
                rounded_weights = rounded_for(grad_out, only_kept(weights, kept, context), PRECISION)
                d_weights = pair_products(values, grads, PRECISION, True)
                delta = load_row_term(row_terms.deltas + start, first, site.q_len, TILE_Q)
                dp_less_delta = less_delta(d_weights, delta[None, :], kept, context)
                if not plain:
                    if extreme:  # kept until now, the terms would spill. The compiler cannot tell that the shift is 0.
                        again = first + (position >> 30)
                        bases = load_row_term(row_terms.bases + start, again, site.q_len, TILE_Q)[None, :]
                        deltas = load_row_term(row_terms.deltas + start, again, site.q_len, TILE_Q)[None, :]
                        dp_less_delta = tl.where(bases == 0, -deltas, dp_less_delta)  # as `unless_saturated` has it
                sums = add_capture_gradients(
                    sums, weights, dp_less_delta, product, tile, context, MODS, not plain,
                    (add_few, add_diagonals, add_columns),
                )  # fmt: skip
                d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, not plain)
                # Any earlier, this product would hold the weights' registers through the next one, and spill.
                d_values = add_product(d_values, rounded_weights, grads, PRECISION)
                d_keys = add_product(d_keys, rounded_for(query, d_product, PRECISION), queries, PRECISION)
                entry = entry_after(visits, position, entry, adjacent, plain == 1)
        add_carried(sums, place_of(kv, kv, site, True), context, MODS, None)
    store_rows(dk, d_keys * context[SCALE], kv_rows, first_key)
    store_rows(dv, with_gain(d_values, context), kv_rows, first_key)
