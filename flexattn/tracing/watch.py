"""Watches the operators that a mod runs on ordinary tensors, which the recorder does not see."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.tracing.value import Value


class Watch(torch_private.TorchDispatchMode):
    """Refuses random numbers, and notes what each computed tensor came from."""

    supports_higher_order_operators = True

    def __init__(self, refuse: Callable[[str, str], NoReturn]) -> None:
        super().__init__()
        self.refuse = refuse
        self.ran_operators = False
        self._origins: dict[int, tuple[torch.Tensor, Any]] = {}  # by id, which holding the tensor keeps unique

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs, self.ran_operators = kwargs or {}, True
        if Value in types:
            return NotImplemented
        if not isinstance(func, torch_private.OpOverload):
            return func(*args, **kwargs)
        refuse_random(func, args, self.refuse)
        made = func(*args, **kwargs)
        if torch_private.writes_in_place(func):
            self._origins.clear()
            return made
        for place, result in enumerate(made if isinstance(made, (tuple, list)) else (made,)):
            if isinstance(result, torch.Tensor):
                self._origins[id(result)] = result, (func, place, tuple(kwargs), self.origin((*args, *kwargs.values())))
        return made

    def origin(self, thing: Any) -> Any:
        """Nested tuples of operators, their other arguments, and the tensors that the mod did not compute."""
        if isinstance(thing, (tuple, list)):
            return tuple(map(self.origin, thing))
        return self._origins.get(id(thing), (None, thing))[1]


def refuse_random(op: Any, args: Sequence[Any], refuse: Callable[[str, str], NoReturn]) -> None:
    if torch.Tag.nondeterministic_seeded in op.tags and not _is_idle_dropout(op, args):
        refuse(
            f"`{op.name()}` would draw once for all pairs, since a mod is traced once",
            "pass `dropout_p` to drop weights, or draw a tensor before the call and index it in the mod",
        )


def _is_idle_dropout(func: Any, args: Sequence[Any]) -> bool:
    """Under `inference_mode`, dropout is an operator even where it does nothing."""
    return "dropout" in func.__name__ and len(args) == 3 and not (args[1] and args[2])
