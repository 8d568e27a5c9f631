"""Every private PyTorch name that the library uses. `tests/test_package.py` says which one moved."""

import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.variables import AutogradFunctionVariable, higher_order_ops
from torch._functorch.autograd_function import custom_function_call
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch._ops import HigherOrderOperator, OpOverload, OpOverloadPacket
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import flex_attention
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

__all__ = ["FunctionalTensorMode", "HigherOrderOperator", "OpOverload", "TorchDispatchMode", "pytree"]

_dynamo_callback = torch._C._dynamo.eval_frame.get_eval_frame_callback
_dispatch_modes = torch._C._len_torch_dispatch_stack
_are_transforms_active = torch._C._are_functorch_transforms_active
any_autocast = torch._C._is_any_autocast_enabled  # it overlooks MPS
any_requires_grad = torch._C._any_requires_grad

#: What `torch.func` makes of an `autograd.Function`'s `apply`. Its first argument is the class.
TRANSFORMED_APPLY = custom_function_call
outside_torch_func = temporarily_clear_interpreter_stack

_DEVICE_KEYS = (torch._C.DispatchKey.CUDA, torch._C.DispatchKey.CPU)


def teach_dynamo(name: str, context: Callable[[], AbstractContextManager[Any]]) -> None:
    """Have Dynamo trace the first argument of operator `name` into a subgraph, with its free variables lifted."""

    class Variable(higher_order_ops.WrapHigherOrderVariable):
        _HOP_NAME = name
        supports_aliasing = True  # q, k and v are often views of one tensor

        def _call_function(self, *args: Any, **kwargs: Any) -> Any:
            with context(), _without_inlined_functions():
                return super()._call_function(*args, **kwargs)

    higher_order_ops._hop_name_to_variable_class[name] = Variable


def _without_inlined_functions() -> AbstractContextManager[Any]:
    """Under `vmap` and in forward mode, Dynamo may take an `autograd.Function` for its forward and lose the rest."""
    levels = torch._C._functorch.get_interpreter_stack() or ()
    if not in_forward_mode() and all(level.key() != torch._C._functorch.TransformType.Vmap for level in levels):
        return nullcontext()
    error = NotImplementedError("flexattn has no compiled vmap or forward mode for an autograd.Function in a mod")
    return mock.patch.object(AutogradFunctionVariable, "call_apply", side_effect=error)


def outside_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `torch.compiler.disable`, which costs several microseconds even where no compiled function is running."""
    disabled = torch.compiler.disable(function)

    def call(*arguments: Any) -> Any:
        if is_dynamo_compiling() or _dynamo_callback() is not None:
            return disabled(*arguments)
        return function(*arguments)

    skip_code(call.__code__)
    return call


def of_pytorchs_flex(name: str) -> Any:
    """Any other name of `torch.nn.attention.flex_attention`, such as `_mask_mod_signature`."""
    names = vars(flex_attention)
    if name.startswith("__") or name not in names or isinstance(names[name], ModuleType):
        raise AttributeError(f"module 'flexattn' has no attribute {name!r}")
    return names[name]


class Reader(enum.Enum):
    """The parts of PyTorch that take a `BlockMask` apart."""

    ATTENTION = "torch.nn.attention.flex_attention"
    PAGING = "torch.nn.attention.experimental"
    PIPELINING = "torch.distributed.pipelining"
    CONTEXT = "torch.distributed.tensor.experimental"


def mask_reader() -> Reader | None:
    """The one whose code is reading a mask's field, if any. They offer no hook, and read what a user might."""
    if torch.compiler.is_compiling():
        return None
    frame: Any = sys._getframe(1)
    while (module := frame.f_globals.get("__name__", "")).startswith(("flexattn.sparsity", "torch.utils._pytree")):
        frame = frame.f_back
    return next((reader for reader in Reader if module.startswith(reader.value)), None)


def decompositions(extra: Iterable[Any]) -> dict[Any, Callable[..., Any]]:
    """PyTorch's rules that rewrite ATen into its core set, and those for the `extra` operators."""
    return {**core_aten_decompositions(), **get_decompositions(list(extra))}


def all_decompositions() -> dict[Any, Callable[..., Any]]:
    return {**decomposition_table, **core_aten_decompositions()}


def operator_name(function: Any) -> str | None:
    """As `aten::add.Tensor`, if it is an operator."""
    if isinstance(function, OpOverloadPacket):
        return function._qualified_op_name
    return function.name() if isinstance(function, OpOverload) else None


def needs_values(error: Exception) -> bool:
    """Whether tracing failed for want of a tensor's values."""
    return isinstance(error, (DataDependentOutputException, DynamicOutputShapeException, GuardOnDataDependentSymNode))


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


def unwatched() -> AbstractContextManager[Any]:
    return _disable_current_modes() if dispatch_is_watched() else nullcontext()


