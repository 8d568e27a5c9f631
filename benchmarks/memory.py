"""Prints the peak GPU memory of a causal forward and backward: `python -m benchmarks.memory`."""

import warnings

import torch

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import inputs_of, results_of
from benchmarks.kernels import make_attention

LENGTHS = (8192, 32768, 131072)
CONTENDERS = ("flexattn", "flexattn TRITON", "cuDNN", "SDPA flash")


def peak_mebibytes(contender: str, length: int) -> float:
    """Beyond q, k, v and the output's gradient. The mask, the output and the gradients count."""
    case = Case((1, 16, length, 128), causal)
    inputs = inputs_of(case, "cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results_of(make_attention(contender, case, "cuda"), inputs)
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def main() -> None:
    warnings.simplefilter("ignore", flexattn.PerformanceWarning)
    print(f"{torch.cuda.get_device_name()}: MiB beyond the inputs, for 16 heads of 128\n")
    print(f"| Tokens | {' | '.join(CONTENDERS)} |\n{'|---' * (1 + len(CONTENDERS))}|")
    for length in LENGTHS:
        print(f"| {length} | {' | '.join(f'{peak_mebibytes(c, length):.0f}' for c in CONTENDERS)} |", flush=True)


if __name__ == "__main__":
    main()
