"""Launches the portable kernels. Under `torch.compile` this code is traced, so sizes may be symbolic."""

from typing import Any

import torch

from flexattn.inductor import binding, tiles
from flexattn.inductor.launcher import Template
from flexattn.inductor.target import target_of
from flexattn.templates import planning, row_passes
from flexattn.templates.portable.backward import attention_backward_dkdv, attention_backward_dq
from flexattn.templates.portable.forward import attention_forward
from flexattn.templates.problem import Gradients, Problem, Results
from flexattn.templates.row_passes import padded_width, strided

_TENSORS = ("query", "key", "value", "out", "grad_out", "row_terms", "dq", "dk", "dv")
_TEMPLATES = {
    tiles.FORWARD: Template(attention_forward, _TENSORS),
    tiles.DQ: Template(attention_backward_dq, _TENSORS),
    tiles.DKDV: Template(attention_backward_dkdv, _TENSORS),
}


def forward(problem: Problem, results: Results) -> None:
    mods = binding.bind(problem.mods, target_of(problem.query.device), problem.query.dtype)
    _launch(tiles.FORWARD, problem, mods, out=strided(results.out), stats=(results.lse, results.max_scores))


def backward(problem: Problem, gradients: Gradients) -> None:
    mods = binding.bind(problem.mods, target_of(problem.query.device), problem.query.dtype, gradients.captures)
    given = {"grad_out": strided(gradients.grad_out), "row_terms": row_passes.prepare(problem, gradients, mods)}
    _launch(tiles.DKDV, problem, mods, **given, dk=strided(gradients.dk), dv=strided(gradients.dv))
    _launch(tiles.DQ, problem, mods, **given, dq=strided(gradients.dq))


def _launch(kernel: str, problem: Problem, mods: binding.BoundMods, **arguments: Any) -> None:
    target = target_of(problem.query.device)
    demand = tiles.Demand(
        itemsize=problem.query.element_size(),
        key_width=padded_width(problem.key),
        value_width=padded_width(problem.value),
        pair_reads=mods.source.pair_reads,
        reads_by_score=mods.lowered.reads_by_score,
        block_size=problem.blocks.size if problem.blocks else None,
    )
    tiling = tiles.choose(kernel, target, demand, problem.tuning)
    work = planning.schedule(problem, mods, tiling.q, tiling.kv, key_rows=kernel == tiles.DKDV)
    _TEMPLATES[kernel].launch(
        work.items,
        mods.source,
        {"num_warps": tiling.warps, "num_stages": tiling.stages},
        query=strided(problem.query),
        key=strided(problem.key),
        value=strided(problem.value),
        **arguments,
        **work.arguments,
        TILE_Q=tiling.q,
        TILE_KV=tiling.kv,
        PRECISION="tf32" if target.nvidia and problem.query.dtype == torch.float32 and _allows_tf32() else "ieee",
    )


def _allows_tf32() -> bool:
    # The older getters raise once `fp32_precision` has been set, while the older setters write to it too.
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
