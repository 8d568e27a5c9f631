"""The higher-order op through which mods reach the recorder, eagerly and under `torch.compile`.

Eagerly its body runs on the recorder, unless a fingerprint spares it that. Dynamo instead traces the body into a
subgraph, lifting every tensor and number that the mods close over and guarding on the rest. Calling the op plays that
subgraph back on the same recorder, so both ways give the same program.
"""

import contextlib
import operator
import re
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.inductor import negation
from flexattn.runtime import options
from flexattn.runtime.collectives import is_dtensor
from flexattn.sparsity import agreement
from flexattn.sparsity.builds import Builds, Origin
from flexattn.tracing import markers, stages
from flexattn.tracing.markers import Marking, Stage
from flexattn.tracing.stages import Recording
from flexattn.tracing.user_mods import run_mask_mod


class Body:
    """Runs some mods. The op's other arguments are tensors, the first of which gives the device and the dtype."""

    builds: Builds | None = None  # what the mask keeps between eager calls

    def run(self, stage: Stage, *tensors: torch.Tensor) -> Any:
        raise NotImplementedError

    def run_eagerly(self, *tensors: torch.Tensor) -> Any:
        with Recording(tensors[0], self.builds) as stage:
            return self.run(stage, *tensors)

    def __call__(self, *tensors: torch.Tensor) -> Any:
        return self.run(Marking(tensors), *tensors)


class MaskBody(Body):
    def __init__(self, mask_mod: Any, states: torch.Tensor | None, origin: Origin, *settings: Any) -> None:
        """The arguments after the mod are those of `agreement.own_states`."""
        self.mask_mod, self.states, self.origin, self.settings = mask_mod, states, origin, settings

    def run(self, stage: Stage, *tensors: torch.Tensor) -> Any:
        visible = run_mask_mod(self.mask_mod, stage.parameter)
        return stage.classify(visible, self.states, self.origin[0], list(self.origin[1]), *self.settings)

    def run_eagerly(self, *tensors: torch.Tensor) -> Any:
        mods = stages.traced_mask(tensors[0], self.mask_mod)
        return agreement.own_states(mods, tensors[0].device, self.builds, self.states, self.origin, *self.settings)


class _FlexAttention(torch_private.HigherOrderOperator):
    def __init__(self) -> None:
        super().__init__("flexattn_mods", cacheable=True)

    def __call__(self, body: Any, *args: Any) -> Any:
        return _run(body, args)


@torch_private.outside_dynamo  # after a graph break, Dynamo must not compile the recorder's own frames
def _run(body: Any, args: Sequence[Any]) -> Any:
    if isinstance(body, Body):
        return body.run_eagerly(*args)
    with contextlib.ExitStack() as stack:
        return _play_back(body, [negation.resolved(arg) for arg in args], stack)


class _Product:
    """Stands for q·k until the subgraph multiplies it by the scale."""

    def __init__(self, stage: Recording) -> None:
        self.stage = stage

    def __mul__(self, scale: Any) -> torch.Tensor:
        return self.stage.scaled_score(scale)


def _is_invariant(module: torch.fx.GraphModule) -> bool:
    """Such a call must round as an eager one does, and the simplifier goes by a float's value."""
    calls = (node for node in module.graph.nodes if node.target in markers.ENDINGS)
    return any(isinstance(arg, str) and options.INVARIANT in arg.split() for node in calls for arg in node.args)


def _play_back(module: torch.fx.GraphModule, inputs: Sequence[Any], stack: contextlib.ExitStack) -> Any:
    # Not `fx.Interpreter`: on torch 2.11 that replaces the current node's metadata, and checkpointing loses its tags.
    values: dict[torch.fx.Node, Any] = {}
    remaining, stage = iter(inputs), None
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if stage is not None:
            lines = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
            stage.recorder.location = ":".join(lines[-1]) if lines else None
        if node.op == "output":
            break
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "get_attr":
            values[node] = operator.attrgetter(node.target)(module)
        elif node.op == "call_method":
            values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        elif node.target is markers.PARAMETER:
            if stage is None and args[2].endswith(markers.IN_FORWARD_MODE):
                stack.enter_context(torch_private.known_to_be_in_forward_mode())
            stage = stage or stack.enter_context(Recording(args[0][0], fixes_floats=_is_invariant(module)))
            values[node] = stage.parameter(args[1]) if args[1] else _Product(stage)
        elif stage is not None and node.target in markers.ENDINGS:
            values[node] = markers.ENDINGS[node.target](stage, *args)
        else:
            values[node] = node.target(*args, **kwargs)
    return args[0]


class _ShapesOnly(torch.overrides.TorchFunctionMode):
    """Dynamo only needs a result's shape and dtype.

    Indexing with a 0-d tensor would ask for its value, and a captured DTensor would not mix with a mod's arguments.
    """

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if any(is_dtensor(arg) for arg in args):
            if func is torch.Tensor.__getitem__ or any(isinstance(a, torch.Tensor) and not is_dtensor(a) for a in args):
                args = [torch.empty(a.shape, dtype=a.dtype, device=a.device) if is_dtensor(a) else a for a in args]
        if func is torch.Tensor.__getitem__:
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            scalar = [
                isinstance(k, torch.Tensor) and not k.ndim and k.dtype in (torch.int32, torch.int64) for k in keys
            ]
            if any(scalar):
                return func(args[0], tuple(0 if hit else k for k, hit in zip(keys, scalar, strict=True))).clone()
        return func(*args, **(kwargs or {}))


run_mods = _FlexAttention()
torch_private.teach_dynamo(run_mods.name(), _ShapesOnly)
