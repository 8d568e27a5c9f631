"""Builds a mask's block states and work lists on the GPU, without waiting for it."""

from typing import Any, NamedTuple

import torch

from flexattn.inductor import binding
from flexattn.inductor.launcher import Float32, Literal, Template
from flexattn.inductor.target import target_of
from flexattn.sparsity.states import count_blocks
from flexattn.templates.common import blocks as kernels
from flexattn.templates.problem import Blocks, Problem
from flexattn.tracing.program import Mods

_CLASSIFY = Template(kernels.classify_blocks, aligned=())
_CLASSIFY_SMALL = Template(kernels.classify_small_blocks, aligned=())
_LIST_TILES = Template(kernels.list_tiles, aligned=())

#: How much of what the programs stream through may be in use at once, and still come from the L2 cache.
_L2_BUDGET = 24 << 20


class Plan(NamedTuple):
    """The work list of one tiling. Each tensor starts with (mask batch, mask heads, row tiles)."""

    counts: torch.Tensor  # int32 (..., 2): masked entries, and all entries
    entries: torch.Tensor  # (..., column tiles + 1): the spare one lets a kernel read ahead
    order: torch.Tensor  # (...): the row tiles, from the heaviest down


class Work(NamedTuple):
    """The number of items, and the arguments that `common.schedule` and `common.scores` describe."""

    items: int
    arguments: dict[str, Any]


def classify(states: torch.Tensor, mods: Mods, lengths: tuple[int, int], size: tuple[int, int], shift: int) -> None:
    """Fill `states` by evaluating `mask_mod` on every pair."""
    bound = binding.bind(mods, target_of(states.device), torch.float32)
    step = 64 if min(size) > 32 else 32
    template, programs = _CLASSIFY, states.numel()
    if size[0] * size[1] <= 256:
        batch, heads, rows, columns = states.shape
        template, programs = _CLASSIFY_SMALL, batch * heads * count_blocks(rows, step) * count_blocks(columns, step)
    template.launch(
        programs,
        bound.source,
        {"num_warps": 4},
        states=states,
        sizes=(states.shape[1], *lengths, shift),
        operands=bound.operands,
        BLOCK_Q=size[0],
        BLOCK_KV=size[1],
        STEP=step,
    )


def sizes_of(problem: Problem) -> tuple[Any, ...]:
    batch, heads, q_len, _ = problem.query.shape
    kv_batch, kv_heads, kv_len, _ = problem.key.shape
    group = heads // kv_heads
    readers = (batch - kv_batch + 1) * group
    return batch, heads, q_len, kv_len, kv_batch, group, problem.shift, Literal(1) if readers == 1 else readers


def scale_of(problem: Problem) -> Float32:
    return Float32(Literal(1.0) if problem.scale is None else problem.scale)


def schedule(problem: Problem, mods: binding.BoundMods, tile_q: int, tile_kv: int, key_rows: bool) -> Work:
    """The work of a kernel whose programs each own a tile of queries, or with `key_rows` of keys."""
    rows, columns = (problem.key, problem.query) if key_rows else (problem.query, problem.key)
    tiles = (tile_kv, tile_q) if key_rows else (tile_q, tile_kv)
    (batch, heads, row_length, _), column_length = rows.shape, columns.shape[2]
    row_tiles, column_tiles = count_blocks(row_length, tiles[0]), count_blocks(column_length, tiles[1])
    group = problem.query.shape[1] // problem.key.shape[1]
    streamed = column_length * (problem.key.shape[3] + problem.value.shape[3]) * problem.key.element_size()
    together = _L2_BUDGET // (4 * streamed * group) if key_rows else _L2_BUDGET // streamed * group
    walk = (
        row_tiles,
        column_tiles,
        batch * heads,
        heads,
        torch.sym_max(1, torch.sym_min(together, batch * heads)),
        column_tiles - column_length // tiles[1],
        row_length // tiles[0] if key_rows else row_tiles,
    )
    plan: tuple[Any, ...] = ()
    lookup: tuple[Any, ...] = ()
    if (blocks := problem.blocks) is not None:
        lists = _plan(blocks, (row_length, column_length), tiles, key_rows)
        plan = (*lists, *_broadcast_strides(lists.order)[:2])
        if blocks.size[0] % tile_q or blocks.size[1] % tile_kv:
            lookup = (blocks.states, *_broadcast_strides(blocks.states), *map(Literal, blocks.size))
    context = (scale_of(problem), mods.operands, lookup)
    return Work(row_tiles * batch * heads, {"sizes": sizes_of(problem), "walk": walk, "plan": plan, "context": context})


def _broadcast_strides(tensor: torch.Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _plan(blocks: Blocks, lengths: tuple[int, int], tiles: tuple[int, int], key_rows: bool) -> Plan:
    device = blocks.states.device
    # A CUDA graph only records the planning, and one stream must not read what another has yet to write.
    if blocks.plans is None or device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return _make_plan(blocks, lengths, tiles, key_rows)
    key = (lengths, blocks.size, tiles, key_rows, torch.cuda.current_stream(device).cuda_stream)
    if key not in blocks.plans:
        blocks.plans[key] = _make_plan(blocks, lengths, tiles, key_rows)
    return blocks.plans[key]


def _make_plan(blocks: Blocks, lengths: tuple[int, int], tiles: tuple[int, int], key_rows: bool) -> Plan:
    states = blocks.states
    strides, size = states.stride(), blocks.size
    if key_rows:
        strides, size = (*strides[:2], strides[3], strides[2]), (size[1], size[0])
    shape = (*states.shape[:2], count_blocks(lengths[0], tiles[0]))
    columns = count_blocks(lengths[1], tiles[1])
    counts = states.new_empty((*shape, 2), dtype=torch.int32)
    entries = states.new_empty((*shape, columns + 1), dtype=torch.int16 if 2 * columns < 2**15 else torch.int32)
    _LIST_TILES.launch(
        counts.numel() // 2,
        None,
        {"num_warps": 4},
        states=(states, *strides),
        counts=counts,
        entries=entries,
        sizes=(shape[1], *lengths),
        BLOCKS=size,
        TILES=tiles,
        KEY_ROWS=key_rows,
    )
    return Plan(counts, entries, counts[..., 1].argsort(dim=-1, descending=True, stable=True).contiguous())
