"""A mask over whole blocks: IR that says whether all of a block's pairs are surely visible, and whether any may be.

A term of the queries alone, or of the keys alone, is evaluated at each of a block's positions, which `q` and `kv` hold.
So its bounds are exact, whatever it reads. Only what joins the two needs interval rules.
"""

import functools
import math

import torch

from flexattn.compiler import interval_rules as rules
from flexattn.compiler.interval_rules import Bounds
from flexattn.compiler.ir import BOTH, Builder, Node, ancestors, frontier, rewrite
from flexattn.compiler.op_table import OPS
from flexattn.tracing.worker import in_clean_thread

_OTHER_RULES: dict[str, rules.Rule] = {"cast": rules.cast, "read": rules.at_a_point}


@functools.lru_cache(maxsize=256)
def over_blocks(mask: Node, fault: Node | None = None) -> Bounds:
    """It also takes `q_low`, `q_high`, `kv_low` and `kv_high`, each block's first and last position.

    A block that may hold a `fault` is left undecided.
    """

    def analyse() -> Bounds:
        copies = rewrite([mask, fault], {}, Builder())
        return _over_blocks(copies[mask], fault and copies[fault])

    return in_clean_thread(analyse)


@functools.lru_cache(maxsize=256)
def summaries(mask: Node) -> dict[str, list[Node]]:
    """For each axis, the minima and maxima over a block's positions that `over_blocks` rests on."""
    nodes = frontier(over_blocks(mask), lambda node: node.op in ("lowest", "highest"))
    return {axis: [node for node in nodes if axis in node.axes] for axis in ("q", "kv")}


def summaries_a_block(mask: Node) -> int:
    return max(map(len, summaries(mask).values()))


def _over_blocks(mask: Node, fault: Node | None) -> Bounds:
    bounds: dict[Node, Bounds] = {}
    for node in ancestors([mask, fault]):
        if node.axes != BOTH:
            bounds[node] = _evaluated(node)
        else:
            rule = _OTHER_RULES.get(node.op) or OPS[node.op].bounds
            bounds[node] = rule(node, *(bounds[arg] for arg in node.args))
    if fault is None:
        return bounds[mask]
    return Bounds(bounds[mask].low & ~bounds[fault].high, bounds[mask].high | bounds[fault].high)


def _evaluated(node: Node) -> Bounds:
    """For a term that varies along one axis at most."""
    dtype = rules.bounds_dtype(node.dtype)
    if node.op == "parameter" and node.axes:
        return Bounds(*(node.builder.parameter(f"{node.detail}_{end}").to(dtype) for end in Bounds._fields))
    low = high = node.to(dtype if node.dtype.is_floating_point else torch.promote_types(node.dtype, torch.int32))
    if node.dtype.is_floating_point and node.axes:  # a minimum may skip NaN
        low, high = low.eq(low).where(low, -math.inf), high.eq(high).where(high, math.inf)
    if node.axes:
        low, high = low.apply("lowest"), high.apply("highest")
    if node.dtype.is_floating_point:
        return rules.settled(node, *(rules.widened(low, high) if node.op == "mul" else (low, high)))
    return Bounds(low.to(dtype), high.to(dtype))
