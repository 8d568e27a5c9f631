"""`flex_attention` on DTensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn.api.preparation import AttentionBody
from flexattn.distributed.layout import BATCH, HEADS, ROWS, Layout, Span
from flexattn.distributed.part import Parts
from flexattn.runtime import collectives, tangents


def attend_sharded(
    whole: AttentionBody, tensors: Sequence[Any], wanted: Sequence[bool], sums_gradients: bool = True
) -> list[Any]:
    """The output, lse and maximum scores as DTensors, or None where one is not `wanted`."""
    tangents.refuse_transforms(tangents.SHARDED_CALL)
    query, key, value = tensors
    for name, tensor in (("key", key), ("value", value)):
        if tensor.device_mesh != query.device_mesh:
            raise ValueError(f"query is on {query.device_mesh} and {name} on {tensor.device_mesh}; use one mesh")
    layout = Layout(query)
    groups = [layout.group(dimension) for dimension in layout.dimensions(BATCH, HEADS, ROWS)] if sums_gradients else []
    shift = key.shape[2] - query.shape[2] if whole.request.masking.bottom_right else 0
    parts = Parts(whole, layout.span(BATCH), layout.span(HEADS), shift, groups)
    local = (layout.local_query(query), layout.local_keys(key), layout.local_keys(value))
    if layout.dimensions(ROWS) and whole.mask_mod is not None:
        results = _balanced(layout, parts, local, wanted)
    else:
        results = list(parts.attend(*local, layout.span(ROWS)[0]))
    return [layout.assemble(result) if keep else None for result, keep in zip(results, wanted, strict=True)]


def _balanced(layout: Layout, parts: Parts, local: Sequence[Tensor], wanted: Sequence[bool]) -> list[Any]:
    """Each rank trades the later half of its queries with the rank as far from the other end.

    Under a causal mask a row's work grows with its position, so the two halves that a rank then has cost the same on
    all ranks.
    """
    query, key, value = local
    dimension = layout.dimensions(ROWS)[0]
    ranks = layout.mesh.size(dimension)
    partner = ranks - 1 - layout.coordinate[dimension]
    route = (partner, ranks, layout.group(dimension))
    mirrored = [*layout.coordinate[:dimension], partner, *layout.coordinate[dimension + 1 :]]
    own, theirs = layout.span(ROWS), layout.span(ROWS, mirrored)
    own_middle, their_middle = _middle(own, parts.granule), _middle(theirs, parts.granule)
    kept, given = query.split([own_middle - own[0], own[1] - own_middle], ROWS)
    taken = collectives.swap_rows(given, theirs[1] - their_middle, *route)
    early, late = parts.attend(kept, key, value, own[0]), parts.attend(taken, key, value, their_middle)
    return [
        torch.cat([first, collectives.swap_rows(second, given.shape[ROWS], *route)], ROWS) if keep else None
        for first, second, keep in zip(early, late, wanted, strict=True)
    ]


def _middle(rows: Span, granule: int) -> int:
    """On a block's edge, where that leaves rows on both sides."""
    middle = (rows[0] + rows[1]) // 2
    edge = (middle + granule // 2) // granule * granule
    return edge if rows[0] < edge < rows[1] else middle
