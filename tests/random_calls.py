"""Seeded calls of every form, with random sizes and layouts, on CPU tensors whose values nothing is to read."""

import math
import random

import torch

import flexattn
from flexattn import BlockMask, masks, mods
from tests.judge import listed_causal

LENGTHS = (1, 2, 15, 16, 17, 64, 127, 128, 129, 300, 768, 769, 2048, 2049, 4096, 6144, 9000, 33000)


class Draw:
    """One call's inputs. `choices` narrows what is drawn, by name."""

    def __init__(self, seed, **choices):
        self.random, self.choices = random.Random(seed), choices
        self.tensors = []  # held, so that no later buffer takes an input's address
        self.batch, self.kv_heads = self.pick("batch", 1, 2, 3), self.pick("kv_heads", 1, 2)
        self.heads, self.dim = self.kv_heads * self.pick("group", 1, 2, 8), self.pick("dim", 64, 64, 128, 192)
        self.kv_len = self.pick("kv_len", *LENGTHS)
        self.q_len = self.pick("q_len", self.kv_len, self.kv_len, 1, self.random.choice(LENGTHS))
        self.keywords = {"enable_gqa": True, "scale": self.pick("scale", None, 0.25, 0.5)}

    def pick(self, name, *usual):
        return self.random.choice(self.choices.get(name, usual))

    def new(self, *shape, dtype=torch.float32, learns=False):
        skipped = self.pick("skipped", 0, 0, 0, 1)  # which spoils the alignment
        self.tensors.append(torch.empty(math.prod(shape) + skipped, dtype=dtype)[skipped:].view(shape))
        return self.tensors[-1].requires_grad_(learns)

    def strided(self, *shape, learns=True):
        """In one of the layouts that a model or a slice gives."""
        layout = self.pick("layout", "plain", "plain", "swapped", "padded", "misaligned")
        stored = [*shape[:-3], shape[-2], shape[-3], shape[-1]] if layout == "swapped" else list(shape)
        stored[-1] += {"padded": 8, "misaligned": 3}.get(layout, 0)
        tensor = self.new(*stored, dtype=torch.float16)[..., stored[-1] - shape[-1] :]
        return (tensor.transpose(-2, -3) if layout == "swapped" else tensor).requires_grad_(learns)

    def dense(self):
        of_keys = (self.pick("kv_batch", self.batch, self.batch, 1), self.kv_heads, self.kv_len, self.dim)
        return self.strided(self.batch, self.heads, self.q_len, self.dim), *(self.strided(*of_keys) for _ in "kv")

    def offsets(self):
        return self.new(self.batch + 1, dtype=torch.int32)

    def built(self, mask_mod, *sizes, **keywords):
        return flexattn.create_block_mask(mask_mod, *sizes, self.q_len, self.kv_len, "cpu", **keywords)

    def blocks(self, size):
        return -(-self.q_len // size), -(-self.kv_len // size)


def plain(draw):
    return flexattn.flex_attention(*draw.dense(), **draw.keywords)


def causal(draw):
    mask = draw.built(
        draw.pick("causal", masks.causal, listed_causal), None, None, BLOCK_SIZE=draw.pick("block", 128, 128, 64, 48)
    )
    return flexattn.flex_attention(*draw.dense(), block_mask=mask, **draw.keywords)


def window(draw):
    mask_mod, cap = (
        masks.sliding_window(draw.pick("width", 100, 200, 2**40)),
        mods.soft_cap(draw.pick("cap", 20.0, 1e9)),
    )
    return flexattn.flex_attention(*draw.dense(), cap, mask_mod=mask_mod, align="bottom_right", **draw.keywords)


def documents(draw):
    ids = draw.new(draw.batch, max(draw.q_len, draw.kv_len) + draw.pick("spare", 0, 5), dtype=torch.int64).zero_()
    mask = draw.built(masks.documents(ids), draw.batch, draw.heads)
    bias, places = draw.new(draw.heads, 50, learns=True), draw.new(draw.kv_len, dtype=torch.int32)
    score_mod = lambda s, b, h, q, kv: s + bias[h, places[kv]]
    return flexattn.flex_attention(*draw.dense(), score_mod, mask, **draw.keywords)


def regularised(draw):
    score_mod, sink = mods.relative_bias(draw.new(draw.heads, 65, learns=True)), draw.new(draw.heads, learns=True)
    more = {"dropout_p": draw.pick("chance", 0.1, 0.5), "deterministic": draw.pick("repeatable", False, True)}
    return flexattn.flex_attention(*draw.dense(), score_mod, sink=sink, **more, **draw.keywords)


def pair_bias(draw):
    bias = draw.new(draw.heads, draw.q_len, draw.kv_len, dtype=torch.float16, learns=draw.q_len * draw.kv_len < 1e6)
    return flexattn.flex_attention(*draw.dense(), lambda s, b, h, q, kv: s + bias[h, q, kv], **draw.keywords)


def listed(draw):
    leading = draw.pick("leading", (), (1,), (draw.batch, draw.heads))
    lists = [draw.new(*leading, draw.blocks(128)[0], *last, dtype=torch.int32) for last in ((), (3,))]
    mask = BlockMask.from_kv_blocks(*lists, mask_mod=masks.causal, seq_lengths=(draw.q_len, draw.kv_len))
    return flexattn.flex_attention(*draw.dense(), block_mask=mask, **draw.keywords)


def mapped(draw):
    size = draw.pick("block", 64, 128, 48)
    block_map, counts = (
        draw.new(1, 1, *draw.blocks(size), dtype=torch.bool),
        draw.new(draw.blocks(size)[1], dtype=torch.int32),
    )
    lengths = (draw.q_len, draw.kv_len)
    mask = BlockMask.from_block_map(block_map.zero_(), size, kv_block_sizes=counts.zero_(), seq_lengths=lengths)
    return flexattn.flex_attention(*draw.dense(), block_mask=mask, **draw.keywords)


def packed(draw):
    sizes = [(draw.q_len, draw.heads), *[(draw.kv_len, draw.kv_heads)] * 2]
    qkv = [draw.strided(*size, draw.dim) for size in sizes]
    mask_mod = draw.pick("mask_mod", None, masks.causal, listed_causal)
    return flexattn.flex_attention_varlen(*qkv, draw.offsets(), draw.offsets(), mask_mod=mask_mod, **draw.keywords)


def paged(draw):
    page, q_len = draw.pick("page", 16, 64), min(draw.q_len, 300)
    caches = [draw.strided(9, page, draw.kv_heads, draw.dim, learns=False) for _ in "kv"]
    table = draw.new(draw.batch, -(-draw.kv_len // page), dtype=torch.int32)
    offsets = draw.offsets() if draw.pick("is_packed", False, True) else None
    shape = (draw.batch, draw.heads, q_len) if offsets is None else (q_len, draw.heads)
    given = (draw.strided(*shape, draw.dim, learns=False), *caches, table, draw.new(draw.batch, dtype=torch.int32))
    return flexattn.flex_attention_paged(*given, cu_seqlens_q=offsets, mask_mod=masks.causal, **draw.keywords)


def chosen(draw):
    shape = (draw.batch, draw.pick("list_heads", 1, draw.kv_heads), draw.q_len, draw.pick("entries", 1, 64, 700))
    lists, size = draw.new(*shape, dtype=torch.int32), draw.pick("key_block_size", 1, 16)
    more = {"key_indices": lists, "key_block_size": size, "deterministic": draw.pick("repeatable", False, True)}
    return flexattn.flex_attention(*draw.dense(), mask_mod=masks.causal, **more, **draw.keywords)


FORMS = {
    form.__name__: form
    for form in (plain, causal, window, documents, regularised, pair_bias, listed, mapped, packed, paged, chosen)
}


def run(form, draw):
    out = FORMS[form](draw)
    if out.requires_grad:
        out.backward(draw.strided(*out.shape, learns=False))
