"""Tells whether some tensors have changed.

Where reading them costs no wait, that goes by their values. On a GPU it goes by their versions, and a checksum kernel
fails the call if a write has gone round those.
"""

import hashlib
from collections.abc import Hashable
from typing import Any

import torch

from flexattn import torch_private
from flexattn.runtime import selection
from flexattn.runtime.environment import Environment, environment_of
from flexattn.sparsity.states import without_repeats
from flexattn.tracing.closures import TENSOR_TYPES


class Stamp:
    """Of nested tuples, whose other items count by their `repr`."""

    def __init__(self, things: Any) -> None:
        self._held: list[torch.Tensor] = []  # so that no other tensor can take one's address
        self._by_version: list[tuple[torch.Tensor, Environment]] = []
        self._checksums: list[torch.Tensor] = []
        self._marks = self._mark(things)

    def seal(self) -> "Stamp":
        """For a stamp that is to be kept."""
        if self._by_version:
            from flexattn.templates import checksums  # Triton may be missing

            self._checksums = [checksums.take(*entry) for entry in self._by_version]
        return self

    def matches(self, sealed: "Stamp") -> bool:
        if self._marks != sealed._marks:
            return False
        if sealed._checksums:
            from flexattn.templates import checksums

            for (tensor, environment), sums in zip(self._by_version, sealed._checksums, strict=True):
                checksums.compare(tensor, sums, environment)
        return True

    def _mark(self, thing: Any) -> Hashable:
        if isinstance(thing, (tuple, list)):
            return tuple([self._mark(item) for item in thing])
        if not isinstance(thing, torch.Tensor):
            return repr(thing)
        if torch_private.is_being_traced(thing):
            self._held.append(torch_private.traced_value(thing))
            return id(self._held[-1])
        if type(thing) not in TENSOR_TYPES or thing.is_meta or thing.is_nested or thing.layout != torch.strided:
            return object()  # which nothing equals
        environment = environment_of(thing.device)
        if not thing.numel() or not (thing.is_cuda and selection.builds_masks_with_triton(environment)):
            return thing.shape, thing.stride(), thing.dtype, _digest(thing)
        if thing.is_inference() or thing.requires_grad:  # some optimisers leave the version as it is
            return object()
        self._by_version.append((thing, environment))
        return thing.shape, thing.stride(), thing.dtype, thing.is_neg(), thing.data_ptr(), torch_private.version(thing)


def _digest(tensor: torch.Tensor) -> bytes:
    elements = without_repeats(tensor.detach()).cpu().resolve_conj().resolve_neg().contiguous()
    return hashlib.sha256(elements.as_strided((elements.numel(),), (1,)).view(torch.uint8).numpy().data).digest()


def writes_go_unseen() -> bool:
    """Whether this work is being put into a graph, which will run again with whatever the tensors then hold."""
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return capturing or torch_private.is_tracing_a_graph()
