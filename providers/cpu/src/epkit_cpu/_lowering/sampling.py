"""Operators that sample images: resizing, grids, regions, patches, and choosing among boxes."""

from __future__ import annotations

import numpy as np

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required
from epkit_cpu._registry import direct, lower_directly, lowers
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


def _interpolate(builder: Builder, kernel: kernels.Resize | kernels.GridSample, node: Node) -> None:
    """Integers are blended as floats, then rounded and saturated."""
    kernel.mode = _OLD_MODES.get(kernel.mode, kernel.mode)
    x = kernel.x
    if kernel.mode == "nearest" or x.dtype is None or x.dtype.numpy.kind not in "iu":
        builder.emit(kernel, node.outputs)
        return
    real = DataType.FLOAT if x.dtype.numpy.itemsize <= 2 else DataType.DOUBLE
    limits = np.iinfo(x.dtype.numpy)
    kernel.x = builder.cast(x, real)
    blended = builder.op(kernel)
    raised = builder.op(kernels.Max(blended, constant(limits.min, real)))
    clipped = builder.op(kernels.Min(raised, constant(limits.max, real)))
    rounded = builder.op(kernels.Round(clipped))
    builder.cast(rounded, x.dtype, into=node.output())


@lowers("Resize", "Upsample", refuse=_refuse_resize)
def _resize(builder: Builder, node: Node) -> None:
    inputs = operands(node)
    if node.op == "Upsample":
        inputs = (inputs[0], None, *inputs[1:])
    resize = kernels.Resize.from_node(node, inputs)
    if node.version < 11:
        resize.coordinate_transformation_mode = "asymmetric"
        resize.nearest_mode = "simple"
    _interpolate(builder, resize, node)


@lowers("GridSample", refuse=_refuse_to_blend)
def _grid_sample(builder: Builder, node: Node) -> None:
    _interpolate(builder, kernels.GridSample.from_node(node), node)


@lowers("RoiAlign")
def _roi_align(builder: Builder, node: Node) -> None:
    align = kernels.RoiAlign.from_node(node)
    if node.version < 16:  # There was no half-pixel shift, and no attribute to say so.
        align.coordinate_transformation_mode = "output_half_pixel"
    builder.emit(align, node.outputs)


def _refuse_deform_conv(node: Node) -> str | None:
    return "DeformConv has at most 3 spatial axes" if (required(node, 0).rank or 0) > 5 else None


direct("AffineGrid", "MaxRoiPool")
direct("Col2Im", refuse=_refuse_unreal)
direct("DeformConv", refuse=_refuse_deform_conv)
direct("NonMaxSuppression")


def _refuse_decoding(node: Node) -> str:
    return "it holds no image codecs: decode images before the model"


# It has no kernel. It is in the table so that the refusal says what to do instead.
lowers("ImageDecoder", refuse=_refuse_decoding)(lower_directly)
