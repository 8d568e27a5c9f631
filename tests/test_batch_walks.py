"""Biases that the batch shares, and sequences of one tile: the tables of pairs, and the passes that walk the batch."""

import pytest
import torch

import flexattn
from flexattn import flex_attention
from flexattn.runtime import launcher
from tests.judge import TOLERANCE, assert_near, causal, check, listed_causal, seeded
from tests.test_captured_gradients import check_gradient
from tests.test_simplifier import half

WHOLE, WITH_DQ, ALONE = (f"attention_backward_{name}" for name in ("of_one_tile", "dq_over_batch", "over_batch"))


@pytest.fixture
def planned(backend, monkeypatch):
    """Tells whether a kernel has been planned. TORCH has none, and stands by as a check of the test."""
    names, launch = set(), launcher.Template.launch

    def noting(template, *args, **kwargs):
        names.add(template.function.fn.__name__)
        launch(template, *args, **kwargs)

    monkeypatch.setattr(launcher.Template, "launch", noting)
    return lambda *wanted: backend.name == "TORCH" or names.issuperset(wanted)


def gathering(table, q_len, kv_len):
    index = torch.randint(-len(table), len(table), (q_len, kv_len)).to(table.device)
    return lambda s, b, h, q, kv: s + table[index[q, kv], h]


def entries(backend):
    """On a GPU, enough for a run of several. Neither is a multiple of the short runs."""
    return 9 if backend.device == "cpu" else 601


MASKS = {
    "none": None,
    "window": causal,
    "listed": listed_causal,
    "by entry": lambda b, h, q, kv: (kv < 20 * (b % 9)) & (q != b),  # which hides all from some, and one row from more
    "a head sees nothing": lambda b, h, q, kv: (h == 1) & (kv != 3),
}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("lengths", "kernel"), [((49, 45), WHOLE), ((66, 70), WITH_DQ)])
def test_a_gathered_bias(backend, planned, lengths, kernel, mask):
    table, qkv = backend.learnable(169, 2), half(backend, entries(backend), 2, *lengths, dim=32)
    check_gradient(qkv, table, "over the batch", score_mod=gathering(table, *lengths), mask_mod=MASKS[mask])
    assert planned("each_pair", kernel)


@pytest.mark.parametrize(("length", "kernel"), [(40, WHOLE), (72, WITH_DQ)])
def test_a_mod_that_is_no_sum_with_extreme_rows(backend, planned, length, kernel):
    pair, gains = backend.learnable(2, length, length), backend.tensor(torch.rand(entries(backend)) + 0.5)
    bent = lambda s, b, h, q, kv: (s * gains[b]).tanh() * pair[h, kv, q]
    score_mod = lambda s, b, h, q, kv: torch.where((q == 3) & (b == 2), -(2.0**30), bent(s, b, h, q, kv))
    check(half(backend, entries(backend), 2, length, dim=32), score_mod, learnable=[pair])
    assert planned("each_pair", kernel)


@pytest.mark.parametrize(("length", "dim", "kernel"), [(40, 16, WHOLE), (72, 16, WITH_DQ), (72, 40, ALONE)])
def test_each_entry_keeps_its_own_terms(backend, planned, length, dim, kernel):
    """These are looked up in tables, which have a row for each entry."""
    pair, own = backend.learnable(length, length), backend.tensor(torch.randn(6, 2 * length))
    score_mod = lambda s, b, h, q, kv: s * own[b, 0].exp() + own[b, q - kv] + own[b, kv].sin() + pair[q, kv]
    check_gradient(half(backend, 6, 1, length, dim=dim), pair, "over the batch", score_mod=score_mod)
    assert planned(kernel)


@pytest.mark.parametrize(("length", "kernel"), [(64, WHOLE), (128, WITH_DQ)])
def test_nan_in_hidden_blocks_stays_out(backend, planned, length, kernel):
    pair, clean = backend.learnable(length, length), half(backend, 5, 1, length)
    mask = backend.mask(lambda b, h, q, kv: kv < 64 * b, length, batch=5, BLOCK_SIZE=64)
    hidden = backend.tensor(torch.arange(length) >= 64 * torch.arange(5)[:, None])[:, None, :, None]
    spoiled = [clean[0], *(x.masked_fill(hidden, torch.nan) for x in clean[1:])]
    outs = [flex_attention(*qkv, lambda s, b, h, q, kv: s + pair[q, kv], mask) for qkv in (spoiled, clean)]
    got, want = (torch.autograd.grad(out.square().sum(), [*clean, pair]) for out in outs)
    for ours, truth in zip(got, want, strict=True):
        assert_near(ours, truth, TOLERANCE[outs[0].dtype], 0, "gradient")
    assert planned(kernel)


