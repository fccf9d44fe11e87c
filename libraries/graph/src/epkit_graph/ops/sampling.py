"""Resizing: the shape of the result, and the input elements that make up each of its elements."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epkit_graph.errors import InvalidInput
from epkit_graph.ir.graph import Node
from epkit_graph.ir.types import Array
from epkit_graph.ops.dims import (
    normalized_axes,
)
from epkit_graph.ops.facts import (
    Dims,
    Inputs,
    Size,
    contents_of,
    dims_of,
    fact_at,
    vector_of,
)
from epkit_graph.ops.rule import Rule, Rules

_TRANSFORMATION = "coordinate_transformation_mode"
_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    _TRANSFORMATION: (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        *("align_corners", "asymmetric", "tf_crop_and_resize", "tf_half_pixel_for_nn"),
    ),
}
_WHOLE = (0.0, 1.0)
_LONG_AXIS = 2**16
"""From this length on, float32 is too coarse to tell which element is nearest."""
TIE = 1e-6
"""A position this close to the middle between two elements counts as a tie."""


class ResizedAxis(NamedTuple):
    """What a resize does along one axis. The methods give a value for each element of the output.

    Attributes:
        transformation: The `coordinate_transformation_mode`.
        region: The part of the input that `tf_crop_and_resize` takes, as fractions.
        attributes: The node's.
    """

    size: int
    new_size: int
    scale: float
    transformation: str
    region: Sequence[float]
    attributes: Mapping[str, Any]

    @property
    def blurs(self) -> bool:
        """Whether antialiasing widens the filter."""
        return bool(self.attributes.get("antialias")) and 0 < self.scale < 1

    @property
    def is_unchanged(self) -> bool:
        if self.new_size != self.size or self.blurs:
            return False
        return np.array_equal(self.coordinates(), np.arange(self.size))

    def coordinates(self) -> Array:
        """Where in the input it lies."""
        size, new_size, scale, transformation, (start, end), _ = self
        index = np.arange(new_size, dtype=np.float64)
        if new_size == 0:
            return index
        match transformation:
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index * (size - 1) / max(new_size - 1, 1)
            case "pytorch_half_pixel" if new_size == 1:
                return index
            case "half_pixel_symmetric":
                return size / 2 * (1 - new_size / (scale * size)) + (index + 0.5) / scale - 0.5
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "tf_crop_and_resize":
                spread = index * (end - start) * (size - 1) / max(new_size - 1, 1)
                return spread + (start if new_size > 1 else (start + end) / 2) * (size - 1)
        return (index + 0.5) / scale - 0.5

    def extrapolated(self) -> Array:
        """Whether it takes `extrapolation_value`, because the region reaches beyond the input."""
        coordinates = self.coordinates()
        is_beyond = (coordinates < 0) | (coordinates > self.size - 1)
        return is_beyond & (self.transformation == "tf_crop_and_resize")

    def nearest(self) -> Array:
        """The index that the mode `nearest` copies."""
        before_opset_11 = "floor" if self.scale >= 1 else "ceil"
        mode = self.attributes.get("nearest_mode", before_opset_11)
        shift = {"round_prefer_floor": -0.5 - TIE, "round_prefer_ceil": 0.5 + TIE}.get(mode, 0)
        rounding = np.ceil if mode in ("ceil", "round_prefer_floor") else np.floor
        is_short = max(self.size, self.new_size) < _LONG_AXIS
        places = _in_float32(self).astype(np.float64) if is_short else self.coordinates()
        return np.asarray(rounding(places + shift).clip(0, self.size - 1), np.int64)

    def taps(self) -> tuple[Array, Array]:
        """The indices and the weights that the other modes blend, with a row for each tap."""
        is_linear, coordinates = self.attributes["mode"] == "linear", self.coordinates()
        squeeze = self.scale if self.blurs and self.new_size else 1.0
        reach = math.ceil((1 if is_linear else 2) / squeeze)
        indices = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        distance = np.abs(indices - coordinates) * squeeze
        if is_linear:
            weights = np.maximum(1 - distance, 0)
        else:
            a = self.attributes.get("cubic_coeff_a", -0.75)
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if self.attributes.get("exclude_outside"):
            weights *= (indices >= 0) & (indices < self.size)
        totals = weights.sum(axis=0)
        return indices.clip(0, self.size - 1), weights / np.where(totals == 0, 1, totals)


def _in_float32(axis: ResizedAxis) -> Array:
    """The coordinates, rounded at each step as in onnxruntime, which models were checked with.

    The float32 for 0.6 is not quite 0.6, yet 3 divided by it is meant to be 5.
    """
    index, scale = np.arange(axis.new_size, dtype=np.float32), np.float32(axis.scale)
    match axis.transformation:
        case "asymmetric":
            return index / scale
        case "tf_half_pixel_for_nn":
            return (index + 0.5) / scale
        case "pytorch_half_pixel" if axis.new_size == 1:
            return index
        case "half_pixel" | "pytorch_half_pixel":
            return (index + 0.5) / scale - 0.5
        case "half_pixel_symmetric" if axis.size:
            offset = axis.size / 2 * (1 - axis.new_size / (scale * axis.size))
            return (offset + (index.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32)
    return axis.coordinates().astype(np.float32)


def unknown_resizing(node: Node) -> str | None:
    """A reason to refuse a resize whose mode `resized_axes` does not know, or `None`."""
    for name, choices in _CHOICES.items():
        if node.attributes.get(name, choices[0]) not in choices:
            return f"no kernel for {name} {node.attributes[name]!r}"
    return None


def resized_axes(
    node: Node,
    shape: Sequence[int],
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> list[ResizedAxis]:
    """One for each axis of `shape`. Raises `InvalidInput` if the arguments do not fit it."""
    if reason := unknown_resizing(node):
        raise InvalidInput(reason)
    attributes = node.attributes
    transformation = attributes.get(_TRANSFORMATION, "asymmetric")
    chosen = normalized_axes(attributes.get("axes") or range(len(shape)), len(shape))
    regions: Sequence[Sequence[float]] = [_WHOLE] * len(chosen)
    if transformation == "tf_crop_and_resize":
        if roi is None or roi.size != 2 * len(chosen):
            raise InvalidInput("roi needs two bounds for each axis")
        regions = roi.reshape(2, -1).T.tolist()

    old = [shape[at] for at in chosen]
    new, factors = _sizes_and_scales(attributes, old, scales, sizes)
    axes = [ResizedAxis(size, size, 1.0, "asymmetric", _WHOLE, attributes) for size in shape]
    for at, size, new_size, factor, region in zip(chosen, old, new, factors, regions, strict=True):
        if new_size < 0 or (new_size and not size):
            raise InvalidInput(f"an axis of {size} cannot be resized to {new_size}")
        axes[at] = ResizedAxis(size, new_size, factor, transformation, region, attributes)
    return axes


def _sizes_and_scales(
    attributes: Mapping[str, Any], old: Sequence[int], scales: Array | None, sizes: Array | None
) -> tuple[list[int], list[float]]:
    factors, new = ([] if each is None else each.ravel().tolist() for each in (scales, sizes))
    if {len(factors), len(new)} != {0, len(old)}:
        raise InvalidInput("give scales or sizes, one for each axis")
    if not all(0 < factor < 2**31 for factor in factors):
        raise InvalidInput(f"the scales {factors} are not all positive")
    if factors:
        new = [_scaled_size(size, factor) for size, factor in zip(old, factors, strict=True)]
        return new, factors
    factors = [wanted / size if size else 1.0 for size, wanted in zip(old, new, strict=True)]
    policy = attributes.get("keep_aspect_ratio_policy", "stretch")
    if policy == "stretch":
        return new, factors
    factor = min(factors) if policy == "not_larger" else max(factors)
    return [math.floor(factor * size + 0.5) for size in old], [factor] * len(old)


def _scaled_size(size: int, scale: float) -> int:
    """The length of an axis that is resized by `scale`.

    An exporter that wants 10 to become 7 writes the float32 nearest to 0.7, which is slightly less.
    So the product is rounded to float32 first, as in onnxruntime, while float32 can hold it.
    """
    product = size * scale
    return math.floor(np.float32(product) if product < 2**24 else product)


def _resize_shape(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    if source is None:
        return None
    axes = node.attributes.get("axes") or range(len(source))
    if not all(-len(source) <= axis < len(source) for axis in axes):
        return None
    dims = list(source)
    for axis in axes:
        dims[axis] = Size()

    sizes, scales = vector_of(inputs, 3), _known_scales(inputs, 2 if node.op == "Resize" else 1)
    crops = node.attributes.get(_TRANSFORMATION) == "tf_crop_and_resize"
    if sizes and len(sizes) == len(axes) and not scales:
        if node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            for axis, size in zip(axes, sizes, strict=True):
                dims[axis] = Size() if size is None else size
    elif len(scales) == len(axes) and (fact_at(inputs, 3) is None or sizes == ()) and not crops:
        for axis, scale in zip(axes, scales, strict=True):
            dims[axis] = _scaled_dim(source[axis], scale)
    return tuple(dims)


def _known_scales(inputs: Inputs, index: int) -> list[float]:
    scales = None if vector_of(inputs, index) is None else contents_of(inputs, index)
    return [] if scales is None else [float(scale) for scale in scales]


def _scaled_dim(size: int | Size, scale: float) -> int | Size:
    if scale == 1:
        return size
    if isinstance(size, Size) or not 0 < scale < 2**31:
        return Size()
    return _scaled_size(size, scale)


RULES: Rules = {
    "AffineGrid": Rule(shaping_inputs=(1,)),
    "Col2Im": Rule(shaping_inputs=(1, 2)),
    "Resize": Rule(shape=_resize_shape),
    "Upsample": Rule(shape=_resize_shape),
}
