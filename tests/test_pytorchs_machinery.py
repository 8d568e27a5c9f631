"""A `BlockMask` in the parts of PyTorch that take its own, in one process."""

import pytest
import torch
from torch.distributed.pipelining.microbatch import split_args_kwargs_into_chunks
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.experimental._paged_attention import PagedAttention
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from flexattn import BlockMask, create_block_mask, flex_attention, masks, reference
from tests.judge import TOLERANCE, assert_near, causal, check, counted, on

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")

CPU, Q_LEN, KV_LEN = on("cpu"), 48, 80


def documents(device="cpu", batch=4):
    return masks.documents(
        torch.arange(KV_LEN, device=device) // torch.arange(9, 9 + 7 * batch, 7, device=device)[:, None]
    )


def built(mod, batch, device="cpu", **options):
    return create_block_mask(mod, batch, None, Q_LEN, KV_LEN, device, 16, **options)


def short_keys(device="cpu"):
    chosen = (torch.rand(4, 1, 3, 5) < 0.7).to(device)
    return BlockMask.from_block_map(chosen, 16, kv_block_sizes=torch.tensor([16, 3, 0, 9, 16], device=device))


KINDS = {
    "causal": lambda device="cpu": built(causal, None, device),
    "documents": lambda device="cpu": built(documents(device), 4, device),
    "one entry for all": lambda device="cpu": built(documents(device), 1, device),
    "bottom right": lambda device="cpu": built(causal, 4, device, align="bottom_right"),
    "short keys": short_keys,
    "frozen": lambda device="cpu": built(documents(device), 4, device).frozen(),
}


def inputs(backend=CPU):
    return backend.qkv(4, 2, Q_LEN, KV_LEN)


@pytest.mark.parametrize("kind", KINDS)
def test_pytorchs_flex_takes_it(kind):
    mask, qkv = KINDS[kind](), [tensor.detach() for tensor in inputs()]
    want = reference.flex_attention(*qkv, block_mask=mask)
    listed = theirs.BlockMask(*mask.as_tuple(False)[:9], *mask.as_tuple(False)[-2:])
    assert_near(flex_attention(*qkv, block_mask=listed), want, 1e-5, 0, "as a tuple")
    if kind != "short keys":  # uncompiled, PyTorch goes by the mod alone
        mask = KINDS[kind]()
        assert_near(theirs.flex_attention(*qkv, block_mask=mask), want, 1e-5, 0, "out")
        assert not mask._handed_out


@pytest.mark.parametrize("kind", KINDS)
def test_compiled_code_gets_pytorchs_meaning(kind):
    mask, qkv = KINDS[kind](), inputs()

    def attend(*qkv):
        fields = mask.as_tuple(False)
        return flex_attention(*qkv, block_mask=theirs.BlockMask(*fields[:9], *fields[-2:]))

    assert_near(counted(attend, CPU)[0](*qkv), reference.flex_attention(*qkv, block_mask=mask), 1e-5, 0, "out")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["documents", "one entry for all", "bottom right"])
def test_pytorchs_compiled_flex_takes_it(kind):
    mods = {"bottom right": (causal, 4)}.get(kind) or (documents("cuda"), 4 if kind == "documents" else 1)
    align = "bottom_right" if kind == "bottom right" else "top_left"
    mask = create_block_mask(*mods, None, Q_LEN, KV_LEN, "cuda", align=align)
    qkv, attend = [x.detach() for x in inputs(on("cuda"))], torch.compile(theirs.flex_attention, fullgraph=True)
    for _ in range(2):
        want = reference.flex_attention(*qkv, block_mask=mask)
        assert_near(attend(*qkv, block_mask=mask), want, TOLERANCE[torch.float16], 0, "out")


@pytest.mark.parametrize("kind", KINDS)
def test_microbatches(kind):
    mask, qkv = KINDS[kind](), inputs()
    want, split = reference.flex_attention(*qkv, block_mask=mask), split_args_kwargs_into_chunks
    if kind not in ("causal", "documents", "frozen"):
        with pytest.raises(ValueError, match="build it with the batch size" if "one" in kind else r"to_torch\(\)"):
            split(tuple(qkv), {"block_mask": mask}, 2)
        mask = built(documents(), 4) if "one" in kind else mask.to_torch()
    parts = zip(*split(tuple(qkv), {"block_mask": mask}, 2), strict=True)
    assert_near(torch.cat([flex_attention(*args, **kwargs) for args, kwargs in parts]), want, 1e-5, 0, "out")
    assert not getattr(mask, "_handed_out", None)


def test_a_batch_of_one_is_a_microbatch():
    mask = built(documents(batch=1), 1)
    assert split_args_kwargs_into_chunks((mask,), {}, 1)[0][0][0] is mask


