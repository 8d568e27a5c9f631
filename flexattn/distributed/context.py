"""`context_parallel_attention`."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from flexattn.api import checks
from flexattn.api.preparation import AnyMask, Keywords, ScoreMod, prepare
from flexattn.distributed.layout import ROWS
from flexattn.distributed.sharded import attend_sharded
from flexattn.errors import can_read, require
from flexattn.runtime import tangents
from flexattn.runtime.options import FlexKernelOptions
from flexattn.sparsity.base_mask import MaskMod


def context_parallel_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mesh: DeviceMesh,
    score_mod: ScoreMod | None = None,
    block_mask: AnyMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: FlexKernelOptions | None = None,
    *,
    sum_captured_gradients: bool,
    mask_mod: MaskMod | None = None,
    align: str | None = None,
    sink: Tensor | None = None,
    dropout_p: float = 0,
    deterministic: bool | None = None,
) -> Any:
    """`flex_attention` over one sequence, of which the ranks of `mesh` hold equal runs of tokens, in order.

    Args:
        query: This rank's (B, H, Lq / ranks, D), an ordinary tensor.
        key: Its (B or 1, Hkv, Lk / ranks, D).
        value: Its (B or 1, Hkv, Lk / ranks, Dv).
        mesh: Of one dimension.
        block_mask: For the whole lengths. The mods see positions in the whole sequence too.
        sum_captured_gradients: If true, the sink and each tensor that a mod reads get the gradient of all ranks'
            queries. It must be false where DDP, FSDP or an all-gather's backward adds over these ranks later.

    The other arguments are `flex_attention`'s.

    Returns:
        The output for this rank's queries, and with `return_lse` their lse.
    """
    tangents.refuse_transforms(tangents.SHARDED_CALL)
    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"mesh is {mesh!r}, but must be a DeviceMesh of one dimension, such as mesh['context']")
    checks.check_tensors(query, key, value, ("batch", "heads", "length", "head dim"))
    checks.refuse_dtensors("context_parallel_attention", query, key, value)
    if query.device.type != mesh.device_type:
        raise ValueError(f"query is on {query.device}, but the mesh is of {mesh.device_type}; move the tensors there")
    _check_shapes_agree(query, key, value, mesh)
    query, key, value = [DTensor.from_local(tensor, mesh, [Shard(ROWS)]) for tensor in (query, key, value)]
    keywords = Keywords(
        score_mod, block_mask, scale, enable_gqa, kernel_options, mask_mod, align, sink, dropout_p, deterministic
    )
    body, tensors = prepare(query, key, value, keywords)
    out, lse, _ = attend_sharded(body, tensors, (True, return_lse, False), sum_captured_gradients)
    return (out.to_local(), lse.to_local()) if return_lse else out.to_local()


def _check_shapes_agree(query: Tensor, key: Tensor, value: Tensor, mesh: DeviceMesh) -> None:
    mend = "must be alike on all ranks; for uneven parts, pass DTensors sharded by length to flex_attention"
    if can_read(query):
        own = torch.tensor([[query.shape, key.shape, value.shape]], device=query.device)
        shapes = DTensor.from_local(own, mesh, [Shard(0)]).full_tensor()
        if (shapes != own).any():
            raise ValueError(f"the ranks' query, key and value are {shapes.tolist()}, but {mend}")
        return
    # One number stands for the shapes, since copying a list to the GPU would wait for it.
    digest = 0
    for size in (*query.shape, *key.shape, *value.shape):
        digest = (digest * 1_000_003 + size) % (2**40 - 87)
    own = torch.full((1,), digest, dtype=torch.int64, device=query.device)
    require((DTensor.from_local(own, mesh, [Shard(0)]).full_tensor() == own).all(), f"the shapes of q, k and v {mend}")
