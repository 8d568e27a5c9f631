"""Every private, experimental or renamed Triton name that the library uses."""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from flexattn.runtime.buffers import Buffer, Descriptor
from flexattn.runtime.symbols import example_of

__all__ = [
    "TensorDescriptor",
    "arrive_after_copies",
    "async_copy",
    "copy_async",
    "example_descriptor",
    "fence_async_shared",
    "gl",
    "gluon",
    "interpreted_libdevice",
    "interpreting_as_a_gpu",
    "mbarrier",
    "mma_v2",
    "reinterpreted",
    "spell_direct_launch",
    "thread_barrier",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
    "write_in_turn",
]


tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
reinterpreted = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
arrive_after_copies = async_copy.mbarrier_arrive


_WRITING = threading.Lock()


def write_in_turn(kernel: Any) -> None:
    """Have threads take turns at the first stage of compiling this kernel, which writes its IR.

    That stage is Python, so side by side each would end as late as the last. It also swaps the warning filters.
    """
    kernel.device_caches[triton.runtime.driver.active.get_current_device()]  # makes the driver, and `ASTSource`
    if kernel.ASTSource.__module__ == __name__:
        return

    class Source(kernel.ASTSource):
        def make_ir(self, *arguments: Any) -> Any:
            with _WRITING:
                return super().make_ir(*arguments)

    kernel.ASTSource = Source


def spell_direct_launch(compiled: Any, programs: Any, arguments: list[Any], spell: Callable[[Any], str]) -> str:
    """A plan's line that starts a compiled kernel on `stream`."""
    run, knobs = compiled.run, triton.knobs.runtime
    spell(compiled)  # the plan holds it, or Triton would unload the kernel with its cache
    fixed = [*map(spell, (compiled.function, compiled.packed_metadata, compiled.launch_metadata(None, None)))]
    for hook in (knobs.launch_enter_hook, knobs.launch_exit_hook):  # a profiler may add to these chains at any time
        fixed.append(f"{spell(hook)} if {spell(hook)}.calls else None" if hasattr(hook, "calls") else spell(hook))
    spell_descriptor = _spell_whole_descriptor
    if triton.__version__.startswith("3.6.") and not (run.global_scratch_size or run.profile_scratch_size):
        # That version spends longer on unpacking descriptors in Python than on the launch.
        fixed[1:1] = map(spell, (run.launch_cooperative_grid, run.launch_pdl, None, None))
        run = inspect.getclosurevars(run.launch).nonlocals["launcher"] if inspect.isfunction(run.launch) else run.launch
        spell_descriptor = _spell_encoded
    layouts = iter(compiled.metadata.tensordesc_meta or ())
    words = [spell(programs), "1", "1", "stream", *fixed]
    for argument in arguments:
        if isinstance(argument, Descriptor):
            words.append(spell_descriptor(argument, next(layouts), spell))
        else:
            words.append(argument.address if isinstance(argument, Buffer) else spell(argument))
    return f"{spell(run)}({', '.join(words)})"


def _spell_encoded(descriptor: Descriptor, layout: dict[str, Any], spell: Callable[[Any], str]) -> str:
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    encode, extents = triton.runtime.driver.active.utils.fill_tma_descriptor, (descriptor.shape, descriptor.strides)
    element = (layout["elem_size"], TMA_DTYPE_DEVICE_TO_HOST[layout["elem_type"]])
    fields = (layout["swizzle"], *element, layout["block_size"], *extents, 0)  # the last pads with zeros
    encoded = f"{spell(encode)}({descriptor.base.address}, {', '.join(map(spell, fields))})"
    return ", ".join([encoded, *map(spell, descriptor.shape + descriptor.strides)])


def _spell_whole_descriptor(descriptor: Descriptor, layout: dict[str, Any], spell: Callable[[Any], str]) -> str:
    fields = vars(example_descriptor(descriptor)) | {"base": None}

    def make(base: torch.Tensor, shape: list[int], strides: list[int]) -> Any:
        """Without the constructor, whose checks are conditions of the plan."""
        made = object.__new__(TensorDescriptor)
        made.__dict__ = {**fields, "base": base, "shape": shape, "strides": strides}
        return made

    return spell(make) + spell(descriptor[:3])


def example_descriptor(descriptor: Descriptor) -> Any:
    shape, strides = ([*map(example_of, numbers)] for numbers in (descriptor.shape, descriptor.strides))
    base = torch.empty(2, dtype=descriptor.base.dtype, device="meta")
    return TensorDescriptor(base, shape, strides, descriptor.block_shape, descriptor.layout)


@contextlib.contextmanager
def interpreting_as_a_gpu(asserts: bool) -> Iterator[None]:
    """The interpreter takes no notice of a launch's `debug`. And unlike a GPU, numpy rounds k·q otherwise than q·k,
    while the backward has to find an extreme score again to the last bit. It also takes a comparison's result to have
    the operands' dtype, and Triton 3.9's then refuses a scalar one as a mask."""
    from triton.runtime.interpreter import TensorHandle, interpreter_builder

    def product(left: Any, right: Any, total: Any, *_: Any) -> Any:
        exact = left.data.astype("float64") @ right.data.astype("float64") + total.data
        return TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)

    def typed(*arguments: Any) -> Any:
        result = type(interpreter_builder).binary_op(interpreter_builder, *arguments)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    before = interpreter_builder.options
    interpreter_builder.options = dataclasses.replace(before, debug=asserts, sanitize_overflow=False)
    interpreter_builder.create_dot, interpreter_builder.binary_op = product, typed
    try:
        yield
    finally:
        interpreter_builder.options = before
        del interpreter_builder.create_dot, interpreter_builder.binary_op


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
