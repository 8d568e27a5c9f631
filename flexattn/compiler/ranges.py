"""The least and the greatest value of integer nodes, found on the host before anything runs."""

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flexattn.compiler.ir import Node, ancestors

Range = tuple[int, int]

#: What holds of the parameters in every call
NEVER_NEGATIVE: dict[str, Range] = dict.fromkeys(("b", "h", "kv"), (0, 2**31 - 1))


@functools.cache
def of_dtype(dtype: torch.dtype) -> Range:
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def fits(span: Range, dtype: torch.dtype) -> bool:
    return of_dtype(dtype)[0] <= span[0] and span[1] <= of_dtype(dtype)[1]


class Ranges:
    """`given` holds the ranges of parameters by name, of lifted ints by slot, and of sizes by slot and dimension."""

    def __init__(self, given: Mapping[Any, Range]) -> None:
        self.given = given
        self._known: dict[Node, Range] = {}

    def __getitem__(self, root: Node) -> Range:
        for node in ancestors([root], lambda node: node in self._known or node.dtype.is_floating_point):
            if node not in self._known and not node.dtype.is_floating_point:
                self._known[node] = self._find(node, {})
        return self._known[root]

    def may_be_zero(self, node: Node) -> bool:
        low, high = self[node]
        return low <= 0 <= high

    def _find(self, node: Node, assumed: Mapping[Node, Range]) -> Range:
        if node in assumed:
            return assumed[node]
        span = None
        if node.op == "constant":
            span = (int(node.detail), int(node.detail))
        elif node.op in ("parameter", "int", "size"):
            span = self.given.get(node.detail)
        elif node.op == "where":
            span = self._known[node] if node in self._known else self._either(*node.args)
        elif not any(arg.dtype.is_floating_point for arg in node.args):
            span = self.combine(node.op, [assumed.get(arg) or self._known[arg] for arg in node.args])
        return span if span and fits(span, node.dtype) else of_dtype(node.dtype)

    def combine(self, op: str, args: Sequence[Range]) -> Range | None:
        return _bitwise(op, *args) if op in ("and", "or", "xor") else _arithmetic(op, args)

    def _either(self, condition: Node, if_true: Node, if_false: Node) -> Range:
        """Each branch knows the outcome of `x < y`, which is what bounds a clamp or a remainder."""
        spans, (surely, possibly) = [self._known[if_true], self._known[if_false]], self._known[condition]
        if surely == possibly:
            return spans[not surely]
        if condition.op in ("lt", "le") and not condition.args[0].dtype.is_floating_point:
            x, y = condition.args
            if condition.op == "le":  # which is `y < x` with the branches swapped
                x, y, if_true, if_false = y, x, if_false, if_true
            (x_low, x_high), (y_low, y_high) = self._known[x], self._known[y]
            if x_low < y_high and y_low <= x_high:  # both outcomes are possible
                less = {x: (x_low, min(x_high, y_high - 1)), y: (max(y_low, x_low + 1), y_high)}
                not_less = {x: (max(x_low, y_low), x_high), y: (y_low, min(y_high, x_high))}
                spans = [self._find(if_true, less), self._find(if_false, not_less)]
        return min(spans[0][0], spans[1][0]), max(spans[0][1], spans[1][1])


def _bitwise(op: str, x: Range, y: Range) -> Range:
    function = getattr(operator, f"__{op}__")
    if all(high - low <= 1 for low, high in (x, y)):
        values = [function(left, right) for left in x for right in y]
        return min(values), max(values)
    if op == "and" and (x[0] >= 0 or y[0] >= 0):
        return 0, min(high for low, high in (x, y) if low >= 0)
    power = 1 << max(max(~end, end).bit_length() for end in (*x, *y))
    return -power * (min(x[0], y[0]) < 0), power - 1


def _arithmetic(op: str, args: Sequence[Range]) -> Range | None:
    if not args:
        return None
    x, y = args[0], args[-1]
    match op:
        case "cast" | "within":
            return x
        case "abs":
            return max(x[0], -x[1], 0), max(-x[0], x[1])
        case "add":
            return x[0] + y[0], x[1] + y[1]
        case "sub":
            return x[0] - y[1], x[1] - y[0]
        case "mul":
            products = [left * right for left in x for right in y]
            return min(products), max(products)
        case "shift_right" if y[0] == y[1] >= 0:
            return x[0] >> y[0], x[1] >> y[0]
        case "shift_right" if y[0] >= 0:
            return min(x[0], 0), max(x[1], 0)
        case "shift_left" if 0 <= y[0] <= y[1] < 64:
            return min(x[0] << count for count in y), max(x[1] << count for count in y)
        case "quotient" if y[0] > 0:
            return -(-x[0] // y[0]) if x[0] < 0 else x[0] // y[1], max(x[1], 0) // y[0]
        case "residue" if y[0] > 0:
            return max(min(x[0], 0), 1 - y[1]), min(max(x[1], 0), y[1] - 1)
        case "eq" | "ne" if x[1] < y[0] or y[1] < x[0] or x[0] == x[1] == y[0] == y[1]:
            outcome = int((x == y) == (op == "eq"))
            return outcome, outcome
        case "lt":
            return int(x[1] < y[0]), int(x[0] < y[1])
        case "le":
            return int(x[1] <= y[0]), int(x[0] <= y[1])
    return None
