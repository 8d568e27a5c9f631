"""The program: both mods as one JSON text, which is all that operators, caches and saved files hold of them.

    {"format": 2, "score_dtype": "float32", "captures": [[dtype, dimensions], ...], "ints": 2, "floats": 0,
     "steps": [[function, [arguments], {keywords}, dtype of the result], ...], "score": "v3", "mask": null}

An argument is a JSON literal, a list of arguments, `{"dtype": name}`, `{"word": text}`, `{"slice": [start, stop,
step]}`, or a reference: `aN` is the mod's Nth parameter (score, b, h, q_idx, kv_idx), `vN` the result of step N, `iN`
and `fN` a lifted int and float, and `wN` a Python float that travels as the 0-d capture N.

The four indices are int64, and in format 1 int32. `"default_dtype"` is PyTorch's when the mods were traced; it is left
out where that was float32.
"""

import dataclasses
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flexattn.tracing import vocabulary

FORMAT = 2

#: The most characters of a program. That is about 70,000 steps.
LONGEST_TEXT = 4 << 20

#: A kernel unrolls vectors, so each element costs registers and compile time.
MAX_VECTOR = 256

#: Of a vector or a weight in a term that is computed ahead: see `terms`
MAX_TERM = 2**20

IGNORED_KEYWORDS = ("device", "layout", "memory_format", "non_blocking", "pin_memory", "requires_grad")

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
    index_dtype: torch.dtype
    default_dtype: torch.dtype
    captures: tuple[tuple[torch.dtype, int], ...]
    ints: int
    floats: int
    steps: tuple[Step, ...]
    score: Ref | None
    mask: Ref | None

    def steps_behind(self, roots: Sequence[Any]) -> list[int]:
        """The steps that `roots` are computed from, in order."""
        return steps_behind(self.steps, roots)


@dataclasses.dataclass(frozen=True)
class Mods:
    """A program with its operands."""

    program: str
    captures: Sequence[torch.Tensor]
    ints: Sequence[int]
    floats: Sequence[float]
    origins: Sequence[Any] = ()  # of the captures, as `Watch.origin` gives them; absent where each is its own
    constants: Sequence[int | None] = ()  # in a planner's: for each int, its value if that is compiled in
    # If they may have terms to compute ahead: each step that is too large for a kernel, and the error if it is in none
    refusals: Sequence[tuple[int, str]] | None = None

    def check_operands(self) -> None:
        program = parse(self.program)
        given = (tuple((capture.dtype, capture.ndim) for capture in self.captures), len(self.ints), len(self.floats))
        needed = (program.captures, program.ints, program.floats)
        if given != needed:
            raise ValueError(f"the mods were traced with (captures, ints, floats) of {needed}, but are given {given}")


def steps_behind(steps: Sequence[Step], roots: Sequence[Any], with_backwards: bool = False) -> list[int]:
    """`with_backwards` also takes in the steps of custom backwards."""
    needed = {ref.index for ref in references(roots) if ref.kind == "v"}
    for index, step in reversed(list(enumerate(steps))):
        if index in needed:
            args = (
                (step.args[0], step.args[2]) if step.function == CUSTOM_GRADIENT and not with_backwards else step.args
            )
            needed.update(ref.index for ref in references((*args, *step.kwargs.values())) if ref.kind == "v")
    return sorted(needed)


def references(arguments: Sequence[Any]) -> Iterator[Ref]:
    for argument in arguments:
        if isinstance(argument, Ref):
            yield argument
        elif isinstance(argument, tuple):
            yield from references(argument)


