"""Spares an eager `flex_attention` or mask its tracing, if only tensors' values are new since earlier calls."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.api.preparation import prepare
from flexattn.runtime import ops
from flexattn.runtime.execution import Call
from flexattn.sparsity.block_mask import BlockMask
from flexattn.sparsity.builds import UNSETTLED, Builds
from flexattn.sparsity.classification import Grid
from flexattn.templates.problem import Extras
from flexattn.tracing.closures import TENSOR_TYPES, NotPlainError, describe
from flexattn.tracing.program import Mods
from flexattn.tracing.stages import Recording, block_states, blocks_for_call
from flexattn.tracing.user_mods import run_mask_mod

Tensor = torch.Tensor
_NO_EXTRAS = Extras()


class _Trace(NamedTuple):
    """`Mods` without their tensors."""

    mods: Mods
    places: list[int]  # of the captures, among the tensors that were described

    def reading(self, tensors: list[Tensor]) -> Mods:
        mods, places = self
        return Mods(mods.program, [tensors[place] for place in places], mods.ints, mods.floats) if places else mods


@dataclasses.dataclass(eq=False)
class _History:
    calls: int = 0
    trace: _Trace | None = None
    settings: tuple[float | None, Sequence[int], bool, str] = (None, (), False, "")  # of an attention's `Call`
    grid: Grid | None = None  # if each attention builds its mask


@functools.lru_cache(maxsize=512)
def _history(*signature: Hashable) -> _History:
    return _History()


class _Watch(torch_private.TorchDispatchMode):
    """What runs no operator has read no tensor's values, and has drawn no random number."""

    ran_operators = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.ran_operators = True
        return func(*args, **(kwargs or {}))

    def trace_of(self, mods: Mods, tensors: list[Tensor]) -> _Trace | None:
        """None if other values in the described `tensors` could give other mods."""
        places = {id(tensor): place for place, tensor in enumerate(tensors)}
        if self.ran_operators or not all(id(capture) in places for capture in mods.captures):
            return None
        return _Trace(
            dataclasses.replace(mods, captures=(), origins=()), [places[id(capture)] for capture in mods.captures]
        )


@torch.compiler.disable  # as in `higher_order_op`
def attend(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Sequence[Tensor] | None:
    """The output, lse and maximum scores. None if the call is new, or is of a kind that is never recalled."""
    tensors: list[Tensor] = []
    try:
        history = _history(*_signature(query, key, value, tensors, **keywords))
    except NotPlainError:
        return None
    if history.trace is None:
        history.calls += 1
        return _attend_and_learn(query, key, value, keywords, tensors, history) if history.calls == 2 else None
    mods, settings, block_mask = history.trace.reading(tensors), history.settings, keywords["block_mask"]
    mask, plans = ([], None) if block_mask is None else ([block_mask._states], block_mask._plans)
    if history.grid is not None:
        builds = None if block_mask is None else block_mask._kept_builds()
        mask, plans = blocks_for_call(mods, history.grid, query, builds)
    return ops.direct_attention(Call(query, key, value, mask, mods, *settings, None, None, _NO_EXTRAS, plans, history))


@torch.compiler.disable
def classify(mask_mod: Any, anchor: Tensor, builds: Builds, *settings: Any) -> Tensor | None:
    """As `stages.block_states`, on `anchor`'s device. None if the mod is new, or is never recalled."""
    tensors: list[Tensor] = []
    try:
        history = _history(*_surroundings(anchor), anchor.device, describe(mask_mod, tensors))
    except NotPlainError:
        return None
    if history.trace is not None:
        return block_states(history.trace.reading(tensors), anchor.device, builds, None, UNSETTLED, *settings)
    history.calls += 1
    if history.calls != 2:
        return None
    with Recording(anchor) as stage:
        with torch_private.in_this_thread(watch := _Watch()):
            visible = run_mask_mod(mask_mod, stage.parameter)
        mods = stage.finish_mask(visible)
    history.trace = watch.trace_of(mods, tensors)
    return block_states(mods, anchor.device, builds, None, UNSETTLED, *settings)


def _surroundings(anchor: Tensor) -> list[Hashable]:
    """What a trace depends on besides the mods and their arguments."""
    if type(anchor) not in TENSOR_TYPES or anchor.is_meta:
        raise NotPlainError
    if torch_private.dispatch_is_watched() or torch_private.transforms_autograd():
        raise NotPlainError
    device = "cuda" if anchor.is_cuda else anchor.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return [autocast, torch.get_default_dtype(), torch.is_grad_enabled()]


def _signature(
    query: Tensor, key: Tensor, value: Tensor, tensors: list[Tensor], *,
    score_mod: Any, block_mask: Any, mask_mod: Any, sink: Any, kernel_options: Any, **plain: Any,
) -> list[Hashable]:  # fmt: skip
    """All that `preparation.prepare` and the mods' traces depend on, and the tensors' layouts."""
    if sink is not None:
        raise NotPlainError
    signature = _surroundings(query) + [describe(part, tensors) for part in (query, key, value)]
    signature += [None if mod is None else describe(mod, tensors) for mod in (score_mod, mask_mod)]
    signature.append(repr((*plain.values(), kernel_options)))
    if kernel_options is not None and type(kernel_options) is not dict:
        raise NotPlainError
    if block_mask is not None:
        if type(block_mask) is not BlockMask or block_mask._handed_out:
            raise NotPlainError
        block_mask._settle()
        if block_mask._kept_plans() is None:
            raise NotPlainError
        signature += (describe(block_mask._states, tensors), describe(block_mask._mask_mod, tensors))
        signature += (block_mask._seq_lengths, *block_mask.BLOCK_SIZE, block_mask.align, *block_mask._open)
        signature.append(block_mask._origin)
    return signature


def _attend_and_learn(
    query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any], tensors: list[Tensor], history: _History
) -> Sequence[Tensor]:
    with torch_private.in_this_thread(watch := _Watch()):
        body, inputs = prepare(query, key, value, **keywords)
    with Recording(inputs[0], body.plans, body.builds) as stage:
        with torch_private.in_this_thread(watch):
            arguments = body.arguments(stage, *inputs)
        call = stage.call(*arguments)
    if trace := watch.trace_of(call.mods, tensors):
        history.settings, history.grid = (call.scale, call.block_size, call.bottom_right, call.options), stage.grid
        history.trace, call.likeness = trace, history  # last, since another thread may then read the rest
    return ops.attention(call)
