"""The simplified mods mean what the plain ones do, and `explain` tells what was done."""

import dataclasses

import pytest
import torch

import flexattn
from flexattn import masks
from flexattn.api import preparation
from flexattn.compiler import binding, lowering, simplify
from flexattn.compiler.ir import Node
from flexattn.compiler.ranges import Ranges
from flexattn.compiler.target import Target
from flexattn.runtime.spec import constants_of
from flexattn.templates.torch.evaluate import Evaluator
from flexattn.tracing import stages
from tests import expressions
from tests.judge import assert_near, causal, check, on

SHAPE = (2, 2, 90, 130)
SCALE = 0.3


class Both:
    """A call's mods, plain and simplified, evaluated on every pair."""

    def __init__(self, score_mod=None, mask_mod=None, bottom_right=False, shape=SHAPE):
        keywords = preparation.Keywords(score_mod, mask_mod=mask_mod)
        body, qkv = preparation.prepare(*on("cpu").qkv(1, 1, 1), keywords)
        traced, _ = stages.traced_mods(qkv[0], score_mod, mask_mod, body.scale)
        self.mods = dataclasses.replace(traced, constants=constants_of(traced.program, traced.ints))
        learnable = tuple(capture.requires_grad for capture in self.mods.captures)
        self.plain = lowering.lower(self.mods.program, binding.specialised_ints(self.mods), learnable)
        extent, buffers = (
            binding.Extent(*shape, bottom_right, False),
            {n: torch.empty(0) for n, x in enumerate(learnable) if x},
        )
        target = Target("cuda", (9, 0), 0, 1)
        self.simplified = binding.for_call(self.mods, target, torch.float16, extent, buffers).simplified
        b, h, q, kv = (at.int() for at in expressions.positions(*shape, shift=(shape[2] - shape[3]) * bottom_right))
        product = torch.randn(shape) * 4
        self.parameters = {"b": b, "h": h, "q": q, "kv": kv, "product": product, "score": product * SCALE}
        self.parameters |= {"q_base": q & ~8, "q_step": q & 8, "kv_base": kv & ~9, "kv_step": kv & 9}
        self.parameters |= {"grad": torch.randn(shape), "scale": torch.tensor(SCALE)}

    def __call__(self, node, absent=None, **changed):
        if node is None:
            return self.parameters.get(absent, absent)
        outer = self

        class WithTables(Evaluator):
            def _compute(self, node, args, parameters):
                if node.op != "table":
                    return super()._compute(node, args, parameters)
                kind, term = outer.simplified.tables[node.detail]
                return outer(term, q=sum(args), kv=sum(args) * (kind == simplify.BY_KEY))

        with torch.no_grad():
            return WithTables([node], self.mods, "cpu")(self.parameters | changed)[0]


def assert_same(got, want, source):
    """Either form is off by a float32 ulp of the scores. That shows if they cancel: `30 * tanh(s / 30) - s`."""
    got, want = torch.broadcast_tensors(got, want)
    assert_near(got, want.double(), 2e-5, 2**-23 / 2e-5 * want.numel() ** 0.5, source)


@pytest.mark.parametrize("seed", range(4))
def test_random_score_mods_agree_with_their_simplified_form(seed):
    captured, kinds = expressions.tensors(), set()
    captured["weights"].requires_grad_()
    for number, source in enumerate(expressions.sources(seed, "s", 30)):
        both = Both(expressions.score_mod(source, captured), bottom_right=number % 3 == 0)
        plain, simplified = both.plain, both.simplified
        assert both(simplified.gain) > 0
        assert_same(both(simplified.gain) * both(simplified.score, "product"), both(plain.score, "score"), source)
        assert_same(both(simplified.score_gradient, "grad"), both(plain.score_gradient, "grad"), source)
        for gradient, read in zip(simplified.gradients, plain.read_gradients, strict=True):
            assert_same(both(gradient.value), both(read.value), source)
            q, kv = both.parameters["q"], both.parameters["kv"]
            # What a kernel takes the index to be, where it sums first
            place = {"diagonal": {"q": q - kv, "kv": kv * 0}, "key": {"q": q * 0}, "query": {"kv": kv * 0}}
            place["constant"] = place["key"] | place["query"]
            for index, plain_index in zip(gradient.indices, read.indices, strict=True):
                assert (both(index, **place.get(gradient.kind, {})) == both(plain_index)).all(), source
            kinds.add(gradient.kind)
    assert len(kinds) >= 5


@pytest.mark.parametrize("seed", range(2))
def test_random_masks_agree_with_their_ranges(seed):
    captured, solved = expressions.tensors(), 0
    for number, source in enumerate(expressions.sources(seed, "r", 70, depth=2)):
        mask_mod = expressions.mask_mod(source, captured)
        both = Both(mask_mod=mask_mod, bottom_right=number % 2 == 0)
        want = mask_mod(*(both.parameters[name].long() for name in ("b", "h", "q", "kv")))
        for axis, (first, last, rest) in both.simplified.masks.items():
            position = both.parameters[axis]
            got = (position >= both(first, -999)) & (position <= both(last, 999)) & both(rest, True)
            assert (got == want).all(), (source, axis)
            assert all(axis not in limit.axes for limit in (first, last) if limit)
            solved += bool(first or last)
    assert solved > 40


