"""Checks a saved mask as it is loaded. The work is bounded by the file's size."""

import json
from collections.abc import Sequence
from typing import Any

import torch

from flexattn import torch_private
from flexattn.sparsity import offsets, states
from flexattn.tracing import program
from flexattn.tracing.validation import checked_program

FORMAT = 2

#: Of a length, and of a block's side
_LARGEST = 2**30

#: The description holds the program as a JSON string, with its quotes escaped, and its numbers.
_LONGEST_DESCRIPTION = 4 * program.LONGEST_TEXT


def check(kind: str, state: Any) -> None:
    """`kind` is the class's name."""
    try:
        tensors, description = state["tensors"], state["description"]
        _require(len(description) <= _LONGEST_DESCRIPTION, f"its description has {len(description)} characters")
        settings = json.loads(description)
        program.check_format(settings["format"], FORMAT, "BlockMask")
        _require(all(isinstance(tensor, torch.Tensor) for tensor in tensors), "it holds something that is no tensor")
        attributes = state.get("attributes", {})
        _require(type(attributes) is dict and all(type(name) is str for name in attributes), "it has odd attributes")
        count = settings["block_tensors"]
        _require(type(count) is int and 0 < count <= len(tensors), f"it has no {count!r} tensors of its own")
        _check_settings(settings)
        _check_mod(settings["mask_mod"], tensors[count:])
        (_check_dense if kind == "BlockMask" else _check_packed)(tensors[:count], settings)
    except KeyError as error:
        raise ValueError(f"cannot load this {kind}: it is damaged, and has no {error}") from error
    except (ValueError, TypeError, IndexError, RecursionError) as error:
        raise ValueError(f"cannot load this {kind}: {error}") from error


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(f"it is damaged: {fault}")


def _check_settings(settings: dict[str, Any]) -> None:
    for name, least in (("seq_lengths", 0), ("block_size", 1)):
        sizes = settings[name]
        fine = len(sizes) == 2 and all(type(size) is int and least <= size <= _LARGEST for size in sizes)
        _require(fine, f"{name} is {sizes!r}, but must be two ints from {least} to {_LARGEST}")
    _require(settings["align"] in (None, "top_left", "bottom_right"), f"align is {settings['align']!r}")
    _require([*map(type, settings["open"])] == [bool, bool], f"open is {settings['open']!r}")


def _check_mod(mod: dict[str, Any] | None, captures: Sequence[torch.Tensor]) -> None:
    if mod is None:
        return _require(not captures, "it has captures and no mask_mod")
    _require(checked_program(mod["program"]).mask is not None, "its program has no mask")
    _require(all(type(number) is int and program.fits_64_bits(number) for number in mod["ints"]), "an int is no int64")
    _require(all(type(number) is float for number in mod["floats"]), "a float is none")
    program.Mods(mod["program"], captures, mod["ints"], mod["floats"]).check_operands()


def _check_dense(tensors: Sequence[torch.Tensor], settings: dict[str, Any]) -> None:
    _require(type(settings["has_q_lists"]) is bool, "has_q_lists is no bool")
    *blocks, key_counts = tensors if "has_kv_block_sizes" in settings else (*tensors, None)
    rows, columns = map(states.count_blocks, settings["seq_lengths"], settings["block_size"])
    _require(len(blocks) in (1, 2, 4), f"it has {len(blocks)} tensors for its blocks")
    assert blocks[0] is not None
    if key_counts is not None:
        states.check_key_counts_shape(key_counts, columns, blocks[0].device)
    if len(blocks) > 1:
        return states.check_shapes((*blocks, None, None)[:4])
    shape = tuple(blocks[0].shape)
    _require(len(shape) == 4 and shape[2] >= rows and shape[3] >= columns, f"{shape} blocks do not cover its lengths")
    if blocks[0].dtype != torch.bool:
        _check_states(blocks[0])


def _check_packed(tensors: Sequence[torch.Tensor], settings: dict[str, Any]) -> None:
    _require(len(tensors) == 3, f"it has {len(tensors)} tensors for its blocks and offsets")
    blocks, own = tensors[0], offsets.Offsets(tensors[1], tensors[2])
    _require(blocks.ndim == 4 and blocks.shape[0] == blocks.shape[2] == 1, f"its states are {tuple(blocks.shape)}")
    offsets.check_shapes(own, blocks.device)
    _check_states(blocks)
    if all(map(_can_be_read, own[:2])):
        spans = offsets.read_spans(own, *settings["seq_lengths"])
        sides = (map(states.count_blocks, span.lengths, settings["block_size"]) for span in spans)
        _require(sum(rows * columns for rows, columns in sides) <= blocks.shape[3], "it has too few blocks")


def _check_states(blocks: torch.Tensor) -> None:
    _require(blocks.dtype == torch.uint8, f"its block states are {blocks.dtype}")
    if _can_be_read(own := states.stored(blocks)) and own.numel():
        _require((highest := int(own.max())) <= states.FULL, f"a block's state is {highest}, and not 0, 1 or 2")


def _can_be_read(tensor: Any) -> bool:
    if type(tensor) is not torch.Tensor or tensor.is_meta or torch_private.is_yet_to_be_read(tensor):
        return False
    _require(tensor.numel() <= tensor.untyped_storage().nbytes(), "a tensor has more elements than it stores")
    return True
