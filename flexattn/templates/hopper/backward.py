"""The Hopper backward. Each block stays resident, and takes one key tile after another.

Tiles are transposed, keys down the rows, and each consumer group owns 64 keys and their dk and dv. Two groups find dq
in the same pass, as `exchange` describes: five products in all. To keep values in registers gains nothing at a head
dim of 128. A group that is alone would add twice as much to dq for its work, more than the L2 cache takes, so it leaves
dq to `hopper_dq`.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.context import SCALE
from flexattn.templates.common.dropout import kept_pairs, less_delta, only_kept, with_gain
from flexattn.templates.common.reductions import add_few
from flexattn.templates.common.schedule import (
    Items,
    Schedule,
    Sizes,
    Walk,
    first_row_term,
    has_extremes,
    item_count,
    reader_of,
    real_site,
    site_of,
)
from flexattn.templates.common.scores import (
    Extremes,
    RowTerms,
    Tile,
    across,
    add_capture_gradients,
    add_carried,
    down,
    exponential,
    gradient_factor,
    less_maximum,
    new_sums,
    place_of,
    product_gradient,
    steady_terms,
    tile_scores,
    tile_terms,
    unless_saturated,
)
from flexattn.templates.hopper.drawing import announced
from flexattn.templates.hopper.exchange import (
    Exchange,
    add_dq,
    add_wide_dq,
    dq_columns,
    own_rows,
    part_of,
    share,
    start_dq,
)
from flexattn.templates.hopper.feeding_backward import (
    STAGES,
    Tensors,
    announced_item,
    new_shared,
    own_visits,
    producer,
    taken_entry,
)
from flexattn.templates.hopper.products import (
    accumulator_layout,
    as_left,
    await_sum,
    columns_of,
    new_result,
    scaled,
    start_adding,
    start_product,
    store_result,
    used_columns,
)
from flexattn.templates.hopper.reductions import add_columns, add_diagonals
from flexattn.templates.hopper.ring import (
    CONSUMER_REGISTERS,
    FOR_WGMMA,
    GROUP_ROWS,
    HOISTS_DESCRIPTORS,
    PRODUCER_REGISTERS,
    await_full,
    height_of,
    matrix,
    new_barriers,
    opaque,
    phase_of,
    release,
    slot_of,
    take,
    unforeseen_zero,
    width_of,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma_wait,
)


class OwnKeys(NamedTuple):
    """What a consumer group keeps across one head's query tiles."""

    kv: Any  # `Positions`
    terms: Any
    site: Any
    visits: Any
    stage: Any  # of `Shared.k`


@gluon.jit
def hopper_backward(
    query, key, value, grad_out, row_terms, extremes, dq_sum, dk, dv, drawn, sizes, walk, work_list, items, window,
    context, KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, KEY_STAGES: gl.constexpr, MODS,
):  # fmt: skip
    tensors, extremes = Tensors(query, key, value, grad_out, RowTerms(*row_terms), dk, dv), Extremes(*extremes)
    # `Sizes` is built where it is passed, so that a single reader stays a constant and needs no loop.
    schedule = Schedule(Walk(*walk), work_list, Items(*items), window)
    TILE_Q: gl.constexpr = height_of(query.block_shape)
    GROUPS: gl.constexpr = height_of(key.block_shape) // GROUP_ROWS
    shared = new_shared(tensors, GROUPS, KEY_STAGES)
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (consumer, (shared, (0,), extremes, Sizes(*sizes), schedule, context, MODS, KEY_DIM, VALUE_DIM, 0)),
                (producer, (shared, tensors, drawn, Sizes(*sizes), schedule, context)),
            ],
            [1],
            [PRODUCER_REGISTERS],
        )
    else:
        exchange = Exchange(
            gl.allocate_shared_memory(query.dtype, [STAGES, 2 * GROUP_ROWS, TILE_Q], FOR_WGMMA),
            new_barriers(STAGES, GROUPS),
            dq_sum,
        )
        gl.warp_specialize(
            [
                (consumer, (shared, exchange, extremes, Sizes(*sizes), schedule, context, MODS, KEY_DIM, VALUE_DIM, 0)),
                (consumer, (shared, exchange, extremes, Sizes(*sizes), schedule, context, MODS, KEY_DIM, VALUE_DIM, 1)),
                (producer, (shared, tensors, drawn, Sizes(*sizes), schedule, context)),
            ],
            [4, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS],
        )


@gluon.constexpr_function
def parts_of_step(key_dim):
    """Beside dk of a wider head, the registers hold the scores of only half a tile of queries."""
    return 2 if key_dim > 128 else 1


@gluon.jit
def found(slot, ANEW: gl.constexpr):
    """Formed early, later products' descriptors overflow the uniform registers, and then the ordinary ones."""
    return opaque(slot) if ANEW else slot


