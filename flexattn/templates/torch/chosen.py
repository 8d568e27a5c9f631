"""The TORCH backend's tiles for chosen keys. Each query has keys of its own, so a tile is (queries, H, 1, slots)."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch

from flexattn.compiler.ir import LoweredMods
from flexattn.runtime import dropout
from flexattn.sparsity.chosen import keys_at
from flexattn.sparsity.states import PARTIAL, real_keys
from flexattn.templates.problem import Problem
from flexattn.templates.torch.evaluate import add_at
from flexattn.templates.torch.softmax import stacked
from flexattn.templates.torch.tiles import Tiles
from flexattn.templates.torch.walk import TILE_ELEMENTS

Tensor = torch.Tensor

#: The slots of a tile: at most, and always under `batch_invariant`
_WIDEST, _INVARIANT_WIDTH = 1024, 256


class Queries(NamedTuple):
    """Of one batch entry, with all their heads."""

    b: int
    rows: Tensor
    heads: slice = slice(None)


class Slots(NamedTuple):
    """Each is (queries, Hkv, slots)."""

    kv: Tensor
    listed: Tensor


class ChosenTiles(Tiles):
    """Under `batch_invariant` each tile holds one query and has one shape, so that it rounds alike in any call."""

    def __init__(self, problem: Problem, lowered: LoweredMods, dtype: torch.dtype) -> None:
        super().__init__(problem, lowered, dtype)
        assert problem.chosen is not None
        self.chosen, (_, self.kv_heads, self.kv_len, dim) = problem.chosen, problem.key.shape
        self.width = _INVARIANT_WIDTH if problem.invariant else min(self.chosen.slots, _WIDEST)
        for_a_slot = max(self.kv_heads * max(dim, problem.value.shape[3]), problem.query.shape[1])
        self.height = 1 if problem.invariant else max(1, TILE_ELEMENTS // (self.width * for_a_slot))
        self.real, blocks = None, problem.blocks
        if blocks is not None and blocks.key_counts is not None:  # the pages that are -1
            self.real = real_keys(blocks.key_counts, blocks.size[1], self.kv_len)

    def bands(self) -> Iterable[Queries]:
        batch, _, q_len, _ = self.problem.query.shape
        parts = torch.arange(q_len, device=self.device).split(self.height)
        return (Queries(b, rows) for b in range(batch) for rows in parts)

    def runs(self, band: Queries) -> Iterator[Slots]:
        lists = self.chosen.indices[band.b, :, band.rows].transpose(0, 1).expand(-1, self.kv_heads, -1)
        for first in range(0, self.chosen.slots, self.width):
            slots = torch.arange(first, first + self.width, device=self.device)
            kv, listed = keys_at(lists, slots, self.chosen.block_size, self.kv_len)
            yield Slots(kv.contiguous(), (listed if self.real is None else listed & self.real[kv]).contiguous())

    def rows(self, tensor: Tensor, band: Queries) -> Tensor:
        return tensor[band.b, :, band.rows].transpose(0, 1).to(self.dtype).contiguous().unsqueeze(2)

    def store_rows(self, tensor: Tensor, band: Queries, rows: Tensor) -> None:
        tensor[band.b, :, band.rows] = rows.squeeze(2).transpose(0, 1).to(tensor.dtype)

    def keys(self, tensor: Tensor, band: Queries, run: Slots) -> Tensor:
        gathered = tensor[band.b % len(tensor), self._kv_h(), run.kv].to(self.dtype).contiguous()
        gathered[~run.listed] = 0  # `masked_fill_` would take longer than the gather
        return gathered

    def add_to_keys(self, total: Tensor, band: Queries, run: Slots, left: Tensor, right: Tensor) -> None:
        product = stacked(left, self.kv_heads).mT @ stacked(right, self.kv_heads)
        places = (self._kv_h() * self.kv_len + run.kv).flatten()
        product[~run.listed] = 0
        add_at(total[band.b % len(total)].view(-1, total.shape[3]), places, product.flatten(0, 2))

    def scores(self, product: Tensor, band: Queries, run: Slots) -> tuple[Tensor, dict[str, Tensor]]:
        h = torch.arange(product.shape[1], dtype=torch.int32, device=self.device).view(1, -1, 1, 1)
        parameters = {
            "b": h.new_full((1, 1, 1, 1), band.b + self.problem.sequence),
            "h": h,
            "q": band.rows.int().view(-1, 1, 1, 1) + self.problem.shift,
            "kv": self._for_each_head(run.kv).int(),
            "score": product.mul_(self.scale),
        }
        return self.scorer(parameters, self._for_each_head(run.listed) * PARTIAL).contiguous(), parameters

    def kept_pairs(self, seeds: Tensor, band: Queries, run: Slots) -> Tensor:
        q, kv = band.rows.view(-1, 1, 1, 1), self._for_each_head(run.kv)
        return dropout.kept_at(seeds[band.b, :, None, None], q, kv, self.problem.extras.dropout_p)

    def _kv_h(self) -> Tensor:
        return torch.arange(self.kv_heads, device=self.device)[:, None]

    def _for_each_head(self, of_slots: Tensor) -> Tensor:
        """Broadcasts against a tile."""
        if self.chosen.indices.shape[1] == 1 and not self.problem.invariant:
            return of_slots[:, :1, None]
        return of_slots.repeat_interleave(self.problem.query.shape[1] // self.kv_heads, 1).unsqueeze(2)
