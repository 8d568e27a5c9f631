"""Dense attention, to judge the kernels by.

It shares no code with tracing, lowering or the kernels: the user's mods run under `torch.vmap`, and autograd gives the
gradients, to any order. It holds the whole score matrix.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

__all__ = ["flex_attention", "flex_attention_paged", "flex_attention_varlen", "visible_pairs"]

Tensor = torch.Tensor


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    *,
    mask_mod: Callable[..., Tensor] | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
    kept: Tensor | None = None,
    key_indices: Tensor | None = None,
    key_block_size: int = 1,
    dtype: torch.dtype = torch.float64,
) -> Any:
    """What `flexattn.flex_attention` should return, computed and returned in `dtype`.

    `kept`, a bool for each pair, is dropout's draw. Without it the reference makes one of its own.
    """
    query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    if (real := _real_keys(block_mask, key.shape[2])) is not None:
        key, value = key.where(real[:, None], 0), value.where(real[:, None], 0)
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for tensor in (key, value))
    scores = query @ key.mT * (query.shape[3] ** -0.5 if scale is None else scale)
    align = align or getattr(block_mask, "align", None)
    if key_indices is None:
        visible = visible_pairs(scores.shape, scores.device, block_mask, mask_mod=mask_mod, align=align)
    else:
        counts = _times_listed(key_indices, key_block_size, scores.shape).to(dtype)
        visible = counts > 0 if mask_mod is None else _shown(counts > 0, counts > 0, mask_mod, align)
    if score_mod is not None:
        scores = modified_scores(scores, visible, score_mod, align)
    if sink is not None:  # one more key, whose value is 0
        scores = torch.cat([scores, sink.to(dtype)[:, None, None].expand(*scores.shape[:3], 1)], -1)
        visible = torch.nn.functional.pad(visible, (0, 1), value=True)
    visible = visible & (scores != -torch.inf)
    empty = ~visible.any(-1, keepdim=True)
    scores = scores.masked_fill(~visible, -torch.inf).masked_fill(empty, 0)
    # Beside a huge score lse loses the number of its terms, and logsumexp's gradient would then count each in full.
    top = scores.detach().logsumexp(-1).nan_to_num(0, 0, 0)
    weights, lse = scores.softmax(-1), top + (scores - top[..., None]).logsumexp(-1)
    if key_indices is not None:  # added to a huge score, the count's logarithm would be lost
        weights = weights * torch.nn.functional.pad(counts, (0, int(sink is not None)), value=1)
        total = weights.sum(-1).masked_fill(empty[..., 0], 1)
        weights, lse = weights / total[..., None], lse + total.log()
    weights = weights.masked_fill(empty, 0)[..., : key.shape[2]]
    if dropout_p:
        weights = weights * (torch.rand_like(weights) >= dropout_p if kept is None else kept) / (1 - dropout_p)
    out = weights @ value
    return (out, lse.masked_fill(empty[..., 0], -torch.inf)) if return_lse else out


def flex_attention_varlen(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    *,
    cu_seqlens_q_padded: Tensor | None = None,
    cu_seqlens_k_padded: Tensor | None = None,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: Any = None,
    mask_mod: Callable[..., Tensor] | None = None,
    return_lse: bool = False,
    kept: Tensor | None = None,
    key_indices: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
    **keywords: Any,
) -> Any:
    """What `flexattn.flex_attention_varlen` should return, a sequence at a time. `kept` is (H, total_q, total_k)."""
    out = query.new_zeros((*query.shape[:2], value.shape[2]), dtype=dtype)
    lse = query.new_full((query.shape[1], query.shape[0]), -torch.inf, dtype=dtype)
    sides = (_rows(cu_seqlens_q, cu_seqlens_q_padded), _rows(cu_seqlens_k, cu_seqlens_k_padded))
    for b, (queries, keys) in enumerate(zip(*sides, strict=True)):
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (query[queries], key[keys], value[keys]))
        mods = {"score_mod": _in_sequence(score_mod, b), "mask_mod": _in_sequence(mask_mod, b)}
        keywords |= {**mods, "block_mask": None if block_mask is None else block_mask[b]}
        keywords["kept"] = None if kept is None else kept[:, queries, keys]
        keywords["key_indices"] = None if key_indices is None else key_indices[queries].transpose(0, 1)[None]
        own_out, own_lse = flex_attention(q, k, v, return_lse=True, dtype=dtype, **keywords)
        out[queries], lse[:, queries] = own_out[0].transpose(0, 1), own_lse[0]
    return (out, lse) if return_lse else out


def flex_attention_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    align: str = "bottom_right",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    **keywords: Any,
) -> Any:
    """What `flexattn.flex_attention_paged` should return: the pages are copied into a packed batch."""
    owners = torch.repeat_interleave(kv_lens)
    cu_seqlens_k, page_size = torch.nn.functional.pad(kv_lens.cumsum(0), (1, 0)), key_cache.shape[1]
    positions = torch.arange(len(owners), device=owners.device) - cu_seqlens_k[owners]
    slots = (page_table[owners, positions // page_size], positions % page_size)
    key, value = _scaled(key_cache[slots], k_scale), _scaled(value_cache[slots], v_scale)
    if not (is_page := slots[0] >= 0).all():  # -1 is no page
        key, value, given = (
            key.where(is_page[:, None, None], 0),
            value.where(is_page[:, None, None], 0),
            keywords.get("mask_mod"),
        )
        keywords["mask_mod"] = lambda b, h, q, kv: is_page[cu_seqlens_k[b] + kv] & (given is None or given(b, h, q, kv))
    keywords |= {"cu_seqlens_k": cu_seqlens_k, "align": align, "return_lse": True}
    if cu_seqlens_q is not None:
        out, lse = flex_attention_varlen(query, key, value, cu_seqlens_q, **keywords)
    else:
        rows = (len(query), query.shape[2])
        tokens = query.transpose(1, 2).flatten(0, 1)
        if keywords.get("key_indices") is not None:
            keywords["key_indices"] = keywords["key_indices"].transpose(1, 2).flatten(0, 1)
        out, lse = flex_attention_varlen(tokens, key, value, torch.arange(rows[0] + 1) * rows[1], **keywords)
        out, lse = out.unflatten(0, rows).transpose(1, 2), lse.unflatten(1, rows).transpose(0, 1)
    return (out, lse) if return_lse else out


def _scaled(rows: Tensor, scale: Tensor | float | None) -> Tensor:
    return rows.double() * (scale.view(-1, 1) if isinstance(scale, Tensor) else 1 if scale is None else scale)


def _rows(cumulative: Tensor, padded: Tensor | None) -> list[slice]:
    starts = (cumulative if padded is None else padded)[:-1].tolist()
    return [slice(start, start + length) for start, length in zip(starts, cumulative.diff().tolist(), strict=True)]


def _in_sequence(mod: Callable[..., Tensor] | None, b: int) -> Callable[..., Tensor] | None:
    return None if mod is None else lambda *args: mod(*args[:-4], args[-4] + b, *args[-3:])


def visible_pairs(
    shape: Sequence[int],
    device: torch.device | str,
    block_mask: Any = None,
    *,
    mask_mod: Callable[..., Tensor] | None = None,
    align: str | None = None,
) -> Tensor:
    """A bool for each pair of a (B, H, Lq, Lk) score matrix."""
    if hasattr(block_mask, "_is_its_mod") and block_mask._is_its_mod():  # its blocks then play no part
        align, mask_mod, block_mask = align or block_mask.align, block_mask.mask_mod, None
    if block_mask is None:
        undecided = torch.full(tuple(shape), mask_mod is not None, device=device)
        visible = ~undecided
    else:
        align, mask_mod = align or getattr(block_mask, "align", None), block_mask.mask_mod
        lists = block_mask.to_torch() if hasattr(block_mask, "to_torch") else block_mask
        undecided = _listed_pairs(lists.kv_num_blocks, lists.kv_indices, lists.BLOCK_SIZE, shape)
        visible = torch.zeros_like(undecided)
        if lists.full_kv_indices is not None:
            visible = _listed_pairs(lists.full_kv_num_blocks, lists.full_kv_indices, lists.BLOCK_SIZE, shape)
        if (real := _real_keys(block_mask, shape[3])) is not None:
            undecided, visible = undecided & real, visible & real
    return visible if mask_mod is None else _shown(undecided & ~visible, visible, mask_mod, align)


def _shown(undecided: Tensor, visible: Tensor, mask_mod: Callable[..., Tensor], align: str | None) -> Tensor:
    where = undecided.nonzero(as_tuple=True)
    return visible.index_put(where, _on_pairs(mask_mod, _indices(where, visible.shape, align)).bool())


def _times_listed(key_indices: Tensor, block_size: int, shape: Sequence[int]) -> Tensor:
    """For each pair of a score matrix."""
    blocks = torch.arange(shape[3], device=key_indices.device) // block_size
    counts = key_indices.new_zeros((*key_indices.shape[:3], -(-shape[3] // block_size) + 1))  # -1 counts in the first
    counts = counts.scatter_add(3, key_indices.long() + 1, torch.ones_like(key_indices))[..., blocks + 1]
    return counts.repeat_interleave(shape[1] // key_indices.shape[1], 1)


def modified_scores(scores: Tensor, visible: Tensor, score_mod: Callable[..., Tensor], align: str | None) -> Tensor:
    """0 at hidden pairs. The mod does not run there, so nothing that it would do there can reach a gradient."""
    where = visible.nonzero(as_tuple=True)
    modified = _on_pairs(score_mod, [scores[where], *_indices(where, scores.shape, align)])
    return torch.zeros_like(scores).index_put(where, modified.to(scores.dtype)) + 0 * scores.sum()


def _real_keys(block_mask: Any, kv_len: int) -> Tensor | None:
    if (sizes := getattr(block_mask, "kv_block_sizes", None)) is None:
        return None
    keys, width = torch.arange(kv_len, device=sizes.device), block_mask.BLOCK_SIZE[1]
    return keys % width < sizes[keys // width]


def _listed_pairs(counts: Tensor, indices: Tensor, block_size: Sequence[int], shape: Sequence[int]) -> Tensor:
    device = indices.device
    row_of, column_of = (torch.arange(n, device=device) // size for n, size in zip(shape[2:], block_size, strict=True))
    in_use = torch.arange(indices.shape[-1], device=device) < counts[..., None]
    columns = torch.arange(-(-shape[3] // block_size[1]), device=device)
    listed = ((indices[..., None] == columns) & in_use[..., None]).any(-2)
    listed = listed[: shape[0]] if listed.ndim == 4 else listed  # a mask may be for a larger batch
    return listed[..., row_of, :][..., column_of].expand(*shape)


def _indices(where: Sequence[Tensor], shape: Sequence[int], align: str | None) -> list[Tensor]:
    b, h, q_idx, kv_idx = where
    return [b, h, q_idx + (shape[3] - shape[2] if align == "bottom_right" else 0), kv_idx]


def _on_pairs(mod: Callable[..., Any], columns: Sequence[Tensor]) -> Tensor:
    def one_pair(*arguments: Tensor) -> Tensor:
        result = mod(*arguments)
        return result.reshape(()) if isinstance(result, Tensor) else torch.tensor(result, device=arguments[0].device)

    if not len(columns[0]):
        return columns[0]
    with _Gathering():
        return torch.vmap(one_pair)(*columns)


class _Gathering(torch.overrides.TorchFunctionMode):
    """`vmap` cannot index with a 0-d tensor, so index with one of length 1. Elements outside a tensor read as 0."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        result, keys = args[0], list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        if not any(isinstance(key, Tensor) for key in keys):
            return func(*args)
        if Ellipsis in [key for key in keys if not isinstance(key, Tensor)]:
            gap = next(place for place, key in enumerate(keys) if key is Ellipsis)
            keys[gap : gap + 1] = [slice(None)] * (result.ndim + 1 - sum(key is not None for key in keys))
        result = result[tuple(slice(None) if isinstance(key, Tensor) else key for key in keys)]
        kept = [key for key in keys if not isinstance(key, int)]
        axes = [axis for axis, key in enumerate(kept) if isinstance(key, Tensor)]
        result = result.movedim(axes, list(range(len(axes))))
        indices = [kept[axis].unsqueeze(0) for axis in axes]
        inside = [(index >= -size) & (index < size) for index, size in zip(indices, result.shape, strict=False)]
        result = torch.ops.aten.index(result, [index * ok for index, ok in zip(indices, inside, strict=True)])
        rank = max(index.ndim for index in indices)
        for ok in inside:
            result = result.masked_fill(~ok.reshape(*ok.shape, *[1] * (result.ndim - rank)), 0)
        return result.squeeze(0)
