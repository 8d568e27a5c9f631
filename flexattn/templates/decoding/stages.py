"""Decides whether a step under `batch_invariant` may take two stages, and launches the second: see `saving`."""

import math
from typing import Any

import torch

from flexattn.compiler.codegen import ModSource
from flexattn.runtime.launcher import Aligned, Literal, Template
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates.common.invariance import most_chunks
from flexattn.templates.decoding import saving
from flexattn.templates.decoding.layouts import WARPS
from flexattn.templates.decoding.values import REGISTERS, attention_values
from flexattn.templates.hopper.descriptors import is_aligned
from flexattn.templates.problem import Problem
from flexattn.templates.triton.tiles import Tiling

_VALUES = Template(attention_values, aligned=("value", "out", "parts"), gluon=True, asserts=True)

#: The arguments that both stages take
_SHARED = ("out", "stats", "parts", "saved", "scales", "sizes", "ROWS", "PACKED", "HOW")

#: The key heads of all sequences, and their groups of rows. More of either keep the processors busy in one stage.
_MOST_HEADS, _MOST_GROUPS = 32, 64

#: That there is room for, where a mask may leave a few tiles of a long range
_MOST_SCORES = 1 << 23

#: A program takes so many bytes of each value, if they divide it. Narrower ones would repeat more of the softmax.
_SLICE_BYTES, _FEWEST_COLUMNS = 64, 16


def may_stage(problem: Problem, rows: int) -> bool:
    """`rows` is how many a sequence has for each key head, on average."""
    value, dim = problem.value, problem.value.shape[3]
    if problem.backend != "HOPPER" or larger(dim, problem.key.shape[3]) > 256:
        return False
    heads = problem.extent.batch * problem.key.shape[1]
    are_few = heads <= _MOST_HEADS and 0 < heads * count_blocks(rows, saving.GROUP.value) <= _MOST_GROUPS
    suits = problem.query.element_size() == 2 and value.dtype in (problem.query.dtype, torch.float8_e4m3fn)
    return bool(suits and are_few and dim % _FEWEST_COLUMNS == 0 and has_places(value))


def has_places(cache: Any) -> bool:
    """Whether each row of a `Buffer` has one, as `saving` counts them."""
    last = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return is_aligned(cache) and bool(last * cache.element_size() < (2**32 - 1) * saving.PLACE_BYTES.value)


def most_scored(problem: Problem, rows: int) -> int:
    """Key tiles for each program. The second stage should be one wave: float8 halves it, and rows add to it."""
    return (6 if problem.value.element_size() == 1 else 4) - 2 * bool(rows > saving.GROUP.value)


def new_saved(
    problem: Problem, row_tiles: int, height: int, tiling: Tiling, scored: int, may_hide: bool
) -> tuple[Any, ...]:
    """As `saving` describes it."""
    new, kv_heads, processors = problem.steps.new, problem.key.shape[1], problem.target.processors
    most = scored * larger(1, processors // kv_heads)
    count, height = row_tiles * kv_heads, int(count_blocks(height, saving.GROUP.value)) * saving.GROUP.value
    if may_hide:
        most = smaller(larger(most, _MOST_SCORES // (count * height * tiling.columns)), saving.MOST_HELD.value)
    held = smaller(count_blocks(problem.extras.key_room(problem.key), tiling.columns), most)
    keys = count * held * tiling.columns
    by_key = Aligned(new((keys * height,), torch.float32)), Aligned(new((keys,), torch.int32))
    seen = new((count * held,), torch.int32) if may_hide else ()
    records = new((count, saving.RECORD.value), torch.int64)
    return *by_key, seen, records, held, Literal(tiling.columns), Literal(height), Literal(scored)


def records_of(saved: tuple[Any, ...]) -> tuple[torch.Tensor, int]:
    records = saved[saving.RECORDS.value]
    return records, records.shape[0]


def finish(problem: Problem, source: ModSource, arguments: dict[str, Any]) -> None:
    saved, chunks = arguments["saved"], most_chunks(problem.extras.key_room(problem.key))
    count, groups = records_of(saved)[1], saved[saving.HEIGHT.value].value // saving.GROUP.value
    lanes = larger(1, smaller(chunks, _MOST_GROUPS // (problem.extent.batch * problem.key.shape[1])))
    value, dim = problem.value, int(problem.value.shape[3])
    columns = math.gcd(dim, _SLICE_BYTES // value.element_size())
    _VALUES.launch(
        problem.steps,
        lanes * count * groups * (dim // columns),
        source,
        {"num_warps": WARPS, "maxnreg": REGISTERS.value, "launch_pdl": True},
        value=value.view(torch.int16) if value.element_size() == 1 else value,
        COLUMNS=columns,
        walk=(problem.key.shape[1], 0, 0, lanes, count, 0),
        **{name: arguments[name] for name in _SHARED},
    )
