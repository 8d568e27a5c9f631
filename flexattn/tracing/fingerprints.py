"""Spares an eager call the tracing of its mods, if only their tensors' values are new since an earlier one.

A fingerprint is all that the mods can reach, as `closures` describes it. It stands for a trace only if that ran no
operator, and so has read no tensor's values and drawn no random number. Any other mod is traced at each call.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from flexattn import torch_private
from flexattn.tracing.closures import TENSOR_TYPES, NotPlainError, describe_all
from flexattn.tracing.program import Mods

#: Of an anchor and the things that are traced. It also says whether no operator ran.
Trace = Callable[..., tuple[Mods, bool]]


@functools.lru_cache(maxsize=512)
def _known(*fingerprint: Hashable) -> list[tuple[Mods, list[int]]]:
    """If anything: the mods without their tensors, and where those are among the described ones."""
    return []


def traced(trace: Trace, anchor: torch.Tensor, things: tuple[Any, ...], is_direct: bool = False) -> Mods:
    """`trace(anchor, *things)`, which may look only at the anchor's dtype and device.

    Besides the mods, a trace depends on autocast, the default dtype and the grad mode.
    """
    tensors: list[torch.Tensor] = []
    try:
        autocast = (not is_direct or torch_private.any_autocast()) and _autocast(anchor)
        modes = (autocast, torch.get_default_dtype(), torch.is_grad_enabled())
        known = _known(trace, anchor.device, anchor.dtype is torch.float64, modes, describe_all(things, tensors))
    except NotPlainError:
        return trace(anchor, *things)[0]
    if known:
        mods, places = known[0]
        if not places:
            return mods
        return Mods(mods.program, [tensors[place] for place in places], mods.ints, mods.floats, (), (), mods.refusals)
    mods, is_pure = trace(anchor, *things)
    described = {id(tensor): place for place, tensor in enumerate(tensors)}
    if is_pure and all(id(capture) in described for capture in mods.captures):
        known.append((dataclasses.replace(mods, captures=(), origins=()), [described[id(t)] for t in mods.captures]))
    return mods


def _autocast(anchor: torch.Tensor) -> torch.dtype | bool:
    """It raises where no fingerprint can stand for a trace."""
    if type(anchor) not in TENSOR_TYPES or anchor.is_meta:
        raise NotPlainError
    if torch_private.dispatch_is_watched() or torch.jit.is_tracing():
        raise NotPlainError
    kind = anchor.device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
