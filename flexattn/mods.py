"""Ready-made score mods. They are plain mods, so copy and change them. A tensor that requires grad is learned."""

import math

import torch
from torch import Tensor

from flexattn.api.preparation import ScoreMod

__all__ = ["alibi", "alibi_slopes", "bucketed_bias", "relative_bias", "soft_cap"]


def alibi_slopes(heads: int, device: torch.device | str | None = None) -> Tensor:
    """ALiBi's slopes, from 2^(-8/n) down to 2^-8 for a power of two n. Further heads fall between the first ones."""
    if heads < 1:
        raise ValueError(f"heads is {heads}, but must be at least 1")
    whole = 2 ** int(math.log2(heads))
    ranks = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(ranks <= whole, ranks, ranks - whole - 0.5) * (-8 / whole))


def alibi(slopes: Tensor) -> ScoreMod:
    """Takes `slopes[h]` off the score for each position between the query and the key."""
    if slopes.ndim != 1:
        raise ValueError(f"slopes has shape {tuple(slopes.shape)}, but must be (H,); see alibi_slopes")

    def with_alibi(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score - slopes[h].to(score.dtype) * (q_idx - kv_idx).abs()

    return with_alibi


def soft_cap(limit: float) -> ScoreMod:
    """Bends the score so that it stays between `-limit` and `limit`."""
    if not limit > 0:
        raise ValueError(f"limit is {limit}, but must be positive")

    def capped(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return limit * torch.tanh(score / limit)

    return capped


def relative_bias(table: Tensor) -> ScoreMod:
    """Adds `table[h, R + kv_idx - q_idx]`, from a table of shape (H, 2R + 1). Keys further than R get its ends."""
    if table.ndim != 2 or table.shape[1] % 2 == 0:
        raise ValueError(
            f"table has shape {tuple(table.shape)}, but must be (H, 2R + 1), with distance 0 in the middle"
        )
    reach = table.shape[1] // 2

    def with_relative_bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[h, (kv_idx - q_idx).clamp(-reach, reach) + reach]

    return with_relative_bias


def bucketed_bias(table: Tensor, max_distance: int = 128, bidirectional: bool = True) -> ScoreMod:
    """T5's relative bias, from a table of shape (buckets, H).

    Half of a direction's buckets hold one distance each, and the others widen logarithmically up to `max_distance`.
    If `bidirectional`, later keys have the second half of the table; otherwise they count as distance 0.
    """
    count = len(table) // 2 if bidirectional else len(table)
    exact = count // 2
    if table.ndim != 2 or not 0 < exact < max_distance:
        raise ValueError(
            f"table has shape {tuple(table.shape)}, but must be (buckets, H), with at least 2 buckets a direction "
            f"and fewer than twice max_distance, which is {max_distance}"
        )
    # On the CPU, so that a distance on the edge of two buckets falls the same way on every device
    distance = torch.arange(max_distance + 1, device="cpu")
    share = torch.log(distance.clamp(min=exact) / exact) / math.log(max_distance / exact)
    earlier = torch.where(distance < exact, distance, exact + (share * (count - exact)).long()).clamp(max=count - 1)
    later = earlier[1:] + count if bidirectional else torch.zeros_like(earlier[1:])
    buckets = torch.cat([earlier.flip(0), later]).to(table.device, torch.int32)

    def with_bucketed_bias(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return score + table[buckets[(kv_idx - q_idx).clamp(-max_distance, max_distance) + max_distance], h]

    return with_bucketed_bias
