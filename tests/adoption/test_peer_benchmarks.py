"""The benchmarks of vision and science shapes, and beside FlashAttention-4, at small sizes."""

import dataclasses
import types

import pytest
import torch

import flexattn
from benchmarks import flash4, vision
from benchmarks.cases import make_cases

SHAPE = (3, 2, 16, 8)


@pytest.mark.parametrize("name", vision.TASKS)
def test_each_task_and_its_peer_match_float64(name):
    task = vision.TASKS[name]("cpu", SHAPE)
    if task.peer == vision.FLEX:  # which has no backward on a CPU
        task = task._replace(peer=vision.SDPA, dense=lambda pair: pair[None])
    ours, _ = vision.checked_steps(task, "cpu")
    assert [result.shape for result in ours()[4:]] == [table.shape for table in task.tables]


def test_a_peer_with_another_bias_is_not_timed():
    task = vision.windows("cpu", SHAPE)
    with pytest.raises(RuntimeError, match="SDPA is wrong"):
        vision.checked_steps(task._replace(dense=lambda table: task.dense(table).mT), "cpu")


def test_a_neighbourhood_in_tile_order():
    forward = vision.checked_forward(((4, 8, 8), (2, 4, 4), (2, 4, 4)), "cpu", heads=2, dim=16)
    assert forward()[0].shape == (1, 2, 256, 16)


def as_flash_4(function):
    """It takes None for no limit, and returns the lse too."""

    def call(*qkv, window_size, **options):
        return function(*qkv, window_size=[-1 if side is None else side for side in window_size], **options), None

    return call


@pytest.mark.parametrize("name", ["window-16k", "docs-32k", "softcap-8k"])
def test_flash_4_is_given_the_same_problem(name):
    names = ("flash_attn_func", "flash_attn_varlen_func")
    flash = types.SimpleNamespace(**{name: as_flash_4(getattr(flexattn, name)) for name in names})
    case = dataclasses.replace(make_cases("cpu")[name], shape=(1, 1, 1100, 16), dtype=torch.float32)
    if case.documents:
        ids = torch.arange(1100) >= 300
        case = dataclasses.replace(
            case, documents=(300, 800), mask_mod=lambda b, h, q, kv: (q >= kv) & (ids[q] == ids[kv])
        )
    assert len(flash4.make_actions(flash, case, "cpu", 1e-4)) == 4
    with pytest.raises(RuntimeError, match="FA4's out is wrong"):
        flash4.make_actions(flash, dataclasses.replace(case, window=None, documents=(), flash_options={}), "cpu", 1e-4)
