"""The benchmarks of serving, of chosen keys and of derivatives, at small sizes."""

from functools import partial

import pytest
import torch

from benchmarks import chosen, derivatives, pairs, serving
from benchmarks.cases import Case
from benchmarks.wall_clock import llama
from flexattn import flex_attention, masks


@pytest.mark.parametrize(
    "make",
    [
        partial(serving.prefill, page=6, queries=5, length=20),
        partial(serving.step, sequences=1, length=20),
        partial(serving.float8, sequences=1, queries=2, length=20),
        partial(serving.mixed, steps=2, length=20),
        partial(serving.invariant_training, length=9),
        partial(derivatives.over_samples, case=Case((2, 1, 9, 16)), learns=True),
        partial(serving.invariant_paged, sequences=1, queries=2, length=20),
    ],
    ids=lambda make: make.func.__name__,
)
def test_only_a_pair_whose_results_agree_is_timed(make):
    pairs.check(pair := make("cpu"))
    with pytest.raises(RuntimeError, match="is wrong"):
        pairs.check(pair._replace(ours=lambda: [1.1 * result for result in pair.ours()]))


@pytest.mark.parametrize("implementation", ["flexattn", "sdpa"])
def test_generation_has_a_rate(implementation):
    batching = {"num_blocks": 8, "max_batch_tokens": 16}
    assert serving.tokens_a_second(llama("cpu", 1, 64).eval(), implementation, [[5, 6], [7]], 3, **batching) > 0


def test_the_lists_are_causal_and_full_and_their_pairs_are_counted():
    lists = chosen.causal_lists("cpu", 20, 3, 1)[0, 0]
    assert (lists <= torch.arange(20)[:, None]).all()
    assert [len(set(row) - {-1}) for row in lists.tolist()] == [1, 2, *[3] * 18]
    forward, backward = chosen.training("cpu", 2, 20, 512, 3)
    assert forward.flops == 4 * 512 * 2 * 57 and len(backward.action()) == 3
    assert chosen.wide_training("cpu", 3)[0].flops == 4 * 512 * 8 * 6
    assert chosen.latent_step("cpu", 2, 2, 64)[0].action().shape == (2, 2, 1, 512)


def test_only_right_derivatives_are_timed():
    case = Case((1, 2, 40, 16), masks.causal)
    assert [len(action()) for action in derivatives.checked_actions(case, "cpu")] == [1, 2, 3, 3]
    with pytest.raises(RuntimeError, match="penalised_step is wrong"):
        derivatives.check(derivatives.penalised_step, flex_attention, case, derivatives.inputs_of(case, "cpu"))
