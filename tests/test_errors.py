"""Bad input gets a short error that names the cause and the mend."""

import math
import os
import subprocess
import sys

import pytest
import torch

from flexattn import (
    AuxRequest,
    BlockMask,
    ModError,
    create_block_mask,
    create_varlen_block_mask,
    flex_attention,
    flex_attention_varlen,
)
from tests.judge import causal, on

Q = torch.randn(2, 4, 8, 16)
TABLE = torch.randn(1000)
INTS = torch.zeros(1, 1, 1, dtype=torch.int32)


def mask(*arguments, **options):
    return create_block_mask(causal, *arguments, "cpu", **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: flex_attention(Q[0], Q, Q), r"query must be \(batch, heads, length, head dim\)"),
        (lambda: flex_attention(Q, Q, None), "value must be a tensor"),
        (lambda: flex_attention(Q, Q[..., :8], Q), "head dim 16 and key has 8"),
        (lambda: flex_attention(Q, Q, Q[:, :, :5]), "must agree"),
        (lambda: flex_attention(Q, Q[:, :2], Q[:, :2]), "enable_gqa=True"),
        (lambda: flex_attention(Q, Q[:, :3], Q[:, :3], enable_gqa=True), "multiple of key's 3"),
        (lambda: flex_attention(Q[:1], Q, Q), "the same or 1"),
        (lambda: flex_attention(Q, Q, torch.zeros(2, 4, 8, 0)), "head dims start at 1"),
        (lambda: flex_attention(Q, Q.double(), Q), "cast them to one dtype"),
        (lambda: flex_attention(Q.int(), Q.int(), Q.int()), "must be bfloat16"),
        (lambda: flex_attention(Q, Q.to(torch.float8_e5m2).requires_grad_(), Q), "detach it"),
        (lambda: flex_attention(Q, Q.to("meta"), Q), "one device"),
        (lambda: flex_attention(Q, Q, Q, scale=torch.ones(2)), "scale must be one real number"),
        (lambda: flex_attention(Q, Q, Q, scale="1"), "scale must be one real number"),
        (lambda: flex_attention(Q.half(), Q.bfloat16(), Q.half()), "cast them to one dtype"),
        (lambda: flex_attention(Q, Q, Q, align="left"), "'top_left' or 'bottom_right'"),
        (lambda: flex_attention(Q, Q, Q, return_lse=True, return_aux=AuxRequest()), "both given"),
        (lambda: flex_attention(Q, Q, Q, block_mask=causal), "mask_mod="),
        (lambda: flex_attention(Q, Q, Q, block_mask=mask(1, 1, 8, 8), mask_mod=causal), "both given"),
        (lambda: flex_attention(*[Q.repeat(2, 1, 1, 1)] * 3, block_mask=mask(3, 1, 8, 8)), r"\(3, 1\), but query has"),
        (lambda: flex_attention(Q, Q, Q, block_mask=mask(2, 3, 8, 8)), r"\(2, 3\), but query has \(2, 4\)"),
        (lambda: flex_attention(Q, Q, Q, block_mask=mask(1, 1, 8, 8), align="bottom_right"), "built with 'top_left'"),
        (lambda: flex_attention(Q, Q, Q, block_mask=mask(1, 1, 8, 8).to("meta")), r"block_mask.to\(query.device\)"),
        (
            lambda: flex_attention(
                Q, Q, Q, block_mask=BlockMask.from_kv_blocks(INTS, INTS[None], None, None, 4, None, (8, 8))
            ),
            "too few blocks",
        ),
        (
            lambda: flex_attention(Q, Q, Q, block_mask=BlockMask.from_kv_blocks(INTS + 2, INTS[None], None, None, 8)),
            "holds 2",
        ),
        (lambda: flex_attention(Q, Q, Q, kernel_options={"block_m": 64}), "nearest is 'BLOCK_M'"),
        (lambda: flex_attention(Q, Q, Q, kernel_options={"BLOCK_M": 48}), "must be one of"),
        (lambda: flex_attention(Q, Q, Q, kernel_options={"BACKEND": "fast"}), "AUTO, HOPPER, TRITON, TORCH"),
        (lambda: flex_attention(Q, Q, Q, kernel_options={"BACKEND": "hopper"}), "HOPPER backend, which needs"),
        (lambda: flex_attention(Q, Q, Q, kernel_options={"BACKEND": "triton"}), "TRITON backend, which needs"),
        (lambda: flex_attention(Q, Q, Q, lambda s, b, h, q, kv: s + TABLE.to("meta")[q]), "move the tensor"),
        (lambda: mask(1, 1, -8, 8), "Q_LEN is -8"),
        (lambda: mask(1, 1, 8, 8, BLOCK_SIZE=0), "positive int"),
        (lambda: BlockMask.from_kv_blocks(INTS.float(), INTS[None]), "int32 or int64"),
        (lambda: BlockMask.from_kv_blocks(INTS, INTS), "they must be"),
        (lambda: BlockMask.from_kv_blocks(INTS, INTS[None], INTS), "or neither"),
    ],
)
def test_arguments(call, message):
    assert_refused(call, message)