def test_random_integers_stay_in_their_ranges():
    """A bounds check is removed on this evidence."""
    captured, narrow = expressions.tensors(), 0
    for source in expressions.sources(0, "i", 80):
        both = Both(mask_mod=expressions.mask_mod(f"{source} == 12345", captured), bottom_right=True)
        number = both.plain.mask.args[0]
        assert isinstance(number, Node)
        low, high = Ranges({"b": (0, 1), "h": (0, 1), "q": (-40, 49), "kv": (0, 129)})[number]
        assert low <= int(both(number).min()) and int(both(number).max()) <= high, source
        narrow += high - low < 2**20
    assert narrow > 15


def half(backend, *shape, **options):
    """The float32 kernels regroup nothing."""
    return backend.qkv(*shape, **options, dtype=None if backend.name == "TORCH" else torch.float16)


@pytest.mark.parametrize("seed", range(4))
def test_random_mods_in_the_kernels(backend, seed):
    captured = expressions.tensors(backend.device)
    learnable = [captured["weights"].requires_grad_()]
    for score, mask in zip(expressions.sources(seed, "s", 2, 2), expressions.sources(seed, "r", 2, 1), strict=True):
        score_mod = expressions.score_mod(f"{score} + weights[0, q - kv] * 0.5 + s * 0.25", captured)
        keywords = {"mask_mod": expressions.mask_mod(mask, captured), "align": ("top_left", "bottom_right")[seed % 2]}
        check(half(backend, 1, 2, 257, 140), score_mod, learnable=learnable, **keywords)


@pytest.mark.parametrize("low", [-1e9, -1e30, torch.finfo(torch.float32).min])
def test_a_very_low_bias_is_not_folded(backend, low):
    bias = backend.tensor(torch.zeros(200).index_fill(0, torch.arange(150), low))
    check(half(backend, 1, 1, 200), lambda s, b, h, q, kv: s * 0.5 + bias[kv])


def test_a_steep_slope_does_not_overflow_in_far_tiles(backend):
    slope = backend.tensor([3.3e7, 0.7])
    check(half(backend, 1, 2, 400), flexattn.mods.alibi(slope), mask_mod=causal)


def test_far_positions_in_half_precision(backend):
    """Every distance is formed exactly, so the last queries of a long sequence are as accurate as the first."""
    qkv, mod = half(backend, 1, 1, 128, 131072), flexattn.mods.alibi(backend.tensor([0.7]))
    check(qkv, mod, mask_mod=flexattn.masks.sliding_window(200), align="bottom_right")


