"""Keeps the work lists that were made from a mask's states, for all the layers and steps that share it.

They belong to the states' memory and not to the mask, so a compiled graph, which gets only the tensor, finds them too.
Only states that were `offered` have any: Inductor's own buffers are rewritten without a trace.
"""

import dataclasses
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from flexattn import torch_private

Tensor = torch.Tensor

#: It starts with the stream, since one must not read what another has yet to write.
Key = tuple[int, Hashable]

#: To make a list of more bytes again is nothing beside the attention.
_LARGEST = 16 << 20

#: For one mask, which has a list for each tiling, stream and slice
_MOST = 16


@dataclasses.dataclass
class _Kept:
    counter: Tensor  # it has the offered states' version, which a view that Inductor makes of them has not
    is_within_graph: bool
    versions: Any = None  # when the lists were made
    lists: dict[Key, tuple[Tensor, ...]] = dataclasses.field(default_factory=dict)

    def versions_of(self, states: Tensor) -> Any:
        return torch_private.version(self.counter), torch_private.version(states)


#: By storage. None stands for states whose changes would go unseen.
_kept: weakref.WeakKeyDictionary[Any, _Kept | None] = weakref.WeakKeyDictionary()


def _is_plain(states: Any) -> bool:
    return type(states) is Tensor and states.dtype is torch.uint8 and not torch_private.under_torch_func()


def offer(states: Any, is_within_graph: bool = False) -> None:
    """For states that change only through PyTorch's operators, if at all."""
    if _is_plain(states) and states.untyped_storage() not in _kept:
        _kept[states.untyped_storage()] = _Kept(torch_private.version_counter(states), is_within_graph)


def offer_within_graph(states: Tensor) -> None:
    """For states that Inductor's code has just built. It may write over them only what it computes from them, and that
    no longer follows the mod. So the lists serve only the calls whose states do."""
    stream = torch_private.current_stream(states.get_device()) if states.is_cuda else 0
    if not _is_capturing(states) and not torch_private.may_allocate_for_a_graph(stream):
        offer(states, is_within_graph=True)


def hand_over(states: Any) -> None:
    """For states that the user now holds. An inference tensor has no version that would show a write."""
    if _is_plain(states) and states.is_inference():
        _kept[states.untyped_storage()] = None


def is_offered(states: Tensor) -> bool:
    return _is_plain(states) and _kept.get(states.untyped_storage()) is not None


def _kept_for(states: Tensor, follows_mod: bool) -> _Kept | None:
    kept = _kept.get(states.untyped_storage())
    return None if kept is None or (kept.is_within_graph and not follows_mod) or _is_capturing(states) else kept


def find(states: Tensor, follows_mod: bool, key: Key) -> tuple[Tensor, ...] | None:
    kept = _kept_for(states, follows_mod)
    if kept is None or kept.versions != kept.versions_of(states):
        return None
    return kept.lists.get(key)


def keep(states: Tensor, follows_mod: bool, key: Key, lists: tuple[Tensor, ...]) -> None:
    kept = _kept_for(states, follows_mod)
    if kept is None or torch_private.may_allocate_for_a_graph(key[0]):
        return
    if all(tensor.nbytes <= _LARGEST for tensor in lists):
        versions = kept.versions_of(states)
        others = list(kept.lists.items())[1 - _MOST :] if kept.versions == versions else []
        kept.lists, kept.versions = dict([*others, (key, lists)]), versions


def _is_capturing(states: Tensor) -> bool:
    """A CUDA graph only records the making of a list, and what it reads must live as long as it does."""
    return states.is_cuda and torch.cuda.is_current_stream_capturing()
