"""`torch.compile`, checkpointing and export."""

import functools
import io
import os

import pytest
import torch
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from flexattn import (
    BlockMask,
    create_block_mask,
    create_varlen_block_mask,
    flex_attention,
    flex_attention_varlen,
    mods,
    reference,
)
from flexattn.runtime import execution
from tests.judge import TOLERANCE, assert_near, causal, check, counted, listed_causal, on
from tests.packed import check_packed, make_batch


def relative(table):
    return lambda s, b, h, q, kv: s + table[h, q - kv]


@pytest.mark.parametrize("source", ["passed", "inside", "mask_mod", "lists", "pytorch"])
def test_masks_under_inductor(target, source):
    table, mask = target.learnable(2, 300), target.mask(listed_causal, 150)
    lists = mask.to_torch()

    @torch.compile(fullgraph=True)
    def attention(q, k, v, score_mod, mask_mod, **options):
        if source == "mask_mod":
            return flex_attention(q, k, v, score_mod, mask_mod=mask_mod, **options)
        chosen = lists if source == "pytorch" else mask
        if source == "inside":
            chosen = create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device)
        if source == "lists":
            chosen = BlockMask.from_kv_blocks(*lists.as_tuple()[2:6], mask_mod=mask_mod, seq_lengths=(150, 150))
        return flex_attention(q, k, v, score_mod, chosen, **options)

    check(target.qkv(2, 2, 150), relative(table), mask_mod=causal, scale=0.1, learnable=[table], attention=attention)


def test_inputs_and_gradients_whose_layout_inductor_chooses(target):
    """Odd sizes tempt it to pad strides, and the gradient of a sum has none."""

    def loss(packed, bias, attention=flex_attention):
        q, k, v = (packed * 2).transpose(1, 2).chunk(3, dim=1)
        doubled = (bias * 2)[:, 1:]
        return attention(q.sin(), k, v, lambda s, b, h, q, kv: s + doubled[q, kv], mask_mod=causal).sum(
            dtype=torch.float64
        )

    inputs = (target.qkv(2, 131, 9, dim=24)[0], target.learnable(131, 1031))
    got = torch.autograd.grad(counted(loss, target)[0](*inputs), inputs)
    for ours, exact in zip(got, torch.autograd.grad(loss(*inputs, reference.flex_attention), inputs), strict=True):
        assert_near(ours, exact, 3 * TOLERANCE[target.dtype], 0, "gradient")


def test_mask_returned_from_a_compiled_builder(target):
    count = target.tensor([140, 20])
    mask_mod = lambda b, h, q, kv: (q >= kv) & (kv < count[b])
    mask = counted(create_block_mask, target)[0](mask_mod, 2, None, 150, 150, target.device)
    check(target.qkv(2, 2, 150), block_mask=mask, truth={"block_mask": None, "mask_mod": mask_mod})


