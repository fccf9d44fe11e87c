"""Writes a graph as an ONNX model, for tools that take nothing else."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import onnx

from epkit_graph.errors import CompileError
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.names import Names
from epkit_graph.ir.protos import write_attribute, write_tensor, write_type
from epkit_graph.load.tensors import contents
from epkit_graph.ops.operands import REDEFINED, moved_attributes, operands
from epkit_graph.ops.schemas import find_operator

_FIRST_IR_WITH_UNLISTED_INITIALIZERS = 4


def to_onnx(graph: Graph, locate: Callable[[Value], str | None] | None = None) -> onnx.ModelProto:
    """See `epkit_graph.to_onnx`."""
    model = onnx.ModelProto(producer_name="epkit")
    opsets = {"": graph.opsets.get("", 1)}
    for node in _all_nodes(graph):
        so_far = opsets.get(node.domain) or graph.opsets.get(node.domain, 1)
        opsets[node.domain] = max(node.version, so_far)
    writer = _Writer(opsets=opsets)
    writer.write(graph, (*graph.inputs, *graph.captures), model.graph)
    for constant, users in writer.constants.items():
        name = writer.names[constant]
        if locate is not None and (location := locate(constant)) is not None:
            model.graph.initializer.append(_external_tensor(name, constant, location))
        else:
            home = users[0] if len(users) == 1 else model.graph
            home.initializer.append(write_tensor(name, contents(constant)))

    for domain, opset in opsets.items():
        model.opset_import.add(domain=domain, version=opset)
    needed = onnx.helper.find_min_ir_version_for(model.opset_import, ignore_unknown=True)
    model.ir_version = max(needed, _FIRST_IR_WITH_UNLISTED_INITIALIZERS)
    return model


def node_stub(node: Node) -> tuple[onnx.NodeProto, dict[str, Value]]:
    """The node alone, and by name the captures and constants that its bodies refer to.

    Its inputs and outputs are named `i0`, `o0` and so on, and no name in a body can be mistaken
    for one in a function of the specification.
    """
    proto = onnx.NodeProto(
        op_type=node.op_type,
        domain=node.domain,
        input=[f"i{index}" if value else "" for index, value in enumerate(node.inputs)],
        output=[f"o{index}" if value else "" for index, value in enumerate(node.outputs)],
    )
    writer = _Writer(prefix="body/")
    writer.write_attributes(node, proto, keep_defaults=True)
    return proto, {writer.names[value]: value for value in (*node.captures, *writer.constants)}


def _external_tensor(name: str, constant: Value, location: str) -> onnx.TensorProto:
    sizes = [size for size in constant.shape or () if isinstance(size, int)]
    tensor = onnx.TensorProto(
        name=name, data_type=constant.dtype, dims=sizes, data_location=onnx.TensorProto.EXTERNAL
    )
    tensor.external_data.add(key="location", value=location)
    return tensor


def _all_nodes(graph: Graph) -> Iterator[Node]:
    for node in graph.nodes:
        yield node
        for body in node.bodies():
            yield from _all_nodes(body)


def _in_opset(node: Node, opset: int) -> Node:
    """Functions and decompositions have opsets of their own, but a model has only one."""
    own, written = (find_operator(node.domain, node.op_type, v) for v in (node.version, opset))
    if own is None or own is written:
        return node
    if written is not None and not written.schema.deprecated:
        newer = replace(node, version=written.version)
        moved = set(moved_attributes(node)) - set(moved_attributes(newer))
        attributes = {name: each for name, each in node.attributes.items() if name not in moved}
        defaults = {name: each for name, each in own.defaults.items() if name not in moved}
        inputs = operands(node) if moved else node.inputs
        # From opset 18, a Split into equal parts must count them.
        if "num_outputs" in written.attribute_kinds and not any(inputs[1:]):
            attributes["num_outputs"] = len(node.outputs)
        if (
            attributes.keys() <= written.attribute_kinds.keys()
            and defaults.items() <= written.defaults.items()
            and not own.version < REDEFINED.get(node.op, 0) <= written.version
        ):
            return replace(newer, inputs=inputs, attributes=attributes)
    cause = f"{own} cannot be written in a model of opset {opset}, which other nodes need"
    raise CompileError(f"{cause}; export the model at a newer opset", node=node.name)


class _Writer:
    def __init__(self, prefix: str = "", opsets: Mapping[str, int] | None = None) -> None:
        self.names: dict[Value, str] = {}
        self.constants: dict[Value, list[onnx.GraphProto]] = {}
        self._opsets = opsets
        self._prefix = prefix
        self._keeps_declarations = not prefix
        self._unique = Names()

    def write(self, graph: Graph, inputs: Iterable[Value], proto: onnx.GraphProto) -> None:
        proto.name = graph.name or "graph"
        proto.input.extend(map(self._value_info, inputs))
        proto.output.extend(map(self._value_info, graph.outputs))
        nodes = [_in_opset(n, self._opsets[n.domain]) if self._opsets else n for n in graph.nodes]
        for node in nodes:
            written = proto.node.add(
                name=node.name,
                op_type=node.op_type,
                domain=node.domain,
                input=map(self._name, node.inputs),
                output=map(self._name, node.outputs),
            )
            self.write_attributes(node, written, keep_defaults=False)
            inner = (value for value in node.writes() if value.type and not graph.is_output(value))
            proto.value_info.extend(map(self._value_info, inner))

        used = [*graph.outputs, *(value for node in nodes for value in node.reads())]
        for value in dict.fromkeys(used):
            if value.is_constant:
                self.constants.setdefault(value, []).append(proto)

    def write_attributes(self, node: Node, proto: onnx.NodeProto, *, keep_defaults: bool) -> None:
        operator = find_operator(node.domain, node.op_type, node.version)
        kinds = operator.attribute_kinds if operator else {}
        defaults = operator.defaults if operator and not keep_defaults else {}
        for name, value in node.attributes.items():
            if isinstance(value, Graph):
                attribute = proto.attribute.add(name=name, type=onnx.AttributeProto.GRAPH)
                self._write_body(value, attribute.g)
            elif name not in defaults or defaults[name] != value:
                proto.attribute.append(write_attribute(name, value, kinds.get(name)))

    def _write_body(self, body: Graph, proto: onnx.GraphProto) -> None:
        if is_declared := bool(body.declared) and self._keeps_declarations:
            self._name_as_declared(body)
        self.write(body, body.inputs, proto)
        # Other runtimes want each output of a body to be computed inside it, once.
        computed: set[Value] = set()
        for value, info in zip(body.outputs, proto.output, strict=True):
            if body.producer(value) is None or value in computed:
                source, info.name = info.name, self._unique.invent(info.name)
                proto.node.add(op_type="Identity", input=[source], output=[info.name])
            computed.add(value)
        if is_declared:
            self._type_as_declared(body, proto)

    def _name_as_declared(self, body: Graph) -> None:
        """Names are unique across a loaded model, so those of a body may have been changed."""
        for value, (name, _) in zip((*body.inputs, *body.outputs), body.declared, strict=True):
            if value in body.inputs or body.producer(value) is not None:
                self.names.setdefault(value, name)

    def _type_as_declared(self, body: Graph, proto: onnx.GraphProto) -> None:
        for info, (_, declared) in zip([*proto.input, *proto.output], body.declared, strict=True):
            if declared is not None:
                info.type.CopyFrom(write_type(declared))
        # Such an operator need not infer its body, so what comes from outside is declared too.
        constants = (value for node in body.nodes for value in node.reads() if value.is_constant)
        proto.value_info.extend(map(self._value_info, dict.fromkeys((*body.captures, *constants))))

    def _name(self, value: Value | None) -> str:
        if value is None:
            return ""
        if value not in self.names:
            self.names[value] = self._unique.take(self._prefix + (value.name or "value"))
        return self.names[value]

    def _value_info(self, value: Value) -> onnx.ValueInfoProto:
        value_type = write_type(value.type) if value.type else None
        return onnx.ValueInfoProto(name=self._name(value), type=value_type)
