"""Quantizing, dequantizing, and the operators on quantized tensors."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, finite_range, is_float, require
from epkit_toolkit._decompositions.rules import Results, rewrites


def _spread(parameter: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """A scale or a zero point, shaped to broadcast over `x`."""
    require(block_size >= 0)
    if parameter.rank == 0 or parameter.value.shape == (1,):
        return parameter.reshape()
    if not block_size:
        require(parameter.rank == 1)
        return parameter.along(x.axis(axis), x.rank)
    require(parameter.rank == x.rank)
    return parameter.take(x.builder.positions(x.size(axis)) // block_size, axis)


def _decoded(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    y = codes.cast(zero.dtype) - zero if zero else codes
    return y.cast(scale.dtype) * scale


def dequantize_blocks(
    codes: Tensor, scale: Tensor, zero: Tensor | None, axis: int, block_size: int
) -> Tensor:
    """Whole blocks get an axis of their own, so that no scale is repeated in memory."""
    if zero and zero.dtype is not DataType.INT32:  # Floats would round those before they cancel.
        zero = zero.cast(scale.dtype)
    length = codes.known_size(axis) if block_size > 0 and scale.rank == codes.rank else None
    if length is None or length % block_size:
        spread = zero and _spread(zero, codes, axis, block_size)
        return _decoded(codes, _spread(scale, codes, axis, block_size), spread)
    sizes, axis = codes.sizes, codes.axis(axis)
    blocks = codes.reshape(*sizes[:axis], length // block_size, block_size, *sizes[axis + 1 :])
    y = _decoded(blocks, scale.unsqueeze(axis + 1), zero and zero.unsqueeze(axis + 1))
    return y.reshape(*sizes)


def _unless_zero(zero: Tensor | None) -> Tensor | None:
    is_zero = zero and zero.value.is_constant and not zero.contents.astype(float).any()
    return None if is_zero else zero


@rewrites("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(
    g: Builder,
    codes: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,  # It is the type of the node's output.
) -> Tensor:
    return dequantize_blocks(
        codes, scale.cast(DataType.FLOAT), _unless_zero(zero), axis, block_size
    )


@rewrites("QuantizeLinear", "com.microsoft.QuantizeLinear")
def _quantize(
    g: Builder,
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = zero.dtype if zero else DataType(output_dtype or DataType.UINT8)
    require(precision in (0, DataType.FLOAT) and x.dtype is not DataType.DOUBLE)
    require(dtype is not DataType.INT32)  # Floats cannot hold its bounds.
    y = x.cast(DataType.FLOAT) / _spread(scale.cast(DataType.FLOAT), x, axis, block_size)
    y = y if is_float(dtype) else y.op("Round")
    if zero := _unless_zero(zero):
        y = y + _spread(zero.cast(DataType.FLOAT), x, axis, block_size)
    if is_float(dtype):
        return y.op("Cast", to=int(dtype), saturate=saturate)
    return y.op("Clip", *finite_range(dtype)).cast(dtype)


@rewrites("DynamicQuantizeLinear")
def _dynamic_quantize(g: Builder, x: Tensor) -> Results:
    low = x.op("ReduceMin", keepdims=0).op("Min", 0)
    high = x.op("ReduceMax", keepdims=0).op("Max", 0)
    scale = high.equals(low).where(1, (high - low) / 255)
    zero = (-low).op("QuantizeLinear", scale)
    return x.op("QuantizeLinear", scale, zero), scale, zero


def _offset(codes: Tensor, zero: Tensor | None, dtype: DataType) -> Tensor:
    return codes.cast(dtype) - zero.cast(dtype) if zero else codes.cast(dtype)


def _by_row(parameter: Tensor) -> Tensor:
    is_vector = parameter.rank == 1 and parameter.known_size(0) != 1
    return parameter.unsqueeze(1) if is_vector else _by_column(parameter)


def _by_column(parameter: Tensor) -> Tensor:
    return parameter.reshape() if parameter.value.shape == (1,) else parameter


@rewrites("MatMulInteger")
def _matmul_integer(
    g: Builder, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    left = _offset(a, a_zero and _by_row(a_zero), DataType.INT32)
    return left @ _offset(b, b_zero, DataType.INT32)


@rewrites("QLinearMatMul")
def _quantized_matmul(
    g: Builder,
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    sums = a.op("MatMulInteger", b, a_zero, b_zero)
    return _requantized(sums, _by_row(a_scale) * _by_column(b_scale), y_scale, y_zero)


def _requantized(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    require(y_scale.value.shape in ((), (1,)))
    y = sums.cast(DataType.FLOAT) * (scale / y_scale.reshape())
    return y.op("QuantizeLinear", 1, y_zero.reshape())


@rewrites("ConvInteger")
def _convolve_integers(
    g: Builder,
    x: Tensor,
    w: Tensor,
    x_zero: Tensor | None = None,
    w_zero: Tensor | None = None,
    **window: Any,
) -> Tensor:
    """Conv takes only floats, and only doubles hold every sum exactly."""
    weights = _offset(w, w_zero and w_zero.along(0, w.rank), DataType.DOUBLE)
    return _offset(x, x_zero, DataType.DOUBLE).op("Conv", weights, **window)


@rewrites("QLinearConv")
def _quantized_convolution(
    g: Builder,
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **window: Any,
) -> Tensor:
    sums = x.op("ConvInteger", w, x_zero, w_zero, **window)
    sums = sums + bias.along(1, w.rank) if bias else sums
    return _requantized(sums, x_scale * w_scale.along(1, w.rank), y_scale, y_zero)
