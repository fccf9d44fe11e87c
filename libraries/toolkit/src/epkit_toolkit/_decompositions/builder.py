"""Writes a graph as arithmetic on `Tensor`s, and infers each one's type and shape as it goes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from epkit.sdk import Array, DataType, Graph, Node, TensorType, Value
from epkit_graph.infer.folding import from_entries
from epkit_graph.infer.inference import infer_outputs
from epkit_graph.infer.rules import infer_entries
from epkit_graph.ir.half_constants import HALVES
from epkit_graph.ops.dims import normalized_axes
from epkit_graph.ops.facts import Fact
from epkit_graph.ops.schemas import find_operator
from epkit_toolkit._decompositions.primitives import NEWEST_OPSET, OPSET

END = 2**63 - 1
"""As the end of a slice: all that there is."""

_MAX_POSITIONS = 2**28

Size: TypeAlias = "int | Tensor"
"""A number if it is known now, or else an int64 vector of one element. Both do arithmetic."""

Operand: TypeAlias = "Tensor | float | Sequence[Size] | None"
"""A number takes the type of the tensor beside it. A list of sizes becomes an int64 vector."""


class Declined(Exception):
    """The rule cannot express this node exactly."""


def require(condition: object) -> None:
    if not condition:
        raise Declined


def present(tensor: Tensor | None) -> Tensor:
    """An optional input that this use of the operator needs."""
    if tensor is None:
        raise Declined
    return tensor


def is_float(dtype: DataType) -> bool:
    return "FLOAT" in dtype.name or dtype is DataType.DOUBLE


def finite_range(dtype: DataType) -> tuple[float, float]:
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(dtype.numpy).max)  # type: ignore[no-untyped-call]
        return -largest, largest
    limits = ml_dtypes.iinfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return int(limits.min), int(limits.max)


def product(sizes: Sequence[Size]) -> Size:
    known = math.prod(size for size in sizes if isinstance(size, int))
    unknown = [size for size in sizes if isinstance(size, Tensor)]
    if not unknown:
        return known
    result = functools.reduce(Tensor.__mul__, unknown)
    return result if known == 1 else result * known


class Builder:
    """Collects the nodes that replace `node`."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._nodes: list[Node] = []
        self._count = 0

    def finish(self, results: Sequence[Tensor]) -> Graph:
        inputs = tuple(dict.fromkeys(v for v in self.node.reads() if not v.is_constant))
        outputs = tuple(result.value for result in results)
        opsets = MappingProxyType({"": OPSET})
        return Graph(self.node.name, inputs, outputs, tuple(self._nodes), opsets)

    def op(self, op_type: str, *operands: Operand, stem: str = "", **attributes: Any) -> Tensor:
        """Add a standard operator with one output. Raises `InvalidModel` for the wrong types.

        The node is named after `stem`, or else after the operator.
        """
        return present(self.add(op_type, operands, attributes, [True], stem)[0])

    def add(
        self,
        op_type: str,
        operands: Sequence[Operand],
        attributes: Mapping[str, Any],
        outputs: Sequence[object],
        stem: str = "",
    ) -> list[Tensor | None]:
        """Like `op`, with a result for each of `outputs` that is true."""
        operator = find_operator("", op_type, OPSET) or find_operator("", op_type, NEWEST_OPSET)
        assert operator is not None, op_type
        peers = [each.dtype for each in operands if isinstance(each, Tensor)] or [DataType.INT64]
        like = peers[-1] if op_type == "Where" else peers[0]
        tensors = [None if each is None else self.tensor(each, like) for each in operands]
        stated = {name: each for name, each in attributes.items() if each is not None}
        require(stated.keys() <= operator.attribute_kinds.keys())
        name = self._name(stem or op_type)
        draft = Node(
            name,
            op_type,
            "",
            operator.version,
            tuple(tensor.value if tensor else None for tensor in tensors),
            tuple(Value(f"{name}:{at}") if wanted else None for at, wanted in enumerate(outputs)),
            MappingProxyType({**operator.defaults, **stated}),
            origin=self.node.origin or self.node.name,
        )
        known = [tensor.fact if tensor else None for tensor in tensors]
        facts = infer_outputs(operator, draft, known)
        facts[0].entries = infer_entries(draft, known, facts[0])
        # Core writes a constant result through an Identity, so that of an Identity is not folded.
        if self.node.op != "Identity" and (constant := from_entries(name, facts[0])):
            return [Tensor(self, constant)]
        results = [
            Tensor(self, Value(value.name, fact.type), fact) if value else None
            for value, fact in zip(draft.outputs, facts, strict=True)
        ]
        written = tuple(result.value if result else None for result in results)
        self._nodes.append(replace(draft, outputs=written))
        return results

    def tensor(self, operand: Operand, dtype: DataType = DataType.INT64) -> Tensor:
        if isinstance(operand, Tensor):
            return operand
        if not isinstance(operand, Sequence):
            return self.constant(operand, dtype)
        if all(isinstance(size, int) for size in operand):
            return self.constant(operand)
        return self.concat([self.tensor([s] if isinstance(s, int) else s) for s in operand], 0)

    def constant(self, contents: Any, dtype: DataType = DataType.INT64) -> Tensor:
        with np.errstate(over="ignore"):
            array = np.asarray(contents).astype(dtype.numpy)
        return Tensor(self, Value.of(self._name("constant"), array))

    def deferred(self, compute: Callable[[], Array], tensor_type: TensorType) -> Tensor:
        """A large constant, which takes no memory until a provider reads it."""

        def contents() -> Array:
            array = compute()
            array.flags.writeable = False
            return array

        return Tensor(self, Value(self._name("constant"), tensor_type, contents))

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        return parts[0] if len(parts) == 1 else self.op("Concat", *parts, axis=axis)

    def full(self, sizes: Sequence[Size], fill: float, dtype: DataType) -> Tensor:
        return self.op("Expand", self.constant(fill, dtype), sizes)

    def positions(self, count: Size, stem: str = "") -> Tensor:
        """The int64 vector 0, 1, ..., `count` - 1."""
        if isinstance(count, Tensor):
            return self.op("Range", 0, count.reshape(), 1, stem=stem)
        require(0 <= count <= _MAX_POSITIONS)
        return self.deferred(lambda: np.arange(count), TensorType(DataType.INT64, (count,)))

    def max(self, a: Size, b: Size) -> Size:
        return max(a, b) if isinstance(a, int) and isinstance(b, int) else self.op("Max", a, b)

    def min(self, a: Size, b: Size) -> Size:
        return min(a, b) if isinstance(a, int) and isinstance(b, int) else self.op("Min", a, b)

    def number(self, size: Size, dtype: DataType) -> Tensor:
        """A size as a scalar of another type."""
        return self.constant(size, dtype) if isinstance(size, int) else size.reshape().cast(dtype)

    def _name(self, stem: str) -> str:
        self._count += 1
        return f"{self.node.name}/{stem}_{self._count}"


