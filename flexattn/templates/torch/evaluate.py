"""Runs the scalar IR on whole tiles, with PyTorch operations."""

from collections.abc import Mapping, Sequence

import torch

from flexattn.compiler import bounds
from flexattn.compiler.ir import INTEGER_DIVISIONS, LoweredMods, Node, ancestors
from flexattn.compiler.op_table import OPS
from flexattn.sparsity.states import FULL, HIDDEN, PARTIAL
from flexattn.tracing.program import Mods


class Evaluator:
    """Computes some nodes, again and again, from parameters that broadcast against each other."""

    def __init__(self, roots: Sequence[Node], mods: Mods, device: torch.device) -> None:
        self.roots, self.mods, self.device = roots, mods, device
        self.order = ancestors(roots)
        self.last_use = {arg: node for node in self.order for arg in node.args if arg not in roots}
        # Of the last call. A stray is where a read is out of range, with its index, dimension and shape.
        self.strays: list[tuple[torch.Tensor, torch.Tensor, int, Sequence[int]]] = []
        self.divided_by_zero = False

    def __call__(self, parameters: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        self.strays, self.divided_by_zero = [], False
        values: dict[Node, torch.Tensor] = {}
        for node in self.order:
            values[node] = self._compute(node, [values[arg] for arg in node.args], parameters)
            for arg in node.args:
                if self.last_use.get(arg) is node:
                    values.pop(arg, None)
        return [values[root] for root in self.roots]

    def check_score(self, parameters: Mapping[str, torch.Tensor], visible: torch.Tensor | None) -> None:
        """Raise if the last call met a fault, as `bounds` defines it."""
        self._refuse_strays(visible)
        if self.divided_by_zero:
            divisors = tuple(access for access in bounds.accesses(self.roots[0]) if access.is_divisor)
            if self._where(bounds.faults(None, (), divisors).of_score, parameters, visible).any():
                bounds.refuse_division()

    def check_mask(self, parameters: Mapping[str, torch.Tensor], applies: torch.Tensor | None = None) -> None:
        if self.strays or self.divided_by_zero:
            faults = bounds.faults(self.roots[0], bounds.accesses(self.roots[0]), ())
            if (faulty := self._where(faults.of_mask, parameters, applies)).any():
                self._refuse_strays(faulty)
                bounds.refuse_division()

    def _where(
        self, fault: Node | None, parameters: Mapping[str, torch.Tensor], counts: torch.Tensor | None
    ) -> torch.Tensor:
        assert fault is not None
        (faulty,) = Evaluator([fault], self.mods, self.device)(parameters)
        return faulty if counts is None else faulty & counts

    def _refuse_strays(self, counts: torch.Tensor | None) -> None:
        for outside, index, dimension, shape in self.strays:
            wrong = outside if counts is None else outside & counts
            if wrong.any():
                bounds.refuse(int(index.expand(wrong.shape)[wrong][0]), dimension, shape)

    def _compute(self, node: Node, args: list[torch.Tensor], parameters: Mapping[str, torch.Tensor]) -> torch.Tensor:
        match node.op:
            case "parameter":
                return parameters[node.detail]
            case "constant":
                return torch.full((), node.detail, dtype=node.dtype, device=self.device)
            case "int" | "float":
                number = (self.mods.ints if node.op == "int" else self.mods.floats)[node.detail]
                exact = torch.tensor(number, dtype=torch.int64 if node.op == "int" else torch.float64)
                return exact.to(node.dtype).to(self.device)
            case "size":
                size = self.mods.captures[node.detail[0]].shape[node.detail[1]]
                return torch.full((), min(size, torch.iinfo(node.dtype).max), dtype=node.dtype, device=self.device)
            case "cast":
                return args[0].to(node.dtype)
            case "read":
                return self._read(node.detail, args)
            case "within":
                self._note_outside(args[0], 0, (int(args[1]),))
            case op if op in INTEGER_DIVISIONS:
                self.divided_by_zero |= not args[1].all()
        return OPS[node.op].torch(*args)

    def _note_outside(self, index: torch.Tensor, dimension: int, shape: Sequence[int]) -> torch.Tensor | None:
        (lowest, highest), size = torch.aminmax(index), shape[dimension]
        if int(lowest) >= -size and int(highest) < size:
            return None
        outside = (index.long() < -size) | (index.long() >= size)
        self.strays.append((outside, index, dimension, shape))
        return outside

    def _read(self, slot: int, indices: list[torch.Tensor]) -> torch.Tensor:
        """An element outside the capture reads as 0."""
        capture = self.mods.captures[slot]
        inside = None
        for dimension, index in enumerate(indices):
            if (outside := self._note_outside(index, dimension, capture.shape)) is not None:
                indices[dimension] = index.masked_fill(outside, 0)
                inside = ~outside if inside is None else inside & ~outside
        zero = capture.new_zeros(())
        if not capture.numel():
            return zero
        value = capture[tuple(indices)]
        return value if inside is None else torch.where(inside, value, zero)


class Scorer:
    """Applies both mods to a tile."""

    def __init__(self, lowered: LoweredMods, mods: Mods, device: torch.device) -> None:
        self.score_mod = lowered.score and Evaluator([lowered.score], mods, device)
        self.mask_mod = lowered.mask and Evaluator([lowered.mask], mods, device)

    def __call__(self, parameters: Mapping[str, torch.Tensor], states: torch.Tensor | None) -> torch.Tensor:
        """The scores, with hidden pairs at -inf. `states` are those of each pair's block, unless all are full."""
        visible = None if states is None else states != HIDDEN
        if states is not None and self.mask_mod:
            partial = states == PARTIAL
            visible = (partial & self.mask_mod(parameters)[0]) | (states == FULL)
            self.mask_mod.check_mask(parameters, partial)
        scores = parameters["score"]
        if self.score_mod:
            scores = self.score_mod(parameters)[0].expand_as(scores)
            self.score_mod.check_score(parameters, visible)
        return scores if visible is None else torch.where(visible, scores, -torch.inf)


def accumulate(gradient: torch.Tensor, indices: Sequence[torch.Tensor], values: torch.Tensor) -> None:
    """`gradient[indices] += values`, in a repeatable order, leaving out what lies outside."""
    offsets = torch.zeros((1,) * values.ndim, dtype=torch.int64, device=values.device)
    inside = torch.ones_like(offsets, dtype=torch.bool)
    for index, size in zip(indices, gradient.shape, strict=True):
        wrapped = torch.where(index < 0, index.long() + size, index)
        offsets, inside = offsets * size + wrapped, inside & (wrapped >= 0) & (wrapped < size)
    values = values.to(gradient.dtype).sum_to_size(inside.shape)
    # Selecting by bools costs more than the adding does.
    offsets, values = (offsets.flatten(), values.flatten()) if inside.all() else (offsets[inside], values[inside])
    add_at(gradient.view(-1), offsets, values)


def add_at(total: torch.Tensor, places: torch.Tensor, values: torch.Tensor) -> None:
    """Along the first dimension, in a repeatable order."""
    if total.is_cpu:  # each of these two is serial on its own kind of device, and the other is not
        total.index_add_(0, places, values)
    else:
        total.index_put_((places,), values, accumulate=True)
