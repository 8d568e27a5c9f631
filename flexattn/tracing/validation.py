"""Checks a program that may come from a file, before any step of it runs with the numbers that it was given.

Each step must take a tensor and give at most `MAX_VECTOR` elements, so the work is bounded by the text's length.
"""

import functools
import math
from typing import Any

import torch

from flexattn import torch_private
from flexattn.tracing import result_types, vocabulary
from flexattn.tracing.program import (
    COTANGENT,
    CUSTOM_GRADIENT,
    IGNORED_KEYWORDS,
    MAX_TERM,
    MAX_VECTOR,
    PICK,
    READ,
    Program,
    Ref,
    Step,
    parse,
    references,
)
from flexattn.tracing.result_types import ResultType

#: Functions whose literal ints say how much they make
_SIZED = frozenset("new_zeros new_ones new_full expand chunk".split())


@functools.lru_cache(maxsize=1024)
def checked_program(text: str, is_term: bool = False) -> Program:
    """A term's steps may give `MAX_TERM` elements, and its score may be a vector."""
    program = parse(text)
    types = Types(program, MAX_TERM if is_term else MAX_VECTOR)
    try:
        for step in program.steps:
            types.results.append(types.of_step(step))
        if is_term:
            _require(isinstance(types.of(program.score), ResultType), "a term has no value")
        else:
            types.check_results()
    except (ValueError, TypeError, LookupError, RuntimeError, AttributeError, OverflowError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(f"the mod program is damaged at step {len(types.results)}: {reason}") from error
    return program


class Types:
    def __init__(self, program: Program, largest: int) -> None:
        self.program, self.largest = program, largest
        self.results: list[Any] = []  # a `ResultType` for each step, or a tuple of them
        self.parameters = [ResultType(dtype, ()) for dtype in (program.score_dtype, *[program.index_dtype] * 4)]

    def of(self, argument: Any) -> Any:
        """The argument, with a type in each tensor's place and 1 in each lifted number's."""
        if type(argument) is tuple:
            return tuple(map(self.of, argument))
        if not isinstance(argument, Ref):
            return argument
        program = self.program
        counts = {"a": 5, "v": len(self.results), "i": program.ints, "f": program.floats, "w": len(program.captures)}
        _require(argument.index < counts[argument.kind], f"there is no {argument.kind}{argument.index}")
        if argument.kind in "av":
            return (self.results if argument.kind == "v" else self.parameters)[argument.index]
        return 1 if argument.kind == "i" else 1.0

    def of_step(self, step: Step) -> Any:
        args = self.of(step.args)
        if step.function == READ:
            found = self._of_read(*step.args)
        elif step.function == PICK:
            _require(len(args) == 2 and _is_index(args[1]) and args[0].shape and not args[1].shape, "a wrong pick")
            found = ResultType(args[0].dtype, args[0].shape[1:])
        elif step.function in (COTANGENT, CUSTOM_GRADIENT):
            _require(len(args) == (1 if step.function == COTANGENT else 4), "a wrong custom gradient")
            found = args[0]
        else:
            found = self._of_call(step, args)
        _require(isinstance(found, ResultType) == (step.dtype is not None), "its results are miscounted")
        if step.dtype is None:
            return found
        _require(0 < math.prod(found.shape) <= self.largest, f"a result has shape {found.shape}")
        _require(found.dtype.is_floating_point == step.dtype.is_floating_point, f"its result is not {step.dtype}")
        return ResultType(step.dtype, found.shape)

    def _of_read(self, slot: int, entries: tuple[Any, ...]) -> ResultType:
        _require(type(slot) is int and 0 <= slot < len(self.program.captures), f"there is no capture {slot}")
        dtype, dimensions = self.program.captures[slot]
        _require(len(entries) == dimensions, f"capture {slot} has {dimensions} dimensions")
        spans = [len(range(entry.start, entry.stop, entry.step)) for entry in entries if isinstance(entry, slice)]
        indices = [entry for entry in entries if not isinstance(entry, slice)]
        _require(all(isinstance(ref, Ref) and _is_index(self.of(ref)) for ref in indices), "an index is no integer")
        shapes = [getattr(self.of(ref), "shape", ()) for ref in indices]
        return ResultType(dtype, (*(torch.broadcast_shapes(*shapes) if any(shapes) else ()), *spans))

    def _of_call(self, step: Step, args: tuple[Any, ...]) -> Any:
        name, given = vocabulary.short_name(step.function), (*step.args, *step.kwargs.values())
        _require(any(ref.kind in "av" for ref in references(given)), f"`{name}` is given no tensor")
        in_lists = [argument for argument in given if type(argument) is tuple or name not in vocabulary.LIFTING]
        _require(all(ref.kind in "av" for ref in references(in_lists)), f"`{name}` takes no run-time number there")
        _require(not {"out", *IGNORED_KEYWORDS} & {k for k, v in step.kwargs.items() if v is not None}, "a keyword")
        if step.function.startswith("operator.") and name != "getitem":  # Python would repeat a list
            _require(all(isinstance(arg, (ResultType, int, float)) for arg in args), f"`{name}` is given a list")
        if name in _SIZED:
            sizes = [max(1, abs(size)) for size in torch_private.pytree.tree_leaves(given) if type(size) is int]
            _require(math.prod(sizes) <= self.largest**2, f"`{name}` makes too much")
        kwargs = {key: self.of(argument) for key, argument in step.kwargs.items()}
        return result_types.infer(step.function, args, kwargs, lifts=name in vocabulary.LIFTING)[0]

    def check_results(self) -> None:
        program = self.program
        for result in (program.score, program.mask):
            _require(result is None or math.prod(self.of(result).shape) == 1, "a mod returns a vector")
        if program.mask is not None:
            _require(self.of(program.mask).dtype == torch.bool, "the mask is no bool")
            steps = [program.steps[index] for index in program.steps_behind([program.mask])]
            read = references([(*step.args, *step.kwargs.values()) for step in steps])
            _require(Ref("a", 0) not in read, "the mask reads the score")


def _is_index(found: Any) -> bool:
    return type(found) is int or (isinstance(found, ResultType) and found.dtype in (torch.int32, torch.int64))


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)