def test_a_compiled_builder_and_call_with_new_documents_and_lengths(target):
    build, attend = (counted(function, target)[0] for function in (create_block_mask, flex_attention))
    table = target.learnable(2, 65)
    for n, size in (
        ((1024, 300), (2048, 700), (3000, 450)) if target.device == "cuda" else ((256, 90), (300, 200), (520, 130))
    ):
        doc = target.tensor(torch.arange(n) // size)
        mask_mod = lambda b, h, q, kv, doc=doc: (doc[q] == doc[kv]) & (q >= kv)
        mask, truth = build(mask_mod, None, None, n, n, target.device), {"block_mask": None, "mask_mod": mask_mod}
        assert torch.equal(mask._states, target.mask(mask_mod, n)._states)
        keywords = {"block_mask": mask, "learnable": [table], "attention": attend, "truth": truth}
        check(target.qkv(1, 2, n), mods.relative_bias(table), **keywords)


def test_compiled_builders_with_new_batches_heads_and_offsets(target):
    build, build_packed = (counted(function, target)[0] for function in (create_block_mask, create_varlen_block_mask))
    mask_mod = lambda b, h, q, kv: q + 70 * h >= kv + 90 * b
    attend = counted(flex_attention_varlen, target)[0]
    for heads, lengths in ((2, [200, 90]), (3, [130, 0, 260]), (4, [9, 300, 140, 70])):
        shape = (len(lengths), heads, sum(lengths), sum(lengths) + 140)
        want = create_block_mask(mask_mod, *shape, target.device)
        assert torch.equal(build(mask_mod, *shape, target.device)._states, want._states)
        batch = make_batch(target, lengths, heads=(heads, heads))
        mask = build_packed(mask_mod, *batch.cumulative, sum(lengths), sum(lengths), heads)
        assert torch.equal(mask._states, batch.mask(mask_mod, heads)._states)
        check_packed(batch, block_mask=mask, attention=attend, truth={"block_mask": None, "mask_mod": mask_mod})


def test_slicing_inside(target):
    whole, position = target.mask(causal, 384), target.tensor([200])

    def decode(q, k, v):
        part = whole[:, :, position // 128]
        part.mask_mod, part.seq_lengths = (lambda b, h, q, kv: q + position[0] >= kv), (1, 384)
        return flex_attention(q, k, v, block_mask=part)

    q, k, v = target.qkv(1, 2, 1, 384)
    want = reference.flex_attention(q, k[:, :, :201], v[:, :, :201])
    assert_near(counted(decode, target)[0](q, k, v), want, TOLERANCE[q.dtype], 0, "out")


ASSIGNMENTS = {
    "mask_mod": lambda target: lambda b, h, q, kv: q - kv < 3,
    "seq_lengths": lambda target: (20, 20),
    "kv_num_blocks": lambda target: target.tensor([[[1, 0, 0, 1]]], torch.int32),
    "full_kv_num_blocks": lambda target: target.tensor([[[0, 0, 1, 0]]], torch.int32),
}


@pytest.mark.parametrize("field", ASSIGNMENTS)
def test_assigning_to_a_mask_inside(target, field):
    value, qkv = ASSIGNMENTS[field](target), target.qkv(1, 1, 20 if field == "seq_lengths" else 64)

    def assign_and_attend(mask, attention=flex_attention):
        setattr(mask, field, value)
        return attention(*qkv, block_mask=mask)

    ours, theirs = (target.mask(causal, 64, BLOCK_SIZE=16) for _ in range(2))
    want = assign_and_attend(theirs, reference.flex_attention)
    assert_near(counted(assign_and_attend, target)[0](ours), want, TOLERANCE[qkv[0].dtype], 0, "out")
    assert_near(flex_attention(*qkv, block_mask=ours), want, TOLERANCE[qkv[0].dtype], 0, "out afterwards")


@pytest.mark.parametrize("inside", [False, True])
def test_dynamic_shapes_compile_once(target, inside):
    table = target.learnable(4, 1000)
    score_mod = relative(table)
    attention, counter = counted(flex_attention, target, dynamic=True)
    for batch, q_len, kv_len in [(7, 270, 520), (5, 300, 410), (6, 513, 700)]:
        mask = (
            {"mask_mod": causal}
            if inside
            else {"block_mask": target.mask(listed_causal, q_len, kv_len, align="bottom_right")}
        )
        qkv = target.qkv(batch, 4, q_len, kv_len, kv_heads=2)
        check(qkv, score_mod, **mask, align="bottom_right", enable_gqa=True, learnable=[table], attention=attention)
    assert counter.frame_count == 1


def test_changing_numbers_compile_twice_at_most(target):
    def attention(q, k, v, last, gain, scale):
        return flex_attention(q, k, v, lambda s, *_: s * gain, scale=scale, mask_mod=lambda b, h, q, kv: kv <= last + 1)

    (compiled, counter), (q, k, v) = counted(attention, target), target.qkv()
    for last, gain, scale in [(5, 0.5, 0.3), (6, 0.7, 0.2), (7, 1.5, 0.1), (8, 1.1, 0.4)]:
        want = reference.flex_attention(q, k[:, :, : last + 2], v[:, :, : last + 2], scale=gain * scale)
        assert_near(compiled(q, k, v, last, gain, scale), want, TOLERANCE[q.dtype], 0, "out")
    assert counter.frame_count <= 2


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("kind", "forwards"), [("plain", 2), ("reentrant", 2), ("saving", 1), ("recomputing", 2)])
def test_checkpointing(target, monkeypatch, compiled, kind, forwards):
    table, mask, calls = target.learnable(2, 140), target.mask(causal, 70), []
    for name in ("forward", "output"):
        run = getattr(execution, name)
        monkeypatch.setattr(execution, name, lambda *call, run=run: calls.append(None) or run(*call))

    def policy(context, op, *args, **kwargs):
        saves = kind == "saving" and op is torch.ops.flexattn.attention.default
        return CheckpointPolicy.MUST_SAVE if saves else CheckpointPolicy.PREFER_RECOMPUTE

    options = {"use_reentrant": kind == "reentrant"}
    if kind in ("saving", "recomputing"):
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)

    def layer(q, k, v, table, attention=flex_attention):
        return attention(q * 2, k, v, relative(table * 3), mask).sin()

    model = lambda *inputs: checkpoint(layer, *inputs, **options)
    inputs = [*target.qkv(), table]
    (counted(model, target)[0] if compiled else model)(*inputs).sum().backward()
    if not (compiled and os.environ["FLEXATTN_BACKEND"] == "TRITON"):  # there the kernels are in Inductor's own code
        assert len(calls) == forwards
    for tensor, exact in zip(
        inputs, torch.autograd.grad(layer(*inputs, reference.flex_attention).sum(), inputs), strict=True
    ):
        assert_near(tensor.grad, exact, 3 * TOLERANCE[target.dtype], 0, "gradient")


def test_autocast_and_inference_mode(target):
    qkv, table = target.qkv(dtype=torch.float32), target.learnable(2, 140)
    attention, _ = counted(flex_attention, target)
    want = reference.flex_attention(*(tensor.bfloat16() for tensor in qkv), relative(table), mask_mod=causal)
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode(), torch.autocast(target.device, torch.bfloat16):
            out = attention(*qkv, relative(table), mask_mod=causal)
        assert out.dtype == torch.bfloat16
        assert_near(out, want, TOLERANCE[torch.bfloat16], 0, "out")


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 1000))

    def forward(self, q, k, v, mask=None):
        mod = lambda s, b, h, q, kv: torch.where(q - kv < 90, s + self.table[h, q - kv], -torch.inf)
        return flex_attention(q, k, v, mod, mask, mask_mod=causal if mask is None else None)


