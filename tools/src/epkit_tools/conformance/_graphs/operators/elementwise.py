"""Operators that map each element on its own, or elements that broadcast."""

from __future__ import annotations

import functools
import math

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.bounds import Bounds
from epkit_tools.conformance._graphs.graph import HALF
from epkit_tools.conformance._graphs.operators.registry import RULES, Call, rule

_ZERO, _ONE = Bounds.exactly(0), Bounds.exactly(1)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64).reshape(x.shape)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


RULES.update(
    Abs=lambda call, x: x.absolute(),
    Add=lambda call, a, b: call.math.add(a, b),
    Div=lambda call, a, b: call.math.divide(a, b),
    Erf=lambda call, x: call.math.saturating(_erf, x),
    Max=lambda call, a, b: call.math.maximum(a, b),
    Min=lambda call, a, b: call.math.minimum(a, b),
    Mul=lambda call, a, b: call.math.multiply(a, b),
    Neg=lambda call, x: x.negated(),
    Pow=lambda call, x, _: call.math.power(x, int(np.ravel(call.constant(1))[0])),
    Reciprocal=lambda call, x: call.math.divide(_ONE, x),
    Relu=lambda call, x: call.math.maximum(x, _ZERO),
    Sigmoid=lambda call, x: call.math.saturating(_sigmoid, x),
    Sqrt=lambda call, x: call.math.sqrt(x),
    Sub=lambda call, a, b: call.math.subtract(a, b),
    Sum=lambda call, *terms: functools.reduce(call.math.add, terms),
    Tanh=lambda call, x: call.math.saturating(np.tanh, x),
)


@rule("Clip")
def _clip(call: Call, x: Bounds, low: Bounds | None = None, high: Bounds | None = None) -> Bounds:
    """An absent bound is the end of the type's range, though many kernels take it as infinite."""
    largest = float(np.finfo(call.node.dtypes[0]).max)
    low = low or Bounds(np.asarray(-np.inf), np.asarray(-largest))
    high = high or Bounds(np.asarray(largest), np.asarray(np.inf))
    return call.math.minimum(call.math.maximum(x, low), high)


@rule("LeakyRelu", "PRelu")
def _leaky_relu(call: Call, x: Bounds, slope: Bounds | None = None) -> Bounds:
    slope = slope or Bounds.exactly(call.get("alpha", 0.01))
    below = call.math.multiply(call.math.minimum(x, _ZERO), slope)
    return call.math.add(call.math.maximum(x, _ZERO), below)


@rule("Elu")
def _elu(call: Call, x: Bounds) -> Bounds:
    below = call.math.saturating(np.expm1, call.math.minimum(x, _ZERO))
    return call.math.add(call.math.maximum(x, _ZERO), call.math.scale(below, call.get("alpha", 1)))


def _ramp(call: Call, x: Bounds, alpha: float, beta: float) -> Bounds:
    line = call.math.add(call.math.scale(x, alpha), Bounds.exactly(beta))
    return call.math.minimum(call.math.maximum(line, _ZERO), _ONE)


@rule("HardSigmoid")
def _hard_sigmoid(call: Call, x: Bounds) -> Bounds:
    return _ramp(call, x, call.get("alpha", 0.2), call.get("beta", 0.5))


@rule("HardSwish")
def _hard_swish(call: Call, x: Bounds) -> Bounds:
    return call.math.multiply(x, _ramp(call, x, 1 / 6, 0.5))


@rule("Gelu")
def _gelu(call: Call, x: Bounds) -> Bounds:
    def gate(x: Array) -> Array:
        if call.get("approximate") == "tanh":
            return np.asarray(1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return 1 + _erf(x / math.sqrt(2))

    return call.math.scale(call.math.multiply(x, call.math.saturating(gate, x)), 0.5)


@rule("Cast")
def _cast(call: Call, x: Bounds) -> Bounds:
    """Cast to a float type. A float16 that was kept in float32 until here may be rounded or not."""
    (source,), (target,) = call.node.inputs, call.node.dtypes
    assert source is not None
    if source.dtype == HALF:
        return x.hull(x.stored_as(HALF))
    if target == HALF:
        return x.stored_as(HALF)
    return x if source.is_float or x.is_small_and_whole else call.math.rounded(x)


def _truth(certain: Array, possible: Array) -> Bounds:
    return Bounds(np.asarray(certain, np.float64), np.asarray(possible, np.float64))


@rule("IsNaN")
def _is_nan(call: Call, x: Bounds) -> Bounds:
    return _truth(x.nan, x.nan | x.open)


@rule("Greater")
def _greater(call: Call, a: Bounds, b: Bounds) -> Bounds:
    return _truth(a.low > b.high, a.high > b.low)


@rule("Where")
def _where(call: Call, condition: Bounds, a: Bounds, b: Bounds) -> Bounds:
    def chosen(truth: Array) -> Bounds:
        return Bounds(np.where(truth, a.low, b.low), np.where(truth, a.high, b.high))

    return chosen(condition.low).hull(chosen(condition.high))
