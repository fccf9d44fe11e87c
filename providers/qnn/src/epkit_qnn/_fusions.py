"""The groups of nodes that are lowered together: the toolkit's fusions, and quantized operators."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from epkit.sdk import Array, Graph, Node, Precision, Value
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.low_bit import low_bit_product
from epkit_qnn._lowering.quantization import convert, quantization_of
from epkit_qnn._program import FLOAT, INT, Quantization, Tensor, Type, Unsupported, require
from epkit_qnn._registry import lowerings
from epkit_qnn._values import NIBBLES, Values, storage_of, unsigned_codes
from epkit_toolkit import Fusion, Quantized, QuantizedGroup, find_fusions, find_quantized_groups


@dataclass(frozen=True)
class NarrowProduct:
    """A MatMul or a Gemm of floats, and the DequantizeLinear of its 4-bit weights."""

    nodes: tuple[Node, Node]
    output: Value
    weights: Quantized


Group: TypeAlias = Fusion | QuantizedGroup | NarrowProduct


def find_groups(graph: Graph, *, quantized: bool) -> Iterator[Group]:
    """No two share a node. Whether the backend takes one shows only when it is lowered."""
    taken: set[Node] = set()
    for fusion in find_fusions(graph, lambda node: not isinstance(lowerings.find(node), str)):
        taken.update(fusion.nodes)
        yield fusion
    for group in find_quantized_groups(graph) if quantized else ():
        lowering = lowerings.entries.get(group.operator.op)
        if not (lowering and lowering.on_codes and taken.isdisjoint(group.nodes)):
            continue
        if product := _narrow_product(group):
            yield product
        elif group.result:
            yield group


def reads_nibbles(group: Group) -> bool:
    return any(value.dtype in NIBBLES for node in group.nodes for value in node.reads())


def _narrow_product(group: QuantizedGroup) -> NarrowProduct | None:
    """`None` also where HTP can compute the whole group on integers."""
    operator = group.operator
    weights = group.inputs[1] if operator.op in ("Gemm", "MatMul") else None
    if weights is None or weights.node not in group.nodes or not weights.codes.is_constant:
        return None
    if weights.codes.dtype not in NIBBLES or weights.codes.rank != 2:
        return None
    is_per_channel = weights.axis is not None and not weights.block_size
    if group.result and group.inputs[0] and is_per_channel and not _zero_points(weights).any():
        return None
    return NarrowProduct((weights.node, operator), next(operator.writes()), weights)


def _zero_points(weights: Quantized) -> Array:
    """For 4-bit codes that have been made signed."""
    assert weights.codes.dtype is not None
    given = weights.zero_point.constant if weights.zero_point else 0
    return np.asarray(np.asarray(given).astype(np.int8) - np.int8(NIBBLES[weights.codes.dtype]))


def lower_narrow(b: Builder, values: Values, group: NarrowProduct) -> Tensor:
    weights, call = group.weights, Call(group.nodes[1], values)
    assert weights.codes.dtype is not None
    codes = np.asarray(weights.codes.constant).astype(np.int8) - NIBBLES[weights.codes.dtype]
    scales, zero_points = np.broadcast_arrays(
        np.asarray(weights.scale.constant, FLOAT), _zero_points(weights)
    )
    columns_axis = 0 if call.attribute("transB") else 1
    if columns_axis:
        codes, scales, zero_points = codes.T, scales.T, zero_points.T
    if weights.block_size:
        require(weights.axis != columns_axis, "its blocks lie across the output channels")
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % weights.block_size)])
    else:
        require(weights.axis in (None, columns_axis), "its scales lie across the output channels")
        scales = np.broadcast_to(scales.reshape(-1, 1), (len(codes), 1))
        zero_points = zero_points.reshape(-1, 1)
    x = b.transpose(call[0], (1, 0)) if call.attribute("transA") else call[0]
    y = b.scale(low_bit_product(b, x, codes, scales, zero_points, 4), call.attribute("alpha", 1))
    bias = call.get(2)
    return b.add(y, b.scale(bias, call.attribute("beta"))) if bias else y


def precision_of(match: Group) -> Precision | None:
    if not isinstance(match, QuantizedGroup) or match.output.dtype is None:
        return None
    return "int8" if match.output.dtype.numpy.itemsize == 1 else "int16"


def _quantization(quantized: Quantized) -> Quantization:
    require(not quantized.block_size, "QNN takes no blocked quantization")
    return quantization_of(quantized.scale, quantized.zero_point, quantized.axis)


def lower_quantized(b: Builder, values: Values, group: QuantizedGroup) -> Tensor:
    assert group.result is not None
    assert group.output.dtype is not None
    storage_of(group.output.dtype)
    operator = group.operator
    dtype, target = unsigned_codes(group.output.dtype.numpy, _quantization(group.result))
    require(target.axis is None, "QNN quantizes activations with one scale")
    require(not group.clip or _saturates_within(dtype, target, group.clip), "its clip matters")

    codes = {}
    for index, source in enumerate(group.inputs):
        if source is not None:
            fits = source.axis in (None, _output_channel_axis(operator, index, source))
            require(fits, "only weights may have several scales, one for each output channel")
            codes[index] = values.codes(source.codes, _quantization(source))
    require(0 in codes, "its first input is not quantized")
    if operator.op in ("Conv", "ConvTranspose", "Gemm") and len(codes) == 3:
        codes[2] = _requantized_bias(*codes.values())

    b.quantized_result = dtype, target
    try:
        results = lowerings.entries[operator.op].lower(b, Call(operator, values, codes))
    finally:
        b.quantized_result = None
    result = results if isinstance(results, Tensor) else results[0]
    assert result is not None
    require(result.quantization and result.contents is None, "it does not compute codes")
    if (result.dtype, result.quantization) == (dtype, target):
        return result
    return convert(b, "Convert", result, Tensor((), dtype, target))


def _requantized_bias(x: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    """With a scale for each channel, HTP takes the bias's to be the input's times the weights'."""
    assert x.quantization is not None
    assert weights.quantization is not None
    assert bias.quantization is not None
    given = bias.quantization
    wanted = np.multiply(x.quantization.scales, weights.quantization.scales)
    if wanted.size == len(given.scales) == 1:
        return bias
    if (
        bias.contents is None
        or bias.shape[-1:] != (bias.size,)
        or wanted.size not in (1, bias.size)
    ):
        raise Unsupported("its bias is not a constant for each channel")
    steps = bias.contents.astype(np.int64) - given.zero_points
    codes = np.rint(steps * np.divide(given.scales, wanted))
    require(np.abs(codes).max() < 2**31, "its bias is too large for the usual scale")
    axis = None if weights.quantization.axis is None else bias.rank - 1
    usual = Quantization(tuple(wanted.tolist()), (0,) * wanted.size, axis)
    return Tensor(bias.shape, INT, usual, codes.astype(INT))


def _output_channel_axis(operator: Node, index: int, source: Quantized) -> int | None:
    """Of a weight or a bias. HTP lays scales along this axis, whichever one it is told."""
    last = (source.codes.rank or 0) - 1
    match operator.op, index:
        case "Conv", 1:
            return 0
        case "ConvTranspose", 1:
            return 1
        case "Gemm", 1:
            return 0 if operator.attributes["transB"] else 1
        case "MatMul", 1 if last == 1:  # A stack of matrices with such scales crashes HTP.
            return 1
        case "Conv" | "ConvTranspose" | "Gemm", 2:
            return last
    return None


def _saturates_within(dtype: Type, quantization: Quantization, bounds: tuple[float, float]) -> bool:
    """Whether quantizing clips at least as much as `bounds` do, which then need no operation."""
    (scale,), (zero_point,) = quantization.scales, quantization.zero_points
    low, high = (np.rint(bound / scale) + zero_point for bound in bounds)
    return bool(low <= 0 and high >= np.iinfo(dtype).max)
