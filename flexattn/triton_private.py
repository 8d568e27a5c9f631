"""Every private, experimental or renamed Triton name that the library uses."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

__all__ = [
    "TensorDescriptor",
    "fence_async_shared",
    "gl",
    "gluon",
    "interpreted_libdevice",
    "mbarrier",
    "tma_add",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]


@builtin
def _tma_add_by_builder(descriptor: Any, coordinates: Any, source: Any, _semantic: Any = None) -> None:
    """Triton 3.6 has the instruction and no function for it."""
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(
        ir.DESCRIPTOR_REDUCE_KIND.ADD, descriptor.handle, coordinates, source.handle
    )


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_add = getattr(tma, "async_atomic_add", _tma_add_by_builder)
tma_store_wait = tma.store_wait


class _InterpretedLibdevice:
    """Stands in for libdevice in Triton's interpreter, which has none."""

    _RENAMED: ClassVar = {"nearbyint": torch.round, "round_to_bfloat16": lambda x: x.bfloat16().float()}

    def __getattr__(self, name: str) -> Callable[..., Any]:
        from triton.runtime.interpreter import TensorHandle

        if name.startswith("_"):
            raise AttributeError(name)
        function: Any = self._RENAMED.get(name) or getattr(torch, name)

        def call(*operands: Any) -> Any:
            operands = tl.broadcast(*operands) if len(operands) == 2 else operands
            result = function(*(torch.tensor(operand.handle.data) for operand in operands))
            typed = operands[0].to(tl.int32) if name == "signbit" else operands[0]
            return tl.tensor(TensorHandle(result.numpy().astype(typed.handle.data.dtype), typed.dtype), typed.type)

        return call


interpreted_libdevice = _InterpretedLibdevice()
