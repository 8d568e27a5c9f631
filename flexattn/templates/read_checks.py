"""Fails a call whose mods read out of range or divide an integer by 0: on the host where shapes prove it, or later.

What ranges prove to be safe costs nothing. The rest get a kernel of their own, so that the attention kernels
stay as they are. Only an index that needs the score, and any in the decoding kernel's `score_mod`, is checked in those.
So is all that a call with chosen keys reads.
"""

import dataclasses

import torch

from flexattn.compiler import binding, bounds, codegen
from flexattn.compiler.binding import CallMods
from flexattn.compiler.bounds import Faults
from flexattn.compiler.extent import Extent
from flexattn.compiler.ir import Node
from flexattn.compiler.target import target_of
from flexattn.compiler.windows import Window
from flexattn.errors import require
from flexattn.runtime.launcher import Float32, Literal, Template
from flexattn.runtime.steps import Steps
from flexattn.runtime.symbols import smaller
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, scheduling
from flexattn.templates.common import check_reads as kernels
from flexattn.templates.common.scores import FAULTY_SCORE
from flexattn.templates.problem import Blocks, Problem, Results
from flexattn.tracing.program import Mods

_CHECK = Template(kernels.check_reads, aligned=(), asserts=True)
_TILE: int = kernels.CHECKED_TILE.value

#: For each processor
_PROGRAMS = 8


def before_forward(problem: Problem, mods: CallMods, results: Results, decodes: bool = False) -> CallMods:
    """Returns the mods with the faults that the attention kernel has to look for."""
    lowered, extent, blocks = mods.lowered, problem.extent, problem.blocks
    was_checked = blocks is not None and blocks.follows_mod  # when it was built
    of_mask = () if was_checked else bounds.unproved(lowered.mask, problem.mods, extent)
    of_score = bounds.unproved(lowered.score, problem.mods, extent)
    if not of_mask and not of_score:
        return mods
    if blocks is None or blocks.follows_mod:
        bounds.refuse_if_certain(bounds.faults(lowered.mask, of_mask, of_score), problem.mods, extent)
    in_kernel = tuple(access for access in of_score if decodes or access.needs_score)
    if (ahead := tuple(access for access in of_score if access not in in_kernel)) or of_mask:
        placement: packing.Placement = ()
        if extent.packed:
            sides = packing.sides_of_problem(problem)
            placement = packing.lay_out(problem.steps, sides, extent.batch, blocks, (_TILE, _TILE), False)
        faults = bounds.faults(lowered.mask, of_mask, ahead)
        _launch(problem.steps, faults, problem.mods, extent, blocks, placement, results.out, problem.window)
    return dataclasses.replace(mods, faults=bounds.faults(None, (), in_kernel) if in_kernel else None)


def for_chosen_keys(problem: Problem, mods: CallMods) -> CallMods:
    """Likewise. Only the attention kernel knows which pairs count."""
    of_mask, of_score = (
        bounds.unproved(x, problem.mods, problem.extent) for x in (mods.lowered.mask, mods.lowered.score)
    )
    faults = bounds.faults(mods.lowered.mask, of_mask, of_score) if of_mask or of_score else None
    return dataclasses.replace(mods, faults=faults)


def after_forward(steps: Steps, mods: CallMods, results: Results) -> None:
    """An assertion is a call, which a kernel that shares out its registers cannot hold."""
    if mods.faults is not None:
        steps.do(_require_no_fault, results.max_scores, mods.faults.divides, mods.extent.chosen)


def _require_no_fault(max_scores: torch.Tensor, divides: bool, chosen: bool) -> None:
    cause = "divides an integer by 0, or " * divides + "reads a tensor out of range"
    require((max_scores != FAULTY_SCORE.value).all(), f"score_mod {'or mask_mod ' * chosen}{cause} at a visible pair")


def after_building(steps: Steps, mask: Node, mods: Mods, extent: Extent, blocks: Blocks) -> None:
    if not (unproved := bounds.unproved(mask, mods, extent)):
        return
    faults = bounds.faults(mask, unproved, ())
    bounds.refuse_if_certain(faults, mods, extent)
    placement: packing.Placement = ()
    if blocks.built_for:
        sides = packing.sides_of(Offsets(*blocks.built_for), extent[2:4])
        placement = packing.lay_out(steps, sides, extent.batch, None, (_TILE, _TILE), False)
    _launch(steps, faults, mods, extent, None, placement, blocks.states)


def _launch(
    steps: Steps,
    faults: Faults,
    mods: Mods,
    extent: Extent,
    blocks: Blocks | None,
    placement: packing.Placement,
    result: torch.Tensor,
    window: Window | None = None,
) -> None:
    roots, target = (faults.mask, faults.of_mask, faults.of_score), target_of(steps.device)
    stored = (1, 1) if blocks is None else blocks.states.shape[:2]
    batch, heads = (
        size if count > 1 or any(root and name in root.inputs for root in roots) else 1
        for name, size, count in zip("bh", extent, stored, strict=False)
    )
    rows = count_blocks(extent.q_len, _TILE)
    if placement:  # which counts the rows of all sequences
        batch, rows = 1, rows * extent.batch if extent.paged else rows + extent.batch
    wanted = count_blocks(_PROGRAMS * target.processors, batch * heads * rows)
    lanes = smaller(count_blocks(extent.kv_len, _TILE), wanted) if target.processors > 1 else 2
    source, operands = binding.bound(codegen.for_faults, faults, mods, target)
    _CHECK.launch(
        steps,
        batch * heads * rows * lanes,
        source,
        {"num_warps": 4},
        result=result,
        placement=placement,
        sizes=(heads, extent.q_len, extent.kv_len, int(extent.bottom_right), rows, lanes),
        window=() if window is None else window.limits,
        context=(Float32(Literal(0)), operands, scheduling.lookup_of(blocks), scheduling.key_counts_of(blocks)),
    )
