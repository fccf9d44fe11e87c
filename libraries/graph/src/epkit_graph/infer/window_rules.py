"""The shapes of convolutions, pools, crops and resizes.

onnx's inference counts one window too many for some `ceil_mode` pools, and rounds scaled sizes in
another way. Where the specification and runtimes disagree about a size, it stays unknown here.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from epkit_graph.infer.facts import Dims, Inputs, Size, dims_of, vector_of
from epkit_graph.ir.graph import Node
from epkit_graph.load.tensors import contents
from epkit_graph.ops.extents import scaled_size, stops_on_short_axis


class _Window(NamedTuple):
    """How a kernel moves along one axis."""

    extent: int
    stride: int
    before: int
    after: int


def pool(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    if source is None or len(source) < 3:
        return None
    return (*source[:2], *_slid(node, source[2:], node.attributes.get("kernel_shape", ())))


def convolution(node: Node, inputs: Inputs) -> Dims | None:
    operands = _operands(inputs, 3 if node.op_type == "QLinearConv" else 1)
    if operands is None:
        return None
    source, weights = operands
    return (source[0], weights[0], *_slid(node, source[2:], _kernel(node, weights)))


def transposed_convolution(node: Node, inputs: Inputs) -> Dims | None:
    operands = _operands(inputs, 1)
    if operands is None:
        return None
    source, weights = operands
    rank = len(source) - 2
    channels = weights[1] * node.attributes["group"] if isinstance(weights[1], int) else Size()
    if requested := node.attributes.get("output_shape"):
        is_valid = len(requested) in (rank, rank + 2) and min(requested) > 0
        return (source[0], channels, *requested[-rank:]) if is_valid else None

    windows = _windows(node, _kernel(node, weights), rank)
    extras = node.attributes.get("output_padding") or (0,) * rank
    sizes: list[int | Size] = [Size() for _ in range(rank)]
    for axis, (size, window, extra) in enumerate(zip(source[2:], windows, extras, strict=False)):
        if isinstance(size, Size) or size == 0:
            continue
        full = (size - 1) * window.stride + window.extent + extra
        if not node.attributes["auto_pad"].startswith("SAME"):
            sizes[axis] = full - window.before - window.after
        elif full >= size * window.stride:
            sizes[axis] = size * window.stride
    return (source[0], channels, *sizes)


def crop(node: Node, inputs: Inputs) -> Dims | None:
    source, border = dims_of(inputs), node.attributes["border"]
    if source is None or len(source) != 4:
        return None
    if stated := node.attributes.get("scale"):
        return (*source[:2], *stated)
    left, top, right, bottom = border
    sizes = [
        max(size - cut, 0) if isinstance(size, int) else Size()
        for size, cut in zip(source[2:], (top + bottom, left + right), strict=True)
    ]
    return (*source[:2], *sizes)


def resize(node: Node, inputs: Inputs) -> Dims | None:
    source = dims_of(inputs)
    if source is None:
        return None
    axes = node.attributes.get("axes") or range(len(source))
    if not all(-len(source) <= axis < len(source) for axis in axes):
        return None
    dims = list(source)
    for axis in axes:
        dims[axis] = Size()

    sizes, scales = vector_of(inputs, 3), _scales(node, inputs)
    crops = node.attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if sizes and len(sizes) == len(axes) and not scales:
        if node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch":
            for axis, size in zip(axes, sizes, strict=True):
                dims[axis] = Size() if size is None else size
    elif len(scales) == len(axes) and (node.input(3) is None or sizes == ()) and not crops:
        for axis, scale in zip(axes, scales, strict=True):
            dims[axis] = _scaled(source[axis], scale)
    return tuple(dims)


def _operands(inputs: Inputs, weight_index: int) -> tuple[Dims, Dims] | None:
    """The dimensions of a convolution's input and weights. Either tells the other's rank."""
    source, weights = dims_of(inputs), dims_of(inputs, weight_index)
    unknown = tuple(Size() for _ in source or weights or ())
    source, weights = (unknown if dims is None else dims for dims in (source, weights))
    return (source, weights) if len(source) == len(weights) >= 3 else None


def _kernel(node: Node, weights: Dims) -> Sequence[int | Size]:
    stated: Sequence[int] = node.attributes.get("kernel_shape", ())
    return stated or weights[2:]


def _windows(node: Node, kernel: Sequence[int | Size], rank: int) -> list[_Window]:
    """One for each axis, or none if an attribute is wild or the kernel's size is unknown."""
    widths = [width for width in kernel if isinstance(width, int)]
    strides = node.attributes.get("strides") or (1,) * rank
    dilations = node.attributes.get("dilations") or (1,) * rank
    pads = node.attributes.get("pads") or (0,) * (2 * rank)
    auto_pad = node.attributes.get("auto_pad", "NOTSET")
    if not len(widths) == len(strides) == len(dilations) == len(pads) / 2 == rank:
        return []
    if min(*widths, *strides, *dilations) < 1 or min(pads) < 0:
        return []
    if auto_pad != "NOTSET" and (
        any(pads) or auto_pad not in ("VALID", "SAME_UPPER", "SAME_LOWER")
    ):
        return []
    return [
        _Window((widths[axis] - 1) * dilations[axis] + 1, strides[axis], *pads[axis::rank])
        for axis in range(rank)
    ]


def _slid(node: Node, sizes: Dims, kernel: Sequence[int | Size]) -> list[int | Size]:
    windows = _windows(node, kernel, len(sizes))
    if not windows:
        return [Size() for _ in sizes]
    return [_count(node, *each) for each in zip(sizes, windows, strict=True)]


def _count(node: Node, size: int | Size, window: _Window) -> int | Size:
    auto_pad, ceil_mode = node.attributes.get("auto_pad", ""), node.attributes.get("ceil_mode", 0)
    extent, stride, before, after = window
    is_same = auto_pad.startswith("SAME")
    if isinstance(size, Size):
        return size if stride == 1 and (is_same or before + after == extent - 1) else Size()
    if is_same:
        return -(-size // stride)
    room = size + before + after - extent
    if room < 0:
        is_pool = node.op_type.endswith("Pool")
        stops = stops_on_short_axis(-room, stride) if is_pool and size else None
        return Size() if stops is None else stops
    count = room // stride + 1
    if not ceil_mode:
        return count
    if after >= extent or (auto_pad == "VALID" and room % stride):
        return Size()
    # The extra window counts only if it starts before the trailing padding.
    return count + (room % stride > 0 and count * stride < size + before)


def _scales(node: Node, inputs: Inputs) -> Sequence[float]:
    if "scales" in node.attributes:
        stated: Sequence[float] = node.attributes["scales"]
        return stated
    index = 2 if node.op_type == "Resize" and node.version >= 11 else 1
    fact = inputs[index] if index < len(inputs) else None
    if fact is None or fact.constant is None or vector_of(inputs, index) is None:
        return ()
    return [float(scale) for scale in contents(fact.constant)]


def _scaled(size: int | Size, scale: float) -> int | Size:
    if scale == 1:
        return size
    if isinstance(size, Size) or not 0 < scale < 2**31:
        return Size()
    return scaled_size(size, scale)
