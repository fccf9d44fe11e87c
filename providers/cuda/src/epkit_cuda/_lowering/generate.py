"""Operators whose elements follow from their positions."""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.expressions import Coordinate
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import normalized_axes, range_length


@lowers("ConstantOfShape", on_host=(0,))
def _constant_of_shape(tracer: Tracer, node: Node, shape: Array) -> Term:
    value = node.attributes.get("value", np.zeros(1, np.float32))
    expect(value.size == 1, "the value must be one number")
    return tracer.full(value.item(), DataType.of(value.dtype), shape.ravel().tolist())


@lowers("Range", on_host=(0, 1, 2))
def _range(tracer: Tracer, node: Node, start: Array, limit: Array, delta: Array) -> Term:
    expect(start.size == limit.size == delta.size == 1, "the bounds must be scalars")
    length = range_length(start.item(), limit.item(), delta.item())
    (output,) = node.writes()
    first, step = (Tensor.of(each.reshape(()), output.dtype) for each in (start, delta))
    return tracer.apply("{0} + {1} * {2}", first, step, Coordinate((length,)))


def rows_and_columns(x: Term) -> tuple[Coordinate, Coordinate]:
    expect(len(x.shape) >= 2, f"shape {x.shape} is not of matrices")
    return Coordinate((x.shape[-2], 1)), Coordinate((x.shape[-1],))


@lowers("EyeLike")
def _eye(tracer: Tracer, node: Node, like: Term) -> Term:
    (output,) = node.writes()
    diagonal = Tensor.of(node.attributes["k"], DataType.INT64)
    return tracer.apply("{1} - {0} == {2}", *rows_and_columns(like), diagonal, dtype=output.dtype)


@lowers("OneHot", on_host=(1,))
def _one_hot(tracer: Tracer, node: Node, indices: Term, depth: Array, values: Term) -> Term:
    expect(depth.size == 1 and 0 < depth.item() < 2**31, "the depth must be one positive number")
    classes, shape = int(depth.item()), indices.shape
    (axis,) = normalized_axes([node.attributes["axis"]], len(shape) + 1)
    spread = tracer.cast(tracer.reshape(indices, (*shape[:axis], 1, *shape[axis:])), DataType.INT64)
    pair = tracer.shaped(values, (2,))
    off, on = (pair.along(0, range(index, index + 1)) for index in range(2))
    position = Coordinate((classes, *[1] * (len(shape) - axis)))
    wrap = classes if node.version >= 11 else 0
    return tracer.apply(
        "{2} == {3} || {2} + {4} == {3} ? {0} : {1}", on, off, spread, position, wrap
    )
