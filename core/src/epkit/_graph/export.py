"""Writes a graph as an ONNX model, for tools that take nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import onnx

from epkit._graph.ir import Graph, Node, Value
from epkit._graph.names import Names
from epkit._graph.protos import write_attribute, write_tensor, write_type
from epkit._graph.schemas import find_operator
from epkit._graph.tensors import contents

_FIRST_IR_WITH_UNLISTED_INITIALIZERS = 4


def to_onnx(graph: Graph) -> onnx.ModelProto:
    """A model that computes `graph`, with the constants as initializers and all known types.

    Its inputs are the graph's inputs and then its captures. Values keep their names, unless two
    share one. Protobuf holds at most 2 GB, so the result of a larger graph cannot be serialised.
    """
    model = onnx.ModelProto(producer_name="epkit")
    writer = _Writer()
    writer.write(graph, (*graph.inputs, *graph.captures), model.graph)
    for value in writer.constants:
        model.graph.initializer.append(write_tensor(writer.name(value), contents(value)))

    opsets = {domain: graph.opsets.get(domain, 0) for domain in ("", *writer.versions)}
    for domain, opset in opsets.items():
        if version := max(opset, writer.versions.get(domain, 0)):
            model.opset_import.add(domain=domain, version=version)
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(needed, _FIRST_IR_WITH_UNLISTED_INITIALIZERS)
    return model


def node_stub(node: Node) -> onnx.NodeProto:
    """The node alone with every attribute spelt out, its values named `i0`, `o0` and so on."""
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"i{index}" if value else "" for index, value in enumerate(node.inputs)],
        output=[f"o{index}" if value else "" for index, value in enumerate(node.outputs)],
    )
    _write_attributes(node, proto, _Writer().write_body, keep_defaults=True)
    return proto


class _Writer:
    def __init__(self) -> None:
        self.constants: list[Value] = []
        self.versions: dict[str, int] = {}
        self._names: dict[Value, str] = {}
        self._unique = Names()

    def name(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value not in self._names:
            self._names[value] = self._unique.take(value.name or "value")
            if value.is_constant:
                self.constants.append(value)
        return self._names[value]

    def write(self, graph: Graph, inputs: Iterable[Value], proto: onnx.GraphProto) -> None:
        proto.name = graph.name or "graph"
        proto.input.extend(map(self._value_info, inputs))
        proto.output.extend(map(self._value_info, graph.outputs))
        for node in graph.nodes:
            self.versions[node.domain] = max(node.version, self.versions.get(node.domain, 0))
            written = proto.node.add(
                name=node.name,
                op_type=node.op_type,
                domain=node.domain,
                input=map(self.name, node.inputs),
                output=map(self.name, node.outputs),
            )
            _write_attributes(node, written, self.write_body, keep_defaults=False)
            inner = (value for value in node.writes() if value.type and not graph.is_output(value))
            proto.value_info.extend(map(self._value_info, inner))

    def write_body(self, body: Graph, proto: onnx.GraphProto) -> None:
        self.write(body, body.inputs, proto)
        # Other runtimes want each output of a body to be computed inside it, once.
        computed: set[Value] = set()
        for value, info in zip(body.outputs, proto.output, strict=True):
            if body.producer(value) is None or value in computed:
                source, info.name = info.name, self._unique.invent(info.name)
                proto.node.add(op_type="Identity", input=[source], output=[info.name])
            computed.add(value)

    def _value_info(self, value: Value) -> onnx.ValueInfoProto:
        value_type = write_type(value.type) if value.type else None
        return onnx.ValueInfoProto(name=self.name(value), type=value_type)


def _write_attributes(
    node: Node,
    proto: onnx.NodeProto,
    write_body: Callable[[Graph, onnx.GraphProto], None],
    *,
    keep_defaults: bool,
) -> None:
    operator = find_operator(node.domain, node.op_type, node.version)
    kinds = operator.attribute_kinds if operator else {}
    defaults: Any = operator.defaults if operator and not keep_defaults else {}
    for name, value in node.attributes.items():
        if isinstance(value, Graph):
            write_body(value, proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g)
        elif name not in defaults or defaults[name] != value:
            proto.attribute.append(write_attribute(name, value, kinds.get(name)))
