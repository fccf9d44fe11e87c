"""What a user can do about those of onnxruntime's CPU operators that no provider of ours runs."""

from __future__ import annotations

from collections.abc import Mapping

THROUGH_ONNXRUNTIME = (
    "list the provider 'ort' (`pip install \"epkit[ort]\"`), which hands it to onnxruntime"
)

_WITHOUT_SEARCH = (
    "export the model without its search, as `optimum-cli export onnx` does, and choose the tokens "
    f"in your own loop, or {THROUGH_ONNXRUNTIME}"
)

REMEDIES: Mapping[str, str] = {
    "com.microsoft.BeamSearch": _WITHOUT_SEARCH,
    "com.microsoft.GreedySearch": _WITHOUT_SEARCH,
    "com.microsoft.Sampling": _WITHOUT_SEARCH,
    "com.microsoft.WhisperBeamSearch": _WITHOUT_SEARCH,
}
"""By `Node.op`."""
