"""Builds a mask's work lists on the GPU, without waiting for it."""

import dataclasses
from typing import Any, NamedTuple

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import Kernel, ModSource
from flexattn.compiler.windows import Window
from flexattn.compiler.writer import reads_a_tile
from flexattn.runtime import dropout
from flexattn.runtime.launcher import Float32, Literal, Template
from flexattn.runtime.steps import Steps
from flexattn.runtime.symbols import apply, larger, smaller
from flexattn.sparsity.offsets import most_blocks
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing
from flexattn.templates.common import blocks as kernels
from flexattn.templates.packing import Placement
from flexattn.templates.problem import Blocks, Problem

_LIST_TILES = Template(kernels.list_tiles, aligned=())
_ORDER_TILES = Template(kernels.order_tiles, aligned=())

#: How much of what the programs stream through may be in use at once, and still come from the L2 cache.
_L2_BUDGET = 24 << 20

#: Blocks that stay resident are up to 2% faster if they go through a dense batch with fewer heads at a time.
_RESIDENT_L2_BUDGET = 4 << 20

#: The last group of heads has this many items for each processor, so that its light ones fill the time that its heavy
#: ones take. With fewer, most processors would wait for a heavy item that was started late.
_LAST_ROUNDS = 4

#: The pass over the batch cuts it into runs, until there are this many programs for each processor.
_RUNS_A_PROCESSOR = 4


class WorkList(NamedTuple):
    """The work list of one tiling of a dense batch."""

    counts: torch.Tensor  # int32 (mask batch, mask heads, row tiles, 2): masked entries, and all entries
    entries: torch.Tensor  # (mask batch, mask heads, row tiles * (column tiles + 1)): a kernel may read one ahead
    order: torch.Tensor  # (mask batch, mask heads, row tiles): the row tiles, from the heaviest down


class Work(NamedTuple):
    items: int
    source: ModSource
    arguments: dict[str, Any]  # those that `common.schedule` and `common.scores` describe
    placement: Placement
    key: torch.Tensor  # the problem's, or copies without their padding
    value: torch.Tensor


class Tiling(NamedTuple):
    """Each pair is of the rows and of the columns."""

    lengths: tuple[int, int]
    tiles: tuple[int, int]
    key_rows: bool
    rising: bool = False  # lists go by position, and not masked tiles first


def sizes_of(problem: Problem) -> tuple[Any, ...]:
    batch, heads, q_len, _ = problem.query.shape
    kv_batch, kv_heads, kv_len, _ = problem.key.shape
    group = heads // kv_heads
    readers = (batch - kv_batch + 1) * group
    return batch, heads, q_len, kv_len, kv_batch, group, problem.shift, Literal(1) if readers == 1 else readers


def scale_of(problem: Problem) -> Float32:
    return Float32(Literal(1.0) if problem.scale is None else problem.scale)


