"""One attention call, as a backend receives it."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

import torch

from flexattn.tracing.program import Mods


@dataclasses.dataclass(frozen=True)
class Blocks:
    states: torch.Tensor  # uint8 (B or 1, H or 1, query blocks, key blocks): see `sparsity.states`
    size: tuple[int, int]
    plans: dict[Any, Any] | None = None  # where to keep work lists, if `states` can never change


@dataclasses.dataclass(frozen=True)
class Problem:
    """No dimension is 0."""

    query: torch.Tensor  # (B, H, Lq, D)
    key: torch.Tensor  # (B or 1, Hkv, Lk, D)
    value: torch.Tensor  # (B or 1, Hkv, Lk, Dv)
    mods: Mods
    scale: float | None  # positive; None when the query is scaled already
    blocks: Blocks | None
    shift: int  # what the alignment adds to q_idx
    tuning: Mapping[str, Any]  # the user's tile sizes and compiler options


@dataclasses.dataclass(frozen=True)
class Results:
    out: torch.Tensor  # (B, H, Lq, Dv), with Dv innermost
    lse: torch.Tensor  # (B, H, Lq), contiguous
    max_scores: torch.Tensor  # likewise


@dataclasses.dataclass(frozen=True)
class Gradients:
    """What the backward is given, and the buffers that it fills."""

    out: torch.Tensor
    lse: torch.Tensor
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None  # contiguous
    dq: torch.Tensor  # these three have the head dimension innermost
    dk: torch.Tensor
    dv: torch.Tensor
    captures: Mapping[int, torch.Tensor]  # by slot: contiguous, zeroed, of lse's dtype


class Backend(Protocol):
    def forward(self, problem: Problem, results: Results) -> None: ...

    def backward(self, problem: Problem, gradients: Gradients) -> None: ...
