"""Turns a template and its arguments into a launch.

Templates take tuples and functions. Inductor only takes kernels with flat arguments, so each launch goes through a
generated entry kernel that packs those up again and names the mods.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from flexattn.compiler import cache
from flexattn.compiler.codegen import ModSource
from flexattn.compiler.target import interpreting
from flexattn.runtime.steps import Steps
from flexattn.runtime.symbols import Number

_ASSERTING = {"debug": True, "sanitize_overflow": False}  # which is how Inductor compiles every kernel


class Literal(NamedTuple):
    """An argument, or part of one, that is written into the entry kernel and so is known to the compiler."""

    value: bool | int | float | str | tuple[Any, ...]


class Aligned(NamedTuple):
    """A tensor for whose alignment Triton may compile, in a parameter for whose other parts it may not."""

    tensor: torch.Tensor | None


class Float32(NamedTuple):
    """A number, or a `Literal`, that the template gets as a float32 value whatever Triton would make of it.

    Triton 3.6 loses the constants of a nested tuple if the outer tuple starts with a constant too.
    """

    number: Any
    dtype: str = "float32"


@dataclasses.dataclass(frozen=True, eq=False)
class Template:
    """A kernel's body.

    Its parameters in capitals are compile-time constants, `MODS` is the generated functions, and `sizes`, `walk` and
    `window` are tuples of int32. Triton has no empty tuple to test for, so one arrives as `(0,)`.
    """

    function: Any
    aligned: tuple[str, ...]  # Triton may compile for the alignment of these parameters, and of no other
    gluon: bool = False
    asserts: bool = False  # it has a `device_assert`, which Triton would otherwise leave out

    def launch(
        self, steps: Steps, programs: int, mods: ModSource | None, options: dict[str, int], **arguments: Any
    ) -> None:
        flat: list[Any] = []
        layout = tuple(
            (name, _flatten(Literal(value) if name.isupper() else value, flat)) for name, value in arguments.items()
        )
        steps.launch(_entry(self, mods, layout), programs, flat, options | _ASSERTING if self.asserts else options)


def _fixed(value: Any) -> Any:
    """A plan holds only for the values that its kernels are compiled for."""
    if type(value) is tuple:
        return tuple(map(_fixed, value))
    return operator.index(value) if isinstance(value, Number) else value


def _flatten(value: Any, flat: list[Any]) -> Any:
    """Append the run-time leaves of `value` to `flat`, and return its layout, which has None in their places."""
    if type(value) is tuple:
        return tuple([_flatten(item, flat) for item in value])
    if type(value) is Literal:
        return Literal(_fixed(value.value))
    if type(value) is Float32:
        return Float32(_flatten(value.number, flat))
    flat.append(value.tensor if type(value) is Aligned else value)
    return Aligned(None) if type(value) is Aligned else None


@functools.cache
def _entry(template: Template, mods: ModSource | None, layout: tuple[tuple[str, Any], ...]) -> Any:
    body = template.function.fn
    parameters: dict[str, list[str]] = {name: [] for name, _ in layout}
    arguments = [f"{name}={_spell(shape, _namer(name, parameters[name]))}" for name, shape in layout]
    if mods is not None:
        arguments.append(f"MODS={mods.bundle}")
    flat = [leaf for leaves in parameters.values() for leaf in leaves]
    loose = [leaf for leaf in flat if leaf.rpartition("_")[0] not in template.aligned and "aligned" not in leaf]
    sections = [
        "\n".join(_imports(template)),
        mods.text if mods else "",
        f"@{'gluon' if template.gluon else 'triton'}.jit(do_not_specialize={loose})\n"
        f"def flexattn_{body.__name__}({', '.join(flat)}):\n"
        f"    {body.__name__}(\n" + "".join(f"        {argument},\n" for argument in arguments) + "    )",
    ]
    module = cache.load_source("\n\n\n".join(section.rstrip() for section in sections if section) + "\n")
    entry = getattr(module, f"flexattn_{body.__name__}")
    cache.settle_key(entry)
    cache.trust_constants(entry)
    return entry


def _imports(template: Template) -> Iterator[str]:
    yield "import triton"
    yield "import triton.language as tl"
    if template.gluon:
        yield "from flexattn.triton_private import gluon"
    if interpreting():
        yield "from flexattn.triton_private import interpreted_libdevice as libdevice"
    else:
        yield "from triton.language.extra import libdevice"
    yield f"from {template.function.fn.__module__} import {template.function.fn.__name__}"


def _namer(name: str, leaves: list[str]) -> Callable[[bool], str]:
    def next_name(aligned: bool) -> str:
        leaves.append(f"{name}_{'aligned' * aligned}{len(leaves)}")
        # Inductor passes a symbolic size as int64, and the kernels count positions in int32.
        return f"tl.cast({leaves[-1]}, tl.int32)" if name in ("sizes", "walk", "window") else leaves[-1]

    return next_name


def _spell(layout: Any, next_name: Callable[[bool], str]) -> str:
    if layout is None or type(layout) is Aligned:
        return next_name(layout is not None)
    if type(layout) is Literal:
        return repr(layout.value)
    if type(layout) is Float32:
        return f"tl.cast({_spell(layout.number, next_name)}, tl.{layout.dtype})"
    items = [_spell(item, next_name) for item in layout] or ["0"]
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"
