"""Paged caches for tests, and their judge."""

import torch

import flexattn
from tests import expressions
from tests.judge import ONLY_HOW, TOLERANCE, assert_near


def make_cache(backend, lengths, page_size=16, heads=2, dims=(16, 16), shared=0, dtype=None):
    """The two caches, the page table and the lengths. All sequences start with the same `shared` pages.

    Pages are shuffled. Every unused slot holds NaN, and every unused entry of the table a page that does not exist.
    """
    counts = [-(-length // page_size) for length in lengths]
    free = torch.randperm(sum(counts) + 3).tolist()
    caches = [torch.full((len(free), page_size, heads, dim), torch.nan) for dim in dims]
    common, table = [free.pop() for _ in range(shared)], torch.full((len(lengths), max(counts) + 2), 2**30)
    for b, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        pages = torch.tensor([*common, *(free.pop() for _ in range(count - shared))][:count], dtype=torch.int64)
        table[b, :count], positions = pages, torch.arange(length)
        for cache in caches:
            cache[pages[positions // page_size], positions % page_size] = torch.randn(length, *cache.shape[2:])
    caches = [cache.to(backend.device, dtype or backend.dtype) for cache in caches]
    return [*caches, backend.tensor(table, torch.int32), backend.tensor(lengths, torch.int32)]


def queries(backend, *shape, dtype=None):
    return torch.randn(shape).to(backend.device, dtype or backend.dtype)


def check_paged(query, cache, attention=flexattn.flex_attention_paged, splits=3, **keywords):
    keywords |= {"enable_gqa": True, "return_lse": True}
    results = attention(query, *cache, **keywords, kernel_options={"SPLIT_KV": splits} if splits else None)
    judge_paged(results, query, cache, keywords)
    return results[0]


def judge_paged(results, query, cache, keywords):
    keywords = {name: given for name, given in keywords.items() if name not in ONLY_HOW}
    (out, lse), (want_out, want_lse) = results, flexattn.reference.flex_attention_paged(query, *cache, **keywords)
    empty = want_lse == -torch.inf
    assert out.dtype == query.dtype and torch.equal(lse == -torch.inf, empty)
    assert not out[empty.T if out.ndim == 3 else empty].any(), "an empty row is not 0"
    assert_near(out, want_out, TOLERANCE[out.dtype], 0, "out")
    assert_near(lse[~empty], want_lse[~empty], TOLERANCE[out.dtype], 1, "lse")


def check_random_mods(backend, seed, count, lengths, q_len, splits):
    captured = expressions.tensors(backend.device)
    seed, dtype = seed + 2 * (backend.name == "HOPPER"), None if backend.name == "TORCH" else torch.float16
    cache, query = make_cache(backend, lengths, heads=1, dtype=dtype), queries(backend, 2, 2, q_len, 16, dtype=dtype)
    sources = (expressions.sources(seed, kind, count, depth) for kind, depth in (("s", 2), ("r", 1)))
    for score, mask in zip(*sources, strict=True):
        score_mod = expressions.score_mod(f"{score} + s * 0.25", captured)
        check_paged(query, cache, score_mod=score_mod, mask_mod=expressions.mask_mod(mask, captured), splits=splits)
