"""Kernels that quantize, dequantize, or compute on quantized tensors."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Binary, Kernel, Unary, Variadic
from epkit_cpu._kernels.convolution import Windowed
from epkit_cpu._kernels.elementwise import Activated


class LinearQuantization(Unary):
    scale: Value | None
    zero: Value | None = None
    _: KW_ONLY
    axis: int = 1
    block_size: int = 0


class QuantizeLinear(LinearQuantization):
    _: KW_ONLY
    output_dtype: int


class DequantizeLinear(LinearQuantization): ...


class DynamicQuantizeLinear(Unary): ...


class DequantizePacked(Unary):
    _: KW_ONLY
    format: str
    shape: Sequence[int]

    ignores = ("output_dtype",)  # The result is float, and the lowering casts it.


class IntegerProduct(Binary, Activated):
    """A product of bytes, whose scales decide the type of the result.

        sums = (a - a_zero) * (b - b_zero), plus the bias if that is int32
        real = activation(sums * a_scale * b_scale + a float bias + residual)

    The result is `sums` without a `b_scale`, `real` without a `y_scale`, and otherwise `real`
    quantized to the type of `y_zero`. A residual is then bytes too, and joins after that rounding:
    the kernel ends as a `QuantizedAdd` to `sum_scale` and `sum_zero`, which has the activation.

    Attributes:
        variable_zeros: `b_zero` is known only at run time, so `b` cannot be packed in advance.
    """

    a_zero: Value | None = None
    b_zero: Value | None = None
    a_scale: Value | None = None
    b_scale: Value | None = None
    bias: Value | None = None
    y_scale: Value | None = None
    y_zero: Value | None = None
    residual: Value | None = None
    residual_scale: Value | None = None
    residual_zero: Value | None = None
    sum_scale: Value | None = None
    sum_zero: Value | None = None
    _: KW_ONLY
    variable_zeros: bool = False


class IntegerMatMul(IntegerProduct): ...


class IntegerConv(IntegerProduct, Windowed):
    """`a` and the result are channels-last."""

    _: KW_ONLY
    group: int = 1


class LowBitMatMul(Binary, Activated):
    """Floats times a K by N matrix that is quantized in blocks, stored as for MatMulNBits."""

    bias: Value | None = None
    residual: Value | None = None
    scales: Value | None = None
    zeros: Value | None = None
    _: KW_ONLY
    K: int
    N: int
    block_size: int
    bits: int = 4
    accuracy_level: int = 0
    variable_zeros: bool = False


class SiblingProducts(Unary):
    """Several LowBitMatMul of `x` in one job. `N` has the number of columns of each.

    Each has four `terms`: constant weights, scales and zero points, and a bias.
    """

    terms: Variadic
    _: KW_ONLY
    K: int
    N: Sequence[int]
    block_size: int
    bits: int
    accuracy_level: int


class MergedLowBitMatMul(SiblingProducts):
    """With an output for each product."""


class GatedLowBitMatMul(SiblingProducts, Activated):
    """`activation(first product) * second product`."""


class GatherLowBitColumns(Kernel):
    """Columns of a LowBitMatMul's constant weights as floats. An index out of range gives zeros."""

    indices: Value
    b: Value
    scales: Value
    zeros: Value | None = None
    _: KW_ONLY
    K: int
    N: int
    block_size: int
    bits: int


class QuantizedAdd(Activated):
    """For bytes with a single scale each. The activation is at most a clip."""

    a: Value
    a_scale: Value | None
    a_zero: Value | None
    b: Value
    b_scale: Value | None
    b_zero: Value | None
    y_scale: Value | None
    y_zero: Value | None


class LookUpBytes(Unary):
    """Replaces each byte with its entry in a table of 256."""

    table: Value


class AverageBytes(Unary):
    """The global average of a channels-last image of bytes, as floats."""

    scale: Value | None
    zero: Value | None = None


class GatherBlockQuantized(Unary):
    indices: Value
    scales: Value
    zeros: Value | None = None
    _: KW_ONLY
    bits: int = 4
    block_size: int = 128
    gather_axis: int = 0
    quantize_axis: int = 1
