"""A `BlockMask` as PyTorch's own code must see it.

That code knows lists, lengths and a mod. It knows of no alignment, no short key blocks, and no mod that tells apart
what the mask has one entry for. Each of those is folded into what it reads, or the read raises.
"""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

import torch
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from flexattn.compiler import bounds, lowering
from flexattn.sparsity import states, storage
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.builds import UNSETTLED
from flexattn.sparsity.handed_out import lists_of
from flexattn.torch_private import Reader

if TYPE_CHECKING:
    from flexattn.sparsity.block_mask import BlockMask

Tensor = torch.Tensor


def converted(mask: BlockMask) -> TorchBlockMask:
    blocks = _blocks(mask)
    fields: Any = (*_lists(mask, blocks), *_lists(mask, blocks.mT), mask.BLOCK_SIZE, _aligned_mod(mask))
    return TorchBlockMask(mask._seq_lengths, *fields)


def differs(mask: BlockMask) -> bool:
    """Whether its own fields would mean something else to PyTorch."""
    return _has_more_fields(mask) or any(_stands_for_others(mask))


def whole_mod(mask: BlockMask) -> MaskMod:
    """All that the mask says, as one mod of the positions in the tensors."""
    mask_mod, (height, width) = _aligned_mod(mask), mask.BLOCK_SIZE
    if mask._is_its_mod():
        return mask_mod
    blocks = _blocks(mask)
    blocks = blocks[(None,) * (4 - blocks.ndim)]
    by_entry, by_head = (size > 1 for size in blocks.shape[:2])

    def with_blocks(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        state = blocks[b if by_entry else 0, h if by_head else 0, q_idx // height, kv_idx // width]
        return (state == states.FULL) | ((state == states.PARTIAL) & mask_mod(b, h, q_idx, kv_idx))

    return with_blocks


def as_leaf(mask: BlockMask) -> TorchBlockMask:
    """For PyTorch's context parallelism, which builds its masks from the mod alone."""
    _require_every_entry(Reader.CONTEXT, mask)
    leaf = converted(mask)
    leaf.mask_mod = whole_mod(mask)
    return leaf


def list_for(reader: Reader, mask: BlockMask, side: str, position: int) -> Tensor | None:
    """PyTorch writes to none of them, so the mask need not keep or watch them."""
    if reader is not Reader.ATTENTION:
        _require_every_entry(reader, mask)
    if reader in (Reader.PIPELINING, Reader.PAGING) and position and _has_more_fields(mask):
        raise ValueError(
            f"{reader.value} would lose this mask's alignment or its kv_block_sizes; give it mask.to_torch(), "
            "under which a score_mod's q_idx starts at 0"
        )
    mask._settle()
    if mask._states is None and side == "kv" and not _has_more_fields(mask):
        return mask._lists[position]
    blocks = _blocks(mask)
    return _lists(mask, blocks if side == "kv" else blocks.mT)[position]


def _has_more_fields(mask: BlockMask) -> bool:
    return bool(mask._shift()) or mask.kv_block_sizes is not None


def _require_every_entry(reader: Reader, mask: BlockMask) -> None:
    if any(_stands_for_others(mask)):
        raise ValueError(
            f"{reader.value} takes this mask's shape {mask.shape} at its word, but its mod reads a b or an h for which "
            "it has one entry; build it with the batch size and the number of heads"
        )


def flatten(mask: BlockMask) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """PyTorch's leaves and context, and then ours where its `_unflatten` does not look. So either class's serves."""
    (leaves, context), (own_leaves, own_context) = converted(mask)._flatten(), storage.flatten(mask)
    place = len(TorchBlockMask._CONTEXT_ATTRS)
    return (*leaves, *own_leaves), (*context[:place], _Own((len(leaves), own_context)), *context[place:])


def unflatten(cls: type[BlockMask], leaves: Any, context: Any) -> TorchBlockMask:
    for part in context:
        if isinstance(part, _Own):
            return storage.unflatten(cls, leaves[part[0] :], part[1])  # type: ignore[return-value]
    return TorchBlockMask._unflatten(leaves, context)


class _Own(tuple[int, Any]):
    """Where our leaves start, and their context."""


def _aligned_mod(mask: BlockMask) -> MaskMod:
    mask_mod, shift, counts, width = mask._mask_mod, mask._shift(), mask.kv_block_sizes, mask.BLOCK_SIZE[1]
    shifted = (lambda b, h, q_idx, kv_idx: mask_mod(b, h, q_idx + shift, kv_idx)) if shift else mask_mod
    return shifted if counts is None else lambda b, h, q, kv: (kv % width < counts[kv // width]) & shifted(b, h, q, kv)


def _lists(mask: BlockMask, blocks: Tensor) -> states.Lists:
    return lists_of(blocks, has_full=mask._separates_full or mask._states is None)


def _blocks(mask: BlockMask) -> Tensor:
    """Where PyTorch would use one entry's blocks for others, all are partial."""
    blocks = mask._block_states()
    if torch.compiler.is_compiling() and mask._may_change() and 1 in blocks.shape[:2]:
        mask = mask._copy()  # only a build can tell here what the mod reads
        mask._origin, mask._open = UNSETTLED, (blocks.shape[0] == 1, blocks.shape[1] == 1)
        blocks = mask._block_states()
    elif any(_stands_for_others(mask)):
        blocks = torch.full_like(blocks, states.PARTIAL)
    counts = mask.kv_block_sizes
    return blocks if counts is None else states.demote_short(blocks, counts, mask.BLOCK_SIZE[1])


def _stands_for_others(mask: BlockMask) -> list[bool]:
    """For b and for h: whether the mod reads it, and the mask's one entry is not the only one that the mod can have."""
    if torch.compiler.is_compiling() or not mask._is_its_mod():
        return []
    _, settings, mods = mask._traced()
    if mods is None:
        return []
    indexed = [access for access in bounds.accesses(lowering.outline(mods.program).mask) if not access.is_divisor]
    shapes = [capture.shape for capture in mods.captures]
    single = {_parameter(access.place) for access in indexed if access.shape(shapes)[access.dimension] == 1}
    reads = map(operator.and_, settings["open"], lowering.indices_read(mods.program))
    return [read and name not in single for name, read in zip("bh", reads, strict=True)]


def _parameter(index: Any) -> str | None:
    index = index.args[0] if index.op == "cast" else index
    return index.detail if index.op == "parameter" else None
