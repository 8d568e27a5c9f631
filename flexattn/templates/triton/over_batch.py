"""The backward's passes that walk the batch. They serve both backends.

A program has one tile of queries of one head, and a run of batch entries. For each tile of keys it walks that run, and
sums the gradients of the biases that the batch shares in registers. The `walk` counts runs in place of batch entries.
"""

import triton
import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE, has_states
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.reductions import add_few
from flexattn.templates.common.rows import PADDED_DIM, load_rows, store_rows
from flexattn.templates.common.schedule import (
    Item,
    Items,
    Rows,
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
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    CARRIED,
    HOIST,
    Extremes,
    RowTerms,
    Site,
    Tile,
    across,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    gradient_factor,
    less_maximum,
    pair_states,
    place_of,
    product_gradient,
    tile_scores,
    unless_saturated,
)
from flexattn.templates.triton.backward import load_row_term, rounded_for, store_dq


@triton.jit
def tile_of_run(run, first, sizes, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr):
    """Its queries and keys, and their `Place`. If that came from `context`, Inductor would take it to be written."""
    q, kv = down(run.row_tile * TILE_Q, tl.arange(0, TILE_Q)), across(first, tl.arange(0, TILE_KV))
    return q, kv, place_of(q, kv, site_of(sizes, run, run.b, run.h), False)


@triton.jit
def start_run(place, context, MODS):
    """The terms that its entries share, and the sums: as `scores.new_sums`, but with one for each pair."""
    terms = (context[SCALE],) if MODS[HOIST] is None else MODS[HOIST](place, context[SCALE], context[OPERANDS])
    sums = (tl.zeros([place.q.shape[0], place.kv.shape[1]], tl.float32),)
    for _ in tl.static_range(1, MODS[CARRIED]):
        sums += (sums[0],)
    return terms, sums


@triton.jit
def entries_of_run(schedule, sizes, run):
    """The first, and their number."""
    length = tl.cdiv(sizes.batch, schedule.walk.slices // sizes.heads)
    return run.b * length, tl.minimum(length, sizes.batch - run.b * length)


@triton.jit
def is_visited(top, first, site, context):
    """For a tile that lies within a block. If each entry has its own mask, the walk goes through all tiles."""
    if has_states(context):
        return pair_states(top, first, site, context) != 0
    else:
        return True


@triton.jit
def unless_hidden(rows, visited):
    """A hidden tile is loaded as zeros, since it may hold NaN."""
    return Rows(rows.slab, rows.head, tl.where(visited, rows.length, 0))


@triton.jit
def load_sides(one, other, rows, first, ROWS: tl.constexpr, BOUNDED: tl.constexpr, PRECISION: tl.constexpr):
    """Keys and values, or queries and the output's gradient."""
    ones = parts_of(load_rows(one, rows, first, ROWS, BOUNDED), PRECISION)
    return ones, parts_of(load_rows(other, rows, first, ROWS, BOUNDED), PRECISION)


@triton.jit
def entry_gradients(
    sums, own, streamed, lse, shared, entry, kv_len, row_terms, extremes, sizes, item, context,
    PRECISION: tl.constexpr, MODS, MASKED: tl.constexpr,
):  # fmt: skip
    """Of one batch entry's tile: the new `sums`, the weights that dropout keeps, and the product's gradient.

    `own` are the queries and their output's gradient, `streamed` the keys and values, and `shared` the run's terms and
    positions.
    """
    TILE_Q: tl.constexpr = lse.shape[0]
    queries, grads = own
    keys, values = streamed
    b, h = item.b, item.h
    site, start, top = site_of(sizes, item, b, h), first_row_term(sizes, item, b, h), item.row_tile * TILE_Q
    terms, q, kv = shared
    tile = Tile(terms, place_of(q, kv, site, False), q.whole)
    product = pair_products(queries, keys, PRECISION, False)
    scores = tile_scores(product, tile, entry, Site(b, h, site.q_len, kv_len, site.shift), context, MODS, MASKED, False)
    d_weights = pair_products(grads, values, PRECISION, False)
    if MASKED:
        if has_extremes(extremes, sizes, item, b, h):
            maxima = load_row_term(extremes.maxima + start, top, sizes.q_len, TILE_Q)
            scores, d_weights = less_maximum(scores, maxima[:, None], tile), unless_saturated(d_weights, lse[:, None])
    weights, kept = exponential(scores, lse[:, None], tile, MODS), kept_pairs(tile.place, site, context)
    factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
    delta = load_row_term(row_terms.deltas + start, top, sizes.q_len, TILE_Q)
    dp_less_delta = less_delta(d_weights, delta[:, None], kept, context)
    sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, MASKED, (add_few,))
    d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED)
    return sums, only_kept(weights, kept, context), d_product


@triton.jit
def load_lse(row_terms, sizes, item, TILE_Q: tl.constexpr):
    start = first_row_term(sizes, item, item.b, item.h)
    return load_row_term(row_terms.bases + start, item.row_tile * TILE_Q, sizes.q_len, TILE_Q)


