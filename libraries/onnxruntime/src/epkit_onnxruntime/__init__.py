"""The bridges between epkit and onnxruntime. `epkit.compat.install` turns on the stand-in."""
