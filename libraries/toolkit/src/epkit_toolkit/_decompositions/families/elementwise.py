"""Arithmetic, comparisons, logic, rounding and casts."""

from __future__ import annotations

import functools
import math

import numpy as np

from epkit.sdk import DataType
from epkit_toolkit._decompositions.builder import Builder, Tensor, finite_range, is_float, require
from epkit_toolkit._decompositions.primitives import FLOAT8
from epkit_toolkit._decompositions.rules import Results, rewrites

_FIRST_WITH_NUMPY_BROADCASTING = 7
_FIRST_TO_SATURATE_INFINITY = 24


@rewrites("Add", "Sub", "Mul", "Div", "Less", "Equal", widens=False)
def _old_binary(g: Builder, a: Tensor, b: Tensor, *, broadcast: int = 0) -> Tensor:
    """Without an `axis`, the old way to broadcast is a case of numpy's."""
    require(g.node.version < _FIRST_WITH_NUMPY_BROADCASTING)
    return a.op(g.node.op, b)


@rewrites("Greater", "And", "Or", "Xor", widens=False)
def _logic(g: Builder, a: Tensor, b: Tensor, *, broadcast: int = 0) -> Tensor:
    match g.node.op:
        case "Greater":
            return b < a
        case "And":
            return a.where(b, False)
        case "Or":
            return a.where(True, b)
    return ~a.equals(b)


@rewrites("Not")
def _not(g: Builder, x: Tensor) -> Tensor:
    return x.equals(False)


