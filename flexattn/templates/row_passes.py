"""Launches the passes that go over every row once, and describes a tensor as `common.rows` takes it."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.steps import Steps
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, scheduling
from flexattn.templates.common import rows
from flexattn.templates.common.sequences import ROW_PADDING
from flexattn.templates.packing import Placement
from flexattn.templates.problem import SATURATED, Gradients, Problem, Results

_PREPARE = Template(rows.prepare_backward, aligned=("out", "grad_out", "row_terms", "dq_sum"))
_FINISH = Template(rows.finish_dq, aligned=("dq_sum", "dq"))
_CLEAR = Template(rows.clear_padding, aligned=("tensors",))

#: Of a program. With narrow heads, so few would leave the pass waiting for its programs to start.
_ROWS, _NARROW_ROWS = 32, ROW_PADDING.value

#: Beside a larger maximum, the roundings on the way to a row's base would be most of dv's error.
_EXTREME_IN_FLOAT32 = 4.0


def padded_width(tensor: torch.Tensor) -> int:
    """The head dimension as a tile has it: a power of two, and no less than a matrix instruction takes."""
    return max(16, int(triton.next_power_of_2(int(tensor.shape[3]))))


def strided(tensor: torch.Tensor, packed: bool = False, least_width: int = 0) -> tuple[Any, ...]:
    """The slabs of a packed tensor are rows."""
    wide = bool(512 * tensor.stride(2) + 1024 * tensor.stride(3) >= 2**31)  # no tile is longer, or wider
    strides = (tensor.stride(2 if packed else 0), *tensor.stride()[1:])
    width = max(padded_width(tensor), least_width)
    return (tensor, *strides, Literal(int(tensor.shape[3])), Literal(width), Literal(wide))


def _padded_rows(problem: Problem) -> int:
    (batch, heads, q_len, _), tiles = problem.query.shape, count_blocks(problem.query.shape[2], ROW_PADDING.value)
    if problem.offsets is not None:
        tiles = packing.most_tiles(problem.offsets, q_len, ROW_PADDING.value)
    return batch * heads * tiles * ROW_PADDING.value


def stats_of(problem: Problem, results: Results) -> tuple[torch.Tensor, ...]:
    """As `scores.finish_rows` takes them."""
    sink = problem.extras.sink
    return results.lse, results.max_scores, results.log_sums, *(() if sink is None else (sink.contiguous(),))


def saved_rows(gradients: Gradients) -> dict[str, tuple[Any, ...]]:
    """As `rows.prepare_backward` takes them."""
    return {
        "stats": (gradients.maxima, gradients.log_sums, *(() if gradients.grad_lse is None else (gradients.grad_lse,))),
        "overlap": () if gradients.overlap is None else (gradients.overlap, Literal(True)),
    }


def prepare(
    problem: Problem, gradients: Gradients, mods: CallMods, placement: Placement, dq_sum: torch.Tensor | None = None
) -> dict[str, Any]:
    """`row_terms`, which are each padded row's base and delta, and `extremes`: see `common.scores`.

    It also zeroes `dq_sum`.
    """
    count, steps = _padded_rows(problem), problem.steps
    bases, deltas, maxima = (steps.new((count,), torch.float32) for _ in range(3))
    may_be_extreme = not mods.dialect.bounded or problem.extras.sink is not None
    flags = (steps.new(problem.query.shape[:2], torch.int32),) if may_be_extreme else ()
    saved, written = saved_rows(gradients), {"row_terms": (bases, deltas), "extremes": (maxima, *flags)}
    height = _NARROW_ROWS if max(map(padded_width, (problem.query, gradients.out))) <= 32 else _ROWS
    _PREPARE.launch(
        steps,
        count // height,
        None,
        {"num_warps": 4},
        out=strided(gradients.out, problem.is_packed),
        grad_out=strided(gradients.grad_out, problem.is_packed),
        stats=saved["stats"],
        **written,
        overlap=saved["overlap"],
        dq_sum=() if dq_sum is None else (dq_sum, Literal(dq_sum.shape[1]), Literal(padded_width(problem.query))),
        placement=placement,
        sizes=scheduling.sizes_of(problem),
        ROWS=height,
        BASE_2=mods.simplified.base_2,
        EXTREME=_EXTREME_IN_FLOAT32 if problem.query.dtype == torch.float32 else problem.extreme_score,
        SATURATING=problem.extreme_score,
        SATURATED=SATURATED,
    )
    return written


def new_dq_sum(problem: Problem, width: int) -> torch.Tensor:
    return problem.steps.new((_padded_rows(problem), width), torch.float32)


def finish_dq(problem: Problem, dq_sum: torch.Tensor, dq: torch.Tensor, placement: Placement) -> None:
    """Scale, round and put in order."""
    _FINISH.launch(
        problem.steps,
        dq_sum.shape[0] // rows.SUMMED_ROWS.value,
        None,
        {"num_warps": 4},
        dq_sum=dq_sum,
        dq=strided(dq, problem.is_packed),
        scale=scheduling.scale_of(problem),
        placement=placement,
        sizes=scheduling.sizes_of(problem),
        WIDTH=dq_sum.shape[1],
    )
    clear_padding(problem.steps, placement, [dq])


def clear_padding_of_results(problem: Problem, placement: Placement, results: Results) -> None:
    """After a forward. A paged call has a placement even if its queries are dense."""
    if problem.is_packed:
        clear_padding(problem.steps, placement, [results.out], stats=stats_of(problem, results))


def clear_padding(
    steps: Steps,
    placement: Placement,
    tensors: Sequence[torch.Tensor],
    keys: bool = False,
    stats: tuple[torch.Tensor, ...] = (),
) -> None:
    """Fill the rows that no sequence owns. A dense batch has none."""
    if placement:
        _, heads, total, _ = tensors[0].shape
        _CLEAR.launch(
            steps,
            count_blocks(total, _ROWS),
            None,
            {"num_warps": 4},
            tensors=tuple(strided(tensor, packed=True) for tensor in tensors),
            stats=stats,
            placement=placement,
            sizes=(heads, total),
            ROWS=_ROWS,
            KEYS=keys,
        )
