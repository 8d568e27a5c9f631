"""Dropout's random numbers, in PyTorch operations. `templates.common.dropout` draws the same ones in the kernels.

A call takes two 32-bit seeds from PyTorch's generator for each sequence and head. Added to a query's row and a key's
position, they are the counter of Philox2x32 with seven rounds and a key of 0. Its 64 bits serve four pairs: those whose
row and position differ only in bit 3. In a matrix instruction's result one thread holds all four, transposed or not.
"""

import torch

ROUNDS = 7
MULTIPLIER = 0xD256D193
KEY_STEP = 0x9E3779B9
_WORD = 2**32 - 1


def draw_seeds(sequences: int, heads: int, device: torch.device) -> torch.Tensor:
    """With a row for the empty sequence that ends a packed batch."""
    return torch.randint(_WORD + 1, (sequences + 1, heads, 2), device=device)


def threshold(dropout_p: float) -> int:
    """A pair is kept if its 16 bits are no less."""
    return min(round(dropout_p * 2**16), 2**16 - 1)


def philox(left: torch.Tensor, right: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Words are held in int64."""
    for turn in range(ROUNDS):
        product = left * MULTIPLIER
        left, right = ((product >> 32) ^ (turn * KEY_STEP) ^ right) & _WORD, product & _WORD
    return left, right


def kept_pairs(seeds: torch.Tensor, rows: slice, keys: slice, dropout_p: float) -> torch.Tensor:
    """Bools of shape (B, H, rows, keys), from `seeds` of shape (B, H, 2)."""
    q, kv = (torch.arange(span.start & ~15, span.stop + 15 & ~15, device=seeds.device) for span in (rows, keys))
    left = seeds[..., 0, None, None, None, None] + q.view(-1, 2, 8)[:, 0, :, None, None]
    right = seeds[..., 1, None, None, None, None] + kv.view(-1, 2, 8)[:, 0]
    words = torch.stack(philox(left & _WORD, right & _WORD), 3)  # (B, H, rows / 16, 2, 8, keys / 16, 8)
    least = threshold(dropout_p)
    kept = torch.stack((words >> 16 >= least, words & 0xFFFF >= least), 6).view(*seeds.shape[:2], len(q), len(kv))
    return kept[:, :, rows.start & 15 :, keys.start & 15 :][:, :, : rows.stop - rows.start, : keys.stop - keys.start]


def kept_at(seeds: torch.Tensor, q: torch.Tensor, kv: torch.Tensor, dropout_p: float) -> torch.Tensor:
    """The same for any pairs. `seeds` ends in a dimension of 2, and the rest of it broadcasts with the positions."""
    left, right = philox((seeds[..., 0] + (q & ~8)) & _WORD, (seeds[..., 1] + (kv & ~8)) & _WORD)
    word = torch.where(q & 8 != 0, right, left)
    return torch.where(kv & 8 != 0, word & 0xFFFF, word >> 16) >= threshold(dropout_p)
