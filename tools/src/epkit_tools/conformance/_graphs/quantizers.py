"""Builders that write each motif as a quantizer would leave it."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from epkit.sdk import Array
from epkit_tools.conformance._graphs.builder import Builder
from epkit_tools.conformance._graphs.chance import Chance
from epkit_tools.conformance._graphs.graph import FLOAT, DType, Tensor

_PRODUCTS = ("Conv", "Gemm", "MatMul")
_CLIPPINGS = ("Clip", "Relu")
_MOVERS = ("Concat", "Flatten", "Gather", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_OTHERS = (
    *("Add", "Mul", "AveragePool", "GlobalAveragePool", "Pad", "Resize", "Softmax"),
    *("Elu", "Erf", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Sigmoid", "Tanh"),
)
_ELEMENTWISE_ON_ALL_INPUTS = ("Add", "Concat", "Mul")
_WORDS_AND_BLOCKS_SINCE = 21


class _Coding(NamedTuple):
    """Codes stand for `(codes - zero) * scale`."""

    scale: Tensor
    zero: Tensor


def _output_axis(op: str, attributes: dict[str, Any]) -> int:
    return 0 if op == "Conv" or attributes.get("transB") else 1


class _Quantizer(Builder):
    def _has_constant_weights(self, op: str, inputs: tuple[Any, ...]) -> bool:
        if op not in _PRODUCTS or inputs[1].constant is None or inputs[1].dtype != FLOAT:
            return False
        return op == "Conv" or inputs[1].rank == 2

    def _coding(self, low: Array, high: Array, dtype: Any, symmetric: bool) -> _Coding:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        low, high = np.minimum(low, 0), np.maximum(high, 0)
        if symmetric:
            low, high = np.minimum(low, -high), np.maximum(high, -low)
        scale = np.maximum((high - low) / (limits.max - limits.min - symmetric), 1e-6)
        zero = np.rint(limits.min + symmetric - low / scale)
        return _Coding(self.constant(scale, FLOAT), self.constant(zero, dtype))

    def _coded_weights(self, weights: Tensor, axis: int | None) -> tuple[Tensor, _Coding]:
        """With a scale for each index along `axis`, or with a single one."""
        values = np.asarray(weights.constant)
        others = tuple(each for each in range(values.ndim) if each != axis)
        dtype = self.chance.choose(np.int8, np.int8, np.uint8)
        symmetric = axis is not None or self.chance.happens()
        coding = self._coding(values.min(others), values.max(others), dtype, symmetric)
        scale, zero = (np.expand_dims(np.asarray(part.constant), others) for part in coding)
        return self._codes(values / scale + zero, dtype), coding

    def _codes(self, values: Array, dtype: Any) -> Tensor:
        limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
        return self.constant(np.rint(values).clip(limits.min, limits.max), dtype)

    def _dequantize(self, codes: Tensor, coding: _Coding, **granularity: Any) -> Tensor:
        optional = not coding.zero.rank and not coding.zero.constant and self.chance.happens(0.3)
        inputs = (codes, coding.scale, None if optional else coding.zero)
        return Builder.op(self, "DequantizeLinear", *inputs, dtype=FLOAT, **granularity)


class StaticQuantizer(_Quantizer):
    """Wraps operators in QuantizeLinear and DequantizeLinear, or uses their QLinear forms."""

    def __init__(self, chance: Chance, opset: int, dtype: DType) -> None:
        super().__init__(chance, opset, dtype)
        self._code_type = chance.choose(np.uint8, np.int8)
        self._coded: dict[Tensor, tuple[Tensor, _Coding]] = {}
        self._dequantized: dict[Tensor, Tensor] = {}
        self._moved: dict[Tensor, _Coding] = {}

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        x = inputs[0]
        quantized = op in (*_PRODUCTS, *_MOVERS, *_OTHERS) or (
            op in _CLIPPINGS and self.chance.happens(0.3)
        )
        if not quantized or x is None or x.dtype != FLOAT or self.chance.deviates():
            return super().op(op, *inputs, dtype=dtype, **attributes)
        if self._has_constant_weights(op, inputs):
            return self._product(op, *inputs, **attributes)
        count = len(inputs) if op in (*_ELEMENTWISE_ON_ALL_INPUTS, "MatMul") else 1
        if op == "Concat" and self.chance.happens():
            self._moved |= {part: self._quantize(x)[1] for part in inputs[1:] if part}
        data = [tensor and self._through_codes(tensor) for tensor in inputs[:count]]
        result = super().op(op, *data, *inputs[count:], **attributes)
        if op in _MOVERS and not self.chance.deviates(2):
            self._moved[result] = self._coded[x][1]
        return result

    def output(self, tensor: Tensor) -> None:
        """Usually quantizes the graph's result too."""
        is_last = self.graph.nodes and tensor in self.graph.nodes[-1][1]
        if is_last and tensor.dtype == FLOAT and self.chance.happens(0.7):
            codes, coding = self._quantize(tensor)
            (tensor,) = self.node("DequantizeLinear", [codes, *coding], [FLOAT])
        super().output(tensor)

    def _calibrated(self, x: Tensor) -> _Coding:
        """Calibrate on the ordinary example, sometimes so tightly that values saturate."""
        values = np.nan_to_num(self.evaluations[0].bounds[x].middle, posinf=0, neginf=0)
        values = values.clip(-1e4, 1e4) * self.chance.choose(1, 1, 0.6)
        wide = (np.uint16, np.int16) if self.opset >= _WORDS_AND_BLOCKS_SINCE else ()
        dtype = self.chance.usually(self._code_type, np.uint8, np.int8, *wide)
        return self._coding(values.min(), values.max(), dtype, self.chance.happens(0.2))

    def _quantize(self, x: Tensor) -> tuple[Tensor, _Coding]:
        if x not in self._coded:
            coding = self._moved.get(x) or self._calibrated(x)
            (codes,) = self.node("QuantizeLinear", [x, *coding], [coding.zero.dtype])
            self._coded[x] = codes, coding
            if self.chance.deviates(0.5):
                Builder.output(self, codes)
        return self._coded[x]

    def _through_codes(self, x: Tensor) -> Tensor:
        """Quantize and dequantize x. Its readers share a DequantizeLinear, or have one each."""
        if x not in self._dequantized or self.chance.happens():
            self._dequantized[x] = self._dequantize(*self._quantize(x))
        return self._dequantized[x]

    def _product(
        self, op: str, x: Any, weights: Any, bias: Any = None, **attributes: Any
    ) -> Tensor:
        usual_axis = _output_axis(op, attributes)
        axis = self.chance.usually(self.chance.choose(usual_axis, None), 1 - usual_axis)
        codes, coding = self._coded_weights(weights, axis)
        x_codes, x_coding = self._quantize(x)

        bias_scale = np.asarray(x_coding.scale.constant) * np.asarray(coding.scale.constant)
        bias_codes = None
        fits = bias and bias.constant is not None and bias.shape == (weights.shape[usual_axis],)
        if fits and axis in (usual_axis, None) and self.chance.happens(0.8):
            bias_codes = self._codes((bias.constant / bias_scale).clip(-1e9, 1e9), np.int32)

        has_form = op != "Gemm" and axis in (usual_axis, None) and (bias_codes or not bias)
        if has_form and x_codes.dtype == np.uint8 and self.chance.happens(0.25):
            spread = np.asarray(bias_scale.max() * 4e4)
            result = self._coding(-spread, spread, x_codes.dtype, symmetric=False)
            operands = (x_codes, *x_coding, codes, *coding, *result, bias_codes)
            return self._dequantize(super().op(f"QLinear{op}", *operands, **attributes), result)

        if bias_codes:
            scale = self.constant(bias_scale, FLOAT)
            bias = super().op("DequantizeLinear", bias_codes, scale, dtype=FLOAT, axis=0)
        weights = self._dequantize(codes, coding, axis=axis)
        return super().op(op, self._through_codes(x), weights, bias, **attributes)


