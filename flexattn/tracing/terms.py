"""Takes out of a `score_mod` its vector arithmetic on one position, or on the distance, such as an MLP of `q - kv`.

A kernel would unroll that, and sum a gradient for each weight at each pair. PyTorch instead computes such a term ahead,
once for each position, and the program that is left reads it as one more captured tensor. A term of both
positions goes the same way only if no kernel could take it, since its tensor grows with the square of the length.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from flexattn.tracing import program, validation, vocabulary
from flexattn.tracing.program import COTANGENT, CUSTOM_GRADIENT, MAX_VECTOR, PICK, READ, Program, Ref, Step, references

POSITIONS = frozenset({"q", "kv", "distance"})
_PARAMETERS = {name: Ref("a", place) for place, name in enumerate(("score", "b", "h", "q", "kv"))}

#: A reduction of fewer elements is left to the kernel.
_LEAST_REDUCED = 8

#: With a learned matrix of this size at each pair, a backward kernel takes minutes to compile.
_LEAST_LEARNED = 32

_PRODUCTS = frozenset("linear matmul __matmul__".split())
_SELECTIONS = frozenset("getitem select unbind split chunk".split())
_SIGNS = {"add": (1, 1), "sub": (1, -1), "subtract": (1, -1), "rsub": (-1, 1), "neg": (-1,), "negative": (-1,)}
_SAME_NUMBER = frozenset("to type type_as int long float double clone unsqueeze reshape view getitem".split())
_DIVISIONS = vocabulary.FLOOR_DIVISIONS | frozenset("div divide remainder mod fmod __mod__ __rmod__".split())
_EXACT_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)

#: Where a function takes a tensor of which only the shape or the dtype counts
_LIKE = {
    **dict.fromkeys("zeros_like ones_like full_like new_zeros new_ones new_full".split(), 0),
    **dict.fromkeys("to type_as view_as expand_as".split(), 1),
}


class Term(NamedTuple):
    program: str  # its `score` is the term's value, which may be a vector
    slots: tuple[int, ...]  # the captures that it reads
    slices: tuple[str, ...]  # its tensor's first dimensions, of b and h. The value's own follow,
    positions: tuple[str, ...]  # and then these: one position, or q and kv
    width: int  # the most elements that a step has at one place


class Split(NamedTuple):
    """The slots count the mods' own captures, and then one for each term."""

    terms: tuple[Term, ...]
    rest: str  # the program for the kernels
    slots: tuple[int, ...]  # the captures that it reads
    too_large: int | None  # the first of the mods' steps that is left to the kernels, and is too large for them


@dataclasses.dataclass(frozen=True)
class _Known:
    axes: frozenset[str]  # what it depends on
    slope: tuple[int, int] | None = None  # if it is a sum of multiples of q and of kv, and of what depends on neither
    is_learned: bool = False  # it comes from a tensor that needs a gradient
    is_term: bool = False
    divides: bool = False  # it comes from a division of integers by a tensor


@functools.lru_cache(maxsize=256)
def split(text: str, is_packed: bool, learned: tuple[bool, ...]) -> Split:
    return _Splitter(program.parse(text), is_packed, learned).run()


