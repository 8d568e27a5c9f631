"""Under `torch.compile`, runs an operator's planner on the graph's tensors, which puts its kernels into the graph.

That suits the portable templates. Any other call stays an operator, which runs its plan as an eager call does.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.target import interpreting, on_device
from flexattn.errors import debugging, warn_once
from flexattn.runtime import execution, selection
from flexattn.runtime.environment import Environment, environment_of
from flexattn.runtime.options import NUMERIC
from flexattn.runtime.spec import nested_call
from flexattn.runtime.steps import Immediate
from flexattn.sparsity import classification as building

#: A planner, with its settings, its environment and its operands
Planning = tuple[Callable[..., Any], Any, Environment, tuple[Any, ...]]

#: Of an operator's arguments. None leaves the operator in the graph.
Inline = Callable[..., Planning | None]


class Direct(NamedTuple):
    """What Inductor's Python calls in place of an operator that stays. These functions keep their names."""

    function: Callable[..., Any]
    for_first_result: Callable[..., Any] | None = None


def register(op: Any, inline: Inline, direct: Direct | None, library: torch.library.Library) -> None:
    def trace_through(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        stays_whole = torch_private.exporting_opaque_ops() or interpreting() or debugging()
        if stays_whole or (planning := inline(*args)) is None:
            if torch_private.compiling_a_package():
                _report_operator_in_package(op.name(), args)
            elif direct is not None:
                torch_private.have_inductor_call(op, *direct)
            return mode.__torch_dispatch__(func, types, _without_numeric_blocks(op, args), kwargs)
        planner, settings, environment, operands = planning
        if environment.packaged:
            torch_private.declare_each_int_array()
        with mode, on_device(environment.device):
            return planner(Immediate(environment.device), settings, environment, *operands)

    torch.library.register_torch_dispatch(op, torch_private.FunctionalTensorMode, trace_through, lib=library)


def _without_numeric_blocks(op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """Then the graph need not build them, and all layers and steps share the ones that the operator keeps."""
    given = dict(zip(torch_private.argument_names(op), args, strict=False))
    return tuple((given | {"mask": []}).values()) if NUMERIC in given.get("options", "") else args


def forward(*flat: Any) -> Planning | None:
    (spec, operands), environment = nested_call(flat), _environment(flat[0])
    if not selection.means_portable_templates(spec, environment, operands):
        return None
    return execution.plan_forward, spec, environment, (operands,)


def backward(*flat: Any) -> Planning | None:
    (spec, operands), learnable, environment = nested_call(flat[6:]), tuple(flat[5]), _environment(flat[6])
    # Where the score picks the place of a gradient, Inductor would take the query and key to be written as well.
    misread = any(learnable) and lowering.outline(spec.program).reads_by_score
    if misread or not selection.means_portable_templates(spec, environment, operands, backward=True):
        return None
    return execution.plan_backward, (spec, learnable), environment, (operands, execution.Given(*flat[:5]))


def classification(anchor: torch.Tensor, *flat: Any) -> Planning | None:
    """Where attention is likely to stay an operator, so does this, for the layers to share their work lists."""
    environment = _environment(anchor)
    if not selection.builds_masks_with_triton(environment) or selection.prefers_hopper(environment):
        return None
    settings, operands = building.split(building.nested_mods(*flat[:4]), building.nested_grid(*flat[4:]))
    return building.plan_states, settings, environment, operands


def _environment(anchor: torch.Tensor) -> Environment:
    return dataclasses.replace(
        environment_of(anchor.device, anchor.dtype), packaged=torch_private.compiling_a_package()
    )


def _report_operator_in_package(name: str, args: Sequence[Any]) -> None:
    rule = (
        "a package holds only calls on a GPU that take the TRITON backend and no paged cache, "
        "without key_indices, batch_invariant or FLEXATTN_DEBUG"
    )
    if any(isinstance(arg, (list, tuple)) and not arg for arg in args):  # its runtime would pass that list as None
        raise ValueError(f"AOTInductor cannot package {name}: {rule}; save the exported program instead")
    warn_once(f"flexattn: this package will call {name}, so import flexattn before loading it: {rule}")
