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

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.cache import library_digest
from flexattn.errors import ModError
from flexattn.runtime import collectives, ops, tangents
from flexattn.runtime.execution import Call, accumulation_dtype, empty_in_order_of, empty_weights
from flexattn.runtime.options import BUILT, PRESCALED
from flexattn.sparsity.builds import GIVEN, Builds, Origin, Plans, origin_of, still_holds, within_trace
from flexattn.sparsity.classification import Grid
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.states import PARTIAL
from flexattn.tracing.program import Mods
from flexattn.tracing.recorder import Recorder
from flexattn.tracing.value import Value, ValuesFirst

Tensor = torch.Tensor


class Recording:
    """Enter it before running a mod."""

    def __init__(self, anchor: Tensor, plans: Plans | None = None, builds: Builds | None = None) -> None:
        self.recorder = Recorder(anchor.device, accumulation_dtype(anchor.dtype))
        self._while_recording = contextlib.ExitStack()
        self.plans, self.builds = plans, builds  # what the mask keeps between eager calls
        self.scale: float | None = None  # None saves the kernels a multiplication
        self.grid: Grid | None = None  # of the mask, if the call built it
        self.groups: Sequence[str] | None = None  # the process groups that share the call, if its indices are global

    def __enter__(self) -> "Recording":
        if torch.compiler.is_exporting():
            self._while_recording.enter_context(ValuesFirst())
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
        """The kernels fold a positive number into their exponentials. Any other scale becomes part of the mod."""
        if isinstance(scale, (int, float)) and 0 < scale < torch.inf:
            self.scale = float(scale)
            return self.parameter(0)
        return self.parameter(0) * scale

    def attend(self, *arguments: Any) -> Sequence[Tensor]:
        call = self.call(*arguments)
        if call.extras.page_table is not None:
            _refuse_gradients(call)
        return ops.attention(call)

    def attend_across(self, groups: str, *arguments: Any) -> Sequence[Tensor]:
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
        built_from: str,
        built_ints: Sequence[int],
        options: str,
        *layout: Any,
        needs_blocks: bool = True,
    ) -> Call:
        """The blocks are built here if there are none, or if they may not hold. `layout` is as in `ops.LAYOUT`."""
        mods, plans = self._finish(score, visible), self.plans
        key_counts, offsets, extras = ops.pack_layout(*layout)
        tangents.refuse(query, key, value, mods.captures, extras)
        if visible is not None and extras.page_table is None:
            is_built = built_from != GIVEN[0] or not mask
            slices, fits = _slices_needed(mods, query, mask, open_dimensions, is_built, offsets)
            if not needs_blocks:
                mask = [] if is_built or not fits else mask
            elif not fits or (is_built and not still_holds((built_from, built_ints), mods)):
                built_for = () if offsets is None else (offsets.cu_seqlens_q, offsets.cu_seqlens_k)
                self.grid = Grid((*slices, query.shape[2], key.shape[2]), block_size, bottom_right, built_for)
                builds = self.builds or (within_trace(mask[0]) if mask else None)
                mask, plans = blocks_for_call(mods, self.grid, query, builds)
            options = f"{options} {BUILT}".lstrip() if is_built or not fits else options
        scale = None if PRESCALED in options.split() else self.scale
        settings = (scale, block_size, bottom_right, options)
        return Call(query, key, value, mask, mods, *settings, key_counts, offsets, extras, plans)

    def classify(
        self, visible: Tensor, states: Tensor | None, built_from: str, built_ints: Any, *settings: Any
    ) -> Tensor:
        mods, device = self.finish_mask(visible), self.recorder.device
        return block_states(mods, device, self.builds, states, (built_from, built_ints), *settings)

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


def _slices_needed(
    mods: Mods,
    query: Tensor,
    mask: Sequence[Tensor],
    open_dimensions: Sequence[bool],
    is_built: bool,
    offsets: Offsets | None,
) -> tuple[list[int], bool]:
    """The batch entries and heads that the mod tells apart in this call, and whether the mask has blocks for those."""
    if not is_built and not any(open_dimensions):
        return [], True
    reads = lowering.indices_read(mods)
    reads[0] &= offsets is None  # a packed batch is one entry
    slices = [size if read else 1 for size, read in zip(query.shape, reads, strict=False)]
    if len(mask) != (1 if offsets is None else 3):  # there are none, or the user's lists
        return slices, bool(mask)
    lacking = [
        is_open or bool(own != size) for is_open, own, size in zip(open_dimensions, mask[0].shape, slices, strict=False)
    ]
    return slices, not any(read and lacks for read, lacks in zip(reads, lacking, strict=True))


def blocks_for_call(mods: Mods, grid: Grid, query: Tensor, builds: Builds | None) -> tuple[list[Tensor], Plans]:
    return ops.blocks_for_call(mods, grid, query) if builds is None else builds.current(mods, grid, query.device)


def block_states(
    mods: Mods,
    device: torch.device,
    builds: Builds | None,
    earlier: Tensor | None,
    origin: Origin,
    shape: Sequence[int],
    block_size: Sequence[int],
    bottom_right: bool,
    open_dimensions: Sequence[bool],
    *offsets: Tensor | None,
) -> Tensor:
    """A mask's own states: the `earlier` ones, if their `origin` shows that they still hold."""
    reads = lowering.indices_read(mods)
    stored = [size if read else 1 for size, read in zip(shape, reads, strict=False)]
    grid = ops.pack_grid([*stored, *shape[2:]], block_size, bottom_right, *offsets)
    if earlier is not None and list(earlier.shape[:2]) == list(shape[:2]) and still_holds(origin, mods):
        return earlier
    if builds is None:
        builds = within_trace(torch.empty(0, device=device) if earlier is None else earlier)
    builds.origin = origin_of(mods)
    if any(is_open and read for is_open, read in zip(open_dimensions, reads, strict=True)):
        states = grid.empty_states(device).fill_(PARTIAL)  # right for any b and h; each call will build its own
    else:
        states = builds.current(mods, grid, device, is_first=earlier is None)[0][0]
    states = states.expand(*shape[:2], -1, -1)
    within_trace(states, builds)
    return states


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
    return anchors[0].new_empty((), dtype=torch.int64 if position else accumulation_dtype(anchors[0].dtype))


def _fake_attend(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = [query.new_empty(query.shape[:3], dtype=accumulation_dtype(query.dtype)) for _ in range(2)]
    return empty_in_order_of(query, value.shape[3]), *rows


_MASK_SETTINGS = "int[] block_size, bool bottom_right, bool[] open_dimensions"
_ORIGIN = "str built_from, SymInt[] built_ints"
PARAMETER = _marker("parameter", "(Tensor[] anchors, int position, str environment) -> Tensor", _fake_parameter)
_CALL = (
    "Tensor query, Tensor key, Tensor value, Tensor[] mask, Tensor score, Tensor? visible, "
    f"{_MASK_SETTINGS}, {_ORIGIN}, str options, {ops.LAYOUT}"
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
    f"(Tensor visible, Tensor? earlier, {_ORIGIN}, SymInt[] shape, {_MASK_SETTINGS}, {ops.CU_SEQLENS}) -> Tensor",
    lambda visible, *args: ops.pack_grid(*args[3:6], *args[7:]).empty_states(visible.device),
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

    def attend(self, *arguments: Any) -> Sequence[Tensor]:
        out, lse, max_scores = ATTEND(*arguments)
        return out, lse, max_scores.detach()

    def attend_across(self, *arguments: Any) -> Sequence[Tensor]:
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
