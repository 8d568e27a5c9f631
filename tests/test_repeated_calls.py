"""A call that keeps coming skips the host's work. Whatever has changed must still be seen."""

import functools
import gc
import types
import weakref
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad

from flexattn import BlockMask, and_masks, flex_attention, masks, mods, reference
from flexattn.compiler.target import interpreting
from flexattn.runtime import plans
from flexattn.runtime.script import Script
from flexattn.sparsity import work_lists
from flexattn.tracing.recorder import Recorder
from tests.judge import assert_near, causal, check, listed_causal, on
from tests.packed import check_packed, make_batch
from tests.test_mask_analysis import brute_force

CPU = on("cpu")
WINDOW = 3


def spying(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def check_repeatedly(make_qkv, *args, **keywords):
    """Returns whether the last call traced its mods, and whether it wrote a plan."""
    check(make_qkv(), *args, **keywords)
    return checked_work(lambda: check(make_qkv(), *args, **keywords))


def checked_work(action):
    with spying(Recorder, "finish") as traces, spying(Script, "finish") as planning:
        action()
    return traces.called, planning.called


def test_a_later_call_only_repeats_the_launches(backend):
    table, mask = backend.learnable(1, 9), backend.mask(listed_causal, 40)
    work = check_repeatedly(lambda: backend.qkv(1, 1, 40), mods.relative_bias(table), mask, learnable=[table])
    assert work == (False, False)
    table, mask = backend.learnable(1, 9), backend.mask(listed_causal, 40)
    for _ in range(2):  # a new mask has its work lists made, and then read
        check(backend.qkv(1, 1, 40), mods.relative_bias(table), mask, learnable=[table])


def test_repeated_launches_read_new_offsets(backend):
    step = lambda lengths: check_packed(make_batch(backend, lengths, heads=(1, 1)))
    step([9, 11])
    assert checked_work(lambda: step([20, 0])) == checked_work(lambda: step([3, 17])) == (False, False)


def test_a_mask_that_is_built_again_reads_new_tensors_numbers_and_sizes(backend):
    def build(width=9, length=48, **keywords):
        ids = torch.randint(4, (48,)).sort().values
        mod_on = lambda ids: lambda b, h, q, kv: (ids[q] == ids[kv]) & (q - kv < width)
        mask = backend.mask(mod_on(ids.to(backend.device)), length, 48, BLOCK_SIZE=16, **keywords)
        assert torch.equal(mask._states.cpu(), brute_force(mod_on(ids), (1, 1, length, 48), (16, 16), **keywords))

    assert [checked_work(build) for _ in range(2)] == [(True, True), (False, False)]
    assert not checked_work(lambda: build(length=20))[0]
    build(length=20)
    build(length=20, align="bottom_right")
    build(width=-20)


def test_a_packed_mask_that_is_built_again_reads_new_offsets(backend):
    for lengths in ([9, 31], [40, 0], [17, 23]):
        batch = make_batch(backend, lengths, heads=(1, 1))
        work = checked_work(lambda batch=batch: batch.mask(listed_causal, BLOCK_SIZE=16))
    assert work == (False, False)
    check_packed(batch, block_mask=batch.mask(listed_causal, BLOCK_SIZE=16))


def test_a_mask_that_computes_on_its_own_is_always_traced():
    limit = torch.zeros(1)
    for blocks in range(1, 5):
        limit.add_(4)
        mask = CPU.mask(lambda b, h, q, kv: kv < limit.sum(), 4, 16, BLOCK_SIZE=4)
        assert mask.to_dense().sum() == blocks


def test_launches_are_not_repeated_for_other_layouts_or_numbers(backend):
    def call(q, k, v, zero=0.0, **keywords):
        arguments = (q, k, v, lambda s, *_: s * (s.new_ones(()).copysign(s.new_full((), zero)) + 2))
        assert_near(
            flex_attention(*arguments, **keywords), reference.flex_attention(*arguments, **keywords), 2e-3, 0, ""
        )

    q, k, v = (tensor.detach() for tensor in backend.qkv(1, 1, 16))
    for _ in range(4):
        call(q, q, q)
    for _ in range(4):
        call(q, k, v)
    call(q, k.mT, v)
    call(q, torch.cat([k.new_zeros(1), k.flatten()])[1:].view_as(k), v)
    call(q, k, v, zero=-1.0 if interpreting() else -0.0)  # the interpreter drops the sign of an argument of 0
    call(q, k, v, scale=0.1)


@pytest.mark.gpu
def test_repeated_calls_on_other_streams_and_in_graphs(name):
    gpu = on("cuda")
    mask, stream = gpu.mask(listed_causal, 300), torch.cuda.Stream()
    assert check_repeatedly(lambda: gpu.qkv(1, 2, 300), block_mask=mask) == (False, False)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        assert check_repeatedly(lambda: gpu.qkv(1, 2, 300), block_mask=mask) == (False, False)
        qkv, graph = gpu.qkv(1, 2, 300), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        out = flex_attention(*qkv, block_mask=mask)
    work_lists._kept.clear()
    torch.cuda.empty_cache()
    graph.replay()
    assert_near(out, reference.flex_attention(*qkv, block_mask=mask), 2e-3, 0, "out")


@pytest.mark.gpu
@pytest.mark.hopper
def test_repeated_calls_through_the_launcher_of_later_tritons(monkeypatch):
    gpu = on("cuda")
    mask = gpu.mask(listed_causal, 300)
    check(gpu.qkv(1, 2, 300), block_mask=mask)  # compiles under the true version
    monkeypatch.setattr("triton.__version__", "3.8.0")
    plans.plans_for.cache_clear()
    assert check_repeatedly(lambda: gpu.qkv(1, 2, 300), block_mask=mask) == (False, False)


@pytest.mark.gpu
def test_repeated_calls_follow_the_switches(monkeypatch):
    gpu = on("cuda")
    qkv, bias = gpu.qkv(1, 2, 300), gpu.learnable(300)
    step = lambda: check(qkv, lambda s, b, h, q, kv: s + bias[kv], learnable=[bias])
    assert [checked_work(step)[1] for _ in range(2)] == [True, False]
    monkeypatch.setenv("FLEXATTN_BACKEND", "TRITON")
    assert [checked_work(step)[1] for _ in range(2)] == [True, False]
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        assert checked_work(step)[1]
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.gpu
def test_a_repeated_call_takes_no_more_memory(name):
    gpu = on("cuda")
    qkv, peaks = gpu.qkv(1, 3, 2048), []
    for _ in range(4):
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(flex_attention(*qkv).sum(), qkv)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[3] <= peaks[0]


def test_no_tensor_is_kept(backend):
    """Without autograd's thread for a GPU, which lets go of the gradients a little after it hands them over."""
    gc.disable()
    torch.autograd.set_multithreading_enabled(False)
    try:
        for _ in range(4):
            qkv, slopes = backend.qkv(1, 1, 16), backend.learnable(1)
            out = flex_attention(*qkv, mods.alibi(slopes))
            references = [*map(weakref.ref, (*qkv, slopes, out, *torch.autograd.grad(out.sum(), [*qkv, slopes])))]
            del qkv, slopes, out
            assert [reference() for reference in references] == [None] * 9
    finally:
        torch.autograd.set_multithreading_enabled(True)
        gc.enable()


def small():
    return CPU.qkv(1, 2, 8)


def test_a_new_function_of_the_same_code_is_not_traced():
    def step():
        slopes, ids = CPU.learnable(2), torch.randint(2, (8,))
        check(small(), mods.alibi(slopes), mask_mod=and_masks(causal, masks.documents(ids)), learnable=[slopes])

    assert [checked_work(step)[0] for _ in range(3)] == [True, False, False]


def test_a_partial_is_traced_only_when_its_arguments_change():
    def window(slopes, s, b, h, q, kv, *, width):
        return s + slopes[h] * (q - kv).clamp(max=width)

    def step(width):
        slopes = CPU.learnable(2)
        return checked_work(lambda: check(small(), functools.partial(window, slopes, width=width), learnable=[slopes]))

    assert [step(width)[0] for width in (3, 3, 1, 3)] == [True, False, True, False]


def test_changed_numbers_are_seen(monkeypatch):
    closed, listed = 3, [3]

    def inner(q, kv, default=3):
        return (q - kv < closed) & (q - kv < listed[0]) & (q - kv < WINDOW) & (q - kv < default)

    mask_mod = lambda b, h, q, kv: inner(q, kv)
    assert check_repeatedly(small, mask_mod=mask_mod) == (False, False)
    closed = 2
    check(small(), mask_mod=mask_mod)
    closed, listed[0] = 3, 2
    check(small(), mask_mod=mask_mod)
    listed[0], inner.__defaults__ = 3, (2,)
    check(small(), mask_mod=mask_mod)
    inner.__defaults__ = (3,)
    monkeypatch.setitem(globals(), "WINDOW", 2)
    check(small(), mask_mod=mask_mod)


def as_attribute(size):
    return lambda s, *_: s * size.value


@pytest.mark.parametrize(
    "make_mod",
    [
        lambda t: lambda s, b, h, q, kv: s * t.exp()[h],
        lambda t: lambda s, b, h, q, kv: s * float(t[0]),
        lambda t: lambda s, b, h, q, kv: s * t.tolist()[0],
        lambda t: lambda s, b, h, q, kv: s if t[0] > 1 else -s,
        lambda t: lambda s, b, h, q, kv: s * t[0],
        lambda t: functools.partial(lambda factor, s, *_: s * factor.sum(), t),
        lambda t: as_attribute(types.SimpleNamespace(value=t[0])),
    ],
)
def test_mods_that_compute_on_their_own_are_always_traced(make_mod):
    factors = torch.ones(2)
    score_mod = make_mod(factors)
    assert check_repeatedly(small, score_mod)[0]
    factors += 1
    check(small(), score_mod)


def test_side_effects_happen_at_every_call():
    calls = [0]

    def counting(s, *_):
        calls[0] += 1
        return s

    for _ in range(4):
        calls[0] = 0
        flex_attention(*small(), counting)
        assert calls == [1]


def test_a_changed_mask_is_seen():
    mask = CPU.mask(causal, 8)
    assert check_repeatedly(small, block_mask=mask) == (False, False)
    mask.mask_mod = masks.sliding_window(2)
    check(small(), block_mask=mask)
    mask.mask_mod = causal
    mask.kv_num_blocks.zero_()
    assert not flex_attention(*small(), block_mask=mask).any()
    with pytest.raises(ValueError, match="built for lengths"):
        flex_attention(*small(), block_mask=CPU.mask(causal, 9))
    check_repeatedly(small, block_mask=BlockMask.from_block_map(torch.ones(1, 1, 1, 1, dtype=torch.bool), 8))


def test_dropout_autocast_and_checks_are_not_skipped():
    qkv = small()
    outs = [flex_attention(*qkv, dropout_p=0.5) for _ in range(4)]
    assert not torch.equal(outs[2], outs[3])
    assert check_repeatedly(small) == (False, False)
    with torch.autocast("cpu", torch.bfloat16):
        assert [flex_attention(*qkv).dtype for _ in range(3)] == [torch.bfloat16] * 3
    with pytest.raises(ValueError, match="cast them to one dtype"):
        flex_attention(qkv[0], qkv[1].double(), qkv[2])


def test_a_tangent_is_never_dropped():
    q, k, v = (tensor.detach() for tensor in small())
    for _ in range(3):
        flex_attention(q, k, v)
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(flex_attention(q, k, forward_ad.make_dual(v, 2 * v)))
    torch.testing.assert_close(tangent, 2 * out)
