"""The classes and functions that users call, shaped like onnxruntime's."""
