"""Prints the waiting around the kernels: `python -m benchmarks.overhead`. It needs a GPU."""

import functools
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable

import torch

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import (
    Attention,
    checked_actions,
    configure,
    describe_machine,
    inputs_of,
    results_of,
    times_in_a_row,
    truth_of_last_head,
    wall_time,
)
from benchmarks.kernels import make_attention

SMALL = Case((1, 2, 256, 128), causal)
CALLS_IN_A_ROW = 100
CACHES = ("FLEXATTN_CACHE_DIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")


def contenders(device: str) -> dict[str, Attention]:
    mask = flexattn.create_block_mask(causal, None, None, SMALL.shape[2], SMALL.shape[2], device)
    attentions = {"flexattn": functools.partial(flexattn.flex_attention, block_mask=mask)}
    attentions["PyTorch"] = make_attention("PyTorch", SMALL, device)
    # With its own choice of backend: entering `sdpa_kernel` at each call would count as SDPA's time.
    attentions["SDPA"] = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    attentions["flexattn, compiled"] = torch.compile(lambda *qkv: attentions["flexattn"](*qkv), fullgraph=True)
    attentions["SDPA, compiled"] = torch.compile(lambda *qkv: attentions["SDPA"](*qkv), fullgraph=True)
    return attentions


def small_calls(attentions: dict[str, Attention], device: str) -> dict[str, tuple[float, float]]:
    """Microseconds for a forward without gradients, and for a forward and backward."""
    inputs = inputs_of(SMALL, device)
    truth, detached = truth_of_last_head(SMALL, inputs), [tensor.detach() for tensor in inputs[:3]]
    actions: list[Callable[[], object]] = []
    for contender, attention in attentions.items():
        checked_actions(contender, attention, inputs, truth)
        attention(*detached)  # without gradients, a compiled function is compiled again
        actions += [functools.partial(attention, *detached), functools.partial(results_of, attention, inputs)]

    times = [1000 * time for time in times_in_a_row(actions, CALLS_IN_A_ROW, device)]
    return dict(zip(attentions, zip(times[::2], times[1::2], strict=True), strict=True))


def print_first_call(contender: str, device: str) -> None:
    """In seconds, from a process that has done its imports and has its inputs. The mask is built beforehand."""
    configure()
    inputs, attention = inputs_of(SMALL, device), make_attention(contender, SMALL, device)
    print(wall_time(lambda: results_of(attention, inputs), 1, torch.get_device_module(device).synchronize) / 1000)


def first_calls(contender: str, device: str) -> list[float]:
    """Seconds in a process with empty caches, and in a second one with what the first left."""
    script = "import sys; from benchmarks.overhead import print_first_call; print_first_call(*sys.argv[1:])"
    command = [sys.executable, "-c", script, contender, device]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {name: os.path.join(folder, name) for name in CACHES}
        return [float(subprocess.check_output(command, env=environment)) for _ in range(2)]


def main() -> None:
    configure()
    print(f"{describe_machine()}: causal attention of shape {SMALL.shape}\n")
    print("| Contender | Forward without gradients, µs | Forward and backward, µs |\n|---|---|---|")
    for contender, (forward, both) in small_calls(contenders("cuda"), "cuda").items():
        print(f"| {contender} | {forward:.0f} | {both:.0f} |", flush=True)
    print("\n| Contender | First forward and backward, s | In a second process, s |\n|---|---|---|")
    for contender in ("flexattn", "PyTorch"):
        print(f"| {contender} | {' | '.join(f'{s:.2f}' for s in first_calls(contender, 'cuda'))} |", flush=True)


if __name__ == "__main__":
    main()
