"""The loops of `step` over some `tiles`, as `copying` has them."""

import triton.language as tl

from flexattn.templates.common.invariance import invariant_weights, partial_sums
from flexattn.templates.common.pages import scaled_product
from flexattn.templates.common.scores import GAIN, raise_maximum
from flexattn.templates.decoding.copying import (
    KEYS,
    VALUES,
    await_tile,
    keys_at,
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
from flexattn.templates.decoding.float8 import SUMMED, one_of_each
from flexattn.templates.decoding.layouts import (
    GROUP_WARPS,
    LEFT,
    PRODUCT,
    REGISTERS,
    RIGHT,
    SCORE_COLUMNS,
    SCORE_ROWS,
    TALL,
    WARPS,
    columns_beside,
    reduce_rows,
    swizzled,
    zeros_beside,
)
from flexattn.templates.decoding.saving import save_scores, store_places
from flexattn.templates.decoding.summing import (
    add_values,
    invalidate_barriers,
    leave_result,
    new_weights,
    pass_weights,
    take_result,
)
from flexattn.templates.decoding.tiles import PRODUCT_ROWS, Accumulator, modified_scores, without_padding
from flexattn.templates.decoding.values import add_products
from flexattn.templates.hopper.products import left_layout
from flexattn.templates.hopper.ring import FOR_WGMMA
from flexattn.templates.hopper.softmax import for_rows
from flexattn.triton_private import gl, gluon, mma_v2, warpgroup_mma, warpgroup_mma_wait

_TILE_IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([4], [32], [WARPS], [0]))


