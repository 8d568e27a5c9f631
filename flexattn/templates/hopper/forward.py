"""The Hopper forward. Each block stays resident: its loader warp draws work items and feeds the compute groups."""

from flexattn.templates.common.dropout import drop_out, with_gain
from flexattn.templates.common.schedule import (
    entry_at,
    first_statistic,
    locate,
    query_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    FETCH,
    SCORE,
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
from flexattn.templates.hopper.feeding import announced, load, new_shared, own_place, release_queries, send_result
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    NARROW_VALUES,
    TRIO_REGISTERS,
    accumulator_layout,
    depth_of,
    height_of,
    in_registers,
    let_pass,
    matrix,
    new_accumulator,
    release,
    start_product,
    take,
    unforeseen_zero,
    used_columns,
    width_of,
)
from flexattn.templates.hopper.softmax import first_weights, next_weights, packed, row_sums, scale_rows, unpacked
from flexattn.triton_private import gl, gluon, tma_store_wait, warpgroup_mma, warpgroup_mma_wait


@gluon.jit
def hopper_forward(
    query, key, value, out, stats, drawn, sizes, walk, plan, items, context,
    GROUPS: gl.constexpr, DEPTH: gl.constexpr, MODS,
):  # fmt: skip
    # A mod, a look-up of states or dropout wants the registers that a wide tile of scores leaves.
    NEEDY: gl.constexpr = MODS[SCORE] is not None or MODS[FETCH] is not None or len(context[2]) + len(context[4]) > 2
    shared = new_shared((query,), key, value, out, GROUPS, query_stages(GROUPS, key.block_shape, NEEDY))
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 0)),
                (load, (shared, (query,), key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    elif GROUPS == 2:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 0)),
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 1)),
                (load, (shared, (query,), key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [4, 1],
            [COMPUTE_REGISTERS, LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 0)),
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 1)),
                (compute, (shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH, 2)),
                (load, (shared, (query,), key, value, drawn, sizes, walk, plan, items, context)),
            ],
            [4, 4, 1],
            [TRIO_REGISTERS, TRIO_REGISTERS, LOADER_REGISTERS],
        )


@gluon.constexpr_function
def query_stages(groups, key_shape, needy):
    """The next item's queries should arrive early. Where no registers are left for this one's, they get a second stage.

    Groups that wait for them together go on in step, and then want the tensor cores at the same moments.
    """
    return 2 if key_shape[-2] == 128 and (needy or groups == 3) else 1


@gluon.constexpr_function
def baton_instruction(verb, group):
    return f"bar.{verb} {8 + group % 3}, 256;"  # Triton's own barriers have lower numbers


@gluon.jit
def baton(shared, VERB: gl.constexpr, GROUP: gl.constexpr):
    """Three groups start their products in turn: each syncs on its own barrier, and then arrives at the next one's."""
    if shared.results.shape[0] == 3:
        gl.inline_asm_elementwise(baton_instruction(VERB, GROUP), "=r", [], gl.int32, False, 1)


@gluon.jit
def open_tile(entry, own, site, context, MODS, TILE_KV: gl.constexpr, MASKED: gl.constexpr):
    """`own` is the queries' positions, their steady terms, and the rows by which to look up their states."""
    kv = across((entry >> 1) * TILE_KV, gl.arange(0, TILE_KV, gl.SliceLayout(0, accumulator_layout(TILE_KV))))
    place = place_of(own[0], kv, site, False)
    return tile_terms(own[1], place, context, MODS, MASKED), place, own[2]


@gluon.jit
def is_hidden(entry, first_row, site, context, TILE_KV: gl.constexpr):
    """From a whole group, whose rows are in one block, as are the tile's keys."""
    if len(context[2]) > 1:
        return pair_states(first_row, (entry >> 1) * TILE_KV, site, context) == 0
    else:
        return first_row >= site[2]


@gluon.jit
def skip_hidden(shared, step, visits, count, first_row, site, context, GROUP: gl.constexpr):
    """A tall tile straddles blocks, or overhangs far. Returns how many leading entries the group has let pass."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    position = 0
    while (position < count - 1) & is_hidden(entry_at(visits, position), first_row, site, context, TILE_KV):
        let_pass(shared.k, step + position)
        let_pass(shared.v, step + position)
        baton(shared, "sync", GROUP)
        baton(shared, "arrive", GROUP + 1)
        position += 1
    return position


@gluon.jit
def first_visit(product, step, entry, shared, own, site, context, MODS):
    """Returns the state that `visit` takes."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    site = real_site(site, (entry >> 1) * TILE_KV, context)
    tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
    product = warpgroup_mma_wait(0, deps=[product])
    release(shared.k, step)
    scores = tile_scores(product, tile, entry, site, context, MODS, True, False)
    exact, running, totals = first_weights(scores, own[1][0], MODS)
    words = packed(drop_out(exact, tile[1], site, context, MODS), shared.v.tiles.dtype)
    return step, words, new_accumulator(width_of(shared.v.tiles.shape)), running, totals


