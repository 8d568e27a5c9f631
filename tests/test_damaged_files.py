"""A damaged mask is refused as it is loaded, and a damaged program before any of it runs."""

import json

import pytest
import torch

from flexattn import BlockMask, VarlenBlockMask, create_block_mask, create_varlen_block_mask, masks
from flexattn.tracing import program
from tests.judge import causal, on


def state_of(mask):
    state = mask.__getstate__()
    return [tensor.clone() for tensor in state["tensors"]], json.loads(state["description"])


def load(kind, tensors, settings):
    object.__new__(kind).__setstate__({"tensors": tensors, "description": json.dumps(settings)})


def documents():
    return state_of(create_block_mask(masks.documents(torch.arange(200) // 50), None, None, 200, 200, "cpu"))


@pytest.mark.parametrize("key", documents()[1])
@pytest.mark.parametrize("value", ["absent", "text", -1, [0], {}])
def test_any_setting_that_is_missing_or_of_another_kind(key, value):
    tensors, settings = documents()
    load(BlockMask, tensors, settings)
    settings[key] = value
    with pytest.raises(ValueError, match="cannot load this BlockMask"):
        load(BlockMask, tensors, {name: item for name, item in settings.items() if item != "absent"})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors, settings: tensors[0].fill_(7), "state is 7"),
        (lambda tensors, settings: settings.update(block_size=[0, 128]), "block_size is"),
        (lambda tensors, settings: settings.update(seq_lengths=[200, 2**40]), "seq_lengths is"),
        (lambda tensors, settings: settings.update(seq_lengths=[200, 300]), "do not cover"),
        (lambda tensors, settings: tensors.pop(), "were traced with"),
        (lambda tensors, settings: tensors.append(None), "no tensor"),
        (lambda tensors, settings: tensors.insert(0, tensors.pop(0).float()), "states are torch.float32"),
        (
            lambda tensors, _: tensors.insert(0, tensors.pop(0)[..., :1, :1].expand(1, 1, 2**20, 2**20)),
            "than it stores",
        ),
        (lambda tensors, settings: settings["mask_mod"].update(ints=[2**70]), "no int64"),
        (lambda tensors, settings: settings["mask_mod"].update(program="[" * 10**5), "damaged"),
        (lambda tensors, settings: settings["mask_mod"].update(program=" " * program.LONGEST_TEXT + "1"), "at most"),
    ],
)
def test_damaged_masks(damage, message):
    tensors, settings = documents()
    damage(tensors, settings)
    with pytest.raises(ValueError, match=message):
        load(BlockMask, tensors, settings)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors[1].copy_(tensors[1].flip(0)), "never decrease"),
        (lambda tensors: tensors.insert(0, tensors.pop(0)[..., :2]), "too few blocks"),
        (lambda tensors: tensors[0].fill_(3), "state is 3"),
    ],
)
def test_damaged_packed_masks(damage, message):
    cu = torch.tensor([0, 200, 300])
    tensors, settings = state_of(create_varlen_block_mask(causal, cu, cu, 300, 300))
    damage(tensors)
    with pytest.raises(ValueError, match=message):
        load(VarlenBlockMask, tensors, settings)


DOUBLING = [["torch.stack", [["a3", "a3"]], {}, "int64"]]
DOUBLING += [["torch.cat", [[f"v{n}", f"v{n}"]], {}, "int64"] for n in range(60)]

STEPS = {
    "no tensor": [["operator.pow", [7, 10**10], {}, "int64"]],
    "lifted numbers alone": [["operator.pow", ["i0", "i0"], {}, "int64"]],
    "a repeated list": [["operator.mul", [["a3"], 10**12], {}, "int64"]],
    "a huge tensor": [["Tensor.new_ones", ["a3", [10**6, 10**6]], {}, "int64"]],
    "a lifted size": [["Tensor.new_ones", ["a3", ["i0"]], {}, "int64"]],
    "a huge number": [["operator.add", ["a3", 10**30], {}, "int64"]],
    "doubling": DOUBLING,
    "a step that is to come": [["operator.neg", ["v0"], {}, "int64"]],
    "a capture that is not there": [["read", [3, ["a3"]], {}, "int64"]],
    "a long slice": [["read", [0, [{"slice": [0, 10**12, 1]}]], {}, "int64"]],
    "a write": [["torch.neg", ["a3"], {"out": "a4"}, "int64"]],
    "another dtype": [["operator.neg", ["a3"], {}, "float32"]],
    "too few fields": [["operator.neg", ["a3"]]],
}


def program_with(steps):
    steps = [*steps, ["operator.ge", [f"v{len(steps) - 1}", "a4"], {}, "bool"]]
    operands = {"captures": [["int64", 1]], "ints": 1, "floats": 0}
    return json.dumps(
        {"format": 2, "score_dtype": "float32", **operands, "steps": steps, "score": None, "mask": f"v{len(steps) - 1}"}
    )


def run_operator(text):
    qkv = [tensor.detach() for tensor in on("cpu").qkv()]
    return torch.ops.flexattn.attention(*qkv, [], [torch.arange(200)], [10**10], [], text, 1.0, [128, 128], False, "")


@pytest.mark.parametrize("case", STEPS)
def test_damaged_programs(case):
    assert run_operator(program_with([["operator.neg", ["a3"], {}, "int64"]]))
    tensors, settings = documents()
    settings["mask_mod"] = {"program": program_with(STEPS[case]), "ints": [10**10], "floats": []}
    with pytest.raises(ValueError, match="cannot load this BlockMask: the mod program is damaged"):
        load(BlockMask, tensors, settings)
    with pytest.raises(ValueError, match="the mod program is damaged"):
        run_operator(settings["mask_mod"]["program"])
