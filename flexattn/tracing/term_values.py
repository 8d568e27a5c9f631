"""Computes the terms that `terms` takes out of a mod, with PyTorch's operators and autograd."""

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx

from flexattn.errors import ModError, warn_once
from flexattn.runtime.spec import Extras
from flexattn.sparsity.offsets import Offsets
from flexattn.tracing import terms
from flexattn.tracing.program import Mods, Program, Step, references
from flexattn.tracing.replay import LiftedReplay, Replay, clamp_passes_gradient_at_bound
from flexattn.tracing.terms import Term
from flexattn.tracing.worker import in_clean_thread

Tensor = torch.Tensor

#: For each axis: how many values it takes from 0 on, and how many below 0
Reaches = dict[str, tuple[int, int]]


#: A step of a term makes at most this many elements at once.
_MOST_AT_ONCE = 2**26

#: Beyond this, a kernel that is slow to compile is better than a tensor for all pairs.
_MOST_PAIRS = 2**26

_QUADRATIC = (
    "a score_mod has more vector arithmetic at each pair than a kernel can take, so that is computed ahead for all "
    "pairs, in memory that grows with the square of the length; a term of one position or of q_idx - kv_idx would not"
)


def reaches_of(query: Tensor, key: Tensor, offsets: Offsets | None, extras: Extras, bottom_right: bool) -> Reaches:
    queries, keys = query.shape[2], extras.key_room(key)
    return {
        "b": (query.shape[0] if offsets is None else offsets.sequences, 0),
        "h": (query.shape[1], 0),
        "q": (keys, queries) if bottom_right else (queries, 0),
        "kv": (keys, 0),
        "distance": (keys, queries) if bottom_right else (queries, keys),
    }


def computed_ahead(mods: Mods, reaches: Reaches, is_packed: bool, device: torch.device) -> Mods:
    learned = tuple(capture.requires_grad and torch.is_grad_enabled() for capture in mods.captures)
    split = terms.split(mods.program, is_packed, learned)
    if any(len(term.positions) > 1 for term in split.terms) and sum(reaches["q"]) * reaches["kv"][0] > _MOST_PAIRS:
        split = terms.split(mods.program, is_packed, ())
    if split.too_large is not None:
        raise ModError(dict(mods.refusals or ()).get(split.too_large, "a mod reads too large a vector at each pair"))
    if not split.terms:
        return mods
    captures = list(mods.captures)
    for term in split.terms:
        if len(term.positions) > 1:
            warn_once(_QUADRATIC)
        evaluate = functools.partial(_evaluate, split.whole, term, mods.ints, mods.floats)
        captures.append(_tensor_of(term, evaluate, reaches, captures, device))
    origins = [*mods.origins, *captures[len(mods.captures) :]] if mods.origins else captures
    captures, origins = ([things[slot] for slot in split.slots] for things in (captures, origins))
    return Mods(split.rest, captures, mods.ints, mods.floats, origins)


