"""`attention_weights` and `merge_attention`."""

import pytest
import torch
from torch.profiler import profile

from flexattn import (
    BlockMask,
    attention_weights,
    flex_attention,
    flex_attention_varlen,
    masks,
    merge_attention,
    mods,
    reference,
)
from tests.judge import assert_near, causal, check, counted, on
from tests.packed import check_packed, make_batch

CPU = on("cpu")


def true_weights(q, k, **keywords):
    identity = torch.eye(k.shape[2], device=k.device).expand(*k.shape[:2], -1, -1)
    return reference.flex_attention(q, k, identity, **keywords)


@pytest.mark.parametrize("masking", ["none", "mod", "mask", "open mask", "map"])
def test_weights(target, masking):
    (q, k, _), table = target.qkv(2, 4, 150, 130, kv_heads=2, kv_batch=1), target.learnable(2, 4, 300)
    mask_mod, sizes = lambda b, h, q, kv: q - 9 * h >= kv - b, target.tensor([64, 5, 1])
    block_map = target.tensor(torch.rand(1, 4, 3, 3) < 0.7)
    keywords = {
        "none": {"sink": target.learnable(4), "scale": -0.3},
        "mod": {"mask_mod": mask_mod, "align": "bottom_right", "sink": target.learnable(4)},
        "mask": {"block_mask": target.mask(mask_mod, 150, 130, 2, 4, BLOCK_SIZE=48, align="bottom_right")},
        "open mask": {"block_mask": target.mask(mask_mod, 150, 130)},
        "map": {"block_mask": BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes, seq_lengths=(150, 130))},
    }[masking] | {"score_mod": lambda s, b, h, q, kv: s + table[b, h, q - kv], "enable_gqa": True}
    heads, rows = [3, 0, -3], [149, 0, 70, 70, -20]
    weights, want = attention_weights(q, k, heads=heads, rows=rows, **keywords), true_weights(q, k, **keywords)
    assert weights.dtype == torch.float32 and not weights.requires_grad
    assert_near(weights, want[:, heads][:, :, rows], 1e-5, 0, "weights")
    assert torch.equal(weights == 0, want[:, heads][:, :, rows] == 0)


@pytest.mark.parametrize(
    ("chosen", "meant"),
    [(None, range(4)), (-1, [3]), (slice(1, None, 2), [1, 3]), (torch.tensor([2, 0]).int(), [2, 0]), ([], [])],
)
def test_ways_of_choosing(chosen, meant):
    q, k, _ = CPU.qkv(1, 4, 4, 9, dtype=torch.float64)
    want = true_weights(q, k)[:, list(meant)][:, :, list(meant)]
    torch.testing.assert_close(attention_weights(q, k, heads=chosen, rows=chosen), want)


@pytest.mark.parametrize("built", [False, True])
def test_packed_weights(target, built):
    batch = make_batch(target, [40, 3, 0, 20], [50, 0, 4, 20], padding=[2, 0, 1, 3])
    mask_mod, (q, k, _) = lambda b, h, q, kv: q + b >= kv, batch.qkv
    keywords = {"block_mask": batch.mask(mask_mod, BLOCK_SIZE=16)} if built else {"mask_mod": mask_mod}
    keywords |= batch.offsets
    identity = torch.eye(len(k), device=k.device)[:, None].expand(-1, 2, -1)
    want = reference.flex_attention_varlen(q, k, identity, **keywords).transpose(0, 1)
    assert_near(attention_weights(q, k, heads=1, rows=slice(30, None), **keywords), want[1:, 30:], 1e-5, 0, "weights")


def test_weights_take_memory_for_what_is_asked():
    """A million tokens, whose block mask alone would take 64 MiB."""
    tokens = torch.ones(16, dtype=torch.bfloat16).expand(1, 8, 1 << 20, 16)
    with profile(profile_memory=True) as profiler:
        weights = attention_weights(tokens, tokens, heads=5, rows=[9, -1], mask_mod=masks.sliding_window(99))
    assert max(event.cpu_memory_usage for event in profiler.events()) < 4 * weights.nbytes
    assert (weights != 0).sum(-1).flatten().tolist() == [10, 100]


