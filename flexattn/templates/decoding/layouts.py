"""The layouts of a step in Gluon. A `TALL` tile takes wgmma. A shorter one is a `PRODUCT`, whose warps lie side by side
and take the older instruction."""

from flexattn.templates.hopper.products import accumulator_layout
from flexattn.triton_private import gl, gluon

WARPS = 4
TALL = gl.constexpr(64)

#: In a program of several groups
GROUP_WARPS = gl.constexpr(WARPS)

PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [1, WARPS], [16, 8]))
LEFT, RIGHT = (gl.constexpr(gl.DotOperandLayout(side, PRODUCT.value, 2)) for side in (0, 1))
SCORE_ROWS, SCORE_COLUMNS = (gl.constexpr(gl.SliceLayout(axis, PRODUCT.value)) for axis in (1, 0))

#: A thread has each warp's number for its row.
_WHOLE_ROWS = gl.constexpr(gl.BlockedLayout([1, WARPS], [8, 4], [1, WARPS], [1, 0]))

FLAT = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS], [0]))

#: A thread takes 16 bytes of places at once.
IN_FOURS = gl.constexpr(gl.BlockedLayout([4], [32], [WARPS], [0]))

#: For 64 numbers, which a warp then sums by itself
IN_EACH_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [WARPS], [0]))

#: Of a row of numbers in shared memory
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def product_layout(rows, columns):
    return accumulator_layout(columns) if rows == TALL.value else PRODUCT.value


@gluon.constexpr_function
def swizzled(columns):
    """Of 16-bit elements, so that eight rows' pieces of 16 bytes lie in different banks."""
    pieces = min(8, columns // 8)
    return gl.SwizzledSharedLayout(8, 8 // pieces, pieces, [1, 0])


@gluon.jit
def ones_in(bits):
    if bits.dtype == gl.int64:
        return gl.inline_asm_elementwise("popc.b64 $0, $1;", "=r,l", [bits], gl.int32, True, 1)
    else:
        return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [bits], gl.int32, True, 1)


@gluon.jit
def running_counts(bits):
    """For each of 64, how many are set up to it. A scan's predicates would stay, and ptxas would overlap nothing."""
    return ones_in(bits << (63 - gl.arange(0, 64, IN_EACH_WARP)).to(gl.int64))


@gluon.jit
def reduce_rows(tile, reduce: gl.constexpr):
    """In no order. Triton's own way across warps takes another barrier, and keeps predicates."""
    if tile.shape[0] == TALL:
        return reduce(tile, 1)
    else:
        by_warp = reduce(reduce(tile.reshape([tile.shape[0], tile.shape[1] // 32, 4, 8]), 1), 2)
        return gl.convert_layout(reduce(gl.convert_layout(by_warp, _WHOLE_ROWS), 1), SCORE_ROWS, assert_trivial=True)


@gluon.jit
def columns_beside(own, COUNT: gl.constexpr):
    """Their numbers, for a tile of those `OwnRows`."""
    return gl.arange(0, COUNT, gl.SliceLayout(0, own.q.whole.type.layout))


@gluon.jit
def zeros_beside(own, COLUMNS: gl.constexpr, DTYPE: gl.constexpr):
    return gl.full([own.q.whole.shape[0], COLUMNS], 0, DTYPE, own.q.whole.type.layout)
