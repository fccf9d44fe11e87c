"""com.microsoft's quantized operators."""

from __future__ import annotations

from typing import Any

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._kernel import Kernel
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._lowering.microsoft.common import (
    WINDOW_ATTRIBUTES,
    dtype_of,
    given,
    microsoft,
    refusing,
)
from epkit_cpu._lowering.quantization import coded, product_of_scales, result, scaled_product
from epkit_cpu._quantized import (
    Coded,
    dequantize,
    integer_conv,
    integer_matmul,
    map_bytes,
    quantize,
    quantized_add,
)
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()


@lowers(*microsoft("QuantizeLinear"), refuse=_TYPED)
def _quantize_linear(builder: Builder, node: Node) -> None:
    y = Coded(result(node), required(node, 1), node.input(2))
    dtype = dtype_of(node, 2) or DataType.UINT8
    quantize(builder, required(node, 0), y, dtype, **given(node, "axis"))


@lowers(*microsoft("DequantizeLinear"), refuse=_TYPED)
def _dequantize_linear(builder: Builder, node: Node) -> None:
    dequantize(builder, coded(node, 0), result(node), **given(node, "axis"))


@lowers(*microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), refuse=_TYPED)
def _matmul_to_float(builder: Builder, node: Node) -> None:
    if node.op_type == "DynamicQuantizeMatMul":
        codes = temporary(DataType.UINT8, required(node, 0).shape)
        zero = temporary(DataType.UINT8, ())
        a = Coded(codes, temporary(DataType.FLOAT, ()), zero)
        builder.emit(kernels.DynamicQuantizeLinear(required(node, 0)), a)
        b, bias = coded(node, 1), node.input(4)
    else:
        a = Coded(required(node, 0), required(node, 2), node.input(4))
        b, bias = Coded(required(node, 1), required(node, 3), node.input(5)), node.input(6)
    product = scaled_product(builder, a, b, None if bias else result(node))
    if bias:
        builder.op(kernels.Add(product, bias), into=result(node))


@lowers(*microsoft("QGemm"), refuse=_TYPED)
def _qgemm(builder: Builder, node: Node) -> None:
    a, b, c = coded(node, 0), coded(node, 3), node.input(6)
    if a.codes.rank not in (2, None) or b.codes.rank not in (2, None):
        raise InvalidModel("QGemm takes matrices", node=node.name)
    if attributes_of(node)["transA"]:
        a = a._replace(codes=builder.transpose(a.codes, (1, 0)))
    if attributes_of(node)["transB"]:
        contents = b.codes.constant
        flipped = None if contents is None else Value.of("", np.ascontiguousarray(contents.T))
        b = b._replace(codes=flipped or builder.transpose(b.codes, (1, 0)))
    if (alpha := attributes_of(node)["alpha"]) != 1:
        scaling = kernels.Mul(required(node, 1), constant(alpha, DataType.FLOAT))
        a = a._replace(scale=builder.op(scaling, shape=()))
    y = Coded(result(node), node.input(7), node.input(8))
    if (y.scale is None) != (y.zero is None):
        raise InvalidModel("y_scale and y_zero_point must be given together", node=node.name)
    if c is None or c.rank in (0, 1):
        integer_matmul(builder, a, b, y, c)
        return
    sums = temporary(DataType.INT32)
    integer_matmul(builder, a._replace(scale=None), b._replace(scale=None), Coded(sums))
    total = builder.cast(builder.op(kernels.Add(sums, c)), DataType.FLOAT)
    scale = product_of_scales(builder, a, b)
    real = builder.op(kernels.Mul(total, scale), into=None if y.scale else y.codes)
    if y.scale:
        quantize(builder, real, y, dtype_of(node, 8) or DataType.UINT8)


@lowers(*microsoft("GatherBlockQuantized"), refuse=_TYPED)
def _gather_block_quantized(builder: Builder, node: Node) -> None:
    options = given(node, "bits", "block_size", "gather_axis", "quantize_axis")
    builder.emit(kernels.GatherBlockQuantized.from_inputs(node.inputs, **options), node.outputs)


