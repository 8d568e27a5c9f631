"""Launches a template, eagerly or into the graph that `torch.compile` is building.

Templates take tuples and functions. Inductor only takes kernels with flat arguments, so each launch goes through a
generated entry kernel that packs those up again and names the mods.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from flexattn import torch_private
from flexattn.compiler import cache
from flexattn.compiler.codegen import ModSource
from flexattn.compiler.target import interpreting, on_device
from flexattn.runtime import tapes

_ASSERTING = {"debug": True, "sanitize_overflow": False}  # which is how Inductor compiles every kernel


class Literal(NamedTuple):
    """An argument, or part of one, that is written into the entry kernel and so is known to the compiler."""

    value: bool | int | float | str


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

    Its parameters in capitals are compile-time constants, `MODS` is the generated functions, and `sizes` and `walk` are
    tuples of int32. Triton has no empty tuple to test for, so one arrives as `(0,)`.
    """

    function: Any
    aligned: tuple[str, ...]  # Triton may compile for the alignment of these parameters, and of no other
    gluon: bool = False
    asserts: bool = False  # it has a `device_assert`, which Triton would otherwise leave out

    def launch(self, programs: int, mods: ModSource | None, options: dict[str, int], **arguments: Any) -> None:
        flat: list[Any] = []
        layout = tuple(
            (name, Literal(value) if name.isupper() else _flatten(value, flat)) for name, value in arguments.items()
        )
        options = options | _ASSERTING if self.asserts else options
        if (launches := _collected.get()) is None:
            run(_entry(self, mods, layout), programs, flat, options)
        else:
            launches.append(Launch(_entry(self, mods, layout), flat, options, mods is not None))


def new_buffer(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
) -> torch.Tensor:
    """For a kernel to write to. `order` has the dimensions from the outermost in memory, and by default as they come.

    A symbolic size `n` gives the stride `Max(1, n)`, and Inductor allocates with `n`. Unless it knows that they are
    equal, it launches on a copy, and in torch 2.11 fails to copy that back. `empty_strided` is no way out: that version
    merges two such calls that are alike.
    """
    for size in shape:
        guard_or_false(size >= 1)
    return torch.empty_permuted(shape, tuple(order or range(len(shape))), dtype=dtype, device=device)


class Launch(NamedTuple):
    """One that was collected instead of being run."""

    kernel: Any
    arguments: list[Any]
    options: dict[str, int]
    has_mods: bool

    def compile(self, device: torch.device) -> None:
        with on_device(device):
            compiled = self.kernel.run(*self.arguments, grid=None, warmup=True, **self.options, enable_fp_fusion=True)
            compiled[(1, 1, 1)]  # loads it, for which Triton 3.6 builds a launcher in C


_collected: contextvars.ContextVar[list[Launch] | None] = contextvars.ContextVar("flexattn_launches", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    token = _collected.set(launches)
    try:
        yield launches
    finally:
        _collected.reset(token)


def run(kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
    if torch_private.is_being_traced(next((x for x in arguments if isinstance(x, torch.Tensor)), None)):
        options = {name: value for name, value in options.items() if name not in _ASSERTING}
        torch.library.wrap_triton(kernel)[(programs,)](*arguments, **options)
        return
    from flexattn import triton_private  # this module is also imported where Triton is missing

    launch: Callable[..., Any] = functools.partial(kernel[(programs,)], **options, enable_fp_fusion=True)
    if interpreting():
        launch = triton_private.interpreting_as_a_gpu("debug" in options)(launch)

    def repetition(compiled: Any) -> tuple[Callable[..., None], list[Any]]:
        return (launch, arguments) if interpreting() else triton_private.ready_launch(compiled, programs, arguments)

    tapes.take_step(lambda: launch(*arguments), repetition)


def _flatten(value: Any, flat: list[Any]) -> Any:
    """Append the run-time leaves of `value` to `flat`, and return its layout, which has None in their places."""
    if type(value) is tuple:
        return tuple([_flatten(item, flat) for item in value])
    if type(value) is Literal:
        return value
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
        return f"tl.cast({leaves[-1]}, tl.int32)" if name in ("sizes", "walk") else leaves[-1]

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
