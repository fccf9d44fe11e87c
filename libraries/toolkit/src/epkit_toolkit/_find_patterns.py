"""Four patterns as classes of their own, for providers that lower each class by hand."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from epkit.sdk import Graph, Node
from epkit_toolkit._matching import Match, matches_at
from epkit_toolkit._patterns.attention import match_attention
from epkit_toolkit._patterns.gelu import match_gelu
from epkit_toolkit._patterns.layer_norm import match_layer_norm
from epkit_toolkit._patterns.swish import match_swish

# Add nothing here: a released provider may fail on a class that it does not know.
_BY_ANCHOR: dict[str, Sequence[Callable[[Graph, Node], Match]]] = {
    "Erf": [match_gelu],
    "Sigmoid": [match_swish],
    "Softmax": [match_attention],
    "Sqrt": [match_layer_norm],
    "Tanh": [match_gelu],
}


def find_patterns(graph: Graph) -> Iterator[Match]:
    """The layer norms, GELUs, Swishes and attentions of a graph. No two share a node.

    A match has been checked for attributes, broadcasting and other readers of its inner values, and
    all of it is in one floating-point type: that of its output.

    It will always give just these four kinds. `find_fusions` knows more patterns.
    """
    taken: set[Node] = set()
    for node in graph.nodes:
        for match in matches_at(graph, node, _BY_ANCHOR.get(node.op, ())):
            if taken.isdisjoint(match.nodes):
                taken.update(match.nodes)
                yield match
