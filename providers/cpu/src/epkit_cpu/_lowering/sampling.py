"""Operators that sample images: resizing, grids, regions, patches, and choosing among boxes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from epkit.sdk import DataType, Node, Value
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, lowers
from epkit_toolkit import operands

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_NOT_REAL = (DataType.STRING, DataType.COMPLEX64, DataType.COMPLEX128)


def _refuse_unreal(node: Node) -> str | None:
    dtype = required(node, 0).dtype
    return f"{node.op} does no arithmetic on {dtype} elements" if dtype in _NOT_REAL else None


def _refuse_to_blend(node: Node) -> str | None:
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if node.attributes["mode"] == "nearest":
        return _refuse_unreal(node) if crops else None
    if required(node, 0).dtype is DataType.BOOL:
        return "booleans cannot be interpolated"
    return _refuse_unreal(node)


def _refuse_resize(node: Node) -> str | None:
    if node.op == "Upsample" and node.version < 7:
        return "the experimental Upsample of opsets before 7 has no kernel"
    return _refuse_to_blend(node)


def _interpolate(
    builder: Builder, kernel: str, node: Node, inputs: Sequence[Value | None], **settings: Any
) -> None:
    """Integers are blended as floats, then rounded and saturated."""
    attributes = {**node.attributes, **settings}
    attributes["mode"] = _OLD_MODES.get(attributes["mode"], attributes["mode"])
    x = required(node, 0)
    if attributes["mode"] == "nearest" or x.dtype is None or x.dtype.numpy.kind not in "iu":
        builder.emit(kernel, inputs, node.outputs, **attributes)
        return
    real = DataType.FLOAT if x.dtype.numpy.itemsize <= 2 else DataType.DOUBLE
    limits = np.iinfo(x.dtype.numpy)
    blended = builder.op(kernel, builder.cast(x, real), *inputs[1:], **attributes)
    bounds = constant(limits.min, real), constant(limits.max, real)
    rounded = builder.op(
        "Round", builder.op("Min", builder.op("Max", blended, bounds[0]), bounds[1])
    )
    builder.cast(rounded, x.dtype, into=node.output())


@lowers("Resize", "Upsample", refuse=_refuse_resize)
def _resize(builder: Builder, node: Node) -> None:
    inputs = operands(node)
    if node.op == "Upsample":
        inputs = (inputs[0], None, *inputs[1:])
    if node.version >= 11:
        _interpolate(builder, "Resize", node, inputs)
    else:
        legacy = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "simple"}
        _interpolate(builder, "Resize", node, inputs, scales=None, **legacy)


@lowers("GridSample", refuse=_refuse_to_blend)
def _grid_sample(builder: Builder, node: Node) -> None:
    _interpolate(builder, "GridSample", node, node.inputs)


@lowers("RoiAlign")
def _roi_align(builder: Builder, node: Node) -> None:
    # Before opset 16 there was no half-pixel shift, and no attribute to say so.
    attributes = {"coordinate_transformation_mode": "output_half_pixel", **node.attributes}
    builder.emit("RoiAlign", node.inputs, node.outputs, **attributes)


def _refuse_deform_conv(node: Node) -> str | None:
    return "DeformConv has at most 3 spatial axes" if (required(node, 0).rank or 0) > 5 else None


direct("AffineGrid", "MaxRoiPool")
direct("Col2Im", refuse=_refuse_unreal)
direct("DeformConv", refuse=_refuse_deform_conv)
direct("NonMaxSuppression")
direct("ImageDecoder", refuse=lambda _: "it holds no image codecs: decode images before the model")
