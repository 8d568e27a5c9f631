"""Packed batches, on every backend."""

import itertools
import random

import pytest
import torch

import flexattn
from flexattn import AuxRequest, create_varlen_block_mask, flex_attention, flex_attention_varlen, reference
from tests.conftest import BACKENDS
from tests.judge import TOLERANCE, Backend, assert_near, causal, check, on
from tests.packed import check_packed, cumulative, make_batch

ALIGNMENTS = ["top_left", "bottom_right"]
WIDE = pytest.param(Backend("HOPPER", "cuda", torch.float16), id="wide", marks=[pytest.mark.gpu, pytest.mark.hopper])


@pytest.fixture(params=[*BACKENDS, WIDE])
def backend(request, monkeypatch):
    """These sequences are short, so HOPPER has to be told to take its wide tiles too."""
    monkeypatch.setenv("FLEXATTN_BACKEND", request.param.name)
    if request.param is WIDE.values[0]:
        monkeypatch.setattr("flexattn.templates.hopper.tiles._SHORT_SEQUENCE", 0)
    return request.param


def band(b, h, q, kv):
    return (q - kv).abs() <= 20 * (b + h)


def random_lengths(generator):
    tile = generator.choice([64, 128])
    return generator.sample([0, 1, tile - 1, tile + 1, generator.choice([tile, generator.randint(2, 300)])], 5)


def packed_bias(batch, table, gain):
    """Learnable, and indexed by the packed position of the key and by the sequence."""
    starts = batch.offsets.get("cu_seqlens_k_padded", batch.cumulative[1])
    return lambda s, b, h, q, kv: s * gain[b] + table[starts[b] + kv, h] + 0.01 * (kv - q)


@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize("align", ALIGNMENTS)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("mask", ["none", "mask_mod", "block_mask"])
@pytest.mark.parametrize("biased", [False, True])
def test_each_sequence_is_as_if_alone(backend, biased, mask, padded, align, kv_heads):
    generator = random.Random(f"{biased} {mask} {padded} {align} {kv_heads}")
    padding = [generator.choice([0, 1, 30, 70]) for _ in range(5)] if padded else None
    lengths = random_lengths(generator), random_lengths(generator)
    batch = make_batch(backend, *lengths, padding, tail=generator.randint(0, 40), heads=(2, kv_heads))
    keywords = {"mask_mod": causal, "align": align} if mask == "mask_mod" else {"align": align}
    if mask == "block_mask":
        truth = {"block_mask": None, "mask_mod": band, "align": align}
        keywords = {"block_mask": batch.mask(band, 2, align=align), "truth": truth}
    if biased:
        keywords["learnable"] = backend.learnable(len(batch.qkv[1]), 2), backend.learnable(5)
        keywords["score_mod"] = packed_bias(batch, *keywords["learnable"])
    check_packed(batch, enable_gqa=True, **keywords)


@pytest.mark.parametrize("dims", [(128, 128), (80, 40), (64, 96)])
def test_head_dims(backend, dims):
    dtype = torch.bfloat16 if backend.device == "cuda" else None
    batch = make_batch(backend, [300, 0, 129], [257, 64, 130], [3, 0, 9], heads=(2, 1), dims=dims, dtype=dtype)
    check_packed(batch, mask_mod=causal, align="bottom_right", enable_gqa=True)


@pytest.mark.parametrize("size", [48, 64, (256, 128)], ids=str)
def test_block_sizes(backend, size):
    batch = make_batch(backend, [130, 0, 300], [200, 7, 290])
    check_packed(batch, block_mask=batch.mask(band, 2, BLOCK_SIZE=size), truth={"block_mask": None, "mask_mod": band})


def test_mask_for_any_heads_whose_mod_reads_them(backend):
    batch = make_batch(backend, [130, 200], padding=[5, 0])
    check_packed(batch, block_mask=batch.mask(band), truth={"block_mask": None, "mask_mod": band})


@pytest.mark.parametrize("align", ALIGNMENTS)
def test_each_sequence_has_the_blocks_of_a_dense_mask(backend, align):
    q_lengths, kv_lengths = [70, 0, 33, 128], [100, 9, 0, 64]
    mask = make_batch(backend, q_lengths, kv_lengths).mask(band, 2, BLOCK_SIZE=32, align=align)
    hidden = []
    for b, lengths in enumerate(zip(q_lengths, kv_lengths, strict=True)):
        own = lambda _, h, q, kv, b=b: band(b, h, q, kv)
        alone = flexattn.create_block_mask(own, 1, 2, *lengths, backend.device, 32, align=align)
        assert mask[b].seq_lengths == lengths
        assert all(map(torch.equal, mask[b].as_tuple()[2:6], alone.as_tuple()[2:6]))
        hidden += (alone.to_dense() == 0).flatten().tolist()
    assert 0 < mask.sparsity() == pytest.approx(100 * sum(hidden) / len(hidden))
    assert "sequences=4" in repr(mask)


