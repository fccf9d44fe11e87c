"""Pooling, and what it shares with depthwise convolution."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from typing import Literal

from epkit.sdk import DataType, Node
from epkit_cuda._compiler import kernels
from epkit_cuda._compiler.kernels import FLOATS, Fold, Kernel, pack_width
from epkit_cuda._lowering.reduce import reduce
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.tensors import Sizes, Tensor, count_pieces, expect
from epkit_cuda._tracing.tracer import Term, Tracer, check_size
from epkit_toolkit import Window, channels_last, contested_pooling, pooling_windows

MAX_WINDOW_AXES = 3


class _Pooling(enum.IntEnum):
    """Numbered as in kernels/windows.cu."""

    MAX = 0
    SUM = 1
    AVERAGE = 2
    AVERAGE_WITH_PADDING = 3


def window_kernel(
    name: Literal["pool", "depthwise"], dtype: DataType, shape: Sizes
) -> tuple[Kernel, int]:
    """The kernel for a result of `shape`, and how many blocks it takes."""
    width = pack_width(dtype, shape[1])
    kernel = kernels.windows(name, dtype, width)
    return kernel, count_pieces(math.prod(shape) // width, kernel.threads)


def fill_axes(windows: Sequence[Window], count: int) -> list[Window]:
    """The windows for a kernel that has `count` spatial axes, and counts in 32 bits."""
    for window in windows:
        check_size([window.size + window.before + window.after + window.extent + window.stride])
    return [*[Window()] * (count - len(windows)), *windows]


def _pool(tracer: Tracer, x: Term, windows: Sequence[Window], pooling: _Pooling) -> Tensor:
    shape = (*x.shape[:2], *(window.stops for window in windows))
    order = channels_last(len(shape))
    result = Tensor.new(x.dtype, shape, order)
    kernel, blocks = window_kernel("pool", x.dtype, shape)
    geometry = fill_axes(windows, MAX_WINDOW_AXES)
    arguments = (tracer.dense(x, order), result, result.size, shape[1], geometry, pooling)
    return tracer.launch(kernel, blocks, arguments, result)


def _windows(node: Node, x: Term) -> list[Window]:
    return pooling_windows(node, x.shape[2:])


def _unsupported(node: Node) -> str | None:
    if not 0 < len(node.attributes.get("kernel_shape", ())) <= MAX_WINDOW_AXES:
        return f"pools have 1 to {MAX_WINDOW_AXES} spatial axes"
    return "no kernel gives the indices of maxima" if node.output(1) else contested_pooling(node)


@lowers("MaxPool", types=FLOATS, refuse=_unsupported)
def _max_pool(tracer: Tracer, node: Node, x: Term) -> Term:
    return _pool(tracer, x, _windows(node, x), _Pooling.MAX)


@lowers("AveragePool", types=FLOATS, refuse=_unsupported)
def _average_pool(tracer: Tracer, node: Node, x: Term) -> Term:
    with_padding = node.attributes.get("count_include_pad")
    pooling = _Pooling.AVERAGE_WITH_PADDING if with_padding else _Pooling.AVERAGE
    return _pool(tracer, x, _windows(node, x), pooling)


@lowers("GlobalLpPool", types=FLOATS)
@lowers("LpPool", types=FLOATS, refuse=_unsupported)
def _lp_pool(tracer: Tracer, node: Node, x: Term) -> Term:
    p = float(node.attributes["p"])
    powers = tracer.apply("powf(fabsf({0}), {1})", x, p, dtype=DataType.FLOAT)
    if node.op == "LpPool":
        sums = _pool(tracer, powers, _windows(node, x), _Pooling.SUM)
    else:
        sums = reduce(tracer, "Sum", powers, range(2, len(x.shape)))
    return tracer.apply("powf({0}, 1 / {1})", sums, p, dtype=x.dtype)


@lowers("GlobalAveragePool", "GlobalMaxPool", types=FLOATS)
def _global_pool(tracer: Tracer, node: Node, x: Term) -> Term:
    fold: Fold = "Max" if node.op == "GlobalMaxPool" else "Mean"
    return reduce(tracer, fold, x, range(2, len(x.shape)))


@lowers("LRN", types=FLOATS)
def _local_response(tracer: Tracer, node: Node, x: Term) -> Term:
    """A pool along the channels, with all later axes in the place of the channels."""
    alpha, beta, bias, size = (node.attributes[name] for name in ("alpha", "beta", "bias", "size"))
    expect(len(x.shape) >= 2 and size > 0, f"shape {x.shape} has no windows of {size} channels")
    x = tracer.realize(x)
    batch, channels, *rest = x.shape
    squares = tracer.apply("{0} * {0}", x, dtype=DataType.FLOAT)
    lines = tracer.shaped(squares, (batch, channels, math.prod(rest))).moved(1, 2)
    window = Window(channels, channels, size, 1, 1, (size - 1) // 2, size // 2)
    sums = tracer.reshape(_pool(tracer, lines, [window], _Pooling.SUM).moved(1, 2), x.shape)
    return tracer.apply("{0} / powf({2} + {3} * {1}, {4})", x, sums, bias, alpha / size, beta)
