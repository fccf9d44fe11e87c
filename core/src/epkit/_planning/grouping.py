"""Gathering the nodes of a graph into groups, so that the groups form no cycle either.

Nothing here recurses, and nothing knows about providers.
"""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import TypeAlias

from epkit.sdk import Graph, Node, Value

Group: TypeAlias = tuple[Node, ...]


def _sources(graph: Graph, node: Node) -> Iterator[Node]:
    return filter(None, map(graph.producer, node.reads()))


def _readers(graph: Graph, node: Node) -> Iterator[Node]:
    return (reader for value in node.writes() for reader in graph.consumers(value))


def boundary(graph: Graph, nodes: Sequence[Node]) -> tuple[tuple[Value, ...], tuple[Value, ...]]:
    """What the nodes read from the rest of the graph, constants apart, and what it reads back."""
    members = set(nodes)
    reads = dict.fromkeys(value for node in nodes for value in node.reads())
    inputs = (
        each for each in reads if not each.is_constant and graph.producer(each) not in members
    )
    outputs = (
        value
        for node in nodes
        for value in node.writes()
        if graph.is_output(value) or not members.issuperset(graph.consumers(value))
    )
    return tuple(inputs), tuple(outputs)


def find_cyclic(graph: Graph, settled: Iterable[Group], candidates: Sequence[Group]) -> set[Group]:
    """The candidates to give up, so that the graph stays acyclic with each group as one vertex.

    All groups are disjoint, and the settled ones form no cycle. Where candidates form one only
    together, the last of them is given up. The time is linear unless there are cycles.
    """
    ranks = {group: rank for rank, group in enumerate(candidates) if len(group) > 1}
    if not ranks:
        return set()
    schedule = _Schedule(graph, [*settled, *ranks])
    position = {node: index for index, node in enumerate(graph.nodes)}
    dropped = set()
    for node in graph.nodes:
        while node in schedule.pending:
            suspects = [group for group in schedule.cycle_behind(node) if group in ranks]
            alone = (group for group in suspects if _is_reentered(graph, group, position))
            culprit = next(alone, None) or max(suspects, key=ranks.__getitem__)
            dropped.add(culprit)
            schedule.dissolve(culprit)
    return dropped


class _Schedule:
    """Runs every group whose inputs are ready. What stays `pending` lies on or after a cycle."""

    def __init__(self, graph: Graph, groups: Iterable[Group]) -> None:
        self._graph = graph
        self._group_of: dict[Node, Group] = {node: (node,) for node in graph.nodes}
        self._group_of.update((node, group) for group in groups for node in group)
        self.pending = set(graph.nodes)
        # Keyed by each group's first node, since hashing a large group each time is slow.
        self._waiting: dict[Node, int] = {}
        self._start(graph.nodes)

    def cycle_behind(self, node: Node) -> list[Group]:
        path: dict[Node, Group] = {}
        group = self._group_of[node]
        while group[0] not in path:
            path[group[0]] = group
            group = self._group_of[next(s for member in group for s in self._blockers(member))]
        return list(path.values())[list(path).index(group[0]) :]

    def dissolve(self, group: Group) -> None:
        self._group_of.update((node, (node,)) for node in group)
        self._start(group)

    def _blockers(self, node: Node) -> Iterator[Node]:
        group = self._group_of[node]
        for source in dict.fromkeys(_sources(self._graph, node)):
            if source in self.pending and self._group_of[source] is not group:
                yield source

    def _start(self, nodes: Sequence[Node]) -> None:
        groups = [self._group_of[node] for node in nodes if self._group_of[node][0] is node]
        for group in groups:
            self._waiting[group[0]] = sum(1 for node in group for _ in self._blockers(node))
        ready = [group for group in groups if not self._waiting[group[0]]]
        while ready:
            group = ready.pop()
            self.pending.difference_update(group)
            for node in group:
                for reader in set(_readers(self._graph, node)) & self.pending:
                    other = self._group_of[reader]
                    self._waiting[other[0]] -= 1
                    if not self._waiting[other[0]]:
                        ready.append(other)


def _is_reentered(graph: Graph, group: Group, position: dict[Node, int]) -> bool:
    """Whether a path leaves the group and comes back."""
    members, end = set(group), max(map(position.__getitem__, group))
    seen = {reader for node in group for reader in _readers(graph, node)} - members
    stack = list(seen)
    while stack:
        node = stack.pop()
        if node in members:
            return True
        if position[node] < end:
            fresh = set(_readers(graph, node)) - seen
            seen |= fresh
            stack.extend(fresh)
    return False


def merge(
    graph: Graph, groups: Sequence[Group], colors: Sequence[Hashable], order: Iterable[Hashable]
) -> list[list[int]]:
    """Merge the groups of each color into as few batches as will form no cycle.

    The groups cover the graph and form no cycle. Colors are merged in the given `order`, so the
    first gets the fewest batches possible; groups of any other color stay alone. Returns the
    batches, each as indices of groups, all in an order in which they can run.
    """
    group_of = {node: index for index, group in enumerate(groups) for node in group}
    sources = [
        {group_of[source] for node in group for source in _sources(graph, node)} for group in groups
    ]
    # Starting from the graph's own order keeps that order wherever there is a choice.
    last_seen = dict.fromkeys(group_of[node] for node in reversed(graph.nodes))
    batches = [[index] for index in reversed(last_seen)]
    for color in order:
        wanted = [colors[batch[0]] == color for batch in batches]
        batches = _merge_wanted(batches, sources, wanted)
    return batches


def _merge_wanted(
    batches: list[list[int]], group_sources: list[set[int]], wanted: list[bool]
) -> list[list[int]]:
    """Peel batches off the graph's end: all the others that can go, then all the wanted, in turn.

    Going backwards puts a node with its first consumer, which keeps fusable chains together.
    """
    batch_of = {group: index for index, batch in enumerate(batches) for group in batch}
    sources = [
        {batch_of[source] for group in batch for source in group_sources[group]} - {index}
        for index, batch in enumerate(batches)
    ]
    readers_left = [0] * len(batches)
    for its_sources in sources:
        for source in its_sources:
            readers_left[source] += 1

    ready: dict[bool, list[int]] = {False: [], True: []}
    for index, count in enumerate(readers_left):
        if not count:
            heapq.heappush(ready[wanted[index]], -index)

    def peel(kind: bool) -> Iterator[list[int]]:
        while ready[kind]:
            index = -heapq.heappop(ready[kind])
            yield batches[index]
            for source in sources[index]:
                readers_left[source] -= 1
                if not readers_left[source]:
                    heapq.heappush(ready[wanted[source]], -source)

    backwards: list[list[int]] = []
    while ready[False] or ready[True]:
        backwards.extend(peel(False))
        if together := list(peel(True)):
            backwards.append([group for batch in reversed(together) for group in batch])
    return backwards[::-1]
