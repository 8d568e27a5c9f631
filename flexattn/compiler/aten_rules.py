"""ATen's pointwise operators on IR nodes, with PyTorch's meaning. Operands arrive promoted to one dtype."""

import operator
from collections.abc import Callable
from typing import Any

import torch

from flexattn.compiler import op_table
from flexattn.compiler.ir import Node


def _unary(op: str) -> Callable[[Node], Node]:
    return lambda x: x.apply(op)


def _rounding(op: str) -> Callable[[Node], Node]:
    return lambda x: x.apply(op) if x.dtype.is_floating_point else x


def _round(x: Node, decimals: int = 0) -> Node:
    if not decimals:
        return _rounding("round")(x)
    unit = 10.0 ** abs(decimals)
    return (x * unit).apply("round") / unit if decimals > 0 else (x / unit).apply("round") * unit


def _power_of_two(node: Node) -> int | None:
    value = node.detail
    if node.op == "constant" and not node.dtype.is_floating_point and value > 0 and value & (value - 1) == 0:
        return int(value).bit_length() - 1
    return None


def _fmod(x: Node, y: Node) -> Node:
    return x.apply("fmod" if x.dtype.is_floating_point else "residue", y)


def _rounded_the_wrong_way(rest: Node, divisor: Node) -> Node:
    """Whether a division that rounds towards zero differs from one that rounds down."""
    if divisor.op == "constant" and divisor.detail > 0:
        return rest < 0
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


def _remainder(x: Node, y: Node) -> Node:
    if _power_of_two(y) is not None:
        return x & (y.detail - 1)
    rest = _fmod(x, y)
    return _rounded_the_wrong_way(rest, y).where(rest + y, rest)


def _equality(op: str) -> Callable[[Node, Node], Node]:
    def compare(x: Node, y: Node) -> Node:
        if y.op == "constant" and y.detail == 0 and x.op == "where" and x.args[2].op == "residue":
            if x is _remainder(*x.args[2].args):  # the sign is moot, and a test of divisibility needs no division
                x = x.args[2]
        return x.apply(op, y)

    return compare


def _floor_divide(x: Node, y: Node) -> Node:
    if (bits := _power_of_two(y)) is not None:
        return x.apply("shift_right", bits)
    rest = _fmod(x, y)
    if x.dtype.is_floating_point:  # floor(x / y) is off by one where the quotient rounds up to a whole number
        quotient = y.eq(0).where(x / y, ((x - rest) / y).apply("round"))
    else:
        quotient = x.apply("quotient", y)
    return _rounded_the_wrong_way(rest, y).where(quotient - 1, quotient)


def _divide(x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return _floor_divide(x, y)
    if rounding_mode == "trunc":
        return (x / y).apply("trunc") if x.dtype.is_floating_point else x.apply("quotient", y)
    return x / y


def _power(x: Node, y: Node) -> Node:
    if y.op == "constant" and y.detail in (0.5, -0.5):
        return x.apply("sqrt") if y.detail > 0 else 1 / x.apply("sqrt")
    if y.op == "constant" and y.detail in range(-4 if x.dtype.is_floating_point else 0, 9):
        product = x.like(1)
        for _ in range(abs(int(y.detail))):
            product = x * product
        return product if y.detail >= 0 else 1 / product
    if x.dtype.is_floating_point:
        return x.apply("pow", y)
    product, square = x.like(1), x
    for bit in range(torch.iinfo(x.dtype).bits - x.dtype.is_signed):
        product = (y & (1 << bit)).ne(0).where(product * square, product)
        square = square * square
    return ((y < 0) & x.apply("abs").ne(1)).where(0, product)


def _shift(op: str) -> Callable[[Node, Node], Node]:
    def shift(x: Node, count: Node) -> Node:
        bits = torch.iinfo(x.dtype).bits
        emptied = x.apply(op, bits - 1) if op == "shift_right" and x.dtype.is_signed else x.like(0)
        return ((count >= 0) & (count < bits)).where(x.apply(op, count & (bits - 1)), emptied)

    return shift


def maximum(x: Node, y: Node) -> Node:
    return _or_nan(x > y, x).where(x, y)


def minimum(x: Node, y: Node) -> Node:
    return _or_nan(x < y, x).where(x, y)


def _or_nan(condition: Node, x: Node) -> Node:
    return condition | x.ne(x) if x.dtype.is_floating_point else condition


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _hypot(x: Node, y: Node) -> Node:
    """The squares could overflow. An infinity wins over NaN."""
    x, y = x.apply("abs"), y.apply("abs")
    large, ratio = maximum(x, y), minimum(x, y) / maximum(x, y)
    result = large.eq(0).where(large, large * (ratio * ratio + 1).apply("sqrt"))
    return (x.eq(torch.inf) | y.eq(torch.inf)).where(torch.inf, result)


def _shrink_backward(grad: Node, x: Node, threshold: Node) -> Node:
    return (x.apply("abs") <= threshold).where(0, grad)


def _signbit(x: Node) -> Node:
    return x.builder.node("signbit", (x,), torch.bool) if x.dtype.is_floating_point else x < 0


RULES: dict[str, Callable[..., Node]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "mul": operator.mul,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _power,
    "neg": operator.neg,
    "abs": lambda x: x.apply("abs") if x.dtype.is_signed else x,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / x.apply("sqrt"),
    "sigmoid": lambda x: 1 / ((-x).apply("exp") + 1),
    "atan2": lambda x, y: x.apply("atan2", y),
    "hypot": _hypot,
    "copysign": lambda x, y: _signbit(y).where(-x.apply("abs"), x.apply("abs")),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda x, y: _or_nan(x > y, y).where(x, y),
    "fmin": lambda x, y: _or_nan(x < y, y).where(x, y),
    "clamp": _clamp,
    **dict.fromkeys(("softshrink_backward", "hardshrink_backward"), _shrink_backward),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), _shift("shift_left")),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), _shift("shift_right")),
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "round": _round,
    **{name: _unary(name) for name in (*op_table.MATH, "sqrt", "exp", "exp2", "tanh")},
}

#: These give a bool, so the operands' dtype is not the result's.
PREDICATES: dict[str, Callable[..., Node]] = {
    "eq": _equality("eq"),
    "ne": _equality("ne"),
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "isnan": lambda x: x.ne(x),
    "signbit": _signbit,
}

#: These take each operand's truth.
LOGICAL: dict[str, Callable[..., Any]] = {
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": operator.invert,
}
