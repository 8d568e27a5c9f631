"""Computes the terms that `terms` takes out of a mod, with PyTorch's operators and autograd."""

import contextlib
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.compiler import bounds
from flexattn.errors import ModError, warn_once
from flexattn.runtime.spec import MODS_SCHEMA, Extras
from flexattn.sparsity.classification import flat_mods, nested_mods
from flexattn.sparsity.offsets import Offsets
from flexattn.tracing import terms
from flexattn.tracing.program import Mods, Program, Step, parse, references
from flexattn.tracing.replay import LiftedReplay, Replay, clamp_passes_gradient_at_bound
from flexattn.tracing.term_derivatives import TermFunction
from flexattn.tracing.terms import Term
from flexattn.tracing.validation import checked_program
from flexattn.tracing.worker import in_clean_thread

Tensor = torch.Tensor

#: For each axis: how many values it takes from 0 on, and how many below 0
Reaches = dict[str, tuple[int, int]]


#: A step of a term makes at most this many elements at once.
_MOST_AT_ONCE = 2**26

#: For `batch_invariant`, so many places are computed at once. PyTorch's operators round by their operands' shapes.
_FIXED_PART = 1024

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


def computed_ahead(mods: Mods, reaches: Reaches, is_packed: bool, device: torch.device, invariant: bool) -> Mods:
    learned = tuple(capture.requires_grad and torch.is_grad_enabled() for capture in mods.captures)
    if invariant:  # the same steps must be left to the kernels in training and in serving
        is_packed, learned = True, ()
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
        own = Mods(term.program, [captures[slot] for slot in term.slots], mods.ints, mods.floats)
        captures.append(_tensor_of(term, own, reaches, device, invariant))
    origins = [*mods.origins, *captures[len(mods.captures) :]] if mods.origins else captures
    captures, origins = ([things[slot] for slot in split.slots] for things in (captures, origins))
    return Mods(split.rest, captures, mods.ints, mods.floats, origins)


def _tensor_of(term: Term, mods: Mods, reaches: Reaches, device: torch.device, invariant: bool) -> Tensor:
    """A distance is a query's position beside key 0."""
    axes = " ".join("q" if axis == "distance" else axis for axis in term.slices + term.positions)
    function = _OPERATOR if torch.compiler.is_exporting() else _values
    values_at = lambda columns: function(list(columns), axes, *flat_mods(mods))
    places = [_places(*reaches[axis], device) for axis in term.slices + term.positions]
    if not places:
        return values_at([_places(1, 0, device)])[0]
    if invariant and term.positions:  # a position keeps its place within a part, whatever the lengths
        above, below = (-(-count // _FIXED_PART) * _FIXED_PART for count in reaches[term.positions[-1]])
        places[-1] = _places(above, below, device)
    columns = [column.flatten() for column in torch.meshgrid(*places, indexing="ij")]
    count = _count_parts(term, columns[0].shape[0], places[-1].shape[0], invariant)
    parts = zip(*(column.tensor_split(count) if count > 1 else [column] for column in columns), strict=True)
    values = torch.cat([values_at(part) for part in parts])
    values = values.unflatten(0, [axis.shape[0] for axis in places])
    positions = range(len(term.slices), len(places))
    return values.movedim(tuple(positions), tuple(range(-len(positions), 0))).contiguous()


def _count_parts(term: Term, places: int, innermost: int, invariant: bool) -> int:
    if invariant:
        return operator.index(-(-places // (_FIXED_PART if term.positions else innermost if "h" in term.slices else 1)))
    work = places * term.width
    is_any_length = isinstance(work, torch.SymInt) and len(term.positions) < 2  # a count of parts would be a guard
    return 1 if is_any_length else operator.index((work + _MOST_AT_ONCE - 1) // _MOST_AT_ONCE)


def _places(count: int, below: int, device: torch.device) -> Tensor:
    """Those below 0 come last, where a negative index finds them. `vmap` needs at least one."""
    places = torch.arange(torch.sym_max(count + below, 1), device=device)
    return torch.where(places >= count, places - (count + below), places) if below else places


def _values(
    columns: list[Tensor], axes: str, captures: list[Tensor], ints: list[int], floats: list[float], text: str
) -> Tensor:
    """At each place in the `columns`, of which there is one for each word in `axes`."""
    evaluate = functools.partial(_evaluate, parse(text), axes.split(), ints, floats)
    return TermFunction.apply(evaluate, torch.stack(columns), *captures)


def _stored_values(columns: list[Tensor], axes: str, *flat: Any) -> Tensor:
    mods = nested_mods(*flat)
    checked_program(mods.program, is_term=True)
    mods.check_operands()
    with torch_private.with_vmap_allowed():
        return _values(columns, axes, *flat)


# An exported program keeps no `autograd.Function`, but keeps this operator. A compiler sees its plain operators.
# Its schema is stored, as those of `runtime.ops` are.
_library = torch.library.Library("flexattn", "FRAGMENT")
_library.define(f"term(Tensor[] columns, str axes, {MODS_SCHEMA}) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):  # `torch.func` too sees the plain ones
    _library.impl("term", torch_private.outside_dynamo(_stored_values), key)
_OPERATOR = torch.ops.flexattn.term.default


def _evaluate(
    term: Program, axes: Sequence[str], ints: Any, floats: Any, places: Tensor, captures: Sequence[Tensor]
) -> Tensor:
    clamp_passes, device, zero = _clamp_passes(), places.device, places.new_zeros(())

    def at(*place: Tensor) -> Tensor:
        given = dict(zip(axes, place, strict=False))
        parameters = [None, *(given.get(name, zero) for name in ("b", "h", "q", "kv"))]
        inputs = {"a": parameters, "i": ints, "f": floats, "w": captures}
        replay = _Batched(term, inputs, lambda slot, entries: _read(captures[slot], entries), clamp_passes)
        replay.run(range(len(term.steps)))
        return replay.value(term.score)

    is_cast = device.type != "meta" and torch.is_autocast_enabled(device.type)
    with torch.autocast(device.type, enabled=False) if is_cast else contextlib.nullcontext():
        return torch.vmap(at)(*places.unbind())


@functools.cache
def _clamp_passes() -> bool:
    return in_clean_thread(clamp_passes_gradient_at_bound)


class _Batched(LiftedReplay):
    def call(self, step: Step) -> Any:
        if (divisor := terms.divisor_of(step)) is not None:
            step = self._with_safe_divisor(step, divisor)
        has_lifted = any(ref.kind == "w" for ref in references((*step.args, *step.kwargs.values())))
        return super().call(step) if has_lifted else Replay.call(self, step)

    def _with_safe_divisor(self, step: Step, divisor: Any) -> Step:
        """0 becomes 1: the kernels find out if a visible pair has it."""
        if isinstance(value := self.value(divisor), Tensor):
            return terms.with_refs(step, lambda ref: value.masked_fill(value == 0, 1) if ref == divisor else ref)
        if value == 0:
            bounds.refuse_division()
        return step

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
