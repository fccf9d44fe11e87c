"""How far one runtime's outputs are from another's."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.catalog import MODELS, Model
from benchmarks.feeds import Feeds
from benchmarks.lockstep import Checkpoint, run_in_lockstep
from benchmarks.prepare import prepare
from benchmarks.runtimes import onnxruntime_session

TOLERANCE = 1e-4
# onnxruntime rounds some values that it only moves, and skips some of the model's Casts.
FLOAT16_TOLERANCE = 5e-3
# Where terms cancel, the error of a float sum can exceed `TOLERANCE` of the sum, and tip a code.
_STRAY_SHARE = 1e-4


class Disagreement(Exception):
    """epkit and onnxruntime differ within a model, by more than rounding explains."""


def tolerance_of(model: Model) -> float:
    return FLOAT16_TOLERANCE if model.precision == "float16" else TOLERANCE


def expected_outputs(model: Model, feeds: Feeds, threads: int = 0) -> list[Any]:
    """What epkit must give, to within the model's tolerance."""
    if model.quantized_from is None:
        return list(onnxruntime_session(prepare(model)).run(None, feeds))
    return expected_of_quantized(prepare(model), feeds, threads)


def expected_of_quantized(
    path: Path, feeds: Feeds, threads: int = 0, provider: str = "cpu"
) -> list[Any]:
    """onnxruntime's outputs when it settles each tie as epkit does. May raise `Disagreement`."""
    outputs, checkpoints = run_in_lockstep(path, feeds, TOLERANCE, threads, provider)
    for checkpoint in checkpoints:
        if fault := _fault_of(checkpoint):
            raise Disagreement(f"{checkpoint.name!r} {fault}")
    return outputs


def expected_of_peers(model: Model, feeds: Feeds) -> tuple[list[Any], float]:
    """onnxruntime's exact outputs, and the relative error that a peer may have against them.

    With quantized activations that is the distance from the float original. It shows only that a
    peer computes the same model: peers are timed as they come, with products that may saturate.
    """
    expected = onnxruntime_session(prepare(model)).run(None, feeds)
    if model.quantized_from is None:
        return expected, tolerance_of(model)
    return expected, relative_error(expected, expected_outputs(MODELS[model.quantized_from], feeds))


def expected_by_runtime(
    model: Model, feeds: Feeds, runtimes: Iterable[str], threads: int
) -> dict[str, tuple[list[Any], float]]:
    """What each runtime must give, and the relative error that it may have."""
    checks = dict.fromkeys(runtimes, expected_of_peers(model, feeds))
    if "epkit" in checks and model.quantized_from:
        checks["epkit"] = expected_outputs(model, feeds, threads), TOLERANCE
    return checks


def _fault_of(checkpoint: Checkpoint) -> str | None:
    _, actual, expected = checkpoint
    if actual.dtype.kind == "f":
        error = _error_of(actual, expected[0])
        return f"has a relative error of {error:.2g}" if error > TOLERANCE else None
    if (actual.shape, actual.dtype) != (expected[0].shape, expected[0].dtype):
        return f"is {actual.dtype}{list(actual.shape)}, unlike onnxruntime's"
    nearest = np.clip(actual, np.minimum(*expected), np.maximum(*expected))
    steps = np.abs(actual.astype(np.int32) - nearest)
    count, most = np.count_nonzero(steps), steps.max(initial=0)
    if most > 1 or count > 1 + _STRAY_SHARE * steps.size:
        return f"has {count} of {steps.size} codes wrong, by up to {most}"
    return None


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
