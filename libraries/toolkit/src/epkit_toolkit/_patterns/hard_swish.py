"""HardSwish as exporters spell it before opset 14.

That is `x * HardSigmoid(x)`, or `x * Clip(x + 3, 0, 6) / 6` with the division before or after the
product.
"""

from __future__ import annotations

import math

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ops.operands import operand, scalar
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import (
    Match,
    Matcher,
    changes_nothing,
    expect,
    number,
    other_input,
    present,
    scaling,
)

ANCHORS = ("Clip", "HardSigmoid")


def fuse(graph: Graph, anchor: Node) -> Fusion:
    matcher = Matcher(graph, anchor)
    x, factor = _clip(matcher, anchor) if anchor.op == "Clip" else _hard_sigmoid(anchor)
    # From here on, the gate is `factor * clip(x / 6 + 0.5, 0, 1)`, and the factor must end as 1.
    gate, factor = _scaled(matcher, present(anchor.output()), factor)
    gate = matcher.skip_copies(gate)
    product = matcher.forward(gate, "Mul")
    expect(_original(graph, other_input(product, gate)) is _original(graph, x))
    output = present(product.output())
    if not _is_one(factor, x):
        output, factor = _scaled(matcher, output, factor)
    expect(_is_one(factor, x))
    return replace_by(Match(nodes=matcher.finish(output, x), output=output), "HardSwish", 22, x)


def _hard_sigmoid(node: Node) -> tuple[Value, float]:
    """The operand, and the largest value of the gate."""
    x = present(node.input(0))
    expect(_is_one(node.attributes["alpha"] * 6, x) and node.attributes["beta"] == 0.5)
    return x, 1


def _clip(matcher: Matcher, node: Node) -> tuple[Value, float]:
    """The x of `Clip(x + 3, 0, 6)`, and the largest value of the gate."""
    expect(scalar(operand(node, 1)) == 0 and scalar(operand(node, 2)) == 6)
    # If others read the sum too, the Add stays in the graph for them, outside the match.
    is_shared = matcher.graph.sole_consumer(node.input(0)) is None
    shift = (Matcher(matcher.graph, node) if is_shared else matcher).back(node.input(0), "Add")
    x, addend = present(shift.input(0)), present(shift.input(1))
    if x.is_constant:
        x, addend = addend, x
    expect(number(addend, x) == 3)
    return x, 6


def _scaled(matcher: Matcher, value: Value, factor: float) -> tuple[Value, float]:
    """Take a following multiplication by a number, if there is one, and add it to `factor`."""
    value = matcher.skip_copies(value)
    node = matcher.graph.sole_consumer(value)
    scaled = scaling(node) if node else None
    if node is None or scaled is None:
        return value, factor
    return present(matcher.take(node).output()), factor * scaled[1]


def _original(graph: Graph, value: Value) -> Value:
    """The value that this one is a copy of, or else itself."""
    while (node := graph.producer(value)) and changes_nothing(node):
        value = present(node.input(0))
    return value


def _is_one(factor: float, x: Value) -> bool:
    """Allows for the rounding of 1/6, which doubles must not be given in single precision."""
    return math.isclose(factor, 1, rel_tol=1e-15 if x.dtype is DataType.DOUBLE else 1e-6)
