"""A group of nodes, as a model of its own and then as a session."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from ctypes import c_int64

import numpy as np

import epkit
from epkit.sdk import DataType, Graph, Value
from epkit_graph.ir.protos import write_tensor
from epkit_graph.load.building import INFERRED
from epkit_graph.load.export import to_onnx
from epkit_graph.load.tensors import PACKED_BITS, TensorReader, contents
from epkit_graph.load.wire import LARGE_BYTES
from epkit_onnxruntime._plugin.api import Address, Api
from epkit_onnxruntime._plugin.reading import copy_tensor


class GroupModel:
    """It has copies of its weights, since onnxruntime frees its own.

    Attributes:
        options: They hold the large weights, as external data. So a group has no limit of size.
    """

    def __init__(self, graph: Graph, options: epkit.SessionOptions) -> None:
        self.inputs = {value.name: _dtype(value) for value in graph.inputs}
        self.outputs = {value.name: _dtype(value) for value in graph.outputs}
        self.options = dataclasses.replace(options)
        self._weights = 0
        model = to_onnx(graph, self._set_aside)
        for info in (*model.graph.value_info, *model.graph.output):
            info.type.denotation = INFERRED
        self.contents: bytes = model.SerializeToString()

    def _set_aside(self, constant: Value) -> str | None:
        array = contents(constant)
        if constant.dtype is DataType.STRING or array.nbytes < LARGE_BYTES:
            return None
        if constant.dtype in PACKED_BITS:
            data = np.frombuffer(write_tensor("", array).raw_data, np.uint8)
        else:
            data = array.reshape(-1).view(np.uint8)
        self._weights += 1
        location = f"weight-{self._weights}"
        self.options.add_external_initializers_from_files_in_memory([location], [data], [data.size])
        return location


class FusedNode:
    """What the native half needs to compute one fused node.

    Attributes:
        inputs: For each input of the session, its place among the node's, and its name.
        outputs: For each output of the session, its place among the node's.
        is_plain: Whether onnxruntime and epkit number and lay out their types alike. The native
            half then calls `run` on onnxruntime's own memory, and otherwise `compute`.
    """

    def __init__(
        self, api: Api, node: Address, model: GroupModel, session: epkit.InferenceSession
    ) -> None:
        self._api = api
        self.run = session.run
        self.close = session.close
        inputs, outputs = _places(api.names("Inputs", node)), _places(api.names("Outputs", node))
        self.inputs = [(inputs[name], name) for name in model.inputs]
        self.outputs = [outputs[name] for name in model.outputs]
        dtypes = {*model.inputs.values(), *model.outputs.values()}
        self.is_plain = dtypes.isdisjoint([DataType.STRING, DataType.FLOAT8E8M0, *PACKED_BITS])

    def compute(self, context: Address) -> None:
        api, feeds = self._api, {}
        for place, name in self.inputs:
            tensor = copy_tensor(api, api.get("KernelContext_GetInput", context, place))
            feeds[name] = contents(TensorReader().dense(name, tensor))
        for place, array in zip(self.outputs, self.run(None, feeds), strict=True):
            shape = (c_int64 * array.ndim)(*array.shape)
            value = api.get("KernelContext_GetOutput", context, place, shape, array.ndim)
            tensor = write_tensor("", array)
            if tensor.data_type == DataType.STRING:
                api.fill_strings(value, tensor.string_data)
            else:
                api.bytes_of(value)[:] = np.frombuffer(tensor.raw_data, np.uint8)


def _dtype(value: Value) -> DataType:
    assert value.dtype is not None
    return value.dtype


def _places(names: Sequence[str]) -> Mapping[str, int]:
    return {name: place for place, name in enumerate(names)}
