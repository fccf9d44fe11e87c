"""Timing the CUDA provider beside torch and onnxruntime-gpu, on models that need no download."""
