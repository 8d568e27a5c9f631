"""Fills the mods' tables before an attention kernel, and hands out the sums of the diagonals and queries after it."""

from collections.abc import Mapping, Sequence

import torch

from flexattn.compiler import binding, codegen
from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import ModSource
from flexattn.compiler.ir import Node
from flexattn.compiler.writer import TABLE_UNIT
from flexattn.runtime.launcher import Template
from flexattn.runtime.steps import Steps
from flexattn.templates import fixed_point
from flexattn.templates.common.rows import each_position
from flexattn.templates.problem import Problem

_EACH_POSITION = Template(each_position, aligned=())


def prepare(problem: Problem, gradients: Mapping[int, torch.Tensor] | None = None) -> CallMods:
    query, steps = problem.query, problem.steps
    exact = fixed_point.new_buffers(steps, gradients) if gradients and problem.repeatable else {}
    sums = exact.get("gradient", gradients)
    mods = binding.for_call(problem.mods, problem.target, query.dtype, problem.extent, sums, problem.may_walk_batch)
    mods.buffers.update(exact)
    terms = [table.term for table in mods.simplified.tables]
    mods.buffers["table"] = {n: steps.new(_shape(mods, [t]), t.dtype) for n, t in enumerate(terms)}
    mods.buffers["sums"] = {
        number: steps.zeros(_shape(mods, gradient.indices), torch.int64 if exact else torch.float32)
        for number, gradient in enumerate(mods.simplified.gradients)
        if gradient.has_sums
    }
    if terms:
        _launch(steps, mods, "table", codegen.for_tables(mods.simplified, mods.dialect))
    return mods


def finish(steps: Steps, mods: CallMods, gradients: Mapping[int, torch.Tensor]) -> None:
    if mods.buffers["sums"]:
        _launch(steps, mods, "sums", codegen.for_sums(mods.simplified, mods.dialect))
    fixed_point.convert(steps, mods, gradients)


def _shape(mods: CallMods, terms: Sequence[Node]) -> tuple[int, int, int]:
    batch, heads = (any(name in term.inputs for term in terms) for name in "bh")
    return mods.extent.batch if batch else 1, mods.extent.heads if heads else 1, 2 * mods.extent.reach


def _launch(steps: Steps, mods: CallMods, kind: str, source: ModSource) -> None:
    batch, heads, length = (max(buffer.shape[axis] for buffer in mods.buffers[kind].values()) for axis in range(3))
    chunks = length // TABLE_UNIT
    _EACH_POSITION.launch(
        steps,
        batch * heads * chunks,
        source,
        {"num_warps": 8},
        sizes=(heads, chunks),
        operands=mods.bind(source).operands,
        CHUNK=TABLE_UNIT,
    )
