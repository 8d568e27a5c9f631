"""`flex_attention_paged`."""

import pytest
import torch

from flexattn import and_masks, flex_attention, flex_attention_paged, masks, mods, or_masks, reference
from tests.judge import TOLERANCE, assert_near, captured, causal, counted, on
from tests.packed import cumulative
from tests.paged import check_paged, check_random_mods, judge_paged, make_cache, queries

CPU = on("cpu")


def model(backend, heads=4):
    return {"score_mod": mods.alibi(mods.alibi_slopes(heads, backend.device)), "mask_mod": masks.sliding_window(100)}


@pytest.mark.parametrize(("page_size", "q_len"), [(16, 1), (32, 4), (256, 1)])
def test_equals_contiguous(backend, page_size, q_len):
    lengths = [300, 0, 64, 2]
    cache, query = make_cache(backend, lengths, page_size, shared=2), queries(backend, 4, 4, q_len, 16)
    out = check_paged(query, cache, **model(backend))
    k, v = (pages[cache[2][0, : -(-300 // page_size)]].flatten(0, 1)[None, :300].transpose(1, 2) for pages in cache[:2])
    want = flex_attention(query[:1], k, v, **model(backend), enable_gqa=True, align="bottom_right")
    assert_near(out[:1], want, TOLERANCE[out.dtype], 0, "out")


@pytest.mark.parametrize("page_size", [1, 3, 8, 48, 192, 528])
def test_any_page_size(backend, page_size):
    """With a page of -1, and with tiles that start within a page and end several further on."""
    cache = make_cache(backend, [600, 0, 2] if page_size > 128 else [150, 0, 2], page_size, heads=1)
    cache[2][0, 1 if page_size < 528 else 0] = -1
    offsets, keywords = cumulative(backend, [5, 1, 1]), {"score_mod": model(backend, 2)["score_mod"]}
    check_paged(queries(backend, 7, 2, 16), cache, cu_seqlens_q=offsets, mask_mod=causal, **keywords)


@pytest.mark.parametrize("packed", [False, True])
def test_out_receives_the_result_and_nothing_around_it_changes(backend, packed):
    cache, shape = make_cache(backend, [200, 30], dims=(16, 24)), (7, 4) if packed else (2, 4, 3)
    keywords = {"cu_seqlens_q": cumulative(backend, [1, 4])} if packed else {}
    whole = queries(backend, 24, *reversed(shape), 2).fill_(7)
    out, query = whole[..., 0].permute(*reversed(range(len(shape) + 1))), queries(backend, *shape, 16)
    attention, version = lambda *args, **kwargs: flex_attention_paged(*args, **kwargs, out=out), out._version
    assert check_paged(query, cache, attention, mask_mod=causal, **keywords) is out
    assert (whole[..., 1] == 7).all() and out._version > version
    want = out.clone()
    out.fill_(torch.nan)
    assert attention(query, *cache, mask_mod=causal, enable_gqa=True, kernel_options={"SPLIT_KV": 3}, **keywords) is out
    assert torch.equal(out, want)


def test_out_may_be_the_query(backend):
    cache, query = make_cache(backend, [200, 30]), queries(backend, 2, 2, 3, 16)
    want = flex_attention_paged(query, *cache)
    assert flex_attention_paged(query, *cache, out=query) is query and torch.equal(query, want)


def test_out_when_compiled_or_negated(target):
    cache, query = make_cache(target, [200, 30]), queries(target, 5, 2, 16)
    keywords, out = {"cu_seqlens_q": cumulative(target, [1, 4])}, queries(target, 16, 2, 5).permute(2, 1, 0)
    want = flex_attention_paged(query, *cache, **keywords)
    assert counted(flex_attention_paged, target)[0](query, *cache, **keywords, out=out) is out
    assert torch.equal(out, want)
    assert torch.equal(flex_attention_paged(query, *cache, **keywords, out=torch._neg_view(out)), want)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_prefill_and_decoding_in_one_batch(backend, align):
    cache = make_cache(backend, [200, 333, 17, 40, 0], heads=1, dims=(24, 40))
    offsets, sink = cumulative(backend, [70, 1, 0, 3, 2]), backend.learnable(2).detach()
    table = backend.learnable(5, 2, 700).detach()
    keywords = {"score_mod": lambda s, b, h, q, kv: s + table[b, h, q - kv], "mask_mod": causal, "align": align}
    check_paged(queries(backend, 80, 2, 24), cache, cu_seqlens_q=offsets, sink=sink, **keywords)


def test_a_mask_that_is_no_range_skips_its_hidden_tiles(backend):
    cache, first = make_cache(backend, [700, 20], heads=1), backend.tensor([4, 9])
    mask_mod = or_masks(masks.sliding_window(40), lambda b, h, q, kv: kv < first[b] + h)
    query = queries(backend, 2, 2, 2, 16)
    out = check_paged(query, cache, mask_mod=mask_mod)
    cache[1][cache[2][0, 8:40]] = torch.nan
    again = flex_attention_paged(query, *cache, mask_mod=mask_mod, enable_gqa=True, kernel_options={"SPLIT_KV": 3})
    assert torch.equal(again, out)


@pytest.mark.parametrize("seed", range(2))
def test_random_mods(backend, seed):
    """They were written for one head at a time, and here each row of a tile has its own."""
    check_random_mods(backend, seed, 6 if backend.device == "cuda" else 2, [257, 40], q_len=3, splits=2)


def test_more_sequences_than_the_planning_takes_at_once(backend):
    count = 40 if backend.device == "cpu" else 700
    lengths = [(0, 0, 0, 30, 0, 0, 0, 200)[b % 8] for b in range(count)]
    check_paged(queries(backend, count, 1, 1, 16), make_cache(backend, lengths, heads=1), splits=1)


@pytest.mark.parametrize("kind", ["numbers", "tensors"])
def test_float8(backend, kind):
    cache = make_cache(backend, [150, 31], dims=(32, 32), dtype=torch.float8_e4m3fn)
    scales = (0.5, 3.0) if kind == "numbers" else (backend.tensor([0.3, 2.0]), backend.tensor(0.01))
    keywords = {"score_mod": mods.soft_cap(2.0), "k_scale": scales[0], "v_scale": scales[1]}
    check_paged(queries(backend, 2, 4, 1, 32), cache, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("size", [1.0, 1e25, 1e-25])
def test_a_float8_step_takes_any_bfloat16_query_and_sums_128k_keys(size):
    """Its products are in float16. The values have a mean, so a sum that stalled would show."""
    gpu = on("cuda", torch.bfloat16)
    cache = make_cache(gpu, [1 << 17, 70], heads=1, dims=(128, 96))
    cache[:2] = cache[0].to(torch.float8_e4m3fn), (cache[1] + 1).to(torch.float8_e4m3fn)
    query = queries(gpu, 2, 4, 2, 128) * size
    query[:, 1], query[:, 2] = 0, query[:, 2] / 1000
    for splits in (1, None):
        check_paged(query, cache, splits=splits, k_scale=1 / size)


def test_float8_prefill(backend):
    cache = make_cache(backend, [150], heads=1, dims=(128, 128), dtype=torch.float8_e4m3fn)
    check_paged(queries(backend, 1, 2, 70, 128), cache, mask_mod=causal, splits=2)


def test_every_float8_value_is_read_exactly(backend):
    values = backend.tensor(range(256), torch.uint8).view(torch.float8_e4m3fn).expand(1, 16, 1, 256)
    cache = (torch.zeros(1, 16, 1, 16).to(values), values, backend.tensor([[0]]), backend.tensor([1]))
    out = flex_attention_paged(queries(backend, 1, 1, 1, 16), *cache)
    torch.testing.assert_close(out[0, 0, 0], values[0, 0, 0].to(out.dtype), atol=0, rtol=0, equal_nan=True)


def test_any_strides(backend):
    k, v, table, lengths = make_cache(backend, [100, 50])
    joined = torch.stack([k, v], 1).transpose(2, 3).contiguous().transpose(2, 3)  # heads before slots
    cache = [joined[:, 0], joined[:, 1], table.long().T.contiguous().T, lengths.repeat_interleave(2)[::2]]
    query = queries(backend, 2, 3, 2, 16).transpose(1, 2)
    assert check_paged(query, cache, mask_mod=causal).transpose(1, 2).is_contiguous()


def test_nothing_to_attend_to(backend):
    (k, v, table, lengths), sink = make_cache(backend, [0, 0]), backend.learnable(2).detach()
    for cache in ([k, v, table[:, :0], lengths], [k[:0], v[:0], table, lengths]):
        out, lse = flex_attention_paged(queries(backend, 2, 2, 1, 16), *cache, sink=sink, return_lse=True)
        assert not out.any() and torch.equal(lse[1, :, 0], sink)


def test_autocast_leaves_the_cache_alone():
    query, cache = queries(CPU, 1, 2, 1, 16), make_cache(CPU, [40])
    with torch.autocast("cpu", torch.bfloat16):
        results = flex_attention_paged(query, *cache, return_lse=True)
    judge_paged(results, query.bfloat16(), cache, {"return_lse": True})


def test_wrong_pages_and_lengths_raise_in_the_debug_mode(backend, monkeypatch):
    monkeypatch.setenv("FLEXATTN_DEBUG", str(int(backend.name != "TORCH")))
    query, (k, v, table, lengths) = queries(backend, 2, 2, 1, 16), make_cache(backend, [64, 64])
    table, wrong_table = table[:, :4], table[:, :4].clone()
    wrong_table[0, 1], wrong_table[1, 1] = -1, len(k)
    faults = {
        r"page_table\[1, 1\] is 11, but the cache has 11 pages": (wrong_table, lengths),
        "sequence 0 65 tokens, but page_table has room for 0 to 64": (table, backend.tensor([65, -3])),
    }
    for message, wrong in faults.items():
        with pytest.raises(ValueError, match=message):
            flex_attention_paged(query, k, v, *wrong)


@pytest.mark.parametrize("mask_mod", [None, masks.sliding_window(50)])
def test_a_page_of_minus_one_is_none(backend, mask_mod):
    query, (k, v, table, lengths) = queries(backend, 2, 2, 1, 16), make_cache(backend, [64, 64])
    holed = table.clone()
    holed[0, 1], holed[1] = -1, -1
    results = flex_attention_paged(query, k, v, holed, lengths, mask_mod=mask_mod, return_lse=True)
    meant = and_masks(lambda b, h, q, kv: (b == 0) & (kv // 16 != 1), *[mask_mod] * bool(mask_mod))
    judge_paged(results, query, [k, v, table, lengths], {"mask_mod": meant, "return_lse": True})
    assert torch.equal(
        reference.flex_attention_paged(query, k, v, holed, lengths, mask_mod=mask_mod) == 0, results[0] == 0
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"page_table": torch.zeros(2, 3)}, ValueError, "page_table is torch.float32, but must be int32"),
        ({"page_table": torch.zeros(3, 3).int()}, ValueError, r"must be \(2, most pages\) .* is \(3, 3\)"),
        ({"kv_lens": [40, 9]}, TypeError, "kv_lens must be a tensor, not a list"),
        ({"kv_lens": torch.zeros(2, 1).int()}, ValueError, r"kv_lens must be \(2,\)"),
        ({"kv_lens": torch.zeros(2, device="meta").int()}, ValueError, "kv_lens is on meta"),
        (dict.fromkeys(("key_cache", "value_cache"), torch.zeros(9, 0, 2, 16)), ValueError, "pages of 0 tokens"),
        ({"out": [0]}, TypeError, "out must be a tensor"),
        ({"out": torch.zeros(2, 2, 2, 16)}, ValueError, r"must be torch.float32 \(2, 2, 1, 16\) on cpu"),
        ({"out": torch.zeros(2, 2, 1, 16).half()}, ValueError, "out is torch.float16"),
        ({"out": torch.zeros(2, 2, 1, 16, device="meta")}, ValueError, "on meta, but must be"),
        ({"out": torch.zeros(16).expand(2, 2, 1, 16)}, ValueError, "out is expanded"),
        ({"out": torch.zeros(2, 2, 1, 16, requires_grad=True)}, ValueError, "out requires a gradient"),
        ({"value_cache": torch.zeros(1, 16, 2, 16)}, ValueError, "their pages, page size and heads must agree"),
        ({"key_cache": torch.zeros(7, 16, 2, 16).double()}, ValueError, "cast them to one dtype"),
        ({"key_cache": torch.zeros(7, 16, 2, 16).to(torch.float8_e5m2)}, ValueError, "read in place is"),
        ({"cu_seqlens_q": torch.tensor([0, 1, 2])}, ValueError, "with cu_seqlens_q, must be .tokens"),
        ({"k_scale": torch.ones(3)}, ValueError, r"k_scale must be one number, or \(2,\)"),
        ({"v_scale": "1"}, TypeError, "v_scale must be a number or a tensor"),
        ({"query": torch.zeros(2, 4, 1, 16)}, ValueError, "enable_gqa=True"),
    ],
)
def test_bad_arguments(change, error, message):
    names = ("query", "key_cache", "value_cache", "page_table", "kv_lens")
    given = dict(zip(names, [queries(CPU, 2, 2, 1, 16), *make_cache(CPU, [40, 9])], strict=True))
    with pytest.raises(error, match=message):
        flex_attention_paged(**given | change)


@pytest.mark.parametrize("name", ["query", "value_cache", "sink", "k_scale", "a tensor that a mod reads"])
def test_gradients_are_refused(name):
    query, cache, (sink, scale, bias) = queries(CPU, 1, 2, 1, 16), make_cache(CPU, [40]), map(torch.ones, [2] * 3)
    {"query": query, "value_cache": cache[1], "sink": sink, "k_scale": scale}.get(name, bias).requires_grad_()
    keywords = {"sink": sink, "k_scale": scale, "score_mod": lambda s, b, h, q, kv: s * bias[h]}
    with pytest.raises(ValueError, match=f"for inference, but {name} requires a gradient"):
        flex_attention_paged(query, *cache, **keywords)
    with torch.no_grad():
        check_paged(query, cache, **keywords)


def test_compiles_once(target):
    (attention, counter), keywords = counted(flex_attention_paged, target, dynamic=True), model(target)
    keywords |= {"sink": target.learnable(4), "k_scale": 0.5, "v_scale": target.tensor([1.0, 2.0])}
    for q_lengths, lengths in (
        ([30, 1, 2, 1, 1], [130, 70, 9, 1, 8]),
        ([1, 1, 5, 40, 1, 3, 0], [300, 20, 5, 64, 1, 3, 7]),
    ):
        query, offsets = queries(target, sum(q_lengths), 4, 32), cumulative(target, q_lengths)
        with torch.inference_mode():
            cache = make_cache(target, lengths, dims=(32, 32))
            check_paged(query, cache, attention, None, cu_seqlens_q=offsets, **keywords)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_a_cuda_graph_replays_as_lengths_grow(packed):
    gpu = on("cuda")
    cache, query = make_cache(gpu, [5000, 5000, 5000], dims=(64, 64)), queries(gpu, 3, 4, 2, 64)
    keywords = {**model(gpu), "enable_gqa": True, "return_lse": True, "k_scale": 0.5}
    if packed:
        query, keywords["cu_seqlens_q"] = queries(gpu, 6, 4, 64), cumulative(gpu, [2, 2, 2])
        keywords["mask_mod"] = causal
    cache[3].fill_(2)
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    for lengths, q_lengths in (([3, 17, 0], [1, 5, 0]), ([64, 65, 1000], [1, 1, 1]), ([5000, 130, 4999], [4, 1, 1])):
        cache[3].copy_(torch.tensor(lengths))
        query.normal_()
        if packed:
            keywords["cu_seqlens_q"].copy_(cumulative(gpu, q_lengths))
        graph.replay()
        judge_paged(results, query, cache, keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("q_len", [1, 200])
def test_a_serving_batch(dtype, q_len):
    gpu = on("cuda", torch.bfloat16)
    cache = make_cache(gpu, [9000, 700, 300], heads=2, dims=(128, 64), shared=10, dtype=dtype)
    check_paged(queries(gpu, 3, 8, q_len, 128), cache, splits=None, mask_mod=causal)


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_31_elements():
    gpu = on("cuda")
    k, v, table, lengths = make_cache(gpu, [100], heads=1, dims=(64, 64))
    store = torch.empty(len(k), 2**28, dtype=k.dtype, device="cuda")
    far = [store[:, 1024 * n : 1024 * n + 1024].view(k.shape).copy_(x) for n, x in enumerate((k, v))]
    check_paged(queries(gpu, 1, 1, 1, 64), [*far, table, lengths])
