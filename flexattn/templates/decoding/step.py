"""The decoding kernel in Gluon, for a step under `batch_invariant` on Hopper.

Such a step is bound by its instructions where a program has its processor to itself, or converts float8. Here no tile
but the weights changes its layout. It takes the same arguments, with float8 caches in pairs and a program for each
share.
"""

import triton.language as tl

from flexattn.templates.common.invariance import (
    chunk_count,
    chunk_of,
    invariant_weights,
    merged,
    partial_sums,
    tiles_of_chunk,
    whole_sums,
)
from flexattn.templates.common.key_ranges import tiles_in_range
from flexattn.templates.common.pages import PAGES_AT_ONCE, check_pages, head_scale, scaled_product
from flexattn.templates.common.records import is_given
from flexattn.templates.common.rows import HEAD_DIM, PADDED_DIM
from flexattn.templates.common.schedule import Rows, Sizes, with_first_state
from flexattn.templates.common.scores import (
    GAIN,
    MASK,
    Positions,
    Statistics,
    no_scores_yet,
    raise_maximum,
    steady_terms,
)
from flexattn.templates.common.sequences import Sequences
from flexattn.templates.decoding.copying import (
    FLAT,
    Cache,
    await_tile,
    look_ahead,
    new_tiles,
    present_keys,
    stage_of,
    start_copying,
    tile_of,
    turns_of,
)
from flexattn.templates.decoding.float8 import SUMMED, even_columns_first, is_in_pairs, one_of_each
from flexattn.templates.decoding.saving import (
    MOST_SCORED,
    RECORD,
    is_staged,
    record_share,
    save_scores,
    saved_tiles,
    store_places,
)
from flexattn.templates.decoding.searching import SCORE_COLUMNS, SCORE_ROWS, estimate_visible, visible_among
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
    Accumulator,
    OwnRows,
    may_hide,
    modified_scores,
    part_of,
    without_padding,
)
from flexattn.templates.decoding.values import (
    PRODUCT,
    WARPS,
    add_products,
    in_one_tile,
    no_part,
)
from flexattn.templates.hopper.softmax import for_rows
from flexattn.triton_private import gl, gluon, mma_v2

LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, PRODUCT.value, 2)) for side in (0, 1))
QUERIES = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0]))


