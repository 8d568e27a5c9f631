"""`flex_attention` and `flex_attention_varlen`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn import jagged
from flexattn.higher_order_op import run_mods
from flexattn.options import FlexKernelOptions
from flexattn.preparation import AnyMask, ScoreMod, prepare, prepare_varlen
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.storage import MaskMod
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
    deterministic: bool | None = None,
) -> Any:
    """Attention with `softmax(score_mod(scale * q·k, b, h, q_idx, kv_idx))` over the visible pairs.

    Args:
        query: (B, H, Lq, D), with any strides. With `torch.jagged` lengths, the call is `flex_attention_varlen`'s.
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
        deterministic: Bitwise repeatable gradients. By default as `torch.use_deterministic_algorithms` says.

    Returns:
        The output, (B, H, Lq, Dv). A row that sees no key is 0, and its lse is -inf.
    """
    _check_requests(return_lse, return_aux)
    masking = {"block_mask": block_mask, "mask_mod": mask_mod, "align": align}
    scoring = {"score_mod": score_mod, "scale": scale, "enable_gqa": enable_gqa}
    running = {"kernel_options": kernel_options, "deterministic": deterministic}
    body, tensors = prepare(query, key, value, **masking, **scoring, **running)
    results = run_mods(body, *tensors)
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
    deterministic: bool | None = None,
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

    The other keywords are `flex_attention`'s.

    Returns:
        The output, (total_q, H, Dv); lse is (H, total_q). A row that is padding or sees no key is 0, and its lse -inf.
    """
    _check_requests(return_lse, return_aux)
    offsets = Offsets(cu_seqlens_q, cu_seqlens_k, cu_seqlens_q_padded, cu_seqlens_k_padded)
    masking = {"block_mask": block_mask, "mask_mod": mask_mod, "align": align}
    scoring = {"score_mod": score_mod, "scale": scale, "enable_gqa": enable_gqa}
    running = {"kernel_options": kernel_options, "deterministic": deterministic}
    body, tensors = prepare_varlen(query, key, value, offsets, **masking, **scoring, **running)
    out, lse, max_scores = run_mods(body, *tensors)
    return _requested((out.transpose(1, 2).squeeze(0), lse.squeeze(0), max_scores.squeeze(0)), return_lse, return_aux)


def _check_requests(return_lse: bool, return_aux: AuxRequest | None) -> None:
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux were both given; use return_aux=AuxRequest(lse=True) alone")


def _requested(results: Sequence[Tensor], return_lse: bool, return_aux: AuxRequest | None) -> Any:
    out, lse, max_scores = results
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_aux.max_scores else None)
    return (out, lse) if return_lse else out
