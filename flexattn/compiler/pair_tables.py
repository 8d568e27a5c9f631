"""Gathers that the whole batch shares, such as `t[index[q, kv], h]`, are done once, into a table of pairs.

The attention kernels take such a table for one more captured tensor, which they read a tile at a time. Its gradient is
handed out afterwards.
"""

import functools
from typing import NamedTuple

from flexattn.compiler.affine import Algebra
from flexattn.compiler.ir import BOTH, COMPUTED, Builder, LoweredMods, Node, ReadGradient, frontier, rewrite
from flexattn.compiler.writer import reads_a_tile


class PairTable(NamedTuple):
    gather: Node
    slot: int  # among the captures
    learns: bool  # the gather's gradient goes through the table's


def indices_of(gather: Node) -> tuple[str, ...]:
    """The parameters by which its table is read."""
    return ("h", "q", "kv") if "h" in gather.inputs else ("q", "kv")


@functools.lru_cache(maxsize=256)
def shared_gathers(mods: LoweredMods) -> tuple[Node, ...]:
    """Without those on a diagonal, which get a smaller table."""
    algebra = Algebra()
    is_shared = lambda node: node.op == "read" and node.axes == BOTH and not node.inputs & {"b", *COMPUTED}
    return tuple(x for x in frontier([mods.score], is_shared) if not reads_a_tile(x) and not algebra.is_diagonal(x))


@functools.lru_cache(maxsize=256)
def through_tables(mods: LoweredMods, first_slot: int, may_learn: bool) -> tuple[LoweredMods, tuple[PairTable, ...]]:
    """Each of the `shared_gathers` gets a slot, from the first one on."""
    builder, learned = Builder(), {(read.slot, read.indices) for read in mods.read_gradients if may_learn}
    tables = [PairTable(x, n, (x.detail, x.args) in learned) for n, x in enumerate(shared_gathers(mods), first_slot)]
    reads = {
        gather: builder.node("read", tuple(map(builder.parameter, indices_of(gather))), gather.dtype, slot)
        for gather, slot, _ in tables
    }
    roots = [mods.score, mods.mask, mods.score_gradient]
    copies = rewrite(roots + [x for read in mods.read_gradients for x in (read.value, *read.indices)], reads, builder)
    places = {(x.gather.detail, x.gather.args): (x.slot, reads[x.gather].args) for x in tables if x.learns}
    gradients = tuple(
        ReadGradient(*places.get((x.slot, x.indices), (x.slot, tuple(copies[i] for i in x.indices))), copies[x.value])
        for x in mods.read_gradients
    )
    score, mask, score_gradient = (root and copies[root] for root in roots)
    return LoweredMods(score, mask, score_gradient, gradients, mods.linear), tuple(tables)
