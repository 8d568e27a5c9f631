"""What dense and packed masks share: agreeing with the mod, copying and moving."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import CellType, FunctionType, MethodType
from typing import Any, NoReturn, TypeVar

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.sparsity import work_lists
from flexattn.sparsity.builds import FROZEN, GIVEN, UNSETTLED, Builds, Origin
from flexattn.sparsity.handed_out import cannot_look
from flexattn.sparsity.states import on_stored
from flexattn.tracing.higher_order_op import MaskBody, run_mods
from flexattn.tracing.program import Mods
from flexattn.tracing.stored_mod import StoredMod, trace_mask_mod

MaskMod = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Settings = dict[str, Any]
Mask = TypeVar("Mask", bound="BaseMask")

_SHARED_FIELDS = tuple("_states _mask_mod _open _origin _builds _version BLOCK_SIZE align".split())


def unassigned_mask_mod(*_: Any) -> NoReturn:
    raise RuntimeError(
        "a sliced BlockMask has no mask_mod until you assign one. Its q_idx starts at 0, so for example: "
        "part.mask_mod = lambda b, h, q, kv: whole.mask_mod(b, h, q + offset, kv)"
    )


class BaseMask:
    """Unless its `_origin` is `GIVEN`, a mask means its mod, and its states are only the last that were asked for."""

    _FIELDS: tuple[str, ...]  # a subclass's own
    _states: Any
    _mask_mod: MaskMod
    _open: tuple[bool, bool]  # the states do not tell batch entries, or heads, apart: if the mod does, a call builds
    _origin: Origin
    _builds: Builds | None  # None until an eager call needs it
    _version: int | None  # of the states, when it was last looked at
    seq_lengths: Any
    BLOCK_SIZE: tuple[int, int]
    align: Any

    def _parts(self) -> tuple[list[torch.Tensor], Settings]:
        """The settings start with `format`, and `block_tensors`, which counts the tensors."""
        raise NotImplementedError

    def _restore(self, tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> None:
        """As a mask whose blocks are `GIVEN`."""
        raise NotImplementedError

    def _tensors(self) -> list[torch.Tensor]:
        raise NotImplementedError

    @classmethod
    def _from_parts(cls: type[Mask], tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod) -> Mask:
        mask = object.__new__(cls)
        mask._restore(tensors, settings, mask_mod)
        return mask

    def _set_states(self, states: Any, origin: Origin, builds: Builds | None = None) -> None:
        self._states, self._origin, self._builds, self._version = states, origin, builds, None
        if not torch.compiler.is_compiling():
            self._version = _version_of(states)
            work_lists.offer(states)

    def _kept_builds(self) -> Builds:
        self._builds = self._builds or Builds()
        return self._builds

    def _settle(self) -> None:
        """Take in what the user has written since the last look."""
        if torch.compiler.is_compiling() or (version := _version_of(self._states)) == self._version:
            return
        if self._version is not None:
            self._open = (False, False)
            self._set_states(self._states, GIVEN)
        self._version = version

    def _is_its_mod(self) -> bool:
        self._settle()
        return self._origin[0] != GIVEN[0] or (self._states is not None and any(self._open))

    def _for_call(self: Mask) -> Mask:
        """What a call is to use."""
        self._settle()
        return self._as_settled()

    def _as_settled(self: Mask, query: torch.Tensor | None = None) -> Mask:
        """Likewise, for this query's batch size and heads, right after `_settle`."""
        return self

    def _may_change(self) -> bool:
        return self._origin[0] not in (GIVEN[0], FROZEN[0])

    def _built_states(self, slices: Sequence[int], open_dimensions: Sequence[bool]) -> torch.Tensor:
        """From the mod as it is now, for this batch size and these heads."""
        shape, offsets = [*slices, *self.seq_lengths], [*self._tensors()[1:], None, None][:2]
        settings = (shape, list(self.BLOCK_SIZE), self.align == "bottom_right", list(open_dimensions), *offsets)
        body = MaskBody(self._mask_mod, self._states, self._origin, *settings)
        if not torch.compiler.is_compiling():
            body.builds = self._kept_builds()
        return run_mods(body, torch.empty(0, dtype=torch.float32, device=self._states.device))

    def _up_to_date(self: Mask) -> Mask:
        """The mask, with states that hold now. What is built for a graph goes into a copy."""
        self._settle()
        if not self._may_change():
            return self
        states = self._shown(self._built_states(self._states.shape[:2], self._open))
        if cannot_look():
            mask = self._copy()
            mask._set_states(states, UNSETTLED)
            return mask
        if states is not self._states:
            self._set_states(states, self._kept_builds().origin, self._builds)
        return self

    def _shown(self, states: torch.Tensor) -> torch.Tensor:
        return states

    def _traced(self) -> tuple[list[torch.Tensor], Settings, Mods | None]:
        """The parts, as they hold now for any call, and the mod."""
        (tensors, settings), mask_mod = self._up_to_date()._parts(), self._mask_mod
        mods = None if mask_mod is unassigned_mask_mod else trace_mask_mod(mask_mod, tensors[0].device)
        if mods is not None and self._origin[0] != GIVEN[0] and 1 in (sizes := tensors[0].shape[:2]):
            reads = lowering.indices_read(mods.program)
            is_packed = len(tensors) > 1  # each sequence then has its own blocks
            settings["open"] = [
                was or (size == 1 and read) for was, size, read in zip(self._open, sizes, reads, strict=True)
            ]
            settings["open"][0] &= not is_packed
        return tensors, settings, mods

    def _like(
        self: Mask, tensors: Sequence[torch.Tensor], settings: Settings, mask_mod: MaskMod, origin: Origin
    ) -> Mask:
        """With other parts, and the user's own attributes."""
        mask = self._copy()
        mask._restore(tensors, settings, mask_mod)
        if self._origin[0] != GIVEN[0]:
            mask._origin, mask._open = origin, self._open
        return mask

    @torch.compiler.disable  # Dynamo cannot say what a mod reads
    def frozen(self: Mask) -> Mask:
        """The mask as it is now, with its own copies of all that it and its mod read. It is never built again."""
        tensors, settings, mods = self._traced()
        if self._origin[0] == GIVEN[0]:
            tensors = [on_stored(torch.clone, tensor) for tensor in tensors]
        if mods is None:
            return self._like(tensors, settings, self._mask_mod, FROZEN)
        mask_mod = StoredMod(dataclasses.replace(mods, captures=[tensor.detach().clone() for tensor in mods.captures]))
        return self._like(tensors, settings, mask_mod, FROZEN)

    def to(self: Mask, device: torch.device | str) -> Mask:
        """The mask on another device. If its mod reads tensors that have to move, it has copies, and is frozen."""
        self._settle()
        source, mods = self._tensors()[0].device, None
        target = torch.empty(0, device=device).device
        if not torch.compiler.is_compiling() and self._mask_mod is not unassigned_mask_mod:
            mods = trace_mask_mod(self._mask_mod, source)
            mods = None if all(_serves(capture, target) for capture in mods.captures) else mods
        if source == target and mods is None:
            return self._copy()
        tensors, settings = (self if mods is None else self._up_to_date())._parts()
        moved = [on_stored(lambda own: own.to(device), tensor) for tensor in tensors]
        if mods is None:
            return self._like(moved, settings, self._mask_mod, self._origin)
        mods = dataclasses.replace(mods, captures=[capture.to(device, copy=True) for capture in mods.captures])
        return self._like(moved, settings, StoredMod(mods), FROZEN)

    def __copy__(self: Mask) -> Mask:
        return self._copy()

    def _copy(self: Mask) -> Mask:
        """Dynamo follows neither `copy.copy` nor the `vars` of a mask that it has seen made."""
        mask = object.__new__(type(self))
        if torch.compiler.is_compiling():
            for name in _SHARED_FIELDS + self._FIELDS:
                setattr(mask, name, getattr(self, name))
        else:
            self._kept_builds()
            mask.__dict__ |= vars(self)
        return mask

    def __deepcopy__(self: Mask, memo: dict[int, Any]) -> Mask:
        self._settle()
        mask = memo[id(self)] = self._copy()
        shared = ("_mask_mod", "_builds", "_handed_out")
        mask.__dict__ |= copy.deepcopy({name: value for name, value in vars(self).items() if name not in shared}, memo)
        mask._restore(*mask._parts(), _rebound(self._mask_mod, memo, is_mod=True))
        mask._origin, mask._builds = self._origin, self._kept_builds().copy()
        return mask


