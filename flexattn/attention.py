"""`flex_attention`."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from flexattn import checks, options
from flexattn.higher_order_op import Body, run_mods
from flexattn.options import FlexKernelOptions
from flexattn.sparsity.block_mask import BlockMask, MaskMod, TorchBlockMask, adopt
from flexattn.stages import Stage
from flexattn.tracing.user_mods import run_mask_mod, run_score_mod

Tensor = torch.Tensor
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class AuxRequest(NamedTuple):
    """Which statistics of each row `flex_attention` is to return."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """Each is (B, H, Lq), or None if it was not requested. Only `lse` is differentiable."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | TorchBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    return_aux: AuxRequest | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    deterministic: bool | None = None,
) -> Any:
    """Attention with `softmax(score_mod(scale * q·k, b, h, q_idx, kv_idx))` over the visible pairs.

    Args:
        query: (B, H, Lq, D), with any strides.
        key: (B or 1, Hkv, Lk, D).
        value: (B or 1, Hkv, Lk, Dv).
        score_mod: Changes one score. Tensors that it reads get gradients.
        block_mask: Which pairs are visible. Hidden blocks cost nothing.
        scale: By default `1 / sqrt(D)`.
        enable_gqa: Allows H to be a multiple of Hkv.
        return_lse: Return `(output, lse)`.
        kernel_options: See `FlexKernelOptions`.
        return_aux: Return `(output, AuxOutput)`.
        mask_mod: In place of `block_mask`: builds the mask for this call.
        align: With "bottom_right" the mods see `q_idx + Lk - Lq`. By default the mask's, or else "top_left".
        deterministic: Bitwise repeatable gradients. By default as `torch.use_deterministic_algorithms` says.

    Returns:
        The output, (B, H, Lq, Dv). A row that sees no key is 0, and its lse is -inf.
    """
    if return_lse and return_aux is not None:
        raise ValueError("return_lse and return_aux were both given; use return_aux=AuxRequest(lse=True) alone")
    body, tensors = prepare(
        query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options, mask_mod, align, deterministic
    )
    out, lse, max_scores = run_mods(body, *tensors)
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_aux.max_scores else None)
    return (out, lse) if return_lse else out


class AttentionBody(Body):
    def __init__(
        self,
        score_mod: ScoreMod | None,
        mask: BlockMask | None,
        mask_mod: MaskMod | None,
        scale: float,
        align: str | None,
        encoded_options: str,
    ) -> None:
        self.score_mod, self.mask_mod, self.scale, self.options = score_mod, mask_mod, scale, encoded_options
        self.blocks: list[Tensor] = []
        self.block_size, self.open = [128, 128], [True, True]
        if mask is not None:
            self.mask_mod, self.blocks, self.open = mask.mask_mod, mask._tensors(), list(mask._open)
            self.block_size = [operator.index(size) for size in mask.BLOCK_SIZE]
            align = align or mask.align
            if mask._states is not None and not torch.compiler.is_compiling():
                self.plans = mask._plans
        self.bottom_right = align == "bottom_right"

    def arguments(self, stage: Stage, *tensors: Tensor) -> tuple[Any, ...]:
        score = stage.scaled_score(self.scale)
        if self.score_mod is not None:
            score = run_score_mod(self.score_mod, score, stage.parameter)
        visible = None if self.mask_mod is None else run_mask_mod(self.mask_mod, stage.parameter)
        return *tensors, self.blocks, score, visible, self.block_size, self.bottom_right, self.open, self.options

    def run(self, stage: Stage, *tensors: Tensor) -> Any:
        return stage.attend(*self.arguments(stage, *tensors))


def prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | TorchBlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    deterministic: bool | None = None,
) -> tuple[AttentionBody, tuple[Tensor, Tensor, Tensor]]:
    """Check a call, and turn it into the higher-order op's arguments."""
    checks.check_tensors(query, key, value)
    query, key, value = _autocast(query), _autocast(key), _autocast(value)
    checks.check_dtypes(query, key, value)
    checks.check_shapes(query, key, value, enable_gqa)
    checks.check_align(align)
    if block_mask is not None and mask_mod is not None:
        raise ValueError("block_mask and mask_mod were both given; pass one, or combine the mods with and_masks")
    mask = None if block_mask is None else adopt(block_mask)
    if mask is not None:
        checks.check_mask(mask, query, key, align)
    if scale is None:
        scale = operator.index(query.shape[3]) ** -0.5
    elif isinstance(scale, (str, Tensor)):
        raise TypeError(f"scale must be a number, not a {type(scale).__name__}; multiply by a tensor in score_mod")
    encoded_options, prescale = options.encode(kernel_options, deterministic)
    if prescale:
        query, scale = query * scale, 1.0
    if key.dtype != query.dtype or value.dtype != query.dtype:  # float8
        key, value = key.to(query.dtype), value.to(query.dtype)
    return AttentionBody(score_mod, mask, mask_mod, scale, align, encoded_options), (query, key, value)


def _autocast(tensor: Tensor) -> Tensor:
    """Not the operator's own autocast rule, which would cast the captured tensors too."""
    device = tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
