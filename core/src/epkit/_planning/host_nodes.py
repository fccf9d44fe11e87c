"""Finding the arithmetic on shapes, for providers with the trait `host_shape_arithmetic`."""

from __future__ import annotations

import math
from collections.abc import Collection

from epkit.sdk import DataType, Graph, Node, Value
from epkit_graph.ops.facts import MAX_ENTRIES
from epkit_graph.ops.table import is_shape_arithmetic, reads_only_a_shape

_FILLING = frozenset({"ConstantOfShape", "Expand"})
_FLOATS = frozenset({DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE})
_INTEGERS = [DataType[f"{sign}INT{bits}"] for sign in ("", "U") for bits in (8, 16, 32, 64)]
_PLAIN_TYPES = frozenset({*_FLOATS, *_INTEGERS, DataType.BOOL})


class ShapeArithmetic:
    """Remembers the values that follow from shapes, so that it knows them in bodies too."""

    def __init__(self) -> None:
        self._values: set[Value] = set()

    def find(self, graph: Graph) -> set[Node]:
        """The nodes that compute sizes, indices or a few numbers from shapes and constants."""
        found = set()
        for node in graph.nodes:
            if reads_only_a_shape(node) or self._continues(node):
                found.add(node)
                self._values.update(node.writes())
        return found

    def _continues(self, node: Node) -> bool:
        variables = [value for value in node.reads() if not value.is_constant]
        return (
            bool(variables)
            and self._values.issuperset(variables)
            and is_shape_arithmetic(node)
            and all(map(_is_plain, (*node.reads(), *node.writes())))
            and all(_is_light(node, value) for value in node.writes())
        )


def worth_keeping(graph: Graph, arithmetic: Collection[Node], claimed: set[Node]) -> list[Node]:
    """The `arithmetic` that belongs with the `claimed` nodes: all but what serves only others."""
    if not claimed:
        return []
    nodes = [node for node in graph.nodes if node in arithmetic]
    kept = set(claimed)
    for node in nodes:  # Elsewhere, the shape of a claimed result would cost a copy of it.
        if any(graph.producer(value) in kept for value in node.reads()):
            kept.add(node)
    for node in reversed(nodes):
        readers = [reader for value in node.writes() for reader in graph.consumers(value)]
        if not readers or not kept.isdisjoint(readers):
            kept.add(node)
    return [node for node in nodes if node in kept]


def _is_plain(value: Value) -> bool:
    """Whether numpy itself has the type. On text and narrow types its arithmetic is not ONNX's."""
    return value.dtype in _PLAIN_TYPES


def _is_light(node: Node, value: Value) -> bool:
    """A large tensor of floats is real work, such as the embeddings of positions.

    So is filling a matrix, such as a mask, which may be larger than shape arithmetic allows.
    """
    sizes = [size if isinstance(size, int) else math.inf for size in value.shape or ()]
    if value.shape is not None and math.prod(sizes) <= MAX_ENTRIES:
        return True
    return value.dtype not in _FLOATS and (node.op not in _FILLING or value.rank == 1)
