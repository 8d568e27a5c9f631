"""Prints the table beside FlashAttention-4: `python -m benchmarks.flash4`. It needs a GPU and `flash-attn-4`."""

import argparse
import dataclasses
import importlib
import statistics
from collections.abc import Callable, Sequence
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness import (
    TOLERANCE,
    Attention,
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
from benchmarks.kernels import all_cases, make_attention

NAMES = (
    "full-8k causal-8k causal-2k causal-8k-d64 window-16k docs-32k softcap-8k gqa-32-on-8 d96 d192-v128 d256".split()
)

_MODULE = "flash_attn.cute"


def make_flash(flash: Any, case: Case, device: str) -> Attention:
    """It is given views, tokens first, and returns the output with its lse. Documents are a packed batch."""
    options = {"causal": case.mask_mod is not None, "window_size": (case.window, None), **case.flash_options}
    if not case.documents:
        return lambda *qkv: flash.flash_attn_func(*(x.transpose(1, 2) for x in qkv), **options)[0].transpose(1, 2)
    offsets = offsets_of(case.documents, device)
    options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), offsets)
    options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.documents))
    return on_packed(lambda *qkv: flash.flash_attn_varlen_func(*qkv, **options)[0])


def make_actions(flash: Any, case: Case, device: str, tolerance: float = TOLERANCE) -> list[Callable[[], object]]:
    """Our forward and backward, and then its own. Both get the layout that it prefers."""
    case = dataclasses.replace(case, tokens_first=True)
    inputs = inputs_of(case, device)
    truth = truth_of_last_head(case, inputs)
    contenders = {"flexattn": make_attention("flexattn", case, device), "FA4": make_flash(flash, case, device)}
    return [x for name, own in contenders.items() for x in checked_actions(name, own, inputs, truth, tolerance)]


def gains(times: Sequence[float]) -> list[float]:
    """Our speed over its own: forward, backward, and both."""
    ours, theirs = times[:2], times[2:]
    return [theirs[0] / ours[0], theirs[1] / ours[1], sum(theirs) / sum(ours)]


def warm_caches(name: str) -> None:
    case = dataclasses.replace(all_cases("cuda")[name], tokens_first=True)
    results_of(make_attention("flexattn", case, "cuda"), inputs_of(case, "cuda"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=NAMES, default=NAMES)
    names, flash, rows = parser.parse_args().cases, importlib.import_module(_MODULE), []
    configure()
    in_parallel(warm_caches, [(name,) for name in names])
    print(f"{describe_machine()}\nMilliseconds forward / backward, then flexattn's speed over FA4's\n")
    print(f"| Case | flexattn | FA4 | Forward | Backward | Both |\n{'|---' * 6}|")
    for name in names:
        times = median_times(make_actions(flash, all_cases("cuda")[name], "cuda"))
        rows.append(gains(times))
        cells = [f"{times[n]:.2f} / {times[n + 1]:.2f}" for n in (0, 2)] + [f"{gain:.2f}" for gain in rows[-1]]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows, strict=True))
    print(f"| geometric mean | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
