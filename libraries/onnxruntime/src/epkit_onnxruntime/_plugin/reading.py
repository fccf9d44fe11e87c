"""onnxruntime's graph, read back into an ONNX model. No call of its API gives one."""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Iterable, Mapping
from ctypes import byref, c_bool, c_char_p, c_int, c_int64, c_size_t
from typing import Any

import numpy as np
import onnx

from epkit.errors import SessionClosed
from epkit.sdk import Array, DataType, TensorType
from epkit_graph.ir.names import Names
from epkit_graph.ir.protos import text, write_type
from epkit_graph.load.building import INFERRED
from epkit_graph.load.model import Model, read_model
from epkit_graph.load.storage import ExternalFiles, aligned_bytes
from epkit_onnxruntime._plugin.api import Address, Api, HostError

_OPAQUE_DOMAIN = "epkit.onnxruntime"
_DOMAINS_WITH_SHAPE_RULES = ("", "ai.onnx.ml", "com.microsoft")
_IR_VERSION = 10

_Kind = onnx.AttributeProto
# By `OrtOpAttrType`, which numbers them otherwise.
_ATTRIBUTE_KINDS = {
    1: _Kind.INT,
    2: _Kind.INTS,
    3: _Kind.FLOAT,
    4: _Kind.FLOATS,
    5: _Kind.STRING,
    6: _Kind.STRINGS,
    8: _Kind.TENSOR,
}


class HostGraph:
    """A graph that onnxruntime has offered. Close it before returning to onnxruntime.

    Attributes:
        addresses: Of the nodes, by their names, which are made unique.
        will_be_inlined: onnxruntime is going to copy this body, and cannot copy a fused node.
        taken: The names of the nodes that an earlier provider has.
        withheld: For other nodes that a provider cannot have, the reason.
    """

    def __init__(self, api: Api, graph: Address) -> None:
        self._api = api
        parent = api.get("Graph_GetParentNode", graph)
        self.is_body = bool(parent)
        self.will_be_inlined = self.is_body and not _has_kernel(api, parent)
        self.name = api.path("Graph_GetModelPath", graph) or api.text("Graph_GetName", graph)
        self.addresses: dict[str, Address] = {}
        self.taken: set[str] = set()
        self.withheld: dict[str, str] = {}
        self._values: dict[str, Address] = {}
        self._files = ExternalFiles(None)
        self._model = onnx.ModelProto(ir_version=_IR_VERSION)

        nodes = api.members("Graph", "Nodes", graph)
        given = [api.text("Node_GetName", node) for node in nodes]
        names = Names(given)
        for node, name in zip(nodes, given, strict=True):
            op_type = api.text("Node_GetOperatorType", node)
            self._read_node(node, names.take(name) if name else names.invent(op_type), op_type)
        self._read_sources()
        self._outputs = set(self._names(api.members("Graph", "Outputs", graph)))
        self._read_opsets(graph)

    def load(self) -> Model:
        """The nodes that are withheld stand there as operators that nobody knows.

        onnxruntime merges what a model declares into its shapes, and that may be stale. So it is
        believed only about the model's inputs, which it checks, and about ranks.
        """
        graph = self._model.graph
        del graph.value_info[:], graph.output[:]
        for node in graph.node:
            if node.name in self.withheld:
                node.domain = _OPAQUE_DOMAIN
                del node.attribute[:]
            for name in filter(None, node.output):
                declared = write_type(_rank_only(self._api.type_of(self._values[name])))
                if node.domain not in _DOMAINS_WITH_SHAPE_RULES:
                    declared.denotation = INFERRED
                infos = graph.output if name in self._outputs else graph.value_info
                infos.add(name=name, type=declared)
        return read_model(self._model, self._files, None)

    def withhold_alike(self, name: str, reason: str) -> None:
        """Withhold a node, and all others of its operator."""
        ops = {node.name: (node.domain, node.op_type) for node in self._model.graph.node}
        self.withheld |= {each: reason for each, op in ops.items() if op == ops[name]}

    def ops(self) -> Mapping[str, str]:
        return {node.name: node.op_type for node in self._model.graph.node}

    def close(self) -> None:
        self._files.close()

    def _read_node(self, node: Address, name: str, op_type: str) -> None:
        api = self._api
        self.addresses[name] = node
        proto = self._model.graph.node.add(
            name=name,
            op_type=op_type,
            domain=api.text("Node_GetDomain", node),
            input=self._names(api.members("Node", "Inputs", node)),
            output=self._names(api.members("Node", "Outputs", node)),
        )
        if api.text("Node_GetEpName", node):
            self.taken.add(name)
        if api.count("Node_GetNumSubgraphs", node):
            proto.input.extend(self._names(api.members("Node", "ImplicitInputs", node)))
            self.withheld[name] = "onnxruntime drives it, and offers its bodies by themselves"
            return
        try:
            proto.attribute.extend(map(self._attribute, api.members("Node", "Attributes", node)))
        except HostError as error:
            self.withheld[name] = f"an attribute cannot be read: {error}"

    def _names(self, values: Iterable[Address | None]) -> list[str]:
        names = []
        for value in values:
            names.append(self._api.text("GetValueInfoName", value) if value else "")
            if value and names[-1]:
                self._values[names[-1]] = value
        return names

    def _attribute(self, attribute: Address) -> onnx.AttributeProto:
        api = self._api
        name = api.text("OpAttr_GetName", attribute)
        number = api.get("OpAttr_GetType", attribute, kind=c_int)
        if (kind := _ATTRIBUTE_KINDS.get(number)) is None:
            raise HostError(f"{name!r} is of a type that onnxruntime does not pass on")
        value: Any
        if kind == _Kind.TENSOR:
            tensor = api.get("OpAttr_GetTensorAttributeAsOrtValue", attribute)
            try:
                value = copy_tensor(api, tensor)
            finally:
                api.invoke("ReleaseValue", tensor)
        else:
            size = c_size_t()
            with contextlib.suppress(HostError):  # It fails for want of room, and says how much.
                api.call("ReadOpAttr", attribute, number, None, 0, byref(size))
            data = ctypes.create_string_buffer(size.value)
            api.call("ReadOpAttr", attribute, number, data, len(data), byref(size))
            value = _decode_attribute(kind, data.raw)
        return onnx.helper.make_attribute(name, value, attr_type=kind)

    def _read_sources(self) -> None:
        """What no node computes is a constant or an input, even if an outer graph has it."""
        api, graph = self._api, self._model.graph
        computed = {name for node in graph.node for name in node.output}
        for name, value in self._values.items():
            if name in computed:
                continue
            declared = api.type_of(value)
            if declared and api.get("ValueInfo_IsConstantInitializer", value, kind=c_bool):
                tensor = api.get("ValueInfo_GetInitializerValue", value)
                graph.initializer.append(self._initializer(name, tensor))
            else:
                declared = _rank_only(declared) if self.is_body else declared
                graph.input.add(name=name, type=write_type(declared))

    def _initializer(self, name: str, value: Address) -> onnx.TensorProto:
        """Numbers stay in onnxruntime's memory until somebody asks for them."""
        dtype, shape = self._api.layout_of(value)
        if dtype is DataType.STRING:
            return copy_tensor(self._api, value, name)
        self._files.opened[name] = _LentStorage(self._api.bytes_of(value))
        tensor = onnx.TensorProto(
            name=name, data_type=dtype, dims=shape, data_location=onnx.TensorProto.EXTERNAL
        )
        tensor.external_data.add(key="location", value=name)
        return tensor

    def _read_opsets(self, graph: Address) -> None:
        count = self._api.count("Graph_GetNumOperatorSets", graph)
        domains, versions = (c_char_p * count)(), (c_int64 * count)()
        self._api.call("Graph_GetOperatorSets", graph, domains, versions, count)
        used = {"", *(node.domain for node in self._model.graph.node)}
        for domain, version in sorted(zip(map(text, domains), versions, strict=True)):
            if domain in used:
                self._model.opset_import.add(domain=domain, version=version)


