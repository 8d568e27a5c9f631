"""The forwards over a paged cache, and batches that mix kinds of rows."""

import pytest
import torch

from flexattn import flex_attention_paged, masks, mods, or_masks
from flexattn.runtime import launches
from tests.judge import captured, causal, on
from tests.packed import cumulative
from tests.paged import check_paged, check_random_mods, judge_paged, make_cache, queries


def prefill(*arguments, kernel_options=None, **keywords):
    """However few the queries are."""
    return flex_attention_paged(*arguments, **keywords, kernel_options={"FORCE_USE_FLEX_ATTENTION": True})


@pytest.mark.parametrize("page_size", [1, 16, 24, 528])
def test_any_page_size_with_holes(backend, page_size):
    """A page of -1 lies in a tile that the mask shows whole. The last sequence has more queries than keys."""
    cache = make_cache(backend, [700, 0, 5], page_size, heads=1, dims=(16, 24))
    cache[2][0, 150 // page_size] = -1
    check_paged(queries(backend, 3, 2, 135, 16), cache, mask_mod=causal)


@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_each_kind_of_row_in_one_batch(backend, align):
    cache = make_cache(backend, [300, 333, 17, 400, 0, 90, 260], heads=1, dims=(24, 40))
    offsets, sink = cumulative(backend, [140, 1, 0, 9, 2, 64, 129]), backend.learnable(2).detach()
    table = backend.learnable(7, 2, 800).detach()
    keywords = {"score_mod": lambda s, b, h, q, kv: s + table[b, h, q - kv], "mask_mod": masks.sliding_window(270)}
    check_paged(queries(backend, 350, 2, 24), cache, cu_seqlens_q=offsets, sink=sink, align=align, **keywords)


def test_without_a_mask(backend):
    check_paged(queries(backend, 2, 2, 5, 16), make_cache(backend, [256, 300], heads=1), prefill)


def test_hidden_tiles_are_not_read(backend):
    cache, first = make_cache(backend, [900, 20], heads=1), backend.tensor([4, 9])
    keywords = {"mask_mod": or_masks(masks.sliding_window(40), lambda b, h, q, kv: kv < first[b] + h)}
    query = queries(backend, 2, 2, 20, 16)
    out = check_paged(query, cache, prefill, **keywords)
    for pages in cache[:2]:
        pages[cache[2][0, 8:48]] = torch.nan
    assert torch.equal(prefill(query, *cache, **keywords, enable_gqa=True), out)


@pytest.mark.parametrize("seed", range(2))
def test_random_mods(backend, seed):
    check_random_mods(backend, seed, 3 if backend.device == "cuda" else 1, [257, 140], q_len=130, splits=3)


@pytest.mark.parametrize("dtype", [None, torch.float8_e4m3fn], ids=str)
def test_scales(backend, dtype):
    cache = make_cache(backend, [300, 31], dims=(32, 32), dtype=dtype)
    keywords = {"score_mod": mods.soft_cap(2.0), "k_scale": backend.tensor([0.3, 2.0]), "v_scale": 3.0}
    check_paged(queries(backend, 2, 4, 7, 32), cache, prefill, mask_mod=causal, **keywords)


@pytest.mark.parametrize("aligned", [True, False])
def test_any_strides_and_out(backend, aligned):
    k, v, table, lengths = make_cache(backend, [200, 50])
    joined = torch.stack([k, v], 1).transpose(2, 3).contiguous().transpose(2, 3)  # heads before slots
    cache = [joined[:, 0], joined[:, 1] if aligned else v.mT.contiguous().mT, table.long(), lengths]
    for step in (1, 2):
        whole = queries(backend, 140, 2, 32).fill_(7)
        out = whole[..., : 16 * step : step]
        attention = lambda *args, out=out, **kwargs: flex_attention_paged(*args, **kwargs, out=out)
        offsets = cumulative(backend, [135, 2])
        assert check_paged(queries(backend, 140, 2, 16), cache, attention, cu_seqlens_q=offsets) is out
        assert (whole.index_fill(2, torch.arange(0, 16 * step, step, device=whole.device), 7) == 7).all()


@pytest.mark.parametrize(
    ("backend_name", "rows", "wanted"),
    [
        ("HOPPER", [1] * 200, ["attention_decode"]),
        ("HOPPER", [200, 1, 1], ["attention_decode", "attention_decode", "hopper_forward"]),
        ("TRITON", [200, 1, 1], ["attention_decode", "attention_decode", "attention_forward"]),
        ("HOPPER", (2, 200), ["hopper_forward"]),
        ("HOPPER", (2, 8), ["attention_decode"]),
    ],
)
def test_which_kernels_are_launched(backend_name, rows, wanted, monkeypatch):
    offline, cpu, kernels = pytest.importorskip("tests.offline"), on("cpu", torch.bfloat16), []
    monkeypatch.setattr(launches, "run", lambda kernel, *_: kernels.append(kernel.__name__.removeprefix("flexattn_")))
    is_packed = isinstance(rows, list)
    query = queries(cpu, sum(rows), 2, 16) if is_packed else queries(cpu, rows[0], 2, rows[1], 16)
    cache = make_cache(cpu, [16] * (len(rows) if is_packed else rows[0]))
    with offline.pretending("sm90", backend_name):
        flex_attention_paged(query, *cache, cu_seqlens_q=cumulative(cpu, rows) if is_packed else None)
    assert [name for name in kernels if name.endswith(("decode", "forward"))] == wanted


@pytest.mark.gpu
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (192, 128), (256, 256)], ids=str)
def test_many_items_of_each_width(name, dims):
    gpu = on("cuda", torch.bfloat16)
    cache = make_cache(gpu, [2500, 1100, 700], dims=dims, shared=10)
    check_paged(queries(gpu, 3, 16, 700, dims[0]), cache, splits=None, mask_mod=causal)


@pytest.mark.gpu
def test_a_cuda_graph_replays_as_the_mix_changes(name):
    gpu = on("cuda")
    cache, query = make_cache(gpu, [3000] * 5, dims=(64, 64)), queries(gpu, 600, 4, 64)
    keywords = {"cu_seqlens_q": cumulative(gpu, [1] * 5), "mask_mod": causal, "enable_gqa": True, "return_lse": True}
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    for lengths, rows in (
        ([600, 9, 0, 3000, 70], [590, 1, 0, 4, 5]),
        ([3000, 2999, 17, 1, 64], [1, 1, 1, 1, 1]),
        ([130, 2000, 300, 129, 2500], [129, 40, 300, 128, 2]),
    ):
        cache[3].copy_(torch.tensor(lengths))
        keywords["cu_seqlens_q"].copy_(cumulative(gpu, rows))
        query.normal_()
        graph.replay()
        judge_paged(results, query, cache, keywords)


@pytest.mark.gpu
def test_a_cache_of_more_than_2_to_the_31_elements(name):
    gpu = on("cuda")
    k, v, table, lengths = make_cache(gpu, [100], heads=1, dims=(64, 64))
    store = torch.empty(len(k), 2**28, dtype=k.dtype, device="cuda")
    far = [store[:, 1024 * n : 1024 * n + 1024].view(k.shape).copy_(x) for n, x in enumerate((k, v))]
    check_paged(queries(gpu, 1, 1, 3, 64), [*far, table, lengths], prefill)
