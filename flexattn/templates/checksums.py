"""Finds, without waiting, that a tensor on a GPU has changed although its version has not."""

import torch
import triton
import triton.language as tl

from flexattn.runtime import plans
from flexattn.runtime.environment import Environment
from flexattn.runtime.launcher import Template
from flexattn.runtime.steps import Steps
from flexattn.sparsity.states import count_blocks, without_repeats

_CHUNK = tl.constexpr(4096)
_AS_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int32}


@triton.jit
def sum_chunks(elements, sums, count, COMPARES: tl.constexpr):  # type: ignore[no-untyped-def]
    first, steps = tl.program_id(0).to(tl.int64) * _CHUNK, tl.arange(0, _CHUNK)
    if first + _CHUNK <= count:  # without a mask, the loads are wide
        values = tl.load(elements + first + steps)
    else:
        values = tl.load(elements + first + steps, mask=steps < count - first, other=0)
    mixed = (values.to(tl.uint32) ^ steps.to(tl.uint32) * 0x3C6EF35F) * 0x2C1B3C6D
    total = tl.sum((mixed ^ (mixed >> 15)) * (2 * steps + 1).to(tl.uint32), 0).to(tl.int32)
    if COMPARES:
        tl.device_assert(
            total == tl.load(sums + tl.program_id(0)),
            "flexattn: a tensor of a block mask or of its mod was written behind PyTorch's back, as through .data "
            "or by a kernel; call torch.autograd.graph.increment_version on it after such a write",
        )
    else:
        tl.store(sums + tl.program_id(0), total)


_SUM = Template(sum_chunks, aligned=("elements",), asserts=True)


def take(tensor: torch.Tensor, environment: Environment) -> torch.Tensor:
    return plans.run(_plan, None, environment, (without_repeats(tensor), None))


def compare(tensor: torch.Tensor, sums: torch.Tensor, environment: Environment) -> None:
    """Trips a device assertion unless `take` would give the same again."""
    plans.run(_plan, None, environment, (without_repeats(tensor), sums))


def _plan(
    steps: Steps, _: None, environment: Environment, tensor: torch.Tensor, sums: torch.Tensor | None
) -> torch.Tensor:
    elements, compares = tensor.flatten().view(_AS_INTEGERS[tensor.element_size()]), sums is not None
    count = elements.shape[0]
    if sums is None:
        sums = steps.new((count_blocks(count, _CHUNK.value),), torch.int32)
    _SUM.launch(
        steps, sums.shape[0], None, {"num_warps": 4}, elements=elements, sums=sums, count=count, COMPARES=compares
    )
    return sums
