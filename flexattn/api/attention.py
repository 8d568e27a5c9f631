"""`flex_attention`, and its forms for a packed batch and a paged cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn.api import checks, jagged
from flexattn.api.preparation import AnyMask, Keywords, ScoreMod, prepare, prepare_paged, prepare_varlen
from flexattn.runtime.collectives import is_dtensor
from flexattn.runtime.options import FlexKernelOptions
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.varlen_mask import VarlenBlockMask

Tensor = torch.Tensor


class AuxRequest(NamedTuple):
    """Which statistics of each row `flex_attention` is to return."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """Each is (B, H, Lq) or (H, total_q), or None if it was not requested. Only `lse` is differentiable."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: AnyMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    key_indices: Tensor | None = None,
    key_block_size: int = 1,
) -> Any:
    """Attention with `softmax(score_mod(scale * q·k, b, h, q_idx, kv_idx))` over the visible pairs.

    Args:
        query: (B, H, Lq, D), with any strides. With `torch.jagged` lengths, the call is `flex_attention_varlen`'s.
            As a DTensor it may be sharded by batch, head or length, and the mods still see the whole.
        key: (B or 1, Hkv, Lk, D).
        value: (B or 1, Hkv, Lk, Dv).
        score_mod: Changes one score. Tensors that it reads get gradients.
        block_mask: Which pairs are visible. Hidden blocks cost nothing.
        scale: By default `1 / sqrt(D)`.
        enable_gqa: Allows H to be a multiple of Hkv.
        return_lse: Return `(output, lse)`.
        kernel_options: See `FlexKernelOptions`.
        return_aux: Return `(output, AuxOutput)`.
        mask_mod: In place of `block_mask`: builds the mask for this call.
        align: With "bottom_right" the mods see `q_idx + Lk - Lq`. By default the mask's, or else "top_left".
        sink: (H,). Adds `exp(sink[h])` to the softmax's denominator, and gets a gradient.
        dropout_p: The chance that a weight is dropped, after the softmax. It follows PyTorch's generator.
        deterministic: Bitwise repeatable gradients. By default as `torch.use_deterministic_algorithms` says.
        batch_invariant: A row's output and lse depend, to the last bit, only on its own sequence and the mods. So
            decoding, chunked prefill and a paged cache give what the training forward gives. Not with dropout.
        key_indices: (B, Hkv or 1, Lq, K), int32 or int64: the keys that each query sees, in any order. -1 is none, and
            a key that is listed twice counts twice. `mask_mod` hides further. Not with `block_mask`.
        key_block_size: Entry `j` of `key_indices` then names keys `j * n` to `j * n + n - 1`, cut at the length.

    Returns:
        The output, (B, H, Lq, Dv). A row that sees no key is 0, and its lse is -inf, or the sink.
    """
    modes = (dropout_p, deterministic, batch_invariant, key_indices, key_block_size)
    keywords = Keywords(score_mod, block_mask, scale, enable_gqa, kernel_options, mask_mod, align, sink, *modes)
    body, tensors = prepare(query, key, value, keywords)
    with_statistics = return_lse or return_aux is not None
    if type(query) is Tensor:
        return _requested(body.attend(tensors, with_statistics), return_lse, return_aux)
    if is_dtensor(query):
        from flexattn.distributed.sharded import attend_sharded  # some builds of PyTorch cannot import it

        wanted = return_aux or AuxRequest(lse=return_lse)
        return _requested(attend_sharded(body, tensors, (True, wanted.lse, wanted.max_scores)), return_lse, return_aux)
    results = body.attend(tensors, with_statistics)
    if query.is_nested:
        results = [jagged.like_query(result, query) for result in results]
    return _requested(results, return_lse, return_aux)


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
    score_mod: ScoreMod | None = None,
    block_mask: VarlenBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool | None = None,
    batch_invariant: bool = False,
    key_indices: Tensor | None = None,
    key_block_size: int = 1,
) -> Any:
    """`flex_attention` for each sequence of a packed batch. `b` is the sequence, and positions start at 0 in it.

    Args:
        query: (total_q, H, D), with any strides.
        key: (total_k, Hkv, D).
        value: (total_k, Hkv, Dv).
        cu_seqlens_q: (sequences + 1,), on the query's device. Its differences are the numbers of queries.
        cu_seqlens_k: Likewise, of keys.
        max_seqlen_q: A hint that the kernels do not need.
        max_seqlen_k: Likewise.
        cu_seqlens_q_padded: Where each sequence's queries start, if padding follows them.
        cu_seqlens_k_padded: Likewise, its keys.
        block_mask: From `create_varlen_block_mask`.
        key_indices: (total_q, Hkv or 1, K), by position in the query's own sequence.

    The other keywords are `flex_attention`'s.

    Returns:
        The output, (total_q, H, Dv); lse is (H, total_q). A row that is padding or sees no key is 0, and its lse -inf.
    """
    offsets = Offsets(cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded)
    modes = (dropout_p, deterministic, batch_invariant, key_indices, key_block_size)
    keywords = Keywords(score_mod, block_mask, scale, enable_gqa, kernel_options, mask_mod, align, sink, *modes)
    body, tensors = prepare_varlen(query, key, value, offsets, keywords)
    results = body.attend(tensors, return_lse or return_aux is not None)
    return _requested(results, return_lse, return_aux, packed=True)


