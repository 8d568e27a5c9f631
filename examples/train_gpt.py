"""Trains a small GPT on packed documents, and then generates through a paged cache with the same mods.

The model's only sense of position is a learned relative bias. It reads Python's own help topics, a byte at a time, with
each paragraph as a document. It needs tqdm: `pip install '.[examples]'`.
"""

import argparse
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from tqdm import tqdm

import flexattn
from flexattn import masks, mods

START = 256  # the token before each document; the others are bytes
REACH = 128  # the bias tells distances apart up to here
PAGE = 16

#: (query, key, value, score_mod=...) -> output
Attend = Callable[..., Tensor]


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_dim: int
    batch: int
    length: int


SIZES = {"cpu": Size(2, 4, 32, 2, 512), "cuda": Size(6, 8, 64, 8, 4096)}


class Layer(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.heads = size.heads * size.head_dim, size.heads
        self.to_qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.from_heads = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        steepness = 2 * 0.5 ** torch.arange(size.heads)  # each head starts out looking twice as far as the last
        self.bias = nn.Parameter(-steepness[:, None] * torch.arange(-REACH, REACH + 1).abs())

    def forward(self, x: Tensor, attend: Attend) -> Tensor:
        q, k, v = self.to_qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        out = attend(q, k, v, score_mod=mods.relative_bias(self.bias))
        x = x + self.from_heads(out.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, size: Size) -> None:
        super().__init__()
        width, self.size = size.heads * size.head_dim, size
        self.embed = nn.Embedding(START + 1, width)
        self.layers = nn.ModuleList(Layer(size) for _ in range(size.layers))
        self.predict = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, START + 1))

    def forward(self, tokens: Tensor, attends: Sequence[Attend]) -> Tensor:
        """Training and generation differ only in how each layer attends."""
        x = self.embed(tokens)
        for layer, attend in zip(self.layers, attends, strict=True):
            x = layer(x, attend)
        return self.predict(x)


def batches(size: Size, device: str) -> Iterator[Tensor]:
    """(batch, length + 1) tokens: documents end to end, with no padding."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for text in topics.values() for part in text.split("\n\n"))
    stream = torch.tensor([token for text in paragraphs if len(text) > 80 for token in (START, *text.encode())])
    rows, generator = stream.unfold(0, size.length + 1, 1), torch.Generator().manual_seed(0)
    while True:
        yield rows[torch.randint(len(rows), (size.batch,), generator=generator)].to(device)


def loss_of(model: GPT, rows: Tensor, library: Any = flexattn) -> Tensor:
    """`library` may be `torch.nn.attention.flex_attention`, which has the same two functions."""
    tokens, (batch, length) = rows[:, :-1], rows[:, 1:].shape
    visible = flexattn.and_masks(masks.causal, masks.documents((tokens == START).cumsum(1)))
    mask = library.create_block_mask(visible, batch, None, length, length, rows.device)  # once, for all layers
    with torch.autocast(rows.device.type, torch.bfloat16, enabled=rows.is_cuda):
        logits = model(tokens, [functools.partial(library.flex_attention, block_mask=mask)] * len(model.layers))
    return nn.functional.cross_entropy(logits.flatten(0, 1).float(), rows[:, 1:].flatten())


def train(model: GPT, steps: int, device: str, library: Any = flexattn) -> tuple[list[float], list[float]]:
    """Each step's loss, and its seconds."""
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0)
    highest = 1 / model.embed.embedding_dim / 2
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, highest, total_steps=steps)
    forward = torch.compile(loss_of, fullgraph=True) if device == "cuda" else loss_of
    data, losses, seconds = batches(model.size, device), [], []
    for _ in (progress := tqdm(range(steps), "training", unit="step")):
        rows, start = next(data), time.perf_counter()
        loss = forward(model, rows, library)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        losses.append(loss.item())  # which waits for the GPU
        seconds.append(time.perf_counter() - start)
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    return losses, seconds


class PagedCache:
    """Every layer's keys and values, in pages that are handed out as the sequences grow."""

    def __init__(self, model: GPT, sequences: int, room: int) -> None:
        size, weight, pages = model.size, model.embed.weight, -(-room // PAGE)
        dtype = torch.bfloat16 if weight.is_cuda else weight.dtype
        self.pages = weight.new_empty(size.layers, 2, sequences * pages, PAGE, size.heads, size.head_dim, dtype=dtype)
        self.free = list(range(sequences * pages))
        self.table = weight.new_zeros(sequences, pages, dtype=torch.int32)
        self.lengths = [0] * sequences

    def extend(self, counts: Sequence[int]) -> list[Attend]:
        """Makes room for so many more tokens of each sequence, which the model is then given end to end."""
        places = [(b, self.lengths[b] + n) for b, count in enumerate(counts) for n in range(count)]
        for b, position in places:
            if position % PAGE == 0:
                self.table[b, position // PAGE] = self.free.pop()
        self.lengths = [length + count for length, count in zip(self.lengths, counts, strict=True)]
        owners, positions = self.table.new_tensor(places).T
        slots = (self.table[owners, positions // PAGE], positions % PAGE)
        kv_lens, offsets = self.table.new_tensor(self.lengths), self.table.new_tensor([0, *counts]).cumsum(0)

        def attend(keys: Tensor, values: Tensor, q: Tensor, k: Tensor, v: Tensor, score_mod: Any) -> Tensor:
            q, keys[slots], values[slots] = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
            out = flexattn.flex_attention_paged(
                q, keys, values, self.table, kv_lens, cu_seqlens_q=offsets, score_mod=score_mod, mask_mod=masks.causal
            )
            return out.transpose(0, 1)[None]

        return [functools.partial(attend, keys, values) for keys, values in self.pages]


@torch.inference_mode()
def generate(model: GPT, prompts: Sequence[str], count: int, temperature: float = 0.5) -> list[list[int]]:
    """Each prompt's tokens and `count` more. A temperature of 0 takes the likeliest."""
    device, texts = model.embed.weight.device, [[START, *prompt.encode()] for prompt in prompts]
    cache = PagedCache(model, len(texts), max(map(len, texts)) + count)
    for _ in range(count):
        unseen = [text[length:] for text, length in zip(texts, cache.lengths, strict=True)]
        counts = [len(part) for part in unseen]
        tokens = torch.tensor([[token for part in unseen for token in part]], device=device)
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            logits = model(tokens, cache.extend(counts))[0, torch.tensor(counts).cumsum(0) - 1, :START].float()
        chosen = (logits / temperature).softmax(1).multinomial(1)[:, 0] if temperature else logits.argmax(1)
        texts = [[*text, token] for text, token in zip(texts, chosen.tolist(), strict=True)]
    return texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--prompt", nargs="+", default=["The ", "If the object", "A class definition"])
    arguments, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"
    if arguments.steps < 1:
        parser.error("--steps must be at least 1")
    torch.manual_seed(0)
    model = GPT(SIZES[device]).to(device)
    losses, seconds = train(model, arguments.steps, device)
    print(f"loss {losses[0]:.2f} -> {losses[-1]:.2f}, {1e3 * statistics.median(seconds):.1f} ms a step on {device}")
    for text in generate(model, arguments.prompt, 100):
        print(">", bytes(text[1:]).decode(errors="replace"))


if __name__ == "__main__":
    main()
