"""The steps that quantized operators are lowered onto."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np

from epkit.sdk import Array, DataType, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, temporary
from epkit_cpu._layout import emit_channels_last

BYTES = (DataType.INT8, DataType.UINT8)
INTEGER_CODES = (
    *BYTES,
    *(DataType.INT2, DataType.UINT2, DataType.INT4, DataType.UINT4),
    *(DataType.INT16, DataType.UINT16, DataType.INT32),
)

_Product = TypeVar("_Product", bound=kernels.IntegerProduct)


class Coded(NamedTuple):
    """A quantized tensor. It stands for `(codes - zero) * scale`."""

    codes: Value
    scale: Value | None = None
    zero: Value | None = None


def is_single(value: Value | None) -> bool:
    """Whether a scale or a zero point is certain to be one number for the whole tensor."""
    return value is None or value.shape in ((), (1,))


def is_variable(value: Value | None) -> bool:
    return value is not None and not value.is_constant


@overload
def as_float(builder: Builder, value: Value) -> Value: ...
@overload
def as_float(builder: Builder, value: Value | None) -> Value | None: ...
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
    kernel = kernels.DequantizeLinear(codes, as_float(builder, x.scale), zero, **granularity)
    return builder.op(kernel, dtype=DataType.FLOAT, shape=codes.shape, into=into)


def quantize(
    builder: Builder, x: Value, y: Coded, dtype: DataType, saturate: bool = True, **granularity: Any
) -> None:
    """From float32 into `y.codes`, whose type is `dtype`."""
    scale = as_float(builder, y.scale)
    if dtype in INTEGER_CODES:
        kernel = kernels.QuantizeLinear(x, scale, y.zero, output_dtype=int(dtype), **granularity)
        builder.op(kernel, into=y.codes)
        return
    # Adding a float8 zero would lose the sign of -0.
    plain = y.zero is None or ("float8" in str(dtype) and _is_all_zero(y.zero))
    zero = None if plain else as_float(builder, y.zero)
    kernel = kernels.QuantizeLinear(x, scale, zero, output_dtype=int(DataType.FLOAT), **granularity)
    ratio = builder.op(kernel)
    builder.op(kernels.Cast(ratio, to=int(dtype), saturate=saturate), into=y.codes)


def _is_all_zero(value: Value) -> bool:
    contents = value.constant
    return contents is not None and not contents.astype("float32").any()


def integer_matmul(
    builder: Builder, a: Coded, b: Coded, y: Coded, bias: Value | None = None, **attributes: Any
) -> None:
    """The scales that are given decide whether the result is int32, float32 or bytes."""
    builder.emit(_integer_product(kernels.IntegerMatMul, a, b, y, bias, attributes), [y.codes])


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
    conv = _integer_product(kernels.IntegerConv, x, w, y, bias, attributes)
    if channels_last:
        builder.emit(conv, [y.codes])
    else:
        emit_channels_last(builder, conv, [y.codes], x.codes.rank or w.codes.rank)


def _integer_product(
    kind: type[_Product],
    a: Coded,
    b: Coded,
    y: Coded,
    bias: Value | None,
    attributes: Mapping[str, Any],
) -> _Product:
    return kind(
        a.codes,
        b.codes,
        a_zero=a.zero,
        b_zero=b.zero,
        a_scale=a.scale,
        b_scale=b.scale,
        bias=bias,
        y_scale=y.scale,
        y_zero=y.zero,
        variable_zeros=is_variable(b.zero),
        **attributes,
    )


def quantized_add(builder: Builder, a: Coded, b: Coded, y: Coded, **activation: Any) -> None:
    """For bytes with a single scale each. The type of the sum is that of `y.zero`."""
    builder.emit(kernels.QuantizedAdd(*a, *b, y.scale, y.zero, **activation), [y.codes])


def map_bytes(
    builder: Builder, x: Coded, y: Coded, dtype: DataType, function: Callable[[Value], Value]
) -> None:
    """Apply a function of floats to bytes with a single scale, through a table of all 256."""
    patterns = np.arange(256, dtype=np.uint8)
    codes = Value.of("", patterns.view(np.int8) if x.codes.dtype is DataType.INT8 else patterns)
    table = temporary(dtype, codes.shape)
    real = function(dequantize(builder, x._replace(codes=codes)))
    quantize(builder, real, y._replace(codes=table), dtype)
    builder.op(kernels.LookUpBytes(x.codes, table), into=y.codes)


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
