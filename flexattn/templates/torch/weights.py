"""The softmax weights of some heads and rows, in PyTorch operations, a tile at a time."""

import itertools
from collections.abc import Iterator

import torch

from flexattn.compiler import binding, lowering
from flexattn.sparsity.states import FULL, HIDDEN, PARTIAL, real_keys
from flexattn.templates.problem import Problem
from flexattn.templates.torch.chosen import ChosenTiles, Queries
from flexattn.templates.torch.evaluate import Scorer
from flexattn.templates.torch.softmax import grouped_product
from flexattn.templates.torch.walk import TILE_ELEMENTS, sequences


def fill_weights(problem: Problem, heads: torch.Tensor, rows: torch.Tensor, result: torch.Tensor) -> None:
    """`result` is (B, heads, rows, keys), and zeroed. A mask with no `blocks` is the mod alone."""
    heads, rows = _wrapped("heads", heads, problem.query.shape[1]), _wrapped("rows", rows, problem.query.shape[2])
    lowered = lowering.lower(problem.mods.program, binding.runtime_ints(problem.mods.ints))
    scorer = Scorer(lowered, problem.mods, result.device)
    for part, queries, keys, places in _parts(problem, rows):
        chunks = places.split(max(1, TILE_ELEMENTS // part.key.shape[2]))
        for b, (number, h), chunk in itertools.product(range(len(result)), enumerate(heads.tolist()), chunks):
            result[b, number, chunk, keys] = _weights(part, scorer, b, h, rows[chunk] - queries.start, result.dtype)


def fill_chosen_weights(problem: Problem, rows: torch.Tensor, result: torch.Tensor) -> None:
    """`result` is (B, query heads or key heads, rows, slots), and zeroed."""
    rows, sink = _wrapped("rows", rows, problem.query.shape[2]), problem.extras.sink
    lowered = lowering.lower(problem.mods.program, binding.runtime_ints(problem.mods.ints))
    for part, queries, _, places in _parts(problem, rows):
        tiles = ChosenTiles(part, lowered, result.dtype)
        for b, chunk in itertools.product(range(len(result)), places.split(tiles.height)):
            band, scores = Queries(b, rows[chunk] - queries.start), []
            query_rows = tiles.rows(part.query, band)
            for run in tiles.runs(band):
                product = grouped_product(query_rows, tiles.keys(part.key, band, run).mT)
                scores.append(tiles.scores(product, band, run)[0])
            weights = _softmax(
                torch.cat(scores, 3)[:, :, 0, : result.shape[3]], None if sink is None else sink[:, None]
            )
            result[b, :, chunk] = weights.unflatten(1, (result.shape[1], -1)).sum(2).transpose(0, 1)


def _parts(problem: Problem, rows: torch.Tensor) -> Iterator[tuple[Problem, slice, slice, torch.Tensor]]:
    """The dense problems that hold some of the rows, each with its queries, its keys, and those rows' places."""
    parts = [(problem, slice(0, problem.query.shape[2]), slice(None))]
    if problem.is_packed:
        parts = [(sequence, span.queries, span.keys) for sequence, span in sequences(problem)]
    for part, queries, keys in parts:
        if len(places := ((rows >= queries.start) & (rows < queries.stop)).nonzero()[:, 0]):
            yield part, queries, keys, places


def _wrapped(name: str, indices: torch.Tensor, size: int) -> torch.Tensor:
    for wrong in indices[(indices < -size) | (indices >= size)][:1]:
        raise IndexError(f"{name} holds {int(wrong)}, but query has {size} {name}")
    return indices % size


def _weights(problem: Problem, scorer: Scorer, b: int, h: int, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """(rows, keys), for one head."""
    queries = problem.query[b, h, rows].to(dtype) * (problem.scale or 1.0)
    keys = problem.key[b % len(problem.key), h // (problem.query.shape[1] // problem.key.shape[1])]
    product = torch.cat([queries @ part.to(dtype).T for part in keys.split(TILE_ELEMENTS // keys.shape[1])], 1)
    q, kv = rows.int()[:, None], torch.arange(len(keys), dtype=torch.int32, device=rows.device)
    parameters = {"b": q.new_tensor(b + problem.sequence), "h": q.new_tensor(h), "q": q + problem.shift, "kv": kv}
    states = torch.full_like(kv, PARTIAL if scorer.mask_mod else FULL)
    if (blocks := problem.blocks) is not None:
        states = blocks.states[b % len(blocks.states), h % blocks.states.shape[1]]
        states = states[q // blocks.size[0], kv // blocks.size[1]]
        if blocks.key_counts is not None:
            states = states.where(real_keys(blocks.key_counts, blocks.size[1], len(keys)), HIDDEN)
    sink = problem.extras.sink
    return _softmax(scorer(parameters | {"score": product}, states), None if sink is None else sink[h])


def _softmax(scores: torch.Tensor, sink: torch.Tensor | None) -> torch.Tensor:
    sink = scores.new_full((), -torch.inf) if sink is None else sink
    sunk = torch.cat([scores, sink.expand(*scores.shape[:-1], 1)], -1)
    return sunk.softmax(-1)[..., :-1].masked_fill(scores == -torch.inf, 0)
