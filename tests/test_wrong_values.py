"""What raises on TORCH fails in the kernels too, by default."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from flexattn import BlockMask, flex_attention, masks, mods
from tests.conftest import BACKENDS
from tests.judge import causal, check, listed_causal
from tests.packed import check_packed, make_batch
from tests.wrong_values import CASES, spoil

ON_THE_HOST = [name for name in CASES if name != "write_that_no_version_shows"]  # where that write is simply seen


@pytest.mark.parametrize("backend", BACKENDS[:2], indirect=True)
@pytest.mark.parametrize("chosen", ON_THE_HOST)
def test_a_mistake_raises(backend, chosen):
    make, message = CASES[chosen]
    call, tensor, wrong = make(backend)
    assert call().isfinite().all()
    spoil(tensor, wrong)
    with pytest.raises(Exception, match=message):  # the interpreter has an exception of its own for an assertion
        call()


#: A process takes seconds, so the routes share the cases.
ROUTES = [
    *(("AUTO", name, "eager") for name in CASES),
    *(("AUTO", name, "graph") for name in ("index_by_distance", "lengths_for_offsets", "page_beyond_the_cache")),
    *(("TRITON", name, "compiled") for name in ("index_by_key", "index_by_score", "index_that_hides_a_pair")),
    *(
        ("TRITON", name, "compiled")
        for name in ("offsets_that_overrun", "block_beyond_the_keys", "size_beyond_the_block")
    ),
]


@pytest.mark.gpu
@pytest.mark.parametrize("arguments", ROUTES, ids="-".join)
def test_a_mistake_trips_an_assertion_without_a_wait(arguments):
    command, environment = [sys.executable, "-m", "tests.wrong_values", *arguments], {"FLEXATTN_BACKEND": arguments[0]}
    run = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=os.environ | environment, capture_output=True, text=True
    )
    assert "right values pass" in run.stdout, run.stderr[-3000:]
    said = re.search(f"flexattn: .*({CASES[arguments[1]][1]})", run.stdout + run.stderr)
    assert run.returncode and said, run.stderr[-3000:]


@pytest.mark.parametrize("masking", ["none", "mask_mod", "built"])
def test_too_few_slopes_raise_on_the_host(backend, masking):
    built = {"block_mask": backend.mask(listed_causal, 48)}
    keywords = {"none": {}, "mask_mod": {"mask_mod": causal}, "built": built}[masking]
    with pytest.raises(IndexError, match=r"index [23] in dimension 0 of a tensor of shape \(2,\)"):
        flex_attention(*backend.qkv(1, 4, 48), mods.alibi(backend.tensor([0.5, 0.25])), **keywords)


@pytest.mark.parametrize("first_id", [0, 1])
def test_too_few_document_ids_raise_on_the_host(backend, first_id):
    documents = masks.documents(backend.tensor(torch.arange(30) // 10 + first_id))
    with pytest.raises(IndexError, match=r"shape \(30,\)"):
        backend.mask(documents, 48)
    with pytest.raises(IndexError, match=r"shape \(30,\)"):
        flex_attention(*backend.qkv(1, 1, 48), mask_mod=documents)


def test_a_read_out_of_range_is_harmless_where_something_else_hides_the_pair(backend):
    flags, table, heads = backend.tensor(torch.rand(150) < 0.8), backend.learnable(41), backend.learnable(1)
    guards = (
        lambda b, h, q, kv: (kv < 150) & flags[kv],
        lambda b, h, q, kv: torch.where(kv < 150, flags[kv], False),
        lambda b, h, q, kv: (flags[kv] * (kv < 150)) & (h == 0),
    )
    for guard in guards:
        check(backend.qkv(1, 2, 40, 300), mask_mod=guard)
    score_mod = lambda s, b, h, q, kv: s + table[kv - q + 20] * heads[h]
    mask = backend.mask(lambda b, h, q, kv: ((q - kv).abs() <= 20) & (h == 0), 300, heads=2, BLOCK_SIZE=(48, 80))
    check(backend.qkv(1, 2, 300), score_mod, mask, learnable=[table, heads])


@pytest.mark.parametrize("divide", [torch.floor_divide, torch.remainder, torch.fmod], ids=lambda f: f.__name__)
def test_a_division_by_a_position_of_zero_raises_on_the_host(backend, divide):
    with pytest.raises(ZeroDivisionError, match="a mod divides an integer by 0"):
        flex_attention(*backend.qkv(), lambda s, b, h, q, kv: s + divide(q, kv))
    with pytest.raises(ZeroDivisionError, match="a mod divides an integer by 0"):
        backend.mask(lambda b, h, q, kv: divide(q, kv) > 1, 48)


def test_a_division_by_zero_is_harmless_where_it_is_guarded_or_hidden(backend):
    """The reference raises on a guarded one, so it gets divisors that are never 0."""
    mods = lambda safe: {
        "score_mod": lambda s, b, h, q, kv: s * torch.where(kv > 0, q // safe(kv), 1) / 9 + 7 % safe(q - kv),
        "mask_mod": lambda b, h, q, kv: (q != kv) & ((q == 0) | (kv % safe(q) != 1)),
    }
    check(backend.qkv(), **mods(lambda x: x), truth=mods(lambda x: x + (x == 0)))


def test_a_table_as_long_as_the_longest_sequence_serves_a_packed_batch(backend):
    table = backend.learnable(140)
    score_mod = lambda s, b, h, q, kv: s + table[kv] * table[q]
    check_packed(make_batch(backend, [140, 0, 70]), score_mod=score_mod, mask_mod=causal, learnable=[table])


def test_a_listed_block_of_minus_one_is_none(backend):
    mask = BlockMask.from_kv_blocks(backend.tensor([3]), backend.tensor([[-1, 1, -1]]), seq_lengths=(20, 200))
    check(
        backend.qkv(1, 1, 20, 200),
        block_mask=mask,
        truth={"block_mask": None, "mask_mod": lambda b, h, q, kv: kv >= 128},
    )
