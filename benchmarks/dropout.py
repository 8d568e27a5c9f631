"""Prints the dropout table: `python -m benchmarks.dropout`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flexattn
from benchmarks.cases import Case, make_cases
from benchmarks.harness import TOLERANCE, Attention, configure, describe_machine, inputs_of, median_times

RATE = 0.1
CONTENDERS = ("flexattn", "flexattn TRITON", "SDPA flash", "SDPA cuDNN")
_SDPA = {"SDPA flash": SDPBackend.FLASH_ATTENTION, "SDPA cuDNN": SDPBackend.CUDNN_ATTENTION}


def make_attention(contender: str, case: Case) -> Attention:
    def sdpa(*qkv: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(_SDPA[contender]):
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(*qkv, dropout_p=RATE, is_causal=case.mask_mod is not None)

    if contender in _SDPA:
        return sdpa
    mask = case.mask_mod and flexattn.create_block_mask(case.mask_mod, None, None, case.shape[2], case.shape[2])
    options: flexattn.FlexKernelOptions = {"BACKEND": "TRITON"} if contender == "flexattn TRITON" else {}
    return functools.partial(flexattn.flex_attention, block_mask=mask, dropout_p=RATE, kernel_options=options)


def checked_actions(contender: str, case: Case, inputs: list[torch.Tensor]) -> list[Callable[[], object]]:
    """No reference has each contender's draw. But the output is linear in the values, so out · out = v · dv.

    That fails if the backward draws otherwise than the forward. And with values of 1, the output averages 1.
    """
    attention, (q, k, v, grad) = make_attention(contender, case), inputs
    out = attention(q, k, v)
    (dv,) = torch.autograd.grad(out, v, out.detach(), retain_graph=True)
    ratios = (
        (v.double() * dv).sum() / out.double().square().sum(),
        attention(q, k, torch.ones_like(v)).double().mean(),
    )
    if not all(abs(ratio.item() - 1) < TOLERANCE for ratio in ratios):
        raise RuntimeError(f"{contender} is wrong: {[ratio.item() for ratio in ratios]} should be 1")
    return [lambda: attention(q, k, v), lambda: torch.autograd.grad(out, (q, k, v), grad, retain_graph=True)]


def compare(name: str) -> str:
    case = make_cases("cuda")[name]
    inputs = inputs_of(case, "cuda")
    times = median_times([action for contender in CONTENDERS for action in checked_actions(contender, case, inputs)])
    pairs = list(zip(times[::2], times[1::2], strict=True))
    cells = [f"{forward:.2f} / {backward:.2f}" for forward, backward in pairs]
    gains = [f"{sum(peer) / sum(pairs[0]):.2f}" for peer in pairs[2:]]
    return f"| {name} | {' | '.join(cells + gains)} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    configure()
    print(describe_machine())
    print(f"Milliseconds forward / backward with dropout_p={RATE}, then flexattn's speed over each SDPA's\n")
    print(f"| Case | {' | '.join(CONTENDERS)} | Over flash | Over cuDNN |\n{'|---' * 7}|")
    for name, case in make_cases("cuda").items():
        if case.suits_sdpa:
            print(compare(name), flush=True)


if __name__ == "__main__":
    main()
