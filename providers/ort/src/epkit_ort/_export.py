"""Writing partitions for onnxruntime. Importing this module imports onnx."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping

import onnx
from blake3 import blake3
from google.protobuf.message import EncodeError

import epkit_toolkit as toolkit
from epkit import sdk
from epkit_ort import _library
from epkit_ort._model import Model
from epkit_ort._tensors import stored_bytes

# Smaller constants stay in the model, where shape inference can read them.
_MIN_EXTERNAL_ELEMENTS = 1024


def model_of(partition: sdk.Graph, *, is_alone: bool, needs_digest: bool) -> Model:
    proto, weights = to_onnx(partition)

    def read_weights() -> dict[str, memoryview]:
        return {name: stored_bytes(_contents(value)) for name, value in weights.items()}

    digest = ""
    if needs_digest:  # TensorRT finds its cached engines by the graph's names, and not its weights.
        hasher = blake3(serialized(proto))
        for value in weights.values():
            hasher.update(stored_bytes(_contents(value)))
        digest = hasher.hexdigest(8)
        proto.graph.name = f"epkit_{digest}"
    return Model(
        skeleton=serialized(proto),
        read_weights=read_weights,
        inputs={info.name: info.type.tensor_type.elem_type for info in proto.graph.input},
        outputs={info.name: info.type.tensor_type.elem_type for info in proto.graph.output},
        nodes=dict(_node_names(partition)),
        digest=digest,
        is_alone=is_alone,
    )


def to_onnx(graph: sdk.Graph) -> tuple[onnx.ModelProto, Mapping[str, sdk.Value]]:
    """The graph as a model, and the constants that are its external data, by their files."""
    weights: dict[str, sdk.Value] = {}

    def locate(constant: sdk.Value) -> str | None:
        count = math.prod(size for size in constant.shape or () if isinstance(size, int))
        if count < _MIN_EXTERNAL_ELEMENTS or constant.dtype is sdk.DataType.STRING:
            return None
        name = f"weight{len(weights)}"
        weights[name] = constant
        return name

    # The nodes mean the same in any opset from their own versions up to the model's.
    opsets = {**graph.opsets, "": min(graph.opsets.get("", 1), newest_opset())}
    model = toolkit.to_onnx(dataclasses.replace(graph, opsets=opsets), locate=locate)
    _declare_conditions(model.graph)
    return model, weights


def serialized(proto: onnx.ModelProto) -> bytes:
    try:
        return proto.SerializeToString()
    except (EncodeError, ValueError) as error:
        raise sdk.CompileError(f"apart from its weights, it is over 2 GB: {error}") from error


@functools.cache
def newest_opset() -> int:
    runtime = _library.load()
    kernels = (each for each in runtime.get_all_opkernel_def() if not each.domain)
    return int(max(each.version_range[0] for each in kernels))


def _declare_conditions(graph: onnx.GraphProto) -> None:
    """onnxruntime runs no Loop whose body leaves the rank of its condition open."""
    for node in graph.node:
        for body in (each.g for each in node.attribute if each.HasField("g")):
            if node.op_type == "Loop" and not node.domain:
                body.input[1].type.tensor_type.shape.SetInParent()
            _declare_conditions(body)


def _node_names(graph: sdk.Graph) -> Iterator[tuple[str, str]]:
    for node in graph.nodes:
        yield node.name, next((value.name for value in node.writes()), "")
        for body in node.bodies():
            yield from _node_names(body)


def _contents(constant: sdk.Value) -> sdk.Array:
    array = constant.constant
    assert array is not None
    return array
