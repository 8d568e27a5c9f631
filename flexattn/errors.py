"""The library's exception, its warning, its assertion, and the debug switch."""

import functools
import os
import warnings

import torch

from flexattn import torch_private
from flexattn.compiler.target import interpreting


class ModError(ValueError):
    """A `score_mod` or `mask_mod` does something that cannot become part of a kernel."""


class PerformanceWarning(UserWarning):
    """A call takes a slower path than this GPU has."""


@functools.cache
def _warn(message: str) -> None:
    warnings.warn(message, PerformanceWarning, stacklevel=3)


@torch.compiler.assume_constant_result  # so Dynamo warns as it traces, where it would break the graph
def warn_once(message: str) -> None:
    _warn(message)


def require(holds: torch.Tensor, fault: str) -> None:
    """Of one bool. It raises `ValueError` where that costs no wait, and otherwise trips a device assertion."""
    if not can_read(holds):
        torch_private.assert_on_device(holds, f"flexattn: {fault}")
    elif not holds:
        raise ValueError(fault)


def can_read(tensor: torch.Tensor) -> bool:
    """Whether the host is to look at its values."""
    if torch.compiler.is_compiling() or torch_private.is_tracing_a_graph() or tensor.is_meta:
        return False
    return (tensor.is_cpu and not interpreting()) or debugging()


def debugging() -> bool:
    """Whether to run the checks that read tensors' values, and so wait for the GPU."""
    return os.environ.get("FLEXATTN_DEBUG") == "1"
