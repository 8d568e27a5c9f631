"""The decoding kernel's loops over key tiles. They need no work list: each program finds which of its own are visible.

`context` always has the states, if there are any. Without them the mod decides.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import OPERANDS, SCALE, block_width, has_states
from flexattn.templates.common.invariance import Part, invariant_weights, partial_sums, pinned, pinned_if_converted
from flexattn.templates.common.pages import load_tile, page_entries, scaled_product
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    GAIN,
    MASK,
    PARTIAL,
    READS_OUTSIDE,
    Tile,
    across,
    add_weights,
    pair_states,
    place_of,
    raise_maximum,
    row_maximum,
    running_weights,
    tile_scores,
    tile_terms,
    visible_pairs,
)
from flexattn.templates.decoding.float8 import add_pair_products, is_in_pairs, unpaired_keys
from flexattn.templates.decoding.saving import places_in, save_scores, store_places

#: The tiles that are searched at once: a bit each
ROUND = tl.constexpr(64)

#: Of a matrix instruction. A tile of half as many halves the softmax, and is padded for the products alone.
PRODUCT_ROWS = tl.constexpr(16)

# The fields of `HOW`. `PINS` is as `pinned` takes it, and `DIVIDES` says that a divisor is among what is checked.
# `IN_GROUPS` is for `step`.
TILE_KEYS, PRECISION, INVARIANT, PINS, DIVIDES, IN_GROUPS = (tl.constexpr(number) for number in range(6))


@record
class OwnRows(NamedTuple):
    """What a program keeps across its key tiles."""

    terms: Any
    q: Any  # `Positions`
    queries: Any
    k_scale: Any


@record
class Accumulator(NamedTuple):
    result: Any  # one tile, or two: see `float8`
    running: Any
    sums: Any  # each row's sum of weights, in parts


@record
class Turns(NamedTuple):
    """The key tiles that a program takes next."""

    first: Any
    distance: Any
    number: Any
    chosen: Any = None  # a bit for each of a `ROUND` of them, unless they are simply the first `number`


@triton.constexpr_function
def may_hide(context, mask):
    """Tiles within the rows' range."""
    return has_states(context) or mask is not None


@triton.jit
def take_range(state, first, end, distance, cache, saved, own, site, context, HOW, MODS):
    """Of key tiles. Given `SavedTiles`, it only fills those in."""
    MAY_HIDE: tl.constexpr = may_hide(context, MODS[MASK])
    if is_given(saved):
        tl.static_assert(is_given(saved.seen) == MAY_HIDE)
    if MAY_HIDE:
        for number in range(tl.cdiv(end - first, distance * ROUND)):  # see `attend.attend` for why it counts
            start = first + number * distance * ROUND
            seen = visible_tiles(start, distance, end, own, site, context, MODS, HOW[TILE_KEYS])
            if is_given(saved):
                tiles = start + tl.arange(0, ROUND) * distance
                tl.store(saved.seen + tiles, seen, mask=tiles < end)
            turns = Turns(start, distance, *counted(seen))
            state = take_tiles(state, turns, cache, saved, own, site, context, HOW, MODS)
    else:
        turns = Turns(first, distance, tl.cdiv(tl.maximum(end - first, 0), distance))
        state = take_tiles(state, turns, cache, saved, own, site, context, HOW, MODS)
    return state


@triton.jit
def counted(seen):
    """How many, and a bit for each."""
    return tl.sum(seen, 0), tl.sum(seen.to(tl.int64) << tl.arange(0, ROUND).to(tl.int64), 0)


@triton.jit
def take_tiles(state, turns, cache, saved, own, site, context, HOW, MODS):
    TILE: tl.constexpr = HOW[TILE_KEYS]
    queries = parts_of(own.queries, HOW[PRECISION])
    # Each turn's place and pages are found a turn ahead, which lets the compiler prefetch the tiles that they name.
    first, bits = next_tile(turns, 0, turns.number if turns.chosen is None else turns.chosen, TILE)
    entries = page_entries(cache.pages, site, first, TILE)
    for number in range(turns.number):
        next_first, bits = next_tile(turns, number + 1, bits, TILE)
        next_entries = page_entries(cache.pages, site, next_first, TILE)  # first, or it would queue behind the tiles
        keys, values, present = load_tile(
            *cache, entries, first, site, context, own.queries.dtype, TILE, not HOW[INVARIANT]
        )
        if is_in_pairs(cache.key):
            keys = unpaired_keys(keys, own.queries.dtype)
        else:
            keys = pinned_if_converted(keys, cache.key, HOW[PINS])
            values = pinned_if_converted(values, cache.value, HOW[PINS])
        scores = scores_of(queries, keys, present, first, own, site, context, HOW, MODS)
        if is_given(saved):
            kv = first + tl.arange(0, TILE)
            places = places_in(cache.value, cache.pages, cache.rows, entries, kv, present & (kv < site.kv_len))
            store_places(saved, cache.value, kv, places)
            save_scores(saved, first, scores, tl.arange(0, scores.shape[0]), tl.arange(0, TILE))
        else:
            state = add_tile(state, scores, values, own, HOW, MODS)
        first, entries = next_first, next_entries
    return state


@triton.jit
def without_states(context):
    return context[SCALE], context[OPERANDS], (0,), (0,)


