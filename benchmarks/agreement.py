"""How far one runtime's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from benchmarks.catalog import MODELS, Model
from benchmarks.feeds import Feeds
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session

TOLERANCE = 1e-4


def expected_outputs(model: Model, feeds: Feeds) -> tuple[list[Any], float]:
    """onnxruntime's outputs, and the relative error that another runtime may have against them.

    A quantized activation that rounds the other way moves by a whole step, and later layers spread
    that: onnxruntime differs from itself by 0.14 on int8 MiniLM when its optimizer is turned off.
    So there the limit is the distance that quantizing has put between the model and its original.
    """
    expected = onnxruntime_session(prepare(model)).run(None, feeds)
    if model.quantized_from is None:
        return expected, TOLERANCE
    original, _ = expected_outputs(MODELS[model.quantized_from], feeds)
    return expected, relative_error(expected, original)


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """The largest relative L2 error of any output; infinite for another shape or a NaN."""
    if len(actual) != len(expected):
        return math.inf
    return max(map(_error_of, actual, expected))


def _error_of(actual: Any, expected: Any) -> float:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return math.inf
    wide = expected.astype(np.float64).ravel()
    distance = np.linalg.norm(actual.astype(np.float64).ravel() - wide)
    error = float(distance / max(float(np.linalg.norm(wide)), 1e-30))
    return math.inf if math.isnan(error) else error
