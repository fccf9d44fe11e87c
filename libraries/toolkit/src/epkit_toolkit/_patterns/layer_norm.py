"""Layer and RMS normalisation, spelt out in elementary operators."""

from __future__ import annotations

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ops.operands import operand
from epkit_graph.support.frozen import frozen
from epkit_toolkit._fusions import Fusion, replace_by
from epkit_toolkit._matching import (
    Match,
    Matcher,
    Mismatch,
    broadcasts_into,
    expect,
    number,
    other_input,
    present,
)

ANCHORS = ("Sqrt",)


@frozen(kw_only=True)
class LayerNormMatch(Match):
    """ONNX's LayerNormalization if `centered`, else RMSNormalization with an optional bias.

    `axis` is negative. `scale` and `bias` are constants that broadcast into `x`, where present.
    """

    x: Value
    scale: Value | None
    bias: Value | None
    axis: int
    epsilon: float
    centered: bool


def fuse(graph: Graph, root: Node) -> Fusion:
    match = match_layer_norm(graph, root)
    x, scale, bias = match.x, match.scale, match.bias
    stash_type = int(DataType.DOUBLE if x.dtype is DataType.DOUBLE else DataType.FLOAT)
    common = {"axis": match.axis, "epsilon": match.epsilon}
    if scale and match.centered:
        inputs = (x, scale, bias) if bias else (x, scale)
        return replace_by(match, "LayerNormalization", 17, *inputs, **common, stash_type=stash_type)
    if scale and not bias:
        return replace_by(match, "RMSNormalization", 23, x, scale, **common, stash_type=stash_type)
    # ONNX's operators need a scale, and RMSNormalization takes no bias.
    common["centered"] = int(match.centered)
    return replace_by(match, "epkit.fused.Normalization", 1, x, scale, bias, **common)


def match_layer_norm(graph: Graph, root: Node) -> LayerNormMatch:
    """`root` is the Sqrt of the variance."""
    matcher = Matcher(graph, root)
    shifted = matcher.back(root.input(0), "Add")
    variance, addend = present(shifted.input(0)), present(shifted.input(1))
    if variance.is_constant:
        variance, addend = addend, variance
    epsilon = number(addend, variance)
    if epsilon is None:
        raise Mismatch
    squares, axis = _mean_of(matcher, variance)
    deviation = _base_of_square(matcher, squares)
    numerator, output = _quotient(matcher, present(root.output()))

    x = _uncentered(graph, deviation, axis)
    if x is None:
        expect(numerator is deviation)
    else:
        # Some exporters subtract the mean twice, once for each use.
        for difference in (deviation, numerator):
            expect(_uncentered(graph, difference, axis) is x)
            _mean_of(matcher, present(matcher.back(difference, "Sub").input(1)))
    scale, output = _constant_step(matcher, output, "Mul")
    bias, output = _constant_step(matcher, output, "Add")
    return LayerNormMatch(
        nodes=matcher.finish(output, x or deviation),
        output=output,
        x=x or deviation,
        scale=scale,
        bias=bias,
        axis=axis,
        epsilon=epsilon,
        centered=x is not None,
    )


def _mean_of(matcher: Matcher, mean: Value) -> tuple[Value, int]:
    """The operand of a mean over trailing axes that are kept, and the first of those axes."""
    node = matcher.back(mean, "ReduceMean")
    source = present(node.input(0))
    listed = present(operand(node, 1)).constant
    if listed is None or listed.ndim != 1 or listed.size == 0:
        raise Mismatch
    expect(node.attributes.get("keepdims", 1) == 1)
    axes = sorted(axis if axis < 0 else axis - (source.rank or 0) for axis in listed.tolist())
    expect(axes == list(range(-len(axes), 0)))
    return source, axes[0]


def _base_of_square(matcher: Matcher, square: Value) -> Value:
    node = matcher.back(square, "Pow", "Mul")
    base = present(node.input(0))
    expect(node.input(1) is base if node.op == "Mul" else number(node.input(1), base) == 2)
    return base


def _quotient(matcher: Matcher, divisor: Value) -> tuple[Value, Value]:
    """The numerator and the result of the division by `divisor`."""
    node = matcher.forward(divisor, "Div", "Reciprocal")
    if node.op == "Div":
        expect(node.input(1) is divisor)
        if number(node.input(0), divisor) != 1:
            return present(node.input(0)), present(node.output())
    inverse = present(node.output())
    product = matcher.forward(inverse, "Mul")
    return other_input(product, inverse), present(product.output())


def _uncentered(graph: Graph, deviation: Value, axis: int) -> Value | None:
    """The x for which `deviation` is x less its mean from `axis` on, if there is one."""
    node = graph.producer(deviation)
    if node is None or node.op != "Sub":
        return None
    try:
        source, mean_axis = _mean_of(Matcher(graph, node), present(node.input(1)))
    except Mismatch:
        return None
    return source if source is node.input(0) and mean_axis == axis else None


def _constant_step(matcher: Matcher, value: Value, op: str) -> tuple[Value | None, Value]:
    """Take a following `op` with a constant, if there is one. Gives that and the new result."""
    node = matcher.graph.sole_consumer(value)
    if node is None or node.op != op:
        return None, value
    other = other_input(node, value)
    if not other.is_constant or not broadcasts_into(other, value):
        return None, value
    return other, present(matcher.take(node).output())
