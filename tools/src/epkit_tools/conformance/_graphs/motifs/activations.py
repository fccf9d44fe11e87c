"""Activations, as single operators and as exporters spell them out."""

from __future__ import annotations

import math

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Tensor
from epkit_tools.conformance._graphs.motifs.operands import along


def activation(b: Builder, x: Tensor) -> Tensor:
    return b.chance.choose(_relu, _relu, _clip, _operator, _operator, spelt_out)(b, x)


def spelt_out(b: Builder, x: Tensor) -> Tensor:
    return b.chance.choose(_gelu_by_erf, _gelu_by_tanh, _swish, _hard_swish)(b, x)


def _relu(b: Builder, x: Tensor) -> Tensor:
    return b.op("Relu", x)


def _clip(b: Builder, x: Tensor) -> Tensor:
    bounds = b.chance.choose((0, 6), (0, 6), (-1, 1), (0.25, None), (None, 0.5), (-2, -0.5))
    return _clipped(b, x, *b.chance.usually(bounds, (1, -1)))


def _clipped(b: Builder, x: Tensor, low: float | None, high: float | None) -> Tensor:
    def bound(value: float | None) -> Tensor | None:
        return None if value is None else b.parameter((), lambda _: value, x.dtype)

    return b.op("Clip", x, bound(low), bound(high))


def _operator(b: Builder, x: Tensor) -> Tensor:
    newer = [op for op, since in (("HardSwish", 14), ("Gelu", 20)) if b.opset >= since]
    match op := b.chance.choose(
        "Sigmoid", "Tanh", "LeakyRelu", "HardSigmoid", "Elu", "PRelu", *newer
    ):
        case "LeakyRelu" | "Elu":
            return b.op(op, x, alpha=b.chance.choose(None, 0.2, 1.5, -0.5))
        case "HardSigmoid":
            return b.op(op, x, alpha=b.chance.choose(None, 1 / 6), beta=b.chance.choose(None, 0.4))
        case "Gelu":
            return b.op(op, x, approximate=b.chance.choose(None, "tanh"))
        case "PRelu":
            axis = b.chance.between(0, x.rank - 1)
            return b.op(op, x, b.weights((x.shape[axis], *(1,) * (x.rank - 1 - axis)), x))
    return b.op(op, x)


def scaled(b: Builder, x: Tensor, factor: float) -> Tensor:
    if b.chance.happens():
        return b.op("Mul", x, b.number(factor, x))
    return b.ordered("Div", x, b.number(1 / factor, x))


def _the_same(b: Builder, x: Tensor) -> Tensor:
    """A pattern's second use of its input. In a near miss it is another tensor."""
    return b.op("Add", x, b.weights(along(b, x, -1), x)) if b.chance.deviates() else x


def _half_product(b: Builder, x: Tensor, function: Tensor) -> Tensor:
    """`0.5 * x * (1 + function)`, grouped in any way."""
    gate = b.op(b.chance.usually("Add", "Sub"), function, b.number(1, function))
    x = _the_same(b, x)
    match b.chance.choose("product", "x", "gate"):
        case "product":
            return scaled(b, b.op("Mul", x, gate), 0.5)
        case "x":
            return b.op("Mul", scaled(b, x, 0.5), gate)
    return b.op("Mul", x, scaled(b, gate, 0.5))


def _gelu_by_erf(b: Builder, x: Tensor) -> Tensor:
    function = b.op(b.chance.usually("Erf", "Tanh"), scaled(b, x, math.sqrt(0.5)))
    return _half_product(b, x, function)


def _gelu_by_tanh(b: Builder, x: Tensor) -> Tensor:
    factor = math.sqrt(2 / math.pi)
    if b.chance.happens(0.3):
        square = b.op("Mul", b.op("Mul", x, b.number(0.044715, x)), _the_same(b, x))
        argument = b.op("Mul", scaled(b, x, factor), b.op("Add", square, b.number(1, x)))
    else:
        if b.chance.happens():
            cube = b.op("Pow", x, b.constant(b.chance.usually(3, 2, 4), x.dtype))
        else:
            cube = b.op("Mul", b.op("Mul", x, x), _the_same(b, x))
        argument = scaled(b, b.op("Add", x, b.op("Mul", cube, b.number(0.044715, x))), factor)
    return _half_product(b, x, b.op(b.chance.usually("Tanh", "Erf"), argument))


def _swish(b: Builder, x: Tensor) -> Tensor:
    argument = scaled(b, x, b.chance.choose(1.702, -1)) if b.chance.happens(0.4) else x
    return b.op("Mul", _the_same(b, x), b.op("Sigmoid", argument))


def _hard_swish(b: Builder, x: Tensor) -> Tensor:
    if b.chance.happens(0.4):
        alpha, beta = b.chance.usually(1 / 6, 0.2), b.chance.usually(0.5, 0.6)
        return b.op("Mul", _the_same(b, x), b.op("HardSigmoid", x, alpha=alpha, beta=beta))
    shifted = b.op(b.chance.usually("Add", "Sub"), x, b.number(3, x))
    gate = _clipped(b, shifted, b.chance.usually(0, -1), b.chance.usually(6, 5, None))
    if b.chance.happens():
        return b.op("Mul", _the_same(b, x), scaled(b, gate, 1 / 6))
    return scaled(b, b.op("Mul", _the_same(b, x), gate), 1 / 6)
