"""The library's exception, its warning, and the debug switch."""

import functools
import os
import warnings

import torch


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


def debugging() -> bool:
    """Whether to run the checks that read tensors' values, and so wait for the GPU."""
    return os.environ.get("FLEXATTN_DEBUG") == "1"
