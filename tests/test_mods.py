"""The ways in which a mod can be written, eagerly and under `torch.compile`."""

import functools
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flexattn import and_masks, flex_attention, noop_mask, or_masks
from tests.judge import causal, check, on

L = 70


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad


class Reverse(RoundThrough):
    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -2 * grad


class ClippedGate(torch.autograd.Function):
    """Its backward is neither the true one nor linear."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x, shift, gain):
        return (x * gain).sigmoid() + shift

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], inputs[2], output)

    @staticmethod
    def backward(ctx, grad):
        x, gain, output = ctx.saved_tensors
        return (grad * gain * output).clamp(-0.02, 0.02), None, grad * x


class Bias(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 2 * L))
        self.gain = 0.5

    def forward(self, s, b, h, q, kv):
        return s * self.gain + self.table[h, q - kv + L]


def chained(backend):
    bias = backend.learnable(1, 2, L, L)
    return (lambda s, b, h, q, kv: s + bias[b][h][q][kv] + bias[0, h][..., kv, q] * bias[:, h, -1][0][q]), [bias]


def nested(backend):
    table, bucket = backend.learnable(8, 2), backend.tensor(torch.randint(8, (2 * L,)))
    return (lambda s, b, h, q, kv: s + table[bucket[q - kv], h]), [table]


def read_twice_through_a_view(backend):
    table = backend.learnable(L, 4)
    return (lambda s, b, h, q, kv: s * table.T[h, q] + table[:, 1::2][kv, h] + table.exp()[q, 3]), [table]


def index_from_the_score(backend):
    table = backend.learnable(2)
    return (lambda s, b, h, q, kv: s * table[(s > 0).long()]), [table]


def short_dot_product(backend):
    place, weight = backend.learnable(L, 3), backend.learnable(3)
    return (lambda s, b, h, q, kv: s - ((place[q] - place[kv]).square() * weight.abs()).sum(-1) / 4), [place, weight]


def vector_of_indices(backend):
    table, ids = backend.learnable(9, 2), backend.tensor(torch.randint(9, (L, 3)))
    return (lambda s, b, h, q, kv: s + table[ids[kv]][1:].mean() + table[ids[q], h].amax() * s), [table]


def embedding_of_buckets(backend):
    embedding = torch.nn.Embedding(8, 2).to(backend.device)
    return (lambda s, b, h, q, kv: s + embedding(((q - kv).abs() + 1).log2().long())[h]), [embedding.weight]


def module(backend):
    bias = Bias().to(backend.device)
    return bias, [bias.table]


def attributes_and_partial(backend):
    config = types.SimpleNamespace(window=9, inner=types.SimpleNamespace(slopes={"a": [backend.learnable(2)]}))

    def mod(s, b, h, q, kv, config):
        return torch.where((q - kv).abs() < config.window, s * config.inner.slopes["a"][0][h], -float("inf"))

    return functools.partial(mod, config=config), config.inner.slopes["a"]


def tensor_surface(backend):
    scalar = backend.learnable(1)

    def mod(s, b, h, q, kv):
        assert isinstance(s, torch.Tensor) and s.ndim == s.dim() == 0 and q.dtype == torch.int64
        steps = torch.arange(3, device=q.device)
        return (s + (steps * q % 5).sum().to(s.device, s.dtype) * scalar + torch.tensor(0.5) * s).to(s)

    return mod, [scalar]


def stopped_gradients(backend):
    table = backend.learnable(L)

    def mod(s, b, h, q, kv):
        with torch.no_grad():
            frozen = s.cos() * table[q]
        return s * frozen + s.detach() * table[kv]

    return mod, [table]


def straight_through(backend):
    table = backend.learnable(L)
    return (lambda s, b, h, q, kv: Reverse.apply(Reverse.apply(s) * RoundThrough.apply(table[kv]))), [table]


def custom_backward(backend):
    gain = backend.learnable(2)
    return (lambda s, b, h, q, kv: ClippedGate.apply(Reverse.apply(s), 0.5, gain[h])), [gain]


MODS = [
    chained,
    nested,
    read_twice_through_a_view,
    index_from_the_score,
    short_dot_product,
    vector_of_indices,
    embedding_of_buckets,
    module,
    attributes_and_partial,
    tensor_surface,
    stopped_gradients,
    straight_through,
    custom_backward,
]


@pytest.mark.parametrize("make", MODS)
def test_eager(backend, make):
    score_mod, learnable = make(backend)
    check(backend.qkv(1, 2, L), score_mod, mask_mod=causal, learnable=learnable)


@pytest.mark.parametrize("make", MODS)
def test_compiled(make):
    score_mod, learnable = make(on("cpu"))
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    check(on("cpu").qkv(1, 2, L), score_mod, mask_mod=causal, learnable=learnable, attention=compiled)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("leaf", [False, True])
def test_function_of_the_old_style_that_is_passed_a_captured_tensor(compiled, leaf):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.save_for_backward(x, factor)
            return x * factor

        @staticmethod
        def backward(ctx, grad):
            x, factor = ctx.saved_tensors
            return 2 * grad * factor, 3 * grad * x

    (q, k, v), weight = on("cpu").qkv(), torch.tensor(0.7, requires_grad=True)
    attention = torch.compile(flex_attention, fullgraph=True, backend="aot_eager") if compiled else flex_attention
    factor = weight if leaf else weight * 1
    got = torch.autograd.grad(
        attention(q.detach(), k, v, lambda s, *_: Scale.apply(s, factor)).square().sum(), (k, weight)
    )
    true = torch.autograd.grad(flex_attention(q, k, v, lambda s, *_: s * weight).square().sum(), (k, weight))
    torch.testing.assert_close(got, (2 * true[0], 3 * true[1]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_custom_backward_inside_a_checkpoint(compiled):
    score_mod, learnable = custom_backward(on("cpu"))
    attention = lambda *args, **kwargs: checkpoint(flex_attention, *args, **kwargs, use_reentrant=False)
    if compiled:
        attention = torch.compile(attention, fullgraph=True, backend="aot_eager")
    check(on("cpu").qkv(1, 2, L), score_mod, learnable=learnable, attention=attention)


def test_changed_attribute_is_seen(backend):
    qkv, bias = backend.qkv(1, 2, L), Bias().to(backend.device)
    for bias.gain in (0.5, 2.0, 3, 4):
        check(qkv, bias, learnable=[bias.table])


def test_in_place_on_an_index_does_not_reach_the_other_mod(backend):
    def score_mod(s, b, h, q, kv):
        q += 5
        s += (q - kv) / 10
        return s

    truth = {"score_mod": lambda s, b, h, q, kv: s + (q + 5 - kv) / 10}
    check(backend.qkv(), score_mod=score_mod, mask_mod=causal, truth=truth)


def test_combined_masks(backend):
    chosen = backend.tensor(torch.randint(9, (2, 9, 3)))
    top_k = lambda b, h, q, kv: (chosen[h, q // 8] == kv // 8).any()
    check(backend.qkv(), mask_mod=and_masks(noop_mask, causal, or_masks(top_k, lambda b, h, q, kv: q == kv)))
