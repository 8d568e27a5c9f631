"""`flexattn.masks`, `flexattn.mods`, and pictures of masks."""

import importlib.util
import itertools
import math

import pytest
import torch

from flexattn import and_masks, create_block_mask, create_mask, flex_attention, masks, mods
from flexattn.templates.torch import masks as torch_masks
from tests import expressions
from tests.judge import check, on
from tests.test_simplifier import half


@pytest.mark.parametrize(
    ("mask_mod", "rows"),
    [
        (masks.causal, "1000 1100 1110 1111"),
        (masks.sliding_window(1), "1000 1100 0110 0011"),
        (masks.sliding_window(0, 2), "1110 0111 0011 0001"),
        (masks.prefix_lm(2), "1100 1100 1110 1111"),
        (masks.prefix_lm(torch.tensor(2)), "1100 1100 1110 1111"),
        (masks.prefix_lm(torch.tensor([0, 3])), "1110 1110 1110 1111"),
        (masks.documents(torch.tensor([7, 2, 2, 7])), "1001 0110 0110 1001"),
        (masks.documents(torch.tensor([[0, 0, 0, 0], [0, 1, 1, 1]])), "1000 0111 0111 0111"),
        (masks.chunked(3), "1110 1110 1110 0001"),
        (masks.neighbourhood([4], 2), "1100 1100 0110 0011"),
    ],
)
def test_pairs_of_the_second_batch_entry(mask_mod, rows):
    assert create_mask(mask_mod, 2, 1, 4, 4, "cpu")[1, 0].tolist() == [[c == "1" for c in row] for row in rows.split()]


@pytest.mark.parametrize(("grid", "window"), [((5, 7), (3, 5)), ((4, 3, 6), (3, 1, 3))])
def test_a_neighbourhood_is_the_nearest_positions_along_each_dimension(grid, window):
    def near(point):
        sides = zip(grid, window, point, strict=True)
        return set(
            itertools.product(*(sorted(range(n), key=lambda x, at=at: abs(x - at))[:size] for n, size, at in sides))
        )

    points = list(itertools.product(*map(range, grid)))
    got = create_mask(masks.neighbourhood(grid, window), 1, 1, len(points), len(points), "cpu")
    assert got[0, 0].tolist() == [[other in near(point) for other in points] for point in points]


def test_tile_order():
    assert masks.tile_order((3, 3), 2).tolist() == [0, 1, 3, 4, 2, 5, 6, 7, 8]


@pytest.mark.parametrize(
    ("grid", "window", "tile"), [((8, 12), (3, 4), 4), ((5, 7), (3, 5), (2, 3)), ((3, 5, 7), (2, 3, 4), (2, 9, 3))]
)
def test_a_tiled_neighbourhood_is_the_plain_one_in_that_order(grid, window, tile):
    backend, order = on("cpu"), masks.tile_order(grid, tile)
    visible = create_mask(masks.neighbourhood(grid, window), 1, 1, len(order), len(order), "cpu")[0, 0]
    visible = visible[order][:, order]
    mask = backend.mask(masks.neighbourhood(grid, window, tile), len(order), BLOCK_SIZE=16)
    truth = {"block_mask": None, "mask_mod": lambda b, h, q, kv: visible[q, kv]}
    check(backend.qkv(1, 1, len(order)), block_mask=mask, truth=truth)


def test_analysis_decides_every_block_of_a_tiled_neighbourhood_that_is_not_partial(monkeypatch):
    evaluated, evaluate = [], torch_masks._pair_by_pair
    monkeypatch.setattr(torch_masks, "_pair_by_pair", lambda *args: evaluated.append(evaluate(*args)) or evaluated[-1])
    grid, window = (8, 24, 32), (4, 12, 16)
    mask = create_block_mask(masks.neighbourhood(grid, window, (2, 8, 8)), None, None, 6144, 6144, "cpu")
    assert len(torch.cat(evaluated)) == mask.kv_num_blocks.sum() > 0
    assert mask.sparsity() > create_block_mask(masks.neighbourhood(grid, window), 1, 1, 6144, 6144, "cpu").sparsity()


def test_alibi_slopes():
    assert mods.alibi_slopes(8).tolist() == [2.0**-n for n in range(1, 9)]
    assert mods.alibi_slopes(12).log2().tolist() == pytest.approx([*range(-1, -9, -1), -0.5, -1.5, -2.5, -3.5])


def added_at(score_mod, offsets):
    """To a score of 0 in head 1, for keys at these offsets from the query."""
    b, h, q, _ = expressions.positions(1, 2, 1, 1, shift=500)
    return score_mod(torch.zeros(()), b, h, q, q + torch.tensor(offsets))[..., 1, 0, :].flatten().tolist()


