"""Tangents and second derivatives on each backend."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck
from torch.autograd.gradcheck import gradgradcheck

import flexattn
from flexattn import BlockMask, flex_attention, mods, reference
from flexattn.templates.torch import walk
from tests import test_modules_in_mods as modules
from tests import test_operators as operators
from tests import test_random_programs as programs
from tests.derivatives import ROUTES, by_double_backward, by_forward_mode, calls, check_derivatives
from tests.judge import TOLERANCE, assert_near, causal, listed_causal, on, seeded
from tests.packed import make_batch, spoil_free_memory
from tests.test_dropout import drawn

DOUBLE, GPU = on("cpu", torch.float64), on("cuda")


def curved(table, **keywords):
    """It is linear neither in the score nor in the table."""
    score_mod = lambda s, b, h, q, kv: (s * table[h, kv % 5]).tanh() * 3 + table[b % 2, (q - kv) % 5].sin() * s
    return {"score_mod": score_mod, "enable_gqa": True, **keywords}


@pytest.mark.parametrize("packed", [False, True])
def test_gradcheck(packed):
    inputs = [*DOUBLE.qkv(2, 2, 3, 4, 2, kv_heads=1), *(torch.randn(n, dtype=torch.float64) for n in ((2, 5), 2))]
    given = {"mask_mod": lambda b, h, q, kv: q + b >= kv, "dropout_p": 0.3}
    if packed:
        inputs[:3] = [x.detach().transpose(1, 2).flatten(0, 1) for x in inputs[:3]]
        given |= {"cu_seqlens_q": torch.tensor([0, 2, 6]), "cu_seqlens_k": torch.tensor([0, 5, 8])}
    attention = "flex_attention_varlen" if packed else "flex_attention"
    inputs = [x.requires_grad_() for x in inputs]
    for batched in (False, True):  # the older vmap allows no random numbers
        call = seeded(calls(lambda table, sink: curved(table, sink=sink, **given), attention)[0])
        modes = {"check_batched_grad": batched, "fast_mode": batched or packed}
        assert gradcheck(call, inputs, check_forward_ad=True, check_batched_forward_grad=batched, **modes)
        assert gradgradcheck(call, inputs, check_fwd_over_rev=True, **modes | {"fast_mode": True})
        given["dropout_p"] = 0


@pytest.mark.parametrize("route", ROUTES)
def test_without_mods(backend, route):
    check_derivatives(*calls(dict), backend.qkv(1, 1, 70, 130, value_dim=24), route)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_curved_mod_with_groups_a_sink_and_a_mask(backend, deterministic):
    inputs = [*backend.qkv(2, 2, 70, kv_heads=1, kv_batch=1), backend.learnable(2, 5), backend.learnable(2)]
    both = calls(lambda table, sink: curved(table, sink=sink, mask_mod=listed_causal, deterministic=deterministic))
    runs = [seeded(check_derivatives)(*both, inputs)[3] for _ in range(1 + deterministic)]
    assert all(map(torch.equal, runs[0], runs[-1]))


GRADIENT_KINDS = {
    "constant": lambda t, b, h, q, kv: t[0, h, 0, 0],
    "by query and by key": lambda t, b, h, q, kv: t[b, h, q, 0] * t[0, 0, 1, kv],
    "diagonal": lambda t, b, h, q, kv: t[0, h, 0, (q - kv) // 2],
    "each pair": lambda t, b, h, q, kv: t[b, h, q, kv],
}


@pytest.mark.parametrize("kind", GRADIENT_KINDS)
def test_each_kind_of_captured_gradient(backend, kind):
    keywords = lambda table: {"score_mod": lambda s, *place: s * GRADIENT_KINDS[kind](table, *place).cos()}
    check_derivatives(*calls(keywords), [*backend.qkv(1, 1, 70), backend.learnable(1, 1, 70, 70)], by_double_backward)


def test_empty_rows_and_nan_at_hidden_pairs(backend):
    def keywords(gain):
        score_mod = lambda s, b, h, q, kv: s * ((q - kv - 3) * gain[h].exp()).sqrt().tanh()
        return {"score_mod": score_mod, "mask_mod": lambda b, h, q, kv: q > kv + 3}

    got = check_derivatives(*calls(keywords), [*backend.qkv(1, 1, 70), backend.learnable(1)])
    assert not any(tensor[:, :, :4].any() for tensor in (*got[1], got[3][0]))


def test_a_score_of_minus_infinity_and_a_sink_of_it(backend):
    keywords = lambda sink: {
        "score_mod": lambda s, b, h, q, kv: s.where((kv % 3 > 0) & (q != 2), -torch.inf),
        "sink": sink,
    }
    check_derivatives(*calls(keywords), [*backend.qkv(1, 2, 64), backend.tensor([-torch.inf, 1.0]).requires_grad_()])


def test_packed_with_padding(backend):
    batch = make_batch(backend, [70, 0, 20, 3], [40, 5, 90, 0], padding=[3, 0, 5, 1], heads=(2, 1))
    keywords = lambda table, sink: curved(table, sink=sink, mask_mod=causal, align="bottom_right", **batch.offsets)
    spoil_free_memory(batch.qkv)
    inputs = [*batch.qkv, backend.learnable(2, 5), backend.learnable(2)]
    check_derivatives(*calls(keywords, "flex_attention_varlen"), inputs)


@pytest.mark.parametrize("size", [64, 24])
def test_short_blocks_whose_padding_is_nan(backend, size):
    counts, (q, k, v) = backend.tensor([size, 5], torch.int32), backend.qkv(1, 1, 20, 2 * size)
    mask = BlockMask.from_block_map(
        backend.tensor(torch.ones(1, 1, 1, 2)).bool(), size, kv_block_sizes=counts, seq_lengths=(20, 2 * size)
    )
    with torch.no_grad():
        k[:, :, size + 5 :] = v[:, :, size + 5 :] = torch.nan
    check_derivatives(*calls(lambda: {"block_mask": mask}), [q, k, v])


@pytest.mark.gpu
@pytest.mark.parametrize("size", [128, 64])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (96, 48), (192, 128)], ids=str)
def test_many_items_for_each_block(name, dims, size):
    """Some see no key, so their results follow closely on the last ones'."""
    mask = GPU.mask(lambda b, h, q, kv: ((q - kv).abs() < 300) & (q // 128 != 2), 700, BLOCK_SIZE=size)
    qkv = GPU.qkv(9, 8, 700, dim=dims[0], value_dim=dims[1], kv_heads=2)
    check_derivatives(*calls(lambda: {"block_mask": mask, "enable_gqa": True}), qkv)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
def test_long_packed_sequences(name, dim):
    batch = make_batch(GPU, [1500, 0, 900, 2100], padding=[3] * 4, heads=(8, 2), dims=(dim, dim))
    keywords = lambda table, sink: curved(table, sink=sink, mask_mod=causal, **batch.offsets)
    spoil_free_memory(batch.qkv)
    check_derivatives(*calls(keywords, "flex_attention_varlen"), [*batch.qkv, GPU.learnable(8, 5), GPU.learnable(8)])


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dual", range(3), ids=["query", "key", "value"])
def test_inputs_without_a_tangent(name, dual, packed):
    """The kernels read one row of zeros for those, with strides of 0."""
    batch = make_batch(GPU, [200, 90])
    qkv, given = (batch.qkv, batch.offsets) if packed else (GPU.qkv(2, 2, 200), {})
    both = calls(lambda: given, "flex_attention_varlen" if packed else "flex_attention")
    tangent = torch.randn_like(qkv[dual])

    def moved(call, dtype):
        inputs = [x.detach().to(dtype) for x in qkv]
        of_one = lambda x: call(*inputs[:dual], x, *inputs[dual + 1 :])[0]
        return torch.func.jvp(of_one, (inputs[dual],), (tangent.to(dtype),))[1]

    assert_near(moved(both[0], GPU.dtype), moved(both[1], torch.float64), TOLERANCE[GPU.dtype], 0, "tangent")


def test_dropout(backend):
    kept = seeded(drawn)(backend, (1, 2, 70, 32), 0.3)
    ours, exact = calls(lambda: {"dropout_p": 0.3}, truth={"kept": kept})
    check_derivatives(seeded(ours), exact, backend.qkv(1, 2, 70, 32), by_double_backward)


@pytest.mark.parametrize("shape", [(0, 2, 3, 3), (1, 2, 0, 3), (1, 2, 3, 0)])
def test_no_pairs(backend, shape):
    check_derivatives(*calls(lambda sink: {"sink": sink}), [*backend.qkv(*shape), backend.learnable(2)])


@pytest.mark.parametrize("route", ROUTES)
def test_where_one_key_has_all_the_weight_only_its_value_moves_the_output(backend, route):
    q, k, v = (tensor.detach() for tensor in backend.qkv(1, 1, 70, 128, dtype=torch.float16))
    q, k = (
        q.round().clamp(-3, 3),
        k.round().clamp(-3, 3),
    )  # so each product is exact, and the next line keeps them apart
    q[..., 0], k[..., 0] = 1, backend.tensor(torch.randperm(128) / 128)
    both = calls(lambda: {"scale": 2.0**30})
    check_derivatives(
        *(lambda *qkv, call=call: call(*qkv)[:1] for call in both), [x.requires_grad_() for x in (q, k, v)], route
    )


def test_rows_of_very_low_scores(backend):
    score_mod = lambda s, b, h, q, kv: torch.where(q % 50 == 3, -(2.0**30), s)
    check_derivatives(*calls(lambda: {"score_mod": score_mod, "mask_mod": causal}), backend.qkv(1, 1, 70))


@pytest.mark.parametrize("score_mod", [None, mods.soft_cap(5.0)], ids=["plain", "capped"])
def test_half_precision_errs_at_most_twice_as_much_as_dense_attention(backend, score_mod):
    inputs, keywords = backend.qkv(1, 1, 130, dim=32, dtype=torch.float16), {"score_mod": score_mod, "mask_mod": causal}
    tangents, grads = [torch.randn_like(x) for x in inputs], [torch.randn_like(inputs[0])]

    def derivatives(attention, dtype):
        call = lambda *qkv: [attention(*qkv, **keywords).to(dtype)]
        given = ([x.detach().to(dtype).requires_grad_() for x in group] for group in (inputs, tangents, grads))
        _, moved, _, second = by_double_backward(call, *given)
        return [x.double() for x in (*moved, *second)]

    exact = derivatives(reference.flex_attention, torch.float64)
    dense = derivatives(functools.partial(reference.flex_attention, dtype=torch.float16), torch.float16)
    for ours, theirs, want in zip(derivatives(flex_attention, torch.float16), dense, exact, strict=True):
        assert (ours - want).norm() <= 2 * (theirs - want).norm()


@pytest.mark.parametrize("route", ROUTES)
def test_random_programs(backend, route):
    lengths = st.sampled_from([1, 63, 64, 65]) | st.integers(1, 140)

    @seed(ROUTES.index(route))
    @settings(
        max_examples=12 if backend.name == "TORCH" else 3,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(
        score=programs.scores,
        mask=programs.truths,
        shape=st.tuples(st.integers(1, 2), st.integers(1, 2), lengths, lengths, st.sampled_from([16, 24])),
        sharing=st.fixed_dictionaries({"kv_heads": st.sampled_from([None, 1]), "kv_batch": st.sampled_from([None, 1])}),
        block_size=st.sampled_from([128, 64, (16, 128), 50]),
        align=st.sampled_from(["top_left", "bottom_right"]),
    )
    def one_program(score, mask, shape, sharing, block_size, align):
        torch.manual_seed(0)
        ids = backend.tensor(torch.randint(-99, 99, (programs.SIZE,)))
        names = lambda *place: {"ids": ids} | dict(zip(("b", "h", "q", "kv"), place, strict=True))
        mask_mod = lambda *place: programs.evaluate(mask, names(*place))
        blocks = backend.mask(mask_mod, *shape[2:4], BLOCK_SIZE=block_size, align=align)

        def keywords(table):
            def score_mod(s, *place):
                value = programs.evaluate(score, names(*place) | {"s": s, "table": table}) + s * table[0, 0].cos()
                return value * (mask_mod(*place).to(s.dtype) * 2 - 1).sqrt()  # NaN at hidden pairs

            return {"score_mod": score_mod, "block_mask": blocks, "enable_gqa": True, "align": align}

        inputs = [*backend.qkv(*shape, **sharing), backend.learnable(programs.SIZE, programs.SIZE)]
        check_derivatives(*calls(keywords, truth={"block_mask": None, "mask_mod": mask_mod}), inputs, route)

    one_program()


@pytest.mark.parametrize(("kind", "functions"), [group for group in operators.GROUPS if group.values[0] != "integer"])
def test_each_function_of_a_mod(kind, functions):
    """With one key, lse is the mod's result."""
    tables, query = (
        [x[:, :8] for x in operators.operands(kind, len(functions), "cpu")],
        torch.zeros(1, len(functions), 8, 1),
    )
    tangents, grads = [torch.randn_like(table) for table in tables], [torch.ones(len(functions), 8)]

    def ours(*tables):
        score_mod = operators.one_for_each_head(list(functions.values()), tables)
        return flex_attention(query, query[:, :, :1], query[:, :, :1], score_mod, return_lse=True)[1].unbind()

    def exact(x, y):
        hardsigmoid = lambda x, y: (x / 6 + 0.5).clamp(0, 1)  # PyTorch's has no double backward
        own = [hardsigmoid if name == "hardsigmoid" else function for name, function in functions.items()]
        rows = [[f(x[head, row], y[head, row]).float() for row in range(8)] for head, f in enumerate(own)]
        return [torch.stack([*map(torch.stack, rows)]) + 0 * (x * y).square().sum()]

    _, moved, _, second = by_forward_mode(ours, tables, tangents, grads)
    _, want_moved, _, want_second = by_double_backward(exact, tables, tangents, grads)
    for got, want in zip((*moved, *second), (*want_moved, *want_second), strict=True):
        for head, name in enumerate(functions):
            torch.testing.assert_close(got[head], want[head], atol=1e-4, rtol=1e-4, msg=lambda x, n=name: f"{n}: {x}")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("make", [modules.not_finite_where_hidden, modules.of_each_position, modules.of_the_pair])
def test_modules_in_a_mod(make, route):
    net, score_mod = make()
    holder = torch.nn.Module()
    holder.net, names = net, [f"net.{name}" for name, _ in net.named_parameters()]

    def call(attention, q, k, v, *weights):
        holder.forward = lambda: attention(q, k, v, score_mod, mask_mod=causal, return_lse=True)
        return torch.func.functional_call(holder, {n: x.float() for n, x in zip(names, weights, strict=True)}, ())

    both = (functools.partial(call, attention) for attention in (flex_attention, reference.flex_attention))
    check_derivatives(*both, [*on("cpu").qkv(1, 2, 12), *net.parameters()], route)


def test_a_half_precision_tensor_has_a_tangent_beyond_its_range():
    gain, q = torch.zeros(1, dtype=torch.float16), torch.zeros(1, 1, 1, 1)
    lse = lambda gain: flex_attention(q, q, q, lambda s, b, h, i, j: gain[h].float() * 100_001.0, return_lse=True)[1]
    assert torch.func.jvp(lse, (gain,), (gain + 1,))[1] == 100_001


def test_chosen_keys_on_torch():
    lists = torch.randint(-1, 9, (1, 1, 7, 4))
    inputs = [*DOUBLE.qkv(1, 2, 7, 18, kv_heads=1), torch.randn(2, 5, dtype=torch.float64, requires_grad=True)]
    check_derivatives(*calls(lambda table: curved(table, key_indices=lists, key_block_size=2)), inputs)


def test_the_adapters():
    q, k, v = DOUBLE.qkv(2, 2, 9)
    bias = torch.randn(2, 9, 9, dtype=torch.float64, requires_grad=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        exact = lambda *inputs: [torch.nn.functional.scaled_dot_product_attention(*inputs)]
        check_derivatives(lambda *inputs: [flexattn.scaled_dot_product_attention(*inputs)], exact, [q, k, v, bias])
    ours = lambda *qkv: [flexattn.flash_attn_func(*(x.transpose(1, 2) for x in qkv), causal=True).transpose(1, 2)]
    check_derivatives(ours, lambda *qkv: [reference.flex_attention(*qkv, mask_mod=causal)], [q, k, v])


def test_a_batch_invariant_result_stays_so_in_forward_mode(backend):
    qkv = backend.qkv(1, 1, 70)
    got = check_derivatives(*calls(lambda: {"batch_invariant": True}), qkv)
    assert torch.equal(got[0][0], flex_attention(*qkv, batch_invariant=True))


@pytest.mark.parametrize("route", ROUTES)
def test_memory_is_linear_and_hidden_tiles_are_skipped(route):
    sizes = []

    qkv, window = on("cpu").qkv(1, 1, 4096, dim=2), flexattn.masks.sliding_window(100)
    with pytest.MonkeyPatch.context() as patch:
        bands = walk.bands
        note = lambda band: sizes.extend((band.rows.stop - band.rows.start) * (x.stop - x.start) for x, _ in band.runs)
        patch.setattr(walk, "bands", lambda problem: [note(band) or band for band in bands(problem)])
        route(lambda *qkv: [flex_attention(*qkv, mask_mod=window)], qkv, [x.detach() for x in qkv], [qkv[0].detach()])
    assert max(sizes) <= 128 * 256 and sum(sizes) <= 4 * 4096 * 256
