"""Prints the CPU table: `python -m benchmarks.cpu`."""

import argparse
import dataclasses
import functools
import statistics
import timeit

import torch

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import Attention, checked_actions, inputs_of, shuffled_rounds, truth_of_last_head

FULL = Case((1, 8, 4096, 64), dtype=torch.float32)
CASES = {
    "full": FULL,
    "causal": dataclasses.replace(FULL, mask_mod=causal),
    "256 window": dataclasses.replace(FULL, mask_mod=lambda b, h, q, kv: (q >= kv) & (q - kv <= 256)),
}
#: float32 attention is about 5e-7 from the truth.
TOLERANCE = 5e-6


def make_contenders(case: Case) -> dict[str, Attention]:
    length = case.shape[2]
    mask = case.mask_mod and flexattn.create_block_mask(case.mask_mod, None, None, length, length, "cpu")
    sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=case.mask_mod is causal)
    if not case.suits_sdpa:
        visible = flexattn.reference.visible_pairs((1, 1, length, length), "cpu", mask_mod=case.mask_mod)
        # SDPA would turn a mask of bools into this at each call.
        sdpa = functools.partial(sdpa, attn_mask=torch.where(visible, 0.0, -torch.inf))
    return {"flexattn": functools.partial(flexattn.flex_attention, block_mask=mask), "SDPA": sdpa}


def compare(name: str, case: Case) -> str:
    inputs = inputs_of(case, "cpu")
    truth = truth_of_last_head(case, inputs)
    actions = []
    for contender, attention in make_contenders(case).items():
        actions += checked_actions(contender, attention, inputs, truth, TOLERANCE)
    seconds = shuffled_rounds(actions, functools.partial(timeit.timeit, number=1), rounds=9)
    times = [1000 * statistics.median(own) for own in seconds]
    ours, peer = times[:2], times[2:]
    cells = [f"{forward:.0f} / {backward:.0f}" for forward, backward in (ours, peer)]
    return f"| {name} | {' | '.join(cells)} | {sum(ours) / sum(peer):.2f} |"


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}")
    print(f"Milliseconds forward / backward for {FULL.shape} in float32\n")
    print(f"| Mask | flexattn | SDPA | Time over SDPA's |\n{'|---' * 4}|")
    for name, case in CASES.items():
        print(compare(name, case), flush=True)


if __name__ == "__main__":
    main()
