"""Compiles the kernels of a forward and of its backward side by side, before the first call of their kind.

They are found by running both directions on meta tensors. Triton keeps what it compiles, so the real launches then find
their kernels. One that was not foreseen, as for an unusual gradient of the output, is compiled when it is launched.
"""

import dataclasses
import warnings
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor

import torch

from flexattn import execution, torch_private
from flexattn.errors import debugging, warn_once
from flexattn.execution import Call
from flexattn.inductor import launcher

_rehearsed: set[Hashable] = set()


def compile_ahead(call: Call) -> None:
    query, learnable = call.query, [capture.requires_grad for capture in call.mods.captures]
    layout = (query.device, query.dtype, query.shape[3], call.value.shape[3], len(call.mask), *call.block_size)
    kind = (layout, call.mods.program, *learnable, call.options, call.offsets is None, call.extras.seeds is None)
    if kind in _rehearsed:
        return
    _rehearsed.add(kind)
    try:
        launches = _launches_of(call, learnable)
    except ValueError:
        return  # the call raises it too, in the direction that it belongs to
    except Exception as error:
        return warn_once(f"flexattn: compiling kernels one at a time, since looking ahead failed with {error!r}")
    if launches:
        _compile(launches, query.device)


def _launches_of(call: Call, learnable: list[bool]) -> list[launcher.Launch]:
    if debugging() or any(call.choose_backend(backward).name == "TORCH" for backward in (False, True)):
        return []
    call = _without_values(call)
    with torch.no_grad(), launcher.collecting() as launches:
        out, lse, _ = execution.run_forward(call)
        execution.run_backward(call, out, lse, torch.empty_like(out), None, learnable)
    return launches


def _without_values(call: Call) -> Call:
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    names = ("query", "key", "value", "mask", "key_counts", "offsets", "extras")
    fields = {name: getattr(call, name) for name in names} | {"captures": call.mods.captures}
    fields = torch_private.pytree.tree_map_only(torch.Tensor, stand_in, fields)
    mods = dataclasses.replace(call.mods, captures=fields.pop("captures"))
    return dataclasses.replace(call, **fields, mods=mods, plans=None, rehearsed_for=call.query.device)


def _compile(launches: list[launcher.Launch], device: torch.device) -> None:
    """A kernel that fails here fails again at its launch, which raises the error."""
    from flexattn.triton_private import start_driver  # this module is also imported where Triton is missing

    start_driver()
    # Triton changes the warning filters and puts them back, which goes wrong when threads take turns at it.
    with warnings.catch_warnings(), ThreadPoolExecutor(thread_name_prefix="flexattn") as threads:
        for launch in launches:
            threads.submit(launch.compile, device)
