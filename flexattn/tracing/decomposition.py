"""Any function that a program has no name for: PyTorch decomposes it into operators, and those are recorded."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from flexattn import torch_private
from flexattn.errors import ModError
from flexattn.torch_private import OpOverload, pytree
from flexattn.tracing import lookups, primitives, vectors, watch
from flexattn.tracing.value import Value
from flexattn.tracing.worker import in_clean_thread

if TYPE_CHECKING:
    from flexattn.tracing.recorder import Recorder

_MEND = "compute it before the call, and index the result in the mod"


class _Decomposed(NamedTuple):
    module: torch.fx.GraphModule  # from the tensors among the arguments to those among the results
    results: list[Any]  # a `_Tensor`, or what the function returns there
    structure: Any


class _Tensor(NamedTuple):
    is_view: bool  # of the first tensor among the arguments
    has_gradient: bool  # its decomposition may have one where the operator has none


def call(recorder: Recorder, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    name = full_name(function)
    if kwargs.get("out") is not None:
        recorder.refuse("`out=` is not supported in a mod", "use the result")
    if function in lookups.FUNCTIONS:
        return _by_rule(recorder, name, lookups.FUNCTIONS[function], args, kwargs)
    if function is torch.Tensor.__setitem__:
        return recorder.overwrite(args[0], _by_rule(recorder, name, vectors.assigned, args, kwargs))
    writes = _writes_to_first(function) or bool(kwargs.get("inplace"))
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    tensors = [recorder.as_value(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
    try:
        decomposed = _decompose(function, writes, structure, tuple(map(_describe, leaves)), torch.get_default_dtype())
    except Exception as error:
        recorder.refuse(f"`{name}` {_reason(error)}", _MEND)
    computed = iter(_replay(recorder, name, decomposed.module, tensors))
    results = [
        _finished(next(computed), kind, tensors[0]) if isinstance(kind, _Tensor) else kind
        for kind in decomposed.results
    ]
    if writes:
        return recorder.overwrite(args[0], results[0])
    return pytree.tree_unflatten(results, decomposed.structure)


def _finished(result: Any, kind: _Tensor, first: Any) -> Any:
    result = result.detach() if result.is_floating_point() and not kind.has_gradient else result
    if kind.is_view:
        result.shares_memory_with(first)
    return result


def full_name(function: Any) -> str:
    if operator_name := torch_private.operator_name(function):
        return operator_name
    name = getattr(function, "__name__", repr(function))
    if name == "__get__":
        return f"Tensor.{function.__self__.__name__}"
    return torch.overrides.resolve_name(function) or name


def _writes_to_first(function: Any) -> bool:
    name = getattr(function, "__name__", "").partition(".")[0]
    return name.endswith("_") and not name.endswith("__")


def _reason(error: Exception) -> str:
    if torch_private.needs_values(error):
        return "is not supported in a mod, since it needs a value on the host or gives a size that depends on one"
    return f"fails here: {str(error).partition(chr(10))[0]}"


def _describe(leaf: Any) -> tuple[type, Any]:
    """A kind and a content. The kind keeps 1, 1.0 and True apart."""
    if isinstance(leaf, torch.Tensor):
        is_learned = leaf.is_floating_point() if isinstance(leaf, Value) else leaf.requires_grad
        return torch.Tensor, (leaf.dtype, tuple(map(int, leaf.shape)), is_learned)
    if isinstance(leaf, slice):
        return slice, (leaf.start, leaf.stop, leaf.step)
    if isinstance(leaf, (float, torch.SymFloat)):
        return float, float(leaf).hex()  # 0.0 is not -0.0
    return (int, int(leaf)) if isinstance(leaf, torch.SymInt) else (type(leaf), leaf)


def _example(kind: type, content: Any) -> Any:
    if kind is torch.Tensor:
        return torch.empty(content[1], dtype=content[0], requires_grad=content[2])
    if kind is float:
        return float.fromhex(content)
    return slice(*content) if kind is slice else torch.device("cpu") if kind is torch.device else content


@functools.lru_cache(maxsize=1024)
def _decompose(function: Any, writes: bool, structure: Any, leaves: tuple[Any, ...], *_: torch.dtype) -> _Decomposed:
    found: list[Any] = []

    def run(examples: list[Any], *tensors: torch.Tensor) -> list[torch.Tensor]:
        given = iter([tensors[0].clone(), *tensors[1:]] if writes else tensors)
        args, kwargs = pytree.tree_unflatten([next(given) if torch.is_tensor(x) else x for x in examples], structure)
        returned = function(*args, **kwargs)
        results, result_structure = pytree.tree_flatten(args[0] if writes else returned)
        memory = tensors[0].untyped_storage()
        kinds = [_Tensor(x.untyped_storage() is memory, x.requires_grad) if torch.is_tensor(x) else x for x in results]
        found[:] = kinds, result_structure
        return [result for result in results if torch.is_tensor(result)]

    def trace() -> torch.fx.GraphModule:
        examples = [_example(*leaf) for leaf in leaves]
        return pure_graph(lambda *tensors: run(examples, *tensors), _rules(), [*filter(torch.is_tensor, examples)])

    return _Decomposed(in_clean_thread(trace), *found)


def pure_graph(function: Callable[..., Any], rules: dict[Any, Any], examples: Sequence[Any]) -> torch.fx.GraphModule:
    """The function's operators, decomposed by `rules`. Some of PyTorch's own formulas work in place."""
    module = make_fx(function, rules, tracing_mode="fake", _allow_non_fake_inputs=True)(*examples)
    if any(node.op == "call_function" and node.is_impure() for node in module.graph.nodes):
        module = make_fx(torch.func.functionalize(module), rules, tracing_mode="fake")(*examples)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


@functools.cache
def _rules() -> dict[Any, Any]:
    """An operator that works in place is first made pure."""
    is_open = lambda op: primitives.rule_for(op) is None and not _writes_to_first(op)
    return {op: rule for op, rule in torch_private.all_decompositions().items() if is_open(op)}


def _replay(recorder: Recorder, name: str, module: torch.fx.GraphModule, tensors: Sequence[Any]) -> Sequence[Any]:
    values: dict[torch.fx.Node, Any] = {}
    remaining = iter(tensors)
    for node in module.graph.nodes:
        args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder":
            values[node] = next(remaining)
        elif node.op == "get_attr":
            values[node] = primitives.constant(recorder, getattr(module, str(node.target)))
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif node.op == "call_function":
            values[node] = _operator(recorder, name, node, args, kwargs)
    if any(result is None for result in args[0]):
        recorder.refuse(f"`{name}` gives an empty tensor", "leave it out")
    return args[0]


def _operator(recorder: Recorder, name: str, node: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    op, example = node.target, node.meta.get("val")
    if isinstance(op, OpOverload):
        watch.refuse_random(op, args, recorder.refuse)
    if (rule := primitives.rule_for(op)) is None:
        own = full_name(op)
        subject = f"`{name}` is" if own.startswith(name) else f"`{name}` needs `{own}`, which is"
        recorder.refuse(f"{subject} not supported in a mod", _MEND)
    if isinstance(example, torch.Tensor) and not example.numel():
        return None  # which only `cat` can take
    if rule in primitives.MAKERS:
        return rule(recorder, example, *args)
    return _by_rule(recorder, name, rule, args, kwargs)


def _by_rule(recorder: Recorder, name: str, rule: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        return rule(recorder, *args, **kwargs)
    except ModError:
        raise
    except (TypeError, ValueError, IndexError, RuntimeError, AttributeError) as error:
        recorder.refuse(f"`{name}` fails here", str(error).partition("\n")[0])
