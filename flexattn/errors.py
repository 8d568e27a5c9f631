"""The library's exception, its warning, and the debug switch."""

import functools
import os
import warnings


class ModError(ValueError):
    """A `score_mod` or `mask_mod` does something that cannot become part of a kernel."""


class PerformanceWarning(UserWarning):
    """A call takes a slower path than this GPU has."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, PerformanceWarning, stacklevel=2)


def debugging() -> bool:
    """Whether to run the checks that read tensors' values, and so wait for the GPU."""
    return os.environ.get("FLEXATTN_DEBUG") == "1"
