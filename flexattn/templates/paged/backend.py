"""Hands a paged call's sequences to the kernels that suit them.

The host knows only shapes. So it launches each kernel that some sequence of a packed batch may need, and each finds its
own sequences on the GPU. A CUDA graph then replays as the mix changes.
"""

from typing import Any

import torch

from flexattn.compiler.binding import CallMods
from flexattn.errors import warn_once
from flexattn.templates import read_checks, row_passes, tabulation
from flexattn.templates.caches import cache_arguments
from flexattn.templates.decoding import backend as decoding
from flexattn.templates.decoding.sharing import QueryCounts
from flexattn.templates.hopper import paged as hopper
from flexattn.templates.hopper.descriptors import is_aligned
from flexattn.templates.packing import Placement
from flexattn.templates.paged import work as paged_work
from flexattn.templates.problem import Problem, Results
from flexattn.templates.triton import backend as portable
from flexattn.templates.triton import tiles

#: The most queries that take the decoding kernel: half a forward's tile, or a whole one if the heads are too few to
#: give every processor an item
_MOST_DECODED, _FEW_HEADS = 64, 64

#: The fewest rows of the steps' tile
_STEP_ROWS = 16


def forward(problem: Problem, results: Results) -> None:
    mods = read_checks.before_forward(problem, tabulation.prepare(problem), results, decodes=True)
    cache, (sequences, heads, queries, *_) = cache_arguments(problem), problem.extent
    most = _MOST_DECODED * (2 if sequences * heads <= _FEW_HEADS else 1)
    longest = queries - (sequences - 1) if problem.is_packed else queries  # unless some sequence has no query
    has_prefill = not problem.may_decode or longest > most
    on_hopper = has_prefill and _suits_hopper(problem)
    if not has_prefill or (problem.invariant and not on_hopper):
        return row_passes.clear_padding_of_results(problem, decoding.attend(problem, mods, results, cache), results)
    own, fewest = _for_hopper(problem, results) if on_hopper else results, 0
    if problem.is_packed and problem.may_decode:
        for taken in _decoded(problem, mods, most):
            decoding.attend(problem, mods, own, cache, taken)
        fewest = most + 1
    placement = (hopper.forward if on_hopper else _portable_prefill)(problem, mods, own, cache, fewest)
    row_passes.clear_padding_of_results(problem, placement, own)
    read_checks.after_forward(problem.steps, mods, own)
    if own is not results:
        problem.steps.do(torch.Tensor.copy_, results.out, own.out)


def _decoded(problem: Problem, mods: CallMods, most: int) -> list[QueryCounts]:
    """The steps, whose rows fit the lowest tile, and then the drafts and short chunks."""
    group = problem.query.shape[1] // problem.key.shape[1]
    step = max(1, decoding.tiling_for(problem, mods, max(int(group), _STEP_ROWS)).rows // int(group))
    return [QueryCounts(0, step), QueryCounts(step + 1, most)] if step < most else [QueryCounts(0, most)]


def _suits_hopper(problem: Problem) -> bool:
    if problem.backend != "HOPPER":
        return False
    if obstacle := hopper.obstacle(problem):
        warn_once(f"flexattn: this paged prefill takes slower kernels, since the Hopper forward {obstacle}")
    return obstacle is None


def _for_hopper(problem: Problem, results: Results) -> Results:
    """TMA stores only to aligned rows."""
    out = results.out
    return results if is_aligned(out) else results._replace(out=problem.steps.new(out.shape, out.dtype))


def _portable_prefill(
    problem: Problem, mods: CallMods, results: Results, cache: dict[str, Any], fewest: int
) -> Placement:
    tiling, role = portable.tiling_of(tiles.FORWARD, problem, mods), portable.role_of(tiles.FORWARD)
    work = paged_work.schedule(problem, mods, (tiling.q, tiling.kv), role, cache["pages"], fewest)
    portable.launch_forward(problem, tiling, work, results, **cache)
    return work.placement
