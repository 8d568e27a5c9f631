"""The backward's two passes for heads so wide that no tile holds one: each product goes by slices of the head.

A program keeps no rows. For a run of its visits it first finds the weights and the products' gradients, and leaves them
in its own `spilled` tiles. Each slice of a gradient is then one long product with those. Between runs the gradients
wait in its `sums`. Programs draw their items from a counter, but share no result, so both passes are repeatable.

`scratch` is those three pointers, and how many visits a run has. Nothing is hoisted out of the outer loops: the
addresses would spill.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.reductions import add_columns, add_diagonals, add_few, sum_groups
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_DIM,
    HEAD_STRIDE,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
    WIDE_OFFSETS,
)
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_row_term,
    item_count,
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
from flexattn.templates.triton.backward import load_row_term

#: Both sides of a tile, and the columns of a gradient's slice
TILE = tl.constexpr(128)

#: Of the inner dimension, in each turn of a product's loop
STEP = tl.constexpr(64)


@record
class Run(NamedTuple):
    """Some of an item's visits for one of its readers."""

    visits: Any
    start: Any
    end: Any
    is_first: Any  # of all the item's runs
    is_last: Any


@record
class QueryTerms(NamedTuple):
    """Of a tile's queries, along its side."""

    bases: Any
    deltas: Any
    maxima: Any  # as in `Extremes`, in a tuple that is empty where no row can be extreme


