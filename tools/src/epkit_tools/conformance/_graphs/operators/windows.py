"""Sliding windows, and the pooling operators."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.operators.reductions import largest
from epkit_tools.conformance._graphs.operators.registry import Call, rule


def windows(call: Call, x: Array, kernel: Sequence[int], fill: float) -> Array:
    """The windows of x, with the axes batch, channel, then the output's, then the kernel's."""
    rank, sizes = len(kernel), x.shape[2:]
    strides, dilations = call.get("strides", [1] * rank), call.get("dilations", [1] * rank)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
    before, after = _margins(call, np.array(sizes), np.array(spans), np.array(strides))
    padded = np.full((*x.shape[:2], *(before + sizes + after)), fill, np.float64)
    whole = (slice(None), slice(None))
    padded[(*whole, *map(slice, before, before + sizes))] = x
    every = sliding_window_view(padded, tuple(spans), tuple(range(2, x.ndim)))
    steps = [slice(None, None, step) for step in (*strides, *dilations)]
    return np.asarray(every[(*whole, *steps)])


def _margins(call: Call, sizes: Array, spans: Array, strides: Array) -> tuple[Array, Array]:
    automatic = call.get("auto_pad", "NOTSET")
    if not automatic.startswith("SAME"):
        before, after = np.reshape(call.get("pads", [0, 0] * len(sizes)), (2, -1))
        return before, after
    total = np.maximum((sizes - 1) // strides * strides + spans - sizes, 0)
    less, more = total // 2, total - total // 2
    return (less, more) if automatic == "SAME_UPPER" else (more, less)


def _pooled(call: Call, x: Bounds, fill: float) -> Bounds:
    """Each window's elements along one last axis."""
    rank = len(x.shape)
    gathered = x.map(lambda end: windows(call, end, call.get("kernel_shape"), fill))
    return gathered.map(lambda end: end.reshape(*end.shape[:rank], -1))


@rule("MaxPool")
def _max_pool(call: Call, x: Bounds) -> Bounds:
    return largest(call, _pooled(call, x, -np.inf), (-1,)).map(lambda end: end[..., 0])


@rule("AveragePool")
def _average_pool(call: Call, x: Bounds) -> Bounds:
    ones = Bounds.exactly(np.ones((1, 1, *x.shape[2:])))
    counts = _pooled(call, ones, call.get("count_include_pad", 0)).map(lambda end: end.sum(-1))
    sums = call.math.sum(_pooled(call, x, 0), (-1,)).map(lambda end: end[..., 0])
    return call.math.divide(sums, counts)
