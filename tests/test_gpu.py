"""What only a GPU can show."""

import gc
import os
import subprocess
import sys
import warnings

import pytest
import torch
import triton

from benchmarks import accuracy
from flexattn import (
    BlockMask,
    PerformanceWarning,
    errors,
    explain,
    flex_attention,
    flex_attention_varlen,
    masks,
    mods,
    reference,
)
from tests.judge import TOLERANCE, assert_near, captured, causal, check, listed_causal, on
from tests.packed import check_packed, make_batch

pytestmark = pytest.mark.gpu
GPU = on("cuda")


@pytest.fixture(autouse=True)
def free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("is_causal", [False, True])
def test_error_is_flash_attention_2s(name, dtype, is_causal):
    for scale in accuracy.SCALES:
        assert max(accuracy.error_ratios(name, dtype, is_causal, scale)) < 1.03, scale


@pytest.mark.hopper
def test_error_of_two_passes_is_flash_attention_2s():
    for scale in accuracy.SCALES:
        assert max(accuracy.error_ratios("HOPPER", torch.bfloat16, True, scale, deterministic=True)) < 1.03, scale


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [1, 4, 16])
def test_soft_cap_at_large_scores(name, dtype, scale):
    q, k, v = GPU.qkv(1, 2, 512, dim=128, dtype=dtype)
    soft_cap = lambda s, b, h, q, kv: 30 * torch.tanh(s / 30)
    want = reference.flex_attention(q * scale, k * scale, v, soft_cap)
    exact_tanh = flex_attention(q * scale, k * scale, v, soft_cap, kernel_options={"BACKEND": "TORCH"})
    # TORCH rounds only its output. The kernels round the weights too, which alone makes up to 1.42 times the error.
    assert (flex_attention(q * scale, k * scale, v, soft_cap) - want).norm() < 1.5 * (exact_tanh - want).norm()


def test_many_items_for_each_block(name):
    mask = GPU.mask(lambda b, h, q, kv: ((q - kv).abs() < 200) & (q // 128 != 2), 700)
    check(GPU.qkv(9, 8, 700, dim=64, kv_heads=2), block_mask=mask, enable_gqa=True)


@pytest.mark.hopper
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("feature", ["plain", "learnable", "repeatable", "packed"])
def test_many_tiles_of_keys_for_each_block(feature, dim):
    """With one stage of keys or two. Some tiles have no queries, so their results follow closely on the last ones'."""
    mask_mod = lambda b, h, q, kv: ((q - kv).abs() < 200) & (kv // 128 % 3 != 2)
    if feature == "packed":
        batch = make_batch(GPU, [1500, 0, 900, 2100], padding=[3] * 4, heads=(16, 16), dims=(dim, dim))
        check_packed(batch, mask_mod=mask_mod)
        return
    table, labels = GPU.learnable(20), GPU.tensor(torch.randint(20, (900, 900)))
    scoring = {"score_mod": lambda s, b, h, q, kv: s + table[labels[q, kv]], "learnable": [table]}
    options = scoring if feature == "learnable" else {"deterministic": feature == "repeatable"}
    check(GPU.qkv(9, 8, 900, dim=dim), block_mask=GPU.mask(mask_mod, 900), **options)


@pytest.mark.hopper
def test_streams_and_graphs_that_run_at_once_each_draw_all_their_items():
    qkv = [tensor.detach() for tensor in GPU.qkv(9, 8, 700, dim=64)]
    attend = lambda: flex_attention(*qkv, mask_mod=causal)
    want, streams, outs = attend(), [torch.cuda.Stream() for _ in range(4)], []
    assert_near(want, reference.flex_attention(*qkv, mask_mod=causal), TOLERANCE[GPU.dtype], 0, "out")
    graphs = [captured(attend) for _ in streams]
    for _ in range(10):
        for stream, (graph, out) in zip(streams, graphs, strict=True):
            with torch.cuda.stream(stream):
                out.zero_()
                graph.replay()
                outs += [out.clone(), attend()]
    torch.cuda.synchronize()
    assert all(torch.equal(out, want) for out in outs)


@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(256, 256), (192, 128), (136, 200), (64, 256)], ids=str)
def test_wide_heads_with_many_items_for_each_block(dims):
    qkv = GPU.qkv(9, 8, 700, dim=dims[0], value_dim=dims[1], kv_heads=2)
    mask = GPU.mask(lambda b, h, q, kv: ((q - kv).abs() < 200) & (q // 128 != 2), 700)
    assert explain(*qkv, block_mask=mask, enable_gqa=True).backward_backend == "HOPPER"
    check(qkv, block_mask=mask, enable_gqa=True)


@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(256, 256), (192, 128)], ids=str)
@pytest.mark.parametrize("feature", ["learnable", "repeatable", "short blocks", "short", "long"])
def test_wide_heads_with(feature, dims):
    qkv, table, slope = GPU.qkv(2, 2, 320, dim=dims[0], value_dim=dims[1]), GPU.learnable(2, 640), GPU.learnable(2)
    score_mod = lambda s, b, h, q, kv: 5 * torch.tanh(s / 5) + table[h, q - kv] + slope[h] * (kv / 320)
    if feature in ("learnable", "repeatable"):
        check(qkv, score_mod, mask_mod=causal, learnable=[table, slope], deterministic=feature == "repeatable")
    elif feature == "short blocks":
        block_map, sizes = GPU.tensor(torch.rand(2, 2, 5, 5) < 0.5), GPU.tensor([64, 40, 1, 0, 63])
        check(qkv, block_mask=BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes))
    else:
        lengths = [70, 0, 129, 1] if feature == "short" else [2100, 0, 1300]
        check_packed(make_batch(GPU, lengths, padding=[3] * len(lengths), dims=dims), mask_mod=causal)


