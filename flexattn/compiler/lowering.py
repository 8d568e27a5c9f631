"""FX graphs to scalar IR.

Each FX value becomes a tensor of IR serial numbers, of the value's shape. That unrolls small vectors, and an operator
that only moves elements is lowered by running it on the serial numbers.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn.compiler import aten_rules
from flexattn.compiler.ir import Builder, LoweredMods, Node, ReadGradient
from flexattn.errors import ModError
from flexattn.tracing import graphs
from flexattn.tracing.program import CUSTOM_GRADIENT, parse
from flexattn.tracing.worker import in_clean_thread

#: For each lifted int: its value if that is compiled in, else the dtype of the kernel's argument.
IntKinds = tuple[int | torch.dtype, ...]

#: A bool for each capture
Marks = tuple[bool, ...] | None

#: An int32 argument is at most this far from 0, which leaves room to add a few of them to the positions.
SMALL_INT = 2**27

_MOVES = frozenset(
    """alias cat clone detach expand flip permute select select_backward select_scatter slice slice_backward
    slice_scatter split split_with_sizes squeeze stack t transpose unbind unsqueeze view _unsafe_view""".split()
)
_FILLS = {"scalar_tensor": 0, "full": 1, "full_like": 1}  # where the value stands among the arguments
_REDUCTIONS: dict[str, Callable[[Node, Node], Node]] = {
    "sum": operator.add,
    "mean": operator.add,
    "prod": operator.mul,
    "any": operator.or_,
    **dict.fromkeys(("amax", "max"), aten_rules.maximum),
    **dict.fromkeys(("amin", "min"), aten_rules.minimum),
}


def int_dtype(kind: int | torch.dtype) -> torch.dtype:
    if isinstance(kind, torch.dtype):
        return kind
    return torch.int32 if -SMALL_INT <= kind <= SMALL_INT else torch.int64


def capture_graph(text: str, ints: IntKinds, learnable: Marks, dual: Marks = None) -> graphs.Graph:
    return graphs.capture(text, tuple(int_dtype(kind) == torch.int64 for kind in ints), learnable, dual)


@functools.lru_cache(maxsize=256)
def lower(text: str, ints: IntKinds, learnable: Marks = None, dual: Marks = None) -> LoweredMods:
    """The IR of a program, and of the derivatives that `graphs.capture` derives for these marks."""
    graph = capture_graph(text, ints, learnable, dual)
    return in_clean_thread(lambda: _Lowering().run(text, graph, ints, dual))


@functools.lru_cache(maxsize=256)
def outline(text: str) -> LoweredMods:
    """The IR for asking what the mods depend on, which the ints' values and widths have no say in."""
    return lower(text, (torch.int32,) * parse(text).ints)


@functools.lru_cache(maxsize=256)
def indices_read(text: str) -> tuple[bool, bool]:
    """Whether the mask reads b, and whether h."""
    mask = outline(text).mask
    return mask is not None and "b" in mask.inputs, mask is not None and "h" in mask.inputs


def _working_dtype(dtype: torch.dtype) -> torch.dtype:
    """PyTorch computes on half precision in float32, and on bools as on integers."""
    return {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.bool: torch.int32}.get(dtype, dtype)


