"""A mask that only bounds kv_idx - q_idx runs by arithmetic, without block states or a work list."""

import random

import pytest
import torch

from flexattn import and_masks, flex_attention, masks, noop_mask
from flexattn.compiler.windows import FAR, is_window, window_of
from flexattn.tracing.stages import traced_mask
from tests.judge import check
from tests.packed import check_packed, make_batch

LIMIT = torch.tensor(3)


def between(first, last):
    if first is None:
        return lambda b, h, q, kv: kv - q <= last
    return (
        (lambda b, h, q, kv: kv >= q + first)
        if last is None
        else lambda b, h, q, kv: (kv >= q + first) & (kv - q <= last)
    )


@pytest.mark.parametrize(
    ("mask_mod", "limits"),
    [
        (masks.causal, (None, 0)),
        (lambda b, h, q, kv: q > kv, (None, -1)),
        (lambda b, h, q, kv: ~(kv < q), (0, None)),
        (lambda b, h, q, kv: (q - kv).abs() < 5, (-4, 4)),
        (lambda b, h, q, kv: q + 2 == kv, (2, 2)),
        (lambda b, h, q, kv: (kv + 3 <= q + 10) & (kv + 3 > q + 10 - 4), (4, 7)),
        (and_masks(masks.causal, between(-9, 5), between(-20, None)), (-9, 0)),
        (lambda b, h, q, kv: q - kv <= 2**62, (-FAR, None)),
    ],
)
def test_windows_are_found(mask_mod, limits):
    mods = traced_mask(torch.empty(0), mask_mod)
    assert window_of(mods.program, mods.ints, (100, 100)) == limits


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, q, kv: (q >= kv) | (kv < 4),
        lambda b, h, q, kv: (q >= kv) & (kv < 40),
        lambda b, h, q, kv: q + kv < 50,
        lambda b, h, q, kv: q // 8 >= kv // 8,
        lambda b, h, q, kv: q - kv <= h,
        lambda b, h, q, kv: q - kv <= LIMIT,
        lambda b, h, q, kv: q - kv <= 2.5,
        lambda b, h, q, kv: (q - kv).abs() > 5,
        lambda b, h, q, kv: (q - kv).to(torch.int8) >= 0,
        lambda b, h, q, kv: q != kv,
    ],
)
def test_other_masks_are_not_taken_for_windows(mask_mod):
    assert not is_window(traced_mask(torch.empty(0), mask_mod).program)


def draw_window(draw, reach):
    first, last = sorted(
        draw.choice([-128, -65, -64, -1, 0, 63, 64, 127, draw.randint(-reach, reach)]) for _ in range(2)
    )
    return between(*draw.choice([(first, last), (first, last), (None, last), (first, None), (last + 1, last)]))


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_random_windows(backend, align):
    draw = random.Random(align)
    for _ in range(6 if backend.device == "cpu" else 24):
        q_len, kv_len = (draw.choice([65, 128, 255, draw.randint(60, 400)]) for _ in range(2))
        check(backend.qkv(1, 1, q_len, kv_len), mask_mod=draw_window(draw, 400), align=align)


def test_random_windows_in_a_packed_batch(backend):
    draw = random.Random(0)
    for _ in range(2 if backend.device == "cpu" else 12):
        lengths = [[draw.choice([0, 64, 129, draw.randint(1, 300)]) for _ in range(3)] + [70] for _ in range(2)]
        check_packed(make_batch(backend, *lengths, tail=3), mask_mod=draw_window(draw, 200), align="bottom_right")


@pytest.mark.parametrize("reach", [2**31 + 5, 2**63 - 1, -(2**63) + 40])
def test_a_window_whose_ints_may_overflow_means_what_its_mod_does(backend, reach):
    mask_mod = lambda b, h, q, kv: (kv > q - reach) & (kv <= q)
    check(backend.qkv(1, 1, 70), mask_mod=mask_mod)
    check_packed(make_batch(backend, [70, 30]), mask_mod=mask_mod)


def test_a_mask_that_hides_nothing(backend):
    check(backend.qkv(1, 1, 70), block_mask=backend.mask(noop_mask, 70))


@pytest.mark.parametrize("hidden", ["left", "right"])
def test_keys_in_hidden_blocks_are_never_read(backend, hidden):
    q, k, v = backend.qkv(1, 1, 128, 384)
    window = between(128, None) if hidden == "left" else between(None, 128)
    want = check((q, k, v), mask_mod=window)[0]
    with torch.no_grad():
        for tensor in (k, v):
            tensor[:, :, slice(0, 128) if hidden == "left" else slice(256, None)] = torch.nan
    assert torch.equal(flex_attention(q, k, v, mask_mod=window), want)
