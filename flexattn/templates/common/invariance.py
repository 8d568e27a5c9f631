"""The arithmetic of `batch_invariant`, in which the keys' positions alone fix the order of every sum.

A row's keys fall into chunks. Each chunk's softmax starts anew and takes its tiles in rising order. The chunks are
merged in rising order too: by one program that takes them all, or afterwards from a program each. A tile or a chunk
that a row does not see changes no bit of it.

The decoding kernel and the Hopper forward must agree, though their layouts differ. So every sum here is of two
numbers, and every product that is added to is an FMA, which leaves a compiler no choice. Hopper's two kinds of matrix
instruction round alike.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.runtime.symbols import larger, smaller
from flexattn.templates.common.records import record
from flexattn.templates.common.rows import POINTER
from flexattn.templates.common.scores import BASE_2, BOUNDED, LOG2E, huge_score, running_weights

#: The keys of each of the first `2 * DOUBLING` chunks. Each chunk's end costs a prefill as much as a tile, and a
#: step takes as long as its longest chunk.
CHUNK_KEYS = tl.constexpr(2048)

#: After those, the chunks' size doubles at every so many, which bounds a long sequence's parts.
DOUBLING = tl.constexpr(32)

#: A row's sum is kept in this many parts, so that a loop adds only what one thread holds.
SUM_PARTS = tl.constexpr(16)


@record
class Part(NamedTuple):
    """Some rows' attention to some of their keys."""

    result: Any  # not normalised
    maximum: Any
    row_sum: Any  # relative to that


def most_chunks(keys: int) -> int:
    """As `chunk_count`, on the host. It is exact where the keys are a power of two."""
    units = -(-keys // CHUNK_KEYS.value)
    return smaller(units, DOUBLING.value * larger(2, ((units - 1) // DOUBLING.value).bit_length() + 1))


@triton.jit
def chunk_of(tile, TILE: tl.constexpr):
    unit = (tile // (CHUNK_KEYS // TILE)).to(tl.int32)
    doublings = tl.maximum(((unit // DOUBLING).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127, 0)
    return (unit >> doublings) + doublings * DOUBLING


@triton.jit
def chunk_count(tiles, TILE: tl.constexpr):
    return tl.where(tiles > 0, chunk_of(tl.maximum(tiles - 1, 0), TILE) + 1, 0)


@triton.jit
def first_tile_of(chunk, TILE: tl.constexpr):
    doublings = tl.maximum(chunk // DOUBLING - 1, 0)
    return ((chunk - doublings * DOUBLING) << doublings) * (CHUNK_KEYS // TILE)


@triton.jit
def tiles_of_chunk(chunk, low, high, TILE: tl.constexpr):
    """Its first tile and the end of them, within those bounds."""
    return tl.maximum(first_tile_of(chunk, TILE), low), tl.minimum(first_tile_of(chunk + 1, TILE), high)


@triton.jit
def invariant_weights(scores, running, gain, MODS):
    """The bits of `hopper.softmax.weights_in_base_2`, which subtracts a huge maximum first."""
    if MODS[BASE_2] and not MODS[BOUNDED]:
        is_huge = tl.abs(running.maximum) > huge_score(gain)
        less, base = tl.where(is_huge, running.maximum, 0.0), tl.where(is_huge, 0.0, running.base)
        return tl.exp2(tl.fma(scores - less[:, None], gain * LOG2E, base[:, None] * -1))
    else:
        return running_weights(scores, running, gain, MODS)


@triton.jit
def folded(tile, COLUMNS: tl.constexpr):
    """Adds its right half to its left, until so many columns remain. They are at least an eighth."""
    for _ in tl.static_range(3):
        if tile.shape[1] > COLUMNS:
            tile = tl.sum(tl.reshape(tile, [tile.shape[0], 2, tile.shape[1] // 2]), 1)
    return tile


@triton.jit
def partial_sums(weights):
    """At most `SUM_PARTS` for each row."""
    return folded(tl.sum(tl.reshape(weights, [weights.shape[0], weights.shape[1] // 2, 2]), 2), SUM_PARTS)


@triton.jit
def whole_sums(sums):
    return tl.sum(folded(sums, 2), 1)


@triton.jit
def no_part(ROWS: tl.constexpr, DIM: tl.constexpr):
    maximum = tl.full([ROWS], float("-inf"), tl.float32)
    return Part(tl.zeros([ROWS, DIM], tl.float32), maximum, tl.zeros([ROWS], tl.float32))


@triton.jit
def merge_factors(earlier, later):
    """From two parts' maxima: the common one, and each part's factor."""
    maximum = tl.maximum(earlier, later)
    base = tl.where(maximum == float("-inf"), 0.0, maximum)
    return maximum, tl.exp2((earlier - base) * LOG2E), tl.exp2((later - base) * LOG2E)


@triton.jit
def weighted_sum(earlier, first, later, second):
    return tl.fma(earlier, first, tl.fma(later, second, 0.0))


@triton.jit
def merged(earlier, later):
    maximum, first, second = merge_factors(earlier.maximum, later.maximum)
    result = weighted_sum(earlier.result, first[:, None], later.result, second[:, None])
    return Part(result, maximum, weighted_sum(earlier.row_sum, first, later.row_sum, second))


@triton.jit
def pinned(operand, PINS: tl.constexpr):
    """The same operand of a product, with its origin hidden from Triton.

    If it stems from a load of narrower elements, be that a mask's, Triton deals its inner dimension out otherwise among
    the matrix instructions. `PINS` is for NVIDIA's cards.
    """
    if PINS:
        PACK: tl.constexpr = 32 // operand.dtype.primitive_bitwidth
        operand = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [operand], operand.dtype, False, PACK)
    return operand


@triton.jit
def pinned_if_converted(tile, cache, PINS: tl.constexpr):
    return pinned(tile, PINS and cache[POINTER].dtype.element_ty != tile.dtype)
