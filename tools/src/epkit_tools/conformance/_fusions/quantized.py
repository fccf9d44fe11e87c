"""QDQ groups: an operator between DequantizeLinear and QuantizeLinear nodes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._fusions.recipes import (
    SIDE,
    Recipe,
    Sketch,
    Step,
    observed,
    recipe,
    step,
)
from epkit_tools.conformance._fusions.steps import ACTIVATIONS, clip, relu
from epkit_tools.conformance._graphs.graph import FLOAT, Shape, Tensor

_IMAGE = (2, SIDE, SIDE, SIDE)
_MATRIX = (SIDE, SIDE)


@dataclass(frozen=True)
class _Coding:
    """Codes stand for `(codes - zero) * scale`. A `zero` of `None` is left out of the nodes."""

    dtype: Any
    scale: float
    zero: int | None

    def operands(self, b: Sketch) -> tuple[Tensor, Tensor | None]:
        zero = None if self.zero is None else b.constant(self.zero, self.dtype)
        return b.constant(self.scale, FLOAT), zero

    def quantize(self, b: Sketch, x: Tensor) -> Tensor:
        return b.op("QuantizeLinear", x, *self.operands(b), dtype=self.dtype)

    def dequantize(self, b: Sketch, codes: Tensor) -> Tensor:
        return b.op("DequantizeLinear", codes, *self.operands(b), dtype=FLOAT)

    def feed(self, b: Sketch, shape: Shape) -> Tensor:
        """Floats that lie on the codes, so no provider need round them otherwise."""
        limits = np.iinfo(self.dtype)

        def draw(sizes: list[int]) -> Array:
            codes = np.rint(b.values.normal(size=sizes) / self.scale) + (self.zero or 0)
            return np.asarray((codes.clip(limits.min, limits.max) - (self.zero or 0)) * self.scale)

        return b.inner("input", self.dequantize(b, self.quantize(b, b.feed(shape, draw))))

    def result(self, b: Sketch, y: Tensor) -> Tensor:
        return self.dequantize(b, b.inner("codes", self.quantize(b, y)))


_INPUT, _OUTPUT = _Coding(np.uint8, 0.03, 100), _Coding(np.uint8, 0.07, 150)
_SIGNED_INPUT, _SIGNED_OUTPUT = _Coding(np.int8, 0.03, -30), _Coding(np.int8, 0.07, 25)
_OTHER_INPUT = _Coding(np.uint8, 0.02, 160)
_WEIGHTS = _Coding(np.int8, 0.013, 0)


def _weights(
    b: Sketch, shape: Sequence[int], coding: _Coding, axis: int | None, zeros_differ: bool
) -> tuple[Tensor, Array]:
    """The dequantized weights, and their scales: one, or one for each index along `axis`."""
    scales, zeros = np.asarray(coding.scale), np.asarray(coding.zero or 0)
    if axis is not None:
        scales = b.values.permutation(np.geomspace(0.3, 1.7, shape[axis])) * scales
        zeros = zeros + zeros_differ * b.values.integers(-50, 50, shape[axis])
    spread = 50 * math.sqrt(SIDE * shape[0] / math.prod(shape))
    others = [each for each in range(len(shape)) if axis is not None and each != axis]
    limits = np.iinfo(coding.dtype)
    codes = np.rint(b.values.normal(np.expand_dims(zeros, others), spread, shape))
    operands = (
        b.constant(codes.clip(limits.min, limits.max), coding.dtype),
        b.constant(scales, FLOAT),
        None if coding.zero is None else b.constant(zeros, coding.dtype),
    )
    return b.inner("weights", b.op("DequantizeLinear", *operands, dtype=FLOAT, axis=axis)), scales


def _bias(b: Sketch, scales: Array, kind: str) -> Tensor | None:
    """`scales` are the product of the input's and the weights', as integer kernels expect."""
    values, zero = b.values.normal(0.5, 1.5, SIDE), None
    match kind:
        case "none":
            return None
        case "float":  # An integer kernel may quantize it, and then loses nothing.
            return b.constant(np.rint(values / scales) * scales, FLOAT)
        case "own scale":
            scales = scales * 5
        case "int8":
            scales, zero = np.asarray(1 / 16), b.constant(0, np.int8)
    codes = b.constant(np.rint(values / scales), zero.dtype if zero else np.int32)
    return b.op("DequantizeLinear", codes, b.constant(scales, FLOAT), zero, dtype=FLOAT, axis=0)


def _product(
    b: Sketch,
    op: str,
    *between: Step,
    x: _Coding = _INPUT,
    weights: _Coding = _WEIGHTS,
    y: _Coding | None = _OUTPUT,
    axis: int | None = None,
    zeros_differ: bool = False,
    bias: str = "int32",
    kernel: Sequence[int] = (1, 1),
    twice: bool = False,
    **attributes: Any,
) -> Tensor:
    """With `twice`, a second group reads the same DequantizeLinear."""
    shape: Sequence[int] = _MATRIX
    if op == "Conv":
        shape = (SIDE, SIDE // attributes.get("group", 1), *kernel)
        attributes["kernel_shape"] = list(kernel)
    activations = x.feed(b, _IMAGE if op == "Conv" else _MATRIX)

    def group() -> Tensor:
        factors, scales = _weights(b, shape, weights, axis, zeros_differ)
        addend = None if op == "MatMul" else _bias(b, x.scale * scales, bias)
        real = b.inner("product", b.op(op, activations, factors, addend, **attributes))
        real = b.then(real, *between)
        return y.result(b, real) if y else real

    if twice:
        b.output(group())
    return group()


def _elementwise(
    b: Sketch,
    op: str,
    *between: Step,
    inputs: Sequence[_Coding] = (_INPUT,),
    shapes: Sequence[Shape] = (_IMAGE, _IMAGE),
    y: _Coding = _OUTPUT,
    same_input: bool = False,
    **attributes: Any,
) -> Tensor:
    operands = [coding.feed(b, shape) for coding, shape in zip(inputs, shapes, strict=False)]
    real = b.inner("product", b.op(op, *operands * (1 + same_input), **attributes))
    return y.result(b, b.then(real, *between))


def _requantized(b: Sketch, second: _Coding) -> Tensor:
    return second.result(b, _INPUT.feed(b, _MATRIX))


def _decoded_otherwise(b: Sketch) -> Tensor:
    """A pair of QuantizeLinear and DequantizeLinear that do not agree."""
    return _OUTPUT.dequantize(b, _INPUT.quantize(b, b.data(_MATRIX)))


def _rounded(b: Sketch, offset: float) -> Tensor:
    """Values at a fixed distance from the codes, on both sides of zero and beyond both ends."""
    coding = _Coding(np.int8, 0.25, 0)
    x = b.feed((2, 150), lambda _: (b.values.permutation(300) - 150 + offset).reshape(2, -1) / 4)
    return coding.result(b, x)


def _conv(*between: Step, **fields: Any) -> Recipe:
    return recipe(_product, "Conv", *between, **fields)


def _binary(op: str, *between: Step, **fields: Any) -> Recipe:
    return recipe(_elementwise, op, *between, **{"inputs": (_INPUT, _OTHER_INPUT), **fields})


_SIGNED = {"x": _SIGNED_INPUT, "y": _SIGNED_OUTPUT}
_PADDED = {"kernel": (3, 3), "pads": [1, 1, 1, 1], "group": SIDE}
_NARROW = _Coding(np.uint8, 0.012, 120)
_WINDOW = {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}
# For devices that only shift.
_SHIFTED = [_Coding(np.int8, 2.0**-bits, 0) for bits in (5, 6, 4)]
_POWERS = {"x": _SHIFTED[0], "weights": _SHIFTED[1], "y": _SHIFTED[2], "bias": "int8"}

RECIPES = {
    "conv": _conv(),
    "conv_signed": _conv(**_SIGNED),
    "conv_signed_to_unsigned": _conv(x=_SIGNED_INPUT),
    "conv_unsigned_to_signed": _conv(y=_SIGNED_OUTPUT),
    "conv_16_bits": _conv(x=_Coding(np.uint16, 2e-3, 2000), y=_Coding(np.uint16, 4e-3, 3000)).using(
        opset=21
    ),
    "conv_without_zero_points": _conv(
        x=_Coding(np.uint8, 0.01, None),
        weights=_Coding(np.int8, 0.013, None),
        y=_Coding(np.uint8, 0.03, None),
    ),
    "conv_weights_unsigned": _conv(weights=_Coding(np.uint8, 0.013, 128)),
    "conv_weights_with_zero_point": _conv(weights=_Coding(np.uint8, 0.013, 90)),
    "conv_weights_signed_with_zero_point": _conv(weights=_Coding(np.int8, 0.013, 35)),
    "conv_per_channel": _conv(axis=0),
    "conv_per_channel_signed": _conv(axis=0, **_SIGNED),
    "conv_per_channel_zero_points": _conv(axis=0, zeros_differ=True),
    "conv_per_input_channel": _conv(axis=1, bias="float"),
    "conv_depthwise_padded": _conv(**_PADDED),
    "conv_depthwise_padded_signed": _conv(**_PADDED, x=_Coding(np.int8, 0.03, 60), axis=0),
    "conv_padded": _conv(kernel=(3, 3), pads=[1, 1, 1, 1]),
    "conv_bias_none": _conv(bias="none"),
    "conv_bias_float": _conv(bias="float"),
    "conv_bias_with_own_scale": _conv(bias="own scale"),
    "conv_bias_with_own_scales": _conv(bias="own scale", axis=0),
    "conv_bias_int8": _conv(bias="int8"),
    "conv_bias_int8_per_channel": _conv(bias="int8", axis=0),
    "conv_saturates": _conv(y=_NARROW),
    "conv_saturates_signed": _conv(x=_SIGNED_INPUT, y=_Coding(np.int8, 0.012, 10)),
    "conv_relu": _conv(relu),
    "conv_relu_signed": _conv(relu, **_SIGNED),
    "conv_relu_at_lowest_code": _conv(relu, y=_Coding(np.uint8, 0.03, 0)),
    "conv_clip": _conv(step(clip, low=-1, high=1.5)),
    "conv_leaky_relu": _conv(ACTIVATIONS["leaky_relu_alpha"]),
    "conv_float_result": _conv(y=None),
    "conv_shared_input": _conv(twice=True),
    **observed("conv", _conv(relu), "product", "activated", "codes", "input"),
    "matmul": recipe(_product, "MatMul"),
    "matmul_signed": recipe(_product, "MatMul", **_SIGNED),
    "matmul_per_column": recipe(_product, "MatMul", axis=1),
    "matmul_per_row": recipe(_product, "MatMul", axis=0),
    "matmul_weights_with_zero_point": recipe(
        _product, "MatMul", weights=_Coding(np.uint8, 0.013, 90)
    ),
    "matmul_saturates": recipe(_product, "MatMul", y=_NARROW),
    "matmul_of_activations": _binary("MatMul", shapes=[(2, *_MATRIX)] * 2),
    "matmul_shared_input": recipe(_product, "MatMul", twice=True),
    "gemm": recipe(_product, "Gemm", relu),
    "gemm_transposed_per_column": recipe(_product, "Gemm", axis=0, transB=1),
    "gemm_alpha_beta": recipe(_product, "Gemm", alpha=0.4, beta=-1.5),
    "gemm_bias_with_own_scale": recipe(_product, "Gemm", bias="own scale"),
    "gemm_bias_with_own_scales": recipe(_product, "Gemm", bias="own scale", axis=1),
    "add": _binary("Add"),
    "add_mixed_signs": _binary("Add", inputs=(_INPUT, _SIGNED_INPUT)),
    "add_broadcast": _binary("Add", shapes=(_IMAGE, (SIDE, 1, 1))),
    "add_relu": _binary("Add", relu),
    "add_saturates": _binary("Add", y=_NARROW),
    "add_of_one_input": recipe(_elementwise, "Add", same_input=True),
    "sub": _binary("Sub"),
    "mul": _binary("Mul"),
    "concat_of_other_scales": _binary("Concat", axis=1),
    "relu": recipe(_elementwise, "Relu", y=_INPUT),
    "sigmoid": recipe(_elementwise, "Sigmoid", y=_Coding(np.uint8, 1 / 256, 0)),
    "sigmoid_unusual_scale": recipe(_elementwise, "Sigmoid", y=_Coding(np.uint8, 0.01, 60)),
    "softmax": recipe(_elementwise, "Softmax", y=_Coding(np.uint8, 1 / 256, 0), axis=1),
    "max_pool": recipe(_elementwise, "MaxPool", y=_INPUT, **_WINDOW),
    "max_pool_rescaled": recipe(_elementwise, "MaxPool", **_WINDOW),
    "average_pool_counts_padding": recipe(
        _elementwise, "AveragePool", y=_NARROW, count_include_pad=1, **_WINDOW
    ),
    "transpose_rescaled": recipe(_elementwise, "Transpose", y=_NARROW, perm=[0, 2, 3, 1]),
    "requantized": recipe(_requantized, _NARROW),
    "requantized_to_signed": recipe(_requantized, _Coding(np.int8, 0.03, 100 - 128)),
    "pair_that_disagrees": recipe(_decoded_otherwise),
    "rounds_up": recipe(_rounded, 0.7),
    "rounds_down": recipe(_rounded, 0.3),
    "power_of_two_conv": _conv(**_POWERS),
    "power_of_two_conv_relu": _conv(relu, **_POWERS),
    "power_of_two_conv_relu6": _conv(clip, **_POWERS),
    "power_of_two_conv_clip": _conv(step(clip, low=0, high=1.5), **_POWERS),
    "power_of_two_conv_leaky_relu": _conv(ACTIVATIONS["leaky_relu_alpha"], **_POWERS),
    "power_of_two_conv_depthwise": _conv(**_POWERS, **_PADDED),
    "power_of_two_conv_saturates": _conv(**{**_POWERS, "y": _SHIFTED[1]}),
    "power_of_two_conv_shared_input": _conv(**_POWERS, twice=True),
    "power_of_two_gemm": recipe(_product, "Gemm", relu, transB=1, **_POWERS),
    "power_of_two_gemm_alpha": recipe(_product, "Gemm", alpha=0.25, **_POWERS),
    "power_of_two_add": _binary("Add", relu, inputs=_SHIFTED[:2], y=_SHIFTED[2]),
    **observed("power_of_two_conv", _conv(relu, **_POWERS), "product"),
}
