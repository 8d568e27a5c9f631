"""Launches the backward's passes over rows, and describes a tensor as `common.rows` takes it."""

from typing import Any

import torch
import triton

from flexattn.inductor.binding import BoundMods
from flexattn.inductor.launcher import Literal, Template
from flexattn.sparsity.states import count_blocks
from flexattn.templates import planning
from flexattn.templates.common import rows
from flexattn.templates.problem import Gradients, Problem

_PREPARE = Template(rows.prepare_backward, aligned=("out", "grad_out", "row_terms", "dq_sum"))
_FINISH = Template(rows.finish_dq, aligned=("dq_sum", "dq"))
_ROWS = 32


def padded_width(tensor: torch.Tensor) -> int:
    """The head dimension as a tile has it: a power of two, and no less than a matrix instruction takes."""
    return max(16, int(triton.next_power_of_2(int(tensor.shape[3]))))


def strided(tensor: torch.Tensor) -> tuple[Any, ...]:
    wide = bool(512 * (tensor.stride(2) + tensor.stride(3)) >= 2**31)  # no tile is longer or wider than 512
    return (tensor, *tensor.stride(), Literal(int(tensor.shape[3])), Literal(padded_width(tensor)), Literal(wide))


def padded_rows(problem: Problem) -> int:
    batch, heads, q_len, _ = problem.query.shape
    return batch * heads * count_blocks(q_len, rows.ROW_PADDING.value) * rows.ROW_PADDING.value


def prepare(
    problem: Problem, gradients: Gradients, mods: BoundMods, dq_sum: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each padded row's lse and delta. Clears `dq_sum`."""
    count = padded_rows(problem)
    row_terms = (gradients.lse.new_empty(count), gradients.lse.new_empty(count))
    _PREPARE.launch(
        count // _ROWS,
        None,
        {"num_warps": 4},
        out=strided(gradients.out),
        grad_out=strided(gradients.grad_out),
        lse=(gradients.lse,) if gradients.grad_lse is None else (gradients.lse, gradients.grad_lse),
        row_terms=row_terms,
        dq_sum=() if dq_sum is None else (dq_sum, Literal(dq_sum.shape[1])),
        sizes=planning.sizes_of(problem),
        ROWS=_ROWS,
        BASE_2=mods.lowered.score is None,
    )
    return row_terms


def finish_dq(problem: Problem, dq_sum: torch.Tensor, dq: torch.Tensor) -> None:
    _FINISH.launch(
        len(dq_sum) // _ROWS,
        None,
        {"num_warps": 4},
        dq_sum=(dq_sum, Literal(dq_sum.shape[1])),
        dq=strided(dq),
        scale=planning.scale_of(problem),
        sizes=planning.sizes_of(problem),
        ROWS=_ROWS,
    )
