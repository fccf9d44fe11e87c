"""Whether a target can compute a layer."""

from __future__ import annotations

import math

from epkit_vitisai._layers import Layer, Unsupported, item_shape
from epkit_vitisai._targets import Engine, Target

_MOST_ELEMENTS = 2**28
_MOST_TAPS = 2**17 - 1
_CHANNEL_STEPS = 256
_SIDES = ("pad_left", "pad_right", "pad_top", "pad_bottom")


def check_limits(layer: Layer, target: Target) -> None:
    """Raise `Unsupported` with the first limit that the layer breaks."""
    engine = target.engines.get(layer.type)
    if engine is None:
        raise Unsupported(f"{target.name} has no engine for {layer.type}")
    _check_tensors(layer)
    _check_activation(layer, engine, target)
    if "kernel" in layer.attributes:
        _check_window(layer, engine, target)
    if layer.weights:
        _check_weights(layer, engine, target)
    _check_fix_points(layer)


def _within(what: str, number: int, least: int, most: int) -> None:
    if not least <= number <= most:
        raise Unsupported(f"{what} is {number}, outside the limit of {least} to {most}")


def _check_tensors(layer: Layer) -> None:
    if any(each.codes.is_constant for each in layer.inputs):
        raise Unsupported("a DPU takes constants only as weights and biases")
    tensors = [each.codes for each in (*layer.inputs, layer.output)]
    for tensor in tensors:
        _within("a tensor's rank", len(item_shape(tensor)), 2, 4)
        _within("a tensor's size", math.prod(item_shape(tensor)), 1, _MOST_ELEMENTS)
    batches = {each.shape[0] for each in tensors if each.shape and isinstance(each.shape[0], int)}
    if len(batches) > 1:
        raise Unsupported("its tensors differ in their first axis, which a DPU takes for the batch")


def _check_activation(layer: Layer, engine: Engine, target: Target) -> None:
    if layer.activation is None:
        return
    if layer.activation not in engine.activations or layer.type.endswith("pool2d"):
        raise Unsupported(f"{target.name} cannot fuse {layer.activation} into {layer.type}")
    if layer.activation == "relu6" and layer.output.fix_point < 4:
        raise Unsupported("a DPU's ReLU6 is not known to stop at 6 if its scale is above 1/16")


def _check_window(layer: Layer, engine: Engine, target: Target) -> None:
    window = layer.attributes
    quantities = [
        *(("kernel_size", size) for size in window["kernel"]),
        *(("stride", stride) for stride in window["stride"]),
        *zip(_SIDES, window["pad"], strict=True),
    ]
    for quantity, number in quantities:
        if not engine.allows(quantity, number):
            raise Unsupported(
                f"its {quantity.replace('_', ' ')} is {number}, outside {target.name}'s limit of "
                f"{engine.ranges[quantity]}"
            )
    _within("its window's area", math.prod(window["kernel"]), 1, _MOST_TAPS)
    for side, pad in enumerate(window["pad"]):
        dilation = window.get("dilation", (1, 1))[side // 2]
        _within("its dilation", dilation, 1, _CHANNEL_STEPS * engine.parallel_channels)
        _within("its padding", pad, 0, (window["kernel"][side // 2] - 1) * dilation)


def _check_weights(layer: Layer, engine: Engine, target: Target) -> None:
    inputs, outputs = item_shape(layer.inputs[0].codes)[1], item_shape(layer.output.codes)[1]
    most = _CHANNEL_STEPS * engine.parallel_channels
    _within("its number of output channels", outputs, 1, most)
    _within(
        "its dilation times its input channels", max(layer.attributes["dilation"]) * inputs, 1, most
    )
    if layer.type != "depthwise-conv2d":
        area = math.prod(layer.attributes["kernel"])
        depth = area * math.ceil(inputs / engine.parallel_channels)
        _within(f"the depth it needs in {target.name}'s weight bank", depth, 1, engine.bank_depth)
        _within("the size of one filter", area * inputs, 1, _MOST_TAPS)


def _check_fix_points(layer: Layer) -> None:
    """The shifts between scales that a DPU's instructions can express."""
    inputs, output = [each.fix_point for each in layer.inputs], layer.output.fix_point
    if layer.weights:
        product = inputs[0] + layer.weights.fix_point
        _within("the shift from its products to its output", product - output, 0, 16)
        if layer.bias:
            least = 0 if layer.activation == "leaky-relu" else product - output - 16
            _within("the shift of its bias", product - layer.bias.fix_point, least, 15)
    elif layer.type == "add":
        _within("the shift between its inputs", max(inputs) - min(inputs), 0, 7)
        _within("the shift from its inputs to its output", min(inputs) - output, -7, 25)
    elif layer.type == "mul":
        _within("the shift from its products to its output", sum(inputs) - output, 0, 32)
    elif layer.type == "hard-sigmoid":
        _within("its input's fix point", inputs[0], 0, 15)
        _within("its output's fix point", output, 7, 14 + inputs[0])
