"""Operators that map each element on its own, or pairs of elements that broadcast."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from epkit.sdk import DataType, InvalidModel, Node, Value
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._kernel import Binary
from epkit_cpu._registry import direct, kernel_named, lowers
from epkit_toolkit import operand, scalar

_FLOATS = (DataType.FLOAT, DataType.DOUBLE, None)
_SIGNED = (DataType.INT8, DataType.INT16, DataType.INT32, DataType.INT64)
_UNSIGNED = (DataType.UINT8, DataType.UINT16, DataType.UINT32, DataType.UINT64)

# Per operator, from its attributes: the activation and its parameters.
_ACTIVATIONS: dict[str, Callable[[Mapping[str, Any]], tuple[Any, ...]]] = {
    "Erf": lambda _: ("Erf",),
    "Exp": lambda _: ("Exp",),
    "HardSigmoid": lambda given: ("HardSigmoid", given["alpha"], given["beta"]),
    "HardSwish": lambda _: ("HardSwish",),
    "LeakyRelu": lambda given: ("LeakyRelu", given["alpha"]),
    "Sigmoid": lambda _: ("Sigmoid",),
    "Sqrt": lambda _: ("Sqrt",),
    "Swish": lambda given: ("Swish", given["alpha"]),
    "Tanh": lambda _: ("Tanh",),
}
# For each variadic operator, the kernel that combines two of its inputs.
_FOLDED_WITH: dict[str, type[Binary]] = {
    "Max": kernels.Max,
    "Mean": kernels.Add,
    "Min": kernels.Min,
    "Sum": kernels.Add,
}


def _legacy_broadcasting(node: Node) -> str | None:
    if node.version < 7 and "axis" in node.attributes:
        return "broadcasting along an axis, as before opset 7, is not supported"
    return None


def _legacy_slopes(node: Node) -> str | None:
    return "PRelu before opset 7 is not supported" if node.version < 7 else None


direct("Add", "Sub", "Mul", "Div", "Pow", "Mod", refuse=_legacy_broadcasting)
direct("Equal", "Less", "Greater", refuse=_legacy_broadcasting)
direct("LessOrEqual", "GreaterOrEqual")
direct("And", "Or", "Xor", refuse=_legacy_broadcasting)
direct("PRelu", refuse=_legacy_slopes)
direct("Not", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "BitShift")
direct("Where", "Cast", "BitCast")
direct("Abs", "Neg", "Sign", "Reciprocal", "Floor", "Ceil", "Round")
direct("Log", "Log1p", "Expm1", "Softplus", "Softsign", "Mish")
direct("Sin", "Cos", "Tan", "Asin", "Acos", "Atan")
direct("Sinh", "Cosh", "Asinh", "Acosh", "Atanh")


def activate(
    builder: Builder,
    x: Value,
    activation: kernels.Activation,
    alpha: float = 0.0,
    beta: float = 0.0,
    into: Value | None = None,
) -> Value:
    """One of the activations that the kernels of MatMul and Conv can absorb."""
    kernel = kernels.Activate(
        x, activation=activation, activation_alpha=alpha, activation_beta=beta
    )
    return builder.op(kernel, shape=x.shape, into=into)


def is_integer(value: Value) -> bool:
    return value.dtype in _SIGNED or value.dtype in _UNSIGNED


@lowers(*_ACTIVATIONS)
def _activation(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    activation, *parameters = _ACTIVATIONS[node.op](node.attributes)
    if x.dtype and is_integer(x):
        result = activate(builder, builder.cast(x, DataType.DOUBLE), activation)
        builder.cast(result, x.dtype, into=node.output())
    else:
        alpha, beta = (*parameters, 0.0, 0.0)[:2]
        activate(builder, x, activation, alpha, beta, into=node.output())


@lowers("Gelu")
def _gelu(builder: Builder, node: Node) -> None:
    approximate = node.attributes["approximate"]
    if approximate not in ("none", "tanh"):
        raise InvalidModel(f"the approximation {approximate!r} is unknown", node=node.name)
    activation: kernels.Activation = "GeluTanh" if approximate == "tanh" else "Gelu"
    activate(builder, required(node, 0), activation, into=node.output())


@lowers("Relu")
def _relu(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    if x.dtype and is_integer(x):
        builder.op(kernels.Max(x, constant(0, x.dtype)), into=node.output())
    else:
        activate(builder, x, "Clip", 0.0, math.inf, into=node.output())


@lowers("Clip")
def _clip(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    low, high = operand(node, 1), operand(node, 2)
    alpha = scalar(low) if low else -math.inf
    beta = scalar(high) if high else math.inf
    fixed = all(isinstance(bound, float) and not math.isnan(bound) for bound in (alpha, beta))
    if fixed and x.dtype in _FLOATS:
        activate(builder, x, "Clip", alpha, beta, into=node.output())
        return
    for kernel, bound in ((kernels.Max, low), (kernels.Min, high)):
        if bound:
            single = bound if bound.shape == () else builder.reshape(bound, ())
            x = builder.op(kernel(x, single), shape=x.shape)
    builder.op(kernels.Identity(x), into=node.output())


@lowers("Elu", "Selu", "Celu")
def _exponential_unit(builder: Builder, node: Node) -> None:
    alpha = node.attributes["alpha"]
    gamma = node.attributes.get("gamma", 1.0)
    if node.op == "Celu" and alpha == 0:
        raise InvalidModel("Celu divides by alpha, which is zero", node=node.name)
    rate = 1 / alpha if node.op == "Celu" else 1.0
    unit = kernels.ExponentialUnit(required(node, 0), slope=gamma, depth=gamma * alpha, rate=rate)
    builder.op(unit, into=node.output())


@lowers("IsNaN", "IsInf")
def _classify(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    wide = x if x.dtype is DataType.FLOAT else builder.cast(x, DataType.DOUBLE)
    builder.op(kernel_named(node.op).from_node(node, [wide]), into=node.output())


@lowers("CastLike")
def _cast_like(builder: Builder, node: Node) -> None:
    x, like = required(node, 0), required(node, 1)
    if like.dtype is None:
        builder.emit(kernels.CastLike.from_node(node), node.outputs)
    else:
        cast = kernels.Cast.from_node(node, [x])
        cast.to = int(like.dtype)
        builder.emit(cast, node.outputs)


@lowers(*_FOLDED_WITH)
def _variadic(builder: Builder, node: Node) -> None:
    kernel = _FOLDED_WITH[node.op]
    result = required(node, 0)
    steps = [(kernel, required(node, index)) for index in range(1, len(node.inputs))]
    if not steps:
        builder.op(kernels.Identity(result), into=node.output())
        return
    if node.op == "Mean":
        steps.append((kernels.Div, constant(len(node.inputs), result.dtype or DataType.FLOAT)))
    for count, (step, other) in enumerate(steps, 1):
        into = node.output() if count == len(steps) else None
        result = builder.op(step(result, other), into=into)


@lowers("Shrink")
def _shrink(builder: Builder, node: Node) -> None:
    x = required(node, 0)
    dtype = DataType.FLOAT if x.dtype is DataType.FLOAT else DataType.DOUBLE
    wide, bias = builder.cast(x, dtype), constant(node.attributes["bias"], dtype)
    result = constant(0, dtype)
    sides = ((kernels.Greater, 1, kernels.Sub), (kernels.Less, -1, kernels.Add))
    for comparison, sign, shift in sides:
        bound = constant(sign * node.attributes["lambd"], dtype)
        beyond = builder.op(comparison(wide, bound), dtype=DataType.BOOL)
        shifted = builder.op(shift(wide, bias))
        result = builder.op(kernels.Where(beyond, shifted, result), dtype=dtype)
    builder.op(kernels.CastLike(result, x), into=node.output())


def _trains_by_attribute(node: Node) -> str | None:
    return None if node.attributes.get("is_test", 1) else "no training mode before opset 7"


@lowers("Dropout", refuse=_trains_by_attribute)
def _dropout(builder: Builder, node: Node) -> None:
    x, training = required(node, 0), operand(node, 2)
    if training and scalar(training) is not False:
        _drop(builder, node, x, training)
        return
    if mask := node.output(1):
        # Before opset 10 the mask had the type of the data.
        dtype = DataType.BOOL if node.version >= 10 else x.dtype or DataType.FLOAT
        shape = builder.op(kernels.Shape(x), dtype=DataType.INT64)
        builder.op(kernels.Expand(constant(1, dtype), shape), into=mask)
    builder.op(kernels.Identity(x), into=node.output())


def _drop(builder: Builder, node: Node, x: Value, training: Value) -> None:
    dtype = DataType.DOUBLE if x.dtype is DataType.DOUBLE else DataType.FLOAT
    wide, ratio = builder.cast(x, dtype), operand(node, 1)
    noise = builder.op(kernels.RandomUniformLike(wide, seed=node.attributes.get("seed")))
    dropped = temporary(dtype, x.shape)
    ratio = ratio and builder.cast(ratio, DataType.DOUBLE)
    builder.emit(kernels.Dropout(wide, ratio, training, noise), [dropped, node.output(1)])
    builder.cast(dropped, x.dtype or dtype, into=node.output())
