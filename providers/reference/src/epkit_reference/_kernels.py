"""Turns one node into a function, through onnx.reference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from epkit.sdk import Graph, Node, Value
from epkit_graph import to_onnx

Kernel: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""From the values of `node.reads()` to those of `node.writes()`."""


class NotImplementedHere(Exception):
    """onnx.reference has nothing that runs the node."""


def make_kernel(node: Node) -> Kernel:
    if node.op in _PLUMBING:
        return _PLUMBING[node.op]

    # These take a second to import, and most sessions never offer this provider a node.
    import onnx
    from onnx.reference import ReferenceEvaluator

    if not onnx.defs.has(node.op_type, min(node.version, 2**31 - 1), node.domain):
        raise NotImplementedHere("ONNX does not define this operator in the model's opset")
    graph = _alone(node)
    model = to_onnx(graph)
    _spell_out_changed_defaults(node, model.graph.node[0])
    try:
        evaluator = ReferenceEvaluator(model)
    except NotImplementedError:
        raise NotImplementedHere("onnx.reference does not implement this operator") from None
    except Exception as error:
        raise NotImplementedHere(f"onnx.reference rejects the node: {summary(error)}") from None
    names = evaluator.input_names
    return lambda inputs: list(evaluator.run(None, dict(zip(names, inputs, strict=True))))


def summary(error: BaseException) -> str:
    """The first line of the innermost cause, which onnx.reference wraps in lists of types."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:300]}".removesuffix(": ")


def _alone(node: Node) -> Graph:
    """The node with an input of the graph for each of its own, so weights are never serialised."""
    inputs = tuple(value and Value(value.name, value.type) for value in node.inputs)
    alone = dataclasses.replace(node, inputs=inputs)
    opsets = {domain: version for body in node.bodies() for domain, version in body.opsets.items()}
    opsets.setdefault(node.domain, node.version)
    if node.op == "Scatter":
        opsets[""] = 11
        alone = dataclasses.replace(alone, op_type="ScatterElements")  # Its name from then on.
    elif node.op == "BatchNormalization" and 7 <= node.version < 14:
        opsets[""] = 14  # onnx.reference always trains in these versions, but not in 14.
        attributes = {"epsilon": node.attributes["epsilon"]}
        alone = dataclasses.replace(alone, version=14, attributes=attributes)
    elif node.op == "DequantizeLinear" and node.version < 19:
        opsets[""] = 19  # The first that onnx.reference implements. It only adds types.
    return Graph(node.name, tuple(alone.reads()), tuple(node.writes()), (alone,), opsets)


def _spell_out_changed_defaults(node: Node, proto: Any) -> None:
    """onnx.reference fills in the defaults of an operator's newest version, whichever it runs."""
    import onnx

    newest = onnx.defs.get_schema(node.op_type, node.domain).attributes
    given = {attribute.name for attribute in proto.attribute}
    for name in (node.attributes.keys() & newest.keys()) - given:
        attribute = onnx.helper.make_attribute(name, node.attributes[name])
        if attribute != newest[name].default_value:
            proto.attribute.append(attribute)


def _optional_element(inputs: Sequence[Any]) -> Sequence[Any]:
    if inputs[0] is None:
        raise ValueError("the optional is empty")
    return inputs


def _optional_has_element(inputs: Sequence[Any]) -> Sequence[Any]:
    return [any(value is not None for value in inputs)]


def _sequence_insert(inputs: Sequence[Any]) -> Sequence[Any]:
    sequence, tensor, *rest = inputs
    position = rest[0].item() if rest else len(sequence)
    if abs(position) > len(sequence):
        raise IndexError(f"position {position} is outside a sequence of {len(sequence)} tensors")
    return [[*sequence[:position], tensor, *sequence[position:]]]


# onnx.reference holds an optional as a list in some operators and as itself in others, and what
# is inserted at a sequence's end goes to its start.
_PLUMBING: Mapping[str, Kernel] = {
    "Identity": lambda inputs: inputs,
    "Optional": lambda inputs: inputs or [None],
    "OptionalGetElement": _optional_element,
    "OptionalHasElement": _optional_has_element,
    "SequenceInsert": _sequence_insert,
}
