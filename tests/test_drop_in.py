"""Imports, numbers, dtypes and tools, as PyTorch and flash-attn take them."""

import functools

import numpy as np
import pytest
import torch
from torch._dynamo.comptime import comptime
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

import flexattn
from flexattn import BlockMask, create_block_mask, flex_attention, reference
from tests.judge import TOLERANCE, assert_near, causal, check, counted, listed_causal, on

CPU = on("cpu")
INTEGERS = {"numpy": np.int64, "tensor": torch.tensor}


def test_every_name_of_pytorchs_flex_can_be_imported():
    own = [name for name in vars(torch_flex) if name.startswith("_") and not name.startswith("__")]
    assert {"_mask_mod_signature", "_DEFAULT_SPARSE_BLOCK_SIZE"} < set(own)
    assert not [name for name in own + torch_flex.__all__ if not hasattr(flexattn, name)]
    from flexattn import _identity

    check(CPU.qkv(), _identity)
    with pytest.raises(ImportError, match="_no_such_name"):
        from flexattn import _no_such_name  # noqa: F401


@pytest.mark.parametrize("kind", INTEGERS)
def test_sizes_of_other_types(kind):
    n = INTEGERS[kind]
    built = create_block_mask(listed_causal, n(2), n(2), n(70), n(90), "cpu", (n(32), n(64)))
    listed = BlockMask.from_kv_blocks(
        built.kv_num_blocks, built.kv_indices, built.full_kv_num_blocks, built.full_kv_indices,
        (n(32), n(64)), listed_causal, (n(70), n(90)),
    )  # fmt: skip
    mapped = BlockMask.from_block_map(
        torch.ones(1, 1, 3, 3, dtype=torch.bool), n(32), mask_mod=causal, seq_lengths=(n(70), n(90))
    )
    for mask in (built, listed, mapped):
        assert {type(size) for size in (*mask.seq_lengths, *mask.BLOCK_SIZE)} == {int}
        check(CPU.qkv(2, 2, 70, 90), block_mask=mask, truth={"block_mask": None, "mask_mod": causal})
    assert built[n(1)].shape == (1, 2, 70, 90)
    offsets = torch.tensor([0, 30, 70])
    assert flexattn.create_varlen_block_mask(causal, offsets, offsets, n(70), n(70), n(2)).seq_lengths == (70, 70)
    with pytest.raises(ValueError, match="Q_LEN is"):
        create_block_mask(causal, 1, 1, n(70) / 2, 90, "cpu")


@pytest.mark.parametrize("make", [np.float32, torch.tensor, lambda x: torch.tensor([x], dtype=torch.float64)])
def test_scales_of_other_types(backend, make):
    check(backend.qkv(), scale=make(0.375), truth={"scale": 0.375})


