"""A few small shapes whose every tile overhangs, for `compute-sanitizer`.

Most are also given wrong values. The assertions that would end the process are turned off, since a kernel must stay
inside its tensors until one has tripped. Name groups as arguments to run only those, such as `dense packed`.
"""

import itertools
import sys
from unittest import mock

import torch

from flexattn import (
    BlockMask,
    create_block_mask,
    create_varlen_block_mask,
    flex_attention,
    flex_attention_paged,
    flex_attention_varlen,
    torch_private,
)
from flexattn.compiler import bounds
from flexattn.runtime import launcher, script

#: Of a cache of 5 pages, and of 19 packed queries
PAGES = [4, -1, 5, 2**31 - 1, -(2**31), 0, 3]
RIGHT_OFFSETS, WRONG_OFFSETS = [0, 0, 1, 19], [9, 2**31 - 1, -(2**31), 700]


def run(label, attention, q_shape, kv_shape, backend, dims=(80, 40), **keywords):
    shapes = ((*q_shape, dims[0]), (*kv_shape, dims[0]), (*kv_shape, dims[1]))
    q, k, v = (torch.randn(shape).to("cuda", torch.bfloat16).requires_grad_() for shape in shapes)
    table = torch.randn(2, 50).cuda().requires_grad_()
    score_mod = lambda s, b, h, q, kv: s * table[h, kv] + table[h, q - kv]  # mostly out of range
    out = attention(
        q, k, v, enable_gqa=True, kernel_options={"BACKEND": backend}, **{"score_mod": score_mod} | keywords
    )
    out.sum().backward()
    assert all(tensor.grad.isfinite().all() for tensor in (q, k, v, table) if tensor.grad is not None)
    print(backend, label)


def dense(backend):
    for (q_len, kv_len), size in itertools.product(((1, 129), (131, 67), (250, 257)), (48, 128)):
        flags = (torch.rand(kv_len) < 0.7).cuda()
        mask_mod = lambda b, h, q, kv, flags=flags: flags[kv] & (q >= kv)
        mask = create_block_mask(mask_mod, None, None, q_len, kv_len, BLOCK_SIZE=size, align="bottom_right")
        run((q_len, kv_len, size), flex_attention, (2, 2, q_len), (2, 1, kv_len), backend, block_mask=mask)


def windows(backend):
    offsets = torch.tensor([90, 2**31 - 1, -(2**31), 100], dtype=torch.int32).cuda()
    for first, last in ((-70, 0), (100, 2**30), (-500, -200), (5, 3)):
        masking = {"mask_mod": lambda b, h, q, kv, a=first, z=last: (kv - q >= a) & (kv - q <= z)}
        run((first, last), flex_attention, (2, 2, 250), (2, 1, 131), backend, **masking, align="bottom_right")
        given = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets.abs().flip(0)}
        run((first, last), flex_attention_varlen, (131, 2), (129, 1), backend, **masking, **given)


def other_tiles(backend):
    """Those for wide heads, and the tall ones for long sequences of narrow heads."""
    causal = lambda b, h, q, kv: q >= kv
    run("wide", flex_attention, (2, 2, 131), (2, 1, 67), backend, (136, 200), mask_mod=causal)
    run("wide keys", flex_attention, (2, 2, 131), (2, 1, 67), backend, (136, 40), mask_mod=causal)
    run("tall", flex_attention, (1, 2, 8200), (1, 1, 131), backend, (40, 40), mask_mod=causal, score_mod=None)


def pair_biases(backend):
    """One that just covers the lengths, so that whole tiles are read unchecked, and one that ends too early."""
    for shape in ((2, 2, 250, 264), (2, 2, 200, 133)):
        bias = torch.randn(shape).cuda().requires_grad_()
        score_mod = lambda s, b, h, q, kv, bias=bias: s + bias[b, h, q, kv]
        run(shape, flex_attention, (2, 2, 250), (2, 1, 264), backend, score_mod=score_mod)
        assert bias.grad.isfinite().all()