@triton.jit
def attention_sliced_dq(
    query, key, value, grad_out, row_terms, extremes, dq, scratch, sizes, walk, work_list, items, window, context, MODS
):
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    counter, spilled, sums, longest = scratch
    spilled += tl.program_id(0).to(tl.int64) * longest * (TILE * TILE)
    sums += tl.program_id(0).to(tl.int64) * (TILE * dq[HEAD_DIM])
    number = tl.program_id(0)
    while tl.condition(number < item_count(schedule), disable_licm=True):
        item = locate(schedule, sizes, number, False)
        b, h, top = item.b, item.h, item.row_tile * TILE
        visits, _, count = visits_of(schedule, sizes, item, b, h, TILE, TILE, False)
        site, q = site_of(sizes, item, b, h), down(top, tl.arange(0, TILE))
        q_rows, kv_rows = query_rows(sizes, item, b, h), key_rows(sizes, item, h // sizes.group)
        terms, carried = steady_terms(q, site, context, MODS, False), new_sums(q, MODS)
        own = query_terms(row_terms, extremes, sizes, item, site, top, False)
        for start in tl.range(0, tl.maximum(count, 1), longest, disable_licm=True):
            run = Run(visits, start, tl.minimum(start + longest, count), start == 0, start + longest >= count)
            for position in tl.range(run.start, run.end, disable_licm=True):
                entry = entry_at(visits, position)
                first = (entry >> 1) * TILE
                tile = Tile(terms, place_of(q, across(first, tl.arange(0, TILE)), site, False), q.whole)
                rows = real_rows(kv_rows, first, context)
                product = sliced_products(query, q_rows, top, key, rows, first)
                d_weights = sliced_products(grad_out, q_rows, top, value, rows, first)
                _weights, d_product, carried = pair_gradients(
                    product, d_weights, tile, entry, own, carried, site, real_site(site, first, context), context, MODS,
                    False, (None, None, None, sum_groups),
                )  # fmt: skip
                spill(spilled, position - start, d_product)
            tl.debug_barrier()
            # An empty row has visited a tile too, and its output gradient may be NaN.
            live = own.bases != float("inf")
            add_run(dq, q_rows, top, context[SCALE], live, sums, spilled, run, key, kv_rows, context, False)
            tl.debug_barrier()
        add_carried(carried, place_of(q, q, site, True), context, MODS, None)
        number = tl.num_programs(0) + tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def attention_sliced_dkdv(
    query, key, value, grad_out, row_terms, extremes, dk, dv, scratch, sizes, walk, work_list, items, window, context,
    MODS,
):  # fmt: skip
    """Keys go down a tile's rows."""
    row_terms, extremes, sizes = RowTerms(*row_terms), Extremes(*extremes), Sizes(*sizes)
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    counter, for_keys, key_sums, longest = scratch
    for_keys += tl.program_id(0).to(tl.int64) * longest * (2 * TILE * TILE)
    key_sums += tl.program_id(0).to(tl.int64) * (TILE * (dk[HEAD_DIM] + dv[HEAD_DIM]))
    for_values, value_sums = for_keys + longest * (TILE * TILE), key_sums + TILE * dk[HEAD_DIM]
    number = tl.program_id(0)
    while tl.condition(number < item_count(schedule), disable_licm=True):
        item = locate(schedule, sizes, number, True)
        kv_rows, top = key_rows(sizes, item, item.h), item.row_tile * TILE
        kv, rows = down(top, tl.arange(0, TILE)), real_rows(kv_rows, top, context)
        for reader in tl.range(sizes.readers, disable_licm=True):
            b, h = reader_of(sizes, item, reader)
            visits, _, count = visits_of(schedule, sizes, item, b, h, TILE, TILE, True)
            site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
            terms, carried = steady_terms(kv, site, context, MODS, True), new_sums(kv, MODS)
            for start in tl.range(0, tl.maximum(count, 1), longest, disable_licm=True):
                is_first, is_last = (
                    (reader == 0) & (start == 0),
                    (reader == sizes.readers - 1) & (start + longest >= count),
                )
                run = Run(visits, start, tl.minimum(start + longest, count), is_first, is_last)
                for position in tl.range(run.start, run.end, disable_licm=True):
                    entry = entry_at(visits, position)
                    first = (entry >> 1) * TILE
                    q = across(first, tl.arange(0, TILE))
                    product = sliced_products(key, rows, top, query, q_rows, first)
                    d_weights = sliced_products(value, rows, top, grad_out, q_rows, first)
                    weights, d_product, carried = pair_gradients(
                        product, d_weights, Tile(terms, place_of(q, kv, site, True), q.whole), entry,
                        query_terms(row_terms, extremes, sizes, item, site, first, True), carried, site,
                        real_site(site, top, context), context, MODS, True, (add_few, add_diagonals, add_columns),
                    )  # fmt: skip
                    spill(for_values, position - start, weights)
                    spill(for_keys, position - start, d_product)
                tl.debug_barrier()
                add_run(dk, kv_rows, top, context[SCALE], True, key_sums, for_keys, run, query, q_rows, context, True)
                gain = with_gain(1.0, context)
                add_run(dv, kv_rows, top, gain, True, value_sums, for_values, run, grad_out, q_rows, context, True)
                tl.debug_barrier()
            add_carried(carried, place_of(kv, kv, site, True), context, MODS, None)
        number = tl.num_programs(0) + tl.atomic_add(counter, 1, sem="relaxed")


@triton.jit
def slice_of(tensor, rows, first, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Its pointers, and which of them lie in the tensor."""
    start = rows.slab.to(tl.int64) * tensor[SLAB_STRIDE] + rows.head.to(tl.int64) * tensor[HEAD_STRIDE]
    start += first.to(tl.int64) * tensor[ROW_STRIDE] + tl.cast(column, tl.int64) * tensor[COLUMN_STRIDE]
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]
    inside = first + down < rows.length
    if tl.constexpr(tensor[HEAD_DIM]) % COLUMNS:
        inside = inside & (column + across < tensor[HEAD_DIM])
    if tensor[WIDE_OFFSETS]:
        down, across = down.to(tl.int64), across.to(tl.int64)
    return tensor[POINTER] + start + (down * tensor[ROW_STRIDE] + across * tensor[COLUMN_STRIDE]), inside


@triton.jit
def load_slice(tensor, rows, first, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    pointers, inside = slice_of(tensor, rows, first, column, ROWS, COLUMNS)
    return tl.load(pointers, mask=inside, other=0.0)


@triton.jit
def sliced_products(left, left_rows, top, right, right_rows, first):
    """Of each of a tile's rows in the one tensor with each of a tile's in the other."""
    total = tl.zeros([TILE, TILE], tl.float32)
    for column in range(0, left[HEAD_DIM], STEP):
        others = load_slice(right, right_rows, first, column, TILE, STEP)
        total = tl.dot(load_slice(left, left_rows, top, column, TILE, STEP), tl.trans(others), total)
    return total


@triton.jit
def query_terms(row_terms, extremes, sizes, item, site, first, KEY_ROWS: tl.constexpr):
    AXIS: tl.constexpr = 0 if KEY_ROWS else 1
    start, real = first_row_term(sizes, item, site.b, site.h), first + tl.arange(0, TILE) < site.q_len
    bases = tl.where(real, load_row_term(row_terms.bases + start, first, site.q_len, TILE), float("inf"))
    deltas = load_row_term(row_terms.deltas + start, first, site.q_len, TILE)
    maxima = ()
    if is_given(extremes.flags):
        maxima = (tl.expand_dims(load_row_term(extremes.maxima + start, first, site.q_len, TILE), AXIS),)
    return QueryTerms(tl.expand_dims(bases, AXIS), tl.expand_dims(deltas, AXIS), maxima)


@triton.jit
def pair_gradients(
    product, d_weights, tile, entry, own, carried, site, tile_site, context, MODS, KEY_ROWS: tl.constexpr, REDUCERS
):
    """The weights that dropout keeps, the product's gradient and the captures' sums. Beside products so long, it costs
    little to take every tile for a masked one."""
    scores = tile_scores(product, tile, entry, tile_site, context, MODS, True, KEY_ROWS)
    if len(own.maxima):
        scores, d_weights = less_maximum(scores, own.maxima[0], tile), unless_saturated(d_weights, own.bases)
    weights, kept = exponential(scores, own.bases, tile, MODS), kept_pairs(tile.place, site, context)
    factor = gradient_factor(product, weights, tile, context, MODS, True)
    dp_less_delta = less_delta(d_weights, own.deltas, kept, context)
    carried = add_capture_gradients(carried, weights, dp_less_delta, product, tile, context, MODS, True, REDUCERS)
    d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, True)
    return only_kept(weights, kept, context), d_product, carried


@triton.jit
def spill(spilled, number, tile):
    """Each `STEP` of its columns is contiguous."""
    rows, columns = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    places = columns // STEP * (TILE * STEP) + rows * STEP + columns % STEP
    tl.store(spilled + number * (TILE * TILE) + places, tile.to(spilled.dtype.element_ty))


@triton.jit
def add_run(gradient, rows, top, factor, live, sums, spilled, run, other, other_rows, context, KEY_ROWS: tl.constexpr):
    """The spilled tiles times the `other` tensor's rows. After the last run, the `live` rows get that `factor`."""
    STEPS: tl.constexpr = TILE // STEP
    down, across = tl.arange(0, TILE)[:, None], tl.arange(0, TILE)[None, :]
    for column in tl.range(0, gradient[HEAD_DIM], TILE, disable_licm=True):
        total = tl.zeros([TILE, TILE], tl.float32)
        for turn in range((run.end - run.start) * STEPS):
            position, step = run.start + tl.cast(turn, tl.int32) // STEPS, tl.cast(turn, tl.int32) % STEPS
            first = (entry_at(run.visits, position) >> 1) * TILE
            real = other_rows if KEY_ROWS else real_rows(other_rows, first, context)
            left = tl.load(spilled + turn * (TILE * STEP) + down * STEP + tl.arange(0, STEP)[None, :])
            total = tl.dot(left, load_slice(other, real, first + step * STEP, column, STEP, TILE), total)
        places, in_head = sums + down * gradient[HEAD_DIM] + column + across, column + across < gradient[HEAD_DIM]
        if not run.is_first:
            total += tl.load(places, mask=in_head, other=0.0)
        if run.is_last:
            pointers, inside = slice_of(gradient, rows, top, column, TILE, TILE)
            tl.store(pointers, tl.where(live, total * factor, 0.0).to(spilled.dtype.element_ty), mask=inside)
        else:
            tl.store(places, total, mask=in_head)
