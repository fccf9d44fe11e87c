"""What an author who read the specification at some opset can know about a node."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, TypeAlias

from epkit.sdk import Graph, Node
from epkit_graph.ops import microsoft
from epkit_graph.ops.operands import REDEFINED, moved_attributes
from epkit_graph.support.frozen import frozen
from epkit_toolkit._limits import Limit, described, fits, shown

Opsets: TypeAlias = int | Mapping[str, int]
"""The standard domain's opset, or one for each domain. A domain that is left out has opset 1."""

NEWEST = 2**31 - 1

SAME_ALONG_LAST_AXIS = frozenset({"Hardmax", "LogSoftmax", "Softmax"})

# The schemas give these lists no default, because their length depends on the rank.
NEUTRAL_ITEMS = {"dilations": 1, "output_padding": 0, "pads": 0, "strides": 1}
_CONVOLUTIONS = frozenset({"Conv", "ConvInteger", "ConvTranspose", "QLinearConv"})
_INDEX_TYPES = frozenset({"tensor(bool)", "tensor(int32)", "tensor(int64)"})


@frozen(slots=True)
class Formal:
    """An input or output as the specification has it.

    Attributes:
        is_index: It can only be an integer index or a boolean, whatever the data's type is.
    """

    name: str
    optional: bool = False
    is_index: bool = False


@frozen(slots=True)
class Specification:
    """One version of an operator. For an operator that has no schema, it is empty."""

    version: int | None
    inputs: tuple[Formal, ...]
    outputs: tuple[Formal, ...]
    is_variadic: bool
    attributes: frozenset[str]
    defaults: Mapping[str, Any]

    def input(self, position: int) -> Formal | None:
        if self.is_variadic and position >= len(self.inputs):
            return self.inputs[-1]
        return self.inputs[position] if position < len(self.inputs) else None

    def output(self, position: int) -> Formal | None:
        return self.outputs[position] if position < len(self.outputs) else None


def opset_of(op: str, opsets: Opsets) -> int:
    by_domain = {"": opsets} if isinstance(opsets, int) else opsets
    return by_domain.get(op.rpartition(".")[0], 1)


@functools.lru_cache(maxsize=4096)
def specification(op: str, opset: int = NEWEST) -> Specification:
    from epkit_graph.ops import schemas  # It imports onnx, which a start from the cache never does.

    domain, _, op_type = op.rpartition(".")
    if domain == microsoft.DOMAIN and (schema := microsoft.schema_named(op_type)):
        named = tuple(Formal(name.rstrip("?."), "?" in name) for name in schema.input_names)
        attributes = frozenset(schema.kinds)
        return Specification(1, named, (), schema.is_variadic, attributes, schema.defaults)
    operator = schemas.find_operator(domain, op_type, opset)
    if operator is None:
        return Specification(None, (), (), False, frozenset(), {})
    inputs, outputs = (
        tuple(Formal(each.name, each.optional, each.types <= _INDEX_TYPES) for each in formals)
        for formals in (operator.inputs, operator.outputs)
    )
    version = operator.version if operator.is_official else 1
    is_variadic = operator.input_counts[-1] > len(inputs)
    attributes = frozenset(operator.attribute_kinds)
    return Specification(version, inputs, outputs, is_variadic, attributes, operator.defaults)


def history(op: str, opset: int) -> list[Specification]:
    """The operator's versions up to `opset`, oldest first."""
    found = specification(op, opset)
    if found.version is None:
        return []
    return [*history(op, found.version - 1), found] if found.version > 1 else [found]


def age_refusal(node: Node, since: int | None) -> str | None:
    """Why the node's version is too old. Without `since`, only a change of meaning counts."""
    if since is None and node.op in SAME_ALONG_LAST_AXIS and _is_along_last_axis(node):
        return None
    oldest = REDEFINED.get(node.op, 1) if since is None else since
    if node.version >= (specification(node.op, oldest).version or oldest):
        return None
    return f"{node.op} is supported from opset {oldest}, and this is its version {node.version}"


def attributes_at(node: Node, opset: int) -> dict[str, Any]:
    """The node's attributes as of `opset`: with later ones at their defaults, and no `operands`."""
    attributes = {**specification(node.op, opset).defaults, **node.attributes}
    moved = moved_attributes(node)
    return {name: value for name, value in attributes.items() if name not in moved}


def attribute_refusal(node: Node, limits: Mapping[str, Limit], opset: int) -> str | None:
    """Why an attribute is beyond its limit. One that has no limit must be at its default."""
    defaults = specification(node.op, node.version).defaults
    defaults = {**defaults, **specification(node.op, opset).defaults}
    for name, value in attributes_at(node, opset).items():
        if isinstance(value, Graph):
            return f"{node.op} has a body, which is not supported"
        if name in limits:
            limit = limits[name]
        elif changes_no_result(node.op, name):
            continue
        elif name in defaults:
            limit = defaults[name]
        elif name in NEUTRAL_ITEMS and specification(node.op).version:
            limit = [NEUTRAL_ITEMS[name]]
        else:
            return f"the attribute {name} of {node.op} is not supported"
        if not fits(value, limit):
            wanted = described(limit)
            return f"the attribute {name} of {node.op} must be {wanted}, not {shown(value)}"
    return None


def changes_no_result(op: str, attribute: str) -> bool:
    """Whether it is an exporter's note, a hint of opset 1, or a repeat of the weights' shape."""
    if attribute == "kernel_shape":
        return op in _CONVOLUTIONS
    return attribute.startswith("_") or attribute == "consumed_inputs"


def _is_along_last_axis(node: Node) -> bool:
    x = node.input(0)
    return node.attributes.get("axis") in (-1, ((x and x.rank) or 0) - 1)
