"""The kinds of backward over chosen keys: by spans of the keys, by slices of the head, and with inverted lists."""

import dataclasses

import pytest
import torch

from flexattn import flex_attention, reference
from flexattn.runtime import plans
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, on, seeded
from tests.packed import check_packed, make_batch
from tests.test_chosen_keys import learned_mods, lists_of, packed_lists
from tests.test_dropout import drawn

MODULE = "flexattn.templates.chosen.differentiation"

#: The head dims and the block size that lead to each, and a kernel that only it launches
KINDS = {
    "spans": ((24, 16), 3, "order_lists"),
    "sliced": ((336, 272), 1, "attention_chosen_sliced"),
    "inverted": ((128, 48), 40, "attention_chosen_inverted"),
}


@pytest.fixture
def kernels(backend, monkeypatch):
    """In half precision, and with a cache so small that short calls have several spans and stretches."""
    if backend.name == "TORCH":
        return backend
    monkeypatch.setattr(f"{MODULE}._SPAN_BYTES", 6000)
    monkeypatch.setattr(f"{MODULE}._STRETCH_BYTES", 6000)
    monkeypatch.setattr(f"{MODULE}._FEWEST_SLOTS", 30)
    plans.plans_for.cache_clear()
    return dataclasses.replace(backend, dtype=torch.float16)


