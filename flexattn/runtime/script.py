"""Writes down a planner's steps as one straight-line Python function: the plan.

A plan first reads its operands' sizes and tests its conditions, and returns None if one fails. Then it takes its steps.
Its text holds only ints and names that are made here: `n` for numbers, `t` for tensors and `c` for constants.
"""

import dataclasses
import itertools
import linecache
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from flexattn import torch_private
from flexattn.runtime import counters, launches
from flexattn.runtime.buffers import Buffer
from flexattn.runtime.launches import Launch
from flexattn.runtime.steps import Lists, Steps
from flexattn.runtime.symbols import Number
from flexattn.sparsity import work_lists

_NAME = re.compile(r"\b(?:[nt]\d+|operands)\b")
_WHOLE_TENSOR = re.compile(r"\b(t\d+)\b(?!\.data_ptr\(\))")
_ADDRESS = re.compile(r"\b(t\d+)\.data_ptr\(\)")

#: Of the buffers within one allocation, in bytes
_ALIGNMENT = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Plan:
    run: Callable[[tuple[Any, ...], int], Any]  # of the operands and the stream
    text: str


class _Line(NamedTuple):
    text: str
    targets: tuple[str, ...] = ()  # if it has any, and none is used, it is left out


class _Shared(NamedTuple):
    """Steps that are taken only if no earlier call has kept their results."""

    arguments: str  # of `work_lists.find`
    steps: list[Any]
    targets: tuple[str, ...]


