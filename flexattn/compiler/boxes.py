"""Masks that hold several coordinates of the key within limits of the query's, as a neighbourhood's does.

The coordinates become fields of one word, each under a guard bit. One subtraction then sets the bit of each lower
limit that is broken, and one addition that of each upper limit. A kernel so loads only one word for each key.
"""

import functools
import operator

import torch

from flexattn.compiler.affine import conjuncts
from flexattn.compiler.ir import INTEGER_DIVISIONS, Node, ancestors
from flexattn.compiler.ranges import Ranges

_WORD_BITS = 31


def packed(mask: Node, ranges: Ranges, prefetches: bool) -> Node | None:
    """The same mask, if it has several coordinates. Shifts alone are cheaper, unless the kernel `prefetches` words."""
    boxed: dict[Node, list[Node]] = {}
    for condition in conjuncts(mask):
        if (coordinate := _coordinate(condition)) is not None and max(map(abs, ranges[coordinate])) < 2**30:
            boxed.setdefault(coordinate, []).append(condition)
    widths = {coordinate: (ranges[coordinate][1] - ranges[coordinate][0] + 1).bit_length() for coordinate in boxed}
    is_costly = any(node.axes and node.op in INTEGER_DIVISIONS for node in ancestors(boxed))
    if len(boxed) < 2 or not (is_costly or prefetches) or sum(widths.values()) + len(widths) > _WORD_BITS:
        return None
    word = lower = upper = mask.builder.constant(0, torch.int32)
    guards, unit = 0, 1
    for coordinate, conditions in boxed.items():
        guard, (least, end) = 1 << widths[coordinate], _limits(coordinate, conditions, ranges)
        word += (coordinate - ranges[coordinate][0]).to(torch.int32) * unit
        lower += (least + (guard - 1)) * unit
        upper += (-end + guard) * unit
        guards, unit = guards + guard * unit, 2 * guard * unit
    inside = (((lower - word) | (upper + word)) & guards).eq(0)
    others = [condition for condition in conjuncts(mask) if _coordinate(condition) not in boxed]
    return functools.reduce(operator.and_, others, inside)


def _coordinate(condition: Node) -> Node | None:
    """The key's side of a comparison of integers, whose other side is the query's."""
    if condition.op not in ("lt", "le") or condition.args[0].dtype not in (torch.int32, torch.int64):
        return None
    by_axes = {arg.axes: arg for arg in condition.args}
    return by_axes.get(frozenset({"kv"})) if frozenset({"q"}) in by_axes else None


def _limits(coordinate: Node, conditions: list[Node], ranges: Ranges) -> tuple[Node, Node]:
    """The first visible value and the end of them, both counted from the coordinate's lowest, and within its span."""
    low, high = ranges[coordinate]
    least, end = (coordinate.builder.constant(limit, torch.int32) for limit in (0, high - low + 1))
    for condition in conditions:
        is_upper = condition.args[0] is coordinate
        limit = condition.args[is_upper].greater(low - 1).lesser(high + 1)
        limit = (limit - low).to(torch.int32) + int(is_upper == (condition.op == "le"))
        least, end = (least, end.lesser(limit.greater(0))) if is_upper else (least.greater(limit), end)
    return least.lesser(high - low + 1), end
