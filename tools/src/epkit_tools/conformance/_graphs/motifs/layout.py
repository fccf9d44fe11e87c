"""Operators between convolutions and pools, which must work in whatever layout those prefer."""

from __future__ import annotations

import numpy as np

from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.graph import Tensor, least
from epkit_tools.conformance._graphs.motifs import dense, normalization
from epkit_tools.conformance._graphs.motifs.convolutions import convolution, pad, pointwise, pool
from epkit_tools.conformance._graphs.motifs.epilogues import batch_normalization
from epkit_tools.conformance._graphs.motifs.operands import broadcasting, is_image, is_rows

_SPLIT_AS_INPUT_SINCE = 13
_TO_THE_END = np.iinfo(np.int64).max


def between_windows(b: Builder, x: Tensor) -> Tensor:
    y = b.chance.choose(convolution, pointwise, pool)(b, x)
    for _ in range(b.chance.between(1, 3)):
        if is_image(y):
            y = b.chance.choose(*_STEPS)(b, y)
    return b.chance.choose(pointwise, pool)(b, y) if is_image(y) and b.chance.happens(0.7) else y


def channels_last_block(b: Builder, x: Tensor) -> Tensor:
    """ConvNeXt's block: the model has its own transposes around a layer on the channels."""
    y = convolution(b, x)
    there, back = [0, *range(2, y.rank), 1], [0, y.rank - 1, *range(1, y.rank - 1)]
    y = b.op("Transpose", y, perm=there)
    y = b.chance.choose(dense.layer, normalization.spelt_out)(b, y)
    return b.op("Transpose", y, perm=b.chance.usually(back, there)) if y.rank == len(back) else y


def classifier(b: Builder, x: Tensor) -> Tensor:
    y = convolution(b, x)
    if b.chance.happens():
        y = b.op("GlobalAveragePool", y)
    y = b.op("Flatten", y)
    return dense.gemm(b, y) if is_rows(y) and y.size(-1) <= 256 else y


def _any_axis(b: Builder, x: Tensor) -> int:
    return b.axis(b.chance.choose(1, b.chance.between(0, x.rank - 1)), x)


def _sibling(b: Builder, x: Tensor) -> Tensor:
    """A tensor of x's shape: a convolution's result, or a feed, which is in ONNX's layout."""
    return pointwise(b, x, x.size(1)) if b.chance.happens() else b.data(x.shape, x.dtype)


def _elementwise(b: Builder, x: Tensor) -> Tensor:
    other = b.chance.choose(_sibling, _broadcast_constant, _broadcast_feed)(b, x)
    match op := b.chance.choose("Add", "Sub", "Mul", "Max", "Min", "Where"):
        case "Where":
            condition = b.op("Greater", x, other, dtype=bool)
            return b.op(op, condition, b.op("Abs", x), other, dtype=x.dtype)
    return b.op(op, *b.chance.shuffled([x, other]))


def _broadcast_constant(b: Builder, x: Tensor) -> Tensor:
    return b.weights(broadcasting(b, x), x)


def _broadcast_feed(b: Builder, x: Tensor) -> Tensor:
    return b.data(broadcasting(b, x), x.dtype)


def _concat(b: Builder, x: Tensor) -> Tensor:
    return b.op("Concat", *b.chance.shuffled([x, _sibling(b, x)]), axis=_any_axis(b, x))


def _split(b: Builder, x: Tensor) -> Tensor:
    axis = _any_axis(b, x)
    size = x.shape[axis]
    if not isinstance(size, int) or size < 2:
        return _slice(b, x)
    first = b.chance.between(1, size - 1)
    sizes, dtypes = [first, size - first], [x.dtype] * 2
    if b.opset < _SPLIT_AS_INPUT_SINCE:
        parts = b.node("Split", [x], dtypes, axis=axis, split=sizes)
    else:
        parts = b.node("Split", [x, b.constant(sizes)], dtypes, axis=axis)
    kept, other = b.chance.shuffled(parts)
    b.output(other)
    return kept


def _slice(b: Builder, x: Tensor) -> Tensor:
    axis = _any_axis(b, x)
    start = b.chance.between(0, least(x.shape[axis]) // 2)
    start, end, step = b.chance.choose((start, _TO_THE_END, 1), (start, 99, 2), (-1, -99, -1))
    return b.op("Slice", x, *(b.constant([n]) for n in (start, end, axis, step)))


def _resize(b: Builder, x: Tensor) -> Tensor:
    scales = b.constant([1, 1, *(b.chance.choose(1, 2) for _ in x.shape[2:])], np.float32)
    region = b.constant([], np.float32) if b.opset < 13 else None
    rounding = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return b.op("Resize", x, region, scales, **rounding)


def _reduce(b: Builder, x: Tensor) -> Tensor:
    axes = [b.axis(axis, x) for axis in b.chance.shuffled(range(x.rank))[: b.chance.between(1, 2)]]
    op, keeps = b.chance.choose("ReduceMax", "ReduceMean", "ReduceSum"), b.chance.choose(1, 1, 0)
    reduced = b.on_axes(op, x, axes, keepdims=keeps)
    return b.op("Sub", x, reduced) if keeps and b.chance.happens() else reduced


def _softmax(b: Builder, x: Tensor) -> Tensor:
    return b.op("Softmax", x, axis=_any_axis(b, x))


def _transpose(b: Builder, x: Tensor) -> Tensor:
    return b.op("Transpose", x, perm=b.chance.shuffled(range(x.rank)))


_STEPS = (
    *[_elementwise] * 4,
    _concat,
    _split,
    _slice,
    _resize,
    _reduce,
    _softmax,
    _transpose,
    batch_normalization,
    pad,
)