def _output(node: Node, scale_index: int, like: int = 0) -> tuple[Coded, DataType]:
    """The result of a QLinear operator, and its type, which is that of the input `like`."""
    dtype = dtype_of(node, like) or DataType.UINT8
    zero = node.input(scale_index + 1) or constant(0, dtype)
    return Coded(result(node), required(node, scale_index), zero), dtype


@lowers(*microsoft("QLinearAdd", "QLinearMul"), refuse=_TYPED)
def _qlinear_binary(builder: Builder, node: Node) -> None:
    a, b = coded(node, 0), coded(node, 3)
    y, dtype = _output(node, 6)
    if node.op_type == "QLinearAdd":
        quantized_add(builder, a, b, y)
    else:
        left, right = dequantize(builder, a), dequantize(builder, b)
        quantize(builder, builder.op(kernels.Mul(left, right), shape=y.codes.shape), y, dtype)


@lowers(*microsoft("QLinearSigmoid", "QLinearLeakyRelu"), refuse=_TYPED)
def _qlinear_activation(builder: Builder, node: Node) -> None:
    name: kernels.Activation = "Sigmoid" if node.op_type == "QLinearSigmoid" else "LeakyRelu"
    alpha = attributes_of(node).get("alpha", 0.0)
    y, dtype = _output(node, 3)
    map_bytes(builder, coded(node, 0), y, dtype, lambda x: activate(builder, x, name, alpha))


@lowers(*microsoft("QLinearSoftmax"), refuse=_TYPED)
def _qlinear_softmax(builder: Builder, node: Node) -> None:
    axis, version = attributes_of(node)["axis"], attributes_of(node)["opset"]
    x = dequantize(builder, coded(node, 0))
    real = builder.op(kernels.Softmax(x, axis=axis, version=version))
    quantize(builder, real, *_output(node, 3))


@lowers(*microsoft("QLinearWhere"), refuse=_TYPED)
def _qlinear_where(builder: Builder, node: Node) -> None:
    chosen, otherwise = (dequantize(builder, coded(node, first)) for first in (1, 4))
    real = builder.op(kernels.Where(required(node, 0), chosen, otherwise), dtype=DataType.FLOAT)
    quantize(builder, real, *_output(node, 7, like=1))


@lowers(*microsoft("QLinearConcat"), refuse=_TYPED)
def _qlinear_concat(builder: Builder, node: Node) -> None:
    dtype = dtype_of(node, 1) or DataType.UINT8
    parts = []
    for first in range(2, max(len(node.inputs), 3), 3):
        codes = temporary(dtype, required(node, first).shape)
        part = Coded(codes, required(node, 0), required(node, 1))
        map_bytes(builder, coded(node, first), part, dtype, lambda x: x)
        parts.append(part.codes)
    builder.op(kernels.Concat(parts, axis=attributes_of(node)["axis"]), into=result(node))


@lowers(*microsoft("QLinearAveragePool", "QLinearGlobalAveragePool"), refuse=_TYPED)
def _qlinear_pool(builder: Builder, node: Node) -> None:
    x, pooled = coded(node, 0), temporary(DataType.FLOAT, result(node).shape)
    pool: Kernel
    if node.op_type == "QLinearGlobalAveragePool":
        pool = kernels.AverageBytes(x.codes, x.scale, x.zero)
    else:
        options = given(node, "ceil_mode", "count_include_pad", *WINDOW_ATTRIBUTES)
        overhang = not options.get("ceil_mode")  # As before opset 19.
        pool = kernels.AveragePool(dequantize(builder, x), count_overhang=overhang, **options)
    if attributes_of(node)["channels_last"]:
        builder.emit(pool, [pooled])
    else:
        emit_channels_last(builder, pool, [pooled], x.codes.rank)
    quantize(builder, pooled, *_output(node, 3))


@lowers(*microsoft("QLinearConv"), refuse=_TYPED)
def _qlinear_conv(builder: Builder, node: Node) -> None:
    options: dict[str, Any] = given(node, "group", *WINDOW_ATTRIBUTES)
    y, _ = _output(node, 6, like=7)
    channels_last = bool(attributes_of(node)["channels_last"])
    integer_conv(builder, coded(node, 0), coded(node, 3), y, node.input(8), options, channels_last)
