"""Operators on small vectors that PyTorch does not decompose, or not with the right gradient."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from flexattn.tracing import lookups
from flexattn.tracing.worker import in_clean_thread

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder

Tensor = torch.Tensor
Pair = tuple[Tensor, Tensor]
Combine = Callable[[Tensor, Tensor], Tensor]


def moved(op: Any) -> Callable[..., Tensor]:
    """For an operator that only moves elements. Run on their serial numbers, it shows where each goes."""

    def rule(recorder: Recorder, *args: Any, **kwargs: Any) -> Tensor:
        tensors = [arg for arg in args if isinstance(arg, Tensor)]

        def follow() -> tuple[list[int], torch.Size]:
            counts = [tensor.numel() for tensor in tensors]
            serials = iter(torch.arange(sum(counts)).split(counts))
            places = op(*(next(serials).view(x.shape) if isinstance(x, Tensor) else x for x in args), **kwargs)
            return places.flatten().tolist(), places.shape

        places, shape = in_clean_thread(follow)
        elements = torch.cat([tensor.reshape(-1).to(tensors[0].dtype) for tensor in tensors]).unbind()
        return torch.stack([elements[place] for place in places]).reshape(shape)

    return rule


def _before(x: Tensor, y: Tensor) -> Tensor:
    """NaN comes last."""
    return (x < y) | ((y != y) & (x == x)) if x.is_floating_point() else x < y


def sort(recorder: Recorder, x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool = True) -> Pair:
    """It is stable. An element's rank is the count of those that precede it."""
    if not x.ndim:
        return x.clone(), x.new_zeros((), dtype=torch.int64)
    rows = x.detach().transpose(dim, -1)
    places = lookups.counting(recorder, rows.shape[-1])
    order: Any = 0
    for place, element in enumerate(rows.split(1, -1)):
        first, second = (element, rows) if descending else (rows, element)
        precedes = torch.where(places < place, ~_before(second, first), _before(first, second))
        order = torch.where(precedes.sum(-1, keepdim=True) == places, place, order)
    order = order.transpose(dim, -1)
    return lookups.gather(recorder, x, dim, order), order


def topk(recorder: Recorder, x: Tensor, k: int, dim: int = -1, largest: bool = True, *_: bool) -> Sequence[Tensor]:
    return [part.split(k, dim)[0] if x.ndim else part for part in sort(recorder, x, dim, largest)]


def kthvalue(recorder: Recorder, x: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Sequence[Tensor]:
    parts = [part.split(1, dim)[k - 1] if x.ndim else part for part in sort(recorder, x, dim)]
    return parts if keepdim else [part.squeeze(dim) for part in parts]


def median(recorder: Recorder, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """It is NaN if any element is. Over all dimensions, equal elements share the gradient."""
    if dim is None:
        middle = median(recorder, x.reshape(-1), 0)[0].detach()
        return torch.where(x == middle, x, x.amin() - 1).amax() if x.is_floating_point() else middle
    value, place = kthvalue(recorder, x, ((x.shape[dim] if x.ndim else 1) + 1) // 2, dim, keepdim)
    highest, highest_place = x.max(dim, keepdim)
    return torch.where(highest != highest, highest, value), torch.where(highest != highest, highest_place, place)


def scan(combine: Combine) -> Callable[..., Tensor]:
    def rule(recorder: Recorder, x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
        x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
        return torch.stack(list(itertools.accumulate(x.unbind(dim), combine)), dim) if x.ndim else x.clone()

    return rule


def running(replaces: Combine) -> Callable[..., Pair]:
    """`cummax` or `cummin`. NaN stays once it is met."""

    def rule(recorder: Recorder, x: Tensor, dim: int) -> Pair:
        parts = x.unbind(dim) if x.ndim else (x,)
        values, places = [parts[0]], [parts[0].new_zeros(parts[0].shape, dtype=torch.int64)]
        for place, part in enumerate(parts[1:], 1):
            is_new = replaces(part, values[-1]) | (part != part)
            values.append(torch.where(is_new, part, values[-1]))
            places.append(torch.where(is_new, place, places[-1]))
        return torch.stack(values, dim).reshape(x.shape), torch.stack(places, dim).reshape(x.shape)

    return rule


def spread(root: bool, with_mean: bool) -> Callable[..., Any]:
    """The variance, or its root. As a norm, that has a gradient of 0 where all elements are equal."""

    def rule(recorder: Recorder, x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        dims = tuple(dim or range(x.ndim)) or None
        mean = wide.mean(dims, keepdim=True)
        freedom = max(0, x.numel() // mean.numel() - (1 if correction is None else correction))
        if root:
            result = torch.linalg.vector_norm(wide - mean, 2, dims, keepdim) / math.sqrt(freedom)
        else:
            result = (wide - mean).square().sum(dims, keepdim) / freedom
        return (result.to(x.dtype), mean.reshape(result.shape).to(x.dtype)) if with_mean else result.to(x.dtype)

    return rule


def distances(recorder: Recorder, first: Tensor, second: Tensor, p: float, *_: Any) -> Tensor:
    return torch.linalg.vector_norm(first.unsqueeze(-2) - second.unsqueeze(-3), p, -1)


def _serials(recorder: Recorder, x: Tensor) -> Tensor:
    return lookups.counting(recorder, x.numel()).reshape(x.shape)


def _written(recorder: Recorder, x: Tensor, places: Tensor, values: Any, combine: Combine | None) -> Tensor:
    """`x` with each value put at its place, in turn. A place is a serial number."""
    serials = _serials(recorder, x)
    values = lookups.as_tensor(recorder, values, x.dtype)
    for place, value in zip(places.reshape(-1), values.expand(places.shape).reshape(-1), strict=True):
        x = torch.where(serials == place, value if combine is None else combine(x, value), x)
    return x


def scatter(
    recorder: Recorder, x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None
) -> Tensor:
    if isinstance(source, Tensor) and source.ndim and index.ndim:
        source = source[tuple(slice(size) for size in index.shape)]
    places = lookups.gather(recorder, _serials(recorder, x), dim, index)
    return _written(recorder, x, places, source, {None: None, "add": torch.add, "multiply": torch.mul}[reduce])


def assigned(recorder: Recorder, x: Tensor, key: Any, values: Any) -> Tensor:
    """`x` after `x[key] = values`."""
    if isinstance(key, Tensor) and key.dtype == torch.bool:
        return index_put(recorder, x, [key], lookups.as_tensor(recorder, values, x.dtype))
    return _written(recorder, x, _serials(recorder, x)[key], values, None)


def index_put(recorder: Recorder, x: Tensor, indices: Sequence[Any], values: Tensor, adds: bool = False) -> Tensor:
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1:
        mask = indices[0].reshape((*indices[0].shape, *[1] * (x.ndim - indices[0].ndim)))
        return torch.where(mask, x + values.reshape(()) if adds else values.reshape(()), x)
    places = lookups.index(recorder, _serials(recorder, x), indices)
    return _written(recorder, x, places, values, torch.add if adds else None)
