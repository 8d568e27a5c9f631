"""Sizes as users give them: whatever `operator.index` takes, such as numpy's integers and a tensor's `max()`."""

import operator
from collections.abc import Sequence
from typing import Any

import torch


def as_size(name: str, size: Any, least: int = 0) -> int:
    """A symbolic size stays one."""
    number = size
    if not isinstance(size, (int, torch.SymInt)):
        try:
            number = operator.index(size)
        except TypeError:
            number = None
    if number is None or number < least:
        wanted = "a positive int" if least else "an int that is not negative"
        raise ValueError(f"{name} is {size!r}, but must be {wanted}")
    return number


def as_lengths(lengths: Sequence[Any]) -> tuple[int, int]:
    return as_size("seq_lengths[0]", lengths[0]), as_size("seq_lengths[1]", lengths[1])


def as_pair(block_size: Any) -> tuple[int, int]:
    """Kernels are compiled for it, so it is never symbolic."""
    sizes = tuple(block_size) if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    if len(sizes) != 2:
        raise ValueError(f"BLOCK_SIZE must be a positive int or a pair of them, not {block_size!r}")
    return operator.index(as_size("BLOCK_SIZE", sizes[0], 1)), operator.index(as_size("BLOCK_SIZE", sizes[1], 1))