@gluon.jit
def attention_step(
    query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, placement, few, context,
    ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    stats, parts, sizes, walk = Statistics(*stats), Parts(*parts), Sizes(*sizes), SplitWalk(*walk)
    sequences, number = Sequences(*placement), gl.program_id(0)
    if is_given(few):
        if number >= walk.programs:
            check_pages(number - walk.programs, pages, (few[KV_LENS], few[ROOM]), gl.arange(0, PAGES_AT_ONCE, FLAT))
            return
    if is_spare(number, walk, sequences, FIRST_PROGRAM):
        return
    share, site = locate_share(number, sizes, walk, sequences, few, FIRST_PROGRAM, ROWS, gl.arange(0, FEW, FLAT))
    if site.q_len > 0:
        attend(
            share, with_first_state(site, sequences), query, key, value, out, stats, parts, saved, pages, scales, sizes,
            walk, context, ROWS, PACKED, HOW, MODS,
        )  # fmt: skip


@gluon.jit
def attend(
    share, site, query, key, value, out, stats, parts, saved, pages, scales, sizes, walk, context,
    ROWS: gl.constexpr, PACKED: gl.constexpr, HOW, MODS,
):  # fmt: skip
    TILE: gl.constexpr = HOW[TILE_KEYS]
    offsets, kv_rows = gl.arange(0, ROWS, SCORE_ROWS), Rows(share.kv_slab, share.kv_h)
    rows = rows_at(offsets, share, site, sizes, ROWS)
    queries, site = load_queries(query, key, share, site, sizes, ROWS), with_heads(site, rows.h[:, None])
    q = Positions(rows.q[:, None], rows.q[:, None], gl.zeros_like(rows.q)[:, None])
    own = OwnRows(steady_terms(q, site, context, MODS, False), q, queries, head_scale(scales[0], share.kv_h))
    low, high = tiles_in_range(own.terms, q, site, context, MODS, TILE)
    tiles = new_tiles(query, key, value, queries.shape[0], TILE)
    if is_given(saved):
        visible, words = high - low, gl.arange(0, RECORD, FLAT)
        if may_hide(context, MODS[MASK]):
            if (share.splits > 1) & (visible > MOST_SCORED * share.splits):
                visible = estimate_visible(low, high, own, site, context, MODS, TILE)
        staged = is_staged(saved, share.splits, low, high, visible)
        if share.split == 0:
            record_share(saved, share, site, sizes, walk, (low, high, staged), own.terms[GAIN], words, ROWS, PACKED)
        if staged:
            kept = saved_tiles(saved, share, site, sizes, walk, low, ROWS, PACKED)
            scored = low + share.split, high, share.splits
            score_range(kept, scored, Cache(key, value, pages, kv_rows, tiles), own, site, context, MODS)
            return
    places, columns = part_rows(share, walk, offsets, ROWS), gl.arange(0, out[PADDED_DIM], SCORE_COLUMNS)
    part, first, end = no_part(ROWS, out[PADDED_DIM], PRODUCT), chunk_of(low, TILE), chunk_count(high, TILE)
    # Hoisted, the masks of its stores would take the inner loop's predicates, and ptxas would overlap nothing there.
    for chunk in tl.range(first + share.split, end, share.splits, disable_licm=True):
        start, stop = tiles_of_chunk(chunk, low, high, TILE)
        found = take_chunk(start, stop, Cache(key, value, pages, kv_rows, tiles), own, site, context, MODS)
        part = merged(part, part_of(*found, own.terms[GAIN], head_scale(scales[1], share.kv_h), HOW, MODS))
        if share.splits > 1:
            store_columns(parts, part, places + chunk - first, rows.real, columns, out[PADDED_DIM])
            part = no_part(ROWS, out[PADDED_DIM], PRODUCT)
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
    return gl.convert_layout(even_columns_first(queries) if is_in_pairs(key) else queries, LEFT)


@gluon.jit
def scores_of(turn, tile, cache, own, site, context, MODS):
    TILE: gl.constexpr = cache.tiles.k.shape[1]
    DIM: gl.constexpr = own.queries.shape[1]
    present, keys = present_keys(cache, turn, SCORE_COLUMNS), stage_of(cache.tiles.k, turn).permute((1, 0)).load(RIGHT)
    if is_in_pairs(cache.key):
        both = gl.join(one_of_each(keys, 0, own.queries.dtype), one_of_each(keys, 1, own.queries.dtype))
        keys = gl.permute(both.reshape([DIM // SUMMED, SUMMED // 2, TILE, 2]), (0, 3, 1, 2)).reshape([DIM, TILE])
    zeros = gl.zeros([own.queries.shape[0], TILE], gl.float32, PRODUCT)
    product = mma_v2(own.queries, gl.convert_layout(keys, RIGHT, assert_trivial=True), zeros)
    product = scaled_product(gl.convert_layout(without_padding(product, own.q.whole.shape[0]), PRODUCT), own.k_scale)
    return modified_scores(product, present, tile * TILE, gl.arange(0, TILE, SCORE_COLUMNS), own, site, context, MODS)


@gluon.jit
def score_range(saved, tiles, cache, own, site, context, MODS):
    """The first of two stages."""
    if may_hide(context, MODS[MASK]):
        first, end, distance = tiles
        for start in tl.range(first, end, distance * ROUND, disable_licm=True):
            visible = visible_among(start, end, distance, saved, own, site, context, MODS, cache.tiles.k.shape[1])
            score_tiles(saved, visible, cache, own, site, context, MODS)
    else:
        score_tiles(saved, tiles, cache, own, site, context, MODS)


@gluon.jit
def score_tiles(saved, tiles, cache, own, site, context, MODS):
    TILE: gl.constexpr = cache.tiles.k.shape[1]
    ROWS: gl.constexpr = own.q.whole.shape[0]
    pages = start_copying(cache, site, context, tiles, False)
    for turn in range(turns_of(tiles)):
        tile = tile_of(tiles, turn)
        await_tile(cache, turn, False)
        places = stage_of(cache.tiles.value_places, turn).load(FLAT)
        store_places(saved, cache.value, tile * TILE + gl.arange(0, TILE, FLAT), places)
        scores = scores_of(turn, tile, cache, own, site, context, MODS)
        save_scores(saved, tile * TILE, scores, gl.arange(0, ROWS, SCORE_ROWS), gl.arange(0, TILE, SCORE_COLUMNS))
        pages = look_ahead(cache, site, context, tiles, turn, pages)


@gluon.jit
def take_chunk(first, end, cache, own, site, context, MODS):
    """Returns its result, the softmax's `running`, and the rows' sums."""
    TILE: gl.constexpr = cache.tiles.v.shape[1]
    ROWS: gl.constexpr = own.q.whole.shape[0]
    WIDTH: gl.constexpr = cache.tiles.v.shape[2]
    zeros = gl.zeros([own.queries.shape[0], WIDTH], gl.float32, PRODUCT)
    running = no_scores_yet(gl.zeros([ROWS], gl.float32, SCORE_ROWS), own.terms[GAIN], MODS)
    sums = partial_sums(gl.zeros([ROWS, TILE], gl.float32, PRODUCT))
    state = Accumulator((zeros, zeros) if is_in_pairs(cache.value) else (zeros,), running, sums)
    if may_hide(context, MODS[MASK]):
        for start in tl.range(first, end, ROUND, disable_licm=True):
            visible = visible_among(start, end, 1, 0, own, site, context, MODS, TILE)
            if turns_of(visible) > 0:
                state = take_tiles(state, visible, cache, own, site, context, MODS)
    else:
        state = take_tiles(state, (first, end, 1), cache, own, site, context, MODS)
    whole = gl.convert_layout(without_padding(in_one_tile(state.result), ROWS), PRODUCT)
    return whole, state.running, gl.convert_layout(whole_sums(state.sums), SCORE_ROWS)


@gluon.jit
def take_tiles(state, tiles, cache, own, site, context, MODS):
    ROWS: gl.constexpr = own.q.whole.shape[0]
    result, running, sums = state
    pages, gain = start_copying(cache, site, context, tiles, True), own.terms[GAIN]
    for turn in range(turns_of(tiles)):
        await_tile(cache, turn, True)
        scores = scores_of(turn, tile_of(tiles, turn), cache, own, site, context, MODS)
        running, rescale = raise_maximum(gl.max(scores, 1), running, gain, MODS)
        weights = invariant_weights(scores, running, gain, MODS)
        sums = gl.fma(sums, for_rows(rescale, sums), partial_sums(weights))
        cache.tiles.weights.slice(0, ROWS).store(weights.to(own.queries.dtype))  # the padding may hold anything
        pages = look_ahead(cache, site, context, tiles, turn, pages)
        values = stage_of(cache.tiles.v, turn).load(RIGHT)
        rounded = cache.tiles.weights.load(LEFT)
        if ROWS < PRODUCT_ROWS:
            rescale = gl.permute(gl.join(rescale, rescale), (1, 0)).reshape([PRODUCT_ROWS])
        result = add_products(result, gl.convert_layout(rescale, SCORE_ROWS), rounded, values)
    return Accumulator(result, running, sums)
