"""A program's FX graphs in core ATen: the mods, and the joint graph that holds `score_mod`'s derivatives."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.errors import ModError
from flexattn.tracing import vocabulary
from flexattn.tracing.decomposition import pure_graph
from flexattn.tracing.program import CUSTOM_GRADIENT, Program, Step
from flexattn.tracing.replay import LiftedReplay, clamp_passes_gradient_at_bound, selected
from flexattn.tracing.validation import checked_program
from flexattn.tracing.worker import in_clean_thread

aten = torch.ops.aten

#: The graph's first inputs. The captures, the ints and the floats follow.
PARAMETERS = ("score", "b", "h", "q", "kv", "grad")

#: The last inputs of a graph with tangents: the score's tangent, and the gradient of the result's tangent
TANGENT_PARAMETERS = ("score_tangent", "tangent_grad")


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

    def call(self, step: Step) -> Any:
        if vocabulary.short_name(step.function) == "hardsigmoid":  # PyTorch cannot differentiate its backward
            x = self.value(step.args[0] if step.args else step.kwargs["input"])
            return (torch.nn.functional.relu6(x.to(torch.promote_types(x.dtype, torch.float32)) + 3) / 6).to(x.dtype)
        return super().call(step)


@dataclasses.dataclass(frozen=True)
class Graph:
    """`module` returns (score, mask, the score's gradient, [(indices, gradient) for each read that has one]).

    With tangents, the result's tangent follows, and then the gradient of the score's tangent. The other gradients are
    then those that come back through both the result and its tangent.
    """

    module: torch.fx.GraphModule
    read_slots: tuple[int, ...]  # the capture that each of those reads is from


class _Leaf(NamedTuple):
    """A read of a capture that has a gradient or a tangent."""

    slot: int
    indices: list[torch.Tensor]
    value: torch.Tensor


@functools.lru_cache(maxsize=256)
def capture(
    text: str, wide_ints: tuple[bool, ...], learnable: tuple[bool, ...] | None, dual: tuple[bool, ...] | None = None
) -> Graph:
    """Trace a program. With `learnable`, which marks the captures that need a gradient, derive the backward too.

    With `dual`, which marks the captures that have a tangent, derive the tangent. Theirs follow the captures.
    """
    program = checked_program(text)
    if dual is not None and any(
        program.steps[n].function == CUSTOM_GRADIENT for n in program.steps_behind([program.score])
    ):
        raise NotImplementedError(
            "flexattn has no forward mode or second derivative through an autograd.Function in a score_mod; "
            "write it with PyTorch's operators, and `detach` where a gradient is to pass straight through"
        )
    try:
        return in_clean_thread(lambda: _capture(program, wide_ints, learnable, dual))
    except RuntimeError as error:
        task = "trace the mods" if learnable is None else "differentiate score_mod"
        task = task if dual is None else "derive score_mod's tangent or second derivative for flexattn"
        raise ModError(f"cannot {task}: {str(error).partition(chr(10))[0]}") from error


def with_tangents(captures: Sequence[Any], dual: Sequence[bool] | None) -> list[Any]:
    """Each tangent is as its capture is."""
    return [*captures, *(x for x, has_one in zip(captures, dual or (), strict=False) if has_one)]


def _capture(
    program: Program, wide_ints: tuple[bool, ...], learnable: tuple[bool, ...] | None, dual: tuple[bool, ...] | None
) -> Graph:
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled(), "gradients would silently be zero"
    slots: list[int] = []
    clamp_passes = clamp_passes_gradient_at_bound()

    def mods(
        score: Any,
        b: Any,
        h: Any,
        q_idx: Any,
        kv_idx: Any,
        grad: Any,
        captures: Any,
        ints: Any,
        floats: Any,
        *last: Any,
    ) -> Any:
        leaves: list[_Leaf] = []

        def read_capture(slot: int, entries: tuple[Any, ...]) -> torch.Tensor:
            indices = _as_indices(entries)
            value: torch.Tensor = read(captures[slot], indices)
            if any(marks and marks[slot] for marks in (learnable, dual)) and torch.is_grad_enabled():
                leaves.append(_Leaf(slot, indices, value.requires_grad_()))
            return value

        score = score.detach().requires_grad_(learnable is not None or dual is not None)
        inputs = {"a": (score, b, h, q_idx, kv_idx), "i": ints, "f": floats, "w": captures}
        replay = _CheckedReplay(program, inputs, read_capture, clamp_passes)
        replay.run(program.steps_behind([program.score]))
        result = score if program.score is None else replay.value(program.score).to(score.dtype).reshape(())
        with torch.no_grad():
            replay.run(program.steps_behind([program.mask]))
            mask = None if program.mask is None else replay.value(program.mask).reshape(())
        learned = [leaf for leaf in leaves if learnable and learnable[leaf.slot]]
        slots[:] = [leaf.slot for leaf in learned]
        wanted = [] if learnable is None else [score, *(leaf.value for leaf in learned)]
        gradients = _gradients([result], wanted, [grad])
        of_tangents: list[torch.Tensor | None] = []
        if dual is not None:
            moved = [leaf for leaf in leaves if dual[leaf.slot]]
            tangents = [read(captures[len(dual) + sum(dual[: leaf.slot])], leaf.indices) for leaf in moved]
            primals = [score, *(leaf.value for leaf in moved)]
            of_tangents, second = _through_tangent(result, primals, [last[0], *tangents], last[1], wanted)
            gradients = [first + other for first, other in zip(gradients, second, strict=True)]
        reads = [(leaf.indices, gradient) for leaf, gradient in zip(learned, gradients[1:], strict=True)]
        return result, mask, gradients[0] if wanted else None, reads, *of_tangents

    dtypes = (program.score_dtype, *[program.index_dtype] * 4, program.score_dtype)
    examples = (
        *(torch.zeros((), dtype=dtype) for dtype in dtypes),
        [torch.zeros((1,) * ndim, dtype=dtype) for dtype, ndim in with_tangents(program.captures, dual)],
        [torch.zeros((), dtype=torch.int64 if wide else torch.int32) for wide in wide_ints],
        [torch.zeros((), dtype=torch.float64) for _ in range(program.floats)],
        *(torch.zeros((), dtype=program.score_dtype) for _ in (() if dual is None else TANGENT_PARAMETERS)),
    )
    return Graph(pure_graph(mods, _decompositions(), examples), tuple(slots))


def _gradients(
    results: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], again: bool = False
) -> list[torch.Tensor]:
    """Zeros where no result depends on an input. With `again` they can be differentiated in turn."""
    given = [(result, grad) for result, grad in zip(results, grads, strict=True) if result.requires_grad]
    if not given or not inputs:
        return [torch.zeros_like(value) for value in inputs]
    results, grads = zip(*given, strict=True)
    return list(torch.autograd.grad(results, inputs, grads, True, create_graph=again, materialize_grads=True))


def _through_tangent(
    result: torch.Tensor,
    primals: Sequence[torch.Tensor],
    tangents: Sequence[torch.Tensor],
    tangent_grad: torch.Tensor,
    wanted: Sequence[torch.Tensor],
) -> tuple[list[torch.Tensor | None], list[torch.Tensor]]:
    """The result's tangent and the gradient of the first primal's, and what comes back to the `wanted` that way.

    A backward is linear in its gradient, so its own backward is the tangent. PyTorch's forward mode is no use here: it
    has one level for all threads, and the caller holds that.
    """
    one = torch.ones_like(result).requires_grad_()
    (tangent,) = _gradients(_gradients([result], primals, [one], again=True), [one], tangents)
    if not wanted:
        return [tangent, None], []
    first = _gradients([result], primals, [tangent_grad], again=True)
    return [tangent, first[0]], _gradients(first, wanted, tangents)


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
