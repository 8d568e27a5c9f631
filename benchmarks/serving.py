"""Paged caches, mixed batches, batch invariance and generation: `python -m benchmarks.serving`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import (
    configure,
    describe_machine,
    inputs_of,
    offsets_of,
    random_bfloat16,
    results_of,
    shuffled_pages,
)
from benchmarks.pairs import Pair, print_table
from benchmarks.wall_clock import llama

Tensor = torch.Tensor

HEADS, KV_HEADS, DIM = 32, 8, 128
SHARED: dict[str, Any] = {"mask_mod": causal, "enable_gqa": True, "align": "bottom_right"}


def _contiguous(cache: Sequence[Tensor], length: int) -> list[Tensor]:
    return [pages[cache[2]].flatten(1, 2)[:, :length].transpose(1, 2).contiguous() for pages in cache[:2]]


def _cache(device: str, sequences: int, length: int, page: int) -> list[Tensor]:
    """As the paged call takes it, in shuffled pages."""
    table, lengths = shuffled_pages(device, sequences, length, page)
    return [*(random_bfloat16(device, table.numel(), page, KV_HEADS, DIM) for _ in range(2)), table, lengths]


def prefill(device: str, page: int, queries: int = 4096, length: int = 8192) -> Pair:
    query, cache = random_bfloat16(device, 2, HEADS, queries, DIM), _cache(device, 2, length, page)
    key, value = _contiguous(cache, length)
    ours = lambda: [flexattn.flex_attention_paged(query, *cache, **SHARED)]
    return Pair(ours, lambda: [flexattn.flex_attention(query, key, value, **SHARED)], "Contiguous")


def step(device: str, sequences: int = 8, length: int = 2048) -> Pair:
    query, cache = random_bfloat16(device, sequences, HEADS, 1, DIM), _cache(device, sequences, length, 16)
    key, value = _contiguous(cache, length)

    @sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True)  # its fastest here
    def sdpa() -> list[Tensor]:
        return [torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)]

    return Pair(lambda: [flexattn.flex_attention_paged(query, *cache, **SHARED)], sdpa, "SDPA, contiguous")


def float8(device: str, sequences: int, queries: int, length: int = 8192) -> Pair:
    query, cache = random_bfloat16(device, sequences, HEADS, queries, DIM), _cache(device, sequences, length, 16)
    narrow = [pages.to(torch.float8_e4m3fn) for pages in cache[:2]]
    call = lambda caches: [flexattn.flex_attention_paged(query, *caches, *cache[2:], **SHARED)]
    wide = [pages.bfloat16() for pages in narrow]
    return Pair(lambda: call(narrow), lambda: call(wide), "A bfloat16 cache")


def mixed(device: str, steps: int = 128, length: int = 2048) -> Pair:
    """Two prefills, and a step for each other sequence."""
    rows, (keys, values, table, lengths) = [length, length, *[1] * steps], _cache(device, 2 + steps, length, 16)
    query = random_bfloat16(device, sum(rows), HEADS, DIM)

    def call(tokens: slice, sequences: slice) -> Callable[[], Tensor]:
        cache, offsets = (keys, values, table[sequences], lengths[sequences]), offsets_of(rows[sequences], device)
        return functools.partial(flexattn.flex_attention_paged, query[tokens], *cache, cu_seqlens_q=offsets, **SHARED)

    whole = call(slice(None), slice(None))
    parts = call(slice(2 * length), slice(2)), call(slice(2 * length, None), slice(2, None))
    return Pair(lambda: whole().split([2 * length, steps]), lambda: [part() for part in parts], "Its two parts")


def _beside_the_default(action: Callable[..., Sequence[Tensor]]) -> Pair:
    return Pair(functools.partial(action, batch_invariant=True), action, "The default mode")


def invariant_training(device: str, length: int = 8192) -> Pair:
    inputs = inputs_of(Case((2, 16, length, DIM), causal), device)
    attention = lambda **mode: functools.partial(flexattn.flex_attention, **SHARED, **mode)
    return _beside_the_default(lambda **mode: results_of(attention(**mode), inputs))


def invariant_paged(
    device: str, sequences: int, queries: int = 1, length: int = 8192, dtype: torch.dtype = torch.bfloat16, **given: Any
) -> Pair:
    query, cache = random_bfloat16(device, sequences, HEADS, queries, DIM), _cache(device, sequences, length, 16)
    cache[:2], given = [pages.to(dtype) for pages in cache[:2]], SHARED | given
    cache[3] = (cache[3] * torch.tensor(given.pop("fills", 1.0), device=device)).int()  # of the length, for each
    return _beside_the_default(lambda **mode: [flexattn.flex_attention_paged(query, *cache, **given, **mode)])


#: Sequences, and thousands of keys
_STEPS = [(32, 8), (8, 2), (1, 128), (17, 8), (9, 8), (32, 2), (6, 6), (1, 34), (1, 9), (1, 3), (1, 1)]

_WINDOW = flexattn.masks.sliding_window(4096)
_WINDOWS = {"window": _WINDOW, "window-and-first-keys": flexattn.or_masks(_WINDOW, lambda b, h, q, kv: kv < 4)}

_STRIPES = {"mask_mod": lambda b, h, q, kv: kv // 1000 % 4 != 1}
_FLOAT8 = {"dtype": torch.float8_e4m3fn}
_KINDS: dict[str, dict[str, Any]] = {
    "step": {},
    "float8-step": _FLOAT8,
    "stripes-step": _STRIPES,
    "float8-stripes-step": _FLOAT8 | _STRIPES,
}

#: What part of the length each of so many sequences has
_SPREADS: dict[str, Callable[[int], list[float]]] = {
    "ragged": lambda count: [(n + 1) / count for n in range(count)],
    "one-long": lambda count: [1.0] + [1 / 16] * (count - 1),
}

PAIRS: dict[str, Callable[[str], Pair]] = {
    **{f"prefill-pages-of-{page}": functools.partial(prefill, page=page) for page in (16, 256, 528, 1)},
    "step": step,
    "float8-step": functools.partial(float8, sequences=32, queries=1),
    "float8-prefill": functools.partial(float8, sequences=2, queries=4096),
    "mixed": mixed,
    "invariant-training": invariant_training,
    "invariant-prefill": functools.partial(invariant_paged, sequences=2, queries=4096),
    **{
        f"invariant-{name}-{n}x{k}k": functools.partial(invariant_paged, sequences=n, length=1024 * k, **given)
        for name, given in _KINDS.items()
        for n, k in _STEPS
    },
    **{
        f"invariant-{name}-{spread}-{n}x{k}k": functools.partial(
            invariant_paged, sequences=n, length=1024 * k, fills=fills(n), **_KINDS[name]
        )
        for name in ("step", "float8-step")
        for spread, fills in _SPREADS.items()
        for n, k in _STEPS
        if n > 1
    },
    **{
        f"invariant-{name}-of-{q}-{n}x{k}k": functools.partial(
            invariant_paged, sequences=n, queries=q, length=1024 * k, **given
        )
        for name, given in (("drafts", {}), ("float8-drafts", _FLOAT8))
        for q in (8, 16)
        for n, k in _STEPS[:3]
    },
    **{
        f"invariant-{name}-step": functools.partial(invariant_paged, sequences=1, length=1 << 17, mask_mod=mask_mod)
        for name, mask_mod in _WINDOWS.items()
    },
}


def tokens_a_second(model: Any, implementation: str, prompts: list[list[int]], new: int, **batching: int) -> float:
    """From the first request's start to the last one's end, in a second run."""
    model.set_attn_implementation(implementation)
    greedy = transformers.GenerationConfig(max_new_tokens=new, do_sample=False, eos_token_id=-1)
    for _ in range(2):
        results = model.generate_batch(prompts, greedy, transformers.ContinuousBatchingConfig(**batching)).values()
        if [len(result.generated_tokens) for result in results] != [new] * len(prompts):
            raise RuntimeError(f"{implementation} failed: {[result.error for result in results]}")
    starts, ends = zip(*(result.lifespan for result in results), strict=True)
    return float(new * len(prompts) / (max(ends) - min(starts)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*PAIRS, "generate"], default=[*PAIRS, "generate"])
    cases = parser.parse_args().cases
    configure()
    print(describe_machine())
    print_table({name: PAIRS[name] for name in cases if name in PAIRS})
    if "generate" in cases:
        model = llama("cuda", 16, 2048).eval()
        prompts = [torch.randint(32000, (length,)).tolist() for length in range(100, 1380, 20)]
        for implementation in ("flexattn", "sdpa"):
            rate = tokens_a_second(model, implementation, prompts, 128)
            print(f"generate_batch with {implementation}: {rate:.0f} tokens a second")


if __name__ == "__main__":
    main()
