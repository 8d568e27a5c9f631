"""A `mask_mod` as data, for masks that are saved, flattened or moved."""

from collections.abc import Callable
from typing import Any

import torch

from flexattn.tracing.program import Mods, parse
from flexattn.tracing.recorder import Recorder
from flexattn.tracing.replay import Replay
from flexattn.tracing.user_mods import run_mask_mod


class StoredMod:
    """A `mask_mod` that runs a program. It can be called, wrapped and traced like the function it was made from."""

    def __init__(self, mods: Mods) -> None:
        self.mods = mods
        self.program = parse(mods.program)
        self.order = self.program.steps_behind([self.program.mask])

    def __call__(self, b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, Any] = {"a": (None, b, h, q_idx, kv_idx), "i": self.mods.ints, "f": self.mods.floats}
        replay = Replay(self.program, inputs, self._read)
        replay.run(self.order)
        return replay.value(self.program.mask)

    def _read(self, slot: int, entries: tuple[Any, ...]) -> torch.Tensor:
        return self.mods.captures[slot][entries] if entries else self.mods.captures[slot]


def trace_mask_mod(mask_mod: Callable[..., Any], device: torch.device) -> Mods:
    if isinstance(mask_mod, StoredMod):
        return mask_mod.mods
    with torch.no_grad():
        recorder = Recorder(device, torch.float32)
        return recorder.finish(None, run_mask_mod(mask_mod, recorder.parameter))