def test_what_the_biases_add():
    assert added_at(mods.alibi(torch.tensor([9, 0.5])), [-4, 0, 2]) == [-2, 0, -1]
    assert added_at(mods.relative_bias(torch.arange(10.0).view(2, 5)), [-9, -2, -1, 0, 2, 9]) == [5, 5, 6, 7, 9, 9]
    numbers, offsets = torch.arange(32.0)[:, None].expand(32, 2), [-400, -91, -90, -12, -11, -7, 0, 1, 12, 400]
    assert added_at(mods.bucketed_bias(numbers), offsets) == [15, 15, 14, 9, 8, 7, 0, 17, 25, 31]
    assert added_at(mods.bucketed_bias(numbers, bidirectional=False), [-400, -20, -15, 0, 5]) == [31, 17, 15, 0, 0]
    assert mods.soft_cap(2)(torch.tensor(3.0), *[None] * 4).item() == pytest.approx(2 * math.tanh(1.5))


def pairings(make):
    """`make` gives a tensor on the right device. Each is a mask, a score mod and what that learns."""
    slopes, table, buckets = make(mods.alibi_slopes(2)), make(torch.randn(2, 33)), make(torch.randn(16, 2))
    ids, prefix = make(torch.arange(360).view(2, 180) // 70), make(torch.tensor([20, 150]))
    return [
        (and_masks(masks.causal, masks.documents(ids)), mods.alibi(slopes), [slopes]),
        (masks.prefix_lm(prefix), mods.soft_cap(2.5), []),
        (masks.neighbourhood((3, 6, 10), (2, 3, 5)), mods.relative_bias(table), [table]),
        (and_masks(masks.chunked(100), masks.sliding_window(50, 5)), mods.bucketed_bias(buckets, 40), [buckets]),
    ]


def learned_if_float(backend):
    return lambda values: backend.tensor(values).requires_grad_(values.is_floating_point())


@pytest.mark.parametrize("number", range(4))
def test_attention(backend, number):
    mask_mod, score_mod, learnable = pairings(learned_if_float(backend))[number]
    check(half(backend, 2, 2, 180), score_mod, mask_mod=mask_mod, learnable=learnable)


@pytest.mark.parametrize("number", range(4))
def test_compiled(number):
    mask_mod, score_mod, learnable = pairings(learned_if_float(on("cpu")))[number]
    compiled = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    check(on("cpu").qkv(2, 2, 180), score_mod, mask_mod=mask_mod, learnable=learnable, attention=compiled)


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (masks.sliding_window, (-1,), "before and after are -1 and 0"),
        (masks.prefix_lm, (torch.ones(2, 2),), "prefix_length has shape"),
        (masks.documents, (torch.ones(2, 2, 2),), "document_ids has shape"),
        (masks.chunked, (0,), "size is 0"),
        (masks.neighbourhood, ((4, 4), 5), "window is 5"),
        (masks.neighbourhood, ((4, 4), (3,)), "each dimension"),
        (masks.neighbourhood, ((4, 4), 3, (2,)), "tile is"),
        (masks.tile_order, ((4, 4), 0), "tile is 0"),
        (mods.alibi_slopes, (0,), "heads is 0"),
        (mods.alibi, (torch.ones(2, 1),), "slopes has shape"),
        (mods.soft_cap, (0.0,), "limit is 0.0"),
        (mods.relative_bias, (torch.ones(2, 4),), "2R \\+ 1"),
        (mods.bucketed_bias, (torch.ones(32, 2), 8), "max_distance, which is 8"),
    ],
)
def test_bad_arguments(make, arguments, message):
    with pytest.raises(ValueError, match=message):
        make(*arguments)


@pytest.fixture
def pyplot():
    module = pytest.importorskip("matplotlib.pyplot")
    yield module
    module.close("all")


def test_plot(pyplot):
    mask = create_block_mask(lambda b, h, q, kv: q + 128 * h >= kv, None, 2, 256, 300, "cpu")
    ax = mask.plot(b=3, h=1)
    assert ax.images[0].get_array().tolist() == [[2, 1, 0], [2, 2, 1]]
    assert (ax.get_xlim(), ax.get_ylim()) == ((0, 300), (256, 0))
    assert mask.plot(ax=ax) is ax and len(pyplot.get_fignums()) == 1


def test_a_large_mask_is_drawn_in_fewer_cells(pyplot):
    cells = create_block_mask(masks.causal, 1, 1, 1024 * 16, 1024 * 16, "cpu", 16).plot().images[0].get_array()
    assert cells.shape == (512, 512) and cells[1, :3].tolist() == [2, 1, 0]


def test_a_notebook_gets_a_picture(pyplot):
    assert create_block_mask(masks.causal, 1, 1, 512, 512, "cpu")._repr_png_().startswith(b"\x89PNG")
    assert not pyplot.get_fignums()


def test_without_matplotlib(monkeypatch):
    mask = create_block_mask(masks.causal, 1, 1, 512, 512, "cpu")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert mask._repr_png_() is None
    with pytest.raises(ModuleNotFoundError, match=r"flexattn\[plot\]"):
        mask.plot()
