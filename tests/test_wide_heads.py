"""HOPPER's forward for heads wider than 256."""

import pytest
import torch

from flexattn import BlockMask, explain, flex_attention_paged, masks, mods, or_masks
from tests.judge import captured, causal, check, on
from tests.packed import check_packed, cumulative, make_batch
from tests.paged import check_paged, judge_paged, make_cache, queries
from tests.test_chosen_keys import lists_of

pytestmark = [pytest.mark.gpu, pytest.mark.hopper]

GPU = on("cuda", torch.bfloat16)


def latent_cache(lengths, page_size=64, dims=(576, 512)):
    cache, _, table, kv_lens = make_cache(GPU, lengths, page_size, heads=1, dims=(dims[0], 8))
    return [cache, cache[..., : dims[1]], table, kv_lens]


@pytest.mark.parametrize(("heads", "splits"), [(128, None), (16, 5), (24, 1), (8, None), (3, 5)])
def test_a_latent_step(heads, splits):
    cache = latent_cache([3000, 0, 64, 1, 700])
    cache[2][0, 3] = -1
    check_paged(queries(GPU, 5, heads, 2, 576), cache, splits=splits, mask_mod=causal)


@pytest.mark.parametrize(("page_size", "dims"), [(1, (576, 512)), (24, (320, 256))], ids=str)
def test_a_mixed_batch_with_mods_a_sink_and_scales(page_size, dims):
    cache, first = latent_cache([5000, 300, 17, 0], page_size, dims), GPU.tensor([4, 9, 1, 2])
    mask_mod = or_masks(masks.sliding_window(100), lambda b, h, q, kv: kv < first[b] + h)
    keywords = {"score_mod": mods.alibi(mods.alibi_slopes(8, "cuda")), "sink": GPU.learnable(8).detach()}
    keywords |= {"cu_seqlens_q": cumulative(GPU, [1, 130, 3, 2]), "k_scale": 0.5, "v_scale": 3.0}
    check_paged(queries(GPU, 140, 8, dims[0]), cache, splits=None, mask_mod=mask_mod, **keywords)


@pytest.mark.parametrize(("dims", "dtype"), [((512, 512), torch.bfloat16), ((264, 328), torch.float16)], ids=str)
def test_values_of_their_own_and_the_gradients(dims, dtype):
    qkv = GPU.qkv(2, 4, 300, dim=dims[0], value_dim=dims[1], kv_heads=2, dtype=dtype)
    assert "wide heads" in explain(*qkv, enable_gqa=True).reason
    check(qkv, mods.soft_cap(3.0), mask_mod=causal, enable_gqa=True)


def test_listed_blocks():
    shown = GPU.tensor(torch.rand(1, 2, 5, 9) < 0.4)
    mask = BlockMask.from_block_map(shown, 48, seq_lengths=(200, 420))
    check(GPU.qkv(1, 2, 200, 420, dim=512), block_mask=mask)


def test_a_packed_batch():
    batch = make_batch(GPU, [70, 0, 130], tail=3, dims=(512, 512))
    check_packed(batch, block_mask=batch.mask(lambda b, h, q, kv: (q >= kv) & (kv % 90 < 20 + b), BLOCK_SIZE=64))


@pytest.mark.parametrize(("heads", "q_len", "size"), [(64, 200, 1), (80, 1, 3), (12, 300, 2)])
def test_chosen_keys(heads, q_len, size):
    table, lists = GPU.learnable(heads, 2000), lists_of(GPU, 1, 1, q_len, 300, blocks=-(-700 // size))
    keywords = {"key_indices": lists, "key_block_size": size, "enable_gqa": True, "learnable": [table]}
    qkv, score_mod = GPU.qkv(1, heads, q_len, 700, 512, kv_heads=1), lambda s, b, h, q, kv: s + table[h, q - kv]
    check(qkv, score_mod, mask_mod=lambda b, h, q, kv: (q + kv + h) % 4 != 0, **keywords)


def test_chosen_keys_in_a_latent_cache():
    cache, lists = latent_cache([900, 900], 16), lists_of(GPU, 5, 1, 200, blocks=900)
    cache[2][1, 7] = -1
    check_paged(queries(GPU, 5, 16, 576), cache, cu_seqlens_q=cumulative(GPU, [1, 3]), key_indices=lists)


@pytest.mark.parametrize("heads", [8, 64])
def test_programs_that_take_several_lists_in_a_latent_cache(heads):
    cache, lists = latent_cache([900, 900], 16), lists_of(GPU, 700, 1, 200, blocks=900)
    lists[torch.arange(200, device="cuda") > torch.randint(200, (700, 1, 1), device="cuda")] = -1
    check_paged(
        queries(GPU, 700, heads, 576), cache, splits=None, cu_seqlens_q=cumulative(GPU, [300, 250]), key_indices=lists
    )


def test_a_view_of_other_columns_is_not_taken_for_the_leading_ones():
    cache = latent_cache([200])
    for values in (cache[1], cache[0][..., 64:], cache[1].clone()):
        check_paged(queries(GPU, 1, 16, 1, 576), [cache[0], values, *cache[2:]])


def test_a_cuda_graph_replays_as_lengths_grow():
    cache, query = latent_cache([5000] * 3), queries(GPU, 3, 16, 1, 576)
    keywords = {"enable_gqa": True, "return_lse": True}
    graph, results = captured(lambda: flex_attention_paged(query, *cache, **keywords))
    for lengths in ([3, 17, 0], [5000, 130, 4999]):
        cache[3].copy_(torch.tensor(lengths))
        graph.replay()
        judge_paged(results, query, cache, keywords)
