"""One attention call, as a backend receives it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from flexattn import torch_private
from flexattn.compiler import binding, pair_tables
from flexattn.compiler.extent import Extent
from flexattn.compiler.ir import Node
from flexattn.compiler.target import Target, target_of
from flexattn.compiler.windows import Window
from flexattn.runtime.spec import Extras
from flexattn.runtime.steps import Steps
from flexattn.runtime.symbols import compares_freely, smaller
from flexattn.sparsity.chosen import ChosenKeys
from flexattn.sparsity.offsets import Offsets, real_queries
from flexattn.sparsity.states import count_blocks, real_keys
from flexattn.tracing.program import Mods

#: Below this log-sum, one key has all of a row's weight, as far as the kernels' float32 can tell.
SATURATED = 2.0**-19

#: From this batch size on, a bias that the batch shares is worth work of its own.
_LEAST_SHARING = 4

#: See `Problem._may_walk_batch`.
_WIDEST_WALKED, _LONGEST_UNLISTED = 128, 1024

#: A table of pairs has rows of a multiple of so many elements, which aligns them, and offsets of 32 bits.
_ROW_UNIT, _MOST_PAIRS = 16, 2**30


@dataclasses.dataclass(frozen=True)
class Blocks:
    states: torch.Tensor  # uint8 (B or 1, H or 1, query blocks, key blocks): see `sparsity.states`
    size: tuple[int, int]
    key_counts: torch.Tensor | None = None  # (key blocks,): how many leading keys of each are real
    built_for: Sequence[torch.Tensor] = ()  # a packed mask's own offsets; `sparsity.offsets` gives its states' layout
    is_built: bool = False  # from some mod, in a dense batch: neither lists nor a map
    follows_mod: bool = False  # they were built from the mod as it now is


class Tangents(NamedTuple):
    """Each has its primal's shape and dtype, and any strides."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    captures: Mapping[int, torch.Tensor]  # by slot, of those that have one
    sink: torch.Tensor | None  # if there is a sink