def reloaded(exported):
    file = io.BytesIO()
    torch.export.save(exported, file)
    file.seek(0)
    return torch.export.load(file).module()


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_length(target, strict):
    layer, length = Layer().to(target.device), {2: torch.export.Dim("length", min=130, max=900)}
    inputs = tuple(tensor.detach() for tensor in target.qkv(2, 2, 300))
    exported = torch.export.export(layer, inputs, dynamic_shapes=(length,) * 3, strict=strict)
    qkv = target.qkv(2, 2, 450)
    for program in (exported, exported.run_decompositions()):
        torch.testing.assert_close(reloaded(program)(*qkv), layer(*qkv), atol=0, rtol=0)


def test_export_with_a_mask_as_input(target):
    def mask(size):
        document = target.tensor(torch.arange(200) // size)
        return target.mask(lambda b, h, q, kv: document[q] == document[kv], 200)

    layer, qkv = Layer().to(target.device), [tensor.detach() for tensor in target.qkv(1, 2, 200)]
    module = reloaded(torch.export.export(layer, (*qkv, mask(128))))
    torch.testing.assert_close(module(*qkv, mask(30)), layer(*qkv, mask(30)), atol=0, rtol=0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.hopper])])
def test_inductor_runs_an_operators_plan_without_the_dispatcher(device):
    attention = torch.compile(flex_attention, fullgraph=True)
    _, sources = run_and_get_code(lambda: check(on(device).qkv(1, 2, 150), mask_mod=causal, attention=attention))
    for name in ("run_attention", "run_attention_backward"):
        assert any(f"= flexattn_{name}(" in source for source in sources)
    qkv, layer = on(device).qkv(1, 2, 150), functools.partial(flex_attention, mask_mod=causal)
    with torch.no_grad():
        out, (source,) = run_and_get_code(torch.compile(lambda: layer(*qkv), fullgraph=True))
        assert "= flexattn_run_attention_for_output(" in source and torch.equal(out, layer(*qkv, return_lse=True)[0])


@pytest.mark.gpu
def test_layers_with_two_masks_that_the_graph_builds(name):
    """The second mask's states could take the memory of the first's, whose work lists the layers share."""
    target = on("cuda")

    def layers(q, k, v, attend=flex_attention):
        for ids in (documents, documents.flip(0) // 2):
            mask = create_block_mask(lambda b, h, q, kv, ids=ids: ids[q] == ids[kv], None, None, 600, 600, q.device)
            for _ in range(2):
                q = q + attend(q, k, v, block_mask=mask)
        return q

    compiled = torch.compile(layers, fullgraph=True)
    for size in (130, 290):
        documents, qkv = target.tensor(torch.arange(600) // size), target.qkv(1, 2, 600)
        exact, grad = [tensor.detach().double().requires_grad_() for tensor in qkv], torch.randn_like(qkv[0])
        out, want = compiled(*qkv), layers(*exact, reference.flex_attention)
        gradients = zip(torch.autograd.grad(out, qkv, grad), torch.autograd.grad(want, exact, grad), strict=True)
        for name, (got, true) in zip(("out", "dq", "dk", "dv"), [(out, want), *gradients], strict=True):
            assert_near(got, true, 4 * TOLERANCE[out.dtype], 0, name)  # each of four layers adds its error


@pytest.mark.gpu
def test_inductor_emits_and_runs_the_portable_templates():
    gpu = on("cuda")
    table, attention = gpu.learnable(2, 300), torch.compile(flex_attention, fullgraph=True)
    run = functools.partial(check, gpu.qkv(1, 2, 150), relative(table), learnable=[table], attention=attention)
    _, sources = run_and_get_code(lambda: run(mask_mod=causal, kernel_options={"BACKEND": "TRITON"}))
    for name in ("attention_forward", "attention_backward_dq", "attention_backward_dkdv", "capture_gradients"):
        assert any(f"def {name}(" in source for source in sources)
    assert not any("= torch.ops.flexattn." in source for source in sources)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["TRITON", "AUTO"])
def test_cuda_graphs_through_torch_compile(name):
    gpu, skips = on("cuda"), torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    table, attention = gpu.learnable(2, 600), torch.compile(flex_attention, fullgraph=True, mode="reduce-overhead")
    score_mod = relative(table)
    for size in (40, 130, 77, 260):
        torch.compiler.cudagraph_mark_step_begin()
        document = gpu.tensor(torch.arange(300) // size)
        mask = gpu.mask(lambda b, h, q, kv, document=document: document[q] == document[kv], 300)
        check(
            gpu.qkv(1, 2, 300),
            score_mod,
            mask,
            learnable=[table],
            attention=attention,
            kernel_options={"BACKEND": name},
        )
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
