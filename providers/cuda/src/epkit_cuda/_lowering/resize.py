"""Resizing, one axis at a time. The host works out which elements each output is made of."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from epkit.sdk import Array, DataType, Node
from epkit.sdk.toolkit import normalized_axes
from epkit_cuda._compiler.kernels import FLOATS
from epkit_cuda._lowering.indexing import looked_up, take_known
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.tensors import Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer, check_size

_CHOICES = {
    "mode": ("nearest", "linear", "cubic"),
    "nearest_mode": ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "keep_aspect_ratio_policy": ("stretch", "not_larger", "not_smaller"),
    "coordinate_transformation_mode": (
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
        *("align_corners", "asymmetric", "tf_crop_and_resize"),
    ),
}
_BEFORE_OPSET_11 = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}


class _Axis(NamedTuple):
    """`region` is the part of the input to take, as fractions."""

    size: int
    new_size: int
    scale: float
    region: Sequence[float]


def _unsupported(node: Node) -> str | None:
    for name, choices in _CHOICES.items():
        if node.attributes.get(name, choices[0]) not in choices:
            return f"no kernel for {name} {node.attributes[name]!r}"
    x = node.input(0)
    if node.attributes["mode"] != "nearest" and x and x.dtype not in FLOATS:
        return f"no kernel interpolates {x.dtype}"
    return None


@lowers("Upsample", on_host=(1,), refuse=_unsupported)
def _upsample(tracer: Tracer, node: Node, x: Term, scales: Array) -> Term:
    return _resize(tracer, node, x, None, scales)


@lowers("Resize", on_host=(1, 2, 3), refuse=_unsupported)
def _resize(
    tracer: Tracer,
    node: Node,
    x: Term,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
) -> Term:
    attributes = {**node.attributes, **(_BEFORE_OPSET_11 if node.version < 11 else {})}
    axes = _axes(attributes, x.shape, roi, scales, sizes)
    check_size([axes[at].new_size if at in axes else size for at, size in enumerate(x.shape)])
    outside = []
    for at, axis in axes.items():
        coordinates = _coordinates(attributes["coordinate_transformation_mode"], axis)
        if np.array_equal(coordinates, np.arange(axis.size)) and not attributes.get("antialias"):
            continue
        expect(axis.size > 0, "an empty axis cannot be resized")
        if attributes["mode"] == "nearest":
            mode = "ceil" if node.version < 11 and axis.scale < 1 else attributes["nearest_mode"]
            x = take_known(tracer, x, _nearest(coordinates, mode).clip(0, axis.size - 1), at)
        else:
            x = _interpolate(tracer, x, at, *_taps(attributes, coordinates, axis))
        beyond = (coordinates < 0) | (coordinates > axis.size - 1)
        if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize" and beyond.any():
            outside.append(_along(beyond, at, x))
    for flags in outside:
        x = tracer.apply("{1} ? {2} : {0}", x, flags, float(attributes["extrapolation_value"]))
    return x


def _axes(
    attributes: Mapping[str, Any],
    shape: Sequence[int],
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
) -> dict[int, _Axis]:
    chosen = normalized_axes(attributes.get("axes") or range(len(shape)), len(shape))
    old = [shape[at] for at in chosen]
    regions = [(0.0, 1.0)] * len(chosen)
    if attributes["coordinate_transformation_mode"] == "tf_crop_and_resize":
        expect(
            roi is not None and roi.size == 2 * len(chosen), "roi needs two bounds for each axis"
        )
        regions = np.reshape(np.asarray(roi), (2, -1)).T.tolist()

    factors, new = ([] if each is None else each.ravel().tolist() for each in (scales, sizes))
    expect({len(factors), len(new)} == {0, len(chosen)}, "give scales or sizes, one for each axis")
    expect(all(0 < each < 2**31 for each in factors), f"the scales {factors} are not all positive")
    if factors:
        new = [math.floor(size * factor) for size, factor in zip(old, factors, strict=True)]
    else:
        factors = [wanted / size if size else 1.0 for size, wanted in zip(old, new, strict=True)]
        if (policy := attributes.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            factors = [min(factors) if policy == "not_larger" else max(factors)] * len(chosen)
            new = [math.floor(factors[0] * size + 0.5) for size in old]
    return dict(zip(chosen, map(_Axis, old, new, factors, regions), strict=True))


def _coordinates(mode: str, axis: _Axis) -> Array:
    """Where in the input each output lies."""
    size, new_size, scale, (start, end) = axis
    index = np.arange(new_size, dtype=np.float64)
    if mode == "asymmetric" or new_size == 0:
        return index / scale
    if mode == "align_corners":
        return index * (size - 1) / max(new_size - 1, 1)
    if mode == "tf_crop_and_resize":
        spread = index * (end - start) * (size - 1) / max(new_size - 1, 1)
        return spread + (start if new_size > 1 else (start + end) / 2) * (size - 1)
    if mode == "pytorch_half_pixel" and new_size == 1:
        return index
    shift = size / 2 * (1 - new_size / (scale * size)) if mode == "half_pixel_symmetric" else 0
    return shift + (index + 0.5) / scale - 0.5


def _nearest(coordinates: Array, mode: str) -> Array:
    shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(mode, 0)
    rounding = np.ceil if mode in ("ceil", "round_prefer_floor") else np.floor
    return np.asarray(rounding(coordinates + shift), np.int64)


def _taps(attributes: Mapping[str, Any], coordinates: Array, axis: _Axis) -> tuple[Array, Array]:
    """The indices and the weights of the inputs, with a row for each tap."""
    is_linear = attributes["mode"] == "linear"
    squeeze = min(axis.scale, 1.0) if attributes.get("antialias") and axis.new_size else 1.0
    reach = math.ceil((1 if is_linear else 2) / squeeze)
    indices = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    distance = np.abs(indices - coordinates) * squeeze
    if is_linear:
        weights = np.maximum(1 - distance, 0)
    else:
        a = attributes["cubic_coeff_a"]
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    if attributes.get("exclude_outside"):
        weights *= (indices >= 0) & (indices < axis.size)
    totals = weights.sum(axis=0)
    return indices.clip(0, axis.size - 1), weights / np.where(totals == 0, 1, totals)


def _interpolate(tracer: Tracer, x: Term, axis: int, indices: Array, weights: Array) -> Term:
    table = tracer.realize(x)
    total: Term = Tensor.of(0, DataType.FLOAT)
    for tap, weight in zip(indices, weights.astype(np.float32), strict=True):
        element = looked_up(tracer, table, tap, axis)
        total = tracer.apply("{0} + {1} * {2}", total, element, _along(weight, axis, x))
    return tracer.assign(Tensor.new(x.dtype, total.shape, table.order), total)


def _along(values: Array, axis: int, x: Term) -> Tensor:
    return Tensor.of(values.reshape(-1, *[1] * (len(x.shape) - axis - 1)))
