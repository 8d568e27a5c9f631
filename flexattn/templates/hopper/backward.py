"""The Hopper backward. Each block stays resident, and takes one key tile after another.

Tiles are transposed, keys down the rows, and each consumer group owns 64 keys and their dk and dv. Two groups find dq
in the same pass, five products in all. It needs the score gradients of both, so those meet in shared memory; each group
then computes half of dq's tile and adds it to a float32 sum, straight from its registers: shared memory's bandwidth
sets the pace, and to go through it for TMA is up to 7% slower. To keep values in registers gains nothing at a head dim
of 128. The order of the additions varies, and so do dq's last bits. A group that is alone would add twice as much for
its work, more than the L2 cache takes, so it leaves dq to `hopper_dq`.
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
    SCORE_GRADIENT,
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
    new_accumulator,
    new_result,
    scaled,
    start_adding,
    start_product,
    store_result,
    used_columns,
)
from flexattn.templates.hopper.reductions import add_columns, add_diagonals, registers_of
from flexattn.templates.hopper.ring import (
    CONSUMER_REGISTERS,
    GROUP_ROWS,
    HOISTS_DESCRIPTORS,
    PRODUCER_REGISTERS,
    height_of,
    matrix,
    new_barriers,
    opaque,
    phase_of,
    release,
    slot_of,
    take,
    unforeseen_zero,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

ADD_FOUR = gl.constexpr("red.relaxed.gpu.global.add.v4.f32 [$1], {$2, $3, $4, $5};")


class Exchange(NamedTuple):
    d_products: Any  # (stages, keys, queries)
    written: Any  # both groups have written their part of that stage
    dq_sum: Any  # as `rows.finish_dq` describes it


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
            gl.allocate_shared_memory(query.dtype, [STAGES, 2 * GROUP_ROWS, TILE_Q], gl.NVMMASharedLayout(128, 16)),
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


@gluon.jit
def own_rows(tile, GROUP: gl.constexpr):
    return tile.slice(GROUP * GROUP_ROWS, GROUP_ROWS)


@gluon.jit
def share(d_product, exchange, slot, GROUP: gl.constexpr):
    own_rows(exchange.d_products.index(slot), GROUP).store(d_product)
    fence_async_shared()
    mbarrier.arrive(exchange.written.index(slot))


@gluon.constexpr_function
def covering_width(columns, most):
    return min(most, 1 << (max(columns, 16) - 1).bit_length())


@gluon.jit
def start_dq(exchange, slot, phase, keys, KEY_DIM: gl.constexpr, GROUP: gl.constexpr, FINDS_ANEW: gl.constexpr):
    """This group's half of dq's tile: of the rows if there are enough for both, or else of the columns."""
    mbarrier.wait(exchange.written.index(slot), phase)
    d_products = exchange.d_products.index(opaque(slot) if FINDS_ANEW else slot)
    if d_products.shape[1] == GROUP_ROWS:
        HALF: gl.constexpr = keys.shape[1] // 2
        right = keys.slice(GROUP * HALF, covering_width(KEY_DIM - GROUP * HALF, HALF), dim=1)
        left = d_products
    else:
        right = used_columns(keys, covering_width(KEY_DIM, keys.shape[1]))[0]
        left = d_products.slice(GROUP * GROUP_ROWS, GROUP_ROWS, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, new_accumulator(right.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def add_dq(part, exchange, first_row, KEY_DIM: gl.constexpr, HALF: gl.constexpr, MODS, GROUP: gl.constexpr):
    """`first_row` counts as the row terms do."""
    BY_COLUMNS: gl.constexpr = exchange.d_products.shape[2] == GROUP_ROWS
    LEFT: gl.constexpr = GROUP * HALF if BY_COLUMNS else 0
    registers = registers_of(part)
    top = first_row + (0 if BY_COLUMNS else GROUP * GROUP_ROWS)
    start = exchange.dq_sum + top.to(gl.int64) * KEY_DIM + LEFT * GROUP_ROWS
    threads = gl.arange(0, 128, registers[0].type.layout)
    if MODS[SCORE_GRADIENT] is not None:  # it needs the registers in which LLVM would keep each thread's pointer
        threads = opaque(threads).to(gl.uint32).to(gl.int64)
    pointers = start + 4 * threads
    for eight in gl.static_range(part.shape[1] // 8):
        if LEFT + 8 * eight < KEY_DIM:
            four, address = registers[4 * eight : 4 * eight + 4], (pointers + 8 * GROUP_ROWS * eight).to(gl.int64)
            given = [address, four[0], four[1], four[2], four[3]]
            gl.inline_asm_elementwise(ADD_FOUR, "=r,l,f,f,f,f", given, gl.int32, False, 1)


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
def tile_less_delta(d_weights, shared, slot, maxima, kept, context):
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, d_weights.type.layout)
    if maxima is not None:
        d_weights = unless_saturated(d_weights, shared.lse.index(slot).load(COLUMN_LAYOUT)[None, :])
    return less_delta(d_weights, shared.delta.index(slot).load(COLUMN_LAYOUT)[None, :], kept, context)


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
def visit(
    state, begin, end, shared, exchange, start, own, maxima, context, MODS, GROUP: gl.constexpr, MASKED: gl.constexpr
):
    TILE_Q: gl.constexpr = shared.lse.shape[1]
    FINDS_DQ: gl.constexpr = height_of(shared.v.shape) > GROUP_ROWS
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, accumulator_layout(TILE_Q))
    kv, terms, site, visits, stage = own
    step, d_keys, d_values, sums = state
    # Formed early, the last three products' descriptors overflow the uniform registers, and then the ordinary ones.
    # So those products look up their tiles again.
    FINDS_ANEW: gl.constexpr = HOISTS_DESCRIPTORS and FINDS_DQ
    for position in range(begin, end):
        slot = slot_of(shared.q, step)
        key_slot = stage + unforeseen_zero(position)
        keys = matrix(shared.k.tiles, key_slot)

        queries = take(shared.q, step)
        entry = taken_entry(shared, step, visits, position)
        product = start_product(used_columns(own_rows(keys, GROUP), columns_of(d_keys)), queries)
        grads = take(shared.grads, step)
        values = used_columns(own_rows(matrix(shared.v, key_slot), GROUP), columns_of(d_values))
        if maxima is None:
            d_weights = start_product(values, grads)
        q = across((entry >> 1) * TILE_Q, gl.arange(0, TILE_Q, COLUMN_LAYOUT))
        place = place_of(q, kv, site, True)
        tile = Tile(tile_terms(terms, place, context, MODS, MASKED), place, q.whole)
        kept = kept_pairs(place, site, context)
        product = warpgroup_mma_wait(len(values) if maxima is None else 0, deps=[product])

        scores = tile_scores(product, tile, entry, site, context, MODS, MASKED, True)
        weights = tile_weights(scores, shared.lse.index(slot), maxima, entry, tile, MODS)
        rounded_weights = only_kept(weights, kept, context).to(keys.dtype)
        rounded_weights = as_left(rounded_weights, d_values)
        factor = gradient_factor(product, weights, tile, context, MODS, MASKED)
        if maxima is not None:  # until now they had its registers
            d_weights = start_product(values, grads)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
        dp_less_delta = tile_less_delta(d_weights, shared, slot, maxima, kept, context)
        sums = add_capture_gradients(
            sums, weights, dp_less_delta, product, tile, context, MODS, MASKED, (add_few, add_diagonals, add_columns)
        )
        d_product = product_gradient(factor, dp_less_delta, product, tile, context, MODS, MASKED).to(keys.dtype)

        if FINDS_ANEW:
            grads = matrix(shared.grads.tiles, opaque(slot))
        pending_values = start_adding(d_values, rounded_weights, grads)
        if FINDS_DQ:
            share(d_product, exchange, slot, GROUP)
        own_d_product = as_left(d_product, d_keys)
        if FINDS_DQ:
            if FINDS_ANEW:
                keys = matrix(shared.k.tiles, opaque(key_slot))
            dq_part = start_dq(exchange, slot, phase_of(shared.q, step), keys, columns_of(d_keys), GROUP, FINDS_ANEW)
        else:
            pending_keys = start_adding(d_keys, own_d_product, queries)
        d_values = await_sum(pending_values, rounded_weights, 1 if FINDS_DQ else len(d_keys))
        release(shared.grads, step)

        if FINDS_DQ:
            if FINDS_ANEW:
                queries = matrix(shared.q.tiles, opaque(slot))
            pending_keys = start_adding(d_keys, own_d_product, queries)
            dq_part = warpgroup_mma_wait(len(d_keys), deps=[dq_part])
            first_row = start + (entry >> 1) * TILE_Q
            add_dq(dq_part, exchange, first_row, columns_of(d_keys), keys.shape[1] // 2, MODS, GROUP)
        d_keys = await_sum(pending_keys, own_d_product, 0)
        release(shared.q, step)
        step += 1
    return step, d_keys, d_values, sums


@gluon.jit
def consumer(
    shared, exchange, extremes, sizes, schedule, context, MODS,
    KEY_DIM: gl.constexpr, VALUE_DIM: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, accumulator_layout(shared.lse.shape[1]))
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
