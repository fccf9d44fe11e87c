"""Convolutions and transposed convolutions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    Size,
    dims_of,
    unknown_dims,
)
from epkit_graph.ops.rule import Rule, Rules
from epkit_graph.ops.windows import (
    Window,
    certain_windows,
    has_same_padding,
    inferred_sizes,
    padded_by,
    slide,
    stated_windows,
)


def transposed_windows(
    attributes: Mapping[str, Any], counts: Sequence[int], kernel: Sequence[int]
) -> list[Window]:
    """The windows of the convolution of which a ConvTranspose is the transpose.

    So `counts` are the spatial sizes of the input, and each window's `size` is the output's.
    Padding is negative where the output reaches beyond every window.
    """
    extras = attributes.get("output_padding") or (0,) * len(counts)
    requested = (attributes.get("output_shape") or (None,) * len(counts))[-len(counts) :]
    if not len(extras) == len(requested) == len(counts):
        raise InvalidInput(f"the attributes are not for {len(counts)} spatial axes")
    axes = zip(stated_windows(attributes, counts, kernel), extras, requested, strict=True)
    windows = [_transposed(attributes, *axis) for axis in axes]
    for window in windows:
        if window.size < 1 or window.stops < 1:
            raise InvalidInput(f"an axis of {window.stops} would become one of {window.size}")
    return windows


def _transposed(
    attributes: Mapping[str, Any], stated: Window, extra: int, size: int | None
) -> Window:
    """One axis, given its `output_padding` and the size that `output_shape` asks for."""
    window, covered = stated, _covered_length(stated)
    if size is None and has_same_padding(attributes):
        size = stated.size * stated.stride
    if size is None:
        size = covered + extra - stated.before - stated.after
    else:
        window = padded_by(stated, covered + extra - size, attributes)
    return window._replace(size=size, stops=stated.size, after=covered - size - window.before)


def _covered_length(stated: Window) -> int:
    """From the start of the first window to the end of the last, with one for each input."""
    return (stated.size - 1) * stated.stride + stated.extent


def _convolution_shape(node: Node, inputs: Inputs) -> Dims | None:
    operands = _input_and_weights(inputs, 3 if node.op_type == "QLinearConv" else 1)
    if operands is None:
        return None
    source, weights = operands
    sizes = inferred_sizes(node, source[2:], _kernel(node, weights), _convolved_size)
    return (source[0], weights[0], *sizes)


def _convolved_size(node: Node, window: Window) -> int | None:
    window = slide(window, node.attributes)
    return window.stops if window.stops or has_same_padding(node.attributes) else None


def _transposed_shape(node: Node, inputs: Inputs) -> Dims | None:
    operands = _input_and_weights(inputs, 1)
    if operands is None:
        return None
    source, weights = operands
    attributes, rank = node.attributes, len(source) - 2
    channels = weights[1] * attributes["group"] if isinstance(weights[1], int) else Size()
    if requested := attributes.get("output_shape"):
        is_valid = len(requested) in (rank, rank + 2) and min(requested) > 0
        return (source[0], channels, *requested[-rank:]) if is_valid else None

    windows = certain_windows(node, source[2:], _kernel(node, weights))
    extras = attributes.get("output_padding") or (0,) * rank
    sizes = list(unknown_dims(rank))
    for axis, (window, extra) in enumerate(zip(windows, extras, strict=False)):
        if window is None or window.size == 0:
            continue
        size = _transposed(attributes, window, extra, None).size
        # Runtimes disagree when SAME asks for more elements than the windows cover.
        if size <= _covered_length(window) + extra:
            sizes[axis] = size
    return (source[0], channels, *sizes)


def _input_and_weights(inputs: Inputs, weight_index: int) -> tuple[Dims, Dims] | None:
    """The dimensions of a convolution's input and weights. Either tells the other's rank."""
    source, weights = dims_of(inputs), dims_of(inputs, weight_index)
    unknown = tuple(Size() for _ in source or weights or ())
    source, weights = (unknown if dims is None else dims for dims in (source, weights))
    return (source, weights) if len(source) == len(weights) >= 3 else None


def _kernel(node: Node, weights: Dims) -> Sequence[int | Size]:
    stated: Sequence[int] = node.attributes.get("kernel_shape", ())
    return stated or weights[2:]


RULES: Rules = {
    "Conv": Rule(shape=_convolution_shape),
    "ConvInteger": Rule(shape=_convolution_shape),
    "ConvTranspose": Rule(shape=_transposed_shape),
    "DeformConv": Rule(shape=_convolution_shape),
    "QLinearConv": Rule(shape=_convolution_shape),
}
