"""The kernel cases, with their mods written as a user would write them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from flexattn import masks

DOCUMENT_LENGTHS = (5000, 317, 2900, 8191, 1200, 45, 4100, 700, 6000, 1515, 2800)


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]  # the query's
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None
    kv_heads: int | None = None  # these three are the query's by default
    kv_len: int | None = None
    value_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    tokens_first: bool = False  # the tensors are views of (B, L, H, D)
    mask_reads_batch: bool = False
    flash_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # the mods, as FlashAttention takes them
    documents: tuple[int, ...] = ()  # likewise: the lengths of a packed batch
    window: int | None = None  # likewise: how far back a query sees

    @property
    def shapes(self) -> list[tuple[int, int, int, int]]:
        """Of q, k, v and the output."""
        batch, heads, q_len, dim = self.shape
        keys, value_dim = (batch, self.kv_heads or heads, self.kv_len or q_len), self.value_dim or dim
        return [self.shape, (*keys, dim), (*keys, value_dim), (batch, heads, q_len, value_dim)]

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.shape[1] // self.shapes[1][1]

    @property
    def suits_sdpa(self) -> bool:
        return self.score_mod is None and self.mask_mod in (None, causal)


def causal(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    return q >= kv


def make_cases(device: str) -> dict[str, Case]:
    """The eight that the kernels are tuned on."""
    lengths = torch.tensor(DOCUMENT_LENGTHS)
    document = torch.repeat_interleave(torch.arange(len(lengths), dtype=torch.int32), lengths).to(device)
    slope = torch.exp2(-torch.arange(1, 17, device=device) / 2)
    window = lambda b, h, q, kv: (q >= kv) & (q - kv <= 1024)
    in_document = lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])
    soft_cap = lambda s, b, h, q, kv: 30 * torch.tanh(s / 30)
    return {
        "full-8k": Case((2, 16, 8192, 128)),
        "causal-8k": Case((2, 16, 8192, 128), causal),
        "causal-2k": Case((8, 16, 2048, 128), causal),
        "causal-8k-d64": Case((2, 32, 8192, 64), causal),
        "window-16k": Case((1, 16, 16384, 128), window, window=1024),
        "docs-32k": Case((1, 16, 32768, 128), in_document, documents=DOCUMENT_LENGTHS),
        "alibi-8k": Case((2, 16, 8192, 128), causal, lambda s, b, h, q, kv: s + slope[h] * (kv - q)),
        "softcap-8k": Case((2, 16, 8192, 128), causal, soft_cap, flash_options={"softcap": 30.0}),
    }


def make_further_cases(device: str) -> dict[str, Case]:
    """These show whether a gain is general."""
    prefixes = torch.tensor([700, 3000], dtype=torch.int32, device=device)
    return {
        "gqa-32-on-8": Case((1, 32, 8192, 128), causal, kv_heads=8),
        "gqa-16-on-1": Case((2, 16, 8192, 128), causal, kv_heads=1),
        "causal-512": Case((32, 16, 512, 128), causal),
        "causal-1000": Case((16, 16, 1000, 128), causal),
        "causal-65537": Case((1, 4, 65537, 128), causal),
        "cross": Case((4, 16, 4096, 128), kv_len=1500),
        "float16": Case((2, 16, 8192, 128), causal, dtype=torch.float16),
        "tokens-first": Case((2, 16, 8192, 128), causal, tokens_first=True),
        "prefix-lm": Case((2, 16, 8192, 128), masks.prefix_lm(prefixes), mask_reads_batch=True),
        "neighbourhood": Case((1, 16, 16384, 128), masks.neighbourhood((128, 128), 13)),
        "d96": Case((2, 16, 8192, 96), causal),
        "d192-v128": Case((2, 16, 8192, 192), causal, value_dim=128),
        "d256": Case((2, 8, 8192, 256), causal),
    }
