"""The building blocks of pattern matchers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import zip_longest
from typing import TypeVar

import numpy as np

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ops.operands import scalar
from epkit_graph.support.frozen import frozen

_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16)


@frozen(kw_only=True)
class Match:
    """Nodes that together compute `output`. Nothing else uses the values between them."""

    nodes: tuple[Node, ...]
    output: Value


class Mismatch(Exception):
    """Ends an attempt to match."""


_Match = TypeVar("_Match", bound=Match)


def matches_at(
    graph: Graph, anchor: Node, matchers: Iterable[Callable[[Graph, Node], _Match]]
) -> Iterator[_Match]:
    """Try each matcher at a node. Patterns are matched only in floating-point arithmetic."""
    for matcher in matchers:
        result = anchor.output()
        if result is None or result.dtype not in _FLOATS:
            return
        try:
            match = matcher(graph, anchor)
        except Mismatch:
            continue
        yield match


def expect(condition: object) -> None:
    if not condition:
        raise Mismatch


def present(value: Value | None) -> Value:
    if value is None:
        raise Mismatch
    return value


def changes_nothing(node: Node) -> bool:
    """Whether it is an Identity, or a Cast to its input's type. Exporters leave many of both."""
    source, result = node.input(0), node.output()
    if node.op not in ("Identity", "Cast") or source is None or result is None:
        return False
    return source.dtype is not None and source.dtype is result.dtype


def broadcasts_into(small: Value, large: Value) -> bool:
    """Whether broadcasting the two is certain to give the shape of `large`."""
    if small.shape is None or len(small.shape) > (large.rank or 0):
        return False
    sizes = zip(reversed(small.shape), reversed(large.shape or ()), strict=False)
    return all(size == 1 or (isinstance(size, int) and size == other) for size, other in sizes)


def number(value: Value | None, beside: Value) -> float | None:
    """The number in a one-element constant, provided that it broadcasts into `beside`."""
    if value is None or not value.is_constant or not broadcasts_into(value, beside):
        return None
    contents = scalar(value)
    return None if contents is None else float(contents)


def scaling(node: Node) -> tuple[Value, float] | None:
    """For a node that multiplies or divides by a number: its operand and the factor."""
    if node.op not in ("Mul", "Div"):
        return None
    left, right = present(node.input(0)), present(node.input(1))
    if factor := number(right, left):
        return left, factor if node.op == "Mul" else 1 / factor
    if node.op == "Mul" and (factor := number(left, right)):
        return right, factor
    return None


class Matcher:
    """Walks a graph from an anchor. To take a node is to add it to the match."""

    def __init__(self, graph: Graph, anchor: Node) -> None:
        self.graph = graph
        self._nodes = {anchor: None}

    def take(self, node: Node) -> Node:
        self._nodes[node] = None
        return node

    def producer(self, value: Value | None, *ops: str) -> Node | None:
        """Take the node that computes `value`, if it is one of `ops`."""
        skipped = []
        node = self.graph.producer(value)
        while node is not None and changes_nothing(node):
            skipped.append(node)
            node = self.graph.producer(node.input(0))
        if node is None or node.op not in ops:
            return None
        self._nodes.update(dict.fromkeys(skipped))
        return self.take(node)

    def back(self, value: Value | None, *ops: str) -> Node:
        """Like `producer`, but anything else is a mismatch."""
        node = self.producer(value, *ops)
        if node is None:
            raise Mismatch
        return node

    def skip_copies(self, value: Value) -> Value:
        """Take the nodes after `value` that change nothing, and give their result."""
        while (node := self.graph.sole_consumer(value)) and changes_nothing(node):
            value = present(self.take(node).output())
        return value

    def forward(self, value: Value, *ops: str) -> Node:
        """Take the only node that reads `value`, which must be one of `ops`."""
        node = self.graph.sole_consumer(value)
        if node is None or node.op not in ops:
            raise Mismatch
        return self.take(node)

    def polynomial(self, value: Value, x: Value, *, depth: int) -> list[float]:
        """Take the nodes that compute `value` as a polynomial in `x`, at most `depth` in a row.

        Returns the coefficients, from the constant term up.
        """
        if value is x:
            return [0.0, 1.0]
        if (constant := number(value, x)) is not None:
            expect(math.isfinite(constant))
            return [constant]
        expect(depth > 0)
        node = self.back(value, "Add", "Mul", "Div", "Pow")
        left = self.polynomial(present(node.input(0)), x, depth=depth - 1)
        right = self.polynomial(present(node.input(1)), x, depth=depth - 1)
        if node.op == "Add":
            return [a + b for a, b in zip_longest(left, right, fillvalue=0.0)]
        if node.op == "Div":
            expect(len(right) == 1 and right[0] != 0)
            return [a / right[0] for a in left]
        if node.op == "Pow":
            expect(right in ([2.0], [3.0]))
            right = left if right == [2.0] else list(np.convolve(left, left))
        return [float(coefficient) for coefficient in np.convolve(left, right)]

    def finish(self, output: Value, *operands: Value | None) -> tuple[Node, ...]:
        """The nodes taken, after checking that `output` is their only result used elsewhere.

        The match's `operands` must be computed by other nodes, since the taken ones will not run.
        """
        expect(not any(self.graph.producer(operand) in self._nodes for operand in operands))
        for node in self._nodes:
            for value in node.writes():
                if value is not output:
                    expect(not self.graph.is_output(value))
                    expect(all(reader in self._nodes for reader in self.graph.consumers(value)))
        return tuple(self._nodes)


def other_input(node: Node, value: Value) -> Value:
    """The operand of a binary node that is not `value`."""
    return present(node.input(1) if node.input(0) is value else node.input(0))
