"""Checks the values of a call's offsets, pages, mask and chosen keys, where no kernel of the call does."""

from collections.abc import Iterable

import torch

from flexattn.errors import require
from flexattn.runtime.spec import CHOSEN, LISTS, Operands, Spec
from flexattn.sparsity import chosen, offsets, pages, states


def check(spec: Spec, operands: Operands) -> None:
    """This waits for the device."""
    query, key, extras = operands.query, operands.key, operands.extras
    if extras.page_table is not None and extras.kv_lens is not None:
        pages.check_values(extras.page_table, extras.kv_lens, len(key), key.shape[2])
        if operands.offsets is not None:
            offsets.read_queries(operands.offsets, query.shape[2])
    elif operands.offsets is not None:
        spans = offsets.read_spans(operands.offsets, query.shape[2], key.shape[2])
        if operands.mask and spec.sparsity != CHOSEN:
            offsets.check_built_for(operands.mask[1:], spans)
    elif spec.sparsity == LISTS:
        states.check_values(operands.mask, states.count_blocks(key.shape[2], spec.block_size[1]))
    if operands.key_counts is not None:
        states.check_key_counts(operands.key_counts, spec.block_size[1])
    if spec.sparsity == CHOSEN:
        for lists, kv_len in _lists_and_lengths(operands):
            chosen.check_values(lists, spec.block_size[1], kv_len)


def _lists_and_lengths(operands: Operands) -> Iterable[tuple[torch.Tensor, int]]:
    """Of each sequence, or of a whole dense batch."""
    (indices,), packed, kv_lens = operands.mask, operands.offsets, operands.extras.kv_lens
    if packed is None:
        return [(indices, operands.key.shape[2])] if kv_lens is None else zip(indices, kv_lens.tolist(), strict=True)
    lengths = packed.cu_seqlens_k.diff() if kv_lens is None else kv_lens
    lists = (indices[:, :, rows] for rows in offsets.read_queries(packed, indices.shape[2]))
    return zip(lists, lengths.tolist(), strict=True)


def assert_on_device(spec: Spec, operands: Operands, is_empty: bool) -> None:
    """What `check` checks and no kernel does. An empty call launches none."""
    kv_lens = operands.extras.kv_lens
    has_keys = operands.key.numel() and operands.extras.key_room(operands.key)
    if (counts := operands.key_counts) is not None:
        require((counts.clamp(0, spec.block_size[1]) == counts).all(), "kv_block_sizes is beyond a block's size")
    if is_empty and kv_lens is not None and operands.query.numel() and not has_keys:
        require((kv_lens == 0).all(), "kv_lens counts keys, but the cache or page_table is empty")
    elif is_empty and operands.offsets is not None and kv_lens is None:
        for ends, tokens in ((operands.offsets[0], operands.query), (operands.offsets[1], operands.key)):
            require((ends.clamp(0, tokens.shape[2]) == ends).all(), "cu_seqlens must lie within the tokens given")
    if is_empty and spec.sparsity == CHOSEN and operands.query.numel():
        fine = operands.mask[0] == -1
        if operands.offsets is not None:
            fine |= ~offsets.real_queries(operands.offsets, fine.shape[2])[:, None]
        require(fine.all(), "key_indices holds an entry outside its sequence, and only -1 means none")