def assert_refused(call, message):
    with pytest.raises((ValueError, TypeError), match=message) as caught:
        call()
    assert len(str(caught.value)) < 200


PACKED, CU, MAP = torch.randn(8, 4, 16), torch.tensor([0, 3, 8]), torch.ones(1, 1, 1, 2, dtype=torch.bool)


def varlen(cu_seqlens_k=CU, value=PACKED, **keywords):
    return flex_attention_varlen(PACKED, PACKED, value, CU, cu_seqlens_k, **keywords)


def varlen_mask(offsets=CU, total=8, heads=None):
    return create_varlen_block_mask(causal, offsets, offsets, total, total, heads)


def jagged(offsets=CU):
    return torch.nested.nested_tensor_from_jagged(PACKED, offsets).transpose(1, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: varlen(value=Q), r"value must be \(tokens, heads, head dim\)"),
        (lambda: varlen(value=PACKED[:5]), r"value is \(5, 4, 16\); their tokens and heads must agree"),
        (lambda: varlen([0, 3, 8]), "cu_seqlens_k must be a tensor, not a list"),
        (lambda: varlen(CU.float()), "cu_seqlens_k is torch.float32, but must be int32 or int64"),
        (lambda: varlen(cu_seqlens_q_padded=CU.short()), "cu_seqlens_q_padded is torch.int16"),
        (lambda: varlen(CU[None]), r"must be \(sequences \+ 1,\)"),
        (lambda: varlen(CU[:0]), r"must be \(sequences \+ 1,\)"),
        (lambda: varlen(CU[:2]), "cu_seqlens_q has 3 offsets and cu_seqlens_k 2"),
        (lambda: varlen(CU.to("meta")), "cu_seqlens_k is on meta, but must be on cpu"),
        (lambda: varlen(block_mask=mask(1, 1, 8, 8)), "create_varlen_block_mask"),
        (lambda: varlen(block_mask=varlen_mask(CU[::2])), "built for 1 sequences, but the call has 2"),
        (lambda: varlen(block_mask=varlen_mask(total=9)), r"lengths \(9, 9\), but query and key have \(8, 8\)"),
        (lambda: varlen(block_mask=varlen_mask(heads=3)), "the same or 1"),
        (lambda: varlen(block_mask=varlen_mask(), align="bottom_right"), "built with 'top_left'"),
        (lambda: flex_attention(Q, Q, Q, block_mask=varlen_mask()), "call flex_attention_varlen"),
        (lambda: varlen_mask(total=7), "within the 7 tokens"),
        (lambda: varlen_mask(total=CU[-1] / 2), "total_q is tensor"),
        (lambda: varlen_mask(CU.double()), "int32 or int64"),
        (lambda: flex_attention(jagged(), Q, Q), "all have layout torch.jagged; key has not"),
        (lambda: flex_attention(*[jagged().transpose(1, 2)] * 3), r"transpose\(1, 2\)"),
        (lambda: flex_attention(jagged(), jagged(CU[::2]), jagged()), "query has 2 sequences and key has 1"),
        (lambda: flex_attention(jagged(), jagged(), jagged(CU.clamp(max=2))), "different lengths"),
        (lambda: BlockMask.from_block_map(MAP.int()), "must be bool"),
        (lambda: BlockMask.from_block_map(MAP[0]), r"\(B or 1, H or 1, query blocks, key blocks\)"),
        (lambda: BlockMask.from_block_map(MAP, 64, seq_lengths=(64, 129)), r"has \(1, 2\) blocks.* make \(1, 3\)"),
        (lambda: BlockMask.from_block_map(MAP, kv_block_sizes=[1, 2]), "must be tensors"),
        (lambda: BlockMask.from_block_map(MAP, kv_block_sizes=CU[:2].float()), "int32 or int64"),
        (lambda: BlockMask.from_block_map(MAP, kv_block_sizes=CU[:1]), "one size for each of 2 key blocks"),
        (lambda: BlockMask.from_block_map(MAP, kv_block_sizes=CU), "3 sizes for 2 key blocks"),
        (lambda: BlockMask.from_block_map(MAP, kv_block_sizes=CU[:2].to("meta")), "kv_block_sizes is on meta"),
    ],
)
def test_ragged_arguments(call, message):
    assert_refused(call, message)


