"""Launches the kernels that build a mask's block states, without waiting for them."""

import torch
import triton

from flexattn.inductor import binding
from flexattn.inductor.launcher import Template
from flexattn.inductor.target import target_of
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import count_blocks
from flexattn.templates import packing
from flexattn.templates.common import classify as kernels
from flexattn.templates.problem import Blocks
from flexattn.tracing.program import Mods

_CLASSIFY = Template(kernels.classify_blocks, aligned=())
_CLASSIFY_SMALL = Template(kernels.classify_small_blocks, aligned=())

#: A program holds this many positions along each axis. Larger blocks are so few that they are not analysed.
_POSITIONS = 4096

#: A block of fewer pairs is sooner evaluated than analysed.
_SMALL_BLOCK = 256


def classify(blocks: Blocks, mods: Mods, lengths: tuple[int, int], bottom_right: bool) -> None:
    states, size, target = blocks.states, blocks.size, target_of(blocks.states.device)
    source, operands = binding.for_mask(mods, target)
    batch, heads, rows, columns = states.shape
    sizes, options = (heads, *lengths, int(bottom_right)), {"num_warps": 4}
    if size[0] * size[1] < _SMALL_BLOCK and not blocks.built_for:
        programs = batch * heads * count_blocks(rows, 32) * count_blocks(columns, 32)
        _CLASSIFY_SMALL.launch(
            programs, source, options, states=states, sizes=sizes, operands=operands, BLOCKS=size, STEP=32
        )
        return
    spans = tuple(int(triton.next_power_of_2(length)) for length in size)
    group = min(32, max(1, _POSITIONS // max(spans)))
    table, row_groups, runs = (), count_blocks(rows, group), count_blocks(columns, group)
    if blocks.built_for:
        offsets, tiles = Offsets(*blocks.built_for), (group * size[0], group * size[1])
        table = packing.lay_out(offsets, lengths, blocks, tiles, key_rows=False)
        row_groups, runs = packing.most_tiles(offsets, lengths[0], tiles[0]), 1  # the host knows no row's length
    groups = batch * heads * row_groups * runs
    lanes = torch.sym_min(2 * group, count_blocks(32 * target.processors if target.processors > 1 else 2, groups))
    _CLASSIFY.launch(
        groups * lanes,
        source,
        options,
        states=(states, rows * columns),
        table=table,
        sizes=(*sizes, row_groups, runs, lanes),
        operands=operands,
        BLOCKS=size,
        GROUP=group,
        SPANS=spans if max(spans) <= _POSITIONS else (0,),
        STRIP=(min(spans[0], 32), min(spans[1], 128)),
    )
