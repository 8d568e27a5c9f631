"""A mask as tensors and a JSON description: the form in which it is saved, and is a pytree.

The tensors are the mask's own, and then what `mask_mod` captures. Format 2 adds block maps, `kv_block_sizes` and packed
masks. A mask is written in the oldest format that can hold it, since an exported program that takes a mask as an input
compares the descriptions.
"""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch

from flexattn.sparsity.states import on_stored
from flexattn.torch_private import pytree
from flexattn.tracing.program import Mods, check_format
from flexattn.tracing.stored_mod import StoredMod, trace_mask_mod

FORMAT = 2

MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Settings = dict[str, Any]
Mask = TypeVar("Mask", bound="StorableMask")


def unassigned_mask_mod(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a sliced BlockMask has no mask_mod until you assign one. Its q_idx starts at 0, so for example: "
        "part.mask_mod = lambda b, h, q, kv: whole.mask_mod(b, h, q + offset, kv)"
    )


class StorableMask:
    """Saving, moving and copying, for a mask that can give its parts and take them back."""

    _mask_mod: MaskMod
    _plans: dict[Any, Any] | None  # work lists that are kept between calls; None if the tensors may be written to

    def _parts(self) -> tuple[list[torch.Tensor], Settings]:
        """The settings start with `format`, and `block_tensors`, which counts the tensors."""
        raise NotImplementedError

    def _restore(self, tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> None:
        raise NotImplementedError

    @classmethod
    def _from_parts(cls: type[Mask], tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> Mask:
        mask = object.__new__(cls)
        mask._restore(tensors, settings, mask_mod)
        return mask

    def to(self: Mask, device: torch.device | str) -> Mask:
        """The mask on another device, with the tensors that its `mask_mod` captures."""
        (tensors, settings), mask_mod = self._parts(), self._mask_mod
        moved = [on_stored(lambda own: own.to(device), tensor) for tensor in tensors]
        if not torch.compiler.is_compiling() and mask_mod is not unassigned_mask_mod:
            mask_mod = _moved_mod(mask_mod, tensors[0].device, moved[0].device)
        return self._from_parts(moved, settings, mask_mod)

    def __copy__(self: Mask) -> Mask:
        return self._from_parts(*self._parts(), self._mask_mod)

    def __getstate__(self) -> dict[str, Any]:
        tensors, description = _take_apart(self)
        return {"tensors": tensors, "description": description}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(*_read(state["tensors"], state["description"]))


def _take_apart(mask: StorableMask) -> tuple[list[torch.Tensor], str]:
    tensors, settings = mask._parts()
    mods = None if mask._mask_mod is unassigned_mask_mod else trace_mask_mod(mask._mask_mod, tensors[0].device)
    settings["mask_mod"] = mods and {"program": mods.program, "ints": mods.ints, "floats": mods.floats}
    return [*tensors, *(mods.captures if mods else ())], json.dumps(settings, default=int)


def _read(tensors: Sequence[Any], description: str) -> tuple[Sequence[torch.Tensor], Settings, MaskMod]:
    settings = json.loads(description)
    check_format(settings.get("format"), FORMAT, "BlockMask")
    count, mod = settings["block_tensors"], settings["mask_mod"]
    if mod is None:
        return tensors[:count], settings, unassigned_mask_mod
    return tensors[:count], settings, StoredMod(Mods(mod["program"], tensors[count:], mod["ints"], mod["floats"]))


def _moved_mod(mask_mod: MaskMod, source: torch.device, device: torch.device) -> MaskMod:
    """`mask_mod` itself, or if it captures tensors that are not on `device`, its program with copies of them."""
    mods = trace_mask_mod(mask_mod, source)
    if all(capture.device == device for capture in mods.captures):
        return mask_mod
    return StoredMod(dataclasses.replace(mods, captures=[capture.to(device) for capture in mods.captures]))


def register(cls: type[StorableMask]) -> None:
    """Let `torch.load(weights_only=True)` and PyTorch's pytrees take a mask."""

    def flatten(mask: StorableMask) -> tuple[list[Any], Any]:
        if torch.compiler.is_dynamo_compiling():  # which cannot run the tracer, and follows the closure by itself
            tensors, settings = mask._parts()
            return tensors, (tuple(settings.items()), mask._mask_mod)
        mask._plans = None  # whoever has the leaves can write to them
        return _take_apart(mask)

    def flatten_with_keys(mask: StorableMask) -> tuple[list[Any], Any]:
        tensors, context = flatten(mask)
        return [(pytree.SequenceKey(position), tensor) for position, tensor in enumerate(tensors)], context

    def unflatten(tensors: Any, context: Any) -> StorableMask:
        if isinstance(context, str):
            mask = cls._from_parts(*_read(list(tensors), context))
        else:
            mask = cls._from_parts(list(tensors), dict(context[0]), context[1])
        mask._plans = None
        return mask

    cls.__module__ = "flexattn"  # the name in saved files, wherever the class may move
    torch.serialization.add_safe_globals([cls])
    name = f"flexattn.{cls.__name__}"
    pytree.register_pytree_node(
        cls, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=flatten_with_keys
    )
