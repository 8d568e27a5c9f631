"""The path for few queries."""

import pytest
import torch

from flexattn import AuxRequest, BlockMask, explain, flex_attention, masks, mods, reference
from flexattn.runtime import launches
from tests.judge import TOLERANCE, assert_near, causal, counted, on
from tests.judge import check as check_with_gradients
from tests.packed import check_packed, make_batch
from tests.test_simplifier import half

SPLIT = {"SPLIT_KV": 3}


def check(qkv, *args, attention=flex_attention, kernel_options=SPLIT, **keywords):
    """The forward alone, since the backward is the ordinary one."""
    keywords |= {"enable_gqa": True, "return_lse": True}
    explained = explain(*qkv, *args, **keywords, kernel_options={"bwd_BACKEND": "TORCH"})
    assert explained.backend == "TORCH" or "decoding" in explained.reason
    with torch.no_grad():
        out, lse = attention(*qkv, *args, **keywords, kernel_options=kernel_options)
        want_out, want_lse = reference.flex_attention(*(x.nan_to_num() for x in qkv), *args, **keywords)
    empty = want_lse == -torch.inf
    assert torch.equal(lse == -torch.inf, empty) and not out[empty].any()
    assert_near(out, want_out, TOLERANCE[out.dtype], 0, "out")
    assert_near(lse[~empty], want_lse[~empty], TOLERANCE[out.dtype], 1, "lse")


def test_token_by_token_equals_the_full_forward(backend):
    q, k, v = (tensor.detach() for tensor in half(backend, 1, 4, 200, kv_heads=2))
    model = {"score_mod": mods.alibi(mods.alibi_slopes(4, backend.device)), "mask_mod": masks.sliding_window(70)}
    model |= {"enable_gqa": True, "align": "bottom_right", "sink": backend.learnable(4).detach()}
    full = flex_attention(q, k, v, **model)
    tokens = [0, 7, 63, 64, 199] if (backend.name, backend.device) == ("TRITON", "cpu") else range(200)
    steps = [flex_attention(q[:, :, n : n + 1], k[:, :, : n + 1], v[:, :, : n + 1], **model) for n in tokens]
    assert_near(torch.cat(steps, 2), full[:, :, list(tokens)], TOLERANCE[q.dtype], 0, "out")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"batch": 2, "heads": 6, "kv_heads": 2, "q_len": 1}, SPLIT),
        ({"batch": 2, "heads": 3, "kv_heads": 1, "kv_batch": 1, "q_len": 7}, {"SPLIT_KV": 2, "BLOCK_M": 16}),
        ({"heads": 1, "q_len": 16, "dim": 40, "value_dim": 72}, {"SPLIT_KV": 1}),
        ({"heads": 1, "q_len": 2, "dim": 128, "kv_len": 1100}, {"SPLIT_KV": 69, "BLOCK_N": 16}),
        ({"heads": 10, "kv_heads": 1, "q_len": 13, "dim": 64}, {}),
        ({"heads": 2, "kv_heads": 1, "q_len": 3, "dim": 300, "value_dim": 512}, SPLIT),
    ],
    ids=["groups", "tiles of rows", "one split", "many splits", "tall", "wide"],
)
def test_shapes(backend, shape, options):
    check(backend.qkv(**{"kv_len": 300} | shape), kernel_options=options)


