"""`dropout_p`. A draw is read off the output, with equal scores and an identity matrix as the values."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flexattn import explain, flex_attention, flex_attention_varlen, mods
from flexattn.runtime import dropout
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, listed_causal, on, seeded
from tests.packed import check_packed, make_batch
from tests.test_simplifier import half

CPU = on("cpu")
BY_TORCH = {"kernel_options": {"BACKEND": "TORCH"}}


def revealing(backend, batch, heads, q_len, kv_len):
    q, k = (torch.zeros(batch, heads, n, 16, dtype=backend.dtype, device=backend.device) for n in (q_len, kv_len))
    return q, k, torch.eye(kv_len).to(q).expand(batch, heads, -1, -1)


def drawn(backend, shape, p, attention=flex_attention, **keywords):
    return attention(*revealing(backend, *shape), dropout_p=p, **keywords) != 0


def assert_rate(hits, chance, name):
    """Within five standard deviations."""
    assert abs(hits.double().mean() - chance) < 5 * (chance * (1 - chance) / hits.numel()) ** 0.5, name


def test_philox_gives_its_published_answer():
    assert [int(word) for word in dropout.philox(torch.tensor(0), torch.tensor(0))] == [0x257A3673, 0xCD26BE2A]


@pytest.mark.parametrize("p", [0.01, 0.5, 0.9])
def test_the_rate_is_right_and_draws_are_independent(target, p):
    kept, again = (drawn(target, (2, 4, 1024, 128), p) for _ in range(2))
    assert_rate(kept, 1 - p, "kept")
    pairs = {"calls": (kept, again), "entries": (kept[0], kept[1]), "heads": (kept[:, ::2], kept[:, 1::2])}
    pairs["transposed"] = (kept[:, :, :64, 64:], kept[:, :, 64:128, :64].mT)
    for down, across in ((0, 1), (1, 0), (1, 1), (0, 8), (8, 0), (8, 8), (0, 16), (16, 0), (0, 64), (128, 0)):
        pairs[down, across] = (kept[:, :, down:, across:], kept[:, :, : 1024 - down, : 128 - across])
    for name, (one, other) in pairs.items():
        correlation = torch.corrcoef(torch.stack([one.flatten(), other.flatten()]).double())[0, 1]
        assert abs(correlation) < 5 / one.numel() ** 0.5, name
    for axis in (2, 3):  # each row and each column varies as a binomial does
        assert abs(kept.double().sum(axis).var() / (kept.shape[axis] * p * (1 - p)) - 1) < 0.2


def test_every_backend_draws_the_same(backend):
    first, second = (drawn(backend, (2, 2, 150, 120), 0.3, seeded(flex_attention), **how) for how in ({}, BY_TORCH))
    assert torch.equal(first, second)
    assert not torch.equal(first, drawn(backend, (2, 2, 150, 120), 0.3, seeded(flex_attention, 8), **BY_TORCH))


@pytest.mark.parametrize(
    ("dims", "block_size", "deterministic"),
    [((64, 64), 128, False), ((128, 128), 128, False), ((16, 16), 48, True), ((264, 264), 128, False)]
    + [pytest.param((192, value_dim), 128, False, marks=pytest.mark.gpu) for value_dim in (192, 128)],
)
def test_gradients_match_the_reference_with_the_same_draw(backend, dims, block_size, deterministic):
    kept = drawn(backend, (2, 2, 150, 203), 0.3, seeded(flex_attention), **BY_TORCH)
    table, sink = backend.learnable(2, 65), backend.learnable(2)
    mask = backend.mask(listed_causal, 150, 203, BLOCK_SIZE=block_size, align="bottom_right")
    keywords = {"dropout_p": 0.3, "sink": sink, "enable_gqa": True, "deterministic": deterministic}
    keywords |= {"attention": seeded(flex_attention), "truth": {"kept": kept}, "learnable": [table, sink]}
    qkv = half(backend, 2, 2, 150, 203, dims[0], value_dim=dims[1], kv_heads=1)
    check(qkv, mods.relative_bias(table), mask, **keywords)


def test_packed(backend):
    batch, attention = make_batch(backend, [70, 0, 70], [90, 3, 90], padding=[3, 0, 1]), seeded(flex_attention_varlen)
    q, k, v = (tensor[0].transpose(0, 1) for tensor in revealing(backend, 1, 2, *map(len, batch.real)))
    kept = attention(q, k, v, **batch.offsets, dropout_p=0.4, **BY_TORCH).transpose(0, 1) != 0
    assert_rate(kept[:, :70, :90] == kept[:, 73:143, 96:186], 0.52, "two sequences")
    check_packed(batch, attention=attention, truth={"kept": kept}, dropout_p=0.4, mask_mod=causal, align="bottom_right")


def test_no_dropout_and_explain_leave_the_generator_alone():
    qkv = CPU.qkv()
    state = torch.get_rng_state()
    assert torch.equal(flex_attention(*qkv, dropout_p=0.0), flex_attention(*qkv))
    explain(*qkv, dropout_p=0.5)
    assert torch.equal(state, torch.get_rng_state())


def assert_backward_drew_the_same(out, dv):
    """With an identity as the values and ones as the output's gradient, both hold the sums of the kept weights."""
    assert 0.4 < (out == 0).float().mean() < 0.6
    assert_near(dv[..., 0], out.double().sum(2), 2 * TOLERANCE[out.dtype], 0, "dv")


