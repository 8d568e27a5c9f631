"""Repeatable gradients of captured tensors. They are summed as int64, where the order of additions does not matter.

A mod's derivative can have any size, so the pass for dq runs first and measures: it finds the largest sum of magnitudes
that any query adds to each tensor. The unit is chosen so that this, from every query, would come to 2**61.
"""

from collections.abc import Mapping

import torch

from flexattn.compiler.binding import CallMods
from flexattn.runtime.launcher import new_buffer


def new_buffers(gradients: Mapping[int, torch.Tensor]) -> dict[str, Mapping[int, torch.Tensor]]:
    return {
        "gradient": {
            slot: new_buffer(total.shape, torch.int64, total.device).zero_() for slot, total in gradients.items()
        },
        "largest": {slot: buffer.new_zeros(1, dtype=torch.int32) for slot, buffer in gradients.items()},  # float bits
        "unit": {slot: buffer.new_empty(1) for slot, buffer in gradients.items()},  # what 1.0 is in the sum
    }


def choose_units(mods: CallMods, queries: int) -> None:
    for slot, largest in mods.buffers.get("largest", {}).items():
        mods.buffers["unit"][slot].copy_((2.0**61 / largest.view(torch.float32).double() / queries).clamp(max=2.0**120))


def convert(mods: CallMods, gradients: Mapping[int, torch.Tensor]) -> None:
    """If any summand was not finite, the unit is 0 and no element comes out finite."""
    for slot, unit in mods.buffers.get("unit", {}).items():
        gradients[slot].copy_(mods.buffers["gradient"][slot]).div_(unit[0])