class Script(Steps):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.launches: list[Launch] = []
        self._head: list[_Line] = []  # numbers and conditions
        self._body: list[_Line | Launch | _Shared] = []
        self._constants: dict[str, Any] = {"find": work_lists.find, "keep": work_lists.keep}
        self._numbers: dict[str, Number] = {}  # by their Python
        self._spellings: dict[str, str] = {}  # of the numbers that have been found equal to another
        self._bytes: dict[str, Any] = {}  # of each new buffer
        self._conditions: set[str] = set()
        self._operands: dict[int, tuple[Any, str]] = {}  # by id: each described record, and its name
        self._serials = itertools.count()
        self._is_finished = False

    def describe(self, operand: Any, name: str = "operands") -> Any:
        """Nested tuples and lists of tensors, numbers and None, as the planner is to see them."""
        if not isinstance(operand, (torch.Tensor, tuple, list)):  # to read one of these from None raises
            self.assume(operand is None, f"{name} is None")
        if isinstance(operand, torch.Tensor):
            return self._describe_tensor(operand, name)
        if isinstance(operand, (tuple, list)):
            names = self._unpack(name, len(operand), is_condition=True)
            items = [self.describe(item, own) for item, own in zip(operand, names, strict=True)]
            if not hasattr(operand, "_fields"):
                return tuple(items)
            whole = type(operand)(*items)
            self._operands[id(whole)] = (whole, name)
            return whole
        return None if operand is None else Number(self, name, operand)

    def _describe_tensor(self, tensor: torch.Tensor, name: str) -> Buffer:
        self.assume(True, f"{name}.dtype is {{}} and {name}.get_device() == {{}}", tensor.dtype, tensor.get_device())
        names = self._unpack(f"{name}.shape", tensor.ndim, is_condition=True)
        names += self._unpack(f"{name}.stride()", tensor.ndim, is_condition=False)
        numbers = tuple(map(Number, itertools.repeat(self), names, (*tensor.shape, *tensor.stride())))
        address: Any = self.number(tensor.data_ptr(), f"{name}.data_ptr()")
        layout = (numbers[: tensor.ndim], numbers[tensor.ndim :], address & 15)
        has_no_gaps = self.number(tensor.is_contiguous(), f"{name}.is_contiguous()")
        return Buffer(self, name, address.name, tensor.dtype, tensor.device, *layout, has_no_gaps, address)

    def _unpack(self, source: str, count: int, is_condition: bool) -> tuple[str, ...]:
        """Another count raises, which the plan takes for a failed condition."""
        names = tuple(self._fresh("n") for _ in range(count))
        if names or is_condition:
            self._head.append(_Line(f"[{', '.join(names)}] = {source}", () if is_condition else names))
        return names

    def number(self, example: Any, template: str, *operands: Any) -> Number:
        text = self.spell_all(template, *operands)
        if type(example) is int and not _NAME.search(text):
            return Number(self, repr(example), example)
        if text not in self._numbers:
            self._numbers[text] = number = Number(self, self._fresh("n"), example)
            self._head.append(_Line(f"{number.name} = {text}", (number.name,)))
        return self._numbers[text]

    def assume(self, outcome: bool, template: str, *operands: Any) -> bool:
        if (text := self.spell_all(template, *operands)) not in self._conditions and _NAME.search(text):
            self._conditions.add(text)
            self._head.append(_Line(f"if not ({text}): return" if outcome else f"if {text}: return"))
        return outcome

    def equate(self, number: Number, other: Any) -> None:
        """From here on two equal ints are spelled alike, so that the plan asks nothing twice."""
        kept, dropped = sorted((self.spell(number), self.spell(other)), key=lambda name: bool(_NAME.match(name)))
        if kept != dropped:
            self._spellings = {name: kept if now == dropped else now for name, now in self._spellings.items()}
            self._spellings[dropped] = kept

    def assign(self, template: str, *operands: Any) -> str:
        name = self._fresh("t")
        self._body.append(_Line(f"{name} = {self.spell_all(template, *operands)}", (name,)))
        return name

    def new(self, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None) -> Any:
        shape, strides = tuple(shape), _strides(shape, order)
        name = self.assign("{}({}, {}, {})", torch_private.allocator(self.device), shape, strides, dtype)
        self._bytes[name] = math.prod(shape) * dtype.itemsize
        in_order = order is None or list(order) == sorted(order)
        return Buffer(self, name, f"{name}.data_ptr()", dtype, self.device, shape, strides, 0, in_order)

    def counters(self, are_read: bool) -> Any:
        name = self.assign("{}({}, stream, {})", counters.of_stream, self.device, are_read)
        return Buffer(self, name, f"{name}.data_ptr()", torch.int32, self.device, (2,), (1,))

    def do(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._body.append(_Line(self.spell(function) + self.spell(arguments)))

    def made(self, shape: Sequence[int], dtype: torch.dtype, function: Callable[..., Any], *arguments: Any) -> Any:
        name = self.assign("{}{}.contiguous()", function, arguments)
        return Buffer(self, name, f"{name}.data_ptr()", dtype, self.device, tuple(shape), _strides(shape, None))

    def launch(self, kernel: Any, programs: int, arguments: list[Any], options: dict[str, int]) -> None:
        self.launches.append(launch := Launch(kernel, programs, arguments, options))
        self._body.append(launch)

    def shared(self, states: Any, follows_mod: bool, key: tuple[Any, ...], make: Callable[[], Lists]) -> Lists:
        outer, self._body = self._body, []
        lists: Any = make()
        numbers = ", ".join(map(self.spell, (*states.shape, *states.strides, *key)))
        arguments = f"{states.name}, {follows_mod}, (stream, ({states.address}, {numbers}))"
        outer.append(_Shared(arguments, self._body, tuple(buffer.name for buffer in lists)))
        self._body = outer
        return lists

    def spell(self, thing: Any) -> str:
        """Python for it, within the plan."""
        if self._is_finished:
            raise RuntimeError("a planner's stand-in for a number was used after planning; pass it as an argument")
        if isinstance(thing, (Number, Buffer)):
            return self._spellings.get(thing.name, thing.name)
        if thing is None or type(thing) in (int, bool):
            return repr(thing)
        if id(thing) in self._operands:
            return self._operands[id(thing)][1]
        if isinstance(thing, dict):
            return "{" + ", ".join(self.spell_all("{}: {}", *entry) for entry in thing.items()) + "}"
        if isinstance(thing, (tuple, list)) and _varies(thing):
            items = "".join(f"{self.spell(item)}, " for item in thing)
            kind = self.spell(type(thing)) if hasattr(thing, "_fields") else ""
            return f"[{items}]" if isinstance(thing, list) else f"{kind}({items})"
        name = f"c{id(thing):x}"
        self._constants[name] = thing
        return name

    def spell_all(self, template: str, *operands: Any) -> str:
        return template.format(*map(self.spell, operands))

    def _fresh(self, letter: str) -> str:
        return f"{letter}{next(self._serials)}"

    def finish(self, results: Any) -> Plan:
        """The launches must have been compiled, where they are to be direct."""
        last = f"return {self.spell(results)}"
        body, used = _written(self._with_one_scratch(self._lines(self._body), last), {*_NAME.findall(last)})
        head = list(_needed(self._head, used))[::-1]
        lines = ["try:", *_indented(head), "except (ValueError, TypeError, AttributeError):", "    return", *body, last]
        text = "\n".join(["def plan(operands, stream):", *_indented(lines), ""])
        self._is_finished = True
        # So that a traceback shows the plan's lines
        place = f"<flexattn plan {hash(text):x}>"
        linecache.cache[place] = (len(text), None, text.splitlines(keepends=True), place)
        exec(compile(text, place, "exec"), self._constants)
        return Plan(self._constants.pop("plan"), text)

    def _lines(self, steps: list[Any]) -> list[_Line]:
        lines = []
        for step in steps:
            if isinstance(step, _Shared):
                step = self._shared_line(step)
            lines.append(_Line(launches.spell(step, self)) if isinstance(step, Launch) else step)
        return lines

    def _shared_line(self, step: _Shared) -> _Line:
        making, names = _written(self._lines(step.steps), {*step.targets})[0], f"({', '.join(step.targets)},)"
        making.append(f"keep({step.arguments}, {names})")
        lines = [f"if lists := find({step.arguments}):", f"    {names} = lists", "else:", *_indented(making)]
        return _Line("\n".join(lines), step.targets)

    def _with_one_scratch(self, lines: list[_Line], last: str) -> list[_Line]:
        """The new buffers of which nothing but the address is used become parts of one allocation."""
        new = [line for line in lines if len(line.targets) == 1 and line.targets[0] in self._bytes]
        uses = "\n".join([last, *(line.text for line in lines if line not in new)])
        only_addressed = {*_ADDRESS.findall(uses)} - {*_WHOLE_TENSOR.findall(uses)}
        parts = [line.targets[0] for line in new if line.targets[0] in only_addressed]
        if len(parts) < 2:
            return lines
        scratch, addresses, size = self._fresh("t"), {}, 0
        for name in parts:
            addresses[name] = f"{scratch}.data_ptr() + {self.spell(size)}"
            size += (self._bytes[name] + (_ALIGNMENT - 1)) & -_ALIGNMENT
        allocation = self.spell_all("{}(({},), (1,), {})", torch_private.allocator(self.device), size, torch.uint8)
        moved = [
            line._replace(text=_ADDRESS.sub(lambda use: addresses.get(use[1], use[0]), line.text)) for line in lines
        ]
        return [_Line(f"{scratch} = {allocation}", (scratch,)), *moved]


def _written(steps: list[_Line], later: set[str]) -> tuple[list[str], set[str]]:
    """The lines, which let go of each tensor after its last use, and the names that they or `later` lines use."""
    lines: list[str] = []
    used, own = set(later), {name for step in steps for name in step.targets}
    for step in reversed(steps):
        if not step.targets or used.intersection(step.targets):
            names = {*_NAME.findall(step.text)}
            spent = [f"del {name}" for name in sorted(names & own - used)] if lines else []
            lines, used = [*step.text.splitlines(), *spent, *lines], used | names
    return lines, used


def _varies(thing: Any) -> bool:
    """A tuple that does not is one constant. A plain one is always written out, as it may be a call's arguments."""
    return (
        type(thing) in (tuple, list)
        or isinstance(thing, (Number, Buffer, dict))
        or (isinstance(thing, tuple) and any(map(_varies, thing)))
    )


def _needed(lines: list[_Line], used: set[str]) -> Iterator[str]:
    """From the last line to the first."""
    for line in reversed(lines):
        if not line.targets or used.intersection(line.targets):
            used.update(_NAME.findall(line.text))
            yield line.text


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def _strides(shape: Sequence[int], order: Sequence[int] | None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dimension in reversed(order or range(len(shape))):
        strides[dimension], step = step, step * shape[dimension]
    return tuple(strides)
