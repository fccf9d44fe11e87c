"""Applies the operators' own rules during inference."""

from __future__ import annotations

import math
from collections.abc import Sequence

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType
from epkit_graph.ops.facts import Dims, Entries, Entry, Fact, Inputs
from epkit_graph.ops.operands import operands
from epkit_graph.ops.rule import Rule
from epkit_graph.ops.table import rule_of

_BOUNDS = {
    DataType.INT64: range(-(2**63), 2**63),
    DataType.INT32: range(-(2**31), 2**31),
    DataType.BOOL: range(2),
}


def set_shapes(rule: Rule, node: Node, inputs: Inputs, outputs: Sequence[Fact]) -> None:
    """Set the dimensions of the `outputs` that onnx was not asked about, or could not infer."""
    if rule.shape or rule.shapes:
        for fact, dims in zip(outputs, _shapes(rule, node, inputs), strict=False):
            fact.dims = dims if fact.dtype else None
    elif rule.fallback_shape:
        for fact in outputs:
            if fact.dims is None and fact.dtype:
                fact.dims = rule.fallback_shape(node, _operand_facts(node, inputs))


def infer_entries(node: Node, inputs: Inputs, output: Fact) -> Entries | None:
    """What is known of the elements of the node's only output, if it may be part of a shape."""
    find_entries = rule_of(node).entries
    if find_entries is None or not output.holds_entries:
        return None
    shape, dtype = output.static_shape, output.dtype
    assert shape is not None
    assert dtype is not None
    length = math.prod(shape)
    entries = find_entries(node, _operand_facts(node, inputs), length)
    if entries is None or len(entries) != length:
        return None
    return tuple(_converted(entry, dtype) for entry in entries)


def _shapes(rule: Rule, node: Node, inputs: Inputs) -> Sequence[Dims | None]:
    facts = _operand_facts(node, inputs)
    try:
        if rule.shape:
            return [rule.shape(node, facts)] * len(node.outputs)
        return rule.shapes(node, facts) if rule.shapes else ()
    except InvalidInput:
        return ()


def _operand_facts(node: Node, inputs: Inputs) -> Inputs:
    """From the facts about the node's inputs, those about its `operands`."""
    values = operands(node)
    if values is node.inputs:
        return inputs
    known = dict(zip(node.inputs, inputs, strict=True))
    return [(known.get(value) or Fact.of(value)) if value else None for value in values]


def _converted(entry: Entry, dtype: DataType) -> Entry:
    """The entry as an element of `dtype`. It is unknown if it overflows, or is a size as a bool."""
    if isinstance(entry, int):
        return int(entry) if int(entry) in _BOUNDS[dtype] else None
    return None if dtype is DataType.BOOL else entry
