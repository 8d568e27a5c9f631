"""From a public call's arguments to the higher-order op's body and tensors."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from flexattn.api import checks, jagged
from flexattn.inductor import negation
from flexattn.runtime import dropout, options, tangents
from flexattn.runtime.execution import accumulation_dtype
from flexattn.sparsity import offsets as packed
from flexattn.sparsity import pages
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.block_mask import BlockMask, TorchBlockMask, adopt
from flexattn.sparsity.builds import GIVEN
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.varlen_mask import VarlenBlockMask
from flexattn.templates.problem import Extras
from flexattn.tracing.higher_order_op import Body
from flexattn.tracing.stages import Stage
from flexattn.tracing.user_mods import Parameters, run_mask_mod, run_score_mod

Tensor = torch.Tensor
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
AnyMask = BlockMask | TorchBlockMask | VarlenBlockMask


class AttentionBody(Body):
    def __init__(
        self,
        score_mod: ScoreMod | None,
        mask: BlockMask | VarlenBlockMask | None,
        mask_mod: MaskMod | None,
        scale: float,
        align: str | None,
        encoded_options: str,
        offsets: Offsets | None,
        extras: Extras,
    ) -> None:
        self.score_mod, self.mask_mod, self.scale, self.options = score_mod, mask_mod, scale, encoded_options
        self.blocks: list[Tensor] = []
        self.block_size, self.open, self.key_counts, self.origin = [128, 128], [True, True], None, GIVEN
        if mask is not None:
            self.mask_mod, self.blocks, self.open = mask.mask_mod, mask._tensors(), list(mask._open)
            self.block_size, self.key_counts = [operator.index(size) for size in mask.BLOCK_SIZE], mask.kv_block_sizes
            align, self.origin = align or mask.align, mask._origin
            if not torch.compiler.is_compiling():
                self.plans, self.builds = mask._kept_plans(), mask._kept_builds()
        self.bottom_right = align == "bottom_right"
        self.offsets, self.extras = [None] * 4 if offsets is None else list(offsets), extras

    def score_and_visible(self, stage: Stage, parameter: Parameters) -> tuple[Tensor, Tensor | None]:
        score = stage.scaled_score(self.scale)
        if self.score_mod is not None:
            score = run_score_mod(self.score_mod, score, parameter)
        return score, None if self.mask_mod is None else run_mask_mod(self.mask_mod, parameter)

    def arguments(self, stage: Stage, *tensors: Tensor) -> tuple[Any, ...]:
        score, visible = self.score_and_visible(stage, stage.parameter)
        settings = (self.block_size, self.bottom_right, self.open, self.origin[0], list(self.origin[1]), self.options)
        return *tensors, self.blocks, score, visible, *settings, self.key_counts, *self.offsets, *self.extras

    def run(self, stage: Stage, *tensors: Tensor) -> Any:
        return stage.attend(*self.arguments(stage, *tensors))


Prepared = tuple[AttentionBody, tuple[Tensor, Tensor, Tensor]]


def prepare(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> Prepared:
    """For `flex_attention`."""
    if any(isinstance(tensor, Tensor) and tensor.is_nested for tensor in (query, key, value)):
        return prepare_varlen(*jagged.unpack(query, key, value), **keywords)
    checks.check_tensors(query, key, value, ("batch", "heads", "length", "head dim"))
    checks.check_sharded_alike(query, key, value)
    return _prepare(query, key, value, None, **keywords)


def prepare_varlen(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, **keywords: Any) -> Prepared:
    """The tensors become one batch entry that holds all the tokens."""
    checks.check_tensors(query, key, value, ("tokens", "heads", "head dim"))
    checks.refuse_dtensors("a packed batch", query, key, value)
    packed.check_shapes(offsets, query.device)
    query, key, value = (tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value))
    return _prepare(query, key, value, offsets, **keywords)


def prepare_paged(
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    page_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    scales: tuple[Tensor | float | None, Tensor | float | None],
    **keywords: Any,
) -> Prepared:
    """Each page becomes a batch entry of the keys and values."""
    checks.check_paged_tensors(query, *caches, packed=cu_seqlens_q is not None)
    checks.refuse_dtensors("a paged call", query, *caches)
    query, offsets = autocast(query), None
    if cu_seqlens_q is not None:
        offsets = Offsets(cu_seqlens_q, cu_seqlens_q)
        packed.check_shapes(offsets, query.device)
        query = query.unsqueeze(0).transpose(1, 2)
    pages.check_shapes(caches[0], page_table, kv_lens, query.shape[0] if offsets is None else offsets.sequences)
    key, value = (cache.transpose(1, 2) for cache in caches)
    k_scale = _for_each_head("k_scale", scales[0], query, key.shape[1])
    v_scale = _for_each_head("v_scale", scales[1], query, key.shape[1])
    extras = Extras(None, None, page_table, kv_lens, k_scale, v_scale)
    return _prepare(query, key, value, offsets, extras, **keywords)


def _for_each_head(name: str, scale: Tensor | float | None, query: Tensor, heads: int) -> Tensor | None:
    if scale is None:
        return None
    checks.check_cache_scale(name, scale, query, heads)
    dtype = accumulation_dtype(query.dtype)
    if not isinstance(scale, Tensor):
        return query.new_full((heads,), scale, dtype=dtype)
    return scale.to(dtype).expand(heads)


def _prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Offsets | None,
    paging: Extras | None = None,
    score_mod: ScoreMod | None = None,
    block_mask: AnyMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0.0,
    deterministic: bool | None = None,
) -> Prepared:
    if paging is None:
        query, key, value = autocast(query), autocast(key), autocast(value)
        checks.check_dtypes(query, key, value)
    else:  # a cache is never copied: the kernel converts what it reads
        checks.check_dtypes(query, autocast(key[:0]), autocast(value[:0]))
    checks.check_shapes(query, key, value, enable_gqa, paged=paging is not None)
    checks.check_align(align)
    tangents.refuse_in_dynamo()
    if block_mask is not None and mask_mod is not None:
        raise ValueError("block_mask and mask_mod were both given; pass one, or combine the mods with and_masks")
    mask: BlockMask | VarlenBlockMask | None = None
    if block_mask is not None:
        mask = block_mask if isinstance(block_mask, VarlenBlockMask) else adopt(block_mask)
        checks.check_mask(mask, query, key, align, offsets)
        mask = mask._for_call(query.shape[:2])
    if scale is None:
        scale = operator.index(query.shape[3]) ** -0.5
    elif isinstance(scale, (str, Tensor)):
        raise TypeError(f"scale must be a number, not a {type(scale).__name__}; multiply by a tensor in score_mod")
    encoded_options, prescale = options.encode(kernel_options, deterministic)
    if prescale:
        query, scale = query * scale, 1.0
    if paging is None and (key.dtype != query.dtype or value.dtype != query.dtype):  # float8
        key, value = key.to(query.dtype), value.to(query.dtype)
    extras = _extras(query, offsets, paging or Extras(), sink, dropout_p)
    return AttentionBody(score_mod, mask, mask_mod, scale, align, encoded_options, offsets, extras), (query, key, value)


def _extras(query: Tensor, offsets: Offsets | None, paging: Extras, sink: Tensor | None, dropout_p: float) -> Extras:
    checks.check_dropout(dropout_p)
    seeds = None
    if sink is not None:
        checks.check_sink(sink, query)
        sink = negation.resolved(sink).to(accumulation_dtype(query.dtype))
    if dropout_p > 0:
        sequences = query.shape[0] if offsets is None else offsets.sequences
        seeds = dropout.draw_seeds(sequences, query.shape[1], query.device)
    cache = (paging.page_table, paging.kv_lens, paging.k_scale, paging.v_scale)
    return Extras(sink, seeds, *cache, float(dropout_p))


def autocast(tensor: Tensor) -> Tensor:
    """Not the operator's own autocast rule, which would cast the captured tensors too."""
    tensor, device = negation.resolved(tensor), tensor.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        if tensor.dtype in (torch.float32, torch.float16, torch.bfloat16):
            return tensor.to(torch.get_autocast_dtype(device))
    return tensor
