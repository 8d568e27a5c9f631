"""Programmable attention: mods in plain PyTorch, compiled into fused forward and backward kernels."""

from flexattn import masks, mods, numerics, reference
from flexattn.attention import AuxOutput, AuxRequest, flex_attention, flex_attention_paged, flex_attention_varlen
from flexattn.errors import ModError, PerformanceWarning
from flexattn.explanation import Explanation, explain
from flexattn.familiar.flash import flash_attn_func, flash_attn_varlen_func
from flexattn.familiar.kvcache import flash_attn_with_kvcache
from flexattn.familiar.sdpa import scaled_dot_product_attention
from flexattn.mask_building import and_masks, create_block_mask, create_mask, create_varlen_block_mask, or_masks
from flexattn.merging import merge_attention
from flexattn.options import FlexKernelOptions
from flexattn.sparsity.block_mask import BlockMask, noop_mask
from flexattn.sparsity.varlen_mask import VarlenBlockMask
from flexattn.weights import attention_weights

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
    "flash_attn_varlen_func",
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
