"""Computes in 32 bits each int64 operation whose operands and result are sure to fit. No value changes."""

import functools
from collections.abc import Sequence

import torch

from flexattn.compiler import ranges
from flexattn.compiler.ir import INTEGER_DIVISIONS, Builder, LoweredMods, Node, ReadGradient, ancestors
from flexattn.compiler.lowering import SMALL_INT
from flexattn.compiler.ranges import Range, Ranges
from flexattn.tracing.worker import in_clean_thread

_SHIFTS = ("shift_left", "shift_right")


@functools.lru_cache(maxsize=256)
def narrowed(mods: LoweredMods, limit: int, bottom_right: bool) -> LoweredMods:
    """For calls none of whose batch size, heads and lengths is above `limit`."""
    return in_clean_thread(lambda: _Narrowing(limit, bottom_right).run(mods))


class _DividingRanges(Ranges):
    """A division by 0 has no result to keep. Bounds checks cannot rest on that, so `Ranges` knows nothing here."""

    def combine(self, op: str, args: Sequence[Range]) -> Range | None:
        if op in INTEGER_DIVISIONS and args[1][0] <= 0:
            largest = max(map(abs, args[0]))
            return -largest, largest
        return super().combine(op, args)


class _Narrowing:
    def __init__(self, limit: int, bottom_right: bool) -> None:
        self.given: dict[str | int, Range] = dict.fromkeys(("b", "h", "kv"), (0, limit - 1))
        self.given["q"] = (-limit * bottom_right, limit - 1)
        self.ranges, self.builder = _DividingRanges(self.given), Builder()
        self.copies: dict[Node, Node] = {}  # an int64's may be int32

    def run(self, mods: LoweredMods) -> LoweredMods:
        roots = [mods.score, mods.mask, mods.score_gradient, mods.tangent, mods.tangent_gradient]
        nodes = ancestors(roots + [node for read in mods.read_gradients for node in (read.value, *read.indices)])
        self.given |= {n.detail: (-SMALL_INT, SMALL_INT) for n in nodes if n.op == "int" and n.dtype == torch.int32}
        for node in nodes:
            self.copies[node] = self.copy(node)
        score, mask, score_gradient, *of_tangents = (root and self.copies[root] for root in roots)
        reads = tuple(
            ReadGradient(read.slot, tuple(map(self.narrowest, read.indices)), self.copies[read.value])
            for read in mods.read_gradients
        )
        return LoweredMods(score, mask, score_gradient, reads, mods.linear, *of_tangents)

    def narrowest_dtype(self, node: Node) -> torch.dtype:
        return torch.int32 if node.dtype == torch.int64 and ranges.fits(self.ranges[node], torch.int32) else node.dtype

    def narrowest(self, node: Node) -> Node:
        return self.copies[node].to(self.narrowest_dtype(node))

    def copy(self, node: Node) -> Node:
        dtype = self.narrowest_dtype(node)
        if not node.dtype.is_floating_point and all(self.copies[arg].op == "constant" for arg in node.args):
            low, high = self.ranges[node]
            if low == high and node.op != "parameter":
                return self.builder.constant(low, dtype)
        if node.op == "read" or not node.args:
            return self.builder.node(node.op, tuple(map(self.narrowest, node.args)), node.dtype, node.detail)
        if node.op == "cast":
            return self.narrowest(node.args[0]).to(dtype)
        fit = all(self.narrowest_dtype(part) != torch.int64 for part in (node, *node.args))
        if fit and not (node.op in _SHIFTS and self.ranges[node.args[1]][1] > 31):
            args = tuple(map(self.narrowest, node.args))
        else:
            args, dtype = tuple(self.copies[arg].to(arg.dtype) for arg in node.args), node.dtype
        return Node.where(*args) if node.op == "where" else self.builder.node(node.op, args, dtype, node.detail)
