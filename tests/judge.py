"""Holds a call's output and gradients against the float64 reference."""

import dataclasses
import types

import torch
from torch._dynamo import lookup_backend

import flexattn

#: Relative RMS error: a few roundings of the dtype.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}

#: The keywords that the reference has no use for
ONLY_HOW = ("kernel_options", "deterministic", "batch_invariant")


def causal(b, h, q, kv):
    return q >= kv


def listed_causal(b, h, q, kv):
    """Not taken for a window, so its calls have block states and work lists."""
    return (q >= kv) | (kv == 0)


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str
    device: str
    dtype: torch.dtype

    def qkv(
        self,
        batch=1,
        heads=2,
        q_len=70,
        kv_len=None,
        dim=16,
        *,
        value_dim=None,
        kv_heads=None,
        kv_batch=None,
        dtype=None,
    ):
        kv = (kv_batch or batch, kv_heads or heads, q_len if kv_len is None else kv_len)
        shapes = ((batch, heads, q_len, dim), (*kv, dim), (*kv, value_dim or dim))
        return [torch.randn(shape).to(self.device, dtype or self.dtype).requires_grad_() for shape in shapes]

    def learnable(self, *shape):
        return torch.randn(shape).to(self.device).requires_grad_()

    def tensor(self, values, dtype=None):
        return torch.as_tensor(values, dtype=dtype).to(self.device)

    def mask(self, mask_mod, q_len, kv_len=None, batch=None, heads=None, **options):
        return flexattn.create_block_mask(mask_mod, batch, heads, q_len, kv_len or q_len, self.device, **options)


def seeded(attention, seed=7):
    def call(*args, **kwargs):
        torch.manual_seed(seed)
        return attention(*args, **kwargs)

    return call


def counted(function, target, **options):
    """Inductor's C++ for the CPU is slow to build, and has no part in these tests.

    Only finished compilations count. Dynamo abandons its first try if it has to specialise a symbolic float.
    """
    counter = types.SimpleNamespace(frame_count=0)

    def backend(graph, inputs):
        compiled = lookup_backend("aot_eager" if target.device == "cpu" else "inductor")(graph, inputs)
        counter.frame_count += 1
        return compiled

    return torch.compile(function, fullgraph=True, backend=backend, **options), counter


def on(device, dtype=None):
    """Whichever backend is chosen by default there."""
    return Backend("AUTO", device, dtype or (torch.float32 if device == "cpu" else torch.float16))


def assert_near(got, want, tolerance, floor, name):
    """`floor` is the size of the terms that may have cancelled in `want`."""
    assert got.shape == want.shape, name
    error, want = got.detach().double() - want.detach(), want.detach().double()
    assert error.norm() <= tolerance * (want.norm() + floor), f"{name}: error {error.norm():.3g} of {want.norm():.3g}"
    if error.numel():
        worst = error.abs().max()
        assert worst <= 4 * tolerance * (want.abs().max() + floor), f"{name}: an element is off by {worst:.3g}"


def assert_gradients(got, exact_results, inputs, grads, tolerance):
    """`inputs` are the reference's q, k and v, and then the learnable captures."""
    grads = [grad.double() for grad in grads]
    want = torch.autograd.grad(exact_results, inputs, grads, materialize_grads=True)
    for place, (ours, exact) in enumerate(zip(got, want, strict=True)):
        name = ("dq", "dk", "dv")[place] if place < 3 else f"gradient of capture {place - 3}"
        assert_near(ours, exact, tolerance, grads[0].norm() * (0.05 if place < 3 else 1), name)


def captured(step):
    """A CUDA graph of `step`, after one run to compile it, and the results that each replay fills."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step()
    with torch.cuda.graph(graph, stream=stream):
        results = step()
    torch.cuda.synchronize()  # the capture sets the generator's state on its own stream
    return graph, results


def check(qkv, *args, learnable=(), attention=flexattn.flex_attention, truth=None, **kwargs):
    """Compare out, lse and every gradient. `truth` holds arguments that the reference takes in place of the call's."""
    out, lse = attention(*qkv, *args, **kwargs, return_lse=True)
    inputs = [tensor.detach().double().requires_grad_() for tensor in qkv]
    kwargs = {name: value for name, value in kwargs.items() if name not in ONLY_HOW}
    want_out, want_lse = flexattn.reference.flex_attention(*inputs, *args, **kwargs | (truth or {}), return_lse=True)
    assert (out.dtype, lse.dtype) == (qkv[0].dtype, torch.promote_types(out.dtype, torch.float32))
    empty = want_lse == -torch.inf
    assert torch.equal(lse == -torch.inf, empty), "other rows are empty"
    assert not out[empty].any(), "an empty row is not 0"

    tolerance = TOLERANCE[out.dtype]
    assert_near(out, want_out, tolerance, 0, "out")
    assert_near(lse[~empty], want_lse[~empty], tolerance, 1, "lse")
    grads = [torch.randn(result.shape).to(result) for result in (out, lse)]
    got = torch.autograd.grad((out, lse), [*qkv, *learnable], grads)
    assert_gradients(got, (want_out, want_lse), [*inputs, *learnable], grads, tolerance)
    assert not got[0][empty].any(), "an empty row has a gradient"
    return out, got
