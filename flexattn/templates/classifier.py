"""Launches the kernels that build a mask's block states, without waiting for them."""

from collections.abc import Sequence
from typing import Any

import torch

from flexattn.compiler import binding, codegen, intervals
from flexattn.compiler.extent import Extent
from flexattn.compiler.ir import Node
from flexattn.compiler.target import target_of
from flexattn.errors import warn_once
from flexattn.runtime.launcher import Literal, Template
from flexattn.runtime.steps import Steps
from flexattn.runtime.symbols import smaller
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing, read_checks
from flexattn.templates.common import blocks as block_kernels
from flexattn.templates.common import classify as kernels
from flexattn.templates.problem import Blocks
from flexattn.tracing.program import Mods

_SUMMARISE = Template(kernels.summarise_blocks, aligned=())
_CLASSIFY = Template(kernels.classify_blocks, aligned=())
_CLASSIFY_SMALL = Template(kernels.classify_small_blocks, aligned=())
_READ_LISTS = Template(block_kernels.read_lists, aligned=(), asserts=True)

_GROUP: int = kernels.GROUP.value

#: A block of fewer pairs is sooner evaluated than analysed.
_SMALL_BLOCK = 256

#: One program summarises a block. Those with a longer side are too few to need it.
_LONGEST_SUMMARISED = 4096

#: Each term of one position costs two loads, and Triton's compile time grows with the cube of their number.
_MOST_TERMS = 32

#: The rows and the columns of a strip
_STRIP = (16, 128)

#: Enough programs for each processor to even out the undecided blocks
_PROGRAMS = 64


def from_lists(steps: Steps, lists: Sequence[torch.Tensor], columns: int) -> torch.Tensor:
    """As `states.from_lists`, with four dimensions. A count or a block out of range trips an assertion."""
    states = steps.new((1, 1, *lists[0].shape, columns)[-4:], torch.uint8)
    pairs = zip(lists[::2], lists[1::2], strict=True)
    given = tuple((counts.contiguous(), indices.contiguous(), indices.shape[-1]) for counts, indices in pairs)
    _READ_LISTS.launch(steps, lists[0].numel(), None, {"num_warps": 2}, states=states, lists=given, sizes=(columns,))
    return states


def classify(steps: Steps, blocks: Blocks, mods: Mods, extent: Extent) -> None:
    mask = binding.lowered_mask(mods, extent)
    _classify(steps, blocks, mask, mods, (extent.q_len, extent.kv_len), extent.bottom_right)
    read_checks.after_building(steps, mask, mods, extent, blocks)


def _classify(
    steps: Steps, blocks: Blocks, mask: Node, mods: Mods, lengths: tuple[int, int], bottom_right: bool
) -> None:
    states, size, target = blocks.states, blocks.size, target_of(steps.device)
    source, operands = binding.bound(codegen.for_mask, mask, mods, target)
    batch, heads, rows, columns = states.shape
    sizes = (heads, *lengths, int(bottom_right))
    shared: dict[str, Any] = {"operands": operands, "BLOCKS": size}
    if size[0] * size[1] < _SMALL_BLOCK and not blocks.built_for:
        programs = batch * heads * count_blocks(rows, _GROUP) * count_blocks(columns, _GROUP)
        _CLASSIFY_SMALL.launch(steps, programs, source, {"num_warps": 4}, states=states, sizes=sizes, **shared)
        return
    shared["placement"], head_size = (), rows * columns
    if blocks.built_for:
        offsets = Offsets(*blocks.built_for)
        sides = packing.sides_of(offsets, lengths)
        shared["placement"] = packing.lay_out(steps, sides, offsets.sequences, blocks, size, False)
        rows, columns = (packing.most_tiles(offsets, *side) for side in zip(lengths, size, strict=True))

    def launch(template: Template, lanes: Any, **own: Any) -> None:
        programs = batch * heads * rows * lanes
        template.launch(steps, programs, source, {"num_warps": 1}, sizes=(*sizes, rows, lanes), **own, **shared)

    spans, count = tuple(1 << (side - 1).bit_length() for side in size), intervals.summaries_a_block(mask)
    shared["summaries"], analyse = (), _is_analysed(mask, size)
    if count and analyse:
        buffer = steps.new((batch * heads, rows + columns, count), torch.int64)
        shared["summaries"] = (buffer, Literal(count), rows, rows + columns)
        launch(_SUMMARISE, count_blocks(columns, rows), SPANS=spans)
    lanes = smaller(columns, count_blocks(_PROGRAMS * target.processors, batch * heads * rows))
    strip = tuple(map(min, _STRIP, spans))
    launch(_CLASSIFY, lanes if target.processors > 1 else 2, states=(states, head_size), STRIP=strip, ANALYSE=analyse)


def _is_analysed(mask: Node, size: tuple[int, int]) -> bool:
    terms = count_blocks(sum(map(len, intervals.summaries(mask).values())), 2)
    if terms > _MOST_TERMS:
        warn_once(
            f"flexattn: building a mask pair by pair, in quadratic time, since it joins {terms} terms of q_idx or of "
            f"kv_idx alone, and at most {_MOST_TERMS} are analysed"
        )
        return False
    return not terms or max(size) <= _LONGEST_SUMMARISED
