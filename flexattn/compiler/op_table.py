"""The IR's operations. A new one is one entry here and, unless ATen has it under the same name, one in `aten_rules`."""

import dataclasses
import operator
from collections.abc import Callable

import torch

from flexattn.compiler import interval_rules as rules


@dataclasses.dataclass(frozen=True)
class Op:
    torch: Callable[..., torch.Tensor]
    triton: str
    bounds: rules.Rule = rules.at_a_point  # the result's interval, from those of the arguments
    exact32: str | None = None  # for float32, where `triton` is not correctly rounded
    fast32: str | None = None  # for float32 in a half-precision kernel, where the last bits decide nothing
    fast32_nvidia: str | None = None
    steps: bool = False  # the result jumps, so the last bit of an argument can decide it
    costly: bool = False  # it takes many instructions


def _on_integers(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    # Hidden pairs are computed too, and PyTorch raises on a zero divisor.
    return lambda x, y: function(x, torch.where(y == 0, 1, y))


#: Same name in ATen, torch and libdevice, and one floating-point argument.
MATH = "acos acosh asin asinh atan atanh cos cosh erf erfc erfinv expm1 log log10 log1p log2 sin sinh tan".split()

_RISING = "acosh asin asinh atan atanh erf erfinv expm1 log log10 log1p log2 sinh".split()

_TANH_APPROX = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{0}], tl.float32, True, 1)'


def _in_libdevice(name: str) -> Op:
    bounds = rules.rising if name in _RISING else rules.at_a_point
    return Op(getattr(torch, name), f"libdevice.{name}({{0}})", bounds, costly=True)


OPS: dict[str, Op] = {
    "add": Op(operator.add, "{0} + {1}", rules.add),
    "sub": Op(operator.sub, "{0} - {1}", rules.subtract),
    "mul": Op(operator.mul, "{0} * {1}", rules.corners),
    "div": Op(operator.truediv, "{0} / {1}", rules.divide, "tl.div_rn({0}, {1})", fast32="{0} / {1}"),
    # These two round towards zero, as in C.
    "quotient": Op(_on_integers(lambda x, y: torch.div(x, y, rounding_mode="trunc")), "{0} // {1}", rules.divide),
    "residue": Op(_on_integers(torch.fmod), "{0} % {1}", rules.residue),
    "and": Op(operator.and_, "{0} & {1}", rules.bitwise),
    "or": Op(operator.or_, "{0} | {1}", rules.bitwise),
    "xor": Op(operator.xor, "{0} ^ {1}", rules.bitwise),
    "shift_left": Op(operator.lshift, "{0} << {1}"),
    "shift_right": Op(operator.rshift, "{0} >> {1}", rules.corners),
    "eq": Op(operator.eq, "{0} == {1}", rules.equality, steps=True),
    "ne": Op(operator.ne, "{0} != {1}", rules.equality, steps=True),
    "lt": Op(operator.lt, "{0} < {1}", rules.order, steps=True),
    "le": Op(operator.le, "{0} <= {1}", rules.order, steps=True),
    "where": Op(torch.where, "tl.where({0}, {1}, {2})", rules.choose),
    "within": Op(lambda index, size: index, "{0}", lambda node, index, size: index),  # see `graphs.within`
    "abs": Op(torch.abs, "tl.abs({0})", rules.magnitude),
    "floor": Op(torch.floor, "tl.floor({0})", rules.rounding, steps=True),
    "ceil": Op(torch.ceil, "tl.ceil({0})", rules.rounding, steps=True),
    "round": Op(torch.round, "libdevice.nearbyint({0})", rules.rounding, steps=True),
    "trunc": Op(torch.trunc, "libdevice.trunc({0})", rules.rounding, steps=True),
    "fmod": Op(torch.fmod, "libdevice.fmod({0}, {1})", steps=True, costly=True),
    "signbit": Op(torch.signbit, "libdevice.signbit({0}) != 0", steps=True),
    "pow": Op(torch.pow, "libdevice.pow({0}, {1})", costly=True),
    "atan2": Op(torch.atan2, "libdevice.atan2({0}, {1})", costly=True),
    "sqrt": Op(torch.sqrt, "tl.sqrt({0})", rules.rising, "tl.sqrt_rn({0})", fast32="tl.sqrt({0})", costly=True),
    "exp": Op(torch.exp, "libdevice.exp({0})", rules.rising, fast32="tl.exp({0})", costly=True),
    "exp2": Op(torch.exp2, "libdevice.exp2({0})", rules.rising, fast32="tl.exp2({0})", costly=True),
    "tanh": Op(torch.tanh, "libdevice.tanh({0})", rules.rising, fast32_nvidia=_TANH_APPROX, costly=True),
    **{name: _in_libdevice(name) for name in MATH},
    # Over a block's positions, for `intervals` alone
    "lowest": Op(lambda x: x.amin(-1, keepdim=True), "tl.min({0}, 0)"),
    "highest": Op(lambda x: x.amax(-1, keepdim=True), "tl.max({0}, 0)"),
}
