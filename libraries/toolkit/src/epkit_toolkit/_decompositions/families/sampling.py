"""Resizing, as a Gather of taps along each axis and their weighted sum."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from epkit.sdk import DataType
from epkit_graph.ops.dims import normalized_axes
from epkit_graph.ops.sampling import TIE, resized_axes, unknown_resizing
from epkit_toolkit._decompositions.builder import Builder, Declined, Size, Tensor, is_float, require
from epkit_toolkit._decompositions.rules import rewrites

_KNOWN = frozenset(
    {
        *("antialias", "axes", "coordinate_transformation_mode", "cubic_coeff_a", "mode"),
        *("exclude_outside", "extrapolation_value", "keep_aspect_ratio_policy", "nearest_mode"),
    }
)


@rewrites("Upsample", since=7)
def _upsample(g: Builder, x: Tensor, scales: Tensor, *, mode: str) -> Tensor:
    return _resize(g, x, None, scales, mode=mode)


@rewrites("Resize")
def _resize(
    g: Builder,
    x: Tensor,
    roi: Tensor | None = None,
    scales: Tensor | None = None,
    sizes: Tensor | None = None,
    **options: Any,
) -> Tensor:
    require(options.keys() <= _KNOWN and not unknown_resizing(g.node))
    require(options["mode"] == "nearest" or is_float(x.dtype))
    roi, scales, sizes = (t if t and t.value.shape != (0,) else None for t in (roi, scales, sizes))
    is_settled = all(not each or each.value.is_constant for each in (roi, scales, sizes))
    if is_settled and None not in map(x.known_size, range(x.rank)):
        return _resize_by_tables(x, *(each and each.contents for each in (roi, scales, sizes)))

    require(not options.get("antialias") and bool(scales) != bool(sizes))
    require(options.get("keep_aspect_ratio_policy", "stretch") == "stretch")
    given, axes = scales or sizes, normalized_axes(options.get("axes") or range(x.rank), x.rank)
    assert given is not None
    require(given.known_size(0) in (len(axes), None))
    for index, axis in enumerate(axes):
        if scales and scales.value.is_constant and scales.contents[index] == 1:
            continue
        old, entry = g.number(x.size(axis), DataType.FLOAT), given.take(index)
        new = (old * entry).op("Floor").cast(DataType.INT64) if scales else entry
        scale = entry if scales else new.cast(DataType.FLOAT) / old
        x = _sample(x, axis, _coordinates(old, new, scale, options), scale, options)
    return x


def _resize_by_tables(x: Tensor, *arguments: Any) -> Tensor:
    """When all is known, the graph library works the taps out."""
    g = x.builder
    resized = resized_axes(g.node, [x.fixed_size(axis) for axis in range(x.rank)], *arguments)
    for axis, each in enumerate(resized):
        if each.is_unchanged:
            continue
        if each.attributes["mode"] == "nearest":
            x = x.take(g.constant(each.nearest()), axis)
        else:
            indices, weights = each.taps()
            x = _blend(x, axis, g.constant(indices), g.constant(weights, x.dtype))
    for axis, each in enumerate(resized):
        if (beyond := each.extrapolated()).any():
            fill = each.attributes["extrapolation_value"]
            x = g.constant(beyond, DataType.BOOL).along(axis, x.rank).where(fill, x)
    return x


def _blend(x: Tensor, axis: int, indices: Tensor, weights: Tensor) -> Tensor:
    """`indices` and `weights` have a row for each tap. One that has no weight hides a NaN too."""
    weights = weights.reshape(*weights.sizes, *[1] * (x.rank - 1 - axis))
    terms = weights.equals(0).where(0, x.take(indices, axis) * weights)
    return terms.reduce("Sum", axis, keep=False)


def _coordinates(old: Tensor, new: Tensor, scale: Tensor, options: Mapping[str, Any]) -> Tensor:
    """Where in the input each element of the output lies. It is in float32, as in onnxruntime."""
    index = old.builder.positions(new.reshape(1)).cast(DataType.FLOAT)
    length, centered = new.cast(DataType.FLOAT), (index + 0.5) / scale
    match options.get("coordinate_transformation_mode", "asymmetric"):
        case "asymmetric":
            return index / scale
        case "align_corners":
            return index * (old - 1) / (length - 1).op("Max", 1)
        case "half_pixel":
            return centered - 0.5
        case "pytorch_half_pixel":
            return new.equals(1).where(0, centered - 0.5)
        case "half_pixel_symmetric":
            return old / 2 * (1 - length / (scale * old)) + centered - 0.5
        case "tf_half_pixel_for_nn":
            return centered
    raise Declined


def _sample(
    x: Tensor, axis: int, places: Tensor, scale: Tensor, options: Mapping[str, Any]
) -> Tensor:
    g, size, below = x.builder, x.size(axis), places.op("Floor")
    if options["mode"] == "nearest":
        # By how much a place must lie above an element for the next one to be taken.
        margins = {
            "floor": math.inf,
            "ceil": 0,
            "round_prefer_floor": 0.5 + TIE,
            "round_prefer_ceil": 0.5 - TIE,
        }
        if mode := options.get("nearest_mode"):
            margin = g.constant(margins[mode], DataType.FLOAT)
        else:
            margin = (scale < 1).where(g.constant(0, DataType.FLOAT), math.inf)
        return x.take(_clamped((places - below > margin).where(below + 1, below), size), axis)

    is_linear = options["mode"] == "linear"
    taps = below + g.constant([[0], [1]] if is_linear else [[-1], [0], [1], [2]], DataType.FLOAT)
    distance = abs(taps - places).cast(x.dtype)
    weights = 1 - distance if is_linear else _cubic(distance, options.get("cubic_coeff_a", -0.75))
    indices = _clamped(taps, size)
    if options.get("exclude_outside"):
        weights = indices.cast(DataType.FLOAT).equals(taps).where(weights, 0)
        weights = weights / weights.reduce("Sum", 0)
    return _blend(x, axis, indices, weights)


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return (distance > 1).where(a * (((distance - 5) * distance + 8) * distance - 4), near)


def _clamped(places: Tensor, size: Size) -> Tensor:
    return places.cast(DataType.INT64).op("Max", 0).op("Min", size - 1)
