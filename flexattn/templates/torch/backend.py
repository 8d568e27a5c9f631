"""Attention in PyTorch operations, one tile of scores at a time. Half-precision inputs are computed in float32."""

from collections.abc import Callable
from typing import Any

import torch

from flexattn.compiler import binding, lowering
from flexattn.compiler.ir import LoweredMods
from flexattn.runtime import dropout
from flexattn.sparsity.states import PARTIAL, count_blocks, real_keys
from flexattn.templates.problem import SATURATED, Gradients, Problem, Results
from flexattn.templates.torch import invariant
from flexattn.templates.torch.evaluate import Evaluator, Scorer, accumulate
from flexattn.templates.torch.gathering import paged_sequences
from flexattn.templates.torch.softmax import RunningSoftmax, finite_or_zero, grouped_product, stacked
from flexattn.templates.torch.walk import Band, bands, positions, sequences
from flexattn.tracing.program import Mods


class _Tiles:
    """Cuts tiles out of the inputs and turns them into scores, for the forward and the backward alike."""

    def __init__(self, problem: Problem, lowered: LoweredMods, dtype: torch.dtype) -> None:
        self.problem, self.dtype, self.device = problem, dtype, problem.query.device
        self.scale = 1.0 if problem.scale is None else problem.scale
        self.scorer = Scorer(lowered, problem.mods, self.device)
        self.key, self.value = problem.real_keys_and_values()

    def rows(self, tensor: torch.Tensor, band: Band) -> torch.Tensor:
        return tensor[band.batch, band.heads, band.rows].to(self.dtype)

    def keys(self, tensor: torch.Tensor, band: Band, keys: slice) -> torch.Tensor:
        """The part of K, V or their gradients that a band reads."""
        group = self.problem.query.shape[1] // tensor.shape[1]
        heads = slice(band.heads.start // group, count_blocks(band.heads.stop, group))
        return tensor[band.batch if len(tensor) > 1 else slice(None), heads, keys]

    def scores(
        self, product: torch.Tensor, band: Band, keys: slice, masked: bool
    ) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
        """The scores, with hidden pairs at -inf, and the mods' parameters."""
        place = positions(band.batch, band.heads, band.rows, keys, self.device)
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

    def dropper(self, band: Band, keys: slice) -> Callable[[torch.Tensor], torch.Tensor]:
        """Applies this tile's dropout."""
        seeds, chance = self.problem.extras.seeds, self.problem.extras.dropout_p
        if seeds is None:
            return lambda tile: tile
        kept = dropout.kept_pairs(seeds[self.problem.sequence :][band.batch, band.heads], band.rows, keys, chance)
        return lambda tile: tile.where(kept, 0).div_(1 - chance)


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += leftᵀ @ right, summed over the heads and batch entries that share `total`."""
    total += (stacked(left, total.shape[1]).mT @ stacked(right, total.shape[1])).sum_to_size(total.shape)


def forward(problem: Problem, results: Results) -> None:
    dense_forward = invariant.forward if problem.invariant else _dense_forward
    if not problem.is_packed and not problem.is_paged:
        return dense_forward(problem, results)
    results.clear(problem.extras.sink, problem.offsets)
    for sequence, span in paged_sequences(problem) if problem.is_paged else sequences(problem):
        b = 0 if problem.is_packed else sequence.sequence
        dense_forward(sequence, Results(*(buffer[b : b + 1, :, span.queries] for buffer in results)))


def backward(problem: Problem, gradients: Gradients) -> None:
    if not problem.is_packed:
        return _dense_backward(problem, gradients)
    stats = (gradients.maxima, gradients.log_sums)
    given = (gradients.out, *stats, gradients.grad_out, gradients.grad_lse, gradients.dq.zero_())
    of_keys = (gradients.dk.zero_(), gradients.dv.zero_())
    for sequence, span in sequences(problem):
        parts: list[Any] = [None if tensor is None else tensor[:, :, span.queries] for tensor in given]
        parts += [*(tensor[:, :, span.keys] for tensor in of_keys), gradients.captures]
        parts += [] if gradients.overlap is None else [gradients.overlap[:, :, span.queries]]
        _dense_backward(sequence, Gradients(*parts))


def _dense_forward(problem: Problem, results: Results) -> None:
    mods, dtype = problem.mods, results.lse.dtype
    tiles = _Tiles(problem, lowering.lower(mods.program, binding.runtime_ints(mods.ints)), dtype)
    for band in bands(problem):
        queries = tiles.rows(problem.query, band)
        softmax = RunningSoftmax(queries, problem.value.shape[3])
        for keys, masked in band.runs:
            product = grouped_product(queries, tiles.keys(tiles.key, band, keys).to(dtype).mT)
            scores, _ = tiles.scores(product, band, keys, masked)
            softmax.add(scores, tiles.keys(tiles.value, band, keys).to(dtype), tiles.dropper(band, keys))
        sink = problem.extras.sink
        for whole, part in zip(results, softmax.finish(None if sink is None else sink[band.heads]), strict=True):
            whole[band.batch, band.heads, band.rows] = part


def _dense_backward(problem: Problem, gradients: Gradients) -> None:
    mods, dtype = problem.mods, gradients.log_sums.dtype
    learnable = tuple(slot in gradients.captures for slot in range(len(mods.captures)))
    lowered = lowering.lower(mods.program, binding.runtime_ints(mods.ints), learnable)
    tiles = _Tiles(problem, lowered, dtype)
    through_mod = _ModBackward(lowered, mods, gradients)
    dk, dv = (torch.zeros_like(buffer, dtype=dtype) for buffer in (gradients.dk, gradients.dv))
    for band in bands(problem):
        queries, (maxima, grads, unsaturated, delta) = (
            tiles.rows(problem.query, band),
            _row_terms(tiles, gradients, band),
        )
        dq = torch.zeros_like(queries)
        for keys, masked in band.runs:
            key_tile, value_tile = (tiles.keys(tensor, band, keys).to(dtype) for tensor in (tiles.key, tiles.value))
            scores, parameters = tiles.scores(grouped_product(queries, key_tile.mT), band, keys, masked)
            weights, drop = (scores - maxima).clamp_(max=0).exp_(), tiles.dropper(band, keys)
            _add_product(tiles.keys(dv, band, keys), drop(weights), grads)
            d_scores = drop(grouped_product(unsaturated, value_tile.mT)).sub_(delta).mul_(weights)
            d_product = through_mod(d_scores, weights, parameters)
            dq += grouped_product(d_product, key_tile)
            _add_product(tiles.keys(dk, band, keys), d_product, queries)
        gradients.dq[band.batch, band.heads, band.rows] = dq * tiles.scale
    gradients.dk.copy_(dk.mul_(tiles.scale))
    gradients.dv.copy_(dv)


def _row_terms(tiles: _Tiles, gradients: Gradients, band: Band) -> tuple[torch.Tensor, ...]:
    """The rows' maxima, and divided by each row's sum: the output's gradient for dv, that for dP, and delta.

    A saturated row's dP and delta are left out, as `common.scores.unless_saturated` explains.
    """
    maxima, log_sums = (tiles.rows(statistic, band)[..., None] for statistic in (gradients.maxima, gradients.log_sums))
    grads, empty = tiles.rows(gradients.grad_out, band), log_sums == -torch.inf
    delta = (grads * tiles.rows(gradients.out, band)).sum(-1, keepdim=True)
    if gradients.overlap is not None:
        gradients.overlap[band.batch, band.heads, band.rows] = delta.squeeze(-1)
    least = SATURATED if tiles.dtype == torch.float32 else torch.finfo(tiles.dtype).eps
    saturated = (log_sums < least) & (maxima.abs() > tiles.problem.extreme_score)
    delta = delta.masked_fill(saturated, 0)
    if gradients.grad_lse is not None:
        delta = delta - tiles.rows(gradients.grad_lse, band)[..., None]
    share = (-log_sums).exp()
    grads, delta = (torch.where(empty, 0, term * share) for term in (grads, delta))
    return finite_or_zero(maxima), grads, grads.masked_fill(saturated, 0), delta


class _ModBackward:
    """Takes the scores' gradient back through `score_mod`, and adds to the captures' gradients on the way."""

    def __init__(self, lowered: LoweredMods, mods: Mods, gradients: Gradients) -> None:
        self.lowered, self.buffers = lowered, gradients.captures
        roots = [node for read in lowered.read_gradients for node in (read.value, *read.indices)]
        roots += [lowered.score_gradient] if lowered.score_gradient else []
        self.evaluate = Evaluator(roots, mods, gradients.out.device)

    def __call__(self, grad: torch.Tensor, weights: torch.Tensor, parameters: dict[str, torch.Tensor]) -> torch.Tensor:
        if not self.evaluate.roots:
            return grad
        values, dead = iter(self.evaluate({**parameters, "grad": grad})), weights == 0
        for read in self.lowered.read_gradients:
            value = torch.where(dead, 0, next(values))
            accumulate(self.buffers[read.slot], [next(values) for _ in read.indices], value)
        return torch.where(dead, 0, next(values, grad))
