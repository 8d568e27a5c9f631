"""The decoding kernel. It needs no work list: each program finds which of its own key tiles are visible.

`splits` describes most arguments. `context` always has the states, if there are any. Without them the mod decides.

    pages   (page table, the stride of its rows, the pages in the cache, their size); absent if the keys are contiguous
    scales  (of the keys, of the values), each (pointer, stride) or absent
    source  (key, value, pages, (slab, key head)). Assigned to a name, it would lose its constants.
    own     (terms, the queries' positions as `scores.down` gives them)
"""

import triton
import triton.language as tl

from flexattn.templates.common.rows import row_pointers, whole_rows
from flexattn.templates.common.scores import (
    FAULTY_SCORE,
    FIRST_VISIBLE,
    LAST_VISIBLE,
    MASK,
    PARTIAL,
    READS_OUTSIDE,
    across,
    no_scores_yet,
    pair_states,
    place_of,
    row_maximum,
    softmax_step,
    steady_terms,
    tile_scores,
    visible_pairs,
)
from flexattn.templates.decoding.splits import (
    FIRST_PROGRAM,
    finish_heads,
    head_pointers,
    locate_share,
    part_rows,
    rows_at,
    with_heads,
)

#: The tiles that are searched at once: a bit each
ROUND = tl.constexpr(64)


@triton.jit
def attention_decode(
    query, key, value, out, stats, parts, pages, scales, sizes, walk, table, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, MODS,
):  # fmt: skip
    share, site, slabs = locate_share(tl.program_id(0), sizes, walk, table, FIRST_PROGRAM, ROWS)
    if site[2] == 0:
        return
    kv_h, split, splits = share[1], share[3], share[4]
    rows = rows_at(tl.arange(0, ROWS), share, site, sizes, ROWS)
    site = with_heads(site, rows[1][:, None], table)
    q = (rows[0][:, None], rows[0][:, None], tl.zeros([ROWS, 1], tl.int32))
    own, kv_rows = (steady_terms(q, site, context, MODS, False), q), (slabs[1], kv_h)
    queries = tl.load(head_pointers(query, slabs[0], rows[0], rows[1]), mask=whole_rows(query, rows[2]), other=0.0)
    held = (queries, head_scale(scales[0], kv_h))

    total = tl.zeros([ROWS], tl.float32)
    state = (tl.zeros([ROWS, value[6]], tl.float32), no_scores_yet(total, own[0][0], MODS), total)
    low, high = tiles_in_range(own, site, context, MODS, TILE)
    if len(context[2]) > 1 or MODS[MASK] is not None:
        for start in range(low + split, high, splits * ROUND):
            turns = (start, splits) + visible_tiles(start, splits, high, own, site, context, MODS, TILE)
            state = take_tiles(
                state, turns, held, (key, value, pages, kv_rows), own, site, context, MODS, TILE, PRECISION
            )
    else:
        turns = (low + split, splits, tl.cdiv(tl.maximum(high - low - split, 0), splits))
        state = take_tiles(state, turns, held, (key, value, pages, kv_rows), own, site, context, MODS, TILE, PRECISION)

    maximum, factor = row_maximum(state[1], state[2], own[0][0], MODS)
    if MODS[READS_OUTSIDE] is not None:
        tl.device_assert(maximum != FAULTY_SCORE, "flexattn: score_mod reads a tensor out of range at a visible pair")
    factor += tl.zeros_like(maximum)
    state = (state[0] * (factor * head_scale(scales[1], kv_h))[:, None], maximum, state[2] * factor)
    if splits == 1:
        finish_heads(out, stats, state, rows, slabs[0], site, sizes, PACKED)
    else:
        places = part_rows(share, walk, split, tl.arange(0, ROWS), ROWS)
        tl.store(parts[0] + places[:, None] * value[6] + tl.arange(0, value[6]), state[0], mask=rows[2][:, None])
        tl.store(parts[1] + 2 * places, state[1], mask=rows[2])
        tl.store(parts[1] + 2 * places + 1, state[2], mask=rows[2])


@triton.jit
def head_scale(scale, kv_h):
    if len(scale) > 1:
        return tl.load(scale[0] + kv_h * scale[1])
    else:
        return 1.0


@triton.jit
def tiles_in_range(own, site, context, MODS, TILE: tl.constexpr):
    """The first tile that a row may see, and the end of them. A block listed as full would overrule the mod."""
    low, end = site[3] * 0, site[3]
    if len(context[2]) == 1:
        place, spread = place_of(own[1], own[1], site, False), own[1][2]
        if MODS[FIRST_VISIBLE] is not None:
            low = tl.maximum(low, tl.min(spread + MODS[FIRST_VISIBLE](own[0], place, context[0], context[1], False)))
        if MODS[LAST_VISIBLE] is not None:
            last = tl.max(spread + MODS[LAST_VISIBLE](own[0], place, context[0], context[1], False))
            end = tl.maximum(tl.minimum(last, end - 1), -1) + 1
    return tl.minimum(low, site[3]) // TILE, tl.cdiv(end, TILE)


@triton.jit
def without_states(context):
    return context[0], context[1], (0,), (0,)


