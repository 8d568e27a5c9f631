"""Shapes, layouts, dtypes and options, on every backend."""

import pytest
import torch

import flexattn
from flexattn import AuxRequest, flex_attention, reference
from tests.judge import TOLERANCE, Backend, assert_near, causal, check, on


@pytest.mark.parametrize("lengths", [(1, 1), (1, 200), (127, 129), (128, 128), (260, 65)], ids=str)
@pytest.mark.parametrize("mask_mod", [None, causal], ids=["full", "causal"])
def test_lengths(backend, lengths, mask_mod):
    check(backend.qkv(1, 2, *lengths), mask_mod=mask_mod)


@pytest.mark.parametrize("dims", [(8, 8), (40, 24), (64, 64), (80, 80), (96, 64), (64, 128), (128, 128)], ids=str)
def test_head_dims(backend, dims):
    check(backend.qkv(1, 1, 150, dim=dims[0], value_dim=dims[1]), mask_mod=causal)


@pytest.mark.hopper
@pytest.mark.gpu
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("dims", [(48, 72), (72, 48), (96, 96)], ids=str)
def test_head_dims_in_two_slices(dims, deterministic):
    check(on("cuda").qkv(1, 2, 300, dim=dims[0], value_dim=dims[1]), mask_mod=causal, deterministic=deterministic)


@pytest.mark.parametrize("dims", [(136, 160), (192, 128), (256, 256)], ids=str)
def test_wide_heads(backend, dims):
    check(backend.qkv(1, 1, 70, dim=dims[0], value_dim=dims[1]), mask_mod=causal)


@pytest.mark.parametrize("dims", [(1, 1), (5, 33), (512, 64), (640, 1024)], ids=str)
def test_head_dims_that_hopper_leaves_to_triton(backend, dims):
    qkv = backend.qkv(1, 1, 70, dim=dims[0], value_dim=dims[1])
    if backend.name == "HOPPER":
        with pytest.raises(ValueError, match="multiples of 8 up to 256"):
            flex_attention(*qkv)
    else:
        check(qkv, mask_mod=causal)


def test_only_torch_takes_the_widest_heads(backend):
    qkv = backend.qkv(1, 1, 9, dim=1025)
    if backend.name == "TORCH":
        check(qkv)
    else:
        with pytest.raises(ValueError, match=r"up to (256|1024), not \(1025"):
            flex_attention(*qkv)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_dtypes(backend, dtype):
    qkv, bias = backend.qkv(dim=64, dtype=dtype), backend.learnable(70).to(dtype)
    refused = {
        "TORCH": [],
        "TRITON": [torch.float64] + [torch.bfloat16] * (backend.device == "cpu"),
        "HOPPER": [torch.float32, torch.float64],
    }
    if dtype in refused[backend.name]:
        with pytest.raises(ValueError, match=f"{backend.name} backend, which .*{str(dtype)[6:]}"):
            flex_attention(*qkv)
    else:
        check(qkv, lambda s, b, h, q, kv: s + bias[kv], mask_mod=causal, learnable=[bias])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_float8_keys_and_values(backend, dtype):
    q, k, v = backend.qkv()
    k, v = k.detach().to(dtype), v.detach().to(dtype)
    assert_near(flex_attention(q, k, v), reference.flex_attention(q, k, v), TOLERANCE[q.dtype], 0, "out")


@pytest.mark.parametrize(("kv_batch", "kv_heads"), [(2, 2), (2, 1), (1, 4), (1, 2)])
def test_shared_keys_with_a_mask_for_each_head(backend, kv_batch, kv_heads):
    qkv, bias = backend.qkv(2, 4, 70, 140, kv_batch=kv_batch, kv_heads=kv_heads), backend.learnable(2, 4, 140)
    mask = backend.mask(lambda b, h, q, kv: kv < q + 20 * h - 30 * b, 70, 140, 2, 4)
    check(qkv, lambda s, b, h, q, kv: s + bias[b, h, kv], mask, enable_gqa=True, learnable=[bias])


LAYOUTS = {
    "length before heads": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "length first": lambda x: x.permute(2, 0, 1, 3).contiguous().permute(1, 2, 0, 3),
    "head dim outside": lambda x: x.mT.contiguous().mT,
    "packed with others": lambda x: torch.cat([x, x, x], -1)[..., 16:32],
    "misaligned": lambda x: torch.cat([x, x], -1)[..., 3:19],
    "expanded": lambda x: x[:1, :1].expand_as(x),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(backend, layout):
    check([LAYOUTS[layout](tensor) for tensor in backend.qkv(2, 2, 40)], mask_mod=causal)


def test_output_and_gradients_keep_the_inputs_order(backend):
    qkv = [LAYOUTS["length before heads"](tensor) for tensor in backend.qkv(2, 3, 20, value_dim=32)]
    out, gradients = check(qkv)
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in (out, *gradients))


