"""com.microsoft's operators on text."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.microsoft.schema import (
    Kind,
    Schema,
    Types,
    shape_of,
    tensor,
)


def _token_types(node: Node) -> Types:
    shape = shape_of(node, 0)
    return [tensor(DataType.STRING, None if shape is None else (*shape, None))]


SCHEMAS: Mapping[str, Schema] = {
    "Tokenizer": Schema(
        "X",
        _token_types,
        {
            "mark": Kind.INT,
            "mincharnum": Kind.INT,
            "pad_value": Kind.STRING,
            "separators": Kind.STRINGS,
            "tokenexp": "",
        },
        required=("mark", "mincharnum", "pad_value"),
    ),
}