class _LentStorage:
    """A weight in onnxruntime's memory. Reading copies, since a provider may keep what it reads."""

    def __init__(self, data: Array) -> None:
        self._data: Array | None = data
        self.size = len(data)

    def read(self, offset: int, length: int, alignment: int = 1) -> Array:
        if self._data is None:
            raise SessionClosed("onnxruntime has taken its graph back, with the weights")
        copy = aligned_bytes(length)
        copy[:] = self._data[offset : offset + length]
        return copy

    def digest(self) -> str:
        raise NotImplementedError("nothing that is made from this graph is cached")

    def close(self) -> None:
        self._data = None


def _has_kernel(api: Api, parent: Address) -> bool:
    """Of a node with bodies. onnxruntime replaces any other, such as SequenceMap, by a function."""
    is_own = api.text("Node_GetDomain", parent) == "com.microsoft"
    return is_own or api.text("Node_GetOperatorType", parent) in ("If", "Loop", "Scan")


def copy_tensor(api: Api, value: Address, name: str = "") -> onnx.TensorProto:
    dtype, shape = api.layout_of(value)
    tensor = onnx.TensorProto(name=name, data_type=dtype, dims=shape)
    if dtype is DataType.STRING:
        tensor.string_data.extend(api.strings_of(value, shape))
    else:
        tensor.raw_data = api.bytes_of(value).tobytes()
    return tensor


def _decode_attribute(kind: int, data: bytes) -> Any:
    if kind == _Kind.STRING:
        return data
    if kind == _Kind.STRINGS:
        return data.split(b"\0")[:-1]
    numbers = np.frombuffer(data, np.int64 if kind in (_Kind.INT, _Kind.INTS) else np.float32)
    return numbers.tolist() if kind in (_Kind.INTS, _Kind.FLOATS) else numbers.item()


def _rank_only(declared: TensorType | None) -> TensorType | None:
    """Not even that for a scalar, which is what some exporters write for an unknown rank."""
    if declared is None:
        return None
    return TensorType(declared.dtype, (None,) * len(declared.shape) if declared.shape else None)
