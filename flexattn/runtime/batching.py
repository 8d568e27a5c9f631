"""The operators' rules for `vmap`. The samples become more batch entries or more heads of one call.

A rule gets each tensor with the samples first, or with a 1 there if they share it. Its results have them first too.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.compiler import lowering
from flexattn.compiler.ir import ancestors
from flexattn.runtime.spec import CHOSEN, LISTS, PAGED, Operands, Spec, flat_call, nested_call
from flexattn.runtime.tangents import Direction, for_inputs, unsupported
from flexattn.tracing import samples

Tensor = torch.Tensor
_ops: Any = torch.ops.flexattn
_BATCH, _HEADS = 0, 1

#: Of the number of samples, and the operator's arguments
Rule = Callable[..., Any]


def register(op: Any, rule: Rule, library: torch.library.Library) -> None:
    """For `torch.vmap`, and for the older kind behind `is_grads_batched`."""

    def run(count: int, in_dims: Any, *arguments: Any) -> tuple[Any, Any]:
        results = rule(count, *map(_samples_first, arguments, in_dims))
        is_shared = lambda result: result.shape[0] != count
        each = lambda function: torch_private.pytree.tree_map(function, results)
        return each(lambda x: x[0] if is_shared(x) else x), each(lambda x: None if is_shared(x) else 0)

    rule_of_func = torch_private.outside_dynamo(lambda info, *arguments: run(info.batch_size, *arguments))
    torch.library.register_vmap(op, rule_of_func, lib=library)
    library.impl(op, torch_private.outside_dynamo(functools.partial(torch_private.run_legacy_vmap, run)), "Batched")


def _samples_first(argument: Any, dim: Any) -> Any:
    if isinstance(argument, (list, tuple)):
        return list(map(_samples_first, argument, dim or [None] * len(argument)))
    if isinstance(argument, Tensor):
        return argument[None] if dim is None else argument.movedim(dim, 0)
    return argument


def _varies(*tensors: Tensor | None) -> bool:
    return any(tensor is not None and tensor.shape[0] != 1 for tensor in tensors)


def _shared(name: str, tensor: Any) -> Any:
    if _varies(tensor):
        raise NotImplementedError(unsupported("vmap", f"samples that differ in their {name}"))
    return None if tensor is None else tensor[0]


class _Folding:
    """Entry or head `i` of sample `n` becomes `n * size + i`.

    A packed batch has only one entry, and all entries share a sink, so those calls take more heads.
    """

    def __init__(
        self,
        count: int,
        flat: Sequence[Any],
        direction: Direction | None = None,
        learnable: Sequence[bool] | None = None,
    ) -> None:
        (self.spec, self.operands), self.count = nested_call(flat), count
        operands = self.operands
        if self.spec.layout == PAGED:
            raise NotImplementedError(unsupported("vmap", "a paged call; put the samples into its batch"))
        self.axis = _BATCH if operands.offsets is None and operands.extras.sink is None else _HEADS
        self.size = operands.query.shape[1 + self.axis]
        self.key_size = self.size if self.axis == _BATCH else operands.key.shape[2]
        inputs = operands.differentiable()
        moved = [None] * len(inputs) if direction is None else for_inputs(*direction)
        varies = [_varies(*pair) for pair in zip(inputs, moved, strict=True)]
        # Each sample has a gradient of its own, and so needs a view of its own.
        self.shares_keys = (
            self.axis == _BATCH and learnable is None and not any(varies[2:4]) and operands.key.shape[1] == 1
        )
        self.by_sample = tuple(bool(own or (learnable and learnable[slot])) for slot, own in enumerate(varies[4:]))

    def fold(self, tensor: Any, axis: int | None = None, size: int | None = None) -> Any:
        """By default, of a tensor whose first dimensions are the query's."""
        if tensor is None:
            return None
        axis, shape = self.axis if axis is None else axis, [self.count, *tensor.shape[1:]]
        shape[1 + axis] = self.size if size is None else size
        return tensor.expand(shape).movedim(0, axis).flatten(axis, axis + 1)

    def unfold(self, tensor: Tensor, axis: int | None = None, size: int | None = None) -> Tensor:
        axis = self.axis if axis is None else axis
        return tensor.unflatten(axis, (self.count, self.size if size is None else size)).movedim(axis, 0)

    def inputs(self, tensors: Sequence[Any]) -> list[Any]:
        """The differentiable operands, or their tangents."""
        sink, query, *keys = tensors[:4]
        keys = [x[0] if self.shares_keys else self.fold(x, size=self.key_size) for x in keys]
        captures = [
            x if x is None else x.expand(self.count, *x.shape[1:]) if own else x[0]
            for x, own in zip(tensors[4:], self.by_sample, strict=True)
        ]
        return [self.fold(sink, 0), self.fold(query), *keys, *captures]

    def direction(self, direction: Direction) -> Direction:
        sink, *others = self.inputs(for_inputs(*direction))
        return Direction([tensor for tensor in (*others, sink) if tensor is not None], direction.dual)

    def gradients(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        dq, dk, dv, *others = gradients
        of_keys = [self.unfold(x, size=self.key_size) for x in (dk, dv)]
        if self.axis == _BATCH and self.operands.key.shape[1] != self.size:
            of_keys = [x.sum(1, keepdim=True) for x in of_keys]
        if self.operands.extras.sink is not None:
            others[-1] = self.unfold(others[-1], 0)
        return [self.unfold(dq), *of_keys, *others]

    def call(self) -> tuple[Any, ...]:
        """The flat arguments."""
        spec, operands = self.spec, self.operands
        program, ints = samples.folded(spec.program, operands.ints, self.axis, self.size, self.by_sample)
        offsets = operands.offsets and type(operands.offsets)(*(_shared("cu_seqlens", x) for x in operands.offsets))
        operands = operands._replace(
            mask=self._mask(spec, operands),
            ints=ints,
            key_counts=_shared("kv_block_sizes", operands.key_counts),
            offsets=offsets,
            extras=operands.extras._replace(seeds=self._seeds(operands.extras.seeds)),
        )
        folded = operands.with_differentiable(self.inputs(operands.differentiable()))
        return flat_call(spec._replace(program=program), folded)

    def _seeds(self, seeds: Tensor | None) -> Tensor | None:
        if seeds is None or self.axis == _HEADS:
            return self.fold(seeds)
        return torch.cat([self.fold(seeds[:, :-1]), seeds[:1, -1]])  # the spare row

    def _mask(self, spec: Spec, operands: Operands) -> list[Tensor]:
        tensors = operands.mask if spec.sparsity == LISTS else operands.mask[:1]
        size = self.key_size if spec.sparsity == CHOSEN else self.size
        # Lists go together, and come as counts and indices. Their batch and heads may be left out.
        ranks = [4 if spec.sparsity == LISTS and place % 2 == 0 else 5 for place in range(len(tensors))]
        tensors = [x[(slice(None), *[None] * (rank - x.ndim))] for x, rank in zip(tensors, ranks, strict=True)]
        is_alike = lambda x: x.shape[1 + self.axis] == 1 or (x.shape[1 + self.axis] and x.stride(1 + self.axis) == 0)
        broadcasts = spec.sparsity != CHOSEN or self.axis == _HEADS
        if broadcasts and not _varies(*tensors) and all(map(is_alike, tensors)):
            folded = [x[0].narrow(self.axis, 0, 1) for x in tensors]
        else:
            folded = [self.fold(x, size=size) for x in tensors]
        return folded + [_shared("cu_seqlens", x) for x in operands.mask[len(tensors) :]]


def attention(count: int, *flat: Any) -> Any:
    folding = _Folding(count, flat)
    return tuple(map(folding.unfold, _ops.attention.default(*folding.call())))


def tangent(count: int, *flat: Any) -> Any:
    """Under `jacfwd` only the tangents vary, and then the ordinary results do not."""
    direction = Direction(*flat[:2])
    folding = _Folding(count, flat[2:], direction)
    results = [*map(folding.unfold, _ops.attention_tangent.default(*folding.direction(direction), *folding.call()))]
    is_shared = count and not _varies(*[x for x in torch_private.pytree.tree_leaves(flat[2:]) if isinstance(x, Tensor)])
    return *(x[:1] if is_shared else x for x in results[:4]), *results[4:]


def backward(count: int, *flat: Any) -> Any:
    folding = _Folding(count, flat[6:], learnable=flat[5])
    return folding.gradients(_ops.attention_backward.default(*map(folding.fold, flat[:5]), flat[5], *folding.call()))


def hessian(count: int, *flat: Any) -> Any:
    direction = Direction(*flat[8:10])
    folding = _Folding(count, flat[10:], direction, flat[5])
    given = (*map(folding.fold, flat[:5]), flat[5], *map(folding.fold, flat[6:8]), *folding.direction(direction))
    return folding.gradients(_ops.attention_hessian.default(*given, *folding.call()))


def classification(count: int, anchor: Tensor, captures: list[Tensor], *flat: Any) -> Tensor:
    """Samples that differ only in what `score_mod` reads share their blocks."""
    ints, floats, program, shape, *settings = flat
    offsets, anchor = [_shared("cu_seqlens", tensor) for tensor in settings[2:]], anchor[0]
    read = {node.detail for node in ancestors([lowering.outline(program).mask]) if node.op == "read"}
    by_sample = tuple(slot in read and _varies(capture) for slot, capture in enumerate(captures))
    captures = [
        x if own else x[0] if len(x) else x.new_empty(x.shape[1:]) for x, own in zip(captures, by_sample, strict=True)
    ]
    if not any(by_sample):
        return _ops.classify_blocks.default(anchor, captures, *flat[:6], *offsets)[None]
    axis, shape = _HEADS if offsets else _BATCH, list(shape)
    size, shape[axis] = shape[axis], count * shape[axis]
    program, ints = samples.folded(program, ints, axis, size, by_sample)
    states = _ops.classify_blocks.default(anchor, captures, ints, floats, program, shape, *settings[:2], *offsets)
    return states.unflatten(axis, (count, size)).movedim(axis, 0)


def weights(*_: Any) -> Any:
    raise NotImplementedError(unsupported("vmap", "attention_weights; call it for each sample"))
