"""Fills the mods' tables before an attention kernel, and hands out what it has summed for them after it."""

from collections.abc import Mapping, Sequence

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.compiler.codegen import ModSource
from flexattn.compiler.ir import Node
from flexattn.compiler.pair_tables import PairTable
from flexattn.compiler.writer import TABLE_UNIT
from flexattn.runtime.launcher import Template
from flexattn.runtime.steps import Steps
from flexattn.sparsity.states import count_blocks
from flexattn.templates import fixed_point
from flexattn.templates.common.rows import each_pair, each_position
from flexattn.templates.problem import Problem

_EACH_POSITION = Template(each_position, aligned=())
_EACH_PAIR = Template(each_pair, aligned=())
_PAIRS_A_PROGRAM = 256


def prepare(
    problem: Problem, gradients: Mapping[int, torch.Tensor] | None = None, prefetches: bool = False
) -> CallMods:
    steps = problem.steps
    exact = fixed_point.new_buffers(steps, gradients) if gradients and problem.repeatable else {}
    mods = problem.bound_mods(problem.target, exact.get("gradient", gradients), prefetches)
    mods.buffers.update(exact)
    for table in mods.pair_tables:
        _each_pair(steps, mods, table, hands_out=False)
        if table.learns:
            total = steps.zeros(mods.mods.captures[table.slot].shape, torch.float32)
            mods.buffers["gradient"] = {**mods.buffers["gradient"], table.slot: total}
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
    for table in mods.pair_tables:
        if table.learns:
            _each_pair(steps, mods, table, hands_out=True)
    fixed_point.convert(steps, mods, gradients)


def _each_pair(steps: Steps, mods: CallMods, table: PairTable, hands_out: bool) -> None:
    buffer = (mods.buffers["gradient"] if hands_out else mods.mods.captures)[table.slot]
    source, operands = mods.bind(codegen.for_pair_table(table, mods.dialect, hands_out))
    _EACH_PAIR.launch(
        steps,
        count_blocks(buffer.numel(), _PAIRS_A_PROGRAM),
        source,
        {"num_warps": 4},
        table=buffer,
        sizes=(buffer.numel(), *buffer.shape[-2:]),
        operands=operands,
        CHUNK=_PAIRS_A_PROGRAM,
    )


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
