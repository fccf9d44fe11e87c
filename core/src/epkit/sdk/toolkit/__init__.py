"""What most providers need, said once. This API is provisional: it may change between releases."""

from epkit.sdk.toolkit._attention import AttentionMatch
from epkit.sdk.toolkit._export import to_onnx
from epkit.sdk.toolkit._gates import GeluMatch, SwishMatch
from epkit.sdk.toolkit._layer_norm import LayerNormMatch
from epkit.sdk.toolkit._matching import Match
from epkit.sdk.toolkit._operands import operand, operands, scalar
from epkit.sdk.toolkit._patterns import find_patterns
from epkit.sdk.toolkit._quantized import Quantized, QuantizedGroup, find_quantized_groups

__all__ = [
    "AttentionMatch",
    "GeluMatch",
    "LayerNormMatch",
    "Match",
    "Quantized",
    "QuantizedGroup",
    "SwishMatch",
    "find_patterns",
    "find_quantized_groups",
    "operand",
    "operands",
    "scalar",
    "to_onnx",
]
