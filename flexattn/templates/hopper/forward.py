"""The Hopper forward. Each block stays resident: its producer warp draws work items and feeds the consumer groups.

Two groups take no strict turns, and rescale in line: neither turns, nor named barriers for freed tiles, nor rescaling
behind a branch or during the next product gains steadily. To skip the hidden half of a diagonal tile's softmax gains at
most 1%. To wait for the values' product later among the exponentials loses 2 to 3% under a mask. A cluster's multicast,
which would halve the loads from L2, could gain up to 4%.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.context import has_dropout, has_states
from flexattn.templates.common.dropout import drop_out, with_gain
from flexattn.templates.common.records import is_given
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    entry_at,
    first_statistic,
    item_count,
    locate,
    query_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    FETCH,
    GAIN,
    SCORE,
    Statistics,
    Tile,
    across,
    down,
    finish_rows,
    pair_states,
    place_of,
    row_maximum,
    steady_terms,
    tile_scores,
    tile_terms,
)
from flexattn.templates.common.windows import Window, is_outside
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.feeding import (
    OwnInputs,
    new_shared,
    own_place,
    producer,
    release_queries,
    send_result,
)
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
    CONSUMER_REGISTERS,
    GROUP_ROWS,
    NARROW_VALUES,
    PRODUCER_REGISTERS,
    TRIO_REGISTERS,
    height_of,
    let_pass,
    matrix,
    release,
    take,
    unforeseen_zero,
)
from flexattn.templates.hopper.softmax import first_weights, next_weights, packed, row_sums, scale_result, unpacked
from flexattn.triton_private import gl, gluon, tma_store_wait, warpgroup_mma_wait


class OwnQueries(NamedTuple):
    """What a consumer group keeps across an item's key tiles."""

    q: Any  # `Positions`
    terms: Any
    state_rows: Any  # as in a `Tile`


class Pipeline(NamedTuple):
    """What one key tile leaves for the next."""

    step: Any
    words: Any  # its weights, `packed`, which have yet to be multiplied by its values
    result: Any
    running: Any
    sums: Any  # each thread's part of its rows' sums