@pytest.mark.parametrize("shape", [(2, 256, 256), (2, 256, 259), (2, 200, 232), (1, 256, 256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_tile_reads(backend, shape, dtype):
    """Aligned or not, and with a tensor that ends early: what lies beyond it is hidden."""
    store = backend.tensor(torch.randn(1 + shape[0] * shape[1] * shape[2]), dtype)
    bias = (store[:-1] if shape[0] == 2 else store[1:]).view(shape)
    mask_mod = lambda b, h, q, kv: (q < shape[1]) & (kv < shape[2])
    check(half(backend, 2, shape[0], 256), lambda s, b, h, q, kv: s + bias[h, q, kv], mask_mod=mask_mod)


@pytest.mark.parametrize("short", [(1, 0, 0), (0, 1, 0), (0, 0, 8)], ids=str)
def test_a_check_stays_where_a_tensor_is_too_short(backend, short):
    """The tensor is a corner of a larger one, whose other elements would show."""
    store = backend.tensor(torch.full((2, 256, 256), torch.nan))
    bias = store[: 2 - short[0], : 256 - short[1], : 256 - short[2]].normal_().requires_grad_()
    qkv, score_mod = half(backend, 1, 2, 256), lambda s, b, h, q, kv: s + bias[h, q, kv]
    with pytest.raises(IndexError):
        flexattn.flex_attention(*qkv, score_mod)
    inside = lambda b, h, q, kv: (h < bias.shape[0]) & (q < bias.shape[1]) & (kv < bias.shape[2])
    check(qkv, score_mod, mask_mod=inside, learnable=[bias])


TABLE, PAIRS = torch.zeros(2, 512, requires_grad=True), torch.zeros(2, 2, 256, 256, requires_grad=True)


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        (
            {"score_mod": flexattn.mods.alibi(torch.ones(2))},
            ["distances become", "scale and log2(e)", "outside the loop"],
        ),
        ({"score_mod": flexattn.mods.soft_cap(30.0)}, ["gathered by row", "scale and log2(e)"]),
        ({"score_mod": lambda s, b, h, q, kv: s + TABLE[h, q] + TABLE[h, kv] - TABLE[b, q]}, ["gathered by row"]),
        ({"score_mod": lambda s, b, h, q, kv: s + (kv + 1).log().sin()}, ["once for each key, into a table"]),
        ({"score_mod": lambda s, b, h, q, kv: torch.where(kv >= 0, s * 3, s)}, ["known outcome"]),
        ({"score_mod": lambda s, b, h, q, kv: s + TABLE[h, (q ^ kv) & 63]}, ["2 of 2 in masked", "pair by pair"]),
        ({"score_mod": lambda s, b, h, q, kv: s + PAIRS[b, h, q, kv]}, ["wide loads", "4 in the others", "each pair"]),
        ({"score_mod": lambda s, b, h, q, kv: s + PAIRS[..., 1:][b, h, q, kv]}, ["narrow loads", "3 in the others"]),
        ({"score_mod": flexattn.mods.bucketed_bias(TABLE.T[:32])}, ["for each diagonal", "along each diagonal"]),
        ({"mask_mod": flexattn.masks.sliding_window(9)}, ["\nthe mask is a range of keys"]),
        ({"mask_mod": lambda b, h, q, kv: (q >= kv) & (kv % 2 == 0)}, ["part of the mask is a range"]),
    ],
)
def test_explain_tells_what_was_done(keywords, said):
    qkv = on("cpu", torch.float16).qkv(2, 2, 256)
    text, plain = (str(flexattn.explain(*qkv, **given)) for given in (keywords, {"score_mod": lambda s, *_: s.sin()}))
    assert all(part in text and part not in plain for part in said), text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_full_precision_is_not_regrouped(dtype):
    report = flexattn.explain(*on("cpu", dtype).qkv(), lambda s, b, h, q, kv: s / 30 * 2 + (kv - q) * 0.1)
    assert not [note for note in report.simplifications if "gathered" in note or "log2" in note or "distances" in note]


@pytest.mark.parametrize(("sides", "tables"), [([128], 0), ([30], 3), ([128, 30], 4)])
def test_a_windows_end_gets_no_table_beside_its_start(sides, tables):
    """Where division is costly, each dimension has one for the start and one for the key's place. The key's column is
    a single division, which is cheap until a second side makes the divisor an argument."""
    *_, last = (Both(mask_mod=flexattn.masks.neighbourhood((side, side), 13)) for side in sides)
    assert len(last.simplified.tables) == tables


def in_a_box(b, h, q, kv):
    """With limits of each kind, some far outside the coordinates' ranges, and some that cross."""
    row, column, band = kv // 11 % 13 - 4, (kv * 7 + 3) // 5 % 15, kv // 3 % 7 + h * 0
    rows = (row >= q // 9 % 30 - 15) & (row > q % 3 - 5) & (row < (q % 5 - 1) * 2**28)
    return rows & (column <= q % 19 - 2) & (q // 17 % 4 < band) & (band <= q % 9) & (q != kv)


BOXES = {
    "every kind of limit": in_a_box,
    "a video in tiles": masks.neighbourhood((5, 6, 10), (3, 4, 5), (2, 3, 4)),
    "a video": masks.neighbourhood((5, 6, 10), (2, 3, 6)),
}


@pytest.mark.parametrize("box", BOXES)
def test_limits_on_several_coordinates_are_tested_in_one_word(backend, box):
    qkv = backend.qkv(1, 1, 300)
    assert any("one word" in note for note in flexattn.explain(*qkv, mask_mod=BOXES[box]).simplifications)
    check(qkv, mask_mod=BOXES[box])


def test_only_the_portable_kernels_pack_coordinates_that_are_shifts(backend):
    qkv, mask_mod = backend.qkv(1, 1, 256), masks.neighbourhood((16, 16), 5)
    notes = flexattn.explain(*qkv, mask_mod=mask_mod).simplifications
    assert any("one word" in note for note in notes) == (backend.name == "TRITON")
    check(qkv, mask_mod=mask_mod)


@pytest.mark.parametrize("bottom_right", [False, True])
@pytest.mark.parametrize("box", BOXES)
def test_the_word_hides_the_same_pairs(box, bottom_right):
    both = Both(mask_mod=BOXES[box], bottom_right=bottom_right, shape=(1, 1, 700, 400))
    want = both(both.plain.mask)
    assert 0 < want.sum() < want.numel()
    for axis in ("kv", "q"):
        assert torch.equal(both(both.simplified.masks[axis].rest), want)


@pytest.mark.parametrize("limit", [lambda x: x.clamp(2, 9), lambda x: (y := x.where(x <= 9, 9)).where(y >= 2, 2)])
def test_a_clamp_has_the_range_of_its_limits(limit):
    table = torch.zeros(10)
    read = Both(lambda s, b, h, q, kv: table[limit(q - kv)]).plain.score
    assert Ranges({"q": (0, 99), "kv": (0, 99)})[read.args[0]] == (2, 9)
