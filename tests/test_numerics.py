"""`flexattn.numerics.compare`."""

import pytest
import torch

import flexattn
from flexattn import masks, mods
from flexattn.numerics import compare
from tests.judge import TOLERANCE, on


def flex_row(device):
    return "PyTorch flex" if device == "cuda" else "PyTorch flex, eager"


def test_the_figures_are_relative_rms_errors(device):
    qkv, grad_out = on(device, torch.bfloat16).qkv(dim=64), torch.randn(1, 2, 70, 64).to(device, torch.bfloat16)
    table = compare(*qkv, mask_mod=masks.causal, grad_out=grad_out)
    exact_inputs = [tensor.detach().double().requires_grad_() for tensor in qkv]
    exact = flexattn.reference.flex_attention(*exact_inputs, mask_mod=masks.causal)
    out = flexattn.flex_attention(*qkv, mask_mod=masks.causal, kernel_options={"BACKEND": "TORCH"})
    got, want = torch.autograd.grad(out, qkv, grad_out), torch.autograd.grad(exact, exact_inputs, grad_out.double())
    by_hand = [((a - b).norm() / b.norm()).item() for a, b in zip((out, *got), (exact, *want), strict=True)]
    assert table.errors["flexattn TORCH"] == pytest.approx(by_hand)
    assert {"SDPA flash", "SDPA math", flex_row(device)} <= table.errors.keys()
    least = table.errors["rounding alone"].out
    assert 1e-3 < least < 2e-3 and all(least <= errors.out < 3 * least for errors in table.errors.values())
    assert all(tensor.grad is None for tensor in qkv)


CALLS = {
    "nothing": lambda on: {},
    "a window and a scale": lambda on: {"mask_mod": masks.sliding_window(9), "scale": 0.4},
    "a shifted block mask": lambda on: {"block_mask": on.mask(masks.causal, 40, 70, align="bottom_right")},
    "a shifted bias": lambda on: {"score_mod": mods.relative_bias(on.learnable(4, 21)), "align": "bottom_right"},
}


@pytest.mark.parametrize("case", CALLS)
def test_the_peers_are_given_the_same_problem(device, case):
    target = on(device, torch.float32)
    table = compare(*target.qkv(2, 4, 40, 70, kv_heads=2, kv_batch=1), enable_gqa=True, **CALLS[case](target))
    assert {"flexattn TORCH", "SDPA math", flex_row(device)} <= table.errors.keys(), table
    assert all(error is None or error < TOLERANCE[torch.float32] for row in table.errors.values() for error in row)


def test_what_cannot_run_is_listed_with_the_reason():
    qkv = on("cpu").qkv()
    capped = compare(*qkv, mods.soft_cap(50.0))
    assert capped.errors.keys() == {"rounding alone", "flexattn TORCH", "PyTorch flex, eager"}
    assert capped.errors["PyTorch flex, eager"].dq is None
    assert "does more than add a bias" in capped.skipped["SDPA math"]
    for text in (repr(capped), capped._repr_markdown_()):
        assert f"{capped.errors['flexattn TORCH'].dk:.2e}" in text and capped.skipped["flexattn HOPPER"] in text
    with_sink = compare(*qkv, sink=torch.ones(2))
    assert with_sink.skipped["PyTorch flex, eager"] == with_sink.skipped["SDPA math"] == "takes no sink"


def test_options_reach_the_backends():
    qkv = [4 * tensor for tensor in on("cpu", torch.bfloat16).qkv(dim=32)]
    plain, prescaled = (compare(*qkv, kernel_options={"PRESCALE_QK": flag}).errors for flag in (False, True))
    assert prescaled["flexattn TORCH"].out > 3 * plain["flexattn TORCH"].out
    assert prescaled["SDPA math"] == plain["SDPA math"]


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_inside_a_models_forward(context):
    with context():
        qkv, state = [torch.randn(1, 2, 30, 16) for _ in range(3)], torch.get_rng_state()
        errors = compare(*qkv, mask_mod=masks.causal).errors["flexattn TORCH"]
        dtype = torch.bfloat16 if torch.is_autocast_enabled("cpu") else torch.float32
    assert all(torch.finfo(dtype).eps / 20 < error < TOLERANCE[dtype] for error in errors)
    assert torch.equal(state, torch.get_rng_state())


def test_a_gradient_that_is_exactly_zero():
    assert compare(*on("cpu").qkv(kv_len=1)).errors["flexattn TORCH"].dq < TOLERANCE[torch.float32]


def test_the_plot_has_a_bar_for_each_figure():
    from matplotlib.figure import Figure

    table = compare(*on("cpu").qkv())
    heights = [bar.get_height() for bar in table.plot(Figure().subplots()).patches]
    assert heights == [error for row in table.errors.values() for error in row if error is not None]


def test_bad_arguments_raise():
    q, k, v = on("cpu").qkv()
    with pytest.raises(ValueError, match="query has head dim 16 and key has 8"):
        compare(q, k[..., :8], v)
    with pytest.raises(ValueError, match=r"grad_out is \(3,\), but the output is \(1, 2, 70, 16\)"):
        compare(q, k, v, grad_out=torch.ones(3))
