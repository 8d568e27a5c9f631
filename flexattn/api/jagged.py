"""Jagged nested tensors as a packed batch, and back."""

from typing import Any, NoReturn

import torch

from flexattn import torch_private
from flexattn.errors import require
from flexattn.runtime import tangents
from flexattn.sparsity.offsets import Offsets

Tensor = torch.Tensor
Jagged = Any  # the class is private, and `Tensor` does not declare its methods

_NESTED = "nested tensors, as PyTorch has none; pass their values and offsets to flex_attention_varlen"
_UNTRANSFORMED = tangents.unsupported("forward mode, vmap or other transform of torch.func", _NESTED)


def unpack(query: Jagged, key: Jagged, value: Jagged) -> tuple[Tensor, Tensor, Tensor, Offsets]:
    """Views of the values, (tokens, heads, head dim), and the offsets."""
    if torch_private.under_torch_func():
        raise NotImplementedError(_UNTRANSFORMED)
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.jagged:
            raise ValueError(f"query, key and value must all be dense or all have layout torch.jagged; {name} has not")
        if tensor.ndim != 4 or torch_private.jagged_dimension(tensor) != 2:
            raise ValueError(
                f"{name} must be (batch, heads, jagged length, head dim), but its shape is {tuple(tensor.shape)}; "
                "transpose(1, 2) puts the heads first"
            )
        if tensor.shape[0] != query.shape[0]:
            raise ValueError(f"query has {query.shape[0]} sequences and {name} has {tensor.shape[0]}; they must agree")
    if key.offsets() is not value.offsets() or key.lengths() is not value.lengths():
        alike = ((key.offsets() == value.offsets()) & (_cumulative(key) == _cumulative(value))).all()
        require(alike, "key and value have sequences of different lengths or at different offsets")
    starts = [None if tensor.lengths() is None else tensor.offsets() for tensor in (query, key)]
    offsets = Offsets(_cumulative(query), _cumulative(key), *starts)
    return query.values().transpose(0, 1), key.values().transpose(0, 1), value.values().transpose(0, 1), offsets


def _cumulative(tensor: Jagged) -> Tensor:
    """A nested tensor that has `lengths` has padding between its sequences."""
    lengths = tensor.lengths()
    return tensor.offsets() if lengths is None else torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def like_query(result: Tensor, query: Jagged) -> Tensor:
    """`result` is (1, heads, tokens, ...). It shares the query's offsets, so the two can be added."""
    if torch_private.in_forward_mode():
        tangents.refuse(_UNTRANSFORMED, result)
    if not torch.compiler.is_compiling() and result.requires_grad:
        result.register_hook(_guard_gradient)
    extremes = torch_private.known_extreme_lengths(query)
    return torch.nested.nested_tensor_from_jagged(result.squeeze(0), query.offsets(), query.lengths(), 2, *extremes)


def _guard_gradient(gradient: Tensor | None) -> None:
    """`create_graph` alone works. A second backward would fail in the nested view, with only an operator's name."""
    if gradient is not None and gradient.requires_grad:
        gradient.register_hook(_refuse_second_derivative)


def _refuse_second_derivative(_: Tensor) -> NoReturn:
    raise NotImplementedError(tangents.unsupported("second derivative", _NESTED))
