"""Scalar IR to Triton source. One text serves the portable templates, the Gluon ones and the interpreter.

Every name in the text is made here: nothing that the user wrote is copied into it.
"""

import dataclasses
import functools
import math
import struct
from collections.abc import Sequence

import torch

from flexattn.inductor.ir import COMPARISONS, PER_PAIR, LoweredMods, Node, ReadGradient, ancestors
from flexattn.inductor.op_table import OPS
from flexattn.tracing.vocabulary import DTYPE_NAMES

_INDICES = "b, h, q, kv, operands"


@dataclasses.dataclass(frozen=True)
class Dialect:
    fast_math: bool  # q, k and v are half precision, so rounding errors of a few float32 ulps are lost anyway
    target: str  # `Target.kind`
    wide_captures: tuple[bool, ...]  # which captures need 64-bit offsets


@dataclasses.dataclass(frozen=True)
class Operand:
    """One run-time argument of the mods. `kind` is data, size, stride, gradient, int, float or float_bits."""

    kind: str
    slot: int
    dimension: int = 0


@dataclasses.dataclass(frozen=True, eq=False)
class ModSource:
    text: str
    bundle: str  # the tuple that a template takes as `MODS`: see `templates.common.scores`
    operands: tuple[Operand, ...]
    pair_reads: int  # how many bytes of captures each (query, key) pair loads for itself


@functools.lru_cache(maxsize=256)
def generate(mods: LoweredMods, dialect: Dialect) -> ModSource:
    operands: list[Operand] = []
    # The backward recomputes the score, and must round it exactly as the forward did.
    relaxed = set(ancestors([mods.score])) - _decisive([mods.score])

    def function(name: str, parameters: str, root: Node | None, gradients: Sequence[ReadGradient] = ()) -> str:
        if root is None and not gradients:
            return ""
        roots = [root, *(node for gradient in gradients for node in (gradient.value, *gradient.indices))]
        writer = _Writer(dialect, operands, _decisive(roots) - (set() if root is mods.mask else relaxed))
        for node in ancestors(roots):
            writer.define(node)
        for gradient in gradients:
            writer.accumulate(gradient)
        lines = writer.lines + ([f"return {writer.names[root]}"] if root is not None else [])
        return f"@triton.jit\ndef {name}({parameters}):\n" + "".join(f"    {line}\n" for line in lines)

    functions = {
        "score_mod": function("score_mod", f"score, {_INDICES}", mods.score),
        "mask_mod": function("mask_mod", _INDICES, mods.mask),
        "score_gradient": function("score_gradient", f"score, grad, {_INDICES}", mods.score_gradient),
        "capture_gradients": function("capture_gradients", f"score, grad, live, {_INDICES}", None, mods.read_gradients),
    }
    return ModSource(
        text="\n\n".join(filter(None, functions.values())),
        bundle=f"({', '.join(name if text else 'None' for name, text in functions.items())}, {mods.linear})",
        operands=tuple(operands),
        pair_reads=sum(node.dtype.itemsize for node in mods.reads if _axes([node]) == {"q", "kv"}),
    )


def float_bits(value: float) -> int:
    """Triton passes a Python float as float32, so a float64 travels as its bits."""
    return int(struct.unpack("q", struct.pack("d", value))[0])


def _decisive(roots: Sequence[Node | None]) -> set[Node]:
    """The nodes whose last bit can flip a comparison or a rounding."""
    jumps = (n for n in ancestors(roots) if (n.op in OPS and OPS[n.op].steps) or (n.op == "cast" and _coarser(n)))
    return set(ancestors(arg for node in jumps for arg in node.args))


def _coarser(cast: Node) -> bool:
    return cast.dtype not in (torch.float32, torch.float64)


def _axes(nodes: Sequence[Node]) -> set[str]:
    """Along which of a tile's axes the nodes vary."""
    inputs = PER_PAIR & set().union(*(node.inputs for node in nodes))
    return {"q", "kv"} if inputs & {"score", "grad"} else set(inputs)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else f"tl.{DTYPE_NAMES[dtype]}"


def _constant(value: float, dtype: torch.dtype) -> str:
    if dtype == torch.float64:
        return f"tl.cast({float_bits(value)}, tl.int64).to(tl.float64, bitcast=True)"
    return (
        f"tl.cast({value!r}, {_type(dtype)})" if math.isfinite(value) else f'tl.cast(float("{value}"), {_type(dtype)})'
    )


