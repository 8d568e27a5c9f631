"""The pass for the gradients of biases that the batch shares. It follows either backend's backward.

A program has one tile of queries of one head, and a run of batch entries. For each tile of keys it walks that run,
finds the scores' gradients again, and sums them in registers.
"""

import triton
import triton.language as tl

from flexattn.templates.common.dropout import kept_pairs, less_delta
from flexattn.templates.common.products import pair_products, parts_of
from flexattn.templates.common.reductions import add_few
from flexattn.templates.common.rows import load_rows
from flexattn.templates.common.schedule import (
    Item,
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_row_term,
    has_extremes,
    key_rows,
    locate,
    query_rows,
    real_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    CARRIED,
    Extremes,
    RowTerms,
    Tile,
    across,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    less_maximum,
    place_of,
    steady_terms,
    tile_scores,
    unless_saturated,
)
from flexattn.templates.triton.backward import load_row_term


@triton.jit
def attention_backward_over_batch(
    query, key, value, grad_out, row_terms, extremes, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    """The `walk` counts runs where it would count batch entries."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    run = locate(schedule, sizes, tl.program_id(0), False)
    h, top, length = run.h, run.row_tile * TILE_Q, tl.cdiv(sizes.batch, schedule.walk.slices // sizes.heads)
    visits, _masked, count = visits_of(schedule, sizes, run, run.b, h, TILE_Q, TILE_KV, False)
    q = down(top, tl.arange(0, TILE_Q))
    for position in range(count):
        entry = entry_at(visits, position)
        first = (entry >> 1) * TILE_KV
        kv, sums = across(first, tl.arange(0, TILE_KV)), ()
        for _ in tl.static_range(MODS[CARRIED]):
            sums += (tl.zeros([TILE_Q, TILE_KV], tl.float32),)
        for number in range(tl.minimum(length, sizes.batch - run.b * length)):
            b = run.b * length + number
            item = Item(b, h, run.row_tile)
            site, start = site_of(sizes, item, b, h), first_row_term(sizes, item, b, h)
            q_rows = query_rows(sizes, item, b, h)
            kv_rows = real_rows(key_rows(sizes, item, h // sizes.group), first, context)
            queries = parts_of(load_rows(query, q_rows, top, TILE_Q, True), PRECISION)
            keys = parts_of(load_rows(key, kv_rows, first, TILE_KV, True), PRECISION)
            product = pair_products(queries, keys, PRECISION, False)
            grads = parts_of(load_rows(grad_out, q_rows, top, TILE_Q, True), PRECISION)
            values = parts_of(load_rows(value, kv_rows, first, TILE_KV, True), PRECISION)
            d_weights = pair_products(grads, values, PRECISION, False)

            tile = Tile(steady_terms(q, site, context, MODS, False), place_of(q, kv, site, False), q.whole)
            scores = tile_scores(product, tile, entry, real_site(site, first, context), context, MODS, True, False)
            lse = load_row_term(row_terms.bases + start, top, sizes.q_len, TILE_Q)[:, None]
            delta = load_row_term(row_terms.deltas + start, top, sizes.q_len, TILE_Q)[:, None]
            if has_extremes(extremes, sizes, item, b, h):
                maxima = load_row_term(extremes.maxima + start, top, sizes.q_len, TILE_Q)
                scores, d_weights = less_maximum(scores, maxima[:, None], tile), unless_saturated(d_weights, lse)
            weights = exponential(scores, lse, tile, MODS)
            dp_less_delta = less_delta(d_weights, delta, kept_pairs(tile.place, site, context), context)
            sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, True, (add_few,))
        add_carried(sums, place_of(q, kv, site_of(sizes, run, run.b, h), False), context, MODS, (add_few,))
