"""The keys that are chosen for each query: their checks, and their positions in PyTorch operations."""

import operator
from typing import Any, NamedTuple

import torch

from flexattn.sparsity.states import count_blocks

Tensor = torch.Tensor

_LONGEST = 2**30


class ChosenKeys(NamedTuple):
    """A list has `block_size` slots for each of its entries."""

    indices: Tensor  # (B, Hkv or 1, Lq, K)
    block_size: int

    @property
    def slots(self) -> int:
        return self.indices.shape[3] * self.block_size


def from_arguments(indices: Any, block_size: Any, query: Tensor, key: Tensor, packed: bool) -> ChosenKeys:
    """Packed lists become one batch entry, as `query` has."""
    if not isinstance(indices, Tensor):
        raise TypeError(f"key_indices must be a tensor, not a {type(indices).__name__}")
    if indices.is_nested or indices.layout != torch.strided:
        raise ValueError("key_indices must be an ordinary dense tensor; for a jagged batch, (total_q, Hkv or 1, K)")
    size = operator.index(block_size)
    if not 1 <= size <= _LONGEST:
        raise ValueError(f"key_block_size is {size}, but must be from 1 to 2**30")
    if packed and indices.ndim != 3:
        raise ValueError(f"key_indices is {tuple(indices.shape)}, but in a packed batch must be (total_q, Hkv or 1, K)")
    chosen = ChosenKeys(indices.unsqueeze(0).transpose(1, 2) if packed else indices, size)
    check_shapes(chosen, query, key, packed)
    return chosen


def check_shapes(chosen: ChosenKeys, query: Tensor, key: Tensor, packed: bool) -> None:
    indices, (batch, _, q_len, _), heads = chosen.indices, query.shape, key.shape[1]
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"key_indices is {indices.dtype}, but must be int32 or int64")
    if indices.device != query.device:
        raise ValueError(f"query is on {query.device} and key_indices on {indices.device}; move them to one device")
    shape = indices.shape
    if len(shape) != 4 or shape[0] != batch or shape[2] != q_len or (shape[1] != heads and shape[1] != 1):
        wanted = f"({q_len}, {heads} or 1, K)" if packed else f"({batch}, {heads} or 1, {q_len}, K)"
        found = (shape[2], shape[1], shape[3]) if packed else tuple(shape)
        raise ValueError(f"key_indices is {found}, but must be {wanted}: a list for each query and key head")
    if not torch.compiler.is_compiling() and chosen.slots > _LONGEST:
        raise ValueError(f"a list of key_indices names {chosen.slots} keys, but may name at most 2**30")


def check_values(indices: Tensor, block_size: int, kv_len: int) -> None:
    """Of sequences of one length. It waits for the device."""
    blocks = count_blocks(kv_len, block_size)
    for wrong in indices[(indices < -1) | (indices >= blocks)][:1]:
        has = f"{kv_len} keys" if block_size == 1 else f"{blocks} blocks of {block_size} keys"
        raise ValueError(f"key_indices holds {int(wrong)}, but its sequence has {has}; only -1 means none")


def keys_at(lists: Tensor, slots: Tensor, block_size: int, kv_len: int) -> tuple[Tensor, Tensor]:
    """For these slots of lists that run along the last dimension: each key's position, or 0, and whether it has one."""
    entries = lists[..., (slots // block_size).clamp_(max=lists.shape[-1] - 1)].long()
    kv = entries * block_size + slots % block_size
    listed = (entries >= 0) & (kv < kv_len) & (slots < lists.shape[-1] * block_size)
    return kv.where(listed, 0), listed
