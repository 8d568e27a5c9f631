"""Times a call on the GPU beside another way to the same result."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from benchmarks.harness import TOLERANCE, check_all, median_times


class Pair(NamedTuple):
    ours: Callable[[], Sequence[torch.Tensor]]
    other: Callable[[], Sequence[torch.Tensor]]
    other_name: str


def check(pair: Pair) -> None:
    """Each has its own rounding."""
    check_all("flexattn", pair.ours(), [result.detach().float() for result in pair.other()], 2 * TOLERANCE)


def print_table(makers: Mapping[str, Callable[[str], Pair]]) -> None:
    print(f"\n| Case | ms | Beside | Its ms | Time over that |\n{'|---' * 5}|")
    for name, make in makers.items():
        torch.manual_seed(0)
        check(pair := make("cuda"))
        ours, other = median_times([pair.ours, pair.other])
        print(f"| {name} | {ours:.3f} | {pair.other_name} | {other:.3f} | {ours / other:.2f} |", flush=True)
