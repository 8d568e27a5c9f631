"""Packed batches for tests, and their judge."""

import dataclasses
import itertools

import torch

import flexattn
from flexattn import reference
from tests.judge import ONLY_HOW, TOLERANCE, assert_gradients, assert_near


@dataclasses.dataclass
class Batch:
    qkv: list
    offsets: dict
    real: list  # for the queries and for the keys: a bool for each row

    @property
    def cumulative(self):
        return self.offsets["cu_seqlens_q"], self.offsets["cu_seqlens_k"]

    def mask(self, mask_mod, heads=None, **options):
        totals = len(self.qkv[0]), len(self.qkv[1])
        return flexattn.create_varlen_block_mask(mask_mod, *self.cumulative, *totals, heads, **options)


def cumulative(backend, lengths, first=0):
    return backend.tensor(list(itertools.accumulate(lengths, initial=first)), torch.int32)


def make_batch(backend, q_lengths, kv_lengths=None, padding=None, tail=0, heads=(2, 2), dims=(16, 16), dtype=None):
    """Each sequence is followed by its `padding`, and the last by `tail` more rows. All those hold NaN."""
    offsets, real = {}, []
    for name, lengths in (("cu_seqlens_q", q_lengths), ("cu_seqlens_k", kv_lengths or q_lengths)):
        gaps = padding or [0] * len(lengths)
        offsets[name] = cumulative(backend, lengths)
        if padding:
            offsets[f"{name}_padded"] = cumulative(backend, map(sum, zip(lengths, gaps, strict=True)))
        rows = [[True] * length + [False] * gap for length, gap in zip(lengths, gaps, strict=True)]
        real.append(backend.tensor([*itertools.chain(*rows), *[False] * tail], torch.bool))
    shapes = ((real[0], heads[0], dims[0]), (real[1], heads[1], dims[0]), (real[1], heads[1], dims[1]))
    qkv = [torch.randn(len(rows), *shape).to(rows.device, dtype or backend.dtype) for rows, *shape in shapes]
    qkv = [x.where(shape[0][:, None, None], torch.nan).requires_grad_() for x, shape in zip(qkv, shapes, strict=True)]
    return Batch(qkv, offsets, real)


def spoil_free_memory(like):
    """The next allocations of these sizes will most likely hold NaN."""
    spoiled = [torch.full_like(x, torch.nan, dtype=dtype) for x in like * 2 for dtype in (x.dtype, torch.float32)]
    del spoiled


def check_packed(batch, learnable=(), attention=flexattn.flex_attention_varlen, truth=None, **keywords):
    """Compare out, lse and every gradient with those of each sequence run alone, in float64."""
    spoil_free_memory(batch.qkv)
    out, lse = attention(*batch.qkv, **batch.offsets, **keywords, return_lse=True)
    grads = [torch.randn(result.shape).to(result) for result in (out, lse)]
    spoiled = grads[0].where(batch.real[0][:, None, None], torch.nan), grads[1].where(batch.real[0], torch.nan)
    spoil_free_memory(batch.qkv)
    got = torch.autograd.grad((out, lse), [*batch.qkv, *learnable], spoiled)
    keywords = {name: value for name, value in keywords.items() if name not in ONLY_HOW}
    judge_packed(batch, (out, lse, *got), grads, learnable, keywords | (truth or {}))
    return out, got


def judge_packed(batch, results, grads, learnable, keywords):
    (out, lse, *got), inputs = results, [tensor.detach().double().requires_grad_() for tensor in batch.qkv]
    want_out, want_lse = reference.flex_attention_varlen(*inputs, **batch.offsets, **keywords, return_lse=True)
    empty, tolerance = want_lse == -torch.inf, TOLERANCE[out.dtype]
    assert torch.equal(lse == -torch.inf, empty), "other rows are empty"
    assert not out[empty.T].any() and not got[0][empty.T].any(), "an empty row is not 0"
    assert not got[1][~batch.real[1]].any() and not got[2][~batch.real[1]].any(), "padding has a gradient"
    assert_near(out, want_out, tolerance, 0, "out")
    assert_near(lse[~empty], want_lse[~empty], tolerance, 1, "lse")
    assert_gradients(got, (want_out, want_lse), [*inputs, *learnable], grads, tolerance)