def check_format(found: object, newest: int, what: str) -> None:
    if type(found) is not int or found not in range(1, newest + 1):
        raise ValueError(f"this {what} has format {found!r}, and this flexattn reads up to {newest}: upgrade flexattn")


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Program:
    """`validation.checked_program` also checks that the steps make sense."""
    if len(text) > LONGEST_TEXT:
        raise ValueError(f"the mod program has {len(text)} characters, but may have at most {LONGEST_TEXT}")
    try:
        fields = json.loads(text)
        check_format(fields["format"], FORMAT, "mod program")
        return Program(
            score_dtype=_float_dtype(fields["score_dtype"]),
            index_dtype=torch.int32 if fields["format"] == 1 else torch.int64,
            default_dtype=_float_dtype(fields.get("default_dtype", "float32")),
            captures=tuple((vocabulary.DTYPES[dtype], _count(ndim)) for dtype, ndim in fields["captures"]),
            ints=_count(fields["ints"]),
            floats=_count(fields["floats"]),
            steps=tuple(_parse_step(*step) for step in fields["steps"]),
            score=_parse_argument(fields["score"]),
            mask=_parse_argument(fields["mask"]),
        )
    except (KeyError, TypeError, AttributeError, RecursionError, json.JSONDecodeError) as error:
        raise ValueError(f"the mod program is damaged: {error!r}") from error


def text_of(program: Program) -> str:
    names = vocabulary.DTYPE_NAMES
    fields = {
        "format": 1 if program.index_dtype == torch.int32 else FORMAT,
        "score_dtype": names[program.score_dtype],
        "captures": [[names[dtype], ndim] for dtype, ndim in program.captures],
        "ints": program.ints,
        "floats": program.floats,
        "steps": [
            [
                step.function,
                _as_json(step.args),
                {k: _as_json(v) for k, v in step.kwargs.items()},
                step.dtype and names[step.dtype],
            ]
            for step in program.steps
        ],
        "score": _as_json(program.score),
        "mask": _as_json(program.mask),
        "default_dtype": names[program.default_dtype],
    }
    return json.dumps(fields, separators=(",", ":"))


def _as_json(argument: Any) -> Any:
    match argument:
        case Ref(kind, index):
            return f"{kind}{index}"
        case tuple():
            return [*map(_as_json, argument)]
        case torch.dtype():
            return {"dtype": vocabulary.DTYPE_NAMES[argument]}
        case str():
            return {"word": argument}
        case slice():
            return {"slice": [argument.start, argument.stop, argument.step]}
    return argument


def fits_64_bits(number: int) -> bool:
    return -(2**63) <= number < 2**63


def _float_dtype(name: str) -> torch.dtype:
    if not vocabulary.DTYPES[name].is_floating_point:
        raise TypeError(f"{name} is no floating-point dtype")
    return vocabulary.DTYPES[name]


def _count(number: Any) -> int:
    if type(number) is not int or not 0 <= number <= LONGEST_TEXT:
        raise TypeError(f"{number!r} is no count")
    return number


def _parse_step(function: str, args: list[Any], kwargs: dict[str, Any], dtype: str | None) -> Step:
    if function not in vocabulary.FUNCTIONS and function not in (READ, PICK, COTANGENT, CUSTOM_GRADIENT):
        raise ValueError(f"the mod program calls {function!r}, which this flexattn does not know")
    keywords = {name: _parse_argument(value) for name, value in kwargs.items()}
    return Step(function, _parse_argument(args), keywords, vocabulary.DTYPES[dtype] if dtype else None)


def _parse_argument(argument: Any) -> Any:
    match argument:
        case None | bool() | float():
            return argument
        case int() if fits_64_bits(argument):
            return argument
        case list():
            return tuple(_parse_argument(item) for item in argument)
        case str() if argument[:1] in ("a", "v", "i", "f", "w") and argument[1:].isdecimal():
            return Ref(argument[0], int(argument[1:]))
        case {"dtype": name}:
            return vocabulary.DTYPES[name]
        case {"word": word} if word in vocabulary.WORDS:
            return word
        case {"slice": [*bounds]} if all(bound is None or type(bound) is int for bound in bounds):
            return slice(*_parse_argument(bounds))
    raise TypeError(f"unknown argument {argument!r}")
