"""Prints the tables of vision and science shapes: `python -m benchmarks.vision`. It needs a GPU."""

import argparse
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.attention import flex_attention as torch_flex

import flexattn
from benchmarks.cases import Case, causal
from benchmarks.harness import (
    check_all,
    check_last_head,
    configure,
    describe_machine,
    in_parallel,
    inputs_of,
    median_times,
)

Tensor = torch.Tensor
Shape = tuple[int, int, int, int]
Action = Callable[[], Sequence[Tensor]]

#: By the inputs' dtype. A bias's gradient is a sum of terms that mostly cancel, so its error is larger than dq's.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float32: 1e-5}

SDPA, FLEX, UNBIASED = "SDPA", "PyTorch's flex", "flexattn, no bias"


class Task(NamedTuple):
    case: Case
    peer: str
    tables: Sequence[Tensor] = ()  # they are learned
    bias: Callable[..., Tensor] | None = None  # of b, h, q and kv, and then the tables
    dense: Callable[..., Tensor] | None = None  # of the tables: the same as SDPA's mask, whose making counts


def float32(device: str, shape: Shape = (4, 16, 2048, 64)) -> Task:
    return Task(Case(shape, causal, dtype=torch.float32), SDPA)


def windows(device: str, shape: Shape = (8192, 4, 49, 32)) -> Task:
    side = math.isqrt(shape[2])
    rows, columns = (x[:, None] - x + side - 1 for x in torch.unravel_index(torch.arange(side**2), (side, side)))
    index, table = (rows * (2 * side - 1) + columns).to(device), torch.randn((2 * side - 1) ** 2, shape[1])
    return Task(Case(shape), SDPA, [table], lambda b, h, q, kv, t: t[index[q, kv], h], lambda t: _rows(t, index[None]))


