"""Builds a mask's block states in PyTorch operations: by intervals, and where those do not decide, pair by pair."""

import torch

from flexattn.compiler import binding, bounds, intervals
from flexattn.compiler.extent import Extent
from flexattn.sparsity.offsets import Offsets, read_spans, split_states
from flexattn.sparsity.states import FULL, PARTIAL
from flexattn.templates.problem import Blocks
from flexattn.templates.torch.evaluate import Evaluator
from flexattn.templates.torch.walk import TILE_ELEMENTS
from flexattn.tracing.program import Mods


def classify(blocks: Blocks, mods: Mods, extent: Extent, first_b: int = 0) -> None:
    mask, lengths, bottom_right = binding.lowered_mask(mods, extent), extent[2:4], extent.bottom_right
    device, parts = blocks.states.device, [(blocks.states, lengths)]
    faults = bounds.faults(mask, bounds.unproved(mask, mods, extent), ())
    assert faults.mask is not None
    judge = Evaluator(intervals.over_blocks(faults.mask, faults.of_mask), mods, device)
    evaluate = Evaluator([mask], mods, device)
    if blocks.built_for:
        spans = read_spans(Offsets(*blocks.built_for), *lengths)
        parts = list(zip(split_states(blocks.states, spans, blocks.size), [s.lengths for s in spans], strict=True))
    for b, (states, (q_len, kv_len)) in enumerate(parts, first_b):
        if states.numel():
            queries, keys = _positions(q_len, blocks.size[0], device), _positions(kv_len, blocks.size[1], device)
            _fill(states, judge, evaluate, b, queries + (kv_len - q_len) * bottom_right, keys)
            # A block that overhangs a length is never full.
            states[:, :, q_len // blocks.size[0] :].clamp_(max=PARTIAL)
            states[..., kv_len // blocks.size[1] :].clamp_(max=PARTIAL)


def _positions(length: int, size: int, device: torch.device) -> torch.Tensor:
    """A row for each block. The last one is filled up with its last position."""
    firsts = torch.arange(0, length, size, device=device)
    return (firsts[:, None] + torch.arange(min(size, length), device=device)).clamp(max=length - 1).int()


def _fill(
    states: torch.Tensor, judge: Evaluator, evaluate: Evaluator, first_b: int, queries: torch.Tensor, keys: torch.Tensor
) -> None:
    """A band of blocks at a time. Its dimensions are batch, heads, query blocks, key blocks and positions."""
    batch, heads, _, columns = states.shape
    entries = torch.arange(max(batch, heads), dtype=torch.int32, device=states.device)
    shared = {"b": entries[:batch].view(-1, 1, 1, 1, 1) + first_b, "h": entries[:heads].view(-1, 1, 1, 1)}
    shared |= {"kv": keys, "kv_low": keys[:, :1], "kv_high": keys[:, -1:]}
    height = max(1, TILE_ELEMENTS // (8 * batch * heads * columns))
    for band, q in zip(states.split(height, 2), queries[:, None].split(height), strict=True):
        verdict = judge(shared | {"q": q, "q_low": q[..., :1], "q_high": q[..., -1:]})
        surely, possibly = (answer.expand(*band.shape, 1)[..., 0] for answer in verdict)
        band.copy_(surely.to(torch.uint8) * FULL)
        for places in (possibly & ~surely).nonzero().split(max(1, TILE_ELEMENTS // (q.shape[2] * keys.shape[1]))):
            b, h, row, column = places.unbind(1)
            if len(places):
                own = {"b": b.int().view(-1, 1, 1) + first_b, "h": h.int().view(-1, 1, 1), "kv": keys[column, None]}
                band[b, h, row, column] = _pair_by_pair(evaluate, own, q[row].mT)


def _pair_by_pair(evaluate: Evaluator, parameters: dict[str, torch.Tensor], queries: torch.Tensor) -> torch.Tensor:
    """The states of some blocks. `queries` is (blocks, positions, 1)."""
    lowest, highest = [], []
    for q in queries.split(max(1, TILE_ELEMENTS // parameters["kv"].numel()), 1):
        (visible,) = evaluate(parameters | {"q": q})
        evaluate.check_mask(parameters | {"q": q})
        pairs = visible.expand(torch.broadcast_shapes(visible.shape, (len(q), 1, 1))).flatten(1).view(torch.uint8)
        lowest.append(pairs.amin(1))
        highest.append(pairs.amax(1))
    return torch.stack(lowest).amin(0) + torch.stack(highest).amax(0)  # hidden, partial and full are 0, 1 and 2
