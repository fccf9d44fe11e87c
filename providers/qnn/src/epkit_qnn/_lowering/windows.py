"""The geometry that convolutions and pools share."""

from __future__ import annotations

from collections.abc import Sequence

from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._program import Sizes, Tensor, require
from epkit_toolkit import Window, pooling_windows, sliding_windows


def windows_of(call: Call, kernel: Sequence[int]) -> list[Window]:
    return _confirmed(call, sliding_windows(call.node.attributes, call[0].shape[2:], kernel))


def pool_windows_of(call: Call) -> list[Window]:
    require(all(call.shape), "QNN cannot handle a tensor with no elements")
    return _confirmed(call, pooling_windows(call.node, call[0].shape[2:]))


def _confirmed(call: Call, windows: list[Window]) -> list[Window]:
    """Refuses sizes on which runtimes disagree: inference leaves the result's shape unknown."""
    require(tuple(each.stops for each in windows) == call.shape[2:], "its result has other sizes")
    return windows


def as_plane(windows: Sequence[Window]) -> list[Window]:
    """QNN has no one-dimensional windows, so a line becomes an image of one row."""
    return [Window(), *windows] if len(windows) == 1 else list(windows)


def to_image(b: Builder, x: Tensor) -> Tensor:
    x = b.last(x)
    return b.reshape(x, (x.shape[0], 1, *x.shape[1:])) if x.rank == 3 else x


def from_image(b: Builder, image: Tensor, shape: Sizes) -> Tensor:
    return b.first(b.reshape(image, (shape[0], *shape[2:], shape[1])))
