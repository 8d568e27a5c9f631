"""One attention call, as a backend receives it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import torch

from flexattn.inductor.binding import Extent
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import real_keys
from flexattn.tracing.program import Mods


@dataclasses.dataclass(frozen=True)
class Blocks:
    states: torch.Tensor  # uint8 (B or 1, H or 1, query blocks, key blocks): see `sparsity.states`
    size: tuple[int, int]
    plans: dict[Any, Any] | None = None  # where to keep work lists, if `states` can never change
    key_counts: torch.Tensor | None = None  # (key blocks,): how many leading keys of each are real
    built_for: Sequence[torch.Tensor] = ()  # a packed mask's own offsets; `sparsity.offsets` gives its states' layout


@dataclasses.dataclass(frozen=True)
class Problem:
    """No dimension is 0. A packed batch has `offsets`, and is one batch entry that holds all its tokens."""

    query: torch.Tensor  # (B, H, Lq, D)
    key: torch.Tensor  # (B or 1, Hkv, Lk, D)
    value: torch.Tensor  # (B or 1, Hkv, Lk, Dv)
    mods: Mods
    scale: float | None  # positive; None when the query is scaled already
    blocks: Blocks | None
    bottom_right: bool
    tuning: Mapping[str, Any]  # the user's tile sizes and compiler options
    repeatable: bool  # the gradients must be, bit for bit
    offsets: Offsets | None = None
    sequence: int = 0  # the mods' `b`, for a sequence that was cut out of a packed batch

    @property
    def is_packed(self) -> bool:
        return self.offsets is not None

    @property
    def has_short_blocks(self) -> bool:
        return self.blocks is not None and self.blocks.key_counts is not None

    @property
    def shift(self) -> int:
        """What the alignment adds to q_idx in a dense batch."""
        return self.key.shape[2] - self.query.shape[2] if self.bottom_right else 0

    @property
    def extent(self) -> Extent:
        batch, heads, q_len, _ = self.query.shape
        batch = batch if self.offsets is None else self.offsets.sequences
        return Extent(batch, heads, q_len, self.key.shape[2], self.bottom_right, self.is_packed)

    def real_keys_and_values(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With zeros for the padding in short blocks, which takes a copy."""
        if self.blocks is None or self.blocks.key_counts is None:
            return self.key, self.value
        real = real_keys(self.blocks.key_counts, self.blocks.size[1], self.key.shape[2])[:, None]
        return self.key.where(real, 0), self.value.where(real, 0)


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
