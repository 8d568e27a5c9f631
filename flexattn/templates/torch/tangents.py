"""The tangents of TORCH's forward and backward. `templates.common.tangents` gives the formulas."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from flexattn.compiler import binding, lowering
from flexattn.templates.problem import HessianProduct, Problem, Results, ResultTangents
from flexattn.templates.torch.backend import ModBackward, gradients_within, row_terms, saturated_rows, tiles_of
from flexattn.templates.torch.evaluate import Evaluator
from flexattn.templates.torch.softmax import RunningSoftmax, grouped_product
from flexattn.templates.torch.tiles import Band, Run
from flexattn.templates.torch.walk import sequences

Tensor = torch.Tensor


def forward(problem: Problem, results: Results, found: ResultTangents) -> None:
    if not problem.is_packed:
        return _dense_forward(problem, results, found)
    assert problem.tangents is not None
    results.clear(problem.extras.sink, problem.offsets)
    found.clear(results.lse, problem.tangents.sink)
    for sequence, span in sequences(problem):
        parts = [buffer[:, :, span.queries] for buffer in (*results, *found)]
        _dense_forward(sequence, Results(*parts[:4]), ResultTangents(*parts[4:]))


def backward(problem: Problem, product: HessianProduct) -> None:
    if not problem.is_packed:
        return _dense_backward(problem, product)
    gradients, given, overlap = product
    for buffer in (gradients.dq, gradients.dk, gradients.dv):
        buffer.zero_()
    for sequence, span in sequences(problem):
        rows: list[Any] = [None if tensor is None else tensor[:, :, span.queries] for tensor in (*given, overlap)]
        _dense_backward(sequence, HessianProduct(gradients_within(gradients, span), ResultTangents(*rows[:2]), rows[2]))


class _DualTiles:
    """`Tiles`, with the tangents of their keys, values and scores."""

    def __init__(self, problem: Problem, dtype: torch.dtype, gradients: Mapping[int, Tensor] | None = None) -> None:
        assert problem.tangents is not None
        mods, self.tangents = problem.mods, problem.tangents
        marks = (binding.marks(mods, slots) for slots in (gradients, self.tangents.captures))
        self.lowered = lowering.lower(mods.program, binding.runtime_ints(mods.ints), *marks)
        self.mods = binding.with_tangents(mods, self.tangents.captures)
        self.tiles = tiles_of(problem, self.lowered, dtype)
        self.tensors = (self.tiles.key, self.tiles.value, *problem.real_tangents())
        assert self.lowered.tangent is not None
        self.tangent_of_mod = Evaluator([self.lowered.tangent], self.mods, self.tiles.device)

    def queries(self, band: Band) -> tuple[Tensor, Tensor]:
        return self.tiles.rows(self.tiles.problem.query, band), self.tiles.rows(self.tangents.query, band)

    def keys(self, band: Band, run: Run) -> list[Tensor]:
        """The keys and values, and their tangents."""
        return [self.tiles.keys(tensor, band, run) for tensor in self.tensors]

    def scores(
        self, queries: tuple[Tensor, Tensor], keys: tuple[Tensor, Tensor], band: Band, run: Run
    ) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The scores, their tangents, which may be anything at a hidden pair, and the mods' parameters."""
        scores, parameters = self.tiles.scores(grouped_product(queries[0], keys[0].mT), band, run)
        product = grouped_product(queries[1], keys[0].mT).add_(grouped_product(queries[0], keys[1].mT))
        parameters["score_tangent"] = product.mul_(self.tiles.scale)
        return scores, self.tangent_of_mod(parameters)[0], parameters


