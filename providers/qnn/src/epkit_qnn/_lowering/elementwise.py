"""Arithmetic, activations, comparisons, logic and casts.

Activations that are not listed here run as their ONNX function bodies.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

import numpy as np

from epkit.sdk import DataType
from epkit_qnn._builder import Builder, Operand, origin
from epkit_qnn._floats import FLOAT16
from epkit_qnn._lowering.call import Call
from epkit_qnn._lowering.movement import expand
from epkit_qnn._program import BOOL, FLOAT, INT, Tensor, require
from epkit_qnn._registry import lowers
from epkit_qnn._values import storage_of

# HTP saturates, so a result strictly between int32's limits is exact.
_LOWEST, _HIGHEST = -(2**31) + 1, 2**31 - 2
_LARGE_DIVISOR = 8192

_BINARY = {"Add": "Add", "Sub": "Subtract", "Mul": "Multiply"}
_COMPARISONS = {
    "Equal": "Equal",
    "Greater": "Greater",
    "GreaterOrEqual": "GreaterEqual",
    "Less": "Less",
    "LessOrEqual": "LessEqual",
}
_UNARY = {
    "Atan": "Atan",
    "Ceil": "Ceil",
    "Cos": "Cos",
    "Floor": "Floor",
    "Round": "Round",
    "Sin": "Sin",
    "Sqrt": "SquareRoot",
}
# Abramowitz and Stegun, formula 7.1.26, from the highest power down. It is good to 1.5e-7.
_ERF_STRETCH = 0.3275911
_ERF_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def exp(b: Builder, x: Tensor) -> Tensor:
    if b.floats:
        x = b.map("ReluMinMax", x, min_value=b.floats.exponents[0], max_value=b.floats.exponents[1])
    return b.elementwise("Exp", x)


def log(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("Log", x)


def checked_log(b: Builder, x: Tensor) -> Tensor:
    """For numbers that may not be positive. HTP's logarithm of 0 is -7.6."""
    return log(b, b.guard(x, b.floats.smallest, math.inf) if b.floats else x)


