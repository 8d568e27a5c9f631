"""A `BlockMask` as tensors and a JSON description: the form in which it is saved, and is a pytree.

The tensors are the block states or the two or four lists, and then what `mask_mod` captures.
"""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from flexattn.torch_private import pytree
from flexattn.tracing.program import Mods, check_format
from flexattn.tracing.stored_mod import StoredMod, trace_mask_mod

if TYPE_CHECKING:
    from flexattn.sparsity.block_mask import BlockMask, MaskMod

FORMAT = 1


def take_apart(mask: BlockMask, has_mod: bool) -> tuple[list[torch.Tensor], str]:
    tensors = mask._tensors()
    mods = trace_mask_mod(mask.mask_mod, tensors[0].device) if has_mod else None
    description = {
        "format": FORMAT,
        "block_tensors": len(tensors),
        "seq_lengths": [int(length) for length in mask.seq_lengths],
        "block_size": mask.BLOCK_SIZE,
        "align": mask.align,
        "open": mask._open,
        "has_q_lists": mask._has_q_lists,
        "mask_mod": mods and {"program": mods.program, "ints": mods.ints, "floats": mods.floats},
    }
    return [*tensors, *(mods.captures if mods else ())], json.dumps(description)


def fields_from(tensors: Sequence[Any], description: str, default_mod: MaskMod) -> tuple[Any, ...]:
    """The arguments of `BlockMask._fill`."""
    saved = json.loads(description)
    check_format(saved.get("format"), FORMAT, "BlockMask")
    count, mod = saved["block_tensors"], saved["mask_mod"]
    return (
        *_block_fields(tensors[:count]),
        tuple(saved["seq_lengths"]),
        tuple(saved["block_size"]),
        StoredMod(Mods(mod["program"], list(tensors[count:]), mod["ints"], mod["floats"])) if mod else default_mod,
        saved["align"],
        tuple(saved["open"]),
        saved["has_q_lists"],
    )


def _block_fields(tensors: Sequence[Any]) -> tuple[Any, tuple[Any, ...]]:
    return (tensors[0], ()) if len(tensors) == 1 else (None, (*tensors, None, None)[:4])


def moved_mod(mask_mod: MaskMod, source: torch.device, device: torch.device) -> MaskMod:
    """`mask_mod` itself, or if it captures tensors that are not on `device`, its program with copies of them."""
    mods = trace_mask_mod(mask_mod, source)
    if all(capture.device == device for capture in mods.captures):
        return mask_mod
    return StoredMod(dataclasses.replace(mods, captures=[capture.to(device) for capture in mods.captures]))


def register(cls: type[BlockMask], unassigned: Callable[..., Any]) -> None:
    """Let `torch.load(weights_only=True)` and PyTorch's pytrees take a mask."""

    def flatten(mask: BlockMask) -> tuple[list[Any], Any]:
        if torch.compiler.is_dynamo_compiling():  # which cannot run the tracer, and follows the closure by itself
            rest = (mask.seq_lengths, mask.BLOCK_SIZE, mask.mask_mod, mask.align, mask._open, mask._has_q_lists)
            return mask._tensors(), rest
        mask._plans = None  # whoever has the leaves can write to them
        return take_apart(mask, mask.mask_mod is not unassigned)

    def flatten_with_keys(mask: BlockMask) -> tuple[list[Any], Any]:
        tensors, context = flatten(mask)
        return [(pytree.SequenceKey(position), tensor) for position, tensor in enumerate(tensors)], context

    def unflatten(tensors: Any, context: Any) -> BlockMask:
        if isinstance(context, str):
            mask = cls._assemble(*fields_from(list(tensors), context, unassigned))
        else:
            mask = cls._assemble(*_block_fields(list(tensors)), *context)
        mask._plans = None
        return mask

    torch.serialization.add_safe_globals([cls])
    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name="flexattn.BlockMask", flatten_with_keys_fn=flatten_with_keys
    )