class _DualSoftmax(RunningSoftmax):
    """`mean` is that of the scores' tangents under the weights so far. They are taken relative to it."""

    def __init__(self, queries: Tensor, value_dim: int) -> None:
        super().__init__(queries, value_dim)
        self.mean, self.tangent = torch.zeros_like(self.total), torch.zeros_like(self.result)

    def add_dual(
        self, scores: tuple[Tensor, Tensor], values: tuple[Tensor, Tensor], drop: Callable[..., Tensor]
    ) -> None:
        earlier, (weights, decay) = self.total, self.weigh(scores[0])
        tangents = torch.where(weights == 0, 0, scores[1])
        total = self.mean * (earlier * decay) + (weights * tangents).sum(-1, keepdim=True)
        mean = torch.where(self.total == 0, 0, total / self.total)
        self.tangent = self.tangent * decay + (self.mean - mean) * self.result
        self.mean, weights = mean, drop(weights)
        self.tangent += grouped_product(weights * (tangents - mean), values[0]) + grouped_product(weights, values[1])
        self.result += grouped_product(weights, values[0])

    def finish_dual(self, sink: Tensor | None, sink_tangent: Tensor | None) -> tuple[Tensor, ...]:
        results, mean = self.finish(sink), self.mean
        tangent = torch.where(self.total == 0, 0, self.tangent / self.total)
        if sink is not None and sink_tangent is not None:
            log_sums = results.log_sums[..., None]
            base = torch.maximum(self.maximum, sink[:, None, None])
            of_sink = (sink[:, None, None] - base - log_sums).exp().where(log_sums != -torch.inf, 0)
            of_keys = (self.total * (self.maximum - base - log_sums).exp()).where(self.total != 0, 0)
            mean = of_keys * mean + torch.where(of_sink == 0, 0, of_sink * sink_tangent[:, None, None])
            tangent = of_keys * tangent + (self.mean - mean) * results.out
        return *results, tangent, mean.squeeze(-1)


def _dense_forward(problem: Problem, results: Results, found: ResultTangents) -> None:
    dual = _DualTiles(problem, results.lse.dtype)
    tiles, sinks = dual.tiles, (problem.extras.sink, dual.tangents.sink)
    for band in tiles.bands():
        queries = dual.queries(band)
        softmax = _DualSoftmax(queries[0], problem.value.shape[3])
        for run in tiles.runs(band):
            keys, values, key_tangents, value_tangents = dual.keys(band, run)
            scores = dual.scores(queries, (keys, key_tangents), band, run)
            softmax.add_dual(scores[:2], (values, value_tangents), tiles.dropper(band, run))
        parts = softmax.finish_dual(*(None if sink is None else sink[band.heads] for sink in sinks))
        for whole, part in zip((*results, *found), parts, strict=True):
            tiles.store_rows(whole, band, part)


def _dense_backward(problem: Problem, product: HessianProduct) -> None:
    gradients, given, overlap = product
    dual = _DualTiles(problem, gradients.log_sums.dtype, gradients.captures)
    tiles, through_mod = dual.tiles, ModBackward(dual.lowered, dual.mods, gradients)
    assert dual.lowered.tangent_gradient is not None
    through_tangent = Evaluator([dual.lowered.tangent_gradient], dual.mods, tiles.device)
    dk, dv = (buffer.new_zeros(buffer.shape, dtype=tiles.dtype) for buffer in (gradients.dk, gradients.dv))
    for band in tiles.bands():
        queries, mean = dual.queries(band), tiles.rows(given.lse, band)[..., None]
        maxima, _, grads, delta = row_terms(tiles, gradients, band)
        delta_tangent = row_terms(tiles, gradients._replace(out=given.out, grad_lse=None, overlap=overlap), band)[3]
        saturated = saturated_rows(tiles, maxima, tiles.rows(gradients.log_sums, band)[..., None])
        dq = torch.zeros_like(queries[0])
        for run in tiles.runs(band):
            keys, values, key_tangents, value_tangents = dual.keys(band, run)
            scores, tangents, parameters = dual.scores(queries, (keys, key_tangents), band, run)
            weights, drop = (scores - maxima).clamp_(max=0).exp_(), tiles.dropper(band, run)
            centred = torch.where((weights == 0) | saturated, 0, tangents - mean)
            tiles.add_to_keys(dv, band, run, drop(weights * centred), grads)
            d_scores = drop(grouped_product(grads, values.mT)).sub_(delta).mul_(weights)
            d_tangents = drop(grouped_product(grads, value_tangents.mT)).sub_(delta_tangent).mul_(weights)
            parameters["tangent_grad"] = d_scores
            d_product = torch.where(weights == 0, 0, through_tangent(parameters)[0])
            d_product_tangent = through_mod(d_tangents.addcmul_(d_scores, centred), weights, parameters)
            dq += grouped_product(d_product_tangent, keys) + grouped_product(d_product, key_tangents)
            tiles.add_to_keys(dk, band, run, d_product_tangent, queries[0])
            tiles.add_to_keys(dk, band, run, d_product, queries[1])
        tiles.store_rows(gradients.dq, band, dq * tiles.scale)
    gradients.dk.copy_(dk.mul_(tiles.scale))
    gradients.dv.copy_(dv)
