"""All that a plan depends on besides the call itself."""

import os
from typing import NamedTuple

import torch

from flexattn.errors import debugging


class Environment(NamedTuple):
    device: torch.device
    kind: str  # its type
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
    return Environment(device, device.type, os.environ.get("FLEXATTN_BACKEND"), debugging(), deterministic, tf32)