def graphs(device: str, shape: Shape = (64, 32, 256, 24)) -> Task:
    batch, heads, size, _ = shape
    nodes = torch.randint(size // 4, size + 1, (batch,), device=device)
    distance = torch.randint(20, (batch, size, size), device=device)
    is_padding = torch.arange(size, device=device) >= nodes[:, None, None, None]
    case = Case(shape, lambda b, h, q, kv: kv < nodes[b], mask_reads_batch=True)
    dense = lambda t: _rows(t, distance).masked_fill(is_padding, -math.inf)
    return Task(case, SDPA, [torch.randn(20, heads)], lambda b, h, q, kv, t: t[distance[b, q, kv], h], dense)


def _rows(table: Tensor, index: Tensor) -> Tensor:
    """(B, H, L, L), by an embedding, whose backward is quicker than that of indexing."""
    return torch.nn.functional.embedding(index, table).permute(0, 3, 1, 2).contiguous()


def triangles(device: str, shape: Shape = (384, 4, 384, 32)) -> Task:
    pair = torch.randn(shape[1], shape[2], shape[2]).bfloat16()
    return Task(Case(shape), FLEX, [pair], lambda b, h, q, kv, t: t[h, q, kv])


def image_encoder(device: str, shape: Shape = (4, 12, 4096, 64)) -> Task:
    side = math.isqrt(shape[2])
    bias = lambda b, h, q, kv, by_row, by_column: by_row[b, h, q, kv // side] + by_column[b, h, q, kv % side]
    dense = lambda by_row, by_column: (by_row[..., None] + by_column[..., None, :]).flatten(-2)
    return Task(Case(shape), SDPA, [torch.randn(*shape[:3], side).bfloat16() for _ in range(2)], bias, dense)


def forget_gates(device: str, shape: Shape = (1, 16, 8192, 128)) -> Task:
    gates = torch.nn.functional.logsigmoid(torch.randn(shape[:3]) + 5).cumsum(2)
    return Task(Case(shape, causal), UNBIASED, [gates], lambda b, h, q, kv, g: g[b, h, q] - g[b, h, kv])


TASKS = {task.__name__: task for task in (float32, windows, graphs, triangles, image_encoder, forget_gates)}

#: The grid, the window and the tile, for a forward with 24 heads of 128
NEIGHBOURHOODS = {"image": ((256, 256), (80, 80), (16, 8)), "video": ((30, 48, 80), (18, 24, 24), (2, 8, 8))}


def score_mod_of(task: Task, tables: Sequence[Tensor], first_head: int = 0) -> Any:
    return task.bias and (lambda s, b, h, q, kv: s + task.bias(b, h + first_head, q, kv, *tables))


def truth(task: Task, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> list[Tensor]:
    """The output and every gradient in float64, a head at a time. No task's mask depends on the head."""
    leaves, outs = [tensor.detach().double().requires_grad_() for tensor in (*inputs[:3], *tables)], []
    for head in range(task.case.shape[1]):
        mods = {"score_mod": score_mod_of(task, leaves[3:], head), "mask_mod": task.case.mask_mod}
        outs.append(flexattn.reference.flex_attention(*(x[:, head : head + 1] for x in leaves[:3]), **mods))
        outs[-1].backward(inputs[3][:, head : head + 1].double())
    return [torch.cat(outs, 1).detach(), *(leaf.grad for leaf in leaves)]


def make_step(task: Task, contender: str, inputs: Sequence[Tensor], tables: Sequence[Tensor]) -> Action:
    """A forward and a backward, which returns what `truth` does."""
    (batch, _, length, _), qkv, mask_mod = task.case.shape, inputs[:3], task.case.mask_mod
    batch, tables = batch if task.case.mask_reads_batch else None, () if contender == UNBIASED else tables
    mask = mask_mod and flexattn.create_block_mask(mask_mod, batch, None, length, length, qkv[0].device).frozen()
    score_mod = score_mod_of(task, tables) if tables else None
    compiled = torch.compile(torch_flex.flex_attention, dynamic=False, fullgraph=True)

    def sdpa() -> Tensor:
        dense = task.dense and task.dense(*tables).to(task.case.dtype)
        return torch.nn.functional.scaled_dot_product_attention(*qkv, dense, is_causal=mask_mod is causal)

    def step() -> Sequence[Tensor]:
        attention = compiled if contender == FLEX else flexattn.flex_attention
        out = sdpa() if contender == SDPA else attention(*qkv, score_mod, mask)
        return [out.detach(), *torch.autograd.grad(out, [*qkv, *tables], inputs[3])]

    return step


def checked_steps(task: Task, device: str) -> list[Action]:
    """Ours and the peer's."""
    inputs, tables = inputs_of(task.case, device), [table.to(device).requires_grad_() for table in task.tables]
    exact, steps = truth(task, inputs, tables), []
    for contender in ("flexattn", task.peer):
        steps.append(make_step(task, contender, inputs, tables))
        wanted = truth(task._replace(bias=None), inputs, ()) if contender == UNBIASED else exact
        check_all(contender, steps[-1](), wanted, TOLERANCES[task.case.dtype])
    return steps


def checked_forward(sizes: Sequence[Sequence[int]], device: str, heads: int = 24, dim: int = 128) -> Action:
    """Of a neighbourhood in tile order, once the last rows of the last head have proved right."""
    mask_mod, length, rows = flexattn.masks.neighbourhood(*sizes), math.prod(sizes[0]), 128
    q, k, v = (torch.randn(1, heads, length, dim, device=device, dtype=torch.bfloat16) for _ in range(3))
    mask = flexattn.create_block_mask(mask_mod, None, None, length, length, device)
    forward = lambda: [flexattn.flex_attention(q, k, v, block_mask=mask)]
    last = q[:, -1:, -rows:], k[:, -1:], v[:, -1:]
    exact = flexattn.reference.flex_attention(*last, mask_mod=mask_mod, align="bottom_right")
    check_last_head("flexattn", [forward()[0][:, :, -rows:]], [exact])
    return forward


def make_actions(name: str) -> list[Action]:
    configure()
    torch.manual_seed(0)
    return (
        checked_steps(TASKS[name]("cuda"), "cuda") if name in TASKS else [checked_forward(NEIGHBOURHOODS[name], "cuda")]
    )


def warm_caches(name: str) -> None:
    make_actions(name)
    torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=[*TASKS, *NEIGHBOURHOODS], default=[*TASKS, *NEIGHBOURHOODS])
    names = parser.parse_args().cases
    in_parallel(warm_caches, [(name,) for name in names])
    print(f"{describe_machine()}\n\n| Case | flexattn, ms | Peer | Its ms | Time over the peer's |\n{'|---' * 5}|")
    for name in names:
        ours, *theirs = median_times(make_actions(name))
        cells = f"{TASKS[name]('cpu').peer} | {theirs[0]:.2f} | {ours / theirs[0]:.2f}" if theirs else "| |"
        print(f"| {name} | {ours:.2f} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
