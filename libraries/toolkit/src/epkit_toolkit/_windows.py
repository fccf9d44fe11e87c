"""Where the windows of convolutions and pools lie, for concrete sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from epkit.errors import InvalidInput
from epkit.sdk import Node
from epkit_graph.ops.extents import stops_on_short_axis

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


class Window(NamedTuple):
    """How a window slides along one axis. The defaults describe an axis of size 1.

    Attributes:
        size: Of the axis that it slides over, without the padding.
        stops: The number of places at which it stops.
        width: The taps that it has.
        before: The padding at the start of the axis. Likewise `after`.
    """

    size: int = 1
    stops: int = 1
    width: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        """From the first tap to the last, both included."""
        return (self.width - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the axis. With `ceil_mode` it may exceed `after`."""
        return max(0, (self.stops - 1) * self.stride + self.extent - self.before - self.size)


def sliding_windows(
    attributes: Mapping[str, Any], sizes: Sequence[int], kernel: Sequence[int]
) -> list[Window]:
    """The windows of a convolution over spatial `sizes`, with `auto_pad` resolved.

    Raises `InvalidInput` if the attributes do not fit the sizes. It serves for a pool too, but
    unlike `pooling_windows` it takes no axis that is shorter than the window.
    """
    windows = [_slid(window, attributes) for window in _stated(attributes, sizes, kernel)]
    for window in windows:
        if window.size and not window.stops:
            raise _misfit(window)
    return windows


def pooling_windows(node: Node, sizes: Sequence[int]) -> list[Window]:
    """The windows of a pool over spatial `sizes`. A global pool has one that covers them.

    On an axis that is shorter than it, a window stops once and overhangs, or never stops. Where an
    average counts that overhang, it is part of `after`. Raises `InvalidInput` if the attributes do
    not fit the sizes.
    """
    attributes = node.attributes
    windows = []
    for stated in _stated(attributes, sizes, attributes.get("kernel_shape", sizes)):
        window = _slid(stated, attributes)
        if window.size and not window.stops:
            stops = stops_on_short_axis(-_room(window), window.stride)
            if stops is None:
                raise _misfit(window)
            window = window._replace(stops=stops)
            if counts_overhang(node):
                window = window._replace(after=window.overhang)
        windows.append(window)
    return windows


def counts_overhang(node: Node) -> bool:
    """Whether a pool divides by the whole of a window that is longer than its padded axis.

    The specification does not say. onnxruntime does so before opset 19, unless with `ceil_mode`.
    """
    counts_padding = node.op == "AveragePool" and node.attributes.get("count_include_pad")
    return bool(counts_padding) and node.version < 19 and not node.attributes.get("ceil_mode")


def transposed_windows(
    attributes: Mapping[str, Any], counts: Sequence[int], kernel: Sequence[int]
) -> list[Window]:
    """The windows of the convolution of which a ConvTranspose is the transpose.

    So `counts` are the spatial sizes of the input, and each window's `size` is the output's.
    Padding is negative where the output reaches beyond every window.
    """
    auto_pad = attributes.get("auto_pad", "NOTSET")
    extras = attributes.get("output_padding") or (0,) * len(counts)
    requested = (attributes.get("output_shape") or (None,) * len(counts))[-len(counts) :]
    if not len(extras) == len(requested) == len(counts):
        raise InvalidInput(f"the attributes are not for {len(counts)} spatial axes")
    windows = []
    stated = _stated(attributes, counts, kernel)
    for window, extra, size in zip(stated, extras, requested, strict=True):
        count = window.size
        covered = (count - 1) * window.stride + window.extent
        if size is None and auto_pad.startswith("SAME"):
            size = count * window.stride
        if size is None:
            size = covered + extra - window.before - window.after
        else:
            window = _padded(window, max(0, covered + extra - size), auto_pad)
        if size < 1 or count < 1:
            raise InvalidInput(f"an axis of {count} would become one of {size}")
        windows.append(
            window._replace(size=size, stops=count, after=covered - size - window.before)
        )
    return windows


def _stated(
    attributes: Mapping[str, Any], sizes: Sequence[int], kernel: Sequence[int]
) -> Iterator[Window]:
    rank = len(sizes)
    strides = attributes.get("strides") or (1,) * rank
    dilations = attributes.get("dilations") or (1,) * rank
    pads = attributes.get("pads") or (0,) * (2 * rank)
    auto_pad = attributes.get("auto_pad", "NOTSET")
    if rank == 0 or not len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        raise InvalidInput(f"the kernel and the attributes are not for {rank} spatial axes")
    if tuple(attributes.get("kernel_shape") or kernel) != tuple(kernel):
        raise InvalidInput(f"kernel_shape differs from the weights' {tuple(kernel)}")
    if min(*kernel, *strides, *dilations) < 1 or min(pads) < 0:
        raise InvalidInput("kernels, strides and dilations must be positive, and pads not negative")
    if auto_pad not in _AUTO_PADS:
        raise InvalidInput(f"auto_pad is {auto_pad!r}, and not one of {', '.join(_AUTO_PADS)}")
    for axis, size in enumerate(sizes):
        before, after = pads[axis::rank] if auto_pad == "NOTSET" else (0, 0)
        yield Window(size, 0, kernel[axis], strides[axis], dilations[axis], before, after)


def _slid(window: Window, attributes: Mapping[str, Any]) -> Window:
    auto_pad = attributes.get("auto_pad", "NOTSET")
    size, stride, room = window.size, window.stride, _room(window)
    count = room // stride + 1
    if auto_pad.startswith("SAME"):
        count = -(-size // stride)
        window = _padded(window, max(0, (count - 1) * stride + window.extent - size), auto_pad)
    elif attributes.get("ceil_mode") and auto_pad == "NOTSET":
        # The extra window counts only if it starts before the trailing padding.
        count += room % stride > 0 and count * stride < size + window.before
    return window._replace(stops=max(count, 0))


def _room(window: Window) -> int:
    """By how much the padded axis is longer than the window."""
    return window.size + window.before + window.after - window.extent


def _misfit(window: Window) -> InvalidInput:
    return InvalidInput(f"a window of {window.extent} does not fit in an axis of {window.size}")


def _padded(window: Window, total: int, auto_pad: str) -> Window:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return window._replace(before=before, after=total - before)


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
