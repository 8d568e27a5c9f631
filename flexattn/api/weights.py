"""`attention_weights`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.api import checks
from flexattn.api.preparation import AnyMask, AttentionBody, Keywords, ScoreMod, prepare, prepare_varlen
from flexattn.runtime import options, tangents
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.offsets import Offsets
from flexattn.tracing.higher_order_op import Body, run_mods
from flexattn.tracing.markers import Stage

Tensor = torch.Tensor
Chosen = int | slice | Sequence[int] | Tensor | None


class _WeightsBody(Body):
    def __init__(self, attention: AttentionBody, heads: Tensor, rows: Tensor) -> None:
        self.attention, self.heads, self.rows = attention, heads, rows

    def run(self, stage: Stage, *tensors: Tensor) -> Any:
        query, key = tensors
        return stage.weigh(self.heads, self.rows, *self.attention.arguments(stage, query, key, key))


def attention_weights(
    query: Tensor,
    key: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: AnyMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    heads: Chosen = None,
    rows: Chosen = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    key_indices: Tensor | None = None,
    key_block_size: int = 1,
    sum_heads: bool = False,
) -> Tensor:
    """The weights that `flex_attention` gives the values, for looking at or as a target. They have no gradient.

    Args:
        heads: The query heads to return: an int, a slice, or a sequence or tensor of ints. By default all.
        rows: Likewise, the queries. In a packed batch they count through all sequences.
        sum_heads: Adds up the query heads of each key head. `heads` then picks key heads.

    The other arguments are `flex_attention`'s, or with offsets `flex_attention_varlen`'s.

    Returns:
        (B, heads, rows, Lk), or packed (heads, rows, total_k), in lse's dtype. Hidden pairs are 0. With
        `key_indices` the last dimension follows the list, and is `K * key_block_size` wide.
    """
    for name, tensor in (("query", query), ("key", key)):
        if not isinstance(tensor, Tensor) or tensor.is_nested:
            raise TypeError(f"{name} must be a dense tensor; of a nested one, pass the values and the offsets")
    checks.refuse_dtensors("attention_weights", query, key)
    if torch_private.in_forward_mode() and not torch.compiler.is_dynamo_compiling():
        tangents.refuse(tangents.OF_WEIGHTS, query, key, sink)
    sink = sink.detach() if isinstance(sink, Tensor) else sink
    keywords = Keywords(score_mod, block_mask, scale, enable_gqa, None, mask_mod, align, sink)
    keywords = keywords._replace(key_indices=key_indices, key_block_size=key_block_size)
    query, key = query.detach(), key.detach()
    offsets: list[Any] = [cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded]
    packed = any(tensor is not None for tensor in offsets)
    if packed:
        body, (query, key, _) = prepare_varlen(query, key, key, Offsets(*offsets), keywords)
    else:
        body, (query, key, _) = prepare(query, key, key, keywords)
    count = (key if sum_heads else query).shape[1]
    own_heads, own_rows = _indices("heads", heads, count, query), _indices("rows", rows, query.shape[2], query)
    tangents.refuse_in_dynamo()
    if key_indices is not None:  # the heads that share a list are one tile
        if sum_heads:
            body.request = body.request._replace(options=f"{body.request.options} {options.SUMS_HEADS}")
        weights = run_mods(_WeightsBody(body, _indices("heads", None, count, query), own_rows), query, key)
        weights = weights if heads is None else weights[:, own_heads]
    elif sum_heads:
        group = query.shape[1] // max(count, 1)
        members = own_heads[:, None] * group + torch.arange(group, device=query.device)
        weights = (
            run_mods(_WeightsBody(body, members.flatten(), own_rows), query, key).unflatten(1, members.shape).sum(2)
        )
    else:
        weights = run_mods(_WeightsBody(body, own_heads, own_rows), query, key)
    return weights.squeeze(0) if packed else weights


def _indices(name: str, chosen: Chosen, size: int, query: Tensor) -> Tensor:
    """They may still be negative, or out of range."""
    if chosen is None or isinstance(chosen, slice):
        return torch.arange(size, device=query.device)[chosen or slice(None)]
    if not isinstance(chosen, Tensor):
        numbers: Any = chosen if isinstance(chosen, (list, tuple, range)) else [chosen]
        return torch.tensor([operator.index(n) for n in numbers], dtype=torch.int64, device=query.device)
    if chosen.dtype not in (torch.int32, torch.int64) or chosen.ndim > 1:
        raise ValueError(f"{name} is {chosen.dtype} {tuple(chosen.shape)}, but must be a vector of int32 or int64")
    return chosen.to(query.device, torch.int64).reshape(-1)
