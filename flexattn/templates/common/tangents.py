"""A tile's tangents, and those of its gradients.

With weights P, the scores' tangent T and the values' tangent V', lse's tangent is each row's mean of T under P. The
output's is (P (T - mean)) V + P V'. The mean comes off before any rounding: in a peaked row, T may be huge.

The backward has dS = P (dP - delta). Where the results' gradients stay as they are, the tangent of that is
dS (T - mean) + P (dP' - delta'), with dP' from V' and delta' from the output's tangent. The mods take the first for the
gradient of T, and the second for that of the score.

They find the product's tangent, and then dS, at the end of a tile's terms.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE
from flexattn.templates.common.dropout import less_delta, with_gain
from flexattn.templates.common.products import add_product, pair_products
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.scores import (
    SCORE_GRADIENT,
    TANGENT,
    TANGENT_GRADIENT,
    Tile,
    finish_rows,
    row_maximum,
    unless_saturated,
)


@record
class DualRowTerms(NamedTuple):
    """Each is spread along a tile's keys."""

    base: Any
    delta: Any
    mean: Any
    delta_tangent: Any


@triton.jit
def with_term(tile, term):
    return Tile(tile.terms + (term,), tile.place, tile.state_rows)


@triton.jit
def tangent_of_products(rows, columns, row_tangents, column_tangents, PRECISION: tl.constexpr, KEY_ROWS: tl.constexpr):
    first = pair_products(row_tangents, columns, PRECISION, KEY_ROWS)
    if PRECISION == "split":
        return first + pair_products(rows, column_tangents, PRECISION, KEY_ROWS)
    else:
        return add_product(first, rows, (tl.trans(column_tangents[0]),), PRECISION)


@triton.jit
def score_tangents(product, weights, tile, context, MODS, MASKED: tl.constexpr):
    """0 where the weight is, since a mod may give NaN there."""
    tangents = MODS[TANGENT](product, tile.terms, tile.place, context[SCALE], context[OPERANDS], not MASKED)
    return tl.where(weights == 0.0, 0.0, tangents)


@triton.jit
def add_to_mean(earlier_sum, mean, weights, tangents):
    """Each row's sum of weights and mean of tangents, with one more tile."""
    row_sum = earlier_sum + tl.sum(weights, 1)
    return row_sum, (mean * earlier_sum + tl.sum(weights * tangents, 1)) / tl.where(row_sum == 0.0, 1.0, row_sum)


@triton.jit
def finish_dual_rows(stats, stat_tangents, first, q, running, row_sum, mean, gain, site, context, MODS):
    """Store the statistics and lse's tangent. Returns that, and what normalises the output and its tangent.

    `stat_tangents` point to lse's tangent, and to the sinks' if there are any.
    """
    maximum, factor = row_maximum(running, row_sum, gain, MODS)
    row_sum *= factor
    normaliser = finish_rows(stats, first, q, maximum, row_sum, site)
    if is_given(stats.sinks):  # a sink is one more key, whose value is 0
        of_keys, is_absent = row_sum * normaliser, tl.load(stats.sinks + site.h) == float("-inf")
        mean = of_keys * mean + (1 - of_keys) * tl.where(is_absent, 0.0, tl.load(stat_tangents[1] + site.h))
    tl.store(stat_tangents[0] + first + q, mean, mask=q < site.q_len)
    return mean, factor * with_gain(normaliser, context)


@triton.jit
def score_gradients(d_weights, d_weight_tangents, tangents, terms, kept, context, MASKED: tl.constexpr):
    """Without the weights: dS, its tangent, and the weights' own. A saturated row's weights do not move."""
    centred = tangents - terms.mean
    if MASKED:
        d_weights, centred = unless_saturated(d_weights, terms.base), unless_saturated(centred, terms.base)
        d_weight_tangents = unless_saturated(d_weight_tangents, terms.base)
    first = less_delta(d_weights, terms.delta, kept, context)
    return first, first * centred + less_delta(d_weight_tangents, terms.delta_tangent, kept, context), centred


@triton.jit
def product_gradients(grad, product, weights, tile, context, MODS, MASKED: tl.constexpr):
    """The gradient of the scaled product and its tangent. `grad` is the tangent of dS."""
    terms, place, _ = tile
    first = MODS[TANGENT_GRADIENT](product, terms, place, context[SCALE], context[OPERANDS], not MASKED)
    if MODS[SCORE_GRADIENT] is not None:
        grad = MODS[SCORE_GRADIENT](product, grad, terms, place, context[SCALE], context[OPERANDS], not MASKED)
    return tl.where(weights == 0.0, 0.0, first), tl.where(weights == 0.0, 0.0, grad)
