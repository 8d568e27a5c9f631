"""The portable forward: one program for each query tile of each head."""

import triton
import triton.language as tl

from flexattn.templates.common.dropout import drop_out, with_gain
from flexattn.templates.common.pages import head_scale, load_tile, page_entries
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import PADDED_DIM, POINTER, load_rows, store_rows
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
    add_weights,
    down,
    finish_rows,
    no_scores_yet,
    place_of,
    raise_maximum,
    row_maximum,
    steady_terms,
    tile_scores,
    weights_without_delay,
)


@triton.jit
def attention_forward(
    query, key, value, pages, scales, out, stats, sizes, walk, work_list, items, window, context,
    TILE_Q: tl.constexpr, TILE_KV: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    DTYPE: tl.constexpr = query[POINTER].dtype.element_ty
    stats, sizes = Statistics(*stats), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    item = locate(schedule, sizes, tl.program_id(0), False)
    b, h, row_tile = item.b, item.h, item.row_tile
    visits, masked_count, count = visits_of(schedule, sizes, item, b, h, TILE_Q, TILE_KV, False)
    site = site_of(sizes, item, b, h)
    q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
    q = down(row_tile * TILE_Q, tl.arange(0, TILE_Q))
    terms = steady_terms(q, site, context, MODS, False)
    queries = parts_of(load_rows(query, q_rows, row_tile * TILE_Q, TILE_Q, True), PRECISION)

    # In a matrix instruction's layout, columns that are 8 apart are one thread's. So the loop sums without shuffles.
    sums = tl.zeros([TILE_Q, 8], tl.float32)
    running = no_scores_yet(tl.zeros([TILE_Q], tl.float32), terms[GAIN], MODS)
    result = tl.zeros([TILE_Q, value[PADDED_DIM]], tl.float32)
    # Each entry is read one turn ahead, which lets the compiler prefetch the tiles it names.
    entry = entry_at(visits, 0)
    adjacent = are_adjacent(visits, masked_count, count)
    if is_given(pages):  # the pages are read a turn ahead too, and so the entries two
        k_scale = head_scale(scales[0], kv_rows.head)
        following = entry_at(visits, tl.minimum(1, count))
        in_table = page_entries(pages, site, tile_start(entry, 0, count, TILE_KV), TILE_KV)
    for plain in tl.static_range(2):
        for position in range(masked_count if plain else 0, count if plain else masked_count):
            first = (entry >> 1) * TILE_KV
            rows, tile_site = real_rows(kv_rows, first, context), real_site(site, first, context)
            if is_given(pages):
                next_in_table = page_entries(pages, site, tile_start(following, position + 1, count, TILE_KV), TILE_KV)
                keys, values, present = load_tile(
                    key, value, pages, rows, in_table, first, site, context, DTYPE, TILE_KV, True
                )
            else:
                keys = load_rows(key, rows, first, TILE_KV, not plain)
                values = load_rows(value, rows, first, TILE_KV, not plain)
            product = pair_products(queries, parts_of(keys, PRECISION), PRECISION, False)
            if is_given(scales[0]):
                product *= k_scale
            tile = Tile(terms, place_of(q, across(first, tl.arange(0, TILE_KV)), site, False), q.whole)
            scores = tile_scores(product, tile, entry, tile_site, context, MODS, not plain, False)
            if is_given(pages) and not plain:
                scores = tl.where(present[None, :], scores, float("-inf"))
            largest = tl.max(scores, 1)
            raised, _ = raise_maximum(largest, running, terms[GAIN], MODS)
            weights = weights_without_delay(scores, raised, terms[GAIN], MODS)
            rounded = parts_of(drop_out(weights, tile.place, site, context, MODS).to(values.dtype), PRECISION)
            # Taken from the call above, the factor would come first, and hold the exponentials back as well.
            running, rescale = raise_maximum(largest, running, terms[GAIN], MODS)
            sums = add_weights(sums, weights, rescale)
            result = add_product(result * rescale[:, None], rounded, parts_of(values, PRECISION), PRECISION)
            if is_given(pages):
                # Each is read anew: Triton prefetches nothing in a loop that hands a value on through two turns.
                entry, in_table = entry_at(visits, position + 1), next_in_table
                following = entry_at(visits, tl.minimum(position + 2, count))
            else:
                entry = entry_after(visits, position, entry, adjacent, plain == 1)

    row_sum = tl.sum(sums, 1)
    positions = row_tile * TILE_Q + tl.arange(0, TILE_Q)
    start = first_statistic(sizes, q_rows, PACKED)
    maximum, factor = row_maximum(running, row_sum, terms[GAIN], MODS)
    factor *= with_gain(finish_rows(stats, start, positions, maximum, row_sum * factor, site), context)
    if is_given(scales[1]):
        factor *= head_scale(scales[1], kv_rows.head)
    store_rows(out, result * factor[:, None], q_rows, row_tile * TILE_Q)


@triton.jit
def tile_start(entry, position, count, TILE: tl.constexpr):
    """The entry after the last one may hold anything."""
    return tl.where(position < count, entry >> 1, 0) * TILE
