"""Communication that autograd and `torch.compile` can follow. A process group goes by its name, as in a graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn import torch_private


def is_dtensor(tensor: object) -> bool:
    """Without importing the class, which some builds of PyTorch lack."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "device_mesh")


def gathered(tensor: Any) -> Tensor:
    """All of a DTensor. An ordinary tensor is whole already."""
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def shared_by(groups: Sequence[str], tensor: Tensor) -> Tensor:
    """All of `tensor`, for ranks that each use it for a part of the work, and so must add their gradients."""
    tensor = gathered(tensor)
    for group in groups if tensor.requires_grad else ():
        tensor = _SumGradient.apply(tensor, group)
    return tensor


class _SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return torch_private.all_reduce(gradient.contiguous(), ctx.group), None


def swap_rows(tensor: Tensor, received_rows: int, partner: int, ranks: int, group: str) -> Tensor:
    """Sends (B, H, rows, ...) to `partner`, and returns what that rank sent. Every rank of the group must call it."""
    sent = [tensor.shape[2] if rank == partner else 0 for rank in range(ranks)]
    received = [received_rows if rank == partner else 0 for rank in range(ranks)]
    return _AllToAll.apply(tensor.movedim(2, 0), received, sent, group).movedim(0, 2)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, received: list[int], sent: list[int], group: str) -> Tensor:
        ctx.way_back = (sent, received, group)
        return torch_private.all_to_all(rows.contiguous(), received, sent, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return torch_private.all_to_all(gradient.contiguous(), *ctx.way_back), None, None, None
