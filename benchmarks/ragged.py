"""Prints the table of packed batches and block maps: `python -m benchmarks.ragged`. It needs a GPU."""

import argparse
import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.varlen import varlen_attn

import flexattn
from benchmarks.cases import DOCUMENT_LENGTHS, Case, causal
from benchmarks.harness import checked_actions, configure, describe_machine, median_times, truth_of_last_head

Tensor = torch.Tensor
HEADS, DIM = 16, 128
BACKENDS: dict[str, flexattn.FlexKernelOptions] = {"flexattn": {}, "flexattn TRITON": {"BACKEND": "TRITON"}}


class Contender(NamedTuple):
    """Each takes and returns (1, heads, tokens, head dim), in the layout that suits it."""

    build_mask: Callable[[], Any]
    attend: Callable[[Any, Tensor, Tensor, Tensor], Tensor]
    tokens_first: bool = False


class Race(NamedTuple):
    tokens: int
    pairs: int  # visible, in all heads
    contenders: dict[str, Contender]
    truth: Callable[[Sequence[Tensor]], list[Tensor]]  # out, dq, dk and dv of the last head


def pytorch(build_mask: Callable[[], Any], mode: str | None = None, **options: int) -> Contender:
    compiled = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True, mode=mode)
    return Contender(build_mask, lambda mask, q, k, v: compiled(q, k, v, block_mask=mask, kernel_options=options))


def on_packed(attend: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda mask, *qkv: attend(mask, *(x.squeeze(0).transpose(0, 1) for x in qkv)).transpose(0, 1).unsqueeze(0)


def causal_documents(lengths: Sequence[int]) -> Race:
    total, longest = sum(lengths), max(lengths)
    cu = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device="cuda")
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
        "PyTorch": pytorch(build_mask),
        "PyTorch, autotuned": pytorch(build_mask, "max-autotune-no-cudagraphs"),
        "varlen_attn": Contender(lambda: None, flash, tokens_first=True),
    }
    return Race(total, HEADS * sum(length * (length + 1) // 2 for length in lengths), contenders, truth)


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

    def build_mask() -> torch_flex.BlockMask:
        lists = []
        for listed in (block_map & (sizes < size), block_map & (sizes == size)):
            order = listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
            lists += [listed.sum(-1, dtype=torch.int32), order.to(torch.int32)]
        return torch_flex.BlockMask.from_kv_blocks(*lists, BLOCK_SIZE=size, mask_mod=is_real if short_blocks else None)

    # Without autotuning PyTorch has no backward for these blocks. It does not try two stages by itself.
    tiles = dict.fromkeys(("BLOCK_M", "BLOCK_N", "BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), size)
    contenders = {name: ours(options) for name, options in BACKENDS.items()} | {
        "PyTorch, autotuned": pytorch(build_mask, "max-autotune-no-cudagraphs"),
        "PyTorch, two stages": pytorch(
            build_mask, "max-autotune-no-cudagraphs", **tiles, num_warps=4, bwd_num_stages=2
        ),
    }
    dense = Case(
        (1, HEADS, tokens, DIM), lambda b, h, q, kv: block_map[b, h, q // size, kv // size] & is_real(b, h, q, kv)
    )
    pairs = size * int((block_map * sizes).sum())
    return Race(tokens, pairs, contenders, lambda inputs: truth_of_last_head(dense, inputs)[0])


def short_lengths() -> list[int]:
    generator = random.Random(0)
    return [generator.randint(16, 512) for _ in range(512)]


RACES: dict[str, Callable[[], Race]] = {
    "docs-32k": lambda: causal_documents(DOCUMENT_LENGTHS),
    "short-512": lambda: causal_documents(short_lengths()),
    "map-32k": lambda: top_k_map(short_blocks=False),
    "map-32k-short": lambda: top_k_map(short_blocks=True),
}


def measure(race: Race) -> dict[str, list[float]]:
    """Each contender's milliseconds to build the mask, for the forward, and for the backward."""
    heads_first = [torch.randn(1, HEADS, race.tokens, DIM, dtype=torch.bfloat16, device="cuda") for _ in range(4)]
    tokens_first = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in heads_first]
    truth, actions = race.truth(heads_first), []
    for name, contender in race.contenders.items():
        *qkv, grad = tokens_first if contender.tokens_first else heads_first
        attention = functools.partial(contender.attend, contender.build_mask())
        inputs = [*(tensor.requires_grad_() for tensor in qkv), grad]
        actions += [contender.build_mask, *checked_actions(name, attention, inputs, truth)]
    times = median_times(actions)
    return {name: times[3 * place : 3 * place + 3] for place, name in enumerate(race.contenders)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(RACES), default=list(RACES))
    cases = parser.parse_args().cases
    configure()
    print(f"{describe_machine()}\nMilliseconds, then flexattn's speed over the contender's\n")
    print(f"| Case | Contender | Mask | Forward | Backward | TFLOP/s | Gain | Gain, its mask free |\n{'|---' * 8}|")
    for case in cases:
        torch.compiler.reset()
        torch.manual_seed(0)
        race = RACES[case]()
        times = measure(race)
        for name, own in times.items():
            rate, ours = 14 * DIM * race.pairs / sum(own) / 1e9, sum(times["flexattn"])
            cells = [*(f"{time:.2f}" for time in own), f"{rate:.0f}"]
            cells += ["", ""] if name == "flexattn" else [f"{sum(own) / ours:.2f}", f"{sum(own[1:]) / ours:.2f}"]
            print(f"| {case} | {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
