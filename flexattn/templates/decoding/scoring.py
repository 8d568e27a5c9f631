"""The loops of `step` in which one group of warps does everything, over some `tiles` as `copying` has them."""

import triton.language as tl

from flexattn.templates.common.invariance import invariant_weights, partial_sums, whole_sums
from flexattn.templates.common.pages import scaled_product
from flexattn.templates.common.rows import PADDED_DIM
from flexattn.templates.common.scores import GAIN, MASK, no_scores_yet, raise_maximum
from flexattn.templates.decoding.copying import (
    KEYS,
    STAGES,
    VALUES,
    await_tile,
    copy_tile,
    keys_of,
    look_ahead,
    new_stages,
    places_at,
    refill,
    stage_of,
    start_copying,
    stop_copying,
    tile_of,
    turns_of,
)
from flexattn.templates.decoding.float8 import SUMMED, is_in_pairs, one_of_each
from flexattn.templates.decoding.layouts import (
    IN_FOURS,
    LEFT,
    PRODUCT,
    RIGHT,
    SCORE_COLUMNS,
    SCORE_ROWS,
    TALL,
    columns_beside,
    reduce_rows,
    swizzled,
    zeros_beside,
)
from flexattn.templates.decoding.queries import arranged
from flexattn.templates.decoding.saving import save_scores, store_places
from flexattn.templates.decoding.searching import visible_among
from flexattn.templates.decoding.tiles import (
    PRODUCT_ROWS,
    ROUND,
    Accumulator,
    may_hide,
    modified_scores,
    without_padding,
)
from flexattn.templates.hopper.products import left_layout
from flexattn.templates.hopper.ring import FOR_WGMMA
from flexattn.templates.hopper.softmax import for_rows
from flexattn.triton_private import async_copy, gl, gluon, mma_v2, thread_barrier, warpgroup_mma, warpgroup_mma_wait

#: Of 16 bits, in the stages of a program that shares its processor with another
_ELEMENTS = gl.constexpr(48 * 1024)


