"""The tiles that the TORCH backend visits."""

import dataclasses
import itertools
from collections.abc import Iterator

import torch

from flexattn.compiler.windows import Window
from flexattn.sparsity.offsets import Span, read_spans, split_states
from flexattn.sparsity.states import FULL, HIDDEN, count_blocks, demote_short
from flexattn.templates.problem import Blocks, Problem, Tangents

#: The most scores that a tile holds, unless batch and heads alone make more of the narrowest one.
TILE_ELEMENTS = 1 << 21


@dataclasses.dataclass(frozen=True)
class Band:
    """Some queries of some heads, and the runs of keys that they see."""

    batch: slice
    heads: slice
    rows: slice
    states: torch.Tensor | None  # the (query blocks, key blocks) of these heads
    runs: list[tuple[slice, bool]]  # keys, and whether any pair among them may be hidden


def sequences(problem: Problem) -> Iterator[tuple[Problem, Span]]:
    """Each sequence of a packed batch that has both queries and keys, as a dense problem."""
    assert problem.offsets is not None
    spans, blocks = read_spans(problem.offsets, problem.query.shape[2], problem.key.shape[2]), problem.blocks
    masks = blocks and [Blocks(states, blocks.size) for states in split_states(blocks.states, spans, blocks.size)]
    for b, span in enumerate(spans):
        if all(span.lengths):
            alone = dataclasses.replace(
                problem,
                query=problem.query[:, :, span.queries],
                key=problem.key[:, :, span.keys],
                value=problem.value[:, :, span.keys],
                blocks=masks[b] if masks else None,
                offsets=None,
                chosen=problem.chosen_for(0, span.queries),
                sequence=b,
                tangents=problem.tangents and _within(problem.tangents, span),
            )
            yield alone, span


def _within(tangents: Tangents, span: Span) -> Tangents:
    key, value = tangents.key[:, :, span.keys], tangents.value[:, :, span.keys]
    return tangents._replace(query=tangents.query[:, :, span.queries], key=key, value=value)


def bands(problem: Problem) -> Iterator[Band]:
    batch, heads, q_len, _ = problem.query.shape
    kv_len, blocks = problem.key.shape[2], problem.blocks
    mask_batch, mask_heads = blocks.states.shape[:2] if blocks else (1, 1)
    # Tiles follow the blocks where they can, so that exactly the hidden ones are skipped.
    height, width = (size if 32 <= size <= 512 else 128 for size in problem.block_size or (256, 128))
    together = (batch // mask_batch) * (heads // mask_heads)
    longest_run = max(1, TILE_ELEMENTS // (together * min(height, q_len) * width))
    for b, h, top in itertools.product(range(mask_batch), range(mask_heads), range(0, q_len, height)):
        rows = slice(top, min(top + height, q_len))
        states = blocks.states[b, h] if blocks else None
        kinds: list[bool | None] = [False] * count_blocks(kv_len, width)
        if problem.window is not None:
            kinds = _kinds_in_window(problem, problem.window, rows, height, width)
        elif blocks is not None and states is not None:
            touched = states[rows.start // blocks.size[0] : count_blocks(rows.stop, blocks.size[0])]
            if blocks.key_counts is not None:
                touched = demote_short(touched, blocks.key_counts, blocks.size[1])
            kinds = _tile_kinds(touched, blocks.size[1], width, kv_len)
        yield Band(
            slice(b, b + 1) if mask_batch > 1 else slice(0, batch),
            slice(h, h + 1) if mask_heads > 1 else slice(0, heads),
            rows,
            states,
            list(_runs(kinds, width, longest_run, kv_len)),
        )


def _tile_kinds(states: torch.Tensor, block_width: int, width: int, kv_len: int) -> list[bool | None]:
    """For each tile of keys: None if it is hidden, else whether it needs the mask."""
    lowest, highest = states.amin(0).tolist(), states.amax(0).tolist()
    kinds: list[bool | None] = []
    for left in range(0, kv_len, width):
        touched = slice(left // block_width, count_blocks(min(left + width, kv_len), block_width))
        kinds.append(None if max(highest[touched]) == HIDDEN else min(lowest[touched]) != FULL)
    return kinds


def _kinds_in_window(problem: Problem, window: Window, rows: slice, height: int, width: int) -> list[bool | None]:
    """As `_tile_kinds`. A tile that overhangs is masked here too, so that both ways round alike."""
    (first, last), kv_len = window.limits, problem.key.shape[2]
    top, bottom = rows.start + problem.shift, rows.stop - 1 + problem.shift
    kinds: list[bool | None] = []
    for left in range(0, kv_len, width):
        least, most = left - bottom, min(left + width, kv_len) - 1 - top
        overhangs = left + width > kv_len or rows.stop - rows.start < height
        kinds.append(None if most < first or least > last else least < first or most > last or overhangs)
    return kinds


def _runs(kinds: list[bool | None], width: int, longest: int, kv_len: int) -> Iterator[tuple[slice, bool]]:
    first = 0
    for kind, alike in itertools.groupby(kinds):
        end = first + len(list(alike))
        if kind is not None:
            for start in range(first, end, longest):
                yield slice(start * width, min(min(start + longest, end) * width, kv_len)), kind
        first = end


def positions(batch: slice, heads: slice, rows: slice, keys: slice, device: torch.device) -> dict[str, torch.Tensor]:
    """b, h, q and kv, each along its own one of four dimensions."""
    spans = {"b": batch, "h": heads, "q": rows, "kv": keys}
    ranges = {name: torch.arange(at.start, at.stop, dtype=torch.int32, device=device) for name, at in spans.items()}
    return {name: ranges[name].view(*[1] * axis, -1, *[1] * (3 - axis)) for axis, name in enumerate(ranges)}
