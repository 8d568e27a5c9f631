"""Checks of a paged cache."""

import operator

import torch

from flexattn.sparsity.states import count_blocks


def check_shapes(cache: torch.Tensor, page_table: torch.Tensor, kv_lens: torch.Tensor, sequences: int) -> None:
    """`cache` is (pages, page size, heads, head dim)."""
    size = operator.index(cache.shape[1])
    if size < 1:
        raise ValueError("key_cache has pages of 0 tokens; its dimensions are (pages, page size, heads, head dim)")
    for name, tensor, rank in (("page_table", page_table, 2), ("kv_lens", kv_lens, 1)):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        if tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {tensor.dtype}, but must be int32 or int64")
        if tensor.ndim != rank or tensor.shape[0] != sequences:
            wanted = f"({sequences}, most pages)" if rank == 2 else f"({sequences},)"
            raise ValueError(f"{name} must be {wanted} for {sequences} sequences, but is {tuple(tensor.shape)}")
        if tensor.device != cache.device:
            raise ValueError(f"{name} is on {tensor.device}, but must be on {cache.device}")
    if page_table.shape[1] * size > 2**30:
        raise ValueError(f"page_table has room for {page_table.shape[1] * size} tokens a sequence, but at most 2**30")


def check_values(page_table: torch.Tensor, kv_lens: torch.Tensor, pages: int, page_size: int) -> None:
    """Waits for the device. -1 is no page, and the entries beyond a sequence's length may hold anything."""
    room = page_table.shape[1] * page_size
    for b, length in enumerate(kv_lens.tolist()):
        if not 0 <= length <= room:
            raise ValueError(f"kv_lens gives sequence {b} {length} tokens, but page_table has room for 0 to {room}")
        used = page_table[b, : count_blocks(length, page_size)]
        for place in ((used < -1) | (used >= pages)).nonzero()[:1]:
            raise ValueError(f"page_table[{b}, {int(place)}] is {int(used[place])}, but the cache has {pages} pages")
