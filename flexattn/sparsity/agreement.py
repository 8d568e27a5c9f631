"""Finds the blocks that hold for a call: the mask's own, or ones that are built from its mod as that now is."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from flexattn import torch_private
from flexattn.compiler import lowering, windows
from flexattn.runtime import autograd, ops
from flexattn.runtime.options import BUILT, NUMERIC
from flexattn.runtime.steps import Immediate
from flexattn.sparsity.builds import GIVEN, Builds, Origin, origin_of, still_holds, within_trace
from flexattn.sparsity.classification import Grid, classify_or_reuse, nested_grid
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import PARTIAL
from flexattn.tracing.program import Mods

Tensor = torch.Tensor


class Masking(NamedTuple):
    """What a call knows of its mask, besides the mod."""

    blocks: Sequence[Tensor]  # as `Operands.mask`; none if the call has only a mod
    block_size: Sequence[int]
    bottom_right: bool
    open: Sequence[bool]  # whether the blocks leave the batch entry open, and whether the head
    origin: Origin
    key_counts: Tensor | None

    @property
    def is_built(self) -> bool:
        """Whether the mod is the truth, and not the user's blocks."""
        return self.origin[0] != GIVEN[0] or not self.blocks


def blocks_for_call(
    mods: Mods, masking: Masking, query: Tensor, key: Tensor, offsets: Offsets | None, builds: Builds | None
) -> tuple[Sequence[Tensor], str]:
    """The blocks, and the words for the call's options that say how they came about.

    A window needs none. A packed mask's still go along, so that the call can check what they were built for. So do
    an exported call's, since AOTInductor cannot give an operator an empty list.
    """
    mask, is_built = masking.blocks, masking.is_built
    is_only_its_mod = is_built and masking.key_counts is None and (offsets is None or not mask)
    if is_only_its_mod and windows.is_window(mods.program) and not torch.compiler.is_exporting():
        return (), ""
    slices, fits = _slices_needed(mods, masking, query, is_built, offsets)
    if fits and (not is_built or still_holds(masking.origin, mods)):
        return mask, BUILT if is_built else ""
    built_for = () if offsets is None else (offsets.cu_seqlens_q, offsets.cu_seqlens_k)
    grid = Grid((*slices, query.shape[2], key.shape[2]), masking.block_size, masking.bottom_right, built_for)
    words = BUILT
    if offsets is None and torch_private.is_being_traced(query) and not torch.compiler.is_exporting():
        words = BUILT if lowering.outline(mods.program).mask_reads_tensors else f"{BUILT} {NUMERIC}"
    if builds := builds or (within_trace(mask[0]) if mask else None):
        return builds.current(mods, grid, query.device), words
    build = classify_or_reuse if autograd.are_plain((query, *mods.captures, *built_for)) else ops.classify_blocks
    return [build(mods, grid, query.device), *built_for], words


def users_blocks(mods: Mods, masking: Masking, query: Tensor, offsets: Offsets | None) -> Sequence[Tensor]:
    """Only those that say something which the mod does not."""
    return masking.blocks if not masking.is_built and _slices_needed(mods, masking, query, False, offsets)[1] else []


def _slices_needed(
    mods: Mods, masking: Masking, query: Tensor, is_built: bool, offsets: Offsets | None
) -> tuple[list[int], bool]:
    """The batch entries and heads that the mod tells apart in this call, and whether the mask has blocks for those."""
    mask, (reads_b, reads_h) = masking.blocks, lowering.indices_read(mods.program)
    if not is_built and not any(masking.open):
        return [], True
    reads = (reads_b and offsets is None, reads_h)  # a packed batch is one entry
    if not (reads[0] or reads_h):
        return [1, 1], bool(mask)
    slices = [size if read else 1 for size, read in zip(query.shape, reads, strict=False)]
    if len(mask) != (1 if offsets is None else 3):  # there are none, or the user's lists
        return slices, bool(mask)
    sides = zip(reads, masking.open, mask[0].shape, slices, strict=False)
    return slices, not any(read and (is_open or bool(own != size)) for read, is_open, own, size in sides)


def own_states(
    mods: Mods,
    device: torch.device,
    builds: Builds | None,
    earlier: Tensor | None,
    origin: Origin,
    shape: Sequence[int],
    block_size: Sequence[int],
    bottom_right: bool,
    open_dimensions: Sequence[bool],
    *offsets: Tensor | None,
) -> Tensor:
    """A mask's own states: the `earlier` ones, if their `origin` shows that they still hold."""
    reads = lowering.indices_read(mods.program)
    stored = [size if read else 1 for size, read in zip(shape, reads, strict=False)]
    grid = nested_grid([*stored, *shape[2:]], block_size, bottom_right, *offsets)
    if earlier is not None and list(earlier.shape[:2]) == list(shape[:2]) and still_holds(origin, mods):
        return earlier
    if builds is None:
        builds = within_trace(torch.empty(0, device=device) if earlier is None else earlier)
    builds.origin = origin_of(mods)
    if any(is_open and read for is_open, read in zip(open_dimensions, reads, strict=True)):
        states = grid.empty_states(Immediate(device)).fill_(PARTIAL)  # right for any b and h; each call builds its own
    else:
        states = builds.current(mods, grid, device, is_first=earlier is None)[0]
    states = states.expand(*shape[:2], -1, -1)
    within_trace(states, builds)
    return states
