"""The range of the floats that HTP computes in. Neither kind has NaN or infinity."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from epkit.sdk import Array, DataType


@dataclass(frozen=True, kw_only=True)
class Floats:
    """One kind of floats.

    Attributes:
        largest: Masks are saturated to this.
        smallest: Below this, a number is off by more than half a percent, or becomes 0.
        smallest_divisor: HTP multiplies by a reciprocal, which must be in range too.
        exponents: Outside these HTP's Exp gives garbage, where it should saturate.
    """

    dtype: DataType
    largest: float
    smallest: float
    smallest_divisor: float
    exponents: tuple[float, float]

    def holds(self, array: Array) -> bool:
        """Whether nothing is NaN or too large."""
        extremes = (array.min(), array.max()) if array.size else ()
        return all(abs(float(each)) <= self.largest for each in extremes)

    def saturated(self, array: Array) -> Array | None:
        """The array within range, if all that lies beyond is one number, as good as infinite."""
        if len({abs(number) for number in self.excess(array)} - {math.inf}) > 1:
            return None
        sizes = np.abs(array, dtype=np.float32)
        if not np.all((sizes <= self.largest) | (sizes >= _AS_GOOD_AS_INFINITE)):
            return None
        return np.asarray(np.clip(array, -self.largest, self.largest, dtype=np.float32))

    def excess(self, array: Array) -> set[float]:
        """The numbers that lie beyond the range."""
        return set(np.unique(array[np.abs(array, dtype=np.float32) > self.largest]).tolist())

    def __str__(self) -> str:
        return f"HTP's {self.dtype.name.lower()}"


# Models write "minus infinity" as anything from here on. float32 rounds ordinary numbers away
# when they are added to it, much as float16 does at its end.
_AS_GOOD_AS_INFINITE = 1e9

FLOAT16 = Floats(
    dtype=DataType.FLOAT16,
    largest=65504.0,
    smallest=6e-6,
    smallest_divisor=2e-5,
    exponents=(-20.0, 11.79),
)
# Squares must stay within bfloat16's own range, beyond which HTP gives garbage.
BFLOAT16 = Floats(
    dtype=DataType.BFLOAT16,
    largest=1e18,
    smallest=1e-30,
    smallest_divisor=1e-30,
    exponents=(-80.0, 80.0),
)
