"""`flash_attn_with_kvcache`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn.adapters import rotary
from flexattn.adapters.flash import TOKENS_BEFORE_HEADS, flex_keywords, own_precision
from flexattn.api import checks
from flexattn.api.attention import flex_attention_paged, flex_attention_varlen
from flexattn.api.preparation import ScoreMod, autocast
from flexattn.errors import can_read, require, warn_once
from flexattn.runtime import operand_checks
from flexattn.sparsity import pages
from flexattn.sparsity.base_mask import MaskMod


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """flash-attn 2's step of inference, with mods: it appends `k` and `v` to the cache, and attends to the cache.

    Args:
        q: (B, Lq, H, D).
        k_cache: (entries, room, Hkv, D), or with `block_table` (pages, page size, Hkv, D).
        v_cache: Likewise, with Dv.
        k: (B, new tokens, Hkv, D), written in place from `cache_seqlens` on.
        v: Likewise, with Dv.
        rotary_cos: (positions, rotated dims / 2). Rotates `k`, and `q`: from `cache_seqlens` on if the call is causal
            or has a window, and otherwise all at that position.
        rotary_sin: Likewise.
        cache_seqlens: A number or (B,): where each sequence ends before this call. By default the cache is full.
        cache_batch_idx: (B,): each sequence's entry of the cache. By default its own number.
        cache_leftpad: (B,): where each sequence starts. The mods count positions from there.
        block_table: (B, most pages): each sequence's pages. Not with the two before.
        rotary_interleaved: Dims 0 and 1 rotate together, and so on. Otherwise the two halves do.
        num_splits: How many ways to split the keys. 0 leaves that to flexattn.
        return_softmax_lse: Return `(output, lse)`, with lse (B, H, Lq).

    The other arguments are `flash_attn_func`'s.
    """
    checks.check_tensors(q, k_cache, v_cache, TOKENS_BEFORE_HEADS)
    operand_checks.check_shapes(q.transpose(1, 2), k_cache.transpose(1, 2), v_cache.transpose(1, 2), paged=True)
    checks.check_dtypes(autocast(q[:0]), autocast(k_cache[:0]), autocast(v_cache[:0]))
    keywords = flex_keywords(q, len(q), softmax_scale, causal, window_size, softcap, alibi_slopes, score_mod, mask_mod)
    keywords["kernel_options"] = {"SPLIT_KV": num_splits} if num_splits > 0 else None
    if torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in (q, k_cache, v_cache, k, v)):
        raise ValueError("flash_attn_with_kvcache has no backward, but an input needs one; call it under no_grad()")
    appends = k is not None or v is not None
    if appends and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where to write them")
    if not appends and (rotary_cos is not None or rotary_sin is not None):
        raise ValueError("rotary_cos and rotary_sin need k and v; without new keys, rotate q before the call")
    cache = _Cache(k_cache, v_cache, len(q), cache_seqlens, cache_batch_idx, cache_leftpad, block_table)
    if appends:
        k, v = cache.checked_tokens(k, v)
    cache.check_values(0 if k is None else k.shape[1])
    if k is not None and v is not None:
        if rotary_cos is not None or rotary_sin is not None:
            tables = rotary.checked_tables(rotary_cos, rotary_sin, q, cache.ends, max(q.shape[1], k.shape[1]))
            moves = causal or max(window_size) >= 0
            q = rotary.rotate(q, *tables, cache.next_positions(q.shape[1] if moves else 1), rotary_interleaved)
            k = rotary.rotate(k, *tables, cache.next_positions(k.shape[1]), rotary_interleaved)
        cache.append(k, v)
    with own_precision(q, k_cache, v_cache):
        out, lse = cache.attend(q, keywords)
    return (out.contiguous(), lse) if return_softmax_lse else out.contiguous()


class _Cache:
    """The keys and values, and where each sequence lies in them."""

    def __init__(
        self,
        keys: Tensor,
        values: Tensor,
        batch: int,
        ends: int | Tensor | None,
        entries: Tensor | None,
        starts: Tensor | None,
        table: Tensor | None,
    ) -> None:
        self.keys, self.values, self.batch, self.table = keys, values, batch, table
        self.entries, self.starts = self._indices("cache_batch_idx", entries), self._indices("cache_leftpad", starts)
        if table is not None:
            if entries is not None or starts is not None:
                raise ValueError("block_table says where the sequences lie, so it takes no cache_batch_idx or leftpad")
            self._indices("block_table", table, rank=2)
        elif entries is None and len(keys) < batch:
            raise ValueError(f"q has {batch} sequences, but k_cache has only {len(keys)} entries")
        self.room = keys.shape[1] * (1 if table is None else table.shape[1])
        if not isinstance(ends, Tensor):
            ends = torch.full((batch,), self.room if ends is None else ends, device=keys.device)
        self.ends: Tensor = self._indices("cache_seqlens", ends)

    def _indices(self, name: str, tensor: Any, rank: int = 1) -> Any:
        if tensor is None:
            return None
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        wrong_shape = tensor.ndim != rank or len(tensor) != self.batch
        if wrong_shape or tensor.dtype not in (torch.int32, torch.int64) or tensor.device != self.keys.device:
            raise ValueError(
                f"{name} is {tensor.dtype} {tuple(tensor.shape)} on {tensor.device}, but must be int32 or int64 "
                f"({self.batch},{' most pages' * (rank - 1)}) on {self.keys.device}"
            )
        return tensor

    def checked_tokens(self, k: Any, v: Any) -> tuple[Tensor, Tensor]:
        for name, new, cache in (("k", k, self.keys), ("v", v, self.values)):
            if not isinstance(new, Tensor):
                raise TypeError(f"k and v must both be tensors, but {name} is a {type(new).__name__}")
            needed = (self.batch, *k.shape[1:2], *cache.shape[2:])
            if new.shape != needed or new.dtype != cache.dtype or new.device != cache.device:
                raise ValueError(
                    f"{name} is {new.dtype} {tuple(new.shape)} on {new.device}, "
                    f"but the cache needs {cache.dtype} {needed} on {cache.device}"
                )
        return k, v

    def check_values(self, new_tokens: int) -> None:
        """Before anything is written."""
        if not can_read(self.keys):
            return self._assert_values(new_tokens)
        starts = [0] * self.batch if self.starts is None else self.starts.tolist()
        for b, (start, end) in enumerate(zip(starts, self.ends.tolist(), strict=True)):
            if not 0 <= start <= end <= self.room - new_tokens:
                raise ValueError(
                    f"cache_leftpad and cache_seqlens put sequence {b} at {start} to {end}, and {new_tokens} tokens "
                    f"are new, but the cache has room for {self.room}"
                )
        if self.table is not None:
            pages.check_values(self.table, self.ends + new_tokens, len(self.keys), self.keys.shape[1])
            written = self.next_positions(new_tokens) // self.keys.shape[1]
            for b, number in (self.table.gather(1, written) < 0).nonzero()[:1].tolist():
                raise ValueError(f"block_table[{b}, {int(written[b, number])}] is -1, but a new token needs that page")
        if self.entries is not None and ((self.entries < 0) | (self.entries >= len(self.keys))).any():
            raise ValueError(f"cache_batch_idx is {self.entries.tolist()}, but the cache has {len(self.keys)} entries")

    def _assert_values(self, new_tokens: int) -> None:
        """The paged call asserts the rest."""
        if self.table is None or new_tokens:
            inside = self.ends.clamp(0, self.room - new_tokens) == self.ends
            inside = inside if self.starts is None else inside & (self.starts >= 0) & (self.starts <= self.ends)
            require(inside.all(), "cache_seqlens or cache_leftpad put a sequence outside the cache's room")
        if self.entries is not None:
            inside = self.entries.clamp(0, len(self.keys) - 1) == self.entries
            require(inside.all(), "cache_batch_idx names an entry that is not in the cache")

    def next_positions(self, count: int) -> Tensor:
        """(B, count)."""
        return self.ends[:, None] + torch.arange(count, device=self.ends.device)

    def append(self, k: Tensor, v: Tensor) -> None:
        positions, (count, size) = self.next_positions(k.shape[1]), self.keys.shape[:2]
        if self.table is not None:
            entries, positions = self.table.gather(1, positions // size), positions % size
            require(
                (entries.clamp(0, count - 1) == entries).all(), "block_table has no page of the cache for a new token"
            )
        else:
            entries = (torch.arange(self.batch, device=k.device) if self.entries is None else self.entries)[:, None]
        self.keys[entries, positions], self.values[entries, positions] = k, v
        self.ends = self.ends + k.shape[1]

    def attend(self, q: Tensor, keywords: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if (paged := self._as_pages()) is not None:
            out, lse = flex_attention_paged(q.transpose(1, 2), *paged, **keywords)
            return out.transpose(1, 2), lse
        chosen = slice(self.batch) if self.entries is None else self.entries
        return self._attend_padded(q, self.keys[chosen].flatten(0, 1), self.values[chosen].flatten(0, 1), keywords)

    def _as_pages(self) -> tuple[Tensor, Tensor, Tensor, Tensor] | None:
        """The caches, a page table and the lengths. None if the cache is a padded batch, or has to be copied to one."""
        keys, values, device = self.keys, self.values, self.keys.device
        if self.table is not None:
            return keys, values, self.table, self.ends
        has_gaps = _has_gaps(keys) or _has_gaps(values)
        if (self.entries is None and not has_gaps) or not self.room:
            return None
        entries = (torch.arange(self.batch, device=device) if self.entries is None else self.entries)[:, None]
        if self.starts is None:
            return keys, values, entries, self.ends  # each entry is one long page
        if not has_gaps:
            tokens, steps = [cache.flatten(0, 1).unsqueeze(1) for cache in (keys, values)], (self.room, 1)
        elif not torch.compiler.is_compiling() and (steps := _steps_of(keys)) == _steps_of(values):
            tokens = [_tokens_as_pages(cache, steps) for cache in (keys, values)]
        else:  # a compiled graph need not keep the gaps in a tensor that it has written to
            warn_once(
                "flexattn: flash_attn_with_kvcache copies this cache at each step, since it has cache_leftpad and gaps "
                "between its entries, and the call is compiled or its keys and values are laid out differently"
            )
            return None
        positions = self.starts[:, None] + torch.arange(self.room, device=device)
        return tokens[0], tokens[1], entries.long() * steps[0] + positions * steps[1], self.ends - self.starts

    def _attend_padded(
        self, q: Tensor, keys: Tensor, values: Tensor, keywords: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """As a padded batch, whose unused rows may hold anything. A mask would let NaN through from them."""
        numbers = torch.arange(self.batch + 1, device=q.device)
        first_rows, lengths = numbers * self.room, self.ends.clamp(0, self.room)
        if self.starts is not None:
            starts = torch.minimum(self.starts.clamp(min=0), lengths)
            first_rows, lengths = first_rows + torch.nn.functional.pad(starts, (0, 1)), lengths - starts
        offsets = (numbers * q.shape[1], torch.nn.functional.pad(lengths.cumsum(0), (1, 0)))
        tokens = (q.flatten(0, 1), keys, values)
        out, lse = flex_attention_varlen(*tokens, *offsets, cu_seqlens_k_padded=first_rows, **keywords)
        return out.unflatten(0, q.shape[:2]), lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _has_gaps(cache: Tensor) -> bool:
    """Whether its entries and their tokens cannot be viewed as one dimension."""
    return cache.shape[0] != 1 and cache.stride(0) != cache.shape[1] * cache.stride(1)


def _steps_of(cache: Tensor) -> tuple[int, int]:
    """From an entry to the next and from a token to the next, in the largest unit that measures both."""
    unit = max(1, math.gcd(*cache.stride()[:2]))
    return cache.stride(0) // unit, cache.stride(1) // unit


def _tokens_as_pages(cache: Tensor, steps: tuple[int, int]) -> Tensor:
    """A page of one token starts at each of those units, though only some are the cache's."""
    count = (cache.shape[0] - 1) * steps[0] + (cache.shape[1] - 1) * steps[1] + 1
    return cache.as_strided((count, 1, *cache.shape[2:]), (math.gcd(*cache.stride()[:2]), *cache.stride()[1:]))
