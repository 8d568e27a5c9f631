"""`merge_attention`."""

import functools
from collections.abc import Sequence

import torch

Tensor = torch.Tensor


def merge_attention(outputs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor) -> tuple[Tensor, Tensor]:
    """Attention over all the keys, from attention of the same queries over each part of them. It is differentiable.

    Args:
        outputs: Each part's output: (B, H, Lq, Dv), or packed (total_q, H, Dv). They may come stacked.
        lses: Each part's lse: (B, H, Lq), or packed (H, total_q). Only one part should have had the sink.

    Returns:
        The output and the lse. A part adds nothing to the rows where its lse is -inf, whatever its output holds.
    """
    outputs, lses = list(outputs), list(lses)
    _check(outputs, lses)
    maximum = functools.reduce(torch.maximum, [lse.detach() for lse in lses])
    empty = maximum == -torch.inf
    base = maximum.masked_fill(empty, 0)
    shares = [(lse - base).exp() for lse in lses]
    total = functools.reduce(torch.add, shares).masked_fill(empty, 1)

    def by_row(tensor: Tensor) -> Tensor:
        return (tensor.T if tensor.ndim == 2 else tensor).unsqueeze(-1)

    terms = [
        torch.where(by_row(lse != -torch.inf), out, 0) * by_row((share / total).masked_fill(empty, 0))
        for out, lse, share in zip(outputs, lses, shares, strict=True)
    ]
    return functools.reduce(torch.add, terms).to(outputs[0].dtype), (base + total.log()).masked_fill(empty, -torch.inf)


def _check(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if not outputs or len(outputs) != len(lses):
        raise ValueError(f"there are {len(outputs)} outputs and {len(lses)} lses, but each part needs one of both")
    for number, (out, lse) in enumerate(zip(outputs, lses, strict=True)):
        if not isinstance(out, Tensor) or not isinstance(lse, Tensor):
            raise TypeError(f"part {number} has a {type(out).__name__} and a {type(lse).__name__}, but needs tensors")
        if out.ndim not in (3, 4):
            raise ValueError(f"outputs[{number}] is {tuple(out.shape)}, but must be (B, H, Lq, Dv) or (total_q, H, Dv)")
        if out.shape != outputs[0].shape:
            raise ValueError(f"outputs[0] is {tuple(outputs[0].shape)} and outputs[{number}] is {tuple(out.shape)}")
        rows = tuple(out.shape[:3]) if out.ndim == 4 else (out.shape[1], out.shape[0])
        if tuple(lse.shape) != rows:
            raise ValueError(f"lses[{number}] is {tuple(lse.shape)}, but its output needs {rows}")
