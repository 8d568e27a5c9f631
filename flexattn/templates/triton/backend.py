"""Launches the portable kernels. Under `torch.compile` this code is traced, so sizes may be symbolic."""

from collections.abc import Mapping
from typing import Any

import torch

from flexattn.compiler import codegen, simplify
from flexattn.compiler.binding import CallMods
from flexattn.compiler.ir import BOTH, COMPUTED, ancestors
from flexattn.compiler.writer import reads_a_tile
from flexattn.runtime.launcher import Template
from flexattn.runtime.symbols import compares_freely, larger
from flexattn.templates import fixed_point, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.problem import Gradients, Problem, Results
from flexattn.templates.row_passes import padded_width, strided
from flexattn.templates.scheduling import Work
from flexattn.templates.triton import sliced_backend, tiles
from flexattn.templates.triton.backward import attention_backward_dkdv, attention_backward_dq
from flexattn.templates.triton.forward import attention_forward
from flexattn.templates.triton.over_batch import (
    attention_backward_dq_over_batch,
    attention_backward_of_one_tile,
    attention_backward_over_batch,
)

_TENSORS = ("query", "key", "value", "out", "grad_out", "row_terms", "dq", "dk", "dv")
_TEMPLATES = {
    tiles.FORWARD: Template(attention_forward, _TENSORS),
    tiles.DQ: Template(attention_backward_dq, _TENSORS),
    tiles.DKDV: Template(attention_backward_dkdv, _TENSORS),
    tiles.OVER_BATCH: Template(attention_backward_over_batch, _TENSORS),
    tiles.WHOLE: Template(attention_backward_of_one_tile, _TENSORS),
    tiles.DQ_OVER_BATCH: Template(attention_backward_dq_over_batch, _TENSORS),
}

#: Of a head whose three parts the registers can hold
_WIDEST_SPLIT = 128


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem, prefetches=True), results)
    forward_with(problem, mods, results)


def forward_with(problem: Problem, mods: CallMods, results: Results) -> None:
    tiling, work = _tiled_work(tiles.FORWARD, problem, mods)
    launch_forward(problem, tiling, work, results, pages=(), scales=((), ()))
    row_passes.clear_padding_of_results(problem, work.placement, results)
    read_checks.after_forward(problem.steps, mods, results)


def launch_forward(problem: Problem, tiling: tiles.Tiling, work: Work, results: Results, **cache: Any) -> None:
    stats, packed = row_passes.stats_of(problem, results), problem.is_packed
    launch(tiles.FORWARD, problem, tiling, work, **cache, out=results.out, stats=stats, PACKED=packed)


def backward(problem: Problem, gradients: Gradients) -> None:
    backward_with(problem, tabulation.prepare(problem, gradients.captures, prefetches=True), gradients)


def backward_with(problem: Problem, mods: CallMods, gradients: Gradients) -> None:
    if sliced_backend.suits(problem):
        return sliced_backend.backward(problem, mods, gradients)
    walk, grad_out = walk_for_dq(problem, mods, gradients), gradients.grad_out
    if walk == tiles.WHOLE:
        tiling, work = _tiled_work(walk, problem, mods, grad_out)
        given = {"grad_out": grad_out} | row_passes.prepare(problem, gradients, mods, work.placement)
        launch(walk, problem, tiling, work, dq=gradients.dq, dk=gradients.dk, dv=gradients.dv, **given)
    else:
        of_rows = find_dq(problem, mods, gradients, kernel=walk or tiles.DQ)
        fixed_point.choose_units(problem.steps, mods.buffers, gradients.log_sums.numel())
        tiling, work = _tiled_work(tiles.DKDV, problem, mods, grad_out)
        launch(tiles.DKDV, problem, tiling, work, dk=gradients.dk, dv=gradients.dv, grad_out=grad_out, **of_rows)
        if walk is None:
            sum_over_batch(problem, mods, gradients, of_rows)
    tabulation.finish(problem.steps, mods, gradients.captures)
    row_passes.clear_padding(problem.steps, work.placement, [gradients.dk, gradients.dv], keys=True)


def walk_for_dq(problem: Problem, mods: CallMods, gradients: Gradients) -> str | None:
    """The kernel, if any, that finds dq as it sums a shared bias's gradient, and so spares the pass for that.

    Neither measures for sums in fixed point, and each needs a tile to lie within one block of the mask.
    """
    q, k, learned = problem.query, problem.key, mods.simplified.gradients
    if not mods.simplified.has_gradient(simplify.OVER_BATCH) or q.element_size() != 2 or mods.dialect.fixed_point:
        return None
    fits_one_tile = larger(q.shape[2], k.shape[2]) <= tiles.ONE_TILE and q.shape[:2] == k.shape[:2]
    if fits_one_tile and all(gradient.kind == simplify.OVER_BATCH for gradient in learned):
        tiling = tiling_of(tiles.WHOLE, problem, mods, gradients.grad_out)
        if tiling.q == tiling.kv == tiles.ONE_TILE and _lies_in_blocks(tiling, problem):
            return tiles.WHOLE
    # Its runs are short, so the bias must have an element for each pair: atomics on few elements would queue.
    # A run is filled up with weights of 0, to which a custom backward might give a gradient.
    own = [gradient for gradient in learned if gradient.kind in (simplify.OVER_BATCH, simplify.BY_KEY_GROUP)]
    suits = len(own) == 1 and simplify.names_each_pair(own[0].indices)
    if suits and mods.simplified.linear and _has_narrow_heads(problem):
        tiling = tiling_of(tiles.DQ_OVER_BATCH, problem, mods, gradients.grad_out)
        return tiles.DQ_OVER_BATCH if _lies_in_blocks(tiling, problem) else None
    return None


