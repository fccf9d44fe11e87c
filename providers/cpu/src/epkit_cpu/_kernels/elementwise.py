"""Kernels that map each element on its own, or pairs of elements that broadcast."""

from dataclasses import KW_ONLY
from typing import Literal, TypeAlias

from epkit.sdk import Value
from epkit_cpu._kernel import Binary, Kernel, Unary

Activation: TypeAlias = Literal[
    "None",
    "Clip",
    "LeakyRelu",
    "HardSigmoid",
    "HardSwish",
    "Sigmoid",
    "Swish",
    "Tanh",
    "Gelu",
    "GeluTanh",
    "Erf",
    "Exp",
    "Sqrt",
]


class Activated(Kernel):
    """A kernel that ends by applying an activation, which has up to two parameters."""

    _: KW_ONLY
    activation: Activation = "None"
    activation_alpha: float = 0.0
    activation_beta: float = 0.0


class Activate(Unary, Activated):
    """Only the activation. Products and convolutions can absorb it."""


class ExponentialUnit(Unary):
    """`slope * x` where x is positive, and `depth * expm1(rate * x)` elsewhere."""

    _: KW_ONLY
    slope: float
    depth: float
    rate: float


class Add(Binary): ...


class Sub(Binary): ...


class Mul(Binary): ...


class Div(Binary): ...


class Pow(Binary): ...


class Max(Binary): ...


class Min(Binary): ...


class PRelu(Binary): ...


class Mod(Binary):
    _: KW_ONLY
    fmod: bool = False


class Equal(Binary): ...


class Less(Binary): ...


class LessOrEqual(Binary): ...


class Greater(Binary): ...


class GreaterOrEqual(Binary): ...


class And(Binary): ...


class Or(Binary): ...


class Xor(Binary): ...


class BitwiseAnd(Binary): ...


class BitwiseOr(Binary): ...


class BitwiseXor(Binary): ...


class BitShift(Binary):
    _: KW_ONLY
    direction: str


class Where(Kernel):
    condition: Value
    chosen: Value
    otherwise: Value


class Not(Unary): ...


class BitwiseNot(Unary): ...


class Abs(Unary): ...


class Neg(Unary): ...


class Sign(Unary): ...


class Reciprocal(Unary): ...


class Floor(Unary): ...


class Ceil(Unary): ...


class Round(Unary): ...


class Log(Unary): ...


class Log1p(Unary): ...


class Expm1(Unary): ...


class Softplus(Unary): ...


class Softsign(Unary): ...


class Mish(Unary): ...


class Sin(Unary): ...


class Cos(Unary): ...


class Tan(Unary): ...


class Asin(Unary): ...


class Acos(Unary): ...


class Atan(Unary): ...


class Sinh(Unary): ...


class Cosh(Unary): ...


class Asinh(Unary): ...


class Acosh(Unary): ...


class Atanh(Unary): ...


class IsNaN(Unary): ...


class IsInf(Unary):
    _: KW_ONLY
    detect_negative: bool = True
    detect_positive: bool = True


class Conversion(Unary):
    _: KW_ONLY
    saturate: bool = True
    round_mode: str = "up"
    version: int = 24


class Cast(Conversion):
    _: KW_ONLY
    to: int


class CastLike(Conversion):
    like: Value


class BitCast(Unary):
    _: KW_ONLY
    to: int


class Dropout(Unary):
    """`noise` holds a uniform random number for each element."""

    ratio: Value | None
    training: Value
    noise: Value
