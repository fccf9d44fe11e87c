"""Reductions, softmax and the normalisations."""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.arithmetic import error_growth
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.operators.registry import Call, rule

# exp() of less than minus this is zero in float32.
_VANISHING = 104


def largest(call: Call, x: Bounds, axes: tuple[int, ...]) -> Bounds:
    """The maximum. A kernel may start from the type's lowest number instead of minus infinity."""
    low, high = (end.max(axes, keepdims=True) for end in (x.low, x.high))
    high = np.maximum(high, float(np.finfo(call.node.dtypes[0]).min))
    return call.math.compared(Bounds(low, high).opened(np.asarray(x.open.any(axes, keepdims=True))))


@rule("ReduceMax", "ReduceMean", "ReduceSum")
def _reduce(call: Call, x: Bounds, given: Bounds | None = None) -> Bounds:
    axes = call.axes(given)
    if call.node.op == "ReduceMax":
        result = largest(call, x, axes)
    else:
        result = (call.math.sum if call.node.op == "ReduceSum" else call.math.mean)(x, axes)
    return result if call.get("keepdims", 1) else result.map(lambda end: end.squeeze(axes))


def _axes_from(first: int, x: Bounds) -> tuple[int, ...]:
    return tuple(range(len(x.shape))[first:])


@rule("GlobalAveragePool")
def _global_average_pool(call: Call, x: Bounds) -> Bounds:
    return call.math.mean(x, _axes_from(2, x))


@rule("GlobalMaxPool")
def _global_max_pool(call: Call, x: Bounds) -> Bounds:
    return largest(call, x, _axes_from(2, x))


@rule("Softmax")
def _softmax(call: Call, x: Bounds) -> Bounds:
    axes = (call.get("axis", -1),) if call.node.opset >= 13 else _axes_from(call.get("axis", 1), x)

    def top(end: Array) -> Array:
        return np.asarray(end.max(axes, keepdims=True))

    def share(own: Array, rivals: Array) -> Array:
        total = np.exp(rivals - top(rivals)).sum(axes, keepdims=True)
        return np.asarray(np.minimum(np.exp(own - top(rivals)) / total, 1))

    weights = Bounds(share(x.low, x.high), share(x.high, x.low))
    # The rounding of `x - max` becomes a relative error of the exponential.
    distance = np.minimum(top(x.high) - x.low, _VANISHING)
    growth = error_growth(x.low.size // top(x.low).size) + distance / 4
    result = call.math.rounded(weights, weights.high * growth)
    undecided = np.isinf(top(x.low)) | np.isinf(top(x.high))
    result = result.opened(undecided).with_nan(top(x.nan) | (top(x.high) == -np.inf))
    return result if call.math.has_infinities else result.opened(result.nan)


def _divided_by_root_mean_square(call: Call, x: Bounds, axes: tuple[int, ...]) -> Bounds:
    squares = call.math.mean(call.math.power(x, 2), axes)
    return call.math.divide(x, _deviation(call, squares))


def _deviation(call: Call, variance: Bounds) -> Bounds:
    return call.math.sqrt(call.math.add(variance, Bounds.exactly(call.get("epsilon", 1e-5))))


def _along_channels(x: Bounds, *parameters: Bounds) -> list[Bounds]:
    shape = (-1,) + (1,) * (len(x.shape) - 2)
    return [parameter.map(lambda end: end.reshape(shape)) for parameter in parameters]


@rule("LayerNormalization", "RMSNormalization")
def _layer_normalization(
    call: Call, x: Bounds, scale: Bounds, bias: Bounds | None = None
) -> Bounds:
    axes = _axes_from(call.get("axis", -1), x)
    if call.node.op == "LayerNormalization":
        x = call.math.subtract(x, call.math.mean(x, axes))
    scaled = call.math.multiply(_divided_by_root_mean_square(call, x, axes), scale)
    return call.math.add(scaled, bias) if bias else scaled


@rule("BatchNormalization")
def _batch_normalization(call: Call, x: Bounds, *parameters: Bounds) -> Bounds:
    scale, bias, mean, variance = _along_channels(x, *parameters)
    centered, deviation = call.math.subtract(x, mean), _deviation(call, variance)
    scaled = call.math.multiply(call.math.divide(centered, deviation), scale)
    return call.math.add(scaled, bias)
