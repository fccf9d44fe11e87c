"""Quantizing to integers of 8 or 16 bits, and back."""

from __future__ import annotations

import numpy as np

from epkit.sdk import DataType, Node
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.tracer import Term, Tracer
from epkit_toolkit import normalized_axes

_CODES = (DataType.INT8, DataType.UINT8, DataType.INT16, DataType.UINT16)


def _unusual(node: Node) -> str | None:
    if node.attributes.get("block_size"):
        return "no kernel for quantization in blocks"
    scale = node.input(1)
    if node.attributes.get("precision") or scale is None or scale.dtype not in FLOATS:
        return "no kernel for quantization at this precision"
    return None


def _per_axis(tracer: Tracer, node: Node, x: Term, parameter: Term | None) -> Term | int:
    if parameter is None:
        return 0
    if parameter.shape in ((), (1,)):
        return tracer.reshape(parameter, ())
    (axis,) = normalized_axes([node.attributes.get("axis", 1)], len(x.shape))
    return tracer.reshape(parameter, (x.shape[axis], *[1] * (len(x.shape) - axis - 1)))


@lowers("QuantizeLinear", types=FLOATS, refuse=_unusual)
def _quantize(tracer: Tracer, node: Node, x: Term, scale: Term, zero: Term | None = None) -> Term:
    (output,) = node.writes()
    assert output.dtype is not None
    limits = np.iinfo(output.dtype.numpy)
    formula = f"fminf(fmaxf(rintf({{0}} / {{1}}) + {{2}}, {limits.min}), {limits.max})"
    parameters = (_per_axis(tracer, node, x, each) for each in (scale, zero))
    return tracer.apply(formula, x, *parameters, dtype=output.dtype)


@lowers("DequantizeLinear", types=(*_CODES, DataType.INT32), refuse=_unusual)
def _dequantize(tracer: Tracer, node: Node, x: Term, scale: Term, zero: Term | None = None) -> Term:
    (output,) = node.writes()
    parameters = (_per_axis(tracer, node, x, each) for each in (scale, zero))
    return tracer.apply("({0} - {2}) * {1}", x, *parameters, dtype=output.dtype)
