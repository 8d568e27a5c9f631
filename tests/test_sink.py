"""`sink`."""

import pytest
import torch

from flexattn import flex_attention, flex_attention_varlen, mods
from tests.judge import causal, check, counted, on
from tests.packed import check_packed, make_batch
from tests.test_simplifier import half

CPU = on("cpu")


def test_it_is_a_key_with_no_value_that_is_neither_scaled_nor_modified():
    q, k, v = CPU.qkv(1, 2, 5, dtype=torch.float64)
    sink = torch.tensor([0.5, -2.0])
    out, lse = flex_attention(q, k, v, lambda s, *_: s * 3, scale=0.1, sink=sink, return_lse=True)
    powers = (q @ k.mT * 0.3).exp()
    total = powers.sum(-1) + sink.double().exp()[:, None]
    torch.testing.assert_close((out, lse), (powers @ v / total[..., None], total.log()))


@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, q, kv: s + torch.where(kv % 7 == 1, -1e30, 0.0)])
def test_gradients(backend, score_mod):
    """The first rows see no key, so their lse is the sink."""
    sink = backend.tensor([4.0, -torch.inf, -1.0, 200.0]).requires_grad_()
    keywords = {"mask_mod": causal, "align": "bottom_right", "enable_gqa": True}
    check(half(backend, 2, 4, 140, 100, kv_heads=2), score_mod, sink=sink, learnable=[sink], **keywords)


def test_packed(backend):
    batch = make_batch(backend, [70, 5, 0, 30], [90, 0, 4, 30], padding=[3, 1, 0, 0], tail=2)
    sink, table = backend.learnable(2), backend.learnable(2, 65)
    check_packed(batch, [sink, table], sink=sink, score_mod=mods.relative_bias(table), mask_mod=causal)


def test_no_keys_at_all(backend):
    sink = backend.learnable(2)
    check(backend.qkv(2, 2, 3, 0), sink=sink, learnable=[sink])
    batch = make_batch(backend, [2, 0, 3], [0, 0, 0], padding=[1, 2, 0], tail=1)
    batch.qkv[1:], batch.offsets["cu_seqlens_k_padded"] = (x[:0] for x in batch.qkv[1:]), None
    _, lse = flex_attention_varlen(*batch.qkv, **batch.offsets, sink=sink, return_lse=True)
    assert torch.equal(lse, sink[:, None].where(batch.real[0], -torch.inf))


def test_the_sink_alone_learns_in_its_own_dtype():
    qkv, sinks = [tensor.detach() for tensor in CPU.qkv()], [torch.ones(2, dtype=d) for d in (torch.half, torch.float)]
    for sink in sinks:
        flex_attention(*qkv, sink=sink.requires_grad_()).sum().backward()
    assert sinks[1].grad.all() and torch.equal(sinks[0].grad, sinks[1].grad.half())


def test_compiled(target):
    sink, table = target.learnable(4)[::2].detach().requires_grad_(), target.learnable(2, 65)
    keywords = {"sink": sink, "mask_mod": causal, "learnable": [sink, table], "deterministic": True}
    check(target.qkv(), mods.relative_bias(table), attention=counted(flex_attention, target)[0], **keywords)


@pytest.mark.parametrize(
    ("sink", "error", "message"),
    [
        (torch.zeros(1), ValueError, r"sink must be \(2,\), one for each query head, but is \(1,\)"),
        (torch.zeros(1, 2), ValueError, r"sink must be \(query heads,\), but its shape is \(1, 2\)"),
        (torch.zeros(2).int(), ValueError, "sink is torch.int32"),
        (torch.zeros(2, device="meta"), ValueError, "sink on meta"),
        (0.0, TypeError, "sink must be a tensor, not a float"),
    ],
)
def test_bad_sink(sink, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*CPU.qkv(), sink=sink)
