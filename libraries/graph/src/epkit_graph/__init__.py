"""Loading, checking and inferring ONNX models. Its submodules are internal to epkit."""
