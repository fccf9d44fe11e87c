from epkit_onnxruntime import _real

raise _real.not_installed(__name__)
