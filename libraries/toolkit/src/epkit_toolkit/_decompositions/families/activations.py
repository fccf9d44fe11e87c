"""Activations. Each passes a NaN on, which decides the way round that a comparison goes."""

from __future__ import annotations

import math

from epkit_toolkit._decompositions.builder import Builder, Tensor, require
from epkit_toolkit._decompositions.rules import rewrites


@rewrites("Relu", widens=False)
def _relu(g: Builder, x: Tensor) -> Tensor:
    return x.op("Max", 0)


@rewrites("LeakyRelu")
def _leaky_relu(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return (x < 0).where(x * alpha, x)


@rewrites("PRelu", since=7, widens=False)
def _parametric_relu(g: Builder, x: Tensor, slope: Tensor) -> Tensor:
    return (x < 0).where(x * slope, x)


@rewrites("ThresholdedRelu", since=10)
def _thresholded_relu(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return (x > alpha).where(x, 0)


@rewrites("Elu")
def _elu(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return (x < 0).where(x.op("Expm1") * alpha, x)


@rewrites("Selu")
def _selu(g: Builder, x: Tensor, *, alpha: float, gamma: float) -> Tensor:
    return (x < 0).where(x.op("Expm1") * (alpha * gamma), x * gamma)


@rewrites("Celu")
def _celu(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    require(alpha)
    return (x < 0).where((x / alpha).op("Expm1") * alpha, x)


@rewrites("Sigmoid")
def _sigmoid(g: Builder, x: Tensor) -> Tensor:
    """Where the power overflows, the result is rightly 0."""
    return 1 / ((-x).op("Exp") + 1)


@rewrites("HardSigmoid")
def _hard_sigmoid(g: Builder, x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).op("Clip", 0, 1)


@rewrites("HardSwish")
def _hard_swish(g: Builder, x: Tensor) -> Tensor:
    return x * (x / 6 + 0.5).op("Clip", 0, 1)


@rewrites("Swish")
def _swish(g: Builder, x: Tensor, *, alpha: float) -> Tensor:
    return x * (x if alpha == 1 else x * alpha).op("Sigmoid")


@rewrites("Softplus")
def _softplus(g: Builder, x: Tensor) -> Tensor:
    return x.op("Relu") + (-abs(x)).op("Exp").op("Log1p")


@rewrites("Softsign")
def _softsign(g: Builder, x: Tensor) -> Tensor:
    return x / (abs(x) + 1)


@rewrites("Mish")
def _mish(g: Builder, x: Tensor) -> Tensor:
    return x * x.op("Softplus").op("Tanh")


@rewrites("Gelu")
def _gelu(g: Builder, x: Tensor, *, approximate: str) -> Tensor:
    require(approximate in ("none", "tanh"))
    if approximate == "none":
        return x * ((x * math.sqrt(0.5)).op("Erf") * 0.5 + 0.5)
    # Half of 1 + Tanh(u) is Sigmoid(2 * u), which does not cancel.
    return x * (x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)).op("Sigmoid")
