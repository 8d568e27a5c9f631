"""Compiles the kernels that a call would launch, for a GPU that is not there."""

import contextlib
import io
import re
import subprocess
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptxas

from flexattn.compiler import target
from flexattn.runtime import launches, plans, selection

#: Triton's target, the compute capability, and the shared memory that a block may have
CARDS = {
    "sm80": (GPUTarget("cuda", 80, 32), (8, 0), 163 * 1024),
    "sm86": (GPUTarget("cuda", 86, 32), (8, 6), 99 * 1024),
    "sm90": (GPUTarget("cuda", 90, 32), (9, 0), 227 * 1024),
    "sm100": (GPUTarget("cuda", 100, 32), (10, 0), 227 * 1024),
    "gfx942": (GPUTarget("hip", "gfx942", 64), (9, 4), 64 * 1024),
}

#: What ptxas said of each PTX that this process has assembled
REPORTS = {}


@contextlib.contextmanager
def pretending(card, backend):
    """CPU tensors go to `backend` as if they were on `card`."""
    gpu, (major, minor), shared = CARDS[card]
    driver = SimpleNamespace(
        get_current_device=lambda: card, get_current_stream=lambda device: 0, get_current_target=lambda: gpu
    )
    properties = SimpleNamespace(
        major=major, minor=minor, shared_memory_per_block_optin=shared, multi_processor_count=132
    )
    target.target_of.cache_clear()
    plans.plans_for.cache_clear()
    with (
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch("torch.cuda.get_device_properties", lambda device: properties),
        mock.patch("torch.version.hip", "7" if gpu.backend == "hip" else None),
        mock.patch.object(selection, "choose", lambda job, _: selection.Choice(backend, "told", shared=job.shared)),
        mock.patch.object(selection, "means_triton", lambda *_: backend == "TRITON"),
        mock.patch.object(selection, "_hopper_obstacle", lambda job: None if backend == "HOPPER" else "is not named"),
        mock.patch.object(selection, "prefers_hopper", lambda _: backend == "HOPPER"),
        mock.patch.object(selection, "builds_masks_with_triton", lambda device: True),
    ):
        yield
    target.target_of.cache_clear()
    plans.plans_for.cache_clear()


@contextlib.contextmanager
def compiling(card, backend):
    """Yields a list that receives each launch's compiled kernel. Nothing runs, so results are garbage."""
    kernels = []

    def compile_only(kernel, programs, arguments, options):
        kernels.append(kernel.run(*arguments, grid=(programs,), warmup=True, **options, enable_fp_fusion=True))

    def assemble(self, ptx, *arguments, make_cubin=CUDABackend.make_cubin):
        with triton.knobs.nvidia.scope(), contextlib.redirect_stdout(io.StringIO()) as report:
            triton.knobs.nvidia.dump_ptxas_log = True
            cubin = make_cubin(self, ptx, *arguments)
        REPORTS[ptx] = report.getvalue()
        return cubin

    with (
        pretending(card, backend),
        mock.patch.object(launches, "run", compile_only),
        mock.patch.object(CUDABackend, "make_cubin", assemble),
    ):
        yield kernels


def serialises_wgmma(kernel):
    """Whether ptxas reports that it had to wait for each wgmma instruction."""
    report = REPORTS.get(kernel.asm["ptx"]) or assemble_again(kernel)
    assert "registers" in report
    return "serialized" in report


def assemble_again(kernel):
    """For one that came from Triton's cache."""
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as source:
        source.write(kernel.asm["ptx"])
        source.flush()
        command = [get_ptxas(90).path, "-v", "--gpu-name=sm_90a", source.name, "-o", "/dev/null"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stderr


def swizzles(kernel):
    """In bytes, of the operands that its wgmma instructions may read from shared memory."""
    return (
        set(re.findall(r"swizzlingByteWidth = (\d+)", kernel.asm["ttgir"])) if "wgmma" in kernel.asm["ptx"] else set()
    )


def forward_and_backward(attention, dtype, dim, value_dim=None, length=512, heads=(4, 2)):
    q = torch.zeros(2, heads[0], length, dim, dtype=dtype, requires_grad=True)
    k = torch.zeros(2, heads[1], length, dim, dtype=dtype, requires_grad=True)
    v = torch.zeros(2, heads[1], length, value_dim or dim, dtype=dtype, requires_grad=True)
    out = attention(q, k, v)
    out.backward(torch.zeros_like(out))
