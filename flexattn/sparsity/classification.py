"""Finds each block's state under a traced mask: allocates the states, picks the builder and hands over."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.extent import Extent
from flexattn.runtime import plans, selection
from flexattn.runtime.environment import Environment, environment_of
from flexattn.runtime.options import NUMERIC
from flexattn.runtime.spec import STATES, Constants, Operands, Spec, bound_mods, constants_of
from flexattn.runtime.steps import Steps
from flexattn.sparsity import work_lists
from flexattn.sparsity.offsets import most_blocks
from flexattn.sparsity.states import FULL, PARTIAL, count_blocks
from flexattn.templates.problem import Blocks
from flexattn.templates.torch import masks
from flexattn.tracing.program import Mods

Tensor = torch.Tensor

#: The most blocks of a mask that is kept for later calls. To build a larger one is nothing beside the attention.
_LARGEST_KEPT = 1 << 20


class Grid(NamedTuple):
    """The blocks that a mask is built over."""

    shape: Sequence[int]  # (B, H, q_len, kv_len)
    block_size: Sequence[int]
    bottom_right: bool
    offsets: Sequence[Tensor]  # a packed batch's cu_seqlens_q and cu_seqlens_k

    @property
    def extent(self) -> Extent:
        batch, heads, q_len, kv_len = self.shape
        batch = self.offsets[0].shape[0] - 1 if self.offsets else batch
        return Extent(batch, heads, q_len, kv_len, self.bottom_right, bool(self.offsets))

    def empty_states(self, steps: Steps) -> Tensor:
        (batch, heads, q_len, kv_len), (height, width) = self.shape, self.block_size
        blocks = (count_blocks(q_len, height), count_blocks(kv_len, width))
        if self.offsets:
            blocks = (1, most_blocks(self.offsets[0].shape[0] - 1, (q_len, kv_len), (height, width)))
        return steps.new((batch, heads, *blocks), torch.uint8)


class MaskSpec(NamedTuple):
    program: str
    constants: Constants
    block_size: tuple[int, int]
    bottom_right: bool


def flat_mods(mods: Mods) -> tuple[Any, ...]:
    """As the operator takes them."""
    return list(mods.captures), list(mods.ints), list(mods.floats), mods.program


def nested_mods(captures: list[Tensor], ints: list[int], floats: list[float], program: str) -> Mods:
    return Mods(program, captures, ints, floats)


def nested_grid(shape: Sequence[int], block_size: Sequence[int], bottom_right: bool, *offsets: Tensor | None) -> Grid:
    return Grid(shape, block_size, bottom_right, [tensor for tensor in offsets if tensor is not None])


def split(mods: Mods, grid: Grid) -> tuple[MaskSpec, tuple[Any, ...]]:
    """The settings and the operands of `plan_states`."""
    size = (grid.block_size[0], grid.block_size[1])
    spec = MaskSpec(mods.program, constants_of(mods.program, mods.ints), size, grid.bottom_right)
    return spec, ((mods.captures, mods.ints, mods.floats), grid.shape, grid.offsets)


def classify(mods: Mods, grid: Grid, device: torch.device) -> Tensor:
    spec, operands = split(mods, grid)
    return plans.run(plan_states, spec, environment_of(device), operands)


def plan_states(
    steps: Steps,
    spec: MaskSpec,
    environment: Environment,
    of_mods: Any,
    shape: Sequence[int],
    offsets: Sequence[Tensor],
) -> Tensor:
    mods, grid = bound_mods(*spec[:2], *of_mods), Grid(shape, spec.block_size, spec.bottom_right, offsets)
    states = grid.empty_states(steps)
    if not states.numel():
        return states
    if lowering.outline(spec.program).mask is None:
        steps.do(_show_all, states, grid)
        return states
    if offsets:
        steps.do(Tensor.zero_, states)  # the sequences do not use it all, and a mask can be saved
    if selection.builds_masks_with_triton(environment):
        from flexattn.templates import classifier  # Triton may be missing

        classifier.classify(steps, Blocks(states, spec.block_size, built_for=offsets), mods, grid.extent)
    else:
        steps.do(_classify_in_torch, states, spec, of_mods, grid)
    return states


def _show_all(states: Tensor, grid: Grid) -> None:
    (_, _, q_len, kv_len), (height, width) = grid.shape, grid.block_size
    states.fill_(FULL)
    if not grid.offsets:
        states[:, :, q_len // height :] = states[..., kv_len // width :] = PARTIAL


@torch.no_grad()
def _classify_in_torch(states: Tensor, spec: MaskSpec, of_mods: Any, grid: Grid) -> None:
    masks.classify(
        Blocks(states, spec.block_size, built_for=grid.offsets), bound_mods(*spec[:2], *of_mods), grid.extent
    )


def classify_or_reuse(mods: Mods, grid: Grid, device: torch.device) -> Tensor:
    """For a mask that the user never holds. One that reads no tensor follows from numbers, and cannot go stale."""
    blocks = math.prod(grid.shape) // math.prod(grid.block_size)
    stream = torch_private.current_stream(device.index) if device.type == "cuda" else 0
    if grid.offsets or blocks > _LARGEST_KEPT or lowering.outline(mods.program).mask_reads_tensors:
        return classify(mods, grid, device)
    # What a CUDA graph reads must live as long as the graph, and another stream's mask may not be written yet.
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if is_capturing or torch_private.may_allocate_for_a_graph(stream):
        return classify(mods, grid, device)
    numbers = (repr(mods.floats), *grid.shape, *grid.block_size, *mods.ints)  # as numbers, 0.0 and -0.0 would be equal
    slot = _slot(mods.program, device, stream, grid.bottom_right, *numbers)
    if not slot:
        slot.append(classify(mods, grid, device))
        work_lists.offer(slot[0])
    return slot[0]


def grid_of_call(spec: Spec, operands: Operands) -> Grid:
    (batch, heads, q_len, _), (reads_b, reads_h) = operands.query.shape, lowering.indices_read(spec.program)
    shape = (batch if reads_b else 1, heads if reads_h else 1, q_len, operands.key.shape[2])
    offsets = operands.offsets
    built_for = () if offsets is None else (offsets.cu_seqlens_q, offsets.cu_seqlens_k)
    return Grid(shape, spec.block_size, spec.bottom_right, built_for)


def with_numeric_blocks(spec: Spec, operands: Operands) -> tuple[Spec, Operands]:
    """For an operator's call that may have come without its blocks: see `options.NUMERIC`."""
    if operands.mask or NUMERIC not in spec.options:
        return spec, operands
    mods = Mods(spec.program, operands.captures, operands.ints, operands.floats)
    states = classify_or_reuse(mods, grid_of_call(spec, operands), operands.query.device)
    return spec._replace(sparsity=STATES), operands._replace(mask=(states,))


@functools.lru_cache(maxsize=16)
def _slot(*key: object) -> list[Tensor]:
    return []
