"""Chosen keys and latent heads: `python -m benchmarks.chosen`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import (
    check_all,
    checked_actions,
    configure,
    count_visible_pairs,
    describe_machine,
    inputs_of,
    median_times,
    random_bfloat16,
    shuffled_pages,
    truth_of_last_head,
)

Tensor = torch.Tensor


class Timed(NamedTuple):
    action: Callable[[], object]
    flops: int  # of the pairs that count


def causal_lists(device: str, length: int, count: int, size: int) -> Tensor:
    """For each query, `count` distinct blocks at random from those that start no later than it does."""
    starts, lists = torch.arange(0, length, size, device=device), []
    for rows in torch.arange(length, device=device).split(1024):
        draws = torch.rand(len(rows), len(starts), device=device).masked_fill(starts > rows[:, None], -1)
        best, blocks = draws.topk(count)
        lists.append(blocks.int().masked_fill(best < 0, -1))
    return torch.cat(lists)[None, None]


def training(device: str, heads: int, length: int, dim: int, keys: int | None, size: int = 1) -> Sequence[Timed]:
    """Causal, on one key head, with so many chosen keys or with all. Heads of 512 take their keys as values, and
    wider ones a view of those."""
    query, key = (random_bfloat16(device, 1, count, length, dim).requires_grad_() for count in (heads, 1))
    value = key if dim == 512 else key[..., :512] if dim > 512 else torch.randn_like(key).requires_grad_()
    lists = None if keys is None else causal_lists(device, length, keys // size, size)
    keywords = {"mask_mod": causal, "enable_gqa": True, "align": "bottom_right", "key_block_size": size}
    forward = functools.partial(flexattn.flex_attention, query, key, value, key_indices=lists, **keywords)
    out, last = forward(), None if lists is None else lists[:, :, -2:]
    truth = flexattn.reference.flex_attention(query[:, :, -2:], key, value, key_indices=last, **keywords)
    check_all("flexattn", [out[:, :, -2:]], [truth.detach()])
    pairs = heads * int(torch.arange(1, length + 1).clamp(max=keys or length).sum())
    grad = torch.randn_like(out)
    backward = lambda: torch.autograd.grad(out, (query, key, value), grad, retain_graph=True)
    both = dim + value.shape[3]
    return Timed(forward, 2 * both * pairs), Timed(backward, (4 * both + 2 * dim) * pairs)


def wide_training(device: str, length: int = 4096) -> Sequence[Timed]:
    case = Case((1, 8, length, 512), causal)
    inputs, attention = inputs_of(case, device), functools.partial(flexattn.flex_attention, mask_mod=causal)
    forward, backward = checked_actions("flexattn", attention, inputs, truth_of_last_head(case, inputs))
    pairs = count_visible_pairs(case, device)
    return Timed(forward, 4 * 512 * pairs), Timed(backward, 10 * 512 * pairs)


def latent_step(device: str, heads: int, sequences: int = 132, length: int = 4096) -> Sequence[Timed]:
    table, lengths = shuffled_pages(device, sequences, length, 64)
    query, cache = random_bfloat16(device, sequences, heads, 1, 576), random_bfloat16(device, table.numel(), 64, 1, 576)
    caches = (cache, cache[..., :512])
    step = functools.partial(flexattn.flex_attention_paged, query, *caches, table, lengths, enable_gqa=True)
    truth = flexattn.reference.flex_attention_paged(query[-1:], *caches, table[-1:], lengths[-1:], enable_gqa=True)
    check_all("flexattn", [step()[-1:]], [truth])
    return [Timed(step, 2 * (576 + 512) * sequences * heads * length)]


CASES: dict[str, Callable[[str], Sequence[Timed]]] = {
    **{f"latent-step-{heads}-heads": functools.partial(latent_step, heads=heads) for heads in (128, 16)},
    "causal-4k-d512": wide_training,
    "512-of-8k-d512": functools.partial(training, heads=64, length=8192, dim=512, keys=512),
    "512-of-8k-d512-16-heads": functools.partial(training, heads=16, length=8192, dim=512, keys=512),
    "512-of-8k-d576": functools.partial(training, heads=64, length=8192, dim=576, keys=512),
    **{
        f"{name}-of-{length >> 10}k": functools.partial(
            training, heads=16, length=length, dim=128, keys=keys, size=size
        )
        for length in (1 << 15, 1 << 17)
        for name, keys, size in (("all", None, 1), ("2048", 2048, 1), ("32-blocks", 2048, 64))
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    configure()
    print(f"{describe_machine()}\n\n| Case | Forward, ms (TFLOP/s) | Backward |\n{'|---' * 3}|")
    for name in parser.parse_args().cases:
        torch.manual_seed(0)
        parts = CASES[name]("cuda")
        times = median_times([part.action for part in parts], rounds=9)
        cells = (f"{time:.3f} ({part.flops / time / 1e9:.0f})" for part, time in zip(parts, times, strict=True))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
