"""com.microsoft's quantized operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, attribute, constant, required, temporary
from epkit_cpu._contrib import (
    WINDOW_ATTRIBUTES,
    Types,
    dtype_of,
    for_outputs,
    given,
    like_input,
    microsoft,
    product_shape,
    real_type_of,
    refusing,
    shape_of,
    tensor,
    unknown_sizes,
)
from epkit_cpu._kernel import Kernel
from epkit_cpu._layout import emit_channels_last
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._lowering.quantization import coded, product_of_scales, result, scaled_product
from epkit_cpu._quantized import (
    Coded,
    dequantize,
    integer_conv,
    integer_matmul,
    is_variable,
    map_bytes,
    quantize,
    quantized_add,
)
from epkit_cpu._registry import lowers

_TYPED = refusing()


def _infer_quantize(node: Node) -> Types:
    return for_outputs(node, tensor(dtype_of(node, 2) or DataType.UINT8, shape_of(node, 0)))


@lowers(*microsoft("QuantizeLinear"), refuse=_TYPED, infer=_infer_quantize)
def _quantize_linear(builder: Builder, node: Node) -> None:
    y = Coded(result(node), required(node, 1), node.input(2))
    dtype = dtype_of(node, 2) or DataType.UINT8
    quantize(builder, required(node, 0), y, dtype, **given(node, axis=int))


def _infer_dequantize(node: Node) -> Types:
    return for_outputs(node, tensor(real_type_of(node, 1), shape_of(node, 0)))


@lowers(*microsoft("DequantizeLinear"), refuse=_TYPED, infer=_infer_dequantize)
def _dequantize_linear(builder: Builder, node: Node) -> None:
    dequantize(builder, coded(node, 0), result(node), **given(node, axis=int))


def _infer_product(node: Node) -> Types:
    shape = product_shape(shape_of(node, 0), shape_of(node, 1))
    return for_outputs(node, tensor(real_type_of(node, 2), shape))


@lowers(
    *microsoft("DynamicQuantizeMatMul", "MatMulIntegerToFloat"),
    refuse=_TYPED,
    infer=_infer_product,
)
def _matmul_to_float(builder: Builder, node: Node) -> None:
    if node.op_type == "DynamicQuantizeMatMul":
        codes, zero = temporary(DataType.UINT8, shape_of(node, 0)), temporary(DataType.UINT8, ())
        a = Coded(codes, temporary(DataType.FLOAT, ()), zero)
        builder.emit(kernels.DynamicQuantizeLinear(required(node, 0)), a)
        b, bias = coded(node, 1), node.input(4)
    else:
        a = Coded(required(node, 0), required(node, 2), node.input(4))
        b, bias = Coded(required(node, 1), required(node, 3), node.input(5)), node.input(6)
    product = scaled_product(builder, a, b, None if bias else result(node))
    if bias:
        builder.op(kernels.Add(product, bias), into=result(node))


def _infer_qgemm(node: Node) -> Types:
    return for_outputs(node, tensor(dtype_of(node, 8) or DataType.FLOAT, (None, None)))


@lowers(*microsoft("QGemm"), refuse=_TYPED, infer=_infer_qgemm)
def _qgemm(builder: Builder, node: Node) -> None:
    a, b, c = coded(node, 0), coded(node, 3), node.input(6)
    if a.codes.rank not in (2, None) or b.codes.rank not in (2, None):
        raise InvalidModel("QGemm takes matrices", node=node.name)
    if attribute(node, "transA", int, 0):
        a = a._replace(codes=builder.transpose(a.codes, (1, 0)))
    if attribute(node, "transB", int, 0):
        contents = b.codes.constant
        flipped = None if contents is None else Value.of("", np.ascontiguousarray(contents.T))
        b = b._replace(codes=flipped or builder.transpose(b.codes, (1, 0)))
    if (alpha := attribute(node, "alpha", float, 1.0)) != 1:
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


def _infer_nbits(node: Node) -> Types:
    shape = product_shape(shape_of(node, 0), (None, max(attribute(node, "N", int), 0)))
    return for_outputs(node, tensor(dtype_of(node, 0), shape))


@lowers(
    *microsoft("MatMulNBits"),
    refuse=refusing(["weight_prepacked"], {4: "g_idx"}),
    infer=_infer_nbits,
)
def _matmul_nbits(builder: Builder, node: Node) -> None:
    a, b, scales = (required(node, index) for index in range(3))
    zeros = node.input(3)
    options = given(node, K=int, N=int, bits=int, block_size=int, accuracy_level=int)
    product = kernels.LowBitMatMul(
        a,
        b,
        node.input(5),
        scales=scales,
        zeros=zeros,
        variable_zeros=is_variable(zeros),
        **options,
    )
    builder.op(product, into=result(node))


def _infer_gather(node: Node) -> Types:
    data, indices = shape_of(node, 0), shape_of(node, 1)
    axis = attribute(node, "gather_axis", int, 0)
    shape = None
    if data and indices is not None and -len(data) <= axis < len(data):
        axis %= len(data)
        sizes = (*data[:-1], None)  # The last axis may be packed.
        shape = (*sizes[:axis], *indices, *sizes[axis + 1 :])
    return for_outputs(node, tensor(real_type_of(node, 2), shape))


@lowers(*microsoft("GatherBlockQuantized"), refuse=_TYPED, infer=_infer_gather)
def _gather_block_quantized(builder: Builder, node: Node) -> None:
    options = given(node, bits=int, block_size=int, gather_axis=int, quantize_axis=int)
    builder.emit(kernels.GatherBlockQuantized.from_inputs(node.inputs, **options), node.outputs)


def _output(node: Node, scale_index: int, like: int = 0) -> tuple[Coded, DataType]:
    """The result of a QLinear operator, and its type, which is that of the input `like`."""
    dtype = dtype_of(node, like) or DataType.UINT8
    zero = node.input(scale_index + 1) or constant(0, dtype)
    return Coded(result(node), required(node, scale_index), zero), dtype


def _infer_broadcast(*inputs: int, like: int = 0) -> Callable[[Node], Types]:
    def infer(node: Node) -> Types:
        shape = unknown_sizes(*(node.input(index) for index in inputs))
        return for_outputs(node, tensor(dtype_of(node, like), shape))

    return infer


@lowers(*microsoft("QLinearAdd", "QLinearMul"), refuse=_TYPED, infer=_infer_broadcast(0, 3))
def _qlinear_binary(builder: Builder, node: Node) -> None:
    a, b = coded(node, 0), coded(node, 3)
    y, dtype = _output(node, 6)
    if node.op_type == "QLinearAdd":
        quantized_add(builder, a, b, y)
    else:
        left, right = dequantize(builder, a), dequantize(builder, b)
        quantize(builder, builder.op(kernels.Mul(left, right), shape=y.codes.shape), y, dtype)


@lowers(*microsoft("QLinearSigmoid", "QLinearLeakyRelu"), refuse=_TYPED, infer=like_input)
def _qlinear_activation(builder: Builder, node: Node) -> None:
    name: kernels.Activation = "Sigmoid" if node.op_type == "QLinearSigmoid" else "LeakyRelu"
    alpha = attribute(node, "alpha", float, 0.01)
    y, dtype = _output(node, 3)
    map_bytes(builder, coded(node, 0), y, dtype, lambda x: activate(builder, x, name, alpha))


@lowers(*microsoft("QLinearSoftmax"), refuse=_TYPED, infer=like_input)
def _qlinear_softmax(builder: Builder, node: Node) -> None:
    axis, version = attribute(node, "axis", int, -1), attribute(node, "opset", int)
    x = dequantize(builder, coded(node, 0))
    real = builder.op(kernels.Softmax(x, axis=axis, version=version))
    quantize(builder, real, *_output(node, 3))


@lowers(*microsoft("QLinearWhere"), refuse=_TYPED, infer=_infer_broadcast(0, 1, 4, like=1))
def _qlinear_where(builder: Builder, node: Node) -> None:
    chosen, otherwise = (dequantize(builder, coded(node, first)) for first in (1, 4))
    real = builder.op(kernels.Where(required(node, 0), chosen, otherwise), dtype=DataType.FLOAT)
    quantize(builder, real, *_output(node, 7, like=1))


@lowers(*microsoft("QLinearConcat"), refuse=_TYPED, infer=_infer_broadcast(2, like=1))
def _qlinear_concat(builder: Builder, node: Node) -> None:
    dtype = dtype_of(node, 1) or DataType.UINT8
    parts = []
    for first in range(2, max(len(node.inputs), 3), 3):
        part = Coded(temporary(dtype, shape_of(node, first)), required(node, 0), required(node, 1))
        map_bytes(builder, coded(node, first), part, dtype, lambda x: x)
        parts.append(part.codes)
    builder.op(kernels.Concat(parts, axis=attribute(node, "axis", int)), into=result(node))


@lowers(
    *microsoft("QLinearAveragePool", "QLinearGlobalAveragePool"),
    refuse=_TYPED,
    infer=_infer_broadcast(0),
)
def _qlinear_pool(builder: Builder, node: Node) -> None:
    x, pooled = coded(node, 0), temporary(DataType.FLOAT, result(node).shape)
    pool: Kernel
    if node.op_type == "QLinearGlobalAveragePool":
        pool = kernels.AverageBytes(x.codes, x.scale, x.zero)
    else:
        options = given(node, ceil_mode=int, count_include_pad=int, **WINDOW_ATTRIBUTES)
        overhang = not options.get("ceil_mode")  # As before opset 19.
        pool = kernels.AveragePool(dequantize(builder, x), count_overhang=overhang, **options)
    if attribute(node, "channels_last", int, 0):
        builder.emit(pool, [pooled])
    else:
        emit_channels_last(builder, pool, [pooled], x.codes.rank)
    quantize(builder, pooled, *_output(node, 3))


@lowers(*microsoft("QLinearConv"), refuse=_TYPED, infer=_infer_broadcast(0, like=7))
def _qlinear_conv(builder: Builder, node: Node) -> None:
    options: dict[str, Any] = given(node, group=int, **WINDOW_ATTRIBUTES)
    y, _ = _output(node, 6, like=7)
    channels_last = bool(attribute(node, "channels_last", int, 0))
    integer_conv(builder, coded(node, 0), coded(node, 3), y, node.input(8), options, channels_last)
