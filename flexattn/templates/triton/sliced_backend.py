"""Launches the backward for wide heads, which `sliced` describes."""

from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Aligned, Template
from flexattn.runtime.symbols import smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import fixed_point, row_passes, scheduling, tabulation
from flexattn.templates.problem import Gradients, Problem
from flexattn.templates.row_passes import strided
from flexattn.templates.scheduling import Work
from flexattn.templates.triton.sliced import TILE, attention_sliced_dkdv, attention_sliced_dq

_TENSORS = ("query", "key", "value", "grad_out", "row_terms", "dq", "dk", "dv")
_DQ, _DKDV = Template(attention_sliced_dq, _TENSORS), Template(attention_sliced_dkdv, _TENSORS)

#: Up to this width, a tile holds whole heads and is still large enough for the matrix instructions.
_WIDEST_WHOLE = 256

#: Visits. A run's end costs about as much as one of them, and each takes 64 KB for every processor.
LONGEST_RUN = 16

_OPTIONS = {"num_warps": 8, "num_stages": 4}


def suits(problem: Problem) -> bool:
    """Its tiles are measured on Hopper alone."""
    is_wide = max(problem.key.shape[3], problem.value.shape[3]) > _WIDEST_WHOLE and problem.query.element_size() == 2
    return bool(is_wide and (problem.target.hopper or problem.target.kind == "interpreter"))


def backward(problem: Problem, mods: CallMods, gradients: Gradients) -> None:
    work = _schedule(problem, mods, key_rows=False)
    given = row_passes.prepare(problem, gradients, mods, work.placement)
    given["grad_out"] = strided(gradients.grad_out, problem.is_packed)
    _launch(_DQ, problem, work, given, problem.key.shape[2], dq=gradients.dq)
    row_passes.clear_padding(problem.steps, work.placement, [gradients.dq])
    fixed_point.choose_units(problem.steps, mods.buffers, gradients.log_sums.numel())
    work = _schedule(problem, mods, key_rows=True)
    _launch(_DKDV, problem, work, given, problem.query.shape[2], dk=gradients.dk, dv=gradients.dv)
    tabulation.finish(problem.steps, mods, gradients.captures)
    row_passes.clear_padding(problem.steps, work.placement, [gradients.dk, gradients.dv], keys=True)


def _schedule(problem: Problem, mods: CallMods, key_rows: bool) -> Work:
    return scheduling.schedule(problem, mods, TILE.value, TILE.value, codegen.Kernel(key_rows))


def _launch(
    template: Template, problem: Problem, work: Work, given: dict[str, Any], columns: int, **results: torch.Tensor
) -> None:
    steps, programs = problem.steps, smaller(work.items, problem.target.processors)
    run = smaller(count_blocks(columns, TILE.value), LONGEST_RUN)
    spilled = steps.new((programs * run * len(results) * TILE.value**2,), problem.query.dtype)
    sums = steps.new((programs * TILE.value * sum(result.shape[3] for result in results.values()),), torch.float32)
    tensors = {"query": problem.query, "key": work.key, "value": work.value} | results
    template.launch(
        steps,
        programs,
        work.source,
        _OPTIONS,
        **{name: strided(tensor, problem.is_packed) for name, tensor in tensors.items()},
        **given,
        scratch=(steps.zeros((1,), torch.int32), Aligned(spilled), Aligned(sums), run),
        **work.arguments,
    )
