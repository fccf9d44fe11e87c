"""com.microsoft's operators on images."""

from __future__ import annotations

from collections.abc import Mapping

from epkit_graph.ir.graph import Node
from epkit_graph.ops.microsoft.schema import (
    WINDOW,
    Kind,
    Schema,
    Types,
    dtype_of,
    like_input,
    shape_of,
    size_of,
    tensor,
    with_rank_of,
)


def _crop_types(node: Node) -> Types:
    return [tensor(dtype_of(node, 0), (size_of(node, 1, 0), size_of(node, 0, 1), None, None))]


def _grid_types(node: Node) -> Types:
    shape = size_of(node, 0, 0), size_of(node, 0, 1), size_of(node, 1, 1), size_of(node, 1, 2)
    return [tensor(dtype_of(node, 0), shape)]


def _channels_last_convolution_types(node: Node) -> Types:
    x = shape_of(node, 0)
    shape = (x[0], *[None] * (len(x) - 2), size_of(node, 1, 0)) if x else None
    return [tensor(dtype_of(node, 0), shape)]


def _skip_norm_types(node: Node) -> Types:
    """The result, and the sum that was normalized."""
    return [*like_input(node)] * 2


def _window_without(name: str) -> Mapping[str, object]:
    return {other: kind for other, kind in WINDOW.items() if other != name}


_GROUPS = {"activation": Kind.INT, "channels_last": 1, "epsilon": 1e-5, "groups": Kind.INT}

SCHEMAS: Mapping[str, Schema] = {
    "ConvTransposeWithDynamicPads": Schema(
        "X W Pads? B?",
        with_rank_of(0),
        {**_window_without("pads"), "group": 1, "output_padding": Kind.INTS},
    ),
    "CropAndResize": Schema(
        "X rois batch_indices crop_size",
        _crop_types,
        {"extrapolation_value": 0.0, "mode": "bilinear"},
    ),
    "GridSample": Schema(
        "X Grid", _grid_types, {"align_corners": 0, "mode": "bilinear", "padding_mode": "zeros"}
    ),
    "GroupNorm": Schema("X gamma beta", like_input, _GROUPS, required=("activation", "groups")),
    "MaxpoolWithMask": Schema(
        "X M", with_rank_of(0), {**_window_without("dilations"), "storage_order": 0}
    ),
    "NhwcConv": Schema("X W B?", _channels_last_convolution_types, {**WINDOW, "group": 1}),
    "NhwcMaxPool": Schema(
        "x", with_rank_of(0), {**WINDOW, "ceil_mode": 0}, required=("kernel_shape",)
    ),
    "SkipGroupNorm": Schema(
        "X gamma beta skip bias?", _skip_norm_types, _GROUPS, required=("activation", "groups")
    ),
}