@triton.jit
def visible_tiles(start, splits, high, own, site, context, MODS, TILE: tl.constexpr, turns=None):
    """Of this program's next `ROUND` tiles, which have a key that some row may see. Gluon gives their numbers."""
    turns = tl.arange(0, ROUND) if turns is None else turns
    seen = turns * 0
    if has_states(context):
        BLOCK: tl.constexpr = block_width(context)
        first = ((start + turns * splits) * TILE)[None, :]
        for block in range(1 if BLOCK % TILE == 0 else (TILE - 1) // BLOCK + 2):
            kv = tl.maximum((first // BLOCK + block) * BLOCK, first)
            states = pair_states(own.q.whole, tl.where(kv < first + TILE, kv, site.kv_len), site, context)
            seen |= tl.max(states.to(tl.int32), 0)
    else:
        for turn in range(tl.minimum(tl.cdiv(high - start, splits), ROUND)):
            visible = is_visible(across((start + turn * splits) * TILE, tl.arange(0, TILE)), own, site, context, MODS)
            seen = tl.where(turns == turn, tl.max(visible.to(tl.int32)), seen)
    return tl.where(start + turns * splits < high, tl.minimum(seen, 1), 0)


@triton.jit
def next_tile(turns, number, bits, TILE: tl.constexpr):
    """Its first key, and the bits that are left. After the last turn, the place means nothing but is not negative."""
    if turns.chosen is not None:
        rest = bits & (bits - 1)
        exponent = (bits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255  # of the lowest bit
        return (turns.first + tl.maximum(exponent - 127, 0) * turns.distance) * TILE, rest
    else:
        return (turns.first + number * turns.distance) * TILE, bits


@triton.jit
def scores_of(queries, keys, present, first, own, site, context, HOW, MODS):
    TILE: tl.constexpr = HOW[TILE_KEYS]
    product = pair_products(queries, parts_of(keys, HOW[PRECISION]), HOW[PRECISION], False)
    product = without_padding(product, own.q.whole.shape[0])
    product = scaled_product(product, own.k_scale) if HOW[INVARIANT] else product * own.k_scale
    return modified_scores(product, present, first, tl.arange(0, TILE), own, site, context, MODS)


@triton.jit
def tile_at(kv, own, site, context, MODS):
    place = place_of(own.q, kv, site, False)
    return Tile(tile_terms(own.terms, place, context, MODS, True), place, own.q.whole)


@triton.jit
def is_visible(kv, own, site, context, MODS):
    return visible_pairs(tile_at(kv, own, site, context, MODS), site.q_len * 0 + PARTIAL, site, context, MODS, False)


@triton.jit
def modified_scores(product, present, first, columns, own, site, context, MODS):
    kv = across(first, columns)
    tile, visible, states = tile_at(kv, own, site, context, MODS), present[None, :], first * 0 + PARTIAL
    if has_states(context):  # a state serves as an entry: it is odd where the mod applies
        probes = kv.whole if block_width(context) % int(product.shape[1]) else first
        states = pair_states(own.q.whole, probes, site, context).to(tl.int32)
        visible = visible & (states != 0)
    scores = tile_scores(product, tile, states, site, without_states(context), MODS, True, False)
    return tl.where(visible, scores, float("-inf"))


@triton.jit
def add_tile(state, scores, values, own, HOW, MODS):
    result, running, sums = state
    running, rescale = raise_maximum(tl.max(scores, 1), running, own.terms[GAIN], MODS)
    if HOW[INVARIANT]:
        weights = invariant_weights(scores, running, own.terms[GAIN], MODS)
        sums = tl.fma(sums, rescale[:, None], partial_sums(weights))
    else:
        weights = running_weights(scores, running, own.terms[GAIN], MODS)
        sums = add_weights(sums, weights, rescale)
    if weights.shape[0] < PRODUCT_ROWS:
        rescale = tl.reshape(tl.broadcast_to(rescale[None, :], [2, weights.shape[0]]), [PRODUCT_ROWS])
    weights = pinned(with_padding(weights), HOW[PINS])
    if len(result) == 2:
        result = add_pair_products(result, rescale, weights.to(own.queries.dtype), values)
    else:
        rounded, values = parts_of(weights.to(values.dtype), HOW[PRECISION]), parts_of(values, HOW[PRECISION])
        result = (add_product(result[0] * rescale[:, None], rounded, values, HOW[PRECISION]),)
    return Accumulator(result, running, sums)


@triton.jit
def part_of(result, running, row_sum, gain, v_scale, HOW, MODS):
    maximum, factor = row_maximum(running, row_sum, gain, MODS)
    if HOW[DIVIDES]:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod divides an integer by 0, or reads out of range")
    elif MODS[READS_OUTSIDE] is not None:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod reads a tensor out of range at a visible pair")
    factor = tl.broadcast(tl.cast(factor, tl.float32), maximum)[0]
    return Part(result * (factor * v_scale)[:, None], maximum, row_sum * factor)


@triton.jit
def with_padding(tile):
    """Triton would pad with copies, and make them again for each instruction."""
    if tile.shape[0] < PRODUCT_ROWS:
        tile = tl.reshape(tl.permute(tl.join(tile, tl.zeros_like(tile)), 2, 0, 1), [PRODUCT_ROWS, tile.shape[1]])
    return tile


@triton.jit
def without_padding(tile, ROWS: tl.constexpr):
    if ROWS < PRODUCT_ROWS:
        tile, _ = tl.split(tl.permute(tl.reshape(tile, [2, ROWS, tile.shape[1]]), 1, 2, 0))
    return tile
