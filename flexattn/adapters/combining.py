"""Joins an adapter's own mods with the user's. None stands for a mod that does nothing."""

from collections.abc import Sequence

from torch import Tensor

from flexattn.api.mask_building import and_masks
from flexattn.api.preparation import ScoreMod
from flexattn.sparsity.base_mask import MaskMod
from flexattn.tracing.user_mods import run_mask_mod, run_score_mod


def in_turn(score_mods: Sequence[ScoreMod | None]) -> ScoreMod | None:
    """Each mod takes the score that the one before it returned."""
    given = [score_mod for score_mod in score_mods if score_mod is not None]
    if len(given) < 2:
        return given[0] if given else None

    def chained(score: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        for score_mod in given:
            score = run_score_mod(score_mod, score, (score, b, h, q_idx, kv_idx).__getitem__).to(score.dtype)
        return score

    return chained


def all_of(mask_mods: Sequence[MaskMod | None]) -> MaskMod | None:
    given = [mask_mod for mask_mod in mask_mods if mask_mod is not None]
    if len(given) < 2:
        return given[0] if given else None
    return and_masks(*[_checked(mask_mod) for mask_mod in given])


def _checked(mask_mod: MaskMod) -> MaskMod:
    return lambda b, h, q_idx, kv_idx: run_mask_mod(mask_mod, (b, b, h, q_idx, kv_idx).__getitem__)
