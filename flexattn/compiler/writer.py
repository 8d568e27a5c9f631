"""Scalar IR to lines of Triton. One text serves the portable templates, the Gluon ones and the interpreter.

Every name in the text is made here: nothing that the user wrote is copied into it.
"""

import dataclasses
import math
import struct
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from flexattn.compiler.ir import BOTH, COMPARISONS, INTEGER_DIVISIONS, UNIFORM, Axes, Node, ancestors
from flexattn.compiler.op_table import OPS
from flexattn.compiler.ranges import Ranges
from flexattn.tracing.vocabulary import DTYPE_NAMES

#: A table's reach is a multiple of this, and is passed as that multiple, so that the compiler knows it.
TABLE_UNIT = 1024

#: A capture with a size of this or more gets 64-bit offsets. An index into any other is cut to 32 bits if it is at most
#: `_FARTHEST_NARROW` from 0, as an int32 plus a position is: what wraps is then out of range both before and after.
WIDE_SIZE = 2**30
_FARTHEST_NARROW = 2**32 - WIDE_SIZE

#: The first line of a function for a tile, and its last parameters
PLACE = "b, h, q, q_base, q_step, kv, kv_base, kv_step = place"
TILE = "terms, place, scale, operands, INSIDE: tl.constexpr"

#: A capture's slot, one of its dimensions, and an index into it
Index = tuple[int, int, Node]

_UNFUSED_PRODUCT = {
    torch.float32: 'tl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [{0}, {1}], tl.float32, True, 1)',
    torch.float64: 'tl.inline_asm_elementwise("mul.rn.f64 $0, $1, $2;", "=d,d,d", [{0}, {1}], tl.float64, True, 1)',
}

#: Plain Triton would give a load a layout of its own, load each element many times, and convert the tile.
_LOADS_IN_PLACE = {
    dtype: f'tl.inline_asm_elementwise("ld.global.nc.{kind} $0, [$1];", "={register},l", [{{0}}], tl.{name}, True, 1)'
    for dtype, name, kind, register in (
        (torch.float32, "float32", "f32", "f"),
        (torch.bfloat16, "bfloat16", "b16", "h"),
        (torch.float16, "float16", "b16", "h"),
    )
}


@dataclasses.dataclass(frozen=True)
class Dialect:
    fast_math: bool
    target: str  # `Target.kind`
    wide_captures: tuple[bool, ...]  # which captures need 64-bit offsets
    row_units: tuple[int, ...]  # for each capture: a number of elements that divides its last size and other strides
    fixed_point: bool = False  # captured gradients are summed so, as `templates.fixed_point` describes
    bounded: bool = False  # no score can be extreme, as under a soft-cap
    invariant: bool = False  # every kernel must round alike, so the text itself says which products are fused


class Operand(NamedTuple):
    """One run-time argument of the mods: `binding` says what each kind is. It is passed in multiples of `unit`."""

    kind: str
    slot: int = 0
    dimension: int = 0
    unit: int = 1


class Proofs(NamedTuple):
    """The indices that are known to lie within their captures."""

    always: frozenset[Index] = frozenset()
    inside: frozenset[Index] = frozenset()  # in a tile that overhangs no length, which `INSIDE` tells


class Address(NamedTuple):
    offsets: list[str]  # to be added in turn: those that vary least come first, so that a thread's loads share them
    check: str  # whether the element is in the capture; empty if it surely is
    check_inside: str  # the same, for a tile that is `INSIDE`


@dataclasses.dataclass
class Scope:
    """What the functions of one source share."""

    dialect: Dialect
    signs: Ranges  # which show that an index is never negative
    tables: Sequence[Node] = ()  # each table's term
    stepwise: Axes = UNIFORM  # the positions that an address takes as base and step, so that offsets are constants
    in_place: Container[Node] = ()  # the loads that may be bare instructions
    operands: list[Operand] = dataclasses.field(default_factory=list)


