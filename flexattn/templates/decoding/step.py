"""The decoding kernel in Gluon, for a step under `batch_invariant` on Hopper.

Such a step is bound by its instructions where a program has its processor to itself, converts float8, or has a `TALL`
tile. Here no tile but the weights changes its layout. A short tile that is alone has `TWO_GROUPS` of warps, so that its
product with the values overlaps the next scores. It takes the same arguments, with float8 caches in pairs and a program
for each share.
"""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from flexattn.templates.common.invariance import chunk_count, chunk_of, merged, partial_sums, tiles_of_chunk, whole_sums
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import PAGES_AT_ONCE, check_pages, head_scale
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import GAIN, MASK, Positions, Statistics, no_scores_yet, steady_terms
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.copying import KEYS, VALUES, Source
from flexattn.templates.decoding.float8 import even_columns_first, is_in_pairs
from flexattn.templates.decoding.layouts import (
    FLAT,
    LEFT,
    TALL,
    WARPS,
    columns_beside,
    product_layout,
    zeros_beside,
)
from flexattn.templates.decoding.saving import MOST_SCORED, RECORD, is_staged, record_share, saved_tiles
from flexattn.templates.decoding.scoring import score_tiles, take_in_one_group, take_in_two_groups, take_tall
from flexattn.templates.decoding.searching import estimate_visible, visible_among
from flexattn.templates.decoding.splits import (
    FEW,
    FIRST_PROGRAM,
    KV_LENS,
    ROOM,
    Parts,
    SplitWalk,
    column_pointers,
    finish_columns,
    is_spare,
    locate_share,
    part_rows,
    rows_at,
    store_columns,
    with_heads,
)
from flexattn.templates.decoding.tiles import (
    PRODUCT_ROWS,
    ROUND,
    TILE_KEYS,
    TWO_GROUPS,
    Accumulator,
    OwnRows,
    may_hide,
    part_of,
    without_padding,
)
from flexattn.templates.decoding.values import in_one_tile, no_part
from flexattn.templates.hopper.ring import FOR_WGMMA
from flexattn.triton_private import fence_async_shared, gl, gluon

QUERIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))


@gluon.jit
def attention_step(
    query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, placement, few, context,
    ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), gl.program_id(0)
    if is_given(saved):
        gdc_launch_dependents()
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]), gl.arange(0, PAGES_AT_ONCE, FLAT))
            return
    if is_spare(number, walk, sequences, FIRST_PROGRAM):
        return
    share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS, gl.arange(0, FEW, FLAT))
    if site.q_len > 0:
        kv_rows = Rows(share.kv_slab, share.kv_h)
        attend(
            share, with_first_state(site, sequences), query,
            Source((key, value), pages, kv_rows, (site.b, site.kv_len, HOW[TILE_KEYS]), context),
            out, stats, parts, saved, scales, sizes, walk, context, ROWS, PACKED, HOW, MODS,
        )  # fmt: skip


