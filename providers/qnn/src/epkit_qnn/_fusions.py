"""The groups of nodes that are lowered together: the toolkit's fusions, and quantized operators."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from epkit.sdk import Graph, Node, Precision
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.quantization import convert, quantization_of
from epkit_qnn._program import Quantization, Tensor, Type, require
from epkit_qnn._registry import lowerings
from epkit_qnn._values import Values, storage_of, unsigned_codes
from epkit_toolkit import Fusion, Quantized, QuantizedGroup, find_fusions, find_quantized_groups

Group: TypeAlias = Fusion | QuantizedGroup


def find_groups(graph: Graph, *, quantized: bool) -> Iterator[Group]:
    """No two share a node. Whether the backend takes one shows only when it is lowered."""
    taken: set[Node] = set()
    for fusion in find_fusions(graph, lambda node: not isinstance(lowerings.find(node), str)):
        taken.update(fusion.nodes)
        yield fusion
    for group in find_quantized_groups(graph) if quantized else ():
        lowering = lowerings.entries.get(group.operator.op)
        if group.result and lowering and lowering.on_codes and taken.isdisjoint(group.nodes):
            yield group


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
        require(_bias_fits(group), "the bias's scales are not the input's times the weights'")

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


def _bias_fits(group: QuantizedGroup) -> bool:
    """With a scale for each channel, HTP takes the usual ones for granted."""
    x, weights, bias = (np.array(_quantization(each).scales) for each in group.inputs if each)
    return weights.size == bias.size == 1 or np.allclose(bias, x * weights, rtol=1e-3, atol=0)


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