class _Lowering:
    def __init__(self) -> None:
        self.builder = Builder()
        self.builder.constant(0, torch.int32)  # serial number 0, which is what a padding operator fills in
        self.values: dict[torch.fx.Node, Any] = {}

    def run(self, text: str, graph: graphs.Graph, ints: IntKinds, dual: Marks) -> LoweredMods:
        program, builder = parse(text), self.builder
        dtypes = (program.score_dtype, *[torch.int32] * 4, program.score_dtype)
        parameters = [builder.node("parameter", (), *entry) for entry in zip(dtypes, graphs.PARAMETERS, strict=True)]
        parameters[1:5] = [position.to(program.index_dtype) for position in parameters[1:5]]
        tensors = graphs.with_tangents(program.captures, dual)
        captures = [builder.node("read", (), dtype, slot) for slot, (dtype, _) in enumerate(tensors)]
        numbers = [
            builder.constant(kind, int_dtype(kind)) if isinstance(kind, int) else builder.node("int", (), kind, slot)
            for slot, kind in enumerate(ints)
        ] + [builder.node("float", (), torch.float64, slot) for slot in range(program.floats)]
        last = [] if dual is None else [builder.parameter(x, program.score_dtype) for x in graphs.TANGENT_PARAMETERS]
        inputs = iter(parameters + captures + numbers + last)
        for node in graph.module.graph.nodes:
            if node.op == "placeholder":
                self.values[node] = torch.tensor(next(inputs).serial)
            elif node.op == "call_function":
                self.values[node] = self.call(node)

        score, mask, gradient, *reads = self.operands(graph.module.graph.output_node().args[0])
        score, mask, gradient = (None if value is None else self.nodes(value)[0] for value in (score, mask, gradient))
        read_gradients = []
        for slot in graph.read_slots:
            count = program.captures[slot][1] + 1
            columns, reads = map(self.nodes, torch.broadcast_tensors(*reads[:count])), reads[count:]
            read_gradients += [ReadGradient(slot, row[:-1], row[-1]) for row in zip(*columns, strict=True)]
        tangent, tangent_gradient = (None if x is None else self.nodes(x)[0] for x in reads or (None, None))
        return LoweredMods(
            score=None if score is parameters[0] else score,
            mask=None if mask is None or (mask.op == "constant" and mask.detail) else mask,
            score_gradient=None if gradient is parameters[-1] else gradient,
            read_gradients=tuple(read_gradients),
            linear=all(step.function != CUSTOM_GRADIENT for step in program.steps),
            tangent=tangent,
            tangent_gradient=tangent_gradient,
        )

    def operands(self, arguments: Any) -> Any:
        return torch.fx.node.map_arg(arguments, self.values.__getitem__)

    def nodes(self, serials: torch.Tensor) -> list[Node]:
        return [self.builder.nodes[serial] for serial in serials.flatten().tolist()]

    def each(self, function: Callable[..., Node], *operands: torch.Tensor) -> torch.Tensor:
        """Apply a function of nodes element by element, with broadcasting."""
        spread = torch.broadcast_tensors(*operands)
        results = [function(*row).serial for row in zip(*map(self.nodes, spread), strict=True)]
        return torch.tensor(results, dtype=torch.int64).view(spread[0].shape)

    def cast(self, operand: Any, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(operand, torch.Tensor):
            return self.each(lambda node: node.to(dtype), operand)
        return torch.tensor(self.builder.constant(operand, dtype).serial)

    def call(self, node: torch.fx.Node) -> Any:
        args, kwargs = self.operands(node.args), self.operands(node.kwargs)
        if node.target is operator.getitem:
            return args[0][args[1]]
        name, example = node.target.overloadpacket.__name__, node.meta["val"]  # type: ignore[union-attr]
        first = example if isinstance(example, torch.Tensor) else example[0]
        results = self.lower_operator(name, node, args, dict(kwargs), first)
        if isinstance(example, torch.Tensor):
            return self.cast(results, example.dtype).expand(example.shape).contiguous()
        return [self.cast(result, part.dtype).view(part.shape) for result, part in zip(results, example, strict=True)]

    def lower_operator(self, name: str, node: Any, args: Any, kwargs: dict[str, Any], example: torch.Tensor) -> Any:
        dtype = example.dtype
        if name in _MOVES:
            return node.target(*args, **kwargs)
        if name in ("_to_copy", "convert_element_type"):
            return args[0]
        if name == "copy":
            return args[1]
        if name.startswith("empty") or name == "_efficientzerotensor":
            return 0
        if name in _FILLS:
            return args[_FILLS[name]]
        if name in ("arange", "iota"):
            return torch.stack([self.cast(value, dtype) for value in node.target(*args, **kwargs).tolist()])
        if name == "read":
            slot = self.nodes(args[0])[0].detail
            return self.each(lambda _, *indices: self.builder.node("read", indices, dtype, slot), args[0], *args[1])
        if name == "within":
            return self.each(lambda index: index.apply("within", args[1]), args[0])
        if name == "where":
            return self.each(Node.where, args[0], self.cast(args[1], dtype), self.cast(args[2], dtype))
        if name in aten_rules.LOGICAL:
            return self.each(aten_rules.LOGICAL[name], *(self.cast(arg, torch.bool) for arg in args))
        if name in aten_rules.PREDICATES:
            examples = torch.fx.node.map_arg(node.args, lambda argument: argument.meta["val"])
            common = torch.result_type(examples[0], examples[-1])
            operands = (self.cast(self.cast(arg, common), _working_dtype(common)) for arg in args)
            return self.each(aten_rules.PREDICATES[name], *operands)
        if name in aten_rules.RULES:
            working = dtype if name.startswith("bitwise") else _working_dtype(dtype)
            return self.pointwise(aten_rules.RULES[name], args, kwargs, working)
        return self.lower_vector_operator(name, node, args, kwargs, dtype)

    def pointwise(self, rule: Callable[..., Node], args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        def apply(*nodes: Node) -> Node:
            given = iter(nodes)
            return rule(*(None if arg is None else next(given) for arg in args), **kwargs)

        return self.each(apply, *(self.cast(arg, dtype) for arg in args if arg is not None))

    def lower_vector_operator(self, name: str, node: Any, args: Any, kwargs: dict[str, Any], dtype: torch.dtype) -> Any:
        working = dtype if name == "any" else _working_dtype(dtype)
        dims: Any = args[1] if len(args) > 1 else kwargs.get("dim")
        if name in ("argmax", "argmin") or (name in ("max", "min") and dims is not None):
            values = self.cast(args[0], _working_dtype(node.args[0].meta["val"].dtype))
            best, place = self.extremum(_slices(values, dims), "max" in name)
            return place.view(node.meta["val"].shape) if name.startswith("arg") else (best, place)
        if name in _REDUCTIONS:
            parts = _slices(self.cast(args[0], working), dims)
            total = self.fold(_REDUCTIONS[name], parts)
            if name == "mean":
                total = self.each(lambda element: element / len(parts), total)
            return total.view(node.meta["val"].shape)
        if name in ("cumsum", "cumprod"):
            if not args[0].ndim:
                return args[0]
            parts = self.cast(args[0], working).unbind(dims)
            return torch.stack([self.fold(_REDUCTIONS[name[3:]], parts[: n + 1]) for n in range(len(parts))], dims)
        if name in ("mm", "bmm"):
            left, right = self.cast(args[0], working).unsqueeze(-1), self.cast(args[1], working).unsqueeze(-3)
            return self.fold(operator.add, self.each(operator.mul, left, right).unbind(-2))
        if name == "scatter" and not args[0].ndim:
            return args[3]
        if name == "scatter" and args[2].shape[args[1]] == 1:  # the backward of `max` along a dimension
            target, dim, index, source = args
            return torch.cat(
                [
                    self.each(lambda at, new, old, n=n: at.eq(n).where(new, old), index, source, part)
                    for n, part in enumerate(target.split(1, dim))
                ],
                dim,
            )
        if name == "gather":  # the backward of that
            source, dim, index = args
            first, *others = source.split(1, dim) if source.ndim else [source]
            for n, part in enumerate(others, 1):
                first = self.each(lambda at, new, old, n=n: at.eq(n).where(new, old), index, part, first)
            return first
        raise ModError(f"a mod or its backward needs `{node.target}`, which is not supported; write it out pointwise")

    def fold(self, combine: Callable[[Node, Node], Node], parts: Sequence[torch.Tensor]) -> torch.Tensor:
        return functools.reduce(lambda total, part: self.each(combine, total, part), parts)

    def extremum(self, parts: Sequence[torch.Tensor], largest: bool) -> tuple[torch.Tensor, torch.Tensor]:
        """The extreme values, and where each first occurs. NaN beats every number."""

        def beats(new: Node, old: Node) -> Node:
            return ~(new <= old if largest else old <= new) & old.eq(old)

        best, place = parts[0], self.cast(0, torch.int64).expand(parts[0].shape)
        for position, part in enumerate(parts[1:], 1):
            better = self.each(beats, part, best)
            best = self.each(Node.where, better, part, best)
            place = self.each(Node.where, better, self.cast(position, torch.int64), place)
        return best, place


def _slices(serials: torch.Tensor, dims: int | Sequence[int] | None) -> Sequence[torch.Tensor]:
    """The tensors that a reduction over `dims` combines."""
    dims = [dims] if isinstance(dims, int) else list(dims or range(serials.ndim))
    if serials.ndim == 0:
        return [serials]
    return serials.movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1).unbind()
