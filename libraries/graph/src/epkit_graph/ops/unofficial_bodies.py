"""What the operators of `unofficial_schemas` compute, in standard operators.

A provider then needs no kernel for them. The bodies use old opsets, as their models do.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from epkit_graph.ir.graph import Node
from epkit_graph.ir.protos import write_tensor
from epkit_graph.ir.types import DataType

_OPSET = 9
_TO_THE_END = 2**63 - 1


class _Body:
    """A function under construction. Values are known by their names."""

    def __init__(self, call: Node, dtype: DataType) -> None:
        self.inputs = [f"i{index}" for index in range(len(call.inputs))]
        self.x = self.inputs[0]
        self.rank = call.inputs[0].rank if call.inputs[0] else None
        self.opset = _OPSET
        self.nodes: list[onnx.NodeProto] = []
        self._dtype = dtype

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{op_type}_{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def constant(self, numbers: float | Sequence[float], dtype: DataType | None = None) -> str:
        """By default of the type of the first input."""
        with np.errstate(over="ignore"):
            array = np.array(numbers, (dtype or self._dtype).numpy)
        return self.op("Constant", value=write_tensor("", array))

    def times(self, value: str, factor: float) -> str:
        return self.op("Mul", value, self.constant(factor))


def unofficial_body(call: Node) -> onnx.FunctionProto | None:
    """`None` for the layer norms, which providers know, and while the input's type is unknown."""
    define, x = _DEFINITIONS.get(call.op), call.input(0)
    if define is None or x is None or x.dtype is None:
        return None
    body = _Body(call, x.dtype)
    output = define(body, call.attributes)
    imports = [onnx.helper.make_opsetid("", body.opset)]
    return onnx.helper.make_function("", call.op_type, body.inputs, [output], body.nodes, imports)


def _affine(body: _Body, attributes: Mapping[str, Any]) -> str:
    scaled = body.times(body.x, attributes["alpha"])
    return body.op("Add", scaled, body.constant(attributes["beta"]))


def _copy(body: _Body, attributes: Mapping[str, Any]) -> str:
    return body.op("Identity", body.x)


def _crop(body: _Body, attributes: Mapping[str, Any]) -> str:
    left, top, right, bottom = attributes["border"]
    where = {"axes": [2, 3], "starts": [top, left]}
    if not attributes.get("scale"):
        return body.op(
            "Slice", body.x, ends=[-bottom or _TO_THE_END, -right or _TO_THE_END], **where
        )
    height, width = attributes["scale"]
    ends = [min(end, _TO_THE_END) for end in (top + height, left + width)]
    part = body.op("Slice", body.x, ends=ends, **where)
    # Slice would let a part that reaches beyond the image come out smaller. Reshape fails on it.
    return body.op("Reshape", part, body.constant([0, 0, height, width], DataType.INT64))


def _dynamic_slice(body: _Body, attributes: Mapping[str, Any]) -> str:
    body.opset = 10  # In which Slice took its place.
    return body.op("Slice", *body.inputs)


def _image_scaler(body: _Body, attributes: Mapping[str, Any]) -> str:
    scale, bias = attributes["scale"], attributes.get("bias")
    if not bias:
        return body.times(body.x, scale)
    # Unlike Add, this finds the channels at any rank, and checks that there is a bias for each.
    scales, means, variances = (body.constant([each] * len(bias)) for each in (scale, 0, 1))
    parameters = (scales, body.constant(bias), means, variances)
    return body.op("BatchNormalization", body.x, *parameters, epsilon=0.0)


def _mean_variance_normalization(body: _Body, attributes: Mapping[str, Any]) -> str:
    axes = [0, 1, 2, 3] if attributes["across_channels"] else [0, 2, 3]
    axes = [axis for axis in axes if not body.rank or axis < body.rank]
    if attributes["normalize_variance"]:
        return body.op("MeanVarianceNormalization", body.x, axes=axes)
    return body.op("Sub", body.x, body.op("ReduceMean", body.x, axes=axes))


def _scale(body: _Body, attributes: Mapping[str, Any]) -> str:
    return body.times(body.x, attributes["scale"])


def _scaled(function: str) -> Callable[[_Body, Mapping[str, Any]], str]:
    """`alpha * function(beta * x)`"""

    def define(body: _Body, attributes: Mapping[str, Any]) -> str:
        result = body.op(function, body.times(body.x, attributes["beta"]))
        return body.times(result, attributes["alpha"])

    return define


def _thresholded_relu(body: _Body, attributes: Mapping[str, Any]) -> str:
    is_above = body.op("Greater", body.x, body.constant(attributes["alpha"]))
    return body.op("Where", is_above, body.x, body.constant(0))


_DEFINITIONS: Mapping[str, Callable[[_Body, Mapping[str, Any]], str]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _mean_variance_normalization,
    "MemcpyFromHost": _copy,
    "MemcpyToHost": _copy,
    "ParametricSoftplus": _scaled("Softplus"),
    "Scale": _scale,
    "ScaledTanh": _scaled("Tanh"),
    "ThresholdedRelu": _thresholded_relu,
}
