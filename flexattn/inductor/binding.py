"""Pairs a call's mods with the Triton source that serves them and the run-time arguments that it takes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from flexattn.inductor import codegen, lowering
from flexattn.inductor.codegen import ModSource, Operand
from flexattn.inductor.ir import LoweredMods
from flexattn.inductor.launcher import Literal
from flexattn.inductor.lowering import IntKinds
from flexattn.inductor.target import Target
from flexattn.tracing.program import Mods

#: By program: the value that each lifted int has always had, or None once it has had two.
_steady_ints: dict[str, list[int | None]] = {}


@dataclasses.dataclass(frozen=True)
class BoundMods:
    lowered: LoweredMods
    source: ModSource
    operands: tuple[Any, ...]


def runtime_ints(ints: Sequence[int]) -> IntKinds:
    """Every int as an argument. A symbolic one is taken to be as wide as its example, under a guard."""
    return tuple(lowering.int_dtype(value) for value in ints)


def specialised_ints(mods: Mods) -> IntKinds:
    """An int is compiled in, which makes `q // 64` a shift, until it changes. Then it is an argument for good."""
    values: list[int | None] = [value if isinstance(value, int) else None for value in mods.ints]
    steady = _steady_ints.setdefault(mods.program, values)
    if steady != values:
        steady[:] = [old if old == new else None for old, new in zip(steady, values, strict=True)]
    return tuple(
        lowering.int_dtype(value) if old is None else old for old, value in zip(steady, mods.ints, strict=True)
    )


def bind(
    mods: Mods, target: Target, dtype: torch.dtype, gradients: Mapping[int, torch.Tensor] | None = None
) -> BoundMods:
    """With `gradients`, a float32 buffer for each learnable capture, the source includes the backward."""
    learnable = None if gradients is None else tuple(slot in gradients for slot in range(len(mods.captures)))
    lowered = lowering.lower(mods.program, specialised_ints(mods), learnable)
    dialect = codegen.Dialect(dtype.itemsize == 2, target.kind, tuple(map(_needs_64_bits, mods.captures)))
    source = codegen.generate(lowered, dialect)
    return BoundMods(lowered, source, tuple(_argument(operand, mods, gradients or {}) for operand in source.operands))


def _needs_64_bits(capture: torch.Tensor) -> bool:
    reach = sum(size * stride for size, stride in zip(capture.shape, capture.stride(), strict=True))
    return bool(reach >= 2**31) or bool(capture.numel() >= 2**31)


def _argument(operand: Operand, mods: Mods, gradients: Mapping[int, torch.Tensor]) -> Any:
    match operand.kind:
        case "data":
            return mods.captures[operand.slot]
        case "size":
            return mods.captures[operand.slot].shape[operand.dimension]
        case "stride":
            capture = mods.captures[operand.slot]
            stride = capture.stride(operand.dimension)
            return Literal(1) if operand.dimension == capture.ndim - 1 and stride == 1 else stride
        case "gradient":
            return gradients[operand.slot]
        case "int":
            return mods.ints[operand.slot]
        case "float":
            return mods.floats[operand.slot]
    return codegen.float_bits(mods.floats[operand.slot])
