"""From the mods' IR to what an attention kernel computes for each pair. Every rewrite goes by the form of the graph."""

import dataclasses
import functools
from collections.abc import Container
from typing import NamedTuple

import torch

from flexattn.compiler import affine, boxes, folding
from flexattn.compiler.affine import REACH, Interval
from flexattn.compiler.ir import (
    BOTH,
    COMPUTED,
    INTEGER_DIVISIONS,
    Builder,
    LoweredMods,
    Node,
    ancestors,
    frontier,
    rewrite,
)
from flexattn.compiler.op_table import OPS
from flexattn.compiler.ranges import Range, Ranges
from flexattn.tracing.worker import in_clean_thread

#: How the index of a captured tensor's gradient depends on position
CONSTANT, BY_QUERY, BY_KEY, BY_DIAGONAL, BY_PAIR, GENERAL = "constant", "query", "key", "diagonal", "pair", "general"

#: What `summing` may make of the last two
OVER_BATCH, BY_KEY_GROUP = "batch", "key group"

#: A term gets a table if it takes about this many instructions. Each table costs memory and a load, so few are made.
_WORTH_A_TABLE = 8
_MOST_TABLES = 8


class Premises(NamedTuple):
    """What the simplifier may assume. None of it changes with ordinary lengths, or new ones would compile again."""

    fast_math: bool  # q, k and v are half precision, so rounding errors of a few float32 ulps are lost anyway
    bottom_right: bool  # q_idx may be negative
    packed: bool  # `b` counts sequences, for each of which a table would need the room of the longest possible
    short: bool  # no length is above `affine.LONGEST`
    positive_floats: tuple[bool, ...]
    few_keys: bool  # a table would span a page table's room, or all keys where some are chosen: far more than are used
    tabulates: bool = True  # a term is rounded otherwise in a table, and some layouts have no room for one
    prefetches: bool = False  # the kernels load their tables ahead, as TRITON's do

    def positions(self) -> dict[str | int, Range]:
        reach = REACH if self.short else 2**31 - 1
        return {"b": (0, 2**31 - 1), "h": (0, 2**31 - 1), "q": (-reach * self.bottom_right, reach), "kv": (0, reach)}


class Table(NamedTuple):
    """A term that is computed before the kernel, once for each query, key or diagonal."""

    kind: str
    term: Node  # for diagonal d, it is evaluated at q = d and kv = 0


class Gradient(NamedTuple):
    """`value` is to be added to the gradient of capture `slot` at `indices`."""

    kind: str
    slot: int
    indices: tuple[Node, ...]
    value: Node
    has_sums: bool = False  # it goes to a sum for each diagonal or query, and to the capture's gradient afterwards
    group_dimension: int = 0  # under `BY_KEY_GROUP`: the one whose index depends on the key,
    groups: int = 1  # and a power of two that its size does not pass


@dataclasses.dataclass(frozen=True, eq=False)
class Simplified:
    """The score is `gain * score`, from the unscaled `product`. `score` and `score_gradient` may be the identity."""

    premises: Premises
    gain: Node
    score: Node | None
    base_2: bool  # log2(e) may be folded into the gain
    masks: dict[str, Interval]  # as a range of keys under "kv", and of queries under "q"
    score_gradient: Node | None
    linear: bool
    gradients: tuple[Gradient, ...]
    tables: tuple[Table, ...]
    notes: tuple[str, ...]  # on the rewrites that cannot be read off the fields above
    tangent: Node | None = None  # the whole score's, with the gain
    tangent_gradient: Node | None = None

    def has_gradient(self, *kinds: str) -> bool:
        return any(gradient.kind in kinds for gradient in self.gradients)

    def inputs_of(self, root: Node) -> frozenset[str]:
        """With those of the tables that it looks up, which may have a row for each batch entry and head."""
        return root.inputs.union(*(self.tables[x.detail].term.inputs for x in ancestors([root]) if x.op == "table"))

    def roots(self, axis: str) -> list[Node | None]:
        values = (gradient.value for gradient in self.gradients)
        return [self.score, *self.masks[axis], self.score_gradient, *values, self.tangent, self.tangent_gradient]


