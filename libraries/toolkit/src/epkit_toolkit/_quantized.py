"""Finding operators that a quantizer has wrapped in DequantizeLinear and QuantizeLinear."""

from __future__ import annotations

import math
from collections.abc import Iterator

from epkit.sdk import Graph, Node, Value
from epkit_graph.ops.microsoft import unknown_features
from epkit_graph.ops.operands import operand, scalar
from epkit_graph.support.frozen import frozen
from epkit_toolkit._matching import Match

_QUANTIZE = ("QuantizeLinear", "com.microsoft.QuantizeLinear")
_DEQUANTIZE = ("DequantizeLinear", "com.microsoft.DequantizeLinear")


@frozen(kw_only=True)
class Quantized:
    """A tensor that stands for `(codes - zero_point) * scale`. Its parameters are constants.

    Attributes:
        node: The DequantizeLinear that reads the codes, or the QuantizeLinear that writes them.
        axis: The axis, counted from the front, along which the parameters vary. `None` if there is
            one scale for the whole tensor.
        block_size: How many indices along that axis share a scale, or 0 if the scale is a vector.
    """

    node: Node
    codes: Value
    scale: Value
    zero_point: Value | None
    axis: int | None
    block_size: int


@frozen(kw_only=True)
class QuantizedGroup(Match):
    """An operator with dequantized inputs, and the quantization of its result.

    `nodes` leaves out a DequantizeLinear that has other readers too.

    Attributes:
        inputs: For each input of the operator, what it is dequantized from, or `None`.
        clip: The bounds of a Relu or a Clip between the operator and its QuantizeLinear.
        result: `None` unless quantizing is all that is done with the result. Then `output` is the
            operator's own.
    """

    operator: Node
    inputs: tuple[Quantized | None, ...]
    clip: tuple[float, float] | None
    result: Quantized | None


def find_quantized_groups(graph: Graph) -> Iterator[QuantizedGroup]:
    """Each operator with a single result that reads something dequantized. No two share a node.

    Whether a group can run in integers is for the provider to judge, from its operator and types.
    """
    taken: set[Node] = set()
    for node in graph.nodes:
        output = node.output()
        if node in taken or node.op in (*_QUANTIZE, *_DEQUANTIZE):
            continue
        inputs = tuple(_dequantized_from(graph, value) for value in node.inputs)
        if output is None or any(node.outputs[1:]) or not any(inputs):
            continue
        own = [each.node for each in inputs if each and _only_feeds(graph, each.node, node)]
        followers, clip, result = _quantization_of(graph, output)
        nodes = tuple(dict.fromkeys((*own, node, *followers)))
        taken.update(nodes)
        yield QuantizedGroup(
            nodes=nodes,
            output=result.codes if result else output,
            operator=node,
            inputs=inputs,
            clip=clip,
            result=result,
        )


def _only_feeds(graph: Graph, source: Node, reader: Node) -> bool:
    """Whether the result of `source` is an input of `reader`, and used in no other way."""
    value = source.output()
    return graph.sole_consumer(value) is reader and value not in reader.captures


def _dequantized_from(graph: Graph, value: Value | None) -> Quantized | None:
    node = graph.producer(value)
    return _describe(node, node.input(0)) if node and node.op in _DEQUANTIZE else None


def _quantization_of(
    graph: Graph, value: Value
) -> tuple[tuple[Node, ...], tuple[float, float] | None, Quantized | None]:
    followers: list[Node] = []
    reader = graph.sole_consumer(value)
    clip = _bounds(reader) if reader else None
    if reader and clip:
        followers.append(reader)
        reader = graph.sole_consumer(reader.output())
    # With constant parameters, the value can only be what the node quantizes.
    result = _describe(reader, reader.output()) if reader and reader.op in _QUANTIZE else None
    return ((*followers, result.node), clip, result) if result else ((), None, None)


def _bounds(node: Node) -> tuple[float, float] | None:
    if node.op == "Relu":
        return 0.0, math.inf
    if node.op != "Clip":
        return None
    given = operand(node, 1), operand(node, 2)
    low = scalar(given[0]) if given[0] else -math.inf
    high = scalar(given[1]) if given[1] else math.inf
    return None if low is None or high is None or not low <= high else (float(low), float(high))


def _describe(node: Node, codes: Value | None) -> Quantized | None:
    scale, zero_point = node.input(1), node.input(2)
    if codes is None or scale is None or not scale.is_constant:
        return None
    if unknown_features(node, supported=["block_size"]):
        return None
    single = ((), (1,))
    if zero_point is not None:
        fits = zero_point.shape == scale.shape or (
            zero_point.shape in single and scale.shape in single
        )
        if not fits or not zero_point.is_constant or zero_point.dtype is not codes.dtype:
            return None
    axis, block_size = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)
    if scale.shape in single:
        axis, block_size = None, 0
    elif (axis := _checked_axis(codes, scale, axis, block_size)) is None:
        return None
    return Quantized(
        node=node, codes=codes, scale=scale, zero_point=zero_point, axis=axis, block_size=block_size
    )


def _checked_axis(codes: Value, scale: Value, axis: object, block_size: object) -> int | None:
    """The axis, provided that the scale is certain to fit the codes along it."""
    shape = codes.shape
    if not shape or not isinstance(axis, int) or not isinstance(block_size, int) or block_size < 0:
        return None
    index = 0 if len(shape) == 1 and axis == 1 else axis + len(shape) * (axis < 0)
    if not 0 <= index < len(shape) or not isinstance(size := shape[index], int):
        return None
    if not block_size:
        return index if scale.shape == (size,) else None
    blocks = (*shape[:index], -(-size // block_size), *shape[index + 1 :])
    return index if scale.shape == blocks else None