class _Splitter:
    def __init__(self, source: Program, is_packed: bool, learned: Sequence[bool]) -> None:
        self.source, self.is_packed, self.learned = source, is_packed, {slot for slot, x in enumerate(learned) if x}
        self.types = validation.Types(source, program.MAX_TERM)
        self.steps: list[Step] = []
        self.origins: list[int] = []  # for each of those, the source's step that it is for
        self.known = {ref: _Known(frozenset({name})) for name, ref in _PARAMETERS.items()}
        for name, slope in (("q", (1, 0)), ("kv", (0, 1))):
            self.known[_PARAMETERS[name]] = _Known(frozenset({name}), slope)
        self.copies: list[Ref] = []
        self.terms: list[Term] = []
        self.places: dict[Ref, tuple[int, tuple[Ref, ...]]] = {}  # each term's slot, and the indices to read it at

    def run(self) -> Split:
        in_mask = set(self.source.steps_behind([self.source.mask]))  # a mask is stored and built without a call
        for index, step in enumerate(self.source.steps):
            step = with_refs(step, self.copy_of)
            self.copies.append(self.add(step) if index in in_mask else self.place(self.without_likes(step)))
        score, mask = (ref and self.in_kernel(self.copy_of(ref)) for ref in (self.source.score, self.source.mask))
        whole = dataclasses.replace(self.types.program, steps=tuple(self.steps), score=score, mask=mask)
        kept = program.steps_behind(self.steps, [score, mask], with_backwards=True)
        large = (self.origins[index] for index in kept if _size(self.types.results[index]) > MAX_VECTOR)
        return Split(tuple(self.terms), *_only(whole, kept), next(large, None))

    def copy_of(self, ref: Ref) -> Ref:
        return self.copies[ref.index] if ref.kind == "v" else ref

    def add(self, step: Step, may_be_term: bool = False) -> Ref:
        self.types.results.append(self.types.of_step(step))
        self.steps.append(step)
        self.origins.append(len(self.copies))
        ref = Ref("v", len(self.steps) - 1)
        self.known[ref] = dataclasses.replace(self.dependence(step), is_term=may_be_term)
        return ref

    def call(self, function: str, dtype: torch.dtype, *args: Any) -> Ref:
        return self.add(Step(function, args, {}, dtype))

    def without_likes(self, step: Step) -> Step:
        place = _LIKE.get(vocabulary.short_name(step.function), len(step.args))
        if place >= len(step.args) or not isinstance(like := step.args[place], Ref) or like.kind not in "av":
            return step
        dtype, shape = self.types.of(like)
        zeros = self.add(Step("Tensor.new_zeros", (_PARAMETERS["b"], shape), {"dtype": dtype}, dtype))
        self.known[zeros] = _Known(frozenset())
        return dataclasses.replace(step, args=(*step.args[:place], zeros, *step.args[place + 1 :]))

    def place(self, step: Step) -> Ref:
        """A term grows while it depends on no more than it did, or is still a vector."""
        inputs, axes = _inputs(step), self.dependence(step).axes
        terms = [ref for ref in inputs if self.known[ref].is_term]
        if step.function == PICK and step.args[0] in terms:
            return self.read(step.args[0], self.in_kernel(step.args[1]))
        is_pair = len(axes & POSITIONS) > 1
        fits = "score" not in axes and step.function not in (READ, PICK)
        fits &= not (self.is_packed and len(axes & {"b", *POSITIONS}) > 1)  # each sequence would take all tokens' room
        terms = [ref for ref in terms if (len(self.known[ref].axes & POSITIONS) > 1) == is_pair]
        grows = any(self.known[ref].axes == axes or _size(self.types.of(ref)) > 1 for ref in terms)
        if fits and (grows or self.is_heavy(step, inputs, is_pair)):
            return self.add(step, may_be_term=True)
        return self.add(with_refs(step, self.in_kernel))

    def is_heavy(self, step: Step, inputs: Sequence[Ref], is_pair: bool) -> bool:
        name, size = vocabulary.short_name(step.function), _size(self.types.of_step(step))
        largest = max(_size(self.types.of(ref)) for ref in inputs)
        if max(size, largest) > MAX_VECTOR:
            return True
        if is_pair:
            weights = (ref for ref in inputs if self.known[ref].is_learned and not self.known[ref].axes & POSITIONS)
            return name in _PRODUCTS and any(_size(self.types.of(ref)) >= _LEAST_LEARNED for ref in weights)
        return name in _PRODUCTS or (largest >= _LEAST_REDUCED and size < largest and name not in _SELECTIONS)

    def dependence(self, step: Step) -> _Known:
        if step.function in (COTANGENT, CUSTOM_GRADIENT):
            return _Known(frozenset({"score"}))
        axes = frozenset().union(*(self.known[ref].axes for ref in _inputs(step)))
        slope = self.slope(step) if axes & POSITIONS else None
        if slope and slope[0] == -slope[1]:
            axes = axes - POSITIONS | {"distance"}
        elif len(axes & POSITIONS) > 1:
            axes = axes - POSITIONS | {"q", "kv"}
        is_learned = (
            step.args[0] in self.learned
            if step.function == READ
            else any(self.known[ref].is_learned for ref in _inputs(step))
        )
        divides = divisor_of(step) in _inputs(step) or any(self.known[ref].divides for ref in _inputs(step))
        return _Known(axes, None if step.dtype == torch.bool else slope, is_learned, divides=divides)

    def slope(self, step: Step) -> tuple[int, int] | None:
        name = vocabulary.short_name(step.function)
        signs = (1,) if name in _SAME_NUMBER else _SIGNS.get(name, ())
        if name in vocabulary.COMPARISONS:  # which goes by the difference
            signs = (1, -1)
        elif step.dtype not in _EXACT_DTYPES or "alpha" in step.kwargs:
            return None
        if not signs or (name not in _SAME_NUMBER and len(signs) != len(step.args)):  # a third would be a factor
            return None
        q = kv = 0
        for sign, arg in zip(signs, step.args, strict=False):
            known = self.known.get(arg, _Known(frozenset()))
            if known.slope:
                q, kv = q + sign * known.slope[0], kv + sign * known.slope[1]
            elif known.axes & POSITIONS or _is_float(self.types.of(arg)):  # a float would round by the position
                return None
        return q, kv

    def in_kernel(self, ref: Ref) -> Ref:
        return self.read(ref) if ref in self.known and self.known[ref].is_term else ref

    def read(self, ref: Ref, *chosen: Ref) -> Ref:
        """The term's value from its tensor, or one element of that."""
        dtype, shape = self.types.of(ref)
        if ref not in self.places:
            steps, axes = tuple(program.steps_behind(self.steps, [ref])), self.known[ref].axes
            widths = (_size(self.types.results[index]) for index in steps if self.known[Ref("v", index)].axes)
            alone = dataclasses.replace(self.types.program, steps=tuple(self.steps), score=ref, mask=None)
            term = Term(
                *_only(alone, steps),
                tuple(sorted(axes - POSITIONS)),
                tuple(sorted(axes & POSITIONS, reverse=True)),
                max(widths, default=1),
            )
            captures = (*self.types.program.captures, (dtype, len(axes) + len(shape)))
            self.types.program = dataclasses.replace(self.types.program, captures=captures)
            self.terms.append(term)
            self.places[ref] = len(captures) - 1, self.indices(term, steps)
        slot, indices = self.places[ref]
        slices = len(self.known[ref].axes - POSITIONS)
        own = (*chosen, *(slice(0, size, 1) for size in shape[len(chosen) :]))
        return self.call(READ, dtype, slot, (*indices[:slices], *own, *indices[slices:]))

    def indices(self, term: Term, steps: Sequence[int]) -> tuple[Ref, ...]:
        """The last one also computes what may fail in the term, and adds 0 for each, so that it stays an error."""
        q, kv = _PARAMETERS["q"], _PARAMETERS["kv"]
        indices = [
            _PARAMETERS.get(axis) or self.call("operator.sub", torch.int64, q, kv)
            for axis in term.slices + term.positions
        ]
        for value in (value for index in steps if indices for value in self.may_fail(index)):
            element = self.call("Tensor.any", torch.bool, value)
            nothing = self.call("operator.xor", torch.bool, element, element)
            indices[-1] = self.call("operator.add", torch.int64, indices[-1], nothing)
        return tuple(indices)

    def may_fail(self, index: int) -> Iterator[Ref]:
        """Values for the kernel, which read out of range or divide by 0 where this step of a term does."""
        step = self.steps[index]
        if step.function in (READ, PICK) and self.dependence(step).axes:
            if step.function == READ:
                first = (slice(x.start, x.start + 1, 1) if isinstance(x, slice) else x for x in step.args[1])
                step = dataclasses.replace(step, args=(step.args[0], tuple(first)))
            yield self.add(step)
        elif self.known[Ref("v", index)].is_term:
            yield from (ref for ref in _inputs(step) if self.known[ref].divides and not self.known[ref].is_term)
            if (divisor := divisor_of(step)) in _inputs(step):
                is_safe = self.in_kernel(self.place(Step("Tensor.all", (divisor,), {}, torch.bool)))
                one = self.call("Tensor.long", torch.int64, is_safe)
                yield self.call("operator.floordiv", torch.int64, one, one)


