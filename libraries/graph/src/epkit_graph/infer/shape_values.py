"""Follows the arithmetic that exported models do on shapes, of which only parts may be known."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping

import numpy as np

from epkit_graph.infer.facts import Entries, Fact, Inputs, Size
from epkit_graph.infer.shape_rules import slice_arguments, slice_range
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import DataType

_Entry = int | Size | None
_BOUNDS = {
    DataType.INT64: range(-(2**63), 2**63),
    DataType.INT32: range(-(2**31), 2**31),
    DataType.BOOL: range(2),
}


def entries_of(node: Node, inputs: Inputs, output: Fact) -> Entries | None:
    """What is known of the elements of the node's only output."""
    rule = _RULES.get(node.op)
    if rule is None or not output.holds_entries:
        return None
    shape, dtype = output.static_shape, output.dtype
    assert shape is not None
    assert dtype is not None
    length = math.prod(shape)
    entries = rule(node, inputs, length)
    if entries is None or len(entries) != length:
        return None
    return tuple(_converted(entry, dtype) for entry in entries)


def _converted(entry: _Entry, dtype: DataType) -> _Entry:
    """What overflows is left to a kernel, and so is the truth of a size."""
    if isinstance(entry, int):
        return int(entry) if int(entry) in _BOUNDS[dtype] else None
    return None if dtype is DataType.BOOL else entry


def _entries(fact: Fact | None) -> Entries | None:
    if fact is None or fact.entries is not None:
        return fact.entries if fact else None
    shape = fact.static_shape if fact.holds_entries else None
    return None if shape is None else (None,) * math.prod(shape)


def _shape(node: Node, inputs: Inputs, length: int) -> Entries | None:
    dims = inputs[0].dims if inputs[0] else None
    return dims and dims[node.attributes.get("start") : node.attributes.get("end")]


def _size(node: Node, inputs: Inputs, length: int) -> Entries | None:
    shape = inputs[0].static_shape if inputs[0] else None
    return None if shape is None else (math.prod(shape),)


def _unchanged(node: Node, inputs: Inputs, length: int) -> Entries | None:
    return _entries(inputs[0])


def _filled(node: Node, inputs: Inputs, length: int) -> Entries | None:
    value = node.attributes.get("value")
    return (value.item(),) * length if isinstance(value, np.ndarray) and value.size == 1 else None


def _concat(node: Node, inputs: Inputs, length: int) -> Entries | None:
    joined: list[_Entry] = []
    for fact in inputs:
        if (part := _entries(fact)) is None:
            return None
        joined += part
    return tuple(joined)


def _gather(node: Node, inputs: Inputs, length: int) -> Entries | None:
    source, indices = _entries(inputs[0]), _entries(inputs[1])
    if source is None or indices is None:
        return None
    valid = range(-len(source), len(source))
    return tuple(source[i] if isinstance(i, int) and i in valid else None for i in indices)


def _slice(node: Node, inputs: Inputs, length: int) -> Entries | None:
    source, cuts = _entries(inputs[0]), slice_arguments(node, inputs)
    match cuts:
        case [(int(start), int(end), _, int(step))] if source is not None:
            selected = slice_range(len(source), start, end, step)
            return None if selected is None else tuple(source[index] for index in selected)
    return None


def _elementwise(
    combine: Callable[..., _Entry],
) -> Callable[[Node, Inputs, int], Entries | None]:
    def rule(node: Node, inputs: Inputs, length: int) -> Entries | None:
        operands = []
        for fact in inputs:
            entries = _entries(fact)
            if entries is None or len(entries) not in (1, length):
                return None
            operands.append(entries if len(entries) == length else entries * length)
        return tuple(map(combine, *operands))

    return rule


def _arithmetic(
    compute: Callable[[int, int], int | None], neutral: int
) -> Callable[[Node, Inputs, int], Entries | None]:
    def combine(left: _Entry, right: _Entry) -> _Entry:
        if isinstance(left, int) and isinstance(right, int):
            return compute(left, right)
        return left if right == neutral else None

    return _elementwise(combine)


def _divide(left: int, right: int) -> int | None:
    return left // right if left >= 0 and right > 0 else None


def _equal(left: _Entry, right: _Entry) -> _Entry:
    match left, right:
        case int(), int():
            return left == right
        case (Size(), int(number)) | (int(number), Size()) if number < 0:
            return False
    return True if left is right and left is not None else None


def _where(condition: _Entry, if_true: _Entry, if_false: _Entry) -> _Entry:
    if isinstance(condition, int):
        return if_true if condition else if_false
    return None


_RULES: Mapping[str, Callable[[Node, Inputs, int], Entries | None]] = {
    "Add": _arithmetic(operator.add, neutral=0),
    "Cast": _unchanged,
    "Concat": _concat,
    "ConstantOfShape": _filled,
    "Div": _arithmetic(_divide, neutral=1),
    "Equal": _elementwise(_equal),
    "Gather": _gather,
    "Identity": _unchanged,
    "Mul": _arithmetic(operator.mul, neutral=1),
    "Reshape": _unchanged,
    "Shape": _shape,
    "Size": _size,
    "Slice": _slice,
    "Squeeze": _unchanged,
    "Sub": _arithmetic(operator.sub, neutral=0),
    "Unsqueeze": _unchanged,
    "Where": _elementwise(_where),
}
