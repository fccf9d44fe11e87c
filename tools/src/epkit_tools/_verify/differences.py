"""How far a value is from the trusted one, and how far it may be."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_tools._outputs import type_of
from epkit_tools._verify.rounding import is_unclipped, steps_of
from epkit_tools.conformance._comparison import TOLERANCES, is_inexact

# Ties that go the other way move at most a quarter of the codes, and truncating moves half.
_MOVED_SHARE = 1 / 3
_MOVED_BY_CHANCE = 8


@dataclass(frozen=True)
class Difference:
    """Errors are infinite if the values cannot even be compared.

    Attributes:
        steps: The error in quantization steps, where those apply.
        within_rounding: It is no more than rounding another way explains.
    """

    value: str
    relative_error: float
    largest_error: float
    tolerance: float
    note: str = ""
    steps: float | None = None
    within_rounding: bool = False

    @property
    def agrees(self) -> bool:
        return self.relative_error <= self.tolerance or self.within_rounding

    def given_noise(self, noise: float) -> Difference:
        """The verdict, if half a step of noise at each rounding causes this relative error."""
        if self.agrees or not 0 < noise < math.inf:
            return self
        steps = self.relative_error / noise / 2
        return dataclasses.replace(self, steps=steps, within_rounding=steps <= 1)


@dataclass(frozen=True)
class Limit:
    """`given` is the user's tolerance, which replaces every other.

    Attributes:
        precisions: The precisions and element types of the arithmetic behind a value.
    """

    given: float | None
    precisions: Collection[str] = ()

    def of(self, array: Array) -> float:
        if self.given is not None:
            return self.given
        if not (is_inexact(array) or ("int" in array.dtype.name and array.itemsize <= 2)):
            return 0
        rows = {"model", array.dtype.name, *self.precisions}
        return max(tolerance.relative for row, tolerance in TOLERANCES.items() if row in rows)


def difference(
    name: str, actual: Any, expected: Any, limit: Limit, *, is_code: bool = False
) -> Difference:
    if (layout := _layout(actual)) != (expected_layout := _layout(expected)):
        note = f"expected {type_of(expected)}, got {type_of(actual)}"
        if layout[0] == expected_layout[0]:
            note = "its items differ in type, shape or keys"
        return Difference(name, math.inf, math.inf, 0, note)
    pairs = list(zip(_arrays(actual), _arrays(expected), strict=True))
    errors = [_errors(*pair, centered=is_code) for pair in pairs]
    relative, largest = map(max, zip((0.0, 0.0), *errors, strict=True))
    tolerance = max((limit.of(array) for _, array in pairs), default=limit.given or 0)
    if largest == math.inf:
        return Difference(name, relative, largest, tolerance, "NaNs, infinities or strings differ")
    found = Difference(name, relative, largest, tolerance)
    if not is_code or expected.itemsize > 2:
        return found
    if not largest:
        return dataclasses.replace(found, steps=0)
    distances = np.abs(steps_of(actual) - steps_of(expected))
    steps, moved = int(distances.max()), np.count_nonzero(distances)
    few_moved = moved <= np.count_nonzero(is_unclipped(expected)) * _MOVED_SHARE + _MOVED_BY_CHANCE
    return dataclasses.replace(
        found,
        note=f"{moved:,} of {distances.size:,} codes differ",
        steps=steps,
        within_rounding=bool(limit.given is None and steps <= 1 and few_moved),
    )


def _layout(value: Any) -> tuple[str, object]:
    if isinstance(value, list):
        return type_of(value), [_layout(item) for item in value]
    return type_of(value), set(value) if isinstance(value, dict) else None


def _arrays(value: Any) -> list[Array]:
    if isinstance(value, dict):
        return [np.array([value[key] for key in sorted(value)])]
    if isinstance(value, list):
        return [array for item in value for array in _arrays(item)]
    return [] if value is None else [value]


def _errors(actual: Array, expected: Array, *, centered: bool) -> tuple[float, float]:
    """The relative L2 error, and the largest of any element. `centered` ignores a zero point."""
    if np.array_equal(actual, expected):
        return 0, 0
    if expected.dtype.kind in "OU":
        return math.inf, math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    is_exact = not is_inexact(expected)
    actual, expected = actual.astype(wide).ravel(), expected.astype(wide).ravel()
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return math.inf, math.inf
    actual, expected = actual[finite], expected[finite]
    errors = np.abs(actual - expected)
    if not errors.any():  # Integers above 2**53 can differ by less than a double holds.
        return (2**-53, 1) if is_exact else (0, 0)
    size = np.linalg.norm(expected - expected.mean() if centered else expected)
    return float(np.linalg.norm(errors) / (size or 1)), float(errors.max())
