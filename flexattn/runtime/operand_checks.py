"""Checks that a query, a key and a value go together.

Each forward's planner runs them, which makes them conditions of its plan. So a repeated call pays nothing more for
them, and they also hold for an exported program, which calls the operator alone.
"""

import operator

import torch

from flexattn.compiler.affine import LONGEST
from flexattn.runtime.symbols import compares_freely

Tensor = torch.Tensor


def check(query: Tensor, key: Tensor, value: Tensor, paged: bool) -> None:
    for name, tensor in (("key", key), ("value", value)):
        check_device(name, tensor, query)
    check_alike(("key", "value"), key, value, ("batch", "heads", "length", "head dim"))
    check_shapes(query, key, value, paged)


def check_device(name: str, tensor: Tensor, query: Tensor) -> None:
    if tensor.device != query.device:
        raise ValueError(f"query is on {query.device} and {name} on {tensor.device}; move them to one device")


def check_alike(names: tuple[str, str], key: Tensor, value: Tensor, dimensions: tuple[str, ...]) -> None:
    if key.shape[:-1] != value.shape[:-1]:
        raise ValueError(
            f"{names[0]} is {tuple(key.shape)} and {names[1]} is {tuple(value.shape)}; "
            f"their {', '.join(dimensions[:-2])} and {dimensions[-2]} must agree"
        )


def check_shapes(query: Tensor, key: Tensor, value: Tensor, paged: bool) -> None:
    (batch, heads, q_len, dim), (kv_batch, kv_heads, kv_len, key_dim) = query.shape, key.shape
    if key_dim != dim:
        raise ValueError(f"query has head dim {dim} and key has {key_dim}; they must agree")
    for name, size in (("query", dim), ("value", value.shape[3])):
        if operator.index(size) < 1:  # `index` also has Dynamo compile for this size
            raise ValueError(f"{name} has head dim {size}, but head dims start at 1")
    if not paged and kv_batch != batch and kv_batch != 1:
        raise ValueError(f"query has batch size {batch} and key has {kv_batch}; key's must be the same or 1")
    if kv_heads != heads and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(f"query has {heads} heads, which must be a multiple of key's {kv_heads}")
    if not torch.compiler.is_compiling() and compares_freely(q_len, kv_len) and (q_len > 2**30 or kv_len > 2**30):
        raise ValueError(f"the lengths are {q_len} and {kv_len}, but positions are int32: at most 2**30")


def check_invariant(*sizes: int) -> None:
    """Beyond that the compiler cannot regroup a mod as it does for other calls."""
    for size in sizes:
        if size > LONGEST:
            raise ValueError(
                f"batch_invariant takes up to {LONGEST} tokens, or room for them, but this call has {size}"
            )