def is_tracing_a_graph() -> bool:
    """Whether `torch.compile`, `torch.export`, `make_fx`, fake tensors or `torch.jit.trace` are at work."""
    kinds = torch._C._TorchDispatchModeKey
    if dispatch_is_watched() and any(torch._C._get_dispatch_mode(kind) for kind in (kinds.PROXY, kinds.FAKE)):
        return True
    return torch.compiler.is_compiling() or torch._C._is_tracing()


@contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """As `with mode`, which also sets flags of the whole process, and between threads can leave them set."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def writes_in_place(op: OpOverload) -> bool:
    return bool(op._schema.is_mutable)


def argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def version(tensor: torch.Tensor) -> int | None:
    """It rises with each write. An inference tensor has none."""
    return None if tensor.is_inference() else tensor._version


def version_counter(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose `version` stays this one's, without keeping its memory alive."""
    with unwatched(), torch.inference_mode(tensor.is_inference()):
        counter = tensor.detach()
        counter.data = tensor.new_empty(0)
    return counter


def traced_value(tensor: Any) -> torch.Tensor:
    """What a tensor that `is_being_traced` now stands for. It is another object after each write."""
    return tensor.from_functional()


def is_yet_to_be_read(tensor: torch.Tensor) -> bool:
    """In the format before zip files, `torch.load` fills the tensors only after it has made every object."""
    return getattr(tensor.untyped_storage(), "_torch_load_uninitialized", False)


def is_negated(tensor: torch.Tensor) -> bool:
    """`tensor.is_neg()`, which Dynamo cannot trace."""
    keys = torch._C._dispatch_keys(tensor)
    return bool(keys.has(torch._C.DispatchKey.Negative))


def in_forward_mode() -> bool:
    """Dynamo guards on this."""
    return torch.autograd.forward_ad._current_level >= 0


@contextmanager
def known_to_be_in_forward_mode() -> Iterator[None]:
    """For a graph that has entered the dual level, which it does without telling Python."""
    before, forward_ad._current_level = forward_ad._current_level, 0
    try:
        yield
    finally:
        forward_ad._current_level = before


def under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_watched_or_transformed() -> bool:
    """Whether a dispatch mode, forward mode or `torch.func` has to see each operator."""
    return bool(_dispatch_modes() or forward_ad._current_level >= 0 or _are_transforms_active())


def dynamo_began_in_forward_mode() -> bool:
    """While it traces."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return bool(tracer.output.dual_level >= 0)


def may_drop_tangents() -> bool:
    """Whether Dynamo may compile the frames around this one, whatever tangents they get."""
    return _dynamo_callback() is not None and not under_torch_func() and torch.__version__ < "2.16"


skip_code(may_drop_tangents.__code__)


def is_transformed(argument: Any) -> bool:
    return isinstance(argument, torch.Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(argument)


def tangents_are_enabled() -> bool:
    """Not within an `autograd.Function`, or under `inference_mode`."""
    return torch._C._is_fwd_grad_enabled()


def at_this_level() -> AbstractContextManager[Any]:
    """Lets an operator's autograd kernel apply a `OneLevelFunction` to the tensors of one level of `torch.func`."""
    return enable_single_level_autograd_function() if under_torch_func() else nullcontext()


def have_memory(*tensors: torch.Tensor | None) -> bool:
    """A transform's wrapper, which may outlive it, has none. Nor has a zero that forward mode has made up."""
    for tensor in tensors:
        if tensor is not None and (not torch._C._has_storage(tensor) or tensor._is_zerotensor()):
            return False
    return True


def run_legacy_vmap(rule: Callable[..., tuple[Any, Any]], *arguments: Any) -> Any:
    """For the `Batched` key. `rule` takes the number of samples, the dimensions that hold them, and the arguments."""
    is_batched = lambda x: isinstance(x, torch.Tensor) and torch._C._functorch.is_legacy_batchedtensor(x)
    # Nothing tells a tensor's levels. Removing one that it lacks gives the size that is asked for.
    count_at = lambda x, level: len(torch._remove_batch_dim(x, level, 0, 0)) if is_batched(x) else 0
    found = ((level, count_at(x, level)) for level in range(1, 64) for x in pytree.tree_leaves(arguments))
    level, count = next(entry for entry in found if entry[1])
    dims = pytree.tree_map(lambda x: 0 if count_at(x, level) else None, arguments)
    unwrapped = pytree.tree_map(
        lambda x: torch._remove_batch_dim(x, level, count, 0) if count_at(x, level) else x, arguments
    )
    return pytree.tree_map(
        lambda x, dim: x if dim is None else torch._add_batch_dim(x, dim, level), *rule(count, dims, *unwrapped)
    )


def with_vmap_allowed() -> AbstractContextManager[Any]:
    """An operator that a dispatch mode decomposes runs with `vmap`'s dispatch keys turned off."""
    keys, excluded = torch._C.DispatchKey, torch._C._dispatch_tls_local_exclude_set()
    for key in (keys.FuncTorchDynamicLayerFrontMode, keys.FuncTorchDynamicLayerBackMode, keys.FuncTorchBatched):
        excluded = excluded.remove(key)
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def runs_directly() -> bool:
    """Whether nothing compiles, traces, watches or transforms the operators that run now."""
    return not (
        is_dynamo_compiling()
        or _dynamo_callback() is not None
        or is_watched_or_transformed()
        or torch._C._is_tracing()
        or torch.compiler.is_compiling()
    )


