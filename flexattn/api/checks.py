"""Checks of the public functions' arguments. None reads a tensor's values."""

import numbers
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from flexattn.runtime import operand_checks
from flexattn.runtime.collectives import is_dtensor
from flexattn.sparsity import states
from flexattn.sparsity.base_mask import unassigned_mask_mod
from flexattn.sparsity.block_mask import BlockMask
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.varlen_mask import VarlenBlockMask

FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def are_usual(query: Any, key: Any, value: Any, ndim: int, query_ndim: int) -> bool:
    """Whether they are plain tensors that need no cast. What else there is to check can then wait for the planner."""
    if not type(query) is type(key) is type(value) is torch.Tensor or query.dtype not in _DTYPES:
        return False
    if not (
        query.is_cuda is key.is_cuda is value.is_cuda is True or query.is_cpu is key.is_cpu is value.is_cpu is True
    ):
        return False
    if query.is_nested or key.is_nested or value.is_nested or query.is_neg() or key.is_neg() or value.is_neg():
        return False
    same = query.layout is key.layout is value.layout is torch.strided and query.dtype is key.dtype is value.dtype
    return same and key.ndim == value.ndim == ndim and query.ndim == query_ndim


def check_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, dimensions: tuple[str, ...]) -> None:
    _check_tensor("query", query, dimensions, query)
    _check_pair(("key", "value"), key, value, dimensions, query)


def check_paged_tensors(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, packed: bool) -> None:
    dimensions = ("tokens", "heads", "head dim") if packed else ("batch", "heads", "length", "head dim")
    _check_tensor(f"query, {'with' if packed else 'without'} cu_seqlens_q,", query, dimensions, query)
    _check_pair(("key_cache", "value_cache"), key, value, ("pages", "page size", "heads", "head dim"), query)
    for name, cache in (("key_cache", key), ("value_cache", value)):
        if cache.dtype in FLOAT8[1:]:
            raise ValueError(f"{name} is {cache.dtype}, but the float8 that is read in place is {FLOAT8[0]}")


