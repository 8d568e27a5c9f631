"""Which part of a sharded call each rank works on, and the keys and values that it needs for that."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from flexattn.errors import warn_once
from flexattn.runtime.execution import memory_order

BATCH, HEADS, ROWS = range(3)

#: (first, one past the last)
Span = tuple[int, int]


class Layout:
    """It follows the query's placements."""

    def __init__(self, query: DTensor) -> None:
        self.mesh, self.shape, self.order = query.device_mesh, query.shape[:3], memory_order(query)
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError("this rank is not in the query's device mesh; call flex_attention on its ranks only")
        self.coordinate = list(coordinate)
        self.axes = [_split_axis(placement) for placement in query.placements]  # for each dimension of the mesh
        self.placements = [Replicate() if axis is None else Shard(axis) for axis in self.axes]

    def dimensions(self, *axes: int) -> list[int]:
        """Those of the mesh that split one of `axes`."""
        return [dimension for dimension, axis in enumerate(self.axes) if axis in axes and self.mesh.size(dimension) > 1]

    def group(self, dimension: int) -> str:
        return self.mesh.get_group(dimension).group_name

    def span(self, axis: int, coordinate: Sequence[int] | None = None) -> Span:
        """What a rank holds, by default this one. DTensor splits as `torch.chunk` does, so late ranks may hold less."""
        start, stop = 0, self.shape[axis]
        for dimension in self.dimensions(axis):
            chunk = (stop - start + self.mesh.size(dimension) - 1) // self.mesh.size(dimension)
            start = min(start + chunk * (coordinate or self.coordinate)[dimension], stop)
            stop = min(start + chunk, stop)
        return start, stop

    def local_query(self, query: DTensor) -> Tensor:
        return query.redistribute(placements=self.placements).to_local()

    def local_keys(self, keys: DTensor) -> Tensor:
        """Or values. Where ranks read the same ones, each has a copy, and their gradients are added."""
        heads, kv_heads = self.shape[HEADS], keys.shape[HEADS]
        head_parts = math.prod([self.mesh.size(dimension) for dimension in self.dimensions(HEADS)])
        splits = [keys.shape[BATCH] == self.shape[BATCH], kv_heads == heads or kv_heads % head_parts == 0, False]
        copied = [axis is not None and not splits[axis] for axis in self.axes]
        held = [Replicate() if copy else own for copy, own in zip(copied, self.placements, strict=True)]
        of_gradient = [Partial() if copy else own for copy, own in zip(copied, self.placements, strict=True)]
        local = keys.redistribute(placements=held).to_local(grad_placements=of_gradient)
        return local if splits[HEADS] else _heads_for(local, self.span(HEADS), heads // kv_heads)

    def assemble(self, local: Tensor) -> DTensor:
        """An output or an lse from each rank's part. An output lies in memory as the query does."""
        shape = (*self.shape, *local.shape[3:])
        order = [*self.order, 3] if local.ndim == 4 else [BATCH, HEADS, ROWS]
        places = [order.index(axis) for axis in range(local.ndim)]
        stride = tuple(math.prod([max(shape[axis], 1) for axis in order[place + 1 :]]) for place in places)
        local = local.permute(order).contiguous().permute(places)
        return DTensor.from_local(local, self.mesh, self.placements, shape=torch.Size(shape), stride=stride)


def _split_axis(placement: Placement) -> int | None:
    for axis in (BATCH, HEADS, ROWS):
        if placement.is_shard(axis):  # false of a strided shard
            return axis
    if not placement.is_replicate():
        warn_once(
            "flexattn: the query is not sharded plainly by batch, head or length, so each rank gathers it and repeats "
            "the work"
        )
    return None


def _heads_for(keys: Tensor, query_heads: Span, group_size: int) -> Tensor:
    start, stop = query_heads
    first, last = start // group_size, (stop - 1) // group_size
    if first == last or (start % group_size == 0 and stop % group_size == 0):
        return keys[:, first : last + 1]
    return keys.index_select(HEADS, torch.arange(start, stop, device=keys.device) // group_size)
