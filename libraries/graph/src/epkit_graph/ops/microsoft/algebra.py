"""com.microsoft's linear algebra."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    Schema,
    Types,
    dtype_of,
    like_input,
    product_shape,
    shape_of,
    size_of,
    tensor,
)


def _distance_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), (size_of(node, 0, 0), size_of(node, 1, 0)))]


def _integer_product_types(node: Node) -> Types:
    return [tensor(DataType.INT32, product_shape(shape_of(node, 0), shape_of(node, 1)))]


def _matrix_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 1), (None, None))]


SCHEMAS: Mapping[str, Schema] = {
    "CDist": Schema("A B", _distance_types, {"metric": "sqeuclidean"}),
    "Inverse": Schema("X", like_input),
    "MatMulInteger16": Schema("A B", _integer_product_types),
    "SparseToDenseMatMul": Schema("A B", _matrix_types, {"alpha": 1.0, "transA": 0, "transB": 0}),
}
