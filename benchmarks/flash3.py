"""FlashAttention-3's forward, from the third-party `fa3-fwd` wheel. It has no float16 and no windows."""

import importlib
import importlib.util

import torch

from benchmarks.cases import Case
from benchmarks.harness import Attention, offsets_of, on_packed

_MODULE = "fa3_fwd_interface"


def make_forward(case: Case, device: str) -> Attention | None:
    """None if it is not installed or cannot run the case. It is given views, tokens first."""
    suits = case.suits_sdpa or case.flash_options or case.documents
    if not suits or case.dtype != torch.bfloat16 or not importlib.util.find_spec(_MODULE):
        return None
    flash, options = importlib.import_module(_MODULE), {"causal": case.mask_mod is not None, **case.flash_options}
    if not case.documents:
        return lambda *qkv: flash.flash_attn_func(*(x.transpose(1, 2) for x in qkv), **options).transpose(1, 2)
    offsets = offsets_of(case.documents, device)
    layout = (offsets, offsets, max(case.documents), max(case.documents))
    return on_packed(lambda *qkv: flash.flash_attn_varlen_func(*qkv, *layout, **options))
