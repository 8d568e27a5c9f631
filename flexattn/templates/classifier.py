"""Launches the kernels that build a mask's block states, without waiting for them."""

from typing import Any, cast

import torch

from flexattn.errors import warn_once
from flexattn.inductor import binding, intervals
from flexattn.inductor.ir import Node
from flexattn.inductor.launcher import Literal, Template
from flexattn.inductor.target import target_of
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing
from flexattn.templates.common import classify as kernels
from flexattn.templates.problem import Blocks
from flexattn.tracing.program import Mods

_SUMMARISE = Template(kernels.summarise_blocks, aligned=())
_CLASSIFY = Template(kernels.classify_blocks, aligned=())
_CLASSIFY_SMALL = Template(kernels.classify_small_blocks, aligned=())

_GROUP: int = kernels.GROUP.value

#: A block of fewer pairs is sooner evaluated than analysed.
_SMALL_BLOCK = 256

#: One program summarises a block. Those with a longer side are too few to need it.
_LONGEST_SUMMARISED = 4096

#: Each term of one position costs two loads, and Triton's compile time grows with the cube of their number.
_MOST_TERMS = 32

_OPTIONS = {"num_warps": 4}

#: The rows and the columns of a strip, and how many strips' loads may be under way at once
_STRIP = (16, 128, 7)


def classify(blocks: Blocks, mods: Mods, lengths: tuple[int, int], bottom_right: bool) -> None:
    states, size, target = blocks.states, blocks.size, target_of(blocks.states.device)
    mask = binding.lowered_mask(mods)
    source, operands = binding.for_mask(mask, mods, target)
    batch, heads, rows, columns = states.shape
    sizes = (heads, *lengths, int(bottom_right))
    shared: dict[str, Any] = {"operands": operands, "BLOCKS": size}
    row_groups, runs = count_blocks(rows, _GROUP), count_blocks(columns, _GROUP)
    if size[0] * size[1] < _SMALL_BLOCK and not blocks.built_for:
        _CLASSIFY_SMALL.launch(
            batch * heads * row_groups * runs, source, _OPTIONS, states=states, sizes=sizes, **shared
        )
        return
    shared["table"], room = (), (rows, columns)
    if blocks.built_for:
        offsets, tiles = Offsets(*blocks.built_for), (_GROUP * size[0], _GROUP * size[1])
        shared["table"] = packing.lay_out(offsets, lengths, blocks, tiles, key_rows=False)
        row_groups, runs = packing.most_tiles(offsets, lengths[0], tiles[0]), 1  # the host knows no row's length
        room = (packing.most_tiles(offsets, lengths[0], size[0]), packing.most_tiles(offsets, lengths[1], size[1]))

    spans, count = tuple(1 << (side - 1).bit_length() for side in size), intervals.summaries_a_block(mask)
    shared["summaries"], analyse = (), _is_analysed(mask, size)
    if count and analyse:
        buffer = states.new_empty((batch * heads, sum(room), count), dtype=torch.int64)
        shared["summaries"] = (buffer, Literal(count), room[0], sum(room))
        programs = batch * heads * row_groups * _GROUP
        _SUMMARISE.launch(programs, source, {"num_warps": 1}, sizes=(*sizes, row_groups), SPANS=spans, **shared)
    groups = batch * heads * row_groups * runs
    lanes = torch.sym_min(2 * _GROUP, count_blocks(32 * target.processors, groups)) if target.processors > 1 else 2
    _CLASSIFY.launch(
        cast(int, groups * lanes),
        source,
        _OPTIONS,
        states=(states, rows * columns),
        sizes=(*sizes, row_groups, runs, lanes),
        STRIP=tuple(map(min, _STRIP, (*spans, max(1, spans[0] // _STRIP[0] - 1)))),
        ANALYSE=analyse,
        **shared,
    )


def _is_analysed(mask: Node, size: tuple[int, int]) -> bool:
    terms = count_blocks(sum(map(len, intervals.summaries(mask).values())), 2)
    if terms > _MOST_TERMS:
        warn_once(
            f"flexattn: building a mask pair by pair, in quadratic time, since it joins {terms} terms of q_idx or of "
            f"kv_idx alone, and at most {_MOST_TERMS} are analysed"
        )
        return False
    return not terms or max(size) <= _LONGEST_SUMMARISED
