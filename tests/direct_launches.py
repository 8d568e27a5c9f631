"""Checks that plans give the driver the very bytes that Triton would, as they are reused for other sizes and layouts.

Its arguments are a backend, the number of calls of each form, and the forms.
"""

import contextlib
import sys
import threading
from unittest import mock

import triton

from flexattn import torch_private
from flexattn.runtime import plans, spec
from flexattn.runtime.script import Script
from flexattn.sparsity import classification
from tests import random_calls
from tests.driver import Driver

#: These leave few kernels to compile.
CHOICES = {
    **{"dim": [64], "kv_heads": [2], "group": [2], "block": [128], "scale": [0.25, 0.5], "page": [16]},
    **{"kv_len": [1024, 1100, 1536], "q_len": [300, 512, 1000], "mask_mod": [None], "is_packed": [False]},
}


@contextlib.contextmanager
def never_freeing():
    """So that no two buffers of a call have the same address."""
    held, allocator, made = [], torch_private.allocator, Script.made

    def holding(function):
        return lambda *arguments: held.append(function(*arguments).contiguous()) or held[-1]

    def holding_allocator(device):
        return lambda *arguments: held.append(allocator(device)(*arguments)) or held[-1]

    def made_and_held(script, shape, dtype, function, *arguments):
        return made(script, shape, dtype, holding(function), *arguments)

    with (
        mock.patch.object(torch_private, "allocator", holding_allocator),
        mock.patch.object(Script, "made", made_and_held),
    ):
        yield


def given_to(driver, backend, directly, calls):
    with driver.launching(backend, directly), never_freeing():
        for form, seed in calls:
            classification._slot.cache_clear()
            if (form, seed) == calls[0]:
                spec._steady_ints.clear()  # so that both runs compile the same ints in
            if not directly:
                plans.plans_for.cache_clear()
            with driver.recording() as seen:
                random_calls.run(form, random_calls.Draw(seed, **CHOICES))
            yield seen


def main(backend, count, *forms):
    driver, calls, compiled_ahead = Driver(), [(form, seed) for form in forms for seed in range(int(count))], []
    is_ahead = lambda: threading.current_thread().name == "flexattn"
    triton.knobs.compilation.listener = lambda src, **_: compiled_ahead.append(is_ahead())
    told = []
    triton.knobs.runtime.launch_enter_hook.add(lambda launch: told.append(launch.get()["name"]))
    direct = list(given_to(driver, backend, True, calls))
    assert told == [launch[0] for seen in direct for launch in seen], "a profiler hears of each launch"
    assert compiled_ahead and all(compiled_ahead), "every kernel is compiled in a thread"
    for call, ours, tritons in zip(calls, direct, list(given_to(driver, backend, False, calls)), strict=True):
        assert ours and ours == tritons, (
            call,
            [pair for pair in zip(ours, tritons, strict=False) if pair[0] != pair[1]][:1],
        )
    print(*sorted({launch[0] for seen in direct for launch in seen}))


if __name__ == "__main__":
    main(*sys.argv[1:])