@triton.jit
def attention_backward_over_batch(
    query, key, value, grad_out, row_terms, extremes, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    """It finds the biases' gradients alone."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    run = locate(schedule, sizes, tl.program_id(0), False)
    h, top = run.h, run.row_tile * TILE_Q
    begin, length = entries_of_run(schedule, sizes, run)
    visits, _masked, count = visits_of(schedule, sizes, run, run.b, h, TILE_Q, TILE_KV, False)
    for position in range(count):
        entry = entry_at(visits, position)
        first = (entry >> 1) * TILE_KV
        q, kv, place = tile_of_run(run, first, sizes, TILE_Q, TILE_KV)
        terms, sums = start_run(place, context, MODS)
        for number in range(length):
            b = begin + number
            item = Item(b, h, run.row_tile)
            rows = real_rows(key_rows(sizes, item, h // sizes.group), first, context)
            own = load_sides(query, grad_out, query_rows(sizes, item, b, h), top, TILE_Q, True, PRECISION)
            streamed = load_sides(key, value, rows, first, TILE_KV, True, PRECISION)
            lse = load_lse(row_terms, sizes, item, TILE_Q)
            sums = entry_gradients(
                sums, own, streamed, lse, (terms, q, kv), entry, rows.length, row_terms, extremes, sizes, item,
                context, PRECISION, MODS, True,
            )[0]  # fmt: skip
        add_carried(sums, place, context, MODS, (add_few,))


@triton.jit
def attention_backward_of_one_tile(
    query, key, value, grad_out, row_terms, extremes, dq, dk, dv, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    """The whole backward, where a sequence is one tile and no two queries' heads read the same keys."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    run = locate(schedule, sizes, tl.program_id(0), False)
    h, zero = run.h, run.h * 0
    begin, length = entries_of_run(schedule, sizes, run)
    visits, _masked, count = visits_of(schedule, sizes, run, run.b, h, TILE_Q, TILE_KV, False)
    entry = entry_at(visits, 0) & 1
    q, kv, place = tile_of_run(run, zero, sizes, TILE_Q, TILE_KV)
    terms, sums = start_run(place, context, MODS)
    for number in range(length):
        b = begin + number
        item = Item(b, h, zero)
        q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h)
        visited = (count > 0) & is_visited(zero, zero, site_of(sizes, item, b, h), context)
        rows = unless_hidden(real_rows(kv_rows, zero, context), visited)
        queries, grads = load_sides(query, grad_out, unless_hidden(q_rows, visited), zero, TILE_Q, True, PRECISION)
        keys, values = load_sides(key, value, rows, zero, TILE_KV, True, PRECISION)
        lse = load_lse(row_terms, sizes, item, TILE_Q)
        sums, weights, d_product = entry_gradients(
            sums, (queries, grads), (keys, values), lse, (terms, q, kv), entry, rows.length, row_terms, extremes, sizes,
            item, context, PRECISION, MODS, True,
        )  # fmt: skip
        weights, d_product = weights.to(grads[0].dtype), d_product.to(keys[0].dtype)
        store_dq(dq, tl.dot(d_product, keys[0]), lse, q_rows, zero, context)
        store_rows(dk, tl.dot(tl.trans(d_product), queries[0]) * context[SCALE], kv_rows, zero)
        store_rows(dv, with_gain(tl.dot(tl.trans(weights), grads[0]), context), kv_rows, zero)
    add_carried(sums, place, context, MODS, (add_few,))


@triton.jit
def attention_backward_dq_over_batch(
    query, key, value, grad_out, row_terms, extremes, dq, sizes, walk, work_list, items, window, context,
    RUN: tl.constexpr, TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    """With narrow heads, the registers also hold dq for a short run. An entry past the batch's end repeats the last
    one, with weights of 0."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    run = locate(schedule, sizes, tl.program_id(0), False)
    h, top = run.h, run.row_tile * TILE_Q
    visits, masked_count, count = visits_of(schedule, sizes, run, run.b, h, TILE_Q, TILE_KV, False)
    own, lse, results = (), (), ()
    for number in tl.static_range(RUN):
        item = Item(tl.minimum(run.b * RUN + number, sizes.batch - 1), h, run.row_tile)
        own += (load_sides(query, grad_out, query_rows(sizes, item, item.b, h), top, TILE_Q, True, PRECISION),)
        lse += (tl.where(item.b == run.b * RUN + number, load_lse(row_terms, sizes, item, TILE_Q), float("inf")),)
        results += (tl.zeros([TILE_Q, query[PADDED_DIM]], tl.float32),)
        masked_count = tl.where(has_extremes(extremes, sizes, item, item.b, h), count, masked_count)

    for plain in tl.static_range(1 if has_states(context) else 2):
        for position in range(masked_count if plain else 0, count if plain or has_states(context) else masked_count):
            entry = entry_at(visits, position)
            first = (entry >> 1) * TILE_KV
            q, kv, place = tile_of_run(run, first, sizes, TILE_Q, TILE_KV)
            terms, sums = start_run(place, context, MODS)
            earlier, results = results, ()
            for number in tl.static_range(RUN):
                item = Item(tl.minimum(run.b * RUN + number, sizes.batch - 1), h, run.row_tile)
                visited = is_visited(top, first, site_of(sizes, item, item.b, h), context)
                rows = unless_hidden(real_rows(key_rows(sizes, item, h // sizes.group), first, context), visited)
                streamed = load_sides(key, value, rows, first, TILE_KV, not plain, PRECISION)
                sums, _weights, d_product = entry_gradients(
                    sums, own[number], streamed, lse[number], (terms, q, kv), entry, rows.length, row_terms, extremes,
                    sizes, item, context, PRECISION, MODS, not plain,
                )  # fmt: skip
                d_product = rounded_for(key, d_product, PRECISION)
                results += (add_product(earlier[number], d_product, streamed[0], PRECISION),)
            add_carried(sums, place, context, MODS, (add_few,))

    for number in tl.static_range(RUN):
        b = run.b * RUN + number
        rows = unless_hidden(query_rows(sizes, run, b, h), b < sizes.batch)
        store_dq(dq, results[number], lse[number], rows, top, context)