def summed_biases(backend):
    """Over the batch, by groups of keys, for few elements and by query. Each table ends too early."""
    shared, grouped, small, gains = (
        torch.randn(x).cuda().requires_grad_() for x in ((60, 99), (3, 50, 9), (9,), (50,))
    )
    labels = torch.randint(-12, 12, (5, 70, 131)).cuda()
    bias = lambda b, q, kv: shared[q, kv] + grouped[b, q, kv // 12] + small[labels[b, q, kv]]
    score_mod = lambda s, b, h, q, kv: s * gains[q] + bias(b, q, kv)
    run("summed", flex_attention, (5, 2, 70), (5, 1, 131), backend, (24, 24), score_mod=score_mod)


def gathered_biases(backend):
    """Through a table of pairs, for one tile and for runs. The index ends too early, and points out of range."""
    index, table = torch.randint(-12, 12, (45, 60)).cuda(), torch.randn(9, 2).cuda().requires_grad_()
    keywords = {"score_mod": lambda s, b, h, q, kv: s + table[index[q, kv], h], "mask_mod": lambda b, h, q, kv: kv != b}
    for q_len, kv_len in ((49, 63), (70, 67)):
        run(("gathered", q_len), flex_attention, (7, 2, q_len), (7, 2, kv_len), backend, (24, 24), **keywords)


def packed(backend):
    """With few keys and with many, which get different tiles, and with offsets that are wrong in every way."""
    values = [[0, 0, 1, 131], [0, 70, 70, 129], [90, 2**31 - 1, -(2**31), 100], [-5, 131, 7, 10**6]]
    offsets = [torch.tensor(row, dtype=torch.int32).cuda() for row in values]
    mask_mod = lambda b, h, q, kv: q // 3 >= kv // 3  # for which each block is summarised
    names = ("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_q_padded", "cu_seqlens_k_padded")
    for total_k, chosen in itertools.product((129, 4000), ((0, 1), (1, 0), (2, 3), (3, 2), (0, 1, 2, 3), (3, 2, 1, 0))):
        given = {name: offsets[number] for name, number in zip(names, chosen, strict=False)}
        mask = create_varlen_block_mask(mask_mod, offsets[chosen[0]], offsets[1], 131, total_k)
        run((total_k, chosen), flex_attention_varlen, (131, 2), (total_k, 1), backend, block_mask=mask, **given)


def mapped(backend):
    block_map, sizes = (torch.rand(2, 2, 2, 4) < 0.8).cuda(), torch.tensor([0, 2**30, -7, 33]).cuda()
    mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes, seq_lengths=(70, 200))
    run("map", flex_attention, (2, 2, 70), (2, 1, 200), backend, block_mask=mask)


