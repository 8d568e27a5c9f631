"""What a planner sees of a tensor: its dtype and its layout, whose numbers the plan takes at run time."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

if TYPE_CHECKING:
    from flexattn.runtime.script import Script


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Buffer:
    """It answers as a tensor does, so one planner takes these and the tensors that `torch.compile` traces."""

    script: "Script"
    name: str  # of the tensor, in the plan
    address: str  # Python for the address of its first element
    dtype: torch.dtype
    device: torch.device
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    misalignment: Any = 0  # the address, modulo 16
    has_no_gaps: Any = True  # and its dimensions lie in their own order

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self, dimension: int | None = None) -> Any:
        return self.strides if dimension is None else self.strides[dimension]

    def element_size(self) -> int:
        return self.dtype.itemsize

    def numel(self) -> Any:
        return math.prod(self.shape)

    def contiguous(self) -> Any:
        return self if self.has_no_gaps else self.script.made(self.shape, self.dtype, torch.Tensor.contiguous, self)

    def narrow(self, dimension: int, start: int, length: int) -> "Buffer":
        assert start == 0
        shape = (*self.shape[:dimension], length, *self.shape[dimension + 1 :])
        name = self.script.assign("{}.narrow({}, 0, {})", self, dimension, length)
        return dataclasses.replace(self, name=name, shape=shape, has_no_gaps=False)

    def flatten(self) -> "Buffer":
        whole = self.contiguous()
        name = self.script.assign("{}.view(-1)", whole)
        return dataclasses.replace(whole, name=name, shape=(self.numel(),), strides=(1,))

    def view(self, dtype: torch.dtype) -> "Buffer":
        """Only a vector may change the size of its elements."""
        shape = self.shape
        if dtype.itemsize != self.dtype.itemsize:
            assert self.ndim == 1 and self.has_no_gaps
            shape = (shape[0] * self.dtype.itemsize // dtype.itemsize,)
        return dataclasses.replace(self, name=self.script.assign("{}.view({})", self, dtype), dtype=dtype, shape=shape)


class Descriptor(NamedTuple):
    """A TMA descriptor, as a kernel's argument. Its base is aligned."""

    base: Any
    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    layout: Any
