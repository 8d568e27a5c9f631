"""Counters that each launch finds at 0 and leaves at 0, so that no memset has to come before it.

A stream's launches run one after the other, and share theirs. A CUDA graph may be replayed on any stream, so what it
captures has its own.
"""

import torch

from flexattn import torch_private

_kept: dict[tuple[torch.device, int], torch.Tensor] = {}


def of_stream(device: torch.device, stream: int, are_read: bool) -> torch.Tensor:
    kept = _kept.get((device, stream))
    if kept is not None and not are_read:
        return kept
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    if kept is not None and not is_capturing:
        return kept
    new = (torch.zeros if are_read or not is_capturing else torch.empty)(2, dtype=torch.int32, device=device)
    if not is_capturing and not torch_private.may_allocate_for_a_graph(stream):
        _kept[device, stream] = new
    return new
