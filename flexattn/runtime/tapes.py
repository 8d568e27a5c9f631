"""Repeats a call's allocations and kernel launches, without the host's work of deciding on them.

That work never reads a tensor's values. So the second time that a call comes with the same settings and the same
layouts, its steps are put on a tape, and later calls play the tape with their own tensors.
"""

import contextvars
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from flexattn import torch_private
from flexattn.errors import warn_once

Tensor = torch.Tensor
Work = Callable[[], Sequence[Tensor]]
#: A mask's work lists, each a named tuple of tensors. A call may read them and add to them.
Kept = dict[Hashable, Any]
#: Makes an argument from the tensors so far: the call's own, the kept ones, and then each step's results.
Getter = Callable[[list[Any]], Any]

_ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.new_empty, torch.ops.aten.empty_permuted)


@dataclasses.dataclass(frozen=True)
class Derived:
    """An argument that is made from a tensor, as a TMA descriptor is."""

    tensor: Tensor
    function: Callable[..., Any]


class _Step(NamedTuple):
    function: Callable[..., Any]
    arguments: list[Any]  # with None wherever a getter has the place
    getters: list[tuple[int, Getter]]
    spent: list[int]  # the tensors that no later step needs


class _Tape(NamedTuple):
    steps: list[_Step]
    results: list[int]
    added: list[tuple[Hashable, type, list[int]]]  # to the kept work lists

    def play(self, tensors: list[Any], kept: Kept) -> list[Tensor]:
        for function, arguments, getters, spent in self.steps:
            filled = arguments.copy()
            for place, getter in getters:
                filled[place] = getter(tensors)
            made = function(*filled)
            if made is not None:
                tensors += (made,) if isinstance(made, Tensor) else made
            for slot in spent:
                tensors[slot] = None
        for key, kind, slots in self.added:
            kept[key] = kind(*[tensors[slot] for slot in slots])
        return [tensors[slot] for slot in self.results]


class _Recorder(torch_private.TorchDispatchMode):
    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__()
        self.slots = WeakTensorKeyDictionary({tensor: slot for slot, tensor in enumerate(tensors)})
        self.count, self.paused = len(tensors), False
        self.steps: list[_Step] = []
        self.last_steps: dict[int, int] = {}  # by slot
        self.obstacle: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        made = func(*args, **(kwargs or {}))
        if self.paused:
            return made
        parts = made if isinstance(made, (tuple, list)) else () if made is None else (made,)
        keywords = torch_private.pytree.tree_leaves(kwargs)
        if not all(isinstance(part, Tensor) for part in parts) or any(isinstance(x, Tensor) for x in keywords):
            self.obstacle = f"they call {func}"
        elif func.overloadpacket in _ALLOCATIONS:  # made without an operator's generic argument parsing
            allocate = functools.partial(torch.empty_strided, dtype=made.dtype, device=made.device)
            self.note(allocate, (made.shape, made.stride()), parts)
        else:
            self.note(functools.partial(func, **(kwargs or {})), args, parts)
        return made

    def note(self, function: Callable[..., Any], arguments: Sequence[Any], made: Sequence[Tensor] = ()) -> None:
        getters = {place: getter for place, argument in enumerate(arguments) if (getter := self._getter(argument))}
        constants = [None if place in getters else argument for place, argument in enumerate(arguments)]
        for tensor in made:
            self.slots[tensor], self.last_steps[self.count] = self.count, len(self.steps)
            self.count += 1
        self.steps.append(_Step(function, constants, list(getters.items()), []))

    def finish(self, results: Sequence[Tensor], added: Kept) -> _Tape:
        lists = [(key, type(tensors), [*map(self._slot, tensors)]) for key, tensors in added.items()]
        tape = _Tape(self.steps, [*map(self._slot, results)], lists)
        for slot, last in self.last_steps.items():
            if last < len(self.steps):
                self.steps[last].spent.append(slot)
        return tape

    def _slot(self, tensor: Tensor) -> int:
        slot: int = self.slots.get(tensor, -1)
        if slot < 0:
            self.obstacle = "they use a tensor from outside the call"
        self.last_steps[slot] = len(self.steps)
        return slot

    def _getter(self, argument: Any) -> Getter | None:
        if isinstance(argument, Tensor):
            return operator.itemgetter(self._slot(argument))
        if isinstance(argument, (tuple, list)) and any(isinstance(item, Tensor) for item in argument):
            slots = [None if item is None else self._slot(item) for item in argument]
            return lambda tensors: [None if slot is None else tensors[slot] for slot in slots]
        if isinstance(argument, Derived):
            derive, source = argument.function, self._slot(argument.tensor)
            return lambda tensors: derive(tensors[source])
        return None


_recorder: contextvars.ContextVar[_Recorder | None] = contextvars.ContextVar("flexattn_recorder", default=None)


def take_step(step: Callable[[], Any], repetition: Callable[[Any], tuple[Callable[..., None], list[Any]]]) -> None:
    """For a step that is no operator. A tape gets the function and arguments that `repetition` makes of its result."""
    if (recorder := _recorder.get()) is None:
        step()
        return
    recorder.paused = True  # Triton's interpreter works with tensors of its own
    result = step()
    recorder.paused = False
    recorder.note(*repetition(result))


@dataclasses.dataclass
class _History:
    calls: int = 0
    tape: _Tape | None = None


@functools.lru_cache(maxsize=512)
def _history(*signature: Hashable) -> _History:
    return _History()


def layouts(tensors: list[Tensor]) -> tuple[Hashable, ...]:
    """With their alignment, and which of them are the same."""
    identities = [*map(id, tensors)]
    return tuple([(t.shape, t.stride(), t.dtype, t.data_ptr() & 15, identities.index(id(t))) for t in tensors])


def run(
    work: Work, tensors: list[Tensor], kept: Kept, signature: tuple[Hashable, ...], suits: Callable[[], bool]
) -> Sequence[Tensor]:
    """`work()`. If it `suits`, its steps must follow from the signature and from the keys of `kept`."""
    lists = kept.copy()  # another thread may be adding to them
    history = _history(*signature, *lists)
    tensors = [*tensors, *[tensor for plan in lists.values() for tensor in plan]]
    if history.tape is not None:
        return history.tape.play(tensors, kept)
    history.calls += 1
    if history.calls != 2 or not suits():
        return work()
    recorder = _Recorder(tensors)
    token = _recorder.set(recorder)
    try:
        with recorder:
            results = work()
    finally:
        _recorder.reset(token)
    tape = recorder.finish(results, {key: plan for key, plan in kept.copy().items() if key not in lists})
    if recorder.obstacle is None:
        history.tape = tape
    else:
        warn_once(f"flexattn: some calls take longer on the host, since {recorder.obstacle}")
    return results
