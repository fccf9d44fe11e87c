"""What motifs make graphs with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from epkit_tools.conformance._graphs.chance import Chance
from epkit_tools.conformance._graphs.extremes import EXTREMES
from epkit_tools.conformance._graphs.graph import EXAMPLES, DType, Shape, Size, Tensor, size_of
from epkit_tools.conformance._graphs.plain_builder import COMMUTATIVE, PlainBuilder, examples_of


class Builder(PlainBuilder):
    """Builds a graph, and at random adds the near misses that any motif can have.

    Those are: an inner value that is also used outside the motif, a copy between two nodes, a
    changed constant, a constant that adds an axis, swapped operands, and weights that are graph
    inputs.
    """

    def __init__(self, chance: Chance, opset: int, dtype: DType) -> None:
        super().__init__(opset, dtype, declares_sizes=chance.happens(0.85))
        self.chance = chance
        self._symbolic = chance.happens()
        self._extreme = chance.choose(*EXTREMES) if chance.happens(0.65) else None
        self._has_data = False
        self._weights: dict[object, Tensor] = {}

    def free_size(self, low: int, high: int) -> Size:
        """A size that a model may leave symbolic, such as that of the batch."""
        count = EXAMPLES if self._symbolic else 1
        return size_of([self.chance.between(low, high) for _ in range(count)])

    def data(self, shape: Shape, dtype: DType | None = None) -> Tensor:
        """A feed of activations. In the last example it may be extreme."""
        dtype = dtype or self.dtype
        values = [self.chance.normal(sizes).astype(dtype) for sizes in examples_of(shape)]
        if self._extreme and (not self._has_data or self.chance.happens()):
            values[-1] = np.array(self._extreme(self.chance, values[-1]), dtype)
        self._has_data = True
        return self._fed(values)

    def parameter(self, shape: Shape, draw: Callable[[list[int]], Any], dtype: Any) -> Tensor:
        """A constant; or a graph input, if its shape is symbolic or a near miss makes it one."""
        sizes = [size for size in shape if isinstance(size, int)]
        if len(sizes) < len(shape) or self.chance.deviates():
            return self.feed(shape, draw, dtype)
        return self.constant(draw(sizes), dtype)

    def weights(self, shape: Shape, beside: Tensor, spread: float = 0.5, mean: float = 0) -> Tensor:
        """Normally distributed. At times they are shared with an earlier node."""
        kind = (shape, beside.dtype, spread, mean)
        if kind not in self._weights or self.chance.happens(0.7):
            self._weights[kind] = self.parameter(
                shape, lambda sizes: mean + spread * self.chance.normal(sizes), beside.dtype
            )
        return self._weights[kind]

    def number(self, value: float, beside: Tensor) -> Tensor:
        """The scalar operand of an elementwise operator. A near miss keeps its sign."""
        value *= self.chance.usually(1, 0.5, 1.01, 1.1, 2, 10)
        rank = self.chance.usually(self.chance.choose(0, 0, 0, 1), beside.rank, beside.rank + 1)
        shape = (1,) * min(rank, 5)
        if self.chance.deviates(0.3) and beside.rank:
            varied = beside.shape[-1:]
            return self.parameter(
                varied, lambda sizes: value * np.linspace(1, 2, sizes[0]), beside.dtype
            )
        if self.chance.deviates():
            return self.feed(shape, lambda sizes: np.full(sizes, value), beside.dtype)
        return self.constant(np.full(shape, value), beside.dtype, meant=value)

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        assert inputs[0] is not None
        dtype = dtype or inputs[0].dtype
        if op in COMMUTATIVE and self.chance.happens(0.3):
            inputs = inputs[::-1]
        result = super().op(op, *inputs, dtype=dtype, **attributes)
        return self._disturbed(result) if self.chance.deviates() else result

    def ordered(self, op: str, a: Tensor, b: Tensor) -> Tensor:
        """A Sub or a Div. A near miss swaps its operands."""
        return self.op(op, *self.chance.usually((a, b), (b, a)))

    def axis(self, axis: int, x: Tensor) -> int:
        """The same axis, counted at random from the front or from the back."""
        return axis % x.rank - self.chance.choose(0, x.rank)

    def _disturbed(self, x: Tensor) -> Tensor:
        match self.chance.choose("output", "second reader", "copy") if x.is_float else "output":
            case "output":
                self.output(x)
            case "second reader":
                self.output(*self.node("Neg", [x], [x.dtype]))
            case "copy" if self.chance.happens():
                (x,) = self.node("Identity", [x], [x.dtype])
            case "copy":
                (x,) = self.node("Cast", [x], [x.dtype], to=np_dtype_to_tensor_dtype(x.dtype))
        return x
