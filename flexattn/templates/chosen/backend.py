"""Launches the kernels for chosen keys. Every size here follows from shapes, so a CUDA graph replays on new lists."""

from collections.abc import Mapping
from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.options import MOST_SPLITS
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import fixed_point, packing, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.caches import cache_arguments, page_checks
from flexattn.templates.chosen.backward import attention_chosen_backward
from flexattn.templates.chosen.forward import attention_chosen, merge_chosen, weigh_chosen
from flexattn.templates.chosen.lists import place_sequences
from flexattn.templates.decoding.sharing import FEWEST_KEYS, RESIDENT
from flexattn.templates.problem import SATURATED, Gradients, Problem, Results
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.triton import tiles
from flexattn.templates.triton.backend import demand_of, precision_of

Tensor = torch.Tensor

_TENSORS = ("query", "key", "value", "out", "parts", "grad_out", "dq", "dk", "dv")
_PLACE = Template(place_sequences, aligned=(), asserts=True)
_FORWARD = Template(attention_chosen, _TENSORS, asserts=True)
_MERGE = Template(merge_chosen, _TENSORS)
_BACKWARD = Template(attention_chosen_backward, _TENSORS)
_WEIGH = Template(weigh_chosen, _TENSORS, asserts=True)

_ROLE = codegen.Kernel(key_rows=False, head_rows=True)
_PLACING_WARPS = 4


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.for_chosen_keys(problem, tabulation.prepare(problem))
    cache, tiling = cache_arguments(problem), _tiling(tiles.FORWARD, problem, mods)
    programs, shared = share(problem, results, tiling, cache["pages"])
    pins = problem.invariant and problem.target.nvidia
    _launch(_FORWARD, programs, problem, mods, _ROLE, tiling, **cache, **shared, PINS=pins)
    merge(problem, tiling, shared)
    row_passes.clear_padding_of_results(problem, shared["placement"], results)


def share(
    problem: Problem, results: Results, tiling: tiles.Tiling, pages: tuple[Any, ...], resident: int = RESIDENT
) -> tuple[int, dict[str, Any]]:
    """A forward's programs, and the arguments that it has in common with the merge."""
    head_tiles = _head_tiles(problem, tiling)
    splits = _splits(problem, head_tiles, tiling, resident)
    part_rows, widths = larger(1, head_tiles * tiling.rows * splits * (splits > 1)), (padded_width(problem.value), 2)
    return head_tiles * splits, _places(problem, tiling, pages, splits) | {
        "out": strided(results.out, problem.is_packed),
        "stats": row_passes.stats_of(problem, results),
        "parts": tuple(problem.steps.new((part_rows, width), torch.float32) for width in widths),
    }


def merge(problem: Problem, tiling: tiles.Tiling, arguments: dict[str, Any]) -> None:
    *_, splits = arguments["walk"]
    if splits > 1:
        _MERGE.launch(problem.steps, _head_tiles(problem, tiling) * tiling.rows, None, {"num_warps": 4}, **arguments)


def backward(problem: Problem, gradients: Gradients) -> None:
    mods, steps, packed = tabulation.prepare(problem, gradients.captures), problem.steps, problem.is_packed
    tiling, of_keys = _tiling(tiles.DQ, problem, mods, gradients.grad_out), {0: gradients.dk, 1: gradients.dv}
    exact = fixed_point.new_buffers(steps, of_keys) if problem.repeatable else {}
    sums = exact.get("gradient") or {n: steps.zeros(tensor.shape, torch.float32) for n, tensor in of_keys.items()}
    tensors = {"key": problem.key, "value": problem.value, "out": gradients.out, "grad_out": gradients.grad_out}
    tensors |= {"dq": gradients.dq, "dk": sums[0], "dv": sums[1]}
    given = _places(problem, tiling) | {name: strided(tensor, packed) for name, tensor in tensors.items()}
    given |= row_passes.saved_rows(gradients) | {"SATURATING": problem.extreme_score, "SATURATED": SATURATED}

    def run(role: codegen.Kernel, largest: Mapping[int, Tensor], units: Mapping[int, Tensor]) -> None:
        pointers = {"largest": tuple(largest.values()), "units": tuple(units.values())}
        _launch(_BACKWARD, _head_tiles(problem, tiling), problem, mods, role, tiling, **given, **pointers)

    if exact:
        run(_ROLE._replace(measures=True), exact["largest"], {})
        for buffers in (exact, mods.buffers):
            fixed_point.choose_units(steps, buffers, gradients.log_sums.numel())
    units = exact.get("unit", {})
    run(_ROLE, {}, units)
    steps.do(_finish, gradients.dk, sums[0], units.get(0), 1.0 if problem.scale is None else problem.scale)
    steps.do(_finish, gradients.dv, sums[1], units.get(1), 1 / (1 - problem.extras.dropout_p))
    tabulation.finish(steps, mods, gradients.captures)
    row_passes.clear_padding(steps, given["placement"], [gradients.dq])


