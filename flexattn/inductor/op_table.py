"""The IR's operations. A new one is one entry here and, unless ATen has it under the same name, one in `aten_rules`."""

import dataclasses
import operator
from collections.abc import Callable

import torch


@dataclasses.dataclass(frozen=True)
class Op:
    torch: Callable[..., torch.Tensor]
    triton: str
    exact32: str | None = None  # for float32, where `triton` is not correctly rounded
    fast32: str | None = None  # for float32 in a half-precision kernel, where the last bits decide nothing
    fast32_nvidia: str | None = None
    steps: bool = False  # the result jumps, so the last bit of an argument can decide it


def _on_integers(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    # Hidden pairs are computed too, and PyTorch raises on a zero divisor.
    return lambda x, y: function(x, torch.where(y == 0, 1, y))


#: Same name in ATen, torch and libdevice, and one floating-point argument.
MATH = "acos acosh asin asinh atan atanh cos cosh erf erfc erfinv expm1 log log10 log1p log2 sin sinh tan".split()

_TANH_APPROX = 'tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [{0}], tl.float32, True, 1)'

OPS: dict[str, Op] = {
    "add": Op(operator.add, "{0} + {1}"),
    "sub": Op(operator.sub, "{0} - {1}"),
    "mul": Op(operator.mul, "{0} * {1}"),
    "div": Op(operator.truediv, "{0} / {1}", exact32="tl.div_rn({0}, {1})", fast32="{0} / {1}"),
    "quotient": Op(_on_integers(lambda x, y: torch.div(x, y, rounding_mode="trunc")), "{0} // {1}"),
    "residue": Op(_on_integers(torch.fmod), "{0} % {1}"),  # both round towards zero, as in C
    "and": Op(operator.and_, "{0} & {1}"),
    "or": Op(operator.or_, "{0} | {1}"),
    "xor": Op(operator.xor, "{0} ^ {1}"),
    "shift_left": Op(operator.lshift, "{0} << {1}"),
    "shift_right": Op(operator.rshift, "{0} >> {1}"),
    "eq": Op(operator.eq, "{0} == {1}", steps=True),
    "ne": Op(operator.ne, "{0} != {1}", steps=True),
    "lt": Op(operator.lt, "{0} < {1}", steps=True),
    "le": Op(operator.le, "{0} <= {1}", steps=True),
    "where": Op(torch.where, "tl.where({0}, {1}, {2})"),
    "abs": Op(torch.abs, "tl.abs({0})"),
    "floor": Op(torch.floor, "tl.floor({0})", steps=True),
    "ceil": Op(torch.ceil, "tl.ceil({0})", steps=True),
    "round": Op(torch.round, "libdevice.nearbyint({0})", steps=True),
    "trunc": Op(torch.trunc, "libdevice.trunc({0})", steps=True),
    "fmod": Op(torch.fmod, "libdevice.fmod({0}, {1})", steps=True),
    "signbit": Op(torch.signbit, "libdevice.signbit({0}) != 0", steps=True),
    "pow": Op(torch.pow, "libdevice.pow({0}, {1})"),
    "atan2": Op(torch.atan2, "libdevice.atan2({0}, {1})"),
    "sqrt": Op(torch.sqrt, "tl.sqrt({0})", exact32="tl.sqrt_rn({0})", fast32="tl.sqrt({0})"),
    "exp": Op(torch.exp, "libdevice.exp({0})", fast32="tl.exp({0})"),
    "exp2": Op(torch.exp2, "libdevice.exp2({0})", fast32="tl.exp2({0})"),
    "tanh": Op(torch.tanh, "libdevice.tanh({0})", fast32_nvidia=_TANH_APPROX),
    **{name: Op(getattr(torch, name), f"libdevice.{name}({{0}})") for name in MATH},
}
