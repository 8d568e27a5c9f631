"""A plan's launches: compiles their kernels side by side, and writes the call that starts each.

On NVIDIA's cards a plan calls the compiled kernel's launcher itself. Whatever Triton would have looked at to pick that
kernel is then a condition of the plan. Elsewhere the launch goes through Triton.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from flexattn.compiler.target import interpreting, on_device, target_of
from flexattn.runtime.buffers import Buffer, Descriptor
from flexattn.runtime.symbols import Number, example_of

if TYPE_CHECKING:
    from flexattn.runtime.script import Script

#: Triton 3.6 gives every launcher's module one name, so of two that load at once, one may get the other's launcher.
_LOADING = threading.Lock()


@dataclasses.dataclass(eq=False)
class Launch:
    kernel: Any  # its arguments are flat
    programs: Any
    arguments: list[Any]
    options: dict[str, int]
    compiled: Any = None  # if the launch is to be direct


def run(kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
    """Through Triton."""
    from flexattn import triton_private  # this module is also imported where Triton is missing

    with triton_private.interpreting_as_a_gpu("debug" in options) if interpreting() else contextlib.nullcontext():
        kernel[(programs,)](*arguments, **options, enable_fp_fusion=True)


def compiles_ahead(device: torch.device) -> bool:
    return device.type == "cuda" and not interpreting()


def compile_all(launches: Sequence[Launch], foreseen: Sequence[Launch], device: torch.device) -> None:
    """The `foreseen` ones are another plan's, which will find them in Triton's cache, or meet their errors itself."""
    from flexattn import triton_private

    def attempt(launch: Launch, arguments: list[Any]) -> None:
        with contextlib.suppress(Exception):
            _compile(launch, arguments, device)

    examples = {launch: [*map(_example, launch.arguments)] for launch in (*launches, *foreseen)}
    with contextlib.ExitStack() as threads:  # no executor takes work once the main thread has ended
        for launch in sorted(examples, key=lambda launch: -len(launch.arguments)):  # those take the longest
            triton_private.write_in_turn(launch.kernel)
            thread = threading.Thread(target=attempt, args=(launch, examples[launch]), name="flexattn")
            thread.start()
            threads.callback(thread.join)
    for launch in launches:
        compiled = _compile(launch, examples[launch], device)
        launch.compiled = compiled if target_of(device).nvidia else None


def _compile(launch: Launch, arguments: list[Any], device: torch.device) -> Any:
    with on_device(device):
        compiled = launch.kernel.run(*arguments, grid=None, warmup=True, **launch.options, enable_fp_fusion=True)
        with _LOADING:
            compiled[(1, 1, 1)]  # loads it
    return compiled


def _example(argument: Any) -> Any:
    """What Triton takes for the argument that the planner was given."""
    from flexattn.triton_private import example_descriptor

    if isinstance(argument, Descriptor):
        return example_descriptor(argument)
    if isinstance(argument, Buffer):
        return torch.empty(2, dtype=argument.dtype, device="meta")[bool(example_of(argument.misalignment)) :]
    return example_of(argument)


def spell(launch: Launch, script: "Script") -> str:
    from flexattn import triton_private

    for argument in launch.arguments:
        buffer = argument.base if isinstance(argument, Descriptor) else argument
        if isinstance(buffer, Buffer) and buffer.device != script.device:
            raise ValueError(f"a call on {script.device} was given a tensor on {buffer.device}; move it there")
    if launch.compiled is None:
        arguments = [
            script.spell_all("{}({}, {}, {}, {}, {})", triton_private.TensorDescriptor, *argument)
            if isinstance(argument, Descriptor)
            else script.spell(argument)
            for argument in launch.arguments
        ]
        start = script.spell_all("{}({}, {}, ", run, launch.kernel, launch.programs)
        return f"{start}[{', '.join(arguments)}], {script.spell(launch.options)})"
    _assume_same_widths(script, [x for x in launch.arguments if isinstance(x, Number) and isinstance(x.example, int)])
    for parameter, argument in zip(launch.kernel.params, launch.arguments, strict=True):
        if not parameter.do_not_specialize:
            _assume_same_alignment(argument)
    return triton_private.spell_direct_launch(launch.compiled, launch.programs, launch.arguments, script.spell)


def _assume_same_widths(script: "Script", ints: list[Number]) -> None:
    """Triton compiles for an int's width."""
    small = {script.spell(number): number for number in ints if 0 <= number.example < 2**31}
    if small:
        script.assume(False, f"({' | '.join(small)}) >> 31")
    for number in ints:
        if script.spell(number) not in small and not script.assume(
            number.example >> 31 in (0, -1), "{} >> 31 in (0, -1)", number
        ):
            script.assume(number.example < 2**63, "{} < 1 << 63", number)


def _assume_same_alignment(argument: Any) -> None:
    """Unless told not to, Triton also compiles for a 1, and for multiples of 16. To ask is to record a condition."""
    if isinstance(argument, Buffer):
        bool(argument.misalignment)
    elif isinstance(argument, Number) and isinstance(argument.example, int) and argument != 1:
        bool(argument & 15)
