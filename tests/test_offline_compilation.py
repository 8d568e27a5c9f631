"""Every template compiles for its targets and fits their shared memory. No GPU is needed."""

import collections
import contextlib
import dataclasses
import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch._dynamo.backends.common import aot_autograd
from torch._higher_order_ops.triton_kernel_wrap import kernel_side_table
from torch._inductor.codegen.wrapper import user_defined_triton_kernel_transitive_closure_source_code
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.graph import GraphLowering
from triton.runtime import Autotuner, JITFunction
from triton.runtime.jit import ConstexprFunction

from flexattn import (
    BlockMask,
    create_block_mask,
    create_varlen_block_mask,
    flex_attention,
    flex_attention_paged,
    flex_attention_varlen,
    masks,
    mods,
)
from flexattn.compiler.cache import settle_key
from flexattn.runtime import options, selection
from flexattn.runtime.environment import environment_of
from flexattn.templates import checksums
from tests import offline, sass, test_captured_gradients, test_operators, wrong_values
from tests import test_batch_invariance as invariance
from tests.judge import Backend, causal, listed_causal

pytestmark = pytest.mark.offline

PORTABLE = ["attention_forward", "attention_backward_dkdv", "attention_backward_dq"]


def plain(q, k, v):
    return flex_attention(q, k, v, mask_mod=causal, enable_gqa=True)


def demanding(q, k, v):
    """A read and a gradient for each pair, and blocks that the tiles straddle."""
    bias, slope = torch.zeros(4, 512, 512, requires_grad=True), torch.ones(4, 512, requires_grad=True)
    mask = create_block_mask(listed_causal, None, None, 512, 512, "cpu", 48)
    score_mod = lambda s, b, h, q, kv: s.tanh() * slope[h, q] + bias[h, q, kv]
    return flex_attention(q, k, v, score_mod, mask, enable_gqa=True)


def indexed_by_score(q, k, v):
    table = torch.ones(2)
    return flex_attention(q, k, v, lambda s, *_: s * table[(s > 0).long()], enable_gqa=True)


def relative(q, k, v):
    return flex_attention(q, k, v, mods.relative_bias(torch.zeros(4, 65, requires_grad=True)), enable_gqa=True)


def labelled(q, k, v):
    """The gradient's sums go through shared memory."""
    table, labels = torch.zeros(20, requires_grad=True), torch.zeros(512, 512, dtype=torch.int32)
    return flex_attention(q, k, v, lambda s, b, h, q, kv: s + table[labels[q, kv]], enable_gqa=True)


def regularised(q, k, v):
    """Dropout, a sink, and captured gradients in fixed point."""
    score_mod, sink = mods.relative_bias(torch.zeros(4, 65, requires_grad=True)), torch.zeros(4, requires_grad=True)
    return flex_attention(q, k, v, score_mod, enable_gqa=True, sink=sink, dropout_p=0.1, deterministic=True)


REROUTED = [torch.zeros(shape, requires_grad=True) for shape in test_captured_gradients.TABLES]


GATHERED, INDEX = torch.zeros(9, 2, requires_grad=True), torch.zeros(512, 512, dtype=torch.int64)


def rerouted(q, k, v):
    """Gradients that are summed over the batch, by groups of keys, and for few elements."""
    score_mod = test_captured_gradients.of_every_route(REROUTED, "cpu")
    q, k, v = (tensor[:, :2, :160].repeat(2, 1, 1, 1) for tensor in (q, k, v))
    return flex_attention(q, k, v, score_mod)


def gathered(q, k, v):
    """A learned bias that goes through a table of pairs, under a mask for each batch entry."""
    score_mod, mask_mod = lambda s, b, h, q, kv: s + GATHERED[INDEX[q, kv], h], lambda b, h, q, kv: kv != b
    return flex_attention(*(tensor[:, :2].repeat(8, 1, 1, 1) for tensor in (q, k, v)), score_mod, mask_mod=mask_mod)


def in_one_tile(q, k, v):
    return gathered(*(tensor[:, :, :49] for tensor in (q, k, v)))


def in_runs(q, k, v):
    return gathered(*(tensor[:, :, :100, :32] for tensor in (q, k, v)))


def too_few_heads(q, k, v):
    """The only check that is left is a scalar. The last head sees nothing."""
    shared, own = torch.zeros(3, 512, 512, requires_grad=True), torch.zeros(2, 3, 512, 512, requires_grad=True)
    return flex_attention(
        q,
        k,
        v,
        lambda s, b, h, q, kv: s + shared[h, q, kv] + own[b, h, q, kv],
        mask_mod=lambda b, h, q, kv: h < 3,
        enable_gqa=True,
    )


