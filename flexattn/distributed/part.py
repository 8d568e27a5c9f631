"""Some batch entries, heads and rows of a call, as a call of their own whose mods still see the whole."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flexattn.api.preparation import AttentionBody, marker_arguments
from flexattn.distributed.layout import Span
from flexattn.runtime import collectives
from flexattn.runtime.calls import Request
from flexattn.runtime.spec import Extras
from flexattn.sparsity.agreement import Masking
from flexattn.sparsity.builds import GIVEN, Builds
from flexattn.tracing.higher_order_op import Body, run_mods
from flexattn.tracing.markers import Stage

#: Dropout draws for rows in groups of this many.
_DROPOUT_ROWS = 16


class Parts:
    """Attends to any rows of one rank's batch entries and heads."""

    def __init__(self, whole: AttentionBody, entries: Span, heads: Span, shift: int, groups: Sequence[str]) -> None:
        """`shift` is the first row's `q_idx`. The process groups sum the gradients of the sink and the captures."""
        self.whole, self.entries, self.heads, self.shift, self.groups = whole, entries, heads, shift, " ".join(groups)
        masking, extras = whole.request.masking, whole.request.extras
        # If the mask is its mod, each part builds its own blocks.
        self.blocks = [collectives.gathered(tensor) for tensor in masking.blocks if masking.origin[0] == GIVEN[0]]
        sink, seeds = extras.sink, extras.seeds
        self.sink = None if sink is None else collectives.shared_by(groups, sink)[heads[0] : heads[1]]
        self.seeds = None if seeds is None else seeds[entries[0] : entries[1] + 1, heads[0] : heads[1]]
        #: A part starts at a multiple of this row.
        self.granule = math.lcm(masking.block_size[0] if masking.blocks else 1, 1 if seeds is None else _DROPOUT_ROWS)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, first_row: int) -> Sequence[Tensor]:
        """The output, lse and maximum scores."""
        lead = first_row % self.granule if query.shape[2] else 0
        padded = torch.nn.functional.pad(query, (0, 0, lead, 0)) if lead else query
        results = run_mods(_PartBody(self, (first_row - lead, first_row + query.shape[2])), padded, key, value)
        return [result[:, :, lead:] for result in results] if lead else results

    def blocks_of(self, rows: Span) -> list[Tensor]:
        height, chosen = self.whole.request.masking.block_size[0], []
        for place, tensor in enumerate(self.blocks):
            counts = len(self.blocks) > 1 and place % 2 == 0  # lists come as (counts, indices)
            tensor = tensor[(None,) * ((3 if counts else 4) - tensor.ndim)]
            tensor = tensor if tensor.shape[0] == 1 else tensor[self.entries[0] : self.entries[1]]
            tensor = tensor if tensor.shape[1] == 1 else tensor[:, self.heads[0] : self.heads[1]]
            chosen.append(tensor[:, :, rows[0] // height : (rows[1] + height - 1) // height])
        return chosen

    def extras_from(self, first_row: int) -> Extras:
        seeds = self.seeds
        if seeds is not None:  # the first seed is added to the row, so this part draws what the whole call would
            seeds = torch.stack([seeds[..., 0] + first_row, seeds[..., 1]], -1)
        return Extras(self.sink, seeds, None, None, None, None, self.whole.request.extras.dropout_p)


class _PartBody(Body):
    def __init__(self, parts: Parts, rows: Span) -> None:
        self.whole, self.groups = parts.whole, parts.groups
        self.origin = (parts.entries[0], parts.heads[0], rows[0] + parts.shift)
        masking, has_mask_mod, options, _, _ = self.whole.request
        own = Masking(parts.blocks_of(rows), masking.block_size, False, masking.open, GIVEN, masking.key_counts)
        self.request = Request(own, has_mask_mod, options, None, parts.extras_from(rows[0]))
        if self.whole.builds is not None:
            self.builds = self.whole.builds.parts.setdefault((parts.entries, parts.heads, rows), Builds())

    def run(self, stage: Stage, *tensors: Tensor) -> Any:
        def parameter(position: int) -> Tensor:
            own = stage.parameter(position)
            return own + self.origin[position - 1] if position <= len(self.origin) else own

        score, visible = self.whole.score_and_visible(stage, parameter)
        return stage.attend_across(self.groups, *marker_arguments(self.request, tensors, score, visible))
