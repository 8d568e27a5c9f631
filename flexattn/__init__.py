"""Programmable attention: mods in plain PyTorch, compiled into fused forward and backward kernels."""

from flexattn import masks, mods, numerics, reference, torch_private
from flexattn.adapters.flash import flash_attn_func, flash_attn_varlen_func
from flexattn.adapters.flash_packed import (
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from flexattn.adapters.kvcache import flash_attn_with_kvcache
from flexattn.adapters.sdpa import scaled_dot_product_attention
from flexattn.api.attention import AuxOutput, AuxRequest, flex_attention, flex_attention_paged, flex_attention_varlen
from flexattn.api.explanation import Explanation, explain
from flexattn.api.mask_building import and_masks, create_block_mask, create_mask, create_varlen_block_mask, or_masks
from flexattn.api.merging import merge_attention
from flexattn.api.weights import attention_weights
from flexattn.errors import ModError, PerformanceWarning
from flexattn.runtime.options import FlexKernelOptions
from flexattn.sparsity.block_mask import BlockMask, noop_mask
from flexattn.sparsity.varlen_mask import VarlenBlockMask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Explanation",
    "FlexKernelOptions",
    "ModError",
    "PerformanceWarning",
    "VarlenBlockMask",
    "and_masks",
    "attention_weights",
    "create_block_mask",
    "create_mask",
    "create_varlen_block_mask",
    "explain",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "flex_attention_paged",
    "flex_attention_varlen",
    "masks",
    "merge_attention",
    "mods",
    "noop_mask",
    "numerics",
    "or_masks",
    "reference",
    "scaled_dot_product_attention",
]


def __getattr__(name: str) -> object:
    """So that an import line which takes private names from PyTorch's flex works here too."""
    return torch_private.of_pytorchs_flex(name)
