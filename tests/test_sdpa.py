"""`scaled_dot_product_attention`, against PyTorch's own in float64."""

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as pytorch_sdpa

import flexattn
from flexattn import scaled_dot_product_attention as sdpa
from tests.judge import TOLERANCE, assert_gradients, assert_near, counted, on, seeded


def check(qkv, attn_mask=None, attention=sdpa, truth=pytorch_sdpa, **options):
    learnable = [attn_mask] if attn_mask is not None and attn_mask.requires_grad else []
    out = attention(*qkv, attn_mask, **options)
    exact = [tensor.detach().double().requires_grad_() for tensor in qkv]
    exact_mask = attn_mask.double() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    want, grad = truth(*exact, exact_mask, **options), torch.randn_like(out)
    assert out.dtype == qkv[0].dtype
    assert_near(out, want, TOLERANCE[out.dtype], 0, "out")
    got = torch.autograd.grad(out, [*qkv, *learnable], grad)
    assert_gradients(got, [want], [*exact, *learnable], [grad], TOLERANCE[out.dtype])


@pytest.mark.parametrize("lengths", [(40, 70), (70, 40)])
def test_causal_is_top_left(backend, lengths):
    check(backend.qkv(2, 4, *lengths, kv_heads=2), is_causal=True, enable_gqa=True, scale=0.3)


def test_bool_mask_with_an_empty_row(backend):
    visible = torch.rand(2, 1, 40, 70) < 0.5
    visible[1, 0, 3] = False
    check(backend.qkv(2, 2, 40, 70), visible.to(backend.device))


def test_learnable_mask_that_hides_pairs_and_a_row(backend):
    bias = torch.randn(2, 40, 70).masked_fill(torch.rand(40, 70) < 0.3, -torch.inf)
    bias[1, 3] = -torch.inf
    check(backend.qkv(2, 2, 40, 70), bias.to(backend.device).requires_grad_())


def test_mask_that_hides_with_the_lowest_float(backend):
    """Whole tiles hold it before the first visible key, and it overflows when multiplied by log2(e)."""
    bias = torch.zeros(2, 1, 1, 300, device=backend.device)
    bias[1, ..., :280] = torch.finfo(torch.float32).min
    check(backend.qkv(2, 2, 40, 300), bias)


@pytest.mark.parametrize(
    "shape", [(9, 11), (1, 11), (9, 1), (3, 1, 1), (2, 1, 1, 1, 11), (4, 1, 9, 11), (2, 4, 3, 9, 11)]
)
@pytest.mark.parametrize("floats", [False, True])
def test_masks_broadcast(shape, floats):
    qkv = [torch.randn(2, 4, 3, length, 8, requires_grad=True) for length in (9, 11, 11)]
    check(qkv, torch.randn(shape, requires_grad=True) if floats else torch.rand(shape) < 0.7)


def test_an_expanded_mask_gets_each_entry_s_gradient():
    check(on("cpu").qkv(2, 2, 9), torch.randn(9, 9, requires_grad=True).expand(2, 2, 9, 9))


@pytest.mark.parametrize(
    "leading",
    [
        [(), (), ()],
        [(3,), (3,), (3,)],
        [(2, 3), (), ()],
        [(2, 3), (1, 3), (2, 1)],
        [(1, 1), (2, 3), (2, 3)],
        [(3,), (2, 1), (2, 1)],
        [(2, 1, 3), (1, 4, 3), (4, 1)],
    ],
    ids=str,
)
def test_inputs_broadcast(leading):
    sizes = [(9, 8), (11, 8), (11, 5)]
    qkv = [torch.randn(*first, *last, requires_grad=True) for first, last in zip(leading, sizes, strict=True)]
    check(qkv, is_causal=True)


def test_mods_join_the_mask_and_causality(backend):
    cap, even = flexattn.mods.soft_cap(2.0), lambda b, h, q, kv: kv % 2 == 0

    def truth(q, k, v, bias):
        both = lambda s, b, h, q, kv: cap(s, b, h, q, kv) + bias[q, kv]
        return flexattn.reference.flex_attention(
            q, k, v, both, mask_mod=flexattn.and_masks(even, flexattn.masks.causal)
        )

    attention = lambda *args: sdpa(*args, is_causal=True, score_mod=cap, mask_mod=even)
    check(backend.qkv(), backend.learnable(70, 70), attention, truth)


def test_dropout_is_flex_attention_s():
    qkv = on("cpu").qkv()
    dropped = seeded(sdpa)(*qkv, None, 0.5)
    assert torch.equal(dropped, seeded(flexattn.flex_attention)(*qkv, dropout_p=0.5))
    assert not torch.equal(dropped, sdpa(*qkv))


def test_nested_tensors():
    parts = [torch.randn(length, 2, 8) for length in (5, 9)]
    tokens = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    for got, part in zip(sdpa(tokens, tokens, tokens, is_causal=True).unbind(), parts, strict=True):
        torch.testing.assert_close(got, pytorch_sdpa(*[part.transpose(0, 1)] * 3, is_causal=True))


@pytest.mark.parametrize("floats", [False, True])
def test_compiled(target, floats):
    compiled, counter = counted(sdpa, target, dynamic=True)
    for length in (40, 50):
        bias = target.learnable(2, 1, length, 70)
        check(target.qkv(2, 3, length, 70), bias if floats else bias > 0, compiled)
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"attn_mask": torch.ones(9, 10)}, ValueError, r"\(9, 10\), but must broadcast to \(1, 4, 9, 9\)"),
        ({"attn_mask": torch.ones(2, 1, 1, 9, 9)}, ValueError, "must broadcast"),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.int32)}, ValueError, "bool or floating-point"),
        ({"attn_mask": flexattn.masks.causal}, TypeError, "goes in mask_mod"),
        ({"attn_mask": causal_lower_right(9, 9)}, TypeError, "CausalBias"),
        ({"key": torch.ones(1, 2, 9, 16), "value": torch.ones(1, 2, 9, 16)}, ValueError, "enable_gqa=True"),
        ({"key": torch.ones(1, 3, 9, 16), "enable_gqa": True}, ValueError, "key has 3 heads and value has 4"),
        ({"query": torch.ones(16)}, ValueError, "query must be"),
        ({"is_causal": True, "mask_mod": lambda b, h, q, kv: q - kv}, flexattn.ModError, "test_sdpa.py.*one bool"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        sdpa(**dict(zip(("query", "key", "value"), on("cpu").qkv(1, 4, 9), strict=True)) | change)
