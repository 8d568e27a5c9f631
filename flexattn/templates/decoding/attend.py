"""The decoding kernel. `splits` describes most arguments, `tiles` has `HOW`, and `saving` has `saved`."""

import triton
import triton.language as tl

from flexattn.templates.common.invariance import (
    SUM_PARTS,
    chunk_count,
    chunk_of,
    merged,
    no_part,
    pinned,
    tiles_of_chunk,
    whole_sums,
)
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import Cache, check_pages, head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import PADDED_DIM, whole_rows
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import (
    GAIN,
    Positions,
    Statistics,
    no_scores_yet,
    steady_terms,
)
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.float8 import even_columns_first, in_float16, is_in_pairs
from flexattn.templates.decoding.saving import RECORD, choose_stages, saved_tiles
from flexattn.templates.decoding.splits import (
    FIRST_PROGRAM,
    KV_LENS,
    ROOM,
    Parts,
    SplitWalk,
    end_parts,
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
from flexattn.templates.decoding.tiles import (
    INVARIANT,
    PINS,
    PRODUCT_ROWS,
    TILE_KEYS,
    Accumulator,
    OwnRows,
    part_of,
    take_range,
    with_padding,
    without_padding,
)


@triton.jit
def attention_decode(
    query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, placement, few, context,
    ROWS: tl.constexpr, PACKED: tl.constexpr, HOW, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), tl.program_id(0)
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]))
            return
    if is_spare(number, walk, sequences, FIRST_PROGRAM):
        return
    if HOW[INVARIANT]:  # its shares are bounded by a page table's room, and far too many for a program each
        while number < walk.shares:
            share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS)
            if site.q_len > 0:
                attend(
                    number, share, site, query, key, value, out, stats, parts, saved, pages, scales, sizes, walk,
                    sequences, context, ROWS, PACKED, HOW, MODS,
                )  # fmt: skip
            number = following(number, site, walk)
    else:
        share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS)
        if site.q_len > 0:
            attend(
                number, share, site, query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, sequences,
                context, ROWS, PACKED, HOW, MODS,
            )  # fmt: skip


@triton.jit
def attend(
    number, share, site, query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, sequences, context,
    ROWS: tl.constexpr, PACKED: tl.constexpr, HOW, MODS,
):  # fmt: skip
    TILE: tl.constexpr = HOW[TILE_KEYS]
    k_scales, v_scales = scales
    rows, kv_rows = rows_at(tl.arange(0, ROWS), share, site, sizes, ROWS), Rows(share.kv_slab, share.kv_h)
    site = with_first_state(with_heads(site, rows.h[:, None]), sequences)
    own = own_rows(query, key, value, k_scales, rows, share, site, context, HOW, MODS)
    low, high = tiles_in_range(own.terms, own.q, site, context, MODS, TILE)
    if is_given(saved):
        staged, origin = choose_stages(
            saved, number, share, site, sizes, walk, (low, high, high - low), own.terms[GAIN], tl.arange(0, RECORD),
            ROWS, PACKED,
        )  # fmt: skip
        if staged:
            kept, tile = saved_tiles(saved, origin), low + share.split
            take_range(
                tile, tile, high, share.splits, Cache(key, value, pages, kv_rows), kept, own, site, context, HOW, MODS
            )
            high = 0  # which leaves no chunks
    v_scale = head_scale(v_scales, share.kv_h)
    if HOW[INVARIANT]:
        part, first, end = no_part(ROWS, out[PADDED_DIM]), chunk_of(low, TILE), chunk_count(high, TILE)
        # With `splits` for its step, Triton 3.9 may lose the pointers' alignment inside this loop.
        for turn in range(tl.cdiv(end - first - share.split, share.splits)):
            chunk = first + share.split + turn * share.splits
            start, stop = tiles_of_chunk(chunk, low, high, TILE)
            tiles = start, stop, 1
            part = merged(
                part, attend_to(tiles, Cache(key, value, pages, kv_rows), v_scale, own, site, context, HOW, MODS)
            )
            if share.splits > 1:
                store_part(parts, part, part_rows(share, walk, tl.arange(0, ROWS), ROWS) + chunk - first, rows.real)
                part = no_part(ROWS, out[PADDED_DIM])
        if not is_given(saved):
            end_parts(parts, share, part_rows(share, walk, tl.arange(0, ROWS), ROWS), end - first, rows.real)
    else:
        tiles = low + share.split, high, share.splits
        part = attend_to(tiles, Cache(key, value, pages, kv_rows), v_scale, own, site, context, HOW, MODS)
        if share.splits > 1:
            store_part(parts, part, part_rows(share, walk, tl.arange(0, ROWS), ROWS) + share.split, rows.real)
    if share.splits == 1:
        finish_heads(out, stats, *part, rows, share.q_slab, site, sizes, PACKED)


@triton.jit
def own_rows(query, key, value, k_scales, rows, share, site, context, HOW, MODS):
    q = Positions(rows.q[:, None], rows.q[:, None], tl.zeros_like(rows.q)[:, None])
    terms = steady_terms(q, site, context, MODS, False)
    queries = tl.load(head_pointers(query, share.q_slab, rows.q, rows.h), mask=whole_rows(query, rows.real), other=0.0)
    k_scale = head_scale(k_scales, share.kv_h)
    if is_in_pairs(key):
        queries = even_columns_first(queries)
    elif is_in_pairs(value):
        queries, unit = in_float16(queries)
        k_scale *= unit
    IS_REARRANGED: tl.constexpr = is_in_pairs(key) or queries.shape[0] < PRODUCT_ROWS
    return OwnRows(terms, q, pinned(with_padding(queries), HOW[PINS] and IS_REARRANGED), k_scale)


@triton.jit
def attend_to(tiles, cache, v_scale, own, site, context, HOW, MODS):
    """The `Part` of these key tiles: the first, their end and their distance."""
    ROWS: tl.constexpr = own.q.whole.shape[0]
    TILE: tl.constexpr = HOW[TILE_KEYS]
    # So that the loop sums within threads: columns that are 8 apart are one thread's, unless warps share the rows.
    sums = tl.zeros([ROWS, min(SUM_PARTS, TILE // 2) if HOW[INVARIANT] else 8 if ROWS >= 64 else TILE], tl.float32)
    running = no_scores_yet(tl.zeros([ROWS], tl.float32), own.terms[GAIN], MODS)
    zeros = tl.zeros([own.queries.shape[0], cache.value[PADDED_DIM]], tl.float32)
    empty = Accumulator((zeros, zeros) if is_in_pairs(cache.value) else (zeros,), running, sums)
    result, running, sums = take_range(empty, *tiles, cache, 0, own, site, context, HOW, MODS)
    whole = without_padding(tl.interleave(*result) if len(result) == 2 else result[0], ROWS)
    row_sum = whole_sums(sums) if HOW[INVARIANT] else tl.sum(sums, 1)
    return part_of(whole, running, row_sum, own.terms[GAIN], v_scale, HOW, MODS)
