"""Prints the table of learnable biases: `python -m benchmarks.biases`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks.cases import Case
from benchmarks.harness import check_all, configure, describe_machine, in_parallel, inputs_of, median_times

SHAPE = (2, 16, 4096, 64)
_, HEADS, LENGTH, _ = SHAPE

#: The table's shape, and the mod that reads it
BIASES: dict[str, tuple[tuple[int, ...], Callable[[torch.Tensor], Any]]] = {
    "none": ((), lambda t: None),
    "per head": ((HEADS,), lambda t: lambda s, b, h, q, kv: s + t[h] * (kv - q) / LENGTH),
    "per key": ((HEADS, LENGTH), lambda t: lambda s, b, h, q, kv: s + t[h, kv]),
    "relative": ((HEADS, 2 * LENGTH), lambda t: lambda s, b, h, q, kv: s + t[h, q - kv + LENGTH]),
    "T5": ((32, HEADS), flexattn.mods.bucketed_bias),
    "pair": ((HEADS, LENGTH, LENGTH), lambda t: lambda s, b, h, q, kv: s + t[h, q, kv]),
}

#: PyTorch's backward takes a large part of a second for these, and is timed once.
SLOW = ("per head", "T5")

#: With a bias and its default of three stages, PyTorch's kernel may not fit in shared memory.
CONTENDERS: dict[str, dict[str, Any]] = {
    "flexattn": {},
    "flexattn TRITON": {"BACKEND": "TRITON"},
    "deterministic": {},
    "PyTorch": {"num_stages": 2},
}


def make_table(name: str) -> torch.Tensor:
    return torch.randn(BIASES[name][0], device="cuda").requires_grad_()


def make_actions(name: str, contender: str, inputs: list[torch.Tensor], table: torch.Tensor) -> list[Callable[[], Any]]:
    """The forward, and the backward."""
    attention, score_mod, options = flexattn.flex_attention, BIASES[name][1](table), CONTENDERS[contender]
    if contender == "PyTorch":
        torch.compiler.reset()
        attention = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True)
        options = options if score_mod else {}
    if contender == "deterministic":
        attention = functools.partial(attention, deterministic=True)

    def forward() -> torch.Tensor:
        return attention(*inputs[:3], score_mod, kernel_options=options)

    out, leaves = forward(), [*inputs[:3], *([table] if score_mod else [])]
    return [forward, lambda: torch.autograd.grad(out, leaves, inputs[3], retain_graph=True)]


def truth(name: str, inputs: list[torch.Tensor], table: torch.Tensor) -> list[torch.Tensor]:
    """The output and the gradients in float64, a head at a time."""
    leaves = [tensor.detach().double().requires_grad_() for tensor in (*inputs[:3], table)]
    mod, outs = BIASES[name][1](leaves[3]), []
    for head in range(HEADS):
        placed = mod and (lambda s, b, h, q, kv, head=head: mod(s, b, h + head, q, kv))
        if name == "T5":  # by way of each distance: autograd is very slow to add millions of pairs to one bucket
            by_distance = mod(0, 0, head, 0, torch.arange(-LENGTH, LENGTH, device="cuda"))
            placed = lambda s, b, h, q, kv, row=by_distance: s + row[kv - q + LENGTH]
        outs.append(flexattn.reference.flex_attention(*(x[:, head : head + 1] for x in leaves[:3]), placed))
        outs[-1].backward(inputs[3][:, head : head + 1].double())
    return [torch.cat(outs, 1).detach(), *(leaf.grad for leaf in leaves if leaf.grad is not None)]


def warm_caches(name: str, contender: str) -> None:
    configure()
    make_actions(name, contender, inputs_of(Case(SHAPE), "cuda"), make_table(name))[1]()


def measure(name: str) -> list[float]:
    """flexattn's backward with no bias, and then each contender's forward and backward."""
    inputs, table = inputs_of(Case(SHAPE), "cuda"), make_table(name)
    exact, actions = truth(name, inputs, table), make_actions("none", "flexattn", inputs, table)[1:]
    for contender in CONTENDERS:
        forward, backward = make_actions(name, contender, inputs, table)
        check_all(f"{contender}, for {name},", (forward(), *backward()), exact)
        actions += [forward, backward]
    return median_times(actions[:-1]) + median_times(actions[-1:], 1) if name in SLOW else median_times(actions)


def compare(name: str) -> str:
    plain, *times = measure(name)
    cells = " | ".join(f"{times[n]:.2f} / {times[n + 1]:.2f}" for n in range(0, len(times), 2))
    return f"| {name} | {cells} | {times[1] / plain:.2f} | {sum(times[-2:]) / sum(times[:2]):.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(BIASES), default=list(BIASES))
    names = parser.parse_args().cases
    configure()
    in_parallel(warm_caches, [(name, contender) for contender in reversed(CONTENDERS) for name in names])
    print(describe_machine())
    print("Milliseconds forward / backward\n")
    print(f"| Bias | {' | '.join(CONTENDERS)} | Backward over none | Gain over PyTorch |\n{'|---' * 7}|")
    for name in names:
        print(compare(name), flush=True)


if __name__ == "__main__":
    main()
