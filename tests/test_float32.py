"""float32 on a GPU, whose products a Hopper card splits for its tensor cores."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from flexattn import flex_attention, reference
from tests.judge import TOLERANCE, assert_near, causal, on

pytestmark = pytest.mark.gpu
GPU = on("cuda", torch.float32)


def results(attention, qkv, grad, **keywords):
    leaves = [tensor.detach().to(grad.dtype).requires_grad_() for tensor in qkv]
    out = attention(*leaves, **keywords)
    return out.detach(), *torch.autograd.grad(out, leaves, grad)


def check_out_and_dv(qkv, **keywords):
    """In these cases dq or dk is 0, or among float32's subnormal numbers."""
    grad = torch.randn_like(qkv[0])
    got = results(flex_attention, qkv, grad, **keywords)
    want = results(reference.flex_attention, qkv, grad.double(), **keywords)
    for name, place in (("out", 0), ("dv", 3)):
        assert_near(got[place], want[place], TOLERANCE[torch.float32], 0, name)


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [32, 64, 128])
def test_the_error_is_at_most_sdpas(dim):
    (q, k, v), grad = GPU.qkv(1, 4, 1024, dim=dim), torch.randn(1, 4, 1024, dim, device="cuda")
    for scale in (0.1, 1, 4, 16):
        qkv = q * scale, k * scale, v
        want = results(reference.flex_attention, qkv, grad.double(), mask_mod=causal)
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            theirs = results(scaled_dot_product_attention, qkv, grad, is_causal=True)
        ours = results(flex_attention, qkv, grad, mask_mod=causal)
        ratios = [
            float((x - exact).norm() / (y - exact).norm()) for x, y, exact in zip(ours, theirs, want, strict=True)
        ]
        assert max(ratios) <= 1, (scale, ratios)


@pytest.mark.parametrize(
    "factors", [(2.0**-122, 2.0**120, 1), (2.0**120, 2.0**-122, 1), (1, 1, 2.0**-122), (1, 1, 2.0**110)], ids=str
)
def test_tiny_and_huge_inputs_keep_their_precision(factors):
    check_out_and_dv([tensor * factor for tensor, factor in zip(GPU.qkv(1, 2, 100, dim=64), factors, strict=True)])


def test_infinities_and_nan_go_where_they_would():
    q, k, v = (tensor.detach() for tensor in GPU.qkv(1, 2, 100, dim=64))
    q[0, 0, 7, 1], v[0, 0, 3, 2], v[0, 0, 90, 5] = torch.nan, torch.inf, -torch.inf
    q[0, 1, :, 0], k[0, 1, 40, 0] = 1.5, -torch.inf  # which hides that key
    want = (q.double() @ k.double().mT / 8).softmax(-1) @ v.double()
    assert want[0, 1].isfinite().all() and want[0, 0, 0].isinf().sum() == 2
    torch.testing.assert_close(flex_attention(q, k, v).double(), want, atol=1e-5, rtol=1e-5, equal_nan=True)


@pytest.mark.parametrize("q_len", [100, 3], ids=["ordinary", "decoding"])
def test_the_backward_finds_an_extreme_score_to_the_last_bit(q_len):
    check_out_and_dv(GPU.qkv(1, 2, q_len, 100, dim=64), scale=1e9)
