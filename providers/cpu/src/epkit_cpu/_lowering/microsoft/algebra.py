"""com.microsoft's linear algebra."""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import DataType, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.elementwise import activate, is_integer
from epkit_cpu._lowering.microsoft.common import given, microsoft, refusing, with_shape
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()

direct(*microsoft("Inverse"))


def _matrices(builder: Builder, node: Node) -> list[Value]:
    return [with_shape(builder, required(node, i), name, None, None) for i, name in enumerate("AB")]


def _refuse_distance(node: Node) -> str | None:
    metric = attributes_of(node)["metric"]
    if metric not in ("euclidean", "sqeuclidean"):
        return f"the metric {metric!r} is not supported: convert the model without optim='cdist'"
    return _TYPED(node)


@lowers(*microsoft("CDist"), refuse=_refuse_distance)
def _pairwise_distances(builder: Builder, node: Node) -> None:
    """|a - b|² = |a|² - 2 a·b + |b|², so that nearly all the work is one matrix product."""
    a, b = _matrices(builder, node)
    squares = builder.op(kernels.MatMul(a, b, alpha=-2.0, transB=True), shape=(None, None))
    for lengths in (_squared_lengths(builder, b, False), _squared_lengths(builder, a, True)):
        squares = builder.op(kernels.Add(squares, lengths), shape=(None, None))
    # Rounding can leave the square of a tiny distance below zero.
    if attributes_of(node)["metric"] == "sqeuclidean":
        activate(builder, squares, "Clip", 0, math.inf, into=result(node))
    else:
        squares = activate(builder, squares, "Clip", 0, math.inf)
        activate(builder, squares, "Sqrt", into=result(node))


def _squared_lengths(builder: Builder, points: Value, as_column: bool) -> Value:
    if points.dtype in (DataType.FLOAT, DataType.DOUBLE) and points.is_constant:
        with np.errstate(all="ignore"):
            lengths = np.square(np.asarray(points.constant)).sum(axis=1, keepdims=as_column)
        return Value.of("", lengths)
    axes = constant([1], DataType.INT64)
    return builder.op(kernels.ReduceSumSquare(points, axes, keepdims=as_column))


def _refuse_other_integers(node: Node) -> str | None:
    if all(value.dtype in (DataType.INT16, DataType.UINT16) for value in node.reads()):
        return None
    return "it multiplies only integers of 16 bits: use MatMul or MatMulInteger"


@lowers(*microsoft("MatMulInteger16"), refuse=_refuse_other_integers)
def _matmul_integer16(builder: Builder, node: Node) -> None:
    a, b = (builder.cast(required(node, index), DataType.INT32) for index in range(2))
    builder.op(kernels.MatMul(a, b), into=result(node))


def _refuse_scaled_integers(node: Node) -> str | None:
    if is_integer(required(node, 1)) and attributes_of(node)["alpha"] != 1:
        return "on integers, alpha must be 1: scale the result with Mul"
    return _TYPED(node)


@lowers(*microsoft("SparseToDenseMatMul"), refuse=_refuse_scaled_integers)
def _sparse_matmul(builder: Builder, node: Node) -> None:
    """Loading has made the sparse matrix a dense one."""
    a, b = _matrices(builder, node)
    builder.op(kernels.MatMul(a, b, **given(node, "alpha", "transA", "transB")), into=result(node))
