"""From a public call's arguments to the higher-order op's body and tensors."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.api import checks, jagged
from flexattn.inductor import negation
from flexattn.runtime import calls, dropout, operand_checks, options, tangents
from flexattn.runtime.calls import Request
from flexattn.runtime.execution import accumulation_dtype
from flexattn.runtime.spec import Extras, Operands, Spec, flat_layout
from flexattn.sparsity import chosen, pages
from flexattn.sparsity import offsets as packed
from flexattn.sparsity.agreement import Masking
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.block_mask import BlockMask, TorchBlockMask, adopt
from flexattn.sparsity.builds import GIVEN
from flexattn.sparsity.offsets import Offsets
from flexattn.sparsity.varlen_mask import VarlenBlockMask
from flexattn.tracing import stages
from flexattn.tracing.higher_order_op import Body, run_mods
from flexattn.tracing.markers import Stage
from flexattn.tracing.user_mods import Parameters

Tensor = torch.Tensor
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
AnyMask = BlockMask | TorchBlockMask | VarlenBlockMask


class Keywords(NamedTuple):
    """The arguments that all forms of attention take, as the user gave them."""

    score_mod: ScoreMod | None = None
    block_mask: AnyMask | None = None
    scale: float | None = None
    enable_gqa: bool = False
    kernel_options: Mapping[str, Any] | None = None
    mask_mod: MaskMod | None = None
    align: str | None = None
    sink: Tensor | None = None
    dropout_p: float = 0
    deterministic: bool | None = None
    batch_invariant: bool = False
    key_indices: Tensor | None = None
    key_block_size: int = 1


class AttentionBody(Body):
    def __init__(
        self, score_mod: ScoreMod | None, mask_mod: MaskMod | None, scale: float, request: Request, is_direct: bool
    ) -> None:
        self.score_mod, self.mask_mod, self.scale, self.request = score_mod, mask_mod, scale, request
        self.is_direct = is_direct  # see `_is_direct`

    def attend(self, tensors: Sequence[Tensor], with_statistics: bool) -> Sequence[Tensor]:
        """The output. With the statistics, lse and the maximum scores are sure to follow it."""
        if not self.is_direct:
            tangents.refuse_in_dynamo()
            return run_mods(self, *tensors)
        mods, scale = stages.traced_mods(tensors[0], self.score_mod, self.mask_mod, self.scale, is_direct=True)
        spec, operands = calls.make_call(self.request, mods, scale, tensors, self.builds)
        return calls.attend_directly(spec, operands, with_statistics)

    def attend_into(self, out: Tensor, tensors: Sequence[Tensor], with_statistics: bool) -> Sequence[Tensor]:
        """Likewise, for inference, with the output in `out`."""
        if self.is_direct:
            return calls.attend_into(out, *self.call(*tensors), with_statistics)
        results = self.attend(tensors, with_statistics)
        out.copy_(results[0])
        return results

    def score_and_visible(self, stage: Stage, parameter: Parameters) -> tuple[Tensor, Tensor | None]:
        return stages.score_and_visible(stage.scaled_score(self.scale), parameter, self.score_mod, self.mask_mod)

    def arguments(self, stage: Stage, *tensors: Tensor) -> tuple[Any, ...]:
        return marker_arguments(self.request, tensors, *self.score_and_visible(stage, stage.parameter))

    def run(self, stage: Stage, *tensors: Tensor) -> Any:
        return stage.attend(*self.arguments(stage, *tensors))

    def call(self, *tensors: Tensor) -> tuple[Spec, Operands]:
        """For an eager call."""
        mods, scale = stages.traced_mods(tensors[0], self.score_mod, self.mask_mod, self.scale, self.is_direct)
        return calls.make_call(self.request, mods, scale, tensors, self.builds)

    def run_eagerly(self, *tensors: Tensor) -> Any:
        return calls.attend(*self.call(*tensors))


def marker_arguments(request: Request, tensors: Any, score: Tensor, visible: Tensor | None) -> tuple[Any, ...]:
    blocks, block_size, bottom_right, is_open, origin, key_counts = request.masking
    settings = (list(block_size), bottom_right, list(is_open), origin[0], list(origin[1]), request.options)
    layout = flat_layout(key_counts, request.offsets, request.extras)
    if request.extras.seeds is None:
        layout = (*layout[:-1], 0.0)  # the dropout rate, whose default Dynamo may have made a symbolic int
    return *tensors, list(blocks), score, visible, *settings, *layout


Prepared = tuple[AttentionBody, tuple[Tensor, Tensor, Tensor]]
_NUMBERS = (float, int, torch.SymFloat, torch.SymInt)
_NO_EXTRAS = Extras()

#: PyTorch takes a mask with blocks of this size, such as its empty one, for any lengths.
_ANY_LENGTH = (2**30, 2**30)


def prepare(query: Tensor, key: Tensor, value: Tensor, keywords: Keywords) -> Prepared:
    """For `flex_attention`."""
    if not (is_direct := _is_direct(query, key, value, 4, 4)):
        if any(isinstance(tensor, Tensor) and tensor.is_nested for tensor in (query, key, value)):
            return prepare_varlen(*jagged.unpack(query, key, value), keywords)
        checks.check_tensors(query, key, value, ("batch", "heads", "length", "head dim"))
        checks.check_sharded_alike(query, key, value)
        query, key, value = _cast_and_checked(query, key, value)
    return _prepare(query, key, value, None, _NO_EXTRAS, keywords, is_direct)


def prepare_varlen(query: Tensor, key: Tensor, value: Tensor, offsets: Offsets, keywords: Keywords) -> Prepared:
    """The tensors become one batch entry that holds all the tokens."""
    is_direct = _is_direct(query, key, value, 3, 3)
    if not is_direct or key.shape[:2] != value.shape[:2]:
        checks.check_tensors(query, key, value, ("tokens", "heads", "head dim"))
        checks.refuse_dtensors("a packed batch", query, key, value)
    packed.check_shapes(offsets, query.device)
    query, key, value = [tensor.unsqueeze(0).transpose(1, 2) for tensor in (query, key, value)]
    if not is_direct:
        query, key, value = _cast_and_checked(query, key, value)
    return _prepare(query, key, value, offsets, _NO_EXTRAS, keywords, is_direct)


def _is_direct(query: Tensor, key: Tensor, value: Tensor, ndim: int, query_ndim: int) -> bool:
    """Whether these are ordinary tensors in an ordinary eager call. It is asked once, and spares many questions."""
    if not (torch_private.runs_directly() and checks.are_usual(query, key, value, ndim, query_ndim)):
        return False
    return not torch_private.any_autocast() or query.dtype is torch.get_autocast_dtype(
        "cuda" if query.is_cuda else "cpu"
    )


def _cast_and_checked(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = autocast(query), autocast(key), autocast(value)
    checks.check_dtypes(query, key, value)
    operand_checks.check_shapes(query, key, value, paged=False)
    if key.dtype != query.dtype or value.dtype != query.dtype:  # they are narrower
        key, value = key.to(query.dtype), value.to(query.dtype)
    return query, key, value


def prepare_paged(
    query: Tensor,
    caches: tuple[Tensor, Tensor],
    page_table: Tensor,
    kv_lens: Tensor,
    cu_seqlens_q: Tensor | None,
    scales: tuple[Tensor | float | None, Tensor | float | None],
    keywords: Keywords,
) -> Prepared:
    """Each page becomes a batch entry of the keys and values."""
    is_direct, offsets = _is_direct(query, *caches, 4, 4 if cu_seqlens_q is None else 3), None
    if not is_direct or caches[0].shape[:3] != caches[1].shape[:3]:
        checks.check_paged_tensors(query, *caches, packed=cu_seqlens_q is not None)
        checks.refuse_dtensors("a paged call", query, *caches)
        query = autocast(query)
    if cu_seqlens_q is not None:
        offsets = Offsets(cu_seqlens_q, cu_seqlens_q)
        packed.check_shapes(offsets, query.device)
        query = query.unsqueeze(0).transpose(1, 2)
    pages.check_shapes(caches[0], page_table, kv_lens, query.shape[0] if offsets is None else offsets.sequences)
    key, value = caches[0].transpose(1, 2), caches[1].transpose(1, 2)
    if not is_direct:
        # A cache is never copied: the kernel converts what it reads.
        checks.check_dtypes(query, autocast(key[:0]), autocast(value[:0]))
        operand_checks.check_shapes(query, key, value, paged=True)
    k_scale = None if scales[0] is None else _for_each_head("k_scale", scales[0], query, key.shape[1])
    v_scale = None if scales[1] is None else _for_each_head("v_scale", scales[1], query, key.shape[1])
    extras = Extras(None, None, page_table, kv_lens, k_scale, v_scale)
    return _prepare(query, key, value, offsets, extras, keywords, is_direct)


def _for_each_head(name: str, scale: Tensor | float, query: Tensor, heads: int) -> Tensor:
    checks.check_cache_scale(name, scale, query, heads)
    dtype = accumulation_dtype(query.dtype)
    if not isinstance(scale, Tensor):
        return query.new_full((heads,), scale if isinstance(scale, _NUMBERS) else float(scale), dtype=dtype)
    return scale.to(dtype).expand(heads)


def _prepare(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Offsets | None,
    paging: Extras,
    keywords: Keywords,
    is_direct: bool,
) -> Prepared:
    score_mod, block_mask, scale, enable_gqa, kernel_options, mask_mod, align, sink, dropout_p = keywords[:9]
    shape, invariant = query.shape, keywords.batch_invariant
    if not enable_gqa and key.shape[1] != shape[1]:
        raise ValueError(
            f"query has {shape[1]} heads and key has {key.shape[1]}; for grouped queries pass enable_gqa=True"
        )
    if align is not None:
        checks.check_align(align)
    if block_mask is not None and mask_mod is not None:
        raise ValueError("block_mask and mask_mod were both given; pass one, or combine the mods with and_masks")
    mask: BlockMask | VarlenBlockMask | None = None
    if block_mask is not None:
        mask = block_mask if isinstance(block_mask, (BlockMask, VarlenBlockMask)) else adopt(block_mask)
        mask._settle()
        if mask.BLOCK_SIZE == _ANY_LENGTH and isinstance(mask, BlockMask):
            mask = mask._copy()
            mask.seq_lengths = (shape[2], key.shape[2])
        checks.check_mask(mask, query, key, align, offsets)
        mask = mask._as_settled(query)
        mask_mod = mask._mask_mod
    if scale is None:
        scale = (operator.index(shape[3]) or 1) ** -0.5
    elif not isinstance(scale, _NUMBERS):
        scale = _as_scale(scale, query)
    encoded_options, prescale = options.encode(kernel_options, keywords.deterministic, invariant)
    if prescale:
        query, scale = query * scale, 1.0
    is_bare = sink is None and type(dropout_p) in (int, float) and dropout_p == 0
    extras = paging if is_bare else _extras(query, offsets, paging, sink, dropout_p, invariant)
    if keywords.key_indices is None:
        masking = _masking(mask, align, shape)
    else:
        masking = _chosen_masking(keywords, query, key, offsets is not None)
        encoded_options = f"{encoded_options} {options.LISTS_KEYS}".strip()
    request = Request(masking, mask_mod is not None, encoded_options, offsets, extras)
    body = AttentionBody(score_mod, mask_mod, scale, request, is_direct)
    if mask is not None and (is_direct or not torch.compiler.is_compiling()):
        body.builds = mask._kept_builds()
    return body, (query, key, value)


def _as_scale(scale: Any, query: Tensor) -> Any:
    """A tensor becomes part of the mod, so that nothing waits for its value and it can get a gradient."""
    if isinstance(scale, Tensor) and scale.numel() == 1 and not scale.is_complex():
        return negation.resolved(scale).reshape(()).to(accumulation_dtype(query.dtype))
    if isinstance(scale, (str, Tensor)) or not hasattr(scale, "__float__"):
        raise TypeError(f"scale must be one real number, not {scale!r}; multiply by a larger tensor in score_mod")
    return float(scale)


def _masking(mask: BlockMask | VarlenBlockMask | None, align: str | None, shape: Sequence[int]) -> Masking:
    if mask is None:
        return Masking((), (128, 128), align == "bottom_right", (True, True), GIVEN, None)
    size, bottom_right = mask.BLOCK_SIZE, (align or mask.align) == "bottom_right"
    size = (operator.index(size[0]), operator.index(size[1]))
    blocks = mask._tensors()
    own = blocks[0].shape
    if len(own) > 2 and (own[0] > shape[0] > 0 or own[1] > shape[1] > 0):  # a mask for more serves with its first
        blocks = [tensor[: shape[0], : shape[1]] if tensor.ndim > 2 else tensor for tensor in blocks]
    return Masking(blocks, size, bottom_right, mask._open, mask._origin, mask.kv_block_sizes)


def _chosen_masking(keywords: Keywords, query: Tensor, key: Tensor, is_packed: bool) -> Masking:
    if keywords.block_mask is not None:
        raise ValueError("key_indices and block_mask were both given; to hide chosen keys, pass a mask_mod")
    checks.refuse_dtensors("a call with key_indices", query, keywords.key_indices)
    indices, size = chosen.from_arguments(keywords.key_indices, keywords.key_block_size, query, key, is_packed)
    return Masking([negation.resolved(indices)], (1, size), keywords.align == "bottom_right", (True, True), GIVEN, None)


def _extras(
    query: Tensor, offsets: Offsets | None, paging: Extras, sink: Tensor | None, dropout_p: float, invariant: bool
) -> Extras:
    checks.check_dropout(dropout_p)
    if invariant and dropout_p > 0:
        raise ValueError(
            f"dropout_p is {dropout_p}, but a batch_invariant call has no dropout: its draws go by the batch"
        )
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
