"""What a lowering uses to turn a node into steps."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from epkit.sdk import DataType, Graph, InvalidModel, Node, Shape, TensorType, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._kernel import Kernel
from epkit_cpu._steps import Routine, Step


class Builder:
    """Collects the steps of one graph.

    Attributes:
        nodes: The source nodes being lowered, which new steps are attributed to.
        body: Lowers the body of a node. The routine takes the body's inputs, then its captures.
    """

    def __init__(self, body: Callable[[Graph], Routine]) -> None:
        self.steps: list[Step[Kernel]] = []
        self.nodes: tuple[str, ...] = ()
        self.body = body

    def emit(self, kernel: Kernel, outputs: Sequence[Value | None]) -> None:
        self.steps.append(Step(kernel, list(outputs), self.nodes))

    def op(
        self,
        kernel: Kernel,
        *,
        dtype: DataType | None = None,
        shape: Shape | None = None,
        into: Value | None = None,
    ) -> Value:
        """Add a step with one output, and return that output.

        It is `into`, or else a new value of `shape` and `dtype`, by default the first input's type.
        """
        if into is None:
            first = kernel.inputs[0] if kernel.inputs else None
            into = temporary(dtype or (first.dtype if first else None), shape)
        self.emit(kernel, [into])
        return into

    def cast(self, value: Value, dtype: DataType, into: Value | None = None) -> Value:
        if value.dtype is dtype and into is None:
            return value
        cast = kernels.Cast(value, to=int(dtype))
        return self.op(cast, dtype=dtype, shape=value.shape, into=into)

    def transpose(self, value: Value, perm: Sequence[int], into: Value | None = None) -> Value:
        shape = value.shape
        if shape is None or len(shape) != len(perm):
            shape = (None,) * len(perm)
        moved = tuple(shape[axis] for axis in perm)
        return self.op(kernels.Transpose(value, perm=tuple(perm)), shape=moved, into=into)

    def reshape(self, value: Value, shape: Sequence[int], into: Value | None = None) -> Value:
        """With ONNX's conventions: 0 keeps a size, and -1 takes what is left."""
        known = tuple(size if size > 0 else None for size in shape)
        reshape = kernels.Reshape(value, constant(shape, DataType.INT64))
        return self.op(reshape, shape=known, into=into)


def temporary(dtype: DataType | None, shape: Shape | None = None) -> Value:
    """A new value for a step to write. Passes rely on its type, so give only what is certain."""
    return Value("", None if dtype is None else TensorType(dtype, shape))


def constant(contents: Any, dtype: DataType) -> Value:
    return Value.of("", np.array(contents, dtype=dtype.numpy, order="C"))


def required(node: Node, index: int) -> Value:
    """An input that the operator cannot do without."""
    value = node.input(index)
    if value is None:
        raise InvalidModel(f"{node.op} needs input {index}", node=node.name)
    return value


def result_type(node: Node) -> DataType:
    """The type of output 0, whether an attribute names it or an input implies it."""
    result = node.output()
    if result is None or result.dtype is None:
        raise InvalidModel(f"the output type of {node.op} is not valid", node=node.name)
    return result.dtype
