"""Every private PyTorch name that the library uses. `tests/test_package.py` says which one moved."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch._dynamo.variables import higher_order_ops
from torch._ops import HigherOrderOperator, OpOverload
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["FunctionalTensorMode", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]


def teach_dynamo(name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have Dynamo trace the first argument of operator `name` into a subgraph, with its free variables lifted."""

    class Variable(higher_order_ops.WrapHigherOrderVariable):
        _HOP_NAME = name
        supports_aliasing = True  # q, k and v are often views of one tensor

        def _call_function(self, *args: Any, **kwargs: Any) -> Any:
            with context():
                return super()._call_function(*args, **kwargs)

    higher_order_ops._hop_name_to_variable_class[name] = Variable


def decompositions(extra: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's rules that rewrite ATen into its core set, and those for the `extra` operators."""
    return {**core_aten_decompositions(), **get_decompositions(list(extra))}


def storageless(cls: type, dtype: torch.dtype, requires_grad: bool) -> Any:
    """A 0-d instance of a tensor subclass, made without an operator call that a tracing mode could see."""
    return torch.Tensor._make_wrapper_subclass(cls, (), dtype=dtype, device="cpu", requires_grad=requires_grad)  # type: ignore[arg-type]


def autograd_edge(tensor: torch.Tensor) -> tuple[Any, int]:
    """A tensor's `grad_fn` and `output_nr`, read without going through `__torch_function__`."""
    with torch._C.DisableTorchFunction():
        return tensor.grad_fn, tensor.output_nr


def output_count(node: Any) -> int:
    """How many results the `autograd.Function` behind a graph node returned."""
    return len(node._input_metadata)


def jagged_dimension(tensor: Any) -> int:
    return int(tensor._ragged_idx)


def known_extreme_lengths(tensor: Any) -> tuple[int | None, int | None]:
    """A jagged tensor's shortest and longest length, if it holds them."""
    return tensor._maybe_min_seqlen, tensor._maybe_max_seqlen


def saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack functions in force, such as checkpointing's."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def dispatch_is_watched() -> bool:
    """Whether a dispatch mode (tracing, selective checkpointing, a FLOP counter) expects to see each operator."""
    return torch._C._len_torch_dispatch_stack() > 0


def transforms_autograd() -> bool:
    """Whether forward-mode differentiation, `torch.func` or `torch.jit.trace` is at work. None needs grad mode."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def current_stream(device_index: int) -> int:
    """Its handle, without the cost of making a `torch.cuda.Stream`."""
    return int(torch._C._cuda_getCurrentRawStream(device_index))


def is_being_traced(argument: Any) -> bool:
    """Whether this is a tensor of the graph that AOTAutograd is building."""
    return isinstance(argument, FunctionalTensor)


def exporting_opaque_ops() -> bool:
    """Whether `torch.export` is at work, and wants operators that wrap Triton kernels kept whole."""
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return bool(custom_triton_ops_decomposition_disabled())


def compiling_a_package() -> bool:
    """Whether AOTInductor is at work."""
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


def all_reduce(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """The sum over a process group, as a new tensor."""
    return torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(tensor, "sum", group))


def all_to_all(rows: torch.Tensor, received: list[int], sent: list[int], group: str) -> torch.Tensor:
    """The lists count the rows for each rank."""
    pending = torch.ops._c10d_functional.all_to_all_single(rows, received, sent, group)
    return torch.ops._c10d_functional.wait_tensor(pending)