def _binary(op_type: str, *, swapped: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    def method(self: Tensor, other: Tensor | float) -> Tensor:
        return self.builder.op(op_type, *((other, self) if swapped else (self, other)))

    return method


class Tensor:
    """A value of the graph that is being built. Asking for what is not known raises `Declined`."""

    def __init__(self, builder: Builder, value: Value, fact: Fact | None = None) -> None:
        if value.dtype is None:
            raise Declined
        self.builder = builder
        self.value = value
        self.dtype = value.dtype
        self.fact = fact or Fact.of(value)
        self._sizes: dict[int, Tensor] = {}

    __add__, __radd__ = _binary("Add"), _binary("Add", swapped=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swapped=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swapped=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swapped=True)
    # So that a `Size` divides alike in both of its forms. Neither operand may be negative.
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    __lt__, __gt__ = _binary("Less"), _binary("Less", swapped=True)
    __and__, __or__ = _binary("And"), _binary("Or")
    __matmul__ = _binary("MatMul")
    equals = _binary("Equal")

    def __neg__(self) -> Tensor:
        return self.op("Neg")

    def __abs__(self) -> Tensor:
        return self.op("Abs")

    def __invert__(self) -> Tensor:
        return self.op("Not")

    def op(self, op_type: str, *others: Operand, **attributes: Any) -> Tensor:
        return self.builder.op(op_type, self, *others, **attributes)

    def where(self, if_true: Tensor | float, if_false: Tensor | float) -> Tensor:
        """At least one of the two must be a tensor, which gives the type."""
        return self.op("Where", if_true, if_false)

    @property
    def rank(self) -> int:
        if self.value.rank is None:
            raise Declined
        return self.value.rank

    @property
    def contents(self) -> Array:
        """Of a constant."""
        contents = self.value.constant
        if contents is None:
            raise Declined
        return contents

    @property
    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def axis(self, axis: int) -> int:
        """Counted from the front."""
        return normalized_axes([axis], self.rank)[0]

    def known_size(self, axis: int) -> int | None:
        at = self.axis(axis)
        size = (self.value.shape or ())[at]
        return size if isinstance(size, int) else None

    def fixed_size(self, axis: int) -> int:
        size = self.known_size(axis)
        if size is None:
            raise Declined
        return size

    def size(self, axis: int) -> Size:
        axis = self.axis(axis)
        if (known := self.known_size(axis)) is not None:
            return known
        if axis not in self._sizes:
            self._sizes[axis] = self.op("Shape", start=axis, end=axis + 1)
        return self._sizes[axis]

    def cast(self, dtype: DataType) -> Tensor:
        return self if dtype is self.dtype else self.op("Cast", to=int(dtype))

    def widened(self) -> Tensor:
        return self.cast(DataType.FLOAT) if self.dtype in HALVES else self

    def reshape(self, *sizes: Size) -> Tensor:
        return self.op("Reshape", sizes, allowzero=1)

    def reshape_like(self, other: Tensor) -> Tensor:
        return self.op("Reshape", other.op("Shape"), allowzero=1)

    def along(self, axis: int, rank: int) -> Tensor:
        """A vector, shaped to broadcast along that axis of a tensor of that rank."""
        return self.reshape(-1, *[1] * (rank - 1 - axis % rank))

    def unsqueeze(self, *axes: int) -> Tensor:
        return self.op("Unsqueeze", axes)

    def transpose(self, *order: int) -> Tensor:
        return self if list(order) == sorted(order) else self.op("Transpose", perm=order)

    def move_axis(self, source: int, target: int) -> Tensor:
        order = list(range(self.rank))
        order.insert(self.axis(target), order.pop(source))
        return self.transpose(*order)

    def slice(self, axis: int, start: Size, end: Size = END, step: int = 1) -> Tensor:
        if (start, step) == (0, 1) and end in (END, self.known_size(axis)):
            return self
        return self.op("Slice", [start], [end], [axis], [step])

    def flip(self, axis: int) -> Tensor:
        return self.slice(axis, -1, -END, -1)

    def take(self, indices: Tensor | int, axis: int = 0) -> Tensor:
        return self.op("Gather", self.builder.tensor(indices), axis=axis)

    def pad(self, axis: int, before: Size, after: Size, fill: Tensor | float = 0) -> Tensor:
        """Neither margin may be negative."""
        sizes, axis = self.sizes, self.axis(axis)

        def margin(length: Size) -> list[Tensor]:
            shape = [*sizes[:axis], length, *sizes[axis + 1 :]]
            filler = self.builder.tensor(fill, self.dtype)
            return [] if length == 0 else [filler.op("Expand", shape)]

        return self.builder.concat([*margin(before), self, *margin(after)], axis)

    def checked(self, highest: Size) -> Tensor:
        """The same int64s, through a Gather that fails unless they are from 0 to `highest`."""
        count = highest + 1
        return self.builder.positions(count).take((self < 0).where(count, self))

    def reduce(self, kind: str, *axes: int, keep: bool = True) -> Tensor:
        return self.op(f"Reduce{kind}", axes, keepdims=int(keep), noop_with_empty_axes=1)

    def positions(self, axis: int) -> Tensor:
        """Each element's index along the axis, shaped to broadcast."""
        return self.builder.positions(self.size(axis)).along(axis, self.rank)
