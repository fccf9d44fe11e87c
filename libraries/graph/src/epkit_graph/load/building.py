"""Builds sorted, checked graphs from protobuf messages.

Graph rewrites trust the shape on a `Value`, and declared shapes are often stale. So only inputs
keep their declared shapes. Other values keep just the element type. The outputs of a precompiled
node are an exception, since nothing else states what they were compiled for. So are the types that
are marked as `INFERRED`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from types import MappingProxyType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import AttributeProto

from epkit_graph.errors import InvalidModel, UnsupportedModel
from epkit_graph.ir.graph import Graph, Node, Value
from epkit_graph.ir.limits import MAX_NESTING
from epkit_graph.ir.names import Names
from epkit_graph.ir.ordering import running_order
from epkit_graph.ir.protos import PLAIN_READERS, read_type, text
from epkit_graph.ir.types import DataType, TensorType, ValueType
from epkit_graph.load.tensors import TensorReader, contents
from epkit_graph.ops import microsoft
from epkit_graph.ops.schemas import Operator, find_operator, newest_opset
from epkit_graph.support.frozen import frozen

INFERRED = "epkit.inferred"
"""The denotation of a type that epkit inferred, in the larger graph that this one was cut from."""

_NO_ATTRIBUTES: Mapping[str, Any] = MappingProxyType({})
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


@frozen(eq=False)
class Function:
    """An operator's body, as a template that each call fills with its attributes.

    Attributes:
        outer: What graphs that were copied in from the call's attributes use from outside.
    """

    proto: onnx.FunctionProto
    opsets: Mapping[str, int]
    tensors: TensorReader
    outer: Mapping[str, Value] = field(default_factory=dict)


Functions: TypeAlias = Mapping[tuple[str, str], Function]
"""A model's own functions, by the `domain` and `op_type` of the nodes that call them."""

NO_FUNCTIONS: Functions = MappingProxyType({})


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else text(domain)


def operator_key(domain: str, name: str, overload: str) -> tuple[str, str]:
    """A `Node`'s `domain` and `op_type`. An overload of a function is an operator of its own."""
    return domain_name(domain), f"{text(name)}:{text(overload)}" if overload else text(name)


def read_opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:
        domain = domain_name(entry.domain)
        opsets[domain] = max(entry.version, opsets.get(domain, 0))
    return opsets


def outer_values(
    inputs: Iterable[Value], nodes: Sequence[Node], outputs: Iterable[Value]
) -> tuple[Value, ...]:
    """The captures of a graph with these parts."""
    own = {*inputs, *(value for node in nodes for value in node.outputs)}
    used = dict.fromkeys([*(value for node in nodes for value in node.reads()), *outputs])
    return tuple(value for value in used if value not in own and not value.is_constant)


def captures_of(attributes: Mapping[str, Any]) -> tuple[Value, ...]:
    """The captures of a node with these attributes."""
    bodies = (body for body in attributes.values() if isinstance(body, Graph))
    return tuple(dict.fromkeys(value for body in bodies for value in body.captures))


