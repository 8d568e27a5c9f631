"""Reads out of range and integer divisions by 0: where there may be one, and IR that says at which pairs it is a fault.

A read is one at a visible pair. A `mask_mod`'s own is also a fault where it decides that the pair is hidden. A division
is one only where the mod's result depends on it.
"""

import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flexattn import torch_private
from flexattn.compiler.affine import Algebra
from flexattn.compiler.extent import Extent
from flexattn.compiler.ir import BOTH, COMPUTED, INTEGER_DIVISIONS, Builder, Node, ancestors, rewrite
from flexattn.compiler.ranges import NEVER_NEGATIVE, Ranges
from flexattn.runtime.symbols import compares_freely
from flexattn.tracing.program import Mods
from flexattn.tracing.worker import in_clean_thread

Shapes = Sequence[Sequence[int]]  # of the captures


class Access(NamedTuple):
    """One index of a `read`, that of a `within`, or a divisor."""

    node: Node
    dimension: int  # its place among the node's arguments
    root: Node  # the mod's result

    @property
    def is_divisor(self) -> bool:
        return self.node.op in INTEGER_DIVISIONS

    @property
    def place(self) -> Node:
        return self.node.args[self.dimension]

    @property
    def needs_score(self) -> bool:
        return bool(self.place.inputs & COMPUTED)

    def shape(self, shapes: Shapes) -> Sequence[int]:
        return shapes[self.node.detail] if self.node.op == "read" else (self.node.args[1].detail,)

    def is_safe(self, ranges: Ranges, shapes: Shapes) -> bool:
        if self.is_divisor:
            return not ranges.may_be_zero(self.place)
        (low, high), size = ranges[self.place], self.shape(shapes)[self.dimension]
        return -size <= low and high < size


@dataclasses.dataclass(frozen=True, eq=False)
class Faults:
    """Each node is a bool, or None where there is no such thing."""

    mask: Node | None
    of_mask: Node | None  # wherever the mask applies
    of_score: Node | None  # wherever the pair is visible
    outside: dict[Access, Node]  # where the index is out of range, or the divisor 0

    @property
    def divides(self) -> bool:
        return any(access.is_divisor for access in self.outside)

    @functools.cached_property
    def anywhere(self) -> Node | None:
        return _any(self.outside.values())

    @functools.cached_property
    def shows_on_borders(self) -> bool:
        """Whether an index that is outside in a tile is so in its first row or its first column."""
        algebra = Algebra()
        return all(node.axes != BOTH or algebra.is_diagonal(node) for node in self.outside.values())


def refuse(index: int, dimension: int, shape: Sequence[int]) -> NoReturn:
    raise IndexError(
        f"a mod reads index {index} in dimension {dimension} of a tensor of shape {tuple(shape)}, "
        "at a visible pair or to decide if a pair is visible; clamp it or hide the pair"
    )


def refuse_division() -> NoReturn:
    raise ZeroDivisionError(
        "a mod divides an integer by 0, at a visible pair or to decide if a pair is visible; "
        "guard it with `torch.where`, or hide the pair"
    )


@functools.lru_cache(maxsize=256)
def accesses(root: Node | None) -> tuple[Access, ...]:
    """Without the divisors that are 0 in no call."""
    if root is None:
        return ()
    found, ranges = [], Ranges(NEVER_NEGATIVE)
    for node in ancestors([root]):
        if node.op in INTEGER_DIVISIONS and ranges.may_be_zero(node.args[1]):
            found.append(Access(node, 1, root))
        count = {"read": len(node.args), "within": 1}.get(node.op, 0)
        found += [Access(node, dimension, root) for dimension in range(count)]
    return tuple(found)


def unproved(root: Node | None, mods: Mods, extent: Extent) -> tuple[Access, ...]:
    """Those that ranges do not show to be safe at every pair of the call."""
    if root is None or not accesses(root):
        return ()
    shapes = _shapes(mods)
    if _are_numbers(shapes, extent, mods.ints):
        return _unproved(root, shapes, extent, tuple(mods.ints))
    return tuple(access for access in accesses(root) if not _is_plainly_safe(access, shapes, extent, mods.ints))


def _shapes(mods: Mods) -> tuple[tuple[int, ...], ...]:
    return tuple(tuple(capture.shape) for capture in mods.captures)


def _are_numbers(shapes: Shapes, extent: Extent, ints: Sequence[int]) -> bool:
    return compares_freely(*itertools.chain(*shapes, extent, ints))


def _known(positions: dict[str, Any], shapes: Shapes, ints: Sequence[int]) -> Ranges:
    numbers: dict[Any, int] = dict(enumerate(ints))
    numbers |= {(slot, dimension): size for slot, shape in enumerate(shapes) for dimension, size in enumerate(shape)}
    return Ranges(positions | {key: (number, number) for key, number in numbers.items()})


def _unproved(root: Node, shapes: Shapes, extent: Extent, ints: Sequence[int]) -> tuple[Access, ...]:
    ranges = _known(extent.positions(), shapes, ints)
    return tuple(access for access in accesses(root) if not access.is_safe(ranges, shapes))


