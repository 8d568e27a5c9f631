"""What the launches for chosen keys have in common."""

from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.symbols import smaller
from flexattn.sparsity.chosen import ChosenKeys
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, scheduling
from flexattn.templates.caches import page_checks
from flexattn.templates.paged.states import place_sequences
from flexattn.templates.problem import Problem
from flexattn.templates.triton import tiles
from flexattn.templates.triton.backend import demand_of, precision_of

Tensor = torch.Tensor

TENSORS = ("query", "key", "value", "out", "parts", "grad_out", "dq", "dk", "dv")
_PLACE = Template(place_sequences, aligned=(), asserts=True)

ROLE = codegen.Kernel(key_rows=False, head_rows=True)
_PLACING_WARPS = 4


def tiling_for(kernel: str, problem: Problem, mods: CallMods, *others: Tensor) -> tiles.Tiling:
    assert problem.chosen is not None
    group, demand = problem.query.shape[1] // problem.key.shape[1], demand_of(problem, mods, ROLE, *others)
    tuning, in_blocks = None if problem.invariant else problem.tuning, problem.chosen.block_size > 1
    return tiles.choose_for_lists(kernel, group, in_blocks, problem.target, demand, tuning)


def count_head_tiles(problem: Problem, tiling: tiles.Tiling) -> int:
    (batch, heads, q_len, _), kv_heads = problem.query.shape, problem.key.shape[1]
    return batch * q_len * kv_heads * count_blocks(heads // kv_heads, tiling.rows)


def places_of(problem: Problem, tiling: tiles.Tiling, pages: tuple[Any, ...] = (), splits: int = 1) -> dict[str, Any]:
    """What a program needs to find its query and its heads."""
    assert problem.chosen is not None
    placement: packing.Placement = ()
    if problem.is_packed or problem.is_paged:
        sides, sequences = packing.sides_of_problem(problem), problem.extent.batch
        given = packing.placement_arguments(problem.steps, sides, sequences, None, _PLACING_WARPS)
        given |= {"pages": pages, "taken": (), "TILES": (64, 64)}
        _PLACE.launch(problem.steps, 1 + page_checks(problem), None, {"num_warps": _PLACING_WARPS}, **given)
        placement = given["placement"]
    return {
        "sizes": scheduling.sizes_of(problem),
        "walk": (problem.key.shape[1], int(problem.bottom_right), problem.chosen.slots, splits),
        "placement": placement,
        "ROWS": tiling.rows,
        "PACKED": problem.is_packed,
    }


def lists_of(problem: Problem, others: ChosenKeys | None = None) -> tuple[Any, ...]:
    """The call's own, or some others of that shape."""
    assert problem.chosen is not None
    indices, block_size = others or problem.chosen
    head_stride = indices.stride(1) * smaller(indices.shape[1] - 1, 1)
    return (
        indices,
        indices.stride(2 if problem.is_packed else 0),
        head_stride,
        *indices.stride()[2:],
        Literal(block_size),
    )


def launch(
    template: Template,
    programs: int,
    problem: Problem,
    mods: CallMods,
    role: codegen.Kernel,
    tiling: tiles.Tiling,
    **given: Any,
) -> None:
    bound = mods.for_kernel(role)
    template.launch(
        problem.steps,
        programs,
        bound.source,
        {"num_warps": tiling.warps, "num_stages": tiling.stages},
        context=scheduling.context_of(problem, bound.operands, looks_up_states=False),
        **{"lists": lists_of(problem)} | given,
    )


def tile_arguments(problem: Problem, tiling: tiles.Tiling) -> dict[str, Any]:
    return {"TILE": tiling.columns, "PRECISION": precision_of(problem)}
