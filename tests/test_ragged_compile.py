"""Packed batches and block maps under `torch.compile`, export and CUDA graphs."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from flexattn import BlockMask, create_varlen_block_mask, flex_attention, flex_attention_varlen, reference
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, listed_causal, on
from tests.packed import check_packed, judge_packed, make_batch
from tests.test_compile import reloaded

STEPS = [([70, 130, 100], [0, 20, 0]), ([1, 0, 290], [9, 9, 11]), ([129, 128, 3], [0, 0, 60])]  # lengths and padding


def packed_bias(table, starts):
    return lambda s, b, h, q, kv: s + table[h, starts[b] + kv]


def layer(q, k, v, mask_mod, cu_seqlens_q, cu_seqlens_k, **keywords):
    mask = create_varlen_block_mask(mask_mod, cu_seqlens_q, cu_seqlens_k, q.shape[0], k.shape[0], align="bottom_right")
    return flex_attention_varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, block_mask=mask, **keywords)


@pytest.mark.parametrize("source", ["passed", "inside"])
def test_new_offsets_compile_once(target, source):
    attention, counter = counted(layer if source == "inside" else flex_attention_varlen, target)
    table = target.learnable(2, 320)
    for lengths, padding in STEPS:
        batch = make_batch(target, lengths, padding=padding)
        mask = (
            {"mask_mod": listed_causal}
            if source == "inside"
            else {"block_mask": batch.mask(causal, align="bottom_right")}
        )
        score_mod = packed_bias(table, batch.offsets["cu_seqlens_k_padded"])
        check_packed(batch, [table], attention, score_mod=score_mod, align="bottom_right", **mask)
    assert counter.frame_count == 1


def test_dynamic_totals_and_sequences_compile_once(target):
    attention, counter = counted(flex_attention_varlen, target, dynamic=True)
    for lengths in (([70, 200, 5, 9], [300, 1, 90, 60]), ([300, 0, 40, 9, 80, 33], [20, 50, 129, 7, 64, 290])):
        batch = make_batch(target, *lengths, heads=(4, 2))
        check_packed(batch, attention=attention, mask_mod=causal, enable_gqa=True)
    assert counter.frame_count == 1


def test_block_map_made_inside(target):
    def attention(q, k, v, **keywords):
        mask = BlockMask.from_block_map(scores > 0, 64, kv_block_sizes=sizes)
        return flex_attention(q, k, v, block_mask=mask, **keywords)

    (compiled, counter), sizes = counted(attention, target), target.tensor([64, 9, 40], torch.int32)
    for _ in range(2):
        scores = target.tensor(torch.randn(1, 2, 3, 3))
        truth = {"block_mask": BlockMask.from_block_map(scores > 0, 64, kv_block_sizes=sizes)}
        check(target.qkv(1, 2, 192), attention=compiled, truth=truth)
    assert counter.frame_count == 1


def test_jagged_tensors(target):
    batch = make_batch(target, [70, 130, 100])
    jagged = torch.nested.nested_tensor_from_jagged(batch.qkv[0], batch.cumulative[0].long())
    attention = lambda x: flex_attention(*[x.transpose(1, 2)] * 3, mask_mod=causal).transpose(1, 2) + x
    got = counted(attention, target)[0](jagged).values()
    want = reference.flex_attention_varlen(*batch.qkv[:1] * 3, **batch.offsets, mask_mod=causal) + batch.qkv[0]
    assert_near(got, want, TOLERANCE[got.dtype], 0, "out")
    gradients = (torch.autograd.grad(out.square().sum(), batch.qkv[0])[0] for out in (got.double(), want))
    assert_near(*gradients, 3 * TOLERANCE[got.dtype], 0, "gradient")


@pytest.mark.parametrize("compiled", [False, True])
def test_checkpointing(compiled):
    attention = lambda *args, **keywords: checkpoint(layer, *args, **keywords, use_reentrant=False)
    attention = counted(attention, on("cpu"))[0] if compiled else attention
    check_packed(make_batch(on("cpu"), [70, 130]), attention=attention, mask_mod=causal)


class Layer(torch.nn.Module):
    def forward(self, q, k, v, cu, mask=None):
        if mask is None:
            return layer(q, k, v, causal, cu, cu)
        return flex_attention_varlen(q, k, v, cu, cu, block_mask=mask)


@pytest.mark.parametrize(("strict", "passes_mask"), [(False, False), (False, True), (True, False)])
def test_export(strict, passes_mask):
    def arguments(lengths):
        batch = make_batch(on("cpu"), lengths)
        return *(x.detach() for x in batch.qkv), batch.cumulative[0], batch.mask(causal) if passes_mask else None

    module, others = reloaded(torch.export.export(Layer(), arguments([70, 130]), strict=strict)), arguments([199, 1])
    assert torch.equal(module(*others), Layer()(*others))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["TRITON", "AUTO"])
def test_training_step_replays_with_new_offsets(name, monkeypatch):
    """Capturing also fails if anything waits for the GPU."""
    monkeypatch.setenv("FLEXATTN_BACKEND", name)
    gpu = on("cuda")
    static, table = make_batch(gpu, STEPS[0][0], padding=STEPS[0][1]), gpu.learnable(2, 320)
    grads = torch.randn_like(static.qkv[0]), torch.randn(2, 320, device="cuda")
    score_mod = packed_bias(table, static.offsets["cu_seqlens_k_padded"])

    def step():
        results = layer(*static.qkv, causal, **static.offsets, score_mod=score_mod, return_lse=True)
        return *(x.detach() for x in results), *torch.autograd.grad(results, [*static.qkv, table], grads)

    graph, results = captured(step)
    for lengths, padding in STEPS[1:]:
        batch = make_batch(gpu, lengths, padding=padding)
        for old, new in zip(
            [*static.qkv, *static.offsets.values()], [*batch.qkv, *batch.offsets.values()], strict=True
        ):
            old.detach().copy_(new)
        graph.replay()
        judge_packed(batch, results, grads, [table], {"score_mod": score_mod, "mask_mod": causal})


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["TRITON", "AUTO"])
def test_cuda_graphs_through_torch_compile(name, monkeypatch):
    monkeypatch.setenv("FLEXATTN_BACKEND", name)
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    attention = torch.compile(flex_attention_varlen, fullgraph=True, mode="reduce-overhead")
    for lengths, padding in STEPS + STEPS[:1]:
        torch.compiler.cudagraph_mark_step_begin()
        batch = make_batch(on("cuda"), lengths, padding=padding)
        check_packed(batch, attention=attention, block_mask=batch.mask(causal))
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
