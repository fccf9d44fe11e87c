"""GELU, spelt out with Erf or with its approximation by Tanh."""

from __future__ import annotations

import math
from itertools import zip_longest

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ir.half_constants import WidenedConstant
from epkit_graph.support.frozen import frozen
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import (
    Match,
    Matcher,
    Mismatch,
    expect,
    number,
    other_input,
    present,
    scaling,
)

ANCHORS = ("Erf", "Tanh")

# The function's argument as a polynomial in x, from the constant term up.
_GELU_ARGUMENTS = {
    "Erf": (0.0, math.sqrt(0.5)),
    "Tanh": (0.0, math.sqrt(2 / math.pi), 0.0, 0.044715 * math.sqrt(2 / math.pi)),
}
# How far an exporter's rounding may have moved a coefficient.
_TOLERANCES: dict[DataType | None, float] = {
    DataType.DOUBLE: 1e-15,
    DataType.FLOAT16: 2e-3,
    DataType.BFLOAT16: 2e-2,
}
_FLOAT_TOLERANCE = 1e-6
_MAX_DEPTH = 6


@frozen(kw_only=True)
class GeluMatch(Match):
    """ONNX's Gelu. `approximate` is `"none"` or `"tanh"`."""

    x: Value
    approximate: str


def fuse(graph: Graph, function: Node) -> Fusion:
    match = match_gelu(graph, function)
    return replace_by(match, "Gelu", 20, match.x, approximate=match.approximate)


def match_gelu(graph: Graph, function: Node) -> GeluMatch:
    """Match `0.5 * x * (1 + function(...))`, with the two products grouped in any way."""
    matcher = Matcher(graph, function)
    result = present(function.output())
    plus_one = matcher.forward(result, "Add")
    expect(number(other_input(plus_one, result), result) == 1)
    gate = present(plus_one.output())

    first = matcher.forward(gate, "Mul", "Div")
    partial = present(first.output())
    if scaling(first) == (gate, 0.5):
        last = matcher.forward(partial, "Mul")
        x = other_input(last, partial)
    else:
        expect(first.op == "Mul")
        x = other_input(first, gate)
        following = graph.sole_consumer(partial)
        if following and scaling(following) == (partial, 0.5):
            last = matcher.take(following)
        else:
            halved = scaling(matcher.back(x, "Mul", "Div"))
            if halved is None or halved[1] != 0.5:
                raise Mismatch
            last, x = first, halved[0]

    found = matcher.polynomial(present(function.input(0)), x, depth=_MAX_DEPTH)
    output = present(last.output())
    nodes = matcher.finish(output, x)
    tolerance = _TOLERANCES.get(_declared_type(nodes) or x.dtype, _FLOAT_TOLERANCE)
    pairs = zip_longest(found, _GELU_ARGUMENTS[function.op], fillvalue=0.0)
    expect(all(math.isclose(a, b, rel_tol=tolerance) for a, b in pairs))
    approximate = "tanh" if function.op == "Tanh" else "none"
    return GeluMatch(nodes=nodes, output=output, x=x, approximate=approximate)


def _declared_type(nodes: tuple[Node, ...]) -> DataType | None:
    """The type in which the model wrote the constants of these nodes, if they were widened."""
    values = (value for node in nodes for value in node.reads())
    return next((value.declared for value in values if isinstance(value, WidenedConstant)), None)
