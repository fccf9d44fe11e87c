"""Ways to make a tensor of ordinary values hard to compute on."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.chance import Chance
from epkit_tools.conformance._graphs.graph import HALF

Extreme: TypeAlias = Callable[[Chance, Array], Array]


def _sprinkled(chance: Chance, x: Array, value: float) -> Array:
    """Put `value` in only a few places, so that most results do not depend on it."""
    x.flat[chance.values.integers(x.size, size=chance.between(1, 2))] = value
    return x


def _outliers(chance: Chance, x: Array) -> Array:
    sizes = (300, 6e4) if x.dtype == HALF else (300, 1e4, 1e9, 1e18, 1e30)
    return _sprinkled(chance, x, chance.choose(*sizes) * chance.choose(-1, 1))


def _no_data(chance: Chance, x: Array) -> Array:
    return _sprinkled(chance, x, float(np.finfo(x.dtype).min))


def _infinities(chance: Chance, x: Array) -> Array:
    return _sprinkled(chance, x, chance.choose(-np.inf, np.inf))


def _nans(chance: Chance, x: Array) -> Array:
    if chance.happens(0.3) and x.ndim > 1:
        x[..., : max(1, x.shape[-2] // 2), :] = np.nan
    return _sprinkled(chance, x, np.nan)


def _huge(chance: Chance, x: Array) -> Array:
    """Values from the size at which exp() overflows up to that at which squares do."""
    factors = (12, 300, 3000) if x.dtype == HALF else (12, 300, 1e6, 1e20)
    return np.asarray(x * chance.choose(*factors))


def _tiny(chance: Chance, x: Array) -> Array:
    """Values from the size at which an epsilon matters down to that at which squares underflow."""
    factors = (3e-3, 1e-4) if x.dtype == HALF else (3e-3, 3e-3, 1e-6, 1e-25)
    return np.asarray(x * chance.choose(*factors))


def _far_from_zero(chance: Chance, x: Array) -> Array:
    return x + chance.choose(-100, 30, 1000)


def _flat(chance: Chance, x: Array) -> Array:
    x[(0,) * chance.between(0, max(0, x.ndim - 1))] = chance.choose(0, 0, 1, -3)
    return x


EXTREMES: tuple[Extreme, ...] = (
    _outliers,
    _no_data,
    _infinities,
    _nans,
    _huge,
    _tiny,
    _tiny,
    _far_from_zero,
    _flat,
)