@pytest.mark.parametrize("cls", [BlockMask, theirs.BlockMask], ids=["ours", "pytorchs"])
@pytest.mark.parametrize("kind", KINDS)
def test_flattening_by_hand(kind, cls):
    mask = KINDS[kind]()
    mask.note = "mine"
    leaves, context = mask._flatten()
    assert len(mask._flatten_with_keys()[0]) == len(leaves)
    if kind in ("causal", "bottom right") or (
        kind != "frozen" and torch.__version__ >= "2.16"
    ):  # before, PyTorch compares captured tensors
        assert context == KINDS[kind]()._flatten()[1]
    for given in (leaves, tuple(leaf.clone() if torch.is_tensor(leaf) else leaf for leaf in leaves)):
        again = cls._unflatten(given, context)
        check(inputs(), block_mask=again, truth={"block_mask": mask})
        assert cls is not BlockMask or (again.note, again.align, again._lists) == ("mine", mask.align, ())
    assert not mask._handed_out
    assert type(BlockMask._unflatten(*mask.to_torch()._flatten())) is theirs.BlockMask


@pytest.mark.parametrize("kind", ["documents", "bottom right"])
def test_a_loop_over_its_tensor_attributes(kind, device):
    mask, want = KINDS[kind](device), KINDS[kind](device)
    for name in mask._TENSOR_ATTRS:
        setattr(mask, name, None if (tensor := getattr(mask, name)) is None else tensor.clone())
    check(inputs(on(device)), block_mask=mask, truth={"block_mask": want})


def test_full_lists_that_were_assigned_reach_pytorch():
    mask, want = built(causal, 4, separate_full_blocks=False), built(causal, 4)
    for name in mask._TENSOR_ATTRS[:4]:
        setattr(mask, name, getattr(want, name))
    check(inputs(), block_mask=mask.to_torch(), truth={"block_mask": None, "mask_mod": causal})


def with_a_note(kind):
    torch.manual_seed(0)
    mask = KINDS[kind]()
    mask.note, mask.function = {"lengths": [torch.ones(2), 3]}, lambda: None
    return mask


def test_data_loader_workers_make_masks():
    loader = DataLoader(list(KINDS), None, num_workers=1, collate_fn=with_a_note, multiprocessing_context="fork")
    for kind, mask in zip(KINDS, loader, strict=True):
        assert mask.note["lengths"][1] == 3
        check(inputs(), block_mask=mask, truth={"block_mask": with_a_note(kind)})


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    mask, qkv = KINDS["documents"](), inputs()
    checkpoint(
        lambda mask, *qkv: flex_attention(*qkv, block_mask=mask), mask, *qkv, use_reentrant=reentrant
    ).sum().backward()
    want = torch.autograd.grad(reference.flex_attention(*qkv, block_mask=mask).sum(), qkv)
    torch.testing.assert_close([tensor.grad for tensor in qkv], want)


def test_pytorchs_empty_mask(backend):
    qkv = backend.qkv(2, 2, 150, 70)
    check(qkv, block_mask=theirs._create_empty_block_mask(*qkv[:2]), truth={"block_mask": None})


@pytest.mark.parametrize("form", ["built", "frozen", "lists"])
def test_a_mask_for_a_larger_batch(backend, form):
    mod = documents(backend.device)
    mask = create_block_mask(mod, 4, 2 if form == "lists" else 6, Q_LEN, KV_LEN, backend.device, 16)
    mask = {"built": mask, "frozen": mask.frozen(), "lists": mask.to_torch()}[form]
    for batch in (4, 3, 1):
        check(backend.qkv(batch, 2, Q_LEN, KV_LEN), block_mask=mask, truth={"block_mask": None, "mask_mod": mod})


def test_a_compiled_call_takes_a_larger_mask_whose_lists_were_written_to():
    mask = KINDS["documents"]()
    counts, attend = mask.kv_num_blocks, counted(flex_attention, CPU)[0]
    for _ in range(2):
        check(CPU.qkv(3, 2, Q_LEN, KV_LEN), block_mask=mask, attention=attend)
        counts.clamp_(max=1)


def test_pytorchs_paged_attention_with_an_idle_slot():
    pages, (q, k, v) = PagedAttention(8, 16, 2, "cpu"), [tensor.detach() for tensor in CPU.qkv(2, 2, 40)]
    first, caches = torch.tensor([0]), torch.zeros(2, 1, 2, 8 * 16, 16)
    pages.reserve(first[0], torch.tensor(40))
    pages.assign(first, torch.arange(40)[None], k[:1], v[:1], *caches)
    mask = pages.convert_logical_block_mask(create_block_mask(causal, 2, None, 40, 40, "cpu", 16))
    out = flex_attention(q, *caches, block_mask=mask)
    assert_near(out[:1], reference.flex_attention(q[:1], k[:1], v[:1], mask_mod=causal), 1e-5, 0, "out")
    assert not out[1].any()


@pytest.mark.parametrize("kind", KINDS)
def test_slices_by_token(kind):
    mask, (q, k, v) = KINDS[kind](), inputs()
    assert mask[:, :, 0:, :] is mask
    visible = reference.visible_pairs((4, 2, Q_LEN, KV_LEN), "cpu", mask)[:, :, -7:, 3:70]
    truth = {"block_mask": None, "mask_mod": lambda b, h, q, kv: visible[b, h, q, kv]}
    check([q[:, :, -7:], k[:, :, 3:70], v[:, :, 3:70]], block_mask=mask[:, :, -7:, 3:70], truth=truth)
    with pytest.raises(IndexError, match="two slices"):
        mask[:, :, 3, :]
