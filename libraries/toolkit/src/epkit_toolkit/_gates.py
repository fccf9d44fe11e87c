"""Activations in which x is multiplied by a function of itself: GELU and Swish."""

from __future__ import annotations

import math
from itertools import zip_longest

import numpy as np

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ir.half_constants import WidenedConstant
from epkit_graph.support.frozen import frozen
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


@frozen(kw_only=True)
class SwishMatch(Match):
    """`x * sigmoid(alpha * x)`"""

    x: Value
    alpha: float


def match_gelu(graph: Graph, function: Node) -> GeluMatch:
    """From the Erf or Tanh. The two products may be grouped in any way."""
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

    found = _polynomial(matcher, present(function.input(0)), x, _MAX_DEPTH)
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


def match_swish(graph: Graph, sigmoid: Node) -> SwishMatch:
    matcher = Matcher(graph, sigmoid)
    gate = present(sigmoid.output())
    product = matcher.forward(gate, "Mul")
    x = other_input(product, gate)
    found = _polynomial(matcher, present(sigmoid.input(0)), x, 1)
    expect(len(found) == 2 and found[0] == 0)
    output = present(product.output())
    return SwishMatch(nodes=matcher.finish(output, x), output=output, x=x, alpha=found[1])


def _polynomial(matcher: Matcher, value: Value, x: Value, depth: int) -> list[float]:
    """The coefficients of `value` as a polynomial in `x`, from the constant term up."""
    if value is x:
        return [0.0, 1.0]
    if (constant := number(value, x)) is not None:
        expect(math.isfinite(constant))
        return [constant]
    expect(depth > 0)
    node = matcher.back(value, "Add", "Mul", "Div", "Pow")
    left = _polynomial(matcher, present(node.input(0)), x, depth - 1)
    right = _polynomial(matcher, present(node.input(1)), x, depth - 1)
    if node.op == "Add":
        return [a + b for a, b in zip_longest(left, right, fillvalue=0.0)]
    if node.op == "Div":
        expect(len(right) == 1 and right[0] != 0)
        return [a / right[0] for a in left]
    if node.op == "Pow":
        expect(right in ([2.0], [3.0]))
        right = left if right == [2.0] else list(np.convolve(left, left))
    return [float(coefficient) for coefficient in np.convolve(left, right)]
