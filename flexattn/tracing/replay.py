"""Runs a program's steps on tensors of one position each, under whatever tracer or transform is active."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn.tracing import vocabulary
from flexattn.tracing.program import COTANGENT, CUSTOM_GRADIENT, PICK, READ, Program, Ref, Step, references
from flexattn.tracing.value import Value

#: (capture, one index or slice for each dimension) -> the elements there
Reader = Callable[[int, tuple[Any, ...]], torch.Tensor]

_NUMBER_KINDS = ("i", "f", "w")
_HALF = (torch.float16, torch.bfloat16)


class Replay:
    """`inputs` holds the values of each kind of reference but `v`. Lifted numbers may be numbers or 0-d tensors."""

    def __init__(self, program: Program, inputs: dict[str, Sequence[Any]], read: Reader) -> None:
        self.program, self.inputs, self.read = program, inputs, read
        self.results: dict[int, Any] = {}

    def run(self, order: Sequence[int]) -> None:
        for index in order:
            if index not in self.results:
                self.results[index] = self._run_step(self.program.steps[index])

    def value(self, argument: Any) -> Any:
        if isinstance(argument, Ref):
            return self.results[argument.index] if argument.kind == "v" else self.inputs[argument.kind][argument.index]
        if isinstance(argument, tuple):
            return tuple([self.value(item) for item in argument])
        return argument

    def _run_step(self, step: Step) -> Any:
        if step.function == READ:
            return self.read(*self.value(step.args))
        if step.function == PICK:
            return self.pick(*self.value(step.args))
        if step.function == CUSTOM_GRADIENT:
            return _CustomGradient.apply(self, step, self.value(step.args[0]).detach(), *self.value(step.args[2]))
        if step.function == COTANGENT:
            raise ValueError("the mod program uses a gradient outside a custom backward")
        return self.call(step)

    def pick(self, vector: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        return vector[index] if isinstance(vector, Value) else selected(vector, index)

    def call(self, step: Step) -> Any:
        kwargs = {name: self.value(argument) for name, argument in step.kwargs.items()}
        return vocabulary.FUNCTIONS[step.function](*self.value(step.args), **kwargs)


class LiftedReplay(Replay):
    """A replay whose lifted numbers are 0-d tensors, which yet promote as Python numbers do."""

    def __init__(self, program: Program, inputs: dict[str, Sequence[Any]], read: Reader, clamp_passes: bool) -> None:
        """`clamp_passes` is the answer of `clamp_passes_gradient_at_bound`, which cannot run under a tracer."""
        super().__init__(program, inputs, read)
        self.clamp_passes = clamp_passes

    def call(self, step: Step) -> Any:
        name = vocabulary.short_name(step.function)
        operands: dict[Any, Any] = {**dict(enumerate(step.args)), **step.kwargs}
        numbers = {key for key, ref in operands.items() if isinstance(ref, Ref) and ref.kind in _NUMBER_KINDS}
        if step.dtype is None:
            return super().call(step)
        values = {key: self.value(operand) for key, operand in operands.items()}
        if numbers and name in vocabulary.FILLS:
            shape = values[0].shape if name == "full_like" else values.get(1, values.get("size"))
            return values[numbers.pop()].to(step.dtype).expand(shape)
        condition = _condition_keys(step.function)
        tensors = {key: x for key, x in values.items() if isinstance(x, torch.Tensor) and key not in condition}
        if (dtype := self._working_dtype(name, step.dtype, tensors, numbers)) is not None:
            values |= {key: tensor.to(dtype) for key, tensor in tensors.items()}
        args = [values.pop(position) for position in range(len(step.args))]
        function = vocabulary.FUNCTIONS[step.function]
        function = _with_tensor_operands(step.function, self.clamp_passes) if numbers else function
        return function(*args, **values).to(step.dtype)

    def _working_dtype(
        self, name: str, result: torch.dtype, tensors: dict[Any, torch.Tensor], numbers: set[Any]
    ) -> torch.dtype | None:
        """What the operands are cast to first, so that the present default dtype has no say. None leaves them."""
        are_integers = not any(tensor.dtype.is_floating_point for tensor in tensors.values())
        if not numbers:
            if name == "isclose" and are_integers:
                return self.program.default_dtype
            return result if result.is_floating_point and (are_integers or name == "ldexp") else None
        if name not in vocabulary.COMPARISONS:
            return torch.float32 if result in _HALF else result  # a number is not rounded to half precision
        (tensor,) = (value for key, value in tensors.items() if key not in numbers)
        (number,) = (tensors[key] for key in numbers)
        if are_integers:
            return torch.promote_types(tensor.dtype, number.dtype)
        return tensor.dtype if tensor.dtype.is_floating_point else self.program.default_dtype


def _condition_keys(function: str) -> tuple[Any, ...]:
    if function == "torch.where":
        return (0, "condition")
    return (1, "condition", "mask") if vocabulary.short_name(function) in ("where", "masked_fill") else ()


def _with_tensor_operands(function: str, clamp_passes: bool) -> Callable[..., torch.Tensor]:
    """The function, or its equal where PyTorch's would read a 0-d tensor's value on the host."""
    name = vocabulary.short_name(function)
    if name == "masked_fill":
        return lambda input, mask, value: torch.where(mask, value, input)
    if name == "__rpow__":
        return lambda exponent, base: torch.pow(base, exponent)
    if name in ("clamp", "clip", "clamp_min", "clamp_max"):
        return functools.partial(_clamp, upper_first=name == "clamp_max", passes=clamp_passes)
    return vocabulary.FUNCTIONS[function]


@functools.cache
def clamp_passes_gradient_at_bound() -> bool:
    """Releases of PyTorch differ on the gradient of a value that equals the number it is clamped to."""
    value = torch.zeros((), requires_grad=True)
    return bool(torch.autograd.grad(value.clamp(min=0), value)[0])


def _clamp(input: torch.Tensor, *bounds: Any, upper_first: bool, passes: bool, **named: Any) -> torch.Tensor:
    beyond = torch.lt if passes else torch.le
    named.update(zip(("max",) if upper_first else ("min", "max"), bounds, strict=False))
    if named.get("min") is not None:
        input = torch.where(beyond(input, named["min"]), named["min"], input)
    if named.get("max") is not None:
        input = torch.where(beyond(named["max"], input), named["max"], input)
    return input


def selected(vector: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    result = torch.zeros_like(vector[0])
    for position in range(len(vector)):
        result = torch.where((index == position) | (index == position - len(vector)), vector[position], result)
    return result


class _CustomGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: Replay, step: Step, value: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.replay, ctx.step = replay, step
        return value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        _, cotangent, _, gradients = ctx.step.args
        ctx.replay.results[cotangent.index] = gradient
        ctx.replay.run(ctx.replay.program.steps_behind(list(references(gradients))))
        return (None, None, None, *ctx.replay.value(gradients))
