"""Workarounds for operators that onnx.reference gets right only if it is called differently."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from epkit.sdk import Node
from epkit_graph import ResizedAxis, compute_shape_arithmetic, operand, resized_axes
from epkit_reference._faults import short_axis_fault
from epkit_reference._kernels import Kernel, NotImplementedHere, make_kernel

_BEYOND_EVERY_CODE = 1 << 20


def corrected_kernel(node: Node) -> Kernel:
    """Raises `NotImplementedHere`, like `make_kernel`."""
    return _CORRECTIONS.get(node.op, make_kernel)(node)


def _in_numpy(node: Node) -> Kernel:
    """onnx.reference neither skips Concat's empty inputs nor treats empty axes as absent."""
    stated = operand(node, 1) if "axes" in node.attributes else None
    extra = [stated.constant] if stated else []
    return lambda inputs: [compute_shape_arithmetic(node, [*inputs, *extra])]


def _keeping_nans(kernel: Kernel, positions: Sequence[int], mark: int = 1) -> Kernel:
    """For a kernel that skips NaNs in the inputs at `positions`, or takes them for padding.

    It runs once more, on zeros with a `mark` for each NaN, to find the results that NaNs reach.
    """

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        if not any(np.isnan(inputs[at]).any() for at in positions):
            return kernel(inputs)
        numbers, marks = list(inputs), list(inputs)
        for at in positions:
            is_nan = np.isnan(inputs[at])
            numbers[at] = np.where(is_nan, np.zeros_like(inputs[at]), inputs[at])
            marks[at] = (is_nan * mark).astype(inputs[at].dtype)
        reached, *indices_of_nans = kernel(marks)
        pairs = zip((np.nan, *indices_of_nans), kernel(numbers), strict=True)
        return [np.where(reached != 0, *pair) for pair in pairs]

    return run


def _pool(node: Node) -> Kernel:
    kernel = _keeping_nans(make_kernel(node), [0])

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        if fault := short_axis_fault(node, inputs[0].shape):
            raise NotImplementedError(f"onnx.reference {fault}")
        return kernel(inputs)

    return run


def _quantize(node: Node) -> Kernel:
    """onnx.reference converts to int32 before it saturates, so a huge quotient wraps around."""
    kernel = make_kernel(node)
    result = node.output()
    if result is None or "int" not in str(result.dtype):
        return kernel
    axis, block_size = node.attributes.get("axis", 1), node.attributes.get("block_size", 0)

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        x, scale = inputs[0], np.abs(inputs[1].astype(np.float64))
        if scale.size == 1:
            scale = scale.reshape(())
        elif block_size:
            scale = scale.take(np.arange(x.shape[axis]) // block_size, axis)
        else:
            scale = scale.reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
        limit = scale * _BEYOND_EVERY_CODE
        return kernel([np.clip(x.astype(np.float64), -limit, limit).astype(x.dtype), *inputs[1:]])

    return run


def _roi_align(node: Node) -> Kernel:
    kernel = make_kernel(node)
    return _keeping_nans(kernel, [0]) if node.attributes["mode"] == "max" else kernel


def _scatter_elements(node: Node) -> Kernel:
    kernel = make_kernel(node)
    mark = {"max": 1, "min": -1}.get(node.attributes.get("reduction", "none"))
    return _keeping_nans(kernel, [0, 2], mark) if mark else kernel


def _by_rows(*positions: int) -> Callable[[Node], Kernel]:
    """A vector at one of `positions` has a value per row, but numpy would broadcast per column."""

    def correct(node: Node) -> Kernel:
        kernel = make_kernel(node)
        present = [position for position, value in enumerate(node.inputs) if value]

        def run(inputs: Sequence[Any]) -> Sequence[Any]:
            return kernel(
                [
                    array[:, None] if at in positions and array.ndim == 1 < array.size else array
                    for at, array in zip(present, inputs, strict=True)
                ]
            )

        return run

    return correct


def _resize(node: Node) -> Kernel:
    """onnx.reference treats a scale as exact, though the exporter has rounded it to float32."""
    kernel = make_kernel(node)
    present = [position for position, value in enumerate(node.inputs) if value]

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        given = dict(zip(present, inputs, strict=True))
        if 2 not in given or not given[2].size:
            return kernel(inputs)
        axes = resized_axes(node, given[0].shape, given.get(1), given[2])
        if node.attributes["mode"] == "nearest" and not any(a.extrapolated().any() for a in axes):
            return [given[0][np.ix_(*(axis.nearest() for axis in axes))]]
        chosen = node.attributes.get("axes") or range(len(axes))
        given[2] = np.array([_sufficient_scale(axes[at]) for at in chosen])
        return kernel(list(given.values()))

    return run


def _sufficient_scale(axis: ResizedAxis) -> float:
    """The scale, raised slightly if the exact product is less than the intended length."""
    if axis.size * axis.scale >= axis.new_size:
        return axis.scale
    return math.nextafter(axis.new_size / axis.size, math.inf)


def _upsample(node: Node) -> Kernel:
    """onnx.reference only repeats elements a whole number of times. Its Resize does the rest."""
    scales = operand(node, 1)
    if scales is None:
        raise NotImplementedHere("onnx.reference lacks the Upsample of opsets before 7")
    attributes = {
        "mode": node.attributes["mode"],
        "coordinate_transformation_mode": "asymmetric",
        "nearest_mode": "floor",
    }
    inputs = (node.input(0), None, scales)
    kernel = _resize(
        dataclasses.replace(
            node, op_type="Resize", version=13, inputs=inputs, attributes=attributes
        )
    )
    extra = [] if node.input(1) else [scales.constant]
    return lambda inputs: kernel([*inputs, *extra])


def _one_hot(node: Node) -> Kernel:
    """Before opset 11 a negative index is out of range. onnx.reference counts it from the end."""
    kernel = make_kernel(node)

    def run(inputs: Sequence[Any]) -> Sequence[Any]:
        indices, depth, values = inputs[0].astype(np.int64), *inputs[1:]
        return kernel([np.where(indices < 0, int(depth.item()), indices), depth, values])

    return run if node.version < 11 else kernel


def _layer_norm(node: Node) -> Kernel:
    """onnxruntime accepts it in opsets before 17, and onnx.reference does not."""
    return make_kernel(dataclasses.replace(node, version=max(node.version, 17)))


def _simplified_layer_norm(node: Node) -> Kernel:
    if node.output(1):
        raise NotImplementedHere("onnx.reference gives no statistics of an RMS normalization")
    outputs = node.outputs[:1]
    return make_kernel(
        dataclasses.replace(node, op_type="RMSNormalization", version=23, outputs=outputs)
    )


_CORRECTIONS: Mapping[str, Callable[[Node], Kernel]] = {
    "AveragePool": _pool,
    "Concat": _in_numpy,
    "LayerNormalization": _layer_norm,
    "LpPool": _pool,
    "MatMulInteger": _by_rows(2),
    "MaxPool": _pool,
    "OneHot": _one_hot,
    "QLinearMatMul": _by_rows(1, 2, 6, 7),
    "QuantizeLinear": _quantize,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "ScatterElements": _scatter_elements,
    "SimplifiedLayerNormalization": _simplified_layer_norm,
    "Squeeze": _in_numpy,
    "Upsample": _upsample,
}
