"""Finds each block's state under a traced mask: allocates the states, picks the builder and hands over."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.extent import Extent
from flexattn.compiler.target import on_device
from flexattn.runtime import selection, tapes
from flexattn.runtime.launcher import new_buffer
from flexattn.sparsity.offsets import most_blocks
from flexattn.sparsity.states import FULL, PARTIAL, count_blocks
from flexattn.templates.problem import Blocks
from flexattn.templates.torch import masks
from flexattn.tracing.program import Mods

#: The most blocks of a mask that is kept for later calls. To build a larger one is nothing beside the attention.
_LARGEST_RECALLED = 1 << 20


class Grid(NamedTuple):
    """The blocks that a mask is built over."""

    shape: Sequence[int]  # (B, H, q_len, kv_len)
    block_size: Sequence[int]
    bottom_right: bool
    offsets: Sequence[torch.Tensor]  # a packed batch's cu_seqlens_q and cu_seqlens_k

    @property
    def extent(self) -> Extent:
        batch, heads, q_len, kv_len = self.shape
        batch = self.offsets[0].shape[0] - 1 if self.offsets else batch
        return Extent(batch, heads, q_len, kv_len, self.bottom_right, bool(self.offsets))

    def empty_states(self, device: torch.device) -> torch.Tensor:
        (batch, heads, q_len, kv_len), (height, width) = self.shape, self.block_size
        blocks = (count_blocks(q_len, height), count_blocks(kv_len, width))
        if self.offsets:
            blocks = (1, most_blocks(self.offsets[0].shape[0] - 1, (q_len, kv_len), (height, width)))
        return new_buffer((batch, heads, *blocks), torch.uint8, device)


@torch.no_grad()
def classify(mods: Mods, grid: Grid, device: torch.device) -> torch.Tensor:
    build = lambda: [_built_states(mods, grid, device)]
    with on_device(device):
        if torch_private.dispatch_is_watched() or not selection.builds_masks_with_triton(device):
            return build()[0]
        tensors = [*mods.captures, *grid.offsets]
        signature = (tapes.layouts(tensors), *_settings(mods, grid, device))
        return tapes.run(build, tensors, {}, signature, lambda: lowering.outline(mods).mask is not None)[0]


def _settings(mods: Mods, grid: Grid, device: torch.device) -> tuple[Hashable, ...]:
    """All that building a mask depends on besides tensors."""
    stream = torch_private.current_stream(device.index) if device.type == "cuda" else None
    return mods.program, repr(mods.floats), device, stream, grid.bottom_right, *grid.shape, *grid.block_size, *mods.ints


def _built_states(mods: Mods, grid: Grid, device: torch.device) -> torch.Tensor:
    mods.check_operands()
    states, (_, _, q_len, kv_len), (height, width) = grid.empty_states(device), grid.shape, grid.block_size
    if not states.numel():
        return states
    if lowering.outline(mods).mask is None:  # nothing is hidden
        states.fill_(FULL)
        if not grid.offsets:
            states[:, :, q_len // height :] = states[..., kv_len // width :] = PARTIAL
        return states
    if grid.offsets:
        states.zero_()  # the sequences do not use it all, and a mask can be saved
    builder: Callable[..., None] = masks.classify
    if selection.builds_masks_with_triton(device):
        from flexattn.templates.classifier import classify as builder
    builder(Blocks(states, (height, width), built_for=grid.offsets), mods, grid.extent)
    return states


def classify_or_recall(mods: Mods, grid: Grid, device: torch.device) -> tuple[torch.Tensor, dict[Any, Any]]:
    """The states, and their work lists. A mask that reads no tensor follows from numbers, and cannot go stale."""
    blocks = math.prod(grid.shape) // math.prod(grid.block_size)
    # What a CUDA graph reads must live as long as the graph, and another stream's mask may not be written yet.
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if grid.offsets or capturing or blocks > _LARGEST_RECALLED or lowering.outline(mods).mask_reads_tensors:
        return classify(mods, grid, device), {}
    slot = _slot(*_settings(mods, grid, device))
    if not slot:
        slot.append((classify(mods, grid, device), {}))
    return slot[0]


@functools.lru_cache(maxsize=16)
def _slot(*key: object) -> list[tuple[torch.Tensor, dict[Any, Any]]]:
    return []
