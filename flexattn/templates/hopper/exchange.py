"""How the backward's two consumer groups find dq. It needs the score gradients of both, so those meet in shared memory.

Each group then computes half of dq's tile and adds it to a float32 sum, straight from its registers: shared memory's
bandwidth sets the pace, and to go through it for TMA is up to 7% slower. The order of the additions varies, and so do
dq's last bits.
"""

from typing import Any, NamedTuple

from flexattn.templates.common.scores import SCORE_GRADIENT
from flexattn.templates.hopper.products import new_accumulator
from flexattn.templates.hopper.reductions import registers_of
from flexattn.templates.hopper.ring import GROUP_ROWS, opaque
from flexattn.triton_private import fence_async_shared, gl, gluon, mbarrier, warpgroup_mma, warpgroup_mma_wait

ADD_FOUR = gl.constexpr("red.relaxed.gpu.global.add.v4.f32 [$1], {$2, $3, $4, $5};")


class Exchange(NamedTuple):
    d_products: Any  # (stages, keys, queries)
    written: Any  # both groups have written their part of that stage
    dq_sum: Any  # as `rows.finish_dq` describes it


@gluon.jit
def own_rows(tile, GROUP: gl.constexpr):
    return tile.slice(GROUP * GROUP_ROWS, GROUP_ROWS)


@gluon.jit
def part_of(tile, PART: gl.constexpr, PARTS: gl.constexpr, DIM: gl.constexpr = 0):
    if PARTS == 1:
        return tile
    else:
        return tile.slice(PART * tile.shape[DIM] // PARTS, tile.shape[DIM] // PARTS, dim=DIM)


@gluon.jit
def share(d_product, exchange, slot, GROUP: gl.constexpr, PART: gl.constexpr, PARTS: gl.constexpr):
    """Of one part of the queries."""
    part_of(own_rows(exchange.d_products.index(slot), GROUP), PART, PARTS, 1).store(d_product)
    if PART == PARTS - 1:
        fence_async_shared()
        mbarrier.arrive(exchange.written.index(slot))


@gluon.constexpr_function
def covering_width(columns, most):
    return min(most, 1 << (max(columns, 16) - 1).bit_length())


@gluon.constexpr_function
def dq_columns(tile_q, key_dim, tile_width, group):
    """The first column and the width of a group's half: of the rows if there are enough for both, or of the columns."""
    if tile_q > GROUP_ROWS.value:
        return 0, covering_width(key_dim, tile_width)
    half = tile_width // 2
    return group * half, covering_width(key_dim - group * half, half)


@gluon.jit
def start_dq(d_products, keys, LEFT: gl.constexpr, WIDTH: gl.constexpr, GROUP: gl.constexpr):
    right = keys if keys.shape[1] == WIDTH else keys.slice(LEFT, WIDTH, dim=1)
    left = part_of(d_products, GROUP, d_products.shape[1] // GROUP_ROWS, 1)
    return warpgroup_mma(left.permute((1, 0)), right, new_accumulator(WIDTH), use_acc=False, is_async=True)


@gluon.jit
def add_dq(part, exchange, first_row, KEY_DIM: gl.constexpr, LEFT: gl.constexpr, MODS, GROUP: gl.constexpr):
    """`first_row` counts as the row terms do."""
    BY_COLUMNS: gl.constexpr = exchange.d_products.shape[2] == GROUP_ROWS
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
def add_wide_dq(exchange, slot, keys, first_row, KEY_DIM: gl.constexpr, MODS, GROUP: gl.constexpr):
    """Of up to 192 columns, each group takes 64 of the first 128, and 32 of the rest."""
    d_products = exchange.d_products.index(opaque(slot))
    first = start_dq(d_products, keys, 64 * GROUP, 64, GROUP)
    rest = start_dq(d_products, keys, 128 + 32 * GROUP, 32, GROUP)
    add_dq(warpgroup_mma_wait(1, deps=[first]), exchange, first_row, KEY_DIM, 64 * GROUP, MODS, GROUP)
    add_dq(warpgroup_mma_wait(0, deps=[rest]), exchange, first_row, KEY_DIM, 128 + 32 * GROUP, MODS, GROUP)
