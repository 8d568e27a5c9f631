"""Launches the kernels that place a packed batch's sequences. Every size here follows from shapes, not from offsets."""

from collections.abc import Sequence
from typing import Any

import torch

from flexattn.compiler.target import interpreting
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.steps import Steps
from flexattn.sparsity.offsets import Offsets
from flexattn.templates.common import sequences
from flexattn.templates.problem import Blocks, Problem

_LAY_OUT = Template(sequences.lay_out, aligned=(), asserts=True)
_LIST_ITEMS = Template(sequences.list_items, aligned=())

_WARPS = 16

#: As `common.sequences` describes it. It is empty for a dense batch.
Placement = tuple[Any, ...]

#: The queries and the keys, as `common.sequences.lay_out` takes them
Sides = tuple[tuple[Any, ...], tuple[Any, ...]]


def lay_out(
    steps: Steps, sides: Sides, count: int, blocks: Blocks | None, tiles: tuple[int, int], key_rows: bool
) -> Placement:
    """`tiles` are the rows and the columns."""
    given = placement_arguments(steps, sides, count, blocks, _WARPS)
    _LAY_OUT.launch(steps, 1, None, {"num_warps": _WARPS}, **given, TILES=tiles, KEY_ROWS=key_rows)
    return given["placement"]


def placement_arguments(steps: Steps, sides: Sides, count: int, blocks: Blocks | None, warps: int) -> dict[str, Any]:
    """A new placement for `count` sequences, and what else any kernel that fills one takes."""
    built: tuple[Any, ...] = ()
    if blocks is not None:
        built = (*(tensor.contiguous() for tensor in blocks.built_for), blocks.states.shape[3])
        built += tuple(map(Literal, blocks.size))
    placement = (steps.new((sequences.PLACEMENT_FIELDS, count + 1), torch.int64), count)
    # A sequence for each thread: the kernel's time goes with its code's length. The interpreter scans one at a time.
    chunk = 32 if interpreting() else 32 * warps
    return {"placement": placement, "queries": sides[0], "keys": sides[1], "built": built, "CHUNK": chunk}


def sides_of_problem(problem: Problem) -> Sides:
    """It is packed, or paged, or both."""
    totals, kv_lens = (problem.query.shape[2], problem.extras.key_room(problem.key)), problem.extras.kv_lens
    queries, keys = (totals[:1], ()) if problem.offsets is None else sides_of(problem.offsets, totals)
    return queries, keys if kv_lens is None else (kv_lens.contiguous(), totals[1])


def sides_of(offsets: Offsets, totals: Sequence[int]) -> Sides:
    queries = _side(offsets.cu_seqlens_q, offsets.cu_seqlens_q_padded, totals[0])
    return queries, _side(offsets.cu_seqlens_k, offsets.cu_seqlens_k_padded, totals[1])


def _side(cumulative: torch.Tensor, padded: torch.Tensor | None, total: int) -> tuple[Any, ...]:
    cumulative = cumulative.contiguous()
    return cumulative, cumulative if padded is None else padded.contiguous(), total


def most_tiles(offsets: Offsets, total: int, tile: int) -> int:
    """Each sequence may end with a part of a tile, and the kernels want one more to be spare."""
    return total // tile + offsets.sequences + 1


def list_items(
    steps: Steps,
    placement: Placement,
    work_list: tuple[Any, ...],
    row_tiles: int,
    sizes: tuple[int, ...],
    tiles: tuple[int, int],
    key_rows: bool,
) -> tuple[Any, ...]:
    """`sizes` starts with the heads on the rows' side."""
    count = row_tiles * sizes[0]
    records = steps.new((count, sequences.ITEM_FIELDS.value), torch.int64)
    _LIST_ITEMS.launch(
        steps,
        row_tiles,
        None,
        {"num_warps": 1},
        records=records,
        placement=placement,
        work_list=work_list,
        sizes=sizes,
        TILES=tiles,
        KEY_ROWS=key_rows,
    )
    return records, count - 1
