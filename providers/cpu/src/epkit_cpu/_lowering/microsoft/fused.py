"""com.microsoft's fusions of standard operators. They are taken apart, for the passes to fuse."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._lowering.convolution import emit_convolution
from epkit_cpu._lowering.elementwise import activate
from epkit_cpu._lowering.matmul import lower_gemm
from epkit_cpu._lowering.microsoft.common import (
    WINDOW_ATTRIBUTES,
    dtype_of,
    given,
    microsoft,
    refusing,
    unknown_sizes,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import lower, lowers
from epkit_toolkit import attributes_of

_TYPED = refusing()
# By the name that a fused operator gives it: the kernels' activation, and its default parameters.
_ACTIVATIONS: dict[str, tuple[kernels.Activation, float, float]] = {
    "": ("None", 0, 0),
    "Clip": ("Clip", -math.inf, math.inf),
    "HardSigmoid": ("HardSigmoid", 0.2, 0.5),
    "HardSwish": ("HardSwish", 0, 0),
    "LeakyRelu": ("LeakyRelu", 0.01, 0),
    "Relu": ("Clip", 0, math.inf),
    "Sigmoid": ("Sigmoid", 0, 0),
    "Tanh": ("Tanh", 0, 0),
}
# The others that onnxruntime's optimizer puts into a FusedGemm, with their default attributes.
_UNABSORBED_ACTIVATIONS: dict[str, dict[str, float]] = {
    "Elu": {"alpha": 1.0},
    "ParametricSoftplus": {"alpha": 1.0, "beta": 1.0},
    "ScaledTanh": {"alpha": 1.0, "beta": 1.0},
    "Selu": {"alpha": 1.6732631921768188, "gamma": 1.0507010221481323},
    "Softplus": {},
    "Softsign": {},
    "ThresholdedRelu": {"alpha": 1.0},
}


def _add(builder: Builder, x: Value, addend: Value | None) -> Value:
    if addend is None:
        return x
    return builder.op(kernels.Add(x, addend), shape=unknown_sizes(x, addend))


@lowers(*microsoft("Gelu", "BiasGelu", "FastGelu"), refuse=_TYPED)
def _gelu(builder: Builder, node: Node) -> None:
    name: kernels.Activation = "GeluTanh" if node.op_type == "FastGelu" else "Gelu"
    activate(builder, _add(builder, required(node, 0), node.input(1)), name, into=result(node))


@lowers(*microsoft("QuickGelu"), refuse=_TYPED)
def _quick_gelu(builder: Builder, node: Node) -> None:
    alpha = attributes_of(node)["alpha"]
    activate(builder, required(node, 0), "Swish", alpha, into=result(node))


@lowers("SimplifiedLayerNormalization", refuse=_TYPED)
def _simplified_layer_norm(builder: Builder, node: Node) -> None:
    scale = required(node, 1)
    x = builder.cast(required(node, 0), scale.dtype or DataType.FLOAT)
    kernel = kernels.RMSNormalization(x, scale, **given(node, "axis", "epsilon"))
    _normalize(builder, kernel, result(node), (None, node.output(1)))


def _normalize(
    builder: Builder,
    kernel: kernels.RowNormalization,
    output: Value,
    statistics: Sequence[Value | None],
) -> None:
    """The statistics are float32, whatever the input is."""
    computed = [value and temporary(output.dtype) for value in statistics]
    builder.emit(kernel, [output, *computed])
    for source, target in zip(computed, statistics, strict=True):
        if source and target:
            builder.cast(source, DataType.FLOAT, into=target)


@lowers(*microsoft("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), refuse=_TYPED)
def _skip_layer_norm(builder: Builder, node: Node) -> None:
    centered = node.op_type == "SkipLayerNormalization"
    x = _add(builder, required(node, 0), node.input(4 if centered else 3))
    total = builder.op(kernels.Add(x, required(node, 1)), into=node.output(3))
    kind = kernels.LayerNormalization if centered else kernels.RMSNormalization
    scale, bias = required(node, 2), node.input(3) if centered else None
    kernel = kind(total, scale, bias, epsilon=attributes_of(node)["epsilon"])
    _normalize(builder, kernel, result(node), (node.output(1), node.output(2)))


def _refuse_matmul(node: Node) -> str | None:
    for index, side in enumerate("AB"):
        if attributes_of(node)[f"transBatch{side}"] and required(node, index).rank is None:
            return f"transBatch{side} needs the rank of its input"
    return _TYPED(node)


@lowers(*microsoft("FusedMatMul", "TransposeMatMul"), refuse=_refuse_matmul)
def _fused_matmul(builder: Builder, node: Node) -> None:
    operands = []
    for index, side in enumerate("AB"):
        operand = required(node, index)
        if node.attributes.get(f"transBatch{side}"):
            last = (operand.rank or 0) - 1
            if last < 2:
                raise InvalidModel(f"transBatch{side} needs a batch axis", node=node.name)
            operand = builder.transpose(operand, (*range(1, last), 0, last))
        operands.append(operand)
    options = given(node, "alpha", "transA", "transB")
    a, b = operands
    builder.op(kernels.MatMul(a, b, **options), into=result(node))


def _refuse_activation(node: Node) -> str | None:
    name = attributes_of(node)["activation"]
    return _TYPED(node) if name in _ACTIVATIONS else f"the activation {name} is not supported"


def _activate_as_fused(
    builder: Builder, node: Node, x: Value, parameters: Sequence[float | None]
) -> None:
    name = node.attributes.get("activation", "")
    kind, alpha, beta = _ACTIVATIONS[name]
    if name != "Relu":
        first, second, *_ = (*parameters, None, None)
        alpha, beta = alpha if first is None else first, beta if second is None else second
    activate(builder, x, kind, alpha, beta, into=result(node))


def _activate_apart(builder: Builder, node: Node, x: Value) -> None:
    name, dtype, y = node.attributes["activation"], x.dtype or DataType.FLOAT, result(node)
    parameters = {
        parameter: node.attributes.get(f"activation_{parameter}", default)
        for parameter, default in _UNABSORBED_ACTIVATIONS[name].items()
    }
    if name == "ThresholdedRelu":
        threshold = constant(parameters["alpha"], dtype)
        passes = builder.op(kernels.Greater(x, threshold), dtype=DataType.BOOL)
        builder.op(kernels.Where(passes, x, constant(0, dtype)), into=y)
    elif name in ("ParametricSoftplus", "ScaledTanh"):
        x = builder.op(kernels.Mul(x, constant(parameters["beta"], dtype)))
        if name == "ScaledTanh":
            x = activate(builder, x, "Tanh")
        else:
            x = builder.op(kernels.Softplus(x))
        builder.op(kernels.Mul(x, constant(parameters["alpha"], dtype)), into=y)
    else:
        lower(builder, Node(node.name, name, "", node.version, (x,), (y,), parameters))


def _refuse_gemm_activation(node: Node) -> str | None:
    if attributes_of(node)["activation"] in _UNABSORBED_ACTIVATIONS:
        return _TYPED(node)
    return _refuse_activation(node)


@lowers(*microsoft("FusedGemm"), refuse=_refuse_gemm_activation)
def _fused_gemm(builder: Builder, node: Node) -> None:
    product = temporary(dtype_of(node, 0), (None, None))
    options = given(node, "alpha", "beta", "transA", "transB")
    lower_gemm(builder, dataclasses.replace(node, outputs=(product,), attributes=options))
    if attributes_of(node)["activation"] in _UNABSORBED_ACTIVATIONS:
        _activate_apart(builder, node, product)
        return
    parameters = given(node, "activation_alpha", "activation_beta")
    ordered = [parameters.get(f"activation_{name}") for name in ("alpha", "beta")]
    _activate_as_fused(builder, node, product, ordered)


@lowers(*microsoft("FusedConv"), refuse=_refuse_activation)
def _fused_conv(builder: Builder, node: Node) -> None:
    convolved = temporary(dtype_of(node, 0), result(node).shape)
    options = given(node, "group", *WINDOW_ATTRIBUTES)
    conv = kernels.Conv(required(node, 0), required(node, 1), node.input(2), **options)
    emit_convolution(builder, conv, convolved)
    parameters = node.attributes.get("activation_params", ())
    _activate_as_fused(builder, node, _add(builder, convolved, node.input(3)), parameters)
