"""flash-attn 2's functions for a query, key and value that share a tensor. The parts are read in place."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flexattn.adapters.flash import flash_attn_func, flash_attn_varlen_func


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func`, for `qkv` of shape (B, L, 3, H, D)."""
    return flash_attn_func(*_parts("qkv", qkv, ("batch", "length")), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_func`, for `kv` of shape (B, Lk, 2, Hkv, D)."""
    return flash_attn_func(q, *_parts("kv", kv, ("batch", "length")), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    """`flash_attn_varlen_func`, for `qkv` of shape (tokens, 3, H, D)."""
    q, k, v = _parts("qkv", qkv, ("tokens",))
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    """`flash_attn_varlen_func`, for `kv` of shape (total_k, 2, Hkv, D)."""
    return flash_attn_varlen_func(q, *_parts("kv", kv, ("tokens",)), *args, **kwargs)


def _parts(name: str, tensor: Tensor, leading: Sequence[str]) -> Any:
    """One for each letter of the name."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.ndim != len(leading) + 3 or tensor.shape[-3] != len(name):
        shape = f"({', '.join(leading)}, {len(name)}, heads, head dim)"
        raise ValueError(f"{name} must be {shape}, but its shape is {tuple(tensor.shape)}")
    return tensor.unbind(-3)