@functools.lru_cache(maxsize=256)
def simplify(mods: LoweredMods, premises: Premises) -> Simplified:
    return in_clean_thread(lambda: _Simplifier(premises).run(mods))


class _Simplifier:
    def __init__(self, premises: Premises) -> None:
        self.premises, self.builder, self.ranges = premises, Builder(), Ranges(premises.positions())
        self.algebra = affine.Algebra() if premises.short else None
        self.folder = folding.Folder(self.algebra, premises.positive_floats)
        self.tables: list[Table] = []
        self.look_ups: dict[Node, Node] = {}
        self.decided, self.has_box = 0, False

    def run(self, mods: LoweredMods) -> Simplified:
        dtype = mods.score.dtype if mods.score else torch.float32
        product, scale = (self.builder.parameter(name, dtype) for name in ("product", "scale"))
        roots = [mods.score, mods.mask, mods.score_gradient, mods.tangent, mods.tangent_gradient]
        roots += [node for read in mods.read_gradients for node in (read.value, *read.indices)]
        scaled = {"score": product * scale}
        if mods.tangent is not None:
            scaled["score_tangent"] = self.builder.parameter("product_tangent", dtype) * scale
        scores = {x: scaled[x.detail] for x in ancestors(roots) if x.op == "parameter" and x.detail in scaled}
        copies = rewrite(roots, scores, self.builder, self.constant_folded)

        # The score comes first, so that it gets the same tables in the forward and the backward.
        score = folding.Score(scale, product, moderate=True)
        if mods.score is not None:
            score = folding.Score(scale.like(1), self.tabulated(copies[mods.score]), moderate=False)
            score = self.folder.score(score.value) if self.premises.fast_math else score
        masks = {axis: self.interval(mods.mask and copies[mods.mask], axis) for axis in ("kv", "q")}
        score_gradient = mods.score_gradient and self.smoothed(copies[mods.score_gradient])
        gradients = []
        for read in mods.read_gradients:
            indices = tuple(copies[index] for index in read.indices)
            kind = self.kind_of(indices)
            has_sums = kind in (BY_DIAGONAL, BY_QUERY) and self.algebra is not None and self.has_room(indices)
            gradients.append(Gradient(kind, read.slot, indices, self.summand(copies[read.value]), has_sums))
        value = None if score.value is product else score.value
        tangent, its_gradient = (root and self.smoothed(copies[root]) for root in (mods.tangent, mods.tangent_gradient))
        rest = (score_gradient, mods.linear, tuple(gradients), tuple(self.tables), self.notes(), tangent, its_gradient)
        return Simplified(self.premises, score.gain, value, score.moderate, masks, *rest)

    def notes(self) -> tuple[str, ...]:
        notes = {
            f"operations on constants, or with a known outcome, folded: {self.decided}": self.decided,
            "factors and summands are gathered by row, by column and by tile": self.folder.regrouped,
            "distances become floats once a row and once a column, from the tile's origin": self.folder.distances,
            "the limits on several of the key's coordinates are tested in one word": self.has_box,
        }
        return tuple(note for note, applies in notes.items() if applies)

    def constant_folded(self, node: Node) -> Node:
        result = node
        if node.op == "where":
            result = Node.where(*node.args)
        elif node.op == "cast":
            result = node.args[0].to(node.dtype)
        elif node.op in OPS and all(arg.op == "constant" for arg in node.args):
            value = OPS[node.op].torch(*(torch.tensor(arg.detail, dtype=arg.dtype) for arg in node.args))
            result = self.builder.constant(value.item(), node.dtype)
        elif node.op in ("lt", "le") and (outcomes := self.ranges[node])[0] == outcomes[1]:
            result = self.builder.constant(outcomes[0], torch.bool)
        elif node.op in ("and", "or") and node.dtype == torch.bool:
            for known, other in (node.args, node.args[::-1]):
                if known.op == "constant":
                    result = other if known.detail == (node.op == "and") else known
        self.decided += result is not node
        return result

    def smoothed(self, root: Node) -> Node:
        root = self.tabulated(root)
        return self.folder.fold(root) if self.premises.fast_math else root

    def summand(self, value: Node) -> Node:
        """It is summed in float32, so it need not be rounded to a half-precision capture's dtype first."""
        is_rounded = value.op == "cast" and value.dtype.itemsize == 2 and value.args[0].dtype == torch.float32
        return self.smoothed(value.args[0] if is_rounded and self.premises.fast_math else value)

    def interval(self, mask: Node | None, axis: str) -> Interval:
        parts = self.algebra.solve(mask, axis) if self.algebra and mask else Interval(None, None, mask)
        box = parts.rest and boxes.packed(parts.rest, self.ranges, self.premises.prefetches)
        self.has_box |= box is not None
        return parts._replace(rest=parts.rest and self.tabulated(box or parts.rest))

    def kind_of(self, nodes: tuple[Node, ...]) -> str:
        """How they depend on position, together."""
        varying = [node for node in nodes if node.axes]
        axes = frozenset().union(*(node.axes for node in varying))
        if axes != BOTH:
            return BY_QUERY if "q" in axes else BY_KEY if axes else CONSTANT
        if self.algebra and self.has_room(nodes) and all(map(self.algebra.is_diagonal, varying)):
            return BY_DIAGONAL
        return BY_PAIR if names_each_pair(nodes) else GENERAL

    def has_room(self, nodes: tuple[Node, ...]) -> bool:
        return not self.premises.few_keys and not (self.premises.packed and any("b" in node.inputs for node in nodes))

    def deserves_table(self, node: Node) -> bool:
        if node.inputs & COMPUTED or not node.axes or not self.algebra:
            return False
        if not self.premises.tabulates or not self.has_room((node,)):
            return False
        if node.axes == BOTH and not self.algebra.is_diagonal(node):
            return False
        return _work(node, ()) >= _WORTH_A_TABLE

    def tabulated(self, root: Node) -> Node:
        terms = frontier([root], self.deserves_table)
        needed = set(ancestors([root], terms.__contains__))
        for term in terms:
            if term.axes != BOTH and _work(term, needed - {term}) < _WORTH_A_TABLE:
                continue  # such as a window's end, beside its start
            if term not in self.look_ups and len(self.tables) < _MOST_TABLES:
                kind = self.kind_of((term,))
                place = affine.stepwise(affine.Form(1, -1, 0, ()), term) if kind == BY_DIAGONAL else term.axes
                args = tuple(self.builder.parameter(arg) if isinstance(arg, str) else arg for arg in place)
                self.look_ups[term] = self.builder.node("table", args, term.dtype, len(self.tables))
                self.tables.append(Table(kind, term))
        return rewrite([root], self.look_ups, self.builder)[root]


def names_each_pair(indices: tuple[Node, ...]) -> bool:
    return {index.detail for index in indices if index.op == "parameter"} >= BOTH


def _work(term: Node, known: Container[Node]) -> int:
    """About how many instructions each position takes, given the `known` nodes."""
    parts = ancestors([term], lambda part: not part.axes or part in known)
    return sum(_cost(part) for part in parts if part.axes and part.args and part not in known)


def _cost(node: Node) -> int:
    if node.op == "read":  # on a diagonal, its index is wrapped and checked for each pair
        return _WORTH_A_TABLE if node.axes == BOTH else 3
    if node.op in INTEGER_DIVISIONS:
        return 3 if node.args[1].op == "constant" else _WORTH_A_TABLE
    return _WORTH_A_TABLE if node.op in OPS and OPS[node.op].costly else 1
