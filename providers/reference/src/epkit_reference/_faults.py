"""Where onnx.reference would run a node and give a wrong answer.

Most are attributes that it ignores, or older versions that it runs with the newest one's meaning.
"""

from __future__ import annotations

import importlib.util
import operator
import sys
from collections.abc import Callable, Mapping

from epkit.sdk import InvalidInput, Node, Shape
from epkit_graph import Window, sliding_windows


def known_fault(node: Node) -> str | None:
    """What onnx.reference does wrong with this node, as words that follow its name."""
    if node.version < 7 and node.attributes.get("broadcast") and "axis" in node.attributes:
        return "ignores the axis of broadcasting before opset 7"
    source = node.input(0)
    is_pool = node.op in ("AveragePool", "LpPool", "MaxPool")
    if is_pool and source and source.shape and (fault := short_axis_fault(node, source.shape)):
        return fault
    check = _CHECKS.get(node.op)
    return check(node) if check else None


def short_axis_fault(node: Node, shape: Shape) -> str | None:
    """For a pool over an input of `shape`, as far as that is known."""
    if node.attributes["auto_pad"].startswith("SAME"):
        return None
    for size, window in zip(shape[2:], _windows(node), strict=False):
        if isinstance(size, int) and window.before + size + window.after < window.extent:
            return "has no window for an axis that is shorter than it"
    return None


def _windows(node: Node) -> list[Window]:
    """A pool's windows over axes that are long enough for any. Invalid attributes give none."""
    kernel = node.attributes["kernel_shape"]
    try:
        return sliding_windows(node.attributes, [sys.maxsize] * len(kernel), kernel)
    except InvalidInput:
        return []


def _pool(node: Node) -> str | None:
    attributes = node.attributes
    if not attributes.get("ceil_mode"):
        return None
    if attributes["auto_pad"] != "NOTSET":
        return "does not combine ceil_mode with auto_pad"
    overhangs = _overhangs(node)
    if overhangs is None or any(overhang > 1 for overhang in overhangs):
        return "shifts the windows when ceil_mode adds one that overhangs the input"
    if attributes.get("count_include_pad") and any(overhang > 0 for overhang in overhangs):
        return "counts the overhang of a ceil_mode window as padding"
    return None


def _max_pool(node: Node) -> str | None:
    attributes = node.attributes
    kernel, auto_pad = attributes["kernel_shape"], attributes["auto_pad"]
    strides = attributes.get("strides", ())
    if set(strides) | set(attributes.get("dilations", ())) <= {1}:  # This case has its own code.
        if len(set(attributes.get("pads", ()))) > 1:
            return "mixes up unequal pads when strides are 1"
        if node.output(1) is not None or (auto_pad != "NOTSET" and len(kernel) != 2):
            return "mishandles indices, and auto_pad in other than 2 dimensions, when strides are 1"
    elif auto_pad == "SAME_LOWER":
        return "treats SAME_LOWER as SAME_UPPER, rounded down, when there are strides"
    elif auto_pad == "SAME_UPPER" and any(map(operator.lt, kernel, strides)):
        return "pads by a negative amount when the stride exceeds the kernel"
    return None


def _overhangs(node: Node) -> list[int] | None:
    """How far the last window reaches past the padding on each axis, if that is known."""
    source, result = node.input(0), node.output()
    if source is None or result is None or source.shape is None or result.shape is None:
        return None
    overhangs = []
    for size, stops, window in zip(
        source.shape[2:], result.shape[2:], _windows(node), strict=False
    ):
        if not isinstance(size, int) or not isinstance(stops, int):
            return None
        overhangs.append(window._replace(size=size, stops=stops).overhang - window.after)
    return overhangs or None


def _transposed_convolution(node: Node) -> str | None:
    attributes, weights = node.attributes, node.input(1)
    if not attributes["auto_pad"].startswith("SAME"):
        return None
    kernel = attributes.get("kernel_shape") or ((weights and weights.shape) or ())[2:]
    for width, stride in zip(kernel, attributes.get("strides", ()), strict=False):
        if isinstance(width, int) and width < stride:
            return "pads by a negative amount when the stride exceeds the kernel"
    return None


def _softmax(node: Node) -> str | None:
    source = node.input(0)
    last = source.rank - 1 if source and source.rank else -1
    if node.version < 13 and node.attributes["axis"] not in (-1, last):
        return "does not flatten the axes from `axis` on, as opsets before 13 do"
    return None


def _recurrent(node: Node) -> str | None:
    attributes = node.attributes
    if node.input(4) is not None:
        return "ignores sequence_lens"
    if "clip" in attributes or attributes.get("input_forget"):
        return "ignores clip and input_forget"
    usual = {"RNN": ("tanh",), "GRU": ("sigmoid", "tanh"), "LSTM": ("sigmoid", "tanh", "tanh")}
    chosen = tuple(name.lower() for name in attributes.get("activations", ()))
    if chosen not in ((), usual[node.op], usual[node.op] * 2):
        return "ignores activations other than the default ones"
    return None


def _batch_normalization(node: Node) -> str | None:
    if node.version < 14 and (any(node.outputs[1:]) or not node.attributes.get("spatial", 1)):
        return "lacks training and non-spatial statistics before opset 14"
    if node.version < 7 and not node.attributes["is_test"]:
        return "trains unless is_test is set, before opset 7"
    return None


def _unsqueeze(node: Node) -> str | None:
    axes = list(node.attributes.get("axes", ()))
    if len(axes) > 1 and (axes != sorted(axes) or axes[0] < 0):
        return "inserts axes one after another before opset 13, whatever their order"
    return None


def _image_decoder(node: Node) -> str | None:
    if importlib.util.find_spec("PIL") is None:
        return "needs Pillow to decode images: pip install pillow"
    return None


def _flex_attention(node: Node) -> str | None:
    return "hides the enclosing graph's values from the modifiers" if node.captures else None


def _before(version: int, fault: str) -> Callable[[Node], str | None]:
    return lambda node: fault if node.version < version else None


_CHECKS: Mapping[str, Callable[[Node], str | None]] = {
    "AveragePool": _pool,
    "BatchNormalization": _batch_normalization,
    "ConvTranspose": _transposed_convolution,
    "GRU": _recurrent,
    "Hardmax": _softmax,
    "ImageDecoder": _image_decoder,
    "LSTM": _recurrent,
    "LogSoftmax": _softmax,
    "LpPool": _pool,
    "MaxPool": _max_pool,
    "RNN": _recurrent,
    "Resize": _before(11, "takes the inputs of Resize in the order of opset 11"),
    "RoiAlign": _before(16, "shifts regions by half a pixel, which opsets before 16 do not"),
    "Softmax": _softmax,
    "Unsqueeze": _unsqueeze,
    "ai.onnx.preview.FlexAttention": _flex_attention,
}
