"""What most providers need, said once. This API is provisional: it may change between releases."""

from epkit.sdk.toolkit._attention import AttentionMatch
from epkit.sdk.toolkit._export import to_onnx
from epkit.sdk.toolkit._gates import GeluMatch, SwishMatch
from epkit.sdk.toolkit._layer_norm import LayerNormMatch
from epkit.sdk.toolkit._matching import Match
from epkit.sdk.toolkit._operands import operand, operands, scalar
from epkit.sdk.toolkit._patterns import find_patterns
from epkit.sdk.toolkit._quantized import Quantized, QuantizedGroup, find_quantized_groups
from epkit.sdk.toolkit._shape_arithmetic import compute_shape_arithmetic, is_shape_arithmetic
from epkit.sdk.toolkit._shapes import (
    broadcast_shape,
    normalized_axes,
    range_length,
    reshaped,
    sliced,
)
from epkit.sdk.toolkit._windows import (
    Window,
    contested_pooling,
    sliding_windows,
    transposed_windows,
)

__all__ = [
    "AttentionMatch",
    "GeluMatch",
    "LayerNormMatch",
    "Match",
    "Quantized",
    "QuantizedGroup",
    "SwishMatch",
    "Window",
    "broadcast_shape",
    "compute_shape_arithmetic",
    "contested_pooling",
    "find_patterns",
    "find_quantized_groups",
    "is_shape_arithmetic",
    "normalized_axes",
    "operand",
    "operands",
    "range_length",
    "reshaped",
    "scalar",
    "sliced",
    "sliding_windows",
    "to_onnx",
    "transposed_windows",
]
