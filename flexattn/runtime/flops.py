"""What `FlopCounterMode` counts. As for PyTorch's attention, that is the products of all pairs, hidden or not.

With chosen keys it is those of all the lists' slots.
"""

from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

from flexattn.runtime.spec import Operands, Spec, nested_call


def _pairs(spec: Spec, operands: Operands) -> int:
    """Where the lengths cannot be read, sequences count as equal, and caches as full."""
    (batch, heads, q_len, _), offsets, kv_lens = operands.query.shape, operands.offsets, operands.extras.kv_lens
    if (chosen := spec.chosen(operands)) is not None:
        return batch * heads * q_len * chosen.slots
    room = operands.extras.key_room(operands.key)
    keys = kv_lens if kv_lens is not None or offsets is None else offsets.cu_seqlens_k.diff()
    if keys is None or keys.is_meta or type(keys) is not torch.Tensor:
        sharing = 1 if offsets is None or kv_lens is not None else max(1, offsets.sequences)
        return batch * heads * q_len * room // sharing
    return heads * int((keys.long() * (q_len if offsets is None else offsets.cu_seqlens_q.diff())).sum())


def forward(*flat: Any, out_val: Any = None) -> int:
    spec, operands = nested_call(flat)
    return 2 * _pairs(spec, operands) * (operands.key.shape[3] + operands.value.shape[3])


def backward(*flat: Any, out_val: Any = None) -> int:
    """The scores again, dq and dk; and the weights' gradient and dv."""
    spec, operands = nested_call(flat[6:])
    return 2 * _pairs(spec, operands) * (3 * operands.key.shape[3] + 2 * operands.value.shape[3])


def tangent(*flat: Any, out_val: Any = None) -> int:
    """Each of the forward's products, and two for its tangent."""
    return 3 * forward(*flat[2:])


def hessian(*flat: Any, out_val: Any = None) -> int:
    """The scores and their tangents, and those of dq and dk; and the weights' gradient, its tangent, and dv's."""
    spec, operands = nested_call(flat[10:])
    return 2 * _pairs(spec, operands) * (7 * operands.key.shape[3] + 3 * operands.value.shape[3])


def register() -> None:
    register_flop_formula(torch.ops.flexattn.attention_tangent, get_raw=True)(tangent)
    register_flop_formula(torch.ops.flexattn.attention_hessian, get_raw=True)(hessian)
    register_flop_formula(torch.ops.flexattn.attention, get_raw=True)(forward)
    register_flop_formula(torch.ops.flexattn.attention_backward, get_raw=True)(backward)
