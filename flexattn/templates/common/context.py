"""The fields of `context`, which is what a call's scores depend on beside the products and the positions."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flexattn.templates.common.records import is_given, record

SCALE = tl.constexpr(0)
OPERANDS = tl.constexpr(1)  # of the mods
BLOCK_STATES = tl.constexpr(2)  # as `BlockStates`; absent where a tile never straddles mask blocks
KEY_COUNTS = tl.constexpr(3)  # as `KeyCounts`; absent where all keys are real
DROPOUT = tl.constexpr(4)  # as `dropout.Dropout`; absent without it


@record
class BlockStates(NamedTuple):
    pointer: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any
    column_stride: Any
    height: Any  # of a block
    width: Any


@record
class KeyCounts(NamedTuple):
    pointer: Any  # to how many leading keys of each block are real
    width: Any  # of a block


@triton.constexpr_function
def has_states(context):
    return is_given(context[BLOCK_STATES])


@triton.constexpr_function
def has_short_blocks(context):
    return is_given(context[KEY_COUNTS])


@triton.constexpr_function
def has_dropout(context):
    return is_given(context[DROPOUT])


@triton.constexpr_function
def block_width(context):
    """As a constant, which the field of an assigned record is not."""
    return BlockStates(*context[BLOCK_STATES]).width