@pytest.mark.parametrize(
    ("role", "mod", "message"),
    [
        ("score_mod", lambda s, b, h, q, kv: s if q > kv else -s, "torch.where"),
        ("mask_mod", lambda b, h, q, kv: 0 <= q - kv <= 4, "chained comparison"),
        ("score_mod", lambda s, b, h, q, kv: s + math.exp(h), "in place of `math`"),
        ("score_mod", lambda s, b, h, q, kv: s + [1, 2, 3, 4][h], "index a tensor"),
        (
            "score_mod",
            lambda s, b, h, q, kv: torch.lgamma(s),
            "`torch.lgamma` needs `prims::lgamma`, which is not supported",
        ),
        ("score_mod", lambda s, b, h, q, kv: s + torch.rand_like(s), "`aten::rand_like` would draw once"),
        ("score_mod", lambda s, b, h, q, kv: (s + TABLE).sum(), "index it with"),
        ("score_mod", lambda s, b, h, q, kv: TABLE.add_(s), "cannot write"),
        ("score_mod", lambda s, b, h, q, kv: s & q, "`operator.and_` fails here"),
        ("score_mod", lambda b, h, q, kv: q, r"5 arguments \(score, b, h, q_idx, kv_idx\)"),
        ("mask_mod", lambda s, b, h, q, kv: q > kv, r"4 arguments \(b, h, q_idx, kv_idx\)"),
        ("score_mod", lambda s, b, h, q, kv: q > kv, "goes in `mask_mod`"),
        ("score_mod", lambda s, b, h, q, kv: s + TABLE[:3], r"one number, not .* shape \(3,\)"),
        ("score_mod", lambda s, b, h, q, kv: None, "not a NoneType"),
        ("mask_mod", lambda b, h, q, kv: q - kv, "one bool, not a torch.int64"),
    ],
)
@pytest.mark.parametrize("compiled", [False, True])
def test_mods(role, mod, message, compiled):
    attention = torch.compile(flex_attention, backend="eager") if compiled else flex_attention
    with pytest.raises(ModError, match=rf"test_errors.py:{mod.__code__.co_firstlineno}: .*{message}"):
        attention(Q, Q, Q, **{role: mod})


@pytest.mark.parametrize(
    ("mod", "ours", "pytorchs"),
    [
        (lambda s, b, h, q, kv: s + TABLE[q / 2], r"cast it with `.int\(\)`", "indices must be long"),
        (lambda s, b, h, q, kv: s + TABLE[h, q], "too many indices", "too many indices"),
    ],
)
def test_indexing_that_pytorch_refuses_too(mod, ours, pytorchs):
    with pytest.raises(ModError, match=rf"test_errors.py:{mod.__code__.co_firstlineno}: .*{ours}"):
        flex_attention(Q, Q, Q, mod)
    with pytest.raises((RuntimeError, IndexError), match=rf"(?s){pytorchs}.*test_errors.py"):
        torch.compile(flex_attention, backend="eager", fullgraph=True)(Q, Q, Q, mod)


def test_changing_a_capture_before_the_backward_raises():
    bias = torch.randn(70)
    out = flex_attention(*on("cpu").qkv(), lambda s, b, h, q, kv: s * bias[kv])
    bias += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_runs_without_triton():
    script = """
import sys
sys.modules["triton"] = None
import flexattn, torch
q = torch.ones(1, 1, 4, 8, requires_grad=True)
flexattn.flex_attention(q, q, q, lambda s, b, h, q, kv: s.tanh(), mask_mod=lambda b, h, q, kv: q >= kv).sum().backward()
print(round(q.grad.sum().item()), flexattn.explain(q, q, q).backend)
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert result.stdout.split() == ["32", "TORCH"], result.stderr