@gluon.jit
def visit(
    state, begin, end, visits, queries, shared, own, site, context, MODS, GROUP: gl.constexpr, MASKED: gl.constexpr
):
    """Each turn computes one tile's softmax while the tensor cores multiply the tile before by its values."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    step, words, result, running, totals = state
    for position in range(begin, end):
        weights = unpacked(words, shared.v.tiles.dtype, result.shape[1])
        entry = entry_at(visits, position)
        if MASKED:  # a mask needs its loads the moment that the product is there
            tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
        keys = take(shared.k, step + 1)
        baton(shared, "sync", GROUP)
        if result.shape[1] > NARROW_VALUES:
            # A wide head has one stage of queries, and no registers for their descriptors.
            own_tile = matrix(shared.q.tiles, GROUP + unforeseen_zero(position))
            product = start_product(used_columns(own_tile, depth_of(queries)), keys)
        else:
            product = start_product(queries, keys)
        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        baton(shared, "arrive", GROUP + 1)
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        if not MASKED:
            tile = open_tile(entry, own, site, context, MODS, TILE_KV, False)
        product = warpgroup_mma_wait(1, deps=[product])
        release(shared.k, step + 1)
        scores = tile_scores(product, tile, entry, tile_site, context, MODS, MASKED, False)
        exact, decay, running, totals = next_weights(scores, running, totals, step, own[1][0], MODS)
        exact = drop_out(exact, tile[1], site, context, MODS)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        words = packed(exact, weights.dtype)
        result = scale_rows(result, decay)
        step += 1
    return step, words, result, running, totals


@gluon.jit
def hold(queries, shared, turn):
    """In registers, the queries save shared memory's bandwidth, and the next item's can be loaded meanwhile."""
    held = in_registers(queries, height_of(shared.k.tiles.shape))
    release(shared.q, turn)
    return held


@gluon.jit
def compute(shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH: gl.constexpr, GROUP: gl.constexpr):
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    GROUPS: gl.constexpr = shared.results.shape[0]
    VALUE_DIM: gl.constexpr = width_of(out.block_shape)
    Q_STAGES: gl.constexpr = shared.q.filled.shape[0]
    HELD: gl.constexpr = Q_STAGES == 1 and VALUE_DIM <= NARROW_VALUES
    # What only the mask needs is free again in the loop that has none.
    HELD_LATER: gl.constexpr = GROUPS == 2 and Q_STAGES == 2 and MODS[SCORE] is None and len(context[4]) == 1
    if GROUP == 2:
        baton(shared, "arrive", 0)
    turn = 0
    step = 0
    number = announced(shared, turn)
    while number < walk[0] * walk[2]:
        queries = used_columns(matrix(shared.q.tiles, own_place(shared, turn, GROUP)), DEPTH)
        if HELD:
            queries = hold(queries, shared, turn)
        if GROUPS < 3:
            product = start_product(queries, take(shared.k, step))
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, masked_count, count = visits_of(plan, walk, item, b, h)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        first_row, start = (row_tile * GROUPS + GROUP) * GROUP_ROWS, 0
        if GROUPS == 3:
            start = skip_hidden(shared, step, visits, count, first_row, site, context, GROUP)
            product = start_product(queries, take(shared.k, step + start))
        rows = gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, accumulator_layout(TILE_KV)))
        q = down(first_row, rows)
        own = (q, steady_terms(q, site, context, MODS, False), first_row if GROUPS == 3 else q[0])  # see `is_hidden`

        state = first_visit(product, step + start, entry_at(visits, start), shared, own, site, context, MODS)
        start += 1
        if len(plan) > 1:
            state = visit(state, start, masked_count, visits, queries, shared, own, site, context, MODS, GROUP, True)
        if HELD_LATER:
            queries = hold(queries, shared, turn)
        first_plain = gl.maximum(masked_count, start)
        state = visit(state, first_plain, count, visits, queries, shared, own, site, context, MODS, GROUP, False)
        step, words, result, running, totals = state
        weights = unpacked(words, out.dtype, VALUE_DIM)
        if not (HELD or HELD_LATER):
            release_queries(shared, turn)

        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        first, total = first_statistic(sizes, q_rows, len(items) > 1), row_sums(totals, TILE_KV)
        maximum, factor = row_maximum(running, total, own[1][0], MODS)
        factor *= with_gain(finish_rows(stats, first, first_row + rows, maximum, total * factor, site), context)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        send_result(shared, out, scale_rows(result, factor), q_rows, first_row, turn, GROUP)
        step += 1
        turn += 1
        number = announced(shared, turn)
    tma_store_wait(0)
