"""How each ONNX operator becomes QNN operations."""
