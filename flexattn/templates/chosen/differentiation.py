"""Chooses and launches the backward over chosen keys. Each kind has the fewest atomic sums for some calls."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Aligned, Template
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.chosen import ChosenKeys
from flexattn.sparsity.states import count_blocks
from flexattn.templates import fixed_point, row_passes, tabulation
from flexattn.templates.caches import is_latent
from flexattn.templates.chosen import inverted, sliced
from flexattn.templates.chosen.backward import attention_chosen_backward
from flexattn.templates.chosen.launching import (
    ROLE,
    TENSORS,
    count_head_tiles,
    launch,
    lists_of,
    places_of,
    tile_arguments,
    tiling_for,
)
from flexattn.templates.chosen.spans import order_lists
from flexattn.templates.problem import SATURATED, Gradients, Problem
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.triton import sliced_backend, tiles
from flexattn.templates.triton.backend import demand_of

Tensor = torch.Tensor

#: Launches one pass, given its role and the tensors that it adds to
Pass = Callable[[codegen.Kernel, dict[str, Any]], None]

_BACKWARD = Template(attention_chosen_backward, TENSORS)
_ORDER = Template(order_lists, aligned=())
_SLICED = Template(sliced.attention_chosen_sliced, TENSORS)
_PREPARE = Template(inverted.prepare_inverted, (*TENSORS, "heads"))
_INVERTED = Template(inverted.attention_chosen_inverted, _PREPARE.aligned)

_PREPARING = tiles.Tiling(key_rows=False, rows=16, columns=inverted.TILE.value, warps=4, stages=1)

#: Of the L2 cache: for a span's keys, values and sums, and for those rows of a stretch of queries
_SPAN_BYTES, _STRETCH_BYTES = 24 << 20, 24 << 20

#: Of a list in each span, on average. Each span reads the query's heads again.
_FEWEST_SLOTS = 256

#: Of captures for each pair, which the inverted backward has room to load ahead
_MOST_PAIR_BYTES = 8

#: The elements of the sliced backward's scratch memory, unless one program needs more
_MOST_SPILLED = 1 << 29


def backward(problem: Problem, gradients: Gradients) -> None:
    mods, steps = tabulation.prepare(problem, gradients.captures), problem.steps
    inverts, is_sliced = _inverts(problem), sliced_backend.suits(problem)
    spans = 1 if inverts or is_sliced or problem.repeatable else _count_spans(problem)
    joins = gradients.may_join and not (inverts or problem.repeatable)
    of_keys = {0: gradients.dk} if joins else {0: gradients.dk, 1: gradients.dv}
    exact = fixed_point.new_buffers(steps, of_keys) if problem.repeatable else {}
    sums = exact.get("gradient") or {n: steps.zeros(tensor.shape, torch.float32) for n, tensor in of_keys.items()}
    dq = steps.zeros(gradients.dq.shape, torch.float32) if spans > 1 else gradients.dq
    tensors = {"query": problem.query, "key": problem.key, "value": problem.value, "out": gradients.out}
    tensors |= {"grad_out": gradients.grad_out, "dq": dq, "dk": sums[0]} | ({} if joins else {"dv": sums[1]})
    given: dict[str, Any] = {"dv": ()} | {name: strided(x, problem.is_packed) for name, x in tensors.items()}
    given |= row_passes.saved_rows(gradients) | {"LIMITS": (problem.extreme_score, SATURATED)}
    if inverts:
        _launch_inverted(problem, mods, given)
    else:
        run = _sliced_pass(problem, mods, given) if is_sliced else _plain_pass(problem, mods, given, spans)
        if exact:
            run(ROLE._replace(measures=True), {"largest": tuple(exact["largest"].values()), "units": ()})
            for buffers in (exact, mods.buffers):
                fixed_point.choose_units(steps, buffers, gradients.log_sums.numel())
        run(ROLE, {"largest": (), "units": tuple(exact.get("unit", {}).values())})
    scale, gain = _scale(problem), 1 / (1 - problem.extras.dropout_p)
    for n, gradient in of_keys.items():
        steps.do(_finish, gradient, sums[n], exact.get("unit", {}).get(n), gain if joins or n else scale)
    if joins:
        steps.do(Tensor.zero_, gradients.dv)
    if dq is not gradients.dq:
        steps.do(_finish, gradients.dq, dq, None, scale)
    tabulation.finish(steps, mods, gradients.captures)
    row_passes.clear_padding(steps, given["placement"], [gradients.dq])


def _finish(gradient: Tensor, total: Tensor, unit: Tensor | None, factor: float) -> None:
    torch.mul(total if unit is None else total / unit, factor, out=gradient)


def _scale(problem: Problem) -> float:
    return 1.0 if problem.scale is None else problem.scale


def _group(problem: Problem) -> int:
    return problem.query.shape[1] // problem.key.shape[1]


def _count_lists(problem: Problem) -> int:
    return problem.query.shape[0] * problem.key.shape[1] * problem.query.shape[2]


def _by_entry(problem: Problem, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a kernel that counts each entry as one slot."""
    assert problem.chosen is not None
    indices, (kv_heads, bottom_right, _, splits) = problem.chosen.indices, given["walk"]
    own = {
        "lists": lists_of(problem, ChosenKeys(indices, 1)),
        "walk": (kv_heads, bottom_right, indices.shape[3], splits),
    }
    return own | {name: given[name] for name in ("sizes", "placement", "PACKED")}


