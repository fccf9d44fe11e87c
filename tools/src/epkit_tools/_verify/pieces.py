"""Cutting a graph into the pieces that are judged, and packing those into few models.

A piece is any set of nodes, in running order. It is fed the trusted side's values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from epkit.sdk import Graph, Node, Value
from epkit_toolkit import find_fusions, find_quantized_groups
from epkit_tools._verify.rounding import is_dequantization
from epkit_tools._verify.source import inputs_of, with_bodies

Piece: TypeAlias = tuple[Node, ...]

MAX_BATCH_NODES = 256
MAX_BATCH_BYTES = 256 * 2**20

_RANDOM = ("Bernoulli", "Multinomial", "Random")
_PRODUCTS = frozenset({"Conv", "ConvInteger", "ConvTranspose", "Gemm", "MatMul", "MatMulInteger"})
_EPILOGUES = frozenset(
    {"Add", "BatchNormalization", "Cast", "Div", "Mul", "Sub"}
    | {"Clip", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "PRelu", "Relu", "Sigmoid", "Tanh"}
)


class Cutter:
    """Makes the pieces of one graph.

    Attributes:
        weights: The nodes that compute from constants alone but were not folded, as those that
            dequantize weights. Each piece has its own copy of the ones that it needs.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.position = {node: index for index, node in enumerate(graph.nodes)}
        self.weights: set[Node] = set()
        for node in graph.nodes:
            sources = (graph.producer(value) for value in node.reads() if not value.is_constant)
            if all(source in self.weights for source in sources) and not is_random(node):
                self.weights.add(node)

    def cut(self, owners: Mapping[Node, object], groups: Iterable[Iterable[Node]]) -> list[Piece]:
        """Pieces that cover the nodes of `owners`.

        The `groups`, and those that providers commonly fuse, stay whole as far as their nodes have
        the same owner. Groups that overlap become one.
        """
        shared = self.weights | {node for node in owners if is_dequantization(node)}
        together = {node: {node} for node in owners if node not in shared}
        for group in (*groups, *self._usual_groups()):
            first_of_owner: dict[object, Node] = {}
            for node in filter(together.__contains__, group):
                union = together[first_of_owner.setdefault(owners[node], node)]
                if node not in union:
                    union |= (joining := together[node])
                    together.update(dict.fromkeys(joining, union))

        def belongs(source: Node, reader: Node) -> bool:
            return source in shared and owners.get(source) == owners.get(reader)

        distinct = {id(nodes): nodes for nodes in together.values()}.values()
        pieces = [self.completed(nodes, belongs) for nodes in distinct]
        covered = {node for piece in pieces for node in piece}
        for node in reversed(self.graph.nodes):
            if node in owners and node not in covered:
                pieces.append(self.completed([node]))
                covered.update(pieces[-1])
        return sorted(pieces, key=self.end_of)

    def completed(
        self, nodes: Iterable[Node], belongs: Callable[[Node, Node], bool] = lambda *_: False
    ) -> Piece:
        """The nodes, with the `weights` that they read and each source that `belongs` to them."""
        pending = list(nodes)
        found = set(pending)
        for node in pending:
            for source in filter(None, map(self.graph.producer, node.reads())):
                if source not in found and (source in self.weights or belongs(source, node)):
                    found.add(source)
                    pending.append(source)
        return tuple(sorted(found, key=self.position.__getitem__))

    def end_of(self, piece: Piece) -> int:
        return self.position[piece[-1]]

    def outputs_of(self, piece: Piece) -> list[Value]:
        """What the rest of the model needs of the piece, and does not compute for itself."""
        graph, inside = self.graph, set(piece)

        def is_needed(node: Node, value: Value) -> bool:
            readers = graph.consumers(value)
            if node in self.weights or is_dequantization(node):
                return bool(readers) and inside.isdisjoint(readers)
            return not inside.issuperset(readers)

        return [
            value
            for node in piece
            for value in node.writes()
            if graph.is_output(value) or is_needed(node, value)
        ]

    def _usual_groups(self) -> Iterator[Sequence[Node]]:
        graph = self.graph
        yield from (fusion.nodes for fusion in find_fusions(graph, lambda _: True))
        yield from (group.nodes for group in find_quantized_groups(graph))
        for node in graph.nodes:
            if node.op in _PRODUCTS:
                chain = [node]
                while (after := graph.sole_consumer(chain[-1].output())) and after.op in _EPILOGUES:
                    chain.append(after)
                yield chain


@dataclass
class _Batch:
    pieces: list[Piece] = field(default_factory=list)
    reads: set[Value] = field(default_factory=set)
    writes: set[Value] = field(default_factory=set)
    load: float = 0


def batches_of(pieces: Iterable[Piece]) -> list[list[Piece]]:
    """Sets of pieces that can be one model, since none of them reads another's results."""
    batches: list[_Batch] = []
    for piece in pieces:
        reads, load = inputs_of(piece), load_of(piece)
        writes = {value for node in piece for value in node.writes()}
        if any(any(node.bodies()) for node in piece):
            load = math.inf  # Only a run of its own shows who served the branch that was taken.
        for batch in batches:
            is_apart = batch.writes.isdisjoint((*reads, *writes)) and batch.reads.isdisjoint(writes)
            if is_apart and batch.load + load <= 1:
                break
        else:
            batches.append(batch := _Batch())
        batch.pieces.append(piece)
        batch.reads.update(reads)
        batch.writes.update(writes)
        batch.load += load
    return [batch.pieces for batch in batches]


def load_of(nodes: Collection[Node]) -> float:
    """The share of a batch that the nodes take up, by their number and their weights."""
    constants = {v for node in with_bodies(nodes) for v in node.reads() if v.is_constant}
    return len(nodes) / MAX_BATCH_NODES + sum(map(_bytes_of, constants)) / MAX_BATCH_BYTES


def narrowed(piece: Piece, fails: Callable[[Piece], bool]) -> Piece:
    """A part of a failing piece that still fails, and from which no node can be dropped."""
    size = len(piece) // 2
    while size:
        # A fault is mostly local, so large runs of nodes are only tried at the two ends.
        last = len(piece) - size
        starts = range(last, -1, -1) if size == 1 and len(piece) <= 64 else (last, 0)
        candidates = (piece[:start] + piece[start + size :] for start in starts)
        if smaller := next(filter(fails, candidates), None):
            piece, size = smaller, min(size, len(smaller) // 2)
        else:
            size //= 2
    return piece


def is_random(node: Node) -> bool:
    return any(_draws(each) for each in with_bodies([node]))


def _draws(node: Node) -> bool:
    if node.op == "Dropout" and (training := node.input(2)):
        return training.constant is None or bool(training.constant.any())
    return not node.domain and node.op_type.startswith(_RANDOM)


def _bytes_of(constant: Value) -> int:
    assert constant.dtype is not None
    sizes = (size for size in constant.shape or () if isinstance(size, int))
    return math.prod(sizes) * constant.dtype.numpy.itemsize
