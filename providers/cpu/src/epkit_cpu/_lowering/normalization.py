"""Softmax and the normalisations."""

from __future__ import annotations

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._registry import direct, lowers

direct("Softmax", "LogSoftmax", "Hardmax")
direct("InstanceNormalization", "GroupNormalization")


def _refuse_unknown_type(node: Node) -> str | None:
    return "the element type is not known" if required(node, 0).dtype is None else None


def _element_type(node: Node) -> DataType:
    return required(node, 0).dtype or DataType.FLOAT


@lowers("LayerNormalization", "RMSNormalization", refuse=_refuse_unknown_type)
def _layer_normalization(builder: Builder, node: Node) -> None:
    """The scale and the statistics may each have a type of their own."""
    dtype = _element_type(node)
    inputs = [value and builder.cast(value, dtype) for value in node.inputs]
    results = [
        output if output is None or output.dtype in (dtype, None) else temporary(dtype)
        for output in node.outputs
    ]
    builder.emit(node.op, inputs, results, **node.attributes)
    for result, output in zip(results, node.outputs, strict=True):
        if result and output and output.dtype and result is not output:
            builder.cast(result, output.dtype, into=output)


@lowers("epkit.fused.Normalization")
def _fused_normalization(builder: Builder, node: Node) -> None:
    kernel = "LayerNormalization" if node.attributes["centered"] else "RMSNormalization"
    axis, epsilon = node.attributes["axis"], node.attributes["epsilon"]
    builder.op(kernel, *node.inputs, into=node.output(), axis=axis, epsilon=epsilon)


@lowers("LpNormalization", refuse=_refuse_unknown_type)
def _lp_normalization(builder: Builder, node: Node) -> None:
    x, dtype, p = required(node, 0), _element_type(node), node.attributes["p"]
    if p not in (1, 2):
        raise InvalidModel(f"p must be 1 or 2, but is {p}", node=node.name)
    axes = constant([node.attributes["axis"]], DataType.INT64)
    if p == 1:
        norm = builder.op("ReduceSum", builder.op("Abs", x), axes)
    else:
        squares = builder.op("ReduceSum", builder.op("Mul", x, x), axes)
        norm = builder.op("Activate", squares, activation="Sqrt")
    is_zero = builder.op("Equal", norm, constant(0, dtype), dtype=DataType.BOOL)
    divisor = builder.op("Where", is_zero, constant(1, dtype), norm, dtype=dtype)
    builder.op("Div", x, divisor, into=node.output())


def _refuse_batch_normalization(node: Node) -> str | None:
    if node.version < 14 and any(node.outputs[1:]):
        return "the training outputs of opsets before 14 have no kernel"
    return _refuse_unknown_type(node)


@lowers("BatchNormalization", refuse=_refuse_batch_normalization)
def _batch_normalization(builder: Builder, node: Node) -> None:
    x, dtype = required(node, 0), _element_type(node)
    parameters = [required(node, index) for index in range(1, 5)]
    training = node.attributes.get("training_mode", 0)
    if not training and all(parameter.is_constant for parameter in parameters):
        factor, shift = _folded_affine(node, parameters)
    else:
        scale, bias, mean, variance = (builder.cast(value, dtype) for value in parameters)
        if training:
            mean, variance = _batch_statistics(builder, node, mean, variance)
        padded = builder.op("Add", variance, constant(node.attributes["epsilon"], dtype))
        factor = builder.op("Div", scale, builder.op("Activate", padded, activation="Sqrt"))
        shift = builder.op("Sub", bias, builder.op("Mul", mean, factor))
    if node.attributes.get("spatial", 1):
        builder.op("ChannelAffine", x, factor, shift, into=node.output(), axis=1)
    else:
        builder.op("Add", builder.op("Mul", x, factor), shift, into=node.output())


def _folded_affine(node: Node, parameters: list[Value]) -> tuple[Value, Value]:
    if len({parameter.shape for parameter in parameters}) > 1:
        raise InvalidModel("scale, bias, mean and variance differ in shape", node=node.name)
    scale, bias, mean, variance = (np.asarray(p.constant, np.float64) for p in parameters)
    dtype = _element_type(node)
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attributes["epsilon"])
        return constant(factor, dtype), constant(bias - mean * factor, dtype)


def _batch_statistics(
    builder: Builder, node: Node, running_mean: Value, running_variance: Value
) -> tuple[Value, Value]:
    """The batch's own mean and variance. Also updates the running ones, as outputs 1 and 2."""
    dtype = _element_type(node)
    x = builder.reshape(required(node, 0), (0, 0, -1))
    axes = constant([0, 2], DataType.INT64)
    deviation = builder.op("Sub", x, builder.op("ReduceMean", x, axes))
    mean = builder.op("ReduceMean", x, axes, keepdims=0)
    variance = builder.op("ReduceMean", builder.op("Mul", deviation, deviation), axes, keepdims=0)
    momentum = node.attributes["momentum"]
    for index, old, new in ((1, running_mean, mean), (2, running_variance, variance)):
        if output := node.output(index):
            kept = builder.op("Mul", old, constant(momentum, dtype))
            added = builder.op("Mul", new, constant(1 - momentum, dtype))
            builder.cast(builder.op("Add", kept, added), output.dtype or dtype, into=output)
    return mean, variance
