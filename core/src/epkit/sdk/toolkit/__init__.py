"""What providers would otherwise each write for themselves. This API is provisional."""

from epkit.sdk.toolkit._export import to_onnx

__all__ = ["to_onnx"]
