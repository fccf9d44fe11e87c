"""What a lowering is given: one node, with its inputs as QNN tensors."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from epkit.sdk import Array, DataType, Node, Value
from epkit_qnn._program import Sizes, Tensor, Unsupported
from epkit_qnn._values import Values, fixed_shape
from epkit_toolkit import attributes_of, normalized_axes, operand


@dataclass(frozen=True)
class Call:
    """One node. `call[0]` is its first input as a tensor, in the newest opset's numbering.

    Attributes:
        codes: Quantized tensors that stand in for some inputs.
    """

    node: Node
    values: Values
    codes: Mapping[int, Tensor] = field(default_factory=dict)

    def __getitem__(self, index: int) -> Tensor:
        return self.codes.get(index) or self.values.plain(self.value(index))

    def get(self, index: int) -> Tensor | None:
        return self[index] if operand(self.node, index) else None

    def all(self) -> list[Tensor]:
        return [self[index] for index in range(len(self.node.inputs))]

    def value(self, index: int) -> Value:
        value = operand(self.node, index)
        if value is None:
            raise Unsupported(f"it has no input {index}")
        return value

    def array(self, index: int) -> Array | None:
        """The contents of one of the lowering's `constants`, if the node has that input."""
        value = operand(self.node, index)
        return None if value is None else value.constant

    def numbers(self, index: int) -> list[Any]:
        """The same as a flat list, which is empty for an input that is left out."""
        array = self.array(index)
        return [] if array is None else list(array.ravel().tolist())

    def attribute(self, name: str, default: Any = None) -> Any:
        return attributes_of(self.node).get(name, default)

    def axis(self, rank: int, default: int = 0) -> int:
        return normalized_axes([self.attribute("axis", default)], rank)[0]

    def constant_result(self, contents: Array) -> Tensor:
        """The first result, for a node whose lowering has computed it already."""
        return self.values.plain(Value.of(self.result.name, contents.astype(self.dtype.numpy)))

    @property
    def result(self) -> Value:
        return next(self.node.writes())

    @property
    def shape(self) -> Sizes:
        """The shape of the first result."""
        return fixed_shape(self.result)

    @property
    def dtype(self) -> DataType:
        """The element type of the first result."""
        if self.result.dtype is None:
            raise Unsupported("the type of its result is unknown")
        return self.result.dtype
