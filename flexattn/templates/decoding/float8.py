"""A step over a float8 cache, where converting the tiles takes longer than reading them.

Both products are in float16, which holds any float8 and takes a third of bfloat16's instructions to reach. The values
are read in pairs of adjacent columns, since a load from shared memory can turn a tile of 16-bit elements, and not one
of bytes.

Under `batch_invariant` the products have the queries' dtype, and the keys are read in pairs too. From a load of bytes,
Triton would deal a head out otherwise among the matrix instructions than a dense call has it.
"""

import triton
import triton.language as tl

from flexattn.templates.common.rows import POINTER
from flexattn.templates.common.scores import power_of_two_above

#: A matrix instruction sums so many products at once, in no order.
SUMMED = tl.constexpr(16)

#: From two pairs, the element of each that its side names. The sides are constants, so ptxas keeps only what is used.
TO_FLOAT16 = tl.constexpr(
    "{ .reg .b32 t; .reg .b16 e, o; .reg .pred p; setp.eq.s32 p, $2, $3; selp.b32 t, 0x3120, 0x2130, p;"
    "prmt.b32 t, $1, 0, t; mov.b32 {e, o}, t; setp.eq.s32 p, $2, 0;"
    "@p cvt.rn.f16x2.e4m3x2 $0, e; @!p cvt.rn.f16x2.e4m3x2 $0, o; }"
)
TO_BFLOAT16 = tl.constexpr(
    "{ .reg .b32 h<2>, f<2>; .reg .b16 c<2>, e, o; .reg .pred p; mov.b32 {c0, c1}, $1;"
    + "".join(
        f"cvt.rn.f16x2.e4m3x2 h{n}, c{n}; mov.b32 {{e, o}}, h{n}; setp.eq.s32 p, ${n + 2}, 0;"
        f"@p cvt.f32.f16 f{n}, e; @!p cvt.f32.f16 f{n}, o;"
        for n in (0, 1)
    )
    + "prmt.b32 $0, f0, f1, 0x7632; }"
)


@triton.constexpr_function
def is_in_pairs(value):
    return value[POINTER].dtype.element_ty == tl.int16


@triton.jit
def in_float16(queries):
    """With the power of two by which each row's products are then too small.

    A bfloat16 stays exact down to 2⁻³⁰ of its row's largest.
    """
    if queries.dtype == tl.float16:
        return queries, 1.0
    else:
        wide = queries.to(tl.float32)
        largest = tl.minimum(tl.maximum(tl.max(tl.abs(wide), 1), 2.0**-100), 2.0**127)
        unit = (power_of_two_above(largest) * 2.0**-14)[:, None]
        return (wide * power_inverse(unit)).to(tl.float16), unit


@triton.jit
def power_inverse(power):
    return (0x7F000000 - power.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)


@triton.jit
def one_of_each(pairs, side, DTYPE: tl.constexpr):
    if DTYPE == tl.float16:
        return tl.inline_asm_elementwise(TO_FLOAT16, "=r,r,r,r", [pairs, side], tl.float16, True, 2)
    else:
        return tl.inline_asm_elementwise(TO_BFLOAT16, "=r,r,r,r", [pairs, side], tl.bfloat16, True, 2)


@triton.jit
def unpaired_keys(pairs, DTYPE: tl.constexpr):
    """Of each `SUMMED` columns the even ones come first, so that no element leaves its thread."""
    KEYS: tl.constexpr = pairs.shape[0]
    DIM: tl.constexpr = 2 * pairs.shape[1]
    pairs, sides = tl.reshape(pairs, [KEYS, DIM // SUMMED, 1, SUMMED // 2]), tl.arange(0, 2)[None, None, :, None]
    return tl.reshape(one_of_each(pairs, sides, DTYPE), [KEYS, DIM])


@triton.jit
def even_columns_first(queries):
    """As `unpaired_keys` has them."""
    grouped = tl.reshape(queries, [queries.shape[0], queries.shape[1] // SUMMED, SUMMED // 2, 2])
    return tl.reshape(tl.permute(grouped, 0, 1, 3, 2), queries.shape)


@triton.jit
def add_pair_products(result, rescale, weights, pairs):
    """`result` has the even columns and the odd ones apart."""
    even, odd = one_of_each(pairs, 0, weights.dtype), one_of_each(pairs, 1, weights.dtype)
    return tl.dot(weights, even, result[0] * rescale[:, None]), tl.dot(weights, odd, result[1] * rescale[:, None])