def few_queries(backend):
    """With offsets that are wrong too."""
    block_map, sizes = (torch.rand(2, 2, 1, 9) < 0.8).cuda(), torch.tensor([0, 2**30, -7, 33, 5, 5, 40, 1, 48]).cuda()
    mask = BlockMask.from_block_map(block_map, 48, kv_block_sizes=sizes, seq_lengths=(3, 401))
    run("decoding", flex_attention, (2, 2, 3), (2, 1, 401), backend, block_mask=mask)
    right, wrong = (torch.tensor(row).cuda() for row in (RIGHT_OFFSETS, WRONG_OFFSETS))
    mask = create_varlen_block_mask(lambda b, h, q, kv: q // 3 <= kv // 3, right, wrong, 19, 777)
    for q, k in ((right, wrong), (wrong, right), (wrong, wrong)):
        given = {"cu_seqlens_q": q, "cu_seqlens_k": k, "block_mask": mask}
        run("packed decoding", flex_attention_varlen, (19, 2), (777, 1), backend, **given)


def paged(backend):
    """Pages, lengths and offsets that are wrong in every way."""
    k, v, q = (torch.randn(shape).cuda().bfloat16() for shape in ((5, 16, 1, 80), (5, 16, 1, 40), (7, 2, 80)))
    table = torch.tensor(PAGES * 9, dtype=torch.int32).view(3, 21).cuda()
    keywords = {"enable_gqa": True, "sink": torch.zeros(2).cuda(), "kernel_options": {"BACKEND": backend}}
    for lengths, offsets in itertools.product(([336, 0, 17], [337, -5, 2**31 - 1]), ([0, 1, 1, 7], [5, 99, -3, 6])):
        lengths, offsets = (torch.tensor(row, dtype=torch.int32).cuda() for row in (lengths, offsets))
        assert flex_attention_paged(q, k, v, table, lengths, cu_seqlens_q=offsets, **keywords).isfinite().all()
    print(backend, "paged")


def other_pages(backend):
    """Tiles that start within pages, and the sums of `batch_invariant`, into an `out` that has no room to spare."""
    table = torch.tensor(PAGES * 90, dtype=torch.int32).view(3, 210).cuda()
    offsets, q = torch.tensor([0, 1, 1, 7]).cuda(), torch.randn(7, 2, 80).cuda().bfloat16()
    keywords = {"cu_seqlens_q": offsets, "enable_gqa": True, "kernel_options": {"BACKEND": backend}}
    for size, invariant in ((1, False), (136, False), (7, True)):
        k, v, out = (torch.randn(x).cuda().bfloat16() for x in ((5, size, 1, 80), (5, size, 1, 40), (7, 2, 40)))
        for lengths in ([210 * size, 0, 17], [210 * size + 1, -5, 2**31 - 1]):
            cache = (k, v, table, torch.tensor(lengths, dtype=torch.int32).cuda())
            assert flex_attention_paged(q, *cache, **keywords, batch_invariant=invariant, out=out).isfinite().all()
    print(backend, "other pages")


def two_stages(backend):
    """A step under `batch_invariant`, whose sequences take one stage or two."""
    table, q = torch.tensor(PAGES * 150, dtype=torch.int32).view(3, 350).cuda(), torch.randn(7, 6, 80).cuda().bfloat16()
    keywords = {"enable_gqa": True, "batch_invariant": True, "kernel_options": {"BACKEND": backend, "SPLIT_KV": 6}}
    narrow, stripes = torch.float8_e4m3fn, lambda b, h, q, kv: kv // 300 % 2 == h % 2
    for dtype, mask_mod in ((q.dtype, None), (narrow, None), (narrow, stripes), (q.dtype, stripes)):
        k, v = (torch.randn(5, 21, 1, dim).cuda().to(dtype) for dim in (80, 48))
        for lengths, offsets in itertools.product(
            ([7350, 0, 2100], [7351, -5, 2**31 - 1], [300, 1, 4100]), ([0, 1, 1, 7], [5, 99, -3, 6])
        ):
            lengths, offsets = (torch.tensor(row, dtype=torch.int32).cuda() for row in (lengths, offsets))
            out = flex_attention_paged(q, k, v, table, lengths, cu_seqlens_q=offsets, mask_mod=mask_mod, **keywords)
            assert out.isfinite().all()
    for dtype, rows in ((narrow, 1), (q.dtype, 1), (q.dtype, 7)):  # so many have one group of warps, or tall tiles
        many = q[:rows].transpose(0, 1).expand(210, -1, -1, -1), k.to(dtype), v.to(dtype), table.repeat(70, 1)
        assert flex_attention_paged(*many, lengths.repeat(70), mask_mod=stripes, **keywords).isfinite().all()
    keywords["kernel_options"] = {"BACKEND": backend}
    for rows, mode in ((1, True), (5, True), (1, False)):  # in several waves, and the first two in four groups
        many = q[:rows].transpose(0, 1).expand(72, -1, -1, -1), k.to(narrow), v.to(narrow), table.repeat(24, 1)
        keywords["batch_invariant"] = mode
        assert flex_attention_paged(*many, (2 * lengths).repeat(24), mask_mod=stripes, **keywords).isfinite().all()
    print(backend, "two stages")


def paged_prefill(backend):
    """The same in the forwards, with each way to load pages."""
    table = torch.tensor(PAGES * 9, dtype=torch.int32).view(3, 21).cuda()
    q, keywords = (
        torch.randn(140, 2, 80).cuda().bfloat16(),
        {"enable_gqa": True, "kernel_options": {"BACKEND": backend}},
    )
    for size, dtype, invariant in ((16, q.dtype, True), (7, q.dtype, False), (7, torch.float8_e4m3fn, False)):
        k, v = (torch.randn(5, size, 1, dim).cuda().to(dtype) for dim in (80, 40))
        for lengths, offsets in itertools.product(
            ([21 * size, 0, 17], [21 * size + 1, -5, 2**31 - 1]), ([0, 131, 132, 140], [5, 999, -3, 6])
        ):
            lengths, offsets = (torch.tensor(row, dtype=torch.int32).cuda() for row in (lengths, offsets))
            given = {"cu_seqlens_q": offsets, "batch_invariant": invariant}
            assert flex_attention_paged(q, k, v, table, lengths, **given, **keywords).isfinite().all()
    print(backend, "paged prefill")


def chosen(backend):
    """Lists, pages, lengths and offsets that are wrong in every way."""
    entries = torch.tensor([0, 66, 67, -1, -2, 2**31 - 1, -(2**31), 2**40, 5, 5, 13]).cuda()
    lists = lambda *shape: entries[torch.randint(len(entries), (*shape, 37))]
    for size in (1, 5):
        given = {"key_indices": lists(2, 1, 19), "key_block_size": size, "deterministic": size == 5}
        run(("chosen", size), flex_attention, (2, 2, 19), (2, 1, 67), backend, **given)
    right, wrong = (torch.tensor(row).cuda() for row in (RIGHT_OFFSETS, WRONG_OFFSETS))
    for q, k in ((right, wrong), (wrong, right), (wrong, wrong)):
        given = {"cu_seqlens_q": q, "cu_seqlens_k": k, "key_indices": lists(19, 1)}
        run("packed chosen", flex_attention_varlen, (19, 2), (67, 1), backend, **given)
    k, v, q = (torch.randn(shape).cuda().bfloat16() for shape in ((5, 7, 1, 80), (5, 7, 1, 40), (19, 2, 80)))
    table = torch.tensor(PAGES * 3, dtype=torch.int32).view(3, 7).cuda()
    keywords = {"key_indices": lists(19, 1), "enable_gqa": True, "kernel_options": {"BACKEND": backend}}
    for offsets in (right, wrong):
        lengths = torch.tensor([50, -5, 2**31 - 1], dtype=torch.int32).cuda()
        assert flex_attention_paged(q, k, v, table, lengths, cu_seqlens_q=offsets, **keywords).isfinite().all()


def chosen_backwards(backend):
    """The same for the other kinds: by spans, with inverted lists, and by slices."""
    entries = torch.tensor([0, 1, 2, 66, 67, -1, -2, 2**31 - 1, -(2**31), 2**40, 1]).cuda()
    right, wrong = (torch.tensor(row).cuda() for row in (RIGHT_OFFSETS, WRONG_OFFSETS))
    with mock.patch.multiple("flexattn.templates.chosen.differentiation", _SPAN_BYTES=4000, _FEWEST_SLOTS=30):
        for (size, dims), (q, k) in itertools.product(
            ((2, (80, 40)), (40, (80, 40)), (1, (336, 272))), ((right, wrong), (wrong, right), (right, right * 3))
        ):
            given = {"cu_seqlens_q": q, "cu_seqlens_k": k, "key_indices": entries[torch.randint(11, (19, 1, 137))]}
            run(("chosen", size), flex_attention_varlen, (19, 2), (67, 1), backend, dims, key_block_size=size, **given)


def wide_heads(backend):
    """The same, where HOPPER has a forward of its own."""
    right, wrong = (torch.tensor(row).cuda() for row in (RIGHT_OFFSETS, WRONG_OFFSETS))
    run("wide", flex_attention_varlen, (19, 2), (67, 1), backend, (264, 136), cu_seqlens_q=right, cu_seqlens_k=wrong)
    cache, q = (torch.randn(shape).cuda().bfloat16() for shape in ((5, 7, 1, 576), (19, 2, 576)))
    table, lengths = (torch.tensor(x, dtype=torch.int32).cuda() for x in ([PAGES * 9] * 3, [441, -5, 2**31 - 1]))
    entries = torch.tensor([0, 440, 441, -1, -2, 2**31 - 1, -(2**31), 2**40, 5]).cuda()
    for offsets, lists in itertools.product((right, wrong), (None, entries[torch.randint(9, (19, 1, 137))])):
        given = {"cu_seqlens_q": offsets, "key_indices": lists, "kernel_options": {"BACKEND": backend}}
        assert (
            flex_attention_paged(q, cache, cache[..., :512], table, lengths, enable_gqa=True, **given).isfinite().all()
        )


def regularised(backend):
    offsets, sink = torch.tensor([0, 70, 70, 129]).cuda(), torch.randn(2).cuda().requires_grad_()
    keywords = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "sink": sink, "dropout_p": 0.5, "deterministic": True}
    run("regularised", flex_attention_varlen, (131, 2), (129, 1), backend, **keywords)


