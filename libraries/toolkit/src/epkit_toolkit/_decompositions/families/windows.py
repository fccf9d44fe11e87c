"""Convolutions and pools. The geometry is that of `epkit_graph.ops.windows`, on any `Size`."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from epkit_graph.ops.convolution import transposed_windows
from epkit_graph.ops.pooling import contested_pooling, counts_overhang
from epkit_graph.ops.windows import Window, has_same_padding, stated_windows
from epkit_toolkit._decompositions.builder import (
    Builder,
    Size,
    Tensor,
    finite_range,
    is_float,
    require,
)
from epkit_toolkit._decompositions.rules import rewrites

_GEOMETRY = frozenset({"auto_pad", "dilations", "kernel_shape", "pads", "strides"})


def _stated(geometry: Mapping[str, Any], kernel: Sequence[int], *more: str) -> list[Window]:
    """The windows, with no sizes filled in. `more` names further attributes that are known."""
    require(geometry.keys() <= _GEOMETRY.union(more))
    return stated_windows(geometry, [0] * len(kernel), kernel)


def _margins(g: Builder, window: Window, size: Size) -> tuple[Size, Size]:
    if not has_same_padding(g.node.attributes):
        return window.before, window.after
    stride = window.stride
    beyond_strides = 0 if stride == 1 else (size + (stride - 1)) // stride * stride - size
    amount = g.max(beyond_strides + (window.extent - stride), 0)
    smaller, larger = amount // 2, (amount + 1) // 2
    return (smaller, larger) if g.node.attributes["auto_pad"] == "SAME_UPPER" else (larger, smaller)


def _kernel_of(weights: Tensor) -> list[int]:
    return [weights.fixed_size(axis) for axis in range(2, weights.rank)]


@rewrites("Conv", widens=False)
def _convolution(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **geometry: Any
) -> Tensor:
    windows = []
    for axis, window in enumerate(_stated(geometry, _kernel_of(w)), 2):
        before, after = _margins(g, window, x.size(axis))
        if isinstance(before, int) and isinstance(after, int):
            windows.append(window._replace(before=before, after=after))
        else:
            x = x.pad(axis, before, after)
            windows.append(window)
    if len(windows) == 1:
        y = _convolve(x.unsqueeze(2), w.unsqueeze(2), bias, group, [Window(), *windows])
        return y.op("Squeeze", [2])
    if len(windows) == 2:
        return _convolve(x, w, bias, group, windows)
    return _convolve_planes(x, w, bias, group, windows)


def _convolve(
    x: Tensor, w: Tensor, bias: Tensor | None, group: int, windows: Sequence[Window]
) -> Tensor:
    return x.op(
        "Conv",
        w,
        bias,
        group=group,
        pads=(*(each.before for each in windows), *(each.after for each in windows)),
        strides=tuple(each.stride for each in windows),
        dilations=tuple(each.dilation for each in windows),
    )


def _convolve_planes(
    x: Tensor, w: Tensor, bias: Tensor | None, group: int, windows: Sequence[Window]
) -> Tensor:
    """With one axis less: the first axis's stops join the batch, and its taps the channels."""
    first, *others = windows
    batch, channels, depth, *plane = x.sizes
    stops = (depth + (first.before + first.after + first.stride - first.extent)) // first.stride
    taps = x.pad(2, first.before, first.after).take(_taps(x.builder, first, stops), 2)
    planes = taps.move_axis(3, 1).reshape(batch * stops, channels * first.width, *plane)
    filters, inputs, _, *kernel = w.sizes
    y = _convolve(planes, w.reshape(filters, inputs * first.width, *kernel), bias, group, others)
    return y.reshape(batch, stops, *y.sizes[1:]).move_axis(1, 2)


def _taps(g: Builder, window: Window, stops: Size) -> Tensor:
    """The indices into the padded axis, as [tap, stop]."""
    offsets = g.positions(window.width).along(0, 2) * window.dilation
    return offsets + g.positions(stops) * window.stride


@rewrites("ConvTranspose", widens=False)
def _transposed_convolution(
    g: Builder, x: Tensor, w: Tensor, bias: Tensor | None = None, *, group: int, **geometry: Any
) -> Tensor:
    """A convolution by the mirrored weights, of the input with zeros between its elements."""
    kernel, axes = _kernel_of(w), range(2, w.rank)
    stated = _stated(geometry, kernel, "output_padding", "output_shape")
    # The padding depends on the input's sizes only if the output's are prescribed.
    counts = [
        x.fixed_size(axis) if geometry.get("output_shape") else each.before + each.after + 1
        for axis, each in zip(axes, stated, strict=True)
    ]
    windows = []
    for axis, window in zip(axes, transposed_windows(geometry, counts, kernel), strict=True):
        before = window.extent - 1 - window.before
        after = window.extent - window.after - window.stride
        if window.stride > 1:
            sizes = x.sizes
            sizes[axis] = sizes[axis] * window.stride
            x = x.unsqueeze(axis + 1).pad(axis + 1, 0, window.stride - 1).reshape(*sizes)
        if min(before, after) < 0:
            x, before, after = x.op("Pad", [before, after], None, [axis]), 0, 0
        windows.append(window._replace(stride=1, before=before, after=after))
        w = w.flip(axis)
    inputs, filters = w.size(0) // group, w.size(1)
    w = w.reshape(group, inputs, filters, *kernel).move_axis(1, 2)
    return _convolve(x, w.reshape(group * filters, inputs, *kernel), bias, group, windows)