def test_hidden_blocks_are_skipped_in_both_directions(backend):
    """They hold NaN, which a product would spread even from a weight of 0."""
    batch, early = make_batch(backend, [70, 300], [50, 256]), lambda b, h, q, kv: (kv < 128) & (q < 128)
    want, _ = check_packed(batch, mask_mod=early)
    q, k, v = (tensor.detach().clone() for tensor in batch.qkv)
    k[50 + 128 :] = v[50 + 128 :] = torch.nan
    out = flex_attention_varlen(*(x.requires_grad_() for x in (q, k, v)), **batch.offsets, mask_mod=early)
    grad = torch.ones_like(out)
    grad[70 + 128 :] = torch.nan
    assert torch.equal(out, want)
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(out, (q, k, v), grad))


def test_nan_in_one_sequence_stays_there(backend):
    batch = make_batch(backend, [70, 30, 100])

    def results():
        out = flex_attention_varlen(*batch.qkv, **batch.offsets)
        return [torch.cat([x[:70], x[100:]]) for x in (out, *torch.autograd.grad(out, batch.qkv, out))]

    clean = results()
    for tensor in batch.qkv:
        tensor.detach()[70:100] = torch.nan
    torch.testing.assert_close(results(), clean, atol=0, rtol=0)


def test_tokens_after_the_last_sequence(backend):
    out, gradients = check_packed(make_batch(backend, [144, 288, 512], tail=2, heads=(1, 1)), mask_mod=causal)
    assert len(out) == 946 and not any(tensor[944:].any() for tensor in (out, *gradients))


def test_sequences_with_no_queries(backend):
    batch = make_batch(backend, [0, 120, 84, 0], [253, 175, 84, 307], heads=(4, 1))
    _, (_, dk, dv) = check_packed(batch, enable_gqa=True)
    assert not any(gradient[:253].any() or gradient[512:].any() for gradient in (dk, dv))


@pytest.mark.parametrize("align", ALIGNMENTS)
def test_causal_with_unequal_lengths(backend, align):
    out, (dq, _, _) = check_packed(make_batch(backend, [200, 60], [60, 200]), mask_mod=causal, align=align)
    empty = 140 if align == "bottom_right" else 0
    assert not out[:empty].any() and out[empty:].flatten(1).any(1).all() and dq[141:200].flatten(1).any(1).all()


@pytest.mark.parametrize("align", ALIGNMENTS)
def test_each_sequence_has_its_own_bounds(backend, align):
    """The mod reads packed tensors on both sides, and undoes the shift to find its row."""
    batch = make_batch(backend, [3, 390, 1, 20], [400, 2, 150, 20])
    (cu_q, cu_k), of_queries, of_keys = batch.cumulative, backend.learnable(414), backend.learnable(572)
    shift = (cu_k.diff() - cu_q.diff()) * (align == "bottom_right")
    score_mod = lambda s, b, h, q, kv: s * of_queries[cu_q[b] + q - shift[b]] + of_keys[cu_k[b] + kv]
    check_packed(batch, score_mod=score_mod, align=align, learnable=[of_queries, of_keys])


def test_views_of_one_projection_and_offsets_of_any_kind(backend):
    batch = make_batch(backend, [5, 70, 130])
    batch.qkv = torch.stack(batch.qkv, 1).unbind(1)
    batch.real[0][:5] = batch.real[1][:5] = False  # the first offset need not be 0
    strided = backend.tensor([5, -1, 75, -1, 205], torch.int64)[::2]
    batch.offsets = {"cu_seqlens_q": strided, "cu_seqlens_k": strided}
    out, _ = check_packed(batch, mask_mod=causal)
    assert out.is_contiguous()


def test_padding_on_one_side_and_a_mask_that_does_not_count_it(backend):
    batch, padded = make_batch(backend, [70, 130]), make_batch(backend, [70, 130], padding=[58, 6])
    mask = batch.mask(causal)
    batch.qkv[1:], batch.real[1] = padded.qkv[1:], padded.real[1]
    batch.offsets["cu_seqlens_k_padded"] = padded.offsets["cu_seqlens_k_padded"]
    check_packed(batch, block_mask=mask)


