"""The backward for heads wider than 256, which goes by slices of the head."""

import dataclasses

import pytest
import torch

from flexattn import BlockMask, flex_attention, masks
from tests.judge import causal, check, counted, on
from tests.packed import check_packed, make_batch


@pytest.fixture
def kernels(backend, monkeypatch):
    """In half precision, and with short runs, so that few tiles make several."""
    if backend.name == "TORCH":
        return backend
    monkeypatch.setattr("flexattn.templates.triton.sliced_backend.LONGEST_RUN", 2)
    return dataclasses.replace(backend, dtype=torch.float16)


@pytest.mark.parametrize("deterministic", [False, True])
def test_shared_keys_with_learned_tensors(kernels, deterministic):
    table, slope, sink = kernels.learnable(2, 700), kernels.learnable(2), kernels.learnable(2)
    score_mod = lambda s, b, h, q, kv: 5 * torch.tanh(s / 5) + table[h, q - kv] + slope[h] * (kv / 300)
    qkv, keywords = kernels.qkv(1, 2, 290, 300, 328, value_dim=264, kv_heads=1), {"enable_gqa": True, "sink": sink}
    check(qkv, score_mod, mask_mod=causal, learnable=[table, slope, sink], deterministic=deterministic, **keywords)


@pytest.mark.parametrize("size", [48, 128])
def test_short_blocks_and_empty_rows(kernels, size):
    shown = kernels.tensor([[[[True, False, True], [False] * 3, [True, False, True]]]])
    mask = BlockMask.from_block_map(shown, size, kv_block_sizes=kernels.tensor([size - 5, size, 1]))
    check(kernels.qkv(2, 1, 3 * size, dim=264, kv_batch=1), block_mask=mask)


def test_a_packed_batch_under_a_window(kernels):
    check_packed(make_batch(kernels, [290, 0, 30], tail=3, dims=(264, 320)), mask_mod=masks.sliding_window(150))


def test_extreme_scores(kernels):
    check(kernels.qkv(1, 1, 140, dim=320), lambda s, b, h, q, kv: torch.where(q % 2 == 0, s - 1e30, s))


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_more_items_than_processors_and_whole_runs(compiled):
    gpu, options = on("cuda", torch.bfloat16), {"kernel_options": {"BACKEND": "TRITON"}}
    attention = counted(flex_attention, gpu)[0] if compiled else flex_attention
    check(gpu.qkv(1, 9, 2200, dim=640), mask_mod=causal, attention=attention, **options)
