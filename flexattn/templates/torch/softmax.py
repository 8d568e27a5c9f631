"""A softmax over tiles of scores, and the products around it."""

from collections.abc import Callable

import torch

from flexattn.templates.problem import Results

Tensor = torch.Tensor


def grouped_product(rows: Tensor, matrix: Tensor) -> Tensor:
    """(B, H, M, K) @ (B or 1, Hkv, K, N), with the query heads of a group stacked so that `matrix` is not copied."""
    return (stacked(rows, matrix.shape[1]) @ matrix).view(*rows.shape[:3], -1)


def stacked(rows: Tensor, kv_heads: int) -> Tensor:
    return rows.reshape(len(rows), kv_heads, -1, rows.shape[3])


def finite_or_zero(base: Tensor) -> Tensor:
    return base.masked_fill(base == -torch.inf, 0)


class RunningSoftmax:
    """Of some (B, H, rows, D) queries. A tile that hides all its keys from a row changes no bit of that row."""

    def __init__(self, queries: Tensor, value_dim: int) -> None:
        self.maximum = queries.new_full((*queries.shape[:3], 1), -torch.inf)
        self.total, self.result = torch.zeros_like(self.maximum), queries.new_zeros((*queries.shape[:3], value_dim))

    def add(self, scores: Tensor, values: Tensor, drop: Callable[[Tensor], Tensor] = lambda weights: weights) -> None:
        weights = self.weigh(scores)[0]
        self.result += grouped_product(drop(weights), values)

    def weigh(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """A tile's weights, which `result` still lacks, and the factor that the earlier ones have got."""
        maximum = torch.maximum(self.maximum, scores.amax(-1, keepdim=True))
        base = finite_or_zero(maximum)
        weights, decay, self.maximum = (scores - base).exp_(), (self.maximum - base).exp_(), maximum
        self.total = self.total * decay + weights.sum(-1, keepdim=True)
        self.result = self.result * decay
        return weights, decay

    def finish(self, sink: Tensor | None) -> Results:
        """`sink` is (H,)."""
        base, total, result = self.maximum, self.total, self.result
        if sink is not None:
            base = finite_or_zero(torch.maximum(self.maximum, sink[:, None, None]))
            decay = (self.maximum - base).exp()
            result, total = result * decay, total * decay + (sink[:, None, None] - base).exp()
        out, log_sums = torch.where(total == 0, 0, result / total), total.log()
        return Results(out, *(statistic.squeeze(-1) for statistic in (base + log_sums, self.maximum, log_sums)))
