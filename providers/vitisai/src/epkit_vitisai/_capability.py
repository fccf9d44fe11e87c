"""Finding the layers in a quantized graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from epkit.sdk import Claim, Graph, Node, Refusal
from epkit_toolkit import QuantizedGroup, find_quantized_groups, operand, scalar, unknown_features
from epkit_vitisai._layers import QUANTIZE_ADVICE, Fixed, Layer, ShapeUnknown, Unsupported
from epkit_vitisai._limits import check_limits
from epkit_vitisai._operators import CORRECTED, TRANSLATORS
from epkit_vitisai._targets import Target

_CONVERSIONS = ("QuantizeLinear", "DequantizeLinear")
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu")
_LEAKY_SLOPE = 26 / 256


def find_claims(graph: Graph, nodes: Sequence[Node], target: Target) -> Iterator[Claim | Refusal]:
    """A claim for each layer, tagged with it unless its shapes are yet to be known."""
    free = dict.fromkeys(nodes)
    reasons: dict[Node, str] = {}
    found: list[tuple[Layer, Layer | None]] = []
    for group in find_quantized_groups(graph):
        members: Sequence[Node] = [group.operator]
        try:
            outline, factor = _outline(graph, group)
            members = outline.nodes
            if all(node in free for node in members):
                found.append((outline, _complete(outline, factor, target)))
        except Unsupported as error:
            reasons |= dict.fromkeys(members, str(error))

    operators = {outline.operator for outline, _ in found}
    read = {each.node: each for outline, _ in found for each in outline.inputs}
    for outline, layer in found:
        # A DequantizeLinear goes with the first layer that reads it. But if others read it too, it
        # goes with the layer before it, since leaving it to the CPU would cut the partition in two.
        before = [each.node for each in outline.inputs if _feeds_only(graph, each, operators)]
        after = [
            node
            for node in graph.consumers(outline.output.codes)
            if node in read and not _feeds_only(graph, read[node], operators)
        ]
        members = [
            node for node in dict.fromkeys((*before, *outline.nodes, *after)) if node in free
        ]
        for node in members:
            del free[node]
        shape = outline.operator.input(1) if outline.operator.op == "Reshape" else None
        yield Claim(*members, tag=layer, constants=filter(None, [shape]))

    quantized = any(node.op_type in _CONVERSIONS for node in graph.nodes)
    for node in free:
        yield Refusal(node, reasons.get(node) or _general_reason(node, quantized))


def _feeds_only(graph: Graph, source: Fixed, operators: set[Node]) -> bool:
    if source.codes.is_constant:
        return graph.sole_consumer(source.real) is not None
    return not graph.is_output(source.real) and operators.issuperset(graph.consumers(source.real))


def _general_reason(node: Node, quantized: bool) -> str:
    if node.op_type in _CONVERSIONS:
        return unknown_features(node) or "it converts for something that does not run on the DPU"
    if node.op in TRANSLATORS or (node.op in _ACTIVATIONS and not quantized):
        return f"a DPU cannot compute in floats; {QUANTIZE_ADVICE}"
    return _no_such_operator(node)


def _no_such_operator(node: Node) -> str:
    if node.op in _ACTIVATIONS:
        return "a DPU runs an activation only as part of the layer before it"
    return "this operator is not offloaded to a DPU"


def _outline(graph: Graph, group: QuantizedGroup) -> tuple[Layer, float]:
    """All of a layer that does not depend on shapes, and the factor that follows its operator."""
    operator = group.operator
    if operator.op not in TRANSLATORS:
        raise Unsupported(_no_such_operator(operator))
    count = 1 if operator.op == "Reshape" else len(operator.inputs)
    given = [
        each for value, each in zip(operator.inputs[:count], group.inputs, strict=False) if value
    ]
    if not all(given):
        raise Unsupported(f"not all of its inputs are quantized; {QUANTIZE_ADVICE}")
    inputs = tuple(Fixed.of(each.node) for each in given if each)
    for each in inputs:
        _check_agreement(graph, each)

    nodes = [operator]
    factor, activation = 1.0, None
    follower = graph.sole_consumer(operator.output())
    if follower and follower.op == "Mul" and operator.op in CORRECTED:
        factors = [scalar(value) for value in follower.inputs if value and value.is_constant]
        if factors and factors[0] is not None:
            factor = factors[0]
            nodes.append(follower)
    elif follower and (activation := _activation(follower)):
        nodes.append(follower)
    last = graph.sole_consumer(nodes[-1].output())
    if last is None or last.op_type != "QuantizeLinear" or last.domain not in ("", "com.microsoft"):
        raise Unsupported(f"its result is used without being quantized; {QUANTIZE_ADVICE}")
    outline = Layer(
        type=operator.op,
        operator=operator,
        nodes=(*nodes, last),
        inputs=inputs,
        output=Fixed.of(last),
        activation=activation,
    )
    return outline, factor


def _check_agreement(graph: Graph, source: Fixed) -> None:
    producer = graph.producer(source.codes)
    if producer is None or producer.op_type != "QuantizeLinear":
        return
    if scalar(producer.input(1)) != scalar(source.node.input(1)):
        raise Unsupported("an input is quantized with one scale and dequantized with another")


def _activation(node: Node) -> str | None:
    if node.op == "Relu":
        return "relu"
    if node.op == "Clip":
        if (scalar(operand(node, 1)), scalar(operand(node, 2))) != (0, 6):
            raise Unsupported("it is followed by a Clip, which a DPU has only from 0 to 6")
        return "relu6"
    if node.op == "LeakyRelu":
        if node.attributes["alpha"] != _LEAKY_SLOPE:
            raise Unsupported(f"it is followed by a LeakyRelu whose alpha is not {_LEAKY_SLOPE}")
        return "leaky-relu"
    return None


def _complete(outline: Layer, factor: float, target: Target) -> Layer | None:
    try:
        layer = TRANSLATORS[outline.operator.op](outline, factor)
        check_limits(layer, target)
    except ShapeUnknown:
        return None
    return layer
