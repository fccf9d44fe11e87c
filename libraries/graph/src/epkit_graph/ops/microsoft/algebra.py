"""com.microsoft's linear algebra."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ops.microsoft.schema import Schema, Types, dtype_of, size_of, tensor


def _distance_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), (size_of(node, 0, 0), size_of(node, 1, 0)))]


SCHEMAS: Mapping[str, Schema] = {
    "CDist": Schema("A B", _distance_types, {"metric": "sqeuclidean"}),
}