def tangents(backend):
    """And second derivatives, with offsets that are wrong and blocks that the tiles straddle."""
    right, wrong = (torch.tensor(row).cuda() for row in (RIGHT_OFFSETS, WRONG_OFFSETS))
    mask = create_block_mask(lambda b, h, q, kv: q // 3 >= kv // 3, None, None, 131, 67, "cuda", 48)

    def penalised(attention):
        def call(*qkv, **keywords):
            first = torch.autograd.grad(attention(*qkv, **keywords).square().sum(), qkv, create_graph=True)
            return sum(gradient.float().sin().sum() for gradient in first)

        return call

    run("tangents", penalised(flex_attention), (2, 2, 131), (2, 1, 67), backend, block_mask=mask)
    run("unmasked tangents", penalised(flex_attention), (2, 2, 131), (2, 1, 67), backend)
    for q, k in ((right, wrong), (wrong, right)):
        given = {"cu_seqlens_q": q, "cu_seqlens_k": k}
        run("packed tangents", penalised(flex_attention_varlen), (19, 2), (67, 1), backend, **given)


if __name__ == "__main__":
    launcher._ASSERTING.clear()
    script.Script._with_one_scratch = lambda self, lines, last: lines  # so that each buffer has bounds of its own
    bounds.refuse_if_certain = torch_private.assert_on_device = lambda *_: None
    groups = (dense, windows, other_tiles, pair_biases, summed_biases, gathered_biases)
    groups += (
        packed,
        mapped,
        few_queries,
        paged,
        other_pages,
        two_stages,
        paged_prefill,
        chosen,
        chosen_backwards,
        wide_heads,
        regularised,
        tangents,
    )
    for backend, cases in itertools.product(("HOPPER", "TRITON"), groups):
        if cases.__name__ in sys.argv or len(sys.argv) == 1:
            cases(backend)
