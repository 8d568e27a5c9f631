"""The forward over chosen keys, the merge of its parts, and the weights that it gives them."""

import triton
import triton.language as tl

from flexattn.templates.chosen.lists import (
    ListWalk,
    assert_right,
    entries_at,
    gather,
    head_rows,
    heads_of,
    in_pages,
    keys_of,
    listed_scores,
    load_heads,
    locate_heads,
    locate_query,
    slot_pages,
    tile_of,
    up_to_last_entry,
)
from flexattn.templates.common.dropout import drop_out, with_gain
from flexattn.templates.common.invariance import Part, pinned_if_converted
from flexattn.templates.common.pages import converted, head_scale
from flexattn.templates.common.products import add_product, pair_products, parts_of
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import PADDED_DIM, POINTER
from flexattn.templates.common.schedule import Sizes
from flexattn.templates.common.scores import (
    GAIN,
    LOG2E,
    LOWEST,
    Statistics,
    add_weights,
    no_scores_yet,
    raise_maximum,
    row_maximum,
    running_weights,
)
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.merging import merged_row
from flexattn.templates.decoding.splits import Parts, finish_heads, store_part


@triton.jit
def attention_chosen(
    query, key, value, out, stats, parts, lists, pages, scales, sizes, walk, placement, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, PINS: tl.constexpr, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), ListWalk(*walk)
    number, split = tl.program_id(0) // walk.splits, tl.program_id(0) % walk.splits
    at, first_head = locate_heads(number, sizes, walk, Sequences(*placement), ROWS, PACKED)
    if at.slots == 0:
        return
    if walk.splits == 1:  # a step would wait longer for this than it could gain
        at = up_to_last_entry(lists, at)
    k_scales, v_scales = scales
    heads, k_scale = heads_of(at, first_head, sizes, context, MODS, ROWS), head_scale(k_scales, at.site.h)
    DTYPE: tl.constexpr = query[POINTER].dtype.element_ty
    queries, gain = parts_of(load_heads(query, at, heads.rows, heads.rows.real), PRECISION), heads.terms[GAIN]

    result = tl.zeros([ROWS, value[PADDED_DIM]], tl.float32)
    sums = tl.zeros([ROWS, 8 if ROWS >= 64 else TILE], tl.float32)  # as in the decoding kernel
    running, wrong = no_scores_yet(tl.zeros([ROWS], tl.float32), gain, MODS), tl.zeros([TILE], tl.int1)
    # A tile's entries and pages are loaded a turn ahead, which lets the compiler prefetch it. To carry what follows
    # from the pages in their place crashes Triton's pipeliner.
    start, step = split * TILE, walk.splits * TILE
    entries = entries_at(start, lists, at, TILE)
    page = slot_pages(entries, start, lists, pages, at)
    for first in range(start, at.slots, step):
        chosen = in_pages(keys_of(entries, first, lists, at), page, pages)
        entries = entries_at(first + step, lists, at, TILE)
        page = slot_pages(entries, first + step, lists, pages, at)
        keys, values = converted(gather(key, chosen, at), DTYPE), converted(gather(value, chosen, at), DTYPE)
        keys, values = pinned_if_converted(keys, key, PINS), pinned_if_converted(values, value, PINS)
        product = pair_products(queries, parts_of(keys, PRECISION), PRECISION, False) * k_scale
        tile = tile_of(chosen, heads)
        scores = listed_scores(product, tile, chosen, heads.site, context, MODS)
        running, rescale = raise_maximum(tl.max(scores, 1), running, gain, MODS)
        weights = running_weights(scores, running, gain, MODS)
        sums = add_weights(sums, weights, rescale)
        rounded = parts_of(drop_out(weights, tile.place, heads.site, context, MODS).to(DTYPE), PRECISION)
        result = add_product(result * rescale[:, None], rounded, parts_of(values, PRECISION), PRECISION)
        wrong |= chosen.wrong
    assert_right(wrong, running, MODS)

    row_sum = tl.sum(sums, 1)
    maximum, factor = row_maximum(running, row_sum, gain, MODS)
    factor += tl.zeros_like(maximum)
    result *= with_gain(factor * head_scale(v_scales, at.site.h), context)[:, None]
    part = Part(result, maximum, row_sum * factor)
    if walk.splits == 1:
        finish_heads(out, stats, *part, heads.rows, at.q_slab, at.site, sizes, PACKED)
    else:
        store_part(parts, part, (number * ROWS + tl.arange(0, ROWS)) * walk.splits + split, heads.rows.real)


