"""Where the sequences of a packed batch lie."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from flexattn.sparsity.states import count_blocks


class Offsets(NamedTuple):
    """Each is (sequences + 1,). The first two give the lengths, and the others, if there is padding, the starts."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    cu_seqlens_q_padded: torch.Tensor | None = None
    cu_seqlens_k_padded: torch.Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


class Span(NamedTuple):
    """One sequence's rows of the packed tensors."""

    queries: slice
    keys: slice

    @property
    def lengths(self) -> tuple[int, int]:
        return self.queries.stop - self.queries.start, self.keys.stop - self.keys.start


def check_shapes(offsets: Offsets, device: torch.device | None) -> None:
    """Without a `device`, they need only share one."""
    first = offsets.cu_seqlens_q
    for name, tensor in zip(Offsets._fields, offsets, strict=True):
        if tensor is None and name.endswith("_padded"):
            continue
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name} must be a tensor, not a {type(tensor).__name__}")
        if tensor.dtype not in (torch.int32, torch.int64):
            raise ValueError(f"{name} is {tensor.dtype}, but must be int32 or int64")
        if tensor.ndim != 1 or tensor.shape[0] == 0:
            raise ValueError(f"{name} must be (sequences + 1,), but its shape is {tuple(tensor.shape)}")
        if tensor.shape[0] != first.shape[0]:
            raise ValueError(f"cu_seqlens_q has {first.shape[0]} offsets and {name} {tensor.shape[0]}; they must agree")
        if tensor.device != (device or first.device):
            raise ValueError(f"{name} is on {tensor.device}, but must be on {device or first.device}")


def read_spans(offsets: Offsets, total_q: int, total_k: int) -> list[Span]:
    """Checks the values, and so waits for the device."""
    queries = read_queries(offsets, total_q)
    keys = _read_side("cu_seqlens_k", offsets.cu_seqlens_k, offsets.cu_seqlens_k_padded, total_k)
    return list(map(Span, queries, keys))


def read_queries(offsets: Offsets, total_q: int) -> list[slice]:
    return _read_side("cu_seqlens_q", offsets.cu_seqlens_q, offsets.cu_seqlens_q_padded, total_q)


def real_queries(offsets: Offsets, total_q: int) -> torch.Tensor:
    """A bool for each row: whether a sequence owns it."""
    starts = (offsets.cu_seqlens_q if offsets.cu_seqlens_q_padded is None else offsets.cu_seqlens_q_padded).contiguous()
    rows = torch.arange(total_q, device=starts.device)
    ends = torch.nn.functional.pad(starts[:-1] + offsets.cu_seqlens_q.diff(), (1, 1))  # 0 before and after them
    return rows < ends[torch.searchsorted(starts, rows, right=True)]


def _read_side(name: str, cumulative: torch.Tensor, padded: torch.Tensor | None, total: int) -> list[slice]:
    tokens = _read_slices(name, cumulative, total)
    if padded is None:
        return tokens
    rows = []
    for b, (real, slot) in enumerate(zip(tokens, _read_slices(f"{name}_padded", padded, total), strict=True)):
        length, room = real.stop - real.start, slot.stop - slot.start
        if length > room:
            raise ValueError(f"{name} gives sequence {b} {length} tokens, but {name}_padded leaves room for {room}")
        rows.append(slice(slot.start, slot.start + length))
    return rows


def _read_slices(name: str, offsets: torch.Tensor, total: int) -> list[slice]:
    values = offsets.tolist()
    slices = list(itertools.starmap(slice, itertools.pairwise(values)))
    for b, rows in enumerate(slices):
        if rows.stop < rows.start:
            raise ValueError(f"{name} falls from {rows.start} to {rows.stop} at sequence {b}; it must never decrease")
    if values[0] < 0 or values[-1] > total:
        raise ValueError(f"{name} runs from {values[0]} to {values[-1]}, but must lie within the {total} tokens given")
    return slices


def most_blocks(sequences: int, totals: tuple[int, int], size: tuple[int, int]) -> int:
    """A bound, for any offsets, on the blocks of all sequences together."""
    return totals[0] // size[0] * count_blocks(totals[1], size[1]) + totals[1] // size[1] + sequences


def split_states(states: torch.Tensor, spans: list[Span], size: tuple[int, int]) -> list[torch.Tensor]:
    """A packed mask's states are (1, heads, 1, `most_blocks`): each sequence's matrix in turn, row by row.

    Returns a view of each, (1, heads, query blocks, key blocks).
    """
    matrices, first = [], 0
    for span in spans:
        rows, columns = map(count_blocks, span.lengths, size)
        matrices.append(states[:, :, 0, first : first + rows * columns].unflatten(2, (rows, columns)))
        first += rows * columns
    return matrices


def check_built_for(built_for: Sequence[torch.Tensor], spans: list[Span]) -> None:
    """Waits for the device."""
    built = zip(*(offsets.diff().tolist() for offsets in built_for), strict=True)
    for b, (lengths, span) in enumerate(zip(built, spans, strict=True)):
        if lengths != span.lengths:
            raise ValueError(
                f"block_mask was built for lengths {lengths} in sequence {b}, which now has {span.lengths}; "
                "build a mask for these offsets"
            )
