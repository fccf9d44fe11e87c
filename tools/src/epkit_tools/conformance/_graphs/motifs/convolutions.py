"""Convolutions and pooling, and the blocks that image models make of them."""

from __future__ import annotations

import math
from typing import Any

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Tensor, least
from epkit_tools.conformance._graphs.motifs.activations import activation
from epkit_tools.conformance._graphs.motifs.epilogues import epilogue
from epkit_tools.conformance._graphs.motifs.operands import is_image, width

_PAD_AXES_SINCE = 18


def _convolve(b: Builder, x: Tensor, channels: int, group: int, window: dict[str, Any]) -> Tensor:
    shape = (channels, x.size(1) // group, *window["kernel_shape"])
    weights = b.weights(shape, x, 1 / math.sqrt(math.prod(shape[1:])))
    bias = b.weights((channels,), x) if b.chance.happens(0.6) else None
    return b.op("Conv", x, weights, bias, group=group, **window)


def _centered(x: Tensor, size: int) -> dict[str, Any]:
    """The window that keeps an image's size."""
    return {"kernel_shape": [size] * (x.rank - 2), "pads": [size // 2] * 2 * (x.rank - 2)}


def _any_window(b: Builder, x: Tensor, dilates: bool) -> dict[str, Any]:
    """A random window that fits the image in every example."""
    sizes = [least(size) for size in x.shape[2:]]
    kernel = [min(size, b.chance.choose(1, 2, 3, 3, 5)) for size in sizes]
    strides = [min(size, b.chance.choose(1, 1, 2)) for size in kernel]
    window: dict[str, Any] = {"kernel_shape": kernel, "strides": strides}
    if b.chance.happens(0.25):
        return window | {"auto_pad": b.chance.choose("SAME_UPPER", "SAME_LOWER", "VALID")}
    if dilates and b.chance.happens(0.3):
        window["dilations"] = [1 + (2 * k <= n) for k, n in zip(kernel, sizes, strict=True)]
    return window | {"pads": [b.chance.between(0, size // 2) for size in kernel * 2]}


def pointwise(b: Builder, x: Tensor, channels: int | None = None) -> Tensor:
    return _convolve(b, x, channels or b.chance.choose(x.size(1), width(b)), 1, _centered(x, 1))


def convolution(b: Builder, x: Tensor) -> Tensor:
    divisors = [group for group in (2, 3, 4, x.size(1)) if x.size(1) % group == 0]
    group = b.chance.choose(1, 1, b.chance.choose(*divisors))
    channels = b.chance.choose(x.size(1), group * max(1, min(width(b), 24) // group))
    window = b.chance.choose(_centered(x, 1), _centered(x, 3), _any_window(b, x, dilates=True))
    return _convolve(b, x, channels, group, window)


def layer(b: Builder, x: Tensor) -> Tensor:
    return epilogue(b, convolution(b, x), 1, x)


def wide_layer(b: Builder, x: Tensor) -> Tensor:
    """A 3 x 3 convolution with enough channels for Winograd's method."""
    if x.size(1) < 16:
        x = b.data((x.shape[0], b.chance.choose(16, 17, 24), *x.shape[2:]), x.dtype)
    window = b.chance.usually(_centered(x, 3), _any_window(b, x, dilates=True))
    return epilogue(b, _convolve(b, x, b.chance.choose(x.size(1), 16, 20), 1, window), 1, x)


def pad(b: Builder, x: Tensor) -> Tensor:
    """Pad the image, usually with zeros, which a convolution could add itself."""
    mode = b.chance.choose(None, None, None, None, "reflect", "edge")
    axes = b.chance.usually(range(2, x.rank), range(x.rank))
    most = [min(2, least(x.shape[axis]) - 1) if mode else 2 for axis in axes]
    margins = [[b.chance.between(0, size) for size in most] for _ in ("before", "after")]
    if mode is None and least(x.shape[-1]) > 1 and b.chance.deviates():
        margins[0][-1] = -1
    value = b.chance.choose(None, None, 0, 1.5)
    fill = None if value is None or mode else b.parameter((), lambda _: value, x.dtype)
    if b.opset >= _PAD_AXES_SINCE and b.chance.happens():
        listed = b.constant([b.axis(axis, x) for axis in axes])
        return b.op("Pad", x, b.constant(margins[0] + margins[1]), fill, listed, mode=mode)
    untouched = [0] * axes[0]
    return b.op(
        "Pad", x, b.constant(untouched + margins[0] + untouched + margins[1]), fill, mode=mode
    )


def padded_layer(b: Builder, x: Tensor) -> Tensor:
    return b.chance.choose(layer, layer, pooling)(b, pad(b, x))


def separable_block(b: Builder, x: Tensor) -> Tensor:
    """MobileNet's block: an optional expansion, a depthwise convolution and a projection."""
    y = x
    if b.chance.happens(0.6):
        y = activation(b, b.chance.usually(pointwise, convolution)(b, x))
    if is_image(y):
        window = b.chance.choose(_centered(y, 3), _centered(y, 5), _any_window(b, y, dilates=True))
        y = epilogue(b, _convolve(b, y, y.size(1) * b.chance.usually(1, 2), y.size(1), window), 1)
    if is_image(y):
        y = convolution(b, y) if b.chance.deviates() else pointwise(b, y, x.size(1))
    return epilogue(b, y, 1, x)


def squeeze_and_excite(b: Builder, x: Tensor) -> Tensor:
    x = convolution(b, x)
    if b.chance.happens():
        mean = b.op("GlobalAveragePool", x)
    else:
        mean = b.on_axes("ReduceMean", x, [b.axis(axis, x) for axis in range(2, x.rank)])
    gate = b.op(b.chance.choose("Sigmoid", "HardSigmoid"), pointwise(b, mean, x.size(1)))
    return b.op("Mul", x, gate)


def pool(b: Builder, x: Tensor) -> Tensor:
    match op := b.chance.choose(*["MaxPool", "AveragePool"] * 3, "GlobalMaxPool"):
        case "MaxPool":
            return b.op(op, x, **_any_window(b, x, dilates=False))
        case "AveragePool":
            window = _any_window(b, x, dilates=False)
            return b.op(op, x, count_include_pad=b.chance.choose(0, 1), **window)
    return b.op(op, x)


def pooling(b: Builder, x: Tensor) -> Tensor:
    y = pool(b, b.op("Relu", convolution(b, x)) if b.chance.happens() else x)
    return activation(b, y) if b.chance.happens() else y
