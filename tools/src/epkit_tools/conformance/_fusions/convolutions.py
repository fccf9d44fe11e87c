"""Convolutions, with the padding before them and the nodes after them that are folded in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from epkit_tools.conformance._fusions.activations import hard_swish, swish
from epkit_tools.conformance._fusions.recipes import SIDE, Sketch, Step, observed, recipe, step
from epkit_tools.conformance._fusions.steps import (
    ACTIVATIONS,
    batch_norm,
    bias,
    clip,
    doubled,
    operator,
    relu,
    residual,
    scale,
)
from epkit_tools.conformance._graphs.graph import HALF, Shape, Tensor

_IMAGE = (2, SIDE, SIDE, SIDE)
_CHANNELS = (SIDE, 1, 1)
_SPREAD = 3  # Then a few results in a hundred are beyond the 6 of a Relu6.


def _conv(
    b: Sketch,
    x: Tensor,
    *,
    kernel: Sequence[int] = (1, 1),
    channels: int = SIDE,
    group: int = 1,
    has_bias: bool = True,
    fed: bool = False,
    spread: float = _SPREAD,
    **attributes: Any,
) -> Tensor:
    """The usual kernel has one element, since a short sum has narrow bounds."""
    shape = (channels, x.size(1) // group, *kernel)
    weights = b.weights(shape, spread / math.sqrt(math.prod(shape[1:])), fed=fed)
    addend = b.weights((channels,), spread=1.5, fed=fed) if has_bias else None
    window = {"kernel_shape": list(kernel), "group": group, **attributes}
    return b.inner("conv", b.op("Conv", x, weights, addend, **window))


def _pad(
    b: Sketch,
    x: Tensor,
    margins: Sequence[int] = (0, 0, 1, 1, 0, 0, 1, 1),
    value: float | None = None,
    mode: str | None = None,
    axes: Sequence[int] | None = None,
) -> Tensor:
    fill = None if value is None else b.number(value, x)
    listed = None if axes is None else b.constant(axes)
    return b.inner("padded", b.op("Pad", x, b.constant(margins), fill, listed, mode=mode))


def _layers(b: Sketch, *steps: Step, shape: Shape = _IMAGE) -> Tensor:
    return b.then(b.data(shape), *steps)


def _around(b: Sketch, x: Tensor, steps: Sequence[Step], op: str = "Add") -> Tensor:
    """The steps, joined with their own input."""
    return b.op(op, b.then(x, *steps), x)


def _two_branches(b: Sketch, x: Tensor) -> Tensor:
    return b.op("Add", _conv(b, x), _conv(b, x))


def _joined_branches(b: Sketch, x: Tensor, axis: int) -> Tensor:
    return b.op("Concat", relu(b, _conv(b, x)), _conv(b, x), axis=axis)


def _with_shared_weights(b: Sketch, x: Tensor) -> Tensor:
    """Folding a batch norm into the weights of one convolution must not reach the other."""
    weights = b.weights((SIDE, SIDE, 1, 1), 0.4)
    first, second = (batch_norm(b, b.op("Conv", x, weights)) for _ in range(2))
    b.output(first)
    return second


def _with(**fields: Any) -> Step:
    return step(_conv, **fields)


def _pool(op: str, **attributes: Any) -> Step:
    return step(operator, op=op, kernel_shape=[3, 3], **attributes)


_SAME = {"kernel": (3, 3), "pads": [1, 1, 1, 1]}
_DEPTHWISE = _with(**_SAME, group=SIDE)
_UNPADDED = _with(kernel=(3, 3), group=4)
_UNEVEN = (0, 0, 2, 0, 0, 0, 0, 1)
_channel_bias = step(bias, shape=_CHANNELS)
_channel_scale = step(scale, shape=_CHANNELS)
_GENTLE = _with(spread=1)

RECIPES = {
    "bias_added": recipe(_layers, _with(has_bias=False), _channel_bias),
    "bias_added_commuted": recipe(_layers, _conv, _channel_bias).using(commuted=True),
    "bias_twice": recipe(_layers, _conv, _channel_bias),
    "bias_of_rank_4": recipe(_layers, _conv, step(bias, shape=(1, *_CHANNELS))),
    "bias_scalar": recipe(_layers, _conv, step(bias, shape=())),
    "bias_along_width": recipe(_layers, _conv, bias),
    "bias_along_height": recipe(_layers, _conv, step(bias, shape=(SIDE, 1))),
    "bias_subtracted": recipe(_layers, _conv, step(bias, shape=_CHANNELS, op="Sub")),
    "bias_sub_swapped": recipe(_layers, _conv, step(bias, shape=_CHANNELS, op="Sub", first=True)),
    "bias_after_relu": recipe(_layers, _conv, relu, _channel_bias),
    "bias_before_padded": recipe(_layers, _channel_bias, _DEPTHWISE),
    "scale": recipe(_layers, _conv, _channel_scale),
    "scale_along_width": recipe(_layers, _conv, scale),
    "scale_negative_after_relu": recipe(_layers, _conv, relu, step(scale, shape=(), mean=-2)),
    "batch_norm": recipe(_layers, _conv, batch_norm),
    "batch_norm_without_bias": recipe(_layers, _with(has_bias=False), batch_norm),
    "batch_norm_epsilon_1e-3": recipe(_layers, _conv, step(batch_norm, epsilon=1e-3)),
    "batch_norm_epsilon_4": recipe(_layers, _conv, step(batch_norm, epsilon=4.0)),
    "batch_norm_relu": recipe(_layers, _with(**_SAME), batch_norm, relu),
    "batch_norm_after_relu": recipe(_layers, _conv, relu, batch_norm),
    "batch_norm_before_padded": recipe(_layers, batch_norm, _DEPTHWISE),
    "batch_norm_of_groups": recipe(_layers, _with(group=2, channels=6), batch_norm),
    "batch_norm_depthwise": recipe(_layers, _DEPTHWISE, batch_norm, clip),
    "batch_norm_with_fed_weights": recipe(_layers, _with(fed=True), batch_norm),
    "batch_norm_with_shared_weights": recipe(_layers, _with_shared_weights),
    **{name: recipe(_layers, _conv, activation) for name, activation in ACTIVATIONS.items()},
    "swish": recipe(_layers, _conv, swish),
    "hard_swish_by_clip": recipe(_layers, _conv, hard_swish),
    "relu_then_clip": recipe(_layers, _conv, relu, step(clip, low=-2, high=2)),
    "relu_before": recipe(_layers, relu, _conv),
    "residual": recipe(_layers, _GENTLE, residual),
    "residual_commuted": recipe(_layers, _GENTLE, residual, relu).using(commuted=True),
    "residual_then_relu": recipe(_layers, _GENTLE, residual, relu),
    "residual_after_relu": recipe(_layers, _GENTLE, relu, residual),
    "residual_then_batch_norm": recipe(_layers, _GENTLE, residual, batch_norm),
    "residual_subtracted": recipe(_layers, _GENTLE, step(residual, op="Sub")),
    "residual_broadcast": recipe(_layers, _GENTLE, step(residual, shape=(2, *_CHANNELS))),
    "residual_stretches_result": recipe(_layers, _with(channels=1), step(residual, shape=_IMAGE)),
    "residual_is_the_input": recipe(_layers, step(_around, steps=[_GENTLE]), relu),
    "residual_is_the_result": recipe(_layers, _conv, doubled),
    "residual_of_two_branches": recipe(_layers, _two_branches, relu),
    "pad": recipe(_layers, _pad, _UNPADDED),
    "pad_uneven": recipe(_layers, step(_pad, margins=_UNEVEN), _UNPADDED),
    "pad_and_own_pads": recipe(_layers, step(_pad, margins=_UNEVEN), _DEPTHWISE),
    "pad_and_auto_pad": recipe(_layers, _pad, _with(kernel=(2, 2), auto_pad="SAME_LOWER")),
    "pad_with_value": recipe(_layers, step(_pad, value=3), _UNPADDED),
    "pad_reflect": recipe(_layers, step(_pad, mode="reflect"), _UNPADDED),
    "pad_edge": recipe(_layers, step(_pad, mode="edge"), _UNPADDED),
    "pad_channels": recipe(_layers, step(_pad, margins=(0, 1, 1, 1, 0, 0, 1, 1)), _conv),
    "pad_negative": recipe(_layers, step(_pad, margins=(0, 0, -1, 1, 0, 0, 1, 0)), _UNPADDED),
    "pad_with_axes": recipe(
        _layers, step(_pad, margins=(2, 0, 0, 1), axes=(3, 2)), _UNPADDED
    ).using(opset=18),
    "pad_before_max_pool": recipe(_layers, _with(spread=0.3), _pad, _pool("MaxPool")),
    "pad_before_average_pool": recipe(_layers, _conv, _pad, _pool("AveragePool")),
    "groups": recipe(_layers, _with(**_SAME, group=4, channels=12), relu),
    "depthwise_with_multiplier": recipe(_layers, _with(**_SAME, group=SIDE, channels=16), relu),
    "strided": recipe(_layers, _with(kernel=(3, 2), strides=[2, 1], pads=[0, 1, 2, 0]), relu),
    "dilated": recipe(_layers, _with(kernel=(2, 2), dilations=[3, 1], pads=[2, 0, 1, 1]), relu),
    "same_upper": recipe(_layers, _with(kernel=(2, 2), auto_pad="SAME_UPPER"), relu),
    "same_lower": recipe(_layers, _with(kernel=(2, 2), auto_pad="SAME_LOWER"), relu),
    "same_upper_two_sizes": recipe(
        _layers,
        _with(kernel=(3, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
        shape=(1, SIDE, (SIDE, 7), (7, SIDE)),
    ),
    "one_axis": recipe(_layers, _with(kernel=(3,)), batch_norm, relu, shape=_IMAGE[:3]),
    "wide": recipe(_layers, _with(**_SAME, channels=17), residual, relu, shape=(1, 17, 9, 7)),
    "two_sizes": recipe(_layers, _with(**_SAME), relu, shape=((2, 1), SIDE, (SIDE, 5), (3, 9))),
    "float16": recipe(_layers, _conv, residual, relu).using(dtype=HALF),
    # What a provider that keeps images channels-last must get right.
    "inverted_bottleneck": recipe(
        _layers, step(_around, steps=[_GENTLE, clip, _DEPTHWISE, clip, _with(spread=0.3)])
    ),
    "squeeze_and_excite": recipe(
        _layers,
        _conv,
        step(
            _around,
            op="Mul",
            steps=[step(operator, op="GlobalAveragePool"), _conv, ACTIVATIONS["sigmoid"]],
        ),
    ),
    "concat_of_channels": recipe(_layers, step(_joined_branches, axis=1)),
    "concat_along_width": recipe(_layers, step(_joined_branches, axis=-1)),
    "then_softmax_of_channels": recipe(_layers, _GENTLE, step(operator, op="Softmax", axis=1)),
    "then_flatten": recipe(_layers, _conv, step(operator, op="Flatten")),
    "then_transpose": recipe(_layers, _conv, step(operator, op="Transpose", perm=[0, 3, 2, 1])),
    "then_max_pool": recipe(_layers, _conv, relu, _pool("MaxPool", strides=[2, 1])),
    **observed("relu", recipe(_layers, _conv, relu), "conv"),
    **observed("batch_norm", recipe(_layers, _conv, batch_norm, relu), "conv", "normalized"),
    **observed("residual", recipe(_layers, _GENTLE, residual, relu), "conv", "sum"),
    **observed("pad", recipe(_layers, _pad, _UNPADDED), "padded"),
}