def call_of(backend, kind, heads=6, q_len=5, kv_len=96, **shape):
    (dim, value_dim), size, _ = KINDS[kind]
    qkv = backend.qkv(2, heads, q_len, kv_len, dim, value_dim=value_dim, **{"kv_heads": 2} | shape)
    lists = lists_of(backend, 2, qkv[1].shape[1], q_len, 150 // size, blocks=-(-kv_len // size))
    return qkv, {"key_indices": lists, "key_block_size": size, "enable_gqa": True}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", range(2))
def test_learned_tensors_a_sink_and_shared_keys(kernels, kind, form):
    (qkv, keywords), sink, mod = (
        call_of(kernels, kind, kv_batch=form),
        kernels.learnable(6),
        learned_mods(kernels, 6)[form],
    )
    table, inner = mod["learnable"][0], mod["score_mod"]
    score_mod = lambda s, b, h, q, kv: inner(s, b, h, q, kv) + table[1, q - kv]
    mask_mod = lambda b, h, q, kv: (q + kv + h + b) % 4 != 0
    check(qkv, score_mod, mask_mod=mask_mod, sink=sink, learnable=[*mod["learnable"], sink], **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_a_packed_batch(kernels, kind):
    dims, size, _ = KINDS[kind]
    lengths = [3, 0, 1, 2], [300, 9, 0, 50]
    batch = make_batch(kernels, *lengths, padding=[1, 1, 0, 0], tail=1, heads=(4, 2), dims=dims)
    lists = packed_lists(kernels, batch.real[0], *lengths, 1, 150 // size, size)
    keywords = {"mask_mod": causal, "align": "bottom_right", "enable_gqa": True}
    check_packed(batch, key_indices=lists, key_block_size=size, **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_dropout_and_extreme_rows(kernels, kind):
    (qkv, keywords), kept = call_of(kernels, kind), drawn(kernels, (2, 6, 5, 96), 0.4, seeded(flex_attention))
    score_mod = lambda s, b, h, q, kv: torch.where(q % 2 == 0, s - 1e30, s)
    check(qkv, score_mod, dropout_p=0.4, attention=seeded(flex_attention), truth={"kept": kept}, **keywords)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_row_may_have_any_gradient(kernels, kind):
    qkv, keywords = call_of(kernels, kind)
    out = flex_attention(*qkv, mask_mod=lambda b, h, q, kv: (h != 1) & (q != 2), **keywords)
    grad = torch.ones_like(out)
    want = torch.autograd.grad(out, qkv, grad, retain_graph=True)
    grad[:, 1] = grad[:, :, 2] = torch.nan
    for got, exact in zip(torch.autograd.grad(out, qkv, grad), want, strict=True):
        assert_near(got, exact, TOLERANCE[out.dtype], 0, "a gradient")


def test_blocks_of_several_tiles_that_fill_several_runs(kernels):
    qkv, lists = kernels.qkv(1, 1, 150, 250, 64), lists_of(kernels, 1, 1, 150, 3, blocks=3)
    check(qkv, key_indices=lists, key_block_size=100)


@pytest.mark.parametrize(("heads", "deterministic"), [(70, False), (20, True)])
def test_tall_tiles_of_wide_heads(kernels, heads, deterministic):
    qkv, keywords = call_of(kernels, "sliced", heads, q_len=1, kv_heads=1)
    check(qkv, **learned_mods(kernels, heads)[0], **keywords, deterministic=deterministic)


def gradients_of(attention, query, key, value_of, grad, **keywords):
    """Of the query, the key, and the value, which may be the key."""
    value = value_of(key)
    return torch.autograd.grad(attention(query, key, value, **keywords), (query, key, value), grad)


@pytest.mark.parametrize("dim", [32, 320])
@pytest.mark.parametrize("value_of", [lambda k: k, lambda k: k[..., :256]], ids=["the key", "a view"])
def test_a_value_that_is_the_key_or_a_view_of_it(kernels, dim, value_of):
    """Only the first lets a kernel add dk and dv together."""
    (query, key, _), lists = kernels.qkv(1, 4, 3, 96, dim, kv_heads=1), lists_of(kernels, 1, 1, 3, 140, blocks=96)
    keywords, grad = {"key_indices": lists, "enable_gqa": True, "dropout_p": 0.25}, torch.randn_like(value_of(query))
    kept = drawn(kernels, (1, 4, 3, 96), 0.25, seeded(flex_attention))
    got = gradients_of(seeded(flex_attention), query, key, value_of, grad, **keywords)
    exact = [x.detach().double().requires_grad_() for x in (query, key)]
    want = gradients_of(reference.flex_attention, *exact, value_of, grad.double(), kept=kept, **keywords)
    for ours, right in zip(got, want, strict=True):
        assert_near(ours, right, TOLERANCE[query.dtype], 0, "a gradient")


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_the_one_that_runs(kernels, kind, monkeypatch):
    if kernels.name == "TORCH" or (kernels.device == "cuda" and torch.cuda.get_device_capability() != (9, 0)):
        pytest.skip("only Hopper cards and the interpreter have them all")
    from flexattn.runtime.launcher import Template

    names, launch = [], Template.launch
    monkeypatch.setattr(
        Template, "launch", lambda self, *a, **k: names.append(self.function.__name__) or launch(self, *a, **k)
    )
    qkv, keywords = call_of(kernels, kind, q_len=1)
    flex_attention(*qkv, **keywords).sum().backward()
    assert KINDS[kind][2] in names


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "q_len", "kv_len", "dim", "size"),
    [(16, 300, 70_000, 128, 1), (64, 400, 900, 512, 1), (16, 2100, 900, 128, 64)],
)
def test_large_calls_compiled_and_in_a_cuda_graph(heads, q_len, kv_len, dim, size):
    gpu, shape = on("cuda", torch.bfloat16), (1, 1, q_len, 600 // size)
    qkv, lists = gpu.qkv(1, heads, q_len, kv_len, dim, kv_heads=1), lists_of(gpu, *shape, blocks=kv_len // size)
    keywords, grad = {"key_indices": lists, "key_block_size": size, "enable_gqa": True}, torch.randn_like(qkv[0])
    step = lambda attention: torch.autograd.grad(attention(qkv[0], qkv[1], qkv[1], **keywords), qkv[:2], grad)
    graph, replayed = captured(lambda: step(flex_attention))
    lists.copy_(lists_of(gpu, *shape, blocks=kv_len // size))
    graph.replay()
    want, compiled = step(reference.flex_attention), step(counted(flex_attention, gpu)[0])
    for ours, exact in zip((*replayed, *compiled), want * 2, strict=True):
        assert_near(ours, exact, TOLERANCE[gpu.dtype], 0, "a gradient")
