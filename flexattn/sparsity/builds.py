"""Keeps a built mask in agreement with its mod: finds whether its blocks still hold, and builds them again if not."""

import functools
import hashlib
import operator
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.ir import Node
from flexattn.runtime import ops
from flexattn.sparsity import work_lists
from flexattn.sparsity.classification import Grid
from flexattn.sparsity.stamps import Stamp, writes_go_unseen
from flexattn.tracing.program import Mods

Tensor = torch.Tensor

#: What a mask's own blocks were built from. If its mod read no tensor and no float, that is a digest of what the mod
#: computes, and its ints. Those can pass through Dynamo. Otherwise it is one of the three below.
Origin = tuple[str, Sequence[int]]
GIVEN: Origin = ("", ())  # the blocks are the truth, whatever the mod says
FROZEN: Origin = ("frozen", ())  # built from a mod that cannot change
UNSETTLED: Origin = ("unsettled", ())  # `Builds` has to look

#: For a mask that serves several batch sizes or numbers of heads
_MOST_BUILDS = 4


class _Recipe(NamedTuple):
    """The mask's part of a program. It is the same beside any `score_mod`."""

    digest: str
    slots: dict[str, list[int]]  # of the "read", "int" and "float" operands that it uses


@functools.lru_cache(maxsize=256)
def _recipe(program: str) -> _Recipe:
    mask = lowering.outline(program).mask
    slots: dict[str, list[int]] = {"read": [], "int": [], "float": []}
    numbers: dict[Node, int] = {}
    lines, pending = [], [mask] if mask else []
    while pending:  # depth first, since the nodes' own order depends on the `score_mod`
        if waiting := [arg for arg in pending[-1].args if arg not in numbers]:
            pending += waiting
        elif (node := pending.pop()) not in numbers:
            numbers[node], detail = len(numbers), node.detail
            if (used := slots.get(node.op)) is not None:
                used += [detail] * (detail not in used)
                detail = used.index(detail)
            lines.append((node.op, node.dtype, detail, [numbers[arg] for arg in node.args]))
    return _Recipe(hashlib.sha256(repr(lines).encode()).hexdigest()[:32], slots)


def origin_of(mods: Mods) -> Origin:
    digest, slots = _recipe(mods.program)
    return UNSETTLED if slots["read"] or slots["float"] else (digest, tuple([mods.ints[slot] for slot in slots["int"]]))


def still_holds(origin: Origin, mods: Mods) -> bool:
    """Whether that alone shows that the mask's own blocks are those of `mods`. Only a digest can equal a digest."""
    digest, slots = _recipe(mods.program)
    if origin[0] != digest:
        return origin[0] == FROZEN[0]
    return all(map(operator.eq, map(mods.ints.__getitem__, slots["int"]), origin[1]))


def _stamp_of(mods: Mods) -> Stamp:
    digest, slots = _recipe(mods.program)
    operands = {"read": mods.origins or mods.captures, "int": mods.ints, "float": mods.floats}
    return Stamp((digest, [[operands[kind][slot] for slot in used] for kind, used in slots.items()]))


class _Build(NamedTuple):
    stamp: Stamp
    mask: list[Tensor]  # as `Operands` has it
    version: int | None  # of the states, which whoever has a mask's pytree leaves can write to
    stream: int | None  # the only one that may read it; None for the first, which the user orders


class Builds:
    """What a mask has built, for itself and for calls. Its copies share this."""

    def __init__(self, is_traced: bool = False) -> None:
        self.is_traced = is_traced  # it lives within one trace of `torch.compile`'s
        self.origin = UNSETTLED  # of the mask's own blocks, as they were last asked for
        self.parts: dict[Hashable, Builds] = {}  # of sharded calls
        self._builds: dict[tuple[str, str], _Build] = {}  # by batch size and heads

    def copy(self) -> "Builds":
        other = Builds()
        other._builds = dict(self._builds)
        return other

    def current(self, mods: Mods, grid: Grid, device: torch.device, is_first: bool = False) -> list[Tensor]:
        """The blocks of the mod as it is now. The first has the mask's own offsets."""
        if self.is_traced and not torch_private.under_torch_func():
            return self._kept(mods, grid, device, None, is_first)
        if writes_go_unseen() or torch_private.under_torch_func() or device.type == "meta":
            return [ops.classify_blocks(mods, grid, device), *grid.offsets]
        stream = torch_private.current_stream(device.index) if device.type == "cuda" and not is_first else None
        with torch_private.unwatched():  # a checkpoint's second run would miss the operators of its first
            return self._kept(mods, grid, device, stream, is_first)

    def _kept(self, mods: Mods, grid: Grid, device: torch.device, stream: int | None, is_first: bool) -> list[Tensor]:
        key, stamp = (repr(grid.shape[0]), repr(grid.shape[1])), _stamp_of(mods)
        build = self._builds.get(key)
        usable = build and build.stream in (None, stream) and build.version == torch_private.version(build.mask[0])
        if build is None or not usable or not stamp.matches(build.stamp):
            offsets = grid.offsets if is_first else [tensor.clone() for tensor in grid.offsets]
            states = ops.classify_blocks(mods, grid, device)
            work_lists.offer(states)
            build = _Build(stamp.seal(), [states, *offsets], torch_private.version(states), stream)
            others = [entry for entry in self._builds.items() if entry[0] != key]
            self._builds = dict([*others[1 - _MOST_BUILDS :], (key, build)])
        return build.mask


_traced: WeakTensorKeyDictionary = WeakTensorKeyDictionary()


def within_trace(states: Tensor, builds: Builds | None = None) -> Builds:
    """Under `torch.compile` a mask is only its states. The layers that share those share a build too."""
    if not torch_private.is_being_traced(states):
        return Builds()
    return _traced.setdefault(states, builds or Builds(is_traced=True))
