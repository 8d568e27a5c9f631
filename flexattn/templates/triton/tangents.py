"""Launches the kernels for the tangents of the forward and of the backward."""

from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Template
from flexattn.templates import fixed_point, read_checks, row_passes, scheduling, tabulation
from flexattn.templates.problem import HessianProduct, Problem, Results, ResultTangents
from flexattn.templates.scheduling import Work
from flexattn.templates.triton import tiles
from flexattn.templates.triton.backend import demand_of, launch, role_of
from flexattn.templates.triton.hessian import attention_hessian_dkdv, attention_hessian_dq
from flexattn.templates.triton.tangent import attention_tangent

DUALS = ("query", "key", "value", "out", "query_tangent", "key_tangent", "value_tangent", "out_tangent")
_TENSORS = (*DUALS, "grad_out", "row_terms", "dq", "dk", "dv")
_TEMPLATES = {
    tiles.FORWARD: Template(attention_tangent, _TENSORS),
    tiles.DQ: Template(attention_hessian_dq, _TENSORS),
    tiles.DKDV: Template(attention_hessian_dkdv, _TENSORS),
}


def forward(problem: Problem, results: Results, found: ResultTangents) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem, prefetches=True), results)
    (tiling, work), stats = _tiled_work(tiles.FORWARD, problem, mods), statistics_of(problem, results, found)
    _launch(tiles.FORWARD, problem, tiling, work, out=results.out, out_tangent=found.out, **stats)
    row_passes.clear_padding(problem.steps, work.placement, [results.out, found.out], stats=stats["stats"])
    read_checks.after_forward(problem.steps, mods, results)


def statistics_of(problem: Problem, results: Results, found: ResultTangents) -> dict[str, Any]:
    """A kernel's arguments for them and their tangents. No kernel writes lse's tangent in a packed batch's padding."""
    assert problem.tangents is not None
    stats, sink = row_passes.stats_of(problem, results), problem.tangents.sink
    if problem.is_packed:
        problem.steps.do(torch.Tensor.zero_, found.lse)
    return {"stats": stats, "stat_tangents": (found.lse, *(() if sink is None else (sink.contiguous(),)))}


def input_tangents(problem: Problem, work: Work) -> tuple[torch.Tensor, ...]:
    """Of the query, and of the `work`'s key and value."""
    assert problem.tangents is not None
    return problem.tangents.query, *(problem.tangents[1:3] if work.key is problem.key else problem.real_tangents())


def backward(problem: Problem, product: HessianProduct) -> None:
    (gradients, tangents, overlap), steps = product, problem.steps
    mods = tabulation.prepare(problem, gradients.captures, prefetches=True)
    tiling, work = _tiled_work(tiles.DQ, problem, mods, gradients.grad_out)
    of_tangent = gradients._replace(out=tangents.out, grad_lse=None, overlap=overlap)
    deltas = row_passes.prepare(problem, of_tangent, mods, work.placement)["row_terms"][1]
    given = row_passes.prepare(problem, gradients, mods, work.placement)
    given |= {"grad_out": gradients.grad_out, "row_tangents": (tangents.lse, deltas)}
    _launch(tiles.DQ, problem, tiling, work, dq=gradients.dq, **given)
    row_passes.clear_padding(steps, work.placement, [gradients.dq])
    fixed_point.choose_units(steps, mods.buffers, gradients.log_sums.numel())
    tiling, work = _tiled_work(tiles.DKDV, problem, mods, gradients.grad_out)
    _launch(tiles.DKDV, problem, tiling, work, dk=gradients.dk, dv=gradients.dv, **given)
    tabulation.finish(steps, mods, gradients.captures)
    row_passes.clear_padding(steps, work.placement, [gradients.dk, gradients.dv], keys=True)


def _tiled_work(kernel: str, problem: Problem, mods: CallMods, *others: torch.Tensor) -> tuple[tiles.Tiling, Work]:
    assert problem.tangents is not None
    demand = demand_of(problem, mods, role_of(kernel), *problem.tangents[:3], *others)._replace(has_tangents=True)
    tiling = tiles.choose(kernel, problem.target, demand, {})
    if tiles.shared_memory(kernel, tiling, demand) > problem.target.shared_memory:
        raise NotImplementedError(
            f"flexattn's kernels for tangents and second derivatives need more shared memory than this GPU has for "
            f"head dims of {(problem.key.shape[3], problem.value.shape[3])} in {problem.query.dtype}; "
            "pass kernel_options={'BACKEND': 'TORCH'}"
        )
    return tiling, scheduling.schedule(problem, mods, tiling.q, tiling.kv, role_of(kernel))


def _launch(kernel: str, problem: Problem, tiling: tiles.Tiling, work: Work, **given: Any) -> None:
    query, key, value = input_tangents(problem, work)
    launch(
        kernel, problem, tiling, work, _TEMPLATES, query_tangent=query, key_tangent=key, value_tangent=value, **given
    )
