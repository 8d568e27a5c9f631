"""A mask's blocks as one byte each, and as PyTorch's lists of indices."""

from collections.abc import Sequence

import torch

HIDDEN, PARTIAL, FULL = 0, 1, 2

#: (counts, indices) of the partial blocks, then of the full ones or None twice
Lists = tuple[torch.Tensor | None, ...]


def count_blocks(length: int, size: int) -> int:
    return (length + size - 1) // size


def as_lists(states: torch.Tensor) -> Lists:
    """Each row of indices has the listed blocks first, in order."""
    lists = []
    for state in (PARTIAL, FULL):
        listed = (states == state).to(torch.uint8)
        indices = listed.argsort(dim=-1, descending=True, stable=True)
        lists += [listed.sum(-1, dtype=torch.int32).contiguous(), indices.to(torch.int32).contiguous()]
    return tuple(lists)


def from_lists(lists: Sequence[torch.Tensor | None], columns: int) -> torch.Tensor:
    """The states of `columns` blocks in each row. A block out of range stays hidden; one listed twice is full."""
    assert lists[0] is not None
    states = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.uint8)
    for state, counts, indices in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        if counts is not None and indices is not None:
            wanted = _listed(counts, indices) & (indices >= 0) & (indices < columns)
            states = states.scatter(-1, torch.where(wanted, indices, columns).long(), state)
    return states[..., :columns]


def check_values(lists: Sequence[torch.Tensor], columns: int) -> None:
    """Waits for the device."""
    for prefix, counts, indices in zip(("", "full_"), lists[::2], lists[1::2], strict=False):
        if (wrong := counts[(counts < 0) | (counts > indices.shape[-1])]).numel():
            raise ValueError(f"{prefix}kv_num_blocks holds {wrong[0]}, but counts run from 0 to {indices.shape[-1]}")
        if (wrong := indices[_listed(counts, indices) & ((indices < 0) | (indices >= columns))]).numel():
            raise ValueError(f"{prefix}kv_indices lists block {wrong[0]}, but the keys have blocks 0 to {columns - 1}")


def check_shapes(lists: Lists) -> None:
    if lists[0] is None or lists[1] is None or (lists[2] is None) != (lists[3] is None):
        raise ValueError("give kv_num_blocks with kv_indices, and full_kv_num_blocks with full_kv_indices or neither")
    for prefix, counts, indices in (("", lists[0], lists[1]), ("full_", lists[2], lists[3])):
        if counts is None or indices is None:
            continue
        if counts.dtype not in (torch.int32, torch.int64) or indices.dtype not in (torch.int32, torch.int64):
            raise ValueError(
                f"{prefix}kv_num_blocks and {prefix}kv_indices must be int32 or int64, "
                f"not {counts.dtype} and {indices.dtype}"
            )
        if not 2 <= indices.ndim <= 4 or indices.shape[:-1] != counts.shape or counts.shape != lists[0].shape:
            raise ValueError(
                f"{prefix}kv_num_blocks is {tuple(counts.shape)} and {prefix}kv_indices is {tuple(indices.shape)}; "
                "they must be (B, H, query blocks) and (B, H, query blocks, any), alike for partial and full blocks"
            )
        if counts.device != lists[0].device or indices.device != lists[0].device:
            raise ValueError(f"the block lists must share a device, not be on {counts.device} and {indices.device}")


def _listed(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
