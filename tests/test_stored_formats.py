"""What a released version saved still loads, and means the same."""

import pytest
import torch

from flexattn import reference
from flexattn.sparsity import storage
from flexattn.tracing import program
from tests import fixtures
from tests.fixtures import FOLDER, LENGTH
from tests.judge import assert_near, check, on


@pytest.mark.parametrize("version", range(1, storage.FORMAT + 1))
def test_saved_mask(backend, version):
    mask = torch.load(FOLDER / f"mask_format_{version}.pt", weights_only=True)
    pairs = reference.visible_pairs((1, 2, LENGTH, LENGTH), "cpu", mask_mod=fixtures.mask_mod()).to(backend.device)
    truth = {"block_mask": None, "mask_mod": lambda b, h, q, kv: pairs[b, h, q, kv]}
    check(backend.qkv(1, 2, LENGTH), block_mask=mask.to(backend.device), truth=truth)


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_exported_program(version):
    layer = torch.export.load(FOLDER / f"program_format_{version}.pt2").module()
    qkv, table = on("cpu").qkv(1, 2, LENGTH, dim=8), fixtures.table().requires_grad_()
    got = layer(*qkv)
    want = reference.flex_attention(*qkv, fixtures.score_mod(table), mask_mod=fixtures.mask_mod(), scale=0.3)
    assert_near(got, want, 1e-5, 0, "out")
    gradients = torch.autograd.grad(got.square().sum(), (*qkv, layer.table))
    for ours, exact in zip(gradients, torch.autograd.grad(want.square().sum(), (*qkv, table)), strict=True):
        assert_near(ours, exact, 1e-5, 0, "gradient")
