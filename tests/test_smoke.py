"""A few calls that launch every kernel between them, for a quick check on a GPU: `make test-smoke`."""

import gc
import importlib
import pkgutil
from unittest import mock

import pytest
import torch

import flexattn.templates
from flexattn import BlockMask, masks, mods
from flexattn.compiler.target import has_triton
from flexattn.runtime import launches
from flexattn.runtime.launcher import Template
from tests.derivatives import by_double_backward, calls, check_derivatives
from tests.judge import Backend, causal, check, listed_causal
from tests.packed import check_packed, cumulative, make_batch
from tests.paged import check_paged, make_cache, queries


def documents_with_a_learned_bias(backend):
    table, mask = backend.learnable(2, 9), backend.mask(masks.documents(backend.tensor(torch.arange(150) // 70)), 150)
    for _ in range(2):
        check(backend.qkv(1, 2, 150), mods.relative_bias(table), mask, learnable=[table])


def wide_heads_under_lists(backend):
    lists = backend.tensor([[[1]]], torch.int32), backend.tensor([[[[0]]]], torch.int32)
    check(
        backend.qkv(1, 1, 70, dim=136),
        block_mask=BlockMask.from_kv_blocks(*lists, mask_mod=causal, seq_lengths=(70, 70)),
    )


def small_blocks_and_a_checked_read(backend):
    bias, places = backend.tensor(torch.randn(3)), backend.tensor(torch.arange(40) % 3)
    mask = backend.mask(listed_causal, 40, BLOCK_SIZE=8)
    check(backend.qkv(1, 1, 40), lambda s, b, h, q, kv: s + bias[places[kv]], mask)


def shared_biases(backend):
    """In one tile, in runs that also find dq, and in a pass of their own."""
    table = backend.learnable(70, 70)
    for length, dim in ((20, 16), (70, 16), (70, 40)):
        qkv = backend.qkv(4, 1, length, dim=dim)
        check(qkv, lambda s, b, h, q, kv: s + table[kv, q], learnable=[table])


def packed(backend):
    check_packed(make_batch(backend, [70, 0, 30], tail=3), mask_mod=causal)


def paged(backend):
    check_paged(queries(backend, 2, 4, 1, 16), make_cache(backend, [200, 37]), mask_mod=causal)


def mixed_batch(backend):
    cache, offsets = make_cache(backend, [200, 37], heads=1), cumulative(backend, [130, 1])
    check_paged(queries(backend, 131, 1, 16), cache, cu_seqlens_q=offsets, mask_mod=causal)


def invariant(backend):
    check(backend.qkv(1, 2, 70), mask_mod=causal, batch_invariant=True)
    check_paged(queries(backend, 1, 2, 1, 16), make_cache(backend, [300], heads=1), batch_invariant=True, splits=4)
    narrow = make_cache(backend, [300], heads=1, dims=(64, 64), dtype=torch.float8_e4m3fn)
    check_paged(queries(backend, 1, 2, 1, 64), narrow, batch_invariant=True)


def chosen_keys(backend):
    batch, lists = make_batch(backend, [2, 1], [90, 30]), backend.tensor(torch.randint(-1, 30, (3, 1, 200)))
    check_packed(batch, key_indices=lists, kernel_options={"SPLIT_KV": 2})
    flexattn.attention_weights(*batch.qkv[:2], **batch.offsets, key_indices=lists)


def other_backwards_over_chosen_keys(backend):
    """By spans, with inverted lists, and by slices."""
    for length, dim, count, size in ((70_000, 64, 512, 1), (100, 64, 2, 50), (100, 272, 9, 1)):
        lists = backend.tensor(torch.randint(length // size, (1, 1, 1, count)))
        check(backend.qkv(1, 1, 1, length, dim, dtype=torch.float16), key_indices=lists, key_block_size=size)


def latent_heads(backend):
    cache, query = make_cache(backend, [70], heads=1, dims=(320, 256)), queries(backend, 1, 2, 1, 320)
    check_paged(query, cache)
    check_paged(query, cache, key_indices=backend.tensor([[[[3, 69, -1]]]]))


def sliced_heads(backend):
    check(backend.qkv(1, 1, 20, dim=264, dtype=torch.float16))


def tangents(backend):
    check_derivatives(*calls(lambda: {"mask_mod": causal}), backend.qkv(1, 1, 70))


CALLS = [documents_with_a_learned_bias, wide_heads_under_lists, small_blocks_and_a_checked_read]
CALLS += [shared_biases, packed, paged, mixed_batch, invariant, chosen_keys, latent_heads, tangents]
CALLS += [sliced_heads, other_backwards_over_chosen_keys]


@pytest.mark.parametrize("call", CALLS)
def test_call(backend, call):
    call(backend)


@pytest.mark.skipif(not has_triton(), reason="finds the Triton kernels")
def test_the_calls_launch_every_kernel():
    """No kernel runs here, so no result is judged."""
    from tests import offline

    for module in pkgutil.walk_packages(flexattn.templates.__path__, "flexattn.templates."):
        importlib.import_module(module.name)
    kernels = {thing.function.fn.__name__ for thing in gc.get_objects() if type(thing) is Template}
    launched = {"sum_chunks"}  # only a tensor on a GPU has a checksum: the documents' ids

    def attend(inputs, *args, attention=flexattn.flex_attention, learnable=(), **keywords):
        attention(*inputs, *args, **keywords).sum().backward()

    judges = {
        "check": attend,
        "check_derivatives": lambda ours, _, qkv: by_double_backward(lambda *x: ours(*x)[:1], qkv, qkv, qkv[:1]),
        "check_packed": lambda batch, **given: attend(
            batch.qkv, attention=flexattn.flex_attention_varlen, **batch.offsets, **given
        ),
        "check_paged": lambda query, cache, splits=None, **given: flexattn.flex_attention_paged(
            query, *cache, enable_gqa=True, **given
        ),
    }
    note = lambda kernel, *_: launched.add(kernel.__name__.removeprefix("flexattn_"))
    for name in ("HOPPER", "TRITON"):
        with (
            offline.pretending("sm90", name),
            mock.patch.object(launches, "run", note),
            mock.patch.dict(globals(), judges),
        ):
            for call in CALLS:
                call(Backend(name, "cpu", torch.float16))
    assert launched == kernels
