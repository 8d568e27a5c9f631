"""Launches the Hopper kernels."""

import dataclasses
from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.compiler.simplify import BY_KEY_GROUP
from flexattn.runtime.buffers import Descriptor
from flexattn.runtime.launcher import Aligned, Literal, Template
from flexattn.runtime.symbols import smaller
from flexattn.templates import fixed_point, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.hopper import tiles as tiling
from flexattn.templates.hopper.backward import hopper_backward
from flexattn.templates.hopper.descriptors import describe, describe_row_terms, used_width
from flexattn.templates.hopper.dkdv import hopper_dkdv
from flexattn.templates.hopper.dq import hopper_dq
from flexattn.templates.hopper.forward import hopper_forward
from flexattn.templates.hopper.tiles import NARROW, WIDE, Tiles
from flexattn.templates.problem import Gradients, Problem, Results
from flexattn.templates.scheduling import Work
from flexattn.templates.triton import backend as portable

_FORWARD = Template(hopper_forward, aligned=("query", "key", "value", "out"), gluon=True)
_BACKWARD = Template(
    hopper_backward, aligned=("query", "key", "value", "grad_out", "row_terms", "dq_sum", "dk", "dv"), gluon=True
)
_DKDV = Template(hopper_dkdv, aligned=("query", "key", "value", "grad_out", "row_terms", "dk", "dv"), gluon=True)
_DQ = Template(hopper_dq, aligned=("query", "key", "value", "grad_out", "dq"), gluon=True)


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results)
    if not problem.invariant and portable.is_ahead_of_hopper(problem, mods):
        return portable.forward_with(problem, mods, results)
    tiles = tiling.for_forward(problem, mods.simplified)
    work = scheduling.schedule(problem, mods, tiles.q, tiles.kv, tiles.kernel, rising=problem.invariant)
    launch_forward(problem, mods, work, tiles, results)
    row_passes.clear_padding_of_results(problem, work.placement, results)
    read_checks.after_forward(problem.steps, mods, results)


def launch_forward(
    problem: Problem,
    mods: CallMods,
    work: Work,
    tiles: Tiles,
    results: Results,
    caches: dict[str, Any] | None = None,
    pages: tuple[Any, ...] = (),
    of_cache: tuple[Any, ...] = ((), (), ()),
) -> None:
    """The last three are a paged call's. `of_cache` are the first of the kernel's `extras`."""
    earlier: tuple[Any, ...] = ()
    if problem.invariant:
        shape = (_blocks(problem, work, tiles), tiles.q, used_width(problem.value))
        earlier = (Aligned(problem.steps.new(shape, torch.float32)), Literal(True))
    given: dict[str, Any] = {"pages": pages, "extras": (*of_cache, earlier)}
    given |= {"out": describe(results.out, NARROW, problem.is_packed), "stats": row_passes.stats_of(problem, results)}
    is_light = tiling.is_light_in_forward(mods.simplified)
    launch(_FORWARD, problem, work, tiles, caches, **given, GROUPS=tiles.groups, TILE_KV=tiles.kv, LIGHT=is_light)


def backward(problem: Problem, gradients: Gradients) -> None:
    """An item is one tile of keys, so few key heads would leave processors idle. They are repeated as needed."""
    copies = tiling.key_head_copies(problem)
    if copies == 1:
        return _backward(problem, gradients)
    steps, (batch, heads, length, _), given = problem.steps, problem.key.shape, (problem.key, problem.value)
    shapes, dtype = [(batch, heads * copies, length, tensor.shape[3]) for tensor in given], problem.key.dtype
    key, value = (steps.made(shape, dtype, _repeated, x, copies) for shape, x in zip(shapes, given, strict=True))
    parts = gradients._replace(dk=steps.new(shapes[0], dtype), dv=steps.new(shapes[1], dtype))
    _backward(dataclasses.replace(problem, key=key, value=value), parts)
    for total, part in ((gradients.dk, parts.dk), (gradients.dv, parts.dv)):
        steps.do(_add_up_copies, total, part, copies)


def _repeated(heads: torch.Tensor, copies: int) -> torch.Tensor:
    return heads.repeat_interleave(copies, 1)


