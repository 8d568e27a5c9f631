"""The program: both mods as one JSON text, which is all that operators, caches and saved files hold of them.

    {"format": 1, "score_dtype": "float32", "captures": [[dtype, dimensions], ...], "ints": 2, "floats": 0,
     "steps": [[function, [arguments], {keywords}, dtype of the result], ...], "score": "v3", "mask": null}

An argument is a JSON literal, a list of arguments, `{"dtype": name}`, `{"word": text}`, `{"slice": [start, stop,
step]}`, or a reference: `aN` is the mod's Nth parameter (score, b, h, q_idx, kv_idx), `vN` the result of step N, `iN`
and `fN` a lifted int and float, and `wN` a Python float that travels as the 0-d capture N.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flexattn.tracing import vocabulary

FORMAT = 1

#: Steps that are not PyTorch functions.
READ = "read"  # (capture, one index or slice for each dimension)
PICK = "pick"  # (vector, index): an element chosen at run time
COTANGENT = "cotangent"  # (value): the gradient that a custom backward is given for the value
CUSTOM_GRADIENT = "custom_gradient"  # (value, its cotangent, inputs, their gradients): an `autograd.Function`


@dataclasses.dataclass(frozen=True)
class Ref:
    kind: str
    index: int


@dataclasses.dataclass(frozen=True)
class Step:
    function: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: torch.dtype | None  # None for a tuple of results


@dataclasses.dataclass(frozen=True)
class Program:
    score_dtype: torch.dtype
    captures: tuple[tuple[torch.dtype, int], ...]
    ints: int
    floats: int
    steps: tuple[Step, ...]
    score: Ref | None
    mask: Ref | None

    def steps_behind(self, roots: Sequence[Any]) -> list[int]:
        """The steps that `roots` are computed from, in order."""
        needed = {ref.index for ref in references(roots) if ref.kind == "v"}
        for index in reversed(range(len(self.steps))):
            if index in needed:
                step = self.steps[index]
                args = step.args
                if step.function == CUSTOM_GRADIENT:
                    args = (args[0], args[2])
                needed.update(ref.index for ref in references((*args, *step.kwargs.values())) if ref.kind == "v")
        return sorted(needed)


@dataclasses.dataclass(frozen=True)
class Mods:
    """A program with its operands."""

    program: str
    captures: Sequence[torch.Tensor]
    ints: Sequence[int]
    floats: Sequence[float]

    def check_operands(self) -> None:
        program = parse(self.program)
        given = (tuple((capture.dtype, capture.ndim) for capture in self.captures), len(self.ints), len(self.floats))
        needed = (program.captures, program.ints, program.floats)
        if given != needed:
            raise ValueError(f"the mods were traced with (captures, ints, floats) of {needed}, but are given {given}")


def references(arguments: Sequence[Any]) -> Iterator[Ref]:
    for argument in arguments:
        if isinstance(argument, Ref):
            yield argument
        elif isinstance(argument, tuple):
            yield from references(argument)


def check_format(found: object, newest: int, what: str) -> None:
    if found not in range(1, newest + 1):
        raise ValueError(f"this {what} has format {found!r}, and this flexattn reads up to {newest}: upgrade flexattn")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    fields = json.loads(text)
    check_format(fields.get("format"), FORMAT, "mod program")
    try:
        return Program(
            score_dtype=vocabulary.DTYPES[fields["score_dtype"]],
            captures=tuple((vocabulary.DTYPES[dtype], int(ndim)) for dtype, ndim in fields["captures"]),
            ints=int(fields["ints"]),
            floats=int(fields["floats"]),
            steps=tuple(_parse_step(*step) for step in fields["steps"]),
            score=_parse_argument(fields["score"]),
            mask=_parse_argument(fields["mask"]),
        )
    except (KeyError, TypeError) as error:
        raise ValueError(f"the mod program is damaged: {error!r}") from error


def _parse_step(function: str, args: list[Any], kwargs: dict[str, Any], dtype: str | None) -> Step:
    if function not in vocabulary.FUNCTIONS and function not in (READ, PICK, COTANGENT, CUSTOM_GRADIENT):
        raise ValueError(f"the mod program calls {function!r}, which this flexattn does not know")
    keywords = {name: _parse_argument(value) for name, value in kwargs.items()}
    return Step(function, _parse_argument(args), keywords, vocabulary.DTYPES[dtype] if dtype else None)


def _parse_argument(argument: Any) -> Any:
    match argument:
        case None | bool() | int() | float():
            return argument
        case list():
            return tuple(_parse_argument(item) for item in argument)
        case str() if argument[:1] in ("a", "v", "i", "f", "w") and argument[1:].isdecimal():
            return Ref(argument[0], int(argument[1:]))
        case {"dtype": name}:
            return vocabulary.DTYPES[name]
        case {"word": word} if word in vocabulary.WORDS:
            return word
        case {"slice": bounds}:
            return slice(*bounds)
    raise TypeError(f"unknown argument {argument!r}")
