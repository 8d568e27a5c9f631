"""Derivatives on every route to the operators, and the combinations that raise."""

import io
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jvp, vmap
from torch.utils.flop_counter import FlopCounterMode

import flexattn
from flexattn import flex_attention, reference
from flexattn.tracing import stages
from tests.judge import TOLERANCE, assert_near, causal, counted, listed_causal, on
from tests.test_mods import ClippedGate, RoundThrough
from tests.test_modules_in_mods import not_finite_where_hidden, of_the_distance

CPU = on("cpu")


class Layer(torch.nn.Module):
    def __init__(self, attention=flex_attention):
        super().__init__()
        self.attention = attention

    def forward(self, q, k, v, bias):
        score_mod = lambda s, b, h, q, kv: (s * bias[b, kv]).tanh()
        return self.attention(q, k, v, score_mod, mask_mod=listed_causal).to(q.dtype)


def loss_of(layer):
    return lambda *inputs: layer(*inputs).float().sin().sum()


def by_jvp(layer, inputs, tangents):
    return jvp(layer, inputs, tangents)


def of_a_capture_alone(layer, inputs, tangents):
    return jvp(lambda bias: layer(*inputs[:3], bias), inputs[3:], tangents[3:])


def by_dual(layer, inputs, tangents):
    with forward_ad.dual_level():
        duals = [forward_ad.make_dual(x, tangent) for x, tangent in zip(inputs, tangents, strict=True)]
        return tuple(forward_ad.unpack_dual(layer(*duals)))


def for_each_sample(layer, inputs, tangents):
    return vmap(grad(loss_of(layer), (0, 3)), (0, None, None, None))(torch.stack([inputs[0], tangents[0]]), *inputs[1:])


def forward_over_reverse(layer, inputs, tangents):
    return jvp(grad(loss_of(layer), (0, 3)), inputs, tangents)[1]


def reverse_over_forward(layer, inputs, tangents):
    return grad(lambda *x: jvp(loss_of(layer), x, tangents)[1], (0, 3))(*inputs)


TRANSFORMS = [by_jvp, of_a_capture_alone, by_dual, for_each_sample, forward_over_reverse, reverse_over_forward]


def arguments(target):
    inputs = tuple(tensor.detach() for tensor in (*target.qkv(2, 1, 20), target.learnable(2, 20)))
    return inputs, tuple(map(torch.randn_like, inputs))


def assert_as_the_reference(got, transform, inputs, tangents):
    want = transform(Layer(reference.flex_attention), *(tuple(x.double() for x in xs) for xs in (inputs, tangents)))
    for place, (x, y) in enumerate(zip(got, want, strict=True)):
        assert_near(x, y, TOLERANCE[inputs[0].dtype], 10, f"result {place}")


@pytest.mark.parametrize("route", ["eager", "mode", "exported"])
def test_each_transform(target, route):
    layer, (inputs, tangents) = Layer(), arguments(target)
    if route == "exported":
        file = io.BytesIO()
        torch.export.save(torch.export.export(layer, inputs), file)
        file.seek(0)
        layer = torch.export.load(file).module()
    for transform in TRANSFORMS:
        with FlopCounterMode(display=False) if route == "mode" else torch.no_grad():
            got = transform(layer.forward, inputs, tangents)  # the counter's hooks on a module fail under torch.func
        assert_as_the_reference(got, transform, inputs, tangents)


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_compiled_around_the_transform(target, transform):
    inputs, tangents = arguments(target)
    assert_as_the_reference(counted(transform, target)[0](Layer(), inputs, tangents), transform, inputs, tangents)


def test_a_graph_that_dynamo_runs_as_it_is():
    inputs, tangents = arguments(CPU)
    got = torch.compile(by_dual, backend="eager", fullgraph=True)(Layer(), inputs, tangents)
    assert_as_the_reference(got, by_dual, inputs, tangents)


def test_a_compiled_step_trains_through_its_tangent(target):
    def step(layer, inputs, tangents, compile=lambda f: f):
        inputs = tuple(x.detach().requires_grad_() for x in inputs)
        out, tangent = compile(by_jvp)(layer, inputs, tangents)
        return torch.autograd.grad((out.float() * tangent).sum(), inputs)

    inputs, tangents = arguments(target)
    got = step(Layer(), inputs, tangents, lambda f: counted(f, target)[0])
    assert_as_the_reference(got, step, inputs, tangents)


@pytest.mark.parametrize("transform", [by_jvp, by_dual])
def test_a_transform_around_a_compiled_layer_never_drops_a_tangent(target, transform):
    layer, (inputs, tangents) = torch.compile(Layer(), backend="aot_eager"), arguments(target)
    layer(*inputs)
    if transform is by_dual and torch.__version__ < "2.16":
        with pytest.raises(NotImplementedError, match="flexattn has no forward_ad around a compiled"):
            transform(layer, inputs, tangents)
    else:
        assert_as_the_reference(transform(layer, inputs, tangents), transform, inputs, tangents)