def test_gradient_of_a_sum_which_has_no_strides(backend):
    qkv = backend.qkv()
    got = torch.autograd.grad(flex_attention(*qkv).sum(), qkv)
    want = torch.autograd.grad(reference.flex_attention(*qkv).sum(), qkv)
    for ours, exact in zip(got, want, strict=True):
        assert_near(ours, exact, 2 * TOLERANCE[backend.dtype], 0, "gradient")


@pytest.mark.parametrize("scale", [0.03, 1, 0.0, -0.3])
def test_scale(backend, scale):
    check(backend.qkv(), scale=scale, mask_mod=causal)


def test_prescaling_is_exact_for_a_power_of_two(backend):
    check(backend.qkv(), lambda s, b, h, q, kv: s.tanh(), scale=0.25, kernel_options={"PRESCALE_QK": True})


@pytest.mark.parametrize("block_size", [1, 7, 16, 64, (32, 256), 100, 256, 1 << 20], ids=str)
def test_block_sizes(backend, block_size):
    shape = (1, 1, 10, 40) if block_size == 1 else (1, 1, 200, 270)
    mask = backend.mask(lambda b, h, q, kv: (q - kv).abs() < shape[3] // 4, *shape[2:], BLOCK_SIZE=block_size)
    check(backend.qkv(*shape), None, mask)
    want = reference.visible_pairs(shape, backend.device, mask_mod=mask.mask_mod)
    assert torch.equal(reference.visible_pairs(shape, backend.device, mask), want)


def test_full_blocks_with_gaps_between_them(backend):
    check(backend.qkv(1, 1, 384, 640), mask_mod=lambda b, h, q, kv: (q // 128 + kv // 128) % 2 == 0)


def test_rows_and_keys_that_see_nothing(backend):
    _, (_, dk, dv) = check(backend.qkv(1, 1, 300), mask_mod=lambda b, h, q, kv: (q > 140) & (kv < 100) & (q % 7 > 0))
    assert not dk[:, :, 100:].any() and not dv[:, :, 100:].any()
    check(backend.qkv(), mask_mod=lambda b, h, q, kv: False)


def test_hidden_blocks_are_never_read(backend):
    q, k, v = backend.qkv(1, 1, 128, 256)
    poisoned = [torch.cat([tensor[:, :, :128], tensor[:, :, 128:] * torch.nan], 2).detach() for tensor in (k, v)]
    out = flex_attention(q, *poisoned, mask_mod=lambda b, h, q, kv: kv < 128)
    assert_near(out, reference.flex_attention(q, k[:, :, :128], v[:, :, :128]), TOLERANCE[q.dtype], 0, "out")
    assert torch.autograd.grad(out.sum(), q)[0].isfinite().all()


@pytest.mark.parametrize("shape", [(0, 2, 5, 5), (1, 2, 0, 5), (1, 2, 5, 0)], ids=str)
def test_empty_dimensions(backend, shape):
    qkv = backend.qkv(*shape)
    out, lse = flex_attention(*qkv, mask_mod=causal, return_lse=True)
    assert out.shape == qkv[0].shape and not out.any() and (lse == -torch.inf).all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), qkv))


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, kv: 2 * s], ids=["plain", "mod"])
def test_row_statistics_without_gradients(backend, score_mod):
    q, k, v = backend.qkv()
    with torch.no_grad():
        _, aux = flex_attention(
            q, k, v, score_mod, mask_mod=lambda b, h, q, kv: q > kv, return_aux=AuxRequest(True, True)
        )
        scores = q.double() @ k.double().mT * (0.5 if score_mod else 0.25)
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(), -torch.inf)
    torch.testing.assert_close(aux.max_scores, scores.amax(-1).float(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(aux.lse, scores.logsumexp(-1).float(), atol=1e-5, rtol=1e-5)
    assert flex_attention(q, k, v, return_aux=AuxRequest())[1] == (None, None)
    assert not flex_attention(q, k, v, return_aux=AuxRequest(max_scores=True))[1].max_scores.requires_grad


def test_gradient_through_lse_alone(backend):
    qkv = backend.qkv()
    got = torch.autograd.grad(flex_attention(*qkv, return_lse=True)[1].sum(), qkv[:2])
    want = torch.autograd.grad(reference.flex_attention(*qkv, return_lse=True)[1].sum(), qkv[:2])
    for ours, exact in zip(got, want, strict=True):
        assert_near(ours, exact, TOLERANCE[backend.dtype], 0, "gradient")


@pytest.mark.parametrize("very_low", [-1e9, -1e30, torch.finfo(torch.float32).min, -torch.inf])
def test_masking_with_a_very_low_score(backend, very_low):
    bias = backend.tensor([very_low] * 150 + [0.0] * 20 + [very_low] * 150)
    check(backend.qkv(1, 1, 20, 320), lambda s, b, h, q, kv: s + bias[kv])


def test_tuning_options_change_no_result(backend):
    options = {"BLOCK_M": 32, "fwd_BLOCK_N": 16, "bwd_BLOCK_M1": 16, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 16}
    options |= {"num_warps": 2, "num_stages": 1, "ROWS_GUARANTEED_SAFE": True, "BLOCKS_ARE_CONTIGUOUS": True}
    check(backend.qkv(1, 1, 50), mask_mod=lambda b, h, q, kv: q > kv, kernel_options=options)


def test_autocast_leaves_captures_alone(device):
    qkv = on(device, torch.float32).qkv()
    bias = (300 + torch.randn(70, device=device)).requires_grad_()  # bfloat16 would round these to even numbers
    mod = lambda s, b, h, q, kv: s + bias[kv]
    with torch.autocast(device, torch.bfloat16):
        out = flex_attention(*qkv, mod)
        out.sum().backward()
    assert out.dtype == torch.bfloat16 and bias.grad.dtype == qkv[0].grad.dtype == torch.float32
    assert_near(out, reference.flex_attention(*(t.bfloat16() for t in qkv), mod), TOLERANCE[torch.bfloat16], 0, "out")


def test_mask_and_trace_made_in_inference_mode_serve_training(backend):
    qkv, mod = backend.qkv(), lambda s, b, h, q, kv: (s * 1.25).sin().cos()
    with torch.inference_mode():
        mask = backend.mask(causal, 70)
        flex_attention(*qkv, mod, mask)
    check(qkv, mod, mask)


def test_mask_mod_is_never_stale(backend):
    qkv, limit = backend.qkv(1, 1, 20, 200), backend.tensor(3)
    for _ in range(2):
        check(qkv, mask_mod=lambda b, h, q, kv: kv < limit)
        limit.add_(150)


def test_float64_passes_gradcheck():
    cpu = Backend("TORCH", "cpu", torch.float64)
    inputs = (*cpu.qkv(1, 2, 5, dim=3), cpu.learnable(2, 9).double())

    def attend(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, q, kv: s * table[h, q - kv], mask_mod=causal, return_lse=True)

    assert torch.autograd.gradcheck(attend, inputs)


def test_reference_agrees_with_sdpa():
    q, k, v = Backend("TORCH", "cpu", torch.float64).qkv(2, 4, 9, 11, kv_heads=2)
    bias = torch.randn(4, 9, 11, dtype=torch.float64)
    got = reference.flex_attention(q, k, v, lambda s, b, h, q, kv: s + bias[h][q, kv], enable_gqa=True, mask_mod=causal)
    dense = bias.masked_fill(torch.ones(9, 11, dtype=torch.bool).triu(1), -torch.inf)
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, dense, enable_gqa=True)
    torch.testing.assert_close(got, want)


def test_explain_shows_each_stage(backend):
    table = backend.learnable(2, 140)
    report = flexattn.explain(*backend.qkv(), lambda s, b, h, q, kv: s.tanh() + table[h, q - kv], mask_mod=causal)
    assert (report.backend, report.backward_backend) == (backend.name, backend.name)
    text = str(report)
    for part in (
        "FLEXATTN_BACKEND names it",
        "(2, 140), gets a gradient",
        "aten.tanh",
        "def score_gradient",
        "atomic_add",
    ):
        assert part in text
    assert len(report.joint_graph.graph.nodes) > len(report.forward_graph.graph.nodes)


@pytest.mark.parametrize("q_len", [1, 70])
def test_the_output_is_the_same_without_its_statistics(backend, q_len):
    with torch.no_grad():
        for kv_len in (700, 900):
            qkv = backend.qkv(2, 2, q_len, kv_len)
            assert torch.equal(flex_attention(*qkv), flex_attention(*qkv, return_lse=True)[0])


@pytest.mark.parametrize("value_dim", [24, 40])
def test_narrow_heads_whose_inputs_lie_in_different_orders(backend, value_dim):
    q, k, v = backend.qkv(2, 2, 59, 63, 24, value_dim=value_dim, kv_heads=1, kv_batch=1)
    table, turned = backend.learnable(37, 37), LAYOUTS["head dim outside"]
    score_mod = lambda s, b, h, q, kv: s * table[0, 0].cos() + table[(q + 5) % 37, kv // 5]
    check([turned(q), k, turned(v)], score_mod, enable_gqa=True, learnable=[table])
