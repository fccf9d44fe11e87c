"""Pools, and local response normalisation, which pools over channels."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from epkit.sdk import Array
from epkit_qnn._axes import around, with_size
from epkit_qnn._builder import Builder
from epkit_qnn._floats import BFLOAT16
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.elementwise import absolute
from epkit_qnn._lowering.movement import pad, take
from epkit_qnn._lowering.reduce import norm, reduce
from epkit_qnn._lowering.windows import as_plane, from_image, pool_windows_of, to_image
from epkit_qnn._program import FLOAT, Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import Window

_MAX_TAPS = 32


def _is_native(windows: Sequence[Window]) -> bool:
    return len(windows) <= 2 and all(
        window.dilation == 1 and max(window.before, window.overhang) < window.width
        for window in windows
    )


def _native(b: Builder, kind: str, x: Tensor, windows: list[Window]) -> Tensor:
    """Padding the end as far as the last window reaches does the work of `ceil_mode`."""
    plane = as_plane(windows)
    pooled = b.op(
        kind,
        [to_image(b, x)],
        (x.shape[0], *(window.stops for window in plane), x.shape[1]),
        filter_size=[window.width for window in plane],
        stride=[window.stride for window in plane],
        pad_amount=[(window.before, window.overhang) for window in plane],
    )
    return from_image(b, pooled, (*x.shape[:2], *(window.stops for window in windows)))


def _slide(b: Builder, combine: str, x: Tensor, axis: int, window: Window) -> Tensor:
    """Pool along one axis by combining a slice for each tap of the window."""
    require(window.width <= _MAX_TAPS, f"such a pool may be at most {_MAX_TAPS} wide on QNN")
    lines = b.reshape(x, around(x.shape, axis))
    neutral = 0 if combine == "Add" else -math.inf
    lines = pad(b, lines, [(0, 0), (window.before, window.overhang), (0, 0)], neutral)
    reach = (window.stops - 1) * window.stride + 1
    starts = range(0, window.extent, window.dilation)
    taps = (take(b, lines, 1, range(start, start + reach, window.stride)) for start in starts)
    pooled = functools.reduce(functools.partial(b.elementwise, combine), taps)
    return b.reshape(pooled, with_size(x.shape, axis, window.stops))


def _slide_all(b: Builder, combine: str, x: Tensor, windows: list[Window]) -> Tensor:
    for axis, window in enumerate(windows, 2):
        x = _slide(b, combine, x, axis, window)
    return x


def _counts(windows: Sequence[Window], *, with_pads: bool) -> Array:
    """How many elements each window averages."""
    counts = np.ones((), FLOAT)
    for window in windows:
        starts = np.arange(window.stops) * window.stride - window.before
        taps = starts[:, None] + np.arange(0, window.extent, window.dilation)
        low, high = (-window.before, window.size + window.after) if with_pads else (0, window.size)
        counts = np.multiply.outer(counts, ((low <= taps) & (taps < high)).sum(1, dtype=FLOAT))
    return counts


@lowers("MaxPool", floats_only=True, on_codes=True)
def _max_pool(b: Builder, call: Call) -> Tensor:
    require(call.node.output(1) is None, "QNN's MaxPool gives no indices")
    windows = pool_windows_of(call)
    # HTP's own operator is wrong in bfloat16, and can give zeros on an axis that is shorter than
    # the window.
    is_right = b.floats is not BFLOAT16 and all(window.size >= window.width for window in windows)
    if is_right and _is_native(windows):
        return _native(b, "PoolMax2d", call[0], windows)
    return _slide_all(b, "Maximum", call[0], windows)


@lowers("AveragePool", floats_only=True, on_codes=True)
def _average_pool(b: Builder, call: Call) -> Tensor:
    x, windows = call[0], pool_windows_of(call)
    if _is_native(windows) and not any(window.before or window.overhang for window in windows):
        return _native(b, "PoolAvg2d", x, windows)
    # With padding, HTP's own operator gives wrong answers for most windows, and can crash.
    with_pads = bool(call.attribute("count_include_pad"))
    disputed = with_pads and any(w.dilation > 1 and w.overhang > w.after for w in windows)
    require(not disputed, "runtimes disagree on the divisor of a dilated window that overhangs")
    counts = _counts(windows, with_pads=with_pads)
    require(counts.all(), "one of its windows lies wholly in the padding")
    means, whole = _window_means(b, x, windows), math.prod(window.width for window in windows)
    return means if counts.min() == whole else b.mul(means, b.constant(whole / counts))


def _window_means(b: Builder, x: Tensor, windows: list[Window]) -> Tensor:
    """With padding counted as zeros."""
    share = 1 / math.prod(window.width for window in windows)
    # HTP garbles a padded convolution of a single channel with long strides.
    is_garbled = x.shape[1] == 1 and any(window.stride > 2 for window in windows)
    if len(windows) > 2 or is_garbled:
        return b.mul(_slide_all(b, "Add", x, windows), share)
    plane, (batch, channels) = as_plane(windows), x.shape[:2]
    weights = np.full((*(window.width for window in plane), 1, channels), share, FLOAT)
    means = b.op(
        "DepthWiseConv2d",
        [to_image(b, x), b.constant(weights)],
        (batch, *(window.stops for window in plane), channels),
        stride=[window.stride for window in plane],
        pad_amount=[(window.before, window.overhang) for window in plane],
        dilation=[window.dilation for window in plane],
    )
    return from_image(b, means, (batch, channels, *(window.stops for window in windows)))


@lowers("LpPool", floats_only=True, since=2)
def _lp_pool(b: Builder, call: Call) -> Tensor:
    power, windows = call.attribute("p"), pool_windows_of(call)
    require(power > 0, "its `p` is not positive")
    powers = b.elementwise("Power", absolute(b, call[0]), power)
    return b.elementwise("Power", _slide_all(b, "Add", powers, windows), 1 / power)


@lowers("GlobalAveragePool", "GlobalMaxPool", floats_only=True, on_codes=True)
def _global_pool(b: Builder, call: Call) -> Tensor:
    kind = "Max" if call.node.op == "GlobalMaxPool" else "Mean"
    return reduce(b, kind, call[0], range(2, call[0].rank))


@lowers("GlobalLpPool", floats_only=True, since=2)
def _global_lp_pool(b: Builder, call: Call) -> Tensor:
    require(call.attribute("p") > 0, "its `p` is not positive")
    return norm(b, call[0], range(2, call[0].rank), call.attribute("p"))


@lowers("LRN", floats_only=True)
def _lrn(b: Builder, call: Call) -> Tensor:
    x, size = call[0], call.attribute("size")
    require(x.rank >= 2 and size > 0, "it needs channels, and a positive size")
    channels, alpha = x.shape[1], call.attribute("alpha") / size
    beta, bias = float(call.attribute("beta")), float(call.attribute("bias"))
    if x.rank == 4 and size % 2 and size <= channels:
        radius = np.int32(size // 2)
        return b.first(b.op("Lrn", [b.last(x)], alpha=alpha, beta=beta, bias=bias, radius=radius))
    require(alpha >= 0, "its `alpha` is negative")
    scaled = b.mul(x, math.sqrt(alpha))
    window = Window(channels, channels, size, before=(size - 1) // 2)
    energy = b.add(_slide(b, "Add", b.mul(scaled, scaled), 1, window), bias)
    return b.div(x, b.elementwise("Power", energy, beta))
