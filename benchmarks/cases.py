"""The eight kernel cases, with their mods written as a user would write them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

DOCUMENT_LENGTHS = (5000, 317, 2900, 8191, 1200, 45, 4100, 700, 6000, 1515, 2800)


@dataclasses.dataclass(frozen=True)
class Case:
    shape: tuple[int, int, int, int]
    mask_mod: Callable[..., Any] | None = None
    score_mod: Callable[..., Any] | None = None

    @property
    def suits_sdpa(self) -> bool:
        return self.score_mod is None and self.mask_mod in (None, causal)


def causal(b: torch.Tensor, h: torch.Tensor, q: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    return q >= kv


def make_cases(device: str) -> dict[str, Case]:
    lengths = torch.tensor(DOCUMENT_LENGTHS)
    document = torch.repeat_interleave(torch.arange(len(lengths), dtype=torch.int32), lengths).to(device)
    slope = torch.exp2(-torch.arange(1, 17, device=device) / 2)
    return {
        "full-8k": Case((2, 16, 8192, 128)),
        "causal-8k": Case((2, 16, 8192, 128), causal),
        "causal-2k": Case((8, 16, 2048, 128), causal),
        "causal-8k-d64": Case((2, 32, 8192, 64), causal),
        "window-16k": Case((1, 16, 16384, 128), lambda b, h, q, kv: (q >= kv) & (q - kv <= 1024)),
        "docs-32k": Case((1, 16, 32768, 128), lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])),
        "alibi-8k": Case((2, 16, 8192, 128), causal, lambda s, b, h, q, kv: s + slope[h] * (kv - q)),
        "softcap-8k": Case((2, 16, 8192, 128), causal, lambda s, b, h, q, kv: 30 * torch.tanh(s / 30)),
    }
