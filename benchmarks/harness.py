"""Checks a contender against float64, and times it."""

import concurrent.futures
import itertools
import multiprocessing
import random
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch._inductor.config
import triton

import flexattn
from benchmarks.cases import Case

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
Span = TypeVar("Span")

#: bfloat16 attention is about 2.5e-3 from the truth.
TOLERANCE = 6e-3


def configure() -> None:
    warnings.simplefilter("ignore", flexattn.PerformanceWarning)
    torch._functorch.config.donated_buffer = False  # or a compiled backward could be run only once


def describe_machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}"


def _compile_on_one_thread() -> None:
    torch._inductor.config.compile_threads = 1  # the jobs are compiled side by side already


def in_parallel(function: Callable[..., None], jobs: Sequence[tuple[Any, ...]]) -> None:
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(mp_context=context, initializer=_compile_on_one_thread) as pool:
        for job in [pool.submit(function, *arguments) for arguments in jobs]:
            job.result()


def inputs_of(case: Case, device: str) -> list[torch.Tensor]:
    """q, k, v and the output's gradient."""
    torch.manual_seed(0)
    layout = (0, 2, 1, 3) if case.tokens_first else (0, 1, 2, 3)
    tensors = [torch.empty_permuted(shape, layout, dtype=case.dtype, device=device).normal_() for shape in case.shapes]
    return [tensor.requires_grad_(n < 3) for n, tensor in enumerate(tensors)]


def random_bfloat16(device: str, *shape: int) -> torch.Tensor:
    return torch.randn(shape, device=device).bfloat16()