def packed(q, k, v, sequences=2):
    """With learnable reads of a packed tensor. The batch entries are joined, so one sequence is long."""
    bias, cu = torch.zeros(1024, requires_grad=True), torch.arange(sequences + 1, dtype=torch.int32)
    qkv = [tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v)]
    score_mod = lambda s, b, h, q, kv: s + bias[cu[b] + kv]
    return flex_attention_varlen(*qkv, cu, cu, score_mod=score_mod, enable_gqa=True, mask_mod=causal)


def packed_and_long(q, k, v):
    return packed(q, k, v, sequences=1)


def mapped(q, k, v):
    block_map, sizes = torch.ones(1, 4, 8, 8, dtype=torch.bool), torch.ones(8, dtype=torch.int32)
    mask = BlockMask.from_block_map(block_map, 64, kv_block_sizes=sizes)
    return flex_attention(q, k, v, block_mask=mask, enable_gqa=True)


def compile_and_check(card, backend, attention, *shape):
    with offline.compiling(card, backend) as kernels:
        offline.forward_and_backward(attention, *shape)
    for kernel in kernels:
        assert kernel.metadata.shared <= offline.CARDS[card][2], kernel.name
    return {kernel.name.removeprefix("flexattn_"): kernel for kernel in kernels}


@pytest.mark.parametrize(
    ("card", "attention", "dtype", "dim"),
    [
        *((card, plain, torch.bfloat16, 128) for card in offline.CARDS),
        ("sm80", plain, torch.float16, 256),
        ("sm86", demanding, torch.float16, 64),
        ("sm86", plain, torch.float16, 256),
        ("sm86", plain, torch.bfloat16, 512),
        ("sm86", plain, torch.float32, 512),
        ("sm90", indexed_by_score, torch.float16, 16),
        ("sm90", plain, torch.float16, 256),
        ("sm80", mapped, torch.float16, 64),
        ("sm86", relative, torch.float16, 128),
        ("sm86", rerouted, torch.float16, 128),
        ("sm90", plain, torch.float32, 128),
        ("gfx942", regularised, torch.float16, 16),
        ("gfx942", packed, torch.float16, 64),
        ("gfx942", demanding, torch.float16, 80),
        ("gfx942", plain, torch.float32, 512),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_portable_templates(card, attention, dtype, dim):
    assert set(PORTABLE) < set(compile_and_check(card, "TRITON", attention, dtype, dim))


@pytest.mark.parametrize(
    ("attention", "dtype", "dims"),
    [
        (plain, torch.bfloat16, (128, 128)),
        (plain, torch.float16, (64, 64)),
        (demanding, torch.float16, (96, 64)),
        (packed_and_long, torch.bfloat16, (128, 128)),
        (packed, torch.float16, (64, 64)),
        (mapped, torch.bfloat16, (128, 128)),
        (relative, torch.bfloat16, (64, 64)),
        (too_few_heads, torch.float16, (64, 64)),
        (regularised, torch.float16, (64, 64)),
        (labelled, torch.float16, (128, 128)),
    ],
    ids=["128", "64", "demanding", "long", "short", "mapped", "relative", "too few heads", "regularised", "labels"],
)
def test_hopper_templates(attention, dtype, dims):
    kernels = compile_and_check("sm90", "HOPPER", attention, dtype, *dims)
    two_passes = attention in (demanding, packed, mapped, regularised)
    names = ["hopper_forward", "hopper_backward", *(["hopper_dq"] if two_passes else [])]
    for kernel in (kernels[name] for name in names):
        if attention is mapped:  # two blocks must fit in a processor's 228 KiB, and each costs 1 more
            assert kernel.metadata.shared <= 113 * 1024
        assert "wgmma.mma_async" in kernel.asm["ptx"] and "cp.async.bulk.tensor" in kernel.asm["ptx"]
        assert not offline.serialises_wgmma(kernel)


@pytest.mark.parametrize("card", ["sm80", "sm90", "gfx942"])
@pytest.mark.parametrize(("length", "name"), [(49, "of_one_tile"), (100, "dq_over_batch")])
def test_portable_templates_that_walk_the_batch(card, length, name):
    kernels = compile_and_check(card, "TRITON", gathered, torch.float16, 24, 24, length)
    assert "each_pair" in kernels
    assert card == "gfx942" or len(offline.swizzles(kernels[f"attention_backward_{name}"])) == (card == "sm90")


@pytest.mark.parametrize(
    ("attention", "dims"), [(demanding, (256, 256)), (packed, (192, 192)), (regularised, (64, 256))]
)
def test_hopper_templates_for_wide_heads(attention, dims):
    kernels = compile_and_check("sm90", "HOPPER", attention, torch.float16, *dims)
    for name in ("hopper_forward", "hopper_dq", "hopper_dkdv"):
        assert not offline.serialises_wgmma(kernels[name]), name


@pytest.mark.parametrize(
    ("card", "dtype", "cache_dtype", "dims", "q_len"),
    [
        ("sm80", torch.bfloat16, torch.float8_e4m3fn, (128, 128), 1),
        ("sm86", torch.float16, torch.float16, (512, 512), 1),
        ("sm90", torch.bfloat16, torch.float8_e4m3fn, (64, 32), 100),
        ("sm90", torch.bfloat16, torch.float8_e4m3fn, (32, 32), 100),
        ("gfx942", torch.float16, torch.float16, (128, 128), 100),
    ],
    ids=str,
)
def test_the_decoding_kernels(card, dtype, cache_dtype, dims, q_len):
    caches, table = [torch.zeros(9, 16, 1, dim, dtype=cache_dtype) for dim in dims], torch.zeros(1, 64).int()
    mask_mod = lambda b, h, q, kv: (kv < 4) | (q - kv < 100 + h)
    with offline.compiling(card, "TRITON") as kernels:
        query = torch.zeros(1, 4, q_len, dims[0], dtype=dtype)
        flex_attention_paged(query, *caches, table, table[:, 0], mask_mod=mask_mod, enable_gqa=True)
    decode, merge = kernels
    assert max(decode.metadata.shared, merge.metadata.shared) <= offline.CARDS[card][2]
    assert card != "sm90" or len(offline.swizzles(decode)) == (dims[0] == dims[1])  # or else it takes no wgmma


@pytest.mark.parametrize(("card", "cache_dtype"), [("sm86", torch.float8_e4m3fn), ("gfx942", torch.float16)], ids=str)
def test_the_portable_forward_over_pages(card, cache_dtype):
    query, cache = torch.zeros(1, 2, 200, 128).half(), torch.zeros(9, 24, 2, 128, dtype=cache_dtype)
    table, mask_mod = torch.zeros(1, 64).int(), lambda b, h, q, kv: (kv < 4) | (q - kv < 100 + h)
    with offline.compiling(card, "TRITON") as kernels:
        flex_attention_paged(query, cache, cache, table, table[:, 0], mask_mod=mask_mod, k_scale=2.0)
    assert kernels[-1].name.endswith("attention_forward") and kernels[-1].metadata.shared <= offline.CARDS[card][2]


@pytest.mark.parametrize(
    ("card", "dims", "demands"),
    [("sm90", (128, 128), True), ("sm86", (512, 512), False)],
    ids=["sm90", "for_wide_heads"],
)
def test_the_kernels_for_chosen_keys(card, dims, demands):
    query, key, value = Backend("TRITON", "cpu", torch.bfloat16).qkv(1, 32, 2, 999, dims[0], kv_heads=1)
    table, pages = torch.zeros(32, 51, requires_grad=True), torch.zeros(1, 200, dtype=torch.int32)
    keywords = {"key_indices": torch.zeros(1, 1, 2, 300, dtype=torch.int64), "enable_gqa": True}
    with offline.compiling(card, "TRITON") as kernels:
        if demands:
            cache = torch.zeros(9, 6, 1, dims[0], dtype=torch.float8_e4m3fn)
            flex_attention_paged(query.detach(), cache, cache, pages, pages[:, 0], key_block_size=3, **keywords)
            keywords |= {"score_mod": mods.relative_bias(table), "deterministic": True}
        flex_attention(query, key, value, **keywords).sum().backward()
    assert max(kernel.metadata.shared for kernel in kernels) <= offline.CARDS[card][2]
    assert not demands or all("cp.async" in x.asm["ptx"] for x in kernels if "attention_chosen" in x.name)


@pytest.mark.parametrize(
    ("dim", "size", "has_bias", "limit"),
    [(128, 64, False, 227), (128, 64, True, 227), (512, 1, False, 113)],
    ids=["inverted", "inverted_with_a_bias", "sliced"],
)
def test_the_other_backwards_for_chosen_keys_fit(dim, size, has_bias, limit):
    """Two of the sliced one's programs share a processor."""
    qkv, bias = Backend("TRITON", "cpu", torch.bfloat16).qkv(1, 64, 2, 999, dim, kv_heads=1), torch.zeros(2, 64, 2, 999)
    score_mod = (lambda s, b, h, q, kv: s * bias[0, h, q, kv] + bias[1, h, q, kv]) if has_bias else None
    keywords = {"key_indices": torch.zeros(1, 1, 2, 300, dtype=torch.int32), "key_block_size": size}
    with offline.compiling("sm90", "TRITON") as kernels:
        flex_attention(*qkv, score_mod, enable_gqa=True, **keywords).backward(torch.zeros_like(qkv[0]))
    assert kernels[-1].name.endswith(("chosen_inverted", "chosen_sliced")) and not offline.serialises_wgmma(kernels[-1])
    assert kernels[-1].metadata.shared <= limit * 1024
    assert max(kernel.metadata.shared for kernel in kernels) <= offline.CARDS["sm90"][2]


@pytest.mark.parametrize(("card", "name"), [("sm80", "TRITON"), ("sm86", "TORCH")])
def test_the_widest_heads_go_to_torch_on_a_card_without_room_for_them(card, name):
    choose = selection.choose
    with offline.pretending(card, "TRITON"):
        environment = dataclasses.replace(environment_of(torch.device("cpu")), device=torch.device("cuda", 0))
        choice = choose(selection.Job(environment, torch.bfloat16, (1024, 1024)), options.decode("", False))
    assert choice.name == name and ("more shared memory" in (choice.warning or "")) == (name == "TORCH")


def arithmetic_of(kernel):
    """Its float instructions, and the layouts in which it sums, which fix their order."""
    layouts = dict(re.findall(r"^(#\w+) = (.*)", kernel.asm["ttgir"], re.MULTILINE))
    sums = re.findall(r"arith.addf.*\n.*\n\s*}\) : \(tensor<(\w+), (#\w+)>", kernel.asm["ttgir"])
    instructions = re.findall(r"\b(?:add|sub|mul|fma|div|ex2|tanh|wgmma)[\w.]*\.f32[\w.]*", kernel.asm["ptx"])
    return collections.Counter(instructions), [(shape, layouts[name]) for shape, name in sums]


def test_batch_invariant_calls_are_compiled_to_one_arithmetic():
    """The interpreter cannot show this: it fuses nothing, and has no layouts."""
    backend, found = Backend("HOPPER", "cpu", torch.bfloat16), []
    tokens, keywords = invariance.draw(backend, 600, 600, dim=64), invariance.models(backend, 600)["listed"]
    narrow = invariance.Tokens(tokens.q, *(x.to(torch.float8_e4m3fn) for x in (tokens.k, tokens.v)))
    for layout, own in ((invariance.dense, tokens), (partial(invariance.paged, page_size=24), narrow)):
        with offline.compiling("sm90", "TRITON") as kernels:
            layout([own.chunk(598, 600)], **keywords, **invariance.INVARIANT)
        (kernel,) = (kernel for kernel in kernels if kernel.name.endswith("attention_decode"))
        assert kernel.metadata.shared <= offline.CARDS["sm90"][2] and not offline.serialises_wgmma(kernel)
        # The mask's states and the cache are bytes, either of which would regroup a product's inner dimension.
        assert set(re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"])) == {"2"}
        found.append(arithmetic_of(kernel))
    assert found[0] == found[1] and all(found[0])


@pytest.mark.parametrize(
    ("dtype", "sequences", "groups"),
    [(torch.bfloat16, 1, 4), (torch.float8_e4m3fn, 1, 4), (torch.bfloat16, 100, 1), (torch.float8_e4m3fn, 100, 1)],
)
@pytest.mark.parametrize("mask_mod", [causal, lambda b, h, q, kv: kv // 100 % 4 > 0], ids=["causal", "stripes"])
def test_an_invariant_step_keeps_its_loops_in_registers_and_overlaps_their_products(mask_mod, dtype, sequences, groups):
    tokens = invariance.draw(Backend("HOPPER", "cpu", torch.bfloat16), 1, 600, dim=128)
    tokens.k, tokens.v = tokens.k.to(dtype), tokens.v.to(dtype)
    with offline.compiling("sm90", "HOPPER") as kernels:
        invariance.paged([tokens] * sequences, mask_mod=mask_mod, **invariance.INVARIANT)
    step, values = (kernel for kernel in kernels if kernel.name.endswith(("attention_step", "attention_values")))
    assert step.metadata.num_warps == 4 * groups
    for kernel in (step, values):
        shares = kernel is step and groups == 1  # its processor with another program
        assert kernel.metadata.shared <= (113 if shares else 227) * 1024
        instructions, graph = sass.control_flow(sass.disassemble(kernel))
        assert not any(re.search("LDL|STL", instruction) for instruction in instructions)
        for loop in sass.innermost_loops(graph, {at for at, text in enumerate(instructions) if "HMMA" in text}):
            assert kernel is not step or sum("NOP" in instructions[at] for at in loop) < 8  # each waits for a product


def test_an_invariant_steps_second_stage_starts_late_and_waits_before_it_reads():
    tokens = invariance.draw(Backend("HOPPER", "cpu", torch.bfloat16), 1, 600, dim=128)
    with offline.compiling("sm90", "HOPPER") as kernels:
        invariance.paged([tokens], mask_mod=causal, **invariance.INVARIANT)
    step, values = (kernel for kernel in kernels if kernel.name.endswith(("attention_step", "attention_values")))
    assert values.metadata.launch_pdl and "griddepcontrol" not in step.asm["ptx"]
    assert re.findall(r"grid_?dep\w*[._]wait|tt\.load", values.asm["ttgir"])[0].endswith("wait")  # by either version


@pytest.mark.parametrize("mask_mod", [causal, lambda b, h, q, kv: kv // 100 % 4 > 0], ids=["causal", "stripes"])
def test_a_portable_invariant_step_copies_its_tiles_in_wide_pieces(mask_mod):
    cache, table = torch.zeros(4, 16, 8, 64).bfloat16(), torch.zeros(32, 512, dtype=torch.int32)
    keywords = {"mask_mod": mask_mod, **invariance.INVARIANT}
    with offline.compiling("sm80", "TRITON") as kernels:
        flex_attention_paged(torch.zeros(32, 8, 1, 64).bfloat16(), cache, cache, table, table[:, 0], **keywords)
    assert "LDGSTS.E.BYPASS.128" in sass.disassemble(kernels[0])


def test_an_invariant_step_of_long_drafts_overlaps_its_wgmma():
    cache, table = torch.zeros(4, 16, 2, 128).bfloat16(), torch.zeros(32, 512, dtype=torch.int32)
    with offline.compiling("sm90", "HOPPER") as kernels:
        flex_attention_paged(
            torch.zeros(32, 8, 16, 128).bfloat16(),
            cache,
            cache,
            table,
            table[:, 0],
            mask_mod=causal,
            **invariance.INVARIANT,
        )
    (step,) = (kernel for kernel in kernels if kernel.name.endswith("attention_step"))
    assert step.metadata.shared <= 227 * 1024 and not offline.serialises_wgmma(step)
    assert sass.spills_in_inner_loops(sass.disassemble(step)) == [0]


def test_the_kernels_that_check_values_compile():
    cases = ("index_by_distance", "index_in_a_paged_mask", "block_beyond_the_keys")
    with offline.compiling("sm80", "TRITON") as kernels:
        for name in cases:
            wrong_values.CASES[name][0](Backend("TRITON", "cpu", torch.float16))[0]()
        checksums.compare(torch.zeros(9), torch.zeros(1, dtype=torch.int32), environment_of(torch.device("cpu")))
    asserting = {kernel.name.removeprefix("flexattn_") for kernel in kernels if "assertfail" in kernel.asm["ptx"]}
    assert asserting == {"check_reads", "lay_out", "attention_decode", "read_lists", "sum_chunks"}


def test_the_portable_and_decoding_kernels_keep_their_products_asynchronous():
    q, cache = torch.zeros(1, 4, 512, 128).bfloat16(), torch.zeros(64, 16, 2, 128).bfloat16()
    table, lengths = torch.zeros(1, 64, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with offline.compiling("sm90", "TRITON") as kernels:
        offline.forward_and_backward(plain, torch.bfloat16, 128)
        flex_attention_paged(q, cache, cache, table, lengths, enable_gqa=True)
    kernels = [kernel for kernel in kernels if "wgmma" in kernel.asm["ptx"]]
    assert len(kernels) == 4 and not [kernel.name for kernel in kernels if offline.serialises_wgmma(kernel)]


@pytest.mark.parametrize(
    ("dims", "turned", "takes_wgmma"),
    [
        ((24, 24), (), True),
        ((40, 40), (1, 3), True),
        ((40, 24), (), False),
        ((24, 24), (0, 2), False),
        ((24, 24), (3,), False),
    ],
)
def test_no_kernel_mixes_swizzles(dims, turned, takes_wgmma):
    """Unaligned rows are not prefetched, so their tiles could share memory. ptxas 12.8 would miscompile that."""
    tensors = [torch.zeros(1, 1, 60, dims[place // 2], dtype=torch.float16) for place in range(4)]
    *qkv, grad = (x.mT.contiguous().mT if place in turned else x for place, x in enumerate(tensors))
    with offline.compiling("sm90", "TRITON") as kernels:
        flex_attention(*(tensor.requires_grad_() for tensor in qkv)).backward(grad)
    counts = [len(offline.swizzles(kernel)) for kernel in kernels]
    assert max(counts) <= 1 and (counts[-1] == 1) == takes_wgmma


@pytest.mark.parametrize("card", ["sm80", "gfx942"])
def test_every_operation_compiles(card):
    """In a mask, whose kernel is small."""
    tables = [("float", test_operators.FLOAT), ("integer", test_operators.INTEGER)]
    with offline.compiling(card, "TRITON") as kernels:
        for kind, table in tables:
            operands = test_operators.operands(kind, len(table), "cpu")
            mod = test_operators.one_for_each_head(list(table.values()), operands)
            create_block_mask(lambda b, h, q, kv, mod=mod: mod(kv.float(), b, h, q, kv) > 0, 1, 2, 64, 64, "cpu", 8)
    assert [kernel.name for kernel in kernels].count("flexattn_classify_small_blocks") == len(tables)


@pytest.mark.parametrize("card", ["sm80", "gfx942"])
def test_the_mask_analysis_compiles(card):
    place, chosen = torch.zeros(512), torch.ones(4, 4, dtype=torch.bool)
    mask_mod = lambda b, h, q, kv: chosen[q // 128, kv // 128] & ((place[q] - place[kv]).exp() > (q ^ kv) % 5)
    with offline.compiling(card, "TRITON") as kernels:
        create_block_mask(mask_mod, 1, 1, 512, 512, "cpu")
    assert [kernel.name for kernel in kernels] == ["flexattn_summarise_blocks", "flexattn_classify_blocks"]


@triton.jit
def total(numbers):
    return numbers.total


def test_a_kernel_function_may_name_an_attribute_of_its_own_name():
    settle_key(total)
    assert total.hash


def test_cache_keys_do_not_depend_on_the_order_of_calls():
    script = """
import sys, torch
from flexattn.runtime import launches
from tests import offline, test_offline_compilation as tests
keys = set()
launches.run = lambda kernel, *_: keys.add(kernel.cache_key)
for backend in sys.argv[1:]:
    with offline.pretending("sm90", backend):
        offline.forward_and_backward(tests.plain, torch.float16, 64)
print(*keys)
"""
    orders = (["TRITON", "HOPPER"], ["HOPPER", "TRITON"])
    root = Path(__file__).parents[1]
    keys = [set(subprocess.check_output([sys.executable, "-c", script, *order], cwd=root).split()) for order in orders]
    assert len(keys[0]) > 5 and keys[0] == keys[1]


class Captured(Exception):
    pass


def nodes_for_inductor(attention):
    graphs = []

    def keep(forward_and_backward, *args, **kwargs):
        graphs.append(forward_and_backward)
        raise Captured

    backend = aot_autograd(fw_compiler=compile_fx, partition_fn=keep, keep_inference_input_mutations=True)
    with offline.pretending("sm80", "TRITON"), pytest.raises(RuntimeError, match="Captured"):
        offline.forward_and_backward(torch.compile(attention, fullgraph=True, backend=backend), torch.float16, 64)
    return graphs[0].graph.nodes


def test_the_layers_of_a_graph_share_a_masks_work_lists():
    def list_launches(layers, documents):
        def attention(q, k, v):
            for ids in documents:
                mask = create_block_mask(masks.documents(ids), 2, None, 512, 512, "cpu")
                for _ in range(layers):
                    q = flex_attention(q, k, v, block_mask=mask, enable_gqa=True)
            return q

        torch.compiler.reset()
        launches = [node.kwargs["kernel_idx"] for node in nodes_for_inductor(attention) if "kernel_idx" in node.kwargs]
        kernels = map(kernel_side_table.get_kernel, launches)
        return sum((k.fn if isinstance(k, Autotuner) else k).__name__ == "flexattn_list_tiles" for k in kernels)

    documents = [torch.arange(512) // 100, torch.arange(512) // 30]
    assert 0 < 2 * list_launches(1, documents[:1]) == list_launches(3, documents)


@pytest.mark.parametrize("by_score", [False, True])
def test_inductor_takes_no_input_to_be_written(by_score):
    """It would copy the input, and give up CUDA graphs."""
    table, mask = (
        torch.zeros(4, 512, requires_grad=True),
        create_block_mask(listed_causal, None, None, 512, 512, "cpu", 48),
    )
    score_mod = lambda s, b, h, q, kv: s + table[h, s.long() if by_score else q - kv] * table[h, kv]
    masking = {"block_mask": mask} if by_score else {"mask_mod": masks.documents(torch.arange(512) // 100)}
    nodes = nodes_for_inductor(lambda q, k, v: flex_attention(q, k, v, score_mod, enable_gqa=True, **masking))
    written = [node.kwargs["kwargs"][name] for node in nodes for name in node.kwargs.get("tensors_to_clone", ())]
    assert written and not [node for node in written if node.op == "placeholder"]


@pytest.mark.parametrize("kind", ["packed", "mapped"])
def test_inductor_takes_no_offsets_or_map_to_be_written(kind):
    cu, block_map = torch.tensor([0, 300, 1024]), torch.ones(1, 4, 8, 8, dtype=torch.bool)
    built = (
        create_varlen_block_mask(causal, cu, cu, 1024, 1024),
        BlockMask.from_block_map(block_map, 64, kv_block_sizes=cu[:1].repeat(8)),
    )

    def attention(*qkv):
        if kind == "mapped":
            return flex_attention(*qkv, block_mask=built[1], enable_gqa=True)
        qkv = [tensor.transpose(1, 2).flatten(0, 1) for tensor in qkv]
        built_here = flex_attention_varlen(*qkv, cu, cu, mask_mod=listed_causal, enable_gqa=True)
        return built_here + flex_attention_varlen(*qkv, cu, cu, block_mask=built[0], enable_gqa=True)

    nodes = nodes_for_inductor(attention)
    written = [
        (name, node.kwargs["kwargs"][name]) for node in nodes for name in node.kwargs.get("tensors_to_clone", ())
    ]
    assert written and not [
        name for name, node in written if node.op == "placeholder" or name.startswith(("query", "key_0", "value"))
    ]


class Scheduled(BaseException):
    pass


def with_derived_sizes(q, k, v):
    """Every kind of buffer, with sizes that Inductor cannot tell to be at least 1."""
    q, k, v = (tensor[: len(tensor) // 2, :, : tensor.shape[2] // 2] for tensor in (q, k, v))
    table, ids, twin = DERIVED_CAPTURES
    score_mod = lambda s, b, h, q, kv: s + table[h, q - kv] + twin[h, kv - q] + table[b, ids[kv]].exp().sin()
    mask_mod = lambda b, h, q, kv: (ids[q + b] == ids[kv + h]) & (q >= kv)
    return flex_attention(q, k, v, score_mod, mask_mod=mask_mod, enable_gqa=True, sink=table[:, 0], deterministic=True)


DERIVED_CAPTURES = (
    torch.zeros(4, 512, requires_grad=True),
    torch.arange(600) // 100,
    torch.ones(4, 512, requires_grad=True),
)
LISTS = torch.ones(1, 1, 4, dtype=torch.int32), torch.zeros(1, 1, 4, 3, dtype=torch.int32)
OFFSETS = torch.tensor([0, 300, 500, 1024])

DYNAMIC = {
    "derived": with_derived_sizes,
    "one tile": in_one_tile,
    "runs": in_runs,
    "builder": lambda q, k, v: q + create_block_mask(causal, None, None, q.shape[2], k.shape[2], "cpu")._states.sum(),
    "packed": lambda *qkv: flex_attention_varlen(
        *(x.transpose(1, 2).flatten(0, 1) for x in qkv), OFFSETS, OFFSETS, enable_gqa=True,
        mask_mod=lambda b, h, q, kv: DERIVED_CAPTURES[1][q] + h > kv,
    ),
    "lists": lambda *qkv: flex_attention(
        *qkv, block_mask=BlockMask.from_kv_blocks(*LISTS, seq_lengths=(qkv[0].shape[2],) * 2), enable_gqa=True
    ),
}  # fmt: skip


@pytest.mark.parametrize("case", DYNAMIC)
def test_inductor_launches_on_no_copy_under_dynamic_shapes(case):
    """Where it cannot match a buffer's strides, it does. torch 2.11 then fails with a `KeyError`."""
    graphs, copied, launched = [], [], []

    def schedule(graph):
        graph._update_scheduler()
        graphs.append(graph)
        raise Scheduled

    def note_copies(graph, node, old_args, old_kwargs, new_args, new_kwargs):
        if "kernel_idx" in old_kwargs:
            kernel = kernel_side_table.get_kernel(old_kwargs["kernel_idx"])
            launched.append((kernel.fn if isinstance(kernel, Autotuner) else kernel).__name__)

        def copy(operator, tensors, keywords, lower=graph.call_function):
            if tensors[0].maybe_get_name():  # zeros have no buffer before their first use
                copied.append(launched[-1])
            return lower(operator, tensors, keywords)

        with mock.patch.object(graph, "call_function", copy):
            propagate(graph, node, old_args, old_kwargs, new_args, new_kwargs)

    def lower_only(*args, **kwargs):
        with contextlib.suppress(Scheduled):  # a graph of nothing but views is not scheduled
            compile_fx_inner(*args, **kwargs)
        return mock.Mock(side_effect=Captured, _boxed_call=True, output_strides=None)

    propagate, backend = GraphLowering.propagate_mutation, lambda *args: compile_fx(*args, inner_compile=lower_only)
    with (
        offline.pretending("sm80", "TRITON"),
        mock.patch.multiple(GraphLowering, compile_to_module=schedule, propagate_mutation=note_copies),
        torch._inductor.config.patch(fx_graph_cache=False),
        torch._functorch.config.patch(enable_autograd_cache=False),
        pytest.raises(Captured),
    ):
        compiled = torch.compile(DYNAMIC[case], fullgraph=True, dynamic=True, backend=backend)
        offline.forward_and_backward(compiled, torch.float16, 64)
    assert graphs and launched and not copied, copied
    backward = {"one tile": "of_one_tile", "runs": "dq_over_batch"}.get(case, "dkdv")
    assert case == "builder" or f"flexattn_attention_backward_{backward}" in launched
    assert case not in ("derived", "packed") or "flexattn_check_reads" in launched


def assert_one_meaning_for_each_name(kernel, meanings):
    """Inductor pastes a kernel's helpers and constants into one module, where the first of each name wins."""
    for name in kernel.fn.__code__.co_names:
        meaning = kernel.fn.__globals__.get(name)
        if isinstance(meaning, JITFunction | ConstexprFunction | tl.constexpr):
            assert meanings.setdefault(name, meaning) is meaning, name
        if isinstance(meaning, JITFunction):
            assert_one_meaning_for_each_name(meaning, meanings)


def test_inductor_is_given_the_portable_templates():
    """The graphs that reach Inductor hold the kernels, and each kernel's source stands alone.

    These mods need every kind of generated function.
    """
    table, ids = torch.zeros(4, 512, requires_grad=True), torch.arange(512) // 100
    score_mod = lambda s, b, h, q, kv: s.tanh() * table[h, kv] + table[h, q - kv]
    mask_mod = lambda b, h, q, kv: ((q - kv).abs() < 90) & (ids[q] == ids[kv])
    nodes = nodes_for_inductor(lambda q, k, v: flex_attention(q, k, v, score_mod, mask_mod=mask_mod, enable_gqa=True))
    assert not any(str(node.target).startswith("flexattn.") for node in nodes)
    launches = {}
    for node in (node for node in nodes if "kernel_idx" in node.kwargs):
        kernel = kernel_side_table.get_kernel(node.kwargs["kernel_idx"])
        kernel = kernel.fn if isinstance(kernel, Autotuner) else kernel
        assert_one_meaning_for_each_name(kernel, {})
        launches[kernel.__name__] = user_defined_triton_kernel_transitive_closure_source_code(kernel)
        assert not any(name.startswith(("query", "key", "value")) for name in node.kwargs["tensors_to_clone"])
    for name in PORTABLE:
        assert all(f"def {part}(" in launches[f"flexattn_{name}"] for part in (name, "tile_scores", "score_mod"))


@pytest.mark.parametrize(
    ("attention", "names"),
    [
        (rerouted, ("attention_backward_over_batch", "add_few", "sum_groups")),
        (in_one_tile, ("attention_backward_of_one_tile", "each_pair")),
        (in_runs, ("attention_backward_dq_over_batch", "each_pair")),
    ],
)
def test_inductor_is_given_the_other_sums_of_captured_gradients(attention, names):
    nodes = [node for node in nodes_for_inductor(attention) if "kernel_idx" in node.kwargs]
    kernels = [kernel_side_table.get_kernel(node.kwargs["kernel_idx"]) for node in nodes]
    kernels = [kernel.fn if isinstance(kernel, Autotuner) else kernel for kernel in kernels]
    for kernel in kernels:
        assert_one_meaning_for_each_name(kernel, {})
    source = "".join(map(user_defined_triton_kernel_transitive_closure_source_code, kernels))
    assert all(f"def {name}(" in source for name in names)
    written = [node.kwargs["kwargs"][name] for node in nodes for name in node.kwargs["tensors_to_clone"]]
    assert not [node for node in written if node.op == "placeholder"]
