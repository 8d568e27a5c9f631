"""Prints the decoding table: `python -m benchmarks.decoding`. It needs a GPU."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexattn
from benchmarks.harness import TOLERANCE, configure, describe_machine, median_times

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16

#: Sequences, and the queries and keys of each
CASES = {
    "1 x 128k": (1, 1, 1 << 17),
    "32 x 8k": (32, 1, 1 << 13),
    "17 x 8k": (17, 1, 1 << 13),
    "1 x 4k": (1, 1, 1 << 12),
    "32 x 8k, 4 queries": (32, 4, 1 << 13),
    "1 x 8k, 1024 queries": (1, 1024, 1 << 13),
}

Step = Callable[[], torch.Tensor]


def as_graph(step: Step) -> tuple[Callable[[], None], torch.Tensor]:
    """What replays the step, and the output that it fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        out = step()
    graph.replay()
    return graph.replay, out


def paged(key: torch.Tensor, value: torch.Tensor) -> list[torch.Tensor]:
    """The same keys and values in shuffled pages, with the page table and the lengths."""
    batch, _, length, _ = key.shape
    order = torch.randperm(batch * length // PAGE, device="cuda")
    caches = [tensor.transpose(1, 2).reshape(-1, PAGE, KV_HEADS, DIM)[order] for tensor in (key, value)]
    return [*caches, order.argsort().view(batch, -1).int(), torch.full((batch,), length, device="cuda").int()]


def make_steps(case: str) -> dict[str, tuple[Step, torch.Tensor]]:
    """Each contender's step, and the last row of its output in float64."""
    (batch, q_len, length), window = CASES[case], flexattn.masks.sliding_window(4095)
    torch.manual_seed(0)
    shapes = [(batch, HEADS, q_len, DIM), *[(batch, KV_HEADS, length, DIM)] * 2]
    q, k, v = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    cache, float8 = paged(k, v), torch.float8_e4m3fn
    small_cache = [cache[0].to(float8), cache[1].to(float8), *cache[2:]]
    slopes = flexattn.mods.alibi_slopes(HEADS, "cuda")
    shared: dict[str, Any] = {"enable_gqa": True, "align": "bottom_right"}

    def truth(key: torch.Tensor = k, value: torch.Tensor = v, **mods: Any) -> torch.Tensor:
        return flexattn.reference.flex_attention(q[-1:, :, -1:], key[-1:], value[-1:], **shared, **mods)

    def sdpa(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    def contiguous(**mods: Any) -> tuple[Step, torch.Tensor]:
        return lambda: flexattn.flex_attention(q, k, v, **shared, **mods), truth(**mods)

    def in_pages(**mods: Any) -> tuple[Step, torch.Tensor]:
        return lambda: flexattn.flex_attention_paged(q, *cache, **shared, **mods), truth(**mods)

    return {
        "SDPA flash": (lambda: sdpa(SDPBackend.FLASH_ATTENTION), truth()),
        "SDPA cuDNN": (lambda: sdpa(SDPBackend.CUDNN_ATTENTION), truth()),
        "no mod": contiguous(),
        "ALiBi": contiguous(score_mod=flexattn.mods.alibi(slopes)),
        "soft-cap": contiguous(score_mod=flexattn.mods.soft_cap(30.0)),
        "4k window": contiguous(mask_mod=window),
        "paged": in_pages(),
        "paged, ALiBi, causal": in_pages(score_mod=flexattn.mods.alibi(slopes), mask_mod=flexattn.masks.causal),
        "paged, 4k window": in_pages(mask_mod=window),
        "paged, float8": (
            lambda: flexattn.flex_attention_paged(q, *small_cache, **shared),
            truth(k.to(float8), v.to(float8)),
        ),
    }


def measure(case: str) -> dict[str, float]:
    """Milliseconds, after checking each result."""
    steps, replays = make_steps(case), []
    for name, (step, truth) in steps.items():
        replay, out = as_graph(step)
        if not (error := float((out[-1:, :, -1:] - truth).norm() / truth.norm())) < TOLERANCE:
            raise RuntimeError(f"{name} is wrong at {case}: its relative error is {error:.2e}")
        replays.append(replay)
    return dict(zip(steps, median_times(replays), strict=True))


def table(columns: dict[str, dict[str, float]]) -> str:
    lines = [f"| Call | {' | '.join(columns)} |", f"{'|---' * (len(columns) + 1)}|"]
    peers = [min(time for name, time in times.items() if name.startswith("SDPA")) for times in columns.values()]
    for name in next(iter(columns.values())):
        cells = (
            f"{1000 * times[name]:.0f} ({times[name] / peer:.2f})"
            for times, peer in zip(columns.values(), peers, strict=True)
        )
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    configure()
    print(describe_machine())
    print("Microseconds for a step under a CUDA graph, and that over the faster SDPA's\n")
    print(table({case: measure(case) for case in CASES}))


if __name__ == "__main__":
    main()
