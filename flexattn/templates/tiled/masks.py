"""Builds a mask's block states in PyTorch operations."""

import torch

from flexattn.inductor import binding, lowering
from flexattn.sparsity.offsets import Offsets, read_spans, split_states
from flexattn.sparsity.states import FULL, HIDDEN, PARTIAL
from flexattn.templates.problem import Blocks
from flexattn.templates.tiled.evaluate import Evaluator
from flexattn.templates.tiled.walk import TILE_ELEMENTS, positions
from flexattn.tracing.program import Mods


def classify(blocks: Blocks, mods: Mods, lengths: tuple[int, int], bottom_right: bool) -> None:
    """Fill the states by evaluating `mask_mod` on every pair."""
    mask = lowering.lower(mods.program, binding.specialised_ints(mods)).mask
    assert mask is not None
    evaluate, parts = Evaluator([mask], mods, blocks.states.device), [(blocks.states, lengths)]
    if blocks.built_for:
        spans = read_spans(Offsets(*blocks.built_for), *lengths)
        parts = list(zip(split_states(blocks.states, spans, blocks.size), [s.lengths for s in spans], strict=True))
    for b, (states, (q_len, kv_len)) in enumerate(parts):
        if states.numel():
            _fill(states, evaluate, b, (q_len, kv_len), blocks.size, kv_len - q_len if bottom_right else 0)


def _fill(
    states: torch.Tensor, evaluate: Evaluator, b: int, lengths: tuple[int, int], size: tuple[int, int], shift: int
) -> None:
    """A few rows at a time. `b` is the number of the first batch entry."""
    (batch, heads, _, columns), (q_len, kv_len) = states.shape, lengths
    entries = (slice(b, b + batch), slice(0, heads))
    step = max(1, TILE_ELEMENTS // (batch * heads * kv_len))
    block_of_key = (torch.arange(kv_len, device=states.device) // size[1]).expand(batch, heads, kv_len)
    for row, top in enumerate(range(0, q_len, size[0])):
        seen = states.new_zeros((batch, heads, kv_len), dtype=torch.int32)
        for first in range(top, bottom := min(top + size[0], q_len), step):
            rows = slice(first + shift, min(first + step, bottom) + shift)
            (visible,) = evaluate(positions(*entries, rows, slice(0, kv_len), states.device))
            evaluate.check_reads(visible)
            seen += visible.expand(batch, heads, rows.stop - rows.start, kv_len).sum(2, dtype=torch.int32)
        pairs = seen.new_zeros((batch, heads, columns), dtype=torch.int64).scatter_add_(2, block_of_key, seen.long())
        states[:, :, row] = torch.where(pairs == size[0] * size[1], FULL, torch.where(pairs > 0, PARTIAL, HIDDEN))
