"""Inputs of the kinds that have broken other attention libraries."""

import pytest
import torch

from flexattn import BlockMask, flex_attention, reference
from tests.judge import TOLERANCE, assert_near, causal, check


def test_division_of_negative_numbers_rounds_down(backend):
    def mask_mod(b, h, q, kv):
        return (((q - 260) // 4 == (kv - 260) // 4) & ((kv - 256) % 4 != 0)) | (q == kv)

    check(backend.qkv(1, 2, 512, dim=64), mask_mod=mask_mod)


@pytest.mark.parametrize(("built", "used"), [((128, 256), 2), ((2048, 2048), 1024)])
def test_mask_for_other_lengths(backend, built, used):
    mask = backend.mask(causal, *built)
    with pytest.raises(ValueError, match=rf"\({built[0]}, {built[1]}\).*\({used}, {used}\)"):
        flex_attention(*backend.qkv(2, 1, used), block_mask=mask)


def test_sliced_mask(backend):
    whole = backend.mask(causal, 1024, BLOCK_SIZE=256)
    part, qkv = whole[:, :, 0], backend.qkv(1, 1, 256, 1024)
    assert part.shape == (1, 1, 256, 1024)
    with pytest.raises(RuntimeError, match="assign"):
        flex_attention(*qkv, block_mask=part)
    part.mask_mod = whole.mask_mod
    check(qkv, block_mask=part, truth={"block_mask": None, "mask_mod": causal})


def test_lists_without_a_mod(backend):
    rows = backend.tensor([[0, 2], [1, 3], [0, 3], [2, 3]], torch.int32)
    mask = BlockMask.from_kv_blocks(
        backend.tensor([2] * 4, torch.int32), rows, BLOCK_SIZE=256, seq_lengths=(1024, 1024)
    )
    listed = lambda b, h, q, kv: (rows[q // 256] == kv // 256).any()
    check(backend.qkv(1, 1, 1024), block_mask=mask, truth={"block_mask": None, "mask_mod": listed})


@pytest.mark.parametrize("width", [1, 3])
def test_lists_as_servers_write_them(backend, width):
    counts, indices = (backend.tensor(torch.zeros(shape), torch.int32) for shape in ((1, 1, 2), (1, 1, 2, width)))
    mask = BlockMask.from_kv_blocks(counts, indices, BLOCK_SIZE=16, seq_lengths=(32, 200), compute_q_blocks=False)
    listed = lambda b, h, q, kv: (indices[0, 0, q // 16] == kv // 16).any()
    for rows in ([[12, 3, -1], [7, -1, -1]], [[-1, -1, -1], [9, 0, 4]]):
        indices.copy_(torch.tensor(rows)[:, :width])
        counts.copy_((indices >= 0).sum(-1))
        check(backend.qkv(1, 1, 32, 200), block_mask=mask, truth={"block_mask": None, "mask_mod": listed})


@pytest.mark.parametrize("block_size", [128, 48])
def test_a_full_block_ignores_the_mod_even_where_it_overhangs(backend, block_size):
    ones = backend.tensor([[[1]]], torch.int32)
    lists = (ones, 0 * ones[..., None], ones, ones[..., None])
    mask = BlockMask.from_kv_blocks(*lists, block_size, lambda b, h, q, kv: kv < 5, (10, block_size + 20))
    meant = lambda b, h, q, kv: (kv < 5) | (kv >= block_size)
    check(backend.qkv(1, 1, 10, block_size + 20), block_mask=mask, truth={"block_mask": None, "mask_mod": meant})


@pytest.mark.parametrize("counts", [(300, 20), (20, 300)])
def test_mask_for_any_batch_that_reads_b(backend, counts):
    count = backend.tensor(counts)
    mask = backend.mask(lambda b, h, q, kv: kv < count[b], 1, 512)
    check(backend.qkv(2, 2, 1, 512, 64), block_mask=mask, truth={"block_mask": None, "mask_mod": mask.mask_mod})


def test_one_past_a_block(backend):
    dtype = torch.float16 if (backend.name, backend.device) == ("TRITON", "cpu") else torch.bfloat16
    check(backend.qkv(1, 1, 1025, dim=64, dtype=dtype), lambda s, b, h, q, kv: s + (q - kv), mask_mod=causal)


def test_hidden_read_out_of_range(backend):
    padded = torch.cat([torch.randn(127), torch.full((9,), torch.nan)]).to(backend.device).requires_grad_()
    bias = padded[:127]
    mask_mod = lambda b, h, q, kv: kv < 127
    check(backend.qkv(1, 1, 128), lambda s, b, h, q, kv: s + bias[kv], mask_mod=mask_mod, learnable=[bias])


def test_visible_read_out_of_range(backend, monkeypatch):
    qkv, bias = backend.qkv(1, 1, 20), backend.learnable(19)
    mod = lambda s, b, h, q, kv: s + bias[kv]
    with pytest.raises(IndexError, match=r"index 19 .* \(19,\)"):
        flex_attention(*qkv, mod)
    monkeypatch.setenv("FLEXATTN_DEBUG", str(int(backend.name != "TORCH")))  # no shape shows that this pair is visible
    with pytest.raises(IndexError, match="index 19"):
        backend.mask(lambda b, h, q, kv: bias[kv] < 9, 20)


def test_block_out_of_range(backend, monkeypatch):
    qkv, counts = backend.qkv(1, 1, 20, 200), backend.tensor([3], torch.int32)
    mask = BlockMask.from_kv_blocks(counts, backend.tensor([[1, 2**30, -5]], torch.int32), seq_lengths=(20, 200))
    if backend.name != "TORCH":
        monkeypatch.setenv("FLEXATTN_DEBUG", "1")
    with pytest.raises(ValueError, match="kv_indices lists block 1073741824"):
        flex_attention(*qkv, block_mask=mask)


def test_mod_called_past_the_end(backend):
    flags = backend.tensor(torch.rand(250) < 0.7)
    check(backend.qkv(1, 1, 250), mask_mod=lambda b, h, q, kv: flags[q])


def test_mod_that_is_not_finite_at_hidden_pairs(backend):
    power = backend.learnable(2)
    mod = lambda s, b, h, q, kv: s / (q - kv).sqrt() + power[h] * (q - kv).log() + 7 // (q - kv)
    check(backend.qkv(), mod, mask_mod=lambda b, h, q, kv: q > kv, learnable=[power])


def test_learnable_scalar(backend):
    t = backend.tensor(0.7).requires_grad_()
    check(backend.qkv(), lambda s, b, h, q, kv: s * t, learnable=[t])
    qkv = backend.qkv()
    (added,) = torch.autograd.grad(flex_attention(*qkv, lambda s, b, h, q, kv: s + t).square().sum(), t)
    assert added.abs() < 100 * TOLERANCE[backend.dtype]


@pytest.mark.parametrize(
    "mod", [lambda s, b, h, q, kv: -(q - kv).abs(), lambda s, b, h, q, kv: 0.5], ids=["int", "number"]
)
def test_score_ignored(backend, mod):
    _, (dq, dk, _) = check(backend.qkv(), mod)
    assert not dq.any() and not dk.any()


@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("lengths", [(200, 70), (70, 200)], ids=str)
def test_causal_with_unequal_lengths(backend, align, lengths):
    qkv, table = backend.qkv(1, 1, *lengths), backend.learnable(400)
    mask = backend.mask(causal, *lengths, align=align)
    shift = lengths[1] - lengths[0] if align == "bottom_right" else 0
    truth = {
        "score_mod": lambda s, b, h, q, kv: s * table[q + shift],
        "block_mask": None,
        "mask_mod": lambda b, h, q, kv: q + shift >= kv,
    }
    out, _ = check(qkv, score_mod=lambda s, b, h, q, kv: s * table[q], block_mask=mask, learnable=[table], truth=truth)
    assert (out == 0).all(-1).sum() == max(0, -shift)


def test_far_positions_are_as_accurate_as_near_ones(backend):
    dtype = backend.dtype if backend.name == "HOPPER" else torch.float32
    q, k, v = backend.qkv(1, 1, 128, 131072, dtype=dtype)
    alibi = lambda s, b, h, q, kv: s + 0.7 * (kv - q)
    # The interpreter would take minutes over the keys that are too far back to have any weight.
    start = 131072 - 256 if (backend.name, backend.device) == ("TRITON", "cpu") else 0
    counts = backend.tensor([(131072 - start) // 128], torch.int32)
    indices = backend.tensor(torch.arange(start // 128, 1024)[None], torch.int32)
    mask = BlockMask.from_kv_blocks(counts, indices, mask_mod=causal, seq_lengths=(128, 131072))
    far = flex_attention(q, k, v, alibi, mask, align="bottom_right")
    k, v = k[:, :, -256:], v[:, :, -256:]
    near = flex_attention(q, k, v, alibi, mask_mod=causal, align="bottom_right")
    want = reference.flex_attention(q, k, v, alibi, mask_mod=causal, align="bottom_right")
    assert_near(far, want, TOLERANCE[dtype], 0, "out")
    assert (far - want).norm() < 1.2 * (near - want).norm()


@pytest.mark.parametrize("scale", [0.1, 1, 4, 16])
def test_large_half_precision_inputs_are_not_rounded_again(backend, scale):
    q, k, v = backend.qkv(dim=80, dtype=torch.float16)
    q, k = q * scale, k * scale
    assert_near(flex_attention(q, k, v), reference.flex_attention(q, k, v), 4e-4, 0, "out")