def _add_up_copies(total: torch.Tensor, parts: torch.Tensor, copies: int) -> None:
    total.copy_(parts.unflatten(1, (-1, copies)).sum(2))


def _backward(problem: Problem, gradients: Gradients) -> None:
    mods = tabulation.prepare(problem, gradients.captures)
    if portable.walk_for_dq(problem, mods, gradients) or portable.is_ahead_of_hopper(problem, mods):
        return portable.backward_with(problem, mods, gradients)
    tiles, packed = tiling.for_backward(problem, mods.simplified), problem.is_packed
    work = schedule(problem, mods, tiles)
    dq_sum = row_passes.new_dq_sum(problem, used_width(problem.key)) if tiles.kv == WIDE else None
    of_rows = row_passes.prepare(problem, gradients, mods, work.placement, dq_sum)
    grad_out = describe(gradients.grad_out, tiles.q, packed)  # for both passes, since it may take a copy
    if mods.simplified.has_gradient(BY_KEY_GROUP):  # Gluon has no product for the generated code to call
        portable.find_dq(problem, mods, gradients, of_rows)
    elif dq_sum is None:
        _find_dq(problem, mods, gradients.dq, grad_out=grad_out, **of_rows)
        fixed_point.choose_units(problem.steps, mods.buffers, gradients.log_sums.numel())
    by_roles = tiles.has_wide_heads and dq_sum is None
    template, particular = (_DKDV, {}) if by_roles else (_BACKWARD, {"dq_sum": () if dq_sum is None else dq_sum})
    launch(
        template,
        problem,
        work,
        tiles,
        grad_out=grad_out,
        dk=describe(gradients.dk, tiles.kv, packed),
        dv=describe(gradients.dv, tiles.kv, packed),
        row_terms=tuple(describe_row_terms(terms, tiles.q) for terms in of_rows["row_terms"]),
        extremes=of_rows["extremes"],
        **particular,
        KEY_STAGES=tiling.key_stages(problem, tiles),
    )
    portable.sum_over_batch(problem, mods, gradients, of_rows)
    tabulation.finish(problem.steps, mods, gradients.captures)
    row_passes.clear_padding(problem.steps, work.placement, [gradients.dk, gradients.dv], keys=True)
    if dq_sum is not None:
        row_passes.finish_dq(problem, dq_sum, gradients.dq, work.placement)


def _find_dq(problem: Problem, mods: CallMods, dq: torch.Tensor, **arguments: Any) -> None:
    tiles = tiling.for_dq(problem)
    work = schedule(problem, mods, tiles)
    launch(_DQ, problem, work, tiles, **arguments, dq=describe(dq, NARROW, problem.is_packed))
    row_passes.clear_padding(problem.steps, work.placement, [dq])


def schedule(problem: Problem, mods: CallMods, tiles: Tiles) -> Work:
    return scheduling.schedule(problem, mods, tiles.q, tiles.kv, tiles.kernel)


def describe_keys(problem: Problem, tiles: Tiles, tensor: torch.Tensor) -> Descriptor:
    """Or any input that has a row for each key."""
    return describe(tensor, tiles.kv, problem.is_packed, problem.has_short_blocks)


def _blocks(problem: Problem, work: Work, tiles: Tiles) -> int:
    return smaller(work.items, problem.target.processors * tiles.blocks_a_processor)


def launch(
    template: Template,
    problem: Problem,
    work: Work,
    tiles: Tiles,
    caches: dict[str, Any] | None = None,
    /,
    **arguments: Any,
) -> None:
    """The blocks stay resident, and draw items until none is left. A paged call describes its own `caches`."""
    blocks = _blocks(problem, work, tiles)
    template.launch(
        problem.steps,
        blocks,
        work.source,
        tiles.options,
        query=describe(problem.query, tiles.q if tiles.key_rows else NARROW, problem.is_packed),
        **(caches or {name: describe_keys(problem, tiles, getattr(work, name)) for name in ("key", "value")}),
        drawn=problem.steps.counters(are_read=bool(blocks < work.items)),
        **arguments,
        **work.arguments,
        KEY_DIM=used_width(problem.key),
        VALUE_DIM=used_width(problem.value),
    )
