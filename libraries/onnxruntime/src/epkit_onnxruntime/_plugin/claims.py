"""Which of onnxruntime's nodes a provider takes, in groups that onnxruntime can fuse.

onnxruntime drops every claim if one group has a path that leaves it and comes back. Core's own
partitions may have such a path, since they are cut from a graph without the nodes that were folded
away. So the groups are formed again here, in the graph as onnxruntime has it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from epkit._planning import grouping
from epkit._planning.assignment import Assigner, Assignment
from epkit._planning.host_nodes import worth_keeping
from epkit._planning.partitioning import Partitioning
from epkit._planning.planner import Planner
from epkit._plugins.provider import Provider
from epkit.errors import InvalidModel, UnsupportedModel
from epkit.sdk import Graph, Node, Value
from epkit_graph.support.frozen import frozen
from epkit_graph.support.interruptions import reraise_interruption
from epkit_onnxruntime._plugin.reading import HostGraph

_TAKEN = "an earlier provider has it"
_NO_TENSOR = "it shares a sequence, map or optional with onnxruntime, and only tensors can cross"


@frozen()
class Group:
    """Nodes for onnxruntime to fuse.

    Attributes:
        names: Of all of them.
        graph: What is left to compute after folding, with the types that were inferred.
    """

    names: Sequence[str]
    graph: Graph


class _WholeNodes(Assigner):
    """onnxruntime cannot take the rest of a function of which the provider has a part."""

    def assign(self, graph: Graph) -> Assignment:
        return self.offer_to_each(graph)


def claim(
    host: HostGraph, planner: Planner, provider: Provider
) -> tuple[list[Group], dict[str, str]]:
    """The groups, and the reason for each node that was refused. Nothing is compiled."""
    whole, refined = _load(host, planner)
    closed = dict.fromkeys(host.taken, _TAKEN) | host.withheld
    assigner = planner.new_assigner(_WholeNodes)
    for node in refined.nodes:
        if node.name in closed:
            assigner.ban(provider, [node], closed[node.name])
    partitioning = planner.partition(refined, assigner)
    refusals = {_origin(node): why[-1].reason for node, why in partitioning.unassigned()}

    live = {node.name for node in refined.nodes}
    claimed = {node for node in whole.nodes if node.name in live and node.name not in refusals}
    folded = {node for node in whole.nodes if node.name not in live and node.name not in closed}
    taken = claimed.union(worth_keeping(whole, folded, claimed))
    known = {value.name: value for value in _values(refined)}
    units = _units(whole, partitioning)

    while True:
        batches = _batches(whole, taken, units)
        sides = (side for batch in batches for side in grouping.boundary(whole, batch))
        crossing = [value for side in sides for value in side]
        stuck = _stuck_nodes(whole, crossing, taken, known)
        if not stuck:
            break
        taken -= stuck
        refusals |= {node.name: _NO_TENSOR for node in whole.nodes if node in stuck & claimed}

    nodes = {node.name: node for node in refined.nodes}
    groups = [_group(whole, batch, nodes, known) for batch in batches]
    refusals = {name: why for name, why in refusals.items() if name not in host.taken}
    return [group for group in groups if group.graph.nodes and group.graph.outputs], refusals


def _load(host: HostGraph, planner: Planner) -> tuple[Graph, Graph]:
    """The graph as it is, and refined. An operator that epkit finds fault with is left out."""
    while True:
        try:
            whole = host.load().graph
            return whole, planner.refine(whole, {}, {})
        except (InvalidModel, UnsupportedModel) as error:
            reraise_interruption()
            if error.node not in host.addresses or error.node in host.withheld:
                raise
            host.withhold_alike(error.node, f"epkit cannot load node {error.node!r}: {error.cause}")


def _origin(node: Node) -> str:
    return node.origin or node.name


def _values(graph: Graph) -> Iterator[Value]:
    for node in graph.nodes:
        yield from (*node.reads(), *node.writes())
    yield from graph.outputs


def _units(whole: Graph, partitioning: Partitioning) -> list[grouping.Group]:
    """The nodes that the provider claimed together."""
    free = {node.name: node for node in whole.nodes}
    units = []
    for assigned in partitioning.partitions():
        for each in assigned.partition.claims:
            names = [name for name in dict.fromkeys(map(_origin, each.nodes)) if name in free]
            if len(names) > 1:
                units.append(tuple(map(free.pop, names)))
    return units


def _batches(whole: Graph, taken: set[Node], units: Iterable[grouping.Group]) -> list[list[Node]]:
    """The taken nodes, in as few batches as form no cycle with the other nodes."""
    units = [unit for unit in units if taken.issuperset(unit)]
    cyclic = grouping.find_cyclic(whole, [], units)
    groups = [unit for unit in units if unit not in cyclic]
    joined = {node for unit in groups for node in unit}
    groups += [(node,) for node in whole.nodes if node not in joined]
    colors = [group[0] in taken for group in groups]
    position = {node: index for index, node in enumerate(whole.nodes)}
    return [
        sorted((node for index in batch for node in groups[index]), key=position.__getitem__)
        for batch in grouping.merge(whole, groups, colors, [True])
        if colors[batch[0]]
    ]


def _stuck_nodes(
    whole: Graph, crossing: list[Value], taken: set[Node], known: Collection[str]
) -> set[Node]:
    """The taken nodes that onnxruntime must have after all, because of what crosses a boundary.

    A group gives only tensors, and of a folded node only a result that is `known`.
    """
    stuck: set[Node] = set()
    while crossing:
        value = crossing.pop()
        if value.dtype is None:
            nodes = {whole.producer(value), *whole.consumers(value)}
        else:
            nodes = set() if value.name in known else {whole.producer(value)}
        for node in nodes:
            if node in taken and node not in stuck:
                stuck.add(node)
                crossing += (*node.reads(), *node.writes())
    return stuck


def _group(
    whole: Graph, batch: Sequence[Node], live: Mapping[str, Node], known: Mapping[str, Value]
) -> Group:
    nodes = tuple(live[node.name] for node in batch if node.name in live)
    computed = {value for node in nodes for value in node.writes()}
    reads = dict.fromkeys(value for node in nodes for value in node.reads())
    inputs = tuple(value for value in reads if not value.is_constant and value not in computed)
    _, wanted = grouping.boundary(whole, batch)
    outputs = tuple(known[value.name] for value in wanted)
    return Group([node.name for node in batch], Graph("", inputs, outputs, nodes, whole.opsets))