@triton.jit
def visible_tiles(start, splits, high, own, site, context, MODS, TILE: tl.constexpr):
    """Of this program's next tiles, how many have a key that some row may see, and a bit for each of those."""
    turns = tl.arange(0, ROUND)
    seen = tl.zeros([ROUND], tl.int32)
    if len(context[2]) > 1:
        WIDTH: tl.constexpr = context[2][6]
        first = ((start + turns * splits) * TILE)[None, :]
        for block in range(1 if WIDTH % TILE == 0 else (TILE - 1) // WIDTH + 2):
            kv = tl.maximum((first // WIDTH + block) * WIDTH, first)
            states = pair_states(own[1][0], tl.where(kv < first + TILE, kv, site[3]), site, context)
            seen |= tl.max(states.to(tl.int32), 0)
    else:
        for turn in range(tl.minimum(tl.cdiv(high - start, splits), ROUND)):
            kv = across((start + turn * splits) * TILE, tl.arange(0, TILE))
            tile = (own[0], place_of(own[1], kv, site, False), own[1][0])
            visible = visible_pairs(tile, start * 0 + PARTIAL, site, context, MODS, False)
            seen = tl.where(turns == turn, tl.max(visible.to(tl.int32)), seen)
    seen = tl.minimum(seen, 1)
    return tl.sum(seen, 0), tl.sum(seen.to(tl.int64) << turns.to(tl.int64), 0)


@triton.jit
def take_tiles(state, turns, held, source, own, site, context, MODS, TILE: tl.constexpr, PRECISION: tl.constexpr):
    """`turns` is (the first tile, the distance between tiles, how many to take), and then perhaps which, as bits."""
    result, running, total = state
    queries, k_scale = held
    # Each turn's place and pages are found a turn ahead, which lets the compiler prefetch the tiles that they name.
    first, bits = next_tile(turns, 0, turns[-1], TILE)
    entries = page_entries(source[2], site, first, TILE)
    for number in range(turns[2]):
        next_first, bits = next_tile(turns, number + 1, bits, TILE)
        next_entries = page_entries(source[2], site, next_first, TILE)  # first, or it would queue behind the tiles
        keys, values, present = load_tile(*source, entries, first, site, context, queries.dtype, TILE)
        product = tl.dot(queries, tl.trans(keys), input_precision=PRECISION) * k_scale
        kv = across(first, tl.arange(0, TILE))
        tile, visible, states = (
            (own[0], place_of(own[1], kv, site, False), own[1][0]),
            present[None, :],
            first * 0 + PARTIAL,
        )
        if len(context[2]) > 1:  # a state serves as an entry: it is odd where the mod applies
            probes = kv[0] if context[2][6] % TILE else tl.full([1, 1], first, tl.int32)
            states = pair_states(own[1][0], probes, site, context).to(tl.int32)
            visible = visible & (states != 0)
        scores = tile_scores(product, tile, states, site, without_states(context), MODS, True, False)
        scores = tl.where(visible, scores, float("-inf"))
        weights, decay, running, total = softmax_step(scores, running, total, own[0][0], MODS)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None], input_precision=PRECISION)
        first, entries = next_first, next_entries
    return result, running, total


@triton.jit
def next_tile(turns, number, bits, TILE: tl.constexpr):
    """Its first key, and the bits that are left. After the last turn, the place means nothing but is not negative."""
    if len(turns) > 3:
        rest = bits & (bits - 1)
        exponent = (bits ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255  # of the lowest bit
        return (turns[0] + tl.maximum(exponent - 127, 0) * turns[1]) * TILE, rest
    else:
        return (turns[0] + number * turns[1]) * TILE, bits


@triton.jit
def page_entries(pages, site, first, TILE: tl.constexpr):
    """Each key's entry in the page table."""
    if len(pages) == 1:
        return first
    else:
        row = pages[0] + (site[0].to(tl.int64) * pages[1] + first // pages[3])
        steps = tl.arange(0, TILE) // pages[3]
        return tl.load(row + steps, mask=first + steps * pages[3] < site[3], other=-1)


@triton.jit
def load_tile(key, value, pages, rows, entries, first, site, context, DTYPE: tl.constexpr, TILE: tl.constexpr):
    """Keys and values, and which are there. The others are 0: padding, and the keys of a page that is -1 or wrong."""
    kv = first + tl.arange(0, TILE)
    present = kv < site[3]
    if len(context[3]) > 1:
        present &= kv % context[3][1] < tl.load(context[3][0] + kv // context[3][1], mask=present, other=0)
    if len(pages) > 1:
        present &= (entries >= 0) & (entries < pages[2])
        keys = slot_pointers(key, entries, rows[1], first, pages[3])
        values = slot_pointers(value, entries, rows[1], first, pages[3])
    else:
        keys, values = row_pointers(key, rows, first, TILE), row_pointers(value, rows, first, TILE)
    keys = tl.load(keys, mask=whole_rows(key, present), other=0.0)
    values = tl.load(values, mask=whole_rows(value, present), other=0.0)
    # float16 holds any float8 and any weight, and takes a third of the instructions to reach.
    VALUE_DTYPE: tl.constexpr = tl.float16 if values.dtype.primitive_bitwidth == 8 and DTYPE == tl.bfloat16 else DTYPE
    return converted(keys, DTYPE), converted(values, VALUE_DTYPE), present


@triton.jit
def slot_pointers(cache, page, kv_h, first, SIZE: tl.constexpr):
    TILE: tl.constexpr = page.shape[0]
    start = kv_h.to(tl.int64) * cache[2]
    if SIZE > TILE:
        start += (first % SIZE).to(tl.int64) * cache[3]
    slots, across_head = (tl.arange(0, TILE) % SIZE).to(tl.int64), tl.arange(0, cache[6]).to(tl.int64)
    in_page = cache[0] + start + (slots[:, None] * cache[3] + across_head[None, :] * cache[4])
    return in_page + (page.to(tl.int64) * cache[1])[:, None]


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
