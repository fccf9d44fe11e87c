"""The few edits that planning makes to a graph. Each gives a new graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from types import MappingProxyType

from epkit.sdk import Graph, Node, Value
from epkit_graph.ir.half_constants import rounded, unrounded


def splice(graph: Graph, bodies: Mapping[Node, Graph]) -> Graph:
    """Put each body, already wired to its node's values, in the place of that node."""
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes.extend(bodies[node].nodes if node in bodies else (node,))
    opsets = {domain: v for body in bodies.values() for domain, v in body.opsets.items()}
    return replace(graph, nodes=tuple(nodes), opsets=MappingProxyType({**opsets, **graph.opsets}))


def substitute(graph: Graph, swap: Callable[[Value], Value]) -> Graph:
    """Pass every value, in bodies too, through `swap`."""

    def rewire(node: Node) -> Node:
        attributes = {
            name: substitute(attribute, swap) if isinstance(attribute, Graph) else attribute
            for name, attribute in node.attributes.items()
        }
        return replace(
            node,
            inputs=tuple(value and swap(value) for value in node.inputs),
            outputs=tuple(value and swap(value) for value in node.outputs),
            captures=tuple(map(swap, node.captures)),
            attributes=MappingProxyType(attributes),
        )

    return Graph(
        graph.name,
        tuple(map(swap, graph.inputs)),
        tuple(map(swap, graph.outputs)),
        tuple(map(rewire, graph.nodes)),
        graph.opsets,
        tuple(map(swap, graph.captures)),
    )


def hold_constants(graph: Graph) -> Graph:
    """The graph with all its constants in memory, so that it no longer needs the model's file."""
    held: dict[Value, Value] = {}

    def hold(value: Value) -> Value:
        if value not in held:
            held[value] = _in_memory(value)
        return held[value]

    return substitute(graph, hold)


def _in_memory(value: Value) -> Value:
    if value.dtype and (exact := unrounded(value)):
        return rounded(_in_memory(exact), value.dtype)
    array = value.constant
    return value if array is None else Value.of(value.name, array)
