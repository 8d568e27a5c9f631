"""All that a plan depends on besides the call itself."""

import dataclasses
import functools
import os
from typing import Any

import torch

from flexattn.errors import debugging

# `os.environ.get` raises and catches an error for a variable that is not set. For two, that is a tenth of a small call.
_variables: Any = vars(os.environ)["_data"]
_BACKEND, _DEBUG = map(os.environ.encodekey, ("FLEXATTN_BACKEND", "FLEXATTN_DEBUG"))


@dataclasses.dataclass(frozen=True, eq=False)
class Environment:
    """`environment_of` makes each only once, so it is hashed by its identity."""

    device: torch.device
    kind: str  # its type
    gpu: int | None  # its index, if it is one
    backend: str | None  # FLEXATTN_BACKEND
    debugging: bool
    deterministic: bool  # what a call is unless it says otherwise
    tf32: bool  # the call is in float32, and PyTorch's products may round their inputs
    packaged: bool = False  # AOTInductor is compiling the call


def environment_of(device: torch.device, dtype: torch.dtype | None = None) -> Environment:
    """`device` is a tensor's, and so has its index."""
    # The older getters raise once `fp32_precision` has been set, while the older setters write to it too.
    tf32 = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    deterministic = torch.are_deterministic_algorithms_enabled()
    return _environment(device, deterministic, tf32, _variables.get(_BACKEND), _variables.get(_DEBUG))


@functools.cache
def _environment(device: torch.device, deterministic: bool, tf32: bool, *variables: object) -> Environment:
    gpu, backend = device.index if device.type == "cuda" else None, os.environ.get("FLEXATTN_BACKEND")
    return Environment(device, device.type, gpu, backend, debugging(), deterministic, tf32)
