"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from epkit_qnn._builder import Builder
from epkit_qnn._lowering.registry import Call, require
from epkit_qnn._program import Sizes, Tensor


@dataclass(frozen=True)
class Window:
    """How a window slides along one axis. The defaults describe an axis of size 1."""

    size: int = 1
    count: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the input's end, if it does."""
        return max(0, (self.count - 1) * self.stride + self.span - self.size - self.before)


def windows_of(call: Call, kernel: Sequence[int], *, transposed: bool = False) -> list[Window]:
    """For a transposed convolution, these slide over its output."""
    sizes, counts = call[0].shape[2:], call.shape[2:]
    if transposed:
        sizes, counts = counts, sizes
    rank, mode = len(sizes), call.attribute("auto_pad", "NOTSET")
    strides = call.attribute("strides") or (1,) * rank
    dilations = call.attribute("dilations") or (1,) * rank
    pads = (mode == "NOTSET" and call.attribute("pads")) or (0,) * (2 * rank)
    extras = call.attribute("output_padding") or (0,) * rank
    lists = (counts, kernel, strides, dilations, extras, pads[rank:])
    require(rank and all(len(each) == rank for each in lists), "its attributes do not fit its rank")
    require(min(*kernel, *strides, *dilations) > 0 <= min(pads), "an attribute is out of range")

    windows = []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        before, after = pads[axis], pads[rank + axis]
        if mode.startswith("SAME") or call.attribute("output_shape"):
            reach = (count - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1
            total = max(0, reach + extras[axis] - size)
            before = total // 2 if mode == "SAME_UPPER" else total - total // 2
            after = total - before
        windows.append(
            Window(size, count, kernel[axis], strides[axis], dilations[axis], before, after)
        )
    return windows


def as_plane(windows: Sequence[Window]) -> list[Window]:
    """QNN has no one-dimensional windows, so a line becomes an image of one row."""
    return [Window(), *windows] if len(windows) == 1 else list(windows)


def to_image(b: Builder, x: Tensor) -> Tensor:
    x = b.last(x)
    return b.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x


def from_image(b: Builder, image: Tensor, shape: Sizes) -> Tensor:
    return b.first(b.reshape(image, (shape[0], *shape[2:], shape[1])))