def _finish(gradient: Tensor, total: Tensor, unit: Tensor | None, factor: float) -> None:
    torch.mul(total if unit is None else total / unit, factor, out=gradient)


def weigh(problem: Problem, rows: Tensor, result: Tensor, sums_heads: bool) -> None:
    """`result` is zeroed."""
    mods, sink = read_checks.for_chosen_keys(problem, tabulation.prepare(problem)), problem.extras.sink
    tiling = _tiling(tiles.FORWARD, problem, mods)
    given = _places(problem, tiling) | {
        "key": strided(problem.key, problem.is_packed),
        "result": result,
        "rows": (rows.contiguous(), rows.shape[0]),
        "sinks": () if sink is None else (sink.contiguous(), Literal(True)),
        "SUMS": sums_heads,
    }
    programs = problem.query.shape[0] * problem.key.shape[1] * rows.shape[0]
    _launch(_WEIGH, programs, problem, mods, _ROLE, tiling, **given)


def _tiling(kernel: str, problem: Problem, mods: CallMods, *others: Tensor) -> tiles.Tiling:
    group, demand = problem.query.shape[1] // problem.key.shape[1], demand_of(problem, mods, _ROLE, *others)
    return tiles.choose_for_lists(kernel, group, problem.target, demand, None if problem.invariant else problem.tuning)


def _head_tiles(problem: Problem, tiling: tiles.Tiling) -> int:
    (batch, heads, q_len, _), kv_heads = problem.query.shape, problem.key.shape[1]
    return batch * q_len * kv_heads * count_blocks(heads // kv_heads, tiling.rows)


def _splits(problem: Problem, head_tiles: int, tiling: tiles.Tiling, resident: int) -> int:
    """Enough for one wave of programs."""
    assert problem.chosen is not None
    if problem.invariant:
        return 1
    if "SPLIT_KV" in problem.tuning:
        return smaller(problem.tuning["SPLIT_KV"], count_blocks(problem.chosen.slots, tiling.columns))
    most = smaller(problem.chosen.slots // max(FEWEST_KEYS, tiling.columns), MOST_SPLITS)
    return larger(1, smaller(resident * problem.target.processors // head_tiles, most))


def _places(problem: Problem, tiling: tiles.Tiling, pages: tuple[Any, ...] = (), splits: int = 1) -> dict[str, Any]:
    """What a program needs to find its query and its heads."""
    assert problem.chosen is not None
    placement: packing.Placement = ()
    if problem.is_packed or problem.is_paged:
        sides, sequences = packing.sides_of_problem(problem), problem.extent.batch
        given = packing.placement_arguments(problem.steps, sides, sequences, None, _PLACING_WARPS)
        _PLACE.launch(
            problem.steps, 1 + page_checks(problem), None, {"num_warps": _PLACING_WARPS}, **given, pages=pages
        )
        placement = given["placement"]
    return {
        "sizes": scheduling.sizes_of(problem),
        "walk": (problem.key.shape[1], int(problem.bottom_right), problem.chosen.slots, splits),
        "placement": placement,
        "ROWS": tiling.rows,
        "PACKED": problem.is_packed,
    }


def lists_of(problem: Problem) -> tuple[Any, ...]:
    assert problem.chosen is not None
    indices, block_size = problem.chosen
    head_stride = indices.stride(1) * smaller(indices.shape[1] - 1, 1)
    return (
        indices,
        indices.stride(2 if problem.is_packed else 0),
        head_stride,
        *indices.stride()[2:],
        Literal(block_size),
    )


def _launch(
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
        query=strided(problem.query, problem.is_packed),
        lists=lists_of(problem),
        context=scheduling.context_of(problem, bound.operands, looks_up_states=False),
        TILE=tiling.columns,
        PRECISION=precision_of(problem),
        **given,
    )
