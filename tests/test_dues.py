"""How many programs the sequences of a step get, where each program has a processor to itself."""

import random

import pytest
import torch
import triton
import triton.language as tl

from flexattn.templates.decoding.dues import is_uneven, splits_for
from flexattn.templates.decoding.sharing import Rule

pytestmark = pytest.mark.interpreted

RULE = tuple(Rule(in_chunks=True, capped=True, waves=3)[:5])


@triton.jit
def deal(given, found, budget, RULE: tl.constexpr):
    each = tl.arange(0, 16)
    rows, columns = tl.load(given + each), tl.load(given + 16 + each)
    totals = tl.sum(rows * columns, 0), tl.sum(rows, 0)
    tl.store(found + each, splits_for(columns, totals, budget, 1, 128, RULE)[0])
    tl.store(found + 16, is_uneven(rows, columns, totals, budget, 128, RULE).to(tl.int64))


def dealt(rows, columns, budget):
    """Each sequence's splits, and whether that is uneven."""
    given, found = torch.zeros(2, 16, dtype=torch.int64), torch.zeros(17, dtype=torch.int64)
    given[:, : len(rows)] = torch.tensor([rows, columns])
    deal[(1,)](given, found, budget, RULE)
    return found[: len(rows)].tolist(), bool(found[16])


def test_the_programs_and_the_split_tiles_are_within_the_hosts_bounds():
    chooser = random.Random(0)
    for _ in range(200):
        count, budget = chooser.randrange(1, 17), chooser.choice([1, 4, 16, 48, 132])
        rows = chooser.choices([0, 1, 1, 3], k=count)
        columns = [chooser.randrange(chooser.choice([1, 40, 3000])) for _ in rows]
        pairs = list(zip(rows, dealt(rows, columns, budget)[0], strict=True))
        assert sum(tiles * splits for tiles, splits in pairs) <= max(sum(rows), budget)
        assert sum(tiles for tiles, splits in pairs if splits > 1) <= budget // 2


@pytest.mark.parametrize(
    ("columns", "splits", "uneven"),
    [
        ([256] * 4, [4] * 4, False),
        ([256] * 16, [1] * 16, False),
        ([24] * 9, [1] * 9, False),
        ([256] * 9, [1] * 9, True),  # which would leave 7 of 16 idle
        ([1024, 1024, 272], [7, 7, 2], False),  # rounded down, the last would have one
        ([1024] + [8] * 15, [1] * 16, True),
    ],
)
def test_one_wave_is_uneven_only_where_a_program_is_far_longer_than_the_mean(columns, splits, uneven):
    assert dealt([1] * len(columns), columns, 16) == (splits, uneven)