def _is_plainly_safe(access: Access, shapes: Shapes, extent: Extent, ints: Sequence[int]) -> bool:
    """For symbolic sizes. Each comparison becomes a guard, which an AOTInductor package would not test."""
    holds = statically_known_true if torch_private.compiling_a_package() else bool
    if access.is_divisor:
        number = (
            access.place.args[0] if access.place.op == "cast" and access.place.dtype == torch.int64 else access.place
        )
        return number.op == "int" and holds(ints[number.detail] != 0)
    if access.place.op != "parameter":
        return False
    (low, high), size = extent.positions()[access.place.detail], access.shape(shapes)[access.dimension]
    return holds(-size <= low) and holds(high < size)


def refuse_if_certain(faults: Faults, mods: Mods, extent: Extent) -> None:
    """Tries the call's corners, for a call whose only mask is the mod. A ragged batch has none that the host knows."""
    if not extent.packed and _are_numbers(shapes := _shapes(mods), extent, mods.ints):
        _try_corners(faults, shapes, extent, tuple(mods.ints))


def _try_corners(faults: Faults, shapes: Shapes, extent: Extent, ints: Sequence[int]) -> None:
    ends = extent.positions()
    roots = (faults.mask, faults.of_score, *faults.outside.values())
    read = {name for root in roots if root is not None for name in root.inputs}
    for corner in itertools.product(*(span if name in read else span[:1] for name, span in ends.items())):
        ranges = _known({name: (at, at) for name, at in zip(ends, corner, strict=True)}, shapes, ints)
        surely = lambda node, ranges=ranges: node is not None and ranges[node][0] == 1
        if surely(faults.of_mask) or (surely(faults.of_score) and (faults.mask is None or surely(faults.mask))):
            wrong = [access for access, outside in faults.outside.items() if surely(outside)]
            access = min(wrong, key=lambda access: access.is_divisor)  # a read out of range gives 0
            if access.is_divisor:
                refuse_division()
            refuse(ranges[access.place][0], access.dimension, access.shape(shapes))


@functools.lru_cache(maxsize=256)
def faults(mask: Node | None, of_mask: tuple[Access, ...], of_score: tuple[Access, ...]) -> Faults:
    """Of these accesses of the mask's, and of the score's."""
    return in_clean_thread(lambda: _faults(mask, of_mask, of_score))


def _faults(mask: Node | None, of_mask: tuple[Access, ...], of_score: tuple[Access, ...]) -> Faults:
    copies = rewrite([mask, *(access.root if access.is_divisor else access.node for access in of_score)], {}, Builder())
    outside = {access: _outside(copies[access.node], access.dimension) for access in (*of_mask, *of_score)}
    sources = lambda chosen: [(copies[access.node], outside[access]) for access in chosen]
    reads = lambda chosen: _any(outside[access] for access in chosen if not access.is_divisor)
    own_mask, mask_fault, score_faults = mask and copies[mask], None, [reads(of_score)]
    if own_mask is not None and of_mask:
        any_outside = reads(of_mask)
        mask_fault = _any([any_outside and own_mask & any_outside, _dependence(own_mask, sources(of_mask))])
    for by_score in (False, True):
        if divisors := [access for access in of_score if access.is_divisor and access.needs_score == by_score]:
            score_faults.append(_dependence(copies[divisors[0].root], sources(divisors), by_score))
    return Faults(own_mask, mask_fault, _any(score_faults), outside)


def _outside(node: Node, dimension: int) -> Node:
    index = node.args[dimension]
    if node.op in INTEGER_DIVISIONS:
        return index.eq(0)
    size = node.builder.node("size", (), index.dtype, (node.detail, dimension)) if node.op == "read" else node.args[1]
    return (index < -size) | (index >= size)


def _dependence(root: Node, sources: Sequence[tuple[Node, Node]], by_score: bool = False) -> Node | None:
    """Where the root depends on a value that does not exist. Each source is a node, and where it has none.

    A guard that needs the score counts only `by_score`, since the check must otherwise run without it.
    """
    unknown: dict[Node, Node | None] = {}
    can_guard = lambda node: by_score or not node.inputs & COMPUTED
    for node in ancestors([root]):
        of_args = [unknown[arg] for arg in node.args]
        if any(of_args) and node.op == "where" and can_guard(node.args[0]):
            true, false = (part or node.builder.constant(False, torch.bool) for part in of_args[1:])
            of_args = [of_args[0], node.args[0].where(true, false)]
        elif any(of_args) and (node.op in ("and", "mul") or (node.op == "or" and node.dtype == torch.bool)):
            # One operand that is known can settle these.
            undecided = [~arg if node.op == "or" else arg.to(torch.bool) for arg in node.args]
            of_args = [
                own & _any([of_args[1 - n], undecided[1 - n]]) if own and can_guard(node.args[1 - n]) else own
                for n, own in enumerate(of_args)
            ]
        unknown[node] = _any([*of_args, *(missing for source, missing in sources if source is node)])
    return unknown[root]


def _any(conditions: Iterable[Node | None]) -> Node | None:
    given = list(dict.fromkeys(filter(None, conditions)))
    return functools.reduce(operator.or_, given) if given else None
