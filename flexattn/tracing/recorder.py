"""Writes down what a mod does, as a program and its operands. Some mods need it on every eager call."""

import contextlib
import json
import math
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.errors import ModError
from flexattn.tracing import custom_gradient, decomposition, indexing, program, result_types, vocabulary
from flexattn.tracing.indexing import Span, Window
from flexattn.tracing.program import IGNORED_KEYWORDS, MAX_TERM, MAX_VECTOR
from flexattn.tracing.value import Value, ValuesFirst
from flexattn.tracing.watch import Watch

#: Exponents that stay in the program's text, where they become a few products or a root.
_PLAIN_EXPONENTS = (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4)
_LIBRARY_FOLDERS = (Path(__file__).parents[1], Path(torch.__file__).parent)


class Recorder:
    def __init__(self, device: torch.device, score_dtype: torch.dtype, fixes_floats: bool = False) -> None:
        self.device, self.score_dtype = device, score_dtype
        self.fixes_floats = fixes_floats  # whether a symbolic float gives way to its value, with a guard
        self.steps: list[str] = []
        self.captures: list[torch.Tensor] = []
        self.ints: list[Any] = []
        self.floats: list[float] = []
        self.function_results: dict[Any, Value] = {}  # of each `autograd.Function`, by autograd edge
        self.location: str | None = None  # the user's line, where the Python stack does not show it
        self._grad_was_enabled = torch.is_grad_enabled()
        self._has_tangents = torch_private.in_forward_mode() and torch_private.tangents_are_enabled()
        self._versions: dict[int, tuple[torch.Tensor, int | None]] = {}  # by id: as the mod first read each tensor
        self._watch: Watch | None = None
        self._refusals: list[tuple[int, str]] | None = None  # as `Mods` has them, once there is a vector
        self.ran_operators = False  # on ordinary tensors; it is known once `watching` has ended

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Run the mods, and `finish`, inside it."""
        self._watch = watch = Watch(self.refuse)
        try:
            with torch_private.in_this_thread(self._watch), ValuesFirst():
                yield
        finally:
            self.ran_operators = watch.ran_operators
            self._watch = None  # or the cycle would keep the captures alive

    def parameter(self, position: int) -> Value:
        """One of score, b, h, q_idx and kv_idx."""
        return Value.create(self, f'"a{position}"', torch.int64 if position else self.score_dtype, ())

    def finish(self, score: torch.Tensor | None, mask: torch.Tensor | None) -> program.Mods:
        score_text, mask_text = self._encode(score, False), self._encode(mask, False)
        captures = ",".join(f'["{vocabulary.DTYPE_NAMES[t.dtype]}",{t.ndim}]' for t in self.captures)
        default = vocabulary.DTYPE_NAMES[torch.get_default_dtype()]
        text = (
            f'{{"format":{program.FORMAT},"score_dtype":"{vocabulary.DTYPE_NAMES[self.score_dtype]}",'
            f'"captures":[{captures}],"ints":{len(self.ints)},"floats":{len(self.floats)},'
            f'"steps":[{",".join(self.steps)}],"score":{score_text},"mask":{mask_text}'
        ) + ("}" if default == "float32" else f',"default_dtype":"{default}"}}')
        if len(text) > program.LONGEST_TEXT:
            self.refuse(f"the mods take {len(self.steps)} steps, which is too many", "put a part into a table")
        # Every read happens after the mod has returned.
        if any(torch_private.version(tensor) != version for tensor, version in self._versions.values()):
            self.refuse("a mod writes to a tensor that it has read", "compute a new tensor in its place")
        origins = self._watch.origin(self.captures) if self._watch else ()
        if self._refusals:
            in_mask = program.parse(text).steps_behind([program.parse(text).mask])
            if errors := [error for step, error in self._refusals if step in in_mask]:
                raise ModError(errors[0])
        refusals = None if score is None else self._refusals
        return program.Mods(text, self.captures, self.ints, self.floats, origins, refusals=refusals)

    def refuse(self, cause: str, mend: str) -> NoReturn:
        raise ModError(self._error(cause, mend))

    def _error(self, cause: str, mend: str) -> str:
        return f"{self.location or _user_line()}: {cause}; {mend}"

    def call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of the vocabulary's function `name`."""
        if kwargs.get("out") is not None:
            self.refuse("`out=` is not supported in a mod", "use the result")
        if kwargs.get("inplace"):
            return self.update(name, args, {**kwargs, "inplace": False})
        args = [self._as_operand(argument) for argument in args]
        kwargs = {key: self._as_operand(value) for key, value in kwargs.items() if key not in IGNORED_KEYWORDS}
        if name == "Tensor.to":
            args = [argument for argument in args if not isinstance(argument, (str, torch.device))]
        short = vocabulary.short_name(name)
        lifts = short in vocabulary.LIFTING
        if short in vocabulary.POWERS and type(args[-1]) in (int, float) and args[-1] in _PLAIN_EXPONENTS:
            lifts = False
        arguments = self.encode(args, lifts)
        keywords = ",".join(f"{json.dumps(k)}:{self._encode(v, lifts and k != 'alpha')}" for k, v in kwargs.items())
        try:
            result, is_view = result_types.infer(name, args, kwargs, lifts)
        except (RuntimeError, TypeError, IndexError, ValueError) as error:
            self.refuse(f"`{name}` fails here", str(error).partition("\n")[0])
        is_single = isinstance(result, result_types.ResultType)
        if is_single:
            parts = [self.append(name, arguments, result.dtype, result.shape, keywords)]
        else:
            self.steps.append(f'["{name}",{arguments},{{{keywords}}},null]')
            whole = len(self.steps) - 1
            parts = [self.append("operator.getitem", f'["v{whole}",{n}]', *part) for n, part in enumerate(result)]
        if short in vocabulary.FLOOR_DIVISIONS and parts[0].requires_grad:  # PyTorch has no formula for its 0
            return parts[0].detach()
        parts = [self._detached_under_no_grad(part) for part in parts]
        for part in parts if is_view else ():
            part.shares_memory_with(args[0])
        return parts[0] if is_single else type(result)(parts)

    def update(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Value:
        """Record an in-place call."""
        return self.overwrite(args[0], self.call(name, args, kwargs))

    def overwrite(self, target: torch.Tensor, result: Any) -> Value:
        """From now on `target` stands for the result."""
        if not isinstance(target, Value):
            self.refuse("a mod cannot write to a tensor that it captures", "write `x = x + y` in place of `x += y`")
        if result.dtype != target.dtype:
            if not torch.can_cast(result.dtype, target.dtype):
                self.refuse(f"{result.dtype} cannot be written into {target.dtype}", "do not work in place")
            result = result.to(target.dtype)
        target.reference, target.window = self._reference(result), None
        if target.writes is not None:
            target.writes[0] = target.writes_seen = target.writes[0] + 1
        return target

    def decompose(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record a call of any other function."""
        return decomposition.call(self, function, args, kwargs)

    def apply(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Record an `autograd.Function` under `torch.func`, whose transforms are to see only the whole call."""
        own = lambda x: self.as_value(x) if torch_private.is_transformed(x) else x
        with torch_private.outside_torch_func():
            return function.apply(*map(own, args), **{name: own(x) for name, x in kwargs.items()})

    def index(self, target: torch.Tensor, key: Any) -> Value:
        return self._detached_under_no_grad(indexing.index(self, target, key))

    def append(
        self, name: str, arguments: str, dtype: torch.dtype, shape: tuple[int, ...], keywords: str = ""
    ) -> Value:
        if dtype not in vocabulary.DTYPE_NAMES:
            self.refuse(f"{dtype} is not supported in a mod", f"use one of {', '.join(vocabulary.DTYPES)}")
        if shape:
            self._note_vector(shape)
        self.steps.append(f'["{name}",{arguments},{{{keywords}}},"{vocabulary.DTYPE_NAMES[dtype]}"]')
        return Value.create(self, f'"v{len(self.steps) - 1}"', dtype, shape)

    def _note_vector(self, shape: tuple[int, ...]) -> None:
        self._refusals = self._refusals or []
        if not 0 < math.prod(shape) <= MAX_VECTOR:
            error = self._error(
                f"a tensor of shape {shape} is used whole, and a mod computes on 1 to {MAX_VECTOR} elements at a pair",
                "index it with b, h, q_idx or kv_idx",
            )
            if not 0 < math.prod(shape) <= MAX_TERM:
                raise ModError(error)
            self._refusals.append((len(self.steps), error))

    def as_value(self, tensor: torch.Tensor | int) -> Value:
        if not isinstance(tensor, torch.Tensor):
            return self.as_value(self.parameter(1).new_full((), tensor))
        if not isinstance(tensor, Value):
            self._versions.setdefault(id(tensor), (tensor, torch_private.version(tensor)))
            return Window.whole(tensor).as_value(self)
        if tensor.recorder is not self:
            self.refuse("a value is left over from an earlier call of a mod", "do not store a mod's arguments")
        if tensor.writes is not None and tensor.writes[0] != tensor.writes_seen:
            self.refuse(
                "a value is used after an in-place operation on another that shares its memory",
                "write `y = y * 2` in place of `y *= 2`, or `clone()` it first",
            )
        return tensor

    def snapshot(self, tensor: torch.Tensor) -> Value:
        """A copy that later in-place operations on `tensor` leave alone."""
        value = self.as_value(tensor)
        return Value.create(self, self._reference(value), value.dtype, value.value_shape)

    def resolve_custom_gradient(self, value: Value) -> None:
        if self._grad_was_enabled and value.dtype.is_floating_point:
            edge = torch_private.autograd_edge(value)
            if edge[0] is not None and edge not in self.function_results:
                custom_gradient.record(self, *edge, value)

    def encode(self, arguments: Sequence[Any], lifts: bool = False) -> str:
        return f"[{','.join([self._encode(argument, lifts) for argument in arguments])}]"

    def _encode(self, argument: Any, lifts: bool) -> str:
        if isinstance(argument, torch.Tensor):
            return self._reference(self.as_value(argument))
        if argument is None or isinstance(argument, bool):
            return json.dumps(argument)
        if isinstance(argument, (int, torch.SymInt)):
            return self._lift_int(argument) if lifts else str(int(argument))
        if isinstance(argument, (float, torch.SymFloat)):
            return self._lift_float(argument) if lifts else json.dumps(float(argument))
        if isinstance(argument, (tuple, list)):
            return self.encode(argument)
        if isinstance(argument, slice):
            return f'{{"slice":{self.encode((argument.start, argument.stop, argument.step))}}}'
        if isinstance(argument, torch.dtype) and argument in vocabulary.DTYPE_NAMES:
            return f'{{"dtype":"{vocabulary.DTYPE_NAMES[argument]}"}}'
        if isinstance(argument, str) and argument in vocabulary.WORDS:
            return f'{{"word":"{argument}"}}'
        self.refuse(f"the argument {argument!r} is not supported in a mod", "use tensors and Python numbers")

    def _as_operand(self, argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            return self.as_value(argument)
        if isinstance(argument, (tuple, list)):
            return tuple(self._as_operand(item) for item in argument)
        if isinstance(argument, torch.SymBool):
            return self.as_value(torch.sym_ite(argument, 1, 0)) != 0
        if type(argument).__module__ == "numpy" and argument.ndim == 0:
            return argument.item()
        return argument

    def _lift_int(self, number: Any) -> str:
        if isinstance(number, int) and not program.fits_64_bits(number):
            self.refuse(f"{number} does not fit in 64 bits", "use a smaller number or a float")
        self.ints.append(number)
        return f'"i{len(self.ints) - 1}"'

    def _lift_float(self, number: Any) -> str:
        # As an operator's float argument, a symbolic one recompiles for each value.
        if isinstance(number, torch.SymFloat) and not self.fixes_floats:
            carrier: Any = torch.ones((), dtype=torch.float64, device=self.device) * number  # type: ignore[operator]
            return f'"w{self._capture(carrier)}"'
        self.floats.append(float(number))
        return f'"f{len(self.floats) - 1}"'

    def _capture(self, tensor: torch.Tensor) -> int:
        for slot, known in enumerate(self.captures):
            if known is tensor:
                return slot
        self.captures.append(tensor)
        return len(self.captures) - 1

    def _reference(self, value: Value) -> str:
        self.resolve_custom_gradient(value)
        if not value.reference:
            assert value.window is not None
            entries = [_as_slice(entry) if isinstance(entry, Span) else entry for entry in value.window.dimensions]
            arguments = f"[{self._capture(value.window.tensor)},{self.encode(entries, lifts=True)}]"
            value.value_shape = tuple(int(size) for size in value.value_shape)
            value.reference = self.append(program.READ, arguments, value.dtype, value.value_shape).reference
        return value.reference

    def _detached_under_no_grad(self, value: Value) -> Value:
        is_detached = self._grad_was_enabled and not torch.is_grad_enabled()
        # A program has no step that stops gradients and lets tangents pass.
        if (
            self._has_tangents
            and value.dtype.is_floating_point
            and (is_detached or not torch_private.tangents_are_enabled())
        ):
            self.refuse(
                "flexattn has no forward mode through `no_grad` or an `autograd.Function` in a mod",
                "write it with PyTorch's operators and `detach`",
            )
        if is_detached and value.dtype.is_floating_point:
            if value.window is not None:
                window = Window(value.window.tensor.detach(), value.window.dimensions, value.window.cropped)
                return window.as_value(self)
            return self.append("Tensor.detach", f"[{value.reference}]", value.dtype, value.value_shape)
        return value


def _as_slice(span: Span) -> slice:
    elements = span.as_range()
    return slice(elements.start, elements.stop, elements.step)


def _user_line() -> str:
    for frame, line in traceback.walk_stack(None):
        path = Path(frame.f_code.co_filename)
        if not any(path.is_relative_to(folder) for folder in _LIBRARY_FOLDERS):
            return f"{path}:{line}"
    return "in a mod"
