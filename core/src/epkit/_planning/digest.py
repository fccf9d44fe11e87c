"""A digest that identifies a partition, under which its executable can be stored."""

from __future__ import annotations

import numpy as np
from blake3 import blake3

from epkit.sdk import Array, Graph, Node, Partition, Value
from epkit_graph.ir.half_constants import unrounded


def digest_of(partition: Partition) -> str:
    """Covers the nodes, their wiring, names, types, shapes and weights, and the claims."""
    digest = _GraphDigest()
    digest.graph(partition)
    for claim in partition.claims:
        digest.note("claim", [node.name for node in claim.nodes], claim.precision)
    return digest.hash.hexdigest()


class _GraphDigest:
    """Every item is preceded by its kind and length, so no two graphs give the same stream."""

    def __init__(self) -> None:
        self.hash = blake3()
        self._numbers: dict[Value, int] = {}

    def note(self, *facts: object) -> None:
        self.hash.update(ascii(facts).encode())

    def graph(self, graph: Graph) -> None:
        self.note("graph", sorted(graph.opsets.items()), len(graph.nodes))
        if graph.declared:
            self.note("declared", graph.declared)
        self._values(graph.inputs)
        self._values(graph.captures)
        for node in graph.nodes:
            self._node(node)
        self._values(graph.outputs)

    def _node(self, node: Node) -> None:
        self.note("node", node.name, node.domain, node.op_type, node.version, node.origin)
        for values in (node.inputs, node.outputs, node.captures):
            self._values(values)
        for name in sorted(node.attributes):
            self.note("attribute", name)
            self._attribute(node.attributes[name])

    def _attribute(self, attribute: object) -> None:
        if isinstance(attribute, Graph):
            self.graph(attribute)
        elif isinstance(attribute, np.ndarray):
            self._array(attribute)
        elif (
            isinstance(attribute, tuple)
            and attribute
            and isinstance(attribute[0], Graph | np.ndarray)
        ):
            self.note("list", len(attribute))
            for item in attribute:
                self._attribute(item)
        else:
            self.note(attribute)

    def _values(self, values: tuple[Value | None, ...]) -> None:
        self.note("values", len(values))
        for value in values:
            if value is None or value in self._numbers:
                self.note(value and self._numbers[value])
                continue
            self._numbers[value] = len(self._numbers)
            self.note("value", value.name, value.type)
            if (array := (unrounded(value) or value).constant) is not None:
                self._array(array)

    def _array(self, array: Array) -> None:
        self.note("array", array.dtype.name, array.shape)
        if array.dtype.kind in "OUST":
            self.note(array.tolist())
        else:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
