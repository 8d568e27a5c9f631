"""A `mask_mod` as data, for masks that are saved, flattened or moved."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from flexattn.tracing.program import Mods
from flexattn.tracing.recorder import Recorder
from flexattn.tracing.replay import LiftedReplay, Replay
from flexattn.tracing.user_mods import run_mask_mod
from flexattn.tracing.validation import checked_program


class StoredMod:
    """A `mask_mod` that runs a program. It can be called, wrapped and traced like the function it was made from."""

    def __init__(self, mods: Mods) -> None:
        self.mods = mods
        self.program = checked_program(mods.program)
        self.order = self.program.steps_behind([self.program.mask])

    def __call__(self, b: torch.Tensor, h: torch.Tensor, q_idx: torch.Tensor, kv_idx: torch.Tensor) -> torch.Tensor:
        dtype, mods = self.program.index_dtype, self.mods
        indices = [index if index.dtype == dtype else index.to(dtype) for index in (b, h, q_idx, kv_idx)]
        inputs: dict[str, Any] = {"a": (None, *indices), "i": mods.ints, "f": mods.floats}
        if torch.get_default_dtype() == self.program.default_dtype:
            replay = Replay(self.program, inputs, self._read)
        else:
            inputs["i"] = [b.new_full((), number, dtype=torch.int64) for number in mods.ints]
            inputs["f"] = [b.new_full((), number, dtype=torch.float64) for number in mods.floats]
            replay = LiftedReplay(self.program, inputs, self._read, clamp_passes=True)
        replay.run(self.order)
        return replay.value(self.program.mask)

    def _read(self, slot: int, entries: tuple[Any, ...]) -> torch.Tensor:
        return self.mods.captures[slot][entries] if entries else self.mods.captures[slot]


def trace_mask_mod(mask_mod: Callable[..., Any], device: torch.device) -> Mods:
    if isinstance(mask_mod, StoredMod):
        return mask_mod.mods
    with torch.no_grad(), (recorder := Recorder(device, torch.float32)).watching():
        mods = recorder.finish(None, run_mask_mod(mask_mod, recorder.parameter))
    return dataclasses.replace(mods, origins=())
