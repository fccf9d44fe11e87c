"""The steps that quantized operators are lowered onto."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_cpu._builder import Builder, constant, temporary
from epkit_cpu._layout import emit_channels_last

BYTES = (DataType.INT8, DataType.UINT8)
INTEGER_CODES = (
    *BYTES,
    *(DataType.INT2, DataType.UINT2, DataType.INT4, DataType.UINT4),
    *(DataType.INT16, DataType.UINT16, DataType.INT32),
)


class Slot(enum.IntEnum):
    """The inputs of IntegerMatMul and IntegerConv, which integer_result.h describes."""

    A = 0
    B = 1
    A_ZERO = 2
    B_ZERO = 3
    A_SCALE = 4
    B_SCALE = 5
    BIAS = 6
    Y_SCALE = 7
    Y_ZERO = 8
    RESIDUAL = 9


class Coded(NamedTuple):
    """A quantized tensor. It stands for `(codes - zero) * scale`."""

    codes: Value
    scale: Value | None = None
    zero: Value | None = None


def is_single(value: Value | None) -> bool:
    """Whether a scale or a zero point is certain to serve a whole tensor."""
    return value is None or value.shape in ((), (1,))


def is_variable(value: Value | None) -> bool:
    return value is not None and not value.is_constant


def as_float(builder: Builder, value: Value | None) -> Value | None:
    if value is None or value.dtype is DataType.FLOAT:
        return value
    if value.is_constant and value.dtype is not DataType.STRING:
        return constant(value.constant, DataType.FLOAT)
    return builder.cast(value, DataType.FLOAT)


def dequantize(builder: Builder, x: Coded, into: Value | None = None, **granularity: Any) -> Value:
    """To float32."""
    codes, zero = x.codes, x.zero
    if codes.dtype not in INTEGER_CODES:
        codes, zero = builder.cast(codes, DataType.FLOAT), as_float(builder, zero)
    inputs = (codes, as_float(builder, x.scale), zero)
    return builder.op(
        "DequantizeLinear",
        *inputs,
        dtype=DataType.FLOAT,
        shape=codes.shape,
        into=into,
        **granularity,
    )


def quantize(
    builder: Builder, x: Value, y: Coded, dtype: DataType, saturate: int = 1, **granularity: Any
) -> None:
    """From float32 into `y.codes`, whose type is `dtype`."""
    scale = as_float(builder, y.scale)
    if dtype in INTEGER_CODES:
        inputs = (x, scale, y.zero)
        builder.op("QuantizeLinear", *inputs, into=y.codes, output_dtype=int(dtype), **granularity)
        return
    # Adding a float8 zero would lose the sign of -0.
    plain = y.zero is None or ("float8" in str(dtype) and _is_all_zero(y.zero))
    inputs = (x, scale, None if plain else as_float(builder, y.zero))
    ratio = builder.op("QuantizeLinear", *inputs, output_dtype=int(DataType.FLOAT), **granularity)
    builder.op("Cast", ratio, into=y.codes, to=int(dtype), saturate=saturate)


def _is_all_zero(value: Value) -> bool:
    contents = value.constant
    return contents is not None and not contents.astype("float32").any()


def integer_matmul(
    builder: Builder, a: Coded, b: Coded, y: Coded, bias: Value | None = None, **attributes: Any
) -> None:
    """The scales that are given decide whether the result is int32, float32 or bytes."""
    inputs = _integer_inputs(a, b, y, bias)
    builder.emit(
        "IntegerMatMul", inputs, [y.codes], variable_zeros=is_variable(b.zero), **attributes
    )


def integer_conv(
    builder: Builder,
    x: Coded,
    w: Coded,
    y: Coded,
    bias: Value | None,
    attributes: Mapping[str, Any],
    channels_last: bool = False,
) -> None:
    """Like `integer_matmul`, with the attributes and by default the layout of ONNX's Conv."""
    inputs = _integer_inputs(x, w, y, bias)
    rank = x.codes.rank or w.codes.rank
    attributes = {**attributes, "variable_zeros": is_variable(w.zero)}
    if channels_last:
        builder.emit("IntegerConv", inputs, [y.codes], **attributes)
    else:
        emit_channels_last(builder, "IntegerConv", inputs, [y.codes], rank, **attributes)


def _integer_inputs(a: Coded, b: Coded, y: Coded, bias: Value | None) -> list[Value | None]:
    return [a.codes, b.codes, a.zero, b.zero, a.scale, b.scale, bias, y.scale, y.zero, None]


def quantized_add(builder: Builder, a: Coded, b: Coded, y: Coded, **activation: Any) -> None:
    """For bytes with a single scale each. The type of the sum is that of `y.zero`."""
    builder.emit("QuantizedAdd", [*a, *b, y.scale, y.zero], [y.codes], **activation)


def map_bytes(
    builder: Builder, x: Coded, y: Coded, dtype: DataType, function: Callable[[Value], Value]
) -> None:
    """Apply a function of floats to bytes with a single scale, through a table of all 256."""
    patterns = np.arange(256, dtype=np.uint8)
    codes = Value.of("", patterns.view(np.int8) if x.codes.dtype is DataType.INT8 else patterns)
    table = temporary(dtype, codes.shape)
    real = function(dequantize(builder, x._replace(codes=codes)))
    quantize(builder, real, y._replace(codes=table), dtype)
    builder.op("LookUpBytes", x.codes, table, into=y.codes)


def dequantized_constant(x: Coded, axis: int, block_size: int) -> Value:
    """For constant integers whose parameters are known to fit them."""
    codes = np.asarray(x.codes.constant)

    def spread(parameter: Value | None, absent: int) -> Array:
        contents = np.asarray(absent if parameter is None else parameter.constant)
        if contents.size == 1:
            return contents.reshape(())
        if block_size:
            return contents.take(np.arange(codes.shape[axis]) // block_size, axis)
        return contents.reshape([-1 if each == axis else 1 for each in range(codes.ndim)])

    exact = np.int64 if x.codes.dtype is DataType.INT32 else np.float32
    steps = (codes.astype(exact) - spread(x.zero, 0).astype(exact)).astype(np.float32, copy=False)
    with np.errstate(all="ignore"):
        return Value.of(x.codes.name, np.asarray(steps * spread(x.scale, 1).astype(np.float32)))