@pytest.mark.parametrize("prescaled", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_scale_that_is_learned(target, compiled, prescaled):
    scale, attention = target.tensor(0.3).requires_grad_(), counted(flex_attention, target)[0]
    options = {"kernel_options": {"PRESCALE_QK": prescaled}, "attention": attention if compiled else flex_attention}
    for _ in range(2):
        check(target.qkv(), lambda s, *_: s.tanh(), scale=scale, learnable=[scale], **options)
        scale.detach().mul_(-2)


def test_keys_and_values_that_are_narrower_than_the_query(backend):
    q, k, v = backend.qkv(2, 2, 3, 32, dtype=torch.float32)
    k, v = k.detach().half().requires_grad_(), v.detach().half().requires_grad_()
    want, out = reference.flex_attention(q, k, v), flex_attention(q, k, v, kernel_options=float32_options(backend))
    assert out.dtype == torch.float32
    assert_near(out, want, TOLERANCE[torch.float32], 0, "out")
    for got, exact in zip(*(torch.autograd.grad(x.square().sum(), (k, v)) for x in (out, want)), strict=True):
        assert_near(got, exact.double(), TOLERANCE[torch.float16], 0, "gradient")
    caches = [tensor.detach().transpose(1, 2) for tensor in (k, v)]
    table, lengths = backend.tensor([[0], [1]]), backend.tensor([32, 32])
    paged = flexattn.flex_attention_paged(q.detach(), *caches, table, lengths, kernel_options=float32_options(backend))
    assert_near(paged, want, TOLERANCE[torch.float32], 0, "paged")


def float32_options(backend):
    return {"BACKEND": "AUTO" if backend.name == "HOPPER" else backend.name}


def test_sdpa_with_other_head_counts_for_key_and_value():
    qkv = [torch.randn(2, heads, 9, 16, dtype=torch.float64, requires_grad=True) for heads in (12, 2, 3)]
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(*qkv, enable_gqa=True)
    got = flexattn.scaled_dot_product_attention(*qkv, enable_gqa=True)
    torch.testing.assert_close(*([x, *torch.autograd.grad(x.square().sum(), qkv)] for x in (got, want)))


def test_flashs_negative_cap_and_window_mean_none():
    qkv = torch.randn(3, 2, 20, 2, 16)
    attend = functools.partial(flexattn.flash_attn_func, *qkv)
    assert torch.equal(attend(softcap=-1.0, window_size=(-7, 3)), attend(window_size=(-1, 3)))


def test_flash_ignores_autocast_for_the_dtypes_that_it_takes():
    qkv, offsets = torch.randn(3, 1, 20, 2, 16).half(), torch.tensor([0, 20])
    calls = [
        lambda qkv: flexattn.flash_attn_func(*qkv),
        lambda qkv: flexattn.flash_attn_varlen_func(*qkv[:, 0], offsets, offsets, 20, 20),
        lambda qkv: flexattn.flash_attn_with_kvcache(*qkv),
    ]
    for call in calls:
        plain = call(qkv)
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.equal(call(qkv), plain) and call(qkv.float()).dtype == torch.bfloat16


def test_flashs_packed_functions():
    qkv, offsets = torch.randn(2, 20, 3, 2, 16, dtype=torch.float64, requires_grad=True), torch.tensor([0, 20, 40])
    flat, rest = qkv.flatten(0, 1), (0.0, 0.3, True)
    want = reference.flex_attention(*qkv.permute(2, 0, 3, 1, 4), scale=0.3, mask_mod=causal).transpose(1, 2)
    with_gradient = lambda out: (out, *torch.autograd.grad(out.square().sum(), qkv, retain_graph=True))
    for got in (
        flexattn.flash_attn_qkvpacked_func(qkv, *rest),
        flexattn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], softmax_scale=0.3, causal=True),
        flexattn.flash_attn_varlen_qkvpacked_func(flat, offsets, 20, *rest),
        flexattn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], offsets, offsets, 20, 20, *rest),
    ):
        torch.testing.assert_close(with_gradient(got.view(want.shape)), with_gradient(want))
    with pytest.raises(ValueError, match=r"kv must be \(batch, length, 2, heads, head dim\)"):
        flexattn.flash_attn_kvpacked_func(qkv[:, :, 0], qkv)


def flops(action):
    with FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


def test_flops_are_counted_as_pytorch_counts_attentions(device):
    q, k, v = on(device).qkv(2, 4, 30, 50, 16, value_dim=24)
    with sdpa_kernel(SDPBackend.MATH):
        forward = flops(lambda: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert flops(lambda: flex_attention(q, k, v, mask_mod=causal)) == forward > 0
    backward = sdpa_backward_flop_count((2, 4, 30, 24), q.shape, k.shape, v.shape)
    grouped = lambda: flex_attention(q, k[:, :2], v[:, :2], enable_gqa=True).sum().backward()
    assert flops(grouped) == forward + backward


def test_flops_of_packed_and_paged_calls_go_by_their_lengths():
    q, offsets = torch.randn(40, 2, 16), torch.tensor([0, 10, 40])
    assert flops(lambda: flexattn.flex_attention_varlen(q, q, q, offsets, offsets)) == 2 * (100 + 900) * 4 * 16
    cache, table, lengths = torch.randn(4, 16, 2, 16), torch.arange(4).view(2, 2), torch.tensor([5, 30])
    paged = lambda: flexattn.flex_attention_paged(torch.randn(2, 2, 3, 16), cache, cache, table, lengths)
    assert flops(paged) == 2 * 3 * 35 * 4 * 16


OFFSETS = torch.tensor([0, 10, 40])
PAGES = torch.tensor([[0], [1]]), torch.tensor([16, 9])
CALLERS = {
    "dense": lambda q: flex_attention(q, q, q, mask_mod=causal),
    "sink": lambda q: flex_attention(q, q, q, sink=q[0, :, 0, 0]),
    "packed": lambda q: flexattn.flex_attention_varlen(*[q[0].transpose(0, 1)] * 3, OFFSETS, OFFSETS),
    "paged": lambda q: flexattn.flex_attention_paged(q, *[q[:, :1, :16].transpose(1, 2)] * 2, *PAGES, enable_gqa=True),
    "sdpa": lambda q: flexattn.scaled_dot_product_attention(q, q, q, is_causal=True),
    "flash": lambda q: flexattn.flash_attn_func(q, q, q, causal=True),
}
TRACES = []


@pytest.mark.parametrize("form", CALLERS)
def test_dynamic_shapes_trace_the_caller_once(form):
    def caller(q):
        comptime(lambda _: TRACES.append(None))
        return CALLERS[form](q)

    torch.compile(caller, dynamic=True, fullgraph=True, backend="aot_eager")(torch.randn(2, 3, 40, 16))
    assert len(TRACES) == 1


@pytest.fixture(autouse=True)
def _no_traces_yet():
    TRACES.clear()
