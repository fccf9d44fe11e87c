"""Elementwise work that has not been launched yet."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeAlias

from epkit.sdk import DataType
from epkit_cuda._tracing.tensors import Sizes, Tensor


@dataclass(slots=True, eq=False)
class Expression:
    """A function of operands that broadcast to `shape`.

    Attributes:
        formula: C++, with `{0}` for the first operand and so on. Halves are computed as floats.
        nodes: The names of the nodes whose result this is.
    """

    formula: str
    operands: tuple[Elementwise, ...]
    dtype: DataType
    shape: Sizes
    nodes: tuple[str, ...] = ()
    complexity: int = field(init=False)

    def __post_init__(self) -> None:
        inner = (each.complexity if isinstance(each, Expression) else 1 for each in self.operands)
        self.complexity = 1 + sum(inner)


@dataclass(frozen=True, slots=True, eq=False)
class Table:
    """For `LOOK_UP`: an operand that gives each element's address instead of its value."""

    tensor: Tensor

    @property
    def dtype(self) -> DataType:
        return self.tensor.dtype

    @property
    def shape(self) -> Sizes:
        return self.tensor.shape


@dataclass(frozen=True, slots=True, eq=False)
class Coordinate:
    """Each element's index along the first axis of `shape`, whose other sizes are 1."""

    shape: Sizes
    dtype: DataType = DataType.INT32


Elementwise: TypeAlias = Tensor | Table | Coordinate | Expression

LOOK_UP = "widen({0}[{1}])"


def parts(*roots: Elementwise) -> Iterator[Elementwise]:
    """Everything in the expressions, once each, and each after its operands."""
    seen: set[Elementwise] = set()

    def visit(term: Elementwise) -> Iterator[Elementwise]:
        if term not in seen:
            seen.add(term)
            for operand in term.operands if isinstance(term, Expression) else ():
                yield from visit(operand)
            yield term

    for root in roots:
        yield from visit(root)
