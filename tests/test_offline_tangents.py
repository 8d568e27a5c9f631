"""The kernels for tangents and second derivatives compile for their targets. No GPU is needed."""

from functools import partial

import pytest
import torch

from flexattn import flex_attention
from tests import offline, sass
from tests.test_offline_compilation import compile_and_check, packed, plain, regularised

pytestmark = pytest.mark.offline


def through_the_tangent(attention):
    return lambda *qkv: torch.func.jvp(attention, qkv, tuple(tensor.detach() for tensor in qkv))[1]


@pytest.mark.parametrize(
    ("card", "attention", "dtype", "dim"),
    [
        ("sm90", plain, torch.bfloat16, 64),
        ("sm90", plain, torch.bfloat16, 128),
        ("sm90", plain, torch.float32, 32),
        ("sm86", regularised, torch.float16, 128),
        ("gfx942", packed, torch.float16, 64),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_templates_with_tangents(card, attention, dtype, dim):
    kernels = compile_and_check(
        card, "HOPPER" if card == "sm90" else "TRITON", through_the_tangent(attention), dtype, dim
    )
    for kernel in (kernels[f"attention_{name}"] for name in ("tangent", "hessian_dq", "hessian_dkdv")):
        if card == "sm90" and dtype.itemsize == 2:
            assert (
                not offline.serialises_wgmma(kernel) and sass.spills_in_inner_loops(sass.disassemble(kernel))[-1] == 0
            )


@pytest.mark.parametrize(
    ("keywords", "dim", "cause"),
    [({}, 1024, "more shared memory"), ({"key_indices": torch.zeros(2, 1, 512, 4).int()}, 16, "key_indices")],
)
def test_tangents_that_no_kernel_takes(keywords, dim, cause):
    with pytest.raises(NotImplementedError, match=f"flexattn.*{cause}.*TORCH"):
        attention = through_the_tangent(partial(flex_attention, enable_gqa=True, **keywords))
        compile_and_check("sm86", "TRITON", attention, torch.float16, dim)