@pytest.mark.parametrize(
    ("q_lengths", "kv_lengths", "tail"), [([], [], 5), ([0], [0], 0), ([4], [0], 0), ([0], [4], 0)]
)
def test_nothing_to_attend_to(backend, q_lengths, kv_lengths, tail):
    batch = make_batch(backend, q_lengths, kv_lengths, tail=tail)
    out, lse = flex_attention_varlen(*batch.qkv, **batch.offsets, block_mask=batch.mask(causal), return_lse=True)
    assert out.shape == batch.qkv[0].shape and (lse == -torch.inf).all()
    assert not any(tensor.any() for tensor in (out, *torch.autograd.grad(out.sum(), batch.qkv)))


def test_wrong_hints_change_nothing(backend):
    batch = make_batch(backend, [200, 30])
    want = flex_attention_varlen(*batch.qkv, *batch.cumulative)
    for hints in itertools.product([0, 10**6], [1, torch.tensor(3)]):
        assert torch.equal(flex_attention_varlen(*batch.qkv, *batch.cumulative, *hints), want)


def test_max_scores(backend):
    batch = make_batch(backend, [70, 3], padding=[2, 1])
    _, aux = flex_attention_varlen(*batch.qkv, **batch.offsets, return_aux=AuxRequest(max_scores=True), scale=0.5)
    q, k = (tensor[72:75].double().transpose(0, 1) for tensor in batch.qkv[:2])
    assert aux.lse is None and (aux.max_scores[:, ~batch.real[0]] == -torch.inf).all()
    assert_near(aux.max_scores[:, 72:75], 0.5 * (q @ k.mT).amax(-1), 1e-5, 0, "max_scores")


def test_mask_keeps_its_own_offsets_and_can_be_made_in_inference_mode():
    batch = make_batch(on("cpu"), [70, 130])
    offsets = batch.cumulative[0].clone()
    with torch.inference_mode():
        mask = create_varlen_block_mask(causal, offsets, offsets, 200, 200)
    offsets[1] = 5
    check_packed(batch, block_mask=mask, truth={"block_mask": None, "mask_mod": causal})
    check(on("cpu").qkv(1, 2, 130), block_mask=mask[-1], truth={"block_mask": None, "mask_mod": causal})


def test_offsets_changed_before_the_backward_are_noticed():
    batch = make_batch(on("cpu"), [70, 130])
    out = flex_attention_varlen(*batch.qkv, **batch.offsets)
    batch.cumulative[0][1] = 5
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_explain():
    batch = make_batch(on("cpu"), [7, 13])
    for explanation in (
        flexattn.explain(*batch.qkv, *batch.cumulative, 13, 13, mask_mod=causal),
        flexattn.explain(*batch.qkv, **batch.offsets, mask_mod=causal),
    ):
        assert explanation.backend == "TORCH" and "def mask_mod" in explanation.source


def nested(batch, gaps):
    """(batch, heads, jagged length, head dim), made as a model makes them."""
    sides = ["cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_k"]
    starts = [batch.offsets[f"{side}_padded" if gaps else side].long() for side in sides]
    lengths = [batch.offsets[side].diff() if gaps else None for side in sides]
    tensors = map(torch.nested.nested_tensor_from_jagged, batch.qkv, starts, lengths)
    return [tensor.transpose(1, 2) for tensor in tensors]


@pytest.mark.parametrize("gaps", [False, True])
def test_jagged_tensors(backend, gaps):
    batch = make_batch(backend, [70, 1, 130], [129, 64, 3], [2, 0, 9] if gaps else None, heads=(2, 1))

    def attention(*_, return_lse, **keywords):
        query, key, value = nested(batch, gaps)
        keywords = {name: item for name, item in keywords.items() if name not in batch.offsets}
        out, lse = flex_attention(query, key, value, return_lse=True, **keywords)
        assert out.shape == query.shape and lse.shape == query.shape[:3]
        return out.transpose(1, 2).values(), lse.values()

    check_packed(batch, attention=attention, block_mask=batch.mask(causal, align="bottom_right"), enable_gqa=True)


def test_jagged_tensors_made_from_lists(backend):
    parts = [[x[0].transpose(0, 1).detach() for x in backend.qkv(1, 2, length)] for length in (70, 5)]
    q, k, v = (torch.nested.nested_tensor(list(x), layout=torch.jagged) for x in zip(*parts, strict=True))
    out = flex_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask_mod=causal).transpose(1, 2)
    assert out.flatten(-2).shape == (*q.shape[:2], 32) and out.to_padded_tensor(0).shape == (2, 70, 2, 16)
    for got, alone in zip(out.unbind(), parts, strict=True):
        want = reference.flex_attention(*(x.transpose(0, 1)[None] for x in alone), mask_mod=causal)
        assert_near(got, want[0].transpose(0, 1), TOLERANCE[got.dtype], 0, "out")


