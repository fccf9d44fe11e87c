"""What follows a product or a norm, and may be folded into it."""

from __future__ import annotations

from typing import Any

from epkit_tools.conformance._fusions.recipes import SIDE, Sketch, Step, step
from epkit_tools.conformance._graphs.graph import Shape, Tensor


def operator(b: Sketch, x: Tensor, op: str, **attributes: Any) -> Tensor:
    return b.inner("activated", b.op(op, x, **attributes))


def bias(
    b: Sketch,
    x: Tensor,
    shape: Shape = (SIDE,),
    *,
    op: str = "Add",
    fed: bool = False,
    first: bool = False,
) -> Tensor:
    operands = (x, b.weights(shape, spread=0.7, mean=0.8, fed=fed))
    return b.inner("biased", b.op(op, *(operands[::-1] if first else operands)))


def scale(
    b: Sketch, x: Tensor, shape: Shape = (SIDE,), *, mean: float = 2, fed: bool = False
) -> Tensor:
    return b.inner("scaled", b.op("Mul", x, b.weights(shape, spread=0.7, mean=mean, fed=fed)))


def divisor(b: Sketch, x: Tensor, shape: Shape = (SIDE,), *, first: bool = False) -> Tensor:
    operands = (x, b.weights(shape, spread=0.3, mean=3))
    return b.op("Div", *(operands[::-1] if first else operands))


def residual(b: Sketch, x: Tensor, shape: Shape | None = None, *, op: str = "Add") -> Tensor:
    return b.inner("sum", b.op(op, x, b.data(shape or x.shape)))


def doubled(b: Sketch, x: Tensor) -> Tensor:
    """A residual that is the value itself."""
    return b.op("Add", x, x)


def clip(
    b: Sketch, x: Tensor, low: float | None = 0, high: float | None = 6, *, fed: bool = False
) -> Tensor:
    def bound(value: float | None) -> Tensor | None:
        if value is None:
            return None
        return b.feed((), lambda _: value) if fed else b.number(value, x)

    return b.inner("activated", b.op("Clip", x, bound(low), bound(high)))


def batch_norm(b: Sketch, x: Tensor, epsilon: float | None = None) -> Tensor:
    """The variance of every other channel is about the epsilon, and its scale as small."""
    channels = x.size(1)
    sizes = [(epsilon or 1e-5) ** (channel % 2) for channel in range(channels)]
    variance = b.values.uniform(0.3, 1.5, channels) * sizes
    gain = b.values.normal(1, 1, channels) * 2 * variance**0.5
    shift, mean = b.weights((channels,)), b.weights((channels,))
    parameters = (b.constant(gain, x.dtype), shift, mean, b.constant(variance, x.dtype))
    return b.inner("normalized", b.op("BatchNormalization", x, *parameters, epsilon=epsilon))


relu = step(operator, op="Relu")

ACTIVATIONS: dict[str, Step] = {
    "relu": relu,
    "relu6": clip,
    "clip_to_one": step(clip, low=-1, high=1),
    "clip_low_only": step(clip, low=1, high=None),
    "clip_high_only": step(clip, low=None, high=0.5),
    "clip_with_fed_bounds": step(clip, low=-1, high=2, fed=True),
    "leaky_relu": step(operator, op="LeakyRelu"),
    "leaky_relu_alpha": step(operator, op="LeakyRelu", alpha=0.6),
    "elu_alpha": step(operator, op="Elu", alpha=3.0),
    "sigmoid": step(operator, op="Sigmoid"),
    "tanh": step(operator, op="Tanh"),
    "hard_sigmoid": step(operator, op="HardSigmoid"),
    "hard_sigmoid_alpha_beta": step(operator, op="HardSigmoid", alpha=-0.4, beta=0.2),
    "hard_swish": step(operator, op="HardSwish"),
}
"""The single operators that products are fused with."""
