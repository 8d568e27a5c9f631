"""The kernel cases under `torch.compile`, by the wall clock: `python -m benchmarks.compiled`. It needs a GPU."""

import functools
import statistics

import torch

from benchmarks.cases import Case, make_cases
from benchmarks.harness import (
    TOLERANCE,
    checked_actions,
    configure,
    describe_machine,
    in_parallel,
    inputs_of,
    results_of,
    times_in_a_row,
    truth_of_last_head,
)
from benchmarks.kernels import make_attention, warm_caches

STEPS_IN_A_ROW = 5


def measure(
    case: Case, device: str, peers: tuple[str, ...] = ("PyTorch",), tolerance: float = TOLERANCE
) -> list[float]:
    """Milliseconds for a forward and backward: of each peer, of flexattn, and of flexattn compiled."""
    attentions = {name: make_attention(name, case, device) for name in (*peers, "flexattn")}
    attentions["flexattn, compiled"] = torch.compile(attentions["flexattn"], fullgraph=True, dynamic=False)
    inputs = inputs_of(case, device)
    truth = truth_of_last_head(case, inputs)
    for name, attention in attentions.items():
        checked_actions(name, attention, inputs, truth, tolerance)

    steps = [functools.partial(results_of, attention, inputs) for attention in attentions.values()]
    return times_in_a_row(steps, STEPS_IN_A_ROW, device)


def main() -> None:
    configure()
    cases = make_cases("cuda")
    in_parallel(warm_caches, [(name, contender) for contender in ("PyTorch", "flexattn") for name in cases])
    print(f"{describe_machine()}\n\n| Case | PyTorch, ms | Gain, eager | Gain, compiled |\n{'|---' * 4}|")
    gains = []
    for name, case in cases.items():
        peer, *ours = measure(case, "cuda")
        gains.append([peer / time for time in ours])
        print(f"| {name} | {peer:.2f} | {gains[-1][0]:.2f} | {gains[-1][1]:.2f} |", flush=True)
    eager, compiled = map(statistics.geometric_mean, zip(*gains, strict=True))
    print(f"| geometric mean | | {eager:.2f} | {compiled:.2f} |")


if __name__ == "__main__":
    main()
