"""What a planner may do: allocate buffers, launch kernels, and run PyTorch's operators.

A planner is a function of `(steps, settings, environment, *operands)`, and reads no tensor's values. Given `Immediate`
steps and a graph's tensors, it puts its kernels into that graph. Given a `script.Script` and descriptions of tensors,
it writes a plan for eager calls.
"""

import abc
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from flexattn import torch_private

Tensor = torch.Tensor
Lists = TypeVar("Lists", bound=tuple[Tensor, ...])

#: The lists in the graphs that are being traced, by the storage of their states
_traced_lists: weakref.WeakKeyDictionary[Any, dict[str, Any]] = weakref.WeakKeyDictionary()


class Steps(abc.ABC):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abc.abstractmethod
    def new(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Tensor:
        """`order` has the dimensions from the outermost in memory, and by default as they come."""

    def zeros(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        buffer = self.new(shape, dtype)
        self.do(Tensor.zero_, buffer)
        return buffer

    def counters(self, are_read: bool) -> Tensor:
        """Two int32 zeros, which a launch must leave as zeros."""
        return self.zeros((2,), torch.int32)

    @abc.abstractmethod
    def do(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Call a function on the tensors themselves. It must get each tensor and size as an argument."""

    @abc.abstractmethod
    def made(
        self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        """Likewise, for a function that returns a new tensor of this shape and dtype. That is made contiguous."""

    @abc.abstractmethod
    def launch(self, kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
        """Use `launcher.Template.launch`."""

    @abc.abstractmethod
    def shared(self, states: Tensor, follows_mod: bool, key: tuple[Any, ...], make: Callable[[], Lists]) -> Lists:
        """Buffers that follow from a mask's states and the key. Another call may have made them: see `work_lists`."""


class Immediate(Steps):
    """Takes each step at once. It launches kernels only into the graph that `torch.compile` is building."""

    def new(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Tensor:
        # A symbolic size `n` gives the stride `Max(1, n)`, and Inductor allocates with `n`. Unless it knows that they
        # are equal, it launches on a copy, and in torch 2.11 fails to copy that back. `empty_strided` is no way out:
        # that version merges two such calls that are alike.
        for size in shape:
            guard_or_false(size >= 1)
        return torch.empty_permuted(shape, tuple(order or range(len(shape))), dtype=dtype, device=self.device)

    def do(self, function: Callable[..., Any], *arguments: Any) -> None:
        function(*arguments)

    def made(
        self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Tensor], *arguments: Any
    ) -> Tensor:
        return function(*arguments).contiguous()

    def launch(self, kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
        options = {name: value for name, value in options.items() if name not in ("debug", "sanitize_overflow")}
        torch.library.wrap_triton(kernel)[(programs,)](*arguments, **options)

    def shared(self, states: Tensor, follows_mod: bool, key: tuple[Any, ...], make: Callable[[], Lists]) -> Lists:
        """Within the graph. States that do not follow their mod may have been written to since an earlier call."""
        if not follows_mod or not torch_private.is_being_traced(states):
            return make()
        known = _traced_lists.setdefault(states.untyped_storage(), {})
        name = repr((states.storage_offset(), states.shape, states.stride(), key))  # symbolic sizes have no hash
        if name not in known:
            known[name] = make()
        return known[name]
