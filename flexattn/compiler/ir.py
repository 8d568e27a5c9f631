"""The scalar IR: what a mod computes for one (query, key) pair. Equal expressions are one node."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

COMPARISONS = ("eq", "ne", "lt", "le")
INTEGER_DIVISIONS = ("quotient", "residue")

Axes = frozenset[str]
UNIFORM: Axes = frozenset()
BOTH: Axes = frozenset({"q", "kv"})

#: The parameters that come from the matrix products. `product` is the score before it is scaled.
COMPUTED = frozenset({"score", "product", "grad", "score_tangent", "product_tangent", "tangent_grad"})


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """`op` is a key of `op_table.OPS`, or one of: parameter, constant, int, float, read, size, table, cast.

    `detail` is the parameter's name, the constant's value, the slot of the lifted number or the capture, for a size
    that slot and the dimension, or the table's number. A parameter such as `q_low` varies along the axis in its name.
    """

    builder: Builder
    op: str
    args: tuple[Node, ...]
    dtype: torch.dtype
    detail: Any
    inputs: frozenset[str]  # the parameters it depends on
    serial: int  # above that of each of its arguments

    @functools.cached_property
    def axes(self) -> Axes:
        """Along which of a tile's axes it varies."""
        return BOTH if self.inputs & COMPUTED else BOTH & {name.partition("_")[0] for name in self.inputs}

    def with_args(self, args: Iterable[Node]) -> Node:
        return self.builder.node(self.op, tuple(args), self.dtype, self.detail)

    def like(self, other: Any) -> Node:
        return other if isinstance(other, Node) else self.builder.constant(other, self.dtype)

    def apply(self, op: str, *others: Any) -> Node:
        args = (self, *map(self.like, others))
        assert all(arg.dtype == self.dtype for arg in args), f"{op} of mixed dtypes"
        return self.builder.node(op, args, torch.bool if op in COMPARISONS else self.dtype)

    def to(self, dtype: torch.dtype) -> Node:
        if dtype == self.dtype:
            return self
        if self.op == "constant":
            return self.builder.constant(self.detail, dtype)
        if self.op == "float" and dtype == torch.float32:
            return self.builder.node("float", (), dtype, self.detail)
        if dtype == torch.bool:
            return self.ne(0)
        if torch.float32 not in (self.dtype, dtype) and {self.dtype, dtype} & {torch.float16, torch.bfloat16}:
            return self.to(torch.float32).to(dtype)
        return self.builder.node("cast", (self,), dtype)

    def where(self, if_true: Any, if_false: Any) -> Node:
        typed = if_true if isinstance(if_true, Node) else if_false
        if self.op == "constant":
            return typed.like(if_true if self.detail else if_false)
        return self.builder.node("where", (self, typed.like(if_true), typed.like(if_false)), typed.dtype)

    def eq(self, other: Any) -> Node:
        return self.apply("eq", other)

    def ne(self, other: Any) -> Node:
        return self.apply("ne", other)

    def __lt__(self, other: Any) -> Node:
        return self.apply("lt", other)

    def __le__(self, other: Any) -> Node:
        return self.apply("le", other)

    def __gt__(self, other: Any) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Any) -> Node:
        return self.like(other) <= self

    def __add__(self, other: Any) -> Node:
        return self.apply("add", other)

    def __sub__(self, other: Any) -> Node:
        return self.apply("sub", other)

    def __mul__(self, other: Any) -> Node:
        other = self.like(other)
        return self if other.op == "constant" and other.detail == 1 else self.apply("mul", other)

    def lesser(self, other: Any) -> Node:
        """For numbers that are not NaN."""
        return (self < other).where(self, other)

    def greater(self, other: Any) -> Node:
        return (self > other).where(self, other)

    def __truediv__(self, other: Any) -> Node:
        return self.apply("div", other)

    def __rtruediv__(self, other: Any) -> Node:
        return self.like(other) / self

    def __and__(self, other: Any) -> Node:
        return self.apply("and", other)

    def __or__(self, other: Any) -> Node:
        return self.apply("or", other)

    def __xor__(self, other: Any) -> Node:
        return self.apply("xor", other)

    def __invert__(self) -> Node:
        return self ^ (True if self.dtype == torch.bool else -1)

    def __neg__(self) -> Node:
        return self * -1


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._known: dict[Any, Node] = {}

    def node(self, op: str, args: tuple[Node, ...], dtype: torch.dtype, detail: Any = None) -> Node:
        key = (op, args, dtype, repr(detail))
        if key not in self._known:
            inputs = frozenset([detail] if op == "parameter" else ()).union(*(arg.inputs for arg in args))
            self._known[key] = Node(self, op, args, dtype, detail, inputs, len(self.nodes))
            self.nodes.append(self._known[key])
        return self._known[key]

    def parameter(self, name: str, dtype: torch.dtype = torch.int32) -> Node:
        return self.node("parameter", (), dtype, name)

    def constant(self, value: Any, dtype: torch.dtype) -> Node:
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
        return self.node("constant", (), dtype, exact.to(dtype).item())


@dataclasses.dataclass(frozen=True)
class ReadGradient:
    """`value` is to be added to the gradient of capture `slot` at `indices`."""

    slot: int
    indices: tuple[Node, ...]
    value: Node


@dataclasses.dataclass(frozen=True, eq=False)
class LoweredMods:
    """`score` and `score_gradient` are None where they would be the identity, and `mask` where it is absent."""

    score: Node | None
    mask: Node | None
    score_gradient: Node | None
    read_gradients: tuple[ReadGradient, ...]
    linear: bool  # the gradients are linear in the incoming one, which only a custom backward can break
    tangent: Node | None = None  # these two are as `graphs.Graph` describes them
    tangent_gradient: Node | None = None

    @functools.cached_property
    def mask_reads_tensors(self) -> bool:
        return any(node.op == "read" for node in ancestors([self.mask]))

    @functools.cached_property
    def reads_by_score(self) -> bool:
        """Whether the index of some read depends on the score."""
        nodes = ancestors([self.score, self.mask, self.score_gradient])
        return any(node.op == "read" and node.inputs & COMPUTED for node in nodes)


def ancestors(roots: Iterable[Node | None], stop: Callable[[Node], object] = lambda node: False) -> list[Node]:
    """The roots and all that they are computed from, arguments first. The walk goes no further where `stop` says."""
    seen: set[Node] = set()
    pending = [root for root in roots if root is not None]
    while pending:
        node = pending.pop()
        if node not in seen:
            seen.add(node)
            pending.extend(() if stop(node) else node.args)
    return sorted(seen, key=lambda node: node.serial)


def frontier(roots: Iterable[Node | None], wanted: Callable[[Node], object]) -> list[Node]:
    """The `wanted` nodes that can be reached from the roots without passing through another."""
    return [node for node in ancestors(roots, wanted) if wanted(node)]


def rewrite(
    roots: Sequence[Node | None],
    replacements: Mapping[Node, Node],
    builder: Builder,
    finish: Callable[[Node], Node] = lambda node: node,
) -> dict[Node, Node]:
    """Each node's counterpart in `builder`: its replacement, or what `finish` makes of a copy.

    Source is written in the order of the serial numbers. So a pass starts with a builder of its own, and its text,
    which is the kernel cache's key, does not depend on which other passes have run.
    """
    copies = dict(replacements)
    for node in ancestors(roots, replacements.__contains__):
        if node not in copies:
            args = tuple(copies[arg] for arg in node.args)
            copies[node] = finish(builder.node(node.op, args, node.dtype, node.detail))
    return copies
