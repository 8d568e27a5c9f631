"""Integer terms as linear forms in the positions: which depend on `q - kv` alone, and which masks are a range."""

import functools
import operator
from collections.abc import Iterator
from typing import NamedTuple

import sympy
import torch

from flexattn.compiler import ranges
from flexattn.compiler.ir import BOTH, COMPARISONS, COMPUTED, Node, ancestors

#: Up to this length, positions leave room in int32 for what is done here. Beyond it nothing is.
LONGEST = 2**26

#: No position, no tile's overhang and no difference of two positions reaches this.
REACH = 2 * LONGEST

#: An int64 is clamped to this before it is added to anything. The other terms are far smaller, so the outcome stands.
_HUGE = 2**50


class Form(NamedTuple):
    """`q * q_idx + kv * kv_idx + constant`, plus multiples of terms that are not taken apart."""

    q: int
    kv: int
    constant: int
    terms: tuple[tuple[int, Node], ...]


class Interval(NamedTuple):
    """A mask as `first <= position <= last` and `rest`. Each is None where it would hide nothing."""

    first: Node | None
    last: Node | None
    rest: Node | None


class Algebra:
    def __init__(self) -> None:
        self.ranges = ranges.Ranges({"q": (-REACH, REACH), "kv": (-REACH, REACH)})
        self._expressions: dict[Node, sympy.Expr] = {}
        self._terms: dict[sympy.Symbol, Node] = {}
        self._diagonal: dict[Node, bool] = {}

    def exact(self, node: Node) -> sympy.Expr:
        """The node's value, which is a term of its own if it may overflow."""
        expression = self._modular(node)
        return expression if ranges.fits(self._span(self.form(expression)), node.dtype) else self._symbol(node)

    def form(self, expression: sympy.Expr) -> Form:
        parts = {symbol: int(factor) for symbol, factor in expression.as_coefficients_dict().items() if factor}
        q, kv, constant = (parts.pop(key, 0) for key in (*sympy.symbols("q kv"), sympy.S.One))
        terms = sorted(((factor, self._terms[symbol]) for symbol, factor in parts.items()), key=lambda t: t[1].serial)
        return Form(q, kv, constant, tuple(terms))

    def _symbol(self, node: Node) -> sympy.Symbol:
        symbol = sympy.Symbol(node.detail if node.op == "parameter" else f"t{node.serial}")
        self._terms[symbol] = node
        return symbol

    def _modular(self, root: Node) -> sympy.Expr:
        """The node's value, up to a multiple of its dtype's range."""
        known = self._expressions
        for node in ancestors([root], lambda node: node in known or node.op not in ("add", "sub", "mul", "cast")):
            if node not in known and _is_integer(node):
                known[node] = self._take_apart(node)
        return known[root]

    def _take_apart(self, node: Node) -> sympy.Expr:
        if node.op == "constant":
            return sympy.Integer(node.detail)
        if node.op == "cast" and _is_integer(node.args[0]):
            return self.exact(node.args[0])
        if node.op in ("add", "sub", "mul"):
            left, right = (self._expressions[arg] for arg in node.args)
            if node.op != "mul" or left.is_Integer or right.is_Integer:
                return sympy.expand(getattr(operator, node.op)(left, right))
        return self._symbol(node)

    def _span(self, form: Form) -> ranges.Range:
        reach = (abs(form.q) + abs(form.kv)) * REACH
        ends = [sorted(factor * end for end in self.ranges[term]) for factor, term in form.terms]
        return form.constant - reach + sum(end[0] for end in ends), form.constant + reach + sum(end[1] for end in ends)

    def is_diagonal(self, root: Node) -> bool:
        """Whether it stays the same when both positions move on by one."""
        known = self._diagonal
        for node in ancestors([root], known.__contains__):
            if node in known:
                continue
            if node.axes != BOTH or node.inputs & COMPUTED:
                known[node] = not node.axes
            elif all(known[arg] for arg in node.args):
                known[node] = True
            elif node.op in COMPARISONS and _is_integer(node.args[0]):
                known[node] = self._cancels(self.exact(node.args[0]) - self.exact(node.args[1]))
            else:
                known[node] = _is_integer(node) and self._cancels(self._modular(node))
        return known[root]

    def _cancels(self, expression: sympy.Expr) -> bool:
        form = self.form(expression)
        return form.q == -form.kv and all(self._diagonal.get(term) for _, term in form.terms)

    def solve(self, mask: Node, axis: str) -> Interval:
        """The range of positions along `axis` that a mask leaves to each position along the other."""
        parts: dict[str, list[Node]] = {name: [] for name in Interval._fields}
        for condition in conjuncts(mask):
            forms = [self.form(expression) for expression in self._never_negative(condition)]
            limits = [limit for form in forms if (limit := self._limit(form, axis, mask))]
            if not forms or len(limits) < len(forms):
                parts["rest"].append(condition)
                continue
            for form, limit in zip(forms, limits, strict=True):
                parts["first" if getattr(form, axis) > 0 else "last"].append(limit)
        joins = zip((Node.greater, Node.lesser, Node.__and__), parts.values(), strict=True)
        return Interval(*(functools.reduce(join, nodes) if nodes else None for join, nodes in joins))

    def inequalities(self, mask: Node) -> list[Form] | None:
        """Forms that are all at least 0 just where the mask holds, if there are such."""
        conditions = [node for node in conjuncts(mask) if not (node.op == "constant" and node.detail)]
        parts = [self._never_negative(condition) for condition in conditions]
        return [self.form(expression) for part in parts for expression in part] if all(parts) else None

    def _never_negative(self, condition: Node) -> list[sympy.Expr]:
        """Expressions that are all at least 0 just where the condition holds."""
        negated = condition.op == "xor" and condition.args[1].op == "constant" and condition.args[1].detail
        comparison = condition.args[0] if negated else condition
        op = {"lt": "le", "le": "lt", "ne": "eq"}.get(comparison.op) if negated else comparison.op
        if op not in ("lt", "le", "eq") or not _is_integer(comparison.args[0]):
            return []
        small, large = comparison.args[::-1] if negated else comparison.args
        room = self.exact(large) - int(op == "lt")
        if op == "eq":
            return [room - self.exact(small), self.exact(small) - room]
        while (
            small.op == "cast" and _is_integer(small.args[0]) and ranges.fits(self.ranges[small.args[0]], small.dtype)
        ):
            small = small.args[0]
        if small.op == "abs" and self.ranges[small][0] >= 0:
            return [room - self.exact(small.args[0]), room + self.exact(small.args[0])]
        return [room - self.exact(small)]

    def _limit(self, form: Form, axis: str, anchor: Node) -> Node | None:
        """The position along `axis` at which the form passes 0, if it is linear there."""
        slope, other = getattr(form, axis), "q" if axis == "kv" else "kv"
        huge = [(factor, term) for factor, term in form.terms if not ranges.fits(self.ranges[term], torch.int32)]
        small = form._replace(terms=tuple(part for part in form.terms if part not in huge))
        if not slope or any(axis in term.axes for _, term in form.terms) or len(huge) > 1:
            return None
        if max(map(abs, self._span(small))) > _HUGE // 2**8 or any(abs(factor) > 1 for factor, _ in huge):
            return None
        dtype = torch.int32 if max(map(abs, self._span(form))) <= 4 * REACH else torch.int64
        total = anchor.builder.parameter(other).to(dtype) * getattr(form, other) + form.constant
        for part in form.terms:
            term = part[1].to(dtype)
            total = total + (_clamped(term, _HUGE) if part in huge else term) * part[0]
        if abs(slope) > 1:
            total = total.apply("quotient", abs(slope)) - (total.apply("residue", abs(slope)) < 0).to(dtype)
        if dtype == torch.int64:
            total = _clamped(total, 4 * REACH).to(torch.int32)
        return -total if slope > 0 else total


def stepwise(form: Form, anchor: Node) -> tuple[Node, Node]:
    """The positions' part of a form: what a thread computes once a tile, and a constant for each of its registers."""
    base, step = (
        anchor.builder.parameter(f"q_{part}") * form.q + anchor.builder.parameter(f"kv_{part}") * form.kv
        for part in ("base", "step")
    )
    return base, step


def _is_integer(node: Node) -> bool:
    return node.dtype != torch.bool and not node.dtype.is_floating_point


def _clamped(node: Node, limit: int) -> Node:
    return node.greater(-limit).lesser(limit)


def conjuncts(mask: Node) -> Iterator[Node]:
    return (node for node in ancestors([mask], lambda node: node.op != "and") if node.op != "and")
