"""What a user can do about those of onnxruntime's CPU operators that no provider of ours runs."""

from __future__ import annotations

from collections.abc import Mapping

_WITHOUT_SEARCH = (
    "export the model without its search, as `optimum-cli export onnx` does, and choose the tokens "
    "in your own loop"
)

REMEDIES: Mapping[str, str] = {
    "com.microsoft.BeamSearch": _WITHOUT_SEARCH,
    "com.microsoft.GreedySearch": _WITHOUT_SEARCH,
    "com.microsoft.Sampling": _WITHOUT_SEARCH,
    "com.microsoft.WhisperBeamSearch": _WITHOUT_SEARCH,
}
"""By `Node.op`."""