def is_ahead_of_hopper(problem: Problem, mods: CallMods) -> bool:
    """With narrow heads, a bias for each pair takes longer to load than the products take. These kernels prefetch it,
    and so are faster once a sequence has several tiles."""
    is_shared = _has_narrow_heads(problem) and scheduling.shares_a_bias(mods, role_of(tiles.FORWARD))
    return is_shared and not problem.is_packed and problem.has_many_heads() and problem.key.shape[2] > tiles.ONE_TILE


def _has_narrow_heads(problem: Problem) -> bool:
    return max(padded_width(problem.key), padded_width(problem.value)) <= tiles.NARROW_HEAD


def _lies_in_blocks(tiling: tiles.Tiling, problem: Problem) -> bool:
    size = problem.block_size
    return size is None or problem.window is not None or not (size[0] % tiling.q or size[1] % tiling.kv)


def find_dq(
    problem: Problem,
    mods: CallMods,
    gradients: Gradients,
    of_rows: dict[str, Any] | None = None,
    kernel: str = tiles.DQ,
) -> dict[str, Any]:
    """Returns what `row_passes.prepare` does, which it runs unless that is given."""
    tiling, work = _tiled_work(kernel, problem, mods, gradients.grad_out)
    of_rows = of_rows or row_passes.prepare(problem, gradients, mods, work.placement)
    launch(kernel, problem, tiling, work, dq=gradients.dq, grad_out=gradients.grad_out, **of_rows)
    row_passes.clear_padding(problem.steps, work.placement, [gradients.dq])
    return of_rows


def sum_over_batch(problem: Problem, mods: CallMods, gradients: Gradients, of_rows: dict[str, Any]) -> None:
    if mods.simplified.has_gradient(simplify.OVER_BATCH):
        tiling, work = _tiled_work(tiles.OVER_BATCH, problem, mods, gradients.grad_out)
        launch(tiles.OVER_BATCH, problem, tiling, work, grad_out=gradients.grad_out, **of_rows)


def role_of(kernel: str) -> codegen.Kernel:
    return codegen.Kernel(key_rows=kernel == tiles.DKDV, over_batch=kernel in tiles.WALKING)


def tiling_of(kernel: str, problem: Problem, mods: CallMods, *others: torch.Tensor) -> tiles.Tiling:
    demand, least = demand_of(problem, mods, role_of(kernel), *others), tiles.least_width(kernel)
    demand = demand._replace(key_width=max(demand.key_width, least), value_width=max(demand.value_width, least))
    return tiles.choose(kernel, problem.target, demand, problem.tuning)


def _tiled_work(kernel: str, problem: Problem, mods: CallMods, *others: torch.Tensor) -> tuple[tiles.Tiling, Work]:
    tiling, run = tiling_of(kernel, problem, mods, *others), tiles.RUN if kernel == tiles.DQ_OVER_BATCH else 0
    return tiling, scheduling.schedule(problem, mods, tiling.q, tiling.kv, role_of(kernel), run)


def demand_of(problem: Problem, mods: CallMods, role: codegen.Kernel, *others: torch.Tensor) -> tiles.Demand:
    """The `others` are the kernel's inputs besides query, key and value."""
    loads, inputs = codegen.loads_in_loop(mods.simplified, role), (problem.query, problem.key, problem.value, *others)
    indices = ancestors(index for load in loads for index in load.args)
    length = (problem.key if role.key_rows else problem.query).shape[2]
    return tiles.Demand(
        itemsize=max(tensor.element_size() for tensor in inputs),
        key_width=padded_width(problem.key),
        value_width=padded_width(problem.value),
        pair_reads=sum(load.dtype.itemsize for load in loads if load.axes == BOTH),
        reads_tiles=any(map(reads_a_tile, loads)),
        reads_by_score=any(load.inputs & COMPUTED for load in loads),
        gathers=any(node.op == "read" and node.axes == BOTH for node in indices),
        block_size=problem.block_size,
        may_transpose=any(tensor.stride(3) != 1 or tensor.stride(2) == 1 for tensor in inputs),
        length=length if compares_freely(length, *problem.query.shape) and problem.has_many_heads() else None,
        splits=precision_of(problem) == "split",
        groups=max((x.groups for x in mods.simplified.gradients if x.kind in role.gradient_kinds), default=1),
    )


def launch(
    kernel: str,
    problem: Problem,
    tiling: tiles.Tiling,
    work: Work,
    templates: Mapping[str, Template] = _TEMPLATES,
    /,
    **given: Any,
) -> None:
    """A tensor among the `given` arguments is passed with its strides.

    A tensor must follow the last stride, or torch 2.11 with Triton 3.9 cannot tell what the kernel writes.
    """
    given = {"query": problem.query, "key": work.key, "value": work.value, **given}
    least = tiles.least_width(kernel)
    templates[kernel].launch(
        problem.steps,
        work.items,
        work.source,
        {"num_warps": tiling.warps, "num_stages": tiling.stages},
        **{
            name: x if isinstance(x, (tuple, bool)) else strided(x, problem.is_packed, least)
            for name, x in given.items()
        },
        **({"RUN": tiles.RUN} if kernel == tiles.DQ_OVER_BATCH else {}),
        **work.arguments,
        TILE_Q=tiling.q,
        TILE_KV=tiling.kv,
        PRECISION=precision_of(problem),
    )


def precision_of(problem: Problem) -> str:
    """As `common.products` takes it. Split products are measured on Hopper alone. On many cards they would lose."""
    if problem.tf32 and problem.target.nvidia:
        return "tf32"
    fits = max(padded_width(problem.key), padded_width(problem.value)) <= _WIDEST_SPLIT
    return "split" if problem.query.dtype == torch.float32 and problem.target.hopper and fits else "ieee"