class DynamicQuantizer(_Quantizer):
    """Spells a layer as an integer product, a Cast, a Mul by both scales and an Add."""

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        if op != "Gemm" and self._has_constant_weights(op, inputs):
            return self._product(op, *inputs, **attributes)
        return super().op(op, *inputs, dtype=dtype, **attributes)

    def _product(
        self, op: str, x: Any, weights: Any, bias: Any = None, **attributes: Any
    ) -> Tensor:
        axis = self.chance.choose(1, None) if op == "MatMul" else None
        codes, coding = self._coded_weights(weights, axis)
        x_codes, x_scale, x_zero = self.node(
            "DynamicQuantizeLinear", [x], [np.uint8, FLOAT, np.uint8]
        )
        operands = (x_codes, codes, x_zero, coding.zero)
        sums = self.cast(self.op(f"{op}Integer", *operands, dtype=np.int32, **attributes), FLOAT)
        if self.chance.deviates(2):
            first, second = self.chance.shuffled([x_scale, coding.scale])
            result = self.op("Mul", self.op("Mul", sums, first), second)
        else:
            result = self.op("Mul", sums, self.op("Mul", x_scale, coding.scale))
        if bias is None:
            return result
        along_channels = self.constant([1, -1] + [1] * (x.rank - 2))
        return self.op("Add", result, self.op("Reshape", bias, along_channels))


class WeightQuantizer(_Quantizer):
    """Leaves activations in float. Matrices get a scale for each block, where the opset allows."""

    def op(self, op: str, *inputs: Tensor | None, dtype: Any = None, **attributes: Any) -> Tensor:
        if self._has_constant_weights(op, inputs) and (weights := inputs[1]):
            if op == "MatMul" and self.opset >= _WORDS_AND_BLOCKS_SINCE:
                weights = self._in_blocks(weights)
            else:
                axis = self.chance.choose(0, 1, None)
                weights = self._dequantize(*self._coded_weights(weights, axis), axis=axis)
            inputs = (inputs[0], weights, *inputs[2:])
        return super().op(op, *inputs, dtype=dtype, **attributes)

    def _in_blocks(self, weights: Tensor) -> Tensor:
        values = np.asarray(weights.constant)
        axis = self.chance.usually(0, 1)
        size = self.chance.usually(self.chance.choose(16, 32), 8, 24)
        dtype = self.chance.choose(ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8)
        indices = np.arange(values.shape[axis])
        low, high = (
            end.reduceat(values, indices[::size], axis) for end in (np.minimum, np.maximum)
        )
        coding = self._coding(low, high, dtype, self.chance.happens())
        scale, zero = (
            np.array(part.constant, FLOAT).take(indices // size, axis) for part in coding
        )
        codes = self._codes(values / scale + zero, dtype)
        return self._dequantize(codes, coding, axis=axis, block_size=size)
