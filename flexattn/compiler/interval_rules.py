"""What each operation makes of intervals. The bounds are IR too, so a GPU and PyTorch both evaluate them.

An integer's bounds are int64, and its dtype's whole range if it may have overflowed. A float's are finite, or else
(-inf, inf), which means any value, NaN included. A bool's say whether it is surely true, and whether possibly.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from flexattn.compiler.ir import Node


class Bounds(NamedTuple):
    low: Node
    high: Node


Rule = Callable[..., Bounds]  # given the node, and its arguments' bounds

#: Float results are widened by this share, and then by the smallest normal number. That covers a library function's
#: last bits, and a product that is fused into a sum in one place and not in another.
_SLACK = 2.0**-20


def bounds_dtype(dtype: torch.dtype) -> torch.dtype:
    if dtype.is_floating_point:
        return torch.promote_types(dtype, torch.float32)
    return dtype if dtype == torch.bool else torch.int64


def anything(node: Node) -> Bounds:
    ends: tuple[float, float] = (-math.inf, math.inf) if node.dtype.is_floating_point else (False, True)
    if bounds_dtype(node.dtype) == torch.int64:
        ends = torch.iinfo(node.dtype).min, torch.iinfo(node.dtype).max
    return Bounds(*(node.builder.constant(end, bounds_dtype(node.dtype)) for end in ends))


def settled(node: Node, low: Node, high: Node, *conditions: Node) -> Bounds:
    """These bounds if the conditions hold and the node's dtype can hold them."""
    whole = anything(node)
    if node.dtype.is_floating_point:
        conditions += (whole.low < low, high < whole.high)
    elif node.dtype not in (torch.bool, torch.int64):
        conditions += (whole.low <= low, high <= whole.high)
    valid = functools.reduce(operator.and_, conditions, node.builder.constant(True, torch.bool))
    return Bounds(valid.where(low, whole.low), valid.where(high, whole.high))


def widened(low: Node, high: Node) -> Bounds:
    if not low.dtype.is_floating_point:
        return Bounds(low, high)
    tiny = torch.finfo(low.dtype).tiny
    return Bounds(low - (low.apply("abs") * _SLACK + tiny), high + (high.apply("abs") * _SLACK + tiny))


def _tame(node: Node, bounds: Iterable[Bounds], limit: int = 2**31) -> list[Node]:
    """The conditions under which arithmetic on the arguments' bounds meets no NaN, and stays within int64."""
    conditions = []
    for arg, (low, high) in zip(node.args, bounds, strict=True):
        if arg.dtype.is_floating_point:
            conditions.append(low > -math.inf)
        elif arg.dtype == torch.int64:
            conditions += [low >= -limit, high <= limit]
    return conditions


def _excludes_zero(x: Bounds) -> Node:
    return (x.low > 0) | (x.high < 0)


def _largest_magnitude(x: Bounds) -> Node:
    return (-x.low).greater(x.high)


def at_a_point(node: Node, *args: Bounds) -> Bounds:
    """Any operation, a read included, is known where its arguments are. Floats never are: 0 has two signs."""
    if any(arg.dtype.is_floating_point for arg in node.args):
        return anything(node)
    value = node.with_args(x.low.to(arg.dtype) for arg, x in zip(node.args, args, strict=True))
    value = value.to(bounds_dtype(node.dtype))
    return settled(node, value, value, *(x.low.eq(x.high) for x in args))


def add(node: Node, x: Bounds, y: Bounds) -> Bounds:
    return settled(node, *widened(x.low + y.low, x.high + y.high), *_tame(node, (x, y), 2**61))


def subtract(node: Node, x: Bounds, y: Bounds) -> Bounds:
    return settled(node, *widened(x.low - y.high, x.high - y.low), *_tame(node, (x, y), 2**61))


def corners(node: Node, x: Bounds, y: Bounds, *conditions: Node) -> Bounds:
    """For an operation that is monotonic in each argument."""
    values = list(dict.fromkeys(left.apply(node.op, right) for left in x for right in y))
    extremes = functools.reduce(Node.lesser, values), functools.reduce(Node.greater, values)
    return settled(node, *widened(*extremes), *_tame(node, (x, y)), *conditions)


