"""A step over a float8 cache, where converting the tiles takes longer than reading them.

Both products are in float16, which holds any float8 and takes a third of bfloat16's instructions to reach. The values
are read in pairs of adjacent columns, since a load from shared memory can turn a tile of 16-bit elements, and not one
of bytes.
"""

import triton
import triton.language as tl

from flexattn.templates.common.rows import POINTER
from flexattn.templates.common.scores import power_of_two_above

#: From two keys' pairs
_COLUMN = "{{ .reg .b32 t; .reg .b16 c0, c1; prmt.b32 t, $1, 0, 0x3120; mov.b32 {{c0, c1}}, t; {} }}"
EVEN, ODD = (tl.constexpr(_COLUMN.format(f"cvt.rn.f16x2.e4m3x2 $0, c{number};")) for number in (0, 1))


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
def add_pair_products(result, rescale, weights, pairs):
    """`result` has the even columns and the odd ones apart."""
    rounded = weights.to(tl.float16)
    even = tl.inline_asm_elementwise(EVEN, "=r,r", [pairs], tl.float16, True, 2)
    odd = tl.inline_asm_elementwise(ODD, "=r,r", [pairs], tl.float16, True, 2)
    return tl.dot(rounded, even, result[0] * rescale[:, None]), tl.dot(rounded, odd, result[1] * rescale[:, None])
