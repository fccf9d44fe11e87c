"""The operators of onnxruntime's domain, com.microsoft."""
