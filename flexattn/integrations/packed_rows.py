"""Cuts a transformers model's mask into the sequences that are packed in its rows, without losing any part of it."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from flexattn.adapters.combining import all_of
from flexattn.api import checks
from flexattn.api.mask_building import create_block_mask
from flexattn.errors import require
from flexattn.sparsity import states
from flexattn.sparsity.base_mask import MaskMod
from flexattn.sparsity.block_mask import BlockMask
from flexattn.sparsity.builds import FROZEN
from flexattn.sparsity.handed_out import cannot_look


@dataclasses.dataclass
class ModelMask:
    """What the adapter built a step's mask from."""

    pattern: MaskMod  # the model's function
    real: Tensor | None  # (B, keys): false at padding
    chunk: int | None  # the size of its chunks, if it may have any
    is_plain: bool  # transformers has laid nothing over its causal pattern, such as the sequences that it found itself
    packed: tuple[list[Any], BlockMask | None] | None = None  # the first layer's marks of sequences, and its mask

    def visible(self, *mods: MaskMod) -> Any:
        real = self.real
        return all_of([*mods, None if real is None else lambda b, h, q_idx, kv_idx: real[b, kv_idx]])

    def build(self, shape: tuple[int, int, int], device: Any, *mods: MaskMod) -> BlockMask:
        mask = create_block_mask(self.visible(*mods), shape[0], None, *shape[1:], device)
        mask._origin = FROZEN  # nothing changes within a step, so the layers need not look
        return mask


def starts_by_offsets(offsets: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """(B, L): where each token's sequence starts in its row. The offsets count through the whole batch."""
    batch, _, length, _ = query.shape
    if key.shape[2] != length:
        raise ValueError(
            f"cu_seq_lens_q came with {length} queries and {key.shape[2]} keys, but packed sequences take no cache"
        )
    tokens, ends = torch.arange(batch * length, device=query.device).view(batch, length), offsets.to(query.device)
    inside = (ends.diff() >= 0).all() & (ends[0] >= 0) & (ends[-1] <= tokens.numel())
    require(inside, "cu_seq_lens must never decrease, and must lie within the tokens given")
    firsts = torch.nn.functional.pad(ends.long(), (1, 0))[torch.bucketize(tokens, ends.long(), right=True)]
    return (firsts - tokens[:, :1]).clamp(min=0)


def starts_by_positions(positions: Tensor, model: ModelMask, batch: int) -> Tensor | None:
    """Likewise, from each real token whose position is 0. None if each row is found to hold one sequence."""
    restarts = (positions == 0).expand(batch, -1)
    if model.real is not None:
        restarts = restarts & model.real & (model.real.cumsum(1) > 1)
    starts = (restarts * torch.arange(positions.shape[1], device=positions.device)).cummax(1).values
    return starts if cannot_look() or starts.any() else None


def same_sequence(starts: Tensor) -> MaskMod:
    return lambda b, h, q_idx, kv_idx: starts[b, q_idx] == starts[b, kv_idx]


def cut_models_mask(model: ModelMask, starts: Tensor) -> BlockMask:
    """A chunked pattern has to count from each sequence's start."""
    (batch, length), pattern = starts.shape, model.pattern
    if model.chunk is not None:
        padding = 0 if model.real is None else (model.real.cumsum(1) == 0).sum(1, keepdim=True)
        tokens = torch.arange(length, device=starts.device).expand(batch, -1)
        own = tokens - starts.clamp(min=padding)
        if model.is_plain:
            places = own + padding  # which the pattern takes off again
            pattern = lambda b, h, q_idx, kv_idx: model.pattern(b, h, places[b, q_idx], places[b, kv_idx])
        else:
            rows = torch.arange(batch, device=starts.device)[:, None]
            joined = model.pattern(rows, rows[:1] * 0, tokens[:, 1:], tokens[:, :-1])
            fault = "this model counts its chunks across packed sequences; pad the batch, or pass use_cache=True"
            require((joined | (own[:, 1:] <= 0) | (own[:, 1:] % model.chunk == 0)).all(), fault)
    return model.build((batch, length, length), starts.device, pattern, same_sequence(starts))


def cut_users_mask(mask: BlockMask, starts: Tensor, query: Tensor, key: Tensor) -> BlockMask:
    """Its blocks still count, whatever its mod says."""
    mask._settle()
    checks.check_mask(mask, query, key, None, None)
    same, own_mod, size = same_sequence(starts), mask.mask_mod, mask.BLOCK_SIZE
    if mask._is_its_mod():
        visible: Any = all_of([own_mod, same])
        return create_block_mask(visible, len(starts), None, *mask.seq_lengths, query.device, size)
    own = mask._block_states()
    own = own[(None,) * (4 - own.ndim)]
    is_full = (own == states.FULL).expand(*query.shape[:2], -1, -1)

    def in_both(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        shown = is_full[b, h, q_idx // size[0], kv_idx // size[1]] | own_mod(b, h, q_idx, kv_idx)
        return shown & same(b, h, q_idx, kv_idx)

    blocks = own.minimum(
        create_block_mask(same, len(starts), None, *mask.seq_lengths, query.device, size)._tensors()[0]
    )
    return BlockMask._assemble(blocks, (), mask.seq_lengths, size, in_both, kv_block_sizes=mask.kv_block_sizes)
