"""Layer and RMS normalisation."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, Shape, Tensor
from epkit_tools.conformance._graphs.motifs.operands import broadcasting


def _after_residual(b: Builder, x: Tensor) -> Tensor:
    if b.chance.happens(0.7):
        return x
    if b.chance.happens():
        x = b.op("Add", x, b.weights(x.shape[-1:], x))
    return b.op("Add", x, b.data(x.shape, x.dtype))


def _mean(b: Builder, x: Tensor, axes: Sequence[int]) -> Tensor:
    """A mean over `axes`. A near miss drops them, where the result still broadcasts with x."""
    if b.chance.deviates():
        axes = [b.chance.between(-x.rank, -1)]
    remaining = [size for axis, size in enumerate(x.shape, -x.rank) if axis not in axes]
    aligned = zip(reversed(remaining), reversed(x.shape), strict=False)
    drops = all(size in (1, own) for size, own in aligned) and b.chance.deviates(3)
    listed = [b.axis(axis, x) for axis in b.chance.shuffled(axes)]
    op = b.chance.usually("ReduceMean", "ReduceMean", "ReduceSum")
    return b.on_axes(op, x, listed, keepdims=0 if drops else b.chance.choose(1, None))


def _square(b: Builder, x: Tensor) -> Tensor:
    if b.chance.happens():
        return b.op("Mul", x, x)
    return b.op("Pow", x, b.constant(b.chance.usually(2, 4), x.dtype))


def _epsilon(b: Builder) -> float:
    return b.chance.choose(1e-5, 1e-5, 1e-6, 1e-12, 1e-3, 0.1)


def _divided(b: Builder, x: Tensor, divisor: Tensor) -> Tensor:
    match b.chance.choose("Div", "Div", "Reciprocal", "one over"):
        case "Div":
            return b.ordered("Div", x, divisor)
        case "Reciprocal":
            return b.op("Mul", x, b.op("Reciprocal", divisor))
    return b.op("Mul", x, b.ordered("Div", b.number(1, divisor), divisor))


def spelt_out(b: Builder, x: Tensor) -> Tensor:
    """The norm in elementary operators. Models in float16 often do it in float32, between Casts."""
    dtype = x.dtype
    x = _after_residual(b, x)
    if dtype == HALF and b.chance.happens(0.3):
        x = b.cast(x, FLOAT)
    axes = range(-b.chance.choose(1, 1, 1, min(2, x.rank)), 0)

    deviation = numerator = x
    if b.chance.happens(0.65):
        mean = _mean(b, x, axes)
        deviation = numerator = b.ordered("Sub", x, mean)
        if b.chance.happens(0.25):
            numerator = b.ordered("Sub", x, b.chance.usually(mean, _mean(b, x, axes)))
        numerator = b.chance.usually(numerator, x)
    variance = _mean(b, _square(b, deviation), axes)
    epsilon = b.number(_epsilon(b), variance)
    if b.chance.deviates():
        divisor = b.op("Add", b.op("Sqrt", variance), epsilon)
    else:
        divisor = b.op("Sqrt", b.op("Add", variance, epsilon))
    y = _divided(b, numerator, divisor)

    if y.dtype != dtype:
        y = b.cast(y, dtype)
    for op, mean_weight in b.chance.usually([("Mul", 1), ("Add", 0)], [("Add", 0), ("Mul", 1)]):
        if b.chance.happens(0.75):
            shape = broadcasting(b, y) if b.chance.deviates(3) else y.shape[axes[0] :]
            y = b.op(op, y, b.weights(shape, y, mean=mean_weight))
    return y


def operator(b: Builder, x: Tensor) -> Tensor:
    if b.opset < 17:
        return spelt_out(b, x)
    x = _after_residual(b, x)
    axis = b.chance.choose(-1, -1, -2)
    shape: Shape = x.shape[axis:]
    inputs = [x, b.weights(shape, x, mean=1)]
    op = "RMSNormalization" if b.opset >= 23 and b.chance.happens() else "LayerNormalization"
    if op == "LayerNormalization" and b.chance.happens(0.7):
        inputs.append(b.weights(shape, x))
    return b.op(op, *inputs, axis=b.axis(axis, x), epsilon=_epsilon(b))
