"""com.microsoft's operators on images."""

from __future__ import annotations

from epkit.sdk import DataType, Node
from epkit_cpu import _kernels as kernels
from epkit_cpu._builder import Builder, constant, required, temporary
from epkit_cpu._lowering.convolution import emit_convolution
from epkit_cpu._lowering.microsoft.common import (
    microsoft,
    refusing,
    with_shape,
)
from epkit_cpu._lowering.quantization import result
from epkit_cpu._registry import direct, lowers

_TYPED = refusing()
_GRID_MODES = {"bilinear": "linear", "bicubic": "cubic"}

direct(*microsoft("MaxpoolWithMask"))


@lowers(*microsoft("CropAndResize"))
def _crop_and_resize(builder: Builder, node: Node) -> None:
    crop = kernels.CropAndResize.from_node(node)
    crop.mode = crop.mode.lower()
    builder.op(crop, into=result(node))


@lowers(*microsoft("GridSample"))
def _grid_sample(builder: Builder, node: Node) -> None:
    x = with_shape(builder, required(node, 0), "X", None, None, None, None)
    sample = kernels.GridSample.from_node(node, (x, required(node, 1)))
    sample.mode = _GRID_MODES.get(sample.mode, sample.mode)
    builder.op(sample, into=result(node))


@lowers(*microsoft("NhwcMaxPool"))
def _channels_last_max_pool(builder: Builder, node: Node) -> None:
    builder.op(kernels.MaxPool.from_node(node), into=result(node))


def _refuse_dynamic_pads(node: Node) -> str | None:
    if required(node, 0).rank is None and required(node, 1).rank is None:
        return "the rank of the images is not known: declare it in the model's value_info"
    return None


@lowers(*microsoft("ConvTransposeWithDynamicPads"), refuse=_refuse_dynamic_pads)
def _conv_transpose(builder: Builder, node: Node) -> None:
    x, weights, pads = required(node, 0), required(node, 1), node.input(2)
    conv = kernels.ConvTranspose.from_node(node, (x, weights, node.input(3)))
    if pads is None or conv.auto_pad.startswith("SAME"):
        emit_convolution(builder, conv, result(node))
        return
    # The padding of a transposed convolution is cut from its result.
    rank = x.rank or weights.rank or 0
    spatial = range(2, rank)
    whole = temporary(x.dtype, (None,) * rank)
    emit_convolution(builder, conv, whole)
    pads = with_shape(builder, pads, "Pads", 2 * len(spatial))
    cuts = builder.op(kernels.Neg(builder.op(kernels.CheckNotNegative(pads, label="pads"))))
    axes = constant(spatial, DataType.INT64)
    builder.op(kernels.Pad(whole, cuts, None, axes), into=result(node))
