"""Quantized operators. A value that is nearly halfway between two codes may round to either."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.arithmetic import Arithmetic
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.operators.products import conv, matmul
from epkit_tools.conformance._graphs.operators.registry import Call, rule

_INTEGERS = Arithmetic(error=0, smallest=0, largest=np.inf)
_ZERO = Bounds.exactly(0)


def _spread(parameter: Bounds | None, x: Bounds, axis: int, block_size: int = 0) -> Bounds:
    """A scale or a zero point, in a shape that broadcasts to `x`."""

    def spread(values: Array) -> Array:
        if block_size:
            return np.asarray(values.take(np.arange(x.shape[axis]) // block_size, axis))
        if values.size == 1:
            return values.reshape(())
        return values.reshape(-1, *[1] * (len(x.shape) - 1 - axis % len(x.shape)))

    return (parameter or _ZERO).map(spread)


def _granular(call: Call, x: Bounds, *parameters: Bounds | None) -> list[Bounds]:
    return [_spread(p, x, call.get("axis", 1), call.get("block_size", 0)) for p in parameters]


def _codes(call: Call, x: Bounds, scale: Bounds, zero: Bounds, dtype: np.dtype[Any]) -> Bounds:
    """ONNX does not say what NaN becomes."""
    # A kernel may add the zero point before it rounds.
    ratio = call.math.rounded(call.math.divide(x, scale), zero.magnitude)
    ratio, limits = ratio.opened(ratio.nan), ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    low = np.rint(ratio.low) + zero.low - call.math.steps
    high = np.rint(ratio.high) + zero.high + call.math.steps
    return Bounds(low, high).map(lambda end: np.clip(end, limits.min, limits.max))


@rule("QuantizeLinear")
def _quantize(call: Call, x: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    scale, zero = _granular(call, x, scale, zero)
    return _codes(call, x, scale, zero, call.node.dtypes[0])


@rule("DequantizeLinear")
def _dequantize(call: Call, x: Bounds, scale: Bounds, zero: Bounds | None = None) -> Bounds:
    scale, zero = _granular(call, x, scale, zero)
    real = call.math.multiply(_INTEGERS.subtract(x, zero), scale)
    codes = call.node.inputs[0]
    if codes is None or not call.get("block_size"):
        return real
    # Kernels for blocked weights sum the raw codes, and subtract the zero point afterwards.
    bits = ml_dtypes.iinfo(codes.dtype).bits  # type: ignore[no-untyped-call]
    return call.math.rounded(real, scale.magnitude * 2**bits)


@rule("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call, x: Bounds) -> list[Bounds]:
    x = x.opened(x.nan)
    least, most = x.map(lambda end: end.min(initial=0)), x.map(lambda end: end.max(initial=0))
    scale = call.math.scale(call.math.subtract(most, least), 1 / 255)
    scale = scale.opened(np.asarray(not x.is_finite or scale.low <= 0))
    zero = _codes(call, least.negated(), scale, _ZERO, call.node.dtypes[0])
    return [_codes(call, x, scale, zero, call.node.dtypes[0]), scale, zero]


@rule("ConvInteger", "MatMulInteger")
def _integer_product(
    call: Call, a: Bounds, b: Bounds, a_zero: Bounds | None = None, b_zero: Bounds | None = None
) -> Bounds:
    product, axis = (conv, 0) if "Conv" in call.node.op else (matmul, -1)
    a = _INTEGERS.subtract(a, _spread(a_zero, a, 0))
    b = _INTEGERS.subtract(b, _spread(b_zero, b, axis))
    return product(call._replace(math=_INTEGERS), a, b)


@rule("QLinearConv", "QLinearMatMul")
def _quantized_product(call: Call, *inputs: Bounds) -> Bounds:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero, *bias = inputs
    sums = _integer_product(call, a, b, a_zero, b_zero)
    axis = 1 if "Conv" in call.node.op else -1
    if bias:
        sums = call.math.add(sums, _spread(bias[0], sums, axis))
    real = call.math.multiply(call.math.multiply(sums, a_scale), _spread(b_scale, sums, axis))
    return _codes(call, real, y_scale, y_zero, call.node.dtypes[0])
