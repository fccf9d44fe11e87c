"""com.microsoft's products with weights of a few bits."""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array, DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._lowering.microsoft.common import given, microsoft, refusing, with_shape
from epkit_cpu._lowering.quantization import result
from epkit_cpu._quantized import is_variable
from epkit_cpu._registry import lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()
_LAYOUT = ("K", "N", "bits", "block_size")

_FP4_MAGNITUDES = tuple(size / 12 for size in (0, 0.0625, 8, 12, 4, 6, 2, 3))
_FP4 = (*_FP4_MAGNITUDES, *(-size for size in _FP4_MAGNITUDES))
# Quantiles of the normal distribution, as the QLoRA paper defines them.
_NF4 = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
_CODEBOOKS = {0: _FP4, 1: _NF4}


@lowers(*microsoft("MatMulBnb4"), refuse=_TYPED)
def _matmul_bnb4(builder: Builder, node: Node) -> None:
    kind = node.attributes["quant_type"]
    if kind not in _CODEBOOKS:
        raise InvalidModel(f"quant_type is 0 for FP4 or 1 for NF4, not {kind}", node=node.name)
    a, codes, scales = (required(node, index) for index in range(3))
    options = given(node, "K", "N", "block_size", "transB")
    product = kernels.CodebookMatMul(a, codes, scales, codebook=_CODEBOOKS[kind], **options)
    builder.op(product, into=result(node))


@lowers(*microsoft("MatMulNBits"), refuse=_TYPED)
def _matmul_nbits(builder: Builder, node: Node) -> None:
    a, weights = required(node, 0), required(node, 1)
    if node.input(4) is None:
        _multiply_blocks(builder, node, a, weights)
    elif (order := _order_into_blocks(node)) is None:
        _multiply_dequantized(builder, node)
    elif np.array_equal(order, np.arange(len(order))):
        _multiply_blocks(builder, node, a, weights)
    else:
        a = with_shape(builder, a, "A", ..., len(order))
        gather = kernels.Gather(a, constant(order, DataType.INT64), axis=-1)
        _multiply_blocks(builder, node, builder.op(gather, shape=a.shape), _reordered(node, order))


def _multiply_blocks(builder: Builder, node: Node, a: Value, weights: Value) -> None:
    zeros = node.input(3)
    product = kernels.LowBitMatMul(
        a,
        weights,
        node.input(5),
        scales=required(node, 2),
        zeros=zeros,
        variable_zeros=is_variable(zeros),
        **given(node, *_LAYOUT, "accuracy_level"),
    )
    builder.op(product, into=result(node))


def _order_into_blocks(node: Node) -> Array | None:
    """The order of the depths in which each group of `g_idx` is one block, if there is one.

    GPTQ's groups always have such an order. A node that is not well formed has none.
    """
    depth, columns, bits, block_size = (attributes_of(node)[name] for name in _LAYOUT)
    weights, groups = required(node, 1), required(node, 4).constant
    if groups is None or not weights.is_constant or weights.dtype is not DataType.UINT8:
        return None
    if bits not in (2, 4, 8) or min(depth, columns, block_size) <= 0 or block_size % 8:
        return None
    blocks = -(-depth // block_size)
    if groups.dtype != np.int32 or groups.shape not in ((depth,), (blocks * block_size,)):
        return None
    if np.size(np.asarray(weights.constant)) != columns * blocks * block_size * bits // 8:
        return None
    order = np.argsort(groups[:depth], kind="stable")
    return order if np.array_equal(groups[order], np.arange(depth) // block_size) else None


def _reordered(node: Node, order: Array) -> Value:
    """The packed weights, with their depths in that order."""
    weights, bits = required(node, 1), attributes_of(node)["bits"]
    packed = np.asarray(weights.constant)
    by_column = packed.reshape(node.attributes["N"], -1)
    per_byte = 8 // bits
    moved = np.zeros_like(by_column)
    for field in range(per_byte):
        sources = order[field::per_byte]
        shifts = (sources % per_byte * bits).astype(np.uint8)
        codes = (by_column.take(sources // per_byte, axis=1) >> shifts) & (2**bits - 1)
        moved[:, : len(sources)] |= codes << (field * bits)
    return Value.of(weights.name, moved.reshape(packed.shape))


def _multiply_dequantized(builder: Builder, node: Node) -> None:
    """The weights are floats only while the product runs."""
    operands = required(node, 1), required(node, 2), node.input(3), required(node, 4)
    dequantize = kernels.DequantizeGroups(*operands, **given(node, *_LAYOUT))
    weights = builder.op(dequantize, dtype=DataType.FLOAT, shape=(None, None))
    bias = node.input(5)
    product = kernels.MatMul(required(node, 0), weights, transB=True)
    y = builder.op(product, into=None if bias else result(node))
    if bias:
        bias = with_shape(builder, bias, "the bias", node.attributes["N"])
        builder.op(kernels.Add(y, bias), into=result(node))
