"""Prints the kernel table: `python -m benchmarks.kernels`. It needs a GPU."""

import argparse
import concurrent.futures
import multiprocessing
import random
import statistics
import warnings
from collections.abc import Callable, Sequence

import torch
import torch._inductor.config
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks.cases import Case, make_cases

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]

CONTENDERS = ("flexattn", "flexattn TRITON", "PyTorch", "cuDNN")

#: bfloat16 attention is about 2.5e-3 from the truth.
TOLERANCE = 6e-3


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
    return lambda q, k, v: flexattn.flex_attention(q, k, v, case.score_mod, mask, kernel_options=options)


def make_inputs(case: Case) -> list[torch.Tensor]:
    """q, k, v and the output's gradient."""
    torch.manual_seed(0)
    return [torch.randn(case.shape, dtype=torch.bfloat16, device="cuda").requires_grad_(n < 3) for n in range(4)]


def results_of(attention: Attention, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    out = attention(*inputs[:3])
    return [out.detach(), *torch.autograd.grad(out, inputs[:3], inputs[3])]


def truth_of_last_head(case: Case, inputs: Sequence[torch.Tensor]) -> tuple[list[torch.Tensor], int]:
    """out, dq, dk and dv in float64, and the number of visible pairs. Done in bands, to fit in memory."""
    q, k, v, grad = (tensor.detach()[-1:, -1:].double().requires_grad_() for tensor in inputs)
    last_b, last_h, outs, pairs = case.shape[0] - 1, case.shape[1] - 1, [], 0
    for top in range(0, case.shape[2], 1024):

        def placed(mod: Callable[..., torch.Tensor] | None, top: int = top) -> Callable[..., torch.Tensor] | None:
            return mod and (lambda *a: mod(*a[:-4], a[-4] + last_b, a[-3] + last_h, a[-2] + top, a[-1]))

        band, mask_mod = q[:, :, top : top + 1024], placed(case.mask_mod)
        outs.append(flexattn.reference.flex_attention(band, k, v, placed(case.score_mod), mask_mod=mask_mod))
        outs[-1].backward(grad[:, :, top : top + 1024].detach())
        pairs += int(flexattn.reference.visible_pairs((1, 1, 1024, k.shape[2]), "cuda", mask_mod=mask_mod).sum())
    return [torch.cat(outs, 2).detach(), q.grad, k.grad, v.grad], pairs  # type: ignore[list-item]


def median_times(actions: Sequence[Callable[[], object]], rounds: int = 25) -> list[float]:
    """Milliseconds on the GPU. The order is shuffled, since a hot kernel slows the card for the next one."""
    # Clearing this empties the L2 cache, and takes long enough for the host to stay ahead.
    scratch = torch.empty(4 << 30, dtype=torch.uint8, device="cuda")
    spans: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in actions]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for action, own in shuffler.sample(list(zip(actions, spans, strict=True)), len(actions)):
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            scratch.zero_()
            start.record()
            action()
            end.record()
            own.append((start, end))
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own) for own in spans]


def measure(case: Case, attentions: dict[str, Attention]) -> tuple[dict[str, tuple[float, float]], int]:
    """Each contender's forward and backward time, after checking its results, and the visible pairs of all heads."""
    inputs = make_inputs(case)
    truth, pairs = truth_of_last_head(case, inputs)
    actions: list[Callable[[], object]] = []
    for contender, attention in attentions.items():
        for name, got, want in zip(("out", "dq", "dk", "dv"), results_of(attention, inputs), truth, strict=True):
            error = float((got[-1:, -1:] - want).norm() / want.norm())
            if not error < TOLERANCE:
                raise RuntimeError(f"{contender}'s {name} is wrong: its relative error is {error:.2e}")
        out = attention(*inputs[:3])
        actions.append(lambda attention=attention: attention(*inputs[:3]))  # type: ignore[misc]
        actions.append(lambda out=out: torch.autograd.grad(out, inputs[:3], inputs[3], retain_graph=True))  # type: ignore[misc]
    times = median_times(actions)
    by_contender = dict(zip(attentions, zip(times[::2], times[1::2], strict=True), strict=True))
    return by_contender, pairs * case.shape[0] * case.shape[1]


def warm_caches(name: str, contender: str, compile_mode: str | None) -> None:
    configure()
    case = make_cases("cuda")[name]
    if attention := make_attention(contender, case, compile_mode):
        results_of(attention, make_inputs(case))


def configure() -> None:
    warnings.simplefilter("ignore", flexattn.PerformanceWarning)
    torch._inductor.config.compile_threads = 1  # the cases are compiled side by side already
    torch._functorch.config.donated_buffer = False  # or a compiled backward could be run only once


def main() -> None:
    cases = make_cases("cuda")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(cases), default=list(cases))
    parser.add_argument("--compile-mode", help="torch.compile's mode for PyTorch's flex_attention")
    arguments = parser.parse_args()
    configure()
    if arguments.compile_mode is None:  # autotuning needs the GPU to itself
        with concurrent.futures.ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            jobs = [pool.submit(warm_caches, n, c, None) for c in reversed(CONTENDERS[:3]) for n in arguments.cases]
            for job in jobs:
                job.result()

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print("TFLOP/s forward / backward, then speed over PyTorch's for forward plus backward\n")
    print(f"| Case | {' | '.join(CONTENDERS)} | flexattn over PyTorch | TRITON over PyTorch |\n{'|---' * 7}|")
    gains: list[list[float]] = []
    for name in arguments.cases:
        case = cases[name]
        attentions = {c: a for c in CONTENDERS if (a := make_attention(c, case, arguments.compile_mode))}
        times, pairs = measure(case, attentions)
        work = pairs * case.shape[3] / 1e9
        rates = [
            f"{4 * work / times[c][0]:.0f} / {10 * work / times[c][1]:.0f}" if c in times else "" for c in CONTENDERS
        ]
        gains.append([sum(times["PyTorch"]) / sum(times[contender]) for contender in CONTENDERS[:2]])
        print(f"| {name} | {' | '.join(rates)} | {gains[-1][0]:.2f} | {gains[-1][1]:.2f} |", flush=True)
    means = (f"{statistics.geometric_mean(column):.2f}" for column in zip(*gains, strict=True))
    print(f"| geometric mean | | | | | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