@pytest.mark.parametrize("block_size", [128, (2, 48), 16], ids=str)
def test_each_head_and_row_has_its_own_mask_and_bias(backend, block_size):
    table, start = backend.learnable(2, 4, 400), backend.tensor([[0, 100, 290, 999], [200, 3, 999, 130]])
    mask_mod = lambda b, h, q, kv: (kv >= start[b, h]) & (kv <= q) & ((kv // 50 + q) % 3 != 0)
    mask = backend.mask(mask_mod, 5, 330, 2, 4, BLOCK_SIZE=block_size, align="bottom_right")
    score_mod = lambda s, b, h, q, kv: 5 * torch.tanh(s / 5) * table[b, h, q] + table[0, h, q - kv] + h
    check(half(backend, 2, 4, 5, 330, kv_heads=2), score_mod, mask)


def test_lists_overrule_the_mod_and_hidden_blocks_are_not_read(backend):
    lists = [backend.tensor(values, torch.int32) for values in ([1], [[0, 0]], [2], [[9, 4]])]
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=lambda b, h, q, kv: kv < 9, seq_lengths=(2, 1270))
    q, k, v = (tensor.detach() for tensor in backend.qkv(1, 2, 2, 1270, kv_heads=1))
    k[:, :, 128:512] = v[:, :, 128:512] = v[:, :, 640:1152] = torch.nan
    check([q, k, v], block_mask=mask)
    check([q, k, v], block_mask=mask, kernel_options={"SPLIT_KV": 1, "BLOCK_N": 16})  # more than one round of tiles


@pytest.mark.parametrize("size", [64, 40])
def test_short_blocks(backend, size):
    sizes, block_map = backend.tensor([size, 0, 7, size - 1, 20]), backend.tensor([[[[1, 1, 1, 0, 1]], [[0] * 5]]])
    mask = BlockMask.from_block_map(block_map.bool(), size, kv_block_sizes=sizes, seq_lengths=(3, 5 * size))
    q, k, v = (tensor.detach() for tensor in backend.qkv(1, 2, 3, 5 * size, kv_heads=1))
    padding = (torch.arange(size, device=q.device) >= sizes[:, None]).flatten()
    k[:, :, padding] = v[:, :, padding] = torch.nan
    check([q, k, v], block_mask=mask)


def test_huge_scores_are_merged_exactly(backend):
    """A split's lse would round away its sum."""
    check(backend.qkv(1, 1, 1, 260), lambda s, b, h, q, kv: torch.where(kv >= 0, -1e30, s))


def test_gradients_and_maximum_scores(backend):
    qkv, table, sink = half(backend, 1, 2, 3, 200, kv_heads=1), backend.learnable(2, 65), backend.learnable(2)
    keywords = {"mask_mod": causal, "align": "bottom_right", "enable_gqa": True, "kernel_options": SPLIT, "sink": sink}
    check_with_gradients(qkv, mods.relative_bias(table), learnable=[table, sink], **keywords)
    _, aux = flex_attention(*qkv, return_aux=AuxRequest(max_scores=True), **keywords)
    scores = (qkv[0].double() @ qkv[1].double().mT / 4).tril(197)
    assert_near(aux.max_scores, scores.amax(-1), TOLERANCE[qkv[0].dtype], 0, "max_scores")


@pytest.mark.parametrize("block_size", [None, 48])
def test_packed(backend, block_size):
    batch = make_batch(backend, [1, 0, 19, 2, 1], [400, 30, 150, 0, 1], padding=[2, 0, 1, 0, 0], tail=3, heads=(2, 1))
    sink, mask_mod = backend.learnable(2), lambda b, h, q, kv: (kv <= q) & (q - kv < 90 + 100 * h + b)
    mask = block_size and batch.mask(mask_mod, 2, BLOCK_SIZE=block_size, align="bottom_right")
    keywords = {"block_mask": mask, "enable_gqa": True, "sink": sink, "kernel_options": SPLIT}
    explained = explain(*batch.qkv, **batch.offsets, **keywords)
    assert explained.backend == "TORCH" or "decoding" in explained.reason
    check_packed(batch, [sink], score_mod=lambda s, b, h, q, kv: s + b * (kv - q) / 100, **keywords)


@pytest.mark.parametrize(
    ("shape", "keywords", "decodes"),
    [
        ((64, 2, 16, 128), {}, True),
        ((64, 2, 17, 4096), {}, False),
        ((2, 2, 128, 4096), {}, True),
        ((1, 2, 16, 16), {}, False),
        ((1, 2, 1, 128), {"dropout_p": 0.1}, False),
        ((1, 2, 1, 128), {"kernel_options": {"FORCE_USE_FLEX_ATTENTION": True}}, False),
    ],
)
def test_when_it_is_chosen(shape, keywords, decodes, monkeypatch):
    offline = pytest.importorskip("tests.offline")
    kernels = []
    monkeypatch.setattr(launches, "run", lambda kernel, *_: kernels.append(kernel.__name__))
    with offline.pretending("sm90", "TRITON"):
        flex_attention(*on("cpu").qkv(*shape), **keywords)
    assert ("flexattn_attention_decode" in kernels) == decodes
    assert ("flexattn_attention_forward" in kernels) != decodes


def test_compiles_once_as_the_cache_grows(target):
    attention, counter = counted(flex_attention, target, dynamic=True)
    keywords = {"score_mod": mods.alibi(mods.alibi_slopes(4, target.device)), "mask_mod": masks.sliding_window(70)}
    for length in (300, 301, 2900):
        check(target.qkv(1, 4, 1, length, kv_heads=2), attention=attention, align="bottom_right", **keywords)
    assert counter.frame_count == 1
