"""Launches the kernels that make a paged prefill's work list. Every size here follows from shapes."""

from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import Kernel
from flexattn.runtime.launcher import Template
from flexattn.runtime.symbols import smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, scheduling
from flexattn.templates.caches import page_checks
from flexattn.templates.paged.states import GROUP, WORD, judge_tiles, place_sequences
from flexattn.templates.problem import Blocks, Problem
from flexattn.templates.scheduling import Work

_PLACE = Template(place_sequences, aligned=(), asserts=True)
_JUDGE = Template(judge_tiles, aligned=())

_WARPS = 4

#: For each processor
_PROGRAMS = 4


def new_presence(problem: Problem, tile: int) -> tuple[torch.Tensor, int]:
    """As `states` describes it. An empty row visits one tile past the end."""
    words = (count_blocks(problem.extent.kv_len, tile) + 1) * (tile // WORD.value)
    return problem.steps.new((problem.extent.batch, words), torch.int32), words


def schedule(
    problem: Problem,
    mods: CallMods,
    tiles: tuple[int, int],
    kernel: Kernel,
    pages: tuple[Any, ...],
    fewest: int,
    presence: tuple[Any, ...] = (),
) -> Work:
    """Of the sequences that have at least the `fewest` queries. Any others go to a kernel that checks the pages."""
    steps, (sequences, heads, q_len, room, *_) = problem.steps, problem.extent
    given = packing.placement_arguments(steps, packing.sides_of_problem(problem), sequences, None, _WARPS)
    given |= {"pages": () if fewest else pages, "taken": (fewest, q_len) if fewest else (), "TILES": tiles}
    _PLACE.launch(steps, 1 if fewest else 1 + page_checks(problem), None, {"num_warps": _WARPS}, **given)
    row_tiles = sequences * count_blocks(q_len, tiles[0]) + 1  # the kernels want one to be spare
    if problem.is_packed:
        row_tiles = q_len // tiles[0] + (smaller(sequences, q_len // fewest) if fewest else sequences) + 1
    columns, placement = count_blocks(room, tiles[1]), given["placement"]
    mask_heads = heads if mods.lowered.mask is not None and "h" in mods.lowered.mask.inputs else 1
    states = steps.new((1, mask_heads, 1, row_tiles * (columns + 1)), torch.uint8)
    source, operands = mods.for_kernel(Kernel(key_rows=False))
    _JUDGE.launch(
        steps,
        smaller(_PROGRAMS * problem.target.processors, mask_heads * row_tiles * count_blocks(columns, GROUP.value)),
        source,
        {"num_warps": _WARPS},
        states=(states, states.shape[3]),
        presence=presence,
        pages=pages,
        placement=placement,
        sizes=(mask_heads, int(problem.bottom_right)),
        context=scheduling.context_of(problem, operands, looks_up_states=False),
        TILES=tiles,
    )
    tiling = scheduling.Tiling((q_len, room), tiles, key_rows=False, rising=problem.invariant)
    arguments = scheduling.listed_items(problem, tiling, placement, row_tiles, Blocks(states, tiles), states.shape[3])
    source, operands = mods.for_kernel(kernel)
    context = scheduling.context_of(problem, operands, looks_up_states=False)
    arguments |= {"window": (), "sizes": scheduling.sizes_of(problem), "context": context}
    return Work(row_tiles * heads, source, arguments, placement, problem.key, problem.value)
