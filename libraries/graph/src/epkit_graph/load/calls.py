"""Finds the function that a node calls, and fills its body in for that call."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping

import onnx

from epkit_graph.errors import InvalidModel
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.limits import MAX_EXPANDED_NODES, MAX_NESTING
from epkit_graph.ir.protos import write_type
from epkit_graph.load.building import (
    Function,
    Functions,
    GraphBuilder,
    Scope,
    operator_key,
    read_opsets,
)
from epkit_graph.load.export import node_stub
from epkit_graph.load.tensors import TensorReader
from epkit_graph.ops.schemas import find_operator
from epkit_graph.ops.unofficial_bodies import unofficial_body
from epkit_graph.support.interruptions import reraise_interruption


def read_functions(
    model: onnx.ModelProto, opsets: Mapping[str, int], tensors: TensorReader
) -> Functions:
    """The model's own functions, checked for recursion and for what they expand to."""
    functions = {}
    for proto in model.functions:
        key = operator_key(proto.domain, proto.name, proto.overload)
        if key in functions:
            raise InvalidModel(f"the function {'.'.join(key)!r} is defined twice")
        own_opsets = {**opsets, **read_opsets(proto.opset_import)}
        functions[key] = Function(copy.deepcopy(proto), own_opsets, tensors)
    if functions:
        size, _ = _Extent(functions).of(model.graph.node, level=0)
        if size - len(model.graph.node) > MAX_EXPANDED_NODES:
            raise InvalidModel(
                f"the model's functions expand to {size} nodes, and the limit is "
                f"{MAX_EXPANDED_NODES}"
            )
    return functions


def schema_function(node: Node, opsets: Mapping[str, int]) -> Function | None:
    """The body that the specification gives for this use of an operator, if any."""
    operator = find_operator(node.domain, node.op_type, node.version)
    if operator is None:
        return None
    if not operator.is_official:
        if (body := unofficial_body(node)) is None:
            return None
        return Function(body, {**opsets, **read_opsets(body.opset_import)}, TensorReader())
    schema, opset = operator.schema, max(opsets.get(node.domain, 0), node.version)
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    tailored = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    if not fixed and not tailored:
        return None
    versions = [*fixed, *tailored]
    version = max((each for each in versions if each <= opset), default=min(versions))
    outer: dict[str, Value] = {}
    if version in fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    elif any(value is not None and value.type is None for value in node.inputs):
        return None
    else:
        types = [
            write_type(value.type if value else None).SerializeToString() for value in node.inputs
        ]
        build = schema.get_context_dependent_function_with_opset_version  # type: ignore[attr-defined]
        stub, outer = node_stub(node)
        try:
            data = build(version, stub.SerializeToString(), types)
        except Exception:  # onnx throws a variety of C++ exceptions for uses it has no body for.
            reraise_interruption()
            return None
    proto = onnx.FunctionProto.FromString(data)
    if not proto.node:
        return None
    own_opsets = {**opsets, node.domain: version, **read_opsets(proto.opset_import)}
    return Function(proto, own_opsets, TensorReader(), outer)


def instantiate(function: Function, call: Node, functions: Functions) -> Graph:
    """The body, untyped, reading the inputs of `call`, with one output for each that it writes."""
    proto = function.proto
    if any(call.inputs[len(proto.input) :]) or any(call.outputs[len(proto.output) :]):
        raise InvalidModel(
            f"the function {call.op!r} has {len(proto.input)} inputs and {len(proto.output)} "
            f"outputs, but is called with {len(call.inputs)} and {len(call.outputs)}",
            node=call.name,
        )
    builder = GraphBuilder(function.opsets, function.tensors, functions, call=call)
    builder.set_default_arguments(proto.attribute_proto)
    scope = Scope()
    scope.values.update(function.outer)
    for index, name in enumerate(proto.input):
        scope.define(name, call.input(index))
    nodes = builder.nodes(proto.node, scope, proto.value_info)
    wanted = zip(proto.output, call.outputs, strict=False)
    outputs = tuple(scope.require(name) for name, value in wanted if value is not None)
    inputs = tuple(dict.fromkeys(value for value in call.reads() if not value.is_constant))
    return Graph(call.name, inputs, outputs, nodes, builder.opsets)


class _Extent:
    """Measures how many nodes and levels some nodes stand for once their calls are expanded."""

    def __init__(self, functions: Functions) -> None:
        self._functions = functions
        self._measured: dict[tuple[str, str], tuple[int, int]] = {}
        self._calling: set[tuple[str, str]] = set()

    def of(self, nodes: Iterable[onnx.NodeProto], level: int) -> tuple[int, int]:
        _check_level(level)
        size = height = 0
        for node in nodes:
            parts = [self.of(a.g.node, level + 1) for a in node.attribute if a.HasField("g")]
            key = operator_key(node.domain, node.op_type, node.overload)
            if key in self._functions:
                parts.append(self._of_function(key, level + 1))
            size += 1 + sum(part_size for part_size, _ in parts)
            height = max([height, *(part_height + 1 for _, part_height in parts)])
        _check_level(level + height)
        return size, height

    def _of_function(self, key: tuple[str, str], level: int) -> tuple[int, int]:
        if key not in self._measured:
            if key in self._calling:
                raise InvalidModel(f"the function {'.'.join(key)!r} is recursive: it calls itself")
            self._calling.add(key)
            proto = self._functions[key].proto
            in_defaults = (node for default in proto.attribute_proto for node in default.g.node)
            self._measured[key] = self.of([*proto.node, *in_defaults], level)
        return self._measured[key]


def _check_level(level: int) -> None:
    if level > MAX_NESTING:
        raise InvalidModel(
            f"functions and graphs are nested deeper than the limit of {MAX_NESTING}"
        )