def flex_attention_paged(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    page_table: Tensor,
    kv_lens: Tensor,
    *,
    cu_seqlens_q: Tensor | None = None,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    align: str = "bottom_right",
    sink: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    batch_invariant: bool = False,
    key_indices: Tensor | None = None,
    key_block_size: int = 1,
    out: Tensor | None = None,
) -> Any:
    """`flex_attention` over a paged cache, for inference. `b` is the sequence, and the mods see positions in it.

    Args:
        query: (B, H, Lq, D), or with `cu_seqlens_q` (total_q, H, D).
        key_cache: (pages, page size, Hkv, D), with any strides and any page size.
        value_cache: (pages, page size, Hkv, Dv). Either cache may be `torch.float8_e4m3fn`.
        page_table: (B, most pages): each sequence's pages in order. Entries beyond its length are not read.
        kv_lens: (B,): each sequence's keys, those of the queries included.
        cu_seqlens_q: (B + 1,). Its differences are the numbers of queries.
        align: By default the queries are their sequence's last tokens.
        k_scale: Multiplies the keys. A number, or a tensor of one element or of shape (Hkv,).
        v_scale: Likewise, the values.
        key_indices: (B, Hkv or 1, Lq, K), or with `cu_seqlens_q` (total_q, Hkv or 1, K), by position in the sequence.
        out: Receives the output, and is returned. It has the output's shape and dtype, and any strides.

    The other keywords are `flex_attention`'s.

    Returns:
        The output, shaped as `flex_attention`'s, or with `cu_seqlens_q` as `flex_attention_varlen`'s.
    """
    caches, scales = (key_cache, value_cache), (k_scale, v_scale)
    modes = (0, None, batch_invariant, key_indices, key_block_size)
    keywords = Keywords(score_mod, None, scale, enable_gqa, kernel_options, mask_mod, align, sink, *modes)
    body, tensors = prepare_paged(query, caches, page_table, kv_lens, cu_seqlens_q, scales, keywords)
    packed = cu_seqlens_q is not None
    if out is None:
        return _requested(body.attend(tensors, return_lse), return_lse, None, packed)
    checks.check_out(out, tensors[0], (*query.shape[:-1], value_cache.shape[3]))
    results = body.attend_into(out.unsqueeze(0).transpose(1, 2) if packed else out, tensors, return_lse)
    return (out, results[1].squeeze(0) if packed else results[1]) if return_lse else out


def _requested(results: Sequence[Tensor], return_lse: bool, return_aux: AuxRequest | None, packed: bool = False) -> Any:
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux were both given; use return_aux=AuxRequest(lse=True) alone")
    out = results[0].transpose(1, 2).squeeze(0) if packed else results[0]
    if not return_lse and return_aux is None:
        return out
    lse, max_scores = (results[1].squeeze(0), results[2].squeeze(0)) if packed else (results[1], results[2])
    if return_aux is None:
        return out, lse
    return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_aux.max_scores else None)
