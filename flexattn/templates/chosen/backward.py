"""The backward over chosen keys. A program finds dq for one query's heads, and adds to the sums of dk and dv.

Any query may add to any key. So a repeatable call runs it twice: as `templates.fixed_point` describes, once to find dq
and to measure, and once to add.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.chosen.lists import (
    ListWalk,
    entries_at,
    gather,
    heads_of,
    key_pointers,
    keys_of,
    listed_scores,
    load_heads,
    locate_heads,
    tile_of,
)
from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import PADDED_DIM, POINTER, SavedStatistics, is_extreme, whole_rows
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
from flexattn.templates.decoding.splits import head_pointers


@record
class HeadTerms(NamedTuple):
    """A column each. The rows that see no key, and those that are not real, are not live."""

    maximum: Any
    log_sum: Any
    delta: Any
    saturated: Any  # as `scores.unless_saturated` explains
    live: Any


@triton.jit
def attention_chosen_backward(
    query, key, value, out, grad_out, dq, dk, dv, stats, overlap, largest, units, lists, sizes, walk, placement,
    context, ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr,
    SATURATING: tl.constexpr, SATURATED: tl.constexpr, MODS,
):  # fmt: skip
    """`dk` and `dv` are sums, which lack the scale. The pass that measures has `largest`, and the one that adds in
    fixed point has `units`: each a pointer for dk and one for dv."""
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    at, first_head = locate_heads(tl.program_id(0), sizes, walk, Sequences(*placement), ROWS, PACKED)
    if at.slots == 0:
        return
    DTYPE: tl.constexpr = query[POINTER].dtype.element_ty
    heads = heads_of(at, first_head, sizes, context, MODS, ROWS)
    own, grad_rows = head_terms(out, grad_out, stats, overlap, at, heads.rows, sizes, PACKED, SATURATING, SATURATED)
    query_rows = load_heads(query, at, heads.rows, heads.rows.real)
    queries, grads = parts_of(query_rows, PRECISION), parts_of(grad_rows, PRECISION)

    result, sums = tl.zeros([ROWS, query[PADDED_DIM]], tl.float32), new_sums(heads.q, MODS)
    magnitudes = tl.zeros([ROWS], tl.float32)
    entries = entries_at(0, lists, at, TILE)  # a turn ahead, which lets the compiler prefetch the keys
    for first in range(0, at.slots, TILE):
        chosen, entries = keys_of(entries, first, lists, at), entries_at(first + TILE, lists, at, TILE)
        keys, values = parts_of(gather(key, chosen, at), PRECISION), parts_of(gather(value, chosen, at), PRECISION)
        product, tile = pair_products(queries, keys, PRECISION, False), tile_of(chosen, heads)
        scores = listed_scores(product, tile, chosen, heads.site, context, MODS) * heads.terms[GAIN]
        weights = tl.exp2((tl.minimum(scores, own.maximum) - own.maximum - own.log_sum) * LOG2E)
        weights = tl.where(own.live & (scores != float("-inf")), weights, 0.0)
        factor = gradient_factor(product, weights, tile, context, MODS, True)
        d_weights = tl.where(own.saturated, 0.0, pair_products(grads, values, PRECISION, False))
        kept = kept_pairs(tile.place, heads.site, context)
        dp_less_delta = less_delta(d_weights, own.delta, kept, context)
        sums = add_capture_gradients(sums, weights, dp_less_delta, product, tile, context, MODS, True, None)
        d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, True)
        d_product = tl.where(weights == 0.0, 0.0, d_product)
        if not is_given(units):
            result = add_product(result, parts_of(d_product.to(DTYPE), PRECISION), keys, PRECISION)
        if is_given(largest):
            magnitudes += tl.sum(tl.abs(d_product.to(DTYPE).to(tl.float32)), 1)
        else:
            add_to_keys(dk, d_product.to(DTYPE), queries, units, 0, chosen, at, PRECISION)
            add_to_keys(dv, only_kept(weights, kept, context).to(DTYPE), grads, units, 1, chosen, at, PRECISION)
    add_carried(sums, place_of(heads.q, heads.q, heads.site, True), context, MODS, None)
    if is_given(largest):
        raise_largest(largest[0], magnitudes, query_rows)
        raise_largest(largest[1], tl.full([ROWS], 1.0, tl.float32), grad_rows)
    if not is_given(units):
        result = tl.where(own.live, result * context[SCALE], 0.0).to(DTYPE)
        tl.store(head_pointers(dq, at.q_slab, heads.rows.q, heads.rows.h), result, mask=whole_rows(dq, heads.rows.real))


@triton.jit
def head_terms(
    out, grad_out, stats, overlap, at, rows, sizes, PACKED: tl.constexpr, SATURATING: tl.constexpr,
    SATURATED: tl.constexpr,
):  # fmt: skip
    """Also returns the output's gradient, which is 0 in the rows that are not live."""
    stats, offsets = SavedStatistics(*stats), first_statistic(sizes, Rows(at.q_slab, rows.h), PACKED) + rows.q
    maximum, log_sum = tl.load(stats.maxima + offsets), tl.load(stats.log_sums + offsets)
    live = rows.real & (log_sum != float("-inf"))
    grads = load_heads(grad_out, at, rows, live)
    delta = tl.sum(load_heads(out, at, rows, live).to(tl.float32) * grads.to(tl.float32), 1)
    if is_given(overlap):
        tl.store(overlap[POINTER] + offsets, delta, mask=rows.real)
    saturated = is_extreme(maximum, SATURATING) & (log_sum < SATURATED)
    delta = tl.where(saturated, 0.0, delta)
    if is_given(stats.grad_lse):
        delta -= tl.load(stats.grad_lse + offsets, mask=live, other=0.0)
    return HeadTerms(maximum[:, None], log_sum[:, None], delta[:, None], saturated[:, None], live[:, None]), grads


@triton.jit
def add_to_keys(total, factors, vectors, units, WHICH: tl.constexpr, keys, at, PRECISION: tl.constexpr):
    """Each key gets the sum of the heads' `vectors`, each times its factor for that key."""
    zeros = tl.zeros([factors.shape[1], total[PADDED_DIM]], tl.float32)
    amounts = add_product(zeros, parts_of(tl.trans(factors), PRECISION), vectors, PRECISION)
    if is_given(units):
        amounts = (amounts * tl.load(units[WHICH])).to(tl.int64)
    tl.atomic_add(key_pointers(total, keys, at), amounts, mask=whole_rows(total, keys.listed), sem="relaxed")


@triton.jit
def raise_largest(largest, magnitudes, vectors):
    """To the most that a head adds to one element. NaN counts as infinite."""
    sizes = tl.abs(vectors.to(tl.float32)) * magnitudes[:, None]
    sizes = tl.where(sizes < float("inf"), sizes, float("inf"))
    tl.atomic_max(largest, tl.max(tl.max(sizes, 1), 0).to(tl.int32, bitcast=True), sem="relaxed")
