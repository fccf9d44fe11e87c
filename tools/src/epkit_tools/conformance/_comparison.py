"""Whether a result is right, and the one table of tolerances that decides it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

import numpy as np

from epkit.sdk import Array, Precision
from epkit_tools._outputs import type_of


@dataclass(frozen=True)
class Tolerance:
    """A float may be off by `absolute + relative * |expected|`, a quantized integer by `steps`."""

    absolute: float
    relative: float
    steps: int = 0

    def _at_least(self, other: Tolerance) -> Tolerance:
        return Tolerance(
            max(self.absolute, other.absolute),
            max(self.relative, other.relative),
            max(self.steps, other.steps),
        )


TOLERANCES: Mapping[Precision, Tolerance] = MappingProxyType(
    {
        "model": Tolerance(1e-4, 1e-4),
        "tf32": Tolerance(0.01, 0.01),
        "float16": Tolerance(0.01, 0.01, steps=1),
        "bfloat16": Tolerance(0.05, 0.05, steps=1),
        "int16": Tolerance(0.01, 0.01, steps=1),
        "int8": Tolerance(0.05, 0.05, steps=1),
    }
)
"""By the precision that a provider declares. At `"model"`, onnx's node cases use their own."""

_TWO_BFLOAT16_STEPS = Tolerance(0, 2**-6)


def widened(tolerance: Tolerance, precisions: Iterable[Precision]) -> Tolerance:
    """`tolerance`, with room for each reduced precision among `precisions`."""
    for precision in set(precisions) - {"model"}:
        tolerance = tolerance._at_least(TOLERANCES[precision])
    return tolerance


def mismatch(actual: Any, expected: Any, tolerance: Tolerance) -> str | None:
    """How `actual` differs from `expected`, or `None` if it is right.

    Types and shapes must be equal. NaNs and infinities must be in the same places.
    """
    if type_of(actual) != type_of(expected):
        return f"expected {type_of(expected)}, got {type_of(actual)}"
    if isinstance(expected, np.ndarray):
        return _array_mismatch(actual, expected, tolerance)
    if isinstance(expected, dict):
        if actual.keys() != expected.keys():
            return f"expected the keys {list(expected)}, got {list(actual)}"
        pairs = [(key, np.asarray(actual[key]), np.asarray(expected[key])) for key in expected]
    else:
        pairs = [(index, actual[index], item) for index, item in enumerate(expected or ())]
    for key, actual_item, expected_item in pairs:
        if found := mismatch(actual_item, expected_item, tolerance):
            return f"item {key!r}: {found}"
    return None


def is_inexact(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def _array_mismatch(actual: Array, expected: Array, tolerance: Tolerance) -> str | None:
    errors = None
    if is_inexact(expected):
        if expected.dtype.name == "bfloat16":
            tolerance = tolerance._at_least(_TWO_BFLOAT16_STEPS)
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            actual, expected = actual.astype(wide), expected.astype(wide)
            right = np.isclose(actual, expected, tolerance.relative, tolerance.absolute, True)
            errors = np.abs(actual - expected)
    elif tolerance.steps and "int" in expected.dtype.name and expected.itemsize <= 2:
        errors = np.abs(actual.astype(np.int32) - expected.astype(np.int32))
        right = errors <= tolerance.steps
    else:
        right = actual == expected
    wrong = np.flatnonzero(~np.asarray(right, bool))
    if not wrong.size:
        return None
    worst = int(wrong[0 if errors is None else np.argmax(np.ravel(errors)[wrong])])
    position = [int(index) for index in np.unravel_index(worst, expected.shape)]
    return (
        f"{wrong.size} of {expected.size} values are wrong; at {position} "
        f"expected {_show(expected.item(worst))}, got {_show(actual.item(worst))}"
    )


def _show(value: object) -> str:
    return f"{value:.8g}" if isinstance(value, float | complex) else repr(value)