@gluon.jit
def hopper_forward(
    query, key, value, out, stats, drawn, sizes, walk, work_list, items, window, context,
    GROUPS: gl.constexpr, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, LIGHT: gl.constexpr, MODS,
):  # fmt: skip
    # A mod, a look-up of states or dropout wants the registers that a wide tile of scores leaves.
    HAS_MOD: gl.constexpr = MODS[SCORE] is not None or MODS[FETCH] is not None
    FEW_REGISTERS: gl.constexpr = HAS_MOD or has_states(context) or has_dropout(context)
    own, stats = OwnInputs(query), Statistics(*stats)
    sizes, schedule = Sizes(*sizes), Schedule(Walk(*walk), work_list, Items(*items), window)
    shared = new_shared(own, key, value, out, GROUPS, query_stages(GROUPS, key.block_shape, FEW_REGISTERS))
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 0)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 0)),
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 1)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 0)),
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 1)),
                (consumer, (shared, out, stats, sizes, schedule, context, MODS, KEY_DIM, VALUE_DIM, LIGHT, 2)),
                (producer, (shared, own, key, value, drawn, sizes, schedule, context)),
            ],
            [4, 4, 1],
            [TRIO_REGISTERS, TRIO_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.constexpr_function
def query_stages(groups, key_shape, few_registers):
    """The next item's queries should arrive early. Where no registers are left for this one's, they get a second stage.

    Groups that wait for them together go on in step, and then want the tensor cores at the same moments.
    """
    return 2 if key_shape[-2] == 128 and (few_registers or groups == 3) else 1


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
def is_hidden(entry, first_row, site, window, context, TILE_KV: gl.constexpr):
    """From a whole group, whose rows are in one block, as are the tile's keys."""
    if has_states(context):
        return pair_states(first_row, (entry >> 1) * TILE_KV, site, context) == 0
    elif is_given(window):
        top, left = first_row + site.shift, (entry >> 1) * TILE_KV
        return (first_row >= site.q_len) | is_outside(
            Window(*window), top, top + GROUP_ROWS - 1, left, left + TILE_KV - 1
        )
    else:
        return first_row >= site.q_len


@gluon.jit
def skip_hidden(shared, step, visits, count, first_row, site, window, context, GROUP: gl.constexpr):
    """A tall tile straddles blocks, or overhangs far. Returns how many leading entries the group has let pass."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    position = 0
    while (position < count - 1) & is_hidden(entry_at(visits, position), first_row, site, window, context, TILE_KV):
        let_pass(shared.k, step + position)
        let_pass(shared.v, step + position)
        named_barrier(shared, "sync", GROUP)
        named_barrier(shared, "arrive", GROUP + 1)
        position += 1
    return position


@gluon.jit
def first_visit(product, step, entry, shared, own, site, context, MODS, VALUE_DIM: gl.constexpr):
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    site = real_site(site, (entry >> 1) * TILE_KV, context)
    tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
    product = warpgroup_mma_wait(0, deps=[product])
    release(shared.k, step)
    scores = tile_scores(product, tile, entry, site, context, MODS, True, False)
    exact, running, sums = first_weights(scores, own.terms[GAIN], MODS)
    words = packed(drop_out(exact, tile.place, site, context, MODS), shared.v.tiles.dtype)
    return Pipeline(step, words, new_result(VALUE_DIM), running, sums)


@gluon.jit
def visit(
    state, begin, end, visits, queries, shared, own, site, context, MODS, GROUP: gl.constexpr, MASKED: gl.constexpr
):
    """Each turn computes one tile's softmax while the tensor cores multiply the tile before by its values."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    step, words, result, running, sums = state
    for position in range(begin, end):
        weights = unpacked(words, shared.v.tiles.dtype, result[0].shape[1])
        entry = entry_at(visits, position)
        if MASKED:  # a mask needs its loads the moment that the product is there
            tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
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
        scores = tile_scores(product, tile, entry, tile_site, context, MODS, MASKED, False)
        exact, rescale, running, sums = next_weights(scores, running, sums, step, own.terms[GAIN], MODS)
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


@gluon.jit
def consumer(
    shared, out, stats, sizes, schedule, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, LIGHT: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """`LIGHT` says that the score_mod leaves registers for the queries."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    GROUPS: gl.constexpr = shared.results.shape[0]
    Q_STAGES: gl.constexpr = shared.q.full.shape[0]
    HELD: gl.constexpr = Q_STAGES == 1 and VALUE_DIM <= NARROW_VALUES
    # What only the mask needs is free again in the loop that has none.
    HELD_LATER: gl.constexpr = GROUPS == 2 and Q_STAGES == 2 and LIGHT and not has_dropout(context)
    if GROUP == 2:
        named_barrier(shared, "arrive", 0)
    turn = 0
    step = 0
    number = announced(shared.q, shared.notices, turn)
    while number < item_count(schedule):
        queries = used_columns(matrix(shared.q.tiles, own_place(shared, turn, GROUP)), KEY_DIM)
        if HELD:
            queries = hold(queries, shared, turn)
        if GROUPS < 3:
            product = start_product(queries, take(shared.k, step))
        item = locate(schedule, sizes, number, False)
        b, h, row_tile = item.b, item.h, item.row_tile
        visits, masked_count, count = visits_of(schedule, sizes, item, b, h, GROUPS * GROUP_ROWS, TILE_KV, False)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        first_row, start = (row_tile * GROUPS + GROUP) * GROUP_ROWS, 0
        if GROUPS == 3:
            start = skip_hidden(shared, step, visits, count, first_row, site, schedule.window, context, GROUP)
            product = start_product(queries, take(shared.k, step + start))
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, accumulator_layout(TILE_KV)))
        q = down(first_row, rows)
        state_rows = first_row if GROUPS == 3 else q.whole  # see `is_hidden`
        own = OwnQueries(q, steady_terms(q, site, context, MODS, False), state_rows)

        state = first_visit(product, step + start, entry_at(visits, start), shared, own, site, context, MODS, VALUE_DIM)
        start += 1
        if is_given(schedule.work_list) or is_given(schedule.window):
            state = visit(state, start, masked_count, visits, queries, shared, own, site, context, MODS, GROUP, True)
        if HELD_LATER:
            queries = hold(queries, shared, turn)
        first_plain = gl.maximum(masked_count, start)
        state = visit(state, first_plain, count, visits, queries, shared, own, site, context, MODS, GROUP, False)
        step, words, result, running, sums = state
        weights = unpacked(words, out.dtype, result[0].shape[1])
        if not (HELD or HELD_LATER):
            release_queries(shared, turn)

        pending = start_adding(result, weights, take(shared.v, step))
        first, row_sum = first_statistic(sizes, q_rows, is_given(item.record)), row_sums(sums, TILE_KV)
        maximum, factor = row_maximum(running, row_sum, own.terms[GAIN], MODS)
        factor *= with_gain(finish_rows(stats, first, first_row + rows, maximum, row_sum * factor, site), context)
        result = await_sum(pending, weights, 0)
        release(shared.v, step)
        send_result(shared, out, scale_result(result, factor), q_rows, first_row, turn, GROUP)
        step += 1
        turn += 1
        number = announced(shared.q, shared.notices, turn)
    tma_store_wait(0)
