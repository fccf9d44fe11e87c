"""The operators of onnxruntime's domain com.microsoft, which onnx has no schemas for.

To add one, give it a `Schema` in its family's `SCHEMAS`. onnxruntime extends these operators
without changing their version. So a node with more inputs or attributes than its schema is not
invalid: another provider may know them, and ours refuse the node.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import ValueType

if TYPE_CHECKING:
    from epkit_graph.ops.microsoft.schema import Schema

DOMAIN = "com.microsoft"


def schema_named(op_type: str) -> Schema | None:
    from epkit_graph.ops.microsoft.table import SCHEMAS  # Most models never need it.

    return SCHEMAS.get(op_type)


def schema_of(node: Node) -> Schema | None:
    return schema_named(node.op_type) if node.domain == DOMAIN else None


def has_microsoft_schema(node: Node) -> bool:
    """Whether this is a com.microsoft node whose outputs epkit infers without `epkit_infer`."""
    return schema_of(node) is not None


def output_types(node: Node) -> Sequence[ValueType | None] | None:
    """A type for each of the node's outputs, or `None` if its operator has no schema here."""
    schema = schema_of(node)
    return None if schema is None else schema.outputs(node)[: len(node.outputs)]


def attributes_of(node: Node) -> Mapping[str, Any]:
    """`node.attributes`, with the defaults of a com.microsoft operator filled in too."""
    schema = schema_of(node)
    return node.attributes if schema is None else {**schema.defaults, **node.attributes}


def unknown_features(node: Node, supported: Collection[str] = ()) -> str | None:
    """A reason to refuse a com.microsoft node that the caller might compute wrongly, or `None`.

    That is a node with an attribute or an input that epkit's schema lacks, or one that turns on an
    optional feature. Operators without a schema here, ONNX's among them, give `None`.

    Args:
        supported: The attributes of the optional features that the caller implements.
    """
    schema = schema_of(node)
    if schema is None:
        return None
    for name, value in node.attributes.items():
        is_private = name.startswith("_")  # An exporter's own note.
        if name in supported or name in schema.attributes or is_private:
            continue
        if name not in schema.features:
            return f"{node.op} has the unknown attribute {name!r}"
        if value != schema.features[name]:
            return f"{name} is not supported with the value {value!r}"
    if not schema.is_variadic and any(node.inputs[len(schema.input_names) :]):
        return f"{node.op} has more inputs than the {len(schema.input_names)} that are known"
    return None
