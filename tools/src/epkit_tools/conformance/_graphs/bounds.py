"""What is known of a tensor: an interval for each element."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from epkit.sdk import Array

# Whole numbers up to this one, and their sums, are exact at every precision.
_MAX_WHOLE = 128


@dataclass(frozen=True, eq=False)
class Bounds:
    """The least and the greatest right value of each element, in float64 whatever its type.

    Both are NaN where the element must be NaN. An element whose bounds are minus and plus infinity
    is *open*: any value is accepted there, NaN included.
    """

    low: Array
    high: Array

    @staticmethod
    def exactly(values: Any) -> Bounds:
        array = np.asarray(values, np.float64)
        return Bounds(array, array)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.low.shape)

    @property
    def is_exact(self) -> bool:
        return self.low is self.high

    @cached_property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.high - self.low).all())

    @cached_property
    def is_small_and_whole(self) -> bool:
        return self.is_exact and bool(
            (self.low == np.rint(self.low).clip(-_MAX_WHOLE, _MAX_WHOLE)).all()
        )

    @property
    def nan(self) -> Array:
        return np.asarray(np.isnan(self.low))

    @property
    def open(self) -> Array:
        return np.asarray((self.low == -np.inf) & (self.high == np.inf))

    @property
    def middle(self) -> Array:
        return self.low if self.is_exact else (self.low + self.high) / 2

    @cached_property
    def magnitude(self) -> Array:
        """The larger absolute value of each element's two bounds, ignoring those not finite."""
        ends = self if self.is_finite else self.map(_finite_or_zero)
        return np.asarray(np.maximum(np.abs(ends.low), np.abs(ends.high)))

    def map(self, function: Callable[[Array], Any]) -> Bounds:
        """Apply a function that only moves elements, or that is non-decreasing."""
        if self.is_exact:
            return Bounds.exactly(function(self.low))
        return Bounds(np.asarray(function(self.low)), np.asarray(function(self.high)))

    def negated(self) -> Bounds:
        return Bounds.exactly(-self.low) if self.is_exact else Bounds(-self.high, -self.low)

    def absolute(self) -> Bounds:
        nearest = np.maximum(np.maximum(self.low, -self.high), 0)
        return Bounds(nearest, np.maximum(-self.low, self.high)).inheriting(self)

    def hull(self, other: Bounds) -> Bounds:
        """The smallest bounds that contain both."""
        both = Bounds(np.minimum(self.low, other.low), np.maximum(self.high, other.high))
        return both.opened(self.nan != other.nan)

    def stored_as(self, dtype: np.dtype[Any]) -> Bounds:
        return self.map(lambda end: end.astype(dtype).astype(np.float64))

    def opened(self, where: Array) -> Bounds:
        return self._replaced(where, -np.inf, np.inf)

    def with_nan(self, where: Array) -> Bounds:
        return self._replaced(where, np.nan, np.nan)

    def inheriting(self, *operands: Bounds) -> Bounds:
        """Propagate the NaN and open elements of `operands`, as an elementwise operator does.

        A NaN that arises here, as from `0 * inf`, is left open: a fused kernel may take the limit.
        """
        if all(operand.is_finite for operand in operands) and self.is_finite:
            return self
        result = self.opened(np.isnan(self.low) | np.isnan(self.high))
        for operand in operands:
            result = result.opened(operand.open)
        for operand in operands:
            result = result.with_nan(operand.nan)
        return result

    def holds(self, values: Array) -> Array:
        """Which of `values` are right."""
        inside = (self.low <= values) & (values <= self.high)
        return np.asarray(inside | (np.isnan(values) & (self.nan | self.open)))

    def _replaced(self, where: Array, low: float, high: float) -> Bounds:
        if not where.any():
            return self
        return Bounds(np.where(where, low, self.low), np.where(where, high, self.high))


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)
