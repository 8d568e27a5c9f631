"""Masks built from intervals: they equal brute force, and cost only their edges."""

import copy
import io
import random

import pytest
import torch

from flexattn import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_varlen_block_mask,
    errors,
    flex_attention,
    masks,
    or_masks,
)
from flexattn.sparsity import classification
from flexattn.templates.torch import masks as tiled_masks
from tests import expressions
from tests.judge import causal, check, on
from tests.packed import check_packed, cumulative, make_batch


def brute_force(mask_mod, shape, size, align="top_left", first_b=0):
    """Each block's state, from PyTorch's own arithmetic on every pair. What overhangs a length counts as hidden."""
    b, *rest = expressions.positions(*shape, shift=(shape[3] - shape[2]) * (align == "bottom_right"))
    pairs = mask_mod(b + first_b, *rest).expand(shape)
    pairs = torch.nn.functional.pad(pairs, (0, -shape[3] % size[1], 0, -shape[2] % size[0]))
    counts = pairs.unflatten(3, (-1, size[1])).unflatten(2, (-1, size[0])).sum((3, 5))
    return ((counts > 0).int() + (counts == size[0] * size[1])).to(torch.uint8)


@pytest.mark.parametrize("seed", range(6))
def test_random_masks_equal_brute_force(backend, seed):
    if backend.name == "HOPPER":  # which builds masks as TRITON does, so it takes others
        seed += 6
    rng, on_cpu, on_device = random.Random(seed), expressions.tensors(), expressions.tensors(backend.device)
    for source in expressions.sources(seed, "t", {"TORCH": 60}.get(backend.name, 4 if backend.device == "cpu" else 8)):
        few = backend.name == "TRITON" and backend.device == "cpu"  # the interpreter takes long over each block
        shape = (2 - few, 2 - few, rng.choice([1, 100, 256, 257]), rng.choice([33, 192, 257]))
        size = rng.choice([(16, 16), (16, 16), (32, 24), (64, 64), (7, 128)][2 * few :])
        align = rng.choice(["top_left", "bottom_right"])
        mask = create_block_mask(expressions.mask_mod(source, on_device), *shape, backend.device, size, align=align)
        want = brute_force(expressions.mask_mod(source, on_cpu), shape, size, align)
        assert torch.equal(mask._states.cpu(), want), (source, shape, size, align)


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_packed_masks_equal_brute_force(backend, align):
    """Some sequences have more than one group of blocks, along either axis."""
    q_lengths, kv_lengths = [530, 0, 17, 40, 16], [70, 33, 0, 600, 16]
    offsets = [cumulative(backend, lengths, first=3) for lengths in (q_lengths, kv_lengths)]

    def make_mod(ids):
        return lambda b, h, q, kv: (ids[q + 16 * b] - ids[kv] > h - 2) & (kv % 300 < 200)

    ids = torch.arange(700) // 48
    mask = create_varlen_block_mask(make_mod(backend.tensor(ids)), *offsets, 610, 722, 2, BLOCK_SIZE=16, align=align)
    for b, lengths in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        if all(lengths):
            assert torch.equal(mask[b]._states.cpu(), brute_force(make_mod(ids), (1, 2, *lengths), (16, 16), align, b))


def test_blocks_too_long_to_summarise(backend):
    make_mod = lambda ids: lambda b, h, q, kv: ids[kv] > ids[q]
    ids, size = torch.arange(10100) // 3000, (2, 5000)
    mask = create_block_mask(make_mod(backend.tensor(ids)), 1, 1, 3, 10100, backend.device, size)
    assert torch.equal(mask._states.cpu(), brute_force(make_mod(ids), (1, 1, 3, 10100), size))


