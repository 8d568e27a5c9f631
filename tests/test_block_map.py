"""`BlockMask.from_block_map`, on every backend."""

import pytest
import torch

from flexattn import BlockMask, flex_attention, reference
from tests.judge import causal, check, on

SIZES = [1, 31, 32, 33, 63, 64]


def random_map(backend, *shape):
    return backend.tensor(torch.rand(shape) < 0.6)


def by_pairs(block_map, size, sizes=None, mask_mod=None):
    """The same mask as one mod, for the reference."""
    height, width = size if isinstance(size, tuple) else (size, size)

    def visible(b, h, q, kv):
        listed = block_map[b % len(block_map), h % block_map.shape[1], q // height, kv // width]
        listed = listed if sizes is None else listed & (kv % width < sizes[kv // width])
        return listed if mask_mod is None else listed & mask_mod(b, h, q, kv)

    return visible


def with_nan_padding(qkv, sizes, width):
    real = (torch.arange(width, device=sizes.device) < sizes[:, None]).flatten()[: qkv[1].shape[2], None]
    return [qkv[0], *(tensor.detach().where(real, torch.nan).requires_grad_() for tensor in qkv[1:])], real[:, 0]


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize("size", [64, 128, (64, 128), (128, 64)], ids=str)
def test_a_map_for_each_head(backend, size, mask_mod):
    height, width = size if isinstance(size, tuple) else (size, size)
    block_map = random_map(backend, 1, 2, -(-200 // height), -(-300 // width))
    mask = BlockMask.from_block_map(block_map, size, mask_mod=mask_mod, seq_lengths=(200, 300))
    truth = {"block_mask": None, "mask_mod": by_pairs(block_map, size, None, mask_mod)}
    check(backend.qkv(1, 2, 200, 300, kv_heads=1), block_mask=mask, enable_gqa=True, truth=truth)


def test_blocks_of_64_with_heads_of_128(backend):
    """Their backward has tiles of its own."""
    block_map = random_map(backend, 1, 1, 3, 3) | backend.tensor([True, False, False])
    mask = BlockMask.from_block_map(block_map, 64, seq_lengths=(150, 170))
    truth = {"block_mask": None, "mask_mod": by_pairs(block_map, 64)}
    check(backend.qkv(1, 1, 150, 170, 128), block_mask=mask, truth=truth)


@pytest.mark.parametrize(
    ("width", "dim", "options"),
    [(64, 128, {}), (64, 64, {"BLOCK_N": 32, "BLOCK_N1": 32, "BLOCK_N2": 32}), (256, 16, {}), (48, 16, {})],
    ids=["64", "half-tiles", "256", "straddled"],
)
def test_short_key_blocks(backend, width, dim, options):
    """Scores near -100 turn a key that is wrongly taken to be real, with its score of 0, into an overflow."""
    sizes = backend.tensor([*(size * width // 64 for size in SIZES), 0], torch.int32)
    block_map = random_map(backend, 2, 1, 1, 7) | backend.tensor([True, False] * 3 + [True])
    mask = BlockMask.from_block_map(block_map, (128, width), kv_block_sizes=sizes, seq_lengths=(100, 7 * width - 5))
    qkv, real = with_nan_padding(backend.qkv(2, 1, *mask.seq_lengths, dim), sizes, width)
    want = reference.visible_pairs(
        (2, 1, *mask.seq_lengths), backend.device, mask_mod=by_pairs(block_map, (128, width), sizes)
    )
    assert torch.equal(reference.visible_pairs(want.shape, backend.device, mask), want)
    _, (_, dk, dv) = check(qkv, lambda s, *_: s - 100, mask, kernel_options=options)
    assert not dk[:, :, ~real].any() and not dv[:, :, ~real].any()


@pytest.mark.parametrize(
    "layout", ["heads first", "tokens before heads", "tokens first", "odd batch stride", "shared keys"]
)
def test_short_blocks_with_mods_and_any_strides(backend, layout):
    sizes, table = backend.tensor([64, 5, 40], torch.int64), backend.learnable(2, 400)
    mask = BlockMask.from_block_map(random_map(backend, 2, 2, 3, 3), 64, kv_block_sizes=sizes, mask_mod=causal)
    qkv, _ = with_nan_padding(backend.qkv(2, 2, 192, kv_batch=1 if layout == "shared keys" else 2), sizes, 64)
    if layout.startswith("tokens"):
        place = 0 if layout == "tokens first" else 1
        qkv = [tensor.movedim(2, place).contiguous().movedim(place, 2) for tensor in qkv]
    if layout == "odd batch stride":
        qkv = [torch.nn.functional.pad(x.flatten(1), (0, 8))[:, :-8].view(x.shape) for x in qkv]
    check(qkv, lambda s, b, h, q, kv: s + table[h, q - kv], mask, learnable=[table])


def test_a_block_of_64_does_not_bring_its_neighbours(backend):
    """They hold NaN, which a product would spread even from a weight of 0."""
    block_map = backend.tensor([[[[True, False, False, True], [False] * 4]]])
    q, k, v = backend.qkv(1, 1, 128, 256)
    k.detach()[:, :, 64:192] = v.detach()[:, :, 64:192] = q.detach()[:, :, 64:] = torch.nan
    out = flex_attention(q, k, v, block_mask=BlockMask.from_block_map(block_map, 64))
    assert all(tensor.isfinite().all() and tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


def test_map_and_sizes_are_read_afresh(backend):
    block_map, sizes, qkv = random_map(backend, 1, 2, 2, 3), backend.tensor([64, 9, 64]), backend.qkv(1, 2, 128, 192)
    mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes)
    for _ in range(2):
        check(qkv, block_mask=mask, truth={"block_mask": None, "mask_mod": by_pairs(block_map, 64, sizes)})
        block_map.logical_not_()
        sizes.copy_(sizes.roll(1))


def test_bad_sizes_raise_in_the_debug_mode(backend, monkeypatch):
    block_map, qkv = backend.tensor([[[[True] * 3]]]), backend.qkv(1, 2, 64, 192)
    mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=backend.tensor([2**40, -(2**40), 65]))
    if backend.name != "TORCH":
        monkeypatch.setenv("FLEXATTN_DEBUG", "1")
    with pytest.raises(ValueError, match="kv_block_sizes holds 1099511627776, but a block has from 0 to 64 keys"):
        flex_attention(*qkv, block_mask=mask)


def sliced(mask):
    part = mask[:, :, :2]
    part.mask_mod, part.seq_lengths = mask.mask_mod, (128, 150)
    return part


def with_lists_read(mask):
    assert mask.kv_num_blocks.any() != mask.full_kv_num_blocks.any()
    return mask


@pytest.mark.parametrize("mask_mod", [None, causal])
@pytest.mark.parametrize(
    "change", [BlockMask.to_torch, sliced, with_lists_read, lambda m: m._adjust(100, 128), lambda m: m.to("cpu")]
)
def test_it_is_a_block_mask_like_any_other(change, mask_mod):
    block_map, sizes = random_map(on("cpu"), 1, 2, 3, 3), torch.tensor([64, 9, 50])
    mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes, mask_mod=mask_mod)
    assert torch.equal(mask.to_dense(), block_map.int())
    mask, truth = change(mask), {"block_mask": None, "mask_mod": by_pairs(block_map, 64, sizes, mask_mod)}
    check(on("cpu").qkv(1, 2, *mask.seq_lengths), block_mask=mask, truth=truth)
