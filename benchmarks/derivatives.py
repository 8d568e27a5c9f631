"""Times tangents, second derivatives and vmap: `python -m benchmarks.derivatives`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence

import torch

import flexattn
from benchmarks.cases import Case
from benchmarks.harness import TOLERANCE, Attention, check_all, configure, describe_machine, inputs_of, median_times
from benchmarks.pairs import Pair, print_table
from flexattn import masks

Tensors = Sequence[torch.Tensor]

CASES = {
    "full-4k": Case((2, 16, 4096, 64)),
    "causal-8k": Case((2, 16, 8192, 128), masks.causal),
    "causal-64k": Case((1, 16, 65536, 128), masks.causal),
}
SAMPLES = 8

#: The reference has room for so many tokens.
_CHECKED = 2048


def forward(attention: Attention, inputs: Tensors) -> Tensors:
    with torch.no_grad():
        return [attention(*inputs[:3])]


def tangent(attention: Attention, inputs: Tensors) -> Tensors:
    """Each input's tangent is another input."""
    q, k, v = (tensor.detach() for tensor in inputs[:3])
    return torch.func.jvp(attention, (q, k, v), (k, v, q))[:2]


def step(attention: Attention, inputs: Tensors) -> Tensors:
    return torch.autograd.grad(attention(*inputs[:3]), inputs[:3], inputs[3])


def penalised_step(attention: Attention, inputs: Tensors) -> Tensors:
    """The gradient of a loss plus half the square of its gradient. As in a model, the output's gradient has one too."""
    out = attention(*inputs[:3])
    first = torch.autograd.grad(out, inputs[:3], inputs[3] + out, create_graph=True)
    return torch.autograd.grad([out, *first], inputs[:3], [inputs[3], *(x.detach() for x in first)])


def check(action: Callable[[Attention, Tensors], Tensors], attention: Attention, case: Case, inputs: Tensors) -> None:
    """On the first tokens of one head."""
    own = [tensor.detach()[:1, :1, :_CHECKED].requires_grad_() for tensor in inputs]
    exact = functools.partial(flexattn.reference.flex_attention, mask_mod=case.mask_mod)
    truth = action(exact, [tensor.detach().double().requires_grad_() for tensor in own])
    check_all(action.__name__, action(attention, own), [tensor.detach() for tensor in truth], 2 * TOLERANCE)


def checked_actions(case: Case, device: str) -> list[Callable[[], Tensors]]:
    attention, inputs = functools.partial(flexattn.flex_attention, mask_mod=case.mask_mod), inputs_of(case, device)
    actions = (forward, tangent, step, penalised_step)
    for action in actions:
        check(action, attention, case, inputs)
    return [functools.partial(action, attention, inputs) for action in actions]


def over_samples(device: str, case: Case, learns: bool) -> Pair:
    """The case's shape is one sample's."""
    whole = Case((SAMPLES * case.shape[0], *case.shape[1:]), case.mask_mod)
    attention, inputs = functools.partial(flexattn.flex_attention, mask_mod=case.mask_mod), inputs_of(whole, device)
    apart = lambda *qkv: torch.vmap(attention)(*(x.unflatten(0, (SAMPLES, -1)) for x in qkv)).flatten(0, 1)
    action = step if learns else forward
    return Pair(lambda: action(apart, inputs), lambda: action(attention, inputs), "the equal batch")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    configure()
    print(describe_machine())
    print("Milliseconds, and in brackets over the column before\n")
    print(f"| Case | Forward | jvp | Forward and backward | With a gradient penalty |\n{'|---' * 5}|")
    for name, case in CASES.items():
        times = median_times(checked_actions(case, "cuda"), rounds=5 if case.shape[2] > 8192 else 25)
        cells = [f"{plain:.2f} | {more:.2f} ({more / plain:.1f})" for plain, more in (times[:2], times[2:])]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    kinds = {"vmap, forward": False, "vmap, forward and backward": True}
    print_table({name: functools.partial(over_samples, case=CASES["full-4k"], learns=x) for name, x in kinds.items()})


if __name__ == "__main__":
    main()
