"""Nodes that an optimiser would like to drop: shape arithmetic, transposes and casts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import FLOAT, HALF, Tensor
from epkit_tools.conformance._graphs.motifs.activations import activation


def _size(b: Builder, x: Tensor, axis: int) -> Tensor:
    """The size of an axis as a one-element tensor, computed at run time."""
    axis %= x.rank
    if b.opset >= 15 and b.chance.happens(0.3):
        return b.op("Shape", x, dtype=np.int64, start=b.axis(axis, x), end=axis + 1)
    shape = b.op("Shape", x, dtype=np.int64)
    match b.chance.choose("scalar", "scalar", "list", "Slice"):
        case "scalar":
            return b.on_axes("Unsqueeze", b.op("Gather", shape, b.constant(b.axis(axis, x))), [0])
        case "list":
            return b.op("Gather", shape, b.constant([b.axis(axis, x)]))
    return b.op("Slice", shape, *(b.constant([n]) for n in (axis, axis + 1, 0, 1)))


def _reshaped(b: Builder, x: Tensor, sizes: Sequence[Tensor]) -> Tensor:
    allows_zero = b.chance.choose(None, 1) if b.opset >= 14 else None
    return b.op("Reshape", x, b.op("Concat", *sizes, axis=0), allowzero=allows_zero)


def keeping_leading_axes(b: Builder, x: Tensor, count: int, rest: Sequence[int]) -> Tensor:
    if b.chance.happens():
        return b.op("Reshape", x, b.constant([0] * count + list(rest)))
    return _reshaped(b, x, [*(_size(b, x, axis) for axis in range(count)), b.constant(rest)])


def computed_reshape(b: Builder, x: Tensor) -> Tensor:
    """Reshape to sizes computed at run time, which may be reordered or come from another tensor."""
    source = (
        b.op("Transpose", x, perm=b.chance.shuffled(range(x.rank))) if b.chance.happens(0.3) else x
    )
    axes = b.chance.choose(range(x.rank), b.chance.shuffled(range(x.rank)))
    sizes = [_size(b, source, axis) for axis in axes]
    if b.chance.happens():
        first = b.chance.between(0, x.rank - 1)
        sizes[first : first + b.chance.between(1, 2)] = [b.constant([-1])]
    y = activation(b, _reshaped(b, x, sizes))
    if b.chance.happens(0.3):
        y = b.on_axes("Squeeze", b.on_axes("Unsqueeze", y, [0]), [0])
    return y


def transposes(b: Builder, x: Tensor) -> Tensor:
    """Two transposes, of which the second may or may not undo the first."""
    order = b.chance.shuffled(range(x.rank))
    y = b.op("Transpose", x, perm=b.chance.usually(order, None))
    if b.chance.happens():
        y = b.op("Add", y, b.weights(y.shape[-1:], y))
    inverse = [order.index(axis) for axis in range(x.rank)]
    return b.op("Transpose", y, perm=b.chance.choose(inverse, inverse, order, None))


def casts(b: Builder, x: Tensor) -> Tensor:
    """Cast to the other float type and back. One of the two casts loses precision."""
    y = b.cast(activation(b, x), HALF if x.dtype == FLOAT else FLOAT)
    return b.cast(activation(b, y) if b.chance.happens() else y, x.dtype)
