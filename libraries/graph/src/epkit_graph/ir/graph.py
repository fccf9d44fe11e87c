"""The read-only graph that core plans with and providers see.

Values and nodes are immutable, compare by identity, and know nothing of their neighbours. The
topology belongs to a `Graph`, so a partition shares its nodes with the model it was cut from.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import field
from typing import Any

from epkit_graph.ir.types import Array, DataType, Shape, TensorType, ValueType
from epkit_graph.support.concurrency import cached_property
from epkit_graph.support.frozen import frozen


@frozen(slots=True, eq=False)
class Value:
    """An edge of the graph. `type` is `None` when it could not be inferred."""

    name: str
    type: ValueType | None = None
    _contents: Array | Callable[[], Array] | None = field(default=None, repr=False)

    @staticmethod
    def of(name: str, array: Array) -> Value:
        """A constant that holds `array`, which must not change afterwards."""
        frozen = array.view()
        frozen.flags.writeable = False
        return Value(name, TensorType(DataType.of(array.dtype), array.shape), frozen)

    @property
    def dtype(self) -> DataType | None:
        """The element type, if this is known to be a tensor."""
        return self.type.dtype if isinstance(self.type, TensorType) else None

    @property
    def shape(self) -> Shape | None:
        """The shape, if the rank is known. Equal names do not promise equal sizes."""
        return self.type.shape if isinstance(self.type, TensorType) else None

    @property
    def rank(self) -> int | None:
        shape = self.shape
        return None if shape is None else len(shape)

    @property
    def is_constant(self) -> bool:
        """Whether the contents are fixed. Asking reads no weights."""
        return self._contents is not None

    @property
    def constant(self) -> Array | None:
        """The contents of a constant, as a read-only array that the caller may keep.

        A large weight is read from the model's file on demand, so ask once and only when needed.
        """
        return self._contents() if callable(self._contents) else self._contents


@frozen(slots=True, eq=False)
class Node:
    """One use of an operator.

    Attributes:
        name: Unique in the model. A node that came without a usable name is given one.
        domain: `""` for the standard operators.
        version: The opset in which this operator last changed, at or below the model's own. For
            an operator that onnx does not know, the version at which its domain is imported.
        inputs: `None` stands for an optional input that was left out.
        outputs: `None` stands for an optional output that was left out.
        attributes: With the specification's defaults filled in. Text is `str`, lists are tuples,
            tensors are read-only arrays, bodies are `Graph`s and types are `ValueType`s.
        captures: The values, constants apart, that the node's bodies use from outside.
        origin: For a node of an expanded function, the name of the model's own node.
    """

    name: str
    op_type: str
    domain: str
    version: int
    inputs: tuple[Value | None, ...]
    outputs: tuple[Value | None, ...]
    attributes: Mapping[str, Any]
    captures: tuple[Value, ...] = ()
    origin: str | None = None

    @property
    def op(self) -> str:
        """The operator's full name: `"Conv"`, or `"com.microsoft.Attention"`."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    def input(self, index: int) -> Value | None:
        """The input at `index`, or `None` if the node has none there."""
        return self.inputs[index] if index < len(self.inputs) else None

    def output(self, index: int = 0) -> Value | None:
        """The output at `index`, or `None` if the node has none there."""
        return self.outputs[index] if index < len(self.outputs) else None

    def reads(self) -> Iterator[Value]:
        """Every value the node depends on: the inputs that are present, then the captures."""
        yield from filter(None, self.inputs)
        yield from self.captures

    def writes(self) -> Iterator[Value]:
        """The outputs that are present."""
        return filter(None, self.outputs)

    def bodies(self) -> Iterator[Graph]:
        """The graphs among the attributes."""
        return (body for body in self.attributes.values() if isinstance(body, Graph))

    def __repr__(self) -> str:
        return f"<Node {self.name!r}: {self.op}>"


@frozen(eq=False)
class Graph:
    """Nodes in an order in which they can run.

    Constants are not listed anywhere: they appear where nodes use them. An output may also be an
    input, a capture or a constant, except in a `Partition`.

    Attributes:
        opsets: The version at which each domain is imported.
        captures: For the body of a node, the values of enclosing graphs that it uses.
        declared: For the body of an operator that onnx does not define, the names and types that
            the model gives its inputs and then its outputs. Such an operator may go by them.
    """

    name: str
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    opsets: Mapping[str, int]
    captures: tuple[Value, ...] = ()
    declared: tuple[tuple[str, ValueType | None], ...] = field(default=(), kw_only=True)

    def producer(self, value: Value | None) -> Node | None:
        """The node of this graph that computes `value`."""
        return self._producers.get(value)

    def consumers(self, value: Value | None) -> tuple[Node, ...]:
        """The nodes of this graph that read `value`, each once."""
        return self._consumers.get(value, ())

    def is_output(self, value: Value | None) -> bool:
        return value in self._output_set

    def sole_consumer(self, value: Value | None) -> Node | None:
        """The one node that reads `value`, provided that nothing else can observe it."""
        consumers = self.consumers(value)
        return consumers[0] if len(consumers) == 1 and not self.is_output(value) else None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name!r}: {len(self.nodes)} nodes>"

    @cached_property
    def _producers(self) -> dict[Value | None, Node]:
        return {value: node for node in self.nodes for value in node.writes()}

    @cached_property
    def _consumers(self) -> dict[Value | None, tuple[Node, ...]]:
        readers: dict[Value, dict[Node, None]] = {}
        for node in self.nodes:
            for value in node.reads():
                readers.setdefault(value, {})[node] = None
        return {value: tuple(nodes) for value, nodes in readers.items()}

    @cached_property
    def _output_set(self) -> frozenset[Value]:
        return frozenset(self.outputs)
