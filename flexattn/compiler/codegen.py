"""The Triton functions that a template takes as `MODS`: for attention, a mask's building, the tables and the checks."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flexattn.compiler import gradient_code, intervals, simplify
from flexattn.compiler.bounds import Faults
from flexattn.compiler.ir import BOTH, COMPUTED, Node, ancestors, frontier
from flexattn.compiler.pair_tables import PairTable
from flexattn.compiler.ranges import NEVER_NEGATIVE, Ranges
from flexattn.compiler.simplify import Simplified
from flexattn.compiler.writer import (
    PLACE,
    TILE,
    Dialect,
    Operand,
    Proofs,
    Scope,
    Writer,
    decisive,
    reads_a_tile,
    type_name,
)

#: The most terms that are kept in registers across a kernel's loop
_MOST_HOISTED = 12

#: The tiles that a kernel with tangents appends to the terms
_OF_TANGENTS = ("product_tangent", "tangent_grad")


@dataclasses.dataclass(frozen=True, eq=False)
class ModSource:
    text: str
    bundle: str  # the tuple that a template takes as `MODS`
    operands: tuple[Operand, ...]


class Kernel(NamedTuple):
    key_rows: bool  # it keeps its keys, and streams through the queries
    gluon: bool = False  # each load stays in the layout of the scores, where plain Triton would choose one for it
    spare_tiles: float = 0  # the registers that it has for loads issued ahead of the product, in tiles of float32
    over_batch: bool = False  # it is the pass for the gradients of that kind
    head_rows: bool = False  # a tile's rows are one query's heads, and its backward sums every kind of gradient
    measures: bool = False  # it is such a backward's first pass, for sums in fixed point
    gathers_queries: bool = False  # it is such a backward, but with the heads of several queries in a tile

    @property
    def gradient_kinds(self) -> tuple[str, ...]:
        """Those that it sums, if it is part of a backward."""
        if not self.key_rows:
            return (simplify.OVER_BATCH if self.over_batch else simplify.BY_KEY_GROUP,)
        by_position = (simplify.BY_QUERY, simplify.BY_KEY, simplify.BY_DIAGONAL, simplify.BY_PAIR)
        return simplify.CONSTANT, *by_position, simplify.GENERAL

    @property
    def streamed(self) -> str:
        return "q" if self.key_rows else "kv"


def _source(scope: Scope, functions: dict[str, str], *constants: object, **last: str) -> ModSource:
    """The bundle has the functions, the constants, and the `last` functions."""
    names = [[name if text else "None" for name, text in group.items()] for group in (functions, last)]
    entries, texts = [*names[0], *map(repr, constants), *names[1]], filter(None, (functions | last).values())
    return ModSource("\n\n".join(texts), f"({', '.join(entries)},)", tuple(scope.operands))


@functools.lru_cache(maxsize=256)
def for_mask(mask: Node, dialect: Dialect) -> ModSource:
    """As `templates.common.classify` takes it."""
    scope = Scope(dialect, Ranges(NEVER_NEGATIVE))
    verdict = intervals.over_blocks(mask)
    pairs, blocks = Writer(scope, decisive([mask])), Writer(scope, decisive(verdict))
    summarisers = {}
    for axis, nodes in intervals.summaries(mask).items():
        writer = Writer(scope, blocks.exact)
        for number, node in enumerate(nodes):  # each travels as 64 bits
            wide = "tl.float64" if node.dtype.is_floating_point else "tl.int64"
            writer.lines.append(
                f"tl.store(place + {number}, {writer.value(node)}.to({wide}).to(tl.int64, bitcast=True))"
            )
            loaded = f"tl.load(of_{axis} + {number}).to({wide}, bitcast=True)"
            blocks.names[node] = blocks.assign(f"{loaded}.to({type_name(node.dtype)})")
        signature = f"summarise_{axis}(b, h, {axis}, place, operands)"
        summarisers[f"summarise_{axis}"] = writer.function(signature) if nodes else ""
    signature = "over_blocks(b, h, q_low, q_high, kv_low, kv_high, of_q, of_kv, operands)"
    functions = {
        "mask_mod": pairs.function("mask_mod(b, h, q, kv, operands)", pairs.value(mask)),
        "over_blocks": blocks.function(signature, ", ".join(map(blocks.value, verdict))),
        **summarisers,
    }
    return _source(scope, functions)


@functools.lru_cache(maxsize=256)
def for_faults(faults: Faults, dialect: Dialect) -> ModSource:
    """As `templates.common.check_reads` takes it."""
    roots = {
        "any_outside": faults.anywhere if faults.shows_on_borders else None,
        "is_visible": faults.of_score and faults.mask,
        "mask_fault": faults.of_mask,
        "score_fault": faults.of_score,
    }
    scope, functions = Scope(dialect, Ranges(NEVER_NEGATIVE)), {}
    for name, root in roots.items():
        writer = Writer(scope, decisive([root]))
        functions[name] = writer.function(f"{name}(b, h, q, kv, operands)", writer.value(root)) if root else ""
    return _source(scope, functions, faults.divides)


@functools.lru_cache(maxsize=256)
def for_tables(mods: Simplified, dialect: Dialect) -> ModSource:
    """Fills the tables."""
    terms = [table.term for table in mods.tables]
    writer = _position_writer(dialect, terms)
    for number, table in enumerate(mods.tables):
        _move_to(writer, table.kind)
        value = writer.value(table.term)
        writer.lines.append(f"tl.store({writer.origin('table', number, [table.term])} + position, {value})")
    return _source(writer.scope, {"fill_tables": writer.function("fill_tables(b, h, position, operands)")})


@functools.lru_cache(maxsize=256)
def for_sums(mods: Simplified, dialect: Dialect) -> ModSource:
    """Adds each diagonal's or query's sum to the element that it reads."""
    writer = _position_writer(dialect, [index for gradient in mods.gradients for index in gradient.indices])
    _move_to(writer, simplify.BY_DIAGONAL)
    for number, gradient in enumerate(mods.gradients):
        if gradient.has_sums:
            total = f"tl.load({writer.origin('sums', number, gradient.indices)} + position)"
            shared = [name for name in "bh" if not any(name in index.inputs for index in gradient.indices)]
            once = f"tl.where({' + '.join(['position * 0', *shared])} == 0, {total}, 0)"
            gradient_code.add_to_gradient(writer, gradient, writer.assign(once))
    return _source(writer.scope, {"hand_out": writer.function("hand_out(b, h, position, operands)")})


@functools.lru_cache(maxsize=256)
def for_pair_table(table: PairTable, dialect: Dialect, hands_out: bool) -> ModSource:
    """As `templates.common.rows.each_pair` takes it. It fills the table, or hands out its gradient."""
    gather, writer = table.gather, _position_writer(dialect, [table.gather])
    if hands_out:
        total = writer.assign("tl.load(element, mask=inside, other=0.0)")
        gradient = simplify.Gradient(simplify.GENERAL, gather.detail, gather.args, gather)
        gradient_code.add_to_gradient(writer, gradient, total)
    else:
        writer.lines.append(f"tl.store(element, {writer.value(gather)}, mask=inside)")
    return _source(writer.scope, {"at_pairs": writer.function("at_pairs(h, q, kv, element, inside, operands)")})


def _position_writer(dialect: Dialect, roots: Sequence[Node]) -> Writer:
    return Writer(Scope(dataclasses.replace(dialect, fast_math=False), Ranges({})), decisive(roots))


def _move_to(writer: Writer, kind: str) -> None:
    writer.lines.append(f"q, kv = position, position * {int(kind == simplify.BY_KEY)}")
    writer.names.clear()


@functools.lru_cache(maxsize=256)
def for_attention(
    mods: Simplified,
    dialect: Dialect,
    kernel: Kernel,
    proofs: Proofs,
    score_fault: Node | None = None,
    mask_fault: Node | None = None,
) -> ModSource:
    """As `templates.common.scores` describes it."""
    stages = _Stages(mods, dialect, kernel, proofs)
    mask = mods.masks[kernel.streamed]
    functions = {
        "hoist": stages.hoist(),
        "fetch": stages.fetch(),
        "score_mod": stages.function("score_mod", "product, ", mods.score),
        "first_visible": stages.function("first_visible", "", mask.first),
        "last_visible": stages.function("last_visible", "", mask.last),
        "mask_mod": stages.function("mask_mod", "", mask.rest),
        "score_gradient": stages.function("score_gradient", "product, grad, ", mods.score_gradient),
        "capture_gradients": (summing := stages.summing()).in_loop,
        "carried_gradients": summing.after_loop,
        "score_fault": stages.fault("score_fault", score_fault),
        "mask_fault": stages.fault("mask_fault", mask_fault),
    }
    keeps_zeros = _keeps_zeros(mods.score_gradient)
    constants = (summing.carried, mods.linear, mods.base_2, kernel.gluon, keeps_zeros, dialect.bounded, summing.columns)
    of_tangents = {} if mods.tangent is None else {"tangent": mods.tangent, "tangent_gradient": mods.tangent_gradient}
    last = {name: stages.function(name, "product, ", root) for name, root in of_tangents.items()}
    return _source(stages.scope, functions, *constants, **last)


def _keeps_zeros(gradient: Node | None) -> bool:
    """Whether it is the weight times sums and products of tanh(factor * product), as a soft-cap's is. That is finite
    at hidden pairs too."""
    bounded = lambda node: node.op == "tanh" or not node.axes
    outer = [node for node in ancestors([gradient], bounded) if node.axes]
    inner = [
        node for node in ancestors([n.args[0] for n in outer if n.op == "tanh"], lambda n: not n.axes) if node.axes
    ]
    is_outer = lambda node: node.op in ("add", "sub", "mul", "tanh") or node.detail == "grad"
    is_pure = all(node.op != "read" for node in ancestors([gradient]))
    return is_pure and all(map(is_outer, outer)) and all(node.op == "mul" or node.detail == "product" for node in inner)


@functools.lru_cache(maxsize=256)
def loads_in_loop(mods: Simplified, kernel: Kernel) -> list[Node]:
    nodes = ancestors(mods.roots(kernel.streamed))
    return [node for node in nodes if node.op in ("read", "table") and kernel.streamed in node.axes]


def _loads_in_place(mods: Simplified, kernel: Kernel) -> set[Node]:
    """The loop's scattered loads, but for those that an index needs: the pipeliner would run one of those for a tile
    that is not there."""
    loads = loads_in_loop(mods, kernel)
    indices = [index for load in loads for index in load.args] + [i for x in mods.gradients for i in x.indices]
    suits = lambda load: not reads_a_tile(load) if load.op == "read" else load.dtype == torch.float32
    return {load for load in loads if load.axes == BOTH and suits(load)} - set(ancestors(indices))


def hoisted(mods: Simplified, kernel: Kernel) -> list[Node]:
    """The terms that are the same in each tile of a kernel's loop. A walk over the batch keeps the loads that its
    entries share, with one at most for each pair."""
    if kernel.over_batch:
        is_shared = lambda node: node.op in ("read", "table") and not mods.inputs_of(node) & {"b", *COMPUTED}
        loads = frontier(mods.roots(kernel.streamed), is_shared)
        return ([x for x in loads if x.axes == BOTH][:1] + [x for x in loads if x.axes != BOTH])[:_MOST_HOISTED]
    steady = frontier(mods.roots(kernel.streamed), lambda node: kernel.streamed not in node.axes)
    return [node for node in steady if node.args or node.op == "read"][:_MOST_HOISTED]


class _Stages:
    """Writes the functions of one attention kernel. Each is given what `hoist` and `fetch` have computed."""

    def __init__(self, mods: Simplified, dialect: Dialect, kernel: Kernel, proofs: Proofs) -> None:
        self.mods, self.kernel, self.proofs = mods, kernel, proofs
        self.scope = Scope(dialect, Ranges(mods.premises.positions()), [table.term for table in mods.tables])
        if kernel.gluon:  # a kept query is not its base and step, if it overhangs
            self.scope.stepwise = BOTH if kernel.key_rows else frozenset({"kv"})
        elif dialect.target == "cuda":
            self.scope.in_place = _loads_in_place(mods, kernel)
        self.terms: list[Node] = []
        parameters = (node for node in ancestors(mods.roots(kernel.streamed)) if node.op == "parameter")
        self.of_tangents = [node for node in parameters if node.detail in _OF_TANGENTS]
        # The backward recomputes the score, and must round it exactly as the forward did.
        sure = decisive([mods.score, *mods.masks[kernel.streamed]])
        self.exact = sure | (decisive(mods.roots(kernel.streamed)) - set(ancestors([mods.score])))
        if mods.score is not None and not mods.base_2:  # fused into the next step, a product would miss its maximum
            self.exact |= {mods.score} if mods.score.op == "mul" else set()

    def writer(self, proofs: Proofs | None) -> Writer:
        given = {node: f"terms[{number}]" for number, node in enumerate(self.terms)}
        given |= {node: f"terms[{len(self.terms) + _OF_TANGENTS.index(node.detail)}]" for node in self.of_tangents}
        writer = Writer(self.scope, self.exact, given, proofs)
        writer.lines.append(PLACE)
        return writer

    def hoist(self) -> str:
        """It checks every index, since it also runs for rows and sequences that are not there."""
        writer = self.writer(None)
        self.terms = [self.mods.gain, *hoisted(self.mods, self.kernel)]
        if len(self.terms) == 1 and self.mods.gain.op == "parameter":
            return ""
        return writer.function("hoist(place, scale, operands)", f"({', '.join(map(writer.value, self.terms))},)")

    def fetch(self) -> str:
        """The outermost loads that the registers have room for, those of the score first."""
        early: dict[Node, None] = {}
        room, writer = self.kernel.spare_tiles, self.writer(self.proofs)
        for root in self.mods.roots(self.kernel.streamed):
            for load in frontier([root], lambda node: node.op in ("read", "table") and not node.inputs & COMPUTED):
                size = (1 if load.axes == BOTH and load.op == "read" else 0.5) * max(1, load.dtype.itemsize // 4)
                if self.kernel.streamed in load.axes and load not in early and size <= room:
                    early[load], room = None, room - size
        self.terms += early
        results = f"terms + ({', '.join(map(writer.value, early))},)"
        return writer.function(f"fetch({TILE})", results) if early else ""

    def function(self, name: str, computed: str, root: Node | None) -> str:
        writer = self.writer(self.proofs)
        return "" if root is None else writer.function(f"{name}({computed}{TILE})", writer.value(root))

    def fault(self, name: str, root: Node | None) -> str:
        """From the IR as it was before simplifying, which still has the score."""
        if root is None:
            return ""
        writer = Writer(self.scope, decisive([root]))
        writer.lines += [PLACE, "score = product * scale"]
        return writer.function(f"{name}(product, {TILE})", writer.value(root))

    def summing(self) -> gradient_code.Summing:
        writer, is_for_dq = self.writer(self.proofs), not self.kernel.key_rows and not self.kernel.over_batch
        measures = self.kernel.measures if self.kernel.head_rows else is_for_dq
        if self.scope.dialect.fixed_point and measures and self.mods.gradients:
            return gradient_code.measuring(self.mods, writer)
        if self.kernel.head_rows:
            return gradient_code.adding_by_head(self.mods, writer, self.kernel.gathers_queries)
        return gradient_code.adding(self.mods, self.kernel.gradient_kinds, writer, self.proofs)
