"""Prints the table of packed batches and block maps: `python -m benchmarks.ragged`. It needs a GPU."""

import argparse
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch._inductor.choices import InductorChoices
from torch._inductor.template_heuristics.triton import FlexBwDConfig
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.varlen import varlen_attn

import flexattn
from benchmarks import flash3
from benchmarks.cases import DOCUMENT_LENGTHS, Case, causal
from benchmarks.harness import (
    Attention,
    check_last_head,
    checked_actions,
    configure,
    describe_machine,
    in_parallel,
    inputs_of,
    median_times,
    offsets_of,
    on_packed,
    results_of,
    truth_of_last_head,
)

Tensor = torch.Tensor
HEADS, DIM = 16, 128
BACKENDS: dict[str, flexattn.FlexKernelOptions] = {"flexattn": {}, "flexattn TRITON": {"BACKEND": "TRITON"}}


class Contender(NamedTuple):
    """Each takes and returns (1, heads, tokens, head dim), in the layout that suits it."""

    build_mask: Callable[[], Any]
    attend: Callable[[Any, Tensor, Tensor, Tensor], Tensor]
    tokens_first: bool = False


class Race(NamedTuple):
    shape: tuple[int, int, int, int]
    pairs: int  # visible, in all heads
    contenders: dict[str, Contender]
    truth: Callable[[Sequence[Tensor]], list[Tensor]]  # out, dq, dk and dv of the last head
    flash_forward: Attention | None = None


def tiles(forward: tuple[int, int, int, int], backward: tuple[int, int, int, int]) -> dict[str, int]:
    """PyTorch's options, from each direction's rows, columns, stages and warps."""
    names = (
        "BLOCK_M BLOCK_N fwd_num_stages fwd_num_warps BLOCK_N1 BLOCK_M1 bwd_num_stages bwd_num_warps BLOCK_M2 BLOCK_N2"
    )
    return dict(zip(names.split(), (*forward, *backward, *backward[:2]), strict=True))


#: PyTorch's autotuner times dense masks, which takes minutes at these lengths and says little about sparse ones. So it
#: runs with each of these, and its best forward and best backward count.
SMALL_TILES = [
    tiles((64, 64, 3, 4), (64, 64, 2, 4)),
    tiles((64, 64, 2, 4), (64, 32, 3, 4)),
    tiles((64, 64, 4, 4), (64, 32, 1, 4)),
]
ANY_TILES = [{}, tiles((128, 128, 2, 8), (128, 64, 2, 8)), SMALL_TILES[0]]


def pytorch(build_mask: Callable[[], Any], choices: Sequence[dict[str, int]]) -> dict[str, Contender]:
    compiled = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True)
    attend = lambda options, mask, *qkv: compiled(*qkv, block_mask=mask, kernel_options=options)
    return {f"PyTorch {n}": Contender(build_mask, functools.partial(attend, x)) for n, x in enumerate(choices)}


