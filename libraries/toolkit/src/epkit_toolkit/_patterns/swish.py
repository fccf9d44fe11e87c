"""Swish, spelt out as `x * Sigmoid(alpha * x)`."""

from __future__ import annotations

from epkit.sdk import Graph, Node, Value
from epkit_graph.support.frozen import frozen
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import Match, Matcher, expect, other_input, present

ANCHORS = ("Sigmoid",)


@frozen(kw_only=True)
class SwishMatch(Match):
    """`x * sigmoid(alpha * x)`"""

    x: Value
    alpha: float


def fuse(graph: Graph, sigmoid: Node) -> Fusion:
    match = match_swish(graph, sigmoid)
    return replace_by(match, "Swish", 24, match.x, alpha=match.alpha)


def match_swish(graph: Graph, sigmoid: Node) -> SwishMatch:
    matcher = Matcher(graph, sigmoid)
    gate = present(sigmoid.output())
    product = matcher.forward(gate, "Mul")
    x = other_input(product, gate)
    found = matcher.polynomial(present(sigmoid.input(0)), x, depth=1)
    expect(len(found) == 2 and found[0] == 0)
    output = present(product.output())
    return SwishMatch(nodes=matcher.finish(output, x), output=output, x=x, alpha=found[1])
