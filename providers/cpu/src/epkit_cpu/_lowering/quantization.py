"""The standard quantized operators."""

from __future__ import annotations

from typing import Any

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._quantized import (
    BYTES,
    Coded,
    as_float,
    dequantize,
    integer_conv,
    integer_matmul,
    is_single,
    quantize,
)
from epkit_cpu._registry import direct, lowers

_HALVES = (DataType.FLOAT16, DataType.BFLOAT16)
_NEED_CODEBOOKS = frozenset(
    f"gguf:iq{kind}" for kind in ("1_s", "1_m", "2_xxs", "2_xs", "2_s", "3_xxs", "3_s")
)

direct("DynamicQuantizeLinear")


def result(node: Node) -> Value:
    """The first output, or a temporary if the node leaves it out."""
    return node.output() or temporary(None)


def coded(node: Node, first: int) -> Coded:
    """Three inputs in a row: a tensor, its scale and its zero point."""
    return Coded(required(node, first), required(node, first + 1), node.input(first + 2))


def refuse_unknown_types(node: Node) -> str | None:
    known = all(value.dtype is not None for value in (*node.reads(), *node.writes()))
    return None if known else "the element types are not known"


def _granularity(node: Node) -> dict[str, Any]:
    return {
        name: node.attributes[name] for name in ("axis", "block_size") if name in node.attributes
    }


def _refuse_quantize(node: Node) -> str | None:
    if node.attributes.get("precision", 0) not in (0, DataType.FLOAT, *_HALVES):
        return "the division can only be in float, float16 or bfloat16"
    return refuse_unknown_types(node)


@lowers("QuantizeLinear", refuse=_refuse_quantize)
def _quantize_linear(builder: Builder, node: Node) -> None:
    x, scale, y = required(node, 0), required(node, 1), result(node)
    granularity = _granularity(node)
    precision = DataType(node.attributes.get("precision") or DataType.FLOAT)
    if precision in _HALVES:
        # A quotient of halves that is rounded to float first rounds to the same half.
        x, divisor = (as_float(builder, builder.cast(value, precision)) for value in (x, scale))
        division = kernels.QuantizeLinear(
            x, divisor, output_dtype=int(DataType.FLOAT), **granularity
        )
        ratio = builder.op(division)
        x = builder.cast(ratio, precision)
        sizes = builder.op(kernels.Shape(scale), dtype=DataType.INT64)
        scale = builder.op(kernels.Expand(constant(1, DataType.FLOAT), sizes))
    quantize(
        builder,
        builder.cast(x, DataType.FLOAT),
        Coded(y, scale, node.input(2)),
        y.dtype or DataType.UINT8,
        node.attributes.get("saturate", 1),
        **granularity,
    )


@lowers("DequantizeLinear", refuse=refuse_unknown_types)
def _dequantize_linear(builder: Builder, node: Node) -> None:
    if result(node).dtype not in (DataType.FLOAT, None):
        raise InvalidModel(f"cannot dequantize to {result(node).dtype}", node=node.name)
    dequantize(builder, coded(node, 0), result(node), **_granularity(node))


def _refuse_packed(node: Node) -> str | None:
    if node.attributes["format"] in _NEED_CODEBOOKS:
        return f"the format {node.attributes['format']} needs a codebook, which is not built in"
    return refuse_unknown_types(node)


@lowers("DequantizePacked", refuse=_refuse_packed)
def _dequantize_packed(builder: Builder, node: Node) -> None:
    floats = temporary(DataType.FLOAT)
    builder.emit(kernels.DequantizePacked.from_node(node), [floats])
    builder.cast(floats, result(node).dtype or DataType.FLOAT, into=result(node))


@lowers("MatMulInteger", "ConvInteger")
def _integer_product(builder: Builder, node: Node) -> None:
    a, b = (Coded(required(node, index), None, node.input(index + 2)) for index in range(2))
    if node.op == "ConvInteger":
        integer_conv(builder, a, b, Coded(result(node)), None, node.attributes)
    else:
        integer_matmul(builder, a, b, Coded(result(node)))


@lowers("QLinearConv")
def _qlinear_conv(builder: Builder, node: Node) -> None:
    y = Coded(result(node), required(node, 6), required(node, 7))
    integer_conv(builder, coded(node, 0), coded(node, 3), y, node.input(8), node.attributes)


@lowers("QLinearMatMul", refuse=refuse_unknown_types)
def _qlinear_matmul(builder: Builder, node: Node) -> None:
    a, b = coded(node, 0), coded(node, 3)
    y_scale, y_zero = required(node, 6), required(node, 7)
    y = Coded(result(node), y_scale, y_zero)
    if all(part.codes.dtype in BYTES for part in (a, b, y)) and _fits_kernel(a, b, y):
        integer_matmul(builder, a, b, y)
        return
    # Scales for each row, and float8, are rare, so they get elementwise steps and no kernel.
    product = scaled_product(builder, a._replace(scale=_by_rows(builder, required(node, 1))), b)
    real = builder.op(kernels.Div(product, _by_rows(builder, y_scale)))
    dtype = y.codes.dtype or DataType.UINT8
    if dtype in BYTES:
        real = builder.op(kernels.Round(real))
    moved = builder.op(kernels.Add(real, _by_rows(builder, as_float(builder, y_zero))))
    quantize(builder, moved, Coded(y.codes, constant(1, DataType.FLOAT)), dtype)


def _fits_kernel(a: Coded, b: Coded, y: Coded) -> bool:
    singles = all(is_single(value) for value in (a.scale, a.zero, y.scale, y.zero))
    return singles and b.scale is not None and b.scale.rank in (0, 1)


def scaled_product(builder: Builder, a: Coded, b: Coded, into: Value | None = None) -> Value:
    """The product as float32, times both scales, which broadcast as in Mul.

    So a vector of scales runs along the columns, whichever operand it comes with.
    """
    into = into or temporary(DataType.FLOAT)
    if is_single(b.scale) and not is_single(a.scale):
        a, b = a._replace(scale=b.scale), b._replace(scale=a.scale)  # As the kernel takes them.
    sums = temporary(DataType.INT32)
    if a.codes.dtype not in BYTES or b.codes.dtype not in BYTES:
        a_zero = a.zero and _by_rows(builder, as_float(builder, a.zero))
        zeros = a_zero, as_float(builder, b.zero)
        left, right = (
            builder.op(kernels.Sub.from_inputs([as_float(builder, part.codes), zero]))
            for part, zero in zip((a, b), zeros, strict=True)
        )
        sums = builder.op(kernels.MatMul(left, right))
    elif _fits_kernel(a, b, Coded(into)):
        integer_matmul(builder, a, b, Coded(into))
        return into
    else:
        integer_matmul(builder, a._replace(scale=None), b._replace(scale=None), Coded(sums))
    scale = product_of_scales(builder, a, b)
    return builder.op(kernels.Mul(as_float(builder, sums), scale), into=into)


def product_of_scales(builder: Builder, a: Coded, b: Coded) -> Value:
    assert a.scale is not None, "the operator requires it"
    assert b.scale is not None, "the operator requires it"
    return builder.op(kernels.Mul(a.scale, b.scale))


def _by_rows(builder: Builder, parameter: Value) -> Value:
    """A vector of scales or zero points as a column, so that it has one for each row."""
    if parameter.rank != 1:
        return parameter
    return builder.reshape(parameter, () if is_single(parameter) else (-1, 1))
