"""What the benchmarks' figures rest on: the check of each contender, and the count of operations."""

import pytest
import torch

from benchmarks import compiled, harness, kernels
from benchmarks.cases import Case, causal
from flexattn import masks, mods

#: Longer than one band of the float64 truth, and no multiple of it
CASE = Case(
    (2, 4, 1100, 16),
    masks.prefix_lm(torch.tensor([0, 700])),
    mods.alibi(mods.alibi_slopes(4)),
    kv_heads=2,
    kv_len=900,
    value_dim=8,
    dtype=torch.float32,
    tokens_first=True,
    mask_reads_batch=True,
)


def test_only_a_right_contender_is_timed():
    inputs, attention = harness.inputs_of(CASE, "cpu"), kernels.make_attention("flexattn", CASE, "cpu")
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in inputs)
    truth = harness.truth_of_last_head(CASE, inputs)
    forward, backward = harness.checked_actions("flexattn", attention, inputs, truth, 1e-4)
    assert [forward().shape, *(gradient.shape for gradient in backward())] == [CASE.shapes[n] for n in (3, 0, 1, 2)]

    halves_dk = lambda q, k, v: attention(q, (k + k.detach()) / 2, v)
    with pytest.raises(RuntimeError, match="it's dk is wrong"):
        harness.checked_actions("it", halves_dk, inputs, truth)


def test_the_compiled_table_times_each_contender():
    times = compiled.measure(Case((1, 2, 40, 16), causal, dtype=torch.float32), "cpu", ("SDPA flash",), 1e-4)
    assert len(times) == 3 and min(times) > 0


def test_visible_pairs_are_counted_for_each_batch_entry():
    causal_pairs = 900 * 901 // 2 + 200 * 900
    assert harness.count_visible_pairs(CASE, "cpu") == 4 * (2 * causal_pairs + 700 * 699 // 2)
    assert harness.count_visible_pairs(Case((2, 3, 5, 16), kv_len=7), "cpu") == 2 * 3 * 5 * 7


@pytest.mark.parametrize(("value_dim", "forward", "backward"), [(192, 4 * 192, 10 * 192), (128, 640, 1664)])
def test_operations_of_a_pair(value_dim, forward, backward):
    rates = kernels.teraflops(Case((1, 1, 4, 192), causal, value_dim=value_dim), {"any": (1e-9, 2e-9)}, "cpu")
    assert rates["any"] == pytest.approx((10 * forward, 10 * backward / 2))
