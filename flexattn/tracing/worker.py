"""A thread in which PyTorch behaves as it does at start-up.

Graph capture is asked for from inside custom operators, `no_grad`, `inference_mode`, autocast, checkpointing and
PyTorch's own tracers. Under some of these autograd silently records nothing. All of that state is thread-local.
"""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_Jobs = SimpleQueue[tuple[Callable[[], Any], Future[Any]]]


@functools.cache
def _jobs() -> _Jobs:
    # A daemon that never ends: torch 2.11 crashes in the next backward once a thread that used autograd has exited,
    # and an executor would refuse the work of threads that outlive the main one.
    jobs: _Jobs = SimpleQueue()
    threading.Thread(target=_serve, args=(jobs,), name="flexattn", daemon=True).start()
    return jobs


def _serve(jobs: _Jobs) -> None:
    while True:
        _run(*jobs.get())


def _run(function: Callable[[], T], result: Future[T]) -> None:
    try:
        result.set_result(function())
    except BaseException as error:
        result.set_exception(error)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_jobs.cache_clear)


def in_clean_thread(function: Callable[[], T]) -> T:
    result: Future[T] = Future()
    _jobs().put((function, result))
    return result.result()
