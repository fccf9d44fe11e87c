"""What follows a product, and may be folded into it: scales, biases, residuals, activations."""

from __future__ import annotations

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Tensor
from epkit_tools.conformance._graphs.motifs.activations import activation
from epkit_tools.conformance._graphs.motifs.operands import along, broadcasting


def epilogue(b: Builder, y: Tensor, axis: int, skipped: Tensor | None = None) -> Tensor:
    """The channels of `y` lie along `axis`. `skipped` is the residual, if its shape allows."""
    from_end = axis % y.rank - y.rank
    steps = ["affine"] * b.chance.choose(0, 1, 1, 2)
    steps += ["residual"] * b.chance.choose(0, 0, 1) + ["activation"] * b.chance.choose(0, 1, 1)
    if b.chance.deviates(3):
        steps = b.chance.shuffled([*steps, b.chance.choose("affine", "residual", "activation")])
    for step in steps:
        if step == "affine":
            y = _affine(b, y, from_end)
        elif step == "residual":
            y = _residual(b, y, skipped)
        else:
            y = activation(b, y)
    return y


def _affine(b: Builder, y: Tensor, axis: int) -> Tensor:
    can_normalize = y.rank >= 2 and isinstance(y.shape[1], int)
    if can_normalize and b.chance.happens(0.4 if axis % y.rank == 1 else 0.1):
        return batch_normalization(b, y)
    shape = b.chance.choose(along(b, y, axis), along(b, y, axis), ())
    match op := b.chance.choose("Add", "Add", "Sub", "Mul", "Div"):
        case "Add":
            return b.op(op, y, b.weights(shape, y))
        case "Sub":
            return b.op(op, *b.chance.shuffled([y, b.weights(shape, y)]))
        case "Mul":
            return b.op(op, y, b.weights(shape, y, spread=b.chance.usually(1.0, 0, 1e-3, 100)))
    return b.ordered(op, y, b.weights(shape, y, spread=0.2, mean=b.chance.choose(-2, 1.5)))


def batch_normalization(b: Builder, x: Tensor) -> Tensor:
    channels, size = (x.shape[1],), b.chance.usually(1, 1e-4)
    variance = b.parameter(channels, lambda n: size * b.chance.values.uniform(0.2, 2, n), x.dtype)
    scale, bias, mean = (b.weights(channels, x, mean=mean) for mean in (1, 0, 0))
    epsilon = b.chance.choose(None, 1e-3)
    return b.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=epsilon)


def _residual(b: Builder, y: Tensor, skipped: Tensor | None) -> Tensor:
    if b.chance.deviates(2):
        skipped = b.chance.choose(y, b.data(broadcasting(b, y), y.dtype))
    elif skipped is None or (skipped.shape, skipped.dtype) != (y.shape, y.dtype):
        skipped = b.data(y.shape, y.dtype)
    return b.op(b.chance.usually("Add", "Sub", "Sum"), y, skipped)
