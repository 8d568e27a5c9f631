"""Finds the masks that are a window: all they do is bound `kv_idx - q_idx`. A causal mask is one, open to the left.

A kernel finds a window's tiles by arithmetic, so such a call needs neither block states nor a work list.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from flexattn.compiler import affine, lowering
from flexattn.compiler.affine import Form
from flexattn.compiler.ir import Node
from flexattn.compiler.lowering import IntKinds
from flexattn.runtime.symbols import larger, smaller

#: No distance reaches this, and positions can be added to it in int32.
FAR = 4 * affine.REACH


class Window(NamedTuple):
    """The least and the most that `kv_idx - q_idx` is at a visible pair, within `FAR`. None is no limit."""

    first: int | None
    last: int | None

    @property
    def limits(self) -> tuple[int, int]:
        return -FAR if self.first is None else self.first, FAR if self.last is None else self.last


def _conditions(mask: Node | None) -> list[Form] | None:
    """Forms that are all at least 0 just where the mask shows a pair, if they make a window."""
    forms = [] if mask is None else affine.Algebra().inequalities(mask)
    is_limit = lambda form: abs(form.kv) == 1 and form.q == -form.kv and all(t.op == "int" for _, t in form.terms)
    return forms if forms is not None and all(map(is_limit, forms)) else None


@functools.lru_cache(maxsize=256)
def is_window(program: str) -> bool:
    """Unless its ints or the lengths are huge. A program whose mask hides nothing counts."""
    return _conditions(lowering.outline(program).mask) is not None


@functools.lru_cache(maxsize=256)
def _conditions_for(program: str, ints: IntKinds) -> list[Form] | None:
    return _conditions(lowering.lower(program, ints).mask)


def window_of(program: str, ints: Sequence[int], lengths: Sequence[int]) -> Window | None:
    """None if the mask is no window, or there is none."""
    if not is_window(program) or not (forms := _conditions_for(program, tuple(map(lowering.int_dtype, ints)))):
        return None
    if not all(bool(length <= affine.LONGEST) for length in lengths):
        return None
    limits: dict[int, list[int]] = {1: [], -1: []}
    for form in forms:
        rest = sum((factor * ints[term.detail] for factor, term in form.terms), form.constant)
        limits[form.kv].append(larger(-FAR, smaller(FAR, -form.kv * rest)))
    joins = ((larger, limits[1]), (smaller, limits[-1]))
    return Window(*(functools.reduce(join, found) if found else None for join, found in joins))
