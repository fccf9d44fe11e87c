"""Pooling. Its images are channels-last, unless a class says otherwise."""

from dataclasses import KW_ONLY

from epkit.sdk import Value
from epkit_cpu._kernel import Unary
from epkit_cpu._kernels.convolution import Windowed


class MaxPooling(Unary, Windowed):
    _: KW_ONLY
    storage_order: bool = False


class MaxPool(MaxPooling): ...


class GlobalMaxPool(MaxPooling): ...


class SumPooling(Unary, Windowed):
    """`count_overhang` is as the toolkit's `counts_overhang` gives it."""

    _: KW_ONLY
    count_include_pad: bool = False
    count_overhang: bool = False
    p: float = 2.0


class AveragePool(SumPooling): ...


class GlobalAveragePool(SumPooling): ...


class LpPool(SumPooling): ...


class GlobalLpPool(SumPooling): ...


class LRN(Unary):
    _: KW_ONLY
    size: int
    alpha: float
    beta: float
    bias: float


class MaxUnpool(Unary, Windowed):
    """In ONNX's layout."""

    indices: Value
    output_shape: Value | None = None


class MaxpoolWithMask(Unary, Windowed):
    """In ONNX's layout."""

    mask: Value

    ignores = ("storage_order",)  # It has no indices to order.