@gluon.jit
def tile_weights(scores, bases, maxima, entry, tile, MODS):
    """`maxima` points to the head's, in the loop for a head with extreme rows. Otherwise it is None."""
    TILE_Q: gl.constexpr = bases.shape[0]
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE_Q))
    if maxima is not None:
        own = gl.load(maxima + (entry >> 1) * TILE_Q + gl.arange(0, TILE_Q, COLUMN_LAYOUT))
        scores = less_maximum(scores, own[None, :], tile)
    return exponential(scores, bases.load(COLUMN_LAYOUT)[None, :], tile, MODS)


@gluon.jit
def tile_less_delta(d_weights, bases, deltas, maxima, kept, context):
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, d_weights.type.layout)
    if maxima is not None:
        d_weights = unless_saturated(d_weights, bases.load(COLUMN_LAYOUT)[None, :])
    return less_delta(d_weights, deltas.load(COLUMN_LAYOUT)[None, :], kept, context)


@gluon.jit
def loop_ends(extreme, masked_count, count):
    """Of the loops for masked and for extreme tiles. That for plain ones ends at `count`."""
    return gl.where(extreme, 0, masked_count), gl.where(extreme, count, masked_count)


@gluon.jit
def own_loops(shared, extremes, sizes, schedule, item, b, h):
    """The `Visits`, the head's maxima, and where the loops for masked, extreme and plain tiles end."""
    visits, masked, count = own_visits(shared, sizes, schedule, item, b, h)
    extreme = has_extremes(extremes, sizes, item, b, h)
    maxima = extremes.maxima + first_row_term(sizes, item, b, h)
    masked_end, extreme_end = loop_ends(extreme, masked, count)
    return visits, maxima, masked_end, extreme_end, count


@gluon.jit
def part_gradients(
    state, shared, queries, entry, key_slot, own, maxima, context, MODS,
    GROUP: gl.constexpr, MASKED: gl.constexpr, PART: gl.constexpr, PARTS: gl.constexpr,
):  # fmt: skip
    """For a part of the step's queries: the rounded weights, the products' gradients, and the new sums."""
    WIDTH: gl.constexpr = queries.shape[0] // PARTS
    step, d_keys, d_values, sums = state
    slot, site = slot_of(shared.q, step), own.site
    keys = used_columns(own_rows(matrix(shared.k.tiles, key_slot), GROUP), columns_of(d_keys))
    product = start_product(keys, part_of(queries, PART, PARTS))
    if PART == 0:
        await_full(shared.grads, step)
    grads = part_of(matrix(shared.grads.tiles, slot), PART, PARTS)
    values = used_columns(own_rows(matrix(shared.v, key_slot), GROUP), columns_of(d_values))
    if maxima is None:
        d_weights = start_product(values, grads)
    if PARTS > 1:  # as if the list had tiles of that size
        entry += (entry & ~1) * (PARTS - 1) + 2 * PART
    q = across((entry >> 1) * WIDTH, gl.arange(0, WIDTH, gl.SliceLayout(0, accumulator_layout(WIDTH))))
    place = place_of(q, own.kv, site, True)
    tile = Tile(tile_terms(own.terms, place, context, MODS, MASKED), place, q.whole)
    kept = kept_pairs(place, site, context)
    product = warpgroup_mma_wait(len(values) if maxima is None else 0, deps=[product])

    scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, True)
    bases = part_of(shared.lse.index(slot), PART, PARTS)
    weights = tile_weights(scores, bases, maxima, entry, tile, MODS)
    rounded_weights = as_left(only_kept(weights, kept, context).to(queries.dtype), d_values)
    factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
    if maxima is not None:  # until now they had its registers
        d_weights = start_product(values, grads)
    d_weights = warpgroup_mma_wait(0, deps=[d_weights])
    deltas = part_of(shared.delta.index(slot), PART, PARTS)
    dp_less_delta = tile_less_delta(d_weights, bases, deltas, maxima, kept, context)
    sums = add_capture_gradients(
        sums, weights, dp_less_delta, product, tile, context, MODS, MASKED, (add_few, add_diagonals, add_columns)
    )
    d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED)
    return rounded_weights, d_product.to(queries.dtype), sums


