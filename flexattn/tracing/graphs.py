"""A program's FX graphs in core ATen: the mods, and the joint graph that holds `score_mod`'s backward."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.errors import ModError
from flexattn.tracing.decomposition import pure_graph
from flexattn.tracing.program import Program
from flexattn.tracing.replay import LiftedReplay, clamp_passes_gradient_at_bound, selected
from flexattn.tracing.validation import checked_program
from flexattn.tracing.worker import in_clean_thread

aten = torch.ops.aten

#: The graph's first inputs. The captures, the ints and the floats follow.
PARAMETERS = ("score", "b", "h", "q", "kv", "grad")


@torch.library.custom_op("flexattn::read", mutates_args=())
def read(capture: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    """`capture[indices]`, kept whole in a graph: ATen would take a 0-d index's value to the host."""
    return capture[tuple(indices)].clone()


@read.register_fake
def _(capture: torch.Tensor, indices: list[torch.Tensor]) -> torch.Tensor:
    return capture.new_empty(torch.broadcast_shapes((), *(index.shape for index in indices)))


@torch.library.custom_op("flexattn::within", mutates_args=())
def within(index: torch.Tensor, size: int) -> torch.Tensor:
    """The index, marked as one into a computed vector, so that it is checked as a read's is."""
    return index.clone()


within.register_fake(lambda index, size: torch.empty_like(index))


class _CheckedReplay(LiftedReplay):
    def pick(self, vector: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return selected(vector, within(index, len(vector)))


@dataclasses.dataclass(frozen=True)
class Graph:
    """`module` returns (score, mask, the score's gradient, [(indices, gradient) for each read that has one])."""

    module: torch.fx.GraphModule
    read_slots: tuple[int, ...]  # the capture that each of those reads is from


@functools.lru_cache(maxsize=256)
def capture(text: str, wide_ints: tuple[bool, ...], learnable: tuple[bool, ...] | None) -> Graph:
    """Trace a program. With `learnable`, which marks the captures that need a gradient, derive the backward too."""
    program = checked_program(text)
    try:
        return in_clean_thread(lambda: _capture(program, wide_ints, learnable))
    except RuntimeError as error:
        task = "trace the mods" if learnable is None else "differentiate score_mod"
        raise ModError(f"cannot {task}: {str(error).partition(chr(10))[0]}") from error


def _capture(program: Program, wide_ints: tuple[bool, ...], learnable: tuple[bool, ...] | None) -> Graph:
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), "gradients would silently be zero"
    slots: list[int] = []
    clamp_passes = clamp_passes_gradient_at_bound()

    def mods(
        score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, grad: Any, captures: Any, ints: Any, floats: Any
    ) -> Any:
        leaves: list[tuple[list[torch.Tensor], torch.Tensor]] = []

        def read_capture(slot: int, entries: tuple[Any, ...]) -> torch.Tensor:
            indices = _as_indices(entries)
            value: torch.Tensor = read(captures[slot], indices)
            if learnable and learnable[slot] and torch.is_grad_enabled():
                leaves.append((indices, value.requires_grad_()))
                slots.append(slot)
            return value

        score = score.detach().requires_grad_(learnable is not None)
        inputs = {"a": (score, b, h, q_idx, kv_idx), "i": ints, "f": floats, "w": captures}
        replay = _CheckedReplay(program, inputs, read_capture, clamp_passes)
        replay.run(program.steps_behind([program.score]))
        result = score if program.score is None else replay.value(program.score).to(score.dtype).reshape(())
        with torch.no_grad():
            replay.run(program.steps_behind([program.mask]))
            mask = None if program.mask is None else replay.value(program.mask).reshape(())
        if learnable is None:
            return result, mask, None, []
        wanted = [score, *(value for _, value in leaves)]
        if result.requires_grad:
            gradients = torch.autograd.grad(result, wanted, grad, materialize_grads=True)
        else:
            gradients = tuple(torch.zeros_like(value) for value in wanted)
        return result, mask, gradients[0], [(leaf[0], g) for leaf, g in zip(leaves, gradients[1:], strict=True)]

    dtypes = (program.score_dtype, *[program.index_dtype] * 4, program.score_dtype)
    examples = (
        *(torch.zeros((), dtype=dtype) for dtype in dtypes),
        [torch.zeros((1,) * ndim, dtype=dtype) for dtype, ndim in program.captures],
        [torch.zeros((), dtype=torch.int64 if wide else torch.int32) for wide in wide_ints],
        [torch.zeros((), dtype=torch.float64) for _ in range(program.floats)],
    )
    return Graph(pure_graph(mods, _decompositions(), examples), tuple(slots))


def _as_indices(entries: Sequence[Any]) -> list[torch.Tensor]:
    """Indices that broadcast to the shape of a read: that of its own indices, then one dimension for each slice."""
    spans = later = sum(isinstance(entry, slice) for entry in entries)
    indices = []
    for entry in entries:
        if isinstance(entry, slice):
            later -= 1
            indices.append(torch.arange(entry.start, entry.stop, entry.step, dtype=torch.int32).view(-1, *[1] * later))
        else:
            indices.append(entry.view(*entry.shape, *[1] * spans) if entry.ndim else entry)
    return indices


@functools.cache
def _decompositions() -> dict[Any, Any]:
    beyond_core = (
        "elu gelu leaky_relu hardtanh relu _softmax _log_softmax linalg_vector_norm logit_backward hypot copysign "
        "ldexp isinf fmax fmin addmm"
    )
    table = torch_private.decompositions(getattr(aten, name) for name in beyond_core.split())
    # These only move or fill elements, which lowering does directly.
    kept = (aten.select_backward, aten.slice_backward, aten.stack, aten.unbind, aten.split, aten.t, aten.transpose)
    return {op: rule for op, rule in table.items() if getattr(op, "overloadpacket", None) not in kept}
