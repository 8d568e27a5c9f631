"""A first forward compiles its own kernels and the backward's in threads, and leaves none to their launches."""

import contextlib
import threading
import warnings

import pytest
import torch
import triton

import flexattn
from flexattn import flex_attention, flex_attention_varlen
from flexattn.runtime import execution, launcher, rehearsal
from tests import offline
from tests.judge import causal


def with_learnable_bias(q, k, v):
    table = torch.zeros(4, 1024, device=q.device, requires_grad=True)
    bias = lambda score, b, h, q_idx, kv_idx: score - table[h, q_idx - kv_idx + 512].abs()
    return flex_attention(q, k, v, bias, mask_mod=causal, enable_gqa=True, deterministic=True)


def packed_with_sink(q, k, v):
    offsets = torch.tensor([0, 100, 512], dtype=torch.int32, device=q.device)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
    sink, halved = torch.zeros(4, device=q.device), lambda score, *_: -(score / 2)
    return flex_attention_varlen(q, k, v, offsets, offsets, score_mod=halved, enable_gqa=True, sink=sink)


def inputs(device):
    return [torch.randn(2, heads, 512, 64, device=device).half().requires_grad_() for heads in (4, 2, 2)]


@pytest.fixture(autouse=True)
def nothing_rehearsed(monkeypatch):
    monkeypatch.setattr(rehearsal, "_rehearsed", set())


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that are compiled or read from the disk, by whether that happens ahead."""
    names = {True: [], False: []}
    note = lambda src, **_: names[threading.current_thread().name.startswith("flexattn")].append(src.name)
    monkeypatch.setattr(triton.knobs.compilation, "listener", note)
    launcher._entry.cache_clear()
    launcher.cache.load_source.cache_clear()
    return names


@contextlib.contextmanager
def rehearsing_on_cpu(monkeypatch, backend):
    forward = execution.forward
    monkeypatch.setattr(execution, "forward", lambda call: rehearsal.compile_ahead(call) or forward(call))
    with offline.compiling("sm90", backend):
        yield


def assert_nothing_left(compiled):
    assert {"forward", "backward"} <= {word for name in compiled[True] for word in name.split("_")}
    assert [name for name in compiled[False] if "classify" not in name] == []


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:flexattn. compiling kernels one at a time")
@pytest.mark.parametrize("attention", [with_learnable_bias, packed_with_sink])
def test_launches_find_their_kernels(name, attention, compiled):
    given, filters = inputs("cuda"), warnings.filters.copy()
    out = attention(*given)
    assert warnings.filters == filters
    out.backward(torch.ones_like(out))
    assert_nothing_left(compiled)


@pytest.mark.offline
@pytest.mark.parametrize(("backend_name", "attention"), [("HOPPER", packed_with_sink), ("TRITON", with_learnable_bias)])
def test_launches_would_find_their_kernels(backend_name, attention, compiled, monkeypatch):
    with rehearsing_on_cpu(monkeypatch, backend_name):
        out = attention(*inputs("cpu"))
        out.backward(torch.ones_like(out))
    assert_nothing_left(compiled)


def test_a_failure_to_look_ahead_is_told_once_and_the_call_goes_on(monkeypatch):
    def fail(call):
        raise NotImplementedError("no meta kernel")

    launched = []
    monkeypatch.setattr(rehearsal, "_without_values", fail)
    with rehearsing_on_cpu(monkeypatch, "TRITON"), pytest.warns(flexattn.PerformanceWarning, match="no meta") as told:
        monkeypatch.setattr(launcher.Template, "launch", lambda template, *_, **__: launched.append(template))
        for _ in range(2):
            flex_attention(*inputs("cpu"), enable_gqa=True)
    assert len(told) == 1
    assert len(launched) == 2
