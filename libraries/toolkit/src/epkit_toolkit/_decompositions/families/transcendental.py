"""Functions built from Exp, Log, Sqrt and Sin, in forms that neither cancel nor overflow early."""

from __future__ import annotations

import math

from epkit_toolkit._decompositions.builder import Builder, Tensor
from epkit_toolkit._decompositions.rules import rewrites

_HUGE = 1e9
"""From here on, adding 1 to a square changes nothing, even in double precision."""


@rewrites("Log1p")
def _log1p(g: Builder, x: Tensor) -> Tensor:
    """The quotient corrects for the digits of `x` that the sum lost."""
    total = x + 1
    kept, log = total - 1, total.op("Log")
    return kept.equals(0).where(x, kept.equals(x).where(log, log * (x / kept)))


@rewrites("Expm1")
def _expm1(g: Builder, x: Tensor) -> Tensor:
    """The quotient corrects for the rounding of a power that is near 1."""
    power = x.op("Exp")
    rough = power - 1
    return rough.equals(0).where(x, (abs(x) < 1).where(rough * (x / power.op("Log")), rough))


@rewrites("Tanh")
def _tanh(g: Builder, x: Tensor) -> Tensor:
    excess = (x * 2).op("Expm1")
    return excess.equals(math.inf).where(1, excess / (excess + 2))


@rewrites("Sinh")
def _sinh(g: Builder, x: Tensor) -> Tensor:
    """Through half of `x`, since Exp overflows before the result does."""
    half = x / 2
    rising, falling = half.op("Expm1"), (-half).op("Expm1")
    return (rising - falling) * ((rising + falling) / 2 + 1)


@rewrites("Cosh")
def _cosh(g: Builder, x: Tensor) -> Tensor:
    root = (abs(x) / 2).op("Exp")
    return root / 2 * root + 0.5 / root / root


def _with_sign_of(x: Tensor, magnitude: Tensor) -> Tensor:
    return x.equals(0).where(x, (x < 0).where(-magnitude, magnitude))


@rewrites("Asinh")
def _asinh(g: Builder, x: Tensor) -> Tensor:
    size = abs(x)
    square = size * size
    moderate = (size + square / ((square + 1).op("Sqrt") + 1)).op("Log1p")
    return _with_sign_of(x, (size > _HUGE).where(size.op("Log") + math.log(2), moderate))


@rewrites("Acosh")
def _acosh(g: Builder, x: Tensor) -> Tensor:
    excess = x - 1
    moderate = (excess + excess.op("Sqrt") * (x + 1).op("Sqrt")).op("Log1p")
    return (x > _HUGE).where(x.op("Log") + math.log(2), moderate)


@rewrites("Atanh")
def _atanh(g: Builder, x: Tensor) -> Tensor:
    return (x.op("Log1p") - (-x).op("Log1p")) / 2


@rewrites("Cos")
def _cos(g: Builder, x: Tensor) -> Tensor:
    """Adding a right angle would round the argument. Doubling and halving it are exact."""
    half, doubled = (x / 2).op("Sin"), x * 2
    by_halving = 1 - half * half * 2
    near_zero = (abs(by_halving) < 0.5) & (abs(doubled) < math.inf)
    return near_zero.where(doubled.op("Sin") / (x.op("Sin") * 2), by_halving)


@rewrites("Tan")
def _tan(g: Builder, x: Tensor) -> Tensor:
    return x.op("Sin") / x.op("Cos")


@rewrites("Atan")
def _atan(g: Builder, x: Tensor) -> Tensor:
    """After three halvings of the angle, eight terms of the series reach double precision."""
    size = abs(x)
    is_steep = size > 1
    slope = is_steep.where(1 / size, size)
    tangent, halvings = slope, 3
    for _ in range(halvings):
        tangent = tangent / ((tangent * tangent + 1).op("Sqrt") + 1)
    square, series = tangent * tangent, g.constant(1 / 15, x.dtype)
    for power in range(13, 0, -2):
        series = 1 / power - square * series
    angle = (slope < 1 / _HUGE).where(slope, tangent * series * 2**halvings)
    return _with_sign_of(x, is_steep.where(math.pi / 2 - angle, angle))


@rewrites("Asin")
def _asin(g: Builder, x: Tensor) -> Tensor:
    return (x / ((1 - x) * (1 + x)).op("Sqrt")).op("Atan")


@rewrites("Acos")
def _acos(g: Builder, x: Tensor) -> Tensor:
    return ((1 - x).op("Sqrt") / (1 + x).op("Sqrt")).op("Atan") * 2