def test_hessians_and_their_products():
    (q, k, v, bias), tangents = (tuple(x.double() for x in xs) for xs in arguments(CPU))
    ours, exact = (loss_of(Layer(attention)) for attention in (flex_attention, reference.flex_attention))
    want = torch.autograd.functional.vhp(exact, (q, k, v, bias), tangents)[1]
    torch.testing.assert_close(torch.autograd.functional.hvp(ours, (q, k, v, bias), tangents)[1], want)
    torch.testing.assert_close(hessian(ours, 3)(q, k, v, bias), hessian(exact, 3)(q, k, v, bias))


def test_a_backward_within_the_dual_level_has_tangents():
    def transform(layer, inputs, tangents):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x.clone().requires_grad_(), t) for x, t in zip(inputs, tangents, strict=True)]
            return [forward_ad.unpack_dual(x).tangent for x in torch.autograd.grad(loss_of(layer)(*duals), duals)]

    assert_as_the_reference(transform(Layer(), *(given := arguments(CPU))), transform, *given)


def test_a_vjp_may_outlive_its_transform():
    def transform(layer, inputs, tangents):
        backward = torch.func.vjp(layer, *inputs)[1]
        with torch.no_grad():
            return backward(tangents[0])

    assert_as_the_reference(transform(Layer(), *(given := arguments(CPU))), transform, *given)


def test_a_plain_mod_is_not_traced_again_under_a_transform():
    inputs, tangents = arguments(CPU)
    with mock.patch.object(stages, "Recording", wraps=stages.Recording) as recording:
        for transform in (by_jvp, by_dual, of_a_capture_alone):
            assert_as_the_reference(transform(Layer(), inputs, tangents), transform, inputs, tangents)
    assert recording.call_count == 1


def test_constants_pass_through_forward_mode():
    q, k, v = CPU.qkv(1, 1, 20)
    out = flex_attention(q, k, v)
    with forward_ad.dual_level():
        assert torch.equal(flex_attention(q, k, v), out)


def test_a_custom_backward_holds_under_torch_func():
    (q, k, v), gain = CPU.qkv(1, 1, 9), torch.randn(1)
    loss = lambda f: lambda q, gain: f(q, k, v, lambda s, b, h, i, j: RoundThrough.apply(s * gain[h] * 4)).sin().sum()
    want = grad(loss(reference.flex_attention), (0, 1))(q, gain)
    torch.testing.assert_close(grad(loss(flex_attention), (0, 1))(q, gain), want, atol=1e-4, rtol=1e-4)
    got = vmap(grad(loss(flex_attention), (0, 1)), (0, None))(torch.stack([q, q]), gain)
    torch.testing.assert_close(tuple(x[1] for x in got), want, atol=1e-4, rtol=1e-4)


def test_a_learned_argument_of_a_custom_function_under_vmap():
    (q, k, v), gains = CPU.qkv(1, 1, 9), torch.randn(2, requires_grad=True)
    attend = lambda f: lambda gain: f(q, k, v, lambda s, *_: ClippedGate.apply(s, 0.5, gain)).sum()
    (got,) = torch.autograd.grad(vmap(attend(flex_attention))(gains).sum(), gains)
    (want,) = torch.autograd.grad(sum(map(attend(reference.flex_attention), gains)), gains)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def without_grad(s, *_):
    with torch.no_grad():
        shift = s.sin()
    return s + shift


