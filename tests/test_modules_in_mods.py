"""Modules, gathers and searches in a mod, and the terms that are computed ahead."""

import dataclasses
import io
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import flexattn
from flexattn import ModError, create_block_mask, create_mask, errors, flex_attention, reference
from flexattn.runtime import execution
from flexattn.tracing import program, term_values
from tests.judge import TOLERANCE, assert_near, causal, check, counted, on
from tests.packed import check_packed, make_batch

CPU = on("cpu")


def mlp(*widths):
    layers = [part for pair in itertools.pairwise(widths) for part in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def of_the_distance():
    net = mlp(1, 32, 32, 2)
    return net, lambda s, b, h, q, kv: s + net(((q - kv) / 20).unsqueeze(0))[h]


def not_finite_where_hidden():
    net = mlp(1, 8, 2)
    return net, lambda s, b, h, q, kv: s + net((q.float() - kv.float() + 1).type_as(net[0].weight).log()[None])[h] * 0.5


def embedded():
    """The embedding ends at the farthest visible key."""
    net = nn.Sequential(nn.Embedding(70, 300), nn.LayerNorm(300), nn.Linear(300, 2))
    return net, lambda s, b, h, q, kv: s + net((q - kv).where(q >= kv, 999))[h]


def of_each_position():
    net = nn.ModuleList([nn.Embedding(70, 24), nn.Embedding(2, 24), nn.Linear(24, 2)])
    tower = lambda b, place: F.normalize(net[2](net[0](place) * net[1](b)), dim=0)
    return net, lambda s, b, h, q, kv: s + tower(b, q) @ tower(b, kv)


def of_the_pair():
    net = nn.Linear(2, 2)
    return net, lambda s, b, h, q, kv: s + net(torch.stack([s.float().tanh(), (q + kv) / 99]))[h]


def of_both_positions():
    net = mlp(2, 16, 2)
    return net, lambda s, b, h, q, kv: s + net(torch.stack([(q - kv) / (q + 1), (q % 8 - kv % 8) / 8]))[h]


def of_the_head():
    net = nn.Sequential(nn.Embedding(2, 20), nn.Linear(20, 1), nn.Softplus())
    return net, lambda s, b, h, q, kv: s - net(h)[0] * (q - kv) / 30


MODULES = [
    of_the_distance,
    not_finite_where_hidden,
    embedded,
    of_each_position,
    of_the_pair,
    of_both_positions,
    of_the_head,
]


def check_module(make, backend, **options):
    net, score_mod = make()
    learnable = list(net.to(backend.device).parameters())
    check(backend.qkv(2, 2, 70), score_mod, mask_mod=causal, learnable=learnable, **options)


@pytest.mark.parametrize("make", MODULES)
def test_modules(backend, make):
    check_module(make, backend)


@pytest.mark.parametrize("make", [not_finite_where_hidden, embedded])
def test_modules_compiled(target, make):
    check_module(make, target, attention=counted(flex_attention, target, dynamic=True)[0])


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.score_mod = of_the_distance()

    def forward(self, x, features):
        by_query = lambda s, b, h, q, kv: s * (features[q].T * (q + x.shape[2]) / 99).tanh().sum()
        return flex_attention(x, x, x, lambda s, *place: by_query(self.score_mod(s, *place), *place))


def test_modules_under_checkpointing():
    check_module(embedded, CPU, attention=lambda *a, **k: checkpoint(flex_attention, *a, **k, use_reentrant=False))


@pytest.mark.parametrize("strict", [False, True])
def test_modules_exported_for_any_length_and_saved(strict):
    model, length, file = Biased(), torch.export.Dim("length", max=4096), io.BytesIO()
    inputs = lambda n: (torch.randn(1, 2, n, 16), torch.randn(n, 4, 8))
    shapes = ({2: length}, {0: length})
    torch.export.save(torch.export.export(model, inputs(32), dynamic_shapes=shapes, strict=strict), file)
    given, results = inputs(45), []
    for module in (torch.export.load(file).module(), model):
        out = module(*given)
        results.append([out, *torch.autograd.grad(out.square().sum(), list(module.parameters()))])
    torch.testing.assert_close(*results)


class Causal(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.net, self.score_mod = make()

    def forward(self, x):
        return flex_attention(x, x, x, self.score_mod, mask_mod=causal)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_term_that_is_not_finite_where_hidden_has_right_gradients(strict):
    model, x, file = Causal(not_finite_where_hidden), torch.randn(1, 2, 70, 16), io.BytesIO()
    torch.export.save(torch.export.export(model, (x,), strict=strict), file)
    loaded = torch.export.load(file).module()
    got = torch.autograd.grad(loaded(x).square().sum(), list(loaded.parameters()))
    want = reference.flex_attention(x, x, x, model.score_mod, mask_mod=causal).square().sum()
    torch.testing.assert_close(got, torch.autograd.grad(want, list(model.parameters())), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("make", [of_the_distance, of_each_position])
def test_an_exported_term_decomposes_into_plain_operators(make):
    model, x = Causal(make), torch.randn(2, 2, 70, 16)
    shapes = [{2: torch.export.Dim("length", max=70)}]
    exported = torch.export.export(model, (x[:, :, :40].clone(),), dynamic_shapes=shapes)
    plain, want = exported.run_decompositions(), reference.flex_attention(x, x, x, model.score_mod, mask_mod=causal)
    assert "flexattn.term" in exported.graph_module.code and "flexattn.term" not in plain.graph_module.code
    assert_near(plain.module()(x), want, TOLERANCE[torch.float32], 0, "decomposed")
    with torch.inference_mode(), FlopCounterMode(display=False):
        out = exported.module()(x)
    assert_near(out, want, TOLERANCE[torch.float32], 0, "under a dispatch mode")


def test_a_stored_term_is_checked_before_it_runs():
    text = program.text_of(dataclasses.replace(program.parse(EMPTY), steps=(HUGE_POWER,), score=program.Ref("v", 0)))
    with pytest.raises(ValueError, match="damaged at step 0"):
        torch.ops.flexattn.term([torch.arange(3)], "q", [], [], [], text)


EMPTY = '{"format":2,"score_dtype":"float32","captures":[],"ints":0,"floats":0,"steps":[],"score":null,"mask":null}'
HUGE_POWER = program.Step("operator.pow", (7, 10**10), {}, torch.int64)


@pytest.mark.parametrize("lengths", [(30, 70), (70, 30)], ids=str)
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_terms_reach_every_position(align, lengths):
    net = mlp(1, 4, 2)
    term = lambda place: net((place / 20)[None])
    score_mod = lambda s, b, h, q, kv: s * term(q)[h] + term(kv - q)[1] * term(kv)[0]
    check(CPU.qkv(1, 2, *lengths), score_mod, align=align, learnable=list(net.parameters()))
    batch = make_batch(CPU, lengths, lengths[::-1], heads=(2, 2))
    check_packed(batch, score_mod=score_mod, align=align, learnable=list(net.parameters()))
    q, cache = torch.randn(1, 2, lengths[0], 16), torch.randn(5, 16, 2, 16)
    with torch.no_grad():
        paged = (q, cache, cache, torch.arange(5)[None], torch.tensor(lengths[1:]))
        got, want = (f.flex_attention_paged(*paged, score_mod=score_mod, align=align) for f in (flexattn, reference))
    assert_near(got, want, TOLERANCE[torch.float32], 0, "paged")


def test_a_term_of_the_distance_is_no_work_for_a_pair(monkeypatch):
    specs, forward = [], execution.forward
    monkeypatch.setattr(execution, "forward", lambda spec, *rest: specs.append(spec) or forward(spec, *rest))
    flex_attention(*CPU.qkv(), of_the_distance()[1])
    assert [step.function for step in program.parse(specs[0].program).steps] == ["operator.sub", "read", "operator.add"]


def test_a_term_of_both_positions_warns_and_is_computed_in_parts(monkeypatch):
    monkeypatch.setattr(term_values, "_MOST_AT_ONCE", 30_000)
    errors._warn.cache_clear()
    with pytest.warns(flexattn.PerformanceWarning, match="square of the length"):
        check_module(of_both_positions, CPU, align="bottom_right")


def test_an_index_out_of_range_in_a_term_is_an_error_at_a_visible_pair():
    with pytest.raises(IndexError, match=r"index 999 in dimension 0 of a tensor of shape \(70, 300\)"):
        flex_attention(*CPU.qkv(), embedded()[1])


def test_a_division_by_zero_in_a_term_is_an_error_only_where_it_counts():
    net, wide, periods = mlp(1, 8, 2), nn.Linear(300, 2), torch.arange(300) + 1
    small = lambda s, b, h, q, kv: s + net((9 // (q - kv)).float()[None])[h]
    large = lambda s, b, h, q, kv: s + wide((periods % (periods * (q - kv) - periods * (q == kv))) / 300)[h]
    by_zero = lambda s, b, h, q, kv: s + wide((periods // (periods * (q - kv))).float())[h]
    guarded = lambda s, b, h, q, kv: s + net(torch.where(q == kv, 0, 9 // (q - kv)).float()[None])[h]
    plainly = lambda s, b, h, q, kv: s + net(((q != kv) * (9 // (q - kv + (q == kv)))).float()[None])[h]
    check(CPU.qkv(), score_mod=guarded, learnable=list(net.parameters()), truth={"score_mod": plainly})
    check(CPU.qkv(), large, learnable=list(wide.parameters()))
    for score_mod in (small, by_zero):
        check(CPU.qkv(), score_mod, mask_mod=lambda b, h, q, kv: q > kv)
        with pytest.raises(ZeroDivisionError, match="a mod divides"):
            flex_attention(*CPU.qkv(), score_mod, mask_mod=causal)


def on_the_grid(mod, *shape):
    """In eager PyTorch, a pair at a time."""
    pairs = torch.cartesian_prod(*map(torch.arange, shape))
    return torch.stack([mod(*pair) for pair in pairs]).view(shape)


@pytest.mark.parametrize("count", [0, 1, 15, 16, 5000])
def test_searches_in_a_sorted_tensor_of_any_length(device, count):
    ends, rows = torch.randint(40, (count,)).sort().values, torch.randint(2000, (2, count + 1))
    mods = lambda ends, rows: [
        lambda b, h, q, kv: torch.bucketize(q, ends, right=True) == torch.searchsorted(ends, kv),
        lambda b, h, q, kv: torch.isin(q * 37 + kv, rows[b]) ^ torch.isin(kv, ends, invert=True),
    ]
    for ours, eager in zip(mods(ends.to(device), rows.to(device)), mods(ends, rows), strict=True):
        assert torch.equal(create_mask(ours, 2, 1, 9, 45, device).cpu(), on_the_grid(eager, 2, 1, 9, 45))


def test_gathers_and_searches_with_gradients(backend):
    table, edges, mix = (
        backend.learnable(2, 400),
        backend.tensor(torch.randn(300).mul(30).sort().values),
        backend.learnable(3, 2),
    )

    def score_mod(s, b, h, q, kv):
        bucket = torch.bucketize(torch.as_tensor(q - kv, dtype=torch.float32), edges)
        s = s + table[h].gather(0, bucket[None])[0] + torch.take(table, kv * 7) * torch.ops.aten.tanh.default(s)
        return s + (F.one_hot(kv % 3, 3) * table[h, q]).unsqueeze(0).T[1, 0] * mix[q % 3].sort().values[0]

    def plainly(s, b, h, q, kv):
        s = s + table[h, (edges < q - kv).sum()] + table.flatten()[kv * 7] * s.tanh()
        return s + (kv % 3 == 1) * table[h, q] * mix[q % 3].amin()

    check(backend.qkv(), score_mod=score_mod, learnable=[table, mix], truth={"score_mod": plainly})


def test_a_search_compiles_once_for_many_lengths_and_is_saved():
    attend, counter = counted(flex_attention, CPU, dynamic=True)
    for count in (20, 33, 200):
        ends = torch.randint(70, (count,)).sort().values
        mask_mod = lambda b, h, q, kv, ends=ends: torch.bucketize(q, ends) // 9 == torch.bucketize(kv, ends) // 9
        plainly = {"mask_mod": lambda b, h, q, kv, ends=ends: (ends < q).sum() // 9 == (ends < kv).sum() // 9}
        check(CPU.qkv(), mask_mod=mask_mod, attention=attend, truth=plainly)
    assert counter.frame_count == 1
    loaded = object.__new__(flexattn.BlockMask)
    loaded.__setstate__(create_block_mask(mask_mod, None, None, 70, 70, "cpu", 16).__getstate__())
    check(CPU.qkv(), block_mask=loaded, truth={"block_mask": None, **plainly})


def test_writes_to_a_vector_and_new_tensors():
    def score_mod(s, b, h, q, kv):
        x = s.new_zeros(3)
        x[1], x[2:] = s, s * s
        x[q % 3] += 1
        return x.cumprod(0).sum() + x.lerp_(x.flip(0), 0.25)[0] + torch.tensor([q, kv]).amax() / 9 + s.data + s // 99

    def plainly(s, b, h, q, kv):
        x = torch.stack([s * 0, s, s * s]) + (torch.arange(3) == q % 3)
        return (
            x[0] * (1 + x[1] + x[1] * x[2]) + 0.75 * x[0] + 0.25 * x[2] + q.maximum(kv) / 9 + s.detach() - 1 * (s < 0)
        )

    check(CPU.qkv(), score_mod=score_mod, truth={"score_mod": plainly})


@torch.library.custom_op("mine::tanh", mutates_args=())
def custom_tanh(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


custom_tanh.register_fake(torch.empty_like)
WIDE, TABLE = nn.Linear(1, 300), torch.randn(70)
REFUSED = {
    "mine::tanh": lambda s, b, h, q, kv: torch.ops.mine.tanh(s),
    "`mine::tanh` is": lambda s, b, h, q, kv: custom_tanh(s),
    "torch.special.airy_ai.*aten::special_airy_ai": lambda s, b, h, q, kv: torch.special.airy_ai(s),
    "aten::nonzero": lambda s, b, h, q, kv: s[None].nonzero()[0, 0],
    "aten::view.dtype": lambda s, b, h, q, kv: s.view(torch.int32),
    "num_classes": lambda s, b, h, q, kv: F.one_hot(q).sum(),
    "would draw once": lambda s, b, h, q, kv: F.dropout(s, 0.5),
    r"shape \(300, 1\) is used whole": lambda s, b, h, q, kv: F.linear(s[None], WIDE.weight)[h],
    "cannot write to a tensor that it captures": lambda s, b, h, q, kv: TABLE.index_fill_(0, q, 1.0)[0],
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals_name_the_line_and_the_operator(message):
    with pytest.raises(
        ModError, match=rf"test_modules_in_mods.py:{REFUSED[message].__code__.co_firstlineno}: .*{message}"
    ):
        flex_attention(*CPU.qkv(), REFUSED[message])


def test_a_negative_index_is_out_of_range_for_gather():
    with pytest.raises(IndexError, match="a mod reads index"):
        flex_attention(*CPU.qkv(), lambda s, b, h, q, kv: s + TABLE.gather(0, q - kv))