@dataclasses.dataclass(frozen=True)
class Problem:
    """No dimension is 0. A packed batch has `offsets`, and is one batch entry that holds all its tokens.

    In a paged cache each page is a batch entry of `key` and `value`, and `offsets` places only the queries. It has no
    `blocks`: its mask is the mod alone.

    Only the TORCH backend gets the tensors themselves. The others are planners: see `runtime.steps`.
    """

    steps: Steps
    query: torch.Tensor  # (B, H, Lq, D)
    key: torch.Tensor  # (B or 1, Hkv, Lk, D)
    value: torch.Tensor  # (B or 1, Hkv, Lk, Dv)
    mods: Mods
    scale: float | None  # positive; None when the query is scaled already
    blocks: Blocks | None
    window: Window | None  # if there is one, it says all that any `blocks` do
    block_size: tuple[int, int] | None  # of the blocks or the window; tiles follow it
    bottom_right: bool
    tuning: Mapping[str, Any]  # the user's tile sizes and compiler options
    repeatable: bool  # the gradients must be, bit for bit
    tf32: bool  # float32 products may round their inputs
    offsets: Offsets | None = None
    extras: Extras = dataclasses.field(default_factory=Extras)
    invariant: bool = False  # a row's results must not depend on the batch, the layout or the other rows
    chosen: ChosenKeys | None = None  # if they are, its mask is the mod alone too
    sequence: int = 0  # the mods' `b`, for a sequence that was cut out of a packed batch
    tangents: Tangents | None = None
    may_decode: bool = True  # as far as the user's options go
    backend: str | None = None  # that was chosen, for the kernels that HOPPER and TRITON share

    @property
    def target(self) -> Target:
        return target_of(self.steps.device)

    @property
    def is_paged(self) -> bool:
        return self.extras.page_table is not None

    @property
    def is_packed(self) -> bool:
        return self.offsets is not None

    @property
    def has_short_blocks(self) -> bool:
        return self.blocks is not None and self.blocks.key_counts is not None

    @property
    def extreme_score(self) -> float:
        """Beside a larger maximum, lse is rounded more coarsely than the results are."""
        return 1024.0 if self.query.element_size() == 2 else 64.0

    @property
    def shift(self) -> int:
        """What the alignment adds to q_idx in a dense batch."""
        return self.key.shape[2] - self.query.shape[2] if self.bottom_right else 0

    @property
    def extent(self) -> Extent:
        batch, heads, q_len, _ = self.query.shape
        batch = batch if self.offsets is None else self.offsets.sequences
        ragged = self.is_packed or self.is_paged
        sizes = (batch, heads, q_len, self.extras.key_room(self.key))
        return Extent(*sizes, self.bottom_right, ragged, self.is_paged, self.invariant, self.chosen is not None)

    @property
    def mask_varies_by_entry(self) -> bool:
        return self.blocks is not None and self.window is None and bool(self.blocks.states.shape[0] > 1)

    def chosen_for(self, b: int, queries: slice) -> ChosenKeys | None:
        """For some queries of one batch entry."""
        return self.chosen and self.chosen._replace(indices=self.chosen.indices[b, None, :, queries])

    def has_many_heads(self) -> bool:
        """Enough for each processor to get one. With fewer, short sequences are not worth compiling other tiles for."""
        return bool(self.query.shape[0] * self.query.shape[1] >= self.target.processors)

    def bound_mods(
        self, target: Target, gradients: Mapping[int, torch.Tensor] | None, prefetches: bool
    ) -> binding.CallMods:
        """As `binding.for_call` gives them. `tabulation` goes on to fill their tables."""
        given = (self.mods, target, self.query.dtype, self.extent, gradients)
        tangents = None if self.tangents is None else self.tangents.captures
        return binding.for_call(*given, self._may_walk_batch, self._new_pair_tables, prefetches, tangents)

    def _new_pair_tables(self, gathers: Sequence[Node]) -> list[torch.Tensor]:
        """One for each gather, or none. In float32 each must be no larger than the queries, so memory stays linear."""
        extent = self.extent
        if not compares_freely(*extent) and torch_private.compiling_a_package():  # it would not test these sizes
            return []
        if extent.packed or extent.chosen or extent.bottom_right or extent.batch < _LEAST_SHARING:
            return []
        sizes = {"h": extent.heads, "q": extent.q_len, "kv": count_blocks(extent.kv_len, _ROW_UNIT) * _ROW_UNIT}
        shapes = [[sizes[name] for name in pair_tables.indices_of(gather)] for gather in gathers]
        room = smaller(self.query.numel() * self.query.element_size() // 4, _MOST_PAIRS)
        if any(math.prod(shape) > room for shape in shapes):
            return []
        return [self.steps.new(shape, gather.dtype) for shape, gather in zip(shapes, gathers, strict=True)]

    def _may_walk_batch(self) -> bool:
        """Whether a pass of its own for a shared bias's gradient costs less than an atomic addition for each pair.

        It takes two more products. Where each batch entry has its own mask, it visits the hidden tiles too.
        """
        if self.is_packed or self.chosen is not None or max(self.key.shape[3], self.value.shape[3]) > _WIDEST_WALKED:
            return False
        is_large = bool(self.query.shape[0] >= _LEAST_SHARING)
        return is_large and (not self.mask_varies_by_entry or bool(self.key.shape[2] <= _LONGEST_UNLISTED))

    def real_keys_and_values(self) -> tuple[torch.Tensor, torch.Tensor]:
        """With zeros for the padding in short blocks, which takes a copy."""
        if self.blocks is None or self.blocks.key_counts is None:
            return self.key, self.value
        key, value = (self.steps.new(tensor.shape, tensor.dtype) for tensor in (self.key, self.value))
        self.steps.do(_copy_real, (self.key, self.value), (key, value), self.blocks.key_counts, self.blocks.size[1])
        return key, value

    def real_tangents(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Likewise."""
        assert self.tangents is not None
        return dataclasses.replace(self, key=self.tangents.key, value=self.tangents.value).real_keys_and_values()


def _copy_real(
    tensors: Sequence[torch.Tensor], copies: Sequence[torch.Tensor], counts: torch.Tensor, width: int
) -> None:
    real = real_keys(counts, width, tensors[0].shape[2])[:, None]
    for tensor, copy in zip(tensors, copies, strict=True):
        torch.where(real, tensor, tensor.new_zeros(()), out=copy)


class Results(NamedTuple):
    """In the order of the operator's results."""

    out: torch.Tensor  # (B, H, Lq, Dv), with Dv innermost unless the call is paged
    lse: torch.Tensor  # (B, H, Lq), contiguous
    max_scores: torch.Tensor  # likewise
    log_sums: torch.Tensor  # likewise: lse less the larger of the maximum and the sink, which lse itself may round away

    def clear(self, sink: torch.Tensor | None, offsets: Offsets | None) -> None:
        """As if no key were visible."""
        self.out.zero_()
        for statistic in (self.lse, self.max_scores, self.log_sums):
            statistic.fill_(-torch.inf)
        if sink is not None:
            self.lse.copy_(sink[:, None])
            if offsets is not None:
                self.lse.masked_fill_(~real_queries(offsets, self.lse.shape[2]), -torch.inf)
            self.log_sums.masked_fill_(self.lse != -torch.inf, 0)


class Gradients(NamedTuple):
    """What the backward is given, and the buffers that it fills."""

    out: torch.Tensor
    maxima: torch.Tensor  # contiguous: the larger of each row's maximum score and its sink
    log_sums: torch.Tensor  # contiguous
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None  # contiguous
    dq: torch.Tensor  # these three have the head dimension innermost
    dk: torch.Tensor
    dv: torch.Tensor
    captures: Mapping[int, torch.Tensor]  # by slot: contiguous, zeroed, of lse's dtype
    overlap: torch.Tensor | None = None  # like lse, zeroed: each row's out · grad_out, which a sink's gradient needs
    may_join: bool = False  # only the sum of dk and dv counts


class ResultTangents(NamedTuple):
    out: torch.Tensor  # as in `Results`
    lse: torch.Tensor

    def clear(self, lse: torch.Tensor, sink_tangent: torch.Tensor | None) -> None:
        """After `Results.clear`."""
        self.out.zero_()
        self.lse.zero_()
        if sink_tangent is not None:
            self.lse.copy_(torch.where(lse == -torch.inf, 0, sink_tangent[:, None]))


class HessianProduct(NamedTuple):
    """The tangent of the gradients where those of the results stay as they are."""

    gradients: Gradients  # whose buffers get the tangents
    given: ResultTangents
    overlap: torch.Tensor | None  # as in `Gradients`, with the output's tangent


class Backend(Protocol):
    """`decoding` has only the first."""

    def forward(self, problem: Problem, results: Results) -> None: ...

    def backward(self, problem: Problem, gradients: Gradients) -> None: ...


class TangentBackend(Protocol):
    """For a problem with `tangents`."""

    def forward(self, problem: Problem, results: Results, found: ResultTangents) -> None: ...

    def backward(self, problem: Problem, product: HessianProduct) -> None: ...
