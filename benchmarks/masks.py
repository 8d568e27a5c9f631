"""Prints the tables on building masks: `python -m benchmarks.masks`. Without a GPU it times the CPU alone."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks.cases import make_cases
from benchmarks.harness import configure, describe_machine, inputs_of, median_times, results_of, wall_time

LENGTHS = {"32k": 1 << 15, "128k": 1 << 17, "1M": 1 << 20}
ROWS = [
    *((kind, length) for kind in ("window", "documents") for length in LENGTHS),
    *((kind, "32k") for kind in ("scattered", "hashed", "table")),
]


def make_mod(kind: str, length: int, device: str = "cuda") -> Callable[..., torch.Tensor]:
    """Analysis decides no block of the last three. Most blocks of "hashed" and "table" must be read to their end."""
    if kind == "window":
        return lambda b, h, q, kv: (q >= kv) & (q - kv <= 1024)
    if kind == "scattered":
        return lambda b, h, q, kv: (q + 3 * kv) % 7 == 0
    if kind == "hashed":
        return lambda b, h, q, kv: (q * 7919 + kv * 54311) % 1000003 == 0
    sizes = torch.randint(1, 6000, (length // 1000,), generator=torch.Generator().manual_seed(0))
    document = torch.repeat_interleave(sizes)[:length].to(device)
    if kind == "table":
        pairs = document[:, None] == document
        return lambda b, h, q, kv: pairs[q, kv]
    return lambda b, h, q, kv: (q >= kv) & (document[q] == document[kv])


def builders(kind: str, name: str) -> list[Callable[[], Any]]:
    torch.compiler.reset()
    length, theirs = LENGTHS[name], torch.compile(torch_flex.create_block_mask, dynamic=False, fullgraph=True)
    arguments = (make_mod(kind, length), None, None, length, length, "cuda")
    return [lambda: flexattn.create_block_mask(*arguments), lambda: theirs(*arguments)]


def built(build: Callable[[], Any]) -> tuple[Any, float]:
    """A mask, and the MiB that it holds."""
    before = torch.cuda.memory_allocated()
    mask = build()
    return mask, (torch.cuda.memory_allocated() - before) / 2**20


def compare(kind: str, name: str) -> str:
    actions = builders(kind, name)
    (ours, our_size), (theirs, their_size) = map(built, actions)
    for field in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        if not torch.equal(getattr(ours, field), getattr(theirs, field)):
            raise RuntimeError(f"{kind} at {name}: {field} differs from PyTorch's")
    del ours, theirs
    rounds = [25, 1 if name == "1M" else 25]  # there PyTorch takes a second
    on_gpu = [median_times([action], count)[0] for action, count in zip(actions, rounds, strict=True)]
    wall = list(map(wall_time, actions, rounds))
    cells = [f"{times[0]:.3f} | {times[1]:.2f} | {times[1] / times[0]:.1f}" for times in (on_gpu, wall)]
    return f"| {kind} | {name} | {' | '.join(cells)} | {our_size:.2f} | {their_size:.0f} |"


def time_on_cpu(length: int) -> float:
    mod = make_mod("documents", length, "cpu")
    return wall_time(lambda: flexattn.create_block_mask(mod, None, None, length, length, "cpu"), 3, lambda: None)


def cost_of_mask_mod(name: str) -> str:
    case = make_cases("cuda")[name]
    inputs, length = inputs_of(case, "cuda"), case.shape[2]
    mask = flexattn.create_block_mask(case.mask_mod, None, None, length, length)

    def ten_steps(**masking: Any) -> None:
        for _ in range(10):
            results_of(lambda *qkv: flexattn.flex_attention(*qkv, **masking), inputs)

    times = [wall_time(lambda: ten_steps(block_mask=mask), 5), wall_time(lambda: ten_steps(mask_mod=case.mask_mod), 5)]
    return f"| {name} | {times[0] / 10:.2f} | {times[1] / 10:.2f} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"documents at 128k on {torch.get_num_threads()} CPU threads: {time_on_cpu(LENGTHS['128k']):.0f} ms\n")
    if not torch.cuda.is_available():
        return
    configure()
    print(describe_machine())
    print("Milliseconds on the GPU, milliseconds with the host's time, and MiB held\n")
    print(f"| Mask | Tokens {'| flexattn | PyTorch | Gain ' * 2}| flexattn | PyTorch |\n{'|---' * 10}|")
    for row in ROWS:
        print(compare(*row), flush=True)
    print("\nMilliseconds for an eager forward and backward, with the host's time\n")
    print("| Case | block_mask= | mask_mod= |\n|---|---|---|")
    for name in ("causal-2k", "window-16k", "docs-32k"):
        print(cost_of_mask_mod(name), flush=True)


if __name__ == "__main__":
    main()
