"""Launches the forward for wide heads. Its work is dealt out and merged as in decoding, or as for chosen keys."""

import dataclasses
from typing import Any

import torch

from flexattn.compiler import codegen
from flexattn.compiler.binding import CallMods
from flexattn.errors import warn_once
from flexattn.runtime.launcher import Template
from flexattn.runtime.selection import wide_cut
from flexattn.sparsity.states import count_blocks
from flexattn.templates import read_checks, row_passes, scheduling, tabulation
from flexattn.templates.caches import cache_arguments, page_checks
from flexattn.templates.chosen import backend as chosen
from flexattn.templates.decoding import backend as decoding
from flexattn.templates.decoding.sharing import may_hide_tiles, share
from flexattn.templates.decoding.tiles import ROUND
from flexattn.templates.hopper.descriptors import copied, is_aligned
from flexattn.templates.packing import Placement
from flexattn.templates.paged import backend as paged
from flexattn.templates.problem import Problem, Results
from flexattn.templates.row_passes import strided
from flexattn.templates.triton.tiles import Tiling
from flexattn.templates.wide.forward import LAUNCH_REGISTERS, wide_forward
from flexattn.templates.wide.shares import FIELDS, TILE, describe_lists, describe_shares

_SHARES = Template(describe_shares, aligned=(), asserts=True)
_LISTS = Template(describe_lists, aligned=(), asserts=True)
_FORWARD = Template(wide_forward, aligned=("query", "key", "value", "out", "parts"), gluon=True)

_TILING = Tiling(key_rows=False, rows=TILE.value, columns=TILE.value, warps=4, stages=2)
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


def _over_ranges(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any]) -> Placement:
    pages, (_, heads, queries, _), kv_heads = cache["pages"], problem.query.shape, problem.key.shape[1]
    sharing = share(problem, queries * (heads // kv_heads), _TILING, pages, None, _RESIDENT)
    shared, count = decoding.merge_arguments(problem, results, sharing, _TILING), sharing.programs * kv_heads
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
        **{name: shared[name] for name in ("sizes", "placement", "few")},
    )
    _launch(problem, mods, (*shares, 0), (), cache | shared)
    decoding.merge(problem, sharing, shared)
    return sharing.placement


def _over_lists(problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any]) -> Placement:
    assert problem.chosen is not None
    programs, shared = chosen.share(problem, results, _TILING, cache["pages"], _RESIDENT)
    shares, lists = _new_shares(problem, programs, 0), chosen.lists_of(problem)
    given = {name: shared[name] for name in ("sizes", "walk", "placement", "PACKED")}
    _LISTS.launch(problem.steps, programs, None, {"num_warps": 1}, shares=shares, lists=lists, **given)
    _launch(problem, mods, (*shares, problem.chosen.slots), lists, cache | shared)
    chosen.merge(problem, _TILING, shared)
    return shared["placement"]


def _new_shares(problem: Problem, count: int, words: int) -> tuple[Any, ...]:
    records = problem.steps.new((count, FIELDS.value), torch.int64)
    return records, problem.steps.new((count * words + 1,), torch.int64), words


def _launch(
    problem: Problem, mods: CallMods, shares: tuple[Any, ...], lists: tuple[Any, ...], given: dict[str, Any]
) -> None:
    bound = mods.for_kernel(_ROLE._replace(head_rows=bool(lists)))
    half, rest = wide_cut(int(problem.key.shape[3]), int(problem.value.shape[3])) or (0, 0)
    keys_are_packed = problem.is_packed and not problem.is_paged
    _FORWARD.launch(
        problem.steps,
        shares[0].shape[0],
        bound.source,
        {"num_warps": 4, "maxnreg": LAUNCH_REGISTERS},
        query=strided(_aligned(problem, problem.query), problem.is_packed),
        key=strided(_aligned(problem, problem.key), keys_are_packed),
        value=()
        if _is_latent(problem.key, problem.value)
        else strided(_aligned(problem, problem.value), keys_are_packed),
        shares=shares,
        lists=lists,
        context=scheduling.context_of(problem, bound.operands, looks_up_states=True),
        HALF=half,
        REST=rest,
        **{name: given[name] for name in ("pages", "scales", "out", "stats", "parts", "sizes", "PACKED")},
    )


def _is_latent(key: Any, value: Any) -> bool:
    """Whether one `Buffer` is the other's leading columns."""
    same_layout = all(a == b or size == 1 for a, b, size in zip(key.stride(), value.stride(), value.shape, strict=True))
    return bool(key.start == value.start and same_layout and value.shape[3] <= key.shape[3])


def _aligned(problem: Problem, tensor: torch.Tensor) -> torch.Tensor:
    return tensor if is_aligned(tensor) else problem.steps.made(tensor.shape, tensor.dtype, copied, tensor)