@pytest.mark.parametrize("how", ["plain", "reentrant", "compiled"])
def test_checkpointing_repeats_the_draw(target, how):
    q, k, v = (tensor.clone().requires_grad_() for tensor in revealing(target, 1, 2, 70, 64))
    layer = lambda q, k, v: flex_attention(q * 2, k, v, dropout_p=0.5) * 1
    model = functools.partial(checkpoint, layer, use_reentrant=how == "reentrant")
    out = (counted(lambda *qkv: model(*qkv), target)[0] if how == "compiled" else model)(q, k, v)
    out.sum().backward()
    assert_backward_drew_the_same(out, v.grad)


def test_compiled_calls_draw_afresh_and_follow_the_seed(target):
    twice = lambda *qkv, dropout_p: torch.stack([flex_attention(*qkv, dropout_p=dropout_p) for _ in range(2)])
    twice, _ = counted(twice, target, dynamic=True)
    shape = (2, 3, 70, 64)
    first, second, third = (drawn(target, shape, 0.5, call) for call in (seeded(twice), twice, seeded(twice)))
    assert torch.equal(first, third)
    assert_rate(first[0] == first[1], 0.5, "two calls in a graph")
    assert_rate(first == second, 0.5, "two runs of a graph")
    assert_rate(drawn(target, shape, 0.1, twice), 0.9, "another rate")


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_afresh():
    q, k, v = (tensor.clone().requires_grad_() for tensor in revealing(on("cuda"), 1, 2, 70, 64))

    def step():
        out = flex_attention(q, k, v, dropout_p=0.5)
        return out, *torch.autograd.grad(out.sum(), v)

    (graph, (out, dv)), draws = captured(step), []
    for replay in (seeded(graph.replay), graph.replay, seeded(graph.replay)):
        replay()
        assert_backward_drew_the_same(out, dv)
        draws.append(out != 0)
    assert_rate(draws[0] == draws[1], 0.5, "two replays")
    assert torch.equal(draws[0], draws[2]) and torch.equal(draws[0], seeded(step)()[0] != 0)


@pytest.mark.parametrize("p", [-0.1, 1, 1.5, torch.nan])
def test_bad_rate(p):
    with pytest.raises(ValueError, match=rf"dropout_p is {p}, but must be in \[0, 1\)"):
        flex_attention(*CPU.qkv(), dropout_p=p)


def test_rate_that_is_no_number():
    with pytest.raises(TypeError, match="dropout_p must be a number, not a Tensor"):
        flex_attention(*CPU.qkv(), dropout_p=torch.tensor(0.1))