@pytest.mark.hopper
@pytest.mark.parametrize("dims", [(192, 128), (136, 40)], ids=str)
def test_the_backward_takes_a_wide_key_heads_queries_in_halves(dims):
    """Whatever goes by a query's position must find its own half: terms, extreme rows, sums and the mask's states."""
    qkv = GPU.qkv(1, 2, 330, 290, dim=dims[0], value_dim=dims[1])
    pair, gains = GPU.learnable(2, 330, 290), GPU.learnable(330)
    biased = lambda s, b, h, q, kv: s + pair[h, q, kv] + gains[q] * (kv < 99)
    score_mod = lambda s, b, h, q, kv: torch.where((q % 50 == 3) & (h == 1), -(2.0**30), biased(s, b, h, q, kv))
    mask = GPU.mask(listed_causal, 330, 290, BLOCK_SIZE=(48, 128))
    check(qkv, score_mod, mask, learnable=[pair, gains])


@pytest.mark.parametrize("q_len", [8250, 6145])
@pytest.mark.parametrize("masking", ["none", "causal", "prefix", "aligned", "by hand", "tall blocks"])
def test_long_sequences_with_narrow_heads(name, masking, q_len):
    """HOPPER's tiles are then 192 queries high, and straddle the blocks. Of 6145, the last tile holds one."""
    lengths, mask = (q_len, 600), None
    if masking == "tall blocks":
        mask = GPU.mask(listed_causal, *lengths, BLOCK_SIZE=(384, 128))
    elif masking == "prefix":
        mask = GPU.mask(masks.prefix_lm(GPU.tensor([0, 700], torch.int32)), *lengths, batch=2)
    elif masking == "by hand":
        mask = GPU.mask(listed_causal, *lengths)
    elif masking != "none":
        mask = GPU.mask(causal, *lengths, align="bottom_right" if masking == "aligned" else None)
    if masking == "by hand":  # the blocks show and hide what the mod would not
        mask._states.copy_(torch.randint(3, mask._states.shape))
    check(GPU.qkv(2, 8, *lengths, 64, kv_heads=4), block_mask=mask, enable_gqa=True)


def test_many_short_sequences(name):
    """HOPPER's backward then takes two passes."""
    check(GPU.qkv(60, 16, 130, dim=128), mask_mod=causal)


def test_few_key_heads_for_many_queries(name):
    """HOPPER's backward then repeats them."""
    table, sink = GPU.learnable(12, 65), GPU.learnable(12)
    scoring = {"score_mod": mods.relative_bias(table), "sink": sink, "learnable": [table, sink], "enable_gqa": True}
    for kv_batch in (1, 2):
        qkv = GPU.qkv(2, 12, 2100, 300, 64, kv_heads=2, kv_batch=kv_batch)
        check(qkv, block_mask=GPU.mask(lambda b, h, q, kv: q >= kv + 100 * h, 2100, 300, heads=12), **scoring)
    batch = make_batch(GPU, [3000, 1500], [900, 1000], padding=[3, 5], heads=(8, 2))
    check_packed(batch, mask_mod=causal, enable_gqa=True)


