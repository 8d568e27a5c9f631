"""The backward over chosen keys. A program finds dq for one query's heads, and adds to the sums of dk and dv.

Any query may add to any key. So a repeatable call runs it twice: as `templates.fixed_point` describes, once to find dq
and to measure, and once to add.

`dk` and `dv` are sums, which lack the scale and dropout's gain. Where `dv` is absent, `dk` takes both, and lacks
only the gain. The pass that measures has `largest`, and the one that adds in fixed point has `units`: each a pointer
for dk and one for dv. `LIMITS` are the sizes of a maximum and of a logarithm beyond which a row is saturated.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.chosen.lists import (
    ListWalk,
    entries_at,
    gather,
    heads_of,
    keys_of,
    listed_scores,
    load_head_slice,
    load_heads,
    locate_heads,
    slice_of,
    tile_of,
    up_to_last_entry,
    with_slots,
)
from flexattn.templates.chosen.spans import in_span
from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM, POINTER, SavedStatistics, is_extreme
from flexattn.templates.common.schedule import Rows, Sizes, first_statistic
from flexattn.templates.common.scores import (
    GAIN,
    LOG2E,
    add_capture_gradients,
    add_carried,
    gradient_factor,
    new_sums,
    place_of,
    product_gradient,
)
from flexattn.templates.common.sequences import Sequences


@record
class HeadTerms(NamedTuple):
    """For each row. The rows that see no key, and those that are not real, are not live."""

    maximum: Any
    log_sum: Any
    delta: Any
    saturated: Any  # as `scores.unless_saturated` explains
    live: Any


@triton.jit
def attention_chosen_backward(
    query, key, value, out, grad_out, dq, dk, dv, stats, overlap, largest, units, lists, spans, sizes, walk, placement,
    context, ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, LIMITS, MODS,
):  # fmt: skip
    """With `spans`, dq is such a sum too."""
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    number, start, end = in_span(spans, sizes, lists, ROWS) if is_given(spans) else (tl.program_id(0), 0, 0)
    if number < 0:
        return
    at, first_head = locate_heads(number, sizes, walk, Sequences(*placement), ROWS, PACKED)
    if at.slots == 0:
        return
    at = with_slots(at, end) if is_given(spans) else up_to_last_entry(lists, at)
    DTYPE: tl.constexpr = query[POINTER].dtype.element_ty
    heads = heads_of(at, first_head, sizes, context, MODS, ROWS)
    own = head_terms(out, grad_out, stats, overlap, at, heads.rows, sizes, PACKED, LIMITS)
    query_rows = load_heads(query, at, heads.rows, heads.rows.real)
    grad_rows = load_heads(grad_out, at, heads.rows, own.live)
    queries, grads = parts_of(query_rows, PRECISION), parts_of(grad_rows, PRECISION)

    result, sums = tl.zeros([ROWS, query[PADDED_DIM]], tl.float32), new_sums(heads.q, MODS)
    magnitudes = tl.zeros([ROWS], tl.float32)
    entries = entries_at(start, lists, at, TILE)  # a turn ahead, which lets the compiler prefetch the keys
    for first in range(start, at.slots, TILE):
        chosen, entries = keys_of(entries, first, lists, at), entries_at(first + TILE, lists, at, TILE)
        keys, values = parts_of(gather(key, chosen, at), PRECISION), parts_of(gather(value, chosen, at), PRECISION)
        products = pair_products(queries, keys, PRECISION, False), pair_products(grads, values, PRECISION, False)
        weights, d_product, sums = slot_gradients(*products, chosen, heads, own, sums, context, MODS, DTYPE)
        if not is_given(units):
            result = add_product(result, parts_of(d_product, PRECISION), keys, PRECISION)
        if is_given(largest):
            magnitudes += tl.sum(tl.abs(d_product.to(tl.float32)), 1)
        else:
            add_to_keys(dk, dv, d_product, weights, queries, grads, units, chosen, at, 0, context, PRECISION)
    add_carried(sums, place_of(heads.q, heads.q, heads.site, True), context, MODS, None)
    if is_given(largest):
        raise_largest(largest, magnitudes, query_rows, grad_rows)
    if not is_given(units):
        put_queries(dq, tl.where(own.live[:, None], result, 0.0), at, heads.rows, 0, context, is_given(spans))


@triton.jit
def head_terms(out, grad_out, stats, overlap, at, rows, sizes, PACKED: tl.constexpr, LIMITS):
    COLUMNS: tl.constexpr = min(out[PADDED_DIM], 128)
    stats, offsets = SavedStatistics(*stats), first_statistic(sizes, Rows(at.q_slab, rows.h), PACKED) + rows.q
    maximum, log_sum = tl.load(stats.maxima + offsets), tl.load(stats.log_sums + offsets)
    live, delta = rows.real & (log_sum != float("-inf")), tl.zeros_like(maximum)
    for column in tl.range(0, out[HEAD_DIM], COLUMNS, num_stages=1):
        grads = load_head_slice(grad_out, at, rows, live, column, COLUMNS).to(tl.float32)
        delta += tl.sum(load_head_slice(out, at, rows, live, column, COLUMNS).to(tl.float32) * grads, 1)
    if is_given(overlap):
        tl.store(overlap[POINTER] + offsets, delta, mask=rows.real)
    saturated = is_saturated(maximum, log_sum, LIMITS)
    delta = tl.where(saturated, 0.0, delta)
    if is_given(stats.grad_lse):
        delta -= tl.load(stats.grad_lse + offsets, mask=live, other=0.0)
    return HeadTerms(maximum, log_sum, delta, saturated, live)


@triton.jit
def is_saturated(maximum, log_sum, LIMITS):
    return is_extreme(maximum, LIMITS[0]) & (log_sum < LIMITS[1])


@triton.jit
def slot_gradients(product, d_weights, keys, heads, own, sums, context, MODS, DTYPE: tl.constexpr):
    """The weights that dropout keeps, the product's gradient and the captures' sums."""
    tile, maximum = tile_of(keys, heads), tl.where(own.live, own.maximum, 0.0)[:, None]
    scores = listed_scores(product, tile, keys, heads.site, context, MODS) * heads.terms[GAIN]
    base = tl.where(own.live, own.log_sum * -LOG2E, float("-inf"))[:, None]
    weights = tl.exp2(tl.fma(tl.minimum(scores, maximum) - maximum, LOG2E, base))
    factor = gradient_factor(product, weights, tile, context, MODS, True)
    kept = kept_pairs(tile.place, heads.site, context)
    dp_less_delta = less_delta(tl.where(own.saturated[:, None], 0.0, d_weights), own.delta[:, None], kept, context)
    sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, True, None)
    d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, True)
    return only_kept(weights, kept, context).to(DTYPE), tl.where(weights == 0.0, 0.0, d_product).to(DTYPE), sums


@triton.jit
def add_to_keys(dk, dv, d_product, weights, queries, grads, units, keys, at, column, context, PRECISION: tl.constexpr):
    """From a `column` of the heads on."""
    for_keys = summed_heads(d_product, queries, PRECISION)
    if is_given(dv):
        add_to_rows(dk, for_keys, units, 0, keys, at, column)
        add_to_rows(dv, summed_heads(weights, grads, PRECISION), units, 1, keys, at, column)
    else:
        for_keys *= context[SCALE] / with_gain(1.0, context)
        both = add_product(for_keys, parts_of(tl.trans(weights), PRECISION), grads, PRECISION)
        add_to_rows(dk, both, units, 0, keys, at, column)


@triton.jit
def summed_heads(factors, vectors, PRECISION: tl.constexpr):
    """For each key, the sum of the heads' `vectors`, each times its factor for that key."""
    zeros = tl.zeros([factors.shape[1], vectors[0].shape[1]], tl.float32)
    return add_product(zeros, parts_of(tl.trans(factors), PRECISION), vectors, PRECISION)


