"""Computes the terms that `terms` takes out of a mod, with PyTorch's operators and autograd."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn.errors import ModError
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


def reaches_of(query: Tensor, key: Tensor, offsets: Offsets | None, extras: Extras, bottom_right: bool) -> Reaches:
    queries, keys = query.shape[2], key.shape[2] * (1 if extras.page_table is None else extras.page_table.shape[1])
    return {
        "b": (query.shape[0] if offsets is None else offsets.sequences, 0),
        "h": (query.shape[1], 0),
        "q": (keys, queries) if bottom_right else (queries, 0),
        "kv": (keys, 0),
        "distance": (keys, queries) if bottom_right else (queries, keys),
    }


def computed_ahead(mods: Mods, reaches: Reaches, is_packed: bool, device: torch.device) -> Mods:
    split = terms.split(mods.program, is_packed)
    if split.too_large is not None:
        raise ModError(dict(mods.refusals or ()).get(split.too_large, "a mod reads too large a vector at each pair"))
    if not split.terms:
        return mods
    captures = list(mods.captures)
    for term in split.terms:
        places = [_places(*reaches[axis], device) for axis in term.axes] or [torch.arange(1, device=device)]
        columns = [column.flatten() for column in torch.meshgrid(*places, indexing="ij")]
        evaluate = functools.partial(_evaluate, split.whole, term, mods.ints, mods.floats)
        values = _Term.apply(evaluate, columns, *captures)
        captures.append(values.unflatten(0, [axis.shape[0] for axis in places]) if term.axes else values[0])
    origins = [*mods.origins, *captures[len(mods.captures) :]] if mods.origins else captures
    kept = ([things[slot] for slot in split.slots] for things in (captures, origins))
    return Mods(split.rest, next(kept), mods.ints, mods.floats, next(kept))


def _places(count: int, below: int, device: torch.device) -> Tensor:
    """Those below 0 come last, where a negative index finds them. There is one too many, since `vmap` needs one."""
    places = torch.arange(count + 1 + below, device=device)
    return torch.where(places > count, places - (count + 1 + below), places) if below else places


class _Term(torch.autograd.Function):
    """At a position that no visible pair has, a term may be NaN, and 0 times that would spoil the weights' gradients.
    So the backward computes the term again, with a position that does have a gradient in each such place."""

    @staticmethod
    def forward(ctx: Any, evaluate: Callable[..., Tensor], columns: Sequence[Tensor], *captures: Tensor) -> Tensor:
        ctx.evaluate, ctx.columns = evaluate, columns
        ctx.save_for_backward(*captures)
        return evaluate(columns, captures).contiguous()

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
    """A distance is a query's position beside key 0."""
    zero = columns[0].new_zeros(())

    def at(*place: Tensor) -> Tensor:
        given = {"q" if axis == "distance" else axis: x for axis, x in zip(term.axes, place, strict=False)}
        parameters = [None, *(given.get(name, zero) for name in ("b", "h", "q", "kv"))]
        inputs = {"a": parameters, "i": ints, "f": floats, "w": captures}
        replay = _Batched(whole, inputs, lambda slot, entries: _read(captures[slot], entries), _clamp_passes())
        replay.run(term.steps)
        return replay.results[term.steps[-1]]

    with torch.autocast(zero.device.type if not zero.is_meta else "cpu", enabled=False):
        return torch.vmap(at)(*columns)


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
