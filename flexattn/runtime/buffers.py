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
    start: Any = None  # an operand's address, as a number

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
        """To change the size of the elements, the last dimension must be contiguous."""
        shape, strides, old, new = self.shape, self.strides, self.dtype.itemsize, dtype.itemsize
        if new != old:
            shape, strides = (*shape[:-1], shape[-1] * old // new), (*(n * old // new for n in strides[:-1]), 1)
        name = self.script.assign("{}.view({})", self, dtype)
        return dataclasses.replace(self, name=name, dtype=dtype, shape=shape, strides=strides)


class Descriptor(NamedTuple):
    """A TMA descriptor, as a kernel's argument. Its base is aligned."""

    base: Any
    shape: list[int]
    strides: list[int]
    block_shape: list[int]
    layout: Any
