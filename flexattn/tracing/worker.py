"""A thread in which PyTorch behaves as it does at start-up.

Graph capture is asked for from inside custom operators, `no_grad`, `inference_mode`, autocast, checkpointing and
PyTorch's own tracers. Under some of these autograd silently records nothing. All of that state is thread-local.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


@functools.cache
def _executor() -> ThreadPoolExecutor:
    # Never shut down: torch 2.11 crashes in the next backward once a thread that used autograd has exited.
    return ThreadPoolExecutor(1, thread_name_prefix="flexattn")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)


def in_clean_thread(function: Callable[[], T]) -> T:
    return _executor().submit(function).result()
