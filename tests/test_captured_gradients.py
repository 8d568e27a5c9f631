"""Each way in which a captured tensor's gradient is summed, against float64."""

import pytest
import torch

import flexattn
from flexattn import flex_attention, reference
from tests.judge import TOLERANCE, assert_near, causal, check
from tests.packed import check_packed, make_batch
from tests.test_simplifier import half

#: The table's shape, the mod, and what `explain` says of its gradient
BIASES = {
    "constant": ((4,), lambda t: lambda s, b, h, q, kv: s + t[h] * (kv - q) / 300, "whole tiles"),
    "by query": ((4, 300), lambda t: lambda s, b, h, q, kv: s * t[h, q], "each query"),
    "by key": ((2, 150), lambda t: lambda s, b, h, q, kv: s + t[b, kv // 2], "each key"),
    "many by key": ((300, 6), lambda t: lambda s, b, h, q, kv: s + t[kv].sin().sum(), "each key"),
    "by diagonal": ((4, 600), lambda t: lambda s, b, h, q, kv: s + t[h, q + 300 - kv], "diagonal"),
    "wrapping diagonal": ((2, 4, 600), lambda t: lambda s, b, h, q, kv: s * t[b, h, kv - q], "diagonal"),
    "two diagonals": (
        (4, 300),
        lambda t: lambda s, b, h, q, kv: s + torch.where(q >= kv, t[h, q - kv], t[b, kv - q]),
        "diagonal",
    ),
    "buckets": ((32, 4), flexattn.mods.bucketed_bias, "diagonal"),
    "shared pair": ((4, 300, 304), lambda t: lambda s, b, h, q, kv: s + t[h, q, kv], "each pair"),
    "own pair": ((2, 4, 300, 300), lambda t: lambda s, b, h, q, kv: s + t[b, h, q, kv], "each pair"),
    "pair, twice": (
        (2, 4, 300, 300),
        lambda t: lambda s, b, h, q, kv: s + t[b, h, q, kv] + t[b, h, kv, q],
        "each pair",
    ),
    "general": ((600,), lambda t: lambda s, b, h, q, kv: s + t[q + kv], "atomics"),
}

LAYOUTS = {
    "unmasked": ((2, 4, 256, 256), {}),
    "masked": ((2, 4, 290, 140), {"mask_mod": lambda b, h, q, kv: q + 40 >= kv, "align": "bottom_right"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bias", BIASES)
def test_gradient(backend, bias, layout):
    """Beyond `check`, the gradient is held to its own size, so that not even a corner's diagonal can go missing."""
    (shape, make_mod, said), (sizes, keywords) = BIASES[bias], LAYOUTS[layout]
    table, qkv = backend.learnable(*shape), half(backend, *sizes, kv_heads=2)
    keywords = {"score_mod": make_mod(table), "enable_gqa": True, **keywords}
    notes = [note for note in flexattn.explain(*qkv, **keywords).simplifications if note.startswith("the gradient")]
    assert notes and all(said in note for note in notes)

    out = flex_attention(*qkv, **keywords)
    exact, grad = reference.flex_attention(*(tensor.double() for tensor in qkv), **keywords), torch.randn_like(out)
    got, want = (torch.autograd.grad(result, [*qkv, table], grad.to(result)) for result in (out, exact))
    for name, ours, truth in zip(("out", "dq", "dk", "dv", "table"), (out, *got), (exact, *want), strict=True):
        assert_near(ours, truth, TOLERANCE[out.dtype], 0, name)
    assert not (got[3] == 0)[want[3].abs() > 1e-4].any()


@pytest.mark.parametrize("bias", ["constant", "by key", "by diagonal", "wrapping diagonal", "own pair"])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_packed(backend, bias, align):
    shape, make_mod, _ = BIASES[bias]
    table, dtype = backend.learnable(*shape), half(backend)[0].dtype
    batch = make_batch(backend, [140, 67], [90, 200], padding=[5, 0], heads=(4, 1), dtype=dtype)
    check_packed(batch, [table], score_mod=make_mod(table), mask_mod=causal, enable_gqa=True, align=align)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block_size", [128, 64, 48])
def test_diagonals_in_each_tiling(backend, dim, block_size):
    table = backend.learnable(1, 201)
    mask = backend.mask(lambda b, h, q, kv: (q - kv < 270) & (kv - q <= 20) & (kv != 7), 300, BLOCK_SIZE=block_size)
    check(half(backend, 1, 1, 300, dim=dim), flexattn.mods.relative_bias(table), mask, learnable=[table])


def test_nan_on_hidden_diagonals_stays_out(backend):
    table = backend.learnable(1, 300)
    score_mod = lambda s, b, h, q, kv: s + table[h, q - kv] * (q - kv).sqrt()
    truth = {"score_mod": lambda s, b, h, q, kv: s + table[h, q - kv] * (q - kv).abs().sqrt()}
    check(half(backend, 1, 1, 150), score_mod=score_mod, mask_mod=causal, learnable=[table], truth=truth)


def test_compiled(target):
    tables = [target.learnable(4, 600), target.learnable(4), target.learnable(4, 300, 304)]
    score_mod = lambda s, b, h, q, kv: s + tables[0][h, q - kv] + tables[1][h] * (kv - q) / 300 + tables[2][h, q, kv]
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    for length in (150, 290):
        check(target.qkv(2, 4, length), score_mod, mask_mod=causal, attention=compiled, learnable=tables)
