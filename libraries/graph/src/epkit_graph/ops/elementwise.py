"""Operators that map each element on its own, or pairs of elements that broadcast."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array, DataType
from epkit_graph.ops.dims import (
    broadcast,
)
from epkit_graph.ops.facts import (
    Dims,
    Entries,
    Entry,
    Inputs,
    Size,
    dims_of,
    entries_of,
)
from epkit_graph.ops.rule import Rule, Rules, same_entries


def _comparison_shape(node: Node, inputs: Inputs) -> Dims | None:
    left, right = dims_of(inputs, 0), dims_of(inputs, 1)
    return None if left is None or right is None else broadcast(left, right)


def _entrywise(
    combine: Callable[..., Entry],
) -> Callable[[Node, Inputs, int], Entries | None]:
    def rule(node: Node, inputs: Inputs, length: int) -> Entries | None:
        operands = []
        for fact in inputs:
            entries = entries_of(fact)
            if entries is None or len(entries) not in (1, length):
                return None
            operands.append(entries if len(entries) == length else entries * length)
        return tuple(map(combine, *operands))

    return rule


def _arithmetic_entries(
    compute: Callable[[int, int], int | None], neutral: int
) -> Callable[[Node, Inputs, int], Entries | None]:
    """An unknown size stays the same size if the right operand is `neutral`."""

    def combine(left: Entry, right: Entry) -> Entry:
        if isinstance(left, int) and isinstance(right, int):
            return compute(left, right)
        return left if right == neutral else None

    return _entrywise(combine)


def _divide_entry(left: int, right: int) -> int | None:
    return left // right if left >= 0 and right > 0 else None


def _equal_entry(left: Entry, right: Entry) -> Entry:
    match left, right:
        case int(), int():
            return left == right
        case (Size(), int(number)) | (int(number), Size()) if number < 0:
            return False
    return True if left is right and left is not None else None


def _where_entry(condition: Entry, if_true: Entry, if_false: Entry) -> Entry:
    if isinstance(condition, int):
        return if_true if condition else if_false
    return None


def _compute_div(node: Node, a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _compute_mod(node: Node, a: Array, b: Array) -> Any:
    return np.fmod(a, b) if node.attributes["fmod"] else np.mod(a, b)


def _compute_cast(node: Node, x: Array) -> Array:
    return x.astype(DataType(node.attributes["to"]).numpy)


def _compute_clip(
    node: Node, x: Array, low: Array | None = None, high: Array | None = None
) -> Array:
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _unary(function: Callable[[Array], Any]) -> Callable[..., Any]:
    return lambda node, x: function(x).astype(x.dtype)


def _folded(function: Callable[[Array, Array], Any]) -> Callable[..., Any]:
    return lambda node, *inputs: functools.reduce(function, inputs)


RULES: Rules = {
    "Abs": Rule(compute=_unary(np.abs)),
    "Add": Rule(entries=_arithmetic_entries(operator.add, 0), compute=_folded(np.add)),
    "And": Rule(compute=_folded(np.logical_and)),
    "Cast": Rule(entries=same_entries, compute=_compute_cast),
    "CastLike": Rule(compute=lambda node, x, like: x.astype(like.dtype)),
    "Ceil": Rule(compute=_unary(np.ceil)),
    "Clip": Rule(compute=_compute_clip),
    "Div": Rule(entries=_arithmetic_entries(_divide_entry, 1), compute=_compute_div),
    "Equal": Rule(entries=_entrywise(_equal_entry), compute=_folded(np.equal)),
    "Floor": Rule(compute=_unary(np.floor)),
    "Greater": Rule(compute=_folded(np.greater)),
    "GreaterOrEqual": Rule(shape=_comparison_shape, compute=_folded(np.greater_equal)),
    "Less": Rule(compute=_folded(np.less)),
    "LessOrEqual": Rule(shape=_comparison_shape, compute=_folded(np.less_equal)),
    "Max": Rule(compute=_folded(np.maximum)),
    "Min": Rule(compute=_folded(np.minimum)),
    "Mod": Rule(compute=_compute_mod),
    "Mul": Rule(entries=_arithmetic_entries(operator.mul, 1), compute=_folded(np.multiply)),
    "Neg": Rule(compute=_unary(np.negative)),
    "Not": Rule(compute=_unary(np.logical_not)),
    "Or": Rule(compute=_folded(np.logical_or)),
    "Reciprocal": Rule(compute=_unary(np.reciprocal)),
    "Sqrt": Rule(compute=_unary(np.sqrt)),
    "Sub": Rule(entries=_arithmetic_entries(operator.sub, 0), compute=_folded(np.subtract)),
    "Where": Rule(
        entries=_entrywise(_where_entry), compute=lambda node, *inputs: np.where(*inputs)
    ),
}
