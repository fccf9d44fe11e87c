"""Which XIR op an ONNX operator is, and with which attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from epkit.sdk import InvalidInput
from epkit_toolkit import sliding_windows, transposed_windows
from epkit_vitisai import _native
from epkit_vitisai._layers import Layer, Unsupported, item_shape

_HARD_SIGMOID_FACTOR = 6 * 2731 / 2**14


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _is_close(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=1e-6)


def _image_size(layer: Layer) -> tuple[int, ...]:
    shape = item_shape(layer.inputs[0].codes)
    _require(len(shape) == 4, "a DPU slides windows over two spatial axes only")
    return shape[2:]


def _window(layer: Layer, kernel: Sequence[int]) -> dict[str, Any]:
    """The window, with the padding spelt out so that rounding down gives the output's size."""
    given, sizes = layer.operator.attributes, _image_size(layer)
    transposed = layer.operator.op == "ConvTranspose"
    _require(
        not transposed
        or (given["auto_pad"] in ("NOTSET", "VALID") and "output_shape" not in given),
        "a transposed convolution needs explicit pads",
    )
    try:
        windows = (transposed_windows if transposed else sliding_windows)(given, sizes, kernel)
    except InvalidInput as error:
        raise Unsupported(f"its window is malformed: {error}") from None
    results = tuple(each.size if transposed else each.stops for each in windows)
    _require(
        results == item_shape(layer.output.codes)[2:], "its output's size does not fit its window"
    )
    _require(min(each.after for each in windows) >= 0, "its output_padding exceeds its padding")
    windows.reverse()
    return {
        "kernel": [each.width for each in windows],
        "stride": [each.stride for each in windows],
        "dilation": [each.dilation for each in windows],
        "pad": [amount for each in windows for amount in (each.before, each.overhang)],
        "pad_mode": "FLOOR",
    }


def _with_parameters(layer: Layer) -> Layer:
    source, *parameters = layer.inputs
    _require(
        parameters and all(each.codes.is_constant for each in parameters),
        "a DPU needs constant weights and biases",
    )
    bias = parameters[1] if len(parameters) > 1 else None
    return replace(layer, inputs=(source,), weights=parameters[0], bias=bias)


def _check_bias(layer: Layer) -> None:
    channels = item_shape(layer.output.codes)[1]
    _require(
        layer.bias is None or layer.bias.codes.shape in ((channels,), (1, channels)),
        "a DPU needs one bias for each output channel",
    )


def _convolution(layer: Layer, factor: float) -> Layer:
    layer = _with_parameters(layer)
    assert layer.weights is not None
    kernel = item_shape(layer.weights.codes)[2:]
    window = _window(layer, kernel)
    inputs, outputs = item_shape(layer.inputs[0].codes)[1], item_shape(layer.output.codes)[1]
    groups = layer.operator.attributes["group"]
    if layer.operator.op == "ConvTranspose":
        _require(groups == 1, "a transposed convolution must have one group")
        op, expected = "transposed-conv2d", (inputs, outputs)
    elif groups == 1:
        op, expected = "conv2d", (outputs, inputs)
    else:
        _require(groups == inputs == outputs, "a DPU needs one group, or one for each channel")
        op, expected = "depthwise-conv2d", (outputs, 1)
    _require(layer.weights.codes.shape == (*expected, *kernel), "its weights do not fit its input")
    _check_bias(layer)
    return replace(layer, type=op, attributes=window)


def _dense(layer: Layer, factor: float) -> Layer:
    """A convolution over one pixel."""
    layer = _with_parameters(layer)
    assert layer.weights is not None
    given = layer.operator.attributes
    _require(
        (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0),
        "a DPU needs alpha and beta of 1, and no transA",
    )
    source, result = item_shape(layer.inputs[0].codes), item_shape(layer.output.codes)
    _require(len(source) == len(result) == 2, "a DPU multiplies only matrices")
    expected = (result[1], source[1]) if given.get("transB") else (source[1], result[1])
    _require(layer.weights.codes.shape == expected, "its weights do not fit its input")
    _check_bias(layer)
    ones = {name: [1, 1] for name in ("kernel", "stride", "dilation")}
    return replace(layer, type="conv2d", attributes={**ones, "pad": [0] * 4, "pad_mode": "FLOOR"})


