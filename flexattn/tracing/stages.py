"""The stage on which a body of the higher-order op runs its mods, and then attends, weighs or builds a mask.

Dynamo traces the body on `markers.Marking` instead, and the subgraph is later played back on this stage.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.errors import ModError
from flexattn.runtime import collectives, ops
from flexattn.runtime.calls import Request, attend, make_call
from flexattn.runtime.execution import accumulation_dtype
from flexattn.runtime.options import SHARDED
from flexattn.runtime.spec import Operands, Spec, nested_layout
from flexattn.sparsity import agreement
from flexattn.sparsity.agreement import Masking
from flexattn.sparsity.builds import Builds
from flexattn.tracing import fingerprints
from flexattn.tracing.program import Mods
from flexattn.tracing.recorder import Recorder
from flexattn.tracing.user_mods import Parameters, run_mask_mod, run_score_mod
from flexattn.tracing.value import Value

Tensor = torch.Tensor


class Recording:
    """Enter it before running a mod."""

    def __init__(self, anchor: Tensor, builds: Builds | None = None, fixes_floats: bool = False) -> None:
        self.recorder = Recorder(anchor.device, accumulation_dtype(anchor.dtype), fixes_floats)
        self._while_recording = contextlib.ExitStack()
        self.builds = builds  # what the mask keeps between eager calls
        self.scale: float | None = None  # None saves the kernels a multiplication
        self.groups: Sequence[str] | None = None  # the process groups that share the call, if its indices are global

    def __enter__(self) -> "Recording":
        if torch_private.saved_tensor_hooks() is not None:
            # A custom backward is recorded at once, and unpacking what it saved would set off a checkpoint's replay.
            self._while_recording.enter_context(torch.autograd.graph.saved_tensors_hooks(_set_aside, lambda x: x))
        self._while_recording.enter_context(self.recorder.watching())
        return self

    def __exit__(self, *_: object) -> None:
        self._while_recording.close()

    def parameter(self, position: int) -> Tensor:
        return self.recorder.parameter(position)

    def scaled_score(self, scale: Any) -> Tensor:
        if self.recorder.fixes_floats and isinstance(scale, (torch.SymFloat, torch.SymInt)):
            scale = float(scale)
        if is_folded(scale):
            self.scale = float(scale)
            return self.parameter(0)
        return self.parameter(0) * scale

    def attend(self, *arguments: Any) -> Sequence[Tensor]:
        return attend(*self.call(*arguments))

    def attend_across(self, groups: str, *arguments: Any) -> Sequence[Tensor]:
        """One rank's part of a call. The named process groups add up the captures' gradients."""
        self.groups = groups.split()
        spec, operands = self.call(*arguments)
        return attend(spec._replace(options=f"{spec.options} {SHARDED}".strip()), operands)

    def weigh(self, heads: Tensor, rows: Tensor, *arguments: Any) -> Tensor:
        return ops.attention_weights(*self.call(*arguments, needs_blocks=False), heads, rows)

    def call(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Sequence[Tensor],
        score: Tensor,
        visible: Tensor | None,
        block_size: Sequence[int],
        bottom_right: bool,
        open_dimensions: Sequence[bool],
        built_from: str,
        built_ints: Sequence[int],
        options: str,
        *layout: Any,
        needs_blocks: bool = True,
    ) -> tuple[Spec, Operands]:
        """Of a marker's arguments."""
        mods, (key_counts, offsets, extras) = self.finish(score, visible), nested_layout(*layout)
        masking = Masking(mask, block_size, bottom_right, open_dimensions, (built_from, built_ints), key_counts)
        request = Request(masking, visible is not None, options, offsets, extras)
        return make_call(request, mods, self.scale, (query, key, value), self.builds, needs_blocks)

    def classify(
        self, visible: Tensor, states: Tensor | None, built_from: str, built_ints: Any, *settings: Any
    ) -> Tensor:
        mods, device = self.finish_mask(visible), self.recorder.device
        return agreement.own_states(mods, device, self.builds, states, (built_from, built_ints), *settings)

    def finish_mask(self, visible: Tensor) -> Mods:
        self.groups = ()  # a mask is built for the whole call, so its mod may read DTensors
        return self.finish(None, visible)

    def finish(self, score: Tensor | None, visible: Tensor | None) -> Mods:
        mods, device = self.recorder.finish(score, visible), self.recorder.device
        self._while_recording.close()
        if self.groups is not None:
            mods = dataclasses.replace(mods, captures=[collectives.shared_by(self.groups, t) for t in mods.captures])
        elif any(collectives.is_dtensor(capture) for capture in mods.captures):
            raise ModError("a mod reads a DTensor, but the query is none; make it one, or read the tensor's to_local()")
        if all(capture.device == device for capture in mods.captures):
            return mods
        return dataclasses.replace(mods, captures=[_brought_to(device, capture) for capture in mods.captures])


def is_folded(scale: Any) -> bool:
    """The kernels fold a positive number into their exponentials. Any other scale becomes part of the mod."""
    return isinstance(scale, (int, float)) and 0 < scale < torch.inf


def score_and_visible(
    score: Tensor, parameter: Parameters, score_mod: Any, mask_mod: Any
) -> tuple[Tensor, Tensor | None]:
    if score_mod is not None:
        score = run_score_mod(score_mod, score, parameter)
    return score, None if mask_mod is None else run_mask_mod(mask_mod, parameter)


def traced_mods(
    query: Tensor, score_mod: Any, mask_mod: Any, scale: Any, is_direct: bool = False
) -> tuple[Mods, float | None]:
    """For an eager call: its mods, and the scale that the kernels are to apply."""
    if is_folded(scale):
        return fingerprints.traced(_trace_mods, query, (score_mod, mask_mod, None), is_direct), float(scale)
    return fingerprints.traced(_trace_mods, query, (score_mod, mask_mod, scale), is_direct), None


def _trace_mods(query: Tensor, score_mod: Any, mask_mod: Any, factor: Any) -> tuple[Mods, bool]:
    with Recording(query) as stage:
        score = stage.parameter(0) if factor is None else stage.parameter(0) * factor
        return stage.finish(
            *score_and_visible(score, stage.parameter, score_mod, mask_mod)
        ), not stage.recorder.ran_operators


def traced_mask(anchor: Tensor, mask_mod: Any) -> Mods:
    return fingerprints.traced(_trace_mask, anchor, (mask_mod,))


def _trace_mask(anchor: Tensor, mask_mod: Any) -> tuple[Mods, bool]:
    with Recording(anchor) as stage:
        return stage.finish_mask(run_mask_mod(mask_mod, stage.parameter)), not stage.recorder.ran_operators


def _set_aside(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Value) else tensor.detach()  # or a saved output would keep itself alive


def _brought_to(device: torch.device, capture: Tensor) -> Tensor:
    """PyTorch lets a 0-d CPU tensor mix with tensors on any device."""
    if capture.device == device:
        return capture
    if capture.ndim or not capture.is_cpu:
        raise ModError(
            f"a mod reads a tensor of shape {tuple(capture.shape)} on {capture.device}, but runs on {device}; "
            "move the tensor there"
        )
    return torch.ones((), dtype=capture.dtype, device=device) * capture  # unlike a copy, a CUDA graph can hold this
