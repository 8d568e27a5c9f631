"""One call, put in the terms of PyTorch's SDPA and of its `flex_attention`."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex

from flexattn import reference
from flexattn.api.preparation import ScoreMod

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_SDPA_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


class Peers:
    """Each raises, with the reason, if it cannot run the call."""

    def __init__(self, query: Tensor, key: Tensor, call: dict[str, Any]) -> None:
        self.score_mod: ScoreMod | None = call["score_mod"]
        self.shape: tuple[int, int, int, int] = (query.shape[0], query.shape[1], query.shape[2], key.shape[2])
        self.device, self.has_sink = query.device, call["sink"] is not None
        self.align = call["align"] or getattr(call["block_mask"], "align", None)
        masking = {"mask_mod": call["mask_mod"], "align": self.align}
        self.visible = reference.visible_pairs(self.shape, self.device, call["block_mask"], **masking)
        self.scaling = {"scale": call["scale"], "enable_gqa": query.shape[1] != key.shape[1]}

    def by_name(self) -> dict[str, Attention]:
        peers: dict[str, Attention] = {
            f"SDPA {name}": functools.partial(self._sdpa, backend) for name, backend in _SDPA_BACKENDS.items()
        }
        return {**peers, "PyTorch flex" if self.device.type == "cuda" else "PyTorch flex, eager": self._flex}

    def _sdpa(self, backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._refuse_sink()
        if self.device.type == "cpu" and backend not in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
            raise ValueError("needs a GPU")
        masking: dict[str, Any] = {"attn_mask": self.visible}
        if self.score_mod is not None:
            masking = {"attn_mask": self._bias.to(query.dtype)}
        elif self.visible.all():
            masking = {}
        elif torch.equal(self.visible, torch.ones_like(self.visible).tril()):
            masking = {"is_causal": True}  # the only mask that every backend takes
        key, value = _for_each_entry(query, key, value)
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value, **masking, **self.scaling)

    @functools.cached_property
    def _bias(self) -> Tensor:
        """What `score_mod` adds, if that is the same for scores of 0 and for large random ones."""
        assert self.score_mod is not None
        generator = torch.Generator(self.device).manual_seed(0)
        probe = 30 * torch.randn(self.shape, dtype=torch.float64, device=self.device, generator=generator)
        with torch.no_grad():
            at_zero, at_probe = (
                reference.modified_scores(scores, self.visible, self.score_mod, self.align) - scores
                for scores in (torch.zeros_like(probe), probe)
            )
        if not torch.allclose(at_zero[self.visible], at_probe[self.visible], rtol=1e-6, atol=1e-6):
            raise ValueError("takes no score_mod that does more than add a bias")
        return at_zero.masked_fill(~self.visible, -torch.inf)

    def _flex(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self._refuse_sink()
        key, value = _for_each_entry(query, key, value)
        visible, score_mod = self.visible.contiguous(), self.score_mod
        shift = self.shape[3] - self.shape[2] if self.align == "bottom_right" else 0
        shifted = None if score_mod is None else lambda s, b, h, q, kv: score_mod(s, b, h, q + shift, kv)
        mask = None
        if not visible.all():
            mask = torch_flex.create_block_mask(
                lambda b, h, q, kv: visible[b, h, q, kv], *self.shape, device=self.device
            )
        if self.device.type == "cuda":
            # Dynamo allows a code object few compilations, and a sweep makes many.
            fresh = types.FunctionType(_call_flex.__code__.replace(), globals())
            return torch.compile(fresh, fullgraph=True, dynamic=False)(query, key, value, shifted, mask, self.scaling)
        with torch.no_grad():  # it has no backward here
            return _call_flex(query.detach(), key.detach(), value.detach(), shifted, mask, self.scaling)

    def _refuse_sink(self) -> None:
        if self.has_sink:
            raise ValueError("takes no sink")


def _for_each_entry(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [tensor.expand(len(query), -1, -1, -1) for tensor in (key, value)]


def _call_flex(query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, scaling: dict[str, Any]) -> Any:
    return torch_flex.flex_attention(query, key, value, score_mod, mask, **scaling)
