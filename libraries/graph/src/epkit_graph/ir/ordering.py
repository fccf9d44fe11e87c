"""Puts the nodes of a graph in an order in which they can run."""

from __future__ import annotations

import heapq
from collections.abc import Mapping, Sequence

from epkit_graph.errors import InvalidModel

_NAMES_SHOWN = 8


def running_order(reads: Sequence[Sequence[str]], producers: Mapping[str, int]) -> Sequence[int]:
    """The indices of nodes, each after those it reads from, and otherwise in the order given."""
    if all(producers.get(name, -1) < index for index, names in enumerate(reads) for name in names):
        return range(len(reads))

    waiting = [0] * len(reads)
    readers: list[list[int]] = [[] for _ in reads]
    for index, names in enumerate(reads):
        for name in names:
            if name in producers:
                waiting[index] += 1
                readers[producers[name]].append(index)

    ready = [index for index, count in enumerate(waiting) if count == 0]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if waiting[reader] == 0:
                heapq.heappush(ready, reader)
    if len(order) < len(reads):
        cycle = [repr(name) for name in _find_cycle(reads, producers, waiting)]
        shown = cycle[:_NAMES_SHOWN] + ["..."] * (len(cycle) > _NAMES_SHOWN)
        raise InvalidModel(f"the graph has a cycle, through the values {', '.join(shown)}")
    return order


def _find_cycle(
    reads: Sequence[Sequence[str]], producers: Mapping[str, int], waiting: Sequence[int]
) -> list[str]:
    """Each waiting node reads from another waiting node, so walking back leads into a cycle."""
    index = next(index for index, count in enumerate(waiting) if count)
    steps: dict[str, int] = {}
    while True:
        name = next(n for n in reads[index] if n in producers and waiting[producers[n]])
        if name in steps:
            return list(steps)[steps[name] :][::-1]
        steps[name] = len(steps)
        index = producers[name]
