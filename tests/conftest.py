import gc
import os

import pytest
import torch

from flexattn.compiler.target import has_triton, interpreting
from flexattn.runtime import plans, spec
from flexattn.tracing import fingerprints
from tests.judge import Backend, on

HAS_GPU = torch.cuda.is_available()
HAS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)

BACKENDS = [
    pytest.param(Backend("TORCH", "cpu", torch.float32), id="torch"),
    pytest.param(Backend("TRITON", "cpu", torch.float32), id="interpreter", marks=pytest.mark.interpreted),
    pytest.param(Backend("TRITON", "cuda", torch.float16), id="triton", marks=pytest.mark.gpu),
    pytest.param(Backend("HOPPER", "cuda", torch.float16), id="hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
]

#: These start first, so that parallel workers end together.
SLOWEST = (
    "test_far_positions_in_half_precision",
    "test_random_programs",
    "test_values_and_gradients",
    "test_second_process_compiles_nothing",
)

NEED_TRITON = [f"test_{name}.py" for name in ("first_call", "gpu", "hopper_registers", "offline_compilation", "plans")]
NEED_TRITON.append("test_offline_tangents.py")
collect_ignore = [] if has_triton() else NEED_TRITON


def pytest_configure(config):
    gc.set_threshold(100_000)  # at the default, walking torch's objects takes a twentieth of the run
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(1)
        os.environ["OMP_NUM_THREADS"] = "1"  # for a test's own processes, whose threads would spin for a busy core
    if interpreting() and has_triton():
        from tests import interpreter

        interpreter.speed_up()


def pytest_collection_modifyitems(config, items):
    """The interpreter replaces Triton for a whole process, so a run has either its tests or all the others."""
    kept = [item for item in items if bool(item.get_closest_marker("interpreted")) == interpreting()]
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = sorted(kept, key=lambda item: item.originalname not in SLOWEST)
    for item in items:
        for marker, present in (("gpu", HAS_GPU), ("hopper", HAS_HOPPER), ("interpreted", has_triton())):
            if item.get_closest_marker(marker) and not present:
                item.add_marker(pytest.mark.skip(reason=f"this machine cannot run {marker} tests"))


def pytest_runtest_teardown():
    """After an illegal access every later test of the process would fail. A worker that ends is replaced."""
    if "PYTEST_XDIST_WORKER" in os.environ and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    torch.compiler.reset()
    fingerprints._known.cache_clear()
    spec._steady_ints.clear()  # or which ints are compiled in would go by the tests that ran before
    plans.plans_for.cache_clear()  # some tests patch what a planner takes for constant


@pytest.fixture(params=BACKENDS)
def backend(request, monkeypatch):
    """Makes its backend the default."""
    monkeypatch.setenv("FLEXATTN_BACKEND", request.param.name)
    return request.param


@pytest.fixture(params=["TRITON", pytest.param("HOPPER", marks=pytest.mark.hopper)])
def name(request, monkeypatch):
    """Of a backend for the GPU, which it makes the default."""
    monkeypatch.setenv("FLEXATTN_BACKEND", request.param)
    return request.param


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(
    params=[
        pytest.param(("TORCH", "cpu"), id="torch"),
        pytest.param(("TRITON", "cuda"), id="triton", marks=pytest.mark.gpu),
        pytest.param(("HOPPER", "cuda"), id="hopper", marks=[pytest.mark.gpu, pytest.mark.hopper]),
    ]
)
def target(request, monkeypatch):
    """A backend that `torch.compile` can reach, which the interpreter is not."""
    monkeypatch.setenv("FLEXATTN_BACKEND", request.param[0])
    return on(request.param[1])