class OneLevelFunction(torch.autograd.function._SingleLevelFunction):
    """An `autograd.Function` without what readies that for `torch.func`. Under that it needs `at_this_level`."""

    apply: Callable[..., Any]
    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)


def reaches_the_device_next(keys: Any) -> bool:
    """Whether no mode, subclass or transform is yet to see the operator whose autograd kernel got these keys."""
    return (keys & torch._C._after_autograd_keyset).highestPriorityTypeId() in _DEVICE_KEYS


def below_autograd(op: Any, keys: Any, arguments: Iterable[Any]) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)


@functools.cache
def allocator(device: torch.device) -> Callable[..., torch.Tensor]:
    """Of a shape, strides and a dtype. Inductor's code uses these too. A GPU's takes the current device."""
    guards: Any = torch._C._dynamo.guards
    if device.type in ("cuda", "cpu"):
        return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu
    return lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device=device)


def may_allocate_for_a_graph(stream: int) -> bool:
    """Inductor warms a CUDA graph up on a stream of its own, in the graph's memory, where nothing may stay behind."""
    return stream != 0 and "torch._inductor.cudagraph_trees" in sys.modules


def assert_on_device(holds: torch.Tensor, message: str) -> None:
    """Of one bool. On a CPU it raises `RuntimeError`."""
    torch._assert_async(holds, message)


def current_stream(device_index: int) -> int:
    """Its handle, without the cost of making a `torch.cuda.Stream`."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def current_device() -> int:
    """Once there is a tensor on a GPU."""
    return torch._C._cuda_getDevice()


def is_being_traced(argument: Any) -> bool:
    """Whether this is a tensor of the graph that AOTAutograd is building."""
    return isinstance(argument, FunctionalTensor)


def have_inductor_call(op: OpOverload, function: Callable[..., Any], for_first: Callable[..., Any] | None) -> None:
    """In its generated Python, in place of `op`. Neither takes keywords, and their names stand in Inductor's cache.

    `for_first` serves where only the first result is used. A lone result's memory goes to no other buffer afterwards.
    """
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.codegen.wrapper import ExternKernelAllocLine
    from torch._inductor.virtualized import V

    def write(node: Any, writeline: Any) -> None:
        graph, results = V.graph, [result.get_name() for result in node.outputs]
        wrapper, arguments, keywords = graph.wrapper_code, node.codegen_args(), node.codegen_kwargs()
        if graph.fx_wrapper or any(word.partition("=")[2] not in ("None", "0.0") for word in keywords):
            writeline(ExternKernelAllocLine(wrapper, node))
        else:  # the keywords are the defaults that Inductor has filled in
            called = for_first if for_first and all(name in graph.removed_buffers for name in results[1:]) else function
            name = f"flexattn_{called.__name__}"
            wrapper.add_import_once(f"from {called.__module__} import {called.__name__} as {name}")
            writeline(f"{node.get_name()} = {name}({', '.join(arguments)})")
        if len(results) == 1:
            graph.never_reuse_buffers.update([node.get_name(), *results])

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op}"] = CustomCodegen(python=write)


def exporting_opaque_ops() -> bool:
    """Whether `torch.export` is at work, and wants operators that wrap Triton kernels kept whole."""
    from torch.export._trace import custom_triton_ops_decomposition_disabled

    return bool(custom_triton_ops_decomposition_disabled())


def compiling_a_package() -> bool:
    """Whether AOTInductor is at work."""
    from torch._inductor.virtualized import V

    return V.aot_compilation is True


@functools.cache
def declare_each_int_array() -> None:
    """torch 2.11's AOTInductor remembers its C++ arrays by the address of a bound method, which another soon takes. It
    then uses one before its declaration, in some runs and not in others. This has it remember none."""
    from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu

    def declare(wrapper: Any, array: str, writeline: Any, known_statically: bool = False, graph: Any = None) -> str:
        return wrapper._codegen_int_array_var_impl(array, writeline, known_statically)

    if "__self__" not in CppWrapperCpu.codegen_int_array_var.__code__.co_names:  # as it is once that is mended
        CppWrapperCpu.codegen_int_array_var = declare  # type: ignore[assignment]


def all_reduce(tensor: torch.Tensor, group: str) -> torch.Tensor:
    """The sum over a process group, as a new tensor."""
    return torch.ops._c10d_functional.wait_tensor(torch.ops._c10d_functional.all_reduce(tensor, "sum", group))


def all_to_all(rows: torch.Tensor, received: list[int], sent: list[int], group: str) -> torch.Tensor:
    """The lists count the rows for each rank."""
    pending = torch.ops._c10d_functional.all_to_all_single(rows, received, sent, group)
    return torch.ops._c10d_functional.wait_tensor(pending)
