"""Decides whether a step under `batch_invariant` may take two stages, and launches the second: see `saving`."""

import math
from typing import Any

import torch

from flexattn.compiler.codegen import ModSource
from flexattn.runtime.launcher import Aligned, Literal, Template
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates.decoding import saving
from flexattn.templates.decoding.dues import Rule
from flexattn.templates.decoding.layouts import WARPS
from flexattn.templates.decoding.second_stage import attention_values
from flexattn.templates.decoding.values import LAUNCH_REGISTERS
from flexattn.templates.hopper.descriptors import is_aligned
from flexattn.templates.problem import Problem
from flexattn.templates.triton.tiles import Tiling

_VALUES = Template(attention_values, aligned=("value", "out", "parts"), gluon=True, asserts=True)

#: The arguments that both stages take
_SHARED = ("out", "stats", "parts", "saved", "scales", "sizes", "ROWS", "PACKED", "HOW")

#: The key heads of all sequences. With more, no step is short.
_MOST_HEADS = 1024

#: So few key heads leave each sequence several programs. More gain only if their lengths differ.
_FEW_HEADS = 32

#: Of rows, in all, once a key head has more than four
_MOST_GROUPS = 64

#: That there is room for, where a mask may leave a few tiles of a long range
_MOST_SCORES = 1 << 23

#: A task takes so many columns of the values, if they divide a head. Fewer would repeat more of the softmax.
_SLICE, _NARROWEST_SLICE = 64, 16


def may_stage(problem: Problem, rows: int) -> bool:
    """`rows` is how many a sequence has for each key head, on average."""
    value, dim = problem.value, problem.value.shape[3]
    if problem.backend != "HOPPER" or larger(dim, problem.key.shape[3]) > 256:
        return False
    heads, groups = problem.extent.batch * problem.key.shape[1], count_blocks(rows, saving.GROUP.value)
    if has_few_heads(problem):
        are_few = heads * groups > 0 and (groups <= 4 or heads * groups <= _MOST_GROUPS)
    else:
        are_few = (problem.is_paged or problem.is_packed) and heads <= _MOST_HEADS and 0 < groups <= 2
    suits = problem.query.element_size() == 2 and value.dtype in (problem.query.dtype, torch.float8_e4m3fn)
    return bool(suits and are_few and dim % _NARROWEST_SLICE == 0 and has_places(value))


def has_few_heads(problem: Problem) -> bool:
    return bool(problem.extent.batch * problem.key.shape[1] <= _FEW_HEADS)


def has_places(cache: Any) -> bool:
    """Whether each row of a `Buffer` has one, as `saving` counts them."""
    last = sum((size - 1) * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
    return is_aligned(cache) and bool(last * cache.element_size() < (2**32 - 1) * saving.PLACE_BYTES.value)


def most_scored(problem: Problem, rows: int) -> int:
    """Key tiles for each program. The second stage should be one wave, and rows add to it."""
    if problem.value.element_size() == 1:
        return 5 if rows <= saving.GROUP.value else 4
    return 4 if rows <= 2 * saving.GROUP.value else 2


def new_saved(
    problem: Problem, row_tiles: int, programs: int, height: int, tiling: Tiling, rule: Rule
) -> tuple[Any, ...]:
    """As `saving` describes it. The counts are for each key head."""
    if not rule.in_stages:
        return ()
    new, kv_heads, dim = problem.steps.new, problem.key.shape[1], int(problem.value.shape[3])
    count, programs, held, scored = row_tiles * kv_heads, programs * kv_heads, rule.in_stages, rule.in_stages
    height = int(count_blocks(height, saving.GROUP.value)) * saving.GROUP.value
    if rule.may_hide:
        room = count_blocks(problem.extras.key_room(problem.key), tiling.columns)
        most = count_blocks(room, saving.fewest_scorers(scored, tiling.columns))
        held = smaller(larger(scored, _MOST_SCORES // (programs * height * tiling.columns)), larger(1, most))
    keys = programs * held * tiling.columns
    by_key = Aligned(new((keys * height,), torch.float32)), Aligned(new((keys,), torch.int32))
    seen = new((programs * held,), torch.int32) if rule.may_hide else ()
    by_tile = Aligned(new((count,), torch.int32)), new((count, saving.RECORD.value), torch.int64)
    # Half a slice of 16 bits arrives sooner, where twice the tasks are still one wave.
    is_halved = rule.alone and height == saving.GROUP.value and problem.value.element_size() > 1
    slices = dim // math.gcd(dim, _SLICE // 2 if is_halved else _SLICE)
    return *by_key, seen, *by_tile, held, *map(Literal, (tiling.columns, height, slices, scored))


def tasks_of(saved: tuple[Any, ...]) -> tuple[torch.Tensor, int]:
    tasks = saved[saving.TASKS.value].tensor
    return tasks, tasks.shape[0]


def finish(problem: Problem, source: ModSource, arguments: dict[str, Any]) -> None:
    value, programs = problem.value, problem.target.processors
    _VALUES.launch(
        problem.steps,
        programs,
        source,
        # The first stage sends no early signal: started sooner, this one loses 10 µs unless its code is cached.
        {"num_warps": WARPS, "maxnreg": LAUNCH_REGISTERS, "launch_pdl": True},
        value=value.view(torch.int16) if value.element_size() == 1 else value,
        walk=(problem.key.shape[1], 0, 0, 0, tasks_of(arguments["saved"])[1], programs),
        **{name: arguments[name] for name in _SHARED},
    )
