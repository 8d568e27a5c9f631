"""The decoding kernel. It needs no work list: each program finds which of its own key tiles are visible.

`splits` describes most arguments. `context` always has the states, if there are any. Without them the mod decides.
`DIVIDES` says that a divisor is among what the kernel checks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import (
    OPERANDS,
    SCALE,
    block_width,
    has_states,
)
from flexattn.templates.common.invariance import (
    SUM_PARTS,
    Part,
    chunk_count,
    chunk_of,
    first_tile_of,
    invariant_weights,
    merged,
    no_part,
    partial_sums,
    pinned,
    pinned_if_converted,
    whole_sums,
)
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import Cache, check_pages, head_scale, load_tile, page_entries, scaled_product
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import (
    PADDED_DIM,
    whole_rows,
)
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    GAIN,
    MASK,
    PARTIAL,
    READS_OUTSIDE,
    Positions,
    Statistics,
    Tile,
    across,
    add_weights,
    no_scores_yet,
    pair_states,
    place_of,
    raise_maximum,
    row_maximum,
    running_weights,
    steady_terms,
    tile_scores,
    visible_pairs,
)
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.float8 import (
    add_pair_products,
    even_columns_first,
    in_float16,
    is_in_pairs,
    unpaired_keys,
)
from flexattn.templates.decoding.splits import (
    FIRST_PROGRAM,
    KV_LENS,
    MOST,
    ROOM,
    Parts,
    SplitWalk,
    finish_heads,
    following,
    head_pointers,
    is_spare,
    locate_share,
    part_rows,
    rows_at,
    store_part,
    with_heads,
)

#: The tiles that are searched at once: a bit each
ROUND = tl.constexpr(64)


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


@triton.jit
def attention_decode(
    query, key, value, out, stats, parts, pages, scales, sizes, walk, placement, few, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, DIVIDES: tl.constexpr,
    INVARIANT: tl.constexpr, PINS: tl.constexpr, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), tl.program_id(0)
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]))
            return
    if is_spare(number, walk, sequences, FIRST_PROGRAM):
        return
    if INVARIANT:  # its shares are bounded by a page table's room, and far too many for a program each
        while number < walk.shares:
            share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS)
            if site.q_len > 0:
                attend(
                    share, site, query, key, value, out, stats, parts, pages, scales, sizes, walk, sequences, context,
                    ROWS, TILE, PACKED, PRECISION, DIVIDES, INVARIANT, PINS, MODS,
                )  # fmt: skip
            number = following(number, site, walk)
    else:
        share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS)
        if site.q_len > 0:
            attend(
                share, site, query, key, value, out, stats, parts, pages, scales, sizes, walk, sequences, context,
                ROWS, TILE, PACKED, PRECISION, DIVIDES, INVARIANT, PINS, MODS,
            )  # fmt: skip


@triton.jit
def attend(
    share, site, query, key, value, out, stats, parts, pages, scales, sizes, walk, sequences, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, DIVIDES: tl.constexpr,
    INVARIANT: tl.constexpr, PINS: tl.constexpr, MODS,
):  # fmt: skip
    k_scales, v_scales = scales
    split, splits = share.split, share.splits
    rows = rows_at(tl.arange(0, ROWS), share, site, sizes, ROWS)
    site = with_first_state(with_heads(site, rows.h[:, None]), sequences)
    q = Positions(rows.q[:, None], rows.q[:, None], tl.zeros([ROWS, 1], tl.int32))
    terms, kv_rows = steady_terms(q, site, context, MODS, False), Rows(share.kv_slab, share.kv_h)
    queries = tl.load(head_pointers(query, share.q_slab, rows.q, rows.h), mask=whole_rows(query, rows.real), other=0.0)
    k_scale = head_scale(k_scales, share.kv_h)
    if is_in_pairs(key):
        queries = pinned(even_columns_first(queries), PINS)
    elif is_in_pairs(value):
        queries, unit = in_float16(queries)
        k_scale *= unit
    own = OwnRows(terms, q, queries, k_scale)

    # So that the loop sums within threads: columns that are 8 apart are one thread's, unless warps share the rows.
    sums = tl.zeros([ROWS, min(SUM_PARTS, TILE // 2) if INVARIANT else 8 if ROWS >= 64 else TILE], tl.float32)
    running = no_scores_yet(tl.zeros([ROWS], tl.float32), terms[GAIN], MODS)
    zeros = tl.zeros([ROWS, value[PADDED_DIM]], tl.float32)
    empty = Accumulator((zeros, zeros) if is_in_pairs(value) else (zeros,), running, sums)
    low, high = tiles_in_range(terms, q, site, context, MODS, TILE)
    if INVARIANT:
        part = no_part(ROWS, out[PADDED_DIM])
        first = tl.maximum(chunk_of(low, TILE), split)
        for chunk in range(first, tl.minimum(chunk_count(high, TILE), tl.where(splits > 1, split + 1, MOST))):
            start, end = tl.maximum(first_tile_of(chunk, TILE), low), tl.minimum(first_tile_of(chunk + 1, TILE), high)
            state = take_range(
                empty, start, end, 1, Cache(key, value, pages, kv_rows), own, site, context, MODS,
                TILE, PRECISION, True, PINS,
            )  # fmt: skip
            part = merged(part, part_of(state, whole_sums(state.sums), own, v_scales, share.kv_h, MODS, DIVIDES))
    else:
        state = take_range(
            empty, low + split, high, splits, Cache(key, value, pages, kv_rows), own, site, context, MODS,
            TILE, PRECISION, False, False,
        )  # fmt: skip
        part = part_of(state, tl.sum(state.sums, 1), own, v_scales, share.kv_h, MODS, DIVIDES)
    if splits == 1:
        finish_heads(out, stats, *part, rows, share.q_slab, site, sizes, PACKED)
    else:
        store_part(parts, part, part_rows(share, walk, tl.arange(0, ROWS), ROWS) + split, rows.real)


@triton.jit
def take_range(
    state, first, end, distance, cache, own, site, context, MODS,
    TILE: tl.constexpr, PRECISION: tl.constexpr, INVARIANT: tl.constexpr, PINS: tl.constexpr,
):  # fmt: skip
    """Of key tiles."""
    if has_states(context) or MODS[MASK] is not None:
        for start in range(first, end, distance * ROUND):
            turns = Turns(start, distance, *visible_tiles(start, distance, end, own, site, context, MODS, TILE))
            state = take_tiles(state, turns, cache, own, site, context, MODS, TILE, PRECISION, INVARIANT, PINS)
    else:
        turns = Turns(first, distance, tl.cdiv(tl.maximum(end - first, 0), distance))
        state = take_tiles(state, turns, cache, own, site, context, MODS, TILE, PRECISION, INVARIANT, PINS)
    return state


@triton.jit
def part_of(state, row_sum, own, v_scales, kv_h, MODS, DIVIDES: tl.constexpr):
    maximum, factor = row_maximum(state.running, row_sum, own.terms[GAIN], MODS)
    if DIVIDES:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod divides an integer by 0, or reads out of range")
    elif MODS[READS_OUTSIDE] is not None:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod reads a tensor out of range at a visible pair")
    factor += tl.zeros_like(maximum)
    result = tl.interleave(*state.result) if len(state.result) == 2 else state.result[0]
    return Part(result * (factor * head_scale(v_scales, kv_h))[:, None], maximum, row_sum * factor)


@triton.jit
def without_states(context):
    return context[SCALE], context[OPERANDS], (0,), (0,)


@triton.jit
def visible_tiles(start, splits, high, own, site, context, MODS, TILE: tl.constexpr):
    """Of this program's next `ROUND` tiles, how many have a key that some row may see, and a bit for each of those."""
    turns = tl.arange(0, ROUND)
    seen = tl.zeros([ROUND], tl.int32)
    if has_states(context):
        BLOCK: tl.constexpr = block_width(context)
        first = ((start + turns * splits) * TILE)[None, :]
        for block in range(1 if BLOCK % TILE == 0 else (TILE - 1) // BLOCK + 2):
            kv = tl.maximum((first // BLOCK + block) * BLOCK, first)
            states = pair_states(own.q.whole, tl.where(kv < first + TILE, kv, site.kv_len), site, context)
            seen |= tl.max(states.to(tl.int32), 0)
    else:
        for turn in range(tl.minimum(tl.cdiv(high - start, splits), ROUND)):
            kv = across((start + turn * splits) * TILE, tl.arange(0, TILE))
            tile = Tile(own.terms, place_of(own.q, kv, site, False), own.q.whole)
            visible = visible_pairs(tile, start * 0 + PARTIAL, site, context, MODS, False)
            seen = tl.where(turns == turn, tl.max(visible.to(tl.int32)), seen)
    seen = tl.where(start + turns * splits < high, tl.minimum(seen, 1), 0)
    return tl.sum(seen, 0), tl.sum(seen.to(tl.int64) << turns.to(tl.int64), 0)


@triton.jit
def take_tiles(
    state, turns, cache, own, site, context, MODS,
    TILE: tl.constexpr, PRECISION: tl.constexpr, INVARIANT: tl.constexpr, PINS: tl.constexpr,
):  # fmt: skip
    result, running, sums = state
    queries = parts_of(own.queries, PRECISION)
    # Each turn's place and pages are found a turn ahead, which lets the compiler prefetch the tiles that they name.
    first, bits = next_tile(turns, 0, turns.number if turns.chosen is None else turns.chosen, TILE)
    entries = page_entries(cache.pages, site, first, TILE)
    for number in range(turns.number):
        next_first, bits = next_tile(turns, number + 1, bits, TILE)
        next_entries = page_entries(cache.pages, site, next_first, TILE)  # first, or it would queue behind the tiles
        keys, values, present = load_tile(*cache, entries, first, site, context, own.queries.dtype, TILE, not INVARIANT)
        if is_in_pairs(cache.key):
            keys = unpaired_keys(keys, own.queries.dtype)
        else:
            keys, values = pinned_if_converted(keys, cache.key, PINS), pinned_if_converted(values, cache.value, PINS)
        product = pair_products(queries, parts_of(keys, PRECISION), PRECISION, False)
        product = scaled_product(product, own.k_scale) if INVARIANT else product * own.k_scale
        kv = across(first, tl.arange(0, TILE))
        tile = Tile(own.terms, place_of(own.q, kv, site, False), own.q.whole)
        visible, states = present[None, :], first * 0 + PARTIAL
        if has_states(context):  # a state serves as an entry: it is odd where the mod applies
            probes = kv.whole if block_width(context) % TILE else tl.full([1, 1], first, tl.int32)
            states = pair_states(own.q.whole, probes, site, context).to(tl.int32)
            visible = visible & (states != 0)
        scores = tile_scores(product, tile, states, site, without_states(context), MODS, True, False)
        scores = tl.where(visible, scores, float("-inf"))
        running, rescale = raise_maximum(tl.max(scores, 1), running, own.terms[GAIN], MODS)
        if INVARIANT:
            weights = invariant_weights(scores, running, own.terms[GAIN], MODS)
            sums = tl.fma(sums, rescale[:, None], partial_sums(weights))
        else:
            weights = running_weights(scores, running, own.terms[GAIN], MODS)
            sums = add_weights(sums, weights, rescale)
        if len(result) == 2:
            result = add_pair_products(result, rescale, pinned(weights, PINS).to(own.queries.dtype), values)
        else:
            rounded = parts_of(pinned(weights, PINS).to(values.dtype), PRECISION)
            result = (add_product(result[0] * rescale[:, None], rounded, parts_of(values, PRECISION), PRECISION),)
        first, entries = next_first, next_entries
    return Accumulator(result, running, sums)


@triton.jit
def next_tile(turns, number, bits, TILE: tl.constexpr):
    """Its first key, and the bits that are left. After the last turn, the place means nothing but is not negative."""
    if turns.chosen is not None:
        rest = bits & (bits - 1)
        exponent = (bits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255  # of the lowest bit
        return (turns.first + tl.maximum(exponent - 127, 0) * turns.distance) * TILE, rest
    else:
        return (turns.first + number * turns.distance) * TILE, bits
