"""com.microsoft's operators that move elements. Most were forerunners of standard ones."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    shape_of,
    size_of,
    tensor,
    with_rank_of,
)


def _with_one_more_axis(node: Node) -> Types:
    shape = shape_of(node, 0)
    return [tensor(dtype_of(node, 0), None if shape is None else (None,) * (len(shape) + 1))]


def _gather_types(node: Node) -> Types:
    data, indices, indexed = shape_of(node, 0), shape_of(node, 1), size_of(node, 1, -1)
    shape = (
        (*indices[:-1], *data[indexed:]) if data and indices and isinstance(indexed, int) else None
    )
    return [tensor(dtype_of(node, 0), shape)]


def _range_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), (None,))]


def _unique_types(node: Node) -> Types:
    """The distinct elements, the place of each input among them, and their counts."""
    places = tensor(DataType.INT64, (size_of(node, 0, 0),))
    return [tensor(dtype_of(node, 0), (None,)), places, tensor(DataType.INT64, (None,))]


SCHEMAS: Mapping[str, Schema] = {
    "ExpandDims": Schema("X axis", _with_one_more_axis),
    "GatherND": Schema("data indices", _gather_types),
    "Pad": Schema("data pads value?", with_rank_of(0), {"mode": "constant"}),
    "Range": Schema("start limit delta?", _range_types),
    "SampleOp": Schema("X", like_input),
    "Trilu": Schema("X k?", like_input, {"upper": 1}),
    "UnfoldTensor": Schema(
        "input", _with_one_more_axis, {"dim": -1, "size": Kind.INT, "step": 1}, required=("size",)
    ),
    "Unique": Schema("x", _unique_types),
}