def test_more_sequences_heads_and_tiles_than_the_planning_takes_at_once(name):
    many = make_batch(GPU, torch.randint(0, 9, (1100,)).tolist(), heads=(40, 40))
    for mask_mod in (causal, listed_causal):
        check_packed(many, mask_mod=mask_mod)
        check_packed(make_batch(GPU, [90, 34000, 0], [700, 2000, 5], tail=3000), mask_mod=mask_mod)
    check_packed(make_batch(GPU, [700, 300], [90, 34000], heads=(6, 2), dims=(128, 128)), enable_gqa=True)


def test_packed_rows_spread_over_more_than_2_to_the_31_elements(name):
    batch = make_batch(GPU, [0, 70, 1, 69], [5, 0, 130, 5], heads=(1, 1), dims=(64, 64))
    store = torch.empty(140, 1, 2**24, dtype=GPU.dtype, device="cuda")
    batch.qkv = [store[..., 64 * n : 64 * n + 64].copy_(x.detach()) for n, x in enumerate(batch.qkv)]
    batch.qkv = [tensor.detach().requires_grad_() for tensor in batch.qkv]
    check_packed(batch)


def test_new_offsets_and_maps_compile_nothing_and_never_wait(name, monkeypatch):
    def step(lengths, blocks):
        batch, qkv = make_batch(GPU, lengths, padding=[3] * len(lengths)), GPU.qkv(1, 2, 64 * blocks)
        block_map, sizes = GPU.tensor(torch.rand(1, 2, blocks, blocks) < 0.5), GPU.tensor([40] * blocks)
        torch.cuda.set_sync_debug_mode("error")
        try:
            flex_attention_varlen(*batch.qkv, **batch.offsets, block_mask=batch.mask(listed_causal)).sum().backward()
            mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes)
            flex_attention(*qkv, block_mask=mask).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")

    step([100, 30], 2)
    step([3000, 5], 3)  # HOPPER has other tiles for long sequences
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for number, lengths in enumerate([[1], [0, 16], [128] * 16, [17, 5000, 0], [2048], [9] * 700]):
        step(lengths, 1 + 5 * number)
    assert not compiled


def test_128k_tokens_take_linear_memory(name):
    q, k, v = GPU.qkv(1, 2, 131072, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = flex_attention(q, k, v, mask_mod=causal)
    gradients = torch.autograd.grad(out[:, :, -64:].sum(), (q, k, v))
    assert torch.cuda.max_memory_allocated() - before < 8 * q.nbytes
    want = reference.flex_attention(q[:, :, -64:], k, v, mask_mod=causal, align="bottom_right")
    assert_near(out[:, :, -64:], want, TOLERANCE[q.dtype], 0, "out")
    assert_near(gradients[2], torch.autograd.grad(want.sum(), v)[0], 2 * TOLERANCE[q.dtype], 0, "dv")


def test_capture_of_more_than_2_to_the_31_elements(name):
    table = torch.zeros(49152, 49152, dtype=torch.bool, device="cuda")
    table[-200:, -200:] = small = torch.rand(200, 200, device="cuda") < 0.5
    truth = {"mask_mod": lambda b, h, q, kv: small[q, kv]}
    check(GPU.qkv(1, 1, 200), mask_mod=lambda b, h, q, kv: table[q + 48952, kv + 48952], truth=truth)


def test_keys_spread_over_more_than_2_to_the_31_elements(name):
    q, k, v = GPU.qkv(1, 1, 100, 140, 64)
    store = torch.empty(140, 1, 1, 2**24, dtype=q.dtype, device="cuda").permute(1, 2, 0, 3)
    store[..., :64], store[..., 64:128] = k.detach(), v.detach()
    check([q, store[..., :64].requires_grad_(), store[..., 64:128].requires_grad_()])


def test_new_lengths_scales_and_captures_compile_nothing(name, monkeypatch):
    def step(batch, length, window):
        table = GPU.learnable(2, 2 * length)
        score_mod = lambda s, b, h, q, kv: s * (1 / window) + table[h, q - kv]
        mask = GPU.mask(lambda b, h, q, kv: (q >= kv) & (q - kv < window), length)
        flex_attention(*GPU.qkv(batch, 2, length), score_mod, mask, scale=1 / length).sum().backward()

    step(2, 256, 50)
    step(2, 256, 51)
    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **event: compiled.append(event["repr"]))
    for number, length in enumerate([1, 2, 16, 17, 100, 127, 128, 129, 300, 512, 777, *range(1000, 3700, 300)]):
        step(1 + number % 3, length, 1 + 8 * number)
    assert not compiled


