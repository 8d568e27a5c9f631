"""Each way in which a captured tensor's gradient is summed, against float64."""

import pytest
import torch

import flexattn
from flexattn import flex_attention, reference
from flexattn.templates import scheduling
from tests.judge import TOLERANCE, assert_near, causal, check, listed_causal, seeded
from tests.packed import check_packed, make_batch
from tests.test_simplifier import half


def by_label(table, count):
    labels = torch.randint(count, (2, 300, 300)).to(table.device)
    return lambda s, b, h, q, kv: s + table[labels[b, q, kv], h]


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
    "small table": ((20, 4), lambda t: by_label(t, 20), "reads few"),
    "large table": ((900, 4), lambda t: by_label(t, 900), "reads few"),
    "two labels": ((3, 4, 5), lambda t: lambda s, b, h, q, kv: s + t[q * kv % 3, h, (q ^ kv) % 5 - 2], "reads few"),
    "quotient": ((2, 4, 300, 19), lambda t: lambda s, b, h, q, kv: s + t[b, h, q, kv // 14], "group of keys"),
    "remainder": ((300, 70, 4), lambda t: lambda s, b, h, q, kv: s * t[q, kv % 70 - 9, h], "group of keys"),
    "both": (
        (40, 32),
        lambda t: lambda s, b, h, q, kv: s + t[q // 9, kv // 32] + t[q % 5, kv % 32],
        "group of keys",
    ),
    "many groups": ((300, 150), lambda t: lambda s, b, h, q, kv: s + t[q, kv // 2], "atomics"),
}

LAYOUTS = {
    "unmasked": ((2, 4, 256, 256), {}),
    "masked": ((2, 4, 290, 140), {"mask_mod": lambda b, h, q, kv: q + 40 >= kv, "align": "bottom_right"}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bias", BIASES)
def test_gradient(backend, bias, layout):
    (shape, make_mod, said), (sizes, keywords) = BIASES[bias], LAYOUTS[layout]
    table = backend.learnable(*shape)
    check_gradient(half(backend, *sizes, kv_heads=2), table, said, score_mod=make_mod(table), **keywords)


def by_window(table):
    index = torch.randint(169, (150, 150)).to(table.device)
    return lambda s, b, h, q, kv: s + table[index[q, kv], h]


#: Biases that the batch shares, and the call's other arguments
SHARED = {
    "pair": ((2, 150, 152), BIASES["shared pair"][1], {}),
    "windows": ((169, 2), by_window, {"mask_mod": lambda b, h, q, kv: (q + b) // 40 == (kv + b) // 40}),
    "twice": ((150, 150), lambda t: lambda s, b, h, q, kv: s * t[q, kv] + t[kv, q] * b, {"mask_mod": listed_causal}),
    "shifted": ((300,), BIASES["general"][1], {"mask_mod": causal, "align": "bottom_right"}),
}


@pytest.mark.parametrize("bias", SHARED)
def test_a_bias_that_the_batch_shares(backend, bias, monkeypatch):
    monkeypatch.setattr(scheduling, "_RUNS_A_PROCESSOR", 8 if backend.device == "cpu" else 1)
    shape, make_mod, keywords = SHARED[bias]
    table, qkv = backend.learnable(*shape), half(backend, 5 if backend.device == "cpu" else 50, 2, 150, 140, kv_heads=1)
    check_gradient(qkv, table, "over the batch", score_mod=make_mod(table), **keywords)


def check_gradient(qkv, table, said, **keywords):
    """Beyond `check`, the gradient is held to its own size, so that not even a corner's diagonal can go missing."""
    keywords["enable_gqa"] = True
    notes = [note for note in flexattn.explain(*qkv, **keywords).simplifications if note.startswith("the gradient")]
    assert notes and all(said in note for note in notes)

    out = flex_attention(*qkv, **keywords)
    exact, grad = reference.flex_attention(*(tensor.double() for tensor in qkv), **keywords), torch.randn_like(out)
    got, want = (torch.autograd.grad(result, [*qkv, table], grad.to(result)) for result in (out, exact))
    for name, ours, truth in zip(("out", "dq", "dk", "dv", "table"), (out, *got), (exact, *want), strict=True):
        assert_near(ours, truth, TOLERANCE[out.dtype], 0, name)
    assert not (got[3] == 0)[want[3].abs() > 1e-4].any()


@pytest.mark.parametrize(
    "bias",
    ["constant", "by query", "by key", "by diagonal", "wrapping diagonal", "own pair", "small table", "quotient"],
)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_packed(backend, bias, align):
    shape, make_mod, _ = BIASES[bias]
    table, dtype = backend.learnable(*shape), half(backend)[0].dtype
    batch = make_batch(backend, [140, 67], [90, 200], padding=[5, 0], heads=(4, 1), dtype=dtype)
    check_packed(batch, [table], score_mod=make_mod(table), mask_mod=causal, enable_gqa=True, align=align)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block_size", [128, 64, 48])
def test_diagonals_and_queries_in_each_tiling(backend, dim, block_size):
    table, gains = backend.learnable(1, 201), backend.learnable(300)
    bias = flexattn.mods.relative_bias(table)
    by_query = lambda s, b, h, q, kv: s + gains[q] * (kv < 99)
    mask = backend.mask(lambda b, h, q, kv: (q - kv < 270) & (kv - q <= 20) & (kv != 7), 300, BLOCK_SIZE=block_size)
    check(half(backend, 1, 1, 300, dim=dim), bias, mask, learnable=[table])
    check(half(backend, 1, 1, 300, dim=dim), by_query, mask, learnable=[gains])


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


def of_every_route(tables, device):
    """A bias that the batch shares, one by groups of keys, a small table and one by query."""
    labels = torch.randint(9, (7, 160, 160)).to(device)
    shared, grouped, small, gains = tables
    return lambda s, b, h, q, kv: s * gains[b, q] + shared[q, kv] + grouped[b, q, kv % 5] + small[labels[b, q, kv], h]


TABLES = ((160, 160), (7, 160, 5), (9, 2), (7, 160))


def test_every_route_compiled(target):
    tables = [target.learnable(*shape) for shape in TABLES]
    score_mod = of_every_route(tables, target.device)
    compiled = torch.compile(flex_attention, fullgraph=True, dynamic=True)
    for batch, length in ((5, 150), (6, 140)):
        check(target.qkv(batch, 2, length), score_mod, mask_mod=causal, attention=compiled, learnable=tables)


def test_every_route_repeats(backend):
    tables, qkv = [backend.learnable(*shape) for shape in TABLES], backend.qkv(4, 2, 140)
    score_mod, runs = of_every_route(tables, backend.device), []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(check(qkv, score_mod, learnable=tables, deterministic=True)[1])
    assert all(map(torch.equal, *runs))


def test_every_route_with_extreme_rows_and_grouped_heads(backend):
    tables = [backend.learnable(*shape) for shape in TABLES]
    bias = of_every_route(tables, backend.device)
    score_mod = lambda s, b, h, q, kv: torch.where((q == 3) & (b == 2), -(2.0**30), bias(s, b, h, q, kv))
    check(backend.qkv(4, 2, 70, kv_heads=1, kv_batch=1), score_mod, learnable=tables, enable_gqa=True)


def test_a_shared_bias_under_dropout(backend):
    """The same draws, on a table that has an entry for each of the batch."""
    table, qkv = backend.learnable(70, 70), backend.qkv(4, 1, 70)
    own = table.detach().repeat(4, 1, 1).requires_grad_()
    mods = (lambda s, b, h, q, kv: s + table[q, kv], lambda s, b, h, q, kv: s + own[b, q, kv])
    for score_mod in mods:
        seeded(flex_attention)(*qkv, score_mod, dropout_p=0.3).square().sum().backward()
    assert_near(table.grad, own.grad.double().sum(0), TOLERANCE[backend.dtype], 0, "table")