def shuffled_pages(device: str, sequences: int, length: int, page: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A page table that names each page of a cache once, and the lengths."""
    table = torch.randperm(sequences * -(-length // page), device=device).int().view(sequences, -1)
    return table, torch.full((sequences,), length, dtype=torch.int32, device=device)


def offsets_of(lengths: Sequence[int], device: str) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def on_packed(attend: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """`attend` takes and returns (tokens, heads, head dim). Any arguments ahead of q, k and v pass through."""

    def with_heads_first(*arguments: Any) -> torch.Tensor:
        qkv = (x.squeeze(0).transpose(0, 1) for x in arguments[-3:])
        return attend(*arguments[:-3], *qkv).transpose(0, 1).unsqueeze(0)

    return with_heads_first


def results_of(attention: Attention, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    out = attention(*inputs[:3])
    return [out.detach(), *torch.autograd.grad(out, inputs[:3], inputs[3])]


def truth_of_last_head(case: Case, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """out, dq, dk and dv in float64, for the last key head and its query heads. Done in bands, to fit in memory."""
    heads = (case.group, 1, 1, case.group)
    q, k, v, grad = (t.detach()[-1:, -n:].double().requires_grad_() for t, n in zip(inputs, heads, strict=True))
    last_b, first_h, outs = case.shape[0] - 1, case.shape[1] - case.group, []
    for top in range(0, case.shape[2], 1024):

        def placed(mod: Callable[..., torch.Tensor] | None, top: int = top) -> Callable[..., torch.Tensor] | None:
            return mod and (lambda *a: mod(*a[:-4], a[-4] + last_b, a[-3] + first_h, a[-2] + top, a[-1]))

        band, mods = q[:, :, top : top + 1024], {"score_mod": placed(case.score_mod), "mask_mod": placed(case.mask_mod)}
        outs.append(flexattn.reference.flex_attention(band, k, v, **mods, enable_gqa=True))
        outs[-1].backward(grad[:, :, top : top + 1024].detach())
    return [torch.cat(outs, 2).detach(), q.grad, k.grad, v.grad]  # type: ignore[list-item]


def count_visible_pairs(case: Case, device: str) -> int:
    """Of all batch entries and heads. No case's mask depends on the head."""
    (batch, heads, q_len, _), kv_len = case.shape, case.shapes[1][2]
    if case.mask_mod is None:
        return batch * heads * q_len * kv_len
    b, h = torch.arange(batch, device=device)[:, None, None], torch.tensor(0, device=device)
    bands, kv = torch.arange(q_len, device=device).split(1024), torch.arange(kv_len, device=device)
    return heads * sum(int(case.mask_mod(b, h, q[:, None], kv).expand(batch, -1, -1).sum()) for q in bands)


def shuffled_rounds(
    actions: Sequence[Callable[[], object]], measure: Callable[[Callable[[], object]], Span], rounds: int
) -> list[list[Span]]:
    """Each action's measurements. The order is shuffled, since a hot action slows the processor for the next one."""
    spans: list[list[Span]] = [[] for _ in actions]
    shuffler = random.Random(0)
    for _ in range(rounds):
        for action, own in shuffler.sample(list(zip(actions, spans, strict=True)), len(actions)):
            own.append(measure(action))
    return spans


def median_times(actions: Sequence[Callable[[], object]], rounds: int = 25) -> list[float]:
    """Milliseconds on the GPU."""
    # Clearing this empties the L2 cache, and takes long enough for the host to stay ahead.
    scratch = torch.empty(4 << 30, dtype=torch.uint8, device="cuda")

    def events_around(action: Callable[[], object]) -> tuple[torch.cuda.Event, torch.cuda.Event]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        scratch.zero_()
        start.record()
        action()
        end.record()
        return start, end

    spans = shuffled_rounds(actions, events_around, rounds)
    torch.cuda.synchronize()
    return [statistics.median(start.elapsed_time(end) for start, end in own) for own in spans]


def wall_time(action: Callable[[], object], rounds: int, wait: Callable[[], None] = torch.cuda.synchronize) -> float:
    """Milliseconds from the call on an idle device to its result."""
    times = []
    for _ in range(rounds):
        wait()
        start = time.perf_counter()
        action()
        wait()
        times.append(1000 * (time.perf_counter() - start))
    return statistics.median(times)


def times_in_a_row(actions: Sequence[Callable[[], object]], calls: int, device: str, rounds: int = 9) -> list[float]:
    """Each action's median milliseconds by the wall clock, when it is called that many times without a wait."""

    def each_of_many(action: Callable[[], object]) -> float:
        def many() -> None:
            for _ in range(calls):
                action()

        return wall_time(many, 1, torch.get_device_module(device).synchronize) / calls

    return [statistics.median(spans) for spans in shuffled_rounds(actions, each_of_many, rounds)]


def _check(label: str, got: torch.Tensor, want: torch.Tensor, tolerance: float) -> None:
    if not (error := float((got.detach() - want).norm() / want.norm())) < tolerance:
        raise RuntimeError(f"{label} is wrong: its relative error is {error:.2e} in {tuple(want.shape)}")


def check_all(
    contender: str, results: Sequence[torch.Tensor], truth: Sequence[torch.Tensor], tolerance: float = TOLERANCE
) -> None:
    for got, want in zip(results, truth, strict=True):
        _check(contender, got, want, tolerance)


def check_last_head(
    contender: str, results: Sequence[torch.Tensor], truth: Sequence[torch.Tensor], tolerance: float = TOLERANCE
) -> None:
    """`results` are the output, and perhaps the gradients."""
    for name, got, want in zip(("out", "dq", "dk", "dv"), results, truth, strict=False):
        _check(f"{contender}'s {name}", got[-1:, -want.shape[1] :], want, tolerance)


def checked_actions(
    contender: str,
    attention: Attention,
    inputs: Sequence[torch.Tensor],
    truth: Sequence[torch.Tensor],
    tolerance: float = TOLERANCE,
) -> list[Callable[[], object]]:
    """The forward and the backward, once their results for the last head have proved right."""
    for _ in range(2):  # the first may compile, and the second reuses what that kept
        check_last_head(contender, results_of(attention, inputs), truth, tolerance)
    out = attention(*inputs[:3])
    return [lambda: attention(*inputs[:3]), lambda: torch.autograd.grad(out, inputs[:3], inputs[3], retain_graph=True)]
