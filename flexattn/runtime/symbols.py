"""Numbers that a plan takes at run time.

A planner computes on them as on ints and floats. Each operation writes a line of the plan, and each comparison becomes
a condition under which the plan holds. So one plan serves every length for which the planner would decide alike.
"""

import operator
from collections.abc import Callable
from typing import Any, Protocol

import torch


class Notes(Protocol):
    """Where the lines go. A template has `{}` for each operand."""

    def number(self, example: Any, template: str, *operands: Any) -> "Number": ...

    def assume(self, outcome: bool, template: str, *operands: Any) -> bool: ...

    def equate(self, number: "Number", other: Any) -> None: ...


def _arithmetic(symbol: str, function: Callable[[Any, Any], Any], neutral: int | None = None) -> tuple[Any, Any]:
    def on_the_left(number: "Number", other: Any) -> Any:
        if type(other) is int and other == neutral:
            return number
        return number.notes.number(function(number.example, example_of(other)), f"{{}} {symbol} {{}}", number, other)

    def on_the_right(number: "Number", other: Any) -> Any:
        if type(other) is int and other == neutral and symbol in "+*":
            return number
        return number.notes.number(function(other, number.example), f"{{}} {symbol} {{}}", other, number)

    return on_the_left, on_the_right


def _comparison(symbol: str, function: Callable[[Any, Any], bool]) -> Any:
    def compare(number: "Number", other: Any) -> Any:
        if not isinstance(other, (int, float, Number)):
            return NotImplemented
        outcome = bool(function(number.example, example_of(other)))
        number.notes.assume(outcome, f"{{}} {symbol} {{}}", number, other)
        if symbol == ("==" if outcome else "!=") and type(number.example) is type(example_of(other)) is int:
            number.notes.equate(number, other)
        return outcome

    return compare


class Number:
    """It has no hash, so no cache can take it for its example. `int`, and printing it, hold the plan to that value."""

    def __init__(self, notes: Notes, name: str, example: Any) -> None:
        self.notes, self.name, self.example = notes, name, example

    __add__, __radd__ = _arithmetic("+", operator.add, 0)
    __sub__, __rsub__ = _arithmetic("-", operator.sub, 0)
    __mul__, __rmul__ = _arithmetic("*", operator.mul, 1)
    __truediv__, __rtruediv__ = _arithmetic("/", operator.truediv)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(">>", operator.rshift)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __xor__, __rxor__ = _arithmetic("^", operator.xor)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __hash__ = None  # type: ignore[assignment]

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return -1 - self

    def bit_length(self) -> "Number":
        return self.notes.number(self.example.bit_length(), "({}).bit_length()", self)

    def __bool__(self) -> bool:
        return self.notes.assume(bool(self.example), "{}", self)

    def __index__(self) -> int:
        self.__eq__(self.example)
        return operator.index(self.example)

    def __repr__(self) -> str:
        self.notes.assume(True, "{} == {}", self, self.example)
        return repr(self.example)


def example_of(number: Any) -> Any:
    return number.example if isinstance(number, Number) else number


def apply(function: Callable[[Any], Any], number: Any) -> Any:
    """For a pure function that is no arithmetic."""
    if isinstance(number, Number):
        return number.notes.number(function(number.example), "{}({})", function, number)
    return function(number)


def smaller(first: Any, second: Any) -> Any:
    """Unlike `min`, it is no condition of a plan, and no guard under `torch.compile`."""
    return _chosen(first, second, "<", min) if _any_number(first, second) else torch.sym_min(first, second)


def larger(first: Any, second: Any) -> Any:
    return _chosen(first, second, ">", max) if _any_number(first, second) else torch.sym_max(first, second)


def _any_number(first: Any, second: Any) -> bool:
    return isinstance(first, Number) or isinstance(second, Number)


def _chosen(first: Any, second: Any, symbol: str, function: Callable[[Any, Any], Any]) -> Number:
    notes = (first if isinstance(first, Number) else second).notes
    example = function(example_of(first), example_of(second))
    return notes.number(example, f"{{0}} if {{0}} {symbol} {{1}} else {{1}}", first, second)


def compares_freely(*numbers: Any) -> bool:
    """Under `torch.compile` a comparison of symbolic sizes is a guard, and to fail one costs a compilation."""
    return not any(isinstance(number, torch.SymInt) for number in numbers)
