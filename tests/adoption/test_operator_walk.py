"""Walks the operators that PyTorch describes for its own tests, and holds each in a mod against eager PyTorch.

With one key and a query of zeros, a row's lse is the mod's result. The operands are read at `q * kv`, so that nothing
can be computed ahead.
"""

import functools
import re

import pytest
import torch
from torch.utils import _pytree as pytree

from flexattn import ModError, flex_attention

#: They work on whole matrices, images or signals, draw random numbers, make tensors from nothing or are PyTorch's own.
NOT_WALKED = re.compile(
    r"^(fft|linalg\.(?!vec|norm|cross)|sparse|signal|masked\.|jit|_|torch\.ops|native_|new_empty|empty)|conv|pool|"
    r"interpolate|upsample|grid_s|attention|loss|entropy|(batch|group|instance|response)_norm|bag|cholesky|^lu|svd|qr|"
    r"solve|lowrank|inverse|matrix_exp|logdet|rand|dropout|rrelu|normal$|normal\.|bernoulli|cauchy|exponential|geometric|"
    r"multinomial|uniform|to_sparse"
)

#: The operators that raise `ModError`. Take names off it, and add none.
REFUSED = set(
    """addbmm angle argwhere as_strided as_strided_copy as_strided_scatter bincount combinations corrcoef cov digamma
    frexp gcd hash_tensor histc histogram histogramdd i0 igamma igammac index_reduce lcm lgamma masked_scatter
    masked_select mode mvlgamma nanmedian nextafter nn.functional.pdist nonzero nonzero_static polygamma put resize_
    resize_as_ scatter_reduce unique unique_consecutive""".split()
)
REFUSED |= {
    f"special.{name}"
    for name in """airy_ai bessel_j0 bessel_j1 bessel_y0 bessel_y1 erfcx hermite_polynomial_h hermite_polynomial_he i0e
    i1 i1e laguerre_polynomial_l legendre_polynomial_p log_ndtr modified_bessel_i0 modified_bessel_i1 modified_bessel_k0
    modified_bessel_k1 ndtri polygamma scaled_modified_bessel_k0 scaled_modified_bessel_k1 spherical_bessel_j0
    zeta""".split()
}
REFUSED |= {f"special.{kind}chebyshev_polynomial_{name}" for kind in ("", "shifted_") for name in "tuvw"}

#: And those that do for one form: a bool index, a tensor as a size or a start, no `num_classes`, `max_norm`, an SVD
REFUSED |= set(
    "index_put repeat_interleave narrow nn.functional.one_hot nn.functional.embedding linalg.norm norm".split()
)

PARTS, MOST_ELEMENTS = 2, 27

#: Their programs grow with the square of the length.
QUANTILES, MOST_RANKED = ("quantile", "nanquantile"), 9

#: For each operator. Raise it to search wider.
SAMPLES = 1


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    return [op for op in op_db if not NOT_WALKED.search(op.full_name)]


def calls(op):
    """Each is a function of tensors, and those. Large ones are cropped, if the operator still takes them then."""
    dtype = next((d for d in (torch.float32, torch.int64, torch.bool) if d in op.supported_dtypes("cpu")), None)
    found, most = [], MOST_RANKED if op.name in QUANTILES else MOST_ELEMENTS
    for sample in op.sample_inputs("cpu", dtype) if dtype else ():
        leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))

        def function(tensors, leaves=leaves, structure=structure):
            given = iter(tensors)
            first, args, kwargs = structure.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
            return [result for result in pytree.tree_leaves(op.op(first, *args, **kwargs)) if torch.is_tensor(result)]

        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        if any(tensor.numel() > most for tensor in tensors):
            tensors = [tensor[(slice(3),) * tensor.ndim] for tensor in tensors]
        learned = op.supports_autograd and "reduce" not in sample.kwargs  # with that, `scatter` has no derivative
        tensors = [x.detach().clone().requires_grad_(learned and x.is_floating_point()) for x in tensors]
        try:
            results = function(tensors)
        except (RuntimeError, IndexError, ValueError):
            continue
        if tensors and results and all(0 < x.numel() <= most and not x.is_complex() for x in tensors + results):
            found.append((function, tensors))
    return found[:: -max(1, len(found) // SAMPLES)][:SAMPLES]


def compare(function, tensors):
    weights = [torch.rand(result.shape) + 0.5 for result in function(tensors)]
    is_huge = any((result.float().abs() > 1e30).any() for result in function(tensors))  # an lse of inf would be NaN
    numbers = lambda xs: [x.float().clamp(-1e6, 1e6) if is_huge else x.float() for x in function(xs)]
    total = lambda xs: sum((x * weight).sum() for x, weight in zip(numbers(xs), weights, strict=True))
    query, rows = torch.zeros(1, 1, 1, 8, requires_grad=True), [tensor[None] for tensor in tensors]
    score_mod = lambda s, b, h, q, kv: s + total([row[q * kv] for row in rows])
    got, want = flex_attention(query, query, query, score_mod, return_lse=True)[1].sum(), total(tensors)
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4, equal_nan=True)
    if want.requires_grad and want.isfinite():
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        ours, exact = (torch.autograd.grad(result, leaves, materialize_grads=True) for result in (got, want))
        torch.testing.assert_close(
            ours, [gradient.to_dense() for gradient in exact], atol=1e-3, rtol=1e-3, equal_nan=True
        )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_operators(part):
    faults, held = [], 0
    for op in operators()[part::PARTS]:
        refusals = []
        for function, tensors in calls(op):
            try:
                compare(function, tensors)
                held += 1
            except ModError as error:
                refusals.append(str(error))
            except Exception as error:
                faults.append(f"{op.full_name}: {error!r}")
        if refusals and not (op.name in REFUSED and "test_operator_walk.py:" in refusals[0]):
            faults.append(f"{op.full_name} is refused: {refusals[0]}")
    assert not faults, "\n".join(faults)
    assert held > 150