@gluon.jit
def short_product(own, keys):
    TILE: gl.constexpr = keys.shape[1]
    DIM: gl.constexpr = own.queries.shape[1]
    if keys.dtype == gl.int16:
        both = gl.join(one_of_each(keys, 0, own.queries.dtype), one_of_each(keys, 1, own.queries.dtype))
        keys = gl.permute(both.reshape([DIM // SUMMED, SUMMED // 2, TILE, 2]), (0, 3, 1, 2)).reshape([DIM, TILE])
    zeros = gl.zeros([own.queries.shape[0], TILE], gl.float32, PRODUCT)
    product = mma_v2(own.queries, gl.convert_layout(keys, RIGHT, assert_trivial=True), zeros)
    return gl.convert_layout(without_padding(product, own.q.whole.shape[0]), PRODUCT)


@gluon.jit
def next_scores(stages, source, tiles, turn, own, site, MODS):
    """Of the tile that has just arrived."""
    TILE: gl.constexpr = source.sequence[2]
    keys, places = stage_of(stages[KEYS].tiles, turn).permute((1, 0)), stage_of(stages[KEYS].places, turn)
    columns, first = columns_beside(own, TILE), tile_of(tiles, turn) * TILE
    if own.q.whole.shape[0] == TALL:
        product = warpgroup_mma(own.queries, keys, zeros_beside(own, TILE, gl.float32), use_acc=False, is_async=True)
        refill(stages, source, turn)
        lacks_keys = gl.max((places.load(_TILE_IN_EACH_WARP) == -1).to(gl.int32), 0) > 0
        product = scaled_product(warpgroup_mma_wait(0, deps=[product]), own.k_scale)
        scores = modified_scores(product, columns >= 0, first, columns, own, site, source.context, MODS)
        if lacks_keys:
            scores = gl.where((places.load(columns.type.layout) != -1)[None, :], scores, float("-inf"))
        return scores
    else:
        refill(stages, source, turn)
        present = places.load(SCORE_COLUMNS) != -1
        product = scaled_product(short_product(own, keys.load(RIGHT)), own.k_scale)
        return modified_scores(product, present, first, columns, own, site, source.context, MODS)


@gluon.jit
def score_tiles(saved, tiles, source, own, site, MODS):
    """The first of two stages."""
    TILE: gl.constexpr = source.sequence[2]
    stages, rows = (new_stages(source, KEYS), (0,)), gl.arange(0, own.q.whole.shape[0], SCORE_ROWS)
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        kv = keys_at(source, tiles, turn)
        await_tile()  # first, or the keys would wait behind the values' prefetch
        store_places(saved, source.caches[VALUES], kv, places_at(source, VALUES, kv, pages[0]))
        scores = next_scores(stages, source, tiles, turn, own, site, MODS)
        save_scores(saved, tile_of(tiles, turn) * TILE, scores, rows, columns_beside(own, TILE))
        pages = look_ahead(stages, source, tiles, turn, pages)
    stop_copying()


@gluon.jit
def next_weights(running, sums, stages, source, tiles, turn, own, site, MODS):
    """Also returns what the result is to be rescaled by, and the new `running` and `sums`."""
    await_tile()
    scores = next_scores(stages, source, tiles, turn, own, site, MODS)
    running, rescale = raise_maximum(reduce_rows(scores, tl.max), running, own.terms[GAIN], MODS)
    weights = invariant_weights(scores, running, own.terms[GAIN], MODS)
    return weights, rescale, running, gl.fma(sums, for_rows(rescale, sums), partial_sums(weights))


@gluon.jit
def take_in_one_group(state, tiles, source, own, site, MODS):
    ROWS: gl.constexpr = own.q.whole.shape[0]
    TILE: gl.constexpr = source.sequence[2]
    stages = new_stages(source, KEYS), new_stages(source, VALUES)
    rounded = gl.allocate_shared_memory(own.queries.dtype, [own.queries.shape[0], TILE], swizzled(TILE))
    result, running, sums = state
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        weights, rescale, running, sums = next_weights(running, sums, stages, source, tiles, turn, own, site, MODS)
        rounded.slice(0, ROWS).store(weights.to(rounded.dtype))  # the padding may hold anything
        pages = look_ahead(stages, source, tiles, turn, pages)
        values = stage_of(stages[VALUES].tiles, turn).load(RIGHT)
        if ROWS < PRODUCT_ROWS:
            rescale = gl.permute(gl.join(rescale, rescale), (1, 0)).reshape([PRODUCT_ROWS])
        result = add_products(result, gl.convert_layout(rescale, SCORE_ROWS), rounded.load(LEFT), values)
    stop_copying()
    return Accumulator(result, running, sums)


@gluon.jit
def take_tall(state, tiles, source, own, site, MODS):
    """In one group, whose weights stay in registers."""
    stages = new_stages(source, KEYS, FOR_WGMMA), new_stages(source, VALUES, FOR_WGMMA)
    result, running, sums = state.result[0], state.running, state.sums
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        weights, rescale, running, sums = next_weights(running, sums, stages, source, tiles, turn, own, site, MODS)
        rounded = gl.convert_layout(weights.to(own.queries.dtype), left_layout(result.shape[1]), assert_trivial=True)
        pages = look_ahead(stages, source, tiles, turn, pages)
        result = warpgroup_mma(rounded, stage_of(stages[VALUES].tiles, turn), result * rescale[:, None])
    stop_copying()
    return Accumulator((result,), running, sums)


@gluon.jit
def take_in_two_groups(state, tiles, source, own, site, MODS):
    keys, values = new_stages(source, KEYS), new_stages(source, VALUES)
    ring = new_weights(own.queries.dtype, own.queries.shape[0], source.sequence[2])
    leave_result(values, state.result)
    running, sums = gl.warp_specialize(
        [
            (weigh, (state.running, state.sums, ring, (keys, (0,)), source, tiles, own, site, MODS)),
            (add_values, (ring, ((0,), values), source, tiles)),
        ],
        [GROUP_WARPS],
        [REGISTERS],
    )
    invalidate_barriers(ring)
    return Accumulator(take_result(values, own.queries.shape[0]), running, sums)


@gluon.jit
def weigh(running, sums, ring, stages, source, tiles, own, site, MODS):
    """The first group's loop. `summing` has the second's."""
    pages = start_copying(stages, source, tiles)
    for turn in range(turns_of(tiles)):
        weights, rescale, running, sums = next_weights(running, sums, stages, source, tiles, turn, own, site, MODS)
        pass_weights(ring, turn, weights, rescale)
        pages = look_ahead(stages, source, tiles, turn, pages)
    stop_copying()
    return running, sums
