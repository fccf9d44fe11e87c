"""QuantizeLinear and DequantizeLinear on their own, outside a group that QNN runs as one node."""

from __future__ import annotations

import contextlib

import numpy as np

from epkit.sdk import DataType, Value
from epkit_qnn._axes import with_size
from epkit_qnn._builder import Builder, origin
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import take
from epkit_qnn._program import FLOAT, INT, Quantization, Tensor, Type, Unsupported, require
from epkit_qnn._registry import lowers
from epkit_qnn._values import unsigned_codes
from epkit_toolkit import inverse_order

_CODE_TYPES = (DataType.UINT8, DataType.INT8, DataType.UINT16, DataType.INT16)


def quantization_of(scale: Value, zero_point: Value | None, axis: int | None) -> Quantization:
    """The quantization that a constant scale and zero point describe."""
    scales = np.asarray(scale.constant, FLOAT).ravel()
    require(np.all(np.isfinite(scales) & (scales > 0)), "QNN needs positive scales")
    points = np.asarray(zero_point.constant if zero_point else 0).astype(np.int64).ravel()
    points = np.broadcast_to(points, scales.shape)
    return Quantization(tuple(scales.tolist()), tuple(points.tolist()), axis)


def convert(b: Builder, kind: str, x: Tensor, result: Tensor) -> Tensor:
    """Quantize, Dequantize or Convert `x` to the type of `result`, in whatever layout it has."""
    order = b.layout(x)
    x = b.transpose(x, order)
    result.shape = x.shape
    return b.transpose(b.emit(kind, [x], [result])[0], inverse_order(order))


def _for_whole_tensor(b: Builder, call: Call, codes: Value) -> Quantization | None:
    """The parameters, if QNN's own operators can take them."""
    scale, zero_point = call.value(1), call.node.input(2)
    known = all(each.is_constant for each in (scale, zero_point) if each)
    if not (b.on_htp and known and codes.dtype in _CODE_TYPES):
        return None
    single = all(each.shape in ((), (1,)) for each in (scale, zero_point) if each)
    return quantization_of(scale, zero_point, None) if single else None


def _spread(b: Builder, call: Call, index: int) -> Tensor:
    """A scale or a zero point, so that it broadcasts against the data."""
    parameter, shape = call[index], call[0].shape
    if parameter.size == 1:
        return b.reshape(parameter, ())
    axis = 0 if len(shape) == 1 else call.axis(len(shape), 1)
    if block := call.attribute("block_size"):
        blocks = with_size(shape, axis, -(-shape[axis] // block))
        require(block > 0 and parameter.shape == blocks, "its scales do not fit its blocks")
        return take(b, parameter, axis, [index // block for index in range(shape[axis])])
    return b.reshape(parameter, with_size((1,) * len(shape), axis, shape[axis]))


def _saturated(b: Builder, x: Tensor, dtype: Type, quantization: Quantization) -> Tensor:
    """HTP drops a Quantize between float work and a Dequantize, and its clipping with it."""
    (scale,), (zero_point,) = quantization.scales, quantization.zero_points
    ends = (np.array([np.iinfo(dtype).min, np.iinfo(dtype).max]) - zero_point) * scale
    return b.clip(x, *ends.clip(-b.largest, b.largest).tolist())


@lowers("QuantizeLinear", "com.microsoft.QuantizeLinear", floats_only=True)
def _quantize(b: Builder, call: Call) -> Tensor:
    x, dtype = call[0], call.dtype.numpy
    if quantization := _for_whole_tensor(b, call, call.result):
        if origin(x).producer and not origin(x).made_by("Dequantize"):
            x = _saturated(b, x, dtype, quantization)
        return convert(b, "Quantize", x, Tensor((), *unsigned_codes(dtype, quantization)))
    if b.on_htp and dtype.itemsize > 1:
        raise Unsupported("HTP quantizes to 16 bits only with one scale, which is a constant")
    steps = b.elementwise("Round", b.div(x, _spread(b, call, 1)))
    if call.get(2):
        steps = b.add(steps, b.cast(_spread(b, call, 2), FLOAT))
    return b.cast(b.clip(steps, int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)), INT)


@lowers("DequantizeLinear", "com.microsoft.DequantizeLinear")
def _dequantize(b: Builder, call: Call) -> Tensor:
    codes = call.value(0)
    if not codes.is_constant:
        require(codes.dtype in _CODE_TYPES, "QNN dequantizes activations of 8 or 16 bits")
        if quantization := _for_whole_tensor(b, call, codes):
            with contextlib.suppress(Unsupported):
                source = call.values.codes(codes, quantization)
                return convert(b, "Dequantize", source, Tensor((), FLOAT))
    steps = b.sub(call[0], _spread(b, call, 2)) if call.get(2) else call[0]
    return b.mul(b.cast(steps, FLOAT), _spread(b, call, 1))