def _plain_pass(problem: Problem, mods: CallMods, given: dict[str, Any], spans: int) -> Pass:
    tiling = tiling_for(tiles.DQ, problem, mods, given["grad_out"][0])
    given |= places_of(problem, tiling) | tile_arguments(problem, tiling)
    given |= _in_spans(problem, given, spans) if spans > 1 else {"spans": ()}
    programs = count_head_tiles(problem, tiling) * spans
    return lambda role, own: launch(_BACKWARD, programs, problem, mods, role, tiling, **given, **own)


def _mean_length(problem: Problem) -> int:
    return problem.key.shape[2] // (larger(1, problem.extent.batch) if problem.is_packed else 1)


def _count_spans(problem: Problem) -> int:
    assert problem.chosen is not None
    each = (problem.key.shape[3] + problem.value.shape[3]) * (problem.key.element_size() + 4)  # with float32 sums
    return larger(1, smaller(_mean_length(problem) * each // _SPAN_BYTES, problem.chosen.slots // _FEWEST_SLOTS))


def _in_spans(problem: Problem, given: Mapping[str, Any], count: int) -> dict[str, Any]:
    assert problem.chosen is not None
    (indices, size), steps = problem.chosen, problem.steps
    ordered = steps.new((indices.shape[0], problem.key.shape[1], *indices.shape[2:]), torch.int32)
    spans = steps.new((_count_lists(problem), count), torch.int32), count
    arguments = _by_entry(problem, given) | {"width": count_blocks(_mean_length(problem), count * size)}
    _ORDER.launch(steps, _count_lists(problem), None, {"num_warps": 1}, ordered=ordered, spans=spans, **arguments)
    return {"spans": spans, "lists": lists_of(problem, ChosenKeys(ordered, size))}


def _sliced_pass(problem: Problem, mods: CallMods, given: dict[str, Any]) -> Pass:
    assert problem.chosen is not None
    rows = int(smaller(64, larger(16, 1 << (_group(problem) - 1).bit_length())))
    tiling = tiles.Tiling(False, rows, sliced.TILE.value, warps=4, stages=3)  # so that two share a processor
    count, scored = count_head_tiles(problem, tiling), sliced.SCORED.value
    each = count_blocks(problem.chosen.slots, scored) * scored * rows
    programs = smaller(smaller(count, 2 * problem.target.processors), larger(1, _MOST_SPILLED // each))
    given |= places_of(problem, tiling) | {"count": count}
    given["spilled"] = Aligned(problem.steps.new((programs * each,), problem.query.dtype))
    if is_latent(problem.key, problem.value) and problem.value.shape[3] % sliced.STEP.value == 0:
        given["value"] = ()
    return lambda role, own: launch(_SLICED, programs, problem, mods, role, tiling, **given, **own)


def _inverts(problem: Problem) -> bool:
    """Its tiles are measured on Hopper alone."""
    assert problem.chosen is not None
    if problem.repeatable or not (problem.target.hopper or problem.target.kind == "interpreter"):
        return False
    fits = problem.query.element_size() == 2 and all(32 < x.shape[3] <= 128 for x in (problem.key, problem.value))
    fits = fits and _count_lists(problem) * _group(problem) < 2**31
    return bool(fits and problem.chosen.block_size >= larger(_group(problem), inverted.TILE.value // 2))


def _launch_inverted(problem: Problem, mods: CallMods, given: dict[str, Any]) -> None:
    assert problem.chosen is not None
    (indices, size), steps, group = problem.chosen, problem.steps, int(_group(problem))
    total, blocks = _count_lists(problem) * indices.shape[3], count_blocks(problem.key.shape[2], size)
    widths, dtype = (padded_width(problem.key), padded_width(problem.value)), problem.query.dtype
    fields = (widths[0], dtype), (widths[1], dtype), (3, torch.float32), (widths[0], torch.float32)
    heads = tuple(steps.new((_count_lists(problem) * group, width), kind) for width, kind in fields)
    stretch = larger(1, _STRETCH_BYTES // (group * sum(width * kind.itemsize for width, kind in fields)))
    ranks, owners = steps.new((total,), torch.int64), steps.new((total,), torch.int32)
    given |= places_of(problem, _PREPARING) | {"heads": heads, "ranks": ranks}
    own = {
        name: given[name]
        for name in ("query", "out", "grad_out", "stats", "overlap", "heads", "ranks", "ROWS", "LIMITS")
    }
    own |= _by_entry(problem, given) | {"counts": (stretch, blocks)}
    _PREPARE.launch(steps, count_head_tiles(problem, _PREPARING), None, {"num_warps": _PREPARING.warps}, **own)
    steps.do(_sort, ranks, owners, indices.shape[3])
    tiling, role = _inverted_tiling(problem, mods), ROLE._replace(gathers_queries=True)
    own = {name: given[name] for name in ("key", "value", "dk", "dv", "heads", "ranks", "sizes", "walk", "placement")}
    own |= {"owners": owners, "counts": (total, blocks), "PACKED": problem.is_packed, "LIMITS": given["LIMITS"]}
    programs = count_blocks(total, inverted.RUN.value) * count_blocks(size, inverted.TILE.value)
    launch(_INVERTED, programs, problem, mods, role, tiling, **own, ROWS=tiling.rows, GROUP=group)
    steps.do(_finish_heads, given["dq"][0], heads[inverted.SUMS.value], group, _scale(problem))


def _finish_heads(dq: Tensor, sums: Tensor, group: int, scale: float) -> None:
    batch, heads, length, dim = dq.shape
    by_head = sums.view(batch, heads // group, length, group, -1)[..., :dim].transpose(2, 3)
    torch.mul(by_head, scale, out=dq.unflatten(1, (-1, group)))


def _inverted_tiling(problem: Problem, mods: CallMods) -> tiles.Tiling:
    """The taller one leaves no shared memory for anything else that is loaded ahead."""
    is_plain = not mods.mods.captures and problem.extras.seeds is None
    stages = 2 if demand_of(problem, mods, ROLE).pair_reads <= _MOST_PAIR_BYTES else 1
    return tiles.Tiling(False, 128 if is_plain else 64, inverted.TILE.value, 8, stages)


def _sort(ranks: Tensor, owners: Tensor, entries: int) -> None:
    in_order, places = ranks.sort(stable=True)
    ranks.copy_(in_order)
    owners.copy_(places // entries)
