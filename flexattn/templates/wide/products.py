"""The two heights of a tile. A tall one takes wgmma. A short one, for up to 16 heads, takes the older instruction, with
the warps side by side, and so reads a quarter as much of the queries and weights from shared memory."""

from flexattn.templates.decoding.layouts import LEFT, PRODUCT, RIGHT
from flexattn.templates.hopper.products import new_accumulator
from flexattn.templates.hopper.ring import await_full, opaque, slot_of, unforeseen_zero, width_of
from flexattn.templates.wide.shares import TILE
from flexattn.triton_private import gl, gluon, mma_v2, thread_barrier, warpgroup_mma, warpgroup_mma_wait

SHORT = gl.constexpr(16)

#: The columns of one product with the values. ptxas refuses a wider one where the launch has so few registers.
PIECE = gl.constexpr(128)


@gluon.jit
def held_queries(rings, step):
    """A short tile keeps them in registers, by runs of `TILE` columns."""
    queries = ()
    for number in gl.static_range(len(rings)):
        await_full(rings[number], step)
        if rings[number].tiles.shape[1] == SHORT:
            for first in gl.static_range(0, width_of(rings[number].tiles.shape), TILE):
                queries += (rings[number].tiles.index(0).slice(first, TILE, dim=1).load(LEFT),)
    return queries


@gluon.jit
def start_scores(shared, queries, step):
    """The slices go in their order, so that the backward finds the same bits."""
    if len(queries):
        HALF: gl.constexpr = shared.k[0].tiles.shape[2]
        product = gl.zeros([SHORT, TILE], gl.float32, PRODUCT)
        for number in gl.static_range(len(shared.k)):
            await_full(shared.k[number], step)
            tile = shared.k[number].tiles.index(slot_of(shared.k[number], step))
            for first in gl.static_range(0, width_of(tile.shape), TILE):
                keys = tile.slice(first, TILE, dim=1).permute((1, 0)).load(RIGHT)
                product = mma_v2(queries[(number * HALF + first) // TILE], keys, product)
        return product
    else:
        product = new_accumulator(TILE)
        for number in gl.static_range(len(shared.k)):
            await_full(shared.k[number], step)
            zero = unforeseen_zero(opaque(step))  # or the descriptors would be kept in registers, and spill
            keys = shared.k[number].tiles.index(slot_of(shared.k[number], step) + zero).permute((1, 0))
            product = warpgroup_mma(
                shared.q[number].tiles.index(zero), keys, product, use_acc=number > 0, is_async=True
            )
        return product


@gluon.jit
def await_scores(product, ROWS: gl.constexpr):
    """The group has then read the keys."""
    if ROWS == SHORT:
        thread_barrier()
        return product
    else:
        return warpgroup_mma_wait(0, deps=[product])


@gluon.jit
def add_products(result, weights, values):
    """By pieces. The group has then read both tiles."""
    sums = ()
    if weights.shape[0] == SHORT:
        left = weights.load(LEFT)
        for number in gl.static_range(len(result)):
            sums += (mma_v2(left, values.slice(number * PIECE, PIECE, dim=1).load(RIGHT), result[number]),)
        thread_barrier()
        return sums
    else:
        for number in gl.static_range(len(result)):
            sums += (warpgroup_mma(weights, values.slice(number * PIECE, PIECE, dim=1), result[number], is_async=True),)
        if len(sums) == 1:
            return (warpgroup_mma_wait(0, deps=sums),)
        else:
            return warpgroup_mma_wait(0, deps=sums)
