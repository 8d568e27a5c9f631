"""The Hopper backward: one block for each key tile, in one pass of five products.

Tiles are transposed, keys down the rows, and each compute group owns 64 keys and their dk and dv. dq needs the score
gradients of both groups, so those meet in shared memory; each group then computes half of dq's tile and has TMA add it
to a float32 sum. The order of those additions varies, and so do dq's last bits.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.rows import padded_row
from flexattn.templates.common.schedule import (
    entry_at,
    locate,
    reader_of,
    row_tile_of,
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
    GROUPS,
    LOADER_REGISTERS,
    fill,
    matrix,
    new_accumulator,
    new_barriers,
    new_ring,
    new_tiles,
    phase_of,
    release,
    slot_of,
    take,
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
    d_products: Any  # (stages, keys, queries)
    exchanged: Any  # both groups have written their part of that stage
    dq_parts: Any  # one for each group
    finished: Any


@gluon.jit
def hopper_backward(query, key, value, grad_out, row_terms, dq_sum, dk, dv, sizes, walk, plan, context, MODS):
    TILE_Q: gl.constexpr = query.block_shape[2]
    PART: gl.constexpr = dq_sum.block_shape
    shared = Shared(
        new_tiles(key, 1),
        new_tiles(value, 1),
        new_barriers(1, 1),
        new_ring(query, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE_Q], row_terms[0].layout),
        new_ring(grad_out, STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, TILE_Q], row_terms[1].layout),
        gl.allocate_shared_memory(query.dtype, [STAGES, GROUPS * GROUP_ROWS, TILE_Q], gl.NVMMASharedLayout(128, 16)),
        new_barriers(STAGES, GROUPS),
        gl.allocate_shared_memory(gl.float32, [GROUPS, PART[0], PART[1]], dq_sum.layout),
        new_barriers(1, GROUPS),
    )
    gl.warp_specialize(
        [
            (compute, (shared, dq_sum, dk, sizes, walk, plan, context, MODS, 0)),
            (compute, (shared, dq_sum, dv, sizes, walk, plan, context, MODS, 1)),
            (load, (shared, query, key, value, grad_out, row_terms, sizes, walk, plan)),
        ],
        [4, 1],
        [COMPUTE_REGISTERS, LOADER_REGISTERS],
    )


@gluon.jit
def own_item(sizes, walk, plan):
    kv_b, kv_h, rank = locate(gl.program_id(0), walk)
    return kv_b, kv_h, row_tile_of(plan, kv_b, kv_h * sizes[5], rank)


@gluon.jit
def load(shared, query, key, value, grad_out, row_terms, sizes, walk, plan):
    TILE_Q: gl.constexpr = query.block_shape[2]
    kv_b, kv_h, row_tile = own_item(sizes, walk, plan)
    loaded = shared.loaded.index(0)
    mbarrier.expect(loaded, key.block_type.nbytes + value.block_type.nbytes)
    tma_load(key, [kv_b, kv_h, row_tile * key.block_shape[2], 0], loaded, shared.k.index(0))
    tma_load(value, [kv_b, kv_h, row_tile * key.block_shape[2], 0], loaded, shared.v.index(0))
    step = 0
    for reader in range(sizes[7]):
        b, h = reader_of(sizes, kv_b, kv_h, reader)
        visits, _, count = visits_of(plan, walk, b, h, row_tile)
        start = padded_row(sizes, b, h).to(gl.int32)
        for position in range(count):
            first = (entry_at(visits, position) >> 1) * TILE_Q
            slot = slot_of(shared.q, step)
            fill(shared.q, step, query, b, h, first, row_terms[0].block_type.nbytes)
            tma_load(row_terms[0], [start + first], shared.q.filled.index(slot), shared.lse.index(slot))
            fill(shared.grads, step, grad_out, b, h, first, row_terms[1].block_type.nbytes)
            tma_load(row_terms[1], [start + first], shared.grads.filled.index(slot), shared.delta.index(slot))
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
def start_dq(d_products, keys, GROUP: gl.constexpr):
    """This group's half of dq's tile: of the rows if there are enough for both, or else of the columns."""
    if d_products.shape[1] == GROUP_ROWS:
        right = keys.slice(GROUP * (keys.shape[1] // GROUPS), keys.shape[1] // GROUPS, dim=1)
        left = d_products
    else:
        right = keys
        left = d_products.slice(GROUP * GROUP_ROWS, GROUP_ROWS, dim=1)
    return warpgroup_mma(left.permute((1, 0)), right, new_accumulator(right.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def add_dq(part, dq_sum, row, shared, GROUP: gl.constexpr):
    buffer = shared.dq_parts.index(GROUP)
    buffer.store(part)
    fence_async_shared()
    if shared.lse.shape[1] == GROUP_ROWS:
        tma_add(dq_sum, [row, GROUP * part.shape[1]], buffer)
    else:
        tma_add(dq_sum, [row + GROUP * GROUP_ROWS, 0], buffer)


@gluon.jit
def visit(
    state, begin, end, visits, shared, dq_sum, start, first_key, site, context, MODS,
    GROUP: gl.constexpr, MASKED: gl.constexpr,
):  # fmt: skip
    TILE_Q: gl.constexpr = shared.lse.shape[1]
    LAYOUT: gl.constexpr = new_accumulator(TILE_Q).type.layout
    COLUMN_LAYOUT: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    kv = (first_key + gl.arange(0, GROUP_ROWS, gl.SliceLayout(1, LAYOUT)))[:, None]
    step, d_keys, d_values = state
    for position in range(begin, end):
        entry = entry_at(visits, position)
        slot = slot_of(shared.q, step)
        # Always 0, but the compiler cannot tell. It would keep K's and V's wgmma descriptors in registers, and spill.
        zero = position >> 30
        keys = matrix(shared.k, zero)

        queries = take(shared.q, step)
        product = start_product(keys, queries, GROUP)
        grads = take(shared.grads, step)
        d_weights = start_product(matrix(shared.v, zero), grads, GROUP)
        product = warpgroup_mma_wait(1, deps=[product])

        q = ((entry >> 1) * TILE_Q + gl.arange(0, TILE_Q, COLUMN_LAYOUT))[None, :]
        scores = tile_scores(product, q, kv, entry, site, context, MODS, MASKED, True)
        weights = exponential(scores, shared.lse.index(slot).load(COLUMN_LAYOUT)[None, :], context, MODS)
        rounded_weights = as_left_operand(weights.to(keys.dtype), d_values)
        factor = gradient_factor(product, weights, q, kv, site, context, MODS, MASKED)
        d_weights = warpgroup_mma_wait(0, deps=[d_weights])
        spread = d_weights - shared.delta.index(slot).load(COLUMN_LAYOUT)[None, :]
        add_capture_gradients(weights, spread, product, q, kv, site, context, MODS)
        d_product = product_gradient(factor, spread, product, q, kv, site, context, MODS, MASKED).to(keys.dtype)

        pending_values = warpgroup_mma(rounded_weights, grads, d_values, is_async=True)
        shared.d_products.index(slot).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(d_product)
        fence_async_shared()
        mbarrier.arrive(shared.exchanged.index(slot))
        own_d_product = as_left_operand(d_product, d_keys)
        mbarrier.wait(shared.exchanged.index(slot), phase_of(shared.q, step))
        dq_part = start_dq(shared.d_products.index(slot), keys, GROUP)
        d_values, rounded_weights = warpgroup_mma_wait(1, deps=[pending_values, rounded_weights])
        release(shared.grads, step)

        pending_keys = warpgroup_mma(own_d_product, queries, d_keys, is_async=True)
        tma_store_wait(0)  # the last part has left its buffer
        add_dq(warpgroup_mma_wait(1, deps=[dq_part]), dq_sum, start + (entry >> 1) * TILE_Q, shared, GROUP)
        d_keys, own_d_product = warpgroup_mma_wait(0, deps=[pending_keys, own_d_product])
        release(shared.q, step)
        step += 1
    return step, d_keys, d_values


@gluon.jit
def meet(barrier, PHASE: gl.constexpr):
    mbarrier.arrive(barrier.index(0))
    mbarrier.wait(barrier.index(0), PHASE)


@gluon.jit
def compute(shared, dq_sum, result, sizes, walk, plan, context, MODS, GROUP: gl.constexpr):
    """The first group's `result` is dk, and the second's dv."""
    kv_b, kv_h, row_tile = own_item(sizes, walk, plan)
    first_key = (row_tile * GROUPS + GROUP) * GROUP_ROWS
    step = 0
    state = (step, new_accumulator(shared.k.shape[4]), new_accumulator(shared.v.shape[4]))
    mbarrier.wait(shared.loaded.index(0), 0)
    for reader in range(sizes[7]):
        b, h = reader_of(sizes, kv_b, kv_h, reader)
        visits, masked, count = visits_of(plan, walk, b, h, row_tile)
        site = site_of(sizes, b, h)
        start = padded_row(sizes, b, h).to(gl.int32)
        state = visit(state, 0, masked, visits, shared, dq_sum, start, first_key, site, context, MODS, GROUP, True)
        state = visit(state, masked, count, visits, shared, dq_sum, start, first_key, site, context, MODS, GROUP, False)

    meet(shared.finished, 0)  # the other group has no more use for these keys
    own_keys = matrix(shared.k, 0).slice(GROUP * GROUP_ROWS, GROUP_ROWS)
    own_keys.store((state[1] * context[0]).to(result.dtype))
    matrix(shared.v, 0).slice(GROUP * GROUP_ROWS, GROUP_ROWS).store(state[2].to(result.dtype))
    fence_async_shared()
    meet(shared.finished, 1)
    tile = shared.v.index(0) if GROUP else shared.k.index(0)
    tma_store(result, [kv_b, kv_h, row_tile * GROUPS * GROUP_ROWS, 0], tile)
    tma_store_wait(0)
