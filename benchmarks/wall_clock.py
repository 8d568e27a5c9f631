"""Whole models and small calls, with the host's time: `python -m benchmarks.wall_clock`. It needs a GPU."""

import argparse
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.varlen import varlen_attn

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import (
    configure,
    describe_machine,
    inputs_of,
    offsets_of,
    random_bfloat16,
    results_of,
    shuffled_pages,
    times_in_a_row,
)
from benchmarks.kernels import make_attention
from flexattn.integrations.transformers import register

Tensor = torch.Tensor
Action = Callable[[], Sequence[Tensor]]

#: Two results in bfloat16, each with its own rounding. A model's have been through many layers.
AGREEMENT, MODELS_AGREEMENT = 1e-2, 5e-2
BLOCK = 128


class Race(NamedTuple):
    ours: Action
    peer: Action
    peer_name: str
    calls: int = 1  # in a row, for one measurement
    agreement: float = AGREEMENT


def llama(device: str, layers: int, width: int) -> Any:
    register()
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers, "vocab_size": 32000}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
    with torch.device(device):
        return transformers.LlamaForCausalLM(config).bfloat16()


def on_both(model: Any, action: Action) -> Race:
    def run(implementation: str) -> Sequence[Tensor]:
        model.config._attn_implementation = implementation
        return action()

    return Race(functools.partial(run, "flexattn"), functools.partial(run, "sdpa"), "SDPA", 1, MODELS_AGREEMENT)


def generation(device: str, layers: int = 16, width: int = 2048, prompt: int = 500, new: int = 32) -> Race:
    """The logits that are compared come before the first drawn token, after which the two may part."""
    model, ids = llama(device, layers, width).eval(), torch.randint(32000, (4, prompt), device=device)
    lengths = {"min_new_tokens": new, "max_new_tokens": new, "attention_mask": torch.ones_like(ids), "pad_token_id": 0}
    generate = functools.partial(model.generate, ids, **lengths, output_logits=True, return_dict_in_generate=True)
    return on_both(model, lambda: generate(do_sample=False).logits[:1])


def training(device: str, batch: int, length: int, layers: int = 16, width: int = 2048) -> Race:
    """A forward and a backward, without an optimiser."""
    model, ids = llama(device, layers, width).train(), torch.randint(32000, (batch, length), device=device)

    def step() -> Sequence[Tensor]:
        model.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        return [model.model.layers[0].self_attn.v_proj.weight.grad]

    return on_both(model, step)


def _lists(listed: Tensor) -> tuple[Tensor, Tensor]:
    order = listed.to(torch.uint8).argsort(dim=-1, descending=True, stable=True)
    return listed.sum(-1, dtype=torch.int32)[None, None], order.to(torch.int32).contiguous()[None, None]


def _two_layers(mask_class: Any, attend: Any, documents: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Causal within documents and within a window of blocks, whose lists come from each block's first and last id."""
    first, last = documents.view(-1, BLOCK)[:, 0], documents.view(-1, BLOCK)[:, -1]
    behind = torch.arange(len(first), device=q.device)[:, None] - torch.arange(len(first), device=q.device)
    mask_mod = lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (documents[q_idx] == documents[kv_idx])
    for window in (14, 7):
        some = (behind >= 0) & (behind < window) & (first[:, None] <= last)
        full = some & (behind > 0) & (last[:, None] == first)
        mask = mask_class.from_kv_blocks(*_lists(some & ~full), *_lists(full), BLOCK, mask_mod)
        q = attend(q, k, v, block_mask=mask)
    return q


def lists_by_hand(device: str, length: int = 49152) -> Race:
    inputs = inputs_of(Case((1, 6, length, 128)), device)
    documents = (torch.rand(length, device=device) < 1 / 900).cumsum(0)

    def contender(library: Any) -> Action:
        layers = functools.partial(_two_layers, library.BlockMask, library.flex_attention, documents)
        return functools.partial(results_of, torch.compile(layers, fullgraph=True, dynamic=False), inputs)

    return Race(contender(flexattn), contender(torch_flex), "PyTorch's flex", 10)


def small_heads(device: str, shape: tuple[int, int, int, int] = (12, 12, 1024, 64)) -> Race:
    inputs = inputs_of(case := Case(shape, causal), device)
    ours, peer = (
        make_attention(name, case, device) for name in ("flexattn", "cuDNN" if device == "cuda" else "SDPA flash")
    )
    return Race(functools.partial(results_of, ours, inputs), functools.partial(results_of, peer, inputs), "cuDNN", 20)


def packed(device: str, lengths: Sequence[int] = (700, 48, 1000, 300)) -> Race:
    offsets, longest = offsets_of(lengths, device), max(lengths)
    inputs = [random_bfloat16(device, sum(lengths), 8, 64).requires_grad_() for _ in range(4)]
    ours = lambda *qkv: flexattn.flex_attention_varlen(*qkv, offsets, offsets, mask_mod=causal)
    peer = lambda *qkv: varlen_attn(*qkv, offsets, offsets, longest, longest, window_size=(-1, 0))
    return Race(
        functools.partial(results_of, ours, inputs), functools.partial(results_of, peer, inputs), "varlen_attn", 20
    )


def paged_step(device: str, sequences: int = 8, length: int = 2048) -> Race:
    query = random_bfloat16(device, sequences, 32, 1, 128)
    caches = [random_bfloat16(device, sequences * length // 16, 16, 8, 128) for _ in range(2)]
    table, lengths = shuffled_pages(device, sequences, length, 16)
    key, value = (cache[table].flatten(1, 2).transpose(1, 2).contiguous() for cache in caches)
    ours = lambda: [flexattn.flex_attention_paged(query, *caches, table, lengths, enable_gqa=True)]
    peer = lambda: [torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True)]
    return Race(ours, peer, "SDPA, contiguous", 100)


RACES: dict[str, Callable[[str], Race]] = {
    "llama-generate": generation,
    "llama-train-2x1k": functools.partial(training, batch=2, length=1024),
    "llama-train-1x16k": functools.partial(training, batch=1, length=16384),
    "lists-by-hand": lists_by_hand,
    "causal-1k-d64": small_heads,
    "packed-2k": packed,
    "paged-step": paged_step,
}


def measure(race: Race, device: str, rounds: int = 7) -> list[float]:
    """Milliseconds for ours and for the peer, once their results have been found to agree."""
    for _ in range(2):
        for ours, theirs in zip(race.ours(), race.peer(), strict=True):
            if not (error := float((ours.float() - theirs.float()).norm() / theirs.float().norm())) < race.agreement:
                raise RuntimeError(f"flexattn and {race.peer_name} disagree: the relative difference is {error:.2e}")
    return times_in_a_row([race.ours, race.peer], race.calls, device, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(RACES), default=list(RACES))
    configure()
    print(f"{describe_machine()}\n\n| Case | flexattn, ms | Peer | Its ms | Time over the peer's |\n{'|---' * 5}|")
    for name in parser.parse_args().cases:
        torch.manual_seed(0)
        ours, peer = measure(race := RACES[name]("cuda"), "cuda")
        print(f"| {name} | {ours:.3f} | {race.peer_name} | {peer:.3f} | {ours / peer:.2f} |", flush=True)


if __name__ == "__main__":
    main()
