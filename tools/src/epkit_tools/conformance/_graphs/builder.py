"""What motifs make graphs with. Each node is evaluated as it is added, which gives its shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from epkit.sdk import Array
from epkit_tools.conformance._graphs.chance import Chance
from epkit_tools.conformance._graphs.evaluation import STRICT, Evaluation
from epkit_tools.conformance._graphs.extremes import EXTREMES
from epkit_tools.conformance._graphs.graph import (
    EXAMPLES,
    DType,
    Graph,
    Node,
    Shape,
    Size,
    Tensor,
    size_in,
    size_of,
)

_COMMUTATIVE = ("Add", "Mul", "Max", "Min")
_AXES_AS_INPUT_SINCE = {"ReduceMax": 18, "ReduceMean": 18}
_AXES_AS_INPUT_USUALLY_SINCE = 13


class Builder:
    """Builds a graph, and at random adds the near misses that any motif can have.

    Those are: an inner value that is also used outside the motif, a copy between two nodes, a
    changed constant, a constant that adds an axis, swapped operands, and weights that are graph
    inputs.
    """

    def __init__(self, chance: Chance, opset: int, dtype: DType) -> None:
        self.chance = chance
        self.opset = opset
        self.dtype = dtype
        self.graph = Graph(opset, declares_sizes=chance.happens(0.85))
        self.evaluations = [Evaluation(STRICT) for _ in range(EXAMPLES)]
        self._numbers = itertools.count()
        self._symbolic = chance.happens()
        self._extreme = chance.choose(*EXTREMES) if chance.happens(0.65) else None
        self._has_data = False
        self._weights: dict[object, Tensor] = {}

    def free_size(self, low: int, high: int) -> Size:
        """A size that a model may leave symbolic, such as that of the batch."""
        count = EXAMPLES if self._symbolic else 1
        return size_of([self.chance.between(low, high) for _ in range(count)])

    def feed(self, shape: Shape, draw: Callable[[list[int]], Any], dtype: Any = None) -> Tensor:
        dtype = np.dtype(dtype or self.dtype)
        return self._fed([np.array(draw(sizes), dtype) for sizes in _examples_of(shape)])

    def data(self, shape: Shape, dtype: DType | None = None) -> Tensor:
        """A feed of activations. In the last example it may be extreme."""
        dtype = dtype or self.dtype
        values = [self.chance.normal(sizes).astype(dtype) for sizes in _examples_of(shape)]
        if self._extreme and (not self._has_data or self.chance.happens()):
            values[-1] = np.array(self._extreme(self.chance, values[-1]), dtype)
        self._has_data = True
        return self._fed(values)

    def constant(self, values: Any, dtype: Any = np.int64, meant: float | None = None) -> Tensor:
        array = np.array(values, dtype)
        tensor = Tensor(f"c{next(self._numbers)}", array.dtype, array.shape, array, meant)
        self.graph.constants.append(tensor)
        for evaluation in self.evaluations:
            evaluation.give(tensor, array)
        return tensor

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

    def node(
        self, op: str, inputs: Sequence[Tensor | None], dtypes: Sequence[Any], **attributes: Any
    ) -> list[Tensor]:
        """Add the node as given, with no near miss. Attributes that are `None` are left out."""
        given = {name: value for name, value in attributes.items() if value is not None}
        inputs = list(inputs)
        while inputs[-1] is None:
            inputs.pop()
        node = Node(op, self.opset, inputs, given, [np.dtype(dtype) for dtype in dtypes])
        results = zip(*(evaluation.apply(node) for evaluation in self.evaluations), strict=True)
        outputs = []
        for dtype, examples in zip(node.dtypes, results, strict=True):
            shape = tuple(map(size_of, zip(*(bounds.shape for bounds in examples), strict=True)))
            outputs.append(Tensor(f"{op.lower()}{next(self._numbers)}", dtype, shape))
            for evaluation, bounds in zip(self.evaluations, examples, strict=True):
                evaluation.bounds[outputs[-1]] = bounds
        self.graph.nodes.append((node, outputs))
        return outputs

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        """A node of one output, which by default has the type of the first input."""
        assert inputs[0] is not None
        dtype = dtype or inputs[0].dtype
        if op in _COMMUTATIVE and self.chance.happens(0.3):
            inputs = inputs[::-1]
        (result,) = self.node(op, inputs, [dtype], **attributes)
        return self._disturbed(result) if self.chance.deviates() else result

    def ordered(self, op: str, a: Tensor, b: Tensor) -> Tensor:
        """A Sub or a Div. A near miss swaps its operands."""
        return self.op(op, *self.chance.usually((a, b), (b, a)))

    def on_axes(self, op: str, x: Tensor, axes: Sequence[int], **attributes: Any) -> Tensor:
        if self.opset < _AXES_AS_INPUT_SINCE.get(op, _AXES_AS_INPUT_USUALLY_SINCE):
            return self.op(op, x, axes=list(axes), **attributes)
        return self.op(op, x, self.constant(axes), **attributes)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.op("Cast", x, dtype=dtype, to=np_dtype_to_tensor_dtype(dtype))

    def axis(self, axis: int, x: Tensor) -> int:
        """The same axis, counted at random from the front or from the back."""
        return axis % x.rank - self.chance.choose(0, x.rank)

    def output(self, tensor: Tensor) -> None:
        if tensor not in self.graph.outputs and tensor not in self.graph.feeds:
            self.graph.outputs.append(tensor)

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

    def _fed(self, values: Sequence[Array]) -> Tensor:
        shape = tuple(map(size_of, zip(*(array.shape for array in values), strict=True)))
        tensor = Tensor(f"x{next(self._numbers)}", values[0].dtype, shape)
        self.graph.feeds[tensor] = values
        for evaluation, array in zip(self.evaluations, values, strict=True):
            evaluation.give(tensor, array)
        return tensor


def _examples_of(shape: Shape) -> list[list[int]]:
    return [[size_in(example, size) for size in shape] for example in range(EXAMPLES)]
