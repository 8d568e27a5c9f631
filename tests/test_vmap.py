"""`vmap` against a loop over the samples, through the float64 reference."""

import itertools
from unittest import mock

import pytest
import torch
from torch.func import grad, jacfwd, jacrev, jvp, vmap

import flexattn
from flexattn import BlockMask, flex_attention, reference
from flexattn.runtime import plans
from tests import fixtures
from tests.derivatives import calls
from tests.judge import TOLERANCE, assert_near, causal, listed_causal, on, seeded
from tests.packed import cumulative
from tests.test_derivatives import curved
from tests.test_modules_in_mods import of_the_distance

SAMPLES = 3
CPU = on("cpu")


def with_gradients(call, count):
    """Of its first inputs."""
    loss = lambda *inputs: sum(x.nan_to_num(neginf=0).sin().sum() for x in call(*inputs))
    return lambda *inputs: (*call(*inputs), *grad(loss, tuple(range(count)))(*inputs))


def check_samples(ours, exact, inputs, dims, floor=1):
    """An input whose `dims` is not None has the samples there."""
    got = vmap(ours, tuple(dims))(*inputs)
    for n in range(SAMPLES):
        own = [x if dim is None else x.select(dim, n) for x, dim in zip(inputs, dims, strict=True)]
        want = exact(*(x.double() if x.is_floating_point() else x for x in own))
        for place, (x, y) in enumerate(zip(got, want, strict=True)):
            assert torch.equal(x[n].isfinite(), y.isfinite())
            assert_near(x[n][y.isfinite()], y[y.isfinite()], TOLERANCE[inputs[0].dtype], floor, f"result {place}")


def sampled(inputs, dims):
    draw = lambda x, dim: torch.stack([torch.randn_like(x) for _ in range(SAMPLES)], dim)
    return [x.detach() if dim is None else draw(x, dim) for x, dim in zip(inputs, dims, strict=True)]


@pytest.mark.parametrize("has_sink", [False, True], ids=["as entries", "as heads"])
@pytest.mark.parametrize("dims", [(0, 0, 0, 0, 0), (2, None, None, None, None)], ids=["all", "query"])
def test_results_and_each_samples_gradients(backend, dims, has_sink):
    inputs = sampled([*backend.qkv(2, 2, 20, kv_heads=1), backend.learnable(2, 5), backend.learnable(2)], dims)
    mask = backend.mask(lambda b, h, q, kv: q + b >= kv + h, 20, batch=2, heads=2, BLOCK_SIZE=16)
    both = calls(lambda table, sink: curved(table, block_mask=mask, sink=sink if has_sink else None))
    check_samples(*(with_gradients(call, 5) for call in both), inputs, dims, floor=10)


@pytest.mark.parametrize("shared", [False, True], ids=["own keys", "shared keys"])
def test_any_of_the_inputs_may_vary(shared):
    backend = on("cpu", torch.float64)
    given = [*backend.qkv(2, 2, 5, dim=3, kv_heads=1, kv_batch=1 if shared else 2), torch.randn(2, 5).double()]
    both = calls(lambda table: curved(table, mask_mod=listed_causal))
    for dims in [*itertools.product((0, None), repeat=4)][:-1]:
        check_samples(*(with_gradients(call, 4) for call in both), sampled(given, dims), dims)


def test_it_is_one_launch_in_each_direction():
    q, k, v = sampled(CPU.qkv(2, 2, 20), (0, 0, 0))
    with mock.patch.object(plans, "run", wraps=plans.run) as run:
        vmap(grad(lambda *qkv: flex_attention(*qkv, mask_mod=causal).sum()))(q, k, v)
    assert [call.args[3][0].query.shape[0] for call in run.call_args_list] == [2 * SAMPLES] * 2


def test_an_ordinary_backward_follows_it():
    inputs = [*CPU.qkv(2, 2, 20), CPU.learnable(SAMPLES, 2, 5)]
    ours, exact = calls(curved)
    got = torch.autograd.grad(vmap(ours, (None, None, None, 0))(*inputs)[0].sin().sum(), inputs)
    want = torch.autograd.grad(sum(exact(*inputs[:3], table)[0].sin().sum() for table in inputs[3]), inputs)
    for x, y in zip(got, want, strict=True):
        assert_near(x, y, 1e-5, 1, "gradient")


@pytest.mark.parametrize("how", ["mod", "built", "map", "lists", "sdpa", "chosen"])
def test_each_sample_has_its_own_mask(backend, how):
    qkv, documents = [x.detach() for x in backend.qkv(2, 2, 32)], torch.randint(3, (SAMPLES, 2, 32)).sort().values

    def attend(attention, q, k, v, ids):
        same = lambda b, h, i, j: ids[b, i] == ids[b, j]
        firsts = ids[:, None, ::16]
        if how == "sdpa" and attention is flex_attention:
            return [flexattn.scaled_dot_product_attention(q, k, v, ids[:, None, :, None] == ids[:, None, None])]
        if how == "chosen":
            return [attention(q, k, v, key_indices=torch.stack([ids, 31 - ids], -1)[:, None])]
        if how in ("mod", "sdpa"):
            return [attention(q, k, v, mask_mod=same)]
        if how == "built":
            mask = backend.mask(same, 32, batch=2, BLOCK_SIZE=16)
        elif how == "map":
            mask = BlockMask.from_block_map(firsts[..., None] == firsts[:, :, None], 16)
        else:
            mask = BlockMask.from_kv_blocks(
                torch.ones_like(firsts).int(), firsts[..., None].int() % 2, BLOCK_SIZE=16, seq_lengths=(32, 32)
            )
        return [attention(q, k, v, block_mask=mask)]

    ours, exact = (lambda *inputs, f=f: attend(f, *inputs) for f in (flex_attention, reference.flex_attention))
    check_samples(ours, exact, [*qkv, backend.tensor(documents)], (None, None, None, 0))


