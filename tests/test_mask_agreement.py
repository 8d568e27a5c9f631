"""A built mask means its mod as that is at the call, until the user takes its lists over."""

import copy
import io
from unittest import mock

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import FlopCounterMode

from flexattn import BlockMask, and_masks, flex_attention, masks, reference
from flexattn.sparsity import classification
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, on
from tests.packed import check_packed, make_batch
from tests.test_block_mask import LISTS, saved_and_loaded

CPU = on("cpu")
LENGTH = 260


def means(backend, mask, mask_mod, shape=(1, 1, LENGTH), attention=flex_attention, **truth):
    truth |= {"block_mask": None, "mask_mod": mask_mod}
    check(backend.qkv(*shape), block_mask=mask, truth=truth, attention=attention)


def ids_of(backend, size):
    return backend.tensor(torch.arange(LENGTH) // size)


def counting_builds():
    return mock.patch("flexattn.runtime.ops.classify", side_effect=classification.classify)


def test_a_changed_tensor_is_seen_by_calls_and_by_looking(backend):
    ids = ids_of(backend, 128)
    mask = backend.mask(masks.documents(ids), LENGTH)
    for size in (300, 64):
        ids.copy_(ids_of(backend, size))
        means(backend, mask, masks.documents(ids))
    ids.zero_()
    assert mask.sparsity() == 0 and mask.full_kv_num_blocks.sum() == 4
    ids.copy_(ids_of(backend, 128))
    assert mask.full_kv_num_blocks.sum() == 2 and mask.to_dense().sum() == 3


def test_masks_built_in_a_loop_mean_the_variable_as_it_now_is(backend):
    built = [backend.mask(lambda b, h, q, kv: (q - kv).abs() < width * 1.0 + width, LENGTH) for width in (1, 100)]  # noqa: B023
    whole = [backend.mask(lambda b, h, q, kv: (q - kv).abs() < width, LENGTH) for width in (200, 1)]  # noqa: B023
    means(backend, built[0], lambda b, h, q, kv: (q - kv).abs() < 200)
    means(backend, whole[0], lambda b, h, q, kv: q == kv)


def test_a_repeated_call_sees_a_change(backend):
    ids, qkv = ids_of(backend, 128), [tensor.detach() for tensor in backend.qkv(1, 1, LENGTH)]
    mask = backend.mask(masks.documents(ids), LENGTH)
    with counting_builds() as builds:
        for size in (128, 128, 128, 128, 300):
            if size != 128:
                ids.copy_(ids_of(backend, size))
            want = reference.flex_attention(*qkv, mask_mod=masks.documents(ids))
            assert_near(flex_attention(*qkv, block_mask=mask), want, TOLERANCE[backend.dtype], 0, "out")
    assert builds.call_count == 1


@pytest.mark.parametrize("computes", [False, True])
def test_training_does_not_build_an_unchanged_mask_again(target, computes):
    ids, limit = ids_of(target, 100).int(), target.tensor([200, 9])
    mask_mod = lambda b, h, q, kv: (ids.long() if computes else ids)[q] * 1.5 == ids[kv] * 1.5
    built = [target.mask(mask_mod, LENGTH), target.mask(lambda b, h, q, kv: kv < limit[b], LENGTH)]
    flex_attention(*target.qkv(2, 1, LENGTH), block_mask=built[1])
    with counting_builds() as builds, FlopCounterMode(display=False) if computes else torch.enable_grad():
        for mask in (*built, *map(copy.copy, built), *(pytree.tree_map(lambda x: x, mask) for mask in built)):
            flex_attention(*target.qkv(2, 1, LENGTH), lambda s, *_: s * 2, mask.to(target.device)).sum().backward()
    assert not builds.called


def test_changes_that_no_version_shows_are_seen_on_a_cpu():
    ids = ids_of(CPU, 128)
    mask = CPU.mask(masks.documents(ids), LENGTH)
    ids.numpy()[:] = 0
    means(CPU, mask, None)


def test_inference_tensors(target):
    with torch.inference_mode():
        ids, qkv = ids_of(target, 128), target.qkv(1, 1, LENGTH)
        mask = target.mask(masks.documents(ids), LENGTH)
        for size in (128, 300, 50):
            ids.copy_(ids_of(target, size))
            want = reference.flex_attention(*qkv, mask_mod=masks.documents(ids))
            assert_near(flex_attention(*qkv, block_mask=mask), want, TOLERANCE[target.dtype], 0, "out")


@pytest.mark.gpu
def test_a_cuda_graph_follows_the_mod_and_the_lists():
    gpu = on("cuda")
    ids, qkv = ids_of(gpu, 128), [tensor.detach() for tensor in gpu.qkv(1, 1, LENGTH)]
    mask = gpu.mask(masks.documents(ids), LENGTH)
    counts = mask.full_kv_num_blocks
    graph, out = captured(lambda: flex_attention(*qkv, block_mask=mask))
    for edit, meant in ((ids.zero_, None), (counts.zero_, lambda b, h, q, kv: (q >= 256) & (kv >= 256))):
        edit()
        graph.replay()
        assert_near(out, reference.flex_attention(*qkv, mask_mod=meant), TOLERANCE[gpu.dtype], 0, "out")


def test_a_compiled_call_follows_tensors_numbers_and_lists(target):
    ids, width, attention = ids_of(target, 128), 5, counted(flex_attention, target)[0]
    documents, window = masks.documents(ids), lambda b, h, q, kv: (q - kv).abs() < width
    built = target.mask(documents, LENGTH), target.mask(window, LENGTH)
    for size, width in ((128, 5), (300, 250)):  # noqa: B007
        ids.copy_(ids_of(target, size))
        means(target, built[0], documents, attention=attention)
        means(target, built[1], window, attention=attention)
    counts = built[0].full_kv_num_blocks
    means(target, built[0], documents, attention=attention)
    counts.zero_()
    means(target, built[0], lambda b, h, q, kv: (q >= 256) | (kv >= 256), attention=attention)


def test_one_graph_builds_once_for_its_layers_and_again_after_a_write():
    def layers(q, k, v, ids):
        mask = CPU.mask(masks.documents(ids), LENGTH)
        out = flex_attention(flex_attention(q, k, v, block_mask=mask), k, v, block_mask=mask)
        ids.zero_()
        return flex_attention(out, k, v, block_mask=mask)

    qkv = [tensor.detach() for tensor in CPU.qkv(1, 1, LENGTH)]
    with counting_builds() as builds:
        got = counted(layers, CPU)[0](*qkv, ids_of(CPU, 128))
    assert builds.call_count == 2
    torch.testing.assert_close(got, layers(*qkv, ids_of(CPU, 128)))


def test_a_traced_graph_does_not_keep_the_blocks():
    ids, qkv = ids_of(CPU, 128), [tensor.detach() for tensor in CPU.qkv(1, 1, LENGTH)]
    mask = CPU.mask(masks.documents(ids), LENGTH)
    graph = make_fx(lambda *qkv: flex_attention(*qkv, block_mask=mask))(*qkv)
    ids.zero_()
    assert_near(graph(*qkv), reference.flex_attention(*qkv), 1e-5, 0, "out")


@pytest.mark.parametrize(
    "stored", [lambda mask: mask, BlockMask.frozen, saved_and_loaded], ids=["built", "frozen", "saved"]
)
def test_a_size_of_1_serves_any(backend, stored):
    count = backend.tensor([20, LENGTH])
    mask_mod = lambda b, h, q, kv: kv < count[b] - 130 * h
    means(backend, stored(backend.mask(mask_mod, 30, LENGTH, 1, 1)), mask_mod, (2, 2, 30, LENGTH))


def test_to_torch_of_a_size_of_1_serves_any():
    mask_mod = lambda b, h, q, kv: kv < 20 + 200 * b
    means(CPU, CPU.mask(mask_mod, LENGTH, batch=1).to_torch(), mask_mod, (2, 1, LENGTH))


def test_a_packed_mask_follows_its_mod(backend):
    batch, width = make_batch(backend, [LENGTH, 40]), backend.tensor([3, 3])
    mask_mod = lambda b, h, q, kv: (q - kv).abs() < width[b] + 100 * h
    mask = batch.mask(mask_mod, 1)
    frozen = mask.frozen()
    width.fill_(150)
    check_packed(batch, block_mask=mask, truth={"block_mask": None, "mask_mod": mask_mod})
    before = lambda b, h, q, kv: (q - kv).abs() < 3 + 100 * h
    check_packed(batch, block_mask=frozen, truth={"block_mask": None, "mask_mod": before})


@pytest.mark.parametrize(("align", "lengths"), [("bottom_right", (100, 260)), ("top_left", (400, 300))])
def test_new_lengths_count_or_raise(backend, align, lengths):
    mask = backend.mask(causal, LENGTH, align=align)
    for fixed in (mask.frozen(), saved_and_loaded(mask)):
        with pytest.raises(ValueError, match="build a mask for the new lengths"):
            fixed.seq_lengths = lengths
    mask.seq_lengths = lengths
    means(backend, mask, causal, (1, 1, *lengths), align=align)


def test_reading_the_lists_of_a_block_map_changes_nothing(backend):
    block_map = backend.tensor([[[[True, False], [False, True]]]])
    mask = BlockMask.from_block_map(block_map)
    counts = mask.full_kv_num_blocks
    block_map.fill_(True)
    means(backend, mask, None, (1, 1, 256))
    assert mask.full_kv_num_blocks is counts and counts.sum() == 4


def test_written_lists_count_where_a_call_would_have_built_its_own(backend):
    mask = backend.mask(lambda b, h, q, kv: q + 100 * h >= kv, LENGTH)
    mask.kv_num_blocks.zero_()
    assert not flex_attention(*backend.qkv(1, 2, LENGTH), block_mask=mask).any()


@pytest.mark.parametrize("names", [LISTS, LISTS[:4], LISTS[4:]], ids=["all", "kv", "q"])
def test_lists_can_be_assigned(names):
    mask, other = CPU.mask(causal, LENGTH), CPU.mask(lambda b, h, q, kv: (q >= kv) & (kv >= 128), LENGTH)
    for name in names:
        assert getattr(mask, name) is not None
        setattr(mask, name, getattr(other, name).clone())
    means(CPU, mask, other.mask_mod)


def test_query_lists_that_disagree_with_the_users_key_lists_raise():
    mask = BlockMask.from_kv_blocks(*CPU.mask(causal, 256).as_tuple()[2:6], mask_mod=causal)
    mask.q_num_blocks.zero_()
    with pytest.raises(ValueError, match="edit those too"):
        flex_attention(*CPU.qkv(1, 1, 256), block_mask=mask)


class Window(torch.nn.Module):
    def __init__(self, form):
        super().__init__()
        self.offset = 0
        closure = lambda b, h, q, kv: q + self.offset >= kv
        mask_mod = {"method": self.visible, "closure": closure, "joined": and_masks(self.visible, closure)}[form]
        self.mask = CPU.mask(mask_mod, LENGTH)

    def visible(self, b, h, q, kv):
        return q + self.offset >= kv


@pytest.mark.parametrize("form", ["method", "closure", "joined"])
def test_a_deep_copy_of_a_module_reads_its_own_attributes(form):
    original = Window(form)
    other = copy.deepcopy(original)
    other.offset = 150
    means(CPU, other.mask, lambda b, h, q, kv: q + 150 >= kv)
    means(CPU, original.mask, causal)


@pytest.mark.parametrize(
    "copied", [copy.copy, copy.deepcopy, lambda mask: mask.to("cpu"), lambda mask: pytree.tree_map(lambda x: x, mask)]
)
def test_a_copy_keeps_the_mod_and_the_attributes(copied):
    ids = ids_of(CPU, 128)
    mask = CPU.mask(masks.documents(ids), LENGTH)
    mask.note = "mine"
    other = copied(mask)
    assert other.mask_mod is mask.mask_mod and other.note == "mine"
    ids.zero_()
    means(CPU, other, None)


def test_a_mask_of_other_leaves_follows_those():
    mask = pytree.tree_map(torch.clone, CPU.mask(masks.documents(ids_of(CPU, 128)), LENGTH))
    pytree.tree_leaves(mask)[1].zero_()
    means(CPU, mask, None)
    pytree.tree_leaves(mask)[0].zero_()
    assert not flex_attention(*CPU.qkv(1, 1, LENGTH), block_mask=mask).any()


def test_a_frozen_mask_owns_what_it_reads_and_is_never_built_again(backend):
    ids, width = ids_of(backend, 128), 50
    mask = backend.mask(lambda b, h, q, kv: (ids[q] == ids[kv]) & (q - kv < width), LENGTH).frozen()
    ids.zero_()
    width = 3
    with counting_builds() as builds:
        means(backend, mask, lambda b, h, q, kv: (q // 128 == kv // 128) & (q - kv < 50))
    assert not builds.called


def test_a_mask_is_saved_as_it_now_is():
    ids, file = ids_of(CPU, 128), io.BytesIO()
    mask = CPU.mask(masks.documents(ids), LENGTH)
    ids.zero_()
    torch.save(mask, file, _use_new_zipfile_serialization=False)
    file.seek(0)
    means(CPU, torch.load(file, weights_only=False), None)  # torch 2.16 reads that format in no other way
