"""Finding the patterns that providers fuse."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from epkit.sdk import DataType, Graph, Node
from epkit_toolkit._attention import match_attention
from epkit_toolkit._gates import match_gelu, match_swish
from epkit_toolkit._layer_norm import match_layer_norm
from epkit_toolkit._matching import Match, Mismatch

_FLOATS = (DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16)
_BY_ANCHOR: dict[str, Callable[[Graph, Node], Match]] = {
    "Erf": match_gelu,
    "Sigmoid": match_swish,
    "Softmax": match_attention,
    "Sqrt": match_layer_norm,
    "Tanh": match_gelu,
}


def find_patterns(graph: Graph) -> Iterator[Match]:
    """The layer norms, GELUs, Swishes and attentions of a graph. No two share a node.

    A match has been checked for attributes, broadcasting and other readers of its inner values, and
    all of it is in one floating-point type: that of its output.
    """
    taken: set[Node] = set()
    for node in graph.nodes:
        matcher = _BY_ANCHOR.get(node.op)
        result = node.output()
        if matcher is None or result is None or result.dtype not in _FLOATS:
            continue
        try:
            match = matcher(graph, node)
        except Mismatch:
            continue
        if taken.isdisjoint(match.nodes):
            taken.update(match.nodes)
            yield match
