"""`deterministic`."""

import pytest
import torch

from flexattn import BlockMask, flex_attention, flex_attention_varlen, reference
from tests.judge import TOLERANCE, assert_near, causal, check, on
from tests.packed import check_packed, make_batch
from tests.test_captured_gradients import BIASES
from tests.test_simplifier import half

GPU = on("cuda")
KINDS = ["constant", "by query", "by key", "by diagonal", "shared pair", "own pair", "general"]


def all_kinds(backend, kinds):
    """The tables, and a mod that applies them in turn."""
    tables = [backend.learnable(*BIASES[kind][0]) for kind in kinds]
    steps = [BIASES[kind][1](table) for kind, table in zip(kinds, tables, strict=True)]

    def score_mod(score, *indices):
        for step in steps:
            score = step(score, *indices)
        return score

    return tables, score_mod


def assert_same_gradients(qkv, tables, grad, **keywords):
    """Each is held to its own size."""
    out = flex_attention(*qkv, **keywords, deterministic=True)
    exact = reference.flex_attention(*(tensor.double() for tensor in qkv), **keywords)
    got, want = (torch.autograd.grad(result, [*qkv, *tables], grad.to(result)) for result in (out, exact))
    for number, (ours, truth) in enumerate(zip(got, want, strict=True)):
        assert_near(ours, truth, 2 * TOLERANCE[out.dtype], 0, f"gradient {number}")


@pytest.mark.parametrize("kinds", [KINDS[:4], KINDS[4:]], ids=["reduced", "by pair"])
def test_captured_gradients_are_right(backend, kinds):
    (tables, score_mod), qkv = all_kinds(backend, kinds), half(backend, 2, 4, 270, 140, kv_heads=2)
    keywords = {"score_mod": score_mod, "mask_mod": causal, "enable_gqa": True}
    assert_same_gradients(qkv, tables, torch.randn_like(qkv[0]), **keywords)


def test_each_tensor_keeps_its_precision_at_any_size(backend):
    tiny, huge, unused = (backend.learnable(1, 99) for _ in range(3))
    tiny.data *= 1e20
    huge.data *= 1e-20
    score_mod = lambda s, b, h, q, kv: s + tiny[h, kv] * 1e-20 + huge[h, q - kv] * 1e20 + unused[h, kv] * (kv > 99)
    qkv = half(backend, 1, 1, 50)
    assert_same_gradients(qkv, [tiny, huge, unused], torch.randn_like(qkv[0]), score_mod=score_mod)


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_captured_gradient(backend, bad):
    """Or a loss scaler would miss it."""
    table = backend.learnable(70)
    out = flex_attention(*backend.qkv(1, 1), lambda s, b, h, q, kv: s + table[kv], deterministic=True)
    grad = torch.ones_like(out)
    grad[0, 0, 9, 0] = bad
    assert not torch.autograd.grad(out, table, grad)[0].isfinite().any()


def test_packed(backend):
    tables, score_mod = all_kinds(backend, ["by key", "by diagonal"])
    batch = make_batch(backend, [140, 67], [90, 0], padding=[5, 0], heads=(2, 1))
    check_packed(batch, tables, score_mod=score_mod, mask_mod=causal, enable_gqa=True, deterministic=True)


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(128, 128), (40, 80)])
def test_gradients_of_the_inputs_are_right(name, dims):
    qkv = GPU.qkv(2, 4, 333, 500, dims[0], value_dim=dims[1], kv_heads=2, kv_batch=1)
    check(qkv, enable_gqa=True, deterministic=True)
    check(qkv, lambda s, *_: 9 * torch.tanh(s / 9), mask_mod=causal, enable_gqa=True, deterministic=True)


def large_case(layout):
    """The inputs, with the learnable ones last, and the attention."""
    table, slope, spread, sink = GPU.learnable(8, 8192), GPU.learnable(8), GPU.learnable(64), GPU.learnable(8)
    score_mod = lambda s, b, h, q, kv: s + table[h, q - kv] + slope[h] * (kv - q) / 4096 + spread[(q ^ kv) & 63]
    keywords, qkv = {"score_mod": score_mod, "enable_gqa": True, "sink": sink}, GPU.qkv(2, 8, 4096, dim=64, kv_heads=2)
    attention, keywords["mask_mod"] = flex_attention, causal
    if layout == "block-sparse":
        keywords |= {
            "block_mask": BlockMask.from_block_map(GPU.tensor(torch.rand(2, 8, 32, 32) < 0.3)),
            "mask_mod": None,
        }
    if layout == "packed":
        batch = make_batch(GPU, [4000, 1, 2500, 1700], padding=[0, 9, 3, 0], heads=(8, 2), dims=(64, 64))
        attention, qkv, keywords = flex_attention_varlen, batch.qkv, keywords | batch.offsets
    return [*qkv, table, slope, spread, sink], lambda **more: attention(*qkv, **keywords, **more)


def which_differ(inputs, out, runs):
    grad = torch.randn_like(out)
    first, *others = (torch.autograd.grad(out, inputs, grad, retain_graph=True) for _ in range(runs))
    return [any(not torch.equal(first[n], other[n]) for other in others) for n in range(len(inputs))]


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["causal", "block-sparse", "packed"])
def test_twenty_runs_are_equal_where_the_default_differs(name, layout):
    inputs, attention = large_case(layout)
    assert not any(which_differ(inputs, attention(deterministic=True), 20))
    assert which_differ(inputs, attention(), 20) == [name == "HOPPER", False, False, True, True, True, False]


@pytest.mark.gpu
def test_deterministic_algorithms_are_followed():
    inputs, attention = large_case("causal")
    torch.use_deterministic_algorithms(True)
    try:
        assert not any(which_differ(inputs, attention(), 3))
        assert any(which_differ(inputs, attention(deterministic=False), 3))
    finally:
        torch.use_deterministic_algorithms(False)
