"""`BlockMask` and its builders, beside PyTorch's."""

import copy
import inspect
import io
import operator

import pytest
import torch
from torch.nn.attention import flex_attention as theirs
from torch.utils import _pytree as pytree

import flexattn
from flexattn import BlockMask, create_block_mask, create_mask, flex_attention
from tests.judge import causal, check, on

LISTS = [f"{full}{side}_{part}" for side in ("kv", "q") for full in ("", "full_") for part in ("num_blocks", "indices")]


def staircase(b, h, q, kv):
    return (q + 40 * h >= kv) & (kv >= 50 * b)


def documents(device="cpu"):
    document, reach = (torch.arange(300) // 90).to(device), 70
    return lambda b, h, q, kv: (document[q] == document[kv]) & ((q - kv).abs() < reach * 0.5)


def same_attention(first, second, device="cpu"):
    qkv = on(device).qkv(1, 1, 300)
    assert torch.equal(flex_attention(*qkv, block_mask=first), flex_attention(*qkv, block_mask=second))


@pytest.mark.parametrize(
    "name", "flex_attention create_block_mask create_mask and_masks or_masks noop_mask BlockMask AuxRequest AuxOutput "
    "BlockMask.from_kv_blocks BlockMask.as_tuple BlockMask.to BlockMask.to_string BlockMask._adjust".split()
)  # fmt: skip
def test_signature_extends_pytorchs(name):
    ours, wanted = (inspect.signature(operator.attrgetter(name)(module)).parameters for module in (flexattn, theirs))
    assert list(ours)[: len(wanted)] == list(wanted)
    for parameter in wanted.values():
        assert ours[parameter.name].kind == parameter.kind
        if parameter.default is not parameter.empty and not callable(parameter.default):
            assert ours[parameter.name].default == parameter.default


def test_has_pytorchs_public_names():
    assert set(theirs.__all__) <= set(flexattn.__all__)
    assert set(theirs.FlexKernelOptions.__annotations__) <= set(flexattn.FlexKernelOptions.__annotations__)
    built = theirs.create_block_mask(causal, None, None, 8, 8, "cpu")
    assert {name for name in dir(built) if not name.startswith("_")} <= set(dir(create_block_mask(causal, 1, 1, 8, 8)))


@pytest.mark.parametrize(("lengths", "block_size"), [((256, 384), 128), ((200, 130), (32, 48)), ((9, 7), 2)], ids=str)
def test_lists_equal_pytorchs(backend, lengths, block_size):
    ours = create_block_mask(staircase, 2, 2, *lengths, backend.device, block_size)
    wanted = theirs.create_block_mask(staircase, 2, 2, *lengths, backend.device, block_size)
    assert (ours.shape, ours.BLOCK_SIZE, ours.numel()) == (wanted.shape, wanted.BLOCK_SIZE, wanted.numel())
    assert torch.equal(ours.to_dense(), wanted.to_dense())
    for name in LISTS:
        torch.testing.assert_close(getattr(ours, name), getattr(wanted, name), msg=name)
    for flatten in (True, False):
        assert list(map(type, ours.as_tuple(flatten))) == list(map(type, wanted.as_tuple(flatten)))


def test_create_mask_equals_pytorchs(backend):
    score_mod = lambda s, b, h, q, kv: torch.where(q > kv + h, s, -torch.inf)
    for mod in (staircase, score_mod):
        want = theirs.create_mask(mod, None, 2, 5, 6, backend.device)
        torch.testing.assert_close(create_mask(mod, None, 2, 5, 6, backend.device), want)


def test_full_blocks_can_be_listed_as_partial():
    mask = create_block_mask(causal, None, None, 256, 256, "cpu", separate_full_blocks=False)
    assert mask.kv_num_blocks.tolist() == [[[1, 2]]] and mask.full_kv_num_blocks is mask.full_q_indices is None


def test_pytorchs_mask_is_accepted(backend):
    check(backend.qkv(2, 2, 150), block_mask=theirs.create_block_mask(staircase, 2, 2, 150, 150, backend.device, 64))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_to_torch(align):
    qkv = [tensor.detach() for tensor in on("cpu").qkv(2, 2, 130, 300)]
    mask = create_block_mask(staircase, None, None, 130, 300, "cpu", align=align)
    want = theirs.flex_attention(*qkv, block_mask=mask.to_torch())
    torch.testing.assert_close(flex_attention(*qkv, block_mask=mask), want)


def test_lists_that_were_read_can_be_written_to(backend):
    qkv, mask = backend.qkv(1, 1, 256), backend.mask(causal, 256)
    flex_attention(*qkv, block_mask=mask)
    mask.full_kv_num_blocks.zero_()
    diagonal = lambda b, h, q, kv: (q >= kv) & (q // 128 == kv // 128)
    check(qkv, block_mask=mask, truth={"block_mask": None, "mask_mod": diagonal})


@pytest.mark.parametrize(
    ("index", "shape", "first_row"),
    [
        (1, (1, 2, 300, 300), 0),
        ((slice(None), -1), (2, 1, 300, 300), 0),
        ((0, 0, slice(1, None)), (1, 1, 172, 300), 128),
        ((0, 0, slice(0, 2)), (1, 1, 256, 300), 0),
        ((0, 0, -1), (1, 1, 44, 300), 256),
        ((0, 0, torch.tensor([1])), (1, 1, 128, 300), 128),
    ],
    ids=str,
)
@pytest.mark.parametrize("from_lists", [False, True])
def test_slices(index, shape, first_row, from_lists):
    whole = create_block_mask(causal, 2, 2, 300, 300, "cpu")
    part = (flexattn.sparsity.block_mask.adopt(whole.to_torch()) if from_lists else whole)[index]
    assert part.shape == shape
    part.mask_mod = lambda b, h, q, kv: whole.mask_mod(b, h, q + first_row, kv)
    check(on("cpu").qkv(*shape), block_mask=part, truth={"block_mask": None, "mask_mod": part.mask_mod})


def test_decoding_with_a_slice_and_assigned_lengths(backend):
    whole, position = backend.mask(causal, 384), backend.tensor([200])
    part = whole[:, :, position // 128]
    part.mask_mod, part.seq_lengths = (lambda b, h, q, kv: causal(b, h, q + position[0], kv)), (1, 384)
    check(backend.qkv(1, 1, 1, 384), block_mask=part, truth={"block_mask": None, "mask_mod": part.mask_mod})


def test_adjust():
    cropped = create_block_mask(causal, None, None, 512, 512, "cpu")._adjust(200, 130)
    check(on("cpu").qkv(1, 1, 200, 130), block_mask=cropped, truth={"block_mask": None, "mask_mod": causal})


def test_printing():
    mask = create_block_mask(causal, 1, 3, 512, 512, "cpu")
    assert mask.sparsity() == 37.5
    assert mask.to_string(2, limit=1).splitlines()[:3] == ["(0, 0)", "░░  ", "██░░"]
    assert "2 more" in mask.to_string(limit=1)
    assert "██████  \n" in str(mask) and "shape=(1, 3, 512, 512)" in str(mask)
    assert "mask_mod=causal" in repr(mask)


def test_pytree_has_the_captures_as_leaves():
    mask = create_block_mask(documents(), None, None, 300, 300, "cpu")
    leaves, spec = pytree.tree_flatten(mask)
    assert [leaf.shape for leaf in leaves] == [(1, 1, 3, 3), (300,)]
    assert spec == pytree.tree_structure(create_block_mask(documents(), None, None, 300, 300, "cpu"))
    same_attention(mask, pytree.tree_map(torch.clone, mask))
    same_attention(mask, copy.deepcopy(mask))
    assert copy.copy(mask).mask_mod is mask.mask_mod


def test_to_moves_the_captures(device):
    mask = create_block_mask(documents(), None, None, 300, 300, "cpu")
    same_attention(mask.to(device), create_block_mask(documents(device), None, None, 300, 300, device), device)
    assert {leaf.device.type for leaf in pytree.tree_leaves(mask.to("meta"))} == {"meta"}


def saved_and_loaded(mask):
    file = io.BytesIO()
    torch.save(mask, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("from_lists", [False, True])
def test_saving(from_lists):
    mask = create_block_mask(documents(), None, None, 300, 300, "cpu", 64, align="bottom_right")
    if from_lists:
        mask = BlockMask.from_kv_blocks(mask.kv_num_blocks, mask.kv_indices, None, None, 64, mask.mask_mod, (300, 300))
    loaded = saved_and_loaded(mask)
    assert (loaded.shape, loaded.BLOCK_SIZE, loaded.align) == (mask.shape, mask.BLOCK_SIZE, mask.align)
    same_attention(mask, loaded)
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    check(on("cpu").qkv(1, 1, 300), block_mask=loaded, attention=compiled)
    assert saved_and_loaded(mask[0]).mask_mod is mask[0].mask_mod


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"format": 1', '{"format": 99', "BlockMask has format 99"),
        (r"{\"format\":2", r"{\"format\":99", "mod program has format 99"),
        ("operator.ge", "os.system", "calls 'os.system'"),
    ],
)
def test_saved_state_that_is_newer_or_foreign_is_refused(old, new, message):
    state = create_block_mask(causal, None, None, 8, 8, "cpu").__getstate__()
    state["description"] = state["description"].replace(old, new)
    with pytest.raises(ValueError, match=message):
        object.__new__(BlockMask).__setstate__(state)
