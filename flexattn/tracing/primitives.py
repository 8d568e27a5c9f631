"""The ATen operators at which decomposition stops, and how each is recorded."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from flexattn import torch_private
from flexattn.tracing import lookups, vectors, vocabulary
from flexattn.tracing.worker import in_clean_thread

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder

Tensor = torch.Tensor
Rule = Callable[..., Any]


def constant(recorder: Recorder, tensor: Tensor) -> Tensor:
    numbers = in_clean_thread(lambda: tensor.flatten().tolist())
    return lookups.as_tensor(recorder, numbers, tensor.dtype).reshape(tensor.shape)


def _filled(place: int | None, number: Any = 0) -> Rule:
    """The number is an argument, if `place` says which."""

    def rule(recorder: Recorder, like: Tensor, *args: Any) -> Tensor:
        value = number if place is None else args[place]
        if isinstance(value, Tensor):
            return value.to(like.dtype).expand(like.shape).clone()
        return recorder.parameter(1).new_full(tuple(like.shape), value, dtype=like.dtype)

    return rule


def _arange(recorder: Recorder, like: Tensor, *bounds: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    counts = lookups.counting(recorder, like.shape[0])
    return ((counts.double() if like.is_floating_point() else counts) * step + start).to(like.dtype)


def _reshaped(recorder: Recorder, like: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.reshape(tuple(like.shape))


def _converted(recorder: Recorder, like: Tensor, x: Tensor, *_: Any) -> Tensor:
    return x.to(like.dtype).clone()


def _broadcast(recorder: Recorder, like: Tensor, x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.reshape([sizes.get(dim, 1) for dim in range(len(shape))]).expand(shape)


def _slice(recorder: Recorder, x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, end, step))]


def _plain(function: Rule) -> Rule:
    return lambda recorder, *args, **kwargs: function(*args, **kwargs)


_MAKERS: dict[str, Any] = {
    "zeros zeros_like new_zeros empty empty_like new_empty empty_strided empty_permuted": _filled(None),
    "ones ones_like new_ones": _filled(None, 1),
    "scalar_tensor": _filled(0),
    "full full_like fill copy": _filled(1),
    "new_full": _filled(2),
    "arange": _arange,
    "view _unsafe_view squeeze unsqueeze alias view_of collapse_view split_dim": _reshaped,
    "_to_copy convert_element_type clone lift_fresh_copy": _converted,
    "broadcast_in_dim": _broadcast,
}

#: These rules take an example of the result first, and no keywords.
MAKERS = frozenset(_MAKERS.values())

_RULES: dict[str, Rule] = {
    **{name: rule for names, rule in _MAKERS.items() for name in names.split()},
    **lookups.OPERATORS,
    "_unsafe_index": lookups.index,
    "slice": _slice,
    "expand": lambda recorder, x, shape, **_: x.expand(shape),
    "cat": lambda recorder, parts, dim=0: torch.cat([part for part in parts if part is not None], dim),
    "split_with_sizes": _plain(torch.split),
    **dict.fromkeys(("mm", "bmm", "mv", "vdot"), _plain(torch.matmul)),
    "addmm": lambda recorder, x, left, right, beta=1, alpha=1: left @ right * alpha + (x * beta if beta else 0),
    "linalg_vector_norm": _plain(torch.linalg.vector_norm),
    "_softmax": lambda recorder, x, dim, widens: (x.float() if widens else x).softmax(dim),
    "_log_softmax": lambda recorder, x, dim, widens: (x.float() if widens else x).log_softmax(dim),
    "__and__": _plain(operator.and_),
    "__or__": _plain(operator.or_),
    "__xor__": _plain(operator.xor),
    "__lshift__": _plain(operator.lshift),
    "__rshift__": _plain(operator.rshift),
    "sort": vectors.sort,
    "topk": vectors.topk,
    "kthvalue": vectors.kthvalue,
    "median": vectors.median,
    "cumprod": vectors.scan(torch.mul),
    "logcumsumexp": vectors.scan(torch.logaddexp),
    "cummax": vectors.running(torch.ge),
    "cummin": vectors.running(torch.le),
    "var": vectors.spread(root=False, with_mean=False),
    "var_mean": vectors.spread(root=False, with_mean=True),
    "std": vectors.spread(root=True, with_mean=False),
    "std_mean": vectors.spread(root=True, with_mean=True),
    "_cdist_forward": vectors.distances,
    "scatter": vectors.scatter,
    "scatter_add": functools.partial(vectors.scatter, reduce="add"),
    "index_put": vectors.index_put,
}

_MOVES = frozenset("diagonal unfold repeat slice_scatter select_scatter diagonal_scatter".split())

#: Of the prims, only these mean what the rules of the same name do.
_PRIMS = frozenset("view_of collapse_view split_dim convert_element_type broadcast_in_dim squeeze clone".split())


def rule_for(op: Any) -> Rule | None:
    """It takes the recorder, and then the operator's arguments."""
    namespace, _, name = (torch_private.operator_name(op) or "").partition("::")
    name, _, overload = name.partition(".")
    if namespace != "aten" or (name, overload) == ("view", "dtype"):
        return _RULES[name] if namespace == "prims" and name in _PRIMS else None
    if name in _MOVES:
        return vectors.moved(op)
    if name in _RULES or f"torch.{name}" not in vocabulary.FUNCTIONS or name == "heaviside":  # for a derivative
        return _RULES.get(name)
    return lambda recorder, *args, **kwargs: recorder.call(f"torch.{name}", args, kwargs)
