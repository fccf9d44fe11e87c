"""Convolutions."""

from __future__ import annotations

import numpy as np

from epkit_qnn._builder import Builder, origin
from epkit_qnn._floats import BFLOAT16
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import concat, pad, take
from epkit_qnn._lowering.windows import as_plane, from_image, to_image, windows_of
from epkit_qnn._program import Parameter, Tensor, require
from epkit_qnn._registry import lowers
from epkit_toolkit import transposed_windows


def _filter(b: Builder, weights: Tensor, *channel_axes: int) -> Tensor:
    """The weights with their spatial axes first, and at least two of those."""
    moved = b.transpose(weights, (*range(2, weights.rank), *channel_axes))
    return b.with_rank(moved, max(moved.rank, 4))


def _bias(call: Call) -> tuple[list[Tensor], Tensor | None]:
    """The bias as an input of the convolution, if it is a constant, or else to be added."""
    bias = call.get(2)
    require(bias is None or bias.shape == (call.shape[1],), "its bias does not fit its output")
    return ([bias], None) if bias and bias.contents is not None else ([], bias)


@lowers("Conv", floats_only=True, on_codes=True)
def _conv(b: Builder, call: Call) -> Tensor:
    x, weights, group, shape = call[0], call[1], call.attribute("group"), call.shape
    require(3 <= x.rank == weights.rank <= 5, "QNN convolves along one to three axes")
    require(x.shape[1] == weights.shape[1] * group, "its weights do not fit its input")
    windows = as_plane(windows_of(call, weights.shape[2:]))
    image, kernel, row = to_image(b, x), _filter(b, weights, 1, 0), windows[-1]
    # HTP folds an image of one row into eight, and is wrong if the padding outgrows one of those.
    # So such a row is padded first, and made a column so that HTP cannot merge the Pad back.
    if b.on_htp and x.rank < 5 and windows[0].size == windows[0].stops == 1:
        if max(row.before, row.after) > row.size // 8:
            image = pad(b, image, [(0, 0), (0, 0), (row.before, row.after), (0, 0)], 0)
            windows[1] = row._replace(before=0, after=0)
        if origin(image).made_by("Pad", "Concat"):
            image, kernel = b.transpose(image, (0, 2, 1, 3)), b.transpose(kernel, (1, 0, 2, 3))
            windows.reverse()
    parameters: dict[str, Parameter] = {
        "stride": [window.stride for window in windows],
        "pad_amount": [(window.before, window.after) for window in windows],
        "dilation": [window.dilation for window in windows],
    }
    if x.rank < 5 and 1 < group == x.shape[1] == shape[1]:
        kind = "DepthWiseConv2d"
        is_packed = b.floats is not BFLOAT16 or kernel.contents is not None
        require(is_packed, "in bfloat16, HTP's depthwise weights must be constants")
    else:
        kind, parameters["group"] = f"Conv{len(windows)}d", group
    bias, addend = _bias(call)
    inputs = [image, kernel, *bias]
    sizes = (shape[0], *(window.stops for window in windows), shape[1])
    result = b.op(kind, inputs, sizes, **parameters)
    return from_image(b, b.add(result, addend) if addend else result, shape)


@lowers("ConvTranspose", floats_only=True, on_codes=True)
def _conv_transpose(b: Builder, call: Call) -> Tensor:
    x, weights, group, shape = call[0], call[1], call.attribute("group"), call.shape
    require(3 <= x.rank == weights.rank <= 4, "QNN's transposed convolution has one or two axes")
    require(x.shape[1] == weights.shape[0], "its weights do not fit its input")
    require(group <= 64, "QNN takes a transposed convolution with at most 64 groups")
    windows = as_plane(transposed_windows(call.node.attributes, x.shape[2:], weights.shape[2:]))
    image, kernel = to_image(b, x), _filter(b, weights, 0, 1)
    for axis, window in enumerate(windows):
        if window.dilation > 1:  # Spread the taps out, with zeros between them.
            kernel = pad(b, kernel, [(0, int(each == axis)) for each in range(4)], 0)
            taps, gaps = np.divmod(np.arange(window.extent), window.dilation)
            kernel = take(b, kernel, axis, np.where(gaps, window.width, taps).tolist())

    # What lies beyond the last window's reach is the bias alone, and is padded on afterwards.
    reaches = [(w.stops - 1) * w.stride + w.extent - w.before for w in windows]
    sizes = [min(reach, window.size) for reach, window in zip(reaches, windows, strict=True)]
    tails = [(0, window.size - size) for window, size in zip(windows, sizes, strict=True)]
    bias, addend = _bias(call)
    if group > 1 or any(tail for _, tail in tails):
        bias, addend = [], call.get(2)
    width = x.shape[1] // group
    parts = [
        b.op(
            "TransposeConv2d",
            [take(b, image, 3, channels), take(b, kernel, 2, channels), *bias],
            (shape[0], *sizes, weights.shape[1]),
            stride=[window.stride for window in windows],
            pad_amount=[(window.before, window.overhang) for window in windows],
        )
        for channels in (range(start, start + width) for start in range(0, x.shape[1], width))
    ]
    result = pad(b, concat(b, parts, 3), [(0, 0), *tails, (0, 0)], 0)
    return from_image(b, b.add(result, addend) if addend else result, shape)
