"""What a trace could silently get wrong: widths, defaults, aliases, attributes and random numbers."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch

import flexattn
from flexattn import ModError, create_mask, flex_attention, masks, reference
from flexattn.compiler import cache, lowering
from flexattn.compiler.ir import ancestors
from flexattn.compiler.target import interpreting
from flexattn.tracing.stored_mod import trace_mask_mod
from tests import expressions, test_operators
from tests.judge import TOLERANCE, assert_near, causal, check, on
from tests.test_block_mask import saved_and_loaded

CPU = on("cpu")

WIDE = {
    "a window of any size": (lambda b, h, q, kv: kv >= q - sys.maxsize, None),
    "one chunk": (masks.chunked(sys.maxsize), None),
    "a ready-made window": (masks.sliding_window(sys.maxsize), causal),
    "a product": (lambda b, h, q, kv: (q - kv) * 2**30 >= 0, causal),
    "a shift": (lambda b, h, q, kv: (q << 33) + 5 > (kv << 33), causal),
}


@pytest.mark.parametrize("case", WIDE)
def test_integers_are_int64(backend, case):
    qkv, (mask_mod, meant) = backend.qkv(1, 1, 140), WIDE[case]
    check(qkv, mask_mod=mask_mod, truth={"mask_mod": meant})
    assert torch.equal(*(reference.flex_attention(*qkv, mask_mod=mod) for mod in (mask_mod, meant)))


def test_the_square_of_a_far_distance(backend):
    near = lambda b, h, q, kv: (q - kv) ** 2 < 100**2
    qkv, truth = backend.qkv(1, 1, 20, 70_000), {"mask_mod": masks.sliding_window(99, 99)}
    if (backend.name, backend.device) != ("TRITON", "cpu"):  # the interpreter would take a minute over the backward
        check(qkv, mask_mod=near, truth=truth)
    assert backend.mask(near, 20, 70_000).to_dense().sum() == 1


def test_ordinary_mods_take_no_64_bit_arithmetic():
    table, width = torch.zeros(2, 600), 9
    score_mod = lambda s, b, h, q, kv: s + table[h, q - kv] + (q // width - kv % 7) ** 2 + (q >> 2 ^ kv)
    source = flexattn.explain(*CPU.qkv(), score_mod).source
    assert "int64" not in source.replace("+ 1, tl.int64)", "").replace("tl.cast(2 * (", "")


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("order", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_each_call_follows_the_default_dtype_of_its_time(backend, order):
    limit = 300.5 + (order[0] == torch.float32)
    mask_mod = lambda b, h, q, kv: (q - kv < limit) & (q / (kv + 1) > 0.993)
    for dtype in order:
        with default_dtype(dtype):
            got = create_mask(mask_mod, 1, 1, 400, 40, backend.device)
            assert torch.equal(got[0, 0].cpu(), mask_mod(*expressions.positions(*got.shape)))


def test_a_call_does_not_keep_the_default_dtype_of_an_earlier_one():
    mask_mod, qkv = lambda b, h, q, kv: q - kv < 300.5, CPU.qkv(1, 1, 400)
    with default_dtype(torch.bfloat16):
        flex_attention(*qkv, mask_mod=mask_mod)
    check(qkv, mask_mod=mask_mod)


def test_a_saved_mask_keeps_the_default_dtype_of_its_time():
    mask_mod = lambda b, h, q, kv: (q - kv < 300.5) & (torch.where(q > 9, 0.993, 0.1) < q / (kv + 1))
    mask, want = saved_and_loaded(CPU.mask(mask_mod, 400)), mask_mod(*expressions.positions(1, 1, 400, 400))
    qkv = CPU.qkv(1, 1, 400)
    with default_dtype(torch.bfloat16):
        check(qkv, block_mask=mask, truth={"block_mask": None, "mask_mod": lambda b, h, q, kv: want[q, kv]})


@pytest.mark.parametrize(("kind", "functions"), test_operators.GROUPS[::2])
def test_a_program_is_lowered_alike_under_any_default_dtype(kind, functions):
    mod = test_operators.one_for_each_head(
        list(functions.values()), test_operators.operands(kind, len(functions), "cpu")
    )
    mods = trace_mask_mod(lambda b, h, q, kv: mod(kv.float(), b, h, q, kv) > 0, torch.device("cpu"))

    def lowered(spaces):  # which give another text, and so miss the caches
        mask = lowering.lower(mods.program + " " * spaces, (torch.int32,) * len(mods.ints)).mask
        return [(node.op, node.dtype, repr(node.detail)) for node in ancestors([mask])]

    with default_dtype(torch.bfloat16):
        other = lowered(1)
    assert other == lowered(2)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    "draw", [lambda: torch.rand(()), lambda: torch.randn(1), lambda: torch.ones(()).bernoulli_(0.5)]
)
def test_random_numbers_are_refused(draw, compiled):
    attention = torch.compile(flex_attention, backend="aot_eager") if compiled else flex_attention
    with pytest.raises(Exception, match=r"test_tracing_hazards.py:\d+: .*dropout_p") as raised:
        attention(*CPU.qkv(), lambda s, *_: torch.where(draw() < 0.5, s, -torch.inf))
    assert compiled or raised.type is ModError


def test_dropout_that_does_nothing_is_no_random_number():
    table, idle = torch.randn(70), torch.nn.Dropout(0.5).eval()
    with torch.inference_mode():
        qkv, score_mod = CPU.qkv(), lambda s, b, h, q, kv: s + idle(table)[kv]
        assert_near(flex_attention(*qkv, score_mod), reference.flex_attention(*qkv, score_mod), 1e-5, 0, "out")


TABLE = torch.randn(70, 3)


def through_a_cast(s, b, h, q, kv):
    y = s.float()
    y *= 2
    return s


def through_an_element(s, b, h, q, kv):
    vector = TABLE[q] * s
    first = vector[0]
    first += 1
    return vector.sum()


def through_a_window(s, b, h, q, kv):
    row = TABLE[q]
    first = row[0]
    row *= s
    return first


def through_a_capture(s, b, h, q, kv):
    own = TABLE.clone()
    s = s + own[q, 0]
    own.zero_()
    return s


@pytest.mark.parametrize("mod", [through_a_cast, through_an_element, through_a_window, through_a_capture])
def test_a_write_that_another_value_would_show_is_refused(mod):
    with pytest.raises(ModError, match="in-place operation on another|writes to a tensor that it has read"):
        flex_attention(*CPU.qkv(), mod)


def test_a_write_to_a_value_that_is_used_alone_is_kept():
    def doubled(s, b, h, q, kv):
        y = s.float()
        y *= 2
        return y

    check(CPU.qkv(), score_mod=doubled, truth={"score_mod": lambda s, *_: s * 2})


def test_an_attribute_of_a_tensor_is_read_at_each_call():
    qkv, holder = CPU.qkv(1, 1, 8), torch.zeros(1)
    for holder.max in (1.0, 1.0, 1.0, 1.0, 3.0):
        check(qkv, lambda s, *_: s * holder.max)


def negated(tensor):
    """The same values, which are stored with the other sign."""
    lazy = torch.complex(tensor.float(), -tensor.float()).to(tensor.dtype.to_complex()).conj().imag
    assert lazy.is_neg()
    return lazy


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_lazy_negation(backend):
    inputs = [tensor.detach() for tensor in (*backend.qkv(1, 2, 40), backend.learnable(2), backend.learnable(40))]
    grad = torch.randn_like(inputs[0])

    def step(attention, q, k, v, sink, bias, grad):
        q = q.detach().requires_grad_()
        out = attention(
            q, k, v, lambda s, b, h, q, kv: s + bias[kv], mask_mod=lambda b, h, q, kv: bias[kv] > 0, sink=sink
        )
        return out, torch.autograd.grad(out, q, grad.to(out.dtype))[0]

    want, given = step(reference.flex_attention, *inputs, grad), [*inputs, grad]
    compiled = [] if interpreting() else [(torch.compile(flex_attention), 2)]
    for attention, place in [*((flex_attention, place) for place in range(6)), *compiled]:
        got = step(attention, *given[:place], negated(given[place]), *given[place + 1 :])
        for ours, exact in zip(got, want, strict=True):
            assert_near(ours, exact, 2 * TOLERANCE[backend.dtype], 0, f"with input {place} negated")


@pytest.mark.parametrize("place", [0, 3], ids=["query", "sink"])
@pytest.mark.parametrize("casts", [False, True], ids=["prescaled", "autocast"])
def test_lazy_negation_of_what_a_compiled_call_first_scales_or_casts(place, casts):
    def attend(q, k, v, sink):
        with torch.autocast("cpu", enabled=casts):
            return flex_attention(q, k, v, sink=sink, kernel_options={"PRESCALE_QK": not casts})

    inputs = [*(tensor.detach() for tensor in CPU.qkv()), torch.tensor([3.0, 4.0]).half()]
    want = reference.flex_attention(*inputs[:3], sink=inputs[3])
    inputs[place] = negated(inputs[place])
    got = torch.compile(attend, fullgraph=True)(*inputs)
    assert_near(got, want, TOLERANCE[got.dtype], 0, "out")


def test_a_thread_may_trace_after_the_main_thread_has_returned(device):
    script = f"""
