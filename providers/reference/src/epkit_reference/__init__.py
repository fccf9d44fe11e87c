"""The slow last resort among epkit's providers, built on onnx.reference."""
