"""Softmax and the normalisations."""

from __future__ import annotations

import numpy as np

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._registry import direct, kernel_named, lowers

direct("Softmax", "LogSoftmax")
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
    builder.emit(kernel_named(node.op).from_node(node, inputs), results)
    for result, output in zip(results, node.outputs, strict=True):
        if result and output and output.dtype and result is not output:
            builder.cast(result, output.dtype, into=output)


@lowers("epkit.fused.Normalization")
def _fused_normalization(builder: Builder, node: Node) -> None:
    kind = kernels.LayerNormalization if node.attributes["centered"] else kernels.RMSNormalization
    axis, epsilon = node.attributes["axis"], node.attributes["epsilon"]
    kernel = kind(required(node, 0), node.input(1), node.input(2), axis=axis, epsilon=epsilon)
    builder.op(kernel, into=node.output())


@lowers("LpNormalization", refuse=_refuse_unknown_type)
def _lp_normalization(builder: Builder, node: Node) -> None:
    x, dtype, p = required(node, 0), _element_type(node), node.attributes["p"]
    if p not in (1, 2):
        raise InvalidModel(f"p must be 1 or 2, but is {p}", node=node.name)
    axes = constant([node.attributes["axis"]], DataType.INT64)
    if p == 1:
        norm = builder.op(kernels.ReduceSum(builder.op(kernels.Abs(x)), axes))
    else:
        squares = builder.op(kernels.ReduceSum(builder.op(kernels.Mul(x, x)), axes))
        norm = builder.op(kernels.Activate(squares, activation="Sqrt"))
    is_zero = builder.op(kernels.Equal(norm, constant(0, dtype)), dtype=DataType.BOOL)
    divisor = builder.op(kernels.Where(is_zero, constant(1, dtype), norm), dtype=dtype)
    builder.op(kernels.Div(x, divisor), into=node.output())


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
        padded = builder.op(kernels.Add(variance, constant(node.attributes["epsilon"], dtype)))
        deviation = builder.op(kernels.Activate(padded, activation="Sqrt"))
        factor = builder.op(kernels.Div(scale, deviation))
        shift = builder.op(kernels.Sub(bias, builder.op(kernels.Mul(mean, factor))))
    if node.attributes.get("spatial", 1):
        builder.op(kernels.ChannelAffine(x, factor, shift, axis=1), into=node.output())
    else:
        builder.op(kernels.Add(builder.op(kernels.Mul(x, factor)), shift), into=node.output())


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
    deviation = builder.op(kernels.Sub(x, builder.op(kernels.ReduceMean(x, axes))))
    mean = builder.op(kernels.ReduceMean(x, axes, keepdims=False))
    squares = builder.op(kernels.Mul(deviation, deviation))
    variance = builder.op(kernels.ReduceMean(squares, axes, keepdims=False))
    momentum = node.attributes["momentum"]
    for index, old, new in ((1, running_mean, mean), (2, running_variance, variance)):
        if output := node.output(index):
            kept = builder.op(kernels.Mul(old, constant(momentum, dtype)))
            added = builder.op(kernels.Mul(new, constant(1 - momentum, dtype)))
            builder.cast(builder.op(kernels.Add(kept, added)), output.dtype or dtype, into=output)
    return mean, variance
