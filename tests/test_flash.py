"""flash-attn's entry points, against its documented rules written out on dense float64 scores."""

import functools
import inspect
import itertools

import pytest
import torch

import flexattn
from flexattn import errors, flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from flexattn.adapters import kvcache
from tests.judge import TOLERANCE, assert_gradients, assert_near, counted, on, seeded

HEADS, KV_HEADS, DIM = 4, 2, 16


def dense(q, k, v, softmax_scale=DIM**-0.5, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None):
    """One sequence, (L, H, D). Returns the output and lse."""
    k, v = (tensor.double().repeat_interleave(HEADS // KV_HEADS, 1) for tensor in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.double(), k) * softmax_scale
    back = (torch.arange(len(q))[:, None] + len(k) - len(q) - torch.arange(len(k))).to(q.device)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * back.abs()
    left, right = (torch.inf if size == -1 else size for size in window_size)
    hidden = (back > left) | (-back > right) | ((back < 0) & causal)
    weights = scores.masked_fill(hidden, -1e9).softmax(-1).masked_fill(hidden, 0)
    return torch.einsum("hqk,khd->qhd", weights, v), scores.masked_fill(hidden, -torch.inf).logsumexp(-1)


def of_sequence(options, b):
    slopes = options.get("alibi_slopes")
    return options if slopes is None or slopes.ndim == 1 else options | {"alibi_slopes": slopes[b]}


def random(backend, *shape):
    return torch.randn(*shape, DIM).to(backend.device, backend.dtype)


def check_training(backend, attention, shapes, sequences, options):
    qkv = [random(backend, *shape).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in qkv]
    out, lse, probs = attention(*qkv, **options, return_attn_probs=True)
    parts = [
        dense(exact[0][q], exact[1][k], exact[2][k], **of_sequence(options, b)) for b, (q, k) in enumerate(sequences)
    ]
    want = torch.cat([part[0] for part in parts]).view(out.shape)
    want_lse = torch.cat([part[1] for part in parts], 1) if out.ndim == 3 else torch.stack([part[1] for part in parts])
    tolerance, grad = TOLERANCE[out.dtype], torch.randn_like(out)
    assert out.is_contiguous() and not probs.numel()
    assert_near(out, want, tolerance, 0, "out")
    assert_near(lse.clamp(min=-99), want_lse.clamp(min=-99), tolerance, 1, "lse")
    assert_gradients(torch.autograd.grad(out, qkv, grad), [want], exact, [grad], tolerance)


def check_batch(backend, q_len, kv_len, attention=flash_attn_func, **options):
    shapes = [(2, q_len, HEADS), *[(2, kv_len, KV_HEADS)] * 2]
    check_training(backend, attention, shapes, [(0, 0), (1, 1)], options)


def everything(backend, *slopes):
    rest = {"softmax_scale": 0.4, "causal": True, "window_size": (20, -1), "softcap": 3.0}
    return {"alibi_slopes": torch.rand(*slopes, HEADS).to(backend.device), **rest}


def test_signatures_have_flash_attn_s_order():
    common = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic return_attn_probs"
    expected = {
        flash_attn_func: f"q k v {common}",
        flash_attn_varlen_func: f"q k v cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k {common} block_table",
        flash_attn_with_kvcache: "q k_cache v_cache k v rotary_cos rotary_sin cache_seqlens cache_batch_idx "
        "cache_leftpad block_table softmax_scale causal window_size softcap rotary_interleaved alibi_slopes "
        "num_splits return_softmax_lse",
    }
    for function, names in expected.items():
        assert list(inspect.signature(function).parameters) == [*names.split(), "score_mod", "mask_mod"]


@pytest.mark.parametrize("lengths", [(30, 50), (50, 30)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window_size", [(-1, -1), (7, -1), (-1, 7), (0, 0), (3, 9), (2**40, 2**31)], ids=str)
def test_windows_are_bottom_right(lengths, causal, window_size):
    check_batch(on("cpu"), *lengths, causal=causal, window_size=window_size)


@pytest.mark.parametrize("slopes", [(), (2,)], ids=str)
def test_cap_and_alibi(backend, slopes):
    check_batch(backend, 40, 70, **everything(backend, *slopes))


def test_mods_come_after_the_arguments():
    q, k, v = on("cpu").qkv(1, HEADS, 20, 30)
    double, third = lambda s, b, h, q, kv: 2 * s, lambda b, h, q, kv: q % 3 != kv % 3
    tokens_first = [tensor.transpose(1, 2) for tensor in (q, k, v)]
    got = flash_attn_func(*tokens_first, causal=True, softcap=1.0, score_mod=double, mask_mod=third)
    masking = {"mask_mod": flexattn.and_masks(third, flexattn.masks.causal), "align": "bottom_right"}
    want = flexattn.reference.flex_attention(q, k, v, lambda s, *_: 2 * s.tanh(), **masking)
    assert got.is_contiguous()
    assert_near(got.transpose(1, 2), want, 1e-5, 0, "out")


def test_dropout_is_flex_attention_s():
    qkv = on("cpu").qkv()
    got = seeded(flash_attn_func)(*(tensor.transpose(1, 2) for tensor in qkv), 0.5)
    torch.testing.assert_close(got.transpose(1, 2), seeded(flexattn.flex_attention)(*qkv, dropout_p=0.5))


def test_varlen(backend):
    offsets = [0, 10, 10, 70], [0, 40, 45, 80]
    tensors = [backend.tensor(side, torch.int32) for side in offsets]
    attention = lambda *qkv, **options: flash_attn_varlen_func(*qkv, *tensors, 60, 40, **options)
    sequences = list(zip(*(itertools.starmap(slice, itertools.pairwise(side)) for side in offsets), strict=True))
    check_training(backend, attention, [(70, HEADS), *[(80, KV_HEADS)] * 2], sequences, everything(backend, 3))


def test_compiled(target):
    check_batch(target, 40, 70, counted(flash_attn_func, target)[0], **everything(target, 2))


#: The cache's first two dimensions, and the arguments that place three sequences in it
LAYOUTS = {
    "plain": ((4, 50), {}),
    "leftpad": ((3, 50), {"cache_leftpad": [4, 0, 17]}),
    "entries": ((5, 48), {"cache_batch_idx": [4, 0, 2]}),
    "entries-leftpad": ((5, 50), {"cache_batch_idx": [4, 0, 2], "cache_leftpad": [4, 0, 17]}),
    "gaps": ((4, 50), {}),
    "gaps-leftpad": ((5, 50), {"cache_batch_idx": [4, 0, 2], "cache_leftpad": [4, 0, 17]}),
    "paged": ((9, 16), {"block_table": [[5, 2, -1], [7, -1, -1], [0, 8, 3]]}),
    "paged-48": ((4, 48), {"block_table": [[3], [1], [0]]}),
}
ENDS = [15, 0, 45]


def rows_of(layout, b, count):
    """Where the first `count` positions of sequence `b` lie, without its left padding."""
    (_, size), placing = LAYOUTS[layout]
    positions = torch.arange(placing.get("cache_leftpad", [0] * 3)[b], count)
    if "block_table" in placing:
        return torch.tensor(placing["block_table"][b])[positions // size], positions % size
    return placing.get("cache_batch_idx", range(3))[b], positions


def filled_cache(backend, layout):
    """NaN wherever no token is."""
    shape, placing = LAYOUTS[layout]
    caches = torch.full((2, *shape, KV_HEADS, DIM), torch.nan, dtype=backend.dtype, device=backend.device)
    if layout.startswith("gaps"):  # each entry has its keys and then its values, with the heads first
        caches = caches.permute(1, 0, 3, 2, 4).contiguous().permute(1, 0, 3, 2, 4)
    caches = caches.unbind()
    for cache, (b, end) in itertools.product(caches, enumerate(ENDS)):
        cache[rows_of(layout, b, end)] = torch.randn_like(cache[rows_of(layout, b, end)])
    return caches, {name: backend.tensor(x, torch.int32) for name, x in {**placing, "cache_seqlens": ENDS}.items()}


def rotated(tokens, angles, interleaved):
    """(L, H, D) tokens, by (L or 1, pairs) angles, as complex numbers."""
    pairs, result = angles.shape[1], tokens.double().clone()
    dims = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)) if interleaved else (slice(pairs), slice(pairs, 2 * pairs))
    turned = torch.complex(result[..., dims[0]], result[..., dims[1]]) * torch.exp(1j * angles[:, None].double())
    result[..., dims[0]], result[..., dims[1]] = turned.real, turned.imag
    return result


def check_step(backend, layout, options, interleaved=None, attention=flash_attn_with_kvcache):
    caches, placing = filled_cache(backend, layout)
    expected = [cache.double().clone() for cache in caches]
    q, k, v = random(backend, 3, 2, HEADS), random(backend, 3, 2, KV_HEADS), random(backend, 3, 2, KV_HEADS)
    angles = torch.randn(50, 6).to(backend.device)
    if interleaved is not None:
        placing |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    out, lse = attention(q, *caches, k, v, **placing, **options, return_softmax_lse=True)
    assert placing["cache_seqlens"].tolist() == ENDS
    for b, end in enumerate(ENDS):
        own_q, own_k = q[b], k[b]
        if interleaved is not None:
            own_q = rotated(own_q, angles[end : end + (2 if options else 1)], interleaved)
            own_k = rotated(own_k, angles[end : end + 2], interleaved)
        entry, rows = rows_of(layout, b, end + 2)
        for cache, new in zip(expected, (own_k, v[b]), strict=True):
            cache[entry if isinstance(entry, int) else entry[-2:], rows[-2:]] = new.double()
        want, want_lse = dense(own_q, *(cache[entry, rows] for cache in expected), **of_sequence(options, b))
        assert_near(out[b], want, TOLERANCE[out.dtype], 0, "out")
        assert_near(lse[b], want_lse, TOLERANCE[out.dtype], 1, "lse")
    for cache, want in zip(caches, expected, strict=True):
        torch.testing.assert_close(cache, want.to(cache.dtype), equal_nan=True)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_appends_and_attends(backend, layout):
    check_step(backend, layout, everything(backend, 3))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window_size": (9, -1)}], ids=str)
def test_rotary(interleaved, options):
    check_step(on("cpu"), "leftpad", options, interleaved)


@pytest.mark.parametrize("layout", ["leftpad", "entries-leftpad", "gaps-leftpad", "paged-48"])
def test_compiled_step(target, layout):
    check_step(target, layout, {"causal": True}, True, counted(flash_attn_with_kvcache, target)[0])


@pytest.mark.parametrize("length", [None, 33])
def test_a_step_without_new_keys(length):
    q, k, v = (random(on("cpu"), 1, *shape) for shape in ((1, HEADS), (50, KV_HEADS), (50, KV_HEADS)))
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, num_splits=3)
    assert_near(out[0], dense(q[0], k[0, :length], v[0, :length])[0], 1e-5, 0, "out")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_step_hands_on_the_cache_itself(layout, monkeypatch):
    def watched(attention, q, keys, values, *rest, **keywords):
        seen.extend((keys, values))
        return attention(q, keys, values, *rest, **keywords)

    for name in ("flex_attention_paged", "flex_attention_varlen"):
        monkeypatch.setattr(kvcache, name, functools.partial(watched, getattr(kvcache, name)))
    (caches, placing), seen = filled_cache(on("cpu"), layout), []
    q, new = random(on("cpu"), 3, 2, HEADS), random(on("cpu"), 3, 2, KV_HEADS)
    flash_attn_with_kvcache(q, *caches, new, new, torch.ones(50, 4), torch.zeros(50, 4), **placing)
    assert [tensor.data_ptr() for tensor in seen] == [cache.data_ptr() for cache in caches]


def test_a_cache_that_has_to_be_copied_warns():
    errors._warn.cache_clear()
    (keys, values), placing = filled_cache(on("cpu"), "gaps-leftpad")
    q = random(on("cpu"), 3, 1, HEADS)
    with pytest.warns(flexattn.PerformanceWarning, match="copies this cache"):
        out = flash_attn_with_kvcache(q, keys, values.contiguous(), **placing)
    torch.testing.assert_close(out, flash_attn_with_kvcache(q, keys, values, **placing))


@pytest.mark.parametrize("layout", ["paged", "paged-48"])
def test_varlen_over_pages(layout):
    caches, placing = filled_cache(on("cpu"), layout)
    q, offsets = random(on("cpu"), 9, HEADS), torch.tensor([[0, 1, 1, 9], [0, *itertools.accumulate(ENDS)]])
    out = flash_attn_varlen_func(q, *caches, *offsets, 8, 45, causal=True, block_table=placing["block_table"])
    for b, rows in ((0, slice(1)), (2, slice(1, 9))):
        want, _ = dense(q[rows], *(cache[rows_of(layout, b, ENDS[b])] for cache in caches), causal=True)
        assert_near(out[rows], want, 1e-5, 0, "out")
    with pytest.raises(ValueError, match="no dropout"):
        flash_attn_varlen_func(q, *caches, *offsets, 8, 45, 0.1, block_table=placing["block_table"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout_p": 0.1, "return_attn_probs": True}, "never stores"),
        ({"window_size": 5}, "window_size is 5"),
        ({"window_size": (1, 2, 3)}, "-1 for any"),
        ({"softcap": torch.nan}, "softcap is nan"),
        ({"alibi_slopes": torch.ones(3)}, r"must be \(4,\) or \(2, 4\)"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        flash_attn_func(*[torch.ones(2, 5, HEADS, DIM)] * 3, **options)


@pytest.mark.parametrize(
    ("layout", "change", "message"),
    [
        ("plain", {"cache_seqlens": 49}, "room for 50"),
        ("plain", {"cache_seqlens": -1}, "at 0 to -1"),
        ("plain", {"cache_seqlens": None}, "need cache_seqlens"),
        ("plain", {"cache_seqlens": torch.ones(3)}, "must be int32 or int64"),
        ("plain", {"cache_leftpad": torch.tensor([0, 1, 0])}, "sequence 1 at 1 to 0"),
        ("plain", {"cache_batch_idx": torch.tensor([0, -1, 2])}, "has 4 entries"),
        ("plain", {"k": torch.ones(3, 2, 1, DIM)}, "the cache needs"),
        ("plain", {"v": None}, "both be tensors"),
        ("plain", {"q": torch.ones(3, 2, HEADS, DIM, requires_grad=True)}, "no backward"),
        ("plain", {"q": torch.ones(3, 2, 3, DIM)}, "multiple of key's 2"),
        ("plain", {"q": torch.ones(3, 2, HEADS, DIM).half()}, "one dtype"),
        ("plain", {"rotary_cos": torch.ones(46, 8), "rotary_sin": torch.ones(46, 8)}, "reaches 47"),
        ("plain", {"rotary_cos": torch.ones(50, 9), "rotary_sin": torch.ones(50, 9)}, "at most 8"),
        ("plain", {"rotary_cos": torch.ones(50, 8), "k": None, "v": None}, "need k and v"),
        ("paged", {"cache_seqlens": 16}, r"\[1, 1\] is -1"),
        ("paged", {"cache_leftpad": torch.zeros(3, dtype=torch.int32)}, "takes no cache_batch_idx"),
    ],
)
def test_a_refused_step_writes_nothing(layout, change, message):
    (k_cache, v_cache), placing = filled_cache(on("cpu"), layout)
    before = k_cache.clone()
    tokens = {
        "q": torch.ones(3, 2, HEADS, DIM),
        "k": torch.ones(3, 2, KV_HEADS, DIM),
        "v": torch.ones(3, 2, KV_HEADS, DIM),
    }
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_with_kvcache(k_cache=k_cache, v_cache=v_cache, **tokens | placing | change)
    torch.testing.assert_close(k_cache, before, equal_nan=True)
