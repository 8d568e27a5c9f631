"""The TORCH forward under `batch_invariant`.

PyTorch's operators round by their operands' shapes and strides, and by an element's place in them. So every tile here
has one shape and is contiguous, holds one sequence, and starts at a multiple of its size in that sequence's positions.
"""

from collections.abc import Iterator

import torch

from flexattn.compiler import binding, lowering
from flexattn.sparsity.states import HIDDEN, PARTIAL, count_blocks, real_keys
from flexattn.templates.problem import Problem, Results
from flexattn.templates.torch.evaluate import Scorer
from flexattn.templates.torch.softmax import RunningSoftmax, grouped_product

Tensor = torch.Tensor

_HEIGHT, _WIDTH = 64, 256


def forward(problem: Problem, results: Results) -> None:
    """Of a dense problem."""
    (batch, heads, q_len, _), mods, dtype = problem.query.shape, problem.mods, results.lse.dtype
    device, shift, kv_len = problem.query.device, problem.shift, problem.key.shape[2]
    scorer = Scorer(lowering.lower(mods.program, binding.runtime_ints(mods.ints)), mods, device)
    key, value = problem.real_keys_and_values()
    h = _places(0, heads, heads, device).view(1, -1, 1, 1)
    for b in range(batch):
        own = {"b": h.new_full((1, 1, 1, 1), b + problem.sequence), "h": h}
        for top in range(-(shift % _HEIGHT), q_len, _HEIGHT):
            rows, q = slice(max(top, 0), min(top + _HEIGHT, q_len)), _places(top, _HEIGHT, q_len, device)
            queries = problem.query[b, None].index_select(2, q).to(dtype).contiguous()
            softmax = RunningSoftmax(queries, value.shape[3])
            for left in _visible_tiles(problem, b, rows):
                kv = _places(left, _WIDTH, kv_len, device)
                product = grouped_product(queries, _keys(key[b % len(key)], left, dtype).mT).mul_(problem.scale or 1.0)
                pairs = {"q": (q + shift).view(1, 1, -1, 1), "kv": kv.view(1, 1, 1, -1), "score": product}
                scores = scorer(own | pairs, _states(problem, b, q, kv)).contiguous()
                scores[..., kv_len - left :] = -torch.inf
                softmax.add(scores, _keys(value[b % len(value)], left, dtype))
            for whole, part in zip(results, softmax.finish(problem.extras.sink), strict=True):
                whole[b, :, rows] = part[0, :, rows.start - top : rows.stop - top]


def _places(first: int, count: int, length: int, device: torch.device) -> Tensor:
    """Those that are not there repeat the nearest that is, so the mods meet no pair that they would not meet anyway."""
    return torch.arange(first, first + count, dtype=torch.int32, device=device).clamp_(0, length - 1)


def _keys(tensor: Tensor, left: int, dtype: torch.dtype) -> Tensor:
    """A tile of (Hkv, Lk, D) keys or values, with zeros after the last."""
    real = tensor[:, left : left + _WIDTH]
    tile = tensor.new_zeros((1, len(tensor), _WIDTH, tensor.shape[2]), dtype=dtype)
    tile[0, :, : real.shape[1]] = real
    return tile


def _visible_tiles(problem: Problem, b: int, rows: slice) -> Iterator[int]:
    """The first key of each that may show one to these queries."""
    kv_len, blocks = problem.key.shape[2], problem.blocks
    first, end = 0, kv_len
    if problem.window is not None:
        least, most = problem.window.limits
        first, end = max(rows.start + problem.shift + least, 0), min(rows.stop + problem.shift + most, kv_len)
    lefts = range(first - first % _WIDTH, end, _WIDTH)
    if problem.window is not None or blocks is None:
        return iter(lefts)
    height, width = blocks.size
    states = blocks.states[b % len(blocks.states), :, rows.start // height : count_blocks(rows.stop, height)]
    seen = (states != HIDDEN).flatten(0, 1).any(0).tolist()
    return (left for left in lefts if any(seen[left // width : count_blocks(left + _WIDTH, width)]))


def _states(problem: Problem, b: int, q: Tensor, kv: Tensor) -> Tensor | None:
    """Of each pair's block, as `Scorer` takes them."""
    if problem.window is not None:
        return q.new_full((1, 1), PARTIAL, dtype=torch.uint8)
    if (blocks := problem.blocks) is None:
        return None
    height, width = blocks.size
    states = blocks.states[b % len(blocks.states)][:, q[:, None] // height, kv // width]
    if blocks.key_counts is not None:
        states = states * real_keys(blocks.key_counts, width, problem.key.shape[2])[kv]
    return states
