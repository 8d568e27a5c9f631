"""The decoding kernel. It needs no work list: each program finds which of its own key tiles are visible.

`splits` describes most arguments. `context` always has the states, if there are any. Without them the mod decides.
`scales` are those of the keys and of the values, each (pointer, stride) or absent. `DIVIDES` says that a
divisor is among what the kernel checks.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.context import (
    KEY_COUNTS,
    OPERANDS,
    SCALE,
    KeyCounts,
    block_width,
    has_short_blocks,
    has_states,
)
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given, record
from flexattn.templates.common.rows import (
    COLUMN_STRIDE,
    HEAD_STRIDE,
    PADDED_DIM,
    POINTER,
    ROW_STRIDE,
    SLAB_STRIDE,
    row_pointers,
    whole_rows,
)
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    FIRST_VISIBLE,
    GAIN,
    LAST_VISIBLE,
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
from flexattn.templates.decoding.splits import (
    CACHED_PAGES,
    FIRST_PROGRAM,
    PAGE_SIZE,
    PAGE_TABLE,
    PAGE_TABLE_STRIDE,
    RUN,
    SUBSETS,
    Part,
    Parts,
    SplitWalk,
    finish_heads,
    first_run,
    head_pointers,
    locate_share,
    merged,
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
    result: Any
    running: Any
    sums: Any  # each row's sum of weights, in parts


@record
class Turns(NamedTuple):
    """The key tiles that a program takes next."""

    first: Any
    distance: Any
    number: Any
    chosen: Any = None  # a bit for each of a `ROUND` of them, unless they are simply the first `number`


@record
class Cache(NamedTuple):
    """Built where it is passed: assigned to a name, it would lose its constants."""

    key: Any
    value: Any
    pages: Any
    rows: Any


@triton.jit
def attention_decode(
    query, key, value, out, stats, parts, pages, scales, sizes, walk, placement, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, DIVIDES: tl.constexpr,
    INVARIANT: tl.constexpr, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences = Sequences(*placement)
    share, site = locate_share(tl.program_id(0), sizes, walk, sequences, FIRST_PROGRAM, ROWS)
    if site.q_len == 0:
        return
    k_scales, v_scales = scales
    split, splits = share.split, share.splits
    rows = rows_at(tl.arange(0, ROWS), share, site, sizes, ROWS)
    site = with_first_state(with_heads(site, rows.h[:, None]), sequences)
    q = Positions(rows.q[:, None], rows.q[:, None], tl.zeros([ROWS, 1], tl.int32))
    terms, kv_rows = steady_terms(q, site, context, MODS, False), Rows(share.kv_slab, share.kv_h)
    queries = tl.load(head_pointers(query, share.q_slab, rows.q, rows.h), mask=whole_rows(query, rows.real), other=0.0)
    own = OwnRows(terms, q, queries, head_scale(k_scales, share.kv_h))

    # So that the loop sums within threads: columns that are 8 apart are one thread's, unless warps share the rows.
    sums = tl.zeros([ROWS, 8 if ROWS >= 64 else TILE], tl.float32)
    running = no_scores_yet(tl.zeros([ROWS], tl.float32), terms[GAIN], MODS)
    empty = Accumulator(tl.zeros([ROWS, value[PADDED_DIM]], tl.float32), running, sums)
    low, high = tiles_in_range(own, site, context, MODS, TILE)
    if INVARIANT:
        part = Part(empty.result, tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32))
        for subset in range(split, tl.minimum(tl.cdiv(high, RUN), SUBSETS), splits):
            if first_run(subset, low) * RUN < high:
                state = take_subset(
                    empty,
                    subset,
                    low,
                    high,
                    Cache(key, value, pages, kv_rows),
                    own,
                    site,
                    context,
                    MODS,
                    TILE,
                    PRECISION,
                )
                part = merged(part, part_of(state, own, v_scales, share.kv_h, MODS, DIVIDES))
    else:
        state = take_share(
            empty, share, low, high, Cache(key, value, pages, kv_rows), own, site, context, MODS, TILE, PRECISION
        )
        part = part_of(state, own, v_scales, share.kv_h, MODS, DIVIDES)
    if splits == 1:
        finish_heads(out, stats, *part, rows, share.q_slab, site, sizes, PACKED)
    else:
        store_part(parts, part, part_rows(share, walk, tl.arange(0, ROWS), ROWS) + split, rows.real)


@triton.jit
def take_share(state, share, low, high, cache, own, site, context, MODS, TILE: tl.constexpr, PRECISION: tl.constexpr):
    """Each `splits`th tile."""
    split, splits = share.split, share.splits
    if has_states(context) or MODS[MASK] is not None:
        for start in range(low + split, high, splits * ROUND):
            turns = Turns(start, splits, *visible_tiles(start, splits, high, own, site, context, MODS, TILE, ROUND))
            state = take_tiles(state, turns, cache, own, site, context, MODS, TILE, PRECISION, True)
    else:
        turns = Turns(low + split, splits, tl.cdiv(tl.maximum(high - low - split, 0), splits))
        state = take_tiles(state, turns, cache, own, site, context, MODS, TILE, PRECISION, True)
    return state


@triton.jit
def take_subset(state, subset, low, high, cache, own, site, context, MODS, TILE: tl.constexpr, PRECISION: tl.constexpr):
    for run in range(first_run(subset, low), tl.cdiv(high, RUN), SUBSETS):
        start, end = tl.maximum(run * RUN, low), tl.minimum(run * RUN + RUN, high)
        if has_states(context) or MODS[MASK] is not None:
            turns = Turns(start, 1, *visible_tiles(start, 1, end, own, site, context, MODS, TILE, RUN))
        else:
            turns = Turns(start, 1, end - start)
        state = take_tiles(state, turns, cache, own, site, context, MODS, TILE, PRECISION, False)
    return state


@triton.jit
def part_of(state, own, v_scales, kv_h, MODS, DIVIDES: tl.constexpr):
    row_sum = tl.sum(state.sums, 1)
    maximum, factor = row_maximum(state.running, row_sum, own.terms[GAIN], MODS)
    if DIVIDES:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod divides an integer by 0, or reads out of range")
    elif MODS[READS_OUTSIDE] is not None:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod reads a tensor out of range at a visible pair")
    factor += tl.zeros_like(maximum)
    return Part(state.result * (factor * head_scale(v_scales, kv_h))[:, None], maximum, row_sum * factor)


@triton.jit
def head_scale(scales, kv_h):
    if is_given(scales):
        pointer, stride = scales
        return tl.load(pointer + kv_h * stride)
    else:
        return 1.0


@triton.jit
def tiles_in_range(own, site, context, MODS, TILE: tl.constexpr):
    """The first tile that a row may see, and the end of them. A block listed as full would overrule the mod."""
    low, end = site.kv_len * 0, site.kv_len
    if not has_states(context):
        place, zeros = place_of(own.q, own.q, site, False), own.q.step
        if MODS[FIRST_VISIBLE] is not None:
            first = tl.min(zeros + MODS[FIRST_VISIBLE](own.terms, place, context[SCALE], context[OPERANDS], False))
            low = tl.maximum(low, first)
        if MODS[LAST_VISIBLE] is not None:
            last = tl.max(zeros + MODS[LAST_VISIBLE](own.terms, place, context[SCALE], context[OPERANDS], False))
            end = tl.maximum(tl.minimum(last, end - 1), -1) + 1
    return tl.minimum(low, site.kv_len) // TILE, tl.cdiv(end, TILE)


@triton.jit
def without_states(context):
    return context[SCALE], context[OPERANDS], (0,), (0,)


@triton.jit
def visible_tiles(start, splits, high, own, site, context, MODS, TILE: tl.constexpr, COUNT: tl.constexpr):
    """Of this program's next `COUNT` tiles, how many have a key that some row may see, and a bit for each of those."""
    turns = tl.arange(0, COUNT)
    seen = tl.zeros([COUNT], tl.int32)
    if has_states(context):
        BLOCK: tl.constexpr = block_width(context)
        first = ((start + turns * splits) * TILE)[None, :]
        for block in range(1 if BLOCK % TILE == 0 else (TILE - 1) // BLOCK + 2):
            kv = tl.maximum((first // BLOCK + block) * BLOCK, first)
            states = pair_states(own.q.whole, tl.where(kv < first + TILE, kv, site.kv_len), site, context)
            seen |= tl.max(states.to(tl.int32), 0)
    else:
        for turn in range(tl.minimum(tl.cdiv(high - start, splits), COUNT)):
            kv = across((start + turn * splits) * TILE, tl.arange(0, TILE))
            tile = Tile(own.terms, place_of(own.q, kv, site, False), own.q.whole)
            visible = visible_pairs(tile, start * 0 + PARTIAL, site, context, MODS, False)
            seen = tl.where(turns == turn, tl.max(visible.to(tl.int32)), seen)
    seen = tl.minimum(seen, 1)
    return tl.sum(seen, 0), tl.sum(seen.to(tl.int64) << turns.to(tl.int64), 0)


@triton.jit
def take_tiles(
    state, turns, cache, own, site, context, MODS, TILE: tl.constexpr, PRECISION: tl.constexpr, ANY_DTYPE: tl.constexpr
):
    """Without `ANY_DTYPE`, the weights are rounded to the queries' dtype whatever the cache's is."""
    result, running, sums = state
    queries = parts_of(own.queries, PRECISION)
    # Each turn's place and pages are found a turn ahead, which lets the compiler prefetch the tiles that they name.
    first, bits = next_tile(turns, 0, turns.number if turns.chosen is None else turns.chosen, TILE)
    entries = page_entries(cache.pages, site, first, TILE)
    for number in range(turns.number):
        next_first, bits = next_tile(turns, number + 1, bits, TILE)
        next_entries = page_entries(cache.pages, site, next_first, TILE)  # first, or it would queue behind the tiles
        keys, values, present = load_tile(*cache, entries, first, site, context, own.queries.dtype, TILE, ANY_DTYPE)
        product = pair_products(queries, parts_of(keys, PRECISION), PRECISION, False) * own.k_scale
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
        weights = running_weights(scores, running, own.terms[GAIN], MODS)
        sums = add_weights(sums, weights, rescale)
        rounded = parts_of(weights.to(values.dtype), PRECISION)
        result = add_product(result * rescale[:, None], rounded, parts_of(values, PRECISION), PRECISION)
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


@triton.constexpr_function
def starts_anywhere(page_size, tile):
    """Whether a tile may start within one page and go on in the next."""
    return page_size % tile != 0 and tile % page_size != 0


@triton.jit
def pages_on(first, SIZE: tl.constexpr, TILE: tl.constexpr):
    """For each key of such a tile, how many pages it lies after the first key's."""
    PIECE: tl.constexpr = min(SIZE & -SIZE, TILE)  # these keys share a page, and so the compiler finds it once
    places = tl.arange(0, TILE) // PIECE * PIECE
    if SIZE > TILE:
        return (places >= SIZE - first % SIZE).to(tl.int32)
    else:
        return ((places + first % SIZE).to(tl.uint32) // SIZE).to(tl.int32)


@triton.jit
def page_entries(pages, site, first, TILE: tl.constexpr):
    """Each key's entry in the page table."""
    if not is_given(pages):
        return first
    else:
        SIZE: tl.constexpr = pages[PAGE_SIZE]
        row = pages[PAGE_TABLE] + (site.b.to(tl.int64) * pages[PAGE_TABLE_STRIDE] + first // SIZE)
        if starts_anywhere(SIZE, TILE):
            steps, first = pages_on(first, SIZE, TILE), first - first % SIZE
        else:
            steps = tl.arange(0, TILE) // SIZE
        return tl.load(row + steps, mask=first + steps * SIZE < site.kv_len, other=-1)


@triton.jit
def load_tile(
    key,
    value,
    pages,
    rows,
    entries,
    first,
    site,
    context,
    DTYPE: tl.constexpr,
    TILE: tl.constexpr,
    ANY_DTYPE: tl.constexpr,
):
    """Keys and values, which are 0 beyond the length, and which of the others are there.

    A short block's padding is not, nor are the keys of a page that is -1 or wrong. Those are 0 too.
    """
    kv = first + tl.arange(0, TILE)
    inside, present = kv < site.kv_len, tl.full([TILE], True, tl.int1)
    if has_short_blocks(context):
        counts, width = KeyCounts(*context[KEY_COUNTS])
        present &= kv % width < tl.load(counts + kv // width, mask=inside, other=0)
    if is_given(pages):
        present &= (entries >= 0) & (entries < pages[CACHED_PAGES])
        keys = slot_pointers(key, entries, rows.head, first, pages[PAGE_SIZE])
        values = slot_pointers(value, entries, rows.head, first, pages[PAGE_SIZE])
    else:
        keys, values = row_pointers(key, rows, first, TILE), row_pointers(value, rows, first, TILE)
    keys = tl.load(keys, mask=whole_rows(key, inside & present), other=0.0)
    values = tl.load(values, mask=whole_rows(value, inside & present), other=0.0)
    # float16 holds any float8 and any weight, and takes a third of the instructions to reach.
    IN_FLOAT16: tl.constexpr = ANY_DTYPE and values.dtype.primitive_bitwidth == 8 and DTYPE == tl.bfloat16
    return converted(keys, DTYPE), converted(values, tl.float16 if IN_FLOAT16 else DTYPE), present


@triton.jit
def slot_pointers(tensor, page, kv_h, first, SIZE: tl.constexpr):
    TILE: tl.constexpr = page.shape[0]
    start = kv_h.to(tl.int64) * tensor[HEAD_STRIDE]
    if SIZE > TILE or starts_anywhere(SIZE, TILE):
        start += (first % SIZE).to(tl.int64) * tensor[ROW_STRIDE]
    slots = tl.arange(0, TILE) if starts_anywhere(SIZE, TILE) else tl.arange(0, TILE) % SIZE
    slots, across_head = slots.to(tl.int64), tl.arange(0, tensor[PADDED_DIM]).to(tl.int64)
    in_page = tensor[POINTER] + start
    in_page += slots[:, None] * tensor[ROW_STRIDE] + across_head[None, :] * tensor[COLUMN_STRIDE]
    page_start = page.to(tl.int64) * tensor[SLAB_STRIDE]
    if starts_anywhere(SIZE, TILE):  # the slots have run on beyond the first page
        page_start -= pages_on(first, SIZE, TILE).to(tl.int64) * (SIZE * tl.cast(tensor[ROW_STRIDE], tl.int64))
    return in_page + page_start[:, None]


@triton.jit
def converted(tile, DTYPE: tl.constexpr):
    """Where the hardware lacks float8, it arrives as bytes. Moved into a float16, they are 256 times too small."""
    if tile.dtype == tl.uint8:
        word = tile.to(tl.uint16)
        bits = tl.where(word & 127 == 127, 0x7E00, (word & 128) << 8 | (word & 127) << 7).to(tl.uint16)  # NaN stays
        tile = bits.to(tl.float16, bitcast=True) * 256
    elif tile.dtype == tl.float8e4nv and DTYPE == tl.bfloat16:  # the direct conversion takes a slow instruction
        tile = tile.to(tl.float32)
    return tile.to(DTYPE)
