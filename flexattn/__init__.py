"""Programmable attention: mods in plain PyTorch, compiled into fused forward and backward kernels."""

from flexattn import reference
from flexattn.attention import AuxOutput, AuxRequest, flex_attention
from flexattn.errors import ModError, PerformanceWarning
from flexattn.explanation import Explanation, explain
from flexattn.mask_building import and_masks, create_block_mask, create_mask, or_masks
from flexattn.options import FlexKernelOptions
from flexattn.sparsity.block_mask import BlockMask, noop_mask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "Explanation",
    "FlexKernelOptions",
    "ModError",
    "PerformanceWarning",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "explain",
    "flex_attention",
    "noop_mask",
    "or_masks",
    "reference",
]
