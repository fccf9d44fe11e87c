"""Window geometry that convolutions and pools share: strides, padding, `auto_pad`, `ceil_mode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ops.dims import (
    concrete,
)
from epkit_graph.ops.facts import (
    Dims,
    Size,
)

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

    Raises `InvalidInput` if the attributes do not fit the sizes. It also works for a pool, but
    unlike `pooling_windows` it rejects an axis that is shorter than the window.
    """
    windows = [slide(window, attributes) for window in stated_windows(attributes, sizes, kernel)]
    for window in windows:
        if window.size and not window.stops:
            raise misfit(window)
    return windows


def stated_windows(
    attributes: Mapping[str, Any], sizes: Sequence[int], kernel: Sequence[int]
) -> list[Window]:
    """The checked attributes of each axis, before `slide` resolves `auto_pad` and counts stops."""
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
    if auto_pad != "NOTSET":
        pads = (0,) * (2 * rank)
    return [
        Window(size, 0, kernel[axis], strides[axis], dilations[axis], *pads[axis::rank])
        for axis, size in enumerate(sizes)
    ]


def slide(window: Window, attributes: Mapping[str, Any]) -> Window:
    """A stated window with its final padding and its stops. It has none if it does not fit."""
    auto_pad = attributes.get("auto_pad", "NOTSET")
    size, stride, room = window.size, window.stride, spare_length(window)
    count = room // stride + 1
    if has_same_padding(attributes):
        count = -(-size // stride)
        window = padded_by(window, (count - 1) * stride + window.extent - size, attributes)
    elif attributes.get("ceil_mode") and auto_pad == "NOTSET":
        # The extra window counts only if it starts before the trailing padding.
        count += room % stride > 0 and count * stride < size + window.before
    return window._replace(stops=max(count, 0))


def has_same_padding(attributes: Mapping[str, Any]) -> bool:
    return attributes.get("auto_pad") in ("SAME_UPPER", "SAME_LOWER")


def padded_by(window: Window, amount: int, attributes: Mapping[str, Any]) -> Window:
    """The window with `amount` of padding, if that is positive, split between its two ends."""
    amount = max(0, amount)
    smaller_half = amount // 2
    before = smaller_half if attributes.get("auto_pad") == "SAME_UPPER" else amount - smaller_half
    return window._replace(before=before, after=amount - before)


def spare_length(window: Window) -> int:
    """By how much the padded axis is longer than the window."""
    return window.size + window.before + window.after - window.extent


def misfit(window: Window) -> InvalidInput:
    return InvalidInput(f"a window of {window.extent} does not fit in an axis of {window.size}")


def inferred_sizes(
    node: Node,
    sizes: Dims,
    kernel: Sequence[int | Size],
    result_size: Callable[[Node, Window], int | None],
) -> Dims:
    """The spatial sizes of the result, as far as they are certain before a run.

    Args:
        result_size: Gets the stated window of an axis whose size is known. It gives `None` where
            the node is invalid or runtimes disagree.
    """
    results: list[int | Size] = []
    for size, window in zip(sizes, certain_windows(node, sizes, kernel), strict=True):
        if window is None:
            results.append(Size())
        elif isinstance(size, int):
            result = result_size(node, window)
            results.append(Size() if result is None else result)
        else:
            results.append(size if _keeps_any_size(node, window) else Size())
    return tuple(results)


def certain_windows(
    node: Node, sizes: Dims, kernel: Sequence[int | Size]
) -> Sequence[Window | None]:
    """`stated_windows` for inference, with 0 for an unknown size.

    They are `None` if the kernel's size is unknown, or the attributes are invalid or conflict.
    """
    attributes, unknown = node.attributes, [None] * len(sizes)
    if any(isinstance(width, Size) for width in kernel):
        return unknown
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" and any(attributes.get("pads", ())):
        return unknown
    known = [size if isinstance(size, int) else 0 for size in sizes]
    try:
        return stated_windows(attributes, known, concrete(tuple(kernel)))
    except InvalidInput:
        return unknown


def _keeps_any_size(node: Node, window: Window) -> bool:
    is_fully_padded = window.before + window.after == window.extent - 1
    return window.stride == 1 and (is_fully_padded or has_same_padding(node.attributes))