@rewrites("LessOrEqual", "GreaterOrEqual", widens=False)
def _or_equal(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    return (a < b if g.node.op == "LessOrEqual" else a > b) | a.equals(b)


@rewrites("IsNaN")
def _is_nan(g: Builder, x: Tensor) -> Tensor:
    x = x.cast(DataType.FLOAT) if x.dtype in FLOAT8 else x
    return ~x.equals(x)


@rewrites("IsInf")
def _is_inf(g: Builder, x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    x = x.cast(DataType.FLOAT) if x.dtype in FLOAT8 else x
    if detect_negative and detect_positive:
        return abs(x).equals(math.inf)
    return x.equals(math.inf if detect_positive else -math.inf if detect_negative else math.nan)


@rewrites("Neg", widens=False)
def _neg(g: Builder, x: Tensor) -> Tensor:
    return x * -1


@rewrites("Abs", widens=False)
def _abs(g: Builder, x: Tensor) -> Tensor:
    return (x > 0).where(x, 0 - x)


@rewrites("Sign", widens=False)
def _sign(g: Builder, x: Tensor) -> Tensor:
    return (x > 0).where(1, (x < 0).where(-1, x))


@rewrites("Reciprocal", widens=False)
def _reciprocal(g: Builder, x: Tensor) -> Tensor:
    return 1 / x


@rewrites("Floor", "Ceil", widens=False)
def _floor_or_ceil(g: Builder, x: Tensor) -> Tensor:
    nearest = x.op("Round")
    if g.node.op == "Floor":
        return (nearest > x).where(nearest - 1, nearest)
    return (nearest < x).where(-(-1 - nearest), nearest)  # So that -0.7 gives -0.


@rewrites("Sum", "Mean")
def _sum(g: Builder, *terms: Tensor) -> Tensor:
    total = functools.reduce(Tensor.__add__, terms)
    return total / len(terms) if g.node.op == "Mean" else total


def _may_be_nan(x: Tensor) -> bool:
    is_number = x.value.is_constant and x.rank == 0 and not math.isnan(x.contents)
    return is_float(x.dtype) and not is_number


@rewrites("Max", "Min", widens=False)
def _extreme(g: Builder, *inputs: Tensor) -> Tensor:
    def choose(a: Tensor, b: Tensor) -> Tensor:
        chosen = (a < b if g.node.op == "Max" else a > b).where(b, a)
        return b.equals(b).where(chosen, b) if _may_be_nan(b) else chosen

    return functools.reduce(choose, inputs)


@rewrites("Clip", widens=False)
def _clip(g: Builder, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    for op, bound in (("Max", low), ("Min", high)):
        if bound:
            x = x.op(op, bound if bound.value.shape == () else bound.reshape())
    return x


@rewrites("Pow")
def _pow(g: Builder, base: Tensor, exponent: Tensor, *, broadcast: int = 0) -> Tensor:
    """Mixed types meet in double precision, as in onnxruntime, unless the base's type will do."""
    dtype = base.dtype if is_float(base.dtype) and _holds(base.dtype, exponent) else DataType.DOUBLE
    return base.cast(dtype).op("Pow", exponent.cast(dtype))


def _holds(dtype: DataType, x: Tensor) -> bool:
    if not x.value.is_constant:
        return np.can_cast(x.dtype.numpy, dtype.numpy)
    with np.errstate(over="ignore"):
        return np.array_equal(x.contents.astype(dtype.numpy), x.contents)


@rewrites("Mod")
def _mod(g: Builder, a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    require(not is_float(a.dtype))  # A quotient of floats is rounded, and a remainder is not.
    rest = a - a / b * b
    if fmod:
        return rest
    return (b < 0).where(rest > 0, rest < 0).where(rest + b, rest)


@rewrites("BitwiseNot")
def _bitwise_not(g: Builder, x: Tensor) -> Tensor:
    return -1 - x


def _powers_of_two(g: Builder, dtype: DataType) -> Tensor:
    return g.constant(2 ** np.arange(8 * dtype.numpy.itemsize, dtype=np.uint64), dtype)


@rewrites("BitShift")
def _bit_shift(g: Builder, x: Tensor, shift: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"))
    powers = _powers_of_two(g, x.dtype)
    keeps_bits = (shift < powers.fixed_size(0)) & ~(shift < 0)
    factor = powers.take(keeps_bits.where(shift, 0).cast(DataType.INT32))
    if direction == "LEFT":
        return keeps_bits.where(x * factor, 0)
    # Div rounds towards zero, so a negative number is shifted as its complement.
    is_negative = x < 0
    shifted = keeps_bits.where(is_negative.where(-1 - x, x) / factor, 0)
    return is_negative.where(-1 - shifted, shifted)


@rewrites("BitwiseAnd", "BitwiseOr", "BitwiseXor")
def _bitwise(g: Builder, a: Tensor, b: Tensor) -> Tensor:
    """Each bit is an element of a new last axis."""
    if g.node.op != "BitwiseAnd":
        return a + b - a.op("BitwiseAnd", b) * (1 if g.node.op == "BitwiseOr" else 2)
    powers = _powers_of_two(g, a.dtype)

    def bits(x: Tensor) -> Tensor:
        x = x.unsqueeze(-1)
        is_negative = x < 0
        plain = (is_negative.where(-1 - x, x) / powers).op("Mod", 2, fmod=1)
        return is_negative.where(1 - plain, plain)

    return (bits(a) * bits(b) * powers).cast(DataType.INT64).reduce("Sum", -1, keep=False)


def _converted(x: Tensor, dtype: DataType, saturate: int) -> Tensor:
    """A Cast as the node's own opset has it. One that saturates to a float8 clips first."""
    if dtype not in FLOAT8:
        return x.op("Cast", to=int(dtype))
    if not saturate:
        return x.op("Cast", to=int(dtype), saturate=0)
    x = x if x.dtype is DataType.DOUBLE else x.cast(DataType.FLOAT)
    clipped = x.op("Clip", *finite_range(dtype))
    if dtype.name.endswith("FNUZ") and x.builder.node.version < _FIRST_TO_SATURATE_INFINITY:
        clipped = x.op("IsInf").where(x, clipped)
    return _converted(clipped, dtype, saturate=0)


@rewrites("Cast", since=6)
def _saturating_cast(
    g: Builder, x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    """`round_mode` matters only for float8e8m0."""
    require(to in FLOAT8 and to != DataType.FLOAT8E8M0 and saturate)
    return _converted(x, DataType(to), saturate)


@rewrites("CastLike", widens=False)
def _cast_like(
    g: Builder, x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up"
) -> Tensor:
    if like.dtype in FLOAT8 and g.node.version < _FIRST_TO_SATURATE_INFINITY:
        return _converted(x, like.dtype, saturate)
    return x.op("Cast", to=int(like.dtype), saturate=saturate, round_mode=round_mode)


@rewrites("Identity", widens=False)
def _identity(g: Builder, x: Tensor) -> Tensor:
    return _converted(x, x.dtype, saturate=0)


@rewrites("Dropout", since=7, widens=False)
def _dropout(
    g: Builder,
    x: Tensor,
    ratio: Tensor | None = None,
    training: Tensor | None = None,
    *,
    seed: int = 0,
) -> Results:
    require(not training or not training.contents.any())
    return x, g.constant(True, DataType.BOOL).op("Expand", x.op("Shape"))
