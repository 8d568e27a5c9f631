"""`key_indices` and `key_block_size`, and the weights over them."""

import random
from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import flexattn
from flexattn import attention_weights, flex_attention, flex_attention_paged, flex_attention_varlen, mods, reference
from tests.judge import TOLERANCE, assert_near, captured, causal, check, counted, on, seeded
from tests.packed import check_packed, cumulative, make_batch
from tests.paged import check_paged, make_cache, queries
from tests.test_dropout import drawn
from tests.test_extreme_scores import results

CPU = on("cpu")


def lists_of(backend, *shape, blocks, dtype=torch.int32):
    """Unsorted, with repeats and -1. About one list in six is empty."""
    lists = torch.randint(-1, blocks, shape).masked_fill(torch.rand(shape) < 0.15, -1)
    return backend.tensor(lists.masked_fill(torch.rand(*shape[:-1], 1) < 0.15, -1), dtype)


def packed_lists(backend, real, q_lengths, kv_lengths, heads, count, size=1):
    """The lists of the rows that are padding hold nonsense."""
    lists = backend.tensor(torch.full((len(real), heads, count), 2**30), torch.int32)
    sizes = zip(q_lengths, kv_lengths, strict=True)
    lists[real] = torch.cat([lists_of(backend, rows, heads, count, blocks=-(-keys // size)) for rows, keys in sizes])
    return lists


def learned_mods(backend, heads):
    """Between them, a captured gradient of each form. All are in range for sequences of up to 100."""
    table, gain = backend.learnable(heads, 200), backend.learnable()
    by_head = lambda s, b, h, q, kv: s * table[h, 0].sigmoid() + table[h, q - kv] + gain * (kv % 3)
    by_key = lambda s, b, h, q, kv: s * table[0, q].cos() + table[0, kv] * table[h, b] + gain.sin() * s
    by_score = lambda s, b, h, q, kv: s * gain + table[0, (s * 0).long() + kv % 2]
    return [{"score_mod": mod, "learnable": [table, gain]} for mod in (by_head, by_key, by_score)]


def draw_keywords(backend, pick, heads):
    keywords = pick([{}, {"score_mod": mods.soft_cap(2.0)}, *learned_mods(backend, heads)])
    keywords |= {"mask_mod": pick([None, causal, lambda b, h, q, kv: (q + kv + h + b) % 4 != 0]), "enable_gqa": True}
    keywords |= {"key_block_size": pick([1, 1, 3, 16]), "align": pick(["top_left", "bottom_right"])}
    if pick([False, True]):
        keywords["sink"] = backend.learnable(heads)
        keywords["learnable"] = [*keywords.get("learnable", ()), keywords["sink"]]
    return keywords


def seeds(backend, number):
    """A GPU takes seconds to compile each call, and the interpreter to run it."""
    for seed in range(number, 4 * (10 if backend.name == "TORCH" else 1), 4):
        torch.manual_seed(seed)
        yield random.Random(seed).choice


@pytest.mark.parametrize("number", range(4))
def test_random_dense_calls(backend, number):
    for pick in seeds(backend, number):
        batch, kv_heads, group, q_len, kv_len = (
            pick([1, 2]),
            pick([1, 2]),
            pick([1, 3, 20]),
            pick([1, 3]),
            pick([1, 70]),
        )
        keywords, sharing = draw_keywords(backend, pick, kv_heads * group), {"kv_batch": pick([None, 1])}
        qkv = backend.qkv(batch, kv_heads * group, q_len, kv_len, 24, value_dim=16, kv_heads=kv_heads, **sharing)
        size = keywords["key_block_size"]
        shape = (batch, pick([1, kv_heads]), q_len, pick([1, 5, 150 // size]))
        lists = lists_of(backend, *shape, blocks=-(-kv_len // size), dtype=pick([torch.int32, torch.int64]))
        lists = pick([lists, lists.mT.contiguous().mT])
        how = {"deterministic": pick([False, True]), "kernel_options": pick([None, {"SPLIT_KV": 2}])}
        check(qkv, key_indices=lists, **keywords, **how)


@pytest.mark.parametrize("number", range(2))
def test_random_packed_calls(backend, number):
    for pick in seeds(backend, number):
        lengths, keywords = ([2, 0, 1, 2], [70, 9, 0, 5]), draw_keywords(backend, pick, 4)
        batch = make_batch(backend, *lengths, padding=pick([None, [1, 1, 0, 0]]), tail=1, heads=(4, 2))
        size = keywords["key_block_size"]
        lists = packed_lists(backend, batch.real[0], *lengths, pick([1, 2]), pick([4, 100 // size]), size)
        how = {"deterministic": pick([False, True]), "kernel_options": pick([None, {"SPLIT_KV": 2}])}
        check_packed(batch, key_indices=lists, **keywords, **how)


@pytest.mark.parametrize("number", range(4))
def test_random_paged_calls(backend, number):
    for pick in seeds(backend, number):
        keywords, lengths, rows = draw_keywords(backend, pick, 4), [70, 0, 21], pick([[2, 2, 2], [3, 1, 0]])
        cache = make_cache(backend, lengths, pick([1, 6, 16]), dtype=pick([None, torch.float8_e4m3fn]))
        cache[2][0, 1], size = -1, keywords["key_block_size"]
        lists = packed_lists(
            backend, backend.tensor([True] * sum(rows)), rows, lengths, pick([1, 2]), 100 // size, size
        )
        query = queries(backend, sum(rows), 4, 16)
        if rows[0] == rows[1]:
            query, lists = (tensor.unflatten(0, (3, 2)).transpose(1, 2) for tensor in (query, lists))
        else:
            keywords["cu_seqlens_q"] = cumulative(backend, rows)
        keywords.pop("learnable", None)
        with torch.no_grad():
            scales = {"k_scale": backend.tensor([0.5, 2.0]), "v_scale": 3.0}
            check_paged(query, cache, splits=pick([0, 2]), key_indices=lists, **keywords, **scales)


def test_the_reference_counts_a_key_as_often_as_it_is_listed():
    (q, k, v), lists = CPU.qkv(1, 1, 1, 7, dtype=torch.float64), torch.tensor([[[[2, -1, 0, 2]]]])
    keys = [6, 0, 1, 2, 6]
    got = reference.flex_attention(q, k, v, key_indices=lists, key_block_size=3, return_lse=True)
    torch.testing.assert_close(got, reference.flex_attention(q, k[:, :, keys], v[:, :, keys], return_lse=True))


@pytest.mark.parametrize("form", range(3))
@pytest.mark.parametrize("deterministic", [False, True])
def test_captured_gradients_in_half_precision(backend, form, deterministic):
    """The group takes several tiles of heads."""
    qkv, lists = backend.qkv(1, 70, 2, 90, kv_heads=1, dtype=torch.float16), lists_of(backend, 1, 1, 2, 80, blocks=90)
    check(qkv, **learned_mods(backend, 70)[form], key_indices=lists, enable_gqa=True, deterministic=deterministic)


def test_the_values_may_be_the_leading_columns_of_the_keys(backend):
    query, cache, _ = backend.qkv(1, 16, 2, 50, 576, kv_heads=1)
    keywords = {"key_indices": lists_of(backend, 1, 1, 2, 40, blocks=50), "enable_gqa": True}
    check((query, cache, cache[..., :512].detach().requires_grad_()), **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 512])
def test_the_error_is_that_of_the_dense_kernels_on_the_same_pairs(dim):
    gpu = on("cuda", torch.bfloat16)
    qkv, lists = gpu.qkv(1, 16, 512, 1024, dim, kv_heads=1), gpu.tensor(torch.rand(512, 1024).topk(256).indices)
    shown = gpu.tensor(torch.zeros(512, 1024, dtype=torch.bool)).scatter_(1, lists, True)
    grad, dense = torch.randn_like(qkv[0]), {"mask_mod": lambda b, h, q, kv: shown[q, kv]}

    def found(attention, inputs, **keywords):
        out = attention(*inputs, enable_gqa=True, **keywords)
        return out.detach(), *torch.autograd.grad(out, inputs, grad.to(out.dtype))

    truth = found(reference.flex_attention, [x.detach().double().requires_grad_() for x in qkv], **dense)
    listed, masked = found(flex_attention, qkv, key_indices=lists[None, None]), found(flex_attention, qkv, **dense)
    for name, ours, others, want in zip(("out", "dq", "dk", "dv"), listed, masked, truth, strict=True):
        assert (ours - want).norm() <= 1.03 * (others - want).norm(), name


def test_what_no_list_names_is_never_read(backend):
    qkv, lists = backend.qkv(1, 2, 3, 40), backend.tensor([[[[5, -1, 9], [-1, -1, -1], [9, 7, 7]]]])
    want = flex_attention(*qkv, key_indices=lists)
    named = torch.isin(torch.arange(40, device=lists.device), lists)[:, None]
    spoiled = [qkv[0], *(tensor.where(named, torch.nan) for tensor in qkv[1:])]
    table, grad = backend.tensor(torch.zeros(10)), torch.ones_like(want)
    got = flex_attention(*spoiled, lambda s, b, h, q, kv: s + table[kv], key_indices=lists)
    grad[:, :, 1] = torch.nan
    assert_near(got, want, TOLERANCE[backend.dtype], 0, "out")
    assert all(gradient.isfinite().all() for gradient in torch.autograd.grad(got, spoiled, grad))


@pytest.mark.parametrize("sizes", [(0, 9, 4), (3, 0, 4), (3, 9, 0)], ids=["queries", "keys", "entries"])
def test_none_of_something(backend, sizes):
    qkv, lists = backend.qkv(1, 2, *sizes[:2]), backend.tensor(torch.full((1, 1, sizes[0], sizes[2]), -1))
    out, lse = flex_attention(*qkv, key_indices=lists, return_lse=True)
    assert out.shape == qkv[0].shape and not out.any() and (lse == -torch.inf).all()
    assert not any(gradient.any() for gradient in torch.autograd.grad(out.sum(), qkv))
    assert torch.equal(attention_weights(*qkv[:2], key_indices=lists), torch.zeros_like(lists).expand(1, 2, -1, -1))


@pytest.mark.parametrize(
    "keywords",
    [{"scale": 1e9}, {"score_mod": lambda s, b, h, q, kv: torch.where(kv % 2 == h, 2.0**30, s)}],
    ids=["one key", "ties"],
)
def test_extreme_scores(backend, keywords):
    lists = backend.tensor(torch.rand(1, 2, 3, 90).argsort()[..., :70])
    qkv, grad = backend.qkv(1, 2, 3, 90, dtype=torch.float16), torch.randn(1, 2, 3, 16).half()
    calls = (partial(f, key_indices=lists, **keywords) for f in (flex_attention, reference.flex_attention))
    got, want = (results(call, qkv, grad) for call in calls)
    for name, ours, exact in zip(("out", "dq", "dk", "dv"), got, want, strict=True):
        assert_near(ours, exact, TOLERANCE[torch.float16], 1e-3, name)


def test_dropout_draws_as_it_does_for_all_keys(backend):
    qkv, lists = backend.qkv(2, 2, 10, 40, kv_heads=1), lists_of(backend, 2, 1, 10, 30, blocks=40)
    kept = drawn(backend, (2, 2, 10, 40), 0.4, seeded(flex_attention))
    check(
        qkv, key_indices=lists, enable_gqa=True, dropout_p=0.4, attention=seeded(flex_attention), truth={"kept": kept}
    )


def test_a_deterministic_backward_repeats(target):
    qkv, lists = target.qkv(1, 4, 500, 60, kv_heads=1), lists_of(target, 1, 1, 500, 50, blocks=60)
    keywords = learned_mods(target, 4)[2]
    inputs, keywords = [*qkv, *keywords.pop("learnable")], keywords | {"enable_gqa": True, "deterministic": True}
    runs = [torch.autograd.grad(flex_attention(*qkv, key_indices=lists, **keywords).sum(), inputs) for _ in range(3)]
    assert all(torch.equal(one, other) for run in runs for one, other in zip(run, runs[0], strict=True))


@torch.no_grad()
def test_a_batch_invariant_row_is_the_same_in_any_call(backend):
    """Its list may also be padded further."""
    cache, query = make_cache(backend, [300, 200], 6, heads=1), queries(backend, 2, 4, 3, 16)
    key, value = (tensor[cache[2][1, :34]].flatten(0, 1)[:200] for tensor in cache[:2])
    lists, slopes = lists_of(backend, 2, 1, 3, 300, blocks=200), mods.alibi_slopes(4, backend.device)
    lists[1, 0, 2] = torch.randint(200, (300,))
    shared = {"score_mod": mods.alibi(slopes), "sink": slopes, "align": "bottom_right", "enable_gqa": True}
    shared |= {"batch_invariant": True, "return_lse": True}
    out, lse = flex_attention_paged(query, *cache, key_indices=lists, **shared)
    last, padded = query[1:, :, 2:], torch.nn.functional.pad(lists[1:, :, 2:], (0, 300), value=-1)
    dense = flex_attention(last, *(x.transpose(0, 1)[None] for x in (key, value)), key_indices=padded, **shared)
    offsets = cumulative(backend, [1]), cumulative(backend, [200])
    packed = flex_attention_varlen(last[:, :, 0], key, value, *offsets, key_indices=padded[:, :, 0], **shared)
    for own_out, own_lse in (dense, packed):
        assert torch.equal(own_out.flatten(), out[1, :, 2].flatten()) and torch.equal(own_lse.flatten(), lse[1, :, 2])


def weights_by_reference(query, key, lists, size=1, **keywords):
    """With an identity matrix as the values, and each key's weight shared among its slots."""
    eye = torch.eye(key.shape[2], device=key.device).expand(*key.shape[:2], -1, -1)
    dense = reference.flex_attention(query, key, eye, key_indices=lists, key_block_size=size, **keywords).detach()
    kv = (lists[..., None] * size + torch.arange(size, device=key.device)).flatten(3).long()
    kv = kv.repeat_interleave(query.shape[1] // kv.shape[1], 1)
    listed, times = (kv >= 0) & (kv < key.shape[2]), (kv[..., None] == kv[..., None, :]).sum(-1)
    return dense.gather(3, kv.where(listed, 0)) * listed / times


@pytest.mark.parametrize(("group", "size", "has_sink"), [(3, 1, False), (70, 4, True)])
def test_the_weights_follow_the_list(backend, group, size, has_sink):
    query, key, _ = backend.qkv(2, 2 * group, 2, 30, kv_heads=2)
    lists, sink = lists_of(backend, 2, 2, 2, 70 // size, blocks=-(-30 // size)), backend.learnable(2 * group)
    keywords = {"score_mod": mods.soft_cap(2.0), "mask_mod": lambda b, h, q, kv: kv % 5 != h, "enable_gqa": True}
    keywords |= {"sink": sink if has_sink else None}
    want, tolerance = weights_by_reference(query, key, lists, size, **keywords), TOLERANCE[backend.dtype]
    keywords |= {"key_indices": lists, "key_block_size": size}
    assert_near(attention_weights(query, key, **keywords), want, tolerance, 0, "weights")
    summed = attention_weights(query, key, **keywords, sum_heads=True, heads=[-1], rows=[-1])
    assert_near(summed, want[:, group:, 1:].sum(1, keepdim=True), tolerance, 0, "sums")


def test_the_weights_of_a_packed_batch(backend):
    batch = make_batch(backend, [2, 2], [9, 20], tail=1, heads=(4, 2))
    lists, (query, key, _) = packed_lists(backend, batch.real[0], [2, 2], [9, 20], 1, 7), batch.qkv
    got = attention_weights(query, key, enable_gqa=True, **batch.offsets, key_indices=lists, rows=slice(2, None))
    second = (tensor.transpose(0, 1)[None] for tensor in (query[2:4], key[9:29], lists[2:4]))
    assert_near(
        got[None, :, :2], weights_by_reference(*second, enable_gqa=True), TOLERANCE[backend.dtype], 0, "weights"
    )
    assert not got[:, 2].any()


def test_heads_are_summed_without_a_list_too():
    query, key, _ = CPU.qkv(1, 6, 5, kv_heads=2)
    summed = attention_weights(query, key, enable_gqa=True, sum_heads=True, heads=-1)
    torch.testing.assert_close(summed, attention_weights(query, key, enable_gqa=True)[:, 3:].sum(1, keepdim=True))


def test_new_lists_and_lengths_compile_nothing_more(target):
    attention, counter = counted(flex_attention, target, dynamic=True)
    weigh, keywords = counted(attention_weights, target, dynamic=True)[0], learned_mods(target, 4)[0]
    for q_len, kv_len, count in ((7, 50, 9), (11, 90, 30)):
        qkv, lists = (
            target.qkv(2, 4, q_len, kv_len, kv_heads=2),
            lists_of(target, 2, 2, q_len, count, blocks=kv_len // 3),
        )
        chosen = {"key_indices": lists, "key_block_size": 3, "mask_mod": causal, "enable_gqa": True}
        check(qkv, **keywords, **chosen, attention=attention)
        torch.testing.assert_close(*(f(*qkv[:2], **chosen, sum_heads=True) for f in (weigh, attention_weights)))
    assert counter.frame_count == 1


def test_an_exported_program_takes_new_lists(tmp_path):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, lists):
            return flex_attention(q, k, v, mask_mod=causal, key_indices=lists, key_block_size=2)

    qkv, lists = CPU.qkv(1, 2, 20), [lists_of(CPU, 1, 1, 20, 5, blocks=10) for _ in range(2)]
    torch.export.save(torch.export.export(Layer(), (*qkv, lists[0])), tmp_path / "layer.pt2")
    torch.testing.assert_close(
        torch.export.load(tmp_path / "layer.pt2").module()(*qkv, lists[1]), Layer()(*qkv, lists[1])
    )


@pytest.mark.gpu
def test_a_cuda_graph_replays_on_new_lists():
    gpu = on("cuda")
    qkv, lists = gpu.qkv(1, 4, 9, 300, kv_heads=1), lists_of(gpu, 1, 1, 9, 200, blocks=300)

    def step():
        out = flex_attention(*qkv, key_indices=lists, enable_gqa=True, deterministic=True)
        weights = attention_weights(*qkv[:2], key_indices=lists, enable_gqa=True, sum_heads=True)
        return out.detach(), weights, *torch.autograd.grad(out.sum(), qkv)

    graph, results = captured(step)
    lists.copy_(lists_of(gpu, 1, 1, 9, 200, blocks=300))
    graph.replay()
    assert all(torch.equal(got, want) for got, want in zip(results, step(), strict=True))


def test_the_work_follows_the_chosen_keys():
    """All the pairs would take a terabyte."""
    length = 1 << 19
    qkv, table = CPU.qkv(1, 1, length, dim=2), torch.zeros(length, requires_grad=True)
    lists = (torch.arange(length)[:, None] - torch.tensor([0, 1])).view(1, 1, length, 2)
    with FlopCounterMode(display=False) as counter:
        out = flex_attention(
            *qkv, lambda s, b, h, q, kv: s + table[kv], mask_mod=lambda b, h, q, kv: q == kv, key_indices=lists
        )
    assert torch.equal(out, qkv[2]) and counter.get_total_flops() == 2 * length * 2 * 4
    assert not torch.autograd.grad(out.sum(), table)[0].any()


def test_a_list_that_was_written_to_is_not_differentiated():
    qkv, lists = CPU.qkv(), lists_of(CPU, 1, 1, 70, 5, blocks=70)
    out = flex_attention(*qkv, key_indices=lists)
    lists.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_explain_shows_the_source_for_chosen_keys():
    lists, score_mod = lists_of(CPU, 1, 1, 70, 5, blocks=70), learned_mods(CPU, 2)[0]["score_mod"]
    explanation = flexattn.explain(*CPU.qkv(), score_mod, mask_mod=causal, key_indices=lists)
    assert "a tile's heads or keys" in str(explanation) and "over_blocks" not in explanation.source


GOOD = torch.zeros(2, 2, 5, 3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"key_indices": GOOD.tolist()}, TypeError, "must be a tensor"),
        ({"key_indices": GOOD.float()}, ValueError, "int32 or int64"),
        ({"key_indices": GOOD.to("meta")}, ValueError, "one device"),
        ({"key_indices": GOOD[0]}, ValueError, r"must be \(2, 2 or 1, 5, K\)"),
        ({"key_indices": GOOD[:1]}, ValueError, "a list for each query"),
        ({"key_indices": GOOD[:, :, 1:]}, ValueError, "a list for each query"),
        ({"key_indices": GOOD.repeat(1, 2, 1, 1)}, ValueError, "and key head"),
        ({"key_block_size": 0}, ValueError, "key_block_size is 0"),
        ({"key_block_size": 2.0}, TypeError, "as an integer"),
        ({"key_block_size": 2**30}, ValueError, "at most 2"),
        ({"block_mask": CPU.mask(causal, 5)}, ValueError, "both given"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_argument_raises(keywords, error, message):
    with pytest.raises(error, match=message):
        flex_attention(*CPU.qkv(2, 4, 5, kv_heads=2), enable_gqa=True, **{"key_indices": GOOD} | keywords)


def test_a_packed_list_has_tokens_first():
    batch = make_batch(CPU, [2, 3])
    for lists in (GOOD, GOOD[0]):
        with pytest.raises(ValueError, match=r"must be \((total_q, Hkv|5, 2) or 1, K\)"):
            flex_attention_varlen(*batch.qkv, **batch.offsets, key_indices=lists)
