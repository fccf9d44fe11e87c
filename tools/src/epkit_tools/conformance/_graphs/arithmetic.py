"""Interval arithmetic that leaves room for each operation's rounding, overflow and underflow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds

# An addend this much smaller than the other does not change the sum, in any float type.
_ABSORBED = 2.0**-60
# A fused kernel may scale the terms of a product before it sums them.
_HEADROOM = 16


@dataclass(frozen=True)
class Arithmetic:
    """How well a provider must compute.

    Attributes:
        error: The error of one operation, relative to the size of its terms.
        smallest: A smaller magnitude may become zero.
        largest: A larger magnitude may become infinite, or be kept in a wider type.
        has_infinities: If false, any result is accepted where the right one is not finite.
        keeps_nan: Whether a maximum, a minimum or a clipping of NaN must be NaN.
        steps: How far a quantized integer may be from the nearest.
    """

    error: float
    smallest: float
    largest: float
    has_infinities: bool = True
    keeps_nan: bool = False
    steps: int = 0

    def rounded(self, exact: Bounds, size: Array | float | None = None) -> Bounds:
        """Widen by the error of one operation whose terms have `size`, by default the result's."""
        margin = self.error * (exact.magnitude if size is None else size) + self.smallest
        low, high = exact.low - margin, exact.high + margin
        if exact.is_finite and exact.magnitude.max() < self.largest / 2:
            return Bounds(low, high)
        low = np.where(exact.low < -self.largest, -np.inf, np.maximum(low, -self.largest))
        high = np.where(exact.high > self.largest, np.inf, np.minimum(high, self.largest))
        result = Bounds(low, high)
        return result if self.has_infinities else result.opened(~np.isfinite(high - low))

    def add(self, a: Bounds, b: Bounds) -> Bounds:
        if a.is_small_and_whole and b.is_small_and_whole:
            return Bounds.exactly(a.low + b.low)
        exact = Bounds(a.low + b.low, a.high + b.high).inheriting(a, b)
        size = a.magnitude + b.magnitude
        absorbed = np.minimum(a.magnitude, b.magnitude) < size * _ABSORBED
        return self.rounded(exact, np.where(absorbed, 0, size))

    def subtract(self, a: Bounds, b: Bounds) -> Bounds:
        return self.add(a, b.negated())

    def multiply(self, a: Bounds, b: Bounds) -> Bounds:
        if a is b:
            return self.power(a, 2)
        exact = _corners(np.multiply, a, b)
        if not (a.is_finite and b.is_finite):
            exact = exact.opened((_has_zero(a) & _has_inf(b)) | (_has_inf(a) & _has_zero(b)))
        exact = exact.inheriting(a, b)
        return exact if _selects(a, b) or _selects(b, a) else self.rounded(exact)

    def scale(self, x: Bounds, factor: float) -> Bounds:
        return self.multiply(x, Bounds.exactly(factor))

    def divide(self, a: Bounds, b: Bounds) -> Bounds:
        """A kernel may multiply by the reciprocal instead, which can overflow or vanish."""
        near_zero = (b.low < self.smallest) & (b.high > -self.smallest)
        inverse = Bounds(1 / b.high, 1 / b.low).opened(near_zero).inheriting(b)
        return self.multiply(a, self.rounded(inverse, 0))

    def power(self, x: Bounds, exponent: int) -> Bounds:
        base = x if exponent % 2 else x.absolute()
        return self.rounded(base.map(lambda end: end**exponent).inheriting(x))

    def sqrt(self, x: Bounds) -> Bounds:
        return self.rounded(x.map(np.sqrt).inheriting(x))

    def saturating(self, function: Callable[[Array], Array], x: Bounds) -> Bounds:
        """Apply an increasing function with values and errors of size 1, such as tanh."""
        return self.rounded(x.map(function).inheriting(x), 1)

    def maximum(self, a: Bounds, b: Bounds) -> Bounds:
        result = Bounds(np.maximum(a.low, b.low), np.maximum(a.high, b.high)).inheriting(a, b)
        return self.compared(result)

    def minimum(self, a: Bounds, b: Bounds) -> Bounds:
        return self.maximum(a.negated(), b.negated()).negated()

    def compared(self, result: Bounds) -> Bounds:
        """Accept anything for NaN unless `keeps_nan`: ONNX leaves its comparison undefined."""
        return result if self.keeps_nan else result.opened(result.nan)

    def sum(self, x: Bounds, axes: tuple[int, ...]) -> Bounds:
        """Allows any order of summation, so a partial sum may overflow where the total does not."""

        def total(terms: Array) -> Array:
            return np.asarray(terms.sum(axes, keepdims=True))

        exact, size = x.map(total), total(x.magnitude)
        if not x.is_finite or size.max() > self.largest:
            low = np.where(total(np.minimum(x.low, 0)) < -self.largest, -np.inf, exact.low)
            high = np.where(total(np.maximum(x.high, 0)) > self.largest, np.inf, exact.high)
            exact = Bounds(low, high).inheriting().with_nan(total(x.nan) > 0)
        return self.rounded(exact, size * error_growth(x.low.size // size.size))

    def mean(self, x: Bounds, axes: tuple[int, ...]) -> Bounds:
        return self.scale(self.sum(x, axes), 1 / math.prod(x.shape[axis] for axis in axes))

    def product(
        self,
        contract: Callable[[Array, Array], Array],
        a: Bounds,
        b: Bounds,
        depth: int,
        least_size: Array | float = 0,
    ) -> Bounds:
        """Apply a function, such as `np.matmul`, that sums `depth` products for each result.

        In judging the rounding, every element of `a` counts as at least `least_size`.
        """
        finite_a, finite_b = _finite_part(a), _finite_part(b)
        middle = contract(finite_a.middle, finite_b.middle)
        rounding = self.error * error_growth(depth) * np.maximum(finite_a.magnitude, least_size)
        radius = contract(_radius(finite_a) + rounding, finite_b.magnitude)
        if not b.is_exact:
            radius = radius + contract(finite_a.magnitude, _radius(finite_b))
        radius = radius + depth * self.smallest
        result = Bounds(middle - radius, middle + radius)

        limit = self.largest / _HEADROOM
        overflows = np.asarray(False)
        if finite_a.magnitude.max() * finite_b.magnitude.max() * depth > limit:
            overflows = contract(finite_a.magnitude, finite_b.magnitude) > limit
        if not (a.is_finite and b.is_finite):
            signs = contract(_signs(a), _signs(b))
            decided = np.isfinite(signs)
            result = Bounds(*(np.where(decided, end, signs) for end in (result.low, result.high)))
            nan = np.isnan(contract(np.where(a.nan, np.nan, 0), np.where(b.nan, np.nan, 0)))
            return self.rounded(result.inheriting().opened(overflows).with_nan(nan), 0)
        return result.opened(overflows)


def error_growth(terms: int) -> float:
    """A sum's error, in units of one operation's. The errors of its additions mostly cancel."""
    return 1 + math.sqrt(terms) / 4


def _corners(function: Callable[[Array, Array], Array], a: Bounds, b: Bounds) -> Bounds:
    ends_of_a, ends_of_b = ((x.low,) if x.is_exact else (x.low, x.high) for x in (a, b))
    values = [np.asarray(function(left, right)) for left in ends_of_a for right in ends_of_b]
    return Bounds(functools.reduce(np.minimum, values), functools.reduce(np.maximum, values))


def _has_zero(x: Bounds) -> Array:
    return np.asarray((x.low <= 0) & (x.high >= 0))


def _has_inf(x: Bounds) -> Array:
    return np.asarray(np.isinf(x.low) | np.isinf(x.high))


def _selects(mask: Bounds, x: Bounds) -> bool:
    """Whether their product is exact, because `mask` is all zeros and ones."""
    return x.is_exact and mask.is_small_and_whole and mask.magnitude.max() <= 1


def _finite_part(x: Bounds) -> Bounds:
    if x.is_finite:
        return x
    finite = np.isfinite(x.high - x.low)
    return x.map(lambda end: np.where(finite, end, 0))


def _radius(x: Bounds) -> Array:
    return np.asarray((x.high - x.low) / 2)


def _signs(x: Bounds) -> Array:
    """Signs and infinities, whose sum of products shows where the real one is infinite.

    That sum is an infinity where the real one is certain to be, and NaN where this is unsure.
    """
    sign = np.where(_has_zero(x), 0, np.sign(x.low))
    return np.where(np.isfinite(x.high - x.low), sign, np.where(x.low == x.high, x.low, np.nan))
