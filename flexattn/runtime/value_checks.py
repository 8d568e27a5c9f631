"""Checks the values of a call's offsets, pages and mask, where no kernel of the call does."""

from flexattn.errors import require
from flexattn.runtime.spec import LISTS, Operands, Spec
from flexattn.sparsity import offsets, pages, states


def check(spec: Spec, operands: Operands) -> None:
    """This waits for the device."""
    query, key, extras = operands.query, operands.key, operands.extras
    if extras.page_table is not None and extras.kv_lens is not None:
        pages.check_values(extras.page_table, extras.kv_lens, len(key), key.shape[2])
        if operands.offsets is not None:
            offsets.read_queries(operands.offsets, query.shape[2])
    elif operands.offsets is not None:
        spans = offsets.read_spans(operands.offsets, query.shape[2], key.shape[2])
        if operands.mask:
            offsets.check_built_for(operands.mask[1:], spans)
    elif spec.sparsity == LISTS:
        states.check_values(operands.mask, states.count_blocks(key.shape[2], spec.block_size[1]))
    if operands.key_counts is not None:
        states.check_key_counts(operands.key_counts, spec.block_size[1])


def assert_on_device(spec: Spec, operands: Operands, is_empty: bool) -> None:
    """What `check` checks and no kernel does. An empty call launches none."""
    kv_lens = operands.extras.kv_lens
    if (counts := operands.key_counts) is not None:
        require((counts.clamp(0, spec.block_size[1]) == counts).all(), "kv_block_sizes is beyond a block's size")
    if is_empty and kv_lens is not None and operands.query.numel():
        require((kv_lens == 0).all(), "kv_lens counts keys, but the cache or page_table is empty")
    elif is_empty and operands.offsets is not None and kv_lens is None:
        for ends, tokens in ((operands.offsets[0], operands.query), (operands.offsets[1], operands.key)):
            require((ends.clamp(0, tokens.shape[2]) == ends).all(), "cu_seqlens must lie within the tokens given")
