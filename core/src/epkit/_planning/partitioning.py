"""Cutting an assigned graph into partitions, in the order in which they run."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TypeAlias

from epkit._planning import grouping
from epkit._planning.assignment import ON_HOST, Assigner
from epkit._planning.claims import Dropped
from epkit._planning.placement import Declined
from epkit._plugins.provider import Provider
from epkit.sdk import Claim, Graph, Node, Partition, TensorType, Value
from epkit_graph.support.frozen import frozen


@frozen(eq=False)
class AssignedPartition:
    """A partition and its provider.

    Attributes:
        per_shape: It cannot be compiled before a run shows the shapes or values of its inputs.
    """

    provider: Provider
    partition: Partition
    per_shape: bool


@frozen(eq=False)
class ControlFlow:
    """An If, Loop or Scan that core drives, with its bodies by attribute name."""

    node: Node
    bodies: Mapping[str, Partitioning]


@frozen(eq=False)
class Unassigned:
    """A node that nobody takes. A partitioning with one can be shown, but not run."""

    node: Node


Part: TypeAlias = AssignedPartition | ControlFlow | Unassigned


@frozen(eq=False)
class Partitioning:
    """A graph, cut into parts that are in an order in which they can run."""

    graph: Graph
    parts: tuple[Part, ...]
    refusals: Mapping[Node, tuple[Declined, ...]]
    dropped: Sequence[tuple[Provider, Dropped]]

    def partitions(self) -> Iterator[AssignedPartition]:
        """Every partition, those in the bodies of control flow too."""
        for part in self.parts:
            if isinstance(part, AssignedPartition):
                yield part
            elif isinstance(part, ControlFlow):
                for body in part.bodies.values():
                    yield from body.partitions()

    def unassigned(self) -> Iterator[tuple[Node, tuple[Declined, ...]]]:
        """Every node that nobody takes, those of bodies too, with its refusals."""
        for part in self.parts:
            if isinstance(part, Unassigned):
                yield part.node, self.refusals.get(part.node, ())
            elif isinstance(part, ControlFlow):
                for body in part.bodies.values():
                    yield from body.unassigned()


def partition_graph(graph: Graph, assigner: Assigner, scope: str) -> Partitioning:
    """Assign and cut a graph and the bodies that core drives.

    Partitions are named `provider#number`. `scope` is empty for a model, and for a specialisation
    it is what its partitions' numbers start with.
    """
    numbers = (f"{scope}{number}" for number in itertools.count())
    return _partition(graph, assigner, numbers, specialized=bool(scope))


def _partition(
    graph: Graph, assigner: Assigner, numbers: Iterator[str], specialized: bool
) -> Partitioning:
    assignment = assigner.assign(graph)
    graph, claims = assignment.graph, assignment.claims
    unclaimed = [*assignment.driven, *assignment.left]

    # While shapes are symbolic, all of a provider's claims may share a partition. Once they are
    # concrete, a claim that still needs a shape or a value must be apart from what computes it.
    colors: list[Hashable] = [
        (provider, specialized and _needs_run(provider, claim)) for provider, claim in claims
    ]
    batches = grouping.merge(
        graph,
        groups=[*(claim.nodes for _, claim in claims), *((node,) for node in unclaimed)],
        colors=[*colors, *unclaimed],
        order=dict.fromkeys(colors),
    )

    cutter = _Cutter(graph)
    parts: list[Part] = []
    for batch in batches:
        if batch[0] >= len(claims) + len(assignment.driven):
            parts.append(Unassigned(unclaimed[batch[0] - len(claims)]))
        elif batch[0] >= len(claims):
            node = unclaimed[batch[0] - len(claims)]
            bodies = {
                name: _partition(body, assigner, numbers, specialized)
                for name, body in node.attributes.items()
                if isinstance(body, Graph)
            }
            parts.append(ControlFlow(node, bodies))
        else:
            provider, own = claims[batch[0]][0], [claims[index][1] for index in batch]
            partition = cutter.cut(f"{provider.name}#{next(numbers)}", own)
            parts.append(
                AssignedPartition(
                    provider, partition, any(_needs_run(provider, each) for each in own)
                )
            )
    return Partitioning(graph, tuple(parts), assignment.refusals, assignment.dropped)


def _needs_run(provider: Provider, claim: Claim) -> bool:
    """Whether the claim needs a shape or a value that only a run will show."""
    if not provider.description.static_shapes:
        return False
    inner = {value for node in claim.nodes for value in node.writes()}
    reads = (value for node in claim.nodes for value in node.reads() if value not in inner)
    return not all(map(_has_fixed_shape, reads)) or any(
        isinstance(value.type, TensorType) and not value.is_constant
        for value in filter(None, claim.constants)
    )


def _has_fixed_shape(value: Value) -> bool:
    if not isinstance(value.type, TensorType):
        return value.type is not None  # Sequences and the like are not specialised on.
    return value.shape is not None and all(isinstance(dim, int) for dim in value.shape)


class _Cutter:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._node_order = {node: index for index, node in enumerate(graph.nodes)}
        self._output_order = {value: index for index, value in enumerate(graph.outputs)}

    def cut(self, name: str, claims: Sequence[Claim]) -> Partition:
        graph = self._graph
        members = {node for claim in claims for node in claim.nodes}
        nodes = sorted(members, key=self._node_order.__getitem__)
        inputs, outputs = grouping.boundary(graph, nodes)
        # In the graph's order, the results of a lone partition are the results of the run.
        ordered = sorted(outputs, key=lambda each: self._output_order.get(each, len(graph.outputs)))
        return Partition(
            name,
            inputs,
            tuple(ordered),
            tuple(nodes),
            graph.opsets,
            claims=tuple(claim for claim in claims if claim.tag is not ON_HOST),
            host_nodes=frozenset(claim.nodes[0] for claim in claims if claim.tag is ON_HOST),
        )
