"""What a body of the higher-order op may do: ask for a mod's parameters, then attend, weigh or build a mask.

A body runs on one of two stages. `Recording` does the work. `Marking` is what Dynamo traces: it leaves marker
operators in a subgraph, which `higher_order_op` later plays back on a `Recording`.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from flexattn import collectives, ops, torch_private
from flexattn.classification import Grid
from flexattn.errors import ModError
from flexattn.execution import Call, accumulation_dtype, empty_in_order_of, empty_weights
from flexattn.inductor import lowering
from flexattn.inductor.cache import library_digest
from flexattn.options import PRESCALED
from flexattn.sparsity.states import PARTIAL
from flexattn.tracing.program import Mods
from flexattn.tracing.recorder import Recorder
from flexattn.tracing.value import Value, ValuesFirst

Tensor = torch.Tensor


class Recording:
    """Enter it before running a mod."""

    def __init__(self, anchor: Tensor, plans: dict[Any, Any] | None = None) -> None:
        self.recorder = Recorder(anchor.device, accumulation_dtype(anchor.dtype))
        self._while_recording = contextlib.ExitStack()
        self.plans = plans
        self.scale: float | None = None  # None saves the kernels a multiplication
        self.grid: Grid | None = None  # of the mask, if the call built it
        self.groups: Sequence[str] | None = None  # the process groups that share the call, if its indices are global

    def __enter__(self) -> "Recording":
        if torch.compiler.is_exporting():
            self._while_recording.enter_context(ValuesFirst())
        if torch_private.saved_tensor_hooks() is not None:
            # A custom backward is recorded at once, and unpacking what it saved would set off a checkpoint's replay.
            self._while_recording.enter_context(torch.autograd.graph.saved_tensors_hooks(_set_aside, lambda x: x))
        return self

    def __exit__(self, *_: object) -> None:
        self._while_recording.close()

    def parameter(self, position: int) -> Tensor:
        return self.recorder.parameter(position)

    def scaled_score(self, scale: Any) -> Tensor:
        """The kernels fold a positive number into their exponentials. Any other scale becomes part of the mod."""
        if isinstance(scale, (int, float)) and 0 < scale < torch.inf:
            self.scale = float(scale)
            return self.parameter(0)
        return self.parameter(0) * scale

    def attend(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        call = self.call(*arguments)
        if call.extras.page_table is not None:
            _refuse_gradients(call)
        return ops.attention(call)

    def attend_across(self, groups: str, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        """One rank's part of a call. The named process groups add up the captures' gradients."""
        self.groups = groups.split()
        return self.attend(*arguments)

    def weigh(self, heads: Tensor, rows: Tensor, *arguments: Any) -> Tensor:
        return ops.attention_weights(self.call(*arguments, needs_blocks=False), heads, rows)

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
        options: str,
        *layout: Any,
        needs_blocks: bool = True,
    ) -> Call:
        """With `visible` and no `mask`, the blocks are built here if needed. `layout` is as in `ops.LAYOUT`."""
        mods, plans = self._finish(score, visible), self.plans
        key_counts, offsets, extras = ops.pack_layout(*layout)
        if visible is not None and extras.page_table is None:
            reads = _indices_read(mods) if any(open_dimensions) else [False, False]
            varies = [is_open and read for is_open, read in zip(open_dimensions, reads, strict=True)]
            if any(varies) and not needs_blocks:
                mask = []
            elif needs_blocks and (not mask or any(varies)):
                built = mask[0].shape if mask else (1, 1)
                slices = [query.shape[axis] if varies[axis] else built[axis] if reads[axis] else 1 for axis in (0, 1)]
                built_for = () if offsets is None else (offsets.cu_seqlens_q, offsets.cu_seqlens_k)
                self.grid = Grid((*slices, query.shape[2], key.shape[2]), block_size, bottom_right, built_for)
                mask, plans = ops.blocks_for_call(mods, self.grid, query)
        scale = None if PRESCALED in options.split() else self.scale
        settings = (scale, block_size, bottom_right, options)
        return Call(query, key, value, mask, mods, *settings, key_counts, offsets, extras, plans)

    def classify(self, visible: Tensor, *settings: Any) -> Tensor:
        return block_states(self.finish_mask(visible), self.recorder.device, *settings)

    def finish_mask(self, visible: Tensor) -> Mods:
        self.groups = ()  # a mask is built for the whole call, so its mod may read DTensors
        return self._finish(None, visible)

    def _finish(self, score: Tensor | None, visible: Tensor | None) -> Mods:
        mods, device = self.recorder.finish(score, visible), self.recorder.device
        self._while_recording.close()
        if self.groups is not None:
            mods = dataclasses.replace(mods, captures=[collectives.shared_by(self.groups, t) for t in mods.captures])
        elif any(collectives.is_dtensor(capture) for capture in mods.captures):
            raise ModError("a mod reads a DTensor, but the query is none; make it one, or read the tensor's to_local()")
        if all(capture.device == device for capture in mods.captures):
            return mods
        return dataclasses.replace(mods, captures=[_brought_to(device, capture) for capture in mods.captures])


def block_states(
    mods: Mods,
    device: torch.device,
    shape: Sequence[int],
    block_size: Sequence[int],
    bottom_right: bool,
    open_dimensions: Sequence[bool],
    *offsets: Tensor | None,
) -> Tensor:
    reads = _indices_read(mods)
    stored = [size if read else 1 for size, read in zip(shape, reads, strict=False)]
    grid = ops.pack_grid([*stored, *shape[2:]], block_size, bottom_right, *offsets)
    if any(is_open and read for is_open, read in zip(open_dimensions, reads, strict=True)):
        states = grid.empty_states(device).fill_(PARTIAL)  # right for any b and h; each call will build its own
    else:
        states = ops.classify_blocks(mods, grid, device)
    return states.expand(*shape[:2], -1, -1)


def _refuse_gradients(call: Call) -> None:
    inputs = {"query": call.query, "key_cache": call.key, "value_cache": call.value, **call.extras._asdict()}
    named = [*inputs.items(), *(("a tensor that a mod reads", capture) for capture in call.mods.captures)]
    for name, tensor in named if torch.is_grad_enabled() else ():
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            raise ValueError(
                f"flex_attention_paged is for inference, but {name} requires a gradient; "
                "call it under torch.no_grad() or torch.inference_mode()"
            )


def _set_aside(tensor: Tensor) -> Tensor:
    return tensor if isinstance(tensor, Value) else tensor.detach()  # or a saved output would keep itself alive


def _indices_read(mods: Mods) -> list[bool]:
    """Whether the mask reads b, and whether h."""
    mask = lowering.outline(mods).mask
    return [mask is not None and name in mask.inputs for name in "bh"]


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


def _never_runs(*_: Any) -> NoReturn:
    raise RuntimeError("a marker of flexattn's was run outside its higher-order op")


def _marker(name: str, schema: str, fake: Any) -> Any:
    op = torch.library.custom_op(f"flexattn::mark_{name}", _never_runs, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(_never_runs)
    return getattr(torch.ops.flexattn, f"mark_{name}").default


def _fake_parameter(anchors: list[Tensor], position: int, environment: str) -> Tensor:
    return anchors[0].new_empty((), dtype=torch.int32 if position else accumulation_dtype(anchors[0].dtype))


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = [query.new_empty(query.shape[:3], dtype=accumulation_dtype(query.dtype)) for _ in range(2)]
    return empty_in_order_of(query, value.shape[3]), *rows


_MASK_SETTINGS = "int[] block_size, bool bottom_right, bool[] open_dimensions"
PARAMETER = _marker("parameter", "(Tensor[] anchors, int position, str environment) -> Tensor", _fake_parameter)
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor[] mask, Tensor score, Tensor? visible, "
    f"{_MASK_SETTINGS}, str options, {ops.LAYOUT}"
)
ATTEND = _marker("attend", f"({_CALL}) -> (Tensor, Tensor, Tensor)", _fake_attend)
ATTEND_ACROSS = _marker(
    "attend_across", f"(str groups, {_CALL}) -> (Tensor, Tensor, Tensor)", lambda groups, *args: _fake_attend(*args)
)
WEIGH = _marker(
    "weigh",
    f"(Tensor heads, Tensor rows, {_CALL}) -> Tensor",
    lambda heads, rows, query, key, *_: empty_weights(query, key, heads, rows),
)
CLASSIFY = _marker(
    "classify",
    f"(Tensor visible, SymInt[] shape, {_MASK_SETTINGS}, {ops.CU_SEQLENS}) -> Tensor",
    lambda visible, *args: ops.pack_grid(*args[:3], *args[4:]).empty_states(visible.device),
)


@torch.compiler.assume_constant_result
def _environment() -> str:
    """What shapes the compiled code, and is not otherwise in the graph that `torch.compile`'s caches are keyed on."""
    switches = [os.environ.get(name, "") for name in ("FLEXATTN_BACKEND", "FLEXATTN_DEBUG", "TRITON_INTERPRET")]
    return " ".join([library_digest(), *switches])


class Marking:
    def __init__(self, anchors: Sequence[Tensor]) -> None:
        # The score requires grad if an anchor does, or Dynamo would drop the backward of an `autograd.Function`.
        self.anchors = list(anchors)

    def parameter(self, position: int) -> Tensor:
        return PARAMETER(self.anchors, position, _environment())

    def scaled_score(self, scale: Any) -> Tensor:
        return self.parameter(0) * scale

    def attend(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, max_scores = ATTEND(*arguments)
        return out, lse, max_scores.detach()

    def attend_across(self, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
        out, lse, max_scores = ATTEND_ACROSS(*arguments)
        return out, lse, max_scores.detach()

    def weigh(self, *arguments: Any) -> Tensor:
        return WEIGH(*arguments).detach()

    def classify(self, *arguments: Any) -> Tensor:
        return CLASSIFY(*arguments)


#: What each marker that ends a body stands for
ENDINGS: dict[Any, Callable[..., Any]] = {
    ATTEND: Recording.attend,
    ATTEND_ACROSS: Recording.attend_across,
    WEIGH: Recording.weigh,
    CLASSIFY: Recording.classify,
}

Stage = Recording | Marking
