"""What inference knows about a value while it walks a graph.

This is more than a `ValueType` can say. Two axes with the same name may differ in length, since
exporters reuse names freely, but one `Size` object is the same number wherever it appears.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from epkit_graph.ir.graph import Value
from epkit_graph.ir.types import Array, DataType, TensorType, ValueType, without_shapes

MAX_ENTRIES = 64
ENTRY_TYPES = frozenset({DataType.INT64, DataType.INT32, DataType.BOOL})


class Size:
    """The length of an axis, known only at run time. Compares by identity."""

    __slots__ = ("name",)

    def __init__(self, name: str | None = None) -> None:
        self.name = name


Dims: TypeAlias = tuple[int | Size, ...]

Entry: TypeAlias = int | Size | None
Entries: TypeAlias = tuple[Entry, ...]
"""The elements of a short integer vector or of a scalar, some of which may be unknown."""


class Fact:
    """The type of a value, its dimensions if the rank is known, and perhaps its elements.

    Attributes:
        kind: The type with no shapes in it.
        constant: The value itself, if it is a constant.
    """

    __slots__ = ("constant", "dims", "entries", "kind")

    def __init__(
        self,
        kind: ValueType | None,
        dims: Dims | None = None,
        entries: Entries | None = None,
        constant: Value | None = None,
    ) -> None:
        self.kind = kind
        self.dims = dims if isinstance(kind, TensorType) else None
        self.entries = entries
        self.constant = constant

    @staticmethod
    def of_type(value_type: ValueType | None) -> Fact:
        if not isinstance(value_type, TensorType) or value_type.shape is None:
            return Fact(without_shapes(value_type))
        dims = tuple([dim if isinstance(dim, int) else Size(dim) for dim in value_type.shape])
        return Fact(TENSOR_KINDS[value_type.dtype], dims)

    @staticmethod
    def of(value: Value) -> Fact:
        fact = Fact.of_type(value.type)
        if value.is_constant:
            fact.constant = value
            if fact.holds_entries and (array := value.constant) is not None:
                fact.entries = tuple(array.reshape(-1).tolist())
        return fact

    @property
    def dtype(self) -> DataType | None:
        return self.kind.dtype if isinstance(self.kind, TensorType) else None

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        if self.dims is None:
            return None
        sizes = tuple([dim for dim in self.dims if isinstance(dim, int)])
        return sizes if len(sizes) == len(self.dims) else None

    @property
    def holds_entries(self) -> bool:
        """Whether this is the sort of tensor in which shapes are computed."""
        if self.dims is None or len(self.dims) > 1 or self.dtype not in ENTRY_TYPES:
            return False
        return not self.dims or (isinstance(self.dims[0], int) and self.dims[0] <= MAX_ENTRIES)

    @property
    def type(self) -> ValueType | None:
        if self.dims is None or not isinstance(self.kind, TensorType):
            return self.kind
        shape = tuple([dim if isinstance(dim, int) else dim.name for dim in self.dims])
        return TensorType(self.kind.dtype, shape)


Inputs: TypeAlias = Sequence[Fact | None]
"""The facts about a node's inputs, with `None` for those that were left out."""

TENSOR_KINDS = {dtype: TensorType(dtype) for dtype in DataType}


def unknown_dims(rank: int) -> Dims:
    return tuple(Size() for _ in range(rank))


def fact_at(inputs: Inputs, index: int) -> Fact | None:
    return inputs[index] if index < len(inputs) else None


def dims_of(inputs: Inputs, index: int = 0) -> Dims | None:
    fact = fact_at(inputs, index)
    return fact.dims if fact else None


def contents_of(inputs: Inputs, index: int) -> Array | None:
    """The contents of an input, if it is a constant."""
    fact = fact_at(inputs, index)
    return fact.constant.constant if fact and fact.constant else None


def entries_of(fact: Fact | None) -> Entries | None:
    """The entries of a short integer vector or scalar, if at least their number is known."""
    if fact is None or fact.entries is not None:
        return fact.entries if fact else None
    shape = fact.static_shape if fact.holds_entries else None
    return None if shape is None else (None,) * math.prod(shape)


def vector_of(inputs: Inputs, index: int) -> Entries | None:
    """The entries of a short vector, if at least their number is known."""
    match dims_of(inputs, index):
        case [int(length)] if length <= MAX_ENTRIES and (fact := inputs[index]):
            return (None,) * length if fact.entries is None else fact.entries
    return None


def kinds_of(facts: Inputs) -> list[ValueType | None]:
    return [fact.kind if fact else None for fact in facts]


def both(first: Fact, second: Fact) -> Fact:
    """The combination of two facts about one value. Where they conflict, the first is kept."""
    if first.kind is None or (first.dims is None and first.kind == second.kind):
        return second
    if first.dims is None or second.dims is None or len(first.dims) != len(second.dims):
        return first
    pairs = zip(first.dims, second.dims, strict=True)
    dims = tuple(b if isinstance(a, Size) and isinstance(b, int) else a for a, b in pairs)
    return Fact(first.kind, dims, first.entries)


def either(first: Fact, second: Fact) -> Fact:
    """What is known of a value that is described by one of the two facts."""
    kind = first.kind or second.kind
    if first.dims is None or second.dims is None or len(first.dims) != len(second.dims):
        return Fact(kind)
    pairs = zip(first.dims, second.dims, strict=True)
    return Fact(kind, tuple(a if a == b else Size() for a, b in pairs))
