"""Compiles the kernels of a forward and of its backward side by side, before the first call of their kind.

They are found by running both directions on meta tensors. Triton keeps what it compiles, so the real launches then find
their kernels. One that was not foreseen, as for an unusual gradient of the output, is compiled when it is launched.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Hashable

import torch

from flexattn import torch_private
from flexattn.compiler.target import on_device
from flexattn.errors import debugging, warn_once
from flexattn.runtime import execution, launcher
from flexattn.runtime.execution import Call

_rehearsed: set[Hashable] = set()


def compile_ahead(call: Call) -> None:
    query, learnable = call.query, [capture.requires_grad for capture in call.mods.captures]
    layout = (query.device, query.dtype, query.shape[3], call.value.shape[3], len(call.mask), *call.block_size)
    kind = (layout, call.mods.program, *learnable, call.options, call.offsets is None, call.extras.seeds is None)
    if kind in _rehearsed:
        return
    _rehearsed.add(kind)
    try:
        if not debugging() and all(call.choose_backend(backward).name != "TORCH" for backward in (False, True)):
            _compile(_launches_of(call, learnable), query.device)
    except ValueError:
        pass  # the call raises it too, in the direction that it belongs to
    except Exception as error:
        warn_once(f"flexattn: compiling kernels one at a time, since looking ahead failed with {error!r}")


def _launches_of(call: Call, learnable: list[bool]) -> list[launcher.Launch]:
    call = _without_values(call)
    with torch.no_grad(), launcher.collecting() as launches:
        out, _, max_scores, log_sums = execution.run_forward(call)
        execution.run_backward(call, out, max_scores, log_sums, torch.empty_like(out), None, learnable)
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
    from flexattn.triton_private import write_in_turn  # this module is also imported where Triton is missing

    def attempt(launch: launcher.Launch) -> None:
        with contextlib.suppress(Exception):
            launch.compile(device)

    with on_device(device), contextlib.ExitStack() as threads:  # no executor takes work once the main thread has ended
        for launch in sorted(launches, key=lambda launch: not launch.has_mods):  # those take the longest
            write_in_turn(launch.kernel)
            thread = threading.Thread(target=attempt, args=(launch,), name="flexattn")
            thread.start()
            threads.callback(thread.join)
