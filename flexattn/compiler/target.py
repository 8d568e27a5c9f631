"""What the kernels need to know of the device that they are built for."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
from collections.abc import Iterator
from typing import Any

import torch


@dataclasses.dataclass(frozen=True)
class Target:
    kind: str  # "cuda", "hip" or "interpreter"
    capability: tuple[int, int]
    shared_memory: int  # bytes that one block may have
    processors: int

    @property
    def nvidia(self) -> bool:
        return self.kind == "cuda"

    @property
    def hopper(self) -> bool:
        return self.nvidia and self.capability == (9, 0)


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def target_of(device: torch.device) -> Target:
    if interpreting():
        return Target("interpreter", (0, 0), 512 * 1024, 1)
    card: Any = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("hip", (card.major, card.minor), 64 * 1024, card.multi_processor_count)
    return Target("cuda", (card.major, card.minor), card.shared_memory_per_block_optin, card.multi_processor_count)


@contextlib.contextmanager
def on_device(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":  # Triton launches on the current device
            stack.enter_context(torch.cuda.device(device))
        if torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        yield