def divisor_of(step: Step) -> Any:
    """None unless the step divides integers."""
    name = vocabulary.short_name(step.function)
    if name not in _DIVISIONS or step.dtype is None or step.dtype.is_floating_point:
        return None
    return step.kwargs["other"] if "other" in step.kwargs else step.args[not name.startswith("__r")]


def _is_float(found: Any) -> bool:
    return found.dtype.is_floating_point if hasattr(found, "dtype") else isinstance(found, float)


def _size(found: Any) -> int:
    """Of a step's result, or of the largest among them."""
    return math.prod(found.shape) if hasattr(found, "shape") else max(map(_size, found))


def _inputs(step: Step) -> list[Ref]:
    return [ref for ref in references((*step.args, *step.kwargs.values())) if ref.kind in "av"]


def with_refs(step: Step, replace: Any) -> Step:
    def each(argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple(map(each, argument))
        return replace(argument) if isinstance(argument, Ref) else argument

    return Step(step.function, each(step.args), {name: each(x) for name, x in step.kwargs.items()}, step.dtype)


def _only(whole: Program, kept: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """The text of these steps, and the slots of the captures that it has."""
    places = {index: place for place, index in enumerate(kept)}
    slots: dict[int, int] = {}

    def slot(old: int) -> int:
        return slots.setdefault(old, len(slots))

    def renumbered(ref: Ref) -> Ref:
        if ref.kind == "w":
            return Ref("w", slot(ref.index))
        return Ref("v", places[ref.index]) if ref.kind == "v" else ref

    steps = [with_refs(whole.steps[index], renumbered) for index in kept]
    steps = [dataclasses.replace(x, args=(slot(x.args[0]), x.args[1])) if x.function == READ else x for x in steps]
    score, mask = (ref and renumbered(ref) for ref in (whole.score, whole.mask))
    captures = tuple(whole.captures[old] for old in slots)
    rest = dataclasses.replace(whole, captures=captures, steps=tuple(steps), score=score, mask=mask)
    return program.text_of(rest), tuple(slots)
