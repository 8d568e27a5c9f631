"""Prints the C++ that AOTInductor writes for `Deployed` on an H100 that is not there.

Everything is real up to the first launch: export, lowering, and the kernels' compilation. It is a program of its own,
since PyTorch caches what it is told here.
"""

import contextlib
import inspect
import os
from types import SimpleNamespace
from unittest import mock

os.environ |= {"TORCHINDUCTOR_COMPILE_THREADS": "1", "TORCHINDUCTOR_USE_STATIC_CUDA_LAUNCHER": "0"}

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.codecache import AotCodeCompiler
from torch._inductor.codegen import cpp_wrapper_cpu
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import FakeTensorMode
from torch.utils._triton import has_triton

from tests.adoption import deployed
from tests.offline import CARDS

TARGET, CAPABILITY, SHARED = CARDS["sm90"]
CARD = SimpleNamespace(
    major=9, minor=0, name="H100", gcnArchName="H100", multi_processor_count=132, warp_size=32, total_memory=80 << 30,
    shared_memory_per_block_optin=SHARED, shared_memory_per_block=48 << 10, L2_cache_size=50 << 20,
    regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, max_threads_per_block=1024,
)  # fmt: skip
DRIVER = SimpleNamespace(
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
    get_current_target=lambda: TARGET,
    launcher_cls=lambda *_: SimpleNamespace(global_scratch_size=0, profile_scratch_size=0),
    utils=SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": SHARED},
        load_binary=lambda *_: (1, 1, 64, 0, 1024),
        unload_module=lambda module: None,
    ),
)
ANSWERS = {
    torch.cuda: {
        "get_device_properties": CARD,
        "get_device_capability": CAPABILITY,
        "current_device": 0,
        "device": contextlib.nullcontext(),
        "is_current_stream_capturing": False,
    },
    CudaInterface: {
        **dict.fromkeys(("current_device", "synchronize", "exchange_device", "maybe_exchange_device"), 0),
        "get_device_properties": CARD,
        "is_available": True,
        "is_bf16_supported": True,
    },
    CudaInterface.Worker: {"get_device_properties": CARD, "current_device": 0},
    torch._inductor.runtime.triton_helpers: {"set_driver_to_gpu": None},
}


def compile_without_launching(wrapper):
    scope = {}
    exec(wrapper.kernel_autotune_defs.getvalue() + "\nasync_compile.wait(globals())", scope)
    for kernel in (value for value in scope.values() if isinstance(value, CachingAutotuner)):
        kernel.precompile()
        kernel.save_gpu_kernel(0, kernel.launchers[0])


def print_and_stop(graph, wrapper_code, *_, **__):
    print(wrapper_code)
    raise SystemExit


def main():
    for owner, answers in ANSWERS.items():
        for name, answer in answers.items():
            setattr(owner, name, mock.Mock(return_value=answer))
    triton.runtime.driver.set_active(DRIVER)
    PythonWrapperCodegen.generate_and_run_autotune_block = compile_without_launching
    AotCodeCompiler.compile = print_and_stop
    cpp_wrapper_cpu.id = lambda thing: 0 if inspect.ismethod(thing) else id(thing)  # as may happen by chance
    torch._inductor.config.joint_graph_constant_folding = False  # it would make tensors on the GPU
    has_triton.cache_clear()
    with FakeTensorMode():
        given = deployed.inputs(300, "cpu", torch.bfloat16)
        given = tuple(torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda") for tensor in given)
    deployed.package(given, "unused.pt2")


if __name__ == "__main__":
    main()