def test_compiled_weights(target):
    (q, k, _), table = target.qkv(), target.learnable(2, 65)
    keywords = {"score_mod": mods.relative_bias(table), "mask_mod": causal}
    weights = counted(attention_weights, target)[0](q, k, heads=[1], rows=slice(-5, None), **keywords)
    assert_near(weights, true_weights(q, k, **keywords)[:, 1:, -5:], 1e-5, 0, "weights")
    assert not weights.requires_grad


def test_bad_choices():
    q, k, _ = CPU.qkv()
    with pytest.raises(IndexError, match="heads holds 2, but query has 2 heads"):
        attention_weights(q, k, heads=[0, 2])
    with pytest.raises(IndexError, match="rows holds -71, but query has 70 rows"):
        attention_weights(q, k, rows=-71)
    with pytest.raises(ValueError, match="rows is torch.bool"):
        attention_weights(q, k, rows=torch.ones(70, dtype=torch.bool))


def in_two_parts(attention):
    """Keys below 40 and the rest. The first rows see neither part, and the next only one."""

    def attend(*qkv, mask_mod, sink=None, return_lse, **keywords):
        low = attention(*qkv, mask_mod=lambda *at: mask_mod(*at) & (at[3] < 40), return_lse=True, **keywords)
        rest = lambda *at: mask_mod(*at) & (at[3] >= 40)
        high = attention(*qkv, mask_mod=rest, sink=sink, return_lse=True, **keywords)
        return merge_attention([low[0], high[0]], [low[1], high[1]])

    return attend


def test_merged_parts_equal_the_whole(backend):
    keywords = {"mask_mod": causal, "align": "bottom_right"}
    check(backend.qkv(1, 2, 90, 70), attention=in_two_parts(flex_attention), **keywords)
    batch, sink = make_batch(backend, [90, 5], [70, 50], padding=[2, 1]), backend.learnable(2)
    check_packed(batch, [sink], attention=in_two_parts(flex_attention_varlen), sink=sink, **keywords)


def test_compiled_merge(target):
    check(target.qkv(), attention=counted(in_two_parts(flex_attention), target)[0], mask_mod=causal)


def test_an_empty_part_adds_nothing_whatever_it_holds():
    outputs, lses = torch.randn(2, 1, 2, 3, 4), torch.randn(2, 1, 2, 3) * 1000
    outputs[1], lses[1] = torch.nan, -torch.inf
    out, lse = merge_attention(outputs.requires_grad_(), lses.requires_grad_())
    assert torch.equal(out, outputs[0]) and torch.equal(lse, lses[0])
    (out.sum() + lse.sum()).backward()
    assert not outputs.grad[1].any() and not lses.grad[1].any() and (outputs.grad[0] == 1).all()
    torch.testing.assert_close(lses.grad[0], torch.ones_like(lse))


def test_jagged_parts():
    batch = make_batch(CPU, [50, 9])
    qkv = [torch.nested.nested_tensor_from_jagged(x, batch.cumulative[0]).transpose(1, 2) for x in batch.qkv]
    merged = in_two_parts(flex_attention)(*qkv, mask_mod=causal, return_lse=True)
    for ours, whole in zip(merged, flex_attention(*qkv, mask_mod=causal, return_lse=True), strict=True):
        torch.testing.assert_close(ours.values(), whole.values())


def test_bad_parts():
    out, lse = torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 3)
    with pytest.raises(ValueError, match="2 outputs and 1 lses"):
        merge_attention([out, out], [lse])
    with pytest.raises(ValueError, match=r"outputs\[1\] is \(1, 1, 3, 4\)"):
        merge_attention([out, out[:, :1]], [lse, lse])
    with pytest.raises(ValueError, match=r"lses\[0\] is \(1, 3, 2\), but its output needs \(1, 2, 3\)"):
        merge_attention([out], [lse.mT])