@gluon.jit
def visit(
    state, begin, end, shared, exchange, start, own, maxima, context, MODS, GROUP: gl.constexpr, MASKED: gl.constexpr
):
    step, d_keys, d_values, sums = state
    TILE_Q: gl.constexpr = shared.lse.shape[1]
    KEY_DIM: gl.constexpr = columns_of(d_keys)
    PARTS: gl.constexpr = parts_of_step(KEY_DIM)
    FINDS_DQ: gl.constexpr = height_of(shared.v.shape) > GROUP_ROWS
    ANEW: gl.constexpr = (HOISTS_DESCRIPTORS or PARTS > 1) and FINDS_DQ
    COLUMNS: gl.constexpr = dq_columns(TILE_Q, KEY_DIM, width_of(shared.k.tiles.shape), GROUP)
    for position in range(begin, end):
        slot, key_slot = slot_of(shared.q, step), own.stage + unforeseen_zero(position)
        queries = take(shared.q, step)
        entry = taken_entry(shared, step, own.visits, position)
        for PART in gl.static_range(PARTS):
            rounded_weights, d_product, sums = part_gradients(
                (step, d_keys, d_values, sums), shared, queries, entry, found(key_slot, PART > 0), own, maxima,
                context, MODS, GROUP, MASKED, PART, PARTS,
            )  # fmt: skip
            grads = part_of(matrix(shared.grads.tiles, found(slot, ANEW)), PART, PARTS)
            pending_values = start_adding(d_values, rounded_weights, grads)
            if FINDS_DQ:
                share(d_product, exchange, slot, GROUP, PART, PARTS)
            own_d_product = as_left(d_product, d_keys)
            if FINDS_DQ and PARTS == 1:
                keys = matrix(shared.k.tiles, found(key_slot, ANEW))
                mbarrier.wait(exchange.written.index(slot), phase_of(shared.q, step))
                d_products = exchange.d_products.index(found(slot, ANEW))
                dq_part = start_dq(d_products, keys, COLUMNS[0], COLUMNS[1], GROUP)
                d_values = await_sum(pending_values, rounded_weights, 1)
                release(shared.grads, step)

                pending_keys = start_adding(d_keys, own_d_product, matrix(shared.q.tiles, found(slot, ANEW)))
                dq_part = warpgroup_mma_wait(len(d_keys), deps=[dq_part])
                add_dq(dq_part, exchange, start + (entry >> 1) * TILE_Q, KEY_DIM, COLUMNS[0], MODS, GROUP)
            else:
                pending_keys = start_adding(d_keys, own_d_product, part_of(queries, PART, PARTS))
                d_values = await_sum(pending_values, rounded_weights, len(d_keys))
                if PART == PARTS - 1:
                    release(shared.grads, step)
            d_keys = await_sum(pending_keys, own_d_product, 0)
        release(shared.q, step)
        if PARTS > 1:  # beside dk and dv, the registers have no room for these products: ptxas would serialise them all
            mbarrier.wait(exchange.written.index(slot), phase_of(shared.q, step))
            keys = matrix(shared.k.tiles, opaque(key_slot))
            add_wide_dq(exchange, slot, keys, start + (entry >> 1) * TILE_Q, KEY_DIM, MODS, GROUP)
        step += 1
    return step, d_keys, d_values, sums


@gluon.jit
def consumer(
    shared, exchange, extremes, sizes, schedule, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(shared.lse.shape[1] // parts_of_step(KEY_DIM)))
    turn = 0
    step = 0
    number = announced(shared.k, shared.notices, turn)
    while number < item_count(schedule):
        item, stage = announced_item(shared, turn, sizes, schedule), slot_of(shared.k, turn)
        first_key = item.row_tile * height_of(shared.v.shape)
        kv = down(first_key + GROUP * GROUP_ROWS, gl.arange(0, GROUP_ROWS, ROW_LAYOUT))
        d_keys, d_values = new_result(KEY_DIM), new_result(VALUE_DIM)
        for reader in range(sizes.readers):
            b, h = reader_of(sizes, item, reader)
            visits, maxima, masked_end, plain, end = own_loops(shared, extremes, sizes, schedule, item, b, h)
            site = real_site(site_of(sizes, item, b, h), first_key, context)
            start = first_row_term(sizes, item, b, h).to(gl.int32)
            own = OwnKeys(kv, steady_terms(kv, site, context, MODS, True), site, visits, stage)
            state = (step, d_keys, d_values, new_sums(kv, MODS))
            state = visit(state, 0, masked_end, shared, exchange, start, own, None, context, MODS, GROUP, True)
            state = visit(state, masked_end, plain, shared, exchange, start, own, maxima, context, MODS, GROUP, True)
            state = visit(state, plain, end, shared, exchange, start, own, None, context, MODS, GROUP, False)
            step, d_keys, d_values, sums = state
            add_carried(sums, place_of(kv, kv, site, True), context, MODS, None)

        mbarrier.arrive(shared.finished.index(0))
        store_result(own_rows(matrix(shared.v, stage), GROUP), scaled(d_values, with_gain(1.0, context)))
        mbarrier.wait(shared.finished.index(0), turn & 1)  # dq takes both groups' keys
        store_result(own_rows(matrix(shared.k.tiles, stage), GROUP), scaled(d_keys, context[SCALE]))
        fence_async_shared()
        release(shared.k, turn)
        turn += 1
        number = announced(shared.k, shared.notices, turn)
