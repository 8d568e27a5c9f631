"""Launches the forward for wide heads. Its work is dealt out and merged as in decoding, or as for chosen keys."""

import dataclasses
from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.errors import warn_once
from flexattn.runtime.launcher import Template
from flexattn.runtime.selection import wide_cut
from flexattn.runtime.symbols import larger, smaller
from flexattn.sparsity.states import count_blocks
from flexattn.templates import read_checks, row_passes, scheduling, tabulation
from flexattn.templates.caches import cache_arguments, is_latent, page_checks
from flexattn.templates.chosen import backend as chosen
from flexattn.templates.chosen.launching import lists_of
from flexattn.templates.decoding import backend as decoding
from flexattn.templates.decoding.layouts import TALL
from flexattn.templates.decoding.sharing import may_hide_tiles, share
from flexattn.templates.decoding.tiles import ROUND
from flexattn.templates.hopper.descriptors import copied, is_aligned
from flexattn.templates.packing import Placement
from flexattn.templates.paged import backend as paged
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import strided
from flexattn.templates.triton.tiles import Tiling
from flexattn.templates.wide.forward import LAUNCH_REGISTERS, wide_forward
from flexattn.templates.wide.products import SHORT
from flexattn.templates.wide.shares import FIELDS, TILE, describe_lists, describe_shares

_SHARES = Template(describe_shares, aligned=(), asserts=True)
_LISTS = Template(describe_lists, aligned=(), asserts=True)
_FORWARD = Template(wide_forward, aligned=("query", "key", "value", "out", "parts"), gluon=True)

_ROLE = codegen.Kernel(key_rows=False, gluon=True, spare_tiles=1)

#: Programs that a processor runs at once
_RESIDENT = 1


def forward(problem: Problem, results: Results) -> None:
    if problem.is_paged and not all(
        x.dtype == problem.query.dtype and is_aligned(x) for x in (problem.key, problem.value)
    ):
        warn_once(
            "flexattn: this paged call takes slower kernels, since the one for wide heads needs a cache of the query's "
            "dtype whose rows are contiguous and aligned to 16 bytes"
        )
        return (paged if problem.chosen is None else chosen).forward(
            dataclasses.replace(problem, backend=None), results
        )
    if problem.chosen is None:
        mods = read_checks.before_forward(problem, tabulation.prepare(problem), results, decodes=True)
    else:
        mods = read_checks.for_chosen_keys(problem, tabulation.prepare(problem))
    cache = cache_arguments(problem)
    placement = (_over_ranges if problem.chosen is None else _over_lists)(problem, mods, results, cache)
    row_passes.clear_padding_of_results(problem, placement, results)
    read_checks.after_forward(problem.steps, mods, results)


def _tiling(rows: int) -> Tiling:
    """For so many rows that share their keys."""
    return Tiling(False, (SHORT if rows <= SHORT.value else TALL).value, TILE.value, warps=4, stages=2)


def _over_ranges(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any]) -> Placement:
    pages, (_, heads, queries, _), kv_heads = cache["pages"], problem.query.shape, problem.key.shape[1]
    rows = queries * (heads // kv_heads)
    own_rows = count_blocks(rows, larger(1, problem.extent.batch)) if problem.is_packed else rows
    tiling = _tiling(own_rows)
    sharing = share(problem, rows, tiling, pages, None, _RESIDENT)
    shared, count = decoding.merge_arguments(problem, results, sharing, tiling), sharing.programs * kv_heads
    has_bits = may_hide_tiles(problem, mods)
    words = count_blocks(problem.extent.kv_len, TILE.value * ROUND.value) if has_bits else 0
    shares, bound = _new_shares(problem, count, words), mods.for_kernel(codegen.Kernel(key_rows=False))
    _SHARES.launch(
        problem.steps,
        count + (page_checks(problem) if sharing.few else 0),
        bound.source,
        {"num_warps": 4 if has_bits else 1},
        shares=shares,
        pages=pages,
        walk=decoding.walk_of(problem, sharing, count, count),
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        **{name: shared[name] for name in ("sizes", "placement", "few", "ROWS")},
    )
    _launch(problem, mods, count, shares, (), cache | shared, streams=bool(own_rows <= TALL.value))
    decoding.merge(problem, sharing, shared)
    return sharing.placement


def _over_lists(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any]) -> Placement:
    tiling = _tiling(problem.query.shape[1] // problem.key.shape[1])
    count, shared = chosen.share(problem, results, tiling, cache["pages"], _RESIDENT)
    shares, lists = _new_shares(problem, count, 0), lists_of(problem)
    given = {name: shared[name] for name in ("sizes", "walk", "placement", "ROWS", "PACKED")}
    _LISTS.launch(problem.steps, count, None, {"num_warps": 1}, shares=shares, lists=lists, **given)
    programs = smaller(count, problem.target.processors)  # the shares are short, and about equal
    _launch(problem, mods, programs, shares, lists, cache | shared)
    chosen.merge(problem, tiling, shared)
    return shared["placement"]


def _new_shares(problem: Problem, count: int, words: int) -> tuple[Any, ...]:
    records, visible = (problem.steps.new((count * each + 1,), torch.int64) for each in (FIELDS.value, words))
    return records, visible, words, count, problem.chosen.slots if problem.chosen else 0


def _launch(
    problem: Problem,
    mods: CallMods,
    programs: int,
    shares: tuple[Any, ...],
    lists: tuple[Any, ...],
    given: dict[str, Any],
    streams: bool = False,
) -> None:
    """A call that `streams` reads each key once, and so waits on memory."""
    bound = mods.for_kernel(_ROLE._replace(head_rows=bool(lists)))
    half, rest = wide_cut(int(problem.key.shape[3]), int(problem.value.shape[3])) or (0, 0)
    keys_are_packed, in_keys = problem.is_packed and not problem.is_paged, is_latent(problem.key, problem.value)
    _FORWARD.launch(
        problem.steps,
        programs,
        bound.source,
        {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS},
        query=strided(_aligned(problem, problem.query), problem.is_packed),
        key=strided(_aligned(problem, problem.key), keys_are_packed),
        value=() if in_keys else strided(_aligned(problem, problem.value), keys_are_packed),
        shares=shares,
        lists=lists,
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        HALF=half,
        REST=rest,
        **{name: given[name] for name in ("pages", "scales", "out", "stats", "parts", "sizes", "ROWS", "PACKED")},
        STAGGERS=in_keys and given["ROWS"] == TALL.value and not streams,
    )


def _aligned(problem: Problem, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_aligned(tensor) else problem.steps.made(tensor.shape, tensor.dtype, copied, tensor)
