"""Activation functions. Those that are left out here run as their ONNX function bodies."""

from __future__ import annotations

import math

from epkit_qnn._builder import Builder
from epkit_qnn._lowering.arithmetic import absolute, exp, log
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.registry import lowers
from epkit_qnn._program import INT, Tensor

# Abramowitz and Stegun, formula 7.1.26, from the highest power down. It is good to 1.5e-7.
_ERF_STRETCH = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def gelu(b: Builder, x: Tensor, approximate: str) -> Tensor:
    # The two forms differ by less than 5e-4, which float16 does not resolve.
    if approximate == "none" or b.on_htp:
        return b.map("Gelu", x)
    cubic = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
    return b.mul(x, b.map("Sigmoid", b.mul(cubic, 2 * math.sqrt(2 / math.pi))))


@lowers("Sigmoid", "Tanh", "HardSwish", floats_only=True, on_codes=True)
def _native(b: Builder, call: Call) -> Tensor:
    return b.map(call.node.op, call[0])


@lowers("Relu", on_codes=True)
def _relu(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return b.elementwise("Maximum", x, 0) if x.dtype == INT else b.map("Relu", x)


@lowers("Gelu", "com.microsoft.Gelu", floats_only=True, on_codes=True)
def _gelu(b: Builder, call: Call) -> Tensor:
    return gelu(b, call[0], call.attribute("approximate", "none"))


@lowers("com.microsoft.QuickGelu", floats_only=True)
def _quick_gelu(b: Builder, call: Call) -> Tensor:
    return b.mul(call[0], b.map("Sigmoid", b.scale(call[0], call.attribute("alpha", 1.702))))


@lowers("Erf", floats_only=True)
def _erf(b: Builder, call: Call) -> Tensor:
    size = b.elementwise("Minimum", absolute(b, call[0]), 5)
    t = b.div(1, b.add(b.mul(size, _ERF_STRETCH), 1))
    series = b.mul(t, _ERF_COEFFICIENTS[0])
    for coefficient in _ERF_COEFFICIENTS[1:]:
        series = b.mul(b.add(series, coefficient), t)
    tail = b.mul(series, exp(b, b.elementwise("Neg", b.mul(size, size))))
    return b.mul(b.sub(1, tail), b.elementwise("Sign", call[0]))


@lowers("HardSigmoid", floats_only=True)
def _hard_sigmoid(b: Builder, call: Call) -> Tensor:
    line = b.add(b.mul(call[0], call.attribute("alpha")), call.attribute("beta"))
    return b.map("ReluMinMax", line, min_value=0.0, max_value=1.0)


@lowers("Elu", floats_only=True)
def _elu(b: Builder, call: Call) -> Tensor:
    return b.map("Elu", call[0], alpha=float(call.attribute("alpha")))


@lowers("Selu", floats_only=True)
def _selu(b: Builder, call: Call) -> Tensor:
    curve = b.map("Elu", call[0], alpha=float(call.attribute("alpha")))
    return b.mul(curve, call.attribute("gamma"))


@lowers("LeakyRelu", floats_only=True)
def _leaky_relu(b: Builder, call: Call) -> Tensor:
    x, slope = call[0], call.attribute("alpha")
    return b.elementwise("Maximum" if slope <= 1 else "Minimum", x, b.mul(x, slope))


@lowers("PRelu", floats_only=True, since=7)
def _prelu(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return b.add(b.map("Relu", x), b.mul(b.elementwise("Minimum", x, 0), call[1]))


@lowers("Softplus", floats_only=True)
def _softplus(b: Builder, call: Call) -> Tensor:
    x = call[0]
    decay = exp(b, b.elementwise("Neg", absolute(b, x)))
    return b.add(b.map("Relu", x), log(b, b.add(decay, 1)))