def _version_of(states: Any) -> int | None:
    return (
        torch_private.version(states) if isinstance(states, torch.Tensor) and states.dtype is not torch.bool else None
    )


def _serves(capture: torch.Tensor, device: torch.device) -> bool:
    return capture.device == device or (capture.is_cpu and not capture.ndim and device.type != "meta")


def _rebound(thing: Any, memo: dict[int, Any], is_mod: bool = False, around: tuple[int, ...] = ()) -> Any:
    """A deep copy leaves a function as it is. One that closes over what is being copied gets the copies instead."""
    if id(thing) in memo or id(thing) in around:
        return memo.get(id(thing), thing)
    inner = functools.partial(_rebound, memo=memo, around=(*around, id(thing)))
    if type(thing) is FunctionType:
        cells = thing.__closure__ or ()
        filled = [cell for cell in cells if cell != CellType()]
        new = {
            id(cell): CellType(now) for cell in filled if (now := inner(cell.cell_contents)) is not cell.cell_contents
        }
        defaults = inner(thing.__defaults__)
        if not new and defaults is thing.__defaults__:
            return thing
        closure = tuple(new.get(id(cell), cell) for cell in cells)
        function = FunctionType(thing.__code__, thing.__globals__, thing.__name__, defaults, closure)
        function.__kwdefaults__, function.__dict__ = thing.__kwdefaults__, dict(vars(thing))
        return function
    if type(thing) is MethodType and id(thing.__self__) in memo:
        return MethodType(thing.__func__, memo[id(thing.__self__)])
    if type(thing) is functools.partial and not is_mod:
        return functools.partial(
            inner(thing.func), *inner(thing.args), **{k: inner(v) for k, v in thing.keywords.items()}
        )
    if type(thing) in (tuple, list):
        items = [inner(item) for item in thing]
        return thing if all(now is then for now, then in zip(items, thing, strict=True)) else type(thing)(items)
    return copy.deepcopy(thing, memo) if is_mod else thing
