"""Sizes that differ from run to run, which lowerings use as if they were ints.

A `Symbol` has the value that it has in the run being traced. Arithmetic on it is written on a
`Tape`, and gives another symbol. Whatever else is asked of it gets a plain answer, and that answer
is written on the tape as a condition: the result of a comparison, or the value itself for `range`,
`hash`, `float` and numpy. A later run replays the tape with its own sizes. If every condition
holds, tracing would take the same path again, so the same launches serve with the new numbers.

So no use of a size is wrong, but one that takes its value makes the trace serve that value alone.
Use `Tensor.between` in the place of a `range`, and `larger` or `smaller` where `max` or `min` only
computes an argument.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np

_Operation: TypeAlias = Callable[[Any, Any], Any]

MARK = "≈"
"""Precedes a symbol's value in text, which no condition can follow. Such text is not C++."""

_COMPARISONS = {operator.eq, operator.lt, operator.le, operator.gt, operator.ge}
_NEUTRAL: dict[_Operation, int] = {
    operator.add: 0,
    operator.sub: 0,
    operator.mul: 1,
    operator.floordiv: 1,
}

_Step: TypeAlias = tuple[_Operation, int, int, int, bool]
"""The slots of two operands and a result, and whether that result must be the traced one."""


class Tape:
    """The arithmetic and the conditions of one trace. Each number has a slot, variables first.

    Attributes:
        traced: The number in each slot, in the run that was traced.
    """

    def __init__(self, variables: Sequence[int] = ()) -> None:
        self.traced = list(variables)
        self.variables = [cast(int, Symbol(self, slot)) for slot in range(len(variables))]
        self._steps: list[_Step] = []
        self._constants: dict[int, int] = {}
        self._results: dict[tuple[_Operation, int, int], Symbol | bool] = {}

    def replay(self, variables: Sequence[int]) -> list[int] | None:
        """The number in each slot for other variables, or `None` if a condition does not hold."""
        numbers = self.traced.copy()
        numbers[: len(variables)] = variables
        try:
            for operation, left, right, result, is_condition in self._steps:
                number = operation(numbers[left], numbers[right])
                if is_condition and number != numbers[result]:
                    return None
                numbers[result] = number
        except (ZeroDivisionError, ValueError):  # Tracing would raise it too.
            return None
        return numbers

    def slot(self, size: int | Symbol) -> int:
        size = simplest(size)
        if isinstance(size, Symbol):
            assert size.tape is self, "a symbol has been kept from another trace"
            return size.slot
        if size not in self._constants:
            self._constants[size] = len(self.traced)
            self.traced.append(size)
        return self._constants[size]

    def record(self, operation: _Operation, left: int | Symbol, right: int | Symbol) -> Any:
        """Each step is written once, so a model's layers share theirs."""
        key = (operation, self.slot(left), self.slot(right))
        if key not in self._results:
            number, slot = operation(self.traced[key[1]], self.traced[key[2]]), len(self.traced)
            is_condition = operation in _COMPARISONS
            self.traced.append(number)
            self._steps.append((*key, slot, is_condition))
            self._results[key] = number if is_condition else Symbol(self, slot)
        return self._results[key]


def _apply(operation: _Operation, left: Any, right: Any) -> Any:
    left, right = simplest(left), simplest(right)
    if not (is_symbol(left) or is_symbol(right)):
        return operation(left, right)
    if operation in (operator.add, operator.mul) and not is_symbol(left):
        left, right = right, left
    if not is_symbol(right):
        if right == _NEUTRAL.get(operation):
            return left
        if right == 0 and operation is operator.mul:
            return 0
    if left is right and operation in (*_COMPARISONS, operator.sub):
        return operation(0, 0)
    result = (left if is_symbol(left) else right).tape.record(operation, left, right)
    if operation is operator.eq and result:
        # From now on one stands for both: the constant, or else the earlier symbol.
        kept, replaced = sorted((left, right), key=lambda x: x.slot if is_symbol(x) else -1)
        replaced.equal = kept
    return result


def _method(operation: _Operation, *, reflected: bool = False) -> Callable[[Symbol, Any], Any]:
    def method(self: Symbol, other: Any) -> Any:
        if is_symbol(other) or isinstance(other, int | np.integer):
            size = other if is_symbol(other) else int(other)
            return _apply(operation, size, self) if reflected else _apply(operation, self, size)
        if isinstance(other, float | np.generic | np.ndarray):
            return operation(other, int(self)) if reflected else operation(int(self), other)
        return NotImplemented

    return method


def _methods(operation: _Operation) -> tuple[Callable[[Symbol, Any], Any], ...]:
    return _method(operation), _method(operation, reflected=True)


class Symbol:
    """It is no subclass of `int`, because `range` and numpy would then read it without a trace.

    Attributes:
        equal: What a condition has shown it to be equal to, if anything.
    """

    __slots__ = ("equal", "slot", "tape")
    __array_ufunc__ = None  # So that numpy leaves `array * symbol` to the methods below.

    def __init__(self, tape: Tape, slot: int) -> None:
        self.tape = tape
        self.slot = slot
        self.equal: int | Symbol | None = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Passes `isinstance(size, int)`, by which the shape rules tell a size that is known."""
        return int

    __add__, __radd__ = _methods(operator.add)
    __sub__, __rsub__ = _methods(operator.sub)
    __mul__, __rmul__ = _methods(operator.mul)
    __floordiv__, __rfloordiv__ = _methods(operator.floordiv)
    __mod__, __rmod__ = _methods(operator.mod)
    __lshift__, __rlshift__ = _methods(operator.lshift)
    __rshift__, __rrshift__ = _methods(operator.rshift)
    __and__, __rand__ = _methods(operator.and_)
    __eq__, __lt__, __le__, __gt__, __ge__ = (
        _method(each) for each in (operator.eq, operator.lt, operator.le, operator.gt, operator.ge)
    )

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return larger(cast(int, self), -self)

    def bit_length(self) -> Any:
        return _apply(_bit_length, self, 0)

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        """The value, on the condition that it is the same in every run."""
        value = self.tape.traced[self.slot]
        _apply(operator.eq, self, value)
        return value

    def __hash__(self) -> int:
        return hash(int(self))

    def __truediv__(self, other: Any) -> Any:
        return int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / int(self)

    def __pow__(self, other: Any) -> Any:
        return int(self) ** other

    def __repr__(self) -> str:
        size = simplest(self)
        return f"{MARK}{example(size)}" if is_symbol(size) else repr(size)


def _bit_length(value: int, _: int) -> int:
    return value.bit_length()


def is_symbol(size: object) -> bool:
    return type(size) is Symbol


def simplest(size: Any) -> Any:
    """An int if the conditions so far fix the size. Else the earliest symbol that it equals."""
    while type(size) is Symbol and size.equal is not None:
        size = size.equal
    return size


def varies(sizes: Iterable[object]) -> bool:
    """Whether any of them may be different in a later run."""
    return any(is_symbol(simplest(size)) for size in sizes)


def example(size: Any) -> int:
    """The traced value, on no condition. It is only for a choice in which any answer is right."""
    return int(size.tape.traced[size.slot] if is_symbol(size) else size)


def larger(first: int, second: int) -> int:
    """Like `max`, which would make the trace depend on which of the two it is."""
    return first if first is second else cast(int, _apply(max, first, second))


def smaller(first: int, second: int) -> int:
    return first if first is second else cast(int, _apply(min, first, second))
