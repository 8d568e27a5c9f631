"""Regroups float arithmetic so that little of it is done for each pair. It moves the last bits of a float32.

Factors and summands are gathered by the axes that they vary along. What a comparison or a rounding takes is left alone.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flexattn.compiler import affine
from flexattn.compiler.ir import BOTH, COMPUTED, UNIFORM, Axes, Node, ancestors
from flexattn.compiler.op_table import OPS

_ORDER = (UNIFORM, frozenset({"q"}), frozenset({"kv"}), BOTH)

#: A product, as its factor for each set of axes
Factors = dict[Axes, Node]


class Score(NamedTuple):
    """The score is `gain * value`, and the gain is positive and the same in the whole tile."""

    gain: Node
    value: Node
    moderate: bool  # it has no summand that could be a mask in disguise, such as a bias of -1e30


class Folder:
    def __init__(self, algebra: affine.Algebra | None, positive_floats: Sequence[bool]) -> None:
        self.algebra, self.positive_floats = algebra, positive_floats
        self.distances: set[Node] = set()  # sums of positions, converted to float once a row and once a column
        self.regrouped = False  # some summand or factor has left the work for each pair
        self._factors: dict[Node, Factors] = {}
        self._summands: dict[Node, list[Factors]] = {}
        self._moderate: set[Node] = set()

    def score(self, root: Node) -> Score:
        factors, one = dict(self._factorise(root)), root.like(1)
        moderate = factors.get(BOTH) in self._moderate
        gain = factors.pop(UNIFORM) if moderate and self._is_positive(factors.get(UNIFORM)) else one
        return Score(gain, _product(factors), moderate)

    def fold(self, root: Node) -> Node:
        return _product(self._factorise(root))

    def _factorise(self, root: Node) -> Factors:
        for node in ancestors([root], lambda node: node in self._factors or not _is_open(node)):
            if node not in self._factors:
                self._factors[node] = self._open(node) if _is_open(node) else self._leaf(node)
        return self._factors[root]

    def _leaf(self, node: Node) -> Factors:
        if node.op == "cast" and node.dtype == torch.float32 and node.axes == BOTH:
            node = self._distance(node.args[0]) or node
        elif node.op == "parameter" and node.detail == "product":
            self._moderate.add(node)
        return {node.axes: node}

    def _distance(self, number: Node) -> Node | None:
        """A sum of positions as a float, from parts that are exact, so that no far position cancels another."""
        absolute = number.op == "abs"
        if self.algebra is None or number.dtype not in (torch.int32, torch.int64):
            return None
        form = self.algebra.form(self.algebra.exact(number.args[0] if absolute else number))
        if form.terms:
            return None
        base, step = affine.stepwise(form, number)
        if abs(form.constant) + (abs(form.q) + abs(form.kv)) * affine.REACH >= 2**31:
            return None
        distance = (base + form.constant).to(torch.float32) + step.to(torch.float32)
        distance = distance.apply("abs") if absolute else distance
        self.distances.add(distance)
        return distance

    def _open(self, node: Node) -> Factors:
        args = [self._factors[arg] for arg in node.args]
        if node.op == "mul":
            return self._multiply(*args)
        if node.op == "div" and BOTH not in args[1]:
            return self._multiply(args[0], {node.args[1].axes: 1 / node.args[1]})
        if node.op in ("add", "sub") and node.inputs & COMPUTED:
            left, right = (self._summands.get(arg) or [self._factors[arg]] for arg in node.args)
            if node.op == "sub":
                right = [self._multiply(summand, {UNIFORM: node.like(-1)}) for summand in right]
            if len(left + right) <= 16:  # a sum that is used twice at each level would double at each
                self._summands[node] = left + right
            return self._sum(left + right)
        result = node.with_args(map(_product, args))
        if node.op == "abs" and result.args[0] in self.distances:
            self.distances.add(result)
        if node.op == "tanh" and "product" in node.inputs:
            self._moderate.add(result)
        return {BOTH: result}

    def _multiply(self, left: Factors, right: Factors) -> Factors:
        if all(BOTH in side and len(side) > 1 for side in (left, right)):  # in a high power, the parts could overflow
            return {BOTH: _product(left) * _product(right)}
        self.regrouped |= any(axes != BOTH and axes in right for axes in left)
        return left | right | {axes: left[axes] * right[axes] for axes in left if axes in right}

    def _sum(self, summands: list[Factors]) -> Factors:
        """The score is added last: the other summands may be large, and cancel each other."""
        distances = [summand for summand in summands if summand.get(BOTH) in self.distances]
        leads = [summand for summand in summands if summand.get(BOTH) in self._moderate]
        if len(leads) == 1 and len(distances) == len(summands) - 1:
            return self._moderate_sum(dict(leads[0]), distances)
        nodes = sorted(map(_product, summands), key=lambda node: bool(node.inputs & COMPUTED))
        *narrow, wide = ([node for node in nodes if node.axes == axes] for axes in _ORDER)
        self.regrouped |= any(len(group) > 1 for group in narrow)
        return {BOTH: _total([*(_total(group) for group in narrow if group), *wide])}

    def _moderate_sum(self, lead: Factors, distances: list[Factors]) -> Factors:
        """The score's factor is taken out of the whole sum, if it is positive."""
        outside = {UNIFORM: lead.pop(UNIFORM)} if self._is_positive(lead.get(UNIFORM)) else {}
        inverse = {axes: 1 / factor for axes, factor in outside.items()}
        total = _total([*(_product(self._multiply(distance, inverse)) for distance in distances), _product(lead)])
        self._moderate.add(total)
        return outside | {BOTH: total}

    def _is_positive(self, node: Node | None) -> bool:
        def leaf_is(leaf: Node) -> bool:
            if leaf.op == "float":
                return self.positive_floats[leaf.detail]
            return is_ordinary_and_positive(leaf.detail) if leaf.op == "constant" else leaf.detail == "scale"

        parts = ancestors([node], lambda part: part.op not in ("mul", "div"))
        return 0 < len(parts) <= 9 and all(part.op in ("mul", "div") or leaf_is(part) for part in parts)


def is_ordinary_and_positive(number: float) -> bool:
    """Far enough from 0 and from infinity for a product of a few to be so too."""
    return 2**-20 <= number <= 2**20


def _is_open(node: Node) -> bool:
    return node.axes == BOTH and node.dtype == torch.float32 and node.op in OPS and not OPS[node.op].steps


def _product(factors: Factors) -> Node:
    return functools.reduce(operator.mul, (factors[axes] for axes in _ORDER if axes in factors))


def _total(nodes: Sequence[Node]) -> Node:
    return functools.reduce(operator.add, nodes)