def twice(call, x):
    (first,) = torch.autograd.grad(call(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x, create_graph=True)[0]


def paged(q):
    cache = torch.ones(1, 8, 1, 16)
    return flexattn.flex_attention_paged(
        q.detach() if q.requires_grad else q, cache, cache, *(torch.tensor(x).int() for x in ([[0]], [8]))
    )


def exported_with_a_module(q):
    holder, (holder.net, score_mod) = torch.nn.Module(), of_the_distance()
    holder.forward = lambda q: flex_attention(q, q, q, score_mod)
    return torch.export.export(holder, (q,)).module()


def with_nested(q):
    nested = torch.nested.nested_tensor_from_jagged(q.detach()[0].transpose(0, 1), offsets[0]).transpose(1, 2)
    return lambda gain: flex_attention(nested, nested, nested, lambda s, *_: s * gain).values()


attend = lambda q, *mods: flex_attention(q, q, q, *mods)
through = lambda s, *_: RoundThrough.apply(s)
offsets = torch.tensor([[0, 3, 8], [0, 5, 8]])

REFUSED = {
    "third derivative": lambda q: twice(attend, q).sum().backward(),
    "no third derivative": lambda q: grad(lambda q: grad(lambda q: grad(loss_of(attend))(q).norm())(q).norm())(q),
    "of a tangent": lambda q: jacfwd(jacfwd(lambda x: attend(q * x).sum()))(torch.ones(())),
    "autograd.Function in a score_mod": lambda q: twice(lambda q: attend(q, through), q),
    "`autograd.Function` in a mod": lambda q: by_dual(lambda q: attend(q, through), [q], [q]),
    "autograd.Function": lambda q: torch.no_grad()(jvp)(lambda q: attend(q, through), (q,), (q,)),
    "`no_grad`": lambda q: jvp(lambda q: attend(q, without_grad), (q,), (q,)),
    "forward mode for a paged": lambda q: jvp(paged, (q.detach(),), (q.detach(),)),
    "vmap for a paged": lambda q: vmap(paged)(torch.stack([q, q]).detach()),
    "forward mode for attention_weights": lambda q: jvp(lambda x: flexattn.attention_weights(x, q), (q,), (q,)),
    "vmap for attention_weights": lambda q: vmap(flexattn.attention_weights)(*[torch.stack([q, q])] * 2),
    "forward mode.* nested tensors": lambda q: by_dual(with_nested(q), [torch.ones(())], [torch.ones(())]),
    "vmap.* nested tensors": lambda q: vmap(with_nested(q))(torch.ones(2)),
    "second derivative for nested tensors": lambda q: twice(with_nested(q), torch.ones((), requires_grad=True)),
    "cu_seqlens": lambda q: vmap(lambda cu: flexattn.flex_attention_varlen(*[q[0].transpose(0, 1)] * 3, cu, cu))(
        offsets
    ),
}


@pytest.mark.parametrize("combination", REFUSED)
def test_what_is_missing_raises_by_name(combination):
    with pytest.raises((NotImplementedError, flexattn.ModError), match=f"flexattn has .*{combination}"):
        REFUSED[combination](CPU.qkv(1, 1, 8)[0])


def test_nested_tensors_take_create_graph():
    call, gain = with_nested(CPU.qkv(1, 1, 8)[0]), torch.ones((), requires_grad=True)
    got, want = (torch.autograd.grad(call(gain).square().sum(), gain, create_graph=keep) for keep in (True, False))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("transform", [lambda f, q: jvp(f, (q,), (q.cos(),)), lambda f, q: vmap(f)(q[None])])
def test_dynamo_never_takes_a_custom_function_for_its_forward(transform):
    with pytest.raises(Exception, match="flexattn has no compiled vmap or forward mode"):
        torch.compile(transform, backend="aot_eager")(lambda q: attend(q, through), CPU.qkv(1, 1, 8)[0])


def test_a_compiled_vmap_builds_each_samples_mask():
    def with_documents(ids):
        mask = flexattn.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], None, None, 20, 20, "cpu", 8)
        return flex_attention(*qkv, block_mask=mask)

    qkv, documents = CPU.qkv(2, 1, 20), torch.randint(3, (3, 20)).sort().values
    got = counted(vmap(with_documents), CPU)[0](documents)
    torch.testing.assert_close(got, torch.stack([with_documents(ids) for ids in documents]))


def test_a_module_in_a_mod_under_hooks_and_with_batched_gradients():
    (net, score_mod), (q, k, v) = not_finite_where_hidden(), CPU.qkv(1, 2, 8)
    grads, weights, found = torch.randn(3, *q.shape), list(net.parameters()), []
    for attention in (flex_attention, reference.flex_attention):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
            out = attention(q, k, v, score_mod, mask_mod=causal).float()
            found.append([torch.autograd.grad(out, weights, grad, retain_graph=True) for grad in grads])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
    out = flex_attention(q, k, v, score_mod, mask_mod=causal)
    got = torch.autograd.grad(out, weights, grads, is_grads_batched=True)
    torch.testing.assert_close(tuple(x[2] for x in got), found[1][2], atol=1e-4, rtol=1e-4)


def test_an_exported_module_in_a_mod():
    q = CPU.qkv(1, 2, 8)[0].detach()
    layer = exported_with_a_module(q)
    want = torch.autograd.functional.jvp(layer, q, q.cos())
    torch.testing.assert_close(jvp(layer, (q,), (q.cos(),)), want, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(by_dual(layer, [q], [q.cos()]), want, atol=1e-4, rtol=1e-4)


def test_a_tangent_of_another_shape_raises():
    q = torch.zeros(1, 1, 8, 16)
    program = stages.traced_mods(q, None, causal, 1.0)[0].program
    with pytest.raises(ValueError, match=r"a tangent of torch.float32 \(1, 1, 4, 16\)"):
        torch.ops.flexattn.attention_tangent(
            [q, q[:, :, :4], q], [], q, q, q, [], [], [], [], program, 1.0, [128, 128], False, ""
        )
