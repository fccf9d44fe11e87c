"""OpenVINO's runtime as a provider: each partition goes to it as an ONNX model of its own."""

from __future__ import annotations

import functools
import importlib.util
import io
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

import epkit_toolkit as toolkit
from epkit import sdk

# Operators on which OpenVINO passes the conformance kit. It takes many more.
FLOAT_OPERATORS = frozenset(
    {"Add", "Conv", "Div", "Erf", "Gemm", "GlobalAveragePool", "MatMul", "Mul", "Pow", "ReduceMean"}
    | {"Relu", "Sigmoid", "Softmax", "Sqrt", "Sub", "Tanh"}
)
# OpenVINO holds int64 in 32 bits, so those tensors may be moved but not computed with.
MOVING_OPERATORS = frozenset(
    {"Cast", "Concat", "Flatten", "Gather", "Reshape", "Shape", "Slice", "Transpose", "Unsqueeze"}
)
_TYPES = (sdk.DataType.FLOAT, sdk.DataType.INT64)
_INT32 = np.iinfo(np.int32)


@functools.cache
def _core() -> Any:
    import openvino

    return openvino.Core()


@sdk.hookimpl
def epkit_describe() -> sdk.Description:
    return sdk.Description(api_version=1, survives_fork=False)


@sdk.hookimpl
def epkit_devices() -> Sequence[sdk.Device] | sdk.Unavailable:
    if importlib.util.find_spec("openvino") is None:
        return sdk.Unavailable("OpenVINO is not installed", "pip install --no-deps openvino")
    name = _core().get_property("CPU", "FULL_DEVICE_NAME").strip()
    build = _core().get_versions("CPU")["CPU"].build_number
    return [sdk.Device(name, identity=f"{name} {build}")]


@sdk.hookimpl
def epkit_capability(
    graph: sdk.Graph, nodes: Sequence[sdk.Node]
) -> Iterator[sdk.Claim | sdk.Refusal]:
    for node in nodes:
        reason = _refusal(node) or _wrong_fusion(graph, node)
        yield sdk.Claim(node) if reason is None else sdk.Refusal(node, reason)


def _refusal(node: sdk.Node) -> str | None:
    values = [*node.reads(), *node.writes()]
    if node.op not in FLOAT_OPERATORS | MOVING_OPERATORS:
        return "this operator is not on the provider's list"
    if any(value.dtype not in _TYPES for value in values):
        return "only float and int64 tensors are supported"
    if any(value.shape is None or 0 in value.shape for value in values):
        return "ranks must be known, and tensors not empty"
    if node.op == "Unsqueeze" and not all(v.is_constant for v in node.inputs[1:] if v):
        return "the axes must be constant"
    operands = node.inputs[:1] if node.op == "ReduceMean" else node.inputs
    if node.op in FLOAT_OPERATORS and any(v and v.dtype is sdk.DataType.INT64 for v in operands):
        return "OpenVINO computes int64 in 32 bits"
    if node.op == "Cast" and values[-1].dtype is sdk.DataType.INT64:
        return "OpenVINO computes int64 in 32 bits"
    # A Slice's bounds need no check: clamping them to 32 bits does not change their meaning.
    moved = [value for value in node.reads() if node.op != "Slice" or value is node.input(0)]
    if any(v.dtype is sdk.DataType.INT64 and _is_too_wide(v.constant) for v in moved):
        return "a constant does not fit in 32 bits"
    return None


def _wrong_fusion(graph: sdk.Graph, node: sdk.Node) -> str | None:
    """The near misses that OpenVINO's own fusions get wrong, as the suite `fusion` shows."""
    drops_axes = node.op == "ReduceMean" and not node.attributes["keepdims"]
    if drops_axes and any(n.op in ("Add", "Sub", "Sqrt") for n in graph.consumers(node.output())):
        return "OpenVINO may take a mean without keepdims for part of a norm"
    rank = max((value.rank or 0 for value in node.reads() if not value.is_constant), default=0)
    numbers = (v for v in node.reads() if v.is_constant and set(v.shape or ()) == {1})
    if node.op in ("Add", "Div", "Mul") and rank and any((v.rank or 0) > rank for v in numbers):
        return "OpenVINO's fusions may lose an axis that a constant adds"
    return None


def _is_too_wide(array: sdk.Array | None) -> bool:
    if array is None or array.dtype != np.int64:
        return False
    return bool(np.any((array < _INT32.min) | (array > _INT32.max)))


class _Executable:
    def __init__(self, compiled: Any) -> None:
        self._compiled = compiled
        self._request = compiled.create_infer_request()

    def __call__(self, inputs: Sequence[sdk.Array], context: sdk.RunContext, /) -> list[sdk.Array]:
        if any(map(_is_too_wide, inputs)):
            raise sdk.InvalidInput("an int64 input does not fit in OpenVINO's 32 bits")
        try:
            return list(self._request.infer(list(inputs)).to_tuple())
        except RuntimeError as error:  # On the host, only shapes that do not fit can fail.
            raise sdk.InvalidInput(_last_line(error)) from error

    def serialize(self) -> bytes:
        stream = io.BytesIO()
        self._compiled.export_model(stream)
        return stream.getvalue()


@sdk.hookimpl
def epkit_compile(partition: sdk.Partition, settings: sdk.Settings) -> sdk.Executable:
    try:
        model = _core().read_model(toolkit.to_onnx(partition).SerializeToString())
        return _Executable(_core().compile_model(model, "CPU", _config(settings)))
    except RuntimeError as error:
        raise sdk.CompileError(_last_line(error)) from error


@sdk.hookimpl
def epkit_load(data: memoryview, settings: sdk.Settings) -> sdk.Executable:
    try:
        return _Executable(_core().import_model(io.BytesIO(data), "CPU", _config(settings)))
    except RuntimeError as error:
        raise sdk.CompileError(_last_line(error)) from error


def _config(settings: sdk.Settings) -> dict[str, object]:
    # By default, OpenVINO computes in 16 bits on processors that support it.
    return {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": settings.threads}


def _last_line(error: Exception) -> str:
    """OpenVINO's messages start with a trail of source locations."""
    return str(error).strip().rpartition("\n")[2]
