"""What a released version saved still loads, and means the same."""

import io

import pytest
import torch

from flexattn import reference
from flexattn.sparsity import stored_checks
from flexattn.tracing import program
from tests import fixtures
from tests.fixtures import FOLDER, LENGTH
from tests.judge import assert_near, causal, check, on, seeded
from tests.packed import check_packed, make_batch
from tests.paged import make_cache


def test_newest_format_has_a_fixture():
    assert list(FOLDER.glob(f"*_format_{stored_checks.FORMAT}.pt"))


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_an_exported_program_takes_a_mask_that_is_built_today(version):
    """It holds its example's description, and compares it."""
    layer, qkv = (
        torch.export.load(FOLDER / f"masked_program_format_{version}.pt2").module(),
        on("cpu").qkv(1, 2, LENGTH, dim=8),
    )
    want = reference.flex_attention(*qkv, mask_mod=fixtures.mask_mod())
    for mask in (fixtures.built_mask(), torch.load(FOLDER / "mask_format_1.pt")):
        assert_near(layer(*qkv, mask), want, 1e-5, 0, "out")
    with pytest.raises(ValueError, match="tree spec"):
        layer(*qkv, fixtures.built_mask(fixtures.wrapping_mod))


def as_stored(version):
    dtype = torch.int32 if version == 1 else torch.int64
    return lambda *indices: fixtures.wrapping_mod(*(index.to(dtype) for index in indices))


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_a_saved_mask_keeps_the_width_of_its_indices(backend, version):
    mask, file = torch.load(FOLDER / f"program_{version}_in_mask_format_1.pt"), io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    truth = {"block_mask": None, "mask_mod": as_stored(version)}
    check(backend.qkv(1, 2, LENGTH), block_mask=torch.load(file).to(backend.device), truth=truth)


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_an_exported_program_keeps_the_width_of_its_indices(version):
    layer, qkv = (
        torch.export.load(FOLDER / f"wrapping_program_format_{version}.pt2").module(),
        on("cpu").qkv(1, 2, LENGTH, dim=8),
    )
    assert_near(layer(*qkv), reference.flex_attention(*qkv, mask_mod=as_stored(version)), 1e-5, 0, "out")


def test_saved_block_map(backend):
    mask = torch.load(FOLDER / "map_format_2.pt", weights_only=True).to(backend.device)
    pairs = reference.visible_pairs((1, 2, LENGTH, LENGTH), "cpu", fixtures.map_mask()).to(backend.device)
    truth = {"block_mask": None, "mask_mod": lambda b, h, q, kv: pairs[b, h, q, kv]}
    check(backend.qkv(1, 2, LENGTH), block_mask=mask, truth=truth)


def test_saved_varlen_mask(backend):
    mask = torch.load(FOLDER / "varlen_mask_format_2.pt", weights_only=True).to(backend.device)
    truth = {"block_mask": None, "mask_mod": fixtures.mask_mod(backend.device), "align": "bottom_right"}
    check_packed(make_batch(backend, fixtures.Q_LENGTHS, fixtures.KV_LENGTHS), block_mask=mask, truth=truth)


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_exported_varlen_program(version):
    layer = torch.export.load(FOLDER / f"varlen_program_format_{version}.pt2").module()
    batch = make_batch(on("cpu"), [20, 149, 1], [100, 100, 35], dims=(8, 8))
    mods = {"score_mod": fixtures.score_mod(fixtures.table()), "mask_mod": fixtures.mask_mod()}
    want = reference.flex_attention_varlen(*batch.qkv, *batch.cumulative, **mods)
    assert_near(layer(*batch.qkv, *batch.cumulative), want, 1e-5, 0, "out")


@pytest.mark.parametrize("version", range(1, program.FORMAT + 1))
def test_exported_serving_program(version):
    layers = torch.export.load(FOLDER / f"serving_program_format_{version}.pt2").module(), fixtures.ServingLayer()
    inputs = (*on("cpu").qkv(1, 2, LENGTH, dim=8), *make_cache(on("cpu"), [47], dims=(8, 8)))
    results = [seeded(layer)(*inputs) for layer in layers]
    torch.testing.assert_close(*results, atol=0, rtol=0)
    gradients = [torch.autograd.grad(out.sum(), layer.sink) for (_, out, _), layer in zip(results, layers, strict=True)]
    torch.testing.assert_close(*gradients, atol=0, rtol=0)


@pytest.mark.parametrize("version", range(2, program.FORMAT + 1))
def test_exported_program_with_a_term(version):
    exported, layer = torch.export.load(FOLDER / f"term_program_format_{version}.pt2"), fixtures.TermLayer()
    assert "flexattn.term" in exported.graph_module.code
    loaded, qkv = exported.module(), on("cpu").qkv(1, 2, LENGTH, dim=8)
    got, want = loaded(*qkv), reference.flex_attention(*qkv, layer.score_mod, mask_mod=causal)
    assert_near(got, want, 1e-5, 0, "out")
    gradients = (torch.autograd.grad(out.square().sum(), own.table)[0] for out, own in ((got, loaded), (want, layer)))
    assert_near(*gradients, 1e-5, 0, "gradient")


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
