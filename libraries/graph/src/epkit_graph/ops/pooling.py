"""Pools. onnx's own inference counts one window too many for some with `ceil_mode`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    dims_of,
)
from epkit_graph.ops.rule import Rule, Rules, same_rank
from epkit_graph.ops.windows import (
    Window,
    has_same_padding,
    inferred_sizes,
    misfit,
    slide,
    spare_length,
    stated_windows,
)


def pooling_windows(node: Node, sizes: Sequence[int]) -> list[Window]:
    """The windows of a pool over spatial `sizes`. A global pool has one that covers them.

    On an axis that is shorter than the window, the window stops once and overhangs, or never stops.
    If an average counts that overhang, it is part of `after`. Raises `InvalidInput` if the
    attributes do not fit the sizes.
    """
    kernel = node.attributes.get("kernel_shape", sizes)
    return [_slide_pool(node, each) for each in stated_windows(node.attributes, sizes, kernel)]


def counts_overhang(node: Node) -> bool:
    """Whether a pool divides by the whole of a window that is longer than its padded axis.

    The specification does not say. onnxruntime does so before opset 19, unless with `ceil_mode`.
    """
    counts_padding = node.op == "AveragePool" and node.attributes.get("count_include_pad")
    return bool(counts_padding) and node.version < 19 and not node.attributes.get("ceil_mode")


def contested_pooling(node: Node) -> str | None:
    """A reason to refuse a pool whose right answer is in dispute, or `None`."""
    attributes = node.attributes
    dilated = any(step > 1 for step in attributes.get("dilations", ()))
    if dilated and attributes.get("ceil_mode") and attributes.get("count_include_pad"):
        return (
            "onnx and onnxruntime disagree on the divisor of a dilated window that overhangs its "
            "padding; turn ceil_mode or count_include_pad off, and pad the input instead"
        )
    return None


def _slide_pool(node: Node, stated: Window) -> Window:
    window = slide(stated, node.attributes)
    if window.stops or not window.size:
        return window
    # The axis is shorter than the window. onnxruntime rounds the usual quotient towards zero.
    stops = 1 - -spare_length(window) // window.stride
    if stops < 0:
        raise misfit(window)
    window = window._replace(stops=stops)
    return window._replace(after=window.overhang) if counts_overhang(node) else window


def _pool_shape(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    if source is None or len(source) < 3:
        return None
    kernel = node.attributes.get("kernel_shape", ())
    return (*source[:2], *inferred_sizes(node, source[2:], kernel, _pooled_size))


def _pooled_size(node: Node, window: Window) -> int | None:
    if _is_size_disputed(node.attributes, window):
        return None
    try:
        return _slide_pool(node, window).stops
    except InvalidInput:
        return None


def _is_size_disputed(attributes: Mapping[str, Any], window: Window) -> bool:
    """Whether the specification and runtimes count the windows of this axis differently."""
    if has_same_padding(attributes):
        return False
    room = spare_length(window)
    if room < 0:
        return window.size == 0
    has_partial_window = attributes.get("auto_pad") == "VALID" and room % window.stride > 0
    has_window_in_padding = window.after >= window.extent
    return bool(attributes.get("ceil_mode")) and (has_partial_window or has_window_in_padding)


RULES: Rules = {
    "AveragePool": Rule(shape=_pool_shape),
    "LpPool": Rule(shape=_pool_shape),
    "MaxPool": Rule(shape=_pool_shape),
    "MaxUnpool": Rule(fallback_shape=same_rank),
}