@rewrites("GlobalAveragePool", "GlobalMaxPool", widens=False)
def _global_pool(g: Builder, x: Tensor) -> Tensor:
    return x.reduce("Max" if g.node.op == "GlobalMaxPool" else "Mean", *range(2, x.rank))


@rewrites("GlobalLpPool", since=2)
def _global_lp_pool(g: Builder, x: Tensor, *, p: int) -> Tensor:
    require(p > 0)
    return abs(x).op("Pow", p).reduce("Sum", *range(2, x.rank)).op("Pow", 1 / p)


class _Pooling:
    """A pool is the same pool along each axis in turn."""

    def __init__(self, x: Tensor, geometry: Mapping[str, Any]) -> None:
        self._builder = x.builder
        self._windows = _stated(geometry, geometry["kernel_shape"], "ceil_mode")
        self._sizes = x.sizes[2:]
        require(len(self._windows) == len(self._sizes))

    def apply(self, x: Tensor, kind: str, fill: float) -> Tensor:
        for axis, (window, size) in enumerate(zip(self._windows, self._sizes, strict=True), 2):
            taps, before, _ = self._place(window, size)
            reach = self._builder.max(self._reach(window, taps.size(1)) - before - size, 0)
            x = x.pad(axis, before, reach, fill).take(taps, axis).reduce(kind, axis, keep=False)
        return x

    def counts(self, *, with_padding: bool) -> Tensor:
        """Of the taps in each window that an average divides by."""
        counts = []
        for axis, (window, size) in enumerate(zip(self._windows, self._sizes, strict=True)):
            taps, before, after = self._place(window, size)
            if not with_padding:
                counted = (taps > before - 1) & (taps < before + size)
            elif counts_overhang(self._builder.node):
                counted = taps > -1
            else:
                counted = taps < before + size + after
            total = counted.cast(taps.dtype).reduce("Sum", 0, keep=False)
            counts.append(total.along(axis, len(self._sizes)))
        return functools.reduce(Tensor.__mul__, counts)

    def _place(self, window: Window, size: Size) -> tuple[Tensor, Size, Size]:
        g, stride, attributes = self._builder, window.stride, self._builder.node.attributes
        before, after = _margins(g, window, size)
        room = size + (before + after - window.extent)
        # Towards zero, so that an axis a little shorter than the window still has one stop.
        stops = (math.trunc(room / stride) if isinstance(room, int) else room / stride) + 1
        if attributes.get("ceil_mode") and attributes["auto_pad"] == "NOTSET":
            # One more window, if something is left over and it starts before the trailing padding.
            spare = g.min(room - (stops - 1) * stride, size + before - stops * stride)
            stops = stops + g.min(g.max(spare, 0), 1)
        require(not isinstance(stops, int) or stops >= 0)
        return _taps(g, window, stops), before, after

    @staticmethod
    def _reach(window: Window, stops: Size) -> Size:
        return stops * window.stride + (window.extent - window.stride)


@rewrites("MaxPool", widens=False)
def _max_pool(g: Builder, x: Tensor, *, storage_order: int = 0, **geometry: Any) -> Tensor:
    """`storage_order` matters only for the indices, which are not computed."""
    least = -math.inf if is_float(x.dtype) else finite_range(x.dtype)[0]
    return _Pooling(x, geometry).apply(x, "Max", least)


@rewrites("AveragePool")
def _average_pool(g: Builder, x: Tensor, *, count_include_pad: int = 0, **geometry: Any) -> Tensor:
    require(not contested_pooling(g.node))
    pooling = _Pooling(x, geometry)
    counts = pooling.counts(with_padding=bool(count_include_pad))
    return pooling.apply(x, "Sum", 0) / counts.cast(x.dtype)


@rewrites("LpPool", since=2)
def _lp_pool(g: Builder, x: Tensor, *, p: int, **geometry: Any) -> Tensor:
    require(p > 0)
    return _Pooling(x, geometry).apply(abs(x).op("Pow", p), "Sum", 0).op("Pow", 1 / p)
