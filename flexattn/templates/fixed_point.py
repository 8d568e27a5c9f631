"""Repeatable gradients of captured tensors. They are summed as int64, where the order of additions does not matter.

A mod's derivative can have any size, so the pass for dq runs first and measures: it finds the largest sum of magnitudes
that any query adds to each tensor. The unit is chosen so that this, from every query, would come to 2**61.
"""

from collections.abc import Mapping

import torch

from flexattn.compiler.binding import CallMods
from flexattn.runtime.steps import Steps


def new_buffers(steps: Steps, gradients: Mapping[int, torch.Tensor]) -> dict[str, Mapping[int, torch.Tensor]]:
    return {
        "gradient": {slot: steps.zeros(total.shape, torch.int64) for slot, total in gradients.items()},
        "largest": {slot: steps.zeros((1,), torch.int32) for slot in gradients},  # float bits
        "unit": {slot: steps.new((1,), torch.float32) for slot in gradients},  # what 1.0 is in the sum
    }


def choose_units(steps: Steps, buffers: Mapping[str, Mapping[int, torch.Tensor]], queries: int) -> None:
    for slot, largest in buffers.get("largest", {}).items():
        steps.do(_choose_unit, buffers["unit"][slot], largest, queries)


def _choose_unit(unit: torch.Tensor, largest: torch.Tensor, queries: int) -> None:
    unit.copy_((2.0**61 / largest.view(torch.float32).double() / queries).clamp(max=2.0**120))


def convert(steps: Steps, mods: CallMods, gradients: Mapping[int, torch.Tensor]) -> None:
    for slot, unit in mods.buffers.get("unit", {}).items():
        steps.do(_convert, gradients[slot], mods.buffers["gradient"][slot], unit)


def _convert(gradient: torch.Tensor, total: torch.Tensor, unit: torch.Tensor) -> None:
    """If any summand was not finite, the unit is 0 and no element comes out finite."""
    gradient.copy_(total).div_(unit[0])
