"""Describes everything that a plain function can reach, so that equal descriptions mean equal traces.

A function is plain if it reaches only numbers, tensors, short sequences, other plain functions, partials of those
and the vocabulary, and changes none of them. A tensor is described without its values: the caller has to see that the
trace reads none.
"""

import builtins
import dis
import functools
import math
from collections.abc import Iterable
from types import CodeType, FunctionType
from typing import Any

import torch

from flexattn.tracing import user_mods, vocabulary

_ATTRIBUTES = frozenset(
    [*map(vocabulary.short_name, vocabulary.FUNCTIONS), *vocabulary.DTYPES]
    + "shape size ndim dtype device Tensor nn functional special linalg inf nan pi e __getitem__".split()
    + "T as_tensor bucketize embedding gather index_select isin normalize one_hot searchsorted take".split()
)
_FIXTURES = {
    id(fixture)
    for fixture in (torch, torch.Tensor, torch.nn.functional, math, abs, bool, float, int, isinstance, len, range, zip)
}
_FIXTURES |= {id(user_mods.run_mask_mod), id(user_mods.run_score_mod)}  # they only check what a mod returns
_VALUE_TYPES = frozenset({bool, int, str, torch.dtype})
_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

#: Of a sequence, and of a chain of functions, which may be a cycle
_LONGEST, _DEEPEST = 16, 12

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


class NotPlainError(Exception):
    pass


def describe_all(things: Iterable[Any], tensors: list[torch.Tensor], depth: int = 0) -> tuple[Any, ...]:
    """Something hashable. The tensors that it stands for are appended to `tensors`, each once."""
    if depth > _DEEPEST:
        raise NotPlainError
    parts: list[Any] = []
    for thing in things:
        kind = type(thing)
        if thing is None:
            parts.append(None)
        elif kind in _VALUE_TYPES:
            parts.append((kind, thing))
        elif id(thing) in _FIXTURES:
            parts.append(thing)
        elif kind is FunctionType and not thing.__dict__ and not thing.__kwdefaults__:
            reached = _reached_by(thing)
            parts.append((thing.__code__, describe_all(reached, tensors, depth + 1) if reached else ()))
        elif kind in TENSOR_TYPES:
            parts.append(_describe_tensor(thing, tensors))
        elif kind is float:
            parts.append(thing.hex())  # 0.0 is not -0.0
        elif kind in (tuple, list, torch.Size) and len(thing) <= _LONGEST:
            parts.append((kind, describe_all(thing, tensors, depth + 1)))
        elif kind is functools.partial and not thing.__dict__:
            parts.append((kind, describe_all((thing.func, thing.args, *thing.keywords.items()), tensors, depth + 1)))
        else:
            raise NotPlainError
    return tuple(parts)


def _describe_tensor(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> Any:
    if tensor.is_nested or tensor.layout is not torch.strided or tensor.is_neg():
        raise NotPlainError
    if not _ATTRIBUTES.isdisjoint(tensor.__dict__):  # the user's attribute would hide a method
        raise NotPlainError
    for place, known in enumerate(tensors):
        if known is tensor:
            return place
    tensors.append(tensor)
    return tensor.shape, tensor.dtype, tensor.device


def _reached_by(function: FunctionType) -> list[Any]:
    names, scope = _global_names(function.__code__), function.__globals__
    if names is None:
        raise NotPlainError
    reached = []
    try:
        for name in names:
            reached.append(scope[name] if name in scope else vars(builtins)[name])
        for cell in function.__closure__ or ():
            reached.append(cell.cell_contents)
    except (KeyError, ValueError):  # a name is not bound yet
        raise NotPlainError from None
    return reached + list(function.__defaults__) if function.__defaults__ else reached


@functools.lru_cache(maxsize=1024)
def _global_names(code: CodeType) -> tuple[str, ...] | None:
    """None if the code does more than a plain function may."""
    names: list[str] = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
        elif step.opcode in dis.hasname:
            if step.opname not in ("LOAD_ATTR", "LOAD_METHOD") or step.argval not in _ATTRIBUTES:
                return None
        elif step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars):
            return None
        elif isinstance(step.argval, CodeType):
            if (inner := _global_names(step.argval)) is None:
                return None
            names += inner
    return tuple(dict.fromkeys(names))
