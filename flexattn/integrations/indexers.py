"""The models of transformers whose indexer chooses keys for each query.

Most hand attention their `indices` and a dense mask. Only some versions of transformers fold the one into the other.
MiniMax M3 hands it `block_indices` alone, without the padding within those blocks. So `register` wraps its indexer.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.chosen import keys_at
from flexattn.sparsity.states import count_blocks

#: The most rows that share one reading of a key: under a mask, and from a list
_DENSE_ROWS, _LISTED_ROWS = 128, 64


class Blocks(NamedTuple):
    """What the wrapped indexer gives in place of its block indices."""

    indices: Tensor  # (B, heads, Lq, K)
    size: int
    counts: Tensor  # (B, keys + 1): the real tokens before each key. An unfilled static cache shifts it to the right.


@functools.cache
def register() -> None:
    with contextlib.suppress(ImportError):
        from transformers.models.minimax_m3_vl.modeling_minimax_m3_vl import MiniMaxM3VLIndexer as Indexer

        if "attention_mask" in inspect.signature(Indexer.forward).parameters:  # or else the model is refused
            Indexer.forward = _with_padding(Indexer.forward)


def _with_padding(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def wrapped(
        self: Any, hidden_states: Any, position_embeddings: Any, attention_mask: Any, *args: Any, **kw: Any
    ) -> Any:
        indices, keys = forward(self, hidden_states, position_embeddings, attention_mask, *args, **kw)
        is_ours = self.config._attn_implementation == "flexattn"
        return Blocks(indices, self.block_size, attention_mask) if is_ours else indices, keys

    return wrapped


def for_indices(indices: Tensor, query: Tensor, key: Tensor) -> tuple[dict[str, Any], MaskMod | None]:
    """Keywords for `flex_attention`, or else a mask where fewer keys are read under that."""
    (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = query.shape, key.shape
    indices = indices.where((indices >= 0) & (indices < kv_len), -1)  # transformers leaves the others out too
    indices, group = indices.unsqueeze(1) if indices.ndim == 3 else indices, heads // kv_heads
    if q_len * count_blocks(group, _LISTED_ROWS) * indices.shape[3] < count_blocks(q_len * group, _DENSE_ROWS) * kv_len:
        return {"key_indices": indices}, None
    listed = indices.new_zeros((batch, indices.shape[1], q_len, kv_len + 1), dtype=torch.bool)
    listed, sharing = listed.scatter_(3, indices.long() + 1, True)[..., 1:], heads // indices.shape[1]
    if sharing == heads:  # so that all heads share the mask's blocks
        return {}, lambda b, h, q_idx, kv_idx: listed[b, 0, q_idx, kv_idx]
    return {}, lambda b, h, q_idx, kv_idx: listed[b, h // sharing, q_idx, kv_idx]


def for_blocks(blocks: Blocks, q_len: int, kv_len: int) -> tuple[dict[str, Any], MaskMod]:
    """Likewise, with both. The mask is causal, and hides the padding."""
    counts, columns = blocks.counts, blocks.counts.shape[1] - 1
    unfilled = -counts[:, :1]
    places = (torch.arange(kv_len, device=counts.device) + unfilled).clamp(max=columns - 1)
    real, first_query = counts.diff().gather(1, places) > 0, (columns - q_len - unfilled)[:, 0]
    keywords = {"key_indices": blocks.indices, "key_block_size": blocks.size}
    return keywords, lambda b, h, q_idx, kv_idx: (kv_idx <= q_idx + first_query[b]) & real[b, kv_idx]


def over_all_keys(weights: Tensor, kv_len: int, key_indices: Tensor, key_block_size: int = 1) -> Tensor:
    """From weights that follow the lists."""
    kv, _ = keys_at(key_indices, torch.arange(weights.shape[3], device=weights.device), key_block_size, kv_len)
    kv = kv.repeat_interleave(weights.shape[1] // kv.shape[1], 1)
    return weights.new_zeros((*weights.shape[:3], kv_len)).scatter_add_(3, kv, weights)
