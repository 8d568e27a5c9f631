"""A mask as tensors and a JSON description: the form in which it is saved, and is a pytree.

The tensors are the mask's own, and then what `mask_mod` captures. Format 2 adds block maps, `kv_block_sizes` and packed
masks. A mask is written in the oldest format that can hold it, since an exported program that takes a mask as an input
compares the descriptions.
"""

import copy
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask as TorchBlockMask

from flexattn import torch_private
from flexattn.sparsity import stored_checks, work_lists
from flexattn.sparsity.base_mask import BaseMask, MaskMod, Settings, unassigned_mask_mod
from flexattn.sparsity.builds import UNSETTLED
from flexattn.torch_private import pytree
from flexattn.tracing.closures import TENSOR_TYPES
from flexattn.tracing.program import Mods
from flexattn.tracing.stored_mod import StoredMod


class StorableMask(BaseMask):
    def __getstate__(self) -> dict[str, Any]:
        tensors, description = _take_apart(self)
        state = {"tensors": tensors, "description": description}
        attributes = {name: value for name, value in vars(self).items() if self._is_users(name) and _is_data(value)}
        return state | {"attributes": attributes} if attributes else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        stored_checks.check(type(self).__name__, state)
        self._restore(*_read(state["tensors"], state["description"]))
        vars(self).update({name: x for name, x in state.get("attributes", {}).items() if self._is_users(name)})

    def _is_users(self, name: str) -> bool:
        own = ("BLOCK_SIZE", "align", *self._FIELDS)
        return not name.startswith("_") and name not in own and not hasattr(type(self), name)


def _is_data(value: Any) -> bool:
    """Whether `torch.load(weights_only=True)` takes it."""
    if type(value) in (tuple, list, dict):
        return all(map(_is_data, value.items() if type(value) is dict else value))
    return value is None or type(value) in (bool, int, float, str, *TENSOR_TYPES)


def _take_apart(mask: BaseMask) -> tuple[list[torch.Tensor], str]:
    tensors, settings, mods = mask._traced()
    settings["mask_mod"] = mods and {"program": mods.program, "ints": mods.ints, "floats": mods.floats}
    return [*tensors, *(mods.captures if mods else ())], json.dumps(settings, default=int)


def _read(tensors: Sequence[Any], description: str) -> tuple[Sequence[torch.Tensor], Settings, MaskMod]:
    settings = json.loads(description)
    count, mod = settings["block_tensors"], settings["mask_mod"]
    if mod is None:
        return tensors[:count], settings, unassigned_mask_mod
    return tensors[:count], settings, StoredMod(Mods(mod["program"], tensors[count:], mod["ints"], mod["floats"]))


class _Context(str):
    """A pytree's description of a mask. Until it is written to a file, it also knows the mask and its leaves."""

    mask: BaseMask
    leaves: list[torch.Tensor]

    def __eq__(self, other: object) -> bool:
        """A program that was exported with int32 indices takes a mask of the same mod that is traced today."""
        if not isinstance(other, str):
            return False
        return str.__eq__(self, other) or (_format_of(self) != _format_of(other) and _outline(self) == _outline(other))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_outline(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Context":
        return self


def _format_of(description: str) -> int | None:
    mod = json.loads(description)["mask_mod"]
    return mod and json.loads(mod["program"])["format"]


def _outline(description: str) -> str:
    """Without what the formats of programs differ in. With format 1, a size of 1 never made a dimension open."""
    settings = json.loads(description) | {"open": None}
    if mod := settings["mask_mod"]:
        program = json.loads(mod["program"]) | {"format": None, "default_dtype": None}
        mod["program"] = program | {"steps": json.dumps(program["steps"]).replace('"int32"', '"int64"')}
    return json.dumps(settings, sort_keys=True)


def flatten(mask: BaseMask) -> tuple[list[Any], Any]:
    if torch.compiler.is_dynamo_compiling():  # which cannot run the tracer, and follows the closure by itself
        mask = mask._for_call()
        tensors, settings = mask._parts()
        return tensors, (tuple(settings.items()), mask._mask_mod, mask._origin)
    if torch_private.mask_reader() is torch_private.Reader.CONTEXT and isinstance(mask, TorchBlockMask):
        return [mask._as_leaf()], None  # type: ignore[attr-defined]  # in torch 2.11 it takes any mask for a leaf
    tensors, description = _take_apart(mask)
    work_lists.hand_over(mask._states)
    context = _Context(description)
    context.mask, context.leaves = copy.copy(mask), tensors
    return list(tensors), context


def _flatten_with_keys(mask: BaseMask) -> tuple[list[Any], Any]:
    tensors, context = flatten(mask)
    return [(pytree.SequenceKey(position), tensor) for position, tensor in enumerate(tensors)], context


def unflatten(cls: type[BaseMask], leaves: Any, context: Any) -> BaseMask:
    """In a graph the blocks are taken as they come, since each call flattens its mask anew."""
    leaves = list(leaves)
    if context is None:
        return leaves[0]
    if not isinstance(context, str):
        mask = cls._from_parts(leaves, dict(context[0]), context[1])
        mask._origin = context[2]
        return mask
    tensors, settings, stored_mod = _read(leaves, context)
    if not isinstance(context, _Context) or torch.compiler.is_compiling() or not all(map(_holds_values, leaves)):
        mask = cls._from_parts(tensors, settings, stored_mod)
    else:
        same = [now is then for now, then in zip(leaves, context.leaves, strict=True)]
        if all(same):
            return copy.copy(context.mask)
        mask_mod = context.mask._mask_mod if all(same[len(tensors) :]) else stored_mod
        mask = context.mask._like(tensors, settings, mask_mod, UNSETTLED)
    work_lists.hand_over(mask._states)
    return mask


def _holds_values(leaf: Any) -> bool:
    return type(leaf) in TENSOR_TYPES and not leaf.is_meta


def register(cls: type[StorableMask]) -> None:
    """Let `torch.load(weights_only=True)` and PyTorch's pytrees take a mask."""
    cls.__module__ = "flexattn"  # the name in saved files, wherever the class may move
    torch.serialization.add_safe_globals([cls])
    name, restore = f"flexattn.{cls.__name__}", functools.partial(unflatten, cls)
    pytree.register_pytree_node(
        cls, flatten, restore, serialized_type_name=name, flatten_with_keys_fn=_flatten_with_keys
    )
