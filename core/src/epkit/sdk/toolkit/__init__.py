"""What most providers need, said once. This API is provisional: it may change between releases."""

from epkit._graph.export import to_onnx
from epkit.sdk.toolkit._operands import operand, operands, scalar

__all__ = ["operand", "operands", "scalar", "to_onnx"]
