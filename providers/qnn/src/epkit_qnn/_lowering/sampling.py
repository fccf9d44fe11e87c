"""Resizing and sampling.

A resize is worked out here, one axis at a time, as weights on the input's elements. QNN's own
operators are used where they give those same weights, and gathers or products elsewhere.
"""

from __future__ import annotations

import numpy as np

from epkit.sdk import Array
from epkit_qnn._axes import to_end
from epkit_qnn._builder import Builder
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.matmul import matmul
from epkit_qnn._lowering.movement import as_matrix, take
from epkit_qnn._program import FLOAT, Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import ResizedAxis, inverse_order, resized_axes

_MAX_WEIGHTS = 2**24
_GRID_PADDINGS = {"zeros": 0, "border": 1, "reflection": 2}


def _axes(call: Call) -> list[ResizedAxis]:
    x = call[0]
    require(x.size and all(call.shape), "QNN cannot handle a tensor with no elements")
    if call.node.op == "Upsample":
        return resized_axes(call.node, x.shape, scales=call.array(1))
    return resized_axes(call.node, x.shape, call.array(1), call.array(2), call.array(3))


def _weights(axis: ResizedAxis) -> Array:
    """A column for each element of the output."""
    require(axis.size * axis.new_size <= _MAX_WEIGHTS, "this kind of resize is too large")
    indices, shares = axis.taps()
    weights = np.zeros((axis.size, axis.new_size))
    np.add.at(weights, (indices, np.arange(axis.new_size)), shares)
    return weights.astype(FLOAT)


def _repeats_evenly(axis: ResizedAxis) -> bool:
    repeats, rest = divmod(axis.new_size, axis.size)
    return not rest and np.array_equal(axis.nearest(), np.arange(axis.size).repeat(repeats))


def _samples_like(axis: ResizedAxis, transformation: str) -> bool:
    """QNN takes no scale, and so works from the ratio of the sizes."""
    native = axis._replace(scale=axis.new_size / axis.size, transformation=transformation)
    return np.allclose(native.coordinates(), axis.coordinates())


def _native(b: Builder, x: Tensor, mode: str, axes: list[ResizedAxis]) -> Tensor | None:
    if x.rank != 4 or not (axes[0].is_unchanged and axes[1].is_unchanged):
        return None
    plane = axes[2:]
    if any(axis.transformation == "tf_crop_and_resize" for axis in plane):
        return None
    shape = (x.shape[0], *(axis.new_size for axis in plane), x.shape[1])
    if mode == "nearest" and all(map(_repeats_evenly, plane)):
        return b.first(b.op("ResizeNearestNeighbor", [b.last(x)], shape))
    if mode != "linear" or any(axis.blurs for axis in plane):
        return None
    for name in ("half_pixel", "align_corners", "asymmetric"):
        if all(_samples_like(axis, name) for axis in plane):
            flags = {"half_pixel_centers": name == "half_pixel", "align_corners": "align" in name}
            return b.first(b.op("ResizeBilinear", [b.last(x)], shape, **flags))
    return None


@lowers("Resize", "Upsample", constants=(1, 2, 3), floats_only=True, on_codes=True, since=7)
def _resize(b: Builder, call: Call) -> Tensor:
    x, mode, axes = call[0], call.attribute("mode"), _axes(call)
    if result := _native(b, x, mode, axes):
        return result
    for index, axis in enumerate(axes):
        if axis.is_unchanged:
            continue
        if mode == "nearest":
            x = take(b, x, index, axis.nearest().tolist())
        else:
            order = to_end(x.rank, index)
            moved = b.transpose(x, order)
            lines = matmul(b, as_matrix(b, moved, x.rank - 1), b.constant(_weights(axis)))
            x = b.transpose(
                b.reshape(lines, (*moved.shape[:-1], lines.shape[1])), inverse_order(order)
            )
        if (beyond := axis.extrapolated()).any():
            inside = b.constant(~beyond.reshape((-1,) + (1,) * (x.rank - index - 1)))
            x = b.select(inside, x, call.attribute("extrapolation_value"))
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