@triton.jit
def add_to_rows(total, amounts, units, WHICH: tl.constexpr, keys, at, column):
    if is_given(units):
        amounts = (amounts * tl.load(units[WHICH])).to(tl.int64)
    pointers, wanted = slice_of(total, keys.slab, keys.row, at.site.h, keys.listed, column, amounts.shape[1])
    tl.atomic_add(pointers, amounts, mask=wanted, sem="relaxed")


@triton.jit
def put_queries(dq, result, at, rows, column, context, ADDS: tl.constexpr):
    pointers, wanted = slice_of(dq, at.q_slab, rows.q, rows.h, rows.real, column, result.shape[1])
    if ADDS:
        tl.atomic_add(pointers, result, mask=wanted, sem="relaxed")
    else:
        tl.store(pointers, (result * context[SCALE]).to(dq[POINTER].dtype.element_ty), mask=wanted)


@triton.jit
def raise_largest(largest, magnitudes, queries, grads):
    """To the most that a head adds to one element. NaN counts as infinite."""
    for number in tl.static_range(2):
        sizes = tl.abs(grads.to(tl.float32)) if number else tl.abs(queries.to(tl.float32)) * magnitudes[:, None]
        sizes = tl.where(sizes < float("inf"), sizes, float("inf"))
        tl.atomic_max(largest[number], tl.max(tl.max(sizes, 1), 0).to(tl.int32, bitcast=True), sem="relaxed")