import threading, torch, flexattn

def late():
    threading.main_thread().join()
    q = torch.ones(1, 1, 8, 16, device="{device}", requires_grad=True)
    flexattn.flex_attention(q, q, q, lambda s, *_: s.sin()).sum().backward()
    print("done")

q = torch.ones(1, 1, 8, 16, device="{device}", requires_grad=True)
flexattn.flex_attention(q, q, q).sum().backward()
threading.Thread(target=late).start()
"""
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.stdout == "done\n" and "looking ahead failed" not in run.stderr, run.stderr


def test_a_cache_folder_that_cannot_be_used_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FLEXATTN_CACHE_DIR", str(tmp_path / "file" / "folder"))
    with pytest.raises(OSError, match="FLEXATTN_CACHE_DIR"):
        cache.load_source.__wrapped__("x = 1\n")
    monkeypatch.setenv("FLEXATTN_CACHE_DIR", str(tmp_path))
    cache.load_source.__wrapped__("x = 1\n")
    (path,) = tmp_path.glob("*.py")
    path.write_bytes(b"\xff\xfe")
    assert cache.load_source.__wrapped__("x = 1\n").x == 1
    path.unlink()
    path.mkdir()  # so the last step of writing fails
    with pytest.raises(OSError, match="FLEXATTN_CACHE_DIR"):
        cache.load_source.__wrapped__("x = 1\n")
    assert not [name for name in os.listdir(tmp_path) if name.endswith(".part")]
