"""Matrix products, the determinant and the inverse."""

from dataclasses import KW_ONLY

from epkit.sdk import Array, Value
from epkit_cpu._kernel import Binary, Kernel, Unary, Variadic
from epkit_cpu._kernels.elementwise import Activated


class Reducible(Kernel):
    """A kernel whose products may round their operands to bfloat16, by the method named."""

    _: KW_ONLY
    bfloat16: str | None = None


class MatMul(Binary, Activated, Reducible):
    """`activation(alpha * (a @ b) * scale + bias + residual)`.

    A `scale` for each column, a bias, a residual and an activation need `b` to be a constant
    matrix of floats.
    """

    bias: Value | None = None
    residual: Value | None = None
    _: KW_ONLY
    alpha: float = 1.0
    transA: bool = False
    transB: bool = False
    scale: Array | None = None


class GatherColumns(Reducible):
    """Columns of a MatMul's constant float weights, each as a row of the result."""

    indices: Value
    b: Value
    _: KW_ONLY
    transB: bool


class Einsum(Reducible):
    terms: Variadic
    _: KW_ONLY
    equation: str


class Det(Unary): ...


class Inverse(Unary): ...
