"""Resizing and sampling.

A resize is worked out here, one axis at a time, as weights on the input's elements. QNN's own
operators are used where they give those same weights, and gathers or products elsewhere.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from epkit.sdk import Array
from epkit_qnn._builder import Builder, inverse
from epkit_qnn._lowering.matmul import matmul
from epkit_qnn._lowering.movement import as_matrix, take, to_end
from epkit_qnn._lowering.registry import Call, axis_of, lowers, require
from epkit_qnn._program import FLOAT, Tensor, Unsupported

_MAX_WEIGHTS = 2**24
_GRID_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


@dataclass(frozen=True)
class _Axis:
    """`positions` says where in the input each element of the output lies."""

    size: int
    scale: float
    positions: Array

    @property
    def unchanged(self) -> bool:
        return np.array_equal(self.positions, np.arange(self.size))


def _positions(mode: str, size: int, count: int, scale: float, roi: tuple[float, float]) -> Array:
    steps, exact = np.arange(count, dtype=np.float64), size * scale
    match mode:
        case "asymmetric":
            return steps / scale
        case "align_corners":
            return steps * (size - 1) / max(count - 1, 1)
        case "pytorch_half_pixel" if count == 1:
            return 0 * steps
        case "half_pixel" | "pytorch_half_pixel":
            return (steps + 0.5) / scale - 0.5
        case "half_pixel_symmetric":
            return size / 2 * (1 - count / exact) + (steps + 0.5) / scale - 0.5
        case "tf_half_pixel_for_nn":
            return (steps + 0.5) / scale
        case "tf_crop_and_resize":
            along = steps / (count - 1) if count > 1 else steps + 0.5
            return (roi[0] + along * (roi[1] - roi[0])) * (size - 1)
    raise Unsupported(f"unknown coordinate transformation {mode!r}")


def _geometry(call: Call) -> list[_Axis]:
    source, target = call[0].shape, call.shape
    require(all(source) and all(target), "QNN cannot handle a tensor with no elements")
    axes = [axis_of(axis, len(source)) for axis in call.attribute("axes") or range(len(source))]
    if call.node.op == "Upsample":
        roi, scales = [], call.numbers(1)
    else:
        roi, scales = call.numbers(1), call.numbers(2)
    if not scales:
        scales = [count / source[axis] for axis, count in zip(axes, call.numbers(3), strict=False)]
        choose = {"not_larger": min, "not_smaller": max}.get(
            call.attribute("keep_aspect_ratio_policy")
        )
        scales = [choose(scales)] * len(axes) if choose and scales else scales
    require(len(scales) == len(axes) and min(scales) > 0, "it needs a scale for each axis")
    crops = dict(zip(axes, zip(roi, roi[len(axes) :], strict=False), strict=False))
    mode = call.attribute("coordinate_transformation_mode", "asymmetric")
    geometry = [_Axis(size, 1, np.arange(size)) for size in source]
    for axis, scale in zip(axes, scales, strict=True):
        positions = _positions(mode, source[axis], target[axis], scale, crops.get(axis, (0, 1)))
        geometry[axis] = _Axis(source[axis], scale, positions)
    return geometry


def _nearest(call: Call, axis: _Axis) -> Array:
    rounded = {
        "floor": np.floor(axis.positions),
        "ceil": np.ceil(axis.positions),
        "round_prefer_floor": np.ceil(axis.positions - 0.5),
        "round_prefer_ceil": np.floor(axis.positions + 0.5),
    }.get(call.attribute("nearest_mode", "floor" if axis.scale >= 1 else "ceil"))
    if rounded is None:
        raise Unsupported("its `nearest_mode` is unknown")
    return np.asarray(np.clip(rounded, 0, axis.size - 1), np.int64)


def _weights(call: Call, axis: _Axis) -> Array:
    """A row for each element of the output."""
    require(axis.size * len(axis.positions) <= _MAX_WEIGHTS, "this kind of resize is too large")
    cubic, a = call.attribute("mode") == "cubic", call.attribute("cubic_coeff_a", -0.75)
    stretch = min(axis.scale, 1) if call.attribute("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / stretch)
    taps = np.floor(axis.positions).astype(np.int64)[:, None] + np.arange(1 - reach, reach + 1)
    d = np.abs(taps - axis.positions[:, None]) * stretch
    if cubic:
        near, far = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        shares = np.select([d <= 1, d < 2], [near, far])
    else:
        shares = np.maximum(1 - d, 0)
    if call.attribute("exclude_outside"):
        shares *= (taps >= 0) & (taps < axis.size)
    totals = shares.sum(1, keepdims=True)
    weights = np.zeros((len(taps), axis.size))
    cells = np.arange(len(taps))[:, None], np.clip(taps, 0, axis.size - 1)
    np.add.at(weights, cells, shares / np.where(totals, totals, 1))
    return weights.astype(FLOAT)


def _native(b: Builder, call: Call, geometry: list[_Axis]) -> Tensor | None:
    x, mode = call[0], call.attribute("mode")
    if x.rank != 4 or not (geometry[0].unchanged and geometry[1].unchanged):
        return None
    plane = [(axis, len(axis.positions)) for axis in geometry[2:]]
    shape = (x.shape[0], *call.shape[2:], x.shape[1])
    if mode == "nearest" and all(
        count % axis.size == 0
        and np.array_equal(_nearest(call, axis), np.arange(count) * axis.size // count)
        for axis, count in plane
    ):
        return b.first(b.op("ResizeNearestNeighbor", [b.last(x)], shape))
    if mode != "linear" or (call.attribute("antialias") and any(a.scale < 1 for a, _ in plane)):
        return None
    for name in ("half_pixel", "align_corners", "asymmetric"):
        expected = (_positions(name, a.size, count, count / a.size, (0, 1)) for a, count in plane)
        if all(map(np.allclose, expected, (axis.positions for axis, _ in plane))):
            flags = {"half_pixel_centers": name == "half_pixel", "align_corners": "align" in name}
            return b.first(b.op("ResizeBilinear", [b.last(x)], shape, **flags))
    return None


@lowers("Resize", "Upsample", constants=(1, 2, 3), floats_only=True, on_codes=True, since=7)
def _resize(b: Builder, call: Call) -> Tensor:
    x, geometry = call[0], _geometry(call)
    require(call.attribute("mode") in ("nearest", "linear", "cubic"), "its mode is unknown")
    crops = call.attribute("coordinate_transformation_mode") == "tf_crop_and_resize"
    if not crops and (result := _native(b, call, geometry)):
        return result
    for index, axis in enumerate(geometry):
        if axis.unchanged:
            continue
        if call.attribute("mode") == "nearest":
            x = take(b, x, index, _nearest(call, axis).tolist())
        else:
            order = to_end(x.rank, index)
            moved = b.transpose(x, order)
            lines = matmul(b, as_matrix(b, moved, x.rank - 1), b.constant(_weights(call, axis).T))
            x = b.transpose(b.reshape(lines, (*moved.shape[:-1], lines.shape[1])), inverse(order))
        inside = (axis.positions >= 0) & (axis.positions <= axis.size - 1)
        if crops and not inside.all():
            mask = b.constant(inside.reshape((-1,) + (1,) * (x.rank - index - 1)))
            x = b.select(mask, x, call.attribute("extrapolation_value"))
    return x


@lowers("GridSample", floats_only=True)
def _grid_sample(b: Builder, call: Call) -> Tensor:
    x, grid, mode = call[0], call[1], call.attribute("mode")
    require(x.rank == 4, "QNN samples only two-dimensional images")
    # It has the mode `nearest` too, but breaks ties otherwise than ONNX.
    require(mode in ("linear", "bilinear"), f"QNN cannot sample in the mode {mode!r}")
    require(call.attribute("padding_mode") in _GRID_PADDINGS, "its `padding_mode` is unknown")
    sampled = b.op(
        "GridSample",
        [b.last(x), grid],
        (*grid.shape[:3], x.shape[1]),
        align_corners=bool(call.attribute("align_corners")),
        mode=0,
        padding_mode=_GRID_PADDINGS[call.attribute("padding_mode")],
    )
    return b.first(sampled)
