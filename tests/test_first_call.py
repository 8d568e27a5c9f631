"""A first forward compiles its own kernels and the backward's in threads, and leaves none to their launches."""

import threading
import time
import warnings
from unittest import mock

import pytest
import torch
import triton

import flexattn
from flexattn import flex_attention, flex_attention_varlen
from flexattn.runtime import execution, launcher, launches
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


@pytest.fixture
def compiled(monkeypatch):
    """The names of the kernels that are compiled or read from the disk, by whether that happens ahead."""
    names = {True: [], False: []}
    note = lambda src, **_: names[threading.current_thread().name.startswith("flexattn")].append(src.name)
    monkeypatch.setattr(triton.knobs.compilation, "listener", note)
    launcher._entry.cache_clear()
    launcher.cache.load_source.cache_clear()
    return names


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:flexattn. compiling the backward")
@pytest.mark.parametrize("attention", [with_learnable_bias, packed_with_sink])
def test_launches_find_their_kernels(name, attention, compiled):
    given, filters = inputs("cuda"), warnings.filters.copy()
    out = attention(*given)
    assert warnings.filters == filters
    ahead = list(compiled[True])
    out.backward(torch.ones_like(out))
    assert {"forward", "backward"} <= {word for name in ahead for word in name.split("_")}
    assert compiled == {True: ahead, False: []}


@pytest.fixture
def asked(monkeypatch):
    """For each new plan: its own launches and the foreseen ones, as Triton would tell their kernels apart."""

    def kind(argument):
        example = launches._example(argument)
        if isinstance(example, torch.Tensor):
            return example.dtype, example.data_ptr() % 16
        return example if isinstance(example, int) else getattr(example, "block_shape", None)

    def note(*lists):
        plans.append([[(one.kernel, one.options, [*map(kind, one.arguments)]) for one in own] for own in lists[:2]])

    plans = []
    monkeypatch.setattr(launches, "compiles_ahead", lambda device: True)
    monkeypatch.setattr(launches, "compile_all", note)
    monkeypatch.setattr(launches, "run", lambda *_: None)
    return plans


@pytest.mark.parametrize(("backend_name", "attention"), [("HOPPER", packed_with_sink), ("TRITON", with_learnable_bias)])
def test_a_forward_foresees_the_backwards_launches(backend_name, attention, asked):
    with offline.pretending("sm90", backend_name):
        out = attention(*inputs("cpu"))
        out.backward(torch.ones_like(out))
    (_, foreseen), (backward, _) = asked[-2:]
    assert len(backward) > 3 and foreseen == backward


def test_a_failure_to_look_ahead_is_told_once_and_the_call_goes_on(monkeypatch, asked):
    def fail(*_):
        raise NotImplementedError("no such step")

    monkeypatch.setattr(execution, "plan_backward", fail)
    with offline.pretending("sm90", "TRITON"), pytest.warns(flexattn.PerformanceWarning, match="no such step") as told:
        for dtype in (torch.float16, torch.bfloat16):
            flex_attention(*(tensor.to(dtype) for tensor in inputs("cpu")), enable_gqa=True)
    assert len(told) == 1
    assert [(len(own), len(foreseen)) for own, foreseen in asked] == [(1, 0)] * 2


def test_kernels_load_one_at_a_time():
    """Under Triton 3.6, a kernel could otherwise get another's launcher."""
    loading, crowds = [], []

    def load(grid):
        loading.append(grid)
        time.sleep(0.02)
        crowds.append(len(loading))
        loading.pop()

    kernel = mock.MagicMock()
    kernel.run.return_value.__getitem__.side_effect = load
    with offline.pretending("sm90", "TRITON"), mock.patch("flexattn.triton_private.write_in_turn"):
        launches.compile_all([launches.Launch(kernel, 1, [], {}) for _ in range(4)], [], torch.device("cpu"))
    assert crowds == [1] * 8


@pytest.mark.parametrize("backend_name", ["HOPPER", "TRITON"])
def test_a_short_call_takes_other_tiles_only_with_many_heads(backend_name, asked):
    def kernels(batch, length):
        q = torch.zeros(batch, 4, length, 64, dtype=torch.float16)
        flex_attention(q, q, q)
        ((kernel, options, arguments),) = asked[-1][0]
        return kernel, options, [argument for argument in arguments if isinstance(argument, list)]

    with offline.pretending("sm90", backend_name):
        assert kernels(2, 300) == kernels(2, 49) == kernels(40, 300) != kernels(40, 49)
