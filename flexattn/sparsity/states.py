"""A mask's blocks as one byte each, and as PyTorch's lists of indices."""

from collections.abc import Callable, Sequence

import torch

HIDDEN, PARTIAL, FULL = 0, 1, 2

#: (counts, indices) of the partial blocks, then of the full ones or None twice
Lists = tuple[torch.Tensor | None, ...]


def count_blocks(length: int, size: int) -> int:
    return (length + (size - 1)) // size


def stored(states: torch.Tensor) -> torch.Tensor:
    """Without the batch entries and heads that only repeat the first: a mod that ignores them gives a stride of 0."""
    for axis in range(states.ndim - 2):
        if states.stride(axis) == 0 and states.shape[axis] > 1:
            states = states.narrow(axis, 0, 1)
    return states


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """Likewise, along all its dimensions."""
    return stored(tensor[..., None, None])[..., 0, 0] if 0 in tensor.stride() else tensor


def on_stored(function: Callable[[torch.Tensor], torch.Tensor], states: torch.Tensor) -> torch.Tensor:
    """`function(states)`, which keeps their batch and heads, without storing the repeats."""
    own = stored(states)
    return function(own) if own is states else function(own).expand(*states.shape[:-2], -1, -1)


def as_lists(states: torch.Tensor) -> Lists:
    """Each row of indices has the listed blocks first, in order."""
    lists = []
    for state in (PARTIAL, FULL):
        listed = (states == state).to(torch.uint8)
        indices = listed.argsort(dim=-1, descending=True, stable=True)
        lists += [listed.sum(-1, dtype=torch.int32).contiguous(), indices.to(torch.int32).contiguous()]
    return tuple(lists)


def from_lists(lists: Sequence[torch.Tensor | None], columns: int) -> torch.Tensor:
    """The states of `columns` blocks in each row. A block of -1 is none, and one listed twice is full."""
    assert lists[0] is not None
    states = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.uint8)
    for state, counts, indices in zip((PARTIAL, FULL), lists[::2], lists[1::2], strict=False):
        if counts is not None and indices is not None:
            wanted = _listed(counts, indices) & (indices >= 0) & (indices < columns)
            states = states.scatter(-1, torch.where(wanted, indices, columns).long(), state)
    return states[..., :columns]


def from_map(block_map: torch.Tensor, has_mod: bool) -> torch.Tensor:
    return block_map.to(torch.uint8) * (PARTIAL if has_mod else FULL)


def real_keys(key_counts: torch.Tensor, width: int, kv_len: int) -> torch.Tensor:
    """A bool for each key."""
    return (torch.arange(width, device=key_counts.device) < key_counts[:, None]).flatten()[:kv_len]


def demote_short(states: torch.Tensor, key_counts: torch.Tensor, width: int) -> torch.Tensor:
    """A block with padding is not full."""
    return torch.where(key_counts[: states.shape[-1]] < width, states.clamp(max=PARTIAL), states)


def check_key_counts(key_counts: torch.Tensor, width: int) -> None:
    """Waits for the device."""
    if (wrong := key_counts[(key_counts < 0) | (key_counts > width)]).numel():
        raise ValueError(f"kv_block_sizes holds {wrong[0]}, but a block has from 0 to {width} keys")


def check_values(lists: Sequence[torch.Tensor], columns: int) -> None:
    """Waits for the device."""
    for prefix, counts, indices in zip(("", "full_"), lists[::2], lists[1::2], strict=False):
        if (wrong := counts[(counts < 0) | (counts > indices.shape[-1])]).numel():
            raise ValueError(f"{prefix}kv_num_blocks holds {wrong[0]}, but counts run from 0 to {indices.shape[-1]}")
        if (wrong := indices[_listed(counts, indices) & ((indices < -1) | (indices >= columns))]).numel():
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


def check_map(block_map: torch.Tensor, key_counts: torch.Tensor | None) -> None:
    if not isinstance(block_map, torch.Tensor) or not (key_counts is None or isinstance(key_counts, torch.Tensor)):
        raise TypeError(
            f"block_map and kv_block_sizes must be tensors, not a {type(block_map).__name__} "
            f"and a {type(key_counts).__name__}"
        )
    if block_map.dtype != torch.bool or block_map.ndim != 4:
        raise ValueError(
            f"block_map is {block_map.dtype} {tuple(block_map.shape)}, "
            "but must be bool (B or 1, H or 1, query blocks, key blocks)"
        )
    if key_counts is not None:
        check_key_counts_shape(key_counts, block_map.shape[3], block_map.device)
        if key_counts.shape[0] != block_map.shape[3]:
            raise ValueError(f"kv_block_sizes has {len(key_counts)} sizes for {block_map.shape[3]} key blocks")


def check_key_counts_shape(key_counts: torch.Tensor, columns: int, device: torch.device) -> None:
    """A cropped mask has more counts than columns."""
    if key_counts.dtype not in (torch.int32, torch.int64) or key_counts.ndim != 1 or key_counts.shape[0] < columns:
        raise ValueError(
            f"kv_block_sizes is {key_counts.dtype} {tuple(key_counts.shape)}, "
            f"but must be int32 or int64, with one size for each of {columns} key blocks"
        )
    if key_counts.device != device:
        raise ValueError(f"kv_block_sizes is on {key_counts.device}, but the blocks are on {device}")


def _listed(counts: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    return torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
