"""The Hopper backward: one block for each key tile, in one pass of five products.

Tiles are transposed, keys down the rows, and each compute group owns 64 keys and their dk and dv. dq needs the score
gradients of both groups, so those meet in shared memory; each group then computes half of dq's tile and has TMA add it
to a float32 sum. A group that is alone computes both halves. The order of those additions varies, and so do dq's last
bits.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.schedule import (
    entry_at,
    first_row_term,
    has_rows,
    key_rows,
    locate,
    query_rows,
    reader_of,
    real_rows,
    real_site,
    site_of,
    visits_of,
)
from flexattn.templates.common.scores import (
    add_capture_gradients,
    exponential,
    gradient_factor,
    product_gradient,
    tile_scores,
)
from flexattn.templates.hopper.ring import (
    COMPUTE_REGISTERS,
    GROUP_ROWS,
    LOADER_REGISTERS,
    await_filled,
    corner,
    fill,
    height_of,
    matrix,
    new_accumulator,
    new_barriers,
    new_ring,
    new_tiles,
    phase_of,
    release,
    slot_of,
    take,
    width_of,
)
from flexattn.triton_private import (
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma_add,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)

STAGES = gl.constexpr(2)


class Shared(NamedTuple):
    k: Any  # one tile, which at the end holds dk
    v: Any  # likewise, dv
    loaded: Any
    q: Any  # a ring; each stage comes with the rows' lse
    lse: Any
    grads: Any  # a ring of the output's gradient; each stage comes with the rows' delta
    delta: Any
    d_products: Any  # (as many stages as groups, keys, queries)
    exchanged: Any  # each group has written its part of that stage
    dq_parts: Any  # one for each group
    finished: Any


@gluon.jit
def hopper_backward(
    query, key, value, grad_out, row_terms, dq_sum, dk, dv, sizes, walk, plan, items, context,
    GRAD_STAGES: gl.constexpr, MODS,
):  # fmt: skip
    if len(items) > 1:
        if not has_rows(gl.program_id(0), items, True):
            return
    TILE_Q: gl.constexpr = height_of(query.block_shape)
    GROUPS: gl.constexpr = height_of(key.block_shape) // GROUP_ROWS
    shared = Shared(
        new_tiles(key, 1),
        new_tiles(value, 1),
        new_barriers(1, 1),
        new_ring(query, STAGES, GROUPS),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE_Q], row_terms[0].layout),
        new_ring(grad_out, GRAD_STAGES, GROUPS),
        gl.allocate_shared_memory(gl.float32, [GRAD_STAGES, TILE_Q], row_terms[1].layout),
        gl.allocate_shared_memory(query.dtype, [GROUPS, GROUPS * GROUP_ROWS, TILE_Q], gl.NVMMASharedLayout(128, 16)),
        new_barriers(STAGES, GROUPS),
        new_tiles(dq_sum, GROUPS),
        new_barriers(1, GROUPS),
    )
    if GROUPS == 1:
        gl.warp_specialize(
            [
                (compute, (shared, dq_sum, (dk, dv), sizes, walk, plan, items, context, MODS, 0)),
                (load, (shared, query, key, value, grad_out, row_terms, sizes, walk, plan, items, context)),
            ],
            [1],
            [LOADER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (compute, (shared, dq_sum, (dk,), sizes, walk, plan, items, context, MODS, 0)),
                (compute, (shared, dq_sum, (dv,), sizes, walk, plan, items, context, MODS, 1)),
                (load, (shared, query, key, value, grad_out, row_terms, sizes, walk, plan, items, context)),
            ],
            [4, 1],
            [COMPUTE_REGISTERS, LOADER_REGISTERS],
        )


@gluon.jit
def fill_with_terms(ring, step, descriptor, rows, first, terms, term_descriptor, start):
    slot = slot_of(ring, step)
    fill(ring, step, descriptor, rows, first, term_descriptor.block_type.nbytes)
    tma_load(term_descriptor, [start + first], ring.filled.index(slot), terms.index(slot))


@gluon.jit
def load(shared, query, key, value, grad_out, row_terms, sizes, walk, plan, items, context):
    item = locate(gl.program_id(0), sizes, walk, plan, items, True)
    first_key = item[2] * height_of(key.block_shape)
    place = corner(key, real_rows(key_rows(sizes, item, item[1]), first_key, context), first_key)
    loaded = shared.loaded.index(0)
    mbarrier.expect(loaded, key.block_type.nbytes + value.block_type.nbytes)
    tma_load(key, place, loaded, shared.k.index(0))
    tma_load(value, place, loaded, shared.v.index(0))
    step = 0
    for reader in range(sizes[7]):
        b, h = reader_of(sizes, item, reader)
        visits, _, count = visits_of(plan, walk, item, b, h)
        q_rows, start = query_rows(sizes, item, b, h), first_row_term(sizes, item, b, h).to(gl.int32)
        for position in range(count):
            first = (entry_at(visits, position) >> 1) * height_of(query.block_shape)
            fill_with_terms(shared.q, step, query, q_rows, first, shared.lse, row_terms[0], start)
            fill_with_terms(shared.grads, step, grad_out, q_rows, first, shared.delta, row_terms[1], start)
            step += 1


@gluon.jit
def start_product(tile, others, GROUP: gl.constexpr):
    """This group's rows of `tile`, times `others` transposed."""
    own = tile.slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    return warpgroup_mma(own, others.permute((1, 0)), new_accumulator(others.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def as_left_operand(tile, accumulator):
    return gl.convert_layout(tile, gl.DotOperandLayout(0, accumulator.type.layout, 2))


@gluon.jit
def start_dq(d_products, keys, dq_sum, PART: gl.constexpr):
    """A part of dq's tile: of its rows if there are more than a group takes, or else of its columns."""
    WIDTH: gl.constexpr = width_of(dq_sum.block_shape)
    if d_products.shape[1] == GROUP_ROWS:
        right = keys.slice(PART * WIDTH, WIDTH, dim=1)
        left = d_products
    else:
        right = keys
        left = d_products.slice(PART * GROUP_ROWS, GROUP_ROWS, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, new_accumulator(WIDTH), use_acc=False, is_async=True)


@gluon.jit
def add_dq(part, dq_sum, q_rows, first, shared, GROUP: gl.constexpr, PART: gl.constexpr):
    matrix(shared.dq_parts, GROUP).store(part)
    fence_async_shared()
    if shared.lse.shape[1] == GROUP_ROWS:
        place = corner(dq_sum, q_rows, first, PART * part.shape[1])
    else:
        place = corner(dq_sum, q_rows, first + PART * GROUP_ROWS)
    tma_add(dq_sum, place, shared.dq_parts.index(GROUP))


@gluon.jit
def visit(
    state, begin, end, visits, shared, dq_sum, q_rows, first_key, site, context, MODS,
    GROUP: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    TILE_Q: gl.constexpr = shared.lse.shape[1]
    BOTH_HALVES: gl.constexpr = 1 if shared.dq_parts.shape[0] == 1 and width_of(shared.k.shape) > GROUP_ROWS else 0
    LAYOUT: gl.constexpr = new_accumulator(TILE_Q).type.layout
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    kv = (first_key + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
    step, d_keys, d_values = state
    for position in range(begin, end):
        entry = entry_at(visits, position)
        slot = slot_of(shared.q, step)
        # Always 0, unknown to the compiler. It would keep a lone tile's wgmma descriptors in registers, and spill.
        zero = position >> 30
        keys = matrix(shared.k, zero)
        d_products = shared.d_products.index(slot if shared.d_products.shape[0] > 1 else zero)
        grad_slot = slot if shared.delta.shape[0] > 1 else zero

        queries = take(shared.q, step)
        product = start_product(keys, queries, GROUP)
        await_filled(shared.grads, step)
        grads = matrix(shared.grads.tiles, grad_slot)
        d_weights = start_product(matrix(shared.v, zero), grads, GROUP)
        product = warpgroup_mma_wait(1, deps=[product])

        q = ((entry >> 1) * TILE_Q + gl.arange(0, TILE_Q, COLUMN_LAYOUT))[None, :]
        scores = tile_scores(product, q, kv, entry, site, context, MODS, MASKED, True)
        weights = exponential(scores, shared.lse.index(slot).load(COLUMN_LAYOUT)[None, :], context, MODS)
        rounded_weights = as_left_operand(weights.to(keys.dtype), d_values)
        factor = gradient_factor(product, weights, q, kv, site, context, MODS, MASKED)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
        spread = d_weights - shared.delta.index(grad_slot).load(COLUMN_LAYOUT)[None, :]
        add_capture_gradients(weights, spread, product, q, kv, site, context, MODS)
        d_product = product_gradient(factor, spread, product, q, kv, site, context, MODS, MASKED).to(keys.dtype)

        pending_values = warpgroup_mma(rounded_weights, grads, d_values, is_async=True)
        d_products.slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(d_product)
        fence_async_shared()
        mbarrier.arrive(shared.exchanged.index(slot))
        own_d_product = as_left_operand(d_product, d_keys)
        mbarrier.wait(shared.exchanged.index(slot), phase_of(shared.q, step))
        dq_part = start_dq(d_products, keys, dq_sum, GROUP)
        d_values, rounded_weights = warpgroup_mma_wait(1, deps=[pending_values, rounded_weights])
        release(shared.grads, step)

        pending_keys = warpgroup_mma(own_d_product, queries, d_keys, is_async=True)
        tma_store_wait(0)  # the last part has left its buffer
        dq_part = warpgroup_mma_wait(1, deps=[dq_part])
        add_dq(dq_part, dq_sum, q_rows, (entry >> 1) * TILE_Q, shared, GROUP, GROUP)
        if BOTH_HALVES:
            other_part = start_dq(d_products, keys, dq_sum, 1)
        d_keys, own_d_product = warpgroup_mma_wait(BOTH_HALVES, deps=[pending_keys, own_d_product])
        release(shared.q, step)
        if BOTH_HALVES:
            tma_store_wait(0)
            add_dq(warpgroup_mma_wait(0, deps=[other_part]), dq_sum, q_rows, (entry >> 1) * TILE_Q, shared, GROUP, 1)
        step += 1
    return step, d_keys, d_values


@gluon.jit
def meet(barrier, PHASE: gl.constexpr):
    mbarrier.arrive(barrier.index(0))
    mbarrier.wait(barrier.index(0), PHASE)


@gluon.jit
def compute(shared, dq_sum, results, sizes, walk, plan, items, context, MODS, GROUP: gl.constexpr):
    """`results` are the ones of dk and dv that this group sends off."""
    item = locate(gl.program_id(0), sizes, walk, plan, items, True)
    first_key = item[2] * height_of(shared.k.shape)
    own_key = first_key + GROUP * GROUP_ROWS
    step = 0
    state = (step, new_accumulator(width_of(shared.k.shape)), new_accumulator(width_of(shared.v.shape)))
    for reader in range(sizes[7]):
        b, h = reader_of(sizes, item, reader)
        visits, masked, count = visits_of(plan, walk, item, b, h)
        site, q_rows = real_site(site_of(sizes, item, b, h), first_key, context), query_rows(sizes, item, b, h)
        mbarrier.wait(shared.loaded.index(0), 0)
        state = visit(state, 0, masked, visits, shared, dq_sum, q_rows, own_key, site, context, MODS, GROUP, True)
        state = visit(state, masked, count, visits, shared, dq_sum, q_rows, own_key, site, context, MODS, GROUP, False)

    place = corner(results[0], key_rows(sizes, item, item[1]), first_key)
    meet(shared.finished, 0)  # the other group has no more use for these keys
    own_keys = matrix(shared.k, 0).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    own_keys.store((state[1] * context[0]).to(own_keys.dtype))
    matrix(shared.v, 0).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(state[2].to(own_keys.dtype))
    fence_async_shared()
    meet(shared.finished, 1)
    for number in gl.static_range(len(results)):
        tma_store(results[number], place, shared.v.index(0) if GROUP + number else shared.k.index(0))
    tma_store_wait(0)
