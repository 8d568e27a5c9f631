"""`flash_attn_func` and `flash_attn_varlen_func`."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import mods
from flexattn.adapters.combining import all_of, in_turn
from flexattn.api import checks
from flexattn.api.attention import flex_attention, flex_attention_paged, flex_attention_varlen
from flexattn.api.preparation import ScoreMod
from flexattn.sparsity import offsets
from flexattn.sparsity.base_mask import MaskMod

TOKENS_BEFORE_HEADS = ("batch", "length", "heads", "head dim")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """flash-attn 2's function, with mods. The queries are the last tokens: mods see `q_idx + Lk - Lq`.

    Args:
        q: (B, Lq, H, D).
        k: (B, Lk, Hkv, D), where H is a multiple of Hkv.
        v: (B, Lk, Hkv, Dv).
        dropout_p: The chance that a weight is dropped.
        softmax_scale: By default `1 / sqrt(D)`.
        causal: A query sees no later key.
        window_size: How many earlier and later keys a query sees. A negative number is any.
        softcap: If positive, the score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: (H,) or (B, H). After the cap, each position of distance takes the slope off the score.
        deterministic: Bitwise repeatable gradients.
        return_attn_probs: Return `(output, lse, an empty tensor)`. Not with dropout.
        score_mod: Changes the score after the cap and ALiBi.
        mask_mod: Hides further pairs.
    """
    checks.check_tensors(q, k, v, TOKENS_BEFORE_HEADS)
    _check_probs(return_attn_probs, dropout_p)
    keywords = flex_keywords(q, len(q), softmax_scale, causal, window_size, softcap, alibi_slopes, score_mod, mask_mod)
    heads_first = (q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
    with own_precision(q, k, v):
        out, lse = flex_attention(*heads_first, dropout_p=dropout_p, deterministic=deterministic or None, **keywords)
    return _returned(out.transpose(1, 2), lse, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
) -> Any:
    """`flash_attn_func` for each sequence of a packed batch.

    Args:
        q: (total_q, H, D).
        k: (total_k, Hkv, D), or with `block_table` (pages, page size, Hkv, D).
        v: Likewise, with Dv.
        cu_seqlens_q: (B + 1,). Its differences are the numbers of queries.
        cu_seqlens_k: Likewise, of keys.
        max_seqlen_q: A hint that the kernels do not need.
        max_seqlen_k: Likewise.
        block_table: (B, most pages): each sequence's pages. For inference, without dropout.

    The other arguments are `flash_attn_func`'s.
    """
    if block_table is None:
        checks.check_tensors(q, k, v, ("tokens", "heads", "head dim"))
    else:
        checks.check_paged_tensors(q, k, v, packed=True)
    offsets.check_shapes(offsets.Offsets(cu_seqlens_q, cu_seqlens_k), q.device)
    _check_probs(return_attn_probs, dropout_p)
    batch = len(cu_seqlens_q) - 1
    keywords = flex_keywords(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes, score_mod, mask_mod)
    if block_table is None:
        keywords |= {"dropout_p": dropout_p, "deterministic": deterministic or None}
        with own_precision(q, k, v):
            out, lse = flex_attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, **keywords)
    elif dropout_p:
        raise ValueError(f"dropout_p is {dropout_p}, but a call with block_table is for inference and has no dropout")
    else:
        cache = (k, v, block_table, cu_seqlens_k.diff())
        with own_precision(q, k, v):
            out, lse = flex_attention_paged(q, *cache, cu_seqlens_q=cu_seqlens_q, **keywords)
    return _returned(out, lse, return_attn_probs)


def own_precision(q: Tensor, k: Tensor, v: Tensor) -> contextlib.AbstractContextManager[Any]:
    """flash-attn ignores autocast. That still casts the inputs which flash-attn would refuse."""
    kind = q.device.type
    if kind != "meta" and torch.is_autocast_enabled(kind) and q.itemsize == 2 and q.dtype == k.dtype == v.dtype:
        if q.dtype != torch.get_autocast_dtype(kind):
            return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def flex_keywords(
    q: Tensor,
    batch: int,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    score_mod: ScoreMod | None,
    mask_mod: MaskMod | None,
) -> dict[str, Any]:
    if softcap != softcap:
        raise ValueError("softcap is nan, but must be positive, or 0 for none")
    cap = mods.soft_cap(softcap) if softcap > 0 else None
    alibi = None if alibi_slopes is None else _alibi(alibi_slopes, batch, q.shape[-2])
    both = {"score_mod": in_turn([cap, alibi, score_mod]), "mask_mod": all_of([_window(causal, window_size), mask_mod])}
    return {**both, "scale": softmax_scale, "enable_gqa": True, "align": "bottom_right", "return_lse": True}


def _window(causal: bool, window_size: Sequence[int]) -> MaskMod | None:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size is {window_size!r}, but must be (earlier keys, later keys), with -1 for any")
    # No two positions are further apart, and a larger number would wrap in int32.
    before, after = min(window_size[0], 2**30), 0 if causal else min(window_size[1], 2**30)
    if before < 0:
        return None if after < 0 else lambda b, h, q_idx, kv_idx: kv_idx - q_idx <= after
    if after < 0:
        return lambda b, h, q_idx, kv_idx: q_idx - kv_idx <= before
    return lambda b, h, q_idx, kv_idx: (q_idx - kv_idx <= before) & (kv_idx - q_idx <= after)


def _alibi(slopes: Tensor, batch: int, heads: int) -> ScoreMod:
    if not isinstance(slopes, Tensor):
        raise TypeError(f"alibi_slopes must be a tensor, not a {type(slopes).__name__}")
    if slopes.shape == (heads,):
        return mods.alibi(slopes)
    if slopes.shape != (batch, heads):
        raise ValueError(f"alibi_slopes is {tuple(slopes.shape)}, but must be {(heads,)} or {(batch, heads)}")
    return lambda score, b, h, q_idx, kv_idx: score - slopes[b, h].to(score.dtype) * (q_idx - kv_idx).abs()


def _check_probs(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p:
        raise ValueError(
            "return_attn_probs with dropout asks for the dropped weights, which flexattn never stores; "
            "flexattn.attention_weights gives the weights before dropout"
        )


def _returned(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    out = out.contiguous()  # as callers may view it; this copies only if q has its heads before its tokens in memory
    return (out, lse, out.new_empty(0)) if return_attn_probs else out
