"""Prints the kernel table, and draws it: `python -m benchmarks.kernels`. It needs a GPU."""

import argparse
import functools
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks import flash3
from benchmarks.cases import Case, make_cases, make_further_cases
from benchmarks.harness import (
    Attention,
    check_last_head,
    checked_actions,
    configure,
    count_visible_pairs,
    describe_machine,
    in_parallel,
    inputs_of,
    median_times,
    results_of,
    truth_of_last_head,
)

CONTENDERS = ("flexattn", "flexattn TRITON", "deterministic", "PyTorch", "cuDNN", "FA3")
OURS = CONTENDERS[:3]
SDPA_BACKENDS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "SDPA flash": SDPBackend.FLASH_ATTENTION}

#: By contender: a figure for the forward, and one for the backward if it has one
Row = dict[str, list[float]]


def make_attention(contender: str, case: Case, device: str, compile_mode: str | None = None) -> Attention | None:
    grouped = case.group > 1
    if contender in SDPA_BACKENDS:

        def sdpa(*inputs: torch.Tensor) -> torch.Tensor:
            with sdpa_kernel(SDPA_BACKENDS[contender]):
                causal = case.mask_mod is not None
                return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=grouped)

        return sdpa if case.suits_sdpa else None
    mask = None
    if case.mask_mod is not None:
        batch = case.shape[0] if case.mask_reads_batch else None
        mask = flexattn.create_block_mask(case.mask_mod, batch, None, case.shape[2], case.shapes[1][2], device)
    if contender == "PyTorch":
        torch.compiler.reset()
        compiled = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True, mode=compile_mode)
        torch_mask = mask and mask.to_torch()
        return lambda q, k, v: compiled(q, k, v, case.score_mod, torch_mask, enable_gqa=grouped)
    options: flexattn.FlexKernelOptions = {"BACKEND": "TRITON"} if contender == "flexattn TRITON" else {}
    attention = functools.partial(flexattn.flex_attention, deterministic=contender == "deterministic")
    return lambda q, k, v: attention(q, k, v, case.score_mod, mask, enable_gqa=grouped, kernel_options=options)


def measure(case: Case, compile_mode: str | None) -> Row:
    """Milliseconds, after checking each contender's results."""
    attentions = {
        name: found for name in CONTENDERS[:-1] if (found := make_attention(name, case, "cuda", compile_mode))
    }
    inputs = inputs_of(case, "cuda")
    request = torch.backends.cuda.SDPAParams(*inputs[:3], None, 0.0, case.mask_mod is not None, case.group > 1)
    if not torch.backends.cuda.can_use_cudnn_attention(request):  # the head dims that it takes depend on its version
        attentions.pop("cuDNN", None)
    truth = truth_of_last_head(case, inputs)
    actions = {name: checked_actions(name, attention, inputs, truth) for name, attention in attentions.items()}
    if forward := flash3.make_forward(case, "cuda"):
        detached = [tensor.detach() for tensor in inputs[:3]]
        check_last_head("FA3", [forward(*detached)], truth)
        actions["FA3"] = [lambda: forward(*detached)]
    times = iter(median_times([action for own in actions.values() for action in own]))
    return {contender: [next(times) for _ in own] for contender, own in actions.items()}


def teraflops(case: Case, times: Row, device: str) -> Row:
    """The forward has a product over each head dim, and the backward three over the keys' and two over the values'."""
    pairs, dim, value_dim = count_visible_pairs(case, device), case.shape[3], case.shapes[2][3]
    work = (2 * pairs * (dim + value_dim) / 1e9, 2 * pairs * (3 * dim + 2 * value_dim) / 1e9)
    return {contender: [work[n] / time for n, time in enumerate(own)] for contender, own in times.items()}


def chart(rates: dict[str, Row], title: str) -> Figure:
    figure, width = Figure((max(7, len(rates)), 6), layout="constrained"), 0.8 / len(CONTENDERS)
    axes = figure.subplots(2, sharex=True, sharey=True)
    for direction, (ax, label) in enumerate(zip(axes, ("Forward", "Backward"), strict=True)):
        for place, contender in enumerate(CONTENDERS):
            bars = {n: own[0] for n, row in enumerate(rates.values()) if (own := row.get(contender, [])[direction:])}
            centres = [n - 0.4 + (place + 0.5) * width for n in bars]
            ax.bar(centres, list(bars.values()), width, label=contender, color=f"C{place}")
        ax.set_ylabel(f"{label}, TFLOP/s")
    axes[1].set_xticks(range(len(rates)), list(rates), rotation=25, ha="right")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(CONTENDERS))
    figure.suptitle(title)
    return figure


def all_cases(device: str) -> dict[str, Case]:
    return make_cases(device) | make_further_cases(device)


def warm_caches(name: str, contender: str) -> None:
    configure()
    case = all_cases("cuda")[name]
    if attention := make_attention(contender, case, "cuda"):
        results_of(attention, inputs_of(case, "cuda"))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--cases", nargs="+", choices=list(all_cases("cpu")), default=list(make_cases("cpu")))
    further = {"dest": "cases", "action": "store_const", "const": list(make_further_cases("cpu"))}
    choice.add_argument("--further", **further, help="the cases that the kernels were not tuned on")
    parser.add_argument("--compile-mode", help="torch.compile's mode for PyTorch's flex_attention")
    parser.add_argument("--chart", type=Path, help="an image file to draw the rates in")
    return parser.parse_args()


def main() -> None:
    arguments, cases = parse_arguments(), all_cases("cuda")
    configure()
    if arguments.compile_mode is None:  # autotuning needs the GPU to itself
        in_parallel(warm_caches, [(name, contender) for contender in ("PyTorch", *OURS) for name in arguments.cases])

    print(describe_machine())
    print("TFLOP/s forward / backward, then speed over PyTorch's for forward plus backward\n")
    print(f"| Case | {' | '.join(CONTENDERS)} | Gain | Gain, TRITON | Gain, deterministic |\n{'|---' * 10}|")
    rates: dict[str, Row] = {}
    gains: list[list[float]] = []
    for name in arguments.cases:
        times = measure(cases[name], arguments.compile_mode)
        rates[name] = row = teraflops(cases[name], times, "cuda")
        cells = [" / ".join(f"{rate:.0f}" for rate in row.get(contender, ())) for contender in CONTENDERS]
        gains.append([sum(times["PyTorch"]) / sum(times[contender]) for contender in OURS])
        print(f"| {name} | {' | '.join(cells)} | {' | '.join(f'{gain:.2f}' for gain in gains[-1])} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*gains, strict=True))
    print(f"| geometric mean | | | | | | | {' | '.join(means)} |")
    if arguments.chart:
        chart(rates, describe_machine()).savefig(arguments.chart)


if __name__ == "__main__":
    main()
