"""Indexing in a mod. `t[h][q]` and `t[h, q]` both become one read, in which `t`'s sizes play no part."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import torch

from flexattn.tracing import program
from flexattn.tracing.value import Value

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder


@dataclasses.dataclass(frozen=True)
class Span:
    """The elements of a dimension that no index has chosen from yet. The length may be symbolic."""

    start: int
    length: int
    step: int = 1

    def as_range(self) -> range:
        return range(self.start, self.start + self.length * self.step, self.step)


@dataclasses.dataclass(frozen=True)
class Window:
    """A part of a captured tensor. Its shape is that of the indices, broadcast, and then that of the spans."""

    tensor: torch.Tensor
    dimensions: tuple[Span | Value | int, ...]
    cropped: bool = False  # some span is less than its whole dimension

    @staticmethod
    def whole(tensor: torch.Tensor) -> Window:
        return Window(tensor, tuple(Span(0, size) for size in tensor.shape))

    @property
    def index_shape(self) -> tuple[int, ...]:
        shapes = [entry.value_shape for entry in self.dimensions if isinstance(entry, Value) and entry.value_shape]
        return tuple(torch.broadcast_shapes(*shapes)) if shapes else ()

    def as_value(self, recorder: Recorder) -> Value:
        spans = tuple(entry.length for entry in self.dimensions if isinstance(entry, Span))
        return Value.create(recorder, "", self.tensor.dtype, self.index_shape + spans, self)


def index(recorder: Recorder, target: torch.Tensor, key: Any) -> Value:
    value = recorder.as_value(target)
    keys = [_as_key(recorder, item) for item in (key if isinstance(key, tuple) else (key,))]
    missing = value.ndim - sum(item is not None and item is not ... for item in keys)
    if missing < 0:
        recorder.refuse(f"too many indices for a tensor of shape {tuple(value.shape)}", "drop one")
    gap = next((place for place, item in enumerate(keys) if item is ...), len(keys))
    keys[gap : gap + 1] = [slice(None)] * missing

    chosen = [item for item in keys if item is not None]
    recorder.resolve_custom_gradient(value)
    if value.window is not None and not value.window.cropped and not value.window.index_shape:
        result = _narrow(value.window, chosen).as_value(recorder)
        if not any(isinstance(item, Value) for item in chosen):
            result.shares_memory_with(value)
    else:
        result = _index_vector(recorder, value, chosen)

    vector_dimensions = result.ndim - sum(isinstance(item, slice) for item in keys)
    kept = [item for item in keys if item is None or isinstance(item, slice)]
    for place, item in enumerate(kept):
        if item is None:
            result = recorder.call("Tensor.unsqueeze", (result, vector_dimensions + place), {})
    if vector_dimensions and (before := _kept_before_vectors(keys)):
        moved = range(vector_dimensions, vector_dimensions + before)
        result = recorder.call(
            "Tensor.permute", (result, (*moved, *range(moved.start), *range(moved.stop, result.ndim))), {}
        )
    return result


def _as_key(recorder: Recorder, item: Any) -> Any:
    if isinstance(item, list):
        item = torch.stack([recorder.as_value(element) for element in item])
    if isinstance(item, torch.Tensor):
        if item.dtype not in (torch.int32, torch.int64):
            recorder.refuse(f"an index must be int32 or int64, not {item.dtype}", "cast it with `.int()`")
        return recorder.snapshot(item)
    if isinstance(item, bool) or not (item is None or item is ... or isinstance(item, (int, torch.SymInt, slice))):
        recorder.refuse(f"a {type(item).__name__} cannot be an index", "use an integer")
    return item


def _kept_before_vectors(keys: list[Any]) -> int:
    """Vector indices that stand together leave their dimensions in their place. Otherwise those come first."""
    kinds = "".join("v" if isinstance(item, Value) else "k" for item in keys if _leaves_dimensions(item))
    return 0 if "k" in kinds.strip("k") else kinds.index("v")


def _leaves_dimensions(item: Any) -> bool:
    return item is None or isinstance(item, slice) or (isinstance(item, Value) and item.ndim > 0)


def _narrow(window: Window, keys: list[Any]) -> Window:
    remaining = iter(keys)
    dimensions, cropped = [], False
    for entry in window.dimensions:
        if isinstance(entry, Span):
            key = next(remaining)
            if not isinstance(key, slice):
                entry = key
            elif key != slice(None):
                elements = entry.as_range()[key]
                entry, cropped = Span(elements.start, len(elements), elements.step), True
        dimensions.append(entry)
    return Window(window.tensor, tuple(dimensions), cropped)


def _index_vector(recorder: Recorder, vector: Value, keys: list[Any]) -> Value:
    """Index a vector that the mod computed."""
    if vectors := [key for key in keys if isinstance(key, Value) and key.ndim]:
        shape = tuple(torch.broadcast_shapes(*(key.value_shape for key in vectors)))
        spread = [key.expand(shape).reshape(-1) if isinstance(key, Value) and key.ndim else None for key in keys]
        rows = (
            [key if flat is None else flat[n] for key, flat in zip(keys, spread, strict=True)]
            for n in range(math.prod(shape))
        )
        stacked: Any = torch.stack([_index_vector(recorder, vector, row) for row in rows])
        return stacked.reshape((*shape, *stacked.shape[1:]))
    static = tuple(slice(None) if isinstance(key, Value) else key for key in keys)
    result: Value = recorder.call("operator.getitem", (vector, static), {})
    kept = [key for key in keys if isinstance(key, (Value, slice))]
    for place, key in reversed(list(enumerate(kept))):
        if isinstance(key, Value):
            rows = recorder.call(
                "Tensor.permute", (result, (place, *(d for d in range(result.ndim) if d != place))), {}
            )
            result = recorder.append(program.PICK, recorder.encode((rows, key)), rows.dtype, rows.value_shape[1:])
    return result
