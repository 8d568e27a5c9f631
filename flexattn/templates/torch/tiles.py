"""Cuts tiles out of the inputs and turns them into scores, for the TORCH forward and backward alike."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from flexattn.compiler.ir import LoweredMods
from flexattn.runtime import dropout
from flexattn.sparsity.states import PARTIAL, count_blocks, real_keys
from flexattn.templates.problem import Problem
from flexattn.templates.torch import walk
from flexattn.templates.torch.evaluate import Scorer
from flexattn.templates.torch.softmax import stacked

Tensor = torch.Tensor

#: Some queries, and some keys that they see. Each kind of tiles has its own forms for them.
Band = Any
Run = Any


class Tiles:
    """Of a dense problem. A band is a `walk.Band`, and a run one of its `runs`."""

    def __init__(self, problem: Problem, lowered: LoweredMods, dtype: torch.dtype) -> None:
        self.problem, self.dtype, self.device = problem, dtype, problem.query.device
        self.scale = 1.0 if problem.scale is None else problem.scale
        self.scorer = Scorer(lowered, problem.mods, self.device)
        self.key, self.value = problem.real_keys_and_values()

    def bands(self) -> Iterable[Band]:
        return walk.bands(self.problem)

    def runs(self, band: Band) -> Iterable[Run]:
        return band.runs

    def rows(self, tensor: Tensor, band: Band) -> Tensor:
        return tensor[band.batch, band.heads, band.rows].to(self.dtype)

    def store_rows(self, tensor: Tensor, band: Band, rows: Tensor) -> None:
        tensor[band.batch, band.heads, band.rows] = rows

    def keys(self, tensor: Tensor, band: Band, run: Run) -> Tensor:
        """The part of K, V or their gradients that a run reads."""
        group = self.problem.query.shape[1] // tensor.shape[1]
        heads = slice(band.heads.start // group, count_blocks(band.heads.stop, group))
        return tensor[band.batch if len(tensor) > 1 else slice(None), heads, run[0]].to(self.dtype)

    def add_to_keys(self, total: Tensor, band: Band, run: Run, left: Tensor, right: Tensor) -> None:
        """Adds leftᵀ @ right, summed over the heads and batch entries that share a key."""
        part = self.keys(total, band, run)
        part += (stacked(left, part.shape[1]).mT @ stacked(right, part.shape[1])).sum_to_size(part.shape)

    def scores(self, product: Tensor, band: Band, run: Run) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores, with hidden pairs at -inf, and the mods' parameters."""
        keys, masked = run
        place = walk.positions(band.batch, band.heads, band.rows, keys, self.device)
        shifted = {"b": place["b"] + self.problem.sequence, "q": place["q"] + self.problem.shift}
        parameters = {**place, **shifted, "score": product.mul_(self.scale)}
        states = None
        if masked and self.problem.window is not None:
            states = product.new_full((1, 1), PARTIAL, dtype=torch.uint8)
        elif masked:
            assert band.states is not None and self.problem.blocks is not None
            height, width = self.problem.blocks.size
            states = band.states[place["q"].flatten() // height][:, place["kv"].flatten() // width]
            if self.problem.blocks.key_counts is not None:
                states = states * real_keys(self.problem.blocks.key_counts, width, keys.stop)[keys]
        return self.scorer(parameters, states), parameters

    def dropper(self, band: Band, run: Run) -> Callable[[Tensor], Tensor]:
        """Applies this tile's dropout."""
        seeds, chance = self.problem.extras.seeds, self.problem.extras.dropout_p
        if seeds is None:
            return lambda tile: tile
        kept = self.kept_pairs(seeds[self.problem.sequence :], band, run)
        return lambda tile: tile.where(kept, 0).div_(1 - chance)

    def kept_pairs(self, seeds: Tensor, band: Band, run: Run) -> Tensor:
        return dropout.kept_pairs(seeds[band.batch, band.heads], band.rows, run[0], self.problem.extras.dropout_p)