@triton.jit
def merge_chosen(out, stats, parts, sizes, walk, placement, ROWS: tl.constexpr, PACKED: tl.constexpr):
    """A program for each row of each tile of heads."""
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), ListWalk(*walk)
    at, first_head = locate_heads(tl.program_id(0) // ROWS, sizes, walk, Sequences(*placement), ROWS, PACKED)
    place = first_head + tl.program_id(0) % ROWS
    if (at.slots > 0) & (place < sizes.group):
        part = merged_row(parts, tl.program_id(0) * walk.splits, walk.splits, out[PADDED_DIM])
        rows = head_rows(at, place + tl.arange(0, 1), sizes)
        finish_heads(out, stats, *part, rows, at.q_slab, at.site, sizes, PACKED)


@triton.jit
def weigh_chosen(
    query, key, result, rows, sinks, lists, sizes, walk, placement, context,
    ROWS: tl.constexpr, TILE: tl.constexpr, PACKED: tl.constexpr, PRECISION: tl.constexpr, SUMS: tl.constexpr, MODS,
):  # fmt: skip
    """A program for each key head and each of the `rows`, which are (pointer, count).

    `result` is contiguous and zeroed. It has the query heads, or if it `SUMS` them the key heads.
    """
    sizes, walk = Sizes(*sizes), ListWalk(*walk)
    places, count = rows
    number, whose = tl.program_id(0) % count, tl.program_id(0) // count
    entry, kv_h, row = whose // walk.kv_heads, whose % walk.kv_heads, tl.load(places + number)
    tl.device_assert((row >= -sizes.q_len) & (row < sizes.q_len), "flexattn: rows holds a query that is not there")
    row = tl.minimum(tl.maximum(tl.where(row < 0, row + sizes.q_len, row), 0), sizes.q_len - 1).to(tl.int32)
    at = locate_query(entry, row, kv_h, sizes, walk, Sequences(*placement), PACKED)
    if at.slots == 0:
        return
    for first_head in range(0, sizes.group, ROWS):
        heads = heads_of(at, first_head, sizes, context, MODS, ROWS)
        queries, gain = parts_of(load_heads(query, at, heads.rows, heads.rows.real), PRECISION), heads.terms[GAIN]
        running, wrong = no_scores_yet(tl.zeros([ROWS], tl.float32), gain, MODS), tl.zeros([TILE], tl.int1)
        row_sum = tl.zeros([ROWS], tl.float32)
        for first in range(0, at.slots, TILE):
            chosen = keys_of(entries_at(first, lists, at, TILE), first, lists, at)
            scores = scores_of(queries, key, chosen, heads, at, context, MODS, PRECISION)
            running, rescale = raise_maximum(tl.max(scores, 1), running, gain, MODS)
            row_sum = row_sum * rescale + tl.sum(running_weights(scores, running, gain, MODS), 1)
            wrong |= chosen.wrong
        assert_right(wrong, running, MODS)
        share = tl.where(heads.rows.real, share_of_keys(running, row_sum, gain, sinks, heads.rows.h, MODS), 0.0)
        for first in range(0, at.slots, TILE):
            chosen, slots = keys_of(entries_at(first, lists, at, TILE), first, lists, at), first + tl.arange(0, TILE)
            scores = scores_of(queries, key, chosen, heads, at, context, MODS, PRECISION)
            weights = running_weights(scores, running, gain, MODS) * share[:, None]
            weights = tl.where(heads.rows.real[:, None] & (scores != float("-inf")), weights, 0.0)
            if SUMS:
                sums = result + tl.program_id(0).to(tl.int64) * walk.slots + slots
                tl.atomic_add(sums, tl.sum(weights, 0), mask=slots < at.slots, sem="relaxed")
            else:
                starts = ((entry.to(tl.int64) * sizes.heads + heads.rows.h) * count + number) * walk.slots
                inside = heads.rows.real[:, None] & (slots < at.slots)[None, :]
                tl.store(result + starts[:, None] + slots[None, :], weights, mask=inside)


@triton.jit
def scores_of(queries, key, chosen, heads, at, context, MODS, PRECISION: tl.constexpr):
    product = pair_products(queries, parts_of(gather(key, chosen, at), PRECISION), PRECISION, False)
    return listed_scores(product, tile_of(chosen, heads), chosen, heads.site, context, MODS)


@triton.jit
def share_of_keys(running, row_sum, gain, sinks, h, MODS):
    """What normalises the `running_weights` of a whole row."""
    total = row_sum
    if is_given(sinks):
        maximum, factor = row_maximum(running, row_sum, gain, MODS)
        total += tl.exp2((tl.load(sinks[POINTER] + h) - tl.maximum(maximum, LOWEST)) * LOG2E) / factor
    return tl.where(row_sum == 0, 0.0, 1 / total)