class Scope:
    """The values that names stand for in one graph. `None` is a function's omitted input."""

    def __init__(self, parent: Scope | None = None) -> None:
        self.values: dict[str, Value | None] = {}
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0

    def define(self, name: str, value: Value | None) -> None:
        if name in self.values:
            raise InvalidModel(f"the value {name!r} is defined twice")
        self.values[name] = value

    def find(self, name: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        if self.parent is None:
            raise InvalidModel(f"the value {name!r} is used, but nothing defines it")
        return self.parent.find(name)

    def require(self, name: str) -> Value:
        value = self.find(name)
        if value is None:
            raise InvalidModel(f"the value {name!r} is an output, but was left out of the call")
        return value


class _Draft(NamedTuple):
    """A node's fields, read once: each access to a message costs as much as a call."""

    proto: onnx.NodeProto
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: list[AttributeProto]


class GraphBuilder:
    """Builds the graphs of one model, or of one call of a function."""

    def __init__(
        self,
        opsets: Mapping[str, int],
        tensors: TensorReader,
        functions: Collection[tuple[str, str]],
        *,
        call: Node | None = None,
    ) -> None:
        self._opsets = dict(opsets)
        self.opsets: Mapping[str, int] = MappingProxyType(self._opsets)
        self._tensors = tensors
        self._functions = functions
        self._prefix = f"{call.name}/" if call else ""
        self._origin = (call.origin or call.name) if call else None
        self._arguments = dict(call.attributes) if call else {}
        self._node_names = Names()
        self._value_names = Names()
        self._operators: dict[tuple[str, str, str], tuple[str, str, int, Operator | None]] = {}

    def set_default_arguments(self, defaults: Iterable[AttributeProto]) -> None:
        """Give the attributes of a function that its call may leave out."""
        for default in defaults:
            if default.name not in self._arguments:
                self._arguments[default.name] = self._attribute(default, default.type, Scope())

    def initializers(self, proto: onnx.GraphProto) -> dict[str, Value]:
        """Of two with one name the later counts, as in onnxruntime."""
        dense = {tensor.name: tensor for tensor in proto.initializer}
        sparse = {tensor.values.name: tensor for tensor in proto.sparse_initializer}
        return {
            name: self._tensors.sparse(self.value_name(name), sparse[name])
            if name in sparse
            else self._tensors.dense(self.value_name(name), dense[name])
            for name in {**dense, **sparse}
        }

    def value_name(self, name: str) -> str:
        return self._value_names.take(self._prefix + text(name))

    def nodes(
        self,
        protos: Iterable[onnx.NodeProto],
        scope: Scope,
        declarations: Iterable[onnx.ValueInfoProto],
    ) -> tuple[Node, ...]:
        """Build nodes in running order, and define their outputs in `scope`."""
        drafts = [_Draft(p, p.name, p.input[:], p.output[:], p.attribute[:]) for p in protos]
        producers = {name: i for i, draft in enumerate(drafts) for name in draft.outputs if name}
        reads = [
            [*draft.inputs, *_captured_names(draft.attributes, scope.depth)]
            if draft.attributes
            else draft.inputs
            for draft in drafts
        ]
        if redefined := producers.keys() & scope.values.keys():
            raise InvalidModel(f"the value {min(redefined, key=text)!r} is defined twice")

        # Naming comes first, so that a graph's own names win over those of its bodies.
        self._node_names.reserve(draft.name for draft in drafts)
        self._value_names.reserve(producers)
        node_names = [self._node_name(draft) for draft in drafts]
        declared = {info.name: info.type for info in declarations}
        results = {
            name: Value(self.value_name(name), _declared_type(declared.get(name), drafts[index]))
            for name, index in producers.items()
        }

        nodes = []
        for index in running_order(reads, producers):
            try:
                node = self._node(drafts[index], node_names[index], scope, results)
            except (InvalidModel, UnsupportedModel) as error:
                error.node = error.node or node_names[index]
                raise
            if node is not None:
                nodes.append(node)
        return tuple(nodes)

    def _node_name(self, draft: _Draft) -> str:
        if draft.name:
            return self._node_names.take(self._prefix + text(draft.name))
        return self._node_names.invent(self._prefix + text(draft.proto.op_type))

    def _node(
        self, draft: _Draft, name: str, scope: Scope, results: Mapping[str, Value]
    ) -> Node | None:
        domain, op_type, version, operator = self._operator(draft.proto)
        inputs = tuple([scope.find(each) if each else None for each in draft.inputs])
        outputs = tuple([results[each] if each else None for each in draft.outputs])
        if operator is not None:
            inputs = _trimmed(inputs, operator.input_counts[-1])
            outputs = _trimmed(outputs, operator.output_counts[-1])
            operator.check_arity(inputs, outputs)
            if op_type == "Constant":
                if outputs[0] is not None:
                    constant = self._constant(outputs[0].name, draft.attributes, operator, scope)
                    scope.define(draft.outputs[0], constant)
                return None

        attributes = self._attributes(draft.attributes, operator, scope)
        if operator is not None:
            operator.check_attributes(attributes, outputs)
        for output_name, output in zip(draft.outputs, outputs, strict=False):
            if output is not None:
                scope.define(output_name, output)
        captures = captures_of(attributes) if draft.attributes else ()
        node = Node(
            name, op_type, domain, version, inputs, outputs, attributes, captures, self._origin
        )
        if (schema := microsoft.schema_of(node)) and (domain, op_type) not in self._functions:
            schema.check(node)
        return node

    def _operator(self, proto: onnx.NodeProto) -> tuple[str, str, int, Operator | None]:
        spelling = (proto.domain, proto.op_type, proto.overload)
        if spelling not in self._operators:
            domain, op_type = key = operator_key(*spelling)
            if not op_type:
                raise InvalidModel("it names no operator")
            opset = self._opset(domain)
            operator = None if key in self._functions else find_operator(domain, op_type, opset)
            version = operator.version if operator else opset
            self._operators[spelling] = (domain, op_type, version, operator)
        return self._operators[spelling]

    def _opset(self, domain: str) -> int:
        if domain not in self._opsets:
            if not domain:
                raise InvalidModel("the model does not say which opset of ONNX it uses")
            self._opsets[domain] = newest_opset(domain) or 1  # As in onnxruntime.
        if self._opsets[domain] < 1:
            raise InvalidModel(f"the opset version of {domain or 'ai.onnx'!r} is not positive")
        return self._opsets[domain]

    def _attributes(
        self, protos: Sequence[AttributeProto], operator: Operator | None, scope: Scope
    ) -> Mapping[str, Any]:
        given: dict[str, Any] = {}
        for proto in protos:
            name = text(proto.name)
            if name in given:
                raise InvalidModel(f"the attribute {name!r} is given twice")
            if operator and operator.ignores(name):
                continue
            kind = _checked_kind(proto, operator) if operator else proto.type
            if operator is None and kind == AttributeProto.GRAPH and not proto.ref_attr_name:
                given[name] = _with_declarations(self._body(proto.g, Scope(scope)), proto.g)
            elif not (reference := proto.ref_attr_name):
                given[name] = self._attribute(proto, kind, scope)
            elif reference in self._arguments:
                given[name] = _checked_argument(reference, self._arguments[reference], kind)
        if operator is not None:
            if operator.name == "Transpose" and given.get("perm") == ():
                del given["perm"]  # onnxruntime reverses the axes, and onnx would infer a scalar.
            given = {**operator.defaults, **given}
        return MappingProxyType(given) if given else _NO_ATTRIBUTES

    def _attribute(self, proto: AttributeProto, kind: int, scope: Scope) -> Any:
        if kind in PLAIN_READERS:
            return PLAIN_READERS[kind](proto)
        if kind == AttributeProto.GRAPH:
            return self._body(proto.g, Scope(scope))
        if kind == AttributeProto.TENSOR:
            return contents(self._tensors.dense(proto.name, proto.t))
        if kind == AttributeProto.SPARSE_TENSOR:
            return contents(self._tensors.sparse(proto.name, proto.sparse_tensor))
        if kind == AttributeProto.TENSORS:
            return tuple(contents(self._tensors.dense(proto.name, t)) for t in proto.tensors)
        if kind == AttributeProto.UNDEFINED:
            raise InvalidModel(f"the attribute {proto.name!r} has no type")
        raise UnsupportedModel(f"attributes of type {_kind_name(kind)} are not supported")

    def _constant(
        self, name: str, protos: Sequence[AttributeProto], operator: Operator, scope: Scope
    ) -> Value:
        if len(protos) == 1 and not protos[0].ref_attr_name:  # Large tensors must stay unread.
            kind = _checked_kind(protos[0], operator)
            if kind == AttributeProto.TENSOR:
                return self._tensors.dense(name, protos[0].t)
            if kind == AttributeProto.SPARSE_TENSOR:
                return self._tensors.sparse(name, protos[0].sparse_tensor)
        attributes = self._attributes(protos, operator, scope)
        if len(attributes) != 1:
            raise InvalidModel(f"{operator} needs exactly one value, not {len(attributes)}")
        [(form, value)] = attributes.items()
        dtype = _CONSTANT_TYPES.get(form.removeprefix("value_").removesuffix("s"))
        return Value.of(name, np.asarray(value, dtype))

    def _body(self, proto: onnx.GraphProto, scope: Scope) -> Graph:
        initializers = self.initializers(proto)
        scope.values.update(initializers)
        inputs: list[Value] = []
        for info in proto.input:
            if info.name not in initializers:
                declared = read_type(info.type, shapes=not inputs and _is_counter(info.type))
                inputs.append(Value(self.value_name(info.name), declared))
                scope.define(info.name, inputs[-1])
        nodes = self.nodes(proto.node, scope, [*proto.value_info, *proto.output])
        outputs = tuple(scope.require(info.name) for info in proto.output)
        captures = outer_values(inputs, nodes, outputs)
        return Graph(text(proto.name), tuple(inputs), outputs, nodes, self.opsets, captures)


def _with_declarations(body: Graph, proto: onnx.GraphProto) -> Graph:
    constants = {tensor.name for tensor in proto.initializer}
    constants.update(sparse.values.name for sparse in proto.sparse_initializer)
    infos = [*(info for info in proto.input if info.name not in constants), *proto.output]
    return replace(body, declared=tuple((text(info.name), read_type(info.type)) for info in infos))


def _captured_names(attributes: Iterable[AttributeProto], depth: int) -> Iterator[str]:
    """The names that the bodies among `attributes` use and do not define."""
    for attribute in attributes:
        if not attribute.HasField("g"):
            continue
        if depth >= MAX_NESTING:
            raise InvalidModel(f"graphs are nested deeper than the limit of {MAX_NESTING}")
        body = attribute.g
        own = {info.name for info in body.input} | {tensor.name for tensor in body.initializer}
        own.update(sparse.values.name for sparse in body.sparse_initializer)
        used = [info.name for info in body.output]
        for node in body.node:
            own.update(node.output)
            used += node.input
            used += _captured_names(node.attribute, depth + 1)
        yield from (name for name in dict.fromkeys(used) if name not in own)


def _declared_type(proto: onnx.TypeProto | None, producer: _Draft) -> ValueType | None:
    if proto is None:
        return None
    node = producer.proto
    is_precompiled = node.op_type == "EPContext" and node.domain == microsoft.DOMAIN
    return read_type(proto, shapes=is_precompiled or proto.denotation == INFERRED)


def _is_counter(proto: onnx.TypeProto) -> bool:
    """Whether a body's first input may be a Loop's counter, declared as a vector of one element.

    Here the declaration decides what is passed, as in onnxruntime.
    """
    return read_type(proto) == TensorType(DataType.INT64, (1,))


def _trimmed(values: tuple[Value | None, ...], most: int) -> tuple[Value | None, ...]:
    """Without the empty places that some exporters leave beyond an operator's last parameter."""
    return values[:most] if len(values) > most and not any(values[most:]) else values


def _checked_kind(proto: AttributeProto, operator: Operator) -> int:
    kind = operator.attribute_kinds.get(proto.name)
    if kind is None:
        raise InvalidModel(f"{operator} has no attribute {proto.name!r}")
    if proto.type not in (kind, AttributeProto.UNDEFINED):  # The first IR version had no types.
        raise InvalidModel(
            f"the attribute {proto.name!r} of {operator} must be of type {_kind_name(kind)}, "
            f"not {_kind_name(proto.type)}"
        )
    return kind


_PYTHON_TYPES: Mapping[int, Any] = {
    AttributeProto.INT: int,
    AttributeProto.FLOAT: float,
    AttributeProto.STRING: str,
    AttributeProto.TENSOR: np.ndarray,
    AttributeProto.SPARSE_TENSOR: np.ndarray,
    AttributeProto.GRAPH: Graph,
    AttributeProto.TYPE_PROTO: ValueType,
}
_ITEM_TYPES: Mapping[int, Any] = {
    AttributeProto.INTS: int,
    AttributeProto.FLOATS: float,
    AttributeProto.STRINGS: str,
}


def _checked_argument(name: str, value: Any, kind: int) -> Any:
    """An attribute of a function's call, where the function's body expects one of `kind`."""
    if kind in _ITEM_TYPES:
        fits = isinstance(value, tuple) and all(isinstance(v, _ITEM_TYPES[kind]) for v in value)
    else:
        fits = isinstance(value, _PYTHON_TYPES.get(kind, object))
    if not fits:
        raise InvalidModel(f"the function's attribute {name!r} must be of type {_kind_name(kind)}")
    return value


def _kind_name(kind: int) -> str:
    return AttributeProto.AttributeType.Name(kind).lower()