def float_bits(value: float) -> int:
    """Triton passes a Python float as float32, so a float64 travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def decisive(roots: Iterable[Node | None]) -> set[Node]:
    """The nodes whose last bit can flip a comparison or a rounding."""
    jumps = (n for n in ancestors(roots) if (n.op in OPS and OPS[n.op].steps) or (n.op == "cast" and _coarser(n)))
    return set(ancestors(arg for node in jumps for arg in node.args))


def reads_a_tile(node: Node) -> bool:
    """Whether it is a read such as `bias[b, h, q, kv]`, in which consecutive keys may be consecutive in memory."""
    last = node.args[-1] if node.op == "read" and node.axes == BOTH else None
    return last is not None and last.op == "parameter" and last.detail == "kv"


def _coarser(cast: Node) -> bool:
    return cast.dtype not in (torch.float32, torch.float64)


def type_name(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{DTYPE_NAMES[dtype]}"


def _constant(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.float64:
        return f"tl.cast({float_bits(value)}, tl.int64).to(tl.float64, bitcast=True)"
    return (
        f"tl.cast({value!r}, {type_name(dtype)})"
        if math.isfinite(value)
        else f'tl.cast(float("{value}"), {type_name(dtype)})'
    )


class Writer:
    """The body of one function. `given` names the nodes that an earlier function has computed."""

    def __init__(
        self, scope: Scope, exact: set[Node], given: Mapping[Node, str] | None = None, proofs: Proofs | None = None
    ) -> None:
        self.scope, self.dialect, self.exact, self.proofs = scope, scope.dialect, exact, proofs or Proofs()
        self.lines: list[str] = []
        self.names = dict(given or {})

    def function(self, signature: str, results: str = "") -> str:
        lines = self.lines + ([f"return {results}"] if results else [])
        return f"@triton.jit\ndef {signature}:\n" + "".join(f"    {line}\n" for line in lines)

    def assign(self, expression: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def operand(self, kind: str, slot: int = 0, dimension: int = 0, unit: int = 1) -> str:
        operand, known = Operand(kind, slot, dimension, unit), self.scope.operands
        if operand not in known:
            known.append(operand)
        name = f"operands[{known.index(operand)}]"
        return name if unit == 1 else f"({name} * {unit})"

    def value(self, root: Node) -> str:
        for node in ancestors([root], self.names.__contains__):
            if node not in self.names:
                self.names[node] = node.detail if node.op == "parameter" else self.assign(self._expression(node))
        return self.names[root]

    def _expression(self, node: Node) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "constant":
                return _constant(node.detail, node.dtype)
            case "float" if node.dtype == torch.float64:
                return f"tl.cast({self.operand('float_bits', node.detail)}, tl.int64).to(tl.float64, bitcast=True)"
            case "int" | "float":
                return f"tl.cast({self.operand(node.op, node.detail)}, {type_name(node.dtype)})"
            case "size":
                size = f"tl.cast({self.operand('size', *node.detail)}, tl.int64)"
                return f"tl.minimum({size}, {torch.iinfo(node.dtype).max}).to({type_name(node.dtype)})"
            case "cast" if node.dtype == torch.bfloat16 and self.dialect.target == "interpreter":  # it would truncate
                return f"libdevice.round_to_bfloat16({args[0]}).to(tl.bfloat16)"
            case "cast":
                return f"{args[0]}.to({type_name(node.dtype)})"
            case "read":
                return self._as_read(node, self._load(node))
            case "table":
                return self._as_read(node, self._look_up(node, args))
        return self._operation(node, args)

    def _look_up(self, node: Node, args: list[str]) -> str:
        address = " + ".join([self.origin("table", node.detail, [self.scope.tables[node.detail]]), *args])
        return self._unguarded_load(node, address)

    def _unguarded_load(self, node: Node, address: str) -> str:
        in_place = node in self.scope.in_place and node.dtype in _LOADS_IN_PLACE
        return (_LOADS_IN_PLACE[node.dtype] if in_place else "tl.load({0})").format(address)

    def _operation(self, node: Node, args: list[str]) -> str:
        op, nvidia = OPS[node.op], self.dialect.target == "cuda"
        if node.op in COMPARISONS and self.dialect.target == "interpreter" and not node.axes:
            return f"({op.triton.format(*args)}).to(tl.int32) != 0"  # it would spread a scalar's truth as a float
        is_fixed = self.dialect.invariant and nvidia and node.dtype == torch.float32
        if is_fixed and node.op == "add" and node not in self.exact and (fused := self._fused(node)):
            return fused
        if node.op == "mul" and nvidia and (is_fixed or node in self.exact) and node.dtype in _UNFUSED_PRODUCT:
            return _UNFUSED_PRODUCT[node.dtype].format(*args)  # fused, `q * 0.1 - kv * 0.1` is not 0 on the diagonal
        if node.op in INTEGER_DIVISIONS and self.scope.signs.may_be_zero(node.args[1]):
            # Hidden pairs are computed too, and LLVM may take it that no divisor is 0.
            args = [args[0], self.assign(f"{args[1]} + ({args[1]} == 0).to({type_name(node.dtype)})")]
        if node.dtype != torch.float32:
            return op.triton.format(*args)
        if not self.dialect.fast_math or node in self.exact:
            if node.op == "div":  # unlike the operator, the function does not broadcast by itself
                args = [self.assign(f"tl.broadcast({args[0]}, {args[1]})[{side}]") for side in (0, 1)]
            return (op.exact32 or op.triton).format(*args)
        return ((nvidia and op.fast32_nvidia) or op.fast32 or op.triton).format(*args)

    def _fused(self, total: Node) -> str | None:
        """With the first of its summands that is a product for each pair. Any other may have been hoisted."""
        for product, other in (total.args, total.args[::-1]):
            if product.op == "mul" and product.axes == BOTH and product not in self.exact:
                return f"tl.fma({', '.join(self.names[node] for node in (*product.args, other))})"
        return None

    def _as_read(self, node: Node, load: str) -> str:
        return f"({load}) != 0" if node.dtype == torch.bool else load

    def origin(self, kind: str, number: int, terms: Sequence[Node]) -> str:
        """Where position 0 lies in a table. It has a row for each batch entry and head that its terms tell apart."""
        b, h = (name if any(name in term.inputs for term in terms) else "0" for name in "bh")
        row = f"b * {self.operand('heads')} + h" if "0" not in (b, h) else f"{b} + {h}"
        reach = self.operand("reach", unit=TABLE_UNIT)
        return self.assign(f"{self.operand(kind, number)} + tl.cast(2 * ({row}) + 1, tl.int64) * {reach}")

    def size(self, slot: int, dimension: int, count: int) -> str:
        return self.operand("size", slot, dimension, self.dialect.row_units[slot] if dimension == count - 1 else 1)

    def locate(self, slot: int, indices: Sequence[Node], strides: Sequence[str], whole: bool = False) -> Address:
        """Negative indices wrap. With `whole`, no position is taken apart, which would hide that it is contiguous."""
        offsets, checks = [], {}
        for dimension, (index, stride) in enumerate(zip(indices, strides, strict=True)):
            size, place = self.size(slot, dimension, len(indices)), self.value(index)
            low, high = self.scope.signs[index]
            bits, wraps = 64 if self.dialect.wide_captures[slot] or max(-low, high) > _FARTHEST_NARROW else 32, low < 0
            if index.op == "parameter" and place in self.scope.stepwise and bits == 32 and not (wraps or whole):
                offsets += [(1, f"{place}_base * {stride}"), (3, f"{place}_step * {stride}")]
                checks[slot, dimension, index] = f"({place}_step < {size} - {place}_base)"
                continue
            if bits != 8 * index.dtype.itemsize:
                place = self.assign(f"{place}.to(tl.int{bits})")
            if wraps:
                place = self.assign(f"tl.where({place} < 0, {place} + {size}, {place})")
            offsets.append((len(index.axes), f"{place} * {stride}"))
            checks[slot, dimension, index] = f"({place}.to(tl.uint{bits}) < tl.cast({size}, tl.uint{bits}))"
        needed = [" & ".join(check for key, check in checks.items() if key not in proved) for proved in self.proofs]
        names = {text: text and self.assign(text) for text in dict.fromkeys(needed)}
        offsets.sort(key=lambda entry: entry[0])
        return Address([text for _, text in offsets], *(names[t] for t in needed))

    def mask(self, check: str, address: str) -> str:
        """The interpreter spreads a scalar's truth as an int, which Triton 3.9 refuses as a mask."""
        return f"tl.broadcast({check}, {address})[0] != 0" if self.dialect.target == "interpreter" else check

    def _load(self, node: Node) -> str:
        slot, count = node.detail, len(node.args)
        unit = self.dialect.row_units[slot]
        strides = [self.operand("stride", slot, d, 1 if d == count - 1 else unit) for d in range(count)]
        whole = unit > 1 and "q" not in self.scope.stepwise and node.axes == BOTH
        offsets, *checks = self.locate(slot, node.args, strides, whole)
        address = " + ".join([self.operand("aligned" if unit > 1 else "data", slot), *offsets])
        zero = "0.0" if node.dtype.is_floating_point else "0"
        guards = (check and f", mask={self.mask(check, address)}, other={zero}" for check in checks)
        anywhere, inside = (f"tl.load({address}{guard})" for guard in guards)
        return by_tile(anywhere, inside if checks[1] else self._unguarded_load(node, address))


def by_tile(anywhere: str, inside: str) -> str:
    return anywhere if inside == anywhere else f"{inside} if INSIDE else {anywhere}"
