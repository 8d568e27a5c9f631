"""TMA descriptors for tiles of a (batch, heads, length, head dim) tensor.

TMA loads zeros for whatever lies outside a tensor, and stores nothing there. A *bounded* descriptor gives that service
at any row, such as a packed sequence's last, so that NaN beyond it never enters a product. Its dimensions are (wrap,
end, head, row, column), and `ring.corner` gives the coordinates. `row` has `FAR` rows, and a sequence is taken to be
the last of them. `end` moves them so that they stop where the sequence does, and `wrap` takes `FAR` rows off again by
overflowing 64 bits. The base cannot be moved back instead: if it is not mapped, a wholly out-of-bounds load faults.
"""

import functools
from typing import Any

import torch

from flexattn.runtime.buffers import Descriptor
from flexattn.templates.hopper.ring import FAR
from flexattn.triton_private import gl


def tile_width(tensor: torch.Tensor) -> int:
    return 64 if tensor.shape[3] <= 64 else 128 if tensor.shape[3] <= 128 else 256


def used_width(tensor: torch.Tensor) -> int:
    """The columns of a tile that products go through: one or two powers of two, of at least 16 each."""
    widths = (16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)
    return next(width for width in widths if tensor.shape[3] <= width)


def outer_strides(tensor: Any) -> list[int]:
    """With one that suits for each dimension of size 1."""
    return [
        stride if size > 1 else 16 // tensor.element_size()
        for size, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)
    ]


def is_aligned(tensor: Any) -> bool:
    """Whether a `Buffer`'s rows are contiguous, and start at multiples of 16 bytes."""
    unit = 16 // tensor.element_size()
    return bool(tensor.stride(3) == 1 and not tensor.misalignment and not any(x % unit for x in outer_strides(tensor)))


def describe(tensor: Any, height: int, packed: bool, bounded: bool = False, width: int | None = None) -> Descriptor:
    """Of a `Buffer`. A packed tensor is always bounded. An input whose strides do not suit is copied first.

    Results are allocated with aligned rows, and always suit unless they are both `bounded` and dense.
    """
    batch, heads, length, dim = tensor.shape
    strides = outer_strides(tensor)
    batch_stride, head_stride, row_stride = strides
    # No dimension is left for the batch, so `end` has to reach each entry in whole rows.
    folded = bounded and batch > 1
    if not is_aligned(tensor) or (folded and (row_stride == 0 or batch_stride % row_stride)):
        return describe(tensor.script.made(tensor.shape, tensor.dtype, copied, tensor), height, packed, bounded, width)
    block, bits = [1, 1, height, width or tile_width(tensor)], 8 * tensor.element_size()
    if not (packed or bounded):
        return Descriptor(tensor, list(tensor.shape), [*strides, 1], block, _layout(128, bits, 4))
    far, slab_rows = FAR.value, batch_stride // row_stride if folded else 1
    shape = [far + 1 + slab_rows, (batch - 1) * slab_rows + length + 1, heads, far, dim]
    strides = [2**64 // far - row_stride, row_stride, head_stride, row_stride, 1]
    return Descriptor(tensor, shape, strides, [1, *block], _layout(128, bits, 5))


def describe_row_terms(terms: torch.Tensor, count: int) -> Descriptor:
    return Descriptor(terms, [terms.shape[0]], [1], [count], _layout(0, 32, 1))


def copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.cache
def _layout(swizzle_bytes: int, element_bits: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(swizzle_bytes, element_bits, rank=rank)