def sqrt(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("SquareRoot", x)


def absolute(b: Builder, x: Tensor) -> Tensor:
    return b.elementwise("Abs", x)


def divide(b: Builder, x: Operand, divisor: Tensor) -> Tensor:
    """Division by large numbers. HTP multiplies by a reciprocal, which would underflow to 0."""
    is_small = divisor.contents is not None and np.all(np.abs(divisor.contents) < _LARGE_DIVISOR)
    if b.floats is not FLOAT16 or divisor.dtype != FLOAT or is_small:
        return b.div(x, divisor)
    factor = b.select(b.elementwise("Less", absolute(b, divisor), _LARGE_DIVISOR), 1, 1 / 16)
    return b.mul(b.div(x, b.mul(divisor, factor)), factor)


def as_type(b: Builder, x: Tensor, dtype: DataType) -> Tensor:
    """The result of int32 arithmetic as a value of `dtype`: checked for overflow, and wrapped."""
    if x.dtype != INT or x.quantization:
        return x
    require(b.on_htp, "QNN's CPU backend does not compute integers exactly")
    limits = np.iinfo(dtype.numpy)
    if limits.bits >= 32:
        return b.guard(x, max(int(limits.min), _LOWEST), _HIGHEST)
    shifted = b.sub(b.guard(x, _LOWEST + 2**16, _HIGHEST - 2**16), int(limits.min))
    return b.add(_modulo(b, shifted, 2**limits.bits), int(limits.min))


def _remainder(b: Builder, x: Tensor, divisor: Operand) -> Tensor:
    """The integer remainder with the sign of `x`. HTP's own Mod is wrong for large numbers."""
    return b.sub(x, b.mul(b.div(x, divisor), divisor))


def _modulo(b: Builder, x: Tensor, divisor: Operand) -> Tensor:
    """The integer remainder with the sign of the divisor."""
    rest = _remainder(b, x, divisor)
    modulus = divisor if isinstance(divisor, Tensor) else b.constant(divisor, INT)
    differs = b.elementwise(
        "Xor", b.elementwise("Less", rest, 0), b.elementwise("Less", modulus, 0)
    )
    wraps = b.elementwise("And", differs, b.elementwise("NotEqual", rest, 0))
    return b.select(wraps, b.add(rest, modulus), rest)


def _divisor(b: Builder, x: Tensor) -> Tensor:
    """Guards a divisor, so that a run with a zero goes to the next provider."""
    if x.dtype == INT:
        b.guard(absolute(b, x) if x.contents is None else b.constant(abs(x.contents)), 1, _HIGHEST)
    elif b.floats and not (x.quantization or origin(x).producer):  # The host has it anyway.
        b.guard(x, b.floats.smallest_divisor, math.inf, of_magnitudes=True)
    return x


@lowers(*_BINARY, on_codes=True, since=7)
def _binary(b: Builder, call: Call) -> Tensor:
    return as_type(b, b.elementwise(_BINARY[call.node.op], call[0], call[1]), call.dtype)


@lowers("Div", on_codes=True, since=7)
def _div(b: Builder, call: Call) -> Tensor:
    return as_type(b, divide(b, call[0], _divisor(b, call[1])), call.dtype)


@lowers("Mod")
def _mod(b: Builder, call: Call) -> Tensor:
    require(call[0].dtype == INT, "a remainder of floats needs more precision than HTP has")
    require(b.on_htp, "QNN's CPU backend does not compute integers exactly")
    compute = _remainder if call.attribute("fmod") else _modulo
    return compute(b, b.guard(call[0], _LOWEST, _HIGHEST), _divisor(b, call[1]))


@lowers("Pow", floats_only=True, since=7)
def _pow(b: Builder, call: Call) -> Tensor:
    x, exponent = call[0], b.cast(call[1], FLOAT)
    if exponent.contents is not None and exponent.size == 1 and exponent.rank <= x.rank:
        match exponent.contents.item():
            case 2:
                return b.mul(x, x)
            case 3:
                return b.mul(b.mul(x, x), x)
            case 0.5:
                return sqrt(b, x)
    # HTP gives 0 for 0 ** 0.
    is_zero = b.elementwise("Equal", exponent, 0)
    return b.select(is_zero, b.constant(1, FLOAT), b.elementwise("Power", x, exponent))


@lowers("Max", "Min", since=6)
def _extreme(b: Builder, call: Call) -> Tensor:
    return functools.reduce(functools.partial(b.elementwise, f"{call.node.op}imum"), call.all())


@lowers("Sum", "Mean", floats_only=True, since=6)
def _sum(b: Builder, call: Call) -> Tensor:
    terms = call.all()
    return b.scale(functools.reduce(b.add, terms), 1 / len(terms) if call.node.op == "Mean" else 1)


@lowers("Clip", since=6)
def _clip(b: Builder, call: Call) -> Tensor:
    x, low, high = call[0], call.get(1), call.get(2)
    limit, smallest = b.largest, b.floats.smallest if b.floats else 0
    bounds = [-limit if low is None else _number(low), limit if high is None else _number(high)]
    are_plain = bounds[0] < bounds[1] and not any(0 < abs(each) < smallest for each in bounds)
    if x.dtype == FLOAT and are_plain and (b.on_htp or (low and high)):
        lowest, highest = max(bounds[0], -limit), min(bounds[1], limit)
        if lowest < highest:
            return b.map("ReluMinMax", x, min_value=lowest, max_value=highest)
    x = b.elementwise("Maximum", x, b.reshape(low, ())) if low else x
    return b.elementwise("Minimum", x, b.reshape(high, ())) if high else x


def _number(x: Tensor) -> float:
    return math.nan if x.contents is None or x.size != 1 else float(x.contents.item())


@lowers(*_UNARY, floats_only=True)
def _unary(b: Builder, call: Call) -> Tensor:
    return b.elementwise(_UNARY[call.node.op], call[0])


@lowers("Log", floats_only=True)
def _log(b: Builder, call: Call) -> Tensor:
    return checked_log(b, call[0])


@lowers("Abs")
def _abs(b: Builder, call: Call) -> Tensor:
    return as_type(b, absolute(b, call[0]), call.dtype)


@lowers("Neg")
def _neg(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return as_type(b, b.sub(0, x), call.dtype) if x.dtype == INT else b.elementwise("Neg", x)


@lowers("Sign")
def _sign(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return b.clip(x, -1, 1) if x.dtype == INT else b.elementwise("Sign", x)


@lowers("Reciprocal", floats_only=True)
def _reciprocal(b: Builder, call: Call) -> Tensor:
    return divide(b, 1, _divisor(b, call[0]))


@lowers("Exp", floats_only=True)
def _exp(b: Builder, call: Call) -> Tensor:
    return exp(b, call[0])


@lowers("Tan", floats_only=True)
def _tan(b: Builder, call: Call) -> Tensor:
    return b.div(b.elementwise("Sin", call[0]), b.elementwise("Cos", call[0]))


@lowers("Asin", "Acos", floats_only=True)
def _arcsine(b: Builder, call: Call) -> Tensor:
    """By the half-angle formula, since HTP's own Asin is 3% off."""
    x = call[0]
    cosine = sqrt(b, b.mul(b.sub(1, x), b.add(1, x)))
    angle = b.mul(b.elementwise("Atan", b.div(x, b.add(cosine, 1))), 2)
    return angle if call.node.op == "Asin" else b.sub(math.pi / 2, angle)


@lowers("Sinh", "Cosh", floats_only=True)
def _hyperbolic(b: Builder, call: Call) -> Tensor:
    x = call[0]
    growing = b.mul(exp(b, absolute(b, x)), 0.5)
    cosh = b.add(growing, b.div(0.25, growing))
    return cosh if call.node.op == "Cosh" else b.mul(cosh, b.map("Tanh", x))


@lowers("Asinh", floats_only=True)
def _asinh(b: Builder, call: Call) -> Tensor:
    size = absolute(b, call[0])
    # With a factor taken out of the root, so that the square cannot overflow.
    factor = b.elementwise("Maximum", size, 1)
    near, unit = b.elementwise("Minimum", size, 1), b.div(1, factor)
    root = sqrt(b, b.add(b.mul(near, near), b.mul(unit, unit)))
    angle = b.add(log(b, factor), log(b, b.add(near, root)))
    return b.mul(angle, b.elementwise("Sign", call[0]))


@lowers("Acosh", floats_only=True)
def _acosh(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return log(b, b.add(x, b.mul(sqrt(b, b.sub(x, 1)), sqrt(b, b.add(x, 1)))))


@lowers("Atanh", floats_only=True)
def _atanh(b: Builder, call: Call) -> Tensor:
    return b.mul(log(b, b.div(b.add(1, call[0]), b.sub(1, call[0]))), 0.5)


@lowers(*_COMPARISONS, since=7)
def _compare(b: Builder, call: Call) -> Tensor:
    if call[0].dtype == BOOL:
        return b.elementwise("Not", b.elementwise("Xor", call[0], call[1]))
    return b.elementwise(_COMPARISONS[call.node.op], call[0], call[1])


@lowers("And", "Or", "Xor", since=7)
def _logic(b: Builder, call: Call) -> Tensor:
    return b.elementwise(call.node.op, call[0], call[1])


@lowers("Not")
def _not(b: Builder, call: Call) -> Tensor:
    return b.elementwise("Not", call[0])


@lowers("Where")
def _where(b: Builder, call: Call) -> Tensor:
    if call[1].dtype == BOOL:
        return b.cast(b.select(call[0], b.cast(call[1], INT), b.cast(call[2], INT)), BOOL)
    condition = call[0]
    if b.on_htp and call[1].dtype == FLOAT and origin(condition).producer:
        # HTP cannot compile some choices by a computed condition that it has to broadcast.
        condition = expand(b, condition, call.shape)
    return b.select(condition, call[1], call[2])


@lowers("Cast", "CastLike", since=6)
def _cast(b: Builder, call: Call) -> Tensor:
    source, target = call.value(0).dtype, call.dtype
    assert source is not None
    rounds = target is DataType.FLOAT16 and source is not target
    require(b.floats is FLOAT16 or not rounds, "only HTP's float16 rounds to float16")
    result = b.cast(call[0], storage_of(target))
    return result if np.can_cast(source.numpy, target.numpy) else as_type(b, result, target)


def gelu(b: Builder, x: Tensor, approximate: str) -> Tensor:
    # The two forms differ by less than 5e-4, which float16 does not resolve.
    if approximate == "none" or b.on_htp:
        return b.map("Gelu", x)
    cubic = b.mul(x, b.add(b.mul(b.mul(x, x), 0.044715), 1))
    return b.mul(x, b.map("Sigmoid", b.mul(cubic, 2 * math.sqrt(2 / math.pi))))


@lowers("Sigmoid", "Tanh", "HardSwish", floats_only=True, on_codes=True)
def _native(b: Builder, call: Call) -> Tensor:
    x = call[0]
    if call.node.op == "Sigmoid" and b.on_htp and x.dtype == FLOAT and origin(x).made_by("Conv3d"):
        return b.add(b.mul(b.map("Tanh", b.mul(x, 0.5)), 0.5), 0.5)  # HTP cannot compile the pair.
    return b.map(call.node.op, x)


@lowers("Relu", on_codes=True)
def _relu(b: Builder, call: Call) -> Tensor:
    x = call[0]
    return b.elementwise("Maximum", x, 0) if x.dtype == INT else b.map("Relu", x)


@lowers("Gelu", "com.microsoft.Gelu", floats_only=True, on_codes=True)
def _gelu(b: Builder, call: Call) -> Tensor:
    return gelu(b, call[0], call.attribute("approximate", "none"))


@lowers("com.microsoft.QuickGelu", floats_only=True)
def _quick_gelu(b: Builder, call: Call) -> Tensor:
    return b.mul(call[0], b.map("Sigmoid", b.scale(call[0], call.attribute("alpha"))))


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


@lowers("Dropout", constants=(2,), since=7)
def _dropout(b: Builder, call: Call) -> Sequence[Tensor]:
    require(not any(call.numbers(2)), "QNN has no training mode")
    return call[0], b.constant(np.broadcast_to(True, call[0].shape))
