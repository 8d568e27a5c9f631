"""The softmax weights of some heads and rows, in PyTorch operations, a tile at a time."""

import itertools

import torch

from flexattn.compiler import binding, lowering
from flexattn.sparsity.states import FULL, HIDDEN, PARTIAL, real_keys
from flexattn.templates.problem import Problem
from flexattn.templates.torch.evaluate import Scorer
from flexattn.templates.torch.walk import TILE_ELEMENTS, sequences


def fill_weights(problem: Problem, heads: torch.Tensor, rows: torch.Tensor, result: torch.Tensor) -> None:
    """`result` is (B, heads, rows, keys), and zeroed. A mask with no `blocks` is the mod alone."""
    heads, rows = _wrapped("heads", heads, problem.query.shape[1]), _wrapped("rows", rows, problem.query.shape[2])
    lowered = lowering.lower(problem.mods.program, binding.runtime_ints(problem.mods.ints))
    scorer = Scorer(lowered, problem.mods, result.device)
    parts = [(problem, slice(0, problem.query.shape[2]), slice(None))]
    if problem.is_packed:
        parts = [(sequence, span.queries, span.keys) for sequence, span in sequences(problem)]
    for part, queries, keys in parts:
        places = ((rows >= queries.start) & (rows < queries.stop)).nonzero()[:, 0]
        chunks = places.split(max(1, TILE_ELEMENTS // part.key.shape[2])) if len(places) else ()
        for b, (number, h), chunk in itertools.product(range(len(result)), enumerate(heads.tolist()), chunks):
            result[b, number, chunk, keys] = _weights(part, scorer, b, h, rows[chunk] - queries.start, result.dtype)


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
    scores = scorer(parameters | {"score": product}, states)
    sink = problem.extras.sink
    sunk = torch.cat([scores, scores.new_full((len(rows), 1), -torch.inf if sink is None else float(sink[h]))], 1)
    return sunk.softmax(1)[:, :-1].masked_fill(scores == -torch.inf, 0)
