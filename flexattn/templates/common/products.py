"""The matrix products of the portable kernels and of the decoding kernel.

An operand is a tuple of parts. `PRECISION` is one of Triton's, with one part, or "split": a float32 then has three
bfloat16 parts, and six of their nine products give float32's precision on the tensor cores.

Triton's own "bf16x6" would lose the lower parts of tiny values. It would also round k·q otherwise than q·k, and the
backward must find an extreme score to the last bit.
"""

import triton
import triton.language as tl

#: Each part is this many times too large beside the one before, which keeps it clear of underflow and of overflow.
PART_GAIN = tl.constexpr(128.0)

#: A cast would take a slow instruction for each element.
TRUNCATE_PAIR = tl.constexpr("cvt.rz.bf16x2.f32 $0, $2, $1;")
ROUND_PAIR = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")


@triton.jit
def in_bfloat16(tile, INSTRUCTION: tl.constexpr):
    return tl.inline_asm_elementwise(INSTRUCTION, "=r,f,f", [tile], tl.bfloat16, True, 2)


@triton.jit
def parts_of(tile, PRECISION: tl.constexpr):
    if PRECISION == "split":
        high = in_bfloat16(tile, TRUNCATE_PAIR)  # so that no finite number becomes infinite
        rest = (tile - high.to(tl.float32)) * PART_GAIN
        middle = in_bfloat16(rest, ROUND_PAIR)
        return high, middle, in_bfloat16((rest - middle.to(tl.float32)) * PART_GAIN, ROUND_PAIR)
    else:
        return (tile,)


@triton.jit
def split_product(left, right, MIRRORED: tl.constexpr):
    """From the smallest terms up. If `MIRRORED`, they come in the order that the transposed product has."""
    ONE: tl.constexpr = 1 if MIRRORED else 0
    total = tl.dot(left[2 * ONE], right[2 - 2 * ONE])
    total = tl.dot(left[1], right[1], total)
    total = tl.dot(left[2 - 2 * ONE], right[2 * ONE], total)
    total = tl.dot(left[ONE], right[1 - ONE], total * (1 / PART_GAIN))
    total = tl.dot(left[1 - ONE], right[ONE], total)
    # An infinite factor has NaN for its lower parts. Its high part alone says what the product is.
    return tl.dot(left[0], right[0], tl.where(tl.abs(total) < float("inf"), total * (1 / PART_GAIN), 0.0))


@triton.jit
def pair_products(rows, columns, PRECISION: tl.constexpr, KEY_ROWS: tl.constexpr):
    """Of each of the one's vectors with each of the other's."""
    if PRECISION == "split":
        return split_product(rows, (tl.trans(columns[0]), tl.trans(columns[1]), tl.trans(columns[2])), KEY_ROWS)
    else:
        return tl.dot(rows[0], tl.trans(columns[0]), input_precision=PRECISION)


@triton.jit
def add_product(total, left, right, PRECISION: tl.constexpr):
    if PRECISION == "split":  # the tensor cores truncate their sums, which over many tiles would add up
        return total + split_product(left, right, False)
    else:
        return tl.dot(left[0], right[0], total, input_precision=PRECISION)
