"""Holds a call's tangents and second derivatives against the float64 reference."""

import torch
from torch.autograd import forward_ad

import flexattn
from tests.judge import ONLY_HOW, TOLERANCE, assert_near


def by_forward_mode(call, inputs, tangents, grads):
    """The results and their tangents, the ordinary gradients, and the gradients through the tangents."""
    with forward_ad.dual_level():
        duals = call(*map(forward_ad.make_dual, inputs, tangents))
        results, moved = zip(*map(forward_ad.unpack_dual, duals), strict=True)
    first = torch.autograd.grad(results, inputs, grads, retain_graph=True, materialize_grads=True)
    return results, moved, first, torch.autograd.grad(moved, inputs, grads, materialize_grads=True)


def by_double_backward(call, inputs, tangents, grads):
    """The same four."""
    results, grads = call(*inputs), [grad.detach().requires_grad_() for grad in grads]
    first = torch.autograd.grad(results, inputs, grads, create_graph=True, materialize_grads=True)
    second = torch.autograd.grad(first, [*grads, *inputs], tangents, materialize_grads=True)
    return results, second[: len(grads)], first, second[len(grads) :]


ROUTES = [by_forward_mode, by_double_backward]


def calls(keywords_of, attention="flex_attention", truth=None):
    """Ours and the reference's. `keywords_of` takes the inputs after query, key and value."""

    def ours(q, k, v, *others):
        return getattr(flexattn, attention)(q, k, v, **keywords_of(*others), return_lse=True)

    def exact(q, k, v, *others):
        keywords = {name: value for name, value in keywords_of(*others).items() if name not in ONLY_HOW}
        return getattr(flexattn.reference, attention)(q, k, v, **keywords | (truth or {}), return_lse=True)

    return ours, exact


def check_derivatives(ours, exact, inputs, route=by_forward_mode):
    """Where an input is NaN, so is its tangent."""
    tangents = [torch.randn_like(x).masked_fill(x.isnan(), torch.nan) for x in inputs]
    doubles = [x.detach().double().requires_grad_() for x in inputs]
    with torch.no_grad():
        grads = [torch.randn(x.shape).to(x.device, inputs[0].dtype) for x in exact(*doubles)]
    grads[1:] = [grad.to(torch.promote_types(grad.dtype, torch.float32)) for grad in grads[1:]]
    want = by_double_backward(exact, doubles, [x.double() for x in tangents], [x.double() for x in grads])
    got, size = route(ours, inputs, tangents, grads), grads[0].norm().item()
    for kind, own, right in zip(("result", "tangent", "gradient", "second derivative"), got, want, strict=True):
        for place, (x, y) in enumerate(zip(own, right, strict=True)):
            empty, floor = y == -torch.inf, 1 if len(own) < 3 else size * (0.05 if place < 3 else 1)
            assert torch.equal(x == -torch.inf, empty), "other rows are empty"
            assert_near(x[~empty], y[~empty], TOLERANCE[inputs[0].dtype], floor, f"{kind} {place}")
    return got