def test_packed(backend):
    offsets, dims = cumulative(backend, [12, 0, 20]), (0, 0, None, 0, 0)
    qkv = [x[0].transpose(0, 1) for x in backend.qkv(1, 2, 32, kv_heads=1)]
    inputs = [*sampled([*qkv, backend.learnable(2, 5)], dims[:4]), backend.tensor([[2, 0, 5], [9, 1, 3], [4, 4, 4]])]

    def keywords(table, reach):
        mask_mod = lambda b, h, q, kv: (q - kv).abs() <= reach[b] + h
        return curved(table, mask_mod=mask_mod, cu_seqlens_q=offsets, cu_seqlens_k=offsets)

    both = calls(keywords, "flex_attention_varlen")
    check_samples(*(with_gradients(call, 4) for call in both), inputs, dims, floor=10)


@pytest.mark.parametrize("has_sink", [False, True])
def test_dropout_follows_the_randomness(has_sink):
    q, k, v = (x.detach() for x in CPU.qkv(2, 2, 16))
    attend = lambda v: flex_attention(q, k, v, dropout_p=0.5, sink=torch.zeros(2) if has_sink else None)
    values = v.expand(SAMPLES, -1, -1, -1, -1)
    torch.testing.assert_close(seeded(vmap(attend, randomness="same"))(values), seeded(attend)(v).expand_as(values))
    dv, out = vmap(grad(lambda v: (attend(v).sum(),) * 2, has_aux=True), randomness="different")(values)
    assert len(set(out.tolist())) == SAMPLES
    torch.testing.assert_close((dv * v).flatten(1).sum(1), out, atol=1e-4, rtol=1e-4)  # the backward drew the same
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(values)


def test_tangents_and_second_derivatives_of_each_sample(backend):
    dims = (0, None, 0, None)
    inputs = sampled([*backend.qkv(2, 1, 20), backend.learnable(2, 5)], dims)
    tangents = [torch.randn_like(x if dim is None else x[0]) for x, dim in zip(inputs, dims, strict=True)]
    moved = lambda f: (
        lambda *x: jvp(
            with_gradients(f, 4), x, tuple(t.to(x[0].dtype if n < 3 else x[3].dtype) for n, t in enumerate(tangents))
        )[1]
    )
    ours, exact = calls(lambda table: curved(table, mask_mod=causal))
    check_samples(moved(ours), moved(exact), inputs, dims, floor=100)


def test_jacobians_nesting_and_batched_gradients():
    q, k, v = on("cpu", torch.float64).qkv(2, 2, 3, dim=2, kv_heads=1)
    table = torch.randn(2, 5, dtype=torch.float64, requires_grad=True)
    ours, exact = (lambda *x, f=f: f(x[0], k, v, x[1])[0] for f in calls(lambda t: curved(t, mask_mod=causal)))
    want = jacrev(exact, (0, 1))(q, table)
    for got in (
        jacrev(ours, (0, 1))(q, table),
        jacfwd(ours, (0, 1))(q, table),
        torch.autograd.functional.jacobian(ours, (q, table), vectorize=True),
    ):
        torch.testing.assert_close(got, want)
    queries, tables = torch.randn(3, *q.shape).double(), torch.randn(4, *table.shape).double()
    want = torch.stack([torch.stack([exact(x, y) for y in tables]) for x in queries])
    torch.testing.assert_close(vmap(vmap(ours, (None, 0)), (0, None))(queries, tables), want)


@pytest.mark.parametrize("count", [0, 1])
def test_no_sample_and_one(count):
    q, k, v = (x.detach() for x in CPU.qkv(2, 2, 5))
    call = grad(lambda table: ((out := calls(curved)[0](q, k, v, table)[0]).sum(), out), has_aux=True)
    table = torch.randn(2, 5)
    for got, want in zip(vmap(call)(table.expand(count, 2, 5)), call(table), strict=True):
        torch.testing.assert_close(got, want.expand(count, *want.shape))


def test_an_ensemble_of_modules_in_a_mod():
    (net, score_mod), (q, k, v) = of_the_distance(), CPU.qkv(1, 2, 12)
    holder = torch.nn.Module()
    holder.net, holder.forward = net, lambda attention: attention(q, k, v, score_mod).sin().sum()
    loss = lambda weights, attention: torch.func.functional_call(holder, weights, attention)
    weights = {name: torch.randn(SAMPLES, *x.shape) / 4 for name, x in holder.named_parameters()}
    got = vmap(grad(loss), (0, None))(weights, flex_attention)
    for n in range(SAMPLES):
        for name, want in grad(loss)({name: x[n] for name, x in weights.items()}, reference.flex_attention).items():
            assert_near(got[name][n], want, 1e-5, 1, name)


@pytest.mark.parametrize("name", ["program_format_1", "program_format_2", "term_program_format_2"])
def test_a_stored_program_keeps_its_meaning(name):
    module, samples = (
        torch.export.load(fixtures.FOLDER / f"{name}.pt2").module(),
        torch.randn(3, 2, 1, 2, fixtures.LENGTH, 8),
    )
    call = with_gradients(lambda weights, *qkv: [torch.func.functional_call(module, weights, qkv)], 2)
    weights = dict(module.named_parameters())
    got = torch.utils._pytree.tree_map(lambda x: x[1], vmap(call, (None, 0, 0, 0))(weights, *samples))
    torch.testing.assert_close(got, call(weights, *samples[:, 1]), atol=1e-4, rtol=1e-4)