def _check_tensor(name: str, tensor: torch.Tensor, dimensions: tuple[str, ...], query: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise ValueError(f"{name} must be an ordinary dense tensor, not a nested or sparse one")
    if tensor.ndim != len(dimensions):
        shape = f"({', '.join(dimensions)}{',' * (len(dimensions) == 1)})"
        raise ValueError(f"{name} must be {shape}, but its shape is {tuple(tensor.shape)}")
    operand_checks.check_device(name, tensor, query)


def _check_pair(
    names: tuple[str, str], key: torch.Tensor, value: torch.Tensor, dimensions: tuple[str, ...], query: torch.Tensor
) -> None:
    _check_tensor(names[0], key, dimensions, query)
    _check_tensor(names[1], value, dimensions, query)
    operand_checks.check_alike(names, key, value, dimensions)


def check_sharded_alike(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    for name, tensor in (("key", key), ("value", value)):
        if is_dtensor(tensor) != is_dtensor(query):
            raise TypeError(f"only one of query and {name} is a DTensor; make all three DTensors, or none")


def refuse_dtensors(call: str, *tensors: Any) -> None:
    if any(is_dtensor(tensor) for tensor in tensors):
        raise TypeError(f"{call} takes no DTensors; pass each rank's own part, from to_local()")


def check_sink(sink: torch.Tensor, query: torch.Tensor) -> None:
    _check_tensor("sink", sink, ("query heads",), query)
    if not is_dtensor(query):
        refuse_dtensors("the sink of an ordinary query", sink)
    if sink.shape[0] != query.shape[1]:
        raise ValueError(f"sink must be ({query.shape[1]},), one for each query head, but is {tuple(sink.shape)}")
    if sink.dtype not in _DTYPES:
        raise ValueError(f"sink is {sink.dtype}, but must be bfloat16, float16, float32 or float64")


def check_out(out: torch.Tensor, query: torch.Tensor, shape: tuple[int, ...]) -> None:
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a tensor, not a {type(out).__name__}")
    if type(out) is not torch.Tensor:
        refuse_dtensors("a paged call", out)
    if out.is_nested or out.layout != torch.strided:
        raise ValueError("out must be an ordinary dense tensor, not a nested or sparse one")
    if out.shape != shape or out.dtype != query.dtype or out.device != query.device:
        found = f"{out.dtype} {tuple(out.shape)} on {out.device}"
        raise ValueError(f"out is {found}, but must be {query.dtype} {shape} on {query.device}")
    if any(stride == 0 and size > 1 for size, stride in zip(shape, out.stride(), strict=True)) and out.numel():
        raise ValueError("out is expanded, so that several of its elements share their memory; give each its own")
    if out.requires_grad and torch.is_grad_enabled():
        raise ValueError("flex_attention_paged is for inference, but out requires a gradient")


def check_dropout(dropout_p: float) -> None:
    if dropout_p is None or isinstance(dropout_p, (str, torch.Tensor)):
        raise TypeError(f"dropout_p must be a number, not a {type(dropout_p).__name__}")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p is {dropout_p}, but must be in [0, 1)")


def check_cache_scale(name: str, scale: torch.Tensor | float, query: torch.Tensor, heads: int) -> None:
    if isinstance(scale, torch.Tensor):
        _check_tensor(name, scale, ("key heads",)[: scale.ndim], query)
        if scale.ndim and scale.shape[0] != 1 and scale.shape[0] != heads:
            raise ValueError(f"{name} must be one number, or ({heads},) for the key heads, but is {tuple(scale.shape)}")
    elif not isinstance(scale, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number or a tensor, not a {type(scale).__name__}")


def check_dtypes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    if query.dtype not in _DTYPES:
        raise ValueError(f"query is {query.dtype}, but must be bfloat16, float16, float32 or float64")
    for name, tensor in (("key", key), ("value", value)):
        if tensor.dtype in FLOAT8:
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} is {tensor.dtype}, which gets no gradient; detach it")
        elif tensor.dtype != query.dtype and not (tensor.dtype in _DTYPES and tensor.itemsize < query.itemsize):
            raise ValueError(f"query is {query.dtype} and {name} is {tensor.dtype}; cast them to one dtype")


def check_align(align: str | None) -> None:
    if align not in (None, "top_left", "bottom_right"):
        raise ValueError(f"align is {align!r}, but must be 'top_left' or 'bottom_right'")


def check_mask(
    mask: BlockMask | VarlenBlockMask,
    query: torch.Tensor,
    key: torch.Tensor,
    align: str | None,
    offsets: Offsets | None,
) -> None:
    """It must have been settled."""
    shape, blocks = query.shape, mask._tensors()[0] if mask._states is None else mask._states
    lengths, own_shape = (shape[2], key.shape[2]), blocks.shape
    if isinstance(mask, VarlenBlockMask):
        _check_varlen_mask(mask, lengths, offsets)
    elif offsets is None:
        _check_dense_mask(mask, lengths, own_shape)
    else:
        raise TypeError("a packed or jagged batch needs a block_mask from create_varlen_block_mask, or a mask_mod")
    if align is not None and mask.align is not None and align != mask.align:
        raise ValueError(f"align is {align!r}, but block_mask was built with {mask.align!r}; give both the same")
    if blocks.device != query.device:
        raise ValueError(
            f"query is on {query.device} and block_mask on {blocks.device}; use block_mask.to(query.device)"
        )
    batch, heads = (own_shape[0], own_shape[1]) if len(own_shape) > 2 else (1, 1, *own_shape)[-3:-1]
    has_spare_heads = heads > shape[1] and mask._states is not None and blocks.stride(1) == 0  # all are alike
    if (batch != 1 and batch < shape[0]) or (heads != 1 and heads != shape[1] and not has_spare_heads):
        raise ValueError(
            f"block_mask has batch size and heads {(batch, heads)}, but query has {tuple(shape[:2])}; "
            "each must be the same or 1, though the batch may be larger"
        )


def _refuse_lengths(mask: BlockMask | VarlenBlockMask, lengths: tuple[int, int]) -> NoReturn:
    raise ValueError(
        f"block_mask was built for lengths {mask.seq_lengths}, but query and key have {lengths}; "
        "build a mask for these lengths"
    )


def _check_dense_mask(mask: BlockMask, lengths: tuple[int, int], own_shape: Sequence[int]) -> None:
    """`own_shape` is that of the states, or of the first counts."""
    if mask._mask_mod is unassigned_mask_mod:
        unassigned_mask_mod()
    if mask._seq_lengths[0] != lengths[0] or mask._seq_lengths[1] != lengths[1]:
        _refuse_lengths(mask, lengths)
    if mask._states is None:
        states.check_shapes(mask._lists)
    rows, columns = own_shape[-1 if mask._states is None else 2], states.count_blocks(lengths[1], mask.BLOCK_SIZE[1])
    if rows * mask.BLOCK_SIZE[0] < lengths[0] or (mask._states is not None and own_shape[3] < columns):
        raise ValueError(
            f"block_mask has too few blocks of size {mask.BLOCK_SIZE} for lengths {lengths}: it has {rows} rows of them"
        )
    if mask.kv_block_sizes is not None:
        states.check_key_counts_shape(mask.kv_block_sizes, columns, mask._tensors()[0].device)


def _check_varlen_mask(mask: VarlenBlockMask, lengths: tuple[int, int], offsets: Offsets | None) -> None:
    if offsets is None:
        raise TypeError("block_mask is for a packed batch; call flex_attention_varlen, or take block_mask[sequence]")
    if mask.sequences != offsets.sequences:
        raise ValueError(f"block_mask was built for {mask.sequences} sequences, but the call has {offsets.sequences}")
    for built, given, starts in zip(mask.seq_lengths, lengths, offsets[2:], strict=True):
        if built != given if starts is None else built > given:  # the mask need not count the padding
            _refuse_lengths(mask, lengths)
