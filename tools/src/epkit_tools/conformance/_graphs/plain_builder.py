"""Making a graph node by node. Each node is evaluated as it is added, which gives its shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

from epkit.sdk import Array
from epkit_tools.conformance._graphs.evaluation import STRICT, Evaluation
from epkit_tools.conformance._graphs.graph import (
    EXAMPLES,
    DType,
    Graph,
    Node,
    Shape,
    Tensor,
    size_in,
    size_of,
)

COMMUTATIVE = ("Add", "Mul", "Max", "Min")

_AXES_AS_INPUT_SINCE = {"ReduceMax": 18, "ReduceMean": 18}
_AXES_AS_INPUT_USUALLY_SINCE = 13


class PlainBuilder:
    """Adds to a graph just what it is told to. `dtype` is the graph's usual type of float."""

    def __init__(self, opset: int, dtype: DType, *, declares_sizes: bool = True) -> None:
        self.opset = opset
        self.dtype = dtype
        self.graph = Graph(opset, declares_sizes)
        self.evaluations = [Evaluation(STRICT) for _ in range(EXAMPLES)]
        self._numbers = itertools.count()

    def feed(self, shape: Shape, draw: Callable[[list[int]], Any], dtype: Any = None) -> Tensor:
        dtype = np.dtype(dtype or self.dtype)
        return self._fed([np.array(draw(sizes), dtype) for sizes in examples_of(shape)])

    def constant(self, values: Any, dtype: Any = np.int64, meant: float | None = None) -> Tensor:
        array = np.array(values, dtype)
        tensor = Tensor(f"c{next(self._numbers)}", array.dtype, array.shape, array, meant)
        self.graph.constants.append(tensor)
        for evaluation in self.evaluations:
            evaluation.give(tensor, array)
        return tensor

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
        (result,) = self.node(op, inputs, [dtype or inputs[0].dtype], **attributes)
        return result

    def on_axes(self, op: str, x: Tensor, axes: Sequence[int], **attributes: Any) -> Tensor:
        if self.opset < _AXES_AS_INPUT_SINCE.get(op, _AXES_AS_INPUT_USUALLY_SINCE):
            return self.op(op, x, axes=list(axes), **attributes)
        return self.op(op, x, self.constant(axes), **attributes)

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.op("Cast", x, dtype=dtype, to=np_dtype_to_tensor_dtype(dtype))

    def output(self, tensor: Tensor) -> None:
        if tensor not in self.graph.outputs and tensor not in self.graph.feeds:
            self.graph.outputs.append(tensor)

    def _fed(self, values: Sequence[Array]) -> Tensor:
        shape = tuple(map(size_of, zip(*(array.shape for array in values), strict=True)))
        tensor = Tensor(f"x{next(self._numbers)}", values[0].dtype, shape)
        self.graph.feeds[tensor] = values
        for evaluation, array in zip(self.evaluations, values, strict=True):
            evaluation.give(tensor, array)
        return tensor


def examples_of(shape: Shape) -> list[list[int]]:
    """The concrete sizes in each example."""
    return [[size_in(example, size) for size in shape] for example in range(EXAMPLES)]
