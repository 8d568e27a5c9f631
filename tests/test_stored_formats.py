"""What a released version saved still loads, and means the same."""

import zipfile

import pytest
import torch

from flexattn import create_block_mask, reference
from flexattn.sparsity import storage
from flexattn.tracing import program
from tests import fixtures
from tests.fixtures import FOLDER, LENGTH
from tests.judge import assert_near, check, on, seeded
from tests.packed import check_packed, make_batch
from tests.paged import make_cache


def test_newest_format_has_a_fixture():
    assert list(FOLDER.glob(f"*_format_{storage.FORMAT}.pt"))


def test_a_mask_is_described_as_it_always_was():
    """An exported program that takes a mask as an input holds its description, and compares it."""
    saved = zipfile.ZipFile(FOLDER / "mask_format_1.pt").read("mask_format_1/data.pkl")
    mask = create_block_mask(fixtures.mask_mod(), None, 2, LENGTH, LENGTH, "cpu", 32)
    assert mask.__getstate__()["description"].encode() in saved


def test_saved_block_map(backend):
    mask = torch.load(FOLDER / "map_format_2.pt", weights_only=True).to(backend.device)
    pairs = reference.visible_pairs((1, 2, LENGTH, LENGTH), "cpu", fixtures.map_mask()).to(backend.device)
    truth = {"block_mask": None, "mask_mod": lambda b, h, q, kv: pairs[b, h, q, kv]}
    check(backend.qkv(1, 2, LENGTH), block_mask=mask, truth=truth)


def test_saved_varlen_mask(backend):
    mask = torch.load(FOLDER / "varlen_mask_format_2.pt", weights_only=True).to(backend.device)
    truth = {"block_mask": None, "mask_mod": fixtures.mask_mod(backend.device), "align": "bottom_right"}
    check_packed(make_batch(backend, fixtures.Q_LENGTHS, fixtures.KV_LENGTHS), block_mask=mask, truth=truth)


def test_exported_varlen_program():
    layer = torch.export.load(FOLDER / "varlen_program_format_1.pt2").module()
    batch = make_batch(on("cpu"), [20, 149, 1], [100, 100, 35], dims=(8, 8))
    mods = {"score_mod": fixtures.score_mod(fixtures.table()), "mask_mod": fixtures.mask_mod()}
    want = reference.flex_attention_varlen(*batch.qkv, *batch.cumulative, **mods)
    assert_near(layer(*batch.qkv, *batch.cumulative), want, 1e-5, 0, "out")


def test_exported_serving_program():
    layers = torch.export.load(FOLDER / "serving_program_format_1.pt2").module(), fixtures.ServingLayer()
    inputs = (*on("cpu").qkv(1, 2, LENGTH, dim=8), *make_cache(on("cpu"), [47], dims=(8, 8)))
    results = [seeded(layer)(*inputs) for layer in layers]
    torch.testing.assert_close(*results, atol=0, rtol=0)
    gradients = [torch.autograd.grad(out.sum(), layer.sink) for (_, out, _), layer in zip(results, layers, strict=True)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


def test_saved_mask(backend):
    mask = torch.load(FOLDER / "mask_format_1.pt", weights_only=True)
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
