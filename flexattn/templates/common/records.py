"""How kernels name the fields of their tuples.

A `record` is read by attribute. Triton turns a tuple's constants into run-time values when it is assigned or returned,
so a tuple that must keep its constants stays as the host passed it, and is read through named indices.
"""

import dataclasses
from typing import Any

import triton
import triton.language as tl

# In a pair of sizes, such as a tile's or a block's
HEIGHT = tl.constexpr(0)
WIDTH = tl.constexpr(1)


@dataclasses.dataclass(frozen=True)
class _Constructor:
    kind: Any

    def __call__(self, *fields: Any, **named: Any) -> Any:
        return self.kind(*fields, **named)

    def __repr__(self) -> str:
        name, fields, defaults = self.kind.__name__, self.kind._fields, tuple(self.kind._field_defaults.values())
        return f"__import__('collections').namedtuple({name!r}, {fields!r}, defaults={defaults!r})"


def record(kind: type) -> Any:
    """Lets a portable kernel build this `NamedTuple`.

    Inductor copies a kernel's source into a module of its own. It leaves classes behind but takes each constant's
    `repr`, so the class becomes a constant whose `repr` defines it again.
    """
    return tl.constexpr(_Constructor(kind))


@triton.constexpr_function
def is_given(part):
    """For an optional tuple or pointer. An absent tuple is `(0,)`, and an absent pointer 0 or None.

    It may not be None in a record that a function returns, which Triton 3.6 refuses.
    """
    if isinstance(part, (tuple, tl.tuple)):
        return len(part) > 1
    return isinstance(part, tl.tensor) and part.dtype.is_ptr()