def _tensor_of(
    term: Term, evaluate: Callable[..., Tensor], reaches: Reaches, captures: Sequence[Tensor], device: torch.device
) -> Tensor:
    places = [_places(*reaches[axis], device) for axis in term.slices + term.positions]
    if not places:
        return _Term.apply(evaluate, [_places(1, 0, device)], *captures)[0]
    columns = [column.flatten() for column in torch.meshgrid(*places, indexing="ij")]
    work = columns[0].shape[0] * term.width
    is_any_length = isinstance(work, torch.SymInt) and len(term.positions) < 2  # a count of parts would be a guard
    count = 1 if is_any_length else operator.index((work + _MOST_AT_ONCE - 1) // _MOST_AT_ONCE)
    parts = zip(*(column.tensor_split(count) if count > 1 else [column] for column in columns), strict=True)
    values = torch.cat([_Term.apply(evaluate, part, *captures) for part in parts])
    values = values.unflatten(0, [axis.shape[0] for axis in places])
    positions = range(len(term.slices), len(places))
    return values.movedim(tuple(positions), tuple(range(-len(positions), 0))).contiguous()


def _places(count: int, below: int, device: torch.device) -> Tensor:
    """Those below 0 come last, where a negative index finds them. `vmap` needs at least one."""
    places = torch.arange(torch.sym_max(count + below, 1), device=device)
    return torch.where(places >= count, places - (count + below), places) if below else places


class _Term(torch.autograd.Function):
    """At a position that no visible pair has, a term may be NaN, and 0 times that would spoil the weights' gradients.
    So the backward computes the term again, with a position that does have a gradient in each such place."""

    @staticmethod
    def forward(ctx: Any, evaluate: Callable[..., Tensor], columns: Sequence[Tensor], *captures: Tensor) -> Tensor:
        ctx.evaluate, ctx.columns = evaluate, columns
        ctx.save_for_backward(*captures)
        return evaluate(columns, captures)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_used = (gradient != 0).reshape(gradient.shape[0], -1).any(1)
        first = is_used.int().argmax(0, keepdim=True)
        columns = [torch.where(is_used, column, column[first]) for column in ctx.columns]
        needs = ctx.needs_input_grad[2:]
        captures = [tensor.detach().requires_grad_(need) for tensor, need in zip(ctx.saved_tensors, needs, strict=True)]
        with torch.enable_grad():
            values = ctx.evaluate(columns, captures)
        if not values.requires_grad:
            return (None,) * len(ctx.needs_input_grad)
        found = iter(torch.autograd.grad(values, [x for x in captures if x.requires_grad], gradient, allow_unused=True))
        gradients = [next(found) if need else None for need in needs]
        return None, None, *(None if x is None else torch.where(is_used.any(), x, 0) for x in gradients)


def _evaluate(
    whole: Program, term: Term, ints: Any, floats: Any, columns: Sequence[Tensor], captures: Sequence[Tensor]
) -> Tensor:
    clamp_passes, device = _clamp_passes(), columns[0].device

    def at_each(ints: Sequence[int], columns: Sequence[Tensor], captures: Sequence[Tensor]) -> Tensor:
        """A distance is a query's position beside key 0."""
        zero, axes = columns[0].new_zeros(()), ["q" if x == "distance" else x for x in term.slices + term.positions]

        def at(*place: Tensor) -> Tensor:
            given = dict(zip(axes, place, strict=False))
            parameters = [None, *(given.get(name, zero) for name in ("b", "h", "q", "kv"))]
            inputs = {"a": parameters, "i": ints, "f": floats, "w": captures}
            replay = _Batched(whole, inputs, lambda slot, entries: _read(captures[slot], entries), clamp_passes)
            replay.run(term.steps)
            return replay.results[term.steps[-1]]

        return torch.vmap(at)(*columns)

    function = _without_vmap(at_each, ints, columns, captures) if torch.compiler.is_exporting() else at_each
    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext():
        return function(list(ints), list(columns), list(captures))


def _without_vmap(function: Any, ints: Sequence[int], columns: Sequence[Tensor], captures: Sequence[Tensor]) -> Any:
    """Its plain operators. An exported program would keep `vmap` itself, which torch 2.11 cannot save.

    Tracing takes equal numbers for one symbol, so each symbolic one gets a value of its own.
    """
    fresh = itertools.count(2**21 + 1)
    number = lambda value: next(fresh) if isinstance(value, torch.SymInt) else value
    numbers, length = [*map(number, ints)], number(columns[0].shape[0])
    kinds = [([length], torch.int64)] * len(columns) + [([*map(number, x.shape)], x.dtype) for x in captures]
    device = columns[0].device

    def trace() -> torch.fx.GraphModule:
        tensors = [torch.empty(1, dtype=dtype, device=device)[0].expand(shape) for shape, dtype in kinds]
        return make_fx(function, tracing_mode="symbolic")(numbers, tensors[: len(columns)], tensors[len(columns) :])

    with disable_proxy_modes_tracing():  # that of `torch.export` holds in every thread
        return in_clean_thread(trace)


@functools.cache
def _clamp_passes() -> bool:
    return in_clean_thread(clamp_passes_gradient_at_bound)


class _Batched(LiftedReplay):
    def call(self, step: Step) -> Any:
        has_lifted = any(ref.kind == "w" for ref in references((*step.args, *step.kwargs.values())))
        return super().call(step) if has_lifted else Replay.call(self, step)

    def pick(self, vector: Tensor, index: Tensor) -> Tensor:
        return _read(vector, (index,))


def _read(tensor: Tensor, entries: tuple[Any, ...]) -> Tensor:
    """An index out of range wraps: the kernels find out if a visible pair has it.

    It is an `embedding`, whose backward is repeatable on every device, and quick where many positions share a row.
    """
    kept = [entry for entry in entries if isinstance(entry, (Tensor, slice))]
    tensor = tensor[tuple(slice(None) if isinstance(entry, Tensor) else entry for entry in entries)]
    indices = {dim: entry for dim, entry in enumerate(kept) if isinstance(entry, Tensor)}
    if not indices:
        return tensor
    row: Any = 0
    for dim, index in indices.items():
        row = row * tensor.shape[dim] + index.long() % tensor.shape[dim]
    rows = tensor.movedim(list(indices), list(range(len(indices)))).flatten(0, len(indices) - 1)
    return torch.embedding(rows.reshape(rows.shape[0], -1), row).reshape((*row.shape, *rows.shape[1:]))