@gluon.jit
def short_product(own, stage):
    keys = stage.permute((1, 0)).load(RIGHT)
    TILE: gl.constexpr = keys.shape[1]
    DIM: gl.constexpr = own.queries.shape[1]
    if keys.dtype == gl.int16:
        both = gl.join(one_of_each(keys, 0, own.queries.dtype), one_of_each(keys, 1, own.queries.dtype))
        keys = gl.permute(both.reshape([DIM // SUMMED, SUMMED // 2, TILE, 2]), (0, 3, 1, 2)).reshape([DIM, TILE])
    zeros = gl.zeros([own.queries.shape[0], TILE], gl.float32, PRODUCT)
    product = mma_v2(own.queries, gl.convert_layout(keys, RIGHT, assert_trivial=True), zeros)
    return gl.convert_layout(without_padding(product, own.q.whole.shape[0]), PRODUCT)


@gluon.jit
def short_scores(product, places, tile, source, own, site, MODS):
    product, present = scaled_product(product, own.k_scale), places.load(SCORE_COLUMNS) != -1
    columns = columns_beside(own, source.TILE)
    return modified_scores(product, present, tile * source.TILE, columns, own, site, source.context, MODS)


@gluon.jit
def tall_scores(stages, turn, tile, source, own, site, MODS):
    """It refills the stages while it waits for the product."""
    keys, places = stage_of(stages[KEYS].tiles, turn).permute((1, 0)), stage_of(stages[KEYS].places, turn)
    columns, zeros = columns_beside(own, source.TILE), zeros_beside(own, source.TILE, gl.float32)
    product = warpgroup_mma(own.queries, keys, zeros, use_acc=False, is_async=True)
    refill(stages, source, turn)
    lacks_keys = gl.max((places.load(IN_FOURS) == -1).to(gl.int32), 0) > 0
    product = scaled_product(warpgroup_mma_wait(0, deps=[product]), own.k_scale)
    scores = modified_scores(product, columns >= 0, tile * source.TILE, columns, own, site, source.context, MODS)
    if lacks_keys:
        scores = gl.where((places.load(columns.type.layout) != -1)[None, :], scores, float("-inf"))
    return scores


@gluon.jit
def weights_of(scores, running, sums, own, MODS):
    """Also returns what the result is to be rescaled by, and the new `running` and `sums`."""
    running, rescale = raise_maximum(reduce_rows(scores, tl.max), running, own.terms[GAIN], MODS)
    weights = invariant_weights(scores, running, own.terms[GAIN], MODS)
    return weights, rescale, running, gl.fma(sums, for_rows(rescale, sums), partial_sums(weights))


@gluon.jit
def score_range(saved, tiles, source, own, site, MODS):
    """The first of two stages."""
    if may_hide(source.context, MODS[MASK]):
        first, end, distance = tiles
        for start in tl.range(first, end, distance * ROUND, disable_licm=True):
            visible = visible_among(start, end, distance, saved, own, site, source.context, MODS, source.TILE)
            score_tiles(saved, visible, source, own, site, MODS)
    else:
        score_tiles(saved, tiles, source, own, site, MODS)


@gluon.jit
def score_tiles(saved, tiles, source, own, site, MODS):
    stages, rows = (new_stages(source, KEYS), (0,)), gl.arange(0, own.q.whole.shape[0], SCORE_ROWS)
    pages = start_copying(stages, source, tiles)
    ready = arranged(own, source.caches[KEYS])
    for turn in range(turns_of(tiles)):
        tile = tile_of(tiles, turn)
        kv = keys_of(source, tile)
        await_tile()  # first, or the keys would wait behind the values' prefetch
        store_places(saved, source.caches[VALUES], kv, places_at(source, VALUES, kv, pages[0]))
        refill(stages, source, turn)
        product = short_product(ready, stage_of(stages[KEYS].tiles, turn))
        scores = short_scores(product, stage_of(stages[KEYS].places, turn), tile, source, own, site, MODS)
        save_scores(saved, tile * source.TILE, scores, rows, columns_beside(own, source.TILE))
        pages = look_ahead(stages, source, tiles, turn, pages)
    stop_copying()


@gluon.jit
def no_result(source, own):
    """As `add_products` has it, with padding."""
    HEIGHT: gl.constexpr = max(own.q.whole.shape[0], PRODUCT_ROWS)
    zeros = gl.full([HEIGHT, source.caches[VALUES][PADDED_DIM]], 0, gl.float32, own.q.whole.type.layout)
    return (zeros, zeros) if is_in_pairs(source.caches[VALUES]) else (zeros,)


@gluon.jit
def add_products(result, rescale, weights, values):
    """`result` is one tile, or two if the values are in pairs: see `float8`."""
    added = ()
    for side in gl.static_range(len(result)):
        own = one_of_each(values, side, weights.dtype) if len(result) == 2 else values
        added += (mma_v2(weights, own, result[side] * rescale[:, None]),)
    return added


@gluon.jit
def in_one_tile(result):
    if len(result) == 2:
        return gl.join(*result).reshape([result[0].shape[0], 2 * result[0].shape[1]])
    else:
        return result[0]


@gluon.jit
def whole_result(result, own):
    return gl.convert_layout(without_padding(in_one_tile(result), own.q.whole.shape[0]), own.q.whole.type.layout)


@gluon.jit
def take_chunk(first, end, source, own, site, MODS):
    """Returns its result, the softmax's `running`, and the rows' sums."""
    ROWS: gl.constexpr = own.q.whole.shape[0]
    BY_ROW: gl.constexpr = gl.SliceLayout(1, own.q.whole.type.layout)
    TAKE: gl.constexpr = take_tall if ROWS == TALL else take_short
    running = no_scores_yet(gl.zeros([ROWS], gl.float32, BY_ROW), own.terms[GAIN], MODS)
    state = Accumulator(no_result(source, own), running, partial_sums(zeros_beside(own, source.TILE, gl.float32)))
    if may_hide(source.context, MODS[MASK]):
        for start in tl.range(first, end, ROUND, disable_licm=True):
            visible = visible_among(start, end, 1, 0, own, site, source.context, MODS, source.TILE)
            if visible[3] != 0:
                state = TAKE(state, visible, source, own, site, MODS)
    else:
        state = TAKE(state, (first, end, 1), source, own, site, MODS)
    return whole_result(state.result, own), state.running, gl.convert_layout(whole_sums(state.sums), BY_ROW)


@gluon.jit
def take_short(state, tiles, source, own, site, MODS):
    """If it is `TIGHT`, the keys have two stages and the values one, which is refilled once they are in registers."""
    ROWS: gl.constexpr = own.q.whole.shape[0]
    WIDTH: gl.constexpr = source.caches[KEYS][PADDED_DIM] + source.caches[VALUES][PADDED_DIM]
    TIGHT: gl.constexpr = STAGES * source.TILE * WIDTH > _ELEMENTS
    stages = new_stages(source, KEYS, 2 if TIGHT else STAGES), new_stages(source, VALUES, 1 if TIGHT else STAGES)
    rounded = gl.allocate_shared_memory(own.queries.dtype, [own.queries.shape[0], source.TILE], swizzled(source.TILE))
    result, running, sums = state
    pages = start_copying(stages, source, tiles)
    if TIGHT:
        async_copy.commit_group()  # each turn waits twice, for all but the last group of copies
    ready = arranged(own, source.caches[KEYS])
    for turn in range(turns_of(tiles)):
        await_tile()
        if TIGHT:
            copy_tile(stages, source, turn + 1, KEYS, KEYS)
        else:
            refill(stages, source, turn)
        product = short_product(ready, stage_of(stages[KEYS].tiles, turn))
        scores = short_scores(
            product, stage_of(stages[KEYS].places, turn), tile_of(tiles, turn), source, own, site, MODS
        )
        weights, rescale, running, sums = weights_of(scores, running, sums, own, MODS)
        rounded.slice(0, ROWS).store(weights.to(rounded.dtype))  # the padding may hold anything
        pages = look_ahead(stages, source, tiles, turn, pages)
        if TIGHT:
            await_tile()
        values = stage_of(stages[VALUES].tiles, turn).load(RIGHT)
        if TIGHT:
            thread_barrier()
            copy_tile(stages, source, turn + 1, VALUES, VALUES)
        if ROWS < PRODUCT_ROWS:
            rescale = gl.permute(gl.join(rescale, rescale), (1, 0)).reshape([PRODUCT_ROWS])
        result = add_products(result, gl.convert_layout(rescale, SCORE_ROWS), rounded.load(LEFT), values)
    stop_copying()
    return Accumulator(result, running, sums)


@gluon.jit
def take_tall(state, tiles, source, own, site, MODS):
    """Its weights stay in registers."""
    stages = new_stages(source, KEYS, STAGES, FOR_WGMMA), new_stages(source, VALUES, STAGES, FOR_WGMMA)
    result, running, sums = state.result[0], state.running, state.sums
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        await_tile()
        scores = tall_scores(stages, turn, tile_of(tiles, turn), source, own, site, MODS)
        weights, rescale, running, sums = weights_of(scores, running, sums, own, MODS)
        rounded = gl.convert_layout(weights.to(own.queries.dtype), left_layout(result.shape[1]), assert_trivial=True)
        pages = look_ahead(stages, source, tiles, turn, pages)
        result = warpgroup_mma(rounded, stage_of(stages[VALUES].tiles, turn), result * rescale[:, None])
    stop_copying()
    return Accumulator((result,), running, sums)
