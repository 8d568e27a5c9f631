"""Turns each sequence of a paged cache into a dense problem, for the TORCH backend."""

import dataclasses
from collections.abc import Iterator

import torch

from flexattn.compiler import lowering
from flexattn.compiler.extent import Extent
from flexattn.runtime.spec import Extras
from flexattn.sparsity.offsets import Span, read_queries
from flexattn.sparsity.states import FULL, count_blocks
from flexattn.templates.problem import Blocks, Problem
from flexattn.templates.torch import masks

_BLOCK = 128


def paged_sequences(problem: Problem) -> Iterator[tuple[Problem, Span]]:
    """Those that have both queries and keys. One sequence's pages are copied at a time."""
    extras, q_len = problem.extras, problem.query.shape[2]
    assert extras.page_table is not None and extras.kv_lens is not None
    rows = read_queries(problem.offsets, q_len) if problem.offsets else [slice(0, q_len)] * len(problem.query)
    for b, (queries, kv_len) in enumerate(zip(rows, extras.kv_lens.tolist(), strict=True)):
        span = Span(queries, slice(0, kv_len))
        if all(span.lengths):
            pages = extras.page_table[b, : count_blocks(kv_len, problem.key.shape[2])]
            blocks = _blocks(problem, b, span.lengths, pages >= 0)
            entry = 0 if problem.offsets else b
            alone = dataclasses.replace(
                problem,
                query=problem.query[entry, None, :, queries],
                key=_gathered(problem.key, pages, kv_len, extras.k_scale),
                value=_gathered(problem.value, pages, kv_len, extras.v_scale),
                blocks=blocks,
                block_size=None if blocks is None else blocks.size,
                offsets=None,
                extras=Extras(extras.sink),
                chosen=problem.chosen_for(entry, queries),
                sequence=b,
            )
            yield alone, span


def _gathered(cache: torch.Tensor, pages: torch.Tensor, length: int, scale: torch.Tensor | None) -> torch.Tensor:
    rows = cache.transpose(0, 1)[:, pages].flatten(1, 2)[None, :, :length]
    return rows if scale is None else rows.to(scale.dtype) * scale[:, None, None]


def _blocks(problem: Problem, b: int, lengths: tuple[int, int], is_page: torch.Tensor) -> Blocks | None:
    """A page of -1 becomes a block that has no real key."""
    mask = lowering.outline(problem.mods.program).mask if problem.chosen is None else None
    size, key_counts = (_BLOCK, _BLOCK), None
    if not is_page.all():
        size, key_counts = (_BLOCK, problem.key.shape[2]), is_page * problem.key.shape[2]
    elif mask is None:
        return None
    heads = problem.query.shape[1] if mask and "h" in mask.inputs else 1
    states = problem.query.new_full((1, heads, *map(count_blocks, lengths, size)), FULL, dtype=torch.uint8)
    blocks = Blocks(states, size, key_counts=key_counts)
    if mask is not None:
        masks.classify(blocks, problem.mods, Extent(b + 1, heads, *lengths, problem.bottom_right, False), b)
    return blocks
