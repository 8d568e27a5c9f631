"""The dtype and shape of a call's result, learnt by making the call once on small tensors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn.tracing import vocabulary
from flexattn.tracing.value import Value
from flexattn.tracing.worker import in_clean_thread


class ResultType(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]


_known: dict[Any, Any] = {}


def infer(name: str, args: Sequence[Any], kwargs: dict[str, Any], lifts: bool) -> Any:
    """A `ResultType` or a tuple of them, and whether the result shares the first argument's memory.

    Raises what the function itself raises for such arguments.
    """
    described = tuple(_describe(argument, lifts) for argument in args)
    keywords = tuple((key, _describe(value, lifts)) for key, value in kwargs.items())
    key = (name, described, keywords, torch.get_default_dtype())
    if key not in _known:
        _known[key] = in_clean_thread(lambda: _try(name, described, keywords))
    return _known[key]


def _try(name: str, described: Sequence[Any], keywords: Sequence[Any]) -> tuple[Any, bool]:
    args = [*map(_sample, described)]
    result = vocabulary.FUNCTIONS[name](*args, **{key: _sample(value) for key, value in keywords})
    found, part = _type_of(result), result[0] if isinstance(result, tuple) else result
    has_source = bool(args) and isinstance(args[0], torch.Tensor)
    return found, has_source and args[0].untyped_storage().data_ptr() == part.untyped_storage().data_ptr()


def _describe(argument: Any, lifts: bool) -> tuple[Any, Any]:
    """A kind and a content. The kind keeps 1, 1.0 and True apart."""
    if isinstance(argument, Value):
        return Value, (argument.value_dtype, argument.value_shape)
    if isinstance(argument, ResultType):
        return Value, tuple(argument)
    if isinstance(argument, tuple):
        return tuple, tuple(_describe(item, False) for item in argument)
    if isinstance(argument, slice):
        return slice, tuple(_describe(bound, False) for bound in (argument.start, argument.stop, argument.step))
    if isinstance(argument, (int, torch.SymInt)) and not isinstance(argument, bool):
        return int, 1 if lifts else int(argument)
    if isinstance(argument, (float, torch.SymFloat)):
        return float, 1.0 if lifts else float(argument)
    return type(argument), argument


def _sample(description: tuple[Any, Any]) -> Any:
    kind, content = description
    if kind is Value:
        return torch.ones(content[1], dtype=content[0], device="cpu")
    if kind is tuple:
        return tuple(map(_sample, content))
    if kind is slice:
        return slice(*map(_sample, content))
    return content


def _type_of(result: Any) -> Any:
    if isinstance(result, torch.Tensor):
        return ResultType(result.dtype, tuple(result.shape))
    if isinstance(result, tuple):
        return type(result)([_type_of(part) for part in result])
    raise TypeError("it does not return a tensor")
