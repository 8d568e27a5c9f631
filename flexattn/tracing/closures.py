"""Describes everything that a plain function can reach, so that equal descriptions mean equal traces.

A function is plain if it reaches only numbers, tensors, short sequences, other plain functions, partials of those
and the vocabulary, and changes none of them. A tensor is described without its values: the caller has to see that the
trace reads none.
"""

import builtins
import dis
import functools
import math
from types import CodeType, FunctionType
from typing import Any

import torch

from flexattn.tracing import user_mods, vocabulary

_ATTRIBUTES = frozenset(
    [*map(vocabulary.short_name, vocabulary.FUNCTIONS), *vocabulary.DTYPES]
    + "shape size ndim dtype device Tensor nn functional special linalg inf nan pi e __getitem__".split()
)
_FIXTURES = {
    id(fixture)
    for fixture in (torch, torch.Tensor, torch.nn.functional, math, abs, bool, float, int, isinstance, len, range, zip)
}
_FIXTURES |= {id(user_mods.run_mask_mod), id(user_mods.run_score_mod)}  # they only check what a mod returns
_VALUE_TYPES = frozenset({type(None), bool, int, str, torch.dtype})
_WRITES = ("STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR")

#: Of a sequence, and of a chain of functions, which may be a cycle
_LONGEST, _DEEPEST = 16, 12

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


class NotPlainError(Exception):
    pass


def describe(thing: Any, tensors: list[torch.Tensor], depth: int = 0) -> Any:
    """Something hashable. The tensors that it stands for are appended to `tensors`, each once."""
    kind = type(thing)
    if kind in _VALUE_TYPES:
        return kind, thing
    if kind in TENSOR_TYPES and not thing.is_nested and thing.layout is torch.strided:
        if thing.is_neg() or not _ATTRIBUTES.isdisjoint(thing.__dict__):  # the user's attribute would hide a method
            raise NotPlainError
        for known in tensors:
            if known is thing:
                return [*map(id, tensors)].index(id(thing))
        tensors.append(thing)
        return thing.shape, thing.dtype, thing.device
    if kind is float:
        return thing.hex()  # 0.0 is not -0.0
    if id(thing) in _FIXTURES:
        return thing
    if depth < _DEEPEST and kind is FunctionType and not thing.__dict__ and not thing.__kwdefaults__:
        return thing.__code__, *[describe(reached, tensors, depth + 1) for reached in _reached_by(thing)]
    if depth < _DEEPEST and kind in (tuple, list, torch.Size) and len(thing) <= _LONGEST:
        return kind, *[describe(item, tensors, depth + 1) for item in thing]
    if depth < _DEEPEST and kind is functools.partial and not thing.__dict__:
        parts = (thing.func, thing.args, *thing.keywords.items())
        return kind, *[describe(part, tensors, depth + 1) for part in parts]
    raise NotPlainError


def _reached_by(function: FunctionType) -> list[Any]:
    names, scope = _global_names(function.__code__), function.__globals__
    if names is None:
        raise NotPlainError
    try:
        reached = [scope[name] if name in scope else vars(builtins)[name] for name in names]
        return [*reached, *[cell.cell_contents for cell in function.__closure__ or ()], *(function.__defaults__ or ())]
    except (KeyError, ValueError):  # a name is not bound yet
        raise NotPlainError from None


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