def _pool_window(layer: Layer) -> dict[str, Any]:
    window = _window(layer, layer.operator.attributes.get("kernel_shape") or _image_size(layer))
    _require(window.pop("dilation") == [1, 1], "a DPU does not dilate pooling windows")
    return window


def _max_pool(layer: Layer, factor: float) -> Layer:
    return replace(layer, type="maxpool2d", attributes=_pool_window(layer))


def _average_pool(layer: Layer, factor: float) -> Layer:
    window, given = _pool_window(layer), layer.operator.attributes
    if any(window["pad"]):
        _require(
            given.get("count_include_pad") and not given.get("ceil_mode"),
            "a DPU averages over padding too, so it needs count_include_pad=1 and ceil_mode=0",
        )
    width, height = window["kernel"]
    multiplier, shift = _native.average_scale(height, width)
    expected = height * width * multiplier / 2**shift
    _require(
        _is_close(factor, expected),
        f"a DPU's {height}x{width} average is {expected} times the true one, so it must be "
        "followed by a Mul by that factor, as Quark's XINT8 preset does",
    )
    return replace(layer, type="avgpool2d", attributes=window | {"count_include_pad": True})


def _elementwise(layer: Layer, factor: float) -> Layer:
    shapes = {item_shape(each.codes) for each in (*layer.inputs, layer.output)}
    _require(len(shapes) == 1, "broadcasting is not supported")
    return replace(layer, type=layer.operator.op.lower())


def _hard_sigmoid(layer: Layer, factor: float) -> Layer:
    given = layer.operator.attributes
    _require(
        _is_close(given["alpha"], 1 / 6) and given["beta"] == 0.5,
        "a DPU's hard sigmoid has an alpha of 1/6 and a beta of 0.5",
    )
    _require(
        factor == 1 or _is_close(factor, _HARD_SIGMOID_FACTOR),
        "it is followed by a factor that is not the DPU's",
    )
    return replace(_elementwise(layer, factor), type="hard-sigmoid")


def _concat(layer: Layer, factor: float) -> Layer:
    shapes = [item_shape(each.codes) for each in (*layer.inputs, layer.output)]
    rank = len(shapes[-1])
    axis = layer.operator.attributes["axis"] % rank
    _require(axis != 0, "a DPU cannot join along the batch axis")
    _require(
        len({shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1
        and sum(shape[axis] for shape in shapes[:-1]) == shapes[-1][axis],
        "its inputs do not fit together",
    )
    return replace(
        layer, type="concat", attributes={"axis": (0, 3, 1, 2)[axis] if rank == 4 else axis}
    )


def _reshape(layer: Layer, factor: float) -> Layer:
    sizes = {math.prod(item_shape(each.codes)) for each in (layer.inputs[0], layer.output)}
    _require(len(sizes) == 1, "a DPU cannot reshape across the batch axis")
    return replace(layer, type="reshape")


TRANSLATORS: dict[str, Callable[[Layer, float], Layer]] = {
    "Add": _elementwise,
    "AveragePool": _average_pool,
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _convolution,
    "Flatten": _reshape,
    "Gemm": _dense,
    "GlobalAveragePool": _average_pool,
    "GlobalMaxPool": _max_pool,
    "HardSigmoid": _hard_sigmoid,
    "MatMul": _dense,
    "MaxPool": _max_pool,
    "Mul": _elementwise,
    "Reshape": _reshape,
}
"""Each completes a layer, given the factor by which the model multiplies the operator's result."""

CORRECTED = frozenset({"AveragePool", "GlobalAveragePool", "HardSigmoid"})
"""The operators after which Quark puts a Mul that imitates the DPU. The others' factor is 1."""
