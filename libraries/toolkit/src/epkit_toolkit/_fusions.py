"""Finding groups of nodes that one node can replace."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from epkit.sdk import Graph, Node, Value
from epkit_graph.support.frozen import frozen
from epkit_toolkit import _patterns
from epkit_toolkit._matching import Match, matches_at
from epkit_toolkit._replacement import Replacement


@frozen(kw_only=True)
class Fusion(Match):
    """Nodes that the single node `replacement` can stand in for.

    The replacement writes `output`, and is not part of the graph. Claims and spans name `nodes`.
    """

    replacement: Node


_Fuse: TypeAlias = Callable[[Graph, Node], Fusion]


def find_fusions(graph: Graph, accepts: Callable[[Node], bool]) -> Iterator[Fusion]:
    """The fusions whose replacement the provider `accepts`. No two share a node.

    Later releases may offer more operators, so `accepts` must be false for one it does not know.
    """
    patterns = _patterns_by_anchor()
    taken: set[Node] = set()
    for node in graph.nodes:
        for fusion in matches_at(graph, node, patterns.get(node.op, ())):
            if taken.isdisjoint(fusion.nodes) and accepts(fusion.replacement):
                taken.update(fusion.nodes)
                yield fusion


def replace_by(
    match: Match, op: str, version: int, *inputs: Value | None, **attributes: Any
) -> Fusion:
    """Replace the matched nodes by one node of `op`, which is named as by `Node.op`.

    Give every attribute that has a default, since lowerings expect those to be filled in.
    """
    domain, _, op_type = op.rpartition(".")
    name, outputs = match.nodes[0].name, (match.output,)
    node = Replacement(name, op_type, domain, version, inputs, outputs, attributes)
    return Fusion(nodes=match.nodes, output=match.output, replacement=node)


@functools.cache
def _patterns_by_anchor() -> dict[str, list[_Fuse]]:
    patterns: dict[str, list[_Fuse]] = {}
    for found in pkgutil.iter_modules(_patterns.__path__):
        module = importlib.import_module(f"{_patterns.__name__}.{found.name}")
        for op in module.ANCHORS:
            patterns.setdefault(op, []).append(module.fuse)
    return patterns