def test_second_process_compiles_nothing(name, tmp_path):
    script = """
import flexattn, torch, triton
misses = []
triton.knobs.compilation.listener = lambda *, cache_hit, **_: misses.append(not cache_hit)
q = torch.ones(1, 1, 200, 64, dtype=torch.float16, device="cuda", requires_grad=True)
flexattn.flex_attention(q, q, q, lambda s, *_: s * 2, mask_mod=lambda b, h, q, kv: q >= kv).sum().backward()
print(sum(misses))
"""
    folders = {"TRITON_CACHE_DIR": str(tmp_path / "triton"), "FLEXATTN_CACHE_DIR": str(tmp_path / "flexattn")}
    runs = [subprocess.check_output([sys.executable, "-c", script], env=os.environ | folders) for _ in range(2)]
    assert int(runs[0]) > 0 and int(runs[1]) == 0


def test_cuda_graph_reads_lists_afresh(name):
    qkv, counts, indices = GPU.qkv(1, 2, 128, 512), GPU.tensor([1], torch.int32), GPU.tensor([[0, 0]], torch.int32)
    mask = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(128, 512))

    def step(attention=flex_attention):
        out = attention(*qkv, lambda s, *_: s * torch.tensor(0.5), mask)
        return out, *torch.autograd.grad(out.square().sum(), qkv)

    graph, results = captured(step)
    for count, blocks in ((2, [3, 1]), (1, [2, 0])):
        counts.fill_(count)
        indices.copy_(torch.tensor([blocks]))
        graph.replay()
        for ours, exact in zip(results, step(reference.flex_attention), strict=True):
            assert_near(ours, exact, 2 * TOLERANCE[GPU.dtype], 0, "result")


def test_cuda_graph_builds_masks_afresh(name):
    qkv, ids, table = GPU.qkv(1, 2, 512), GPU.tensor([0] * 512), GPU.learnable(2, 1024)
    score_mod, documents = lambda s, b, h, q, kv: s + table[h, q - kv], masks.documents(ids)

    def step(attention, **masking):
        out = attention(*qkv, score_mod, **masking) + attention(*qkv, mask_mod=causal)
        return out, *torch.autograd.grad(out.square().sum(), [*qkv, table])

    graph, results = captured(lambda: step(flex_attention, block_mask=GPU.mask(documents, 512)))
    for size in (100, 256):
        ids.copy_(torch.arange(512) // size)
        table.data.normal_()
        graph.replay()
        for ours, exact in zip(results, step(reference.flex_attention, mask_mod=documents), strict=True):
            assert_near(ours, exact, 2 * TOLERANCE[GPU.dtype], 0, "result")


def test_mask_of_a_million_tokens():
    """With 32 heads that the mod ignores. Documents of two and a half blocks repeat their pattern every five."""
    gc.collect()
    length, before = 1 << 20, torch.cuda.memory_allocated()
    ids = torch.arange(length, device="cuda") // 320
    mask, corner = (GPU.mask(masks.documents(ids), size, heads=32) for size in (length, 640))
    q = torch.zeros(1, 32, length, 16, dtype=GPU.dtype, device="cuda")
    flex_attention(q, q, q, block_mask=mask)
    del q
    assert torch.cuda.memory_allocated() - before - ids.nbytes < 64 * 2**20 + 2**16
    pattern = torch.block_diag(*[corner._states[0, 0]] * 1639)[:8192, :8192]
    assert torch.equal(mask._states[0, 31], pattern)


def test_float32_follows_the_tf32_setting():
    qkv = GPU.qkv(dim=64, dtype=torch.float32)
    want = reference.flex_attention(*qkv)
    error = lambda: (flex_attention(*qkv) - want).norm() / want.norm()
    assert error() < 1e-6
    matmul = torch.backends.cuda.matmul  # monkeypatch fails to undo a setting of this object
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    try:
        assert 1e-5 < error() < 3e-3
    finally:
        matmul.fp32_precision = before


@pytest.mark.hopper
def test_hopper_is_the_default_and_leaving_it_is_said_once():
    assert explain(*GPU.qkv()).backward_backend == "HOPPER"
    errors._warn.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            flex_attention(*GPU.qkv(dim=5))
            flex_attention(*GPU.qkv(), kernel_options={"BACKEND": "TRITON"})
            flex_attention(*GPU.qkv(dtype=torch.float64))
    said = [str(warning.message) for warning in caught if warning.category is PerformanceWarning]
    assert len(said) == 3 and "multiples of 8" in said[0] and "AUTO is faster" in said[1] and "float64" in said[2]
