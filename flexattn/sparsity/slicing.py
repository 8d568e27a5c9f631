"""`BlockMask.__getitem__`: by blocks with up to three indices, and by tokens with four."""

from __future__ import annotations

import numbers
import operator
from typing import TYPE_CHECKING, Any

import torch

from flexattn.sparsity import for_pytorch
from flexattn.sparsity.base_mask import unassigned_mask_mod
from flexattn.sparsity.builds import FROZEN, UNSETTLED

if TYPE_CHECKING:
    from flexattn.sparsity.block_mask import BlockMask

Tensor = torch.Tensor


def by_blocks(mask: BlockMask, keys: tuple[Any, ...]) -> BlockMask:
    rows = mask._rows_shape()
    keys = tuple(_keeping_dimension(key, size) for key, size in zip(keys, rows, strict=False))

    def choose(tensor: Tensor) -> Tensor:
        for dimension, key in enumerate(keys):
            tensor = tensor[(slice(None),) * dimension + (key,)]
        return tensor

    part = mask._for_call()._up_to_date()._map(choose)
    q_len, kv_len = mask._seq_lengths
    if len(keys) == len(rows):
        chosen = part._rows_shape()[-1]
        has_last = rows[-1] - 1 in range(rows[-1])[keys[-1]][-1:] if isinstance(keys[-1], slice) else rows[-1] == 1
        q_len = chosen * mask.BLOCK_SIZE[0] - (rows[-1] * mask.BLOCK_SIZE[0] - q_len if has_last else 0)
    part._seq_lengths, part.align, part._mask_mod = (q_len, kv_len), None, unassigned_mask_mod
    return part


def by_tokens(mask: BlockMask, keys: tuple[Any, ...]) -> BlockMask:
    """As a tensor of the mask's shape would be sliced, which is what a model of transformers takes it for."""
    are_runs = all(isinstance(key, slice) and key.step in (None, 1) for key in keys)
    if not are_runs or len(keys) != 4 or mask.ndim != 4 or keys[:2] != (slice(None),) * 2:
        raise IndexError(
            "a BlockMask is indexed by batch entry, head and query block, or as mask[:, :, queries, keys] by two slices"
        )
    (q_start, q_stop), (kv_start, kv_stop) = (_ends(key, n) for key, n in zip(keys[2:], mask._seq_lengths, strict=True))
    lengths = (max(0, q_stop - q_start), max(0, kv_stop - kv_start))
    if lengths == mask._seq_lengths:
        return mask
    whole = for_pytorch.whole_mod(mask)

    def moved(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return whole(b, h, q_idx + q_start, kv_idx + kv_start)

    blocks = mask._tensors()[0].new_zeros((*mask.shape[:2], *mask._block_counts(lengths)), dtype=torch.uint8)
    part = mask._assemble(blocks, (), lengths, mask.BLOCK_SIZE, moved, "top_left", mask._open)
    part._origin = UNSETTLED
    part = part._up_to_date()
    part._origin = FROZEN if mask._origin[0] == FROZEN[0] else part._origin
    part._sliced_from = (mask, keys) if lengths[1] == mask._seq_lengths[1] else None
    return part


def _ends(key: slice, length: int) -> tuple[int, int]:
    """Unlike `slice.indices`, this leaves a symbolic length one."""
    ends = (0 if key.start is None else key.start, length if key.stop is None else key.stop)
    start, stop = (max(0, end + length) if end < 0 else min(end, length) for end in ends)
    return start, stop


def _keeping_dimension(key: Any, size: int) -> Any:
    if not isinstance(key, int) and isinstance(key, numbers.Integral):  # one of numpy's
        key = operator.index(key)
    if isinstance(key, int):
        if not -size <= key < size:
            raise IndexError(f"index {key} is out of range for a BlockMask dimension of size {size}")
        return slice(key % size, key % size + 1)
    return key.reshape(-1) if isinstance(key, Tensor) else key