def schedule(
    problem: Problem, mods: CallMods, tile_q: int, tile_kv: int, kernel: Kernel, run: int = 0, rising: bool = False
) -> Work:
    """The work of a kernel whose programs each own a tile of queries, or of keys. A walk over the batch may fix
    its `run` of entries."""
    key_rows, bound = kernel.key_rows, mods.for_kernel(kernel)
    blocks, lengths = problem.blocks, (problem.query.shape[2], problem.key.shape[2])
    tiling = Tiling(lengths[::-1], (tile_kv, tile_q), True) if key_rows else Tiling(lengths, (tile_q, tile_kv), False)
    tiling = tiling._replace(rising=rising)
    placement: Placement = ()
    if problem.offsets is not None:
        sides = packing.sides_of_problem(problem)
        placement = packing.lay_out(problem.steps, sides, problem.offsets.sequences, blocks, tiling.tiles, key_rows)
    if placement:
        arguments = _packed_work(problem, tiling, placement)
    elif kernel.over_batch:
        items = problem.query.shape[1] * count_blocks(lengths[0], tile_q)
        runs = smaller(larger(1, _RUNS_A_PROCESSOR * problem.target.processors // items), problem.query.shape[0])
        runs = count_blocks(problem.query.shape[0], run) if run else runs
        unlisted = dataclasses.replace(problem, blocks=None) if problem.mask_varies_by_entry else problem
        arguments = _dense_work(unlisted, tiling, _L2_BUDGET, runs)
    elif shares_a_bias(mods, kernel):
        arguments = _dense_work(problem, tiling, _L2_BUDGET, shares_bias=True)
    else:
        arguments = _dense_work(problem, tiling, _RESIDENT_L2_BUDGET if kernel.gluon and not key_rows else _L2_BUDGET)
    arguments["window"] = () if problem.window is None else _window_in_tiles(problem.window, tiling)
    lookup = blocks is not None and not problem.window and bool(blocks.size[0] % tile_q or blocks.size[1] % tile_kv)
    lookup |= kernel.over_batch and problem.mask_varies_by_entry
    arguments |= {"sizes": sizes_of(problem), "context": context_of(problem, bound.operands, lookup)}
    # A tile's loads can stop at one bound, and not at one for each block.
    key, value = problem.real_keys_and_values() if lookup else (problem.key, problem.value)
    return Work(arguments["walk"][0] * arguments["walk"][2], bound.source, arguments, placement, key, value)


def shares_a_bias(mods: CallMods, kernel: Kernel) -> bool:
    """Whether the batch entries read the same tiles of one."""
    return any(reads_a_tile(load) and "b" not in load.inputs for load in codegen.loads_in_loop(mods.simplified, kernel))


def _last_rows_first(window: Window | None, key_rows: bool) -> bool:
    """Whether the first row tiles are the lightest, as a causal mask's queries are."""
    return window is not None and (window.last is None) == key_rows


def _window_in_tiles(window: Window, tiling: Tiling) -> tuple[Any, ...]:
    """As `common.windows.Window` describes it."""
    first, last = window.limits
    limits = (-last, -first) if tiling.key_rows else (first, last)
    return *limits, Literal(int(_last_rows_first(window, tiling.key_rows)))


def context_of(problem: Problem, operands: tuple[Any, ...], looks_up_states: bool) -> tuple[Any, ...]:
    """As `common.context` describes it."""
    blocks, extras = problem.blocks, problem.extras
    draws: tuple[Any, ...] = ()
    if extras.seeds is not None:
        gain, threshold = Float32(1 / (1 - extras.dropout_p)), apply(dropout.threshold, extras.dropout_p)
        draws = (extras.seeds.contiguous(), problem.query.shape[1], threshold, gain)
    return scale_of(problem), operands, lookup_of(blocks) if looks_up_states else (), key_counts_of(blocks), draws


def lookup_of(blocks: Blocks | None) -> tuple[Any, ...]:
    return () if blocks is None else (blocks.states, *_broadcast_strides(blocks.states), *map(Literal, blocks.size))


def key_counts_of(blocks: Blocks | None) -> tuple[Any, ...]:
    if blocks is None or blocks.key_counts is None:
        return ()
    return blocks.key_counts.contiguous(), Literal(blocks.size[1])


def _cache_room(problem: Problem, key_rows: bool, budget: int) -> tuple[int, int]:
    """How many columns fit in that much of the L2 cache, and how many heads on the rows' side read the same ones."""
    group = problem.query.shape[1] // problem.key.shape[1]
    column_bytes = (problem.key.shape[3] + problem.value.shape[3]) * problem.key.element_size()
    return (budget // (4 * column_bytes * group), 1) if key_rows else (budget // column_bytes, group)


def _dense_work(
    problem: Problem, tiling: Tiling, budget: int, runs: int | None = None, shares_bias: bool = False
) -> dict[str, Any]:
    """`runs` stands in for the batch size.

    Batch entries that share a bias for each pair run side by side, to find its tiles in L2. They go a head at a time,
    which reads longer stretches of the bias and is 3% faster. Without a mask that holds to the end: no item is heavy.
    """
    (row_length, column_length), tiles, key_rows, _ = tiling
    batch, heads = (problem.key if key_rows else problem.query).shape[:2]
    batch = batch if runs is None else runs
    row_tiles, column_tiles = count_blocks(row_length, tiles[0]), count_blocks(column_length, tiles[1])
    columns_in_cache, sharing = _cache_room(problem, key_rows, budget)
    together = larger(1, smaller(columns_in_cache // column_length * sharing, batch * heads))
    last_items = _LAST_ROUNDS * problem.target.processors
    if shares_bias:
        together = smaller(together, batch)
        last_items = 0 if problem.blocks is None and problem.window is None else last_items
    walk = (
        row_tiles,
        column_tiles,
        batch * heads,
        heads,
        together,
        column_tiles - column_length // tiles[1],
        row_length // tiles[0] if key_rows else row_tiles,
        larger(0, batch * heads - larger(together, count_blocks(last_items, row_tiles))),
        *([batch] if shares_bias else []),
    )
    work_list: tuple[Any, ...] = ()
    if problem.blocks is not None and problem.window is None:
        lists = _work_list(problem.steps, problem.blocks, tiling)
        # Not the list's own strides. Inductor takes a launch to write its lists, so it copies those that the forward
        # saved, and torch 2.11 fails at that if one of their symbolic strides is an argument too.
        mask_batch, mask_heads, rows = lists.order.shape
        work_list = (*lists, 0 if mask_batch == 1 else mask_heads * rows, 0 if mask_heads == 1 else rows)
    return {"walk": walk, "work_list": work_list, "items": ()}


def _packed_work(problem: Problem, tiling: Tiling, placement: Placement) -> dict[str, Any]:
    """Never kept, since the offsets may change in place."""
    assert problem.offsets is not None
    row_tiles = packing.most_tiles(problem.offsets, tiling.lengths[0], tiling.tiles[0])
    if problem.blocks is None or problem.window is not None:
        return listed_items(problem, tiling, placement, row_tiles)
    room = most_blocks(problem.offsets.sequences, tiling.lengths, tiling.tiles) + row_tiles
    return listed_items(problem, tiling, placement, row_tiles, problem.blocks, room)


def listed_items(
    problem: Problem, tiling: Tiling, placement: Placement, row_tiles: int, blocks: Blocks | None = None, room: int = 0
) -> dict[str, Any]:
    """The arguments that give each item a record. With `blocks` each has a list too, in a head's `room`."""
    _, tiles, key_rows, _ = tiling
    heads = (problem.key if key_rows else problem.query).shape[1]
    work_list: tuple[Any, ...] = ()
    if blocks is not None:
        counts, entries = _list_tiles(problem.steps, blocks, tiling, placement, row_tiles, room)
        work_list = (counts, entries, _broadcast_strides(counts)[1], _broadcast_strides(entries)[1])
    last_rows_first = _last_rows_first(problem.window, key_rows)
    sizes = (heads, *_cache_room(problem, key_rows, _L2_BUDGET), int(problem.bottom_right), int(last_rows_first))
    items = packing.list_items(problem.steps, placement, work_list, row_tiles, sizes, tiles, key_rows)
    return {"walk": (row_tiles, 0, heads), "work_list": work_list, "items": items}


def _broadcast_strides(tensor: torch.Tensor) -> list[int]:
    return [0 if size == 1 else stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _work_list(steps: Steps, blocks: Blocks, tiling: Tiling) -> WorkList:
    def make() -> WorkList:
        rows, columns = map(count_blocks, tiling.lengths, tiling.tiles)
        counts, entries = _list_tiles(steps, blocks, tiling, (), rows, rows * (columns + 1))
        order = steps.new(counts.shape[:3], torch.int32)
        _ORDER_TILES.launch(steps, order.numel(), None, {"num_warps": 1}, counts=counts, order=order, sizes=(rows,))
        return WorkList(counts, entries, order)

    if not blocks.is_built or blocks.key_counts is not None:  # the user holds the tensors that it follows from
        return make()
    key = (*blocks.size, *tiling.lengths, *tiling.tiles, tiling.key_rows, tiling.rising)
    return steps.shared(blocks.states, blocks.follows_mod, key, make)


def _list_tiles(
    steps: Steps, blocks: Blocks, tiling: Tiling, placement: Placement, row_tiles: int, room: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The counts, and the entries, with `room` for them in each head."""
    states, (lengths, tiles, key_rows, rising) = blocks.states, tiling
    strides, size = states.stride(), blocks.size
    if key_rows:
        strides, size = (*strides[:2], strides[3], strides[2]), (size[1], size[0])
    few_columns = 2 * count_blocks(lengths[1], tiles[1]) < 2**15
    counts = steps.new((*states.shape[:2], row_tiles, 2), torch.int32)
    entries = steps.new((*states.shape[:2], room), torch.int16 if few_columns else torch.int32)
    _LIST_TILES.launch(
        steps,
        counts.numel() // 2,
        None,
        {"num_warps": 1},
        states=states,
        strides=(*strides, room),
        key_counts=key_counts_of(blocks),
        placement=placement,
        counts=counts,
        entries=entries,
        sizes=(states.shape[1], *lengths, row_tiles),
        BLOCKS=size,
        TILES=tiles,
        KEY_ROWS=key_rows,
        RISING=int(rising),
    )
    return counts, entries
