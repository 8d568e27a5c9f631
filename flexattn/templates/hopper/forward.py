"""The Hopper forward. Each block stays resident: its loader warp draws work items and feeds the compute groups."""

from flexattn.templates.common.dropout import kept_pairs, only_kept, with_gain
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
    BASE_2,
    FETCH,
    SCORE,
    across,
    down,
    finish_rows,
    place_of,
    softmax_step,
    steady_terms,
    tile_scores,
    tile_terms,
)
from flexattn.templates.hopper.feeding import announced, load, new_shared, own_place, release_queries, send_result
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    TRIO_REGISTERS,
    accumulator_layout,
    height_of,
    in_registers,
    left_layout,
    matrix,
    new_accumulator,
    release,
    start_product,
    take,
    used_columns,
    width_of,
)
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
    """`own` is the queries' positions, and their steady terms."""
    kv = across((entry >> 1) * TILE_KV, gl.arange(0, TILE_KV, gl.SliceLayout(0, accumulator_layout(TILE_KV))))
    place = place_of(own[0], kv, site, False)
    return tile_terms(own[1], place, context, MODS, MASKED), place, own[0][0]


@gluon.jit
def weigh(product, tile, entry, peak, total, site, context, MODS, MASKED: gl.constexpr):
    scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, False)
    weights, decay, peak, total = softmax_step(scores, peak, total, tile, MODS)
    return only_kept(weights, kept_pairs(tile[1], site, context), context), decay, peak, total


@gluon.jit
def packed(weights, DTYPE: gl.constexpr):
    """Rounded, with each two in the first one's register. From one loop into the next, LLVM would carry half-precision
    values one to a register, and spend an instruction a weight on taking them apart and joining them."""
    ROUND: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $3, $2;" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $3, $2;"
    return gl.inline_asm_elementwise(ROUND, "=r,=r,f,f", [weights], gl.int32, True, 2)


@gluon.jit
def unpacked(words, DTYPE: gl.constexpr, COLUMNS: gl.constexpr):
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [words], gl.int16, True, 2)
    return gl.convert_layout(weights.to(DTYPE, bitcast=True), left_layout(COLUMNS))


@gluon.jit
def scale_rows(result, factor):
    return result * gl.convert_layout(factor, gl.SliceLayout(1, result.type.layout))[:, None]


@gluon.jit
def visit(
    state, begin, end, visits, queries, shared, own, site, context, MODS, GROUP: gl.constexpr, MASKED: gl.constexpr
):
    """Each turn computes one tile's softmax while the tensor cores multiply the tile before by its values."""
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    step, words, result, peak, total = state
    for position in range(begin, end):
        weights = unpacked(words, shared.v.tiles.dtype, result.shape[1])
        entry = entry_at(visits, position)
        keys = take(shared.k, step + 1)
        baton(shared, "sync", GROUP)
        product = start_product(queries, keys)
        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        baton(shared, "arrive", GROUP + 1)
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        tile = open_tile(entry, own, site, context, MODS, TILE_KV, MASKED)
        product = warpgroup_mma_wait(1, deps=[product])
        release(shared.k, step + 1)
        exact, decay, peak, total = weigh(product, tile, entry, peak, total, tile_site, context, MODS, MASKED)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        words = packed(exact, weights.dtype)
        result = scale_rows(result, decay)
        step += 1
    return step, words, result, peak, total


@gluon.jit
def compute(shared, out, stats, sizes, walk, plan, items, context, MODS, DEPTH: gl.constexpr, GROUP: gl.constexpr):
    TILE_KV: gl.constexpr = height_of(shared.k.tiles.shape)
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(TILE_KV))
    VALUE_DIM: gl.constexpr = width_of(out.block_shape)
    # In registers, the queries save shared memory's bandwidth, and the next item's can be loaded meanwhile.
    HELD: gl.constexpr = shared.q.filled.shape[0] == 1 and VALUE_DIM <= 128
    if GROUP == 2:
        baton(shared, "arrive", 0)
    turn = 0
    step = 0
    number = announced(shared, turn)
    while number < walk[0] * walk[2]:
        queries = used_columns(matrix(shared.q.tiles, own_place(shared, turn, GROUP)), DEPTH)
        if HELD:
            queries = in_registers(queries, TILE_KV)
            release(shared.q, turn)
        product = start_product(queries, take(shared.k, step))
        item = locate(number, sizes, walk, plan, items, False)
        b, h, row_tile = item[:3]
        visits, masked_count, count = visits_of(plan, walk, item, b, h)
        site, q_rows = site_of(sizes, item, b, h), query_rows(sizes, item, b, h)
        first_row = (row_tile * shared.results.shape[0] + GROUP) * GROUP_ROWS
        rows = gl.arange(0, GROUP_ROWS, ROW_LAYOUT)
        own = (down(first_row, rows), steady_terms(down(first_row, rows), site, context, MODS, False))
        entry = entry_at(visits, 0)
        tile_site = real_site(site, (entry >> 1) * TILE_KV, context)
        tile = open_tile(entry, own, site, context, MODS, TILE_KV, True)
        product = warpgroup_mma_wait(0, deps=[product])
        release(shared.k, step)

        peak = gl.full([GROUP_ROWS], float("-inf"), gl.float32, ROW_LAYOUT)
        exact, _, peak, total = weigh(product, tile, entry, peak, gl.zeros_like(peak), tile_site, context, MODS, True)
        state = (step, packed(exact, out.dtype), new_accumulator(VALUE_DIM), peak, total)
        if len(plan) > 1:
            state = visit(state, 1, masked_count, visits, queries, shared, own, site, context, MODS, GROUP, True)
        first_plain = gl.maximum(masked_count, 1)
        state = visit(state, first_plain, count, visits, queries, shared, own, site, context, MODS, GROUP, False)
        step, words, result, peak, total = state
        weights = unpacked(words, out.dtype, VALUE_DIM)
        if not HELD:
            release_queries(shared, turn)

        pending = warpgroup_mma(weights, take(shared.v, step), result, is_async=True)
        first = first_statistic(sizes, q_rows, len(items) > 1)
        factor = with_gain(finish_rows(stats, first, first_row + rows, peak, total, site, MODS[BASE_2]), context)
        result, weights = warpgroup_mma_wait(0, deps=[pending, weights])
        release(shared.v, step)
        send_result(shared, out, scale_rows(result, factor), q_rows, first_row, turn, GROUP)
        step += 1
        turn += 1
        number = announced(shared, turn)
    tma_store_wait(0)