def divide(node: Node, x: Bounds, y: Bounds) -> Bounds:
    usable = _excludes_zero(y)
    return corners(node, x, Bounds(usable.where(y.low, 1), usable.where(y.high, 1)), usable)


def residue(node: Node, x: Bounds, y: Bounds) -> Bounds:
    usable = _excludes_zero(y)
    divisor, largest = usable.where(y.low, 1), _largest_magnitude(y) - 1
    one_period = y.low.eq(y.high) & x.low.apply("quotient", divisor).eq(x.high.apply("quotient", divisor))
    low = one_period.where(x.low.apply("residue", divisor), (x.low < 0).where(-largest, 0))
    high = one_period.where(x.high.apply("residue", divisor), (x.high > 0).where(largest, 0))
    return settled(node, low, high, usable, *_tame(node, (x, y), 2**61))


def _known_bits(x: Bounds) -> Bounds:
    """The bits that are surely set, and those that possibly are."""
    if x.low.dtype == torch.bool or x.low is x.high:
        return x
    varying = x.low ^ x.high
    for distance in (1, 2, 4, 8, 16, 32):
        varying = varying | varying.apply("shift_right", distance)
    return Bounds(x.low & ~varying, x.low | varying)


def bitwise(node: Node, x: Bounds, y: Bounds) -> Bounds:
    x, y = _known_bits(x), _known_bits(y)
    if node.op == "xor":
        surely, possibly = (x.low & ~y.high) | (y.low & ~x.high), (x.high | y.high) & ~(x.low & y.low)
    else:
        surely, possibly = x.low.apply(node.op, y.low), x.high.apply(node.op, y.high)
    if node.dtype == torch.bool:
        return Bounds(surely, possibly)
    return settled(node, surely, possibly, (surely ^ possibly) >= 0)  # the sign must be known


def order(node: Node, x: Bounds, y: Bounds) -> Bounds:
    return Bounds(x.high.apply(node.op, y.low), x.low.apply(node.op, y.high))


def equality(node: Node, x: Bounds, y: Bounds) -> Bounds:
    surely, possibly = (x.high <= y.low) & (y.high <= x.low), (x.low <= y.high) & (y.low <= x.high)
    if node.args[0] is node.args[1]:  # a test for NaN
        surely = functools.reduce(operator.and_, _tame(node, (x, y)), possibly)
    return Bounds(surely, possibly) if node.op == "eq" else Bounds(~possibly, ~surely)


def choose(node: Node, condition: Bounds, x: Bounds, y: Bounds) -> Bounds:
    if node.dtype == torch.bool:
        either = Bounds(x.low & y.low, x.high | y.high)
    else:
        either = Bounds(x.low.lesser(y.low), x.high.greater(y.high))
    return Bounds(*(condition.low.where(x[end], condition.high.where(either[end], y[end])) for end in (0, 1)))


def magnitude(node: Node, x: Bounds) -> Bounds:
    return settled(node, x.low.greater(-x.high).greater(0), _largest_magnitude(x), *_tame(node, [x], 2**61))


def rounding(node: Node, x: Bounds) -> Bounds:
    return Bounds(x.low.apply(node.op), x.high.apply(node.op))


def rising(node: Node, x: Bounds) -> Bounds:
    """An end outside the function's domain gives NaN, which `settled` refuses."""
    return settled(node, *widened(*rounding(node, x)), *_tame(node, [x]))


def cast(node: Node, x: Bounds) -> Bounds:
    if node.dtype.is_floating_point:
        return settled(node, *(end.to(node.dtype).to(bounds_dtype(node.dtype)) for end in x))
    if not x.low.dtype.is_floating_point:
        return settled(node, x.low.to(torch.int64), x.high.to(torch.int64))
    fits = (x.low > -(2.0**62)) & (x.high < 2.0**62)
    return settled(node, *(fits.where(end, 0.0).to(torch.int64) for end in x), fits)