class _Writer:
    """The body of one function."""

    def __init__(self, dialect: Dialect, operands: list[Operand], decisive: set[Node]) -> None:
        self.dialect, self.operands, self.decisive = dialect, operands, decisive
        self.lines: list[str] = []
        self.names: dict[Node, str] = {}

    def assign(self, expression: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def operand(self, kind: str, slot: int, dimension: int = 0) -> str:
        operand = Operand(kind, slot, dimension)
        if operand not in self.operands:
            self.operands.append(operand)
        return f"operands[{self.operands.index(operand)}]"

    def define(self, node: Node) -> None:
        self.names[node] = node.detail if node.op == "parameter" else self.assign(self.expression(node))

    def expression(self, node: Node) -> str:
        args = [self.names[arg] for arg in node.args]
        match node.op:
            case "constant":
                return _constant(node.detail, node.dtype)
            case "float" if node.dtype == torch.float64:
                return f"tl.cast({self.operand('float_bits', node.detail)}, tl.int64).to(tl.float64, bitcast=True)"
            case "int" | "float":
                return f"tl.cast({self.operand(node.op, node.detail)}, {_type(node.dtype)})"
            case "cast" if node.dtype == torch.bfloat16 and self.dialect.target == "interpreter":  # it would truncate
                return f"libdevice.round_to_bfloat16({args[0]}).to(tl.bfloat16)"
            case "cast":
                return f"{args[0]}.to({_type(node.dtype)})"
            case "read":
                return self.load(node)
        op = OPS[node.op]
        if node.op in COMPARISONS and self.dialect.target == "interpreter" and not _axes([node]):
            return f"({op.triton.format(*args)}).to(tl.int32) != 0"  # it would spread a scalar's truth as a float
        if node.dtype != torch.float32:
            return op.triton.format(*args)
        if not self.dialect.fast_math or node in self.decisive:
            if node.op == "div":  # unlike the operator, the function does not broadcast by itself
                args = [self.assign(f"tl.broadcast({args[0]}, {args[1]})[{side}]") for side in (0, 1)]
            return (op.exact32 or op.triton).format(*args)
        if node.op == "div" and _axes(node.args[1:]) < _axes([node]):
            return f"{args[0]} * (1.0 / {args[1]})"
        return ((self.dialect.target == "cuda" and op.fast32_nvidia) or op.fast32 or op.triton).format(*args)

    def locate(self, slot: int, indices: Sequence[Node]) -> tuple[list[str], str]:
        """The indices with negative ones wrapped, and whether they all lie inside the capture."""
        places, inside = [], []
        for dimension, index in enumerate(indices):
            size, place = self.operand("size", slot, dimension), self.names[index]
            bits = 64 if self.dialect.wide_captures[slot] or index.dtype == torch.int64 else 32
            if bits == 64:
                place = self.assign(f"{place}.to(tl.int64)")
            if not (index.op == "parameter" and index.detail != "q"):  # bottom-right alignment can make q negative
                place = self.assign(f"tl.where({place} < 0, {place} + {size}, {place})")
            places.append(place)
            inside.append(f"({place}.to(tl.uint{bits}) < tl.cast({size}, tl.uint{bits}))")
        return places, self.truth(" & ".join(inside)) if inside else ""

    def truth(self, expression: str) -> str:
        """The interpreter spreads a scalar's truth as an int, which Triton 3.9 refuses as a mask."""
        return self.assign(f"({expression}) != 0" if self.dialect.target == "interpreter" else expression)

    def load(self, node: Node) -> str:
        places, inside = self.locate(node.detail, node.args)
        terms = [f"{place} * {self.operand('stride', node.detail, d)}" for d, place in enumerate(places)]
        address = self.operand("data", node.detail) + (f" + ({' + '.join(terms)})" if terms else "")
        zero = "0.0" if node.dtype.is_floating_point else "0"
        load = f"tl.load({address}, mask={inside}, other={zero})" if inside else f"tl.load({address})"
        return f"{load} != 0" if node.dtype == torch.bool else load

    def accumulate(self, gradient: ReadGradient) -> None:
        """Add a read's gradient to a contiguous float32 buffer. The tile has keys down its rows."""
        places, inside = self.locate(gradient.slot, gradient.indices)
        value = self.assign(f"tl.where(live, {self.names[gradient.value]}.to(tl.float32), 0.0)")
        offset = places[0] if places else "0"
        for dimension, place in enumerate(places[1:], 1):
            offset = self.assign(f"{offset} * {self.operand('size', gradient.slot, dimension)} + {place}")
        varies = _axes(gradient.indices)
        if not varies:
            value = self.assign(f"tl.sum(tl.sum({value}, 1), 0)")
        elif len(varies) == 1:
            # Down to one dimension: in a wgmma layout, Triton 3.6 repeats an atomic on a tensor of shape (1, n).
            axis = 0 if "q" in varies else 1
            value = self.assign(f"tl.sum({value}, {axis})")
            offset = self.assign(f"tl.max(tl.where({inside}, {offset}, -1), {axis})")
            inside = f"({offset} >= 0)"
        wanted = f"({value} != 0.0)" + (f" & {inside}" if inside else "")
        address = f"{self.operand('gradient', gradient.slot)} + {offset}"
        self.lines.append(f'tl.atomic_add({address}, {value}, mask={wanted}, sem="relaxed")')
