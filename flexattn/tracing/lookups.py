"""Gathers and searches, as indexing. A captured tensor is only read where they look, so it may have any length."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from flexattn.tracing.indexing import Span

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder

Tensor = torch.Tensor

#: A search's steps come in groups, so that few lengths need a program of their own.
_STEPS_A_GROUP = 4

#: `isin` compares with each of this many elements, and searches among more.
_MOST_COMPARED = 16


def counting(recorder: Recorder, length: int) -> Tensor:
    """`arange(length)`, which would be a tensor to capture."""
    return recorder.parameter(1).new_ones((length,)).cumsum(0) - 1


def _along(recorder: Recorder, shape: Sequence[int], dim: int) -> Tensor:
    """Each element's place in one dimension."""
    return counting(recorder, shape[dim]).reshape([size if d == dim else 1 for d, size in enumerate(shape)])


def unwrapped(index: Tensor, size: int) -> Tensor:
    """For an operator that takes no negative index: that moves beyond the reach of wrapping."""
    return torch.where(index < 0, index - size, index)


def index(recorder: Recorder, input: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    return recorder.index(input, tuple(slice(None) if entry is None else entry for entry in indices))


def gather(recorder: Recorder, input: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    source: Tensor = recorder.as_value(input)
    chosen = recorder.as_value(index)
    if max(source.ndim, 1) != max(chosen.ndim, 1):
        raise ValueError(f"its index has {chosen.ndim} dimensions, and its input {source.ndim}")
    source = source if source.ndim else source[None]
    dim = range(source.ndim)[dim]
    places = [
        unwrapped(chosen, n) if d == dim else _along(recorder, chosen.shape, d) for d, n in enumerate(source.shape)
    ]
    return source[tuple(places)]


def index_select(recorder: Recorder, input: Tensor, dim: int, index: Tensor) -> Tensor:
    source, chosen = recorder.as_value(input), recorder.as_value(index).reshape(-1)
    if not source.ndim:
        return source[None][unwrapped(chosen, 1)].reshape(())
    return source[(*[slice(None)] * range(source.ndim)[dim], unwrapped(chosen, source.shape[dim]))]


def take(recorder: Recorder, input: Tensor, index: Tensor) -> Tensor:
    source: Tensor = recorder.as_value(input)
    rest: Tensor = recorder.as_value(index)
    source = source if source.ndim else source[None]
    places: list[Tensor] = []
    for size in reversed(source.shape[1:]):
        rest, places = rest // size, [rest % size, *places]
    return source[(rest, *places)]


def embedding(recorder: Recorder, weight: Tensor, indices: Tensor, padding_idx: int = -1, *flags: bool) -> Tensor:
    if flags and flags[0]:
        raise ValueError("`scale_grad_by_freq` would count over all pairs")
    rows = recorder.index(weight, indices)
    return rows if padding_idx < 0 else torch.where((indices == padding_idx)[..., None], rows.detach(), rows)


def _functional_embedding(recorder: Recorder, input: Tensor, weight: Tensor, **options: Any) -> Tensor:
    if options["max_norm"] is not None:
        raise ValueError("`max_norm` would write to the weight")
    padding = -1 if options["padding_idx"] is None else options["padding_idx"] % weight.shape[0]
    return embedding(recorder, weight, input, padding, options["scale_grad_by_freq"])


def one_hot(recorder: Recorder, input: Tensor, num_classes: int = -1) -> Tensor:
    if num_classes < 0:
        raise ValueError("give `num_classes`")
    classes = counting(recorder, num_classes)
    return (classes[unwrapped(input, num_classes)][..., None] == classes).long()  # the read checks the class


def searchsorted(
    recorder: Recorder,
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """By bisection: each step decides one bit of the count of the elements that come before the value."""
    if side not in (None, "left", "right") or (side == "left" and right):
        raise ValueError(f"side is {side!r} and right is {right}")
    sequence = recorder.as_value(sorted_sequence)
    value = recorder.as_value(input) if isinstance(input, Tensor) else input
    shape, length = getattr(value, "shape", ()), sequence.shape[-1]
    if sequence.ndim > 1 and sequence.shape[:-1] != shape[:-1]:
        raise ValueError(f"the sequences are {tuple(sequence.shape)}, and the values {tuple(shape)}")
    if isinstance(value, Tensor) and not shape and value.is_floating_point() and sequence.is_floating_point():
        value = value.to(sequence.dtype)  # as PyTorch promotes a 0-d tensor
    rows = [_along(recorder, shape, dim) for dim in range(sequence.ndim - 1)]
    count, steps = recorder.parameter(1).new_zeros(shape), 0
    while length >= 1 << steps:
        steps += _STEPS_A_GROUP
    for step in reversed(range(steps)):
        tried = (count + (1 << step)).clamp(max=length)
        place = tried - 1 if sorter is None else recorder.index(sorter, (*rows, tried - 1))
        element = sequence[(*rows, place)].detach()
        count = torch.where(element > value if right or side == "right" else element >= value, count, tried)
    return count.int() if out_int32 else count


def bucketize(
    recorder: Recorder, input: Any, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    if boundaries.ndim != 1:
        raise ValueError(f"the boundaries have {boundaries.ndim} dimensions, and not 1")
    return searchsorted(recorder, boundaries, input, out_int32=out_int32, right=right)


def isin(
    recorder: Recorder, elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    if not isinstance(test_elements, Tensor):
        return (elements == test_elements) ^ invert
    tests = recorder.as_value(test_elements)
    wanted = recorder.as_value(elements) if isinstance(elements, Tensor) else elements
    if (ordered := _sorted_ahead(recorder, tests)) is not None:
        place = searchsorted(recorder, ordered, wanted).clamp(max=ordered.shape[0] - 1)
        return (ordered[place] == wanted) ^ invert
    if not tests.numel():
        return recorder.parameter(1).new_full(getattr(wanted, "shape", ()), invert, dtype=torch.bool)
    return (tests.reshape(-1) == (wanted[..., None] if isinstance(wanted, Tensor) else wanted)).any(-1) ^ invert


def _sorted_ahead(recorder: Recorder, tests: Any) -> Tensor | None:
    """If they are many, and are a captured tensor or one of its rows. NaN, which equals nothing, becomes the least."""
    window = tests.window
    if window is None or window.cropped or window.index_shape or math.prod(tests.shape) <= _MOST_COMPARED:
        return None
    chosen = window.dimensions[: len(window.dimensions) - tests.ndim]
    if any(isinstance(entry, Span) for entry in chosen):
        return None
    rows = window.tensor.detach().flatten(len(chosen)).sort().values
    rows = torch.where(rows.isnan(), rows[..., :1], rows).sort().values if rows.is_floating_point() else rows
    return dataclasses.replace(window, tensor=rows, dimensions=(*chosen, Span(0, rows.shape[-1]))).as_value(recorder)


def tensor(recorder: Recorder, data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Tensor:
    return as_tensor(recorder, data, dtype).detach().clone()


def as_tensor(recorder: Recorder, data: Any, dtype: torch.dtype | None = None, *_: Any, **__: Any) -> Tensor:
    """Of a list it makes a new tensor, which passes no gradient on."""
    if isinstance(data, (tuple, list)):
        return torch.stack([as_tensor(recorder, item, dtype) for item in data]).detach()
    if isinstance(data, Tensor):
        return recorder.as_value(data) if dtype is None else recorder.as_value(data).to(dtype)
    natural = {bool: torch.bool, int: torch.int64}.get(type(data), torch.get_default_dtype())
    return recorder.parameter(1).new_full((), data, dtype=dtype or natural)


_BY_NAME = (gather, index_select, take, searchsorted, bucketize, isin)

#: They are taken before PyTorch decomposes them, which would tie the program to the tensors' lengths.
FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    **{getattr(torch, rule.__name__): rule for rule in (*_BY_NAME, embedding, tensor, as_tensor)},
    **{getattr(Tensor, rule.__name__): rule for rule in (gather, index_select, take)},
    torch.nn.functional.embedding: _functional_embedding,
    torch.nn.functional.one_hot: one_hot,
    **dict.fromkeys((Tensor.cpu, Tensor.cuda), lambda recorder, input, *_, **__: input),
    Tensor.data.__get__: lambda recorder, input: input.detach(),  # type: ignore[attr-defined]
}

OPERATORS: dict[str, Callable[..., Tensor]] = {rule.__name__: rule for rule in (*_BY_NAME, embedding, index)}
