"""Scores so large that float32 keeps little of them. The standard is PyTorch's math SDPA, which works in float32."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexattn
from flexattn import AuxRequest, flex_attention, flex_attention_paged, mods, reference
from tests.judge import TOLERANCE, assert_near, causal, check
from tests.packed import check_packed, make_batch
from tests.paged import make_cache, queries

LOWEST = torch.finfo(torch.float32).min


def half(backend, *shape, **options):
    return backend.qkv(*shape, **options, dtype=torch.float16)


def results(attention, inputs, grad):
    out = attention(*inputs)
    return out, *torch.autograd.grad(out, inputs, grad.to(out))


def math_sdpa(*inputs, **keywords):
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, **keywords)


@pytest.mark.parametrize("low", [LOWEST, -1e9])
@pytest.mark.parametrize(("length", "dim"), [(96, 16), (300, 128)])
def test_a_row_of_very_low_scores_has_weights_that_sum_to_1(backend, low, length, dim):
    qkv, bias = backend.qkv(1, 2, length, dim=dim), backend.learnable(2, length, length)
    with torch.no_grad():
        bias[0, 0], bias[0, -1], bias[:, 5, 7:] = low, low, low
        qkv[0] /= 4  # so that no score moves -1e9 to the next float
    grad, exact = torch.randn(1, 2, length, dim), [x.detach().cpu().float().requires_grad_() for x in (*qkv, bias)]
    got = results(flexattn.scaled_dot_product_attention, [*qkv, bias], grad)
    for name, ours, want in zip(("out", "dq", "dk", "dv", "bias"), got, results(math_sdpa, exact, grad), strict=True):
        assert_near(ours.cpu(), want, TOLERANCE[backend.dtype], 0, name)


@pytest.mark.parametrize(
    "options",
    [{}, {"deterministic": True}, {"kernel_options": {"fwd_BACKEND": "TORCH"}}],
    ids=["plain", "two", "mixed"],
)
@pytest.mark.parametrize("dim", [64, 256])
def test_such_rows_beside_a_sink_and_with_a_gradient_for_lse(backend, options, dim):
    """Their scores are exact, so float64 is the standard, except for lse."""
    qkv, sink = backend.qkv(1, 2, 200, dim=dim), backend.tensor([-(2.0**30), 0.5]).requires_grad_()
    score_mod = lambda s, b, h, q, kv: torch.where(q % 50 == 3, -(2.0**30), s)
    check(qkv, score_mod, mask_mod=causal, sink=sink, learnable=[sink], **options)


def test_such_rows_in_a_packed_batch(backend):
    score_mod = lambda s, b, h, q, kv: torch.where((q == 3) & (b + h == 2), -(2.0**30), s)
    check_packed(make_batch(backend, [70, 0, 140], padding=[3, 0, 5]), score_mod=score_mod, mask_mod=causal)


LARGE = {
    "a factor in the mod": (1, {"score_mod": lambda s, *_: s * 1e9}),
    "a factor after a sum": (1, {"score_mod": lambda s, b, h, q, kv: (s + kv % 2) * 1e9}),
    "a scale of 1e9": (1, {"scale": 1e9}),
    "a scale of 1e7": (1, {"scale": 1e7}),
    "a scale of 1e30": (1, {"scale": 1e30}),
    "a negative scale": (1, {"scale": -1e9}),
    "large inputs": (10_000, {}),
}


@pytest.mark.parametrize("case", LARGE)
def test_large_scores_choose_one_key(backend, case):
    """Small whole numbers make each product exact, and the first column keeps any two of a row apart."""
    gain, keywords = LARGE[case]
    q, k, v = (tensor.detach() for tensor in half(backend, 1, 2, 256, dim=64))
    q, k = q.round().clamp(-3, 3), k.round().clamp(-3, 3)
    q[..., 0], k[..., 0] = 1, backend.tensor(torch.randperm(256) / 256 + 1 / 512)
    gain = 2.0 ** (gain.bit_length() - 1)
    qkv, grad = [x.requires_grad_() for x in (q * gain, k * gain, v)], torch.randn(1, 2, 256, 64)
    got = results(lambda *qkv: flex_attention(*qkv, **keywords), qkv, grad)
    want = results(lambda *qkv: reference.flex_attention(*qkv, **keywords), qkv, grad.half())
    for name, ours, exact in zip(("out", "dq", "dk", "dv"), got, want, strict=True):
        assert_near(ours, exact, TOLERANCE[torch.float16], 1e-3, name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("case", LARGE)
def test_large_random_scores_stay_finite_and_sum_to_1(backend, case, dtype):
    gain, keywords = LARGE[case]
    if backend.name == "HOPPER" and dtype == torch.float32:
        dtype = torch.bfloat16
    q, k, v = backend.qkv(1, 2, 256, dim=64, dtype=dtype)
    out, aux = flex_attention(q * gain, k * gain, v, **keywords, return_aux=AuxRequest(True, True))
    gradients = torch.autograd.grad(out.sum(), (q, k, v))
    assert all(tensor.isfinite().all() for tensor in (out, *aux, *gradients))
    assert_near(gradients[2].double().sum(2), torch.full_like(v[:, :, 0], 256), TOLERANCE[dtype], 0, "weights")
    want, lse = reference.flex_attention(q * gain, k * gain, v, **keywords, return_lse=True)
    assert_near(out, want, TOLERANCE[dtype], 0, "out")
    assert_near(aux.lse, lse, 1e-6, 0, "lse")
    assert_near(aux.max_scores, lse, 1e-6, 0, "maximum")


@pytest.mark.parametrize("options", [{}, {"fwd_BACKEND": "TORCH"}], ids=["decoding", "mixed"])
def test_the_backward_finds_the_maximum_of_another_kernels_forward(backend, options):
    q, k, v = half(backend, 4, 2, 8, 300, dim=64)
    (dv,) = torch.autograd.grad(flex_attention(q, k, v, scale=1e9, kernel_options=options).sum(), v)
    assert_near(dv.double().sum(2), torch.full_like(v[:, :, 0], 8), TOLERANCE[v.dtype], 0, "weights")


@pytest.mark.parametrize(("cap", "height"), [(512.0, None), (2.0**30, None), (30.0, 2.0**30)])
def test_a_soft_cap_that_leaves_room_for_extreme_rows(backend, cap, height):
    """Every score is at the cap or at its negative."""
    q, k, v = half(backend, 1, 1, 200, dim=64)
    with torch.no_grad():
        q.sign_()[..., 0], k.sign_()[..., 0] = 0.5, 1  # so no product is 0
    sink = None if height is None else backend.tensor([height]).requires_grad_()
    score_mod = lambda s, *_: cap * torch.tanh(s * 1e9)
    check((q, k, v), score_mod, sink=sink)


@pytest.mark.parametrize("slope", [-1e6, -(2.0**12), 1e6])
def test_a_steep_slope(backend, slope):
    check(half(backend, 1, 1, 400), mods.alibi(backend.tensor([slope])), mask_mod=causal)


@pytest.mark.parametrize("height", [1e30, -1e30, -LOWEST, LOWEST])
def test_a_huge_sink(backend, height):
    sink = backend.tensor([height, 0.5]).requires_grad_()
    check(half(backend, 1, 2, 140), mask_mod=causal, sink=sink, learnable=[sink])


@pytest.mark.parametrize(
    "keywords", [{"scale": 1e9}, {"score_mod": lambda s, *_: s * 0 - 2.0**30}], ids=["high", "low"]
)
def test_split_keys_are_merged(backend, keywords):
    cache, query = (
        make_cache(backend, [500, 130], dtype=torch.float16),
        queries(backend, 2, 2, 1, 16, dtype=torch.float16),
    )
    out = flex_attention_paged(query, *cache, **keywords, kernel_options={"SPLIT_KV": 3})
    assert_near(out, reference.flex_attention_paged(query, *cache, **keywords), TOLERANCE[torch.float16], 0, "out")
