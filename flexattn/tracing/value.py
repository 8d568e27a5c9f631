"""The stand-in tensor that a mod is called with. Whatever is done to it is passed on to its recorder."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.tracing import vocabulary

if TYPE_CHECKING:
    from flexattn.tracing.indexing import Window
    from flexattn.tracing.recorder import Recorder


class Value(torch.Tensor):
    """A scalar or small vector that depends on the position in the attention matrix.

    Code that touches no `Value` simply runs, once, and a tensor that it yields is captured.
    """

    recorder: Recorder
    reference: str  # quoted, as it stands in the program; empty while `window` has not been read
    window: Window | None  # the part of a captured tensor that this stands for, if it does
    value_dtype: torch.dtype
    value_shape: tuple[int, ...]
    # In PyTorch some values would share memory. Those share a count of the writes to it, and each knows how many of
    # them its reference includes.
    writes: list[int] | None = None
    writes_seen = 0

    @staticmethod
    def create(
        recorder: Recorder, reference: str, dtype: torch.dtype, shape: tuple[int, ...], window: Window | None = None
    ) -> Value:
        # Requiring grad makes an `autograd.Function` leave its node on the result: see `custom_gradient`.
        value = torch_private.storageless(Value, dtype, dtype.is_floating_point and torch.is_grad_enabled())
        value.recorder, value.reference, value.window = recorder, reference, window
        value.value_dtype, value.value_shape = dtype, shape
        return value

    def shares_memory_with(self, source: Value) -> None:
        self.writes = source.writes = source.writes or [0]
        self.writes_seen = source.writes_seen

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        recorder = next(values_in((*args, *kwargs.values()))).recorder
        if func is torch.Tensor.__getitem__:
            return recorder.index(*args)
        if func is torch_private.TRANSFORMED_APPLY:
            return recorder.apply(args[0], args[1:], kwargs)
        if func in vocabulary.NAMES and not _must_decompose(vocabulary.NAMES[func], args, kwargs):
            return recorder.call(vocabulary.NAMES[func], args, kwargs)
        name = getattr(func, "__name__", repr(func))
        if f"Tensor.{name[:-1]}" in vocabulary.FUNCTIONS and name.endswith("_"):
            return recorder.update(f"Tensor.{name[:-1]}", args, kwargs)
        return recorder.decompose(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        value = next(values_in(args))
        # Autograd aliases the tensors that an `autograd.Function` saves or hands back unchanged.
        if func in (torch.ops.aten.detach.default, torch.ops.aten.view.default, torch.ops.aten.alias.default):
            with torch.no_grad():
                return Value.create(value.recorder, value.reference, value.dtype, value.value_shape, value.window)
        value.recorder.refuse(f"`{func}` is not supported in a mod", "call it as a function of `torch`")

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.value_dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self.recorder.device

    @property
    def is_cuda(self) -> bool:  # type: ignore[override]
        return self.device.type == "cuda"

    @property
    def is_cpu(self) -> bool:  # type: ignore[override]
        return self.device.type == "cpu"

    @property
    def requires_grad(self) -> bool:  # type: ignore[override]
        return self.dtype.is_floating_point and torch.is_grad_enabled()

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.value_shape)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.value_shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.value_shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def new_tensor(self, data: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:  # type: ignore[override]
        if isinstance(data, (bool, int, float)):
            return self.new_full((), data, dtype=dtype)
        return torch.tensor(data, dtype=dtype or self.dtype, device=self.device)

    def __len__(self) -> int:
        return self.value_shape[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self.recorder.index(self, index)

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<traced {self.dtype} of shape {self.value_shape}>"

    def __format__(self, spec: str) -> str:
        return repr(self)

    def __bool__(self) -> NoReturn:
        self.recorder.refuse(
            "a mod cannot use `if`, `and`, `or`, `not`, `min`, `max` or a chained comparison on a score or an index",
            "use `torch.where`, `&`, `|`, `~`, `torch.minimum` or `torch.maximum`",
        )

    def item(self) -> NoReturn:
        self.recorder.refuse(
            "a score or an index in a mod cannot become a Python number",
            "use torch functions in place of `math`, and index a tensor in place of a list or a slice",
        )

    __int__ = __float__ = __index__ = tolist = item


_PASSING_OVER = (torch.Tensor.__getitem__, torch.as_tensor, torch.tensor)


class ValuesFirst(torch.overrides.TorchFunctionMode):
    """Hands a `Value` the calls that it would not get: PyTorch's constructors pass it over, and the mode of
    `torch.export` would ask an index for its number."""

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _PASSING_OVER and any(True for _ in values_in(args)):
            return Value.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def _must_decompose(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """For the forms that no kernel has. They then work, or are refused while the user's line is known."""
    given = (*args, *kwargs.values())
    if name == "linalg.norm":  # these orders take a matrix's SVD
        return given[0].ndim > 1 and (args[1] if len(args) > 1 else kwargs.get("ord")) in (2, -2)
    if name == "Tensor.view":
        return isinstance(given[-1], torch.dtype)
    return name.endswith("heaviside") and given[0].requires_grad  # it has no derivative


def values_in(arguments: Sequence[Any]) -> Iterator[Value]:
    for argument in arguments:
        if isinstance(argument, Value):
            yield argument
        elif isinstance(argument, (tuple, list)):
            yield from values_in(argument)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    if reflected:
        return lambda self, other: self.recorder.call(name, (other, self), {})
    return lambda self, *others: self.recorder.call(name, (self, *others), {})


def _in_place_operator(name: str) -> Callable[..., Any]:
    return lambda self, other: self.recorder.update(name, (self, other), {})


# Python's operators skip PyTorch's argument parser, which would cost more than the rest of tracing.
for _name in "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift matmul".split():
    setattr(Value, f"__{_name.rstrip('_')}__", _operator(f"operator.{_name}"))
    setattr(Value, f"__r{_name.rstrip('_')}__", _operator(f"operator.{_name}", reflected=True))
    setattr(Value, f"__i{_name.rstrip('_')}__", _in_place_operator(f"operator.{_name}"))
for _name in "eq ne lt le gt ge neg pos abs invert".split():
    setattr(Value, f"__{_name}__", _operator(f"operator.{_name}"))
