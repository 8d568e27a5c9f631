"""How many programs the sequences of a step get. The host sizes its launch and its buffers without the lengths."""

import random

import pytest
import torch
import triton
import triton.language as tl

from flexattn.templates.common.invariance import most_chunks
from flexattn.templates.decoding.dues import Rule, is_too_long, splits_for
from flexattn.templates.decoding.sharing import most_capped_programs, most_programs

pytestmark = pytest.mark.interpreted

IN_WAVES = Rule(in_chunks=True, capped=True, alone=True, waves=3)
BY_DEFAULT = Rule(waves=3)
IN_STAGES = Rule(in_chunks=True, capped=True, in_stages=5, alone=True)
RULES = {
    "default": BY_DEFAULT,
    "waves": IN_WAVES,
    "stages": IN_STAGES,
    "stages and waves": IN_STAGES._replace(waves=3),
    "stages and a mask": IN_STAGES._replace(in_stages=2, may_skip=True, waves=3),
    "stages side by side": IN_STAGES._replace(alone=False),
    "waves side by side": IN_STAGES._replace(in_stages=4, alone=False, waves=3),
}


@triton.jit
def deal(given, found, budget, RULE: tl.constexpr):
    each = tl.arange(0, 16)
    rows, columns = tl.load(given + each), tl.load(given + 16 + each)
    totals = tl.sum(rows * columns, 0), tl.sum(rows, 0)
    too_long = is_too_long(rows, columns, totals, budget, 128, RULE)
    tl.store(found + each, splits_for(columns, totals, budget, too_long, 1, 128, RULE)[0])


def splits_of(rows, columns, budget, rule):
    given, found = torch.zeros(2, 16, dtype=torch.int64), torch.zeros(16, dtype=torch.int64)
    given[:, : len(rows)] = torch.tensor([rows, columns])
    deal[(1,)](given, found, budget, rule[:6])
    return found[: len(rows)].tolist()


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_programs_and_the_split_tiles_are_within_the_hosts_bounds(rule):
    chooser = random.Random(0)
    for _ in range(400):
        rows, budget = chooser.choices([0, 1, 1, 3], k=chooser.randrange(1, 17)), chooser.choice([1, 4, 16, 132])
        limits = chooser.choice([[1, 40, 3000], [2, 2, 2, 80], [20], [2, 33]])
        columns = [chooser.randrange(chooser.choice(limits)) for _ in rows]
        pairs = list(zip(rows, splits_of(rows, columns, budget, rule), strict=True))
        most, programs = rule.waves * budget, sum(tiles * splits for tiles, splits in pairs)
        assert programs <= most_programs(sum(rows), budget, rule)
        chunks = most_chunks(128 * max(columns))
        assert not rule.capped or programs <= most_capped_programs(sum(rows), chunks, budget, rule)
        assert sum(tiles for tiles, splits in pairs if splits > 1) <= most // 2
        assert rule.in_chunks or sum(tiles * splits for tiles, splits in pairs if splits > 1) <= most


@pytest.mark.parametrize(
    ("columns", "rule", "splits"),
    [
        ([256] * 4, IN_WAVES, [4] * 4),
        ([256] * 16, IN_WAVES, [1] * 16),
        ([24] * 9, IN_WAVES, [1] * 9),
        ([256] * 9, IN_WAVES, [5] * 9),  # one wave would leave 7 of 16 idle
        ([1024, 1024, 272], IN_WAVES, [7, 7, 2]),  # rounded down, the last would have one
        ([1024] + [8] * 15, IN_WAVES, [30] + [1] * 15),
        ([96] + [1] * 11, IN_WAVES, [6] + [1] * 11),  # with five, one would take two chunks
        ([256] * 16, BY_DEFAULT, [1] * 16),
        ([256] * 9, BY_DEFAULT, [5] * 9),
        ([16] * 9, BY_DEFAULT, [1] * 9),  # too short to pay
        ([16] * 4, IN_STAGES, [4] * 4),
        ([40, 28, 20, 8], IN_STAGES, [3, 2, 2, 1]),  # too long for two stages, so all go by chunks
        ([24] + [1] * 15, IN_STAGES, [5] + [1] * 15),  # though the short ones alone are a wave
        ([2], IN_STAGES, [1]),  # too short to gain
    ],
)
def test_the_splits_of_some_batches(columns, rule, splits):
    assert splits_of([1] * len(columns), columns, 16, rule) == splits
