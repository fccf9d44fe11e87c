"""The groups of nodes that are lowered together: the toolkit's fusions, and quantized operators."""

from __future__ import annotations

from collections.abc import Iterator

from epkit.sdk import DataType, Graph, Node
from epkit_cpu._builder import Builder
from epkit_cpu._quantized_groups import fusable_groups, lower_group
from epkit_cpu._registry import lower, refusal_of
from epkit_toolkit import Fusion, QuantizedGroup, find_fusions


def fusable_patterns(graph: Graph) -> Iterator[Fusion | QuantizedGroup]:
    """No two share a node."""
    fusions = list(find_fusions(graph, _accepts))
    taken = {node for fusion in fusions for node in fusion.nodes}
    yield from fusions
    yield from (group for group in fusable_groups(graph) if taken.isdisjoint(group.nodes))


def lower_pattern(builder: Builder, match: Fusion | QuantizedGroup) -> None:
    if isinstance(match, Fusion):
        lower(builder, match.replacement)
    else:
        lower_group(builder, match)


def _accepts(node: Node) -> bool:
    """Fusing pays only in float32, which float16 and bfloat16 have been widened to."""
    in_float = all(value.dtype is DataType.FLOAT for value in node.writes())
    return in_float and refusal_of(node) is None