def causal_documents(lengths: Sequence[int]) -> Race:
    total, longest = sum(lengths), max(lengths)
    cu = offsets_of(lengths, "cuda")
    document = torch.repeat_interleave(cu.diff())

    def ours(options: flexattn.FlexKernelOptions) -> Contender:
        attend = lambda mask, *qkv: flexattn.flex_attention_varlen(
            *qkv, cu, cu, block_mask=mask, kernel_options=options
        )
        return Contender(
            lambda: flexattn.create_varlen_block_mask(causal, cu, cu, total, total), on_packed(attend), True
        )

    def truth(inputs: Sequence[Tensor]) -> list[Tensor]:
        *qkv, grad = (tensor.detach()[:, -1:].double().requires_grad_() for tensor in inputs)
        out = on_packed(lambda _, *x: flexattn.reference.flex_attention_varlen(*x, cu, cu, mask_mod=causal))(None, *qkv)
        return [out.detach(), *torch.autograd.grad(out, qkv, grad)]

    same_document = lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])
    builder = torch.compile(torch_flex.create_block_mask, dynamic=False)
    build_mask = functools.partial(builder, same_document, None, None, total, total, "cuda")
    flash = on_packed(lambda _, *qkv: varlen_attn(*qkv, cu, cu, longest, longest, window_size=(-1, 0)))
    contenders = {name: ours(options) for name, options in BACKENDS.items()} | {
        **pytorch(build_mask, ANY_TILES),
        "varlen_attn": Contender(lambda: None, flash, tokens_first=True),
    }
    case, pairs = Case((1, HEADS, total, DIM), causal, documents=tuple(lengths)), sum(n * (n + 1) // 2 for n in lengths)
    return Race(case.shape, HEADS * pairs, contenders, truth, flash3.make_forward(case, "cuda"))


def top_k_map(short_blocks: bool, tokens: int = 32768, size: int = 64, density: float = 0.1) -> Race:
    """With `short_blocks`, every fourth block has lost up to half its keys."""
    count = tokens // size
    scores = torch.rand(1, HEADS, count, count, device="cuda")
    block_map = scores >= scores.topk(round(density * count)).values[..., -1:]
    sizes = torch.full((count,), size, dtype=torch.int32, device="cuda")
    if short_blocks:
        sizes[::4] = torch.randint_like(sizes[::4], size // 2, size)
    is_real = lambda b, h, q, kv: kv % size < sizes[kv // size]

    def ours(options: flexattn.FlexKernelOptions) -> Contender:
        return Contender(
            lambda: flexattn.BlockMask.from_block_map(block_map, size, kv_block_sizes=sizes if short_blocks else None),
            lambda mask, *qkv: flexattn.flex_attention(*qkv, block_mask=mask, kernel_options=options),
        )

    def lists(listed: Tensor) -> list[Tensor]:
        order = listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
        return [listed.sum(-1, dtype=torch.int32), order.to(torch.int32).contiguous()]

    @torch.compile(dynamic=False)
    def four_lists(full: Tensor) -> list[Tensor]:
        """Quicker than `from_kv_blocks`, which turns the lists back into a map to transpose them."""
        return [*lists(full), *lists(full.mT)]

    nothing = four_lists(torch.zeros_like(block_map))

    def build_mask() -> torch_flex.BlockMask:
        partial = four_lists(block_map & (sizes < size)) if short_blocks else nothing
        full = four_lists(block_map & (sizes == size) if short_blocks else block_map)
        mask_mod = is_real if short_blocks else torch_flex.noop_mask
        fields = (*partial[:2], *full[:2], *partial[2:], *full[2:], (size, size), mask_mod)
        return torch_flex.BlockMask((tokens, tokens), *fields)

    contenders = {name: ours(options) for name, options in BACKENDS.items()} | pytorch(build_mask, SMALL_TILES)
    dense = Case(
        (1, HEADS, tokens, DIM), lambda b, h, q, kv: block_map[b, h, q // size, kv // size] & is_real(b, h, q, kv)
    )
    pairs = size * int((block_map * sizes).sum())
    return Race(dense.shape, pairs, contenders, functools.partial(truth_of_last_head, dense))


def short_lengths() -> list[int]:
    generator = random.Random(0)
    return [generator.randint(16, 512) for _ in range(512)]


RACES: dict[str, Callable[[], Race]] = {
    "docs-32k": lambda: causal_documents(DOCUMENT_LENGTHS),
    "short-512": lambda: causal_documents(short_lengths()),
    "map-32k": lambda: top_k_map(short_blocks=False),
    "map-32k-short": lambda: top_k_map(short_blocks=True),
}


def start(case: str) -> Race:
    configure()
    torch.compiler.reset()
    torch.manual_seed(0)
    # PyTorch drops its default backward where blocks are 64, before it looks at the options.
    tile = 64 if case.startswith("map") else 128
    default = FlexBwDConfig(64, tile, tile, 64, 3, 8)
    InductorChoices.get_flex_attention_bwd_configs = lambda *_: [default]  # type: ignore[method-assign]
    return RACES[case]()


def tokens_first(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [x.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_(x.requires_grad) for x in inputs]


def warm_caches(case: str, number: int) -> None:
    race = start(case)
    contender, inputs = list(race.contenders.values())[number], inputs_of(Case(race.shape), "cuda")
    results_of(
        functools.partial(contender.attend, contender.build_mask()),
        tokens_first(inputs) if contender.tokens_first else inputs,
    )
    del inputs
    torch.cuda.empty_cache()


def measure(race: Race) -> dict[str, list[float]]:
    """Each contender's milliseconds to build the mask, for the forward, and for the backward. FA3 has one."""
    inputs = inputs_of(Case(race.shape), "cuda")
    truth, packed, actions = race.truth(inputs), tokens_first(inputs), []
    for name, contender in race.contenders.items():
        attention = functools.partial(contender.attend, contender.build_mask())
        actions += [contender.build_mask]
        actions += checked_actions(name, attention, packed if contender.tokens_first else inputs, truth)
    if race.flash_forward:
        actions.append(functools.partial(race.flash_forward, *(tensor.detach() for tensor in packed[:3])))
        check_last_head("FA3", [actions[-1]()], truth)
    medians = iter(median_times(actions))
    times = {name: list(itertools.islice(medians, 3)) for name in race.contenders}
    tried = [times.pop(name) for name in race.contenders if name.startswith("PyTorch")]
    return times | {"PyTorch": [min(column) for column in zip(*tried, strict=True)], "FA3": list(medians)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(RACES), default=list(RACES))
    cases = parser.parse_args().cases
    in_parallel(warm_caches, [(case, number) for number in reversed(range(len(BACKENDS) + 3)) for case in cases])
    print(f"{describe_machine()}\nMilliseconds, then flexattn's speed over the contender's\n")
    print(f"| Case | Contender | Mask | Forward | Backward | TFLOP/s | Gain | Gain, its mask free |\n{'|---' * 8}|")
    for case in cases:
        race = start(case)
        times = measure(race)
        flash_times = times.pop("FA3")
        for name, own in times.items():
            rate, ours = 14 * DIM * race.pairs / sum(own) / 1e9, sum(times["flexattn"])
            cells = [*(f"{time:.2f}" for time in own), f"{rate:.0f}"]
            cells += ["", ""] if name == "flexattn" else [f"{sum(own) / ours:.2f}", f"{sum(own[1:]) / ours:.2f}"]
            print(f"| {case} | {name} | {' | '.join(cells)} |", flush=True)
        for time in flash_times:
            print(f"| {case} | FA3, forward only | | {time:.2f} | | | {time / times['flexattn'][1]:.2f} | |")


if __name__ == "__main__":
    main()
