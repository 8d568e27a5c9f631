"""Finds the captured gradients that are better summed outside the pass for dk and dv, given a call's sizes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from flexattn.compiler.ir import BOTH, COMPUTED, Builder
from flexattn.compiler.simplify import BY_KEY_GROUP, BY_PAIR, GENERAL, OVER_BATCH, Gradient, Simplified

#: The pass for dq has registers for so many sums a query.
_MOST_GROUPS = 128


def rerouted(
    mods: Simplified, shapes: Sequence[Sequence[int]], may_walk_batch: Callable[[], bool], may_group: bool
) -> Simplified:
    """Sizes are looked at only for such a gradient: under `torch.compile`, each comparison of them becomes a guard."""
    gradients: list[Gradient] = []
    groups: list[int] = []
    for gradient in mods.gradients:
        is_shared = not any(index.inputs & {"b", *COMPUTED} for index in gradient.indices)
        if gradient.kind in (BY_PAIR, GENERAL) and is_shared and may_walk_batch():
            gradient = gradient._replace(kind=OVER_BATCH)
        elif gradient.kind == GENERAL and may_group and (dimension := _key_dimension(gradient)) is not None:
            size = shapes[gradient.slot][dimension]
            width = next((width for width in (16, 32, 64, 128) if size <= width), 2 * _MOST_GROUPS)
            if max([width, *groups]) * (len(groups) + 1) <= _MOST_GROUPS:  # each gets the room of the widest
                gradient = gradient._replace(kind=BY_KEY_GROUP, group_dimension=dimension, groups=width)
                groups.append(width)
        gradients.append(gradient)
    return _with_gradients(mods, tuple(gradients))


def _key_dimension(gradient: Gradient) -> int | None:
    """The only one whose index depends on the key, if that depends on no query."""
    found = [dimension for dimension, index in enumerate(gradient.indices) if "kv" in index.axes]
    return found[0] if len(found) == 1 and gradient.indices[found[0]].axes != BOTH else None


def by_column(gradient: Gradient) -> Gradient:
    """With its group's index as a parameter of its own, which counts the columns of the sums."""
    indices = list(gradient.indices)
    indices[gradient.group_dimension] = Builder().parameter("kv_group")
    return gradient._replace(indices=tuple(indices))


@functools.lru_cache(maxsize=256)
def _with_gradients(mods: Simplified, gradients: tuple[Gradient, ...]) -> Simplified:
    return mods if gradients == mods.gradients else dataclasses.replace(mods, gradients=gradients)
