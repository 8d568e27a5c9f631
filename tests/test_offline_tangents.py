"""The kernels for tangents and second derivatives compile for their targets. No GPU is needed."""

from functools import partial

import pytest
import torch

from flexattn import flex_attention
from tests import offline, sass
from tests.test_offline_compilation import compile_and_check, packed, plain, regularised

pytestmark = pytest.mark.offline

#: In the loop over plain tiles. Tiles of half that width have none, and take a quarter longer.
KNOWN_SPILLS = {("attention_hessian_dkdv", 128): 33}


def through_the_tangent(attention):
    return lambda *qkv: torch.func.jvp(attention, qkv, tuple(tensor.detach() for tensor in qkv))[1]


@pytest.mark.parametrize(
    ("card", "backend", "attention", "dtype", "dim"),
    [
        ("sm90", "HOPPER", plain, torch.bfloat16, 64),
        ("sm90", "HOPPER", plain, torch.bfloat16, 128),
        ("sm90", "TRITON", plain, torch.float32, 32),
        ("sm86", "TRITON", regularised, torch.float16, 128),
        ("gfx942", "TRITON", packed, torch.float16, 64),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_templates_with_tangents(card, backend, attention, dtype, dim):
    kernels = compile_and_check(card, backend, through_the_tangent(attention), dtype, dim)
    first = "hopper_tangent" if backend == "HOPPER" else "attention_tangent"
    for name in (first, "attention_hessian_dq", "attention_hessian_dkdv"):
        assert name in kernels
        if backend == "HOPPER":
            assert sass.spills_in_inner_loops(sass.disassemble(kernels[name]))[-1] <= KNOWN_SPILLS.get((name, dim), 0)
            assert not offline.serialises_wgmma(kernels[name])


@pytest.mark.parametrize(
    ("keywords", "dim", "cause"),
    [({}, 1024, "more shared memory"), ({"key_indices": torch.zeros(2, 1, 512, 4).int()}, 16, "key_indices")],
)
def test_tangents_that_no_kernel_takes(keywords, dim, cause):
    with pytest.raises(NotImplementedError, match=f"flexattn.*{cause}.*TORCH"):
        attention = through_the_tangent(partial(flex_attention, enable_gqa=True, **keywords))
        compile_and_check("sm86", "TRITON", attention, torch.float16, dim)
