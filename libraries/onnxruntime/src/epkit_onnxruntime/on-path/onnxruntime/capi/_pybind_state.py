from epkit_onnxruntime import _real
from onnxruntime.capi.onnxruntime_pybind11_state import *  # noqa: F403


def __getattr__(name: str) -> object:
    if name.startswith("quantize_"):  # These pack a quantizer's weights, and run no model.
        return getattr(_real.extension(), name)
    raise AttributeError(f"{__name__}.{name} is not offered by epkit, which stands in for it here")
