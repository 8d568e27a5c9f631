"""`autograd.Function` in a mod.

`apply` offers no hook, but it leaves its graph node on the result. The recorder has by then seen the forward, as
ordinary steps. The node tells which values went in, and running its backward on a stand-in records that too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from flexattn import torch_private
from flexattn.tracing import program
from flexattn.tracing.value import Value

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder


def record(recorder: Recorder, node: Any, position: int, result: Value) -> None:
    """Make `result`, which the Function behind `node` returned in `position`, the output of a custom-gradient step."""
    if any(known is node for known, _ in recorder.function_results):
        recorder.refuse(f"several results of {node.name()} are used", "use one Function for each")
    recorder.function_results[node, position] = result
    inputs = [_input_behind(recorder, node, edge) for edge in node.next_functions if edge[0] is not None]
    cotangent = recorder.append(program.COTANGENT, recorder.encode((result,)), result.dtype, result.value_shape)
    with torch.no_grad():
        outputs = range(torch_private.output_count(node))
        returned = node.apply(*(cotangent if n == position else cotangent.new_zeros(()) for n in outputs))
    returned = returned if isinstance(returned, tuple) else (returned,)
    gradients = [gradient for gradient, needed in zip(returned, node.needs_input_grad, strict=False) if needed]
    if len(gradients) != len(inputs):
        recorder.refuse(f"{node.name()} returns too few gradients", "return one for each argument of `forward`")
    with torch.enable_grad():
        arguments = recorder.encode((result, cotangent, inputs, gradients))
        step = recorder.append(program.CUSTOM_GRADIENT, arguments, result.dtype, result.value_shape)
    result.reference, result.window = step.reference, None


def _input_behind(recorder: Recorder, node: Any, edge: tuple[Any, int]) -> torch.Tensor:
    source = edge[0]
    if hasattr(source, "variable"):  # a leaf: a `Value`, or a parameter passed as it is
        return source.variable
    if edge in recorder.function_results:
        return recorder.function_results[edge]
    for tensor in recorder.captures:
        if torch_private.autograd_edge(tensor) == edge:
            return tensor
    recorder.refuse(
        f"{node.name()} is passed a tensor that needs a gradient and does not depend on the position",
        "pass `score.new_zeros(()) + tensor` in its place",
    )
