"""LeakyRelu, spelt out as `Max(x, alpha * x)`."""

from __future__ import annotations

from epkit.sdk import DataType, Graph, Node
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import Match, Matcher, Mismatch, expect, present, scaling

ANCHORS = ("Max",)


def fuse(graph: Graph, maximum: Node) -> Fusion:
    expect(len(maximum.inputs) == 2)
    output = present(maximum.output())
    expect(output.dtype is not DataType.DOUBLE)  # The attribute alpha has only single precision.
    for x, scaled in (maximum.inputs, maximum.inputs[::-1]):
        matcher = Matcher(graph, maximum)
        product = matcher.producer(scaled, "Mul")
        operand, alpha = (product and scaling(product)) or (None, 0.0)
        if operand is x and 0 < alpha <= 1:
            match = Match(nodes=matcher.finish(output, x), output=output)
            return replace_by(match, "LeakyRelu", 16, x, alpha=alpha)
    raise Mismatch