def test_a_mask_of_too_many_terms_is_exact_and_says_that_it_is_slow(backend, recwarn):
    errors._warn.cache_clear()
    mask_mod = or_masks(*(lambda b, h, q, kv, n=n: q // n > kv for n in range(2, 35)))
    mask = create_block_mask(mask_mod, 1, 1, 128, 96, backend.device, 32)
    assert torch.equal(mask._states.cpu(), brute_force(mask_mod, (1, 1, 128, 96), (32, 32)))
    assert any("33 terms" in str(warning.message) for warning in recwarn) == (backend.name != "TORCH")


def test_a_product_is_rounded_before_it_is_compared(backend):
    check(backend.qkv(1, 1, 130), mask_mod=lambda b, h, q, kv: q * 0.1 - kv * 0.1 == 0)


LENGTH = 2048
IDS = torch.randperm(9, generator=torch.Generator().manual_seed(0))[torch.arange(LENGTH) // 250]
CHOSEN = torch.arange(32 * 32).view(32, 32) % 3 == 0


@pytest.mark.parametrize(
    ("mask_mod", "share"),
    [
        (masks.causal, 0.04),
        (masks.sliding_window(300, 40), 0.12),
        (masks.prefix_lm(torch.tensor([500])), 0.05),
        (and_masks(masks.causal, masks.documents(IDS)), 0.2),
        (masks.chunked(200), 0.1),
        (masks.neighbourhood((32, 64), 7), 0.25),
        (lambda b, h, q, kv: CHOSEN[q // 64, kv // 64], 0),
        (lambda b, h, q, kv: (q ^ kv) < 256, 0),
        (lambda b, h, q, kv: (q - kv) % 1000 < 500, 0.25),
        (lambda b, h, q, kv: torch.exp(-(q - kv).abs() / 100) > 0.01, 0.15),
        (lambda b, h, q, kv: (IDS[q] * 2.5 - IDS[kv]).clamp(-3, 3) > 1, 0.45),
    ],
)
def test_only_edges_are_evaluated(mask_mod, share, monkeypatch):
    evaluated, original = [], tiled_masks._pair_by_pair
    monkeypatch.setattr(tiled_masks, "_pair_by_pair", lambda *args: evaluated.append(len(args[2])) or original(*args))
    mask = create_block_mask(mask_mod, 1, 1, LENGTH, LENGTH, "cpu", 64)
    assert torch.equal(mask._states, brute_force(mask_mod, (1, 1, LENGTH, LENGTH), (64, 64)))
    assert (mask._states == 1).sum() <= sum(evaluated) <= share * mask._states.numel()


def test_a_bad_read_in_a_full_block_is_still_reported():
    flags = torch.zeros(200, dtype=torch.bool)
    with pytest.raises(IndexError, match="index 200"):
        create_block_mask(lambda b, h, q, kv: ~flags[kv], None, None, 256, 256, "cpu")


def stored_bytes(mask):
    return mask._tensors()[0].untyped_storage().nbytes()


@pytest.mark.parametrize(
    ("mask_mod", "copies"),
    [(causal, 1), (lambda b, h, q, kv: q + 99 * h >= kv, 3), (lambda b, h, q, kv: kv > 99 * b, 2)],
)
def test_nothing_is_stored_for_an_index_that_the_mod_ignores(backend, mask_mod, copies):
    mask = create_block_mask(mask_mod, 2, 3, 256, 256, backend.device)
    assert mask.shape == (2, 3, 256, 256) and stored_bytes(mask) == 4 * copies
    check(backend.qkv(2, 3, 256), block_mask=mask, truth={"block_mask": None, "mask_mod": mask_mod})
    assert mask.kv_indices.shape == (2, 3, 2, 2) and mask.kv_indices.is_contiguous()


def test_it_stays_so():
    mask, file = create_block_mask(causal, 5, 7, 256, 256, "cpu"), io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    together = create_block_mask(causal, 5, 7, 256, 256, "cpu", separate_full_blocks=False)
    for other in (torch.load(file), mask.to("meta"), copy.deepcopy(mask), mask._adjust(200, 200), mask[1:3], together):
        assert other.shape[1] == 7 and stored_bytes(other) == 4


def test_nothing_is_stored_for_the_heads_of_a_packed_mask(backend):
    batch = make_batch(backend, [70, 130])
    mask = batch.mask(causal, 2)
    assert stored_bytes(mask) == stored_bytes(batch.mask(causal))
    check_packed(batch, block_mask=mask, truth={"block_mask": None, "mask_mod": causal})


def test_an_expanded_block_map(backend):
    block_map = backend.tensor([[[[True, False], [True, True]]], [[[False, True], [True, False]]]]).expand(2, 3, 2, 2)
    check(backend.qkv(2, 3, 256), block_mask=BlockMask.from_block_map(block_map))


def test_mask_mod_is_built_once_unless_it_reads_a_tensor(backend, monkeypatch):
    built, original = [], classification.classify
    monkeypatch.setattr(classification, "classify", lambda *args: built.append(1) or original(*args))
    classification._slot.cache_clear()
    qkv, limit = backend.qkv(1, 1, 140), backend.tensor(0)
    for window, align, builds in ((5, None, 1), (5, None, 1), (135, None, 2), (5, None, 2), (5, "bottom_right", 3)):
        check(qkv, mask_mod=or_masks(masks.sliding_window(window), lambda b, h, q, kv: kv == 0), align=align)
        check(qkv, mask_mod=masks.sliding_window(window), align=align)  # which needs no blocks
        assert len(built) == builds
    for value in (3, 139):
        limit.data.fill_(value)  # which no version counter sees
        check(qkv, mask_mod=lambda b, h, q, kv: kv <= limit)


def test_a_mask_kept_from_inference_mode_serves_training():
    qkv, mask_mod = on("cpu").qkv(1, 1, 141), or_masks(masks.sliding_window(9), lambda b, h, q, kv: kv == 0)
    with torch.inference_mode():
        flex_attention(*qkv, mask_mod=mask_mod)
    check(qkv, mask_mod=mask_mod)


def test_built_inside_torch_compile(target):
    def attention(q, k, v, **keywords):
        mask = create_block_mask(and_masks(causal, masks.documents(ids)), *q.shape[:3], k.shape[2], q.device)
        return flex_attention(q, k, v, block_mask=mask, **keywords)

    compiled = torch.compile(attention, fullgraph=True, dynamic=True)
    for length, size in ((300, 140), (400, 260)):
        ids = target.tensor(torch.arange(length) // size)
        truth = {"mask_mod": and_masks(causal, masks.documents(ids))}
        check(target.qkv(2, 3, length), attention=compiled, truth=truth)
