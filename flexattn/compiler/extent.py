"""What the mods' parameters range over in one call."""

from typing import NamedTuple

from torch.fx.experimental.symbolic_shapes import statically_known_true

from flexattn.compiler.affine import LONGEST
from flexattn.compiler.ranges import Range
from flexattn.compiler.writer import TABLE_UNIT
from flexattn.runtime.symbols import larger

#: Up to this, the square of a distance fits in 32 bits.
_SHORT = 2**15


class Extent(NamedTuple):
    """A packed batch's lengths are its totals."""

    batch: int
    heads: int
    q_len: int
    kv_len: int
    bottom_right: bool
    packed: bool
    paged: bool = False
    invariant: bool = False  # the mods must be compiled as they would be for any other extent
    chosen: bool = False  # only the pairs of `key_indices` count

    @property
    def reach(self) -> int:
        """A table runs from minus this to this, which covers the tiles that overhang."""
        return (larger(self.q_len, self.kv_len) // TABLE_UNIT + 2) * TABLE_UNIT

    @property
    def limit(self) -> int:
        """A bound on the four sizes. It has few values, and a symbolic size gets no guard that it is likely to fail."""
        if not self.invariant and all(statically_known_true(size <= _SHORT) for size in self[:4]):
            return _SHORT
        return LONGEST if all(bool(size <= LONGEST) for size in self[:4]) else 2**31

    @property
    def has_negative_queries(self) -> bool:
        """As far as the compiler is to know."""
        return self.bottom_right or self.invariant

    def positions(self) -> dict[str, Range]:
        queries = (0, self.q_len - 1)
        if self.bottom_right:
            queries = (-self.q_len if self.packed else self.kv_len - self.q_len, self.kv_len - 1)
        return {"b": (0, self.batch - 1), "h": (0, self.heads - 1), "q": queries, "kv": (0, self.kv_len - 1)}
