"""A consumer group's loop over key tiles in the forward.

Two groups take no strict turns, and rescale in line: neither turns, nor named barriers for freed tiles, nor rescaling
behind a branch or during the next product gains steadily. To skip the hidden half of a diagonal tile's softmax gains at
most 1%. To wait for the values' product later among the exponentials loses 2 to 3% under a mask. A cluster's multicast,
which would halve the loads from L2, could gain up to 4%.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.dropout import drop_out
from flexattn.templates.common.pages import head_scale, scaled_product
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    entry_at,
    real_site,
)
from flexattn.templates.common.scores import (
    GAIN,
    Tile,
    across,
    place_of,
    tile_scores,
    tile_terms,
)
from flexattn.templates.hopper.gathering import hide_absent, presence_of
from flexattn.templates.hopper.products import (
    accumulator_layout,
    await_sum,
    columns_of,
    in_registers,
    new_result,
    start_adding,
    start_product,
    used_columns,
)
from flexattn.templates.hopper.ring import (
    NARROW_VALUES,
    height_of,
    matrix,
    release,
    take,
    unforeseen_zero,
)
from flexattn.templates.hopper.softmax import first_weights, next_weights, packed, scale_result, unpacked
from flexattn.triton_private import gl, gluon, warpgroup_mma_wait

# The fields of `extras`, each of which may be absent
PRESENCE = gl.constexpr(0)  # see `paged.states`
K_SCALES, V_SCALES = gl.constexpr(1), gl.constexpr(2)  # see `common.pages`
EARLIER = gl.constexpr(3)  # under `batch_invariant`, starts with a pointer: see `invariant`


class OwnQueries(NamedTuple):
    """What a consumer group keeps across an item's key tiles."""

    q: Any  # `Positions`
    terms: Any
    state_rows: Any  # as in a `Tile`
    presence: Any = 0  # given over a paged cache: points to the sequence's words
    k_scale: Any = 0  # if it is given, (the head's number, 0)


class Pipeline(NamedTuple):
    """What one key tile leaves for the next."""

    step: Any
    words: Any  # its weights, `packed`, which have yet to be multiplied by its values
    result: Any
    running: Any
    sums: Any  # each thread's part of its rows' sums


@gluon.jit
def of_cache(extras, site, sizes):
    """The last two fields of `OwnQueries`."""
    presence, k_scale = 0, 0
    if is_given(extras[PRESENCE]):
        words, room = extras[PRESENCE]
        presence = words + site.b.to(gl.int64) * room
    if is_given(extras[K_SCALES]):
        k_scale = (head_scale(extras[K_SCALES], site.h // sizes.group), 0)
    return presence, k_scale


@gluon.constexpr_function
def is_packed(out):
    """Only then is its descriptor bounded."""
    return len(out.block_shape) == 5


@gluon.constexpr_function
def barrier_instruction(verb, group):
    return f"bar.{verb} {8 + group % 3}, 256;"  # Triton's own barriers have lower numbers


@gluon.jit
def named_barrier(shared, VERB: gl.constexpr, GROUP: gl.constexpr):
    """Three groups start their products in turn: each syncs on its own barrier, and then arrives at the next one's."""
    if shared.results.shape[0] == 3:
        gl.inline_asm_elementwise(barrier_instruction(VERB, GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def open_tile(entry, own, site, context, MODS, TILE_KV: gl.constexpr, MASKED: gl.constexpr):
    kv = across((entry >> 1) * TILE_KV, gl.arange(0, TILE_KV, gl.SliceLayout(0, accumulator_layout(TILE_KV))))
    place = place_of(own.q, kv, site, False)
    return Tile(tile_terms(own.terms, place, context, MODS, MASKED), place, own.state_rows)


@gluon.jit
def scores_of(product, tile, words, entry, own, site, context, MODS, MASKED: gl.constexpr):
    if is_given(own.k_scale):
        product = scaled_product(product, own.k_scale[0])
    scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, False)
    if MASKED and is_given(own.presence):
        scores = hide_absent(scores, words, tile.place)
    return scores


@gluon.jit
def first_visit(
    product, step, entry, shared, own, site, context, MODS, VALUE_DIM: gl.constexpr, INVARIANT: gl.constexpr = False
):
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    site = real_site(site, (entry >> 1) * TILE_KV, context)
    tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
    present = presence_of(own.presence, entry, TILE_KV, True)
    product = warpgroup_mma_wait(0, deps=[product])
    release(shared.k, step)
    scores = scores_of(product, tile, present, entry, own, site, context, MODS, True)
    exact, running, sums = first_weights(scores, own.terms[GAIN], MODS, INVARIANT)
    words = packed(drop_out(exact, tile.place, site, context, MODS), shared.v.tiles.dtype)
    return Pipeline(step, words, new_result(VALUE_DIM), running, sums)


@gluon.jit
def visit(
    state, begin, end, visits, queries, shared, own, site, context, MODS,
    GROUP: gl.constexpr, MASKED: gl.constexpr, INVARIANT: gl.constexpr = False,
):  # fmt: skip
    """Each turn computes one tile's softmax while the tensor cores multiply the tile before by its values."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    step, words, result, running, sums = state
    for position in range(begin, end):
        weights = unpacked(words, shared.v.tiles.dtype, result[0].shape[1])
        entry = entry_at(visits, position)
        if MASKED:  # a mask needs its loads the moment that the product is there
            tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
        present = presence_of(own.presence, entry, TILE_KV, MASKED)
        keys = take(shared.k, step + 1)
        named_barrier(shared, "sync", GROUP)
        if columns_of(result) > NARROW_VALUES:
            # A wide head has one stage of queries, and no registers for their descriptors.
            own_tile = matrix(shared.q.tiles, GROUP + unforeseen_zero(position))
            product = start_product(used_columns(own_tile, columns_of(queries)), keys)
        else:
            product = start_product(queries, keys)
        pending = start_adding(result, weights, take(shared.v, step))
        named_barrier(shared, "arrive", GROUP + 1)
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        if not MASKED:
            tile = open_tile(entry, own, site, context, MODS, TILE_KV, False)
        product = warpgroup_mma_wait(len(result), deps=[product])
        release(shared.k, step + 1)
        scores = scores_of(product, tile, present, entry, own, tile_site, context, MODS, MASKED)
        exact, rescale, running, sums = next_weights(scores, running, sums, step, own.terms[GAIN], MODS, INVARIANT)
        exact = drop_out(exact, tile.place, site, context, MODS)
        result = await_sum(pending, weights, 0)
        release(shared.v, step)
        words = packed(exact, weights.dtype)
        result = scale_result(result, rescale)
        step += 1
    return Pipeline(step, words, result, running, sums)


@gluon.jit
def hold(queries, shared, turn):
    """In registers, the queries save shared memory's bandwidth, and the next item's can be loaded meanwhile."""
    held = in_registers(queries, height_of(shared.k.tiles.shape))
    release(shared.q, turn)
    return held
