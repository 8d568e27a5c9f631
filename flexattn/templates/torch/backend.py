"""Attention in PyTorch operations, one tile of scores at a time. Half-precision inputs are computed in float32."""

from typing import Any

import torch

from flexattn.compiler import binding, lowering
from flexattn.compiler.ir import LoweredMods
from flexattn.sparsity.offsets import Span
from flexattn.templates.problem import SATURATED, Gradients, Problem, Results
from flexattn.templates.torch import invariant
from flexattn.templates.torch.chosen import ChosenTiles
from flexattn.templates.torch.evaluate import Evaluator, accumulate
from flexattn.templates.torch.gathering import paged_sequences
from flexattn.templates.torch.softmax import RunningSoftmax, finite_or_zero, grouped_product
from flexattn.templates.torch.tiles import Band, Tiles
from flexattn.templates.torch.walk import sequences
from flexattn.tracing.program import Mods


def forward(problem: Problem, results: Results) -> None:
    dense_forward = invariant.forward if problem.invariant and problem.chosen is None else _dense_forward
    if not problem.is_packed and not problem.is_paged:
        return dense_forward(problem, results)
    results.clear(problem.extras.sink, problem.offsets)
    for sequence, span in paged_sequences(problem) if problem.is_paged else sequences(problem):
        b = 0 if problem.is_packed else sequence.sequence
        dense_forward(sequence, Results(*(buffer[b : b + 1, :, span.queries] for buffer in results)))


def backward(problem: Problem, gradients: Gradients) -> None:
    if not problem.is_packed:
        return _dense_backward(problem, gradients)
    for buffer in (gradients.dq, gradients.dk, gradients.dv):
        buffer.zero_()
    for sequence, span in sequences(problem):
        _dense_backward(sequence, gradients_within(gradients, span))


def gradients_within(gradients: Gradients, span: Span) -> Gradients:
    rows: list[Any] = [None if x is None else x[:, :, span.queries] for x in (*gradients[:6], gradients.overlap)]
    keys = [tensor[:, :, span.keys] for tensor in (gradients.dk, gradients.dv)]
    return Gradients._make([*rows[:6], *keys, gradients.captures, rows[6], gradients.may_join])


def tiles_of(problem: Problem, lowered: LoweredMods, dtype: torch.dtype) -> Tiles:
    return (Tiles if problem.chosen is None else ChosenTiles)(problem, lowered, dtype)


def _dense_forward(problem: Problem, results: Results) -> None:
    mods, sink = problem.mods, problem.extras.sink
    tiles = tiles_of(problem, lowering.lower(mods.program, binding.runtime_ints(mods.ints)), results.lse.dtype)
    for band in tiles.bands():
        queries = tiles.rows(problem.query, band)
        softmax = RunningSoftmax(queries, problem.value.shape[3])
        for run in tiles.runs(band):
            scores, _ = tiles.scores(grouped_product(queries, tiles.keys(tiles.key, band, run).mT), band, run)
            softmax.add(scores, tiles.keys(tiles.value, band, run), tiles.dropper(band, run))
        for whole, part in zip(results, softmax.finish(None if sink is None else sink[band.heads]), strict=True):
            tiles.store_rows(whole, band, part)


def _dense_backward(problem: Problem, gradients: Gradients) -> None:
    mods, dtype = problem.mods, gradients.log_sums.dtype
    lowered = lowering.lower(mods.program, binding.runtime_ints(mods.ints), binding.marks(mods, gradients.captures))
    tiles = tiles_of(problem, lowered, dtype)
    through_mod = ModBackward(lowered, mods, gradients)
    dk, dv = (buffer.new_zeros(buffer.shape, dtype=dtype) for buffer in (gradients.dk, gradients.dv))
    for band in tiles.bands():
        queries = tiles.rows(problem.query, band)
        maxima, grads, unsaturated, delta = row_terms(tiles, gradients, band)
        dq = torch.zeros_like(queries)
        for run in tiles.runs(band):
            key_tile, value_tile = (tiles.keys(tensor, band, run) for tensor in (tiles.key, tiles.value))
            scores, parameters = tiles.scores(grouped_product(queries, key_tile.mT), band, run)
            weights, drop = (scores - maxima).clamp_(max=0).exp_(), tiles.dropper(band, run)
            tiles.add_to_keys(dv, band, run, drop(weights), grads)
            d_scores = drop(grouped_product(unsaturated, value_tile.mT)).sub_(delta).mul_(weights)
            d_product = through_mod(d_scores, weights, parameters)
            dq += grouped_product(d_product, key_tile)
            tiles.add_to_keys(dk, band, run, d_product, queries)
        tiles.store_rows(gradients.dq, band, dq * tiles.scale)
    gradients.dk.copy_(dk.mul_(tiles.scale))
    gradients.dv.copy_(dv)


def row_terms(tiles: Tiles, gradients: Gradients, band: Band) -> tuple[torch.Tensor, ...]:
    """The rows' maxima, and divided by each row's sum: the output's gradient for dv, that for dP, and delta.

    A saturated row's dP and delta are left out, as `common.scores.unless_saturated` explains.
    """
    maxima, log_sums = (tiles.rows(statistic, band)[..., None] for statistic in (gradients.maxima, gradients.log_sums))
    grads, empty = tiles.rows(gradients.grad_out, band), log_sums == -torch.inf
    delta = (grads * tiles.rows(gradients.out, band)).sum(-1, keepdim=True)
    if gradients.overlap is not None:
        tiles.store_rows(gradients.overlap, band, delta.squeeze(-1))
    saturated = saturated_rows(tiles, maxima, log_sums)
    delta = delta.masked_fill(saturated, 0)
    if gradients.grad_lse is not None:
        delta = delta - tiles.rows(gradients.grad_lse, band)[..., None]
    share = (-log_sums).exp()
    grads, delta = (torch.where(empty, 0, term * share) for term in (grads, delta))
    return finite_or_zero(maxima), grads, grads.masked_fill(saturated, 0), delta


def saturated_rows(tiles: Tiles, maxima: torch.Tensor, log_sums: torch.Tensor) -> torch.Tensor:
    least = SATURATED if tiles.dtype == torch.float32 else torch.finfo(tiles.dtype).eps
    return (log_sums < least) & (maxima.abs() > tiles.problem.extreme_score)


class ModBackward:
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
