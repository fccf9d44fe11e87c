"""Convolutions. Each takes and gives channels-last memory, so a chain of them moves nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from epkit.sdk import Node
from epkit_cuda._compiler.kernels import FLOATS, full_pack
from epkit_cuda._lowering.elementwise import add
from epkit_cuda._lowering.matmul import multiply_rows, tiled_product
from epkit_cuda._lowering.pooling import MAX_WINDOW_AXES, fill_axes, window_kernel
from epkit_cuda._registry import lowers
from epkit_cuda._tracing.launches import Argument
from epkit_cuda._tracing.products import Product
from epkit_cuda._tracing.tensors import Sizes, Tensor, expect
from epkit_cuda._tracing.tracer import Term, Tracer, check_size
from epkit_toolkit import Window, attributes_of, channels_last, sliding_windows, transposed_windows

_FEWEST_IMPLICIT_CHANNELS = 16  # With fewer, most of each of CUTLASS's tiles would be padding.
_WIDEST_IMPLICIT_KERNEL = 32  # CUTLASS keeps a bit for each tap of an axis.


@lowers("Conv", types=FLOATS)
def convolution(
    tracer: Tracer, node: Node, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    attributes = attributes_of(node)
    groups = attributes["group"]
    _expect_filters(x, weights, groups, axis=1, channels_per_entry=groups)
    windows = sliding_windows(attributes, x.shape[2:], weights.shape[2:])
    return _convolve(tracer, x, tracer.realize(weights), bias, windows, groups)


@lowers("ConvTranspose", types=FLOATS)
def _transposed_convolution(
    tracer: Tracer, node: Node, x: Term, weights: Term, bias: Term | None = None
) -> Term:
    """A convolution with mirrored filters, over the input spread out among zeros."""
    groups = node.attributes["group"]
    _expect_filters(x, weights, groups, axis=0, channels_per_entry=1)
    channels, per_group, *kernel = weights.shape
    windows = transposed_windows(node.attributes, x.shape[2:], kernel)

    sizes = [(window.stops - 1) * window.stride + 1 for window in windows]
    if tuple(sizes) != x.shape[2:]:
        spread = Tensor.new(x.dtype, (*x.shape[:2], *sizes), channels_last(len(x.shape)))
        places = tracer.assign(spread, Tensor.of(0, x.dtype))
        for axis, window in enumerate(windows, 2):
            places = places.along(axis, range(0, spread.shape[axis], window.stride))
        tracer.assign(places, x)
        x = spread
    margins = [(each.extent - 1 - each.before, each.extent - 1 - each.after) for each in windows]
    x = tracer.pad(x, [(0, 0), (0, 0), *margins], Tensor.of(0, x.dtype))

    mirrored = tracer.realize(weights)
    for axis, width in enumerate(kernel, 2):
        mirrored = mirrored.along(axis, range(width)[::-1])
    grouped = tracer.shaped(mirrored, (groups, channels // groups, per_group, *kernel)).moved(1, 2)
    filters = tracer.shaped(grouped, (groups * per_group, channels // groups, *kernel))
    dilations = {"dilations": [window.dilation for window in windows]}
    return _convolve(
        tracer, x, filters, bias, sliding_windows(dilations, x.shape[2:], kernel), groups
    )


def _expect_filters(
    x: Term, weights: Term, groups: int, axis: int, channels_per_entry: int
) -> None:
    fits = (
        len(x.shape) == len(weights.shape) >= 3
        and groups > 0
        and weights.shape[0] % groups == 0
        and x.shape[1] == weights.shape[axis] * channels_per_entry
    )
    expect(fits, f"weights of shape {weights.shape} in {groups} groups do not fit {x.shape}")


def _convolve(
    tracer: Tracer, x: Term, filters: Tensor, bias: Term | None, windows: list[Window], groups: int
) -> Term:
    (batch, channels), count = x.shape[:2], filters.shape[0]
    shape = (batch, count, *(window.stops for window in windows))
    check_size(shape)
    result: Term
    if 0 in shape or 0 in x.shape:
        result = tracer.full(0, x.dtype, shape)
    elif groups == channels == count > 1 and len(windows) <= MAX_WINDOW_AXES:
        result = _depthwise(tracer, x, filters, windows, shape)
    elif groups == 1 and _suits_cutlass(x, windows):
        result = _implicit(tracer, x, filters, windows, shape)
    else:
        result = _unfolded(tracer, x, filters, windows, groups, shape)
    if bias is None:
        return result
    return add(tracer, result, tracer.reshape(bias, (count, *[1] * len(windows))))


def _suits_cutlass(x: Term, windows: Sequence[Window]) -> bool:
    channels = x.shape[1]
    is_pointwise = all(each.width == 1 and each.stops == each.size for each in windows)
    return (
        len(windows) <= 2
        and channels >= _FEWEST_IMPLICIT_CHANNELS
        and channels % full_pack(x.dtype) == 0
        and all(window.width <= _WIDEST_IMPLICIT_KERNEL for window in windows)
        and not is_pointwise  # This case is a plain matrix product, and needs no copy.
    )


def _implicit(
    tracer: Tracer, x: Term, filters: Tensor, windows: list[Window], shape: Sizes
) -> Term:
    order = channels_last(len(shape))
    count = shape[1]
    tensors = (tracer.dense(x, order), tracer.dense(filters, order))
    arguments: list[Argument] = [*tensors, *x.shape[:2], count, *fill_axes(windows, 2)]
    matrix, depth = (1, math.prod(shape) // count, count), math.prod(filters.shape[1:])
    product = tiled_product(tracer, "convolution", arguments, x.dtype, matrix, depth)
    return replace(product, shape=shape, order=order)


def _depthwise(
    tracer: Tracer, x: Term, filters: Tensor, windows: list[Window], shape: Sizes
) -> Term:
    order = channels_last(len(shape))
    kernel, blocks = window_kernel("depthwise", x.dtype, shape)
    tensors = (tracer.dense(x, order), tracer.dense(filters.moved(0, -1)))
    arguments = (*tensors, math.prod(shape), shape[1], fill_axes(windows, MAX_WINDOW_AXES))
    return Product(
        kernel=kernel, blocks=blocks, arguments=arguments, dtype=x.dtype, shape=shape, order=order
    )


def _unfolded(
    tracer: Tracer, x: Term, filters: Tensor, windows: list[Window], groups: int, shape: Sizes
) -> Term:
    """Any convolution, as a product for each group in which a row holds a whole window."""
    margins = [(0, 0), (0, 0), *((window.before, window.after) for window in windows)]
    if not isinstance(x, Tensor):
        x = tracer.dense(x, channels_last(len(shape)))
    image = tracer.pad(x, margins, Tensor.of(0, x.dtype))
    (batch, count, *stops), (_, per_group, *kernel) = shape, filters.shape
    batch_stride, channel_stride, *strides = image.strides
    axes = list(zip(windows, strides, strict=True))
    patches = image.view(
        (groups, batch, *stops, *kernel, per_group),
        (
            *(channel_stride * per_group, batch_stride),
            *(stride * window.stride for window, stride in axes),
            *(stride * window.dilation for window, stride in axes),
            channel_stride,
        ),
    )
    check_size(patches.shape)
    left, right = (tracer.rows(each, len(kernel) + 1) for each in (patches, filters.moved(1, -1)))
    product = multiply_rows(
        tracer,
        tracer.shaped(left, (groups, batch * math.prod(stops), left.shape[-1])),
        tracer.shaped(right, (groups, count // groups, right.shape[-1])),
    )
    if groups == 1:
        return replace(product, shape=shape, order=channels_last(len(shape)))
    pixels = tracer.realize(product).moved(0, 1)
    return tracer.shaped(pixels, (batch, *stops, count)).moved(-1, 1)
