"""Spares an eager `flex_attention` its checks and its tracing, if only tensors' values are new since earlier calls."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import ops, torch_private
from flexattn.classification import Grid
from flexattn.execution import Call
from flexattn.preparation import prepare
from flexattn.sparsity.block_mask import BlockMask
from flexattn.stages import Recording
from flexattn.templates.problem import Extras
from flexattn.tracing.closures import TENSOR_TYPES, NotPlainError, describe
from flexattn.tracing.program import Mods

Tensor = torch.Tensor
_NO_EXTRAS = Extras()


class _Checked(NamedTuple):
    """A `Call` without its tensors."""

    mods: Mods
    captures: list[int]  # their places among the tensors that were described
    settings: tuple[float | None, Sequence[int], bool, str]
    grid: Grid | None  # if each call builds its mask


@dataclasses.dataclass(eq=False)
class _History:
    calls: int = 0
    checked: _Checked | None = None


@functools.lru_cache(maxsize=512)
def _history(*signature: Hashable) -> _History:
    return _History()


class _Watch(torch_private.TorchDispatchMode):
    """What runs no operator has read no tensor's values, and has drawn no random number."""

    ran_operators = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        self.ran_operators = True
        return func(*args, **(kwargs or {}))


@torch.compiler.disable  # as in `higher_order_op`
def attend(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Sequence[Tensor] | None:
    """The output, lse and maximum scores. None if the call is new, or is of a kind that is never recalled."""
    tensors: list[Tensor] = []
    try:
        history = _history(*_signature(query, key, value, tensors, **keywords))
    except NotPlainError:
        return None
    if history.checked is None:
        history.calls += 1
        return _attend_and_learn(query, key, value, keywords, tensors, history) if history.calls == 2 else None
    (mods, places, settings, grid), block_mask = history.checked, keywords["block_mask"]
    if places:
        mods = Mods(mods.program, [tensors[place] for place in places], mods.ints, mods.floats)
    mask, plans = ([], None) if block_mask is None else ([block_mask._states], block_mask._plans)
    if grid is not None:
        mask, plans = ops.blocks_for_call(mods, grid, query)
    return ops.direct_attention(Call(query, key, value, mask, mods, *settings, None, None, _NO_EXTRAS, plans, history))


def _signature(
    query: Tensor, key: Tensor, value: Tensor, tensors: list[Tensor], *,
    score_mod: Any, block_mask: Any, mask_mod: Any, sink: Any, kernel_options: Any, **plain: Any,
) -> list[Hashable]:  # fmt: skip
    """All that `preparation.prepare` and the mods' traces depend on, and the tensors' layouts."""
    if type(query) not in TENSOR_TYPES or query.is_meta or sink is not None:
        raise NotPlainError
    if torch_private.dispatch_is_watched() or torch_private.transforms_autograd():
        raise NotPlainError
    signature = [describe(part, tensors) for part in (query, key, value)]
    signature += [None if mod is None else describe(mod, tensors) for mod in (score_mod, mask_mod)]
    signature.append(repr((*plain.values(), kernel_options)))
    if kernel_options is not None and type(kernel_options) is not dict:
        raise NotPlainError
    if block_mask is not None:
        if type(block_mask) is not BlockMask or block_mask._kept_plans() is None:
            raise NotPlainError
        signature += (describe(block_mask._states, tensors), describe(block_mask._mask_mod, tensors))
        signature += (block_mask._seq_lengths, *block_mask.BLOCK_SIZE, block_mask.align, *block_mask._open)
    device = "cuda" if query.is_cuda else query.device.type
    autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
    return [*signature, autocast, torch.get_default_dtype(), torch.is_grad_enabled()]


def _attend_and_learn(
    query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any], tensors: list[Tensor], history: _History
) -> Sequence[Tensor]:
    with _Watch() as watch:
        body, inputs = prepare(query, key, value, **keywords)
    with Recording(inputs[0], body.plans) as stage:
        with watch:
            arguments = body.arguments(stage, *inputs)
        call = stage.call(*arguments)
    places = {id(tensor): place for place, tensor in enumerate(tensors)}
    if not watch.ran_operators and all(id(capture) in places for capture in call.mods.captures):
        mods = dataclasses.replace(call.mods, captures=())
        settings = (call.scale, call.block_size, call.bottom_right, call.options)
        history.checked = _Checked(mods, [places[id(capture)] for capture in call.mods.captures], settings, stage.grid)
        call.likeness = history
    return ops.attention(call)
