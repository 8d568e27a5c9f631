"""Prints the kernel table: `python -m benchmarks.kernels`. It needs a GPU."""

import argparse
import functools
import statistics

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks.cases import Case, make_cases
from benchmarks.harness import (
    Attention,
    checked_actions,
    configure,
    describe_machine,
    in_parallel,
    make_inputs,
    median_times,
    results_of,
    truth_of_last_head,
)

CONTENDERS = ("flexattn", "flexattn TRITON", "deterministic", "PyTorch", "cuDNN")
OURS = CONTENDERS[:3]


def make_attention(contender: str, case: Case, compile_mode: str | None = None) -> Attention | None:
    length = case.shape[2]
    if contender == "cuDNN":

        def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=case.mask_mod is not None)

        return cudnn if case.suits_sdpa else None
    mask = case.mask_mod and flexattn.create_block_mask(case.mask_mod, None, None, length, length)
    if contender == "PyTorch":
        torch.compiler.reset()
        compiled = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True, mode=compile_mode)
        torch_mask = mask and mask.to_torch()
        return lambda q, k, v: compiled(q, k, v, case.score_mod, torch_mask)
    options: flexattn.FlexKernelOptions = {"BACKEND": "TRITON"} if contender == "flexattn TRITON" else {}
    attention = functools.partial(flexattn.flex_attention, deterministic=contender == "deterministic")
    return lambda q, k, v: attention(q, k, v, case.score_mod, mask, kernel_options=options)


def measure(case: Case, attentions: dict[str, Attention]) -> tuple[dict[str, tuple[float, float]], int]:
    """Each contender's forward and backward time, after checking its results, and the visible pairs of all heads."""
    inputs = make_inputs(case.shape)
    truth, pairs = truth_of_last_head(case, inputs)
    actions = [checked_actions(contender, attention, inputs, truth) for contender, attention in attentions.items()]
    times = median_times([action for pair in actions for action in pair])
    by_contender = dict(zip(attentions, zip(times[::2], times[1::2], strict=True), strict=True))
    return by_contender, pairs * case.shape[0] * case.shape[1]


def warm_caches(name: str, contender: str, compile_mode: str | None) -> None:
    configure()
    case = make_cases("cuda")[name]
    if attention := make_attention(contender, case, compile_mode):
        results_of(attention, make_inputs(case.shape))


def main() -> None:
    cases = make_cases("cuda")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--compile-mode", help="torch.compile's mode for PyTorch's flex_attention")
    arguments = parser.parse_args()
    configure()
    if arguments.compile_mode is None:  # autotuning needs the GPU to itself
        in_parallel(warm_caches, [(n, c, None) for c in ("PyTorch", *OURS) for n in arguments.cases])

    print(describe_machine())
    print("TFLOP/s forward / backward, then speed over PyTorch's for forward plus backward\n")
    print(f"| Case | {' | '.join(CONTENDERS)} | Gain | Gain, TRITON | Gain, deterministic |\n{'|---' * 9}|")
    gains: list[list[float]] = []
    for name in arguments.cases:
        case = cases[name]
        attentions = {c: a for c in CONTENDERS if (a := make_attention(c, case, arguments.compile_mode))}
        times, pairs = measure(case, attentions)
        work = pairs * case.shape[3] / 1e9
        rates = [
            f"{4 * work / times[c][0]:.0f} / {10 * work / times[c][1]:.0f}" if c in times else "" for c in CONTENDERS
        ]
        gains.append([sum(times["PyTorch"]) / sum(times[contender]) for contender in OURS])
        print(f"| {name} | {' | '.join(rates)} | {' | '.join(f'{gain:.2f}' for gain in gains[-1])} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*gains, strict=True))
    print(f"| geometric mean | | | | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
