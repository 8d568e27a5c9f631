"""The wall-clock benchmark's races, at small sizes."""

import functools

import pytest
import torch

import flexattn
from benchmarks import wall_clock

SMALL = {"layers": 1, "width": 256}


@pytest.mark.parametrize(
    "make",
    [
        functools.partial(wall_clock.generation, **SMALL, prompt=9, new=2),
        functools.partial(wall_clock.training, batch=2, length=9, **SMALL),
        functools.partial(wall_clock.small_heads, shape=(1, 2, 40, 16)),
        functools.partial(wall_clock.paged_step, sequences=2, length=32),
    ],
    ids=lambda make: make.func.__name__,
)
def test_only_a_race_whose_results_agree_is_timed(make):
    race = make("cpu")._replace(calls=1)
    assert min(wall_clock.measure(race, "cpu", rounds=1)) > 0
    with pytest.raises(RuntimeError, match="disagree"):
        wall_clock.measure(race._replace(ours=lambda: [1.1 * result for result in race.ours()]), "cpu")


def test_the_lists_made_by_hand_are_documents_within_windows_of_blocks():
    documents, (q, k, v) = torch.arange(2048) // 1900, torch.randn(3, 1, 1, 2048, 16)
    got = wall_clock._two_layers(flexattn.BlockMask, flexattn.flex_attention, documents, q, k, v)
    for window in (14, 7):
        mask_mod = lambda b, h, q, kv, n=window: (
            (q >= kv) & (documents[q] == documents[kv]) & (q // 128 - kv // 128 < n)
        )
        q = flexattn.reference.flex_attention(q, k, v, mask_mod=mask_mod).float()
    torch.testing.assert_close(got, q)