BAD_OFFSETS = {
    "falls from 150 to 70 at sequence 2": ([0, 50, 150, 70], None),
    "runs from 0 to 2000000000, but must lie within the 200 tokens": ([0, 50, 150, 2_000_000_000], None),
    "runs from -2000000000 to 200": ([-2_000_000_000, 50, 150, 200], None),
    "gives sequence 1 100 tokens, but cu_seqlens_._padded leaves room for 10": ([0, 50, 150, 160], [0, 50, 60, 200]),
    "_padded falls from 900 to 100": ([0, 50, 60, 70], [0, 50, 900, 100]),
}


def with_bad_offsets(backend, side, message):
    """The tensors lie in the middle of NaN, which no result may show."""
    store = torch.full((3, 600, 2, 16), torch.nan, device=backend.device, dtype=backend.dtype)
    store[:, 200:400].normal_()
    offsets = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], cumulative(backend, [50, 100, 50]))
    for name, values in zip((side, f"{side}_padded"), BAD_OFFSETS[message], strict=True):
        offsets[name] = values and backend.tensor(values, torch.int32)
    return [tensor.requires_grad_() for tensor in store[:, 200:400]], offsets


@pytest.mark.parametrize("message", BAD_OFFSETS, ids=range(5))
@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets_raise_in_the_debug_mode(backend, monkeypatch, side, message):
    """`test_wrong_values` has what the kernels do by default."""
    qkv, offsets = with_bad_offsets(backend, side, message)
    monkeypatch.setenv("FLEXATTN_DEBUG", str(int(backend.name != "TORCH")))
    for masking in ({}, {"mask_mod": causal}):
        with pytest.raises(ValueError, match=f"{side}.*{message}"):
            flex_attention_varlen(*qkv, **offsets, **masking)


@pytest.mark.parametrize("backend", BACKENDS[1:2], indirect=True)
@pytest.mark.parametrize("message", BAD_OFFSETS, ids=range(5))
@pytest.mark.parametrize("side", ["cu_seqlens_q", "cu_seqlens_k"])
def test_without_assertions_bad_offsets_stay_inside_the_tensors(backend, monkeypatch, side, message):
    """Inductor can be told to leave assertions out."""
    monkeypatch.setattr("flexattn.runtime.launcher._ASSERTING", {})
    qkv, offsets = with_bad_offsets(backend, side, message)
    out = flex_attention_varlen(*qkv, **offsets, mask_mod=causal)
    assert all(tensor.isfinite().all() for tensor in (out, *torch.autograd.grad(out.sum(), qkv)))
    first = reference.flex_attention(*(x[:50].transpose(0, 1)[None] for x in qkv), mask_mod=causal)
    assert_near(out[:50], first[0].transpose(0, 1), TOLERANCE[out.dtype], 0, "the sequence before the fault")


def test_mask_for_other_offsets_raises_in_the_debug_mode(backend, monkeypatch):
    stale, batch = make_batch(backend, [260, 30, 140]).mask(causal), make_batch(backend, [20, 270, 140])
    monkeypatch.setenv("FLEXATTN_DEBUG", str(int(backend.name != "TORCH")))
    with pytest.raises(ValueError, match=r"lengths \(260, 260\) in sequence 0, which now has \(20, 20\)"):
        flex_attention_varlen(*batch.qkv, **batch.offsets, block_mask=stale)


@pytest.mark.parametrize("backend", BACKENDS[1:3], indirect=True)
def test_table_of_more_sequences_than_one_chunk(backend):
    from flexattn.runtime import plans
    from flexattn.runtime.environment import environment_of
    from flexattn.sparsity.offsets import Offsets
    from flexattn.templates import packing

    lengths = torch.randint(0, 200, (600,))
    cu, starts = cumulative(backend, lengths.tolist()), cumulative(backend, (lengths + 3).tolist())

    def planner(steps, settings, environment, offsets):
        return packing.lay_out(steps, packing.sides_of(offsets, (10**6, 10**6)), 600, None, (64, 64), key_rows=False)

    table, _ = plans.run(planner, None, environment_of(cu.device), (Offsets(cu, cu, None, starts),))
    tiles = cumulative(backend, ((lengths + 63) // 64).tolist())
    assert [table[field].tolist() for field in (0, 2, 6)] == [cu.tolist(), starts.tolist(), tiles.tolist()]
