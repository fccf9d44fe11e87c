"""Operators that move elements, and compute nothing."""

from __future__ import annotations

import math

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.operators.registry import RULES, Call, integers, rule

RULES.update(
    Identity=lambda call, x: x,
    Shape=lambda call, x: Bounds.exactly(x.shape[call.get("start") : call.get("end")]),
    Transpose=lambda call, x: x.map(lambda end: end.transpose(call.get("perm"))),
)


@rule("Reshape")
def _reshape(call: Call, x: Bounds, target: Bounds) -> Bounds:
    sizes = [size or x.shape[axis] for axis, size in enumerate(integers(target))]
    return x.map(lambda end: end.reshape(sizes))


@rule("Flatten")
def _flatten(call: Call, x: Bounds) -> Bounds:
    rows = math.prod(x.shape[: call.get("axis", 1)])
    return x.map(lambda end: end.reshape(rows, -1))


@rule("Squeeze")
def _squeeze(call: Call, x: Bounds, axes: Bounds | None = None) -> Bounds:
    return x.map(lambda end: end.squeeze(call.axes(axes)))


@rule("Unsqueeze")
def _unsqueeze(call: Call, x: Bounds, axes: Bounds | None = None) -> Bounds:
    return x.map(lambda end: np.expand_dims(end, call.axes(axes)))


@rule("Concat")
def _concat(call: Call, *parts: Bounds) -> Bounds:
    low = np.concatenate([part.low for part in parts], call.get("axis"))
    return Bounds(low, np.concatenate([part.high for part in parts], call.get("axis")))


@rule("Split")
def _split(call: Call, x: Bounds, sizes: Bounds | None = None) -> list[Bounds]:
    cuts = np.cumsum(integers(sizes) if sizes else call.get("split"))[:-1]
    lows, highs = (np.split(end, cuts, call.get("axis")) for end in (x.low, x.high))
    return list(map(Bounds, lows, highs))


@rule("Slice")
def _slice(call: Call, x: Bounds, *operands: Bounds) -> Bounds:
    index = [slice(None)] * len(x.shape)
    for start, stop, axis, step in zip(*map(integers, operands), strict=True):
        index[axis] = slice(start, stop, step)
    return x.map(lambda end: end[tuple(index)])


@rule("Gather")
def _gather(call: Call, x: Bounds, indices: Bounds) -> Bounds:
    return x.map(lambda end: end.take(indices.low.astype(int), call.get("axis", 0)))


@rule("Pad")
def _pad(
    call: Call, x: Bounds, pads: Bounds, value: Bounds | None = None, axes: Bounds | None = None
) -> Bounds:
    """Negative pads crop."""
    margins = np.zeros((len(x.shape), 2), int)
    margins[integers(axes) if axes else slice(None)] = np.reshape(integers(pads), (2, -1)).T
    kept = tuple(slice(-before, after or None) for before, after in np.minimum(margins, 0))
    added, mode = np.maximum(margins, 0), call.get("mode", "constant")

    def padded(end: Array, fill: Array) -> Array:
        if mode == "constant":
            return np.pad(end[kept], added, constant_values=fill)
        return np.asarray(np.pad(end[kept], added, mode))

    value = value or Bounds.exactly(0)
    return Bounds(padded(x.low, value.low), padded(x.high, value.high))


@rule("Resize")
def _resize(call: Call, x: Bounds, *_: Bounds | None) -> Bounds:
    """To the nearest element, by whole scales."""

    def repeated(end: Array) -> Array:
        for axis, scale in enumerate(call.constant(2)):
            end = end.repeat(int(scale), axis)
        return end

    return x.map(repeated)