@gluon.jit
def attend(
    share, site, query, source, out, stats, parts, saved, scales, sizes, walk, context,
    ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    TILE: gl.constexpr = HOW[TILE_KEYS]
    LAYOUT: gl.constexpr = product_layout(ROWS, out[PADDED_DIM])
    offsets = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    rows = rows_at(offsets, share, site, sizes, ROWS)
    queries, site = (
        load_queries(query, source.caches[KEYS], share, site, sizes, ROWS),
        with_heads(site, rows.h[:, None]),
    )
    q = Positions(rows.q[:, None], rows.q[:, None], gl.zeros_like(rows.q)[:, None])
    own = OwnRows(steady_terms(q, site, context, MODS, False), q, queries, head_scale(scales[0], share.kv_h))
    low, high = tiles_in_range(own.terms, q, site, context, MODS, TILE)
    if is_given(saved):
        visible, words = high - low, gl.arange(0, RECORD, FLAT)
        if may_hide(context, MODS[MASK]):
            if (share.splits > 1) & (visible > saved[MOST_SCORED] * share.splits):
                visible = estimate_visible(low, high, own, site, context, MODS, TILE)
        staged = is_staged(saved, share.splits, low, high, visible)
        if share.split == 0:
            record_share(saved, share, site, sizes, walk, (low, high, staged), own.terms[GAIN], words, ROWS, PACKED)
        if staged:
            kept = saved_tiles(saved, share, site, sizes, walk, low, ROWS, PACKED)
            score_range(kept, (low + share.split, high, share.splits), source, own, site, MODS)
            return
    places, columns = part_rows(share, walk, offsets, ROWS), columns_beside(own, out[PADDED_DIM])
    part, first, end = no_part(ROWS, out[PADDED_DIM], LAYOUT), chunk_of(low, TILE), chunk_count(high, TILE)
    # Hoisted, the masks of its stores would take the inner loop's predicates, and ptxas would overlap nothing there.
    for chunk in tl.range(first + share.split, end, share.splits, disable_licm=True):
        start, stop = tiles_of_chunk(chunk, low, high, TILE)
        found = take_chunk(start, stop, source, own, site, HOW, MODS)
        part = merged(part, part_of(*found, own.terms[GAIN], head_scale(scales[1], share.kv_h), HOW, MODS))
        if share.splits > 1:
            store_columns(parts, part, places + chunk - first, rows.real, columns, out[PADDED_DIM])
            part = no_part(ROWS, out[PADDED_DIM], LAYOUT)
    if not is_given(saved):  # `merge_parts` knows no mask
        for spare in range(gl.maximum(end - first, 0) + share.split, share.parts, share.splits):
            store_columns(parts, part, places + spare, rows.real, columns, out[PADDED_DIM])
    if share.splits == 1:
        finish_columns(out, stats, part, rows, columns, share.q_slab, site, sizes, PACKED)


@gluon.jit
def load_queries(query, key, share, site, sizes, ROWS: gl.constexpr):
    """With padding."""
    offsets = gl.arange(0, max(ROWS, PRODUCT_ROWS), gl.SliceLayout(1, QUERIES))
    rows = rows_at(offsets, share, site, sizes, ROWS)
    columns = gl.arange(0, query[PADDED_DIM], gl.SliceLayout(0, QUERIES))
    wanted = rows.real[:, None] & (columns < query[HEAD_DIM])[None, :]
    queries = gl.load(column_pointers(query, share.q_slab, rows.q, rows.h, columns), mask=wanted, other=0.0)
    if ROWS == TALL:
        queries = gl.allocate_shared_memory(queries.dtype, queries.shape, FOR_WGMMA, queries)
        fence_async_shared()
        return queries
    else:
        return gl.convert_layout(even_columns_first(queries) if is_in_pairs(key) else queries, LEFT)


@gluon.jit
def score_range(saved, tiles, source, own, site, MODS):
    if may_hide(source.context, MODS[MASK]):
        first, end, distance = tiles
        for start in tl.range(first, end, distance * ROUND, disable_licm=True):
            visible = visible_among(start, end, distance, saved, own, site, source.context, MODS, source.sequence[2])
            score_tiles(saved, visible, source, own, site, MODS)
    else:
        score_tiles(saved, tiles, source, own, site, MODS)


@gluon.jit
def take_chunk(first, end, source, own, site, HOW, MODS):
    """Returns its result, the softmax's `running`, and the rows' sums."""
    ROWS: gl.constexpr = own.q.whole.shape[0]
    TILE: gl.constexpr = HOW[TILE_KEYS]
    LAYOUT: gl.constexpr = own.q.whole.type.layout
    TAKE: gl.constexpr = take_tall if ROWS == TALL else take_in_two_groups if HOW[TWO_GROUPS] else take_in_one_group
    zeros = gl.zeros([max(ROWS, PRODUCT_ROWS), source.caches[VALUES][PADDED_DIM]], gl.float32, LAYOUT)
    running = no_scores_yet(gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, LAYOUT)), own.terms[GAIN], MODS)
    sums = partial_sums(zeros_beside(own, TILE, gl.float32))
    state = Accumulator((zeros, zeros) if is_in_pairs(source.caches[VALUES]) else (zeros,), running, sums)
    if may_hide(source.context, MODS[MASK]):
        for start in tl.range(first, end, ROUND, disable_licm=True):
            visible = visible_among(start, end, 1, 0, own, site, source.context, MODS, TILE)
            if visible[3] != 0:
                state = TAKE(state, visible, source, own, site, MODS)
    else:
        state = TAKE(state, (first, end, 1), source, own, site, MODS)
    whole = gl.convert_layout(without_padding(in_one_tile(state.result), ROWS), LAYOUT)
    return whole, state.running, gl.convert_layout(whole_sums(state.sums), gl.SliceLayout(1, LAYOUT))
