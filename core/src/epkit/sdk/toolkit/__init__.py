"""What most providers need, said once.

Each part is imported at its first use, so a provider's start pays only for what it takes.
"""

from typing import TYPE_CHECKING

from epkit._lifetime import when_collected
from epkit._on_demand import on_demand
from epkit._writing import whole_file

__all__ = [
    "AttentionMatch",
    "GeluMatch",
    "LayerNormMatch",
    "Match",
    "OperatorTable",
    "Quantized",
    "QuantizedGroup",
    "ResizedAxis",
    "SwishMatch",
    "Window",
    "broadcast_shape",
    "channels_first",
    "channels_last",
    "compute_shape_arithmetic",
    "contested_pooling",
    "counts_overhang",
    "find_patterns",
    "find_quantized_groups",
    "inverse_order",
    "is_shape_arithmetic",
    "normalized_axes",
    "operand",
    "operands",
    "pad_margins",
    "permuted",
    "pooling_windows",
    "range_length",
    "reduced_axes",
    "reshaped",
    "resized_axes",
    "scalar",
    "sliced",
    "sliding_windows",
    "to_onnx",
    "transposed_windows",
    "unknown_resizing",
    "when_collected",
    "whole_file",
    "widen_halves",
]

_PARTS = {
    "_attention": ("AttentionMatch",),
    "_export": ("to_onnx",),
    "_gates": ("GeluMatch", "SwishMatch"),
    "_halves": ("widen_halves",),
    "_layer_norm": ("LayerNormMatch",),
    "_layout": ("channels_first", "channels_last", "inverse_order", "permuted"),
    "_matching": ("Match",),
    "_operands": ("operand", "operands", "scalar"),
    "_patterns": ("find_patterns",),
    "_quantized": ("Quantized", "QuantizedGroup", "find_quantized_groups"),
    "_resizing": ("ResizedAxis", "resized_axes", "unknown_resizing"),
    "_shape_arithmetic": ("compute_shape_arithmetic", "is_shape_arithmetic"),
    "_shapes": (
        "broadcast_shape",
        "normalized_axes",
        "pad_margins",
        "range_length",
        "reduced_axes",
        "reshaped",
        "sliced",
    ),
    "_table": ("OperatorTable",),
    "_windows": (
        "Window",
        "contested_pooling",
        "counts_overhang",
        "pooling_windows",
        "sliding_windows",
        "transposed_windows",
    ),
}

if TYPE_CHECKING:
    from epkit.sdk.toolkit._attention import AttentionMatch
    from epkit.sdk.toolkit._export import to_onnx
    from epkit.sdk.toolkit._gates import GeluMatch, SwishMatch
    from epkit.sdk.toolkit._halves import widen_halves
    from epkit.sdk.toolkit._layer_norm import LayerNormMatch
    from epkit.sdk.toolkit._layout import channels_first, channels_last, inverse_order, permuted
    from epkit.sdk.toolkit._matching import Match
    from epkit.sdk.toolkit._operands import operand, operands, scalar
    from epkit.sdk.toolkit._patterns import find_patterns
    from epkit.sdk.toolkit._quantized import Quantized, QuantizedGroup, find_quantized_groups
    from epkit.sdk.toolkit._resizing import ResizedAxis, resized_axes, unknown_resizing
    from epkit.sdk.toolkit._shape_arithmetic import compute_shape_arithmetic, is_shape_arithmetic
    from epkit.sdk.toolkit._shapes import (
        broadcast_shape,
        normalized_axes,
        pad_margins,
        range_length,
        reduced_axes,
        reshaped,
        sliced,
    )
    from epkit.sdk.toolkit._table import OperatorTable
    from epkit.sdk.toolkit._windows import (
        Window,
        contested_pooling,
        counts_overhang,
        pooling_windows,
        sliding_windows,
        transposed_windows,
    )
else:
    __getattr__, __dir__ = on_demand(globals(), _PARTS)