@pytest.mark.parametrize(("length", "kernel"), [(50, WHOLE), (70, WITH_DQ)])
def test_dropout_and_sinks(backend, planned, length, kernel):
    """The same draws, on a table that has an entry for each of the batch."""
    table, sink, qkv = backend.learnable(length, length), backend.learnable(1), half(backend, 5, 1, length)
    own = table.detach().repeat(5, 1, 1).requires_grad_()
    mods = {table: lambda s, b, h, q, kv: s + table[q, kv], own: lambda s, b, h, q, kv: s + own[b, q, kv]}
    outs = {bias: seeded(flex_attention)(*qkv, mod, dropout_p=0.3, sink=sink) for bias, mod in mods.items()}
    got, want = (torch.autograd.grad(out.square().sum(), [*qkv, sink, bias]) for bias, out in outs.items())
    for ours, truth in zip(got, (*want[:4], want[4].sum(0)), strict=True):
        assert_near(ours, truth, TOLERANCE[qkv[0].dtype], 0, "gradient")
    assert planned(kernel)


@pytest.mark.parametrize(("dim", "value_dim"), [(16, 16), (24, 72), (128, 128)])
def test_one_tile_of_any_head_dims_and_alignment(backend, planned, dim, value_dim):
    table, qkv = backend.learnable(2, 64, 64), half(backend, entries(backend), 2, 30, 64, dim=dim, value_dim=value_dim)
    keywords = {"score_mod": lambda s, b, h, q, kv: s + table[h, q, kv], "mask_mod": causal, "align": "bottom_right"}
    check_gradient(qkv, table, "over the batch", **keywords)
    assert planned(WHOLE)


def test_grouped_heads_and_shared_keys(backend, planned):
    pair = backend.learnable(2, 50, 50)
    qkv = half(backend, 6, 2, 50, kv_heads=1, kv_batch=1)
    check_gradient(qkv, pair, "over the batch", score_mod=lambda s, b, h, q, kv: s + pair[h, q, kv])
    assert planned(WITH_DQ)


def test_a_gathered_bias_repeats(backend, planned):
    table, qkv = backend.learnable(30, 2), half(backend, 8, 2, 40, dim=32)
    score_mod = gathering(table, 40, 40)
    runs = [seeded(check)(qkv, score_mod, learnable=[table], deterministic=True)[1] for _ in range(2)]
    assert all(map(torch.equal, *runs))
    assert planned("each_pair", ALONE)


def test_a_hidden_pair_may_gather_out_of_range(backend, planned):
    table, index = backend.learnable(7), backend.tensor(torch.randint(7, (40, 40)) + torch.full((40, 40), 999).triu(1))
    truth = {"score_mod": lambda s, b, h, q, kv: s + table[index[q, kv].clamp(max=6)]}
    score_mod = lambda s, b, h, q, kv: s + table[index[q, kv]]
    check(half(backend, 8, 1, 40), score_mod=score_mod, mask_mod=causal, learnable=[table], truth=truth)
    assert planned("each_pair")


def test_gathers_of_each_dtype(backend, planned):
    """One tensor is gathered twice, and one gather is the index of a read that the batch does not share."""
    table, own, index = backend.learnable(9), backend.learnable(8, 5), backend.tensor(torch.randint(9, (24, 24)))
    flags, labels, gains = (backend.tensor(x) for x in (torch.rand(9) < 0.7, torch.arange(9) % 5, torch.rand(9).half()))

    def score_mod(s, b, h, q, kv):
        place = index[q, kv]
        return torch.where(flags[place], s * gains[place] + table[place], own[b, labels[place]] - table[index[kv, q]])

    check(half(backend, 8, 1, 24), score_mod, learnable=[table, own])
    assert planned("each_pair")


def test_a_table_of_pairs_is_no_larger_than_the_queries():
    table = torch.zeros(9, 2)

    def is_tabulated(batch, length):
        qkv = torch.zeros(3, batch, 2, length, 32, dtype=torch.float16)
        notes = flexattn.explain(*qkv, gathering(table, length, length)).simplifications
        return any("gathered once" in note for note in notes)

    assert is_tabulated(4, 64) and is_tabulated(64, 1024)
    assert not is_tabulated(4, 65) and not is_tabulated(3, 16)


@pytest.mark.parametrize("lengths", [(49, 36), (100, 120)])
def test_compiled(target, lengths):
    table = target.learnable(169, 2)
    score_mod, compiled = gathering(table, 128, 128), torch.compile(flex_attention, fullgraph=True, dynamic=True)
    for batch, length in zip((17, 18), lengths, strict=True):
        check(target.qkv(batch, 2, length, dim=32), score_mod, attention=compiled, learnable=[table])
