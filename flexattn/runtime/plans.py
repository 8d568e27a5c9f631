"""Runs a planner's plan for some operands, and has it write one if none fits.

A planner's arguments are the whole key: its settings and the environment by their values, and its operands by the
conditions that it came upon. Lengths, strides and addresses are run-time values, so a new length needs no new plan.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from flexattn import torch_private
from flexattn.compiler.target import on_device
from flexattn.errors import warn_once
from flexattn.runtime import launches
from flexattn.runtime.environment import Environment
from flexattn.runtime.launches import Launch
from flexattn.runtime.script import Plan, Script

#: As `steps` describes it. It returns tensors, or tuples or lists of them.
Planner = Callable[..., Any]

#: Gives a planner and its settings, for the same operands, whose kernels will soon be wanted too
Sequel = Callable[[Any, Any], tuple[Planner, Hashable]]

#: Of one key. They differ in dtypes, head dims, alignment, and sizes that are 1 or pass some threshold.
_MOST_PLANS = 32


@functools.lru_cache(maxsize=1024)
def plans_for(planner: Planner, settings: Hashable, environment: Environment) -> list[Plan]:
    """The one that ran last is the first."""
    return []


def run(
    planner: Planner,
    settings: Hashable,
    environment: Environment,
    operands: tuple[Any, ...],
    sequel: Sequel | None = None,
) -> Any:
    index = environment.gpu
    if (index is not None and index != torch_private.current_device()) or torch.is_autocast_enabled(environment.kind):
        with on_device(environment.device):
            return run(planner, settings, environment, operands, sequel)
    stream = 0 if index is None else torch_private.current_stream(index)
    plans = plans_for(planner, settings, environment)
    for plan in plans:
        if (results := plan.run(operands, stream)) is not None:
            if plan is not plans[0]:
                plans[:] = [plan, *[other for other in plans if other is not plan]]
            return results
    plan = _write(planner, settings, environment, operands, sequel)
    plans[:] = [plan, *plans[: _MOST_PLANS - 1]]
    results = plan.run(operands, stream)
    assert results is not None, "a plan holds for the operands that it was written for"
    return results


def _write(
    planner: Planner, settings: Hashable, environment: Environment, operands: tuple[Any, ...], sequel: Sequel | None
) -> Plan:
    script = Script(environment.device)
    results = planner(script, settings, environment, *script.describe(operands))
    if script.launches and launches.compiles_ahead(environment.device):
        foreseen = _launches_of(*sequel(settings, operands), environment, operands) if sequel else []
        launches.compile_all(script.launches, foreseen, environment.device)
    return script.finish(results)


def _launches_of(
    planner: Planner, settings: Hashable, environment: Environment, operands: tuple[Any, ...]
) -> list[Launch]:
    script = Script(environment.device)
    try:
        planner(script, settings, environment, *script.describe(operands))
    except ValueError:
        return []  # the call that it belongs to raises it too
    except Exception as error:
        warn_once(f"flexattn: compiling the backward's kernels later, since looking ahead failed with {error!r}")
        return []
    return script.launches
